"""Diagonal plus low-rank scatter, as in a mixture of factor analysers."""

import math
from dataclasses import dataclass
from functools import partial
from typing import Self

import torch
from torch import Tensor

from stm.kernels import separable
from stm.kernels.operands import Components, DistanceKernel
from stm.mixtures.scatter import MAX_TARGET_RATIO, Full, Scatter, draw_standard_normal
from stm.mixtures.structures import Diagonal
from stm.numerics.families import RawParameters
from stm.numerics.limits import check_count
from stm.numerics.linalg import compute_cholesky, compute_half_log_det, invert_lower_triangular
from stm.numerics.transfers import get_cached_constant
from stm.numerics.values import lazy_property

_INITIAL_LOADING_SCALE = 0.5  # the factors' standard deviation in each column, relative to the noise's


def _draw_directions(dim: int, rank: int, dtype: torch.dtype) -> Tensor:
    return torch.randn(dim, rank, generator=torch.Generator().manual_seed(0), dtype=dtype, device="cpu")


@dataclass(frozen=True)
class LowRank(Scatter):
    """Σ = WWᵀ + Ψ, with W = `loadings` and the diagonal Ψ = `scatter_root`² + floor.

    With the capacitance matrix I + WᵀΨ⁻¹W = LLᵀ and `axes` A = Ψ⁻¹W L⁻ᵀ, Woodbury's identity gives
    Σ⁻¹ = Ψ⁻¹ − AAᵀ. The moments of S are its diagonal followed by the projection S A, (..., K, d, 1 + r).
    """

    name, compact, settling_steps = "low-rank", True, 4
    loadings: Tensor  # (..., K, d, r)
    noise: Diagonal

    @classmethod
    def blank(cls, deviations: Tensor, rank: int | None) -> RawParameters:
        assert rank is not None
        # Random directions are almost never orthogonal to the data, and EM rotates them by power iteration.
        directions = get_cached_constant(
            _draw_directions, deviations.shape[-1], rank, torch.get_default_dtype(), like=deviations
        )
        loadings = deviations[..., None] * directions * (_INITIAL_LOADING_SCALE / math.sqrt(rank))
        return {**Diagonal.blank(deviations, None), "loadings": loadings}

    @classmethod
    def from_raw(cls, raw: RawParameters, floor: Tensor) -> Self:
        return cls(raw["loadings"].clone(), Diagonal.from_raw(raw, floor))

    def raw(self, floor: Tensor) -> RawParameters:
        return {**self.noise.raw(floor), "loadings": self.loadings}

    def dense(self) -> Tensor:
        return self.loadings @ self.loadings.mT + self.noise.dense()

    def fitted(self, moments: Tensor, floor: Tensor) -> Self:
        """Take one step of parameter-expanded EM for factor analysis, which converges faster than EM."""
        diagonal, projection = moments.tensor_split([1], -1)
        latent_factor = compute_cholesky(self._create_identity() + self.axes.mT @ projection)
        loadings = torch.linalg.solve_triangular(latent_factor.mT, projection, upper=True, left=False)
        return type(self)(
            loadings, self.noise.fitted(diagonal - loadings.square().sum(-1, keepdim=True), floor)
        )

    @classmethod
    def relative(cls, raw: RawParameters, gradients: RawParameters) -> RawParameters:
        return {**gradients, **Diagonal.relative(raw, gradients)}

    def direction(
        self, raw: RawParameters, relative: RawParameters, boost: Tensor
    ) -> tuple[RawParameters, Tensor]:
        steps, length = self.noise.direction(raw, relative, torch.zeros_like(boost))
        gradient = relative["loadings"]
        loading_step = self.noise.multiply(gradient) + self.loadings @ (self.loadings.mT @ gradient) / 2
        scale_gradient = 2 * relative["scatter_root"].sum(-1) + (gradient * self.loadings).sum((-2, -1))
        scale_step = (boost * scale_gradient / (2 * gradient.shape[-2]))[..., None]
        steps = {
            "scatter_root": steps["scatter_root"] + scale_step * raw["scatter_root"],
            "loadings": loading_step + scale_step[..., None] * self.loadings,
        }
        loading_length = (loading_step * gradient).sum(-2).amax(-1).clamp(min=0).sqrt()
        return steps, torch.stack([length, loading_length, 2 * scale_step[..., 0].abs()]).amax(0)

    @classmethod
    def validate_rank(cls, rank: int | None, dim: int) -> int:
        return max(1, math.isqrt(dim)) if rank is None else check_count("rank", rank, dim)

    @classmethod
    def n_parameters(cls, count: int, dim: int, rank: int | None) -> int:
        assert rank is not None
        return count * min(dim * (rank + 1) - rank * (rank - 1) // 2, dim * (dim + 1) // 2)

    @classmethod
    def rows_needed(cls, dim: int, rank: int | None) -> int:
        assert rank is not None
        return min(dim, 2 * rank + 2)

    @property
    def rank(self) -> int:
        return self.loadings.shape[-1]

    def _create_identity(self) -> Tensor:
        return torch.eye(self.rank, dtype=self.loadings.dtype, device=self.loadings.device)

    @lazy_property
    def _capacitance_tril(self) -> Tensor:
        return compute_cholesky(self._create_identity() + self.loadings.mT @ self.noise.solve(self.loadings))

    @lazy_property
    def _capacitance_tril_inverse(self) -> Tensor:
        return invert_lower_triangular(self._capacitance_tril)

    @lazy_property
    def axes(self) -> Tensor:
        return self.noise.solve(self.loadings) @ self._capacitance_tril_inverse.mT

    @lazy_property
    def half_log_det(self) -> Tensor:
        return self.noise.half_log_det + compute_half_log_det(self._capacitance_tril)

    def variances(self) -> Tensor:
        return self.loadings.square().sum(-1) + self.noise.entries

    def inverse_variances(self) -> Tensor:
        return self.noise.inverse_variances() - self.axes.square().sum(-1)

    def multiply(self, vectors: Tensor) -> Tensor:
        return self.loadings @ (self.loadings.mT @ vectors) + self.noise.multiply(vectors)

    def solve(self, vectors: Tensor) -> Tensor:
        return self.noise.solve(vectors) - self.axes @ (self.axes.mT @ vectors)

    def _compute_factor_means(self, offsets: Tensor) -> Tensor:
        return (self.axes @ self._capacitance_tril_inverse).mT.to(offsets) @ offsets

    def distances(self, offsets: Tensor) -> Tensor:
        factors = self._compute_factor_means(offsets)
        # A sum of squares avoids the cancellation in Ψ⁻¹ − AAᵀ.
        return self.noise.distances(offsets - self.loadings.to(offsets) @ factors) + factors.square().sum(-2)

    def way(self, components: Components, like: Tensor) -> DistanceKernel:
        operands = components.means, self.noise.inverse_variances(), self.axes, self.variances()
        return separable.build_accurate_kernel(
            partial(separable.LowRankDistanceKernel, *operands), components, like
        )

    def draw(self, component: int, n: int, generator: torch.Generator | None) -> Tensor:
        explained = draw_standard_normal(n, self.loadings, generator) @ self.loadings[component].T
        return explained + self.noise.draw(component, n, generator)

    def scaled(self, factors: Tensor) -> Self:
        return type(self)(
            self.loadings * factors.sqrt()[..., None, None], Diagonal(self.noise.entries * factors[..., None])
        )

    def marginal(self, indices: list[int]) -> Scatter:
        return self._create_subset(self.loadings[..., indices, :], indices)

    def given(self, seen: list[int], rest: list[int], offsets: Tensor) -> tuple[Tensor, Scatter]:
        observed = LowRank(self.loadings[..., seen, :], self.noise.marginal(seen))
        loadings = self.loadings[..., rest, :]
        mean_offsets = loadings @ observed._compute_factor_means(offsets)
        return mean_offsets, self._create_subset(loadings @ observed._capacitance_tril_inverse.mT, rest)

    def _create_subset(self, loadings: Tensor, indices: list[int]) -> Scatter:
        """Return `loadings` with the noise of the coordinates `indices`; `Full` if they are too few."""
        scatter = LowRank(loadings, self.noise.marginal(indices))
        return scatter if self.rank <= len(indices) else Full(scatter.dense())

    def moments(self, a: Tensor, b: Tensor) -> Tensor:
        return torch.cat([self.noise.moments(a, b), a @ (b.mT @ self.axes.to(b))], -1)

    def own_moments(self) -> Tensor:
        return torch.cat([self.variances()[..., None], self.multiply(self.axes)], -1)

    def diagonal_moments(self, entries: Tensor) -> Tensor:
        return entries[..., None] * torch.nn.functional.pad(self.axes, (1, 0), value=1.0)

    def trace(self, moments: Tensor) -> Tensor:
        diagonal, projection = moments.tensor_split([1], -1)
        return self.noise.trace(diagonal) - (projection * self.axes).sum((-2, -1))

    def compute_shrinkage_target(
        self, shares: Tensor, sizes: Tensor, floor: Tensor, diagonal_shrinkage: Tensor, is_limited: bool
    ) -> Tensor:
        """Average only the noise Ψ, since the average of WWᵀ would have rank K r."""
        explained = self.moments(self.loadings, self.loadings)
        noise = self.noise.typical(shares, sizes, floor) + diagonal_shrinkage * explained[..., :1]
        if is_limited:
            noise = noise.minimum(MAX_TARGET_RATIO / self.inverse_variances()[..., None])
        return (1 - diagonal_shrinkage) * explained + self.diagonal_moments(noise[..., 0])

    def uncorrelated(self, moments: Tensor) -> Tensor:
        return self.diagonal_moments(moments[..., 0])

    def gradients(self, misfit: Tensor) -> tuple[Tensor, ...]:
        (diagonal, projection), axes = misfit.tensor_split([1], -1), self.axes
        leading_terms = self.noise.solve(
            self.noise.solve(diagonal) - 2 * (projection * axes).sum(-1, keepdim=True)
        )
        noise = leading_terms[..., 0] + (axes @ (axes.mT @ projection) * axes).sum(-1)
        return self.solve(projection) @ self._capacitance_tril_inverse, noise / 2
