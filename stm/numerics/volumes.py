"""Conversion of volumes to batches of 2-D slices."""

from torch import Tensor


def flatten_slices(x: Tensor) -> Tensor:
    """Reshape volumes (B, C, D, H, W) to images (B·D, C, H, W). Images are returned unchanged."""
    return x.transpose(1, 2).flatten(0, 1) if x.ndim == 5 else x
