"""The exact E-step for incomplete rows: the expected statistics of the complete ones, for any M-step."""

from collections.abc import Callable
from functools import reduce
from operator import add
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from stm.kernels import ActiveSet, Statistics
from stm.kernels.sparse import MIN_LOG_RESPONSIBILITY
from stm.mixtures.floor_correction import FloorCorrection
from stm.mixtures.missing.marginals import ChunkScores, Marginals
from stm.mixtures.missing.patterns import RowChunk, plan_chunks, sort_by_pattern
from stm.mixtures.mixture import Mixture
from stm.numerics.families import StudentT
from stm.numerics.linalg import to_widest_float, use_full_precision

_MIN_RESPONSIBILITY = 1e-20  # Smaller ones become 0, since products with subnormal numbers are slow.
_MIN_COMPLETE_ELEMENTS = 2**13  # With fewer, complete rows join the chunks, which saves a second E-step.


class _Sums(NamedTuple):
    """Sums over rows, with responsibilities r, latent weights u and completed offsets e from the means."""

    log_likelihood: Tensor
    masses: Tensor  # (m, ..., K): of r, and for heavy tails of r times the other `_compute_latent_terms`.
    first_moments: Tensor  # Of r u e.
    second_moments: Tensor  # Of r u e eᵀ.
    scatter: Tensor  # Of r times the conditional scatter. In a scale mixture, u cancels in that term.
    missing_mass: Tensor  # (..., K, d): of r, over the rows that lack each column.


class IncompleteRows:
    """Rows `x` (n, d) that may hold NaN, with optional `weights` (n,). They are sorted and chunked once.

    Attributes:
        indices: Those of the rows that are scored in chunks, in that order. The other rows are complete.
    """

    def __init__(self, x: Tensor, weights: Tensor | None) -> None:
        self.x, self.weights = x, x.new_ones(len(x)) if weights is None else weights
        order, missing_counts = sort_by_pattern(x)
        chunked_count = int(missing_counts.count_nonzero())
        if chunked_count and (len(x) - chunked_count) * x.shape[1] < _MIN_COMPLETE_ELEMENTS:
            chunked_count = len(x)
        self.indices, complete_indices = order.tensor_split([chunked_count])
        self._missing_counts = missing_counts[:chunked_count]
        self._complete_block = x[complete_indices], self.weights[complete_indices]
        self._plan: tuple[list[tuple[int, int]], torch.dtype] | None = None
        self._chunks: list[tuple[RowChunk, Tensor]] = []

    def compute_statistics(self, mixture: Mixture, floor: Tensor) -> Statistics:
        """Return the statistics of all rows, under a mixture or a batch of them. `floor` is (..., 1, d)."""
        parts = self.compute_complete_statistics(mixture), self.compute_chunked_statistics(mixture, floor)
        return reduce(add, filter(None, parts))

    def compute_complete_statistics(
        self, mixture: Mixture, active_sets: list[ActiveSet] | None = None
    ) -> Statistics | None:
        """Return the statistics of the rows outside `indices`, or None if all rows are in it."""
        if 0 < len(self.indices) == len(self.x):
            return None
        return mixture.compute_statistics(*self._complete_block, active_sets)

    @torch.no_grad()
    def compute_chunked_statistics(
        self, mixture: Mixture, floor: Tensor, on_scores: Callable[[Tensor], None] | None = None
    ) -> Statistics | None:
        """Return the statistics of the rows at `indices`, or None if there are none.

        `on_scores` is called with each chunk's log joint (..., K, n), minus each row's maximum.
        """
        if not len(self.indices):
            return None
        with use_full_precision(self.x.device):
            marginals = Marginals(mixture, self.x)
            accumulator = _Accumulator(marginals, floor)
            sums = (accumulator.sum_chunk(*chunk, on_scores) for chunk in self._get_chunks(marginals))
            totals = reduce(lambda a, b: _Sums(*map(Tensor.add_, a, b, strict=True)), sums)
            return accumulator.convert_to_statistics(totals)

    def _get_chunks(self, marginals: Marginals) -> list[tuple[RowChunk, Tensor]]:
        layout, dtype = (
            plan_chunks(self._missing_counts, marginals.count_elements, self.x.device),
            marginals.dtype,
        )
        if (layout, dtype) != self._plan:
            self._plan, self._chunks = (layout, dtype), []
            for indices, (_, slot_count) in zip(
                self.indices.split([size for size, _ in layout]), layout, strict=True
            ):
                chunk = RowChunk.from_rows(self.x.index_select(0, indices).to(dtype), slot_count)
                self._chunks.append((chunk, self.weights[indices].to(dtype)))
        return self._chunks


class _Accumulator:
    """Sums the statistics of chunks under one mixture, given the variance `floor` that the M-step adds.

    The M-step assumes that every row has all d dimensions, of which `FloorCorrection.floored` do not vary. So
    each row's latent weight is computed in its own effective dimensions, and then converted to those.
    """

    def __init__(self, marginals: Marginals, floor: Tensor) -> None:
        self.marginals, self.mixture, self.floor = marginals, marginals.mixture, floor
        self.family = self.mixture.family.map(lambda t: t[..., None])
        self.correction = FloorCorrection.from_mixture(self.mixture, floor)
        self.count_floored = (
            marginals.conditioner.create_floor_counter(floor) if isinstance(self.family, StudentT) else None
        )

    def sum_chunk(
        self, chunk: RowChunk, weights: Tensor, on_scores: Callable[[Tensor], None] | None
    ) -> _Sums:
        scores = self.marginals.score_chunk(chunk)
        log_joint, offsets = scores.log_joint, scores.conditional.offsets
        log_joint -= (peak := log_joint.amax(-2, keepdim=True))
        if on_scores:
            on_scores(log_joint)
        densities = log_joint.clamp_(min=MIN_LOG_RESPONSIBILITY).exp_()
        total = F.threshold(densities, _MIN_RESPONSIBILITY, 0.0, inplace=True).sum(-2, keepdim=True)
        responsibilities = scaled = densities.mul_(weights / total)
        terms = to_widest_float(responsibilities)[None]
        if self.family.heavy:
            terms = self._compute_latent_terms(scores, chunk) * terms
            scaled = (terms[1] * self.correction.mean_weight[..., None]).to(offsets)
            responsibilities = responsibilities * self.correction.mean_weight[..., None].to(offsets)
        weighted_offsets = offsets * scaled.unsqueeze(-2)
        sums = (
            (total.log_().add_(peak) @ weights)[..., 0],
            terms.sum(-1),
            weighted_offsets.sum(-1),
            self.mixture.structure.moments(weighted_offsets, offsets),
            self.marginals.conditioner.sum_scatter(scores.conditional, chunk, responsibilities),
            responsibilities @ (1 - chunk.observed_mask).T,
        )
        return _Sums(*map(to_widest_float, sums))

    def _compute_latent_terms(self, scores: ChunkScores, chunk: RowChunk) -> Tensor:
        """Return 1, u, log u and `expected_excess`, as (4, ..., K, n), in each row's effective dimensions."""
        delta, dims = to_widest_float(scores.delta), to_widest_float(scores.observed_counts)
        if self.count_floored:
            dims = (dims - self.count_floored(scores.conditional, chunk)).clamp_(min=0)
        ones, evaluate = torch.ones_like(delta), self.marginals.evaluate_by_count
        latent_weights = evaluate(self.family.weigh, dims, ones, delta)
        excess = evaluate(self.family.expected_excess, dims)
        return torch.stack([ones, latent_weights, latent_weights.log(), excess.expand_as(delta)])

    def convert_to_statistics(self, sums: _Sums) -> Statistics:
        structure, family, dim = self.mixture.structure, self.mixture.family, self.mixture.dim
        mass = scaled_mass = sums.masses[0]
        log_scaled_mass = torch.zeros_like(mass)
        if family.heavy:
            (_, scaled_mass, log_scaled_mass, excess), (floored, mean_weight, tail_ratio) = (
                sums.masses,
                self.correction,
            )
            # E[log u] − log E[u] depends on the number of dimensions.
            full_excess = family.expected_excess(dim) / tail_ratio
            if self.count_floored:  # Sparse columns enlarge the excess by the same factor in every row.
                excess = excess * (full_excess / family.expected_excess(dim - floored))  # type: ignore[arg-type]
            gap = excess - mass * full_excess
            scaled_mass, log_scaled_mass = (
                scaled_mass * mean_weight,
                log_scaled_mass + gap + mass * mean_weight.log(),
            )
        # The M-step adds the floor for every row. A missing value's conditional scatter already includes it,
        # so it would accumulate over the steps.
        floor_moments = structure.diagonal_moments(structure.pooled(sums.missing_mass.mT).mT * self.floor)
        second_moments = sums.second_moments + self.marginals.conditioner.convert_to_moments(sums.scatter)
        return Statistics(
            sums.log_likelihood,
            mass,
            scaled_mass,
            log_scaled_mass,
            sums.first_moments,
            second_moments - floor_moments,
        )
