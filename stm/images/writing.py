"""Format capabilities, and writing by file extension."""

import math
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING

import numpy as np
from torch import Tensor

from stm.files import AnyPath, atomic_write
from stm.images import deep_jpeg, netpbm, npy, pillow_formats
from stm.images.picture import Picture, get_dtype_peak

if TYPE_CHECKING:
    from stm.images.tiff.encoding import TiffFormat


@dataclass(frozen=True)
class Format:
    """A file format's writer, and the 2-D images that it supports."""

    write: Callable[[Path, Picture], None]
    dtypes: tuple[str, ...] = ("uint8",)
    channels: tuple[int, ...] = (1, 3)
    alpha: bool = False
    stores_grey_as_rgb: bool = False
    supports_deep_samples: Callable[[Picture], bool] = lambda picture: False  # In addition to `dtypes`.
    max_side: float = math.inf
    stored_fields: tuple[str, ...] = ()  # Fields of `Picture` or `Metadata` that the format stores.
    compute_density: Callable[[Picture], object] = lambda picture: None  # The stored pixel density, or None.

    def find_unsupported_feature(self, picture: Picture) -> str | None:
        """Describe the first feature of `picture` that this format cannot store, or return None."""
        if picture.is_volume:
            return "a volume"
        if len(picture.pixels) > 1:
            return "several frames or positions"
        if picture.dtype.name not in self.dtypes and not self.supports_deep_samples(picture):
            return f"{picture.dtype} samples"
        if picture.channels not in self.channels:
            return "a grey image" if picture.channels == 1 else f"{picture.channels} channels"
        if picture.alpha is not None and not self.alpha:
            return "alpha"
        if max(picture.pixels.shape) > self.max_side:
            return f"a side of more than {self.max_side} pixels"
        return None

    def list_dropped_metadata(self, picture: Picture) -> list[str]:
        """List the metadata of `picture` that this format does not store."""
        descriptions, is_16_bit = picture.header.describe_fields(), picture.dtype != np.uint8
        kept = {*self.stored_fields} - ({"lookup_table"} if is_16_bit else set())
        if self.stores_grey_as_rgb and picture.channels == 1:
            kept.discard("icc_profile")
        if self.supports_deep_samples(picture):
            kept.add("peak")
        if picture.icc_profile:
            descriptions["icc_profile"] = "the colour profile"
        if picture.voxel_size and not self.compute_density(picture):
            descriptions["voxel_size"] = "the pixel size"
        if picture.frame_interval:
            descriptions["frame_interval"] = "the frame interval"
        if picture.white != get_dtype_peak(picture.dtype):
            outcome = "the counts stay" if is_16_bit else "it is stretched to 255"
            descriptions["peak"] = f"white at {picture.white} ({outcome})"
        return [name for field_name, name in descriptions.items() if field_name not in kept]


class ArrayFormat(Format):
    """A .npy file, which holds the samples of any picture and no metadata."""

    def find_unsupported_feature(self, picture: Picture) -> str | None:
        return None

    def list_dropped_metadata(self, picture: Picture) -> list[str]:
        return super().list_dropped_metadata(picture) + ["the time axis label"] * ("T" in picture.batch_axes)


def _is_12_bit_jpeg(picture: Picture) -> bool:
    """Few programs open 12-bit JPEG, so it is written only for a source that is one."""
    return picture.header.is_jpeg and picture.white == 2**deep_jpeg.WRITTEN_BIT_DEPTH - 1


UINT_8_AND_16 = ("uint8", "uint16")
JPEG = Format(
    pillow_formats.write_jpeg,
    max_side=65500,
    supports_deep_samples=_is_12_bit_jpeg,
    stored_fields=("icc_profile", "exif"),
    compute_density=pillow_formats.compute_pixels_per_inch,
)
FORMATS = {
    ".png": Format(
        pillow_formats.write_png,
        dtypes=UINT_8_AND_16,
        alpha=True,
        stored_fields=("icc_profile", "lookup_table", "png_colour", "exif"),
        compute_density=pillow_formats.compute_pixels_per_metre,
    ),
    ".jpg": JPEG,
    ".jpeg": JPEG,
    ".webp": Format(
        pillow_formats.write_webp,
        alpha=True,
        stores_grey_as_rgb=True,
        max_side=16383,
        stored_fields=("icc_profile", "exif"),
    ),
    ".bmp": Format(
        pillow_formats.write_bmp,
        stored_fields=("lookup_table",),
        compute_density=pillow_formats.compute_pixels_per_metre,
    ),
    ".pgm": Format(netpbm.write_netpbm, dtypes=UINT_8_AND_16, channels=(1,), stored_fields=("peak",)),
    ".ppm": Format(netpbm.write_netpbm, dtypes=UINT_8_AND_16, channels=(3,), stored_fields=("peak",)),
    ".pnm": Format(netpbm.write_netpbm, dtypes=UINT_8_AND_16, stored_fields=("peak",)),
}
TIFF_SUFFIXES = (".tif", ".tiff")
ARRAY_SUFFIX = ".npy"
IMAGE_SUFFIXES = (*FORMATS, *TIFF_SUFFIXES)
SUFFIXES = (*IMAGE_SUFFIXES, ARRAY_SUFFIX)


def supports_floats(path: AnyPath) -> bool:
    """Return whether the format that the extension of `path` selects can store float samples."""
    return Path(path).suffix.lower() not in FORMATS


def check_format(path: AnyPath, picture: Picture | Tensor) -> None:
    """Raise a ValueError unless the output format can hold the picture's pixels.

    Args:
        path: The output path, whose extension selects the format. Nothing is written.
        picture: The picture or tensor, as for `write`.
    """
    _resolve_format(path, picture)


def losses(path: AnyPath, picture: Picture | Tensor) -> list[str]:
    """List the metadata of `picture` that a file written to `path` would not keep.

    Args:
        path: The output path, whose extension selects the format. Nothing is written.
        picture: The picture or tensor, as for `write`.

    >>> import torch
    >>> losses("a.webp", Picture(torch.zeros(1, 3, 4, 4), 255, np.dtype("uint8"), voxel_size=(2.0, 2.0)))
    ['the pixel size']
    """
    file_format, picture = _resolve_format(path, picture)
    return [*file_format.list_dropped_metadata(picture), *picture.header.dropped]


def write(path: AnyPath, picture: Picture | Tensor) -> None:
    """Write an image file atomically. Integers are rounded and clipped.

    Args:
        path: The file, whose extension chooses the format: .png, .tif, .jpg, .webp, .bmp, .pgm, .ppm
            or .npy.
        picture: A `Picture`, which keeps its depth, units and tags. Or a tensor (B, C, ...) with white at 1,
            which is written as floats to TIFF and .npy, and as 8 bits to the others.

    Raises:
        ValueError: The format cannot hold the picture, or the path cannot be written.
    """
    file_format, picture = _resolve_format(path, picture)
    with atomic_write(path) as temporary:
        try:
            file_format.write(temporary, picture)
        except ValueError as error:
            raise ValueError(f"cannot write {path}: {error}") from error


def _resolve_format(path: AnyPath, picture: Picture | Tensor) -> tuple[Format | TiffFormat, Picture]:
    suffix = Path(path).suffix.lower()
    if suffix not in SUFFIXES:
        raise ValueError(f"cannot write {path}: the extension must be one of {' '.join(SUFFIXES)}")
    picture = _convert_to_picture(picture, suffix)
    if suffix == ARRAY_SUFFIX:
        return ArrayFormat(npy.write_npy, stored_fields=("min_is_white",)), picture
    file_format = FORMATS.get(suffix) or _create_tiff_format(path)
    if feature := file_format.find_unsupported_feature(picture):
        alternatives = ".tif" if FORMATS[".png"].find_unsupported_feature(picture) else ".png or .tif"
        reason = f"{suffix} cannot hold {feature}; use {alternatives}" if suffix in FORMATS else feature
        raise ValueError(f"cannot write {path}: {reason}")
    return file_format, picture


def _create_tiff_format(path: AnyPath) -> TiffFormat:
    from stm.images.tiff.encoding import TiffFormat

    return TiffFormat(has_ome_suffix=Path(path).stem.lower().endswith(".ome"))


def _convert_to_picture(picture: Picture | Tensor, suffix: str) -> Picture:
    if isinstance(picture, Picture):
        return picture
    if suffix in FORMATS:
        return Picture(picture, 255, np.dtype(np.uint8))
    is_double = isinstance(picture, Tensor) and picture.element_size() == 8
    return Picture(picture, 1, np.dtype(np.float64 if is_double else np.float32))
