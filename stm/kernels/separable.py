"""δ and moments for diagonal, tied and low-rank scatter, as a few products with no n×K×d tensor.

Each kernel expands the square about a centre, which cancels if components are narrow and far from it.
`build_accurate_kernel` then falls back to float64, and after that to the direct formula.
"""

from collections.abc import Callable
from typing import ClassVar

import torch
import torch.nn.functional as F
from torch import Tensor

from stm.kernels.mahalanobis import TOLERANCE, DirectDistanceKernel
from stm.kernels.operands import Components, DistanceKernel
from stm.numerics.linalg import (
    can_read_without_sync,
    compute_row_products,
    get_chunk_size,
    get_widest_float_dtype,
    to_widest_float,
)

# A sparse weighted sum is faster if at most one weight in 12 is significant and rows have 128 columns.
_MIN_SPARSITY_RATIO, _MIN_SPARSE_DIM = 12, 128
_TOLERANCE_MARGIN = 8  # `term_magnitudes` is evaluated at the means, and rows have larger terms


class DiagonalScatter:
    """The base class by which the fused kernels recognise diagonal scatter matrices."""

    isotropic: ClassVar[bool] = False  # whether all `entries` of a component are equal
    entries: Tensor  # (..., K, d)


def average_columns(moments: Tensor) -> Tensor:
    """Diagonal `moments` (..., d, 1) with each entry replaced by their mean, for spherical scatter."""
    return moments.mean(-2, keepdim=True).expand_as(moments)


class DiagonalDistanceKernel(DistanceKernel):
    """δ = Σ_j p_j (x_j − μ_j)², as one product with the features (x², x)."""

    def __init__(self, means: Tensor, precisions: Tensor, dtype: torch.dtype) -> None:
        centre = (precisions * means).sum(-2, keepdim=True) / precisions.sum(-2, keepdim=True)
        self.centre = centre.detach().to(dtype)
        self.offsets = means - self.centre
        scaled_offsets = precisions * self.offsets
        self.table = torch.cat([precisions, -2 * scaled_offsets], -1).to(dtype)
        self.term_magnitudes = (scaled_offsets * self.offsets).sum(-1)  # (..., K), at each component's mean
        self.constants = self.term_magnitudes.unsqueeze(-2).to(dtype)
        self.chunk_size = get_chunk_size(
            2 * means.shape[:-2].numel() * max(self.table.shape[-2:]), means.device
        )

    def evaluate_chunk(self, x: Tensor) -> tuple[Tensor, Tensor, None]:
        points = x - self.centre
        features = torch.cat([points * points, points], -1)
        return (
            compute_row_products(features, self.table).add_(self.constants).clamp_(min=0).to(x),
            features,
            None,
        )

    def sum_moments(self, features: Tensor, weights: Tensor) -> Tensor:
        return _sum_weighted_rows(features, weights.to(features))

    def unpack_moments(self, sums: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        second, first = sums.chunk(2, -1)
        return first, second[..., None], to_widest_float(self.centre)


class SphericalDistanceKernel(DiagonalDistanceKernel):
    """The diagonal kernel, with the second moments averaged over the columns."""

    def unpack_moments(self, sums: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        first, second, origin = super().unpack_moments(sums)
        return first, average_columns(second), origin


class LowRankDistanceKernel(DiagonalDistanceKernel):
    """The diagonal δ minus ‖Aᵀ(x − μ)‖², for `axes` A (..., K, d, r). Second moments are diag(S) and S A."""

    def __init__(
        self, means: Tensor, precisions: Tensor, axes: Tensor, variances: Tensor, dtype: torch.dtype
    ) -> None:
        super().__init__(means, precisions, dtype)
        self.term_magnitudes = self.term_magnitudes + (precisions * variances).sum(-1)
        self.projection_shape = component_count, rank = axes.shape[-3], axes.shape[-1]
        self.axes = axes.mT.flatten(-3, -2).to(dtype)
        self.projected_means = (self.offsets.unsqueeze(-2) @ axes).transpose(-3, -2).to(dtype)
        self.chunk_size = min(
            self.chunk_size, get_chunk_size(means.shape[:-2].numel() * component_count * rank, means.device)
        )

    def evaluate_chunk(self, x: Tensor) -> tuple[Tensor, Tensor, None]:
        delta, features, _ = super().evaluate_chunk(x.to(self.table))
        projected = compute_row_products(features.chunk(2, -1)[1], self.axes)
        explained = (projected.unflatten(-1, self.projection_shape) - self.projected_means).square().sum(-1)
        return (delta - explained).clamp_(min=0).to(x), torch.cat([features, projected], -1), None

    def sum_moments(self, all_features: Tensor, weights: Tensor) -> Tensor:
        features, projected = all_features.tensor_split([self.table.shape[-1]], -1)
        weighted = (projected.unflatten(-1, self.projection_shape) * weights[..., None]).flatten(-2)
        sketch = compute_row_products(weighted.mT, features.chunk(2, -1)[1].contiguous().mT).unflatten(
            -2, self.projection_shape
        )
        return torch.cat(
            [super().sum_moments(features.contiguous(), weights).unflatten(-1, (2, -1)), sketch], -2
        )

    def unpack_moments(self, sums: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        return (
            sums[..., 1, :],
            torch.cat([sums[..., :1, :], sums[..., 2:, :]], -2).mT,
            to_widest_float(self.centre),
        )


class TiedDistanceKernel(DistanceKernel):
    """δ as a Euclidean distance, after whitening the rows once by the common W."""

    def __init__(self, means: Tensor, factors: Tensor, whiteners: Tensor, dtype: torch.dtype) -> None:
        self.centre = means.mean(-2, keepdim=True).detach().to(dtype)
        self.factors, self.whiteners = factors, whiteners.to(dtype)
        whitened_means = (means - self.centre) @ whiteners.mT
        self.table, self.term_magnitudes = (-2 * whitened_means).to(dtype), whitened_means.square().sum(-1)
        self.constants = self.term_magnitudes.unsqueeze(-2).to(dtype)
        self.chunk_size = get_chunk_size(2 * means.shape[:-2].numel() * max(means.shape[-2:]), means.device)

    def evaluate_chunk(self, x: Tensor) -> tuple[Tensor, Tensor, None]:
        whitened = compute_row_products(x - self.centre, self.whiteners)
        delta = (
            compute_row_products(whitened, self.table)
            .add_(self.constants)
            .add_(whitened.square().sum(-1, keepdim=True))
        )
        return delta.clamp_(min=0).to(x), whitened, None

    def sum_moments(self, whitened: Tensor, weights: Tensor) -> Tensor:
        return compute_row_products(
            torch.cat([whitened * weights.sum(-1, keepdim=True), weights], -1).mT, whitened.mT
        )

    def unpack_moments(self, sums: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        second, first = (sums @ self.factors.mT).tensor_split([sums.shape[-1]], -2)
        return first, (self.factors @ second).unsqueeze(-3), to_widest_float(self.centre)


def _sum_weighted_rows(rows: Tensor, weights: Tensor) -> Tensor:
    """weightsᵀ rows. On a CPU it skips weights below the rounding error of their row's largest."""
    component_count = weights.shape[-1]
    if (
        weights.ndim == 2
        and can_read_without_sync(weights)
        and component_count >= _MIN_SPARSITY_RATIO
        and rows.shape[-1] >= _MIN_SPARSE_DIM
    ):
        magnitudes = weights.abs()
        is_significant = magnitudes > magnitudes.amax(-1, keepdim=True) * torch.finfo(rows.dtype).eps
        if is_significant.count_nonzero() * _MIN_SPARSITY_RATIO < is_significant.numel():
            components, row_indices = is_significant.T.nonzero(as_tuple=True)
            starts = torch.searchsorted(components.contiguous(), torch.arange(component_count))
            pair_weights = weights[row_indices, components]
            return F.embedding_bag(row_indices, rows, starts, mode="sum", per_sample_weights=pair_weights)
    return compute_row_products(weights.mT, rows.mT)


def build_accurate_kernel(
    build: Callable[[torch.dtype], DiagonalDistanceKernel | TiedDistanceKernel],
    components: Components,
    like: Tensor,
) -> DistanceKernel:
    """`build(dtype)` for the narrowest dtype that is accurate enough, or else the direct kernel."""
    for dtype in dict.fromkeys([like.dtype, get_widest_float_dtype(like.device)]):
        kernel = build(dtype)
        if kernel.term_magnitudes.max() * torch.finfo(dtype).eps < TOLERANCE[like.dtype] / _TOLERANCE_MARGIN:
            return kernel
    return DirectDistanceKernel(components, like)
