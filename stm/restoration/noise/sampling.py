"""Fixed-size samples of images, and masked statistics of such samples."""

import math
from functools import lru_cache

import torch
from torch import Tensor

from stm.numerics.linalg import is_traced
from stm.numerics.sorting import sort_rows
from stm.numerics.transfers import copy_to_device


def sample_positions(shape: tuple[int, ...], count: int, device: torch.device) -> Tensor:
    """Return up to `count` points (n, ndim) of a grid of `shape`, by stratified sampling with a fixed seed.

    The cache may free the result, so a CUDA graph must take it as an argument.
    """
    return (_draw_positions if is_traced() else _get_cached_positions)(shape, count, device)


def _draw_positions(shape: tuple[int, ...], count: int, device: torch.device) -> Tensor:
    size, point_count = torch.tensor(shape, device="cpu"), math.prod(shape)
    count = min(count, point_count)
    jitter = torch.randint(
        point_count // count, (count,), generator=torch.Generator().manual_seed(0), device="cpu"
    )
    flat_indices = torch.arange(count, device="cpu") * point_count // count + jitter
    return copy_to_device(flat_indices[:, None] // (point_count // size.cumprod(0)) % size, device)


_get_cached_positions = lru_cache(maxsize=32)(torch.inference_mode(False)(_draw_positions))


def extract_boxes(images: Tensor, positions: Tensor, sides: tuple[int, ...]) -> Tensor:
    """Return the boxes (B, n, C, *sides) whose lowest corners are at `positions` (n, ndim)."""
    for axis, side in enumerate(sides, 2):
        images = images.unfold(axis, side, 1)
    index: tuple[slice | Tensor, ...] = (slice(None), *positions.unbind(1))
    return images.movedim(1, 1 + len(sides))[index]


def compute_masked_mean(values: Tensor, mask: Tensor) -> Tensor:
    """Return the mean along the last axis; NaN where `mask` selects nothing."""
    return values.where(mask, 0).sum(-1) / mask.sum(-1)


def compute_masked_median(values: Tensor, mask: Tensor) -> Tensor:
    """Return the lower median along the last axis; infinite where `mask` selects nothing."""
    ordered, last_index = _sort_selected(values, mask)
    return ordered.gather(-1, last_index // 2)[..., 0]


def compute_masked_quantile(values: Tensor, mask: Tensor, quantile: Tensor | float) -> Tensor:
    """Return the order statistic nearest to `quantile` along the last axis; infinite if `mask` is empty."""
    ordered, last_index = _sort_selected(values, mask)
    return ordered.gather(-1, (quantile * last_index).round().long().minimum(last_index))[..., 0]


def compute_masked_quartile(values: Tensor, mask: Tensor) -> Tensor:
    """Return the 0.25 quantile along the last axis of the `values` that `mask` selects."""
    ordered, last_index = _sort_selected(values, mask)
    below, above = ordered.gather(-1, last_index // 4), ordered.gather(-1, (last_index + 3) // 4)
    return below.lerp(above, (last_index % 4).to(values.dtype) / 4)[..., 0]


def _sort_selected(values: Tensor, mask: Tensor) -> tuple[Tensor, Tensor]:
    """Return the selected `values` sorted and padded with infinity, and the last selected index."""
    return sort_rows(values.where(mask, math.inf)), (mask.sum(-1, keepdim=True) - 1).clamp(min=0)
