"""Conversion between a picture's float pixels and a file's channels-last samples."""

import math
from collections.abc import Iterator
from typing import Any

import numpy as np
import torch

from stm.images.picture import Picture, get_dtype_peak

BLOCK_PIXELS = 2**18  # Pixels converted per block, which bounds temporary memory.


def apply_orientation(samples: np.ndarray, orientation: int) -> np.ndarray:
    """Rotate and flip `samples` (..., H, W, C) by an EXIF or TIFF `orientation` from 1 to 8."""
    if is_transposed(orientation):
        samples = samples.swapaxes(-3, -2)
    if orientation in (2, 3, 6, 7):
        samples = np.flip(samples, -2)
    if orientation in (3, 4, 7, 8):
        samples = np.flip(samples, -3)
    return samples


def is_transposed(orientation: int) -> bool:
    return orientation in (5, 6, 7, 8)


def invert_samples(counts: Any, dtype: np.dtype, peak: float) -> Any:
    """Swap black and white in integer `counts`; this is an involution. Floats are returned unchanged."""
    return counts if dtype.kind == "f" else (peak if dtype.kind == "u" else -1) - counts


def build_picture(
    samples: np.ndarray, *, has_alpha: bool = False, peak: int | None = None, **metadata: Any
) -> Picture:
    """Build a picture from (B, H, W, C) or (B, D, H, W, C) samples, of which alpha is the last channel.

    Float samples are not copied if their memory layout allows.
    """
    dtype = samples.dtype.newbyteorder("=")
    if dtype.kind not in "iuf":
        raise ValueError(f"{dtype} samples are not supported")
    peak = peak or get_dtype_peak(dtype)
    values = np.asarray(np.moveaxis(samples, -1, 1), np.promote_types(dtype, np.float32), order="C")
    values /= peak
    pixels = torch.from_numpy(values.reshape(-1)).view(values.shape)
    if has_alpha:
        return Picture(pixels[:, :-1], peak, dtype, pixels[:, -1:], **metadata)
    return Picture(pixels, peak, dtype, **metadata)


def split_channels(picture: Picture) -> list[torch.Tensor]:
    """Return one tensor (B, [D,] H, W) per channel, followed by alpha if present."""
    return [*picture.pixels.unbind(1), *([] if picture.alpha is None else picture.alpha.unbind(1))]


def iter_row_blocks(planes: list[torch.Tensor], dtype: np.dtype, white: int) -> Iterator[np.ndarray]:
    """Interleave (H, W) planes to samples (rows, W, C), from the top. Integers are rounded and clipped."""
    precision = torch.float64 if np.promote_types(dtype, np.float32) == np.float64 else torch.float32
    rows_per_block = max(1, BLOCK_PIXELS // planes[0].shape[1])
    for parts in zip(*(plane.detach().split(rows_per_block) for plane in planes), strict=True):
        values = torch.stack([part.to("cpu", precision) for part in parts], -1).numpy()
        if dtype.kind != "f":
            if not np.isfinite(values).all():
                raise ValueError(f"{dtype} cannot hold NaN or infinite pixels")
            # A 64-bit maximum rounds up as a float and would wrap around in the cast.
            max_value = white if float(white) == white else math.nextafter(white, 0)
            values *= white
            values.round(out=values).clip(np.iinfo(dtype).min, max_value, out=values)
        yield values.astype(dtype, copy=False)


def iter_image_blocks(picture: Picture, white: int) -> Iterator[tuple[int, np.ndarray]]:
    """Yield (first row index, block) for each row block of a single 2-D image."""
    top = 0
    for block in iter_row_blocks([channel[0] for channel in split_channels(picture)], picture.dtype, white):
        yield top, block
        top += len(block)
