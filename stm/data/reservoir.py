"""A bounded, weighted sample of a stream of rows, and a test of whether the stream's order matters."""

import math
from typing import NamedTuple, Self

import torch
from torch import Tensor

# The largest of about 10⁶ correlated standard normal statistics exceeds this with a probability near 1%.
_DRIFT_THRESHOLD = 5.5
_SPLIT_FRACTIONS = 64  # the number of segments, at whose boundaries a change is tested
_MEDIAN_ROW_COUNT = 256  # any threshold near a column's median has about the same power


class Reservoir(NamedTuple):
    """Rows (m, d) in order of arrival, and CPU weights (m,), which sum to the stream's total weight."""

    rows: Tensor
    weights: Tensor

    @property
    def total_weight(self) -> float:
        return float(self.weights.sum())

    @property
    def effective_size(self) -> float:
        """The number of equally weighted rows that give a mean of the same variance."""
        return self.total_weight**2 / float(self.weights.square().sum())

    def add_rows(self, rows: Tensor, weights: Tensor, capacity: int, generator: torch.Generator) -> Self:
        """Return the reservoir with `rows` appended, and resampled to `capacity` rows if it exceeds that.

        Systematic resampling keeps the order, and duplicates only rows above the mean weight of the result.
        """
        rows, weights = torch.cat([self.rows.to(rows), rows]), torch.cat([self.weights, weights])
        if len(rows) <= capacity:
            return type(self)(rows, weights)
        cumulative_weights = weights.cumsum(0)
        spacing = cumulative_weights[-1] / capacity
        offset = torch.rand((), generator=generator, dtype=weights.dtype, device="cpu")
        positions = (torch.arange(capacity, device="cpu") + offset) * spacing
        indices = torch.searchsorted(cumulative_weights, positions).clamp(max=len(rows) - 1)
        return type(self)(rows.index_select(0, indices.to(rows.device)), spacing.expand(capacity))

    def detect_drift(self) -> bool:
        """Return whether early and late rows differ significantly in a column's location or scale.

        It is a CUSUM test on signs, so it is independent of the model and robust to outliers.
        """
        segment_length = len(self.rows) // _SPLIT_FRACTIONS
        if segment_length == 0:
            return False
        rows = self.rows[-segment_length * _SPLIT_FRACTIONS :]
        stride = math.ceil(len(rows) / _MEDIAN_ROW_COUNT)
        offsets = rows - rows[::stride].nanmedian(0).values
        magnitudes = offsets.abs()
        indicators = (offsets > 0, magnitudes > magnitudes[::stride].nanmedian(0).values)
        counts = torch.cat([t.float().unflatten(0, (-1, segment_length)).sum(1) for t in indicators], 1)
        probabilities = counts.sum(0) / len(rows)
        excess = (counts - segment_length * probabilities).cumsum(0)[:-1]
        fractions = torch.arange(1, _SPLIT_FRACTIONS, device=rows.device)[:, None] / _SPLIT_FRACTIONS
        variances = len(rows) * fractions * (1 - fractions) * probabilities * (1 - probabilities)
        # Adding 1 discounts rare indicators, whose counts are far from normal.
        return bool((excess.square() > _DRIFT_THRESHOLD**2 * (variances + 1)).any())
