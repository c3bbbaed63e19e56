"""The pixels and metadata of one image file."""

import math
from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from typing import Self

import numpy as np
from torch import Tensor
from torch.nn.functional import interpolate

from stm.images.colour import is_profile_compatible
from stm.images.metadata import Metadata

MAX_PIXELS = 2**30
"""The maximum number of samples (images × slices × rows × columns × channels) that are read from one file."""


@dataclass(frozen=True, eq=False)
class Picture:
    """The images or volumes of one file, with their metadata.

    Attributes:
        pixels: Floats (B, C, H, W) or (B, C, D, H, W), without alpha: the file's values over `peak`.
            B counts the frames and positions.
        peak: The file's value for white; 1 for floats.
        dtype: The type of the file's samples.
        alpha: Opacity in [0, 1], shaped like one channel of `pixels`, which are not multiplied by it.
        icc_profile: The colour profile of `pixels`.
        voxel_size: The distance between samples along (H, W) or (D, H, W).
        unit: The unit of `voxel_size`.
        batch_axes: The sizes that make up B, slowest first. {"I": 3, "T": 5} is 3 positions of 5 frames.
        frame_interval: The time between frames.
        time_unit: The unit of `frame_interval`.
        separate_channels: Whether the channels are independent measurements, such as stains or bands.
        header: Other metadata that `write` preserves, such as a lookup table or OME-XML.
    """

    pixels: Tensor
    peak: float = 1
    dtype: np.dtype = np.dtype(np.float32)
    alpha: Tensor | None = None
    icc_profile: bytes | None = None
    voxel_size: tuple[float, ...] | None = None
    unit: str | None = None
    batch_axes: Mapping[str, int] = field(default_factory=dict)
    frame_interval: float | None = None
    time_unit: str = "s"
    separate_channels: bool = False
    header: Metadata = Metadata()

    def __post_init__(self) -> None:
        if not (isinstance(self.pixels, Tensor) and self.pixels.is_floating_point()):
            kind = self.pixels.dtype if isinstance(self.pixels, Tensor) else type(self.pixels).__name__
            raise TypeError(f"pixels must be a float tensor, got {kind}")
        shape, batch_size = tuple(self.pixels.shape), math.prod(self.batch_axes.values())
        if len(shape) not in (4, 5) or shape[0] != batch_size or 0 in shape:
            raise ValueError(
                f"pixels must have shape ({batch_size}, C, H, W) or ({batch_size}, C, D, H, W), got {shape}"
            )
        if self.icc_profile and not is_profile_compatible(self.icc_profile, self.channels):
            object.__setattr__(self, "icc_profile", None)
        if self.header.source_layout not in (None, (self.dtype, self.channels, self.batch_axes)):
            object.__setattr__(self, "header", self.header.drop_layout_fields())

    @property
    def channels(self) -> int:
        return self.pixels.shape[1]

    @property
    def is_volume(self) -> bool:
        return self.pixels.ndim == 5

    @property
    def is_rgb(self) -> bool:
        return self.channels == 3 and not self.separate_channels

    @property
    def white(self) -> int:
        """The sample value written for a pixel of 1: `peak` if it suits `dtype`, else that type's maximum."""
        narrower_type_max = max(1, 256 ** (self.dtype.itemsize // 2) - 1)
        return (
            int(self.peak)
            if narrower_type_max < self.peak < get_dtype_peak(self.dtype)
            else get_dtype_peak(self.dtype)
        )

    def with_pixels(self, pixels: Tensor, centred: bool = True) -> Self:
        """Return this picture with new pixels; alpha, voxel size and coordinates follow a change of size.

        Args:
            pixels: As many images or volumes as before.
            centred: Whether the old and new pixels cover the same area, as in bicubic sampling. If not,
                the centres of their first pixels coincide, as in strided sampling.

        >>> import torch
        >>> scan = Picture(torch.zeros(1, 1, 4, 4), voxel_size=(3.0, 3.0))
        >>> scan.with_pixels(torch.zeros(1, 1, 8, 12)).voxel_size
        (1.5, 1.0)
        """
        picture = replace(self, pixels=pixels)
        old_size, new_size = self.pixels.shape[2:], pixels.shape[2:]
        if len(old_size) != len(new_size):
            raise ValueError(
                f"pixels of size {tuple(new_size)} cannot replace those of size {tuple(old_size)}"
            )
        if old_size == new_size:
            return picture
        if self.alpha is not None:
            mode = "trilinear" if self.is_volume else "bilinear"
            alpha = interpolate(self.alpha, new_size, mode=mode, antialias=not self.is_volume)
            picture = replace(picture, alpha=alpha.clamp_(0, 1))
        zooms = [m / n for n, m in zip(old_size, new_size, strict=True)]
        sizes = self.voxel_size and tuple(
            size / zoom for size, zoom in zip(self.voxel_size, zooms, strict=True)
        )
        return replace(picture, voxel_size=sizes, header=picture.header.apply_zoom(zooms, centred))

    def as_mask(self, observed: Tensor) -> Picture:
        """Return booleans (B, 1, ...) as an 8-bit picture with the same frames and positions."""
        return Picture(observed.float(), 255, np.dtype(np.uint8), batch_axes=self.batch_axes)


def check_sample_count(*shape: int) -> None:
    """Raise a ValueError if `shape` has more than `MAX_PIXELS` samples."""
    if math.prod(shape) > MAX_PIXELS:
        raise ValueError(f"its {math.prod(shape):,} samples exceed the limit of {MAX_PIXELS:,}")


def get_dtype_peak(dtype: np.dtype) -> int:
    """Return an integer type's maximum, and 1 for floats."""
    return np.iinfo(dtype).max if dtype.kind in "iu" else 1
