"""The densities of each row's observed values, under each component."""

from collections.abc import Callable
from functools import reduce
from operator import add
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.utils.checkpoint import checkpoint

from stm.mixtures.missing.conditioners import Conditional, create_conditioner
from stm.mixtures.missing.patterns import RowChunk, plan_chunks, sort_by_pattern
from stm.mixtures.mixture import Mixture
from stm.mixtures.scatter import Scatter
from stm.numerics.families import Gaussian, StudentT
from stm.numerics.linalg import get_widest_float_dtype, is_grad_required, is_traced
from stm.numerics.tracing import call_outside_tracing, is_exporting_eagerly

# Of Σ_j Σ_jj P_jj, which bounds the rounding error of a conditional mean in multiples of the dtype's eps.
_MAX_FLOAT32_CONDITION = 1e4
_MAX_STORED_CHUNKS = 32  # With more, a backward pass recomputes each chunk, which bounds its memory.


class ChunkScores(NamedTuple):
    """The terms of log π_k f_k(x_O) = bias + log_kernel. Components are along axis −2, and rows along −1."""

    conditional: Conditional
    observed_counts: Tensor  # (n,)
    delta: Tensor
    bias: Tensor
    log_kernel: Tensor

    @property
    def log_joint(self) -> Tensor:
        return self.bias + self.log_kernel


class Marginals:
    """The marginals of a mixture, or of a batch of mixtures, for rows (n, d) with the dtype of `like`."""

    def __init__(self, mixture: Mixture, like: Tensor, is_for_tracing: bool = False) -> None:
        self.mixture, structure = mixture, mixture.structure
        is_dtype_sufficient = like.dtype == mixture.means.dtype or (
            not is_for_tracing and _is_well_conditioned(structure)
        )
        self.dtype = like.dtype if is_dtype_sufficient else get_widest_float_dtype(like.device)
        self.conditioner = create_conditioner(structure, mixture.dim, self.dtype, is_for_tracing)
        self.means = mixture.means.to(self.dtype)[..., None]
        self.family = mixture.family.map(lambda t: t[..., None].to(self.dtype))
        family_by_count = mixture.family.map(lambda t: t[..., None].expand(*t.shape, mixture.dim + 1))
        possible_counts = torch.arange(mixture.dim + 1, device=like.device).to(mixture.means)
        bias = (mixture.log_weights - structure.half_log_det)[..., None]
        normalisers = self.evaluate_by_count(family_by_count.log_normalizer, possible_counts)
        self.bias_by_count = (bias + normalisers).to(self.dtype)

    def score_chunk(self, chunk: RowChunk) -> ChunkScores:
        offsets = chunk.values.addcmul(self.means, chunk.observed_mask, value=-1)
        conditional = self.conditioner.condition(offsets, chunk)
        # The conditional means minimise δ, so their rounding errors have only a second-order effect on it.
        delta = self.mixture.structure.distances(conditional.offsets)
        counts = chunk.observed_mask.sum(0)
        bias = self.bias_by_count.gather(-1, counts.long().expand_as(delta)) - conditional.half_log_det
        log_kernel = self.evaluate_by_count(self.family.log_kernel, counts, delta)
        return ChunkScores(conditional, counts, delta, bias, log_kernel)

    def map_rows(
        self,
        x: Tensor,
        reduce_scores: Callable[[ChunkScores], Tensor],
        map_complete_rows: Callable[[Tensor], Tensor] | None = None,
    ) -> Tensor:
        """Return a result (n, m) for the rows `x` (n, d) of one mixture, in their order and dtype.

        `reduce_scores` returns (m, n) for a chunk. `map_complete_rows` may be a faster way for complete rows.
        """
        if is_traced():
            return reduce_scores(self.score_chunk(RowChunk.from_traced_rows(x.to(self.dtype)))).T.to(x.dtype)

        def map_chunk(rows: Tensor, slot_count: int) -> Tensor:
            chunk = RowChunk.from_rows(rows.to(self.dtype), slot_count)
            return reduce_scores(self.score_chunk(chunk)).T.to(x.dtype)

        order, missing_counts = sort_by_pattern(x)
        chunks = plan_chunks(missing_counts[missing_counts > 0], self.count_elements, x.device)
        sizes = [size for size, _ in chunks]
        *chunk_rows, complete_rows = x.index_select(0, order).split([*sizes, len(x) - sum(sizes)])
        is_recomputed = len(chunks) > _MAX_STORED_CHUNKS and is_grad_required(x, *self.mixture.tensors())
        results = [
            checkpoint(map_chunk, rows, slot_count, use_reentrant=False, preserve_rng_state=False)
            if is_recomputed
            else map_chunk(rows, slot_count)
            for rows, (_, slot_count) in zip(chunk_rows, chunks, strict=True)
        ]
        if len(complete_rows):
            results.append(
                map_complete_rows(complete_rows) if map_complete_rows else map_chunk(complete_rows, 1)
            )
        sorted_results = torch.cat(results)
        return torch.empty_like(sorted_results).index_copy_(0, order, sorted_results)

    def evaluate_by_count(self, method: Callable[..., Any], counts: Tensor, *arguments: Tensor) -> Tensor:
        """Return a family's `method(*arguments, dim)`, where `counts` gives `dim` along the last axis."""
        if type(self.family) in (Gaussian, StudentT):  # Their formulas broadcast over `dim`.
            return method(*arguments, counts)
        dims = counts.unique().long().tolist()
        return reduce(add, ((counts == dim).to(counts) * method(*arguments, dim) for dim in dims))

    def count_elements(self, slot_count: int) -> int:
        """Return the size of the largest temporary tensor for one row with `slot_count` slots."""
        element_count = max(self.mixture.dim, self.conditioner.count_elements(slot_count))
        return self.mixture.log_weights.numel() * element_count


def create_marginals(mixture: Mixture, like: Tensor) -> Marginals:
    """Return `Marginals` for eager or traced rows. For ONNX, which lacks lgamma, they are constants."""
    if is_exporting_eagerly() and torch.onnx.is_in_onnx_export():
        return call_outside_tracing(lambda: Marginals(mixture, like, is_for_tracing=True))
    return Marginals(mixture, like, is_traced())


def _is_well_conditioned(structure: Scatter) -> bool:
    """Return whether submatrices of the precision matrices can be inverted accurately in float32."""
    return bool(
        (structure.variances() * structure.inverse_variances()).sum(-1).max() < _MAX_FLOAT32_CONDITION
    )
