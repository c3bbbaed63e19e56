"""Conversions between colour spaces."""

import io

import numpy as np
from torch import Tensor

MAX_BREAKPOINT_FRACTION = 0.2  # Fraction of entries. A ramp quantised to 16 steps has 0.12.
MAX_ROUNDING_CURVATURE = 2  # The largest second difference that rounding a linear ramp can produce.
MIN_TABLE_SIZE = 256  # One entry for each 8-bit value.
PALETTE_PADDING = 8  # Trailing black entries that identify a padded palette.


def to_grey(pixels: Tensor) -> Tensor:
    """Return the BT.601 luma 0.299 R + 0.587 G + 0.114 B as one channel.

    Args:
        pixels: RGB (B, 3, ...), or grey (B, 1, ...), which is returned unchanged.

    >>> import torch
    >>> to_grey(torch.ones(2, 3, 8, 8)).shape
    torch.Size([2, 1, 8, 8])
    """
    if pixels.ndim < 4 or pixels.shape[1] not in (1, 3):
        raise ValueError(f"expected (B, C, H, W) with 1 or 3 channels, got shape {tuple(pixels.shape)}")
    if pixels.shape[1] == 1:
        return pixels
    red, green, blue = pixels.split(1, dim=1)
    return 0.299 * red + 0.587 * green + 0.114 * blue


def is_profile_compatible(profile: bytes, channels: int) -> bool:
    """Return whether the colour space in the header of the ICC `profile` has `channels` channels."""
    return profile[16:20] == {1: b"GRAY", 3: b"RGB ", 4: b"CMYK"}.get(channels)


def convert_cmyk_to_rgb(cmyk: np.ndarray, profile: bytes | None) -> np.ndarray:
    """Convert integer `cmyk` (..., 4) to sRGB: by `profile` if 8-bit, else as R = (1 - C)(1 - K)."""
    if profile and is_profile_compatible(profile, 4) and cmyk.dtype == np.uint8:
        from PIL import Image, ImageCms

        width = cmyk.shape[-2]
        image = Image.frombytes("CMYK", (width, cmyk.size // (4 * width)), cmyk.tobytes())
        srgb = ImageCms.createProfile("sRGB")
        converted = ImageCms.profileToProfile(image, io.BytesIO(profile), srgb, outputMode="RGB")
        return np.asarray(converted).reshape(*cmyk.shape[:-1], 3)
    peak = np.iinfo(cmyk.dtype).max
    complement = (peak - cmyk).astype(np.float32)
    return np.rint(complement[..., :3] * complement[..., 3:] / peak).astype(cmyk.dtype)


def is_lookup_table(lookup_table: np.ndarray) -> bool:
    """Return whether the 16-bit `table` (3, n) is a false-colour ramp rather than an unordered palette.

    A ramp is piecewise linear with few breakpoints. A palette is short, padded with black, or irregular.
    """
    if lookup_table.shape[1] < MIN_TABLE_SIZE or not lookup_table[:, -PALETTE_PADDING:].any():
        return False
    is_breakpoint = (
        np.abs(np.diff(convert_table_to_uint8(lookup_table).astype(int), 2, axis=0)).max(1)
        > MAX_ROUNDING_CURVATURE
    )
    return bool(is_breakpoint.mean() < MAX_BREAKPOINT_FRACTION)


def convert_table_to_uint16(colours: np.ndarray) -> np.ndarray:
    """Return `colours` with the 16-bit entries that TIFF requires. Some writers store 8-bit entries."""
    return colours.astype(np.uint16) * np.uint16(1 if colours.max() > 255 else 257)


def convert_table_to_uint8(lookup_table: np.ndarray) -> np.ndarray:
    """Convert a 16-bit `table` (3, n) to 8-bit colours (n, 3)."""
    return (lookup_table >> 8).T.astype(np.uint8)
