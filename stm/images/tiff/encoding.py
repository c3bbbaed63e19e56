"""Encode a picture as uncompressed TIFF, in its source dialect and axis order."""

import math
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import tifffile
from tifffile import EXTRASAMPLE, RESUNIT

from stm.images import exif, units
from stm.images.metadata import IMAGEJ_DTYPE_CODES
from stm.images.picture import Picture, get_dtype_peak
from stm.images.samples import invert_samples, iter_row_blocks, split_channels
from stm.images.tiff import geotiff, imagej, ome

MAX_CLASSIC_TIFF_BYTES = 2**32 - 2**26  # Reserves 64 MiB of classic TIFF's 4 GiB for tags.
COLORMAP_TAG = 320


@dataclass(frozen=True)
class TiffFormat:
    """The TIFF counterpart of `Format`. The suffix .ome.tif selects the OME dialect."""

    has_ome_suffix: bool

    def select_dialect(self, picture: Picture) -> str:
        if self.has_ome_suffix or picture.header.dialect == "ome" or "I" in picture.batch_axes:
            return "ome"
        axes, samples = set(_get_axis_sizes(picture)), len(split_channels(picture))
        if picture.header.dialect == "imagej":
            use_imagej = "S" not in axes or picture.is_rgb
        else:  # Fiji reads spacing beyond the resolution tags only from the ImageJ dialect.
            has_extra_spacing = (
                picture.frame_interval or picture.voxel_size and picture.unit not in imagej.RESOLUTION_UNITS
            )
            use_imagej = (
                bool(has_extra_spacing)
                and (samples == 1 or "S" not in axes)
                and picture.dtype.char in IMAGEJ_DTYPE_CODES
            )
        return "imagej" if use_imagej and axes <= set(imagej.AXIS_ORDER) else "plain"

    def find_unsupported_feature(self, picture: Picture) -> str | None:
        if self.select_dialect(picture) == "ome" and picture.dtype.name not in ome.DTYPES:
            return f"OME-TIFF cannot hold {picture.dtype} samples"
        return None

    def list_dropped_metadata(self, picture: Picture) -> list[str]:
        dialect, descriptions = self.select_dialect(picture), picture.header.describe_fields()
        names = [
            descriptions[field_name]
            for field_name in ("png_colour", "imagej")
            if field_name in descriptions and field_name != dialect
        ]
        if picture.white != get_dtype_peak(picture.dtype) and not _get_packed_bit_depth(picture, dialect):
            names.append(f"white at {picture.white} (the counts stay)")
        if dialect == "imagej":
            names += [f"ImageJ's {field_name}" for field_name in imagej.list_invalidated_metadata(picture)]
        return names + (ome.list_dropped_metadata(picture) if dialect == "ome" else [])

    def write(self, path: Path, picture: Picture) -> None:
        dialect = self.select_dialect(picture)
        image_count, sizes = _compute_layout(picture, dialect)
        options = _build_photometric_options(picture, sizes) | _build_resolution_options(picture, dialect)
        tags = geotiff.build_extra_tags(picture.header) + exif.build_tiff_tags(picture.header.exif)
        tags += options.pop("extratags")
        bits = _get_packed_bit_depth(picture, dialect)
        description_options: dict[str, Any] = {"metadata": None}
        if dialect == "ome":
            description_options["description"] = ome.build_description(picture, image_count, sizes)
        elif dialect == "imagej":
            description_options["description"], imagej_tags = imagej.build_description(picture, sizes)
            tags += imagej_tags
        else:
            description_options["metadata"] = {
                "axes": "".join(sizes),
                **imagej.build_spacing_entries(picture),
            }
        shape = (*[image_count] * (image_count > 1), *sizes.values())
        blocks = _iter_blocks(picture, image_count, sizes)
        tifffile.imwrite(
            path,
            # Passing bytes makes tifffile use Python's file writes, which raise on a full disk.
            np.concatenate([*blocks]).reshape(shape) if bits else (block.tobytes() for block in blocks),
            shape=shape,
            dtype=picture.dtype,
            byteorder="<",
            bigtiff=math.prod(shape) * picture.dtype.itemsize > MAX_CLASSIC_TIFF_BYTES,
            ome=False,
            bitspersample=bits,
            iccprofile=picture.icc_profile,
            extratags=tags,
            **options,
            **description_options,
        )


def _get_axis_sizes(picture: Picture) -> dict[str, int]:
    """Return the picture's axes in the usual order, with its channels as pages ("C") or as samples ("S")."""
    samples = len(split_channels(picture))
    as_pages = picture.separate_channels and picture.alpha is None and "S" not in picture.header.axes
    *depth, height, width = picture.pixels.shape[2:]
    sizes = {**picture.batch_axes, **dict(zip("Z", depth, strict=False))}
    if samples > 1 and as_pages:
        sizes["C"] = samples
    return sizes | {"Y": height, "X": width} | ({"S": samples} if samples > 1 and not as_pages else {})


def _compute_layout(picture: Picture, dialect: str) -> tuple[int, dict[str, int]]:
    """Return the number of separate images, and the axis sizes of each in storage order."""
    sizes, order = _get_axis_sizes(picture), picture.header.axes
    series_axes = "I"
    if dialect == "ome" and not picture.header.ome:  # Time is the only batch axis in OME.
        series_axes, order = "".join(picture.batch_axes).removesuffix("T"), ""
    image_count = math.prod(sizes.pop(axis, 1) for axis in series_axes)
    if dialect == "imagej":
        order = imagej.AXIS_ORDER
    elif set(order) != set(sizes) or not order.endswith(("YX", "YXS")) or "S" in order[:-3]:
        order = "".join(sizes)
    return image_count, {axis: sizes[axis] for axis in order if axis in sizes}


def _iter_blocks(picture: Picture, image_count: int, sizes: dict[str, int]) -> Iterator[np.ndarray]:
    """Yield blocks of rows of little-endian samples, in storage order."""
    channels, axes = split_channels(picture), "".join(sizes)
    page_axes = axes[: axes.index("Y")]
    batch = [axis for axis in picture.batch_axes if axis in sizes]
    for image, *page_index in np.ndindex(image_count, *(sizes[axis] for axis in page_axes)):
        axis_indices = dict(zip(page_axes, page_index, strict=True))
        for axis in batch:
            image = image * sizes[axis] + axis_indices.pop(axis)
        index = (image, axis_indices.pop("Z")) if picture.is_volume else (image,)
        # one channel if they are pages, else all
        channel_indices = list(axis_indices.values()) or list(range(len(channels)))
        colour_count = sum(channel < picture.channels for channel in channel_indices)
        for block in iter_row_blocks(
            [channels[channel][index] for channel in channel_indices], picture.dtype, picture.white
        ):
            if picture.header.min_is_white:
                block[..., :colour_count] = invert_samples(
                    block[..., :colour_count], picture.dtype, picture.white
                )
            yield block.astype(picture.dtype.newbyteorder("<"), copy=False)


def _get_packed_bit_depth(picture: Picture, dialect: str) -> int | None:
    """Return the bit depth, such as 12, whose maximum is `picture.white`. Plain TIFF only."""
    bits = picture.white.bit_length()
    is_packed = picture.dtype.kind == "u" and picture.white == 2**bits - 1 < get_dtype_peak(picture.dtype)
    return bits if is_packed and dialect == "plain" else None


def _build_photometric_options(picture: Picture, sizes: dict[str, int]) -> dict[str, Any]:
    """Return the photometric, planar and colour map options for `tifffile.imwrite`."""
    header, samples = picture.header, sizes.get("S", 1)
    is_rgb = picture.is_rgb or header.starts_with_rgb and picture.channels > 3
    extras = [EXTRASAMPLE.UNSPECIFIED] * (samples - (3 if is_rgb else 1))
    if picture.alpha is not None:
        extras[-1] = EXTRASAMPLE.UNASSALPHA
    options = {
        "photometric": "rgb" if is_rgb else "miniswhite" if header.min_is_white else "minisblack",
        "planarconfig": None if samples == 1 else "contig" if list(sizes)[-1] == "S" else "separate",
        "extrasamples": extras or None,
        "extratags": [],
    }
    if header.lookup_table is None:
        return options
    if (
        samples == 1
        and header.lookup_table.shape[1] == get_dtype_peak(picture.dtype) + 1
        and not header.min_is_white
    ):
        return options | {"photometric": "palette", "colormap": header.lookup_table}
    return options | {
        "extratags": [
            (COLORMAP_TAG, "H", header.lookup_table.size, header.lookup_table.ravel().tolist(), True)
        ]
    }


def _build_resolution_options(picture: Picture, dialect: str) -> dict[str, Any]:
    if not picture.voxel_size:
        return {}
    sizes, unit = picture.voxel_size[:-3:-1], picture.unit
    if dialect == "ome" and unit not in imagej.RESOLUTION_UNITS:  # For readers without OME support.
        sizes, unit = tuple(units.convert_length(size, unit, "cm") or 0 for size in sizes), "cm"
    if not all(2**-32 < size < 2**32 for size in sizes):  # The range of TIFF's RATIONAL type.
        return {}
    code = imagej.RESOLUTION_UNITS.get(unit or "", RESUNIT.NONE)
    return {"resolution": [1 / size for size in sizes], "resolutionunit": code}
