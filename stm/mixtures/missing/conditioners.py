"""Each component's distribution of a row's missing values M, given its observed values O.

With the precision matrix P = Σ⁻¹, the missing offsets from the mean have the conditional mean
−P_MM⁻¹ P_MO (x − μ)_O and the conditional scatter P_MM⁻¹, and det Σ_OO = det Σ det P_MM. So a row needs one
inverse of the size of M, which is usually much smaller than O.
"""

from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from stm.mixtures.low_rank import LowRank
from stm.mixtures.missing.patterns import RowChunk, sum_by_index
from stm.mixtures.scatter import Scatter
from stm.mixtures.structures import Diagonal
from stm.numerics.linalg import (
    compute_cholesky,
    compute_half_log_det,
    compute_outer_product,
    get_diagonal,
    get_inplace_output,
    invert_lower_triangular,
    is_traced,
)

_MAX_SWEPT_SIZE = 16  # For larger matrices, LAPACK's cost per call is less than the sweep's extra arithmetic.
_MAX_IGNORED_DEPENDENCE = 0.5  # Dimensions at the floor that no single column explains.
_MAX_DENSE_LOW_RANK_DIM = 32  # Up to here, low-rank scatter is conditioned faster as a dense matrix.


class Conditional(NamedTuple):
    """The result of conditioning on a chunk. The axis K has length 1 in terms of a tied scatter matrix."""

    offsets: Tensor  # (..., K, d, n): x − μ, with the conditional means in the missing entries.
    half_log_det: Tensor  # (..., K, n): ½ log det P_MM.
    scatter_terms: tuple[Tensor, ...]  # Those from which `sum_scatter` forms P_MM⁻¹.


type FloorCounter = Callable[[Conditional, RowChunk], Tensor]


class Conditioner(ABC):
    """The algorithm for one scatter structure. It computes in `dtype`, and is differentiable."""

    def __init__(self, structure: Scatter, dtype: torch.dtype) -> None:
        self.structure = structure

    @abstractmethod
    def count_elements(self, slot_count: int) -> int:
        """Return the size of the largest matrix that `condition` forms for one row and component."""

    @abstractmethod
    def condition(self, offsets: Tensor, chunk: RowChunk) -> Conditional:
        """Condition on `offsets` (..., K, d, n) from the means, whose missing entries are zero."""

    @abstractmethod
    def sum_scatter(self, conditional: Conditional, chunk: RowChunk, weights: Tensor) -> Tensor:
        """Return Σ w P_MM⁻¹ over a chunk's rows for `weights` (..., K, n), in a form that can be added."""

    @abstractmethod
    def convert_to_moments(self, sums: Tensor) -> Tensor:
        """Return the structure's moments from the total of `sum_scatter`."""

    def create_floor_counter(self, floor: Tensor) -> FloorCounter:
        """Return the function that gives tr Σ_OO⁻¹ F (..., K, n) for the variance `floor` F.

        That counts a row's observed dimensions that are at the floor. The default takes each column alone.
        """
        fractions = self.structure.inverse_variances() * floor
        return lambda _, chunk: fractions @ chunk.observed_mask.to(fractions)


class DiagonalConditioner(Conditioner):
    """Within a component, the missing values are uncorrelated with the observed ones."""

    def __init__(self, structure: Scatter, dtype: torch.dtype) -> None:
        super().__init__(structure, dtype)
        self.log_deviations = (structure.variances().log() / 2).to(dtype)

    def count_elements(self, slot_count: int) -> int:
        return 1

    def condition(self, offsets: Tensor, chunk: RowChunk) -> Conditional:
        return Conditional(offsets, self.log_deviations @ (chunk.observed_mask - 1), ())

    def sum_scatter(self, conditional: Conditional, chunk: RowChunk, weights: Tensor) -> Tensor:
        return weights @ (1 - chunk.observed_mask).T

    def convert_to_moments(self, sums: Tensor) -> Tensor:
        return self.structure.moments(sums[..., None], self.structure.variances()[..., None])


class DenseConditioner(Conditioner):
    """For any structure: gathers each pattern's P_MM from P, which is scaled to a unit diagonal."""

    def __init__(self, structure: Scatter, dtype: torch.dtype) -> None:
        super().__init__(structure, dtype)
        precisions = structure.precisions
        self.scales = get_diagonal(precisions).rsqrt()
        self.row_scaled_precisions = (precisions * self.scales[..., None]).to(dtype)
        entries = (precisions * compute_outer_product(self.scales, self.scales)).flatten(-2).to(dtype)
        self.entries = F.pad(F.pad(entries, (0, 1)), (0, 1), value=1.0)  # For `compute_entry_indices`.

    def count_elements(self, slot_count: int) -> int:
        return slot_count**2

    def condition(self, offsets: Tensor, chunk: RowChunk) -> Conditional:
        columns, slot_mask, entry_indices = chunk.columns, chunk.slot_mask, chunk.compute_entry_indices()
        inverses, half_log_det = _invert_matrices(
            _gather_entries(self.entries, entry_indices), chunk.usage_counts
        )
        scales = _gather_entries(self.scales.to(offsets), columns)
        half_log_det = half_log_det - (scales.log() * slot_mask).sum(-2)

        row_columns = chunk.expand_to_rows(columns).expand(*offsets.shape[:-2], -1, -1)
        gradients = (self.row_scaled_precisions @ offsets).gather(-2, row_columns)
        solutions = (chunk.expand_to_rows(inverses) * gradients.unsqueeze(-3)).sum(-2)
        shifts = solutions * chunk.expand_to_rows(-scales * slot_mask)
        return Conditional(
            offsets.scatter_add(-2, row_columns, shifts),
            chunk.expand_to_rows(half_log_det),
            (inverses, entry_indices),
        )

    def sum_scatter(self, conditional: Conditional, chunk: RowChunk, weights: Tensor) -> Tensor:
        inverses, entry_indices = conditional.scatter_terms
        weights = chunk.sum_by_pattern(self.structure.pooled(weights.mT).mT)
        weighted = (inverses * weights[..., None, None, :]).flatten(-3)
        return sum_by_index(weighted, entry_indices.flatten(), self.entries.shape[-1])

    def convert_to_moments(self, sums: Tensor) -> Tensor:
        dim = self.scales.shape[-1]
        matrices = sums[..., : dim**2].unflatten(-1, (dim, dim)) * self.scales[..., None]
        return self.structure.moments(matrices, torch.diag_embed(self.scales))

    def create_floor_counter(self, floor: Tensor) -> FloorCounter:
        """Count dependent columns too, which one missing value makes independent."""
        structure = self.structure
        total = (structure.inverse_variances() * floor).sum(-1)
        if (total - (floor / structure.variances()).sum(-1)).max() < _MAX_IGNORED_DEPENDENCE:
            return super().create_floor_counter(floor)
        # Σ_OO⁻¹ = P − P_·M P_MM⁻¹ P_M·
        roots = structure.precisions * self.scales[..., None] * floor.sqrt().unsqueeze(-2)
        entries = F.pad((roots @ roots.mT).flatten(-2), (0, 2)).to(self.entries)

        def count_floored(conditional: Conditional, chunk: RowChunk) -> Tensor:
            inverses, entry_indices = conditional.scatter_terms
            reductions = (inverses * _gather_entries(entries, entry_indices)).sum((-3, -2))
            return total[..., None] - chunk.expand_to_rows(reductions)

        return count_floored


class LowRankConditioner(Conditioner):
    """With P = Ψ⁻¹ − AAᵀ and U = Ψ^½ A, Woodbury's identity inverts P_MM by N = I − U_Mᵀ U_M, of size r."""

    def __init__(self, structure: LowRank, dtype: torch.dtype) -> None:
        super().__init__(structure, dtype)
        self.noise, self.noise_variances = (
            DiagonalConditioner(structure.noise, dtype),
            structure.noise.entries,
        )
        deviations = self.noise_variances.sqrt()[..., None]
        self.axes, self.scaled_axes, self.loadings = (
            (structure.axes * deviations**power).to(dtype) for power in range(3)
        )

    def count_elements(self, slot_count: int) -> int:
        rank = self.axes.shape[-1]
        return rank * max(rank, slot_count)

    def condition(self, offsets: Tensor, chunk: RowChunk) -> Conditional:
        missing_axes = self.scaled_axes[..., chunk.columns.T, :] * chunk.slot_mask.T[..., None]
        identity = torch.eye(self.axes.shape[-1], dtype=offsets.dtype, device=offsets.device)
        inverses, half_log_det = _invert_by_cholesky(identity - missing_axes.mT @ missing_axes)
        factors = (chunk.expand_to_rows(inverses, -3) @ (offsets.mT @ self.axes)[..., None])[..., 0]
        return Conditional(
            offsets.addcmul(self.loadings @ factors.mT, 1 - chunk.observed_mask),
            chunk.expand_to_rows(half_log_det) + self.noise.condition(offsets, chunk).half_log_det,
            (inverses, missing_axes),
        )

    def sum_scatter(self, conditional: Conditional, chunk: RowChunk, weights: Tensor) -> Tensor:
        inverses, missing_axes = conditional.scatter_terms
        weighted = missing_axes @ (inverses * chunk.sum_by_pattern(weights)[..., None, None])
        # Each column's sum of U N⁻¹, and the missing weight.
        sums = torch.zeros_like(self.axes).index_add_(-2, chunk.columns.T.flatten(), weighted.flatten(-3, -2))
        return torch.cat([self.noise.sum_scatter(conditional, chunk, weights)[..., None], sums], -1)

    def convert_to_moments(self, sums: Tensor) -> Tensor:
        missing_weights, products = sums.tensor_split([1], -1)
        diagonal = missing_weights + (products * self.scaled_axes).sum(-1, keepdim=True)
        variances = self.noise_variances[..., None]
        return torch.cat([diagonal * variances, products * variances.sqrt()], -1)


def create_conditioner(structure: Scatter, dim: int, dtype: torch.dtype, is_for_tracing: bool) -> Conditioner:
    """Return the fastest conditioner for `structure`. If `is_for_tracing`, it uses no Cholesky factors."""
    if isinstance(structure, Diagonal):
        return DiagonalConditioner(structure, dtype)
    if isinstance(structure, LowRank) and dim > _MAX_DENSE_LOW_RANK_DIM and not is_for_tracing:
        return LowRankConditioner(structure, dtype)
    return DenseConditioner(structure, dtype)


def _gather_entries(table: Tensor, indices: Tensor) -> Tensor:
    """Return `table[..., indices]`. `gather` is several times as fast as indexing."""
    return table.gather(-1, indices.flatten().expand(*table.shape[:-1], -1)).unflatten(-1, indices.shape)


def _invert_matrices(matrices: Tensor, usage_counts: Sequence[int]) -> tuple[Tensor, Tensor]:
    """Return the inverses and ½ log det of `matrices` (..., m, m, g), which are correlation matrices.

    Row j differs from the identity's only in the first `usage_counts[j]` of them. They may be overwritten.
    """
    size = matrices.shape[-2]
    if size > _MAX_SWEPT_SIZE and not is_traced():  # ONNX has no Cholesky factorisation.
        inverses, half_log_det = _invert_by_cholesky(matrices.movedim(-1, -3))
        return inverses.movedim(-3, -1), half_log_det
    # The sweep operator, vectorised along the last axis. With 1 subtracted from the pivot in its row, each
    # sweep is one rank-one update, and the result is 2 I minus the inverse. No pivot exceeds 1.
    identity, pivots = torch.eye(size, dtype=matrices.dtype, device=matrices.device)[..., None], []
    is_in_place = get_inplace_output(matrices) is not None
    for index, usage_count in enumerate(usage_counts):
        active = matrices.narrow(-1, 0, usage_count) if is_in_place else matrices
        row = active.select(-3, index) - identity[index]
        pivot = (row.narrow(-2, index, 1) + 1).clamp(min=torch.finfo(row.dtype).eps)
        factors = row.unsqueeze(-2), (row / pivot).unsqueeze(-3)
        if is_in_place:
            active.addcmul_(*factors, value=-1)
            pivot = F.pad(pivot, (0, matrices.shape[-1] - usage_count), value=1.0)
        else:
            matrices = matrices.addcmul(*factors, value=-1)
        pivots.append(pivot)
    inverses = torch.sub(2 * identity, matrices, out=matrices if is_in_place else None)
    return inverses, torch.cat(pivots, -2).log().sum(-2) / 2


def _invert_by_cholesky(matrices: Tensor) -> tuple[Tensor, Tensor]:
    factors = compute_cholesky(matrices)
    whiteners = invert_lower_triangular(factors)
    return whiteners.mT @ whiteners, compute_half_log_det(factors)
