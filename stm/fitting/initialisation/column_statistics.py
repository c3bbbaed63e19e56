"""Robust scale and resolution of each column, which make a fit equivariant to the columns' units."""

from typing import NamedTuple

import torch
from torch import Tensor

from stm.mixtures.parameterised import RELATIVE_FLOOR
from stm.numerics.transfers import get_cached_constant

_TAIL_FRACTION = 0.01  # Of the rows, at each end of a column, that may be outliers.
# Rows are subsampled to about this many elements before sorting, but to at least _MIN_SORTED_ROWS.
_TARGET_SORTED_ELEMENTS = 2**17
_MIN_SORTED_ROWS = 512
# The quantile of the gaps between distinct values that estimates the resolution. Larger gaps, such as the
# median, are those that few rows leave in continuous data.
_STEP_QUANTILE = 0.1
_UNIFORM_VARIANCE_DIVISOR = 12  # Rounding to a step adds a variance of step²/12.


def _build_quantile_levels() -> Tensor:
    return torch.tensor([0.5, _TAIL_FRACTION, 1 - _TAIL_FRACTION], dtype=torch.float64, device="cpu")


def _compute_gaps(values: Tensor) -> tuple[Tensor, Tensor]:
    """Return the median and `_STEP_QUANTILE` of the positive gaps in sorted `values`, or 0 if none."""
    gaps = values.diff(prepend=values[..., :1])
    positive_gaps = gaps.where(gaps > 0, torch.nan)
    # With enough zeros added, the quantile is a median too, which needs no sort.
    zero_count = ((gaps > 0).sum(-1, keepdim=True) * (1 - 2 * _STEP_QUANTILE)).ceil() - 1
    zeros = torch.zeros_like(gaps).where(
        torch.arange(gaps.shape[-1], device=gaps.device) < zero_count, torch.nan
    )
    median, quantile = (
        t.nanmedian(-1, keepdim=True).values.nan_to_num(0.0)
        for t in (positive_gaps, torch.cat([positive_gaps, zeros], -1))
    )
    return median, quantile


class ColumnStatistics(NamedTuple):
    """Outlier-robust statistics of the columns, each of shape (..., 1, d)."""

    median: Tensor
    low: Tensor  # Values outside [low, high] are outliers.
    high: Tensor
    step: Tensor  # Resolution: a small gap between distinct values, or 0 in a constant column.
    tied_fraction: Tensor  # Largest fraction of rows equal to one of the quantiles, as to 0 after a ReLU.
    mode: Tensor  # That quantile.
    range: Tensor  # high - low, or 1 in a constant column.

    @classmethod
    def from_rows(cls, x: Tensor, weights: Tensor, min_row_count: int) -> ColumnStatistics:
        """Compute the statistics of `x` (..., n, d) on a strided subset of at least `min_row_count` rows."""
        target_count = max(min_row_count, _MIN_SORTED_ROWS, _TARGET_SORTED_ELEMENTS // x.shape[-1])
        stride = max(1, x.shape[-2] // target_count)
        values, order = x[..., ::stride, :].mT.contiguous().sort()
        sorted_weights = weights[..., None, ::stride].expand_as(order).gather(-1, order)
        cdf = sorted_weights.div_(sorted_weights.sum(-1, keepdim=True)).cumsum(-1)
        levels = cdf[..., -1:] * get_cached_constant(_build_quantile_levels, like=cdf)
        quantiles = values.gather(-1, torch.searchsorted(cdf, levels))
        median, low, high = quantiles.split(1, -1)

        median_gap, step = _compute_gaps(values)
        if stride > 1:  # A column may be constant only in the subset.
            full_range = (x.amax(-2) - x.amin(-2))[..., None]
            median_gap, step = (gap.where(gap > 0, full_range) for gap in (median_gap, step))
        margin = (high - low) / 2 + median_gap
        low, high = low - margin, high + margin

        is_tied = values == quantiles.movedim(-1, 0)[..., None]
        tied_fraction, mode_index = (sorted_weights * is_tied).sum(-1, keepdim=True).clamp(max=1).max(0)
        mode = quantiles.gather(-1, mode_index)
        extent = (high - low).where(step > 0, 1.0)
        return cls(*(t.mT for t in (median, low, high, step, tied_fraction, mode, extent)))

    def winsorise_and_scale(self, x: Tensor) -> Tensor:
        """Return `x` clamped to [low, high], centred on `median` and divided by `range`."""
        return (x.clamp(self.low, self.high) - self.median) / self.range

    def compute_floor(self, within_variances: Tensor, untied_variances: Tensor, cover_ties: bool) -> Tensor:
        """Return each column's variance floor, given its variance within clusters.

        If `cover_ties`, the floor also prevents a component from collapsing onto tied values. A sparse column
        is then treated as an indicator, whose squared step is the `untied_variances` of its other values.
        """
        squared_steps = self.step.square()
        has_variance = (within_variances > 0) & (squared_steps > 0)
        floor = RELATIVE_FLOOR * within_variances.where(has_variance, squared_steps)
        if cover_ties:
            sparse_steps = self.tied_fraction.pow(4) * untied_variances * (squared_steps > 0)
            floor = floor.maximum(squared_steps.maximum(sparse_steps) / _UNIFORM_VARIANCE_DIVISOR)
        # A constant column has no scale. It gets a geometric mean of the other floors, dominated by the
        # columns with the most ties, or else a floor relative to the largest median.
        column_weights = self.tied_fraction.pow(4) * (floor > 0)
        log_sum = column_weights.xlogy(floor).sum(-1, keepdim=True)
        mean_floor = (log_sum / column_weights.sum(-1, keepdim=True)).exp()
        squared_scale = self.median.square().amax(-1, keepdim=True)
        fallback = RELATIVE_FLOOR * squared_scale.where(squared_scale > 0, 1.0)
        return floor.where(floor > 0, mean_floor.where(mean_floor > 0, fallback))
