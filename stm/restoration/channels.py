"""Per-image flags: whether the values are finite, and whether they form a colour image or a mosaic."""

from typing import NamedTuple

import torch
from torch import Tensor

from stm.kernels import MIN_STRUCTURE_SIDE, compute_image_flags, graphs
from stm.operators.holes import replace_unobserved
from stm.restoration.mosaics import MIN_MOSAIC_SIDE, detect_mosaics


class ImageFlags(NamedTuple):
    """One row of `compute_flag_rows`. The defaults describe a valid image without three channels."""

    is_finite: bool = True
    may_lack_data: bool = False
    has_equal_channels: bool = False
    has_distinct_channels: bool = False
    has_shared_structure: bool = False
    is_mosaic: bool = False


def compute_flag_rows(y: Tensor, observed: Tensor | None = None) -> Tensor:
    """Return the `ImageFlags` of `y` as booleans (B, 6). With `observed`, the channel flags are false."""
    values = y if observed is None else replace_unobserved(y, observed).reshape(len(y), 1, -1)
    rows = compute_image_flags(values)
    if y.ndim not in (4, 5) or y.shape[1] != 1 or min(y.shape[-2:]) < MIN_MOSAIC_SIDE:
        return torch.cat([rows, torch.zeros_like(rows[:, :1])], 1)
    return torch.cat(
        [rows, detect_mosaics(y if observed is None else y.where(observed, torch.nan))[:, None]], 1
    )


def inspect_images(y: Tensor) -> list[ImageFlags]:
    """Return the flags of each image, with one synchronisation."""
    return list(map(ImageFlags._make, graphs.run_with_cuda_graph(compute_flag_rows, y.detach()).tolist()))


def inspect_channels(y: Tensor) -> list[ImageFlags]:
    """`inspect_images` for validated images. It synchronises only if y has three channels."""
    return inspect_images(y) if y.shape[1] == 3 else [ImageFlags()] * len(y)


def classify_channels(y: Tensor) -> list[str]:
    """Label each image "grey" (equal channels), "colour" (three distinct ones) or "independent"."""
    return [
        "grey" if flags.has_equal_channels else "colour" if flags.has_distinct_channels else "independent"
        for flags in inspect_channels(y)
    ]


def is_below_min_side(y: Tensor) -> bool:
    """Whether y is too small for `has_shared_structure` to be measured."""
    return min(y.shape[-2:]) < MIN_STRUCTURE_SIDE
