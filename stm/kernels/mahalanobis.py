"""Kernels for δ = (x−μ)ᵀΣ⁻¹(x−μ) and moments: one for any scatter structure, and two for full scatter."""

from collections.abc import Callable
from functools import cached_property

import torch
import torch.nn.functional as F
from torch import Tensor

from stm.kernels import quadratic
from stm.kernels.operands import Components, DistanceKernel
from stm.numerics.linalg import (
    compute_row_products,
    get_chunk_size,
    get_diagonal,
    multiply_matrix_vector,
    to_widest_float,
)

# The maximum rounding error in a typical δ that the expanded square may cause.
TOLERANCE = {torch.float32: 2e-2, torch.float64: 1e-10}
_MIN_WIDE_DIM = 96  # from this d on, a loop of products is faster than one batched product
_MAX_DIRECT_ELEMENTS = 2**24  # n·K·d, up to which the direct formula costs a GPU less than more launches
_MAX_RECOMPUTED_FRACTION = 0.05  # of the entries of δ; with more inaccurate ones, all are recomputed
# The expanded square is faster than whitening if these amortise its features and its table.
_MAX_DIM_PER_COMPONENT, _MAX_WIDE_DIM_PER_COMPONENT = 16, 4
_MIN_EXPANDED_ELEMENTS = 2**17  # n·K·d


class DirectDistanceKernel(DistanceKernel):
    """δ from each row's offset to each mean, by the structure's own formula. Exact and differentiable."""

    def __init__(self, components: Components, like: Tensor) -> None:
        self.scatter, self.means = components.scatter, components.means.to(like)
        self.chunk_size = get_chunk_size(self.means.numel(), like.device)

    def evaluate_chunk(self, x: Tensor) -> tuple[Tensor, Tensor, None]:
        # With the rows along the last axis, every operator is vectorised however small d and K are.
        offsets = x.mT.contiguous().unsqueeze(-3) - self.means[..., None]
        return self.scatter.distances(offsets).mT, offsets, None

    def sum_moments(self, offsets: Tensor, weights: Tensor) -> Tensor:
        weighted = offsets * weights.mT.unsqueeze(-2)
        second = self.scatter.moments(weighted, offsets)
        self.moment_shape = second.shape
        return torch.cat([weighted.sum(-1).flatten(-2), second.flatten(-3)], -1)

    def unpack_moments(self, sums: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        first, second = sums.tensor_split([self.means.shape[-2:].numel()], -1)
        return first.reshape(self.means.shape), second.reshape(self.moment_shape), to_widest_float(self.means)


class WhitenedDistanceKernel(DistanceKernel):
    """δ = ‖W(x − μ)‖², accurate however far apart or thin the components are, and differentiable."""

    def __init__(self, components: Components, like: Tensor) -> None:
        self.factors = components.factors
        self.means, self.whiteners = components.means.to(like), components.whiteners.to(like)
        self.chunk_size = get_chunk_size(components.means.numel(), like.device)

    def compute_distances(self, x: Tensor) -> Tensor:
        if x.is_cpu and x.shape[1] >= _MIN_WIDE_DIM:
            whitened_rows = (
                compute_row_products(x - m, w) for m, w in zip(self.means, self.whiteners, strict=True)
            )
            return torch.stack([torch.linalg.vecdot(whitened, whitened) for whitened in whitened_rows], 1)
        return super().compute_distances(x)

    def evaluate_chunk(self, x: Tensor) -> tuple[Tensor, Tensor, None]:
        whitened = (x - self.means[:, None]) @ self.whiteners.mT
        return torch.linalg.vecdot(whitened, whitened).T.contiguous(), whitened, None

    def sum_moments(self, whitened: Tensor, weights: Tensor) -> Tensor:
        weighted = whitened * weights.T[..., None]
        return torch.cat([weighted.mT @ whitened, weighted.sum(1, keepdim=True)], 1)

    def unpack_moments(self, sums: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        first = multiply_matrix_vector(self.factors, sums[:, -1])
        second = self.factors @ sums[:, :-1] @ self.factors.mT
        return first, second, to_widest_float(self.means)


class ExpandedDistanceKernel(DistanceKernel):
    """δ as one product with the quadratic features of (x, 1), with a check for catastrophic cancellation."""

    def __init__(self, components: Components, like: Tensor) -> None:
        dim, self.exact_kernel = components.means.shape[1], WhitenedDistanceKernel(components, like)
        self.centre = components.means.sort(0).values[len(components.means) // 2].to(like)
        offsets = components.means - to_widest_float(self.centre)
        self.column_scales = (components.factors.square().sum(2).sqrt() + offsets.abs()).mean(0).to(like)
        whiteners = components.whiteners
        affine = torch.cat(
            [
                whiteners * to_widest_float(self.column_scales),
                -multiply_matrix_vector(whiteners, offsets)[..., None],
            ],
            2,
        )
        precisions = (affine.mT @ affine).to(like)
        self.table = quadratic.pack_matrices(precisions)
        # The error is about eps Σ P_ii x_i². It is compared with δ plus the family's resolution.
        relative_eps = torch.finfo(like.dtype).eps * dim / TOLERANCE[like.dtype]
        self.error_coefficients = get_diagonal(precisions) * relative_eps
        self.error_coefficients[:, -1] -= components.family.resolution(dim)
        self.chunk_size = get_chunk_size(max(self.table.shape), like.device)
        self.row_count = len(like)

    @cached_property
    def evaluate_forms(self) -> Callable[[Tensor], Tensor]:
        return quadratic.create_form_evaluator(self.table, self.row_count)

    def compute_distances(self, x: Tensor) -> Tensor:
        points = self._standardise_rows(x)
        delta = self.evaluate_forms(points)
        margins = self._compute_accuracy_margins(points, delta)
        [inaccurate_rows] = (margins.amin(1) > 0).logical_not_().nonzero().T
        if len(inaccurate_rows) == 0:
            return delta.clamp_(min=0)
        row_positions, component_indices = (margins[inaccurate_rows] > 0).logical_not_().nonzero().T
        if len(row_positions) > _MAX_RECOMPUTED_FRACTION * delta.numel():
            return self.exact_kernel.compute_distances(x)
        chunk_size = get_chunk_size(x.shape[1] ** 2, x.device)
        for row, k in zip(
            inaccurate_rows[row_positions].split(chunk_size), component_indices.split(chunk_size), strict=True
        ):
            whitened = multiply_matrix_vector(
                self.exact_kernel.whiteners.index_select(0, k), x[row] - self.exact_kernel.means[k]
            )
            delta[row, k] = whitened.square().sum(1)
        return delta.clamp_(min=0)

    def evaluate_chunk(self, x: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        points = self._standardise_rows(x)
        features = quadratic.compute_features(points)
        delta = compute_row_products(features, self.table)
        is_inaccurate = ~(self._compute_accuracy_margins(points, delta).amin(1) > 0)
        return delta.clamp_(min=0), features, is_inaccurate

    def sum_moments(self, features: Tensor, weights: Tensor) -> Tensor:
        return compute_row_products(weights.T, features.T)

    def unpack_moments(self, sums: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        scales = to_widest_float(self.column_scales)
        moments = quadratic.unpack_sums(sums, len(scales) + 1)[:, :-1] * scales[:, None]
        return moments[..., -1], moments[..., :-1] * scales, to_widest_float(self.centre)

    def _standardise_rows(self, x: Tensor) -> Tensor:
        return F.pad((x - self.centre).div_(self.column_scales), (0, 1), value=1.0)

    def _compute_accuracy_margins(self, points: Tensor, delta: Tensor) -> Tensor:
        """(n, K), positive where the estimated rounding error of δ is within `TOLERANCE`."""
        return compute_row_products(points * points, -self.error_coefficients).add_(delta)


def select_structured_kernel(components: Components, x: Tensor) -> DistanceKernel:
    """The structure's own kernel, unless the synchronisation in its accuracy check would dominate."""
    if not x.is_cpu and x.shape[-2] * components.means.numel() <= _MAX_DIRECT_ELEMENTS:
        return DirectDistanceKernel(components, x)
    return components.scatter.way(components, x)


def select_distance_kernel(components: Components, x: Tensor) -> DistanceKernel:
    """The fastest kernel for these components and the shape of x."""
    if not components.is_dense:
        return select_structured_kernel(components, x)
    component_count, dim = components.means.shape
    ratio = _MAX_DIM_PER_COMPONENT if dim < _MIN_WIDE_DIM else _MAX_WIDE_DIM_PER_COMPONENT
    max_dim = component_count * ratio
    if dim <= min(max_dim, len(x)) and len(x) * component_count * dim >= _MIN_EXPANDED_ELEMENTS:
        return ExpandedDistanceKernel(components, x)
    return WhitenedDistanceKernel(components, x)
