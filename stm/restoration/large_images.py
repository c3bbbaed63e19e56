"""Inverts a local operator on overlapping tiles, so that a solver's many copies of x stay small."""

import itertools
from collections.abc import Callable
from dataclasses import replace

import torch
from torch import Tensor

from stm.operators import Blur, Downsample, Mask, Operator
from stm.restoration.measurement import Measurement
from stm.restoration.progress import track_progress
from stm.restoration.tiling import (
    HALO,
    MAX_TILE_SAMPLE_COUNT,
    MAX_UNTILED_SAMPLE_COUNT,
    Window,
    add_halo,
    split_into_tiles,
    trim_heap,
)


def needs_tiles(measurement: Measurement) -> bool:
    """Return whether x is large, and the operator is one that can be restricted to a tile."""
    y, operator = measurement.y, measurement.operator
    is_local = type(operator) in (Blur, Mask, Downsample) and y.ndim == 4
    return is_local and y[0].numel() * operator.scale**2 > MAX_UNTILED_SAMPLE_COUNT


def solve_in_tiles(solve: Callable[[Measurement, Window], Tensor], measurement: Measurement) -> Tensor:
    """Return x from `solve(tile of measurement, its window in y)`. Tiles are blended where they overlap.

    A tile of a blur has the "valid" boundary, which holds for any part of an image.
    """
    y, operator, scale = measurement.y, measurement.operator, measurement.operator.scale
    if not needs_tiles(measurement):
        return solve(measurement, (slice(None),))
    halo = -(-HALO // scale) + (max(operator.kernel.shape) if isinstance(operator, Blur) else 0)
    margins = operator.margins([(0, 0), (0, 0)])
    x = y.new_zeros(*y.shape[:2], *(scale * n + sum(m) for n, m in zip(y.shape[2:], margins, strict=True)))
    pixel_count = MAX_TILE_SAMPLE_COUNT // (y.shape[1] * scale**2)
    for core in track_progress(itertools.product(*split_into_tiles(y.shape[2:], pixel_count))):
        window, interior = add_halo(core, halo)
        observed = None if measurement.observed is None else measurement.observed[window]
        tile = replace(measurement, y=y[window], operator=_restrict(operator, observed), observed=observed)
        result = tile.operator.crop(solve(tile, window))
        target = operator.crop(x)[..., scale * window[2].start :, scale * window[3].start :]
        target = target[..., : result.shape[2], : result.shape[3]]
        rows, columns = (
            _build_ramp(length, scale * part.start, result)
            for length, part in zip(result.shape[2:], interior[2:], strict=True)
        )
        target.copy_(target.clone().lerp(result, rows[:, None] * columns))
        trim_heap()
    return x


def _restrict(operator: Operator, observed: Tensor | None) -> Operator:
    if isinstance(operator, Blur):
        return Blur(operator.kernel, "valid")
    return operator if observed is None else Mask(observed)


def _build_ramp(length: int, halo: int, like: Tensor) -> Tensor:
    """Return a tile's weights along an axis. They rise in the middle of its overlap with the last tile."""
    positions = torch.arange(length, dtype=like.dtype, device=like.device)
    return (2 * positions / halo - 1.5).clamp(0, 1) if halo else torch.ones_like(positions)
