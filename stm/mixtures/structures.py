"""Tied, diagonal and spherical scatter."""

from dataclasses import dataclass
from functools import partial
from typing import Self

import torch
from torch import Tensor

from stm.kernels import separable
from stm.kernels.operands import Components, DistanceKernel
from stm.mixtures.scatter import MAX_ROOT_STEP, MAX_TARGET_RATIO, Full, Scatter, draw_standard_normal
from stm.numerics.families import RawParameters
from stm.numerics.linalg import MIN_RELATIVE_ROOT
from stm.numerics.values import lazy_property


@dataclass(frozen=True)
class Tied(Full):
    """One full matrix for all components, stored with K = 1."""

    name, compact = "tied", True

    @classmethod
    def blank(cls, deviations: Tensor, rank: int | None) -> RawParameters:
        return super().blank(deviations.mean(-2, keepdim=True), rank)

    @classmethod
    def n_parameters(cls, count: int, dim: int, rank: int | None) -> int:
        return super().n_parameters(1, dim, rank)

    def way(self, components: Components, like: Tensor) -> DistanceKernel:
        build = partial(
            separable.TiedDistanceKernel,
            components.means,
            self.factors.squeeze(-3),
            self.whiteners.squeeze(-3),
        )
        return separable.build_accurate_kernel(build, components, like)

    def solve(self, vectors: Tensor) -> Tensor:
        return torch.einsum("...ij,...kjn->...kin", self.precisions.squeeze(-3), vectors)

    def multiply(self, vectors: Tensor) -> Tensor:
        return torch.einsum("...ij,...kjn->...kin", self.matrices.squeeze(-3), vectors)

    def draw(self, component: int, n: int, generator: torch.Generator | None) -> Tensor:
        return super().draw(0, n, generator)

    def scaled(self, factors: Tensor) -> Scatter:
        return (Tied if factors.shape[-1] == 1 else Full)(self.matrices * factors[..., None, None])

    def marginal(self, indices: list[int]) -> Self:
        return type(self)(super().marginal(indices).dense())

    def moments(self, a: Tensor, b: Tensor) -> Tensor:
        return torch.einsum("...kin,...kjn->...ij", a, b).unsqueeze(-3)

    def pooled(self, amounts: Tensor) -> Tensor:
        return amounts.sum(-1, keepdim=True)


@dataclass(frozen=True)
class Diagonal(Scatter, separable.DiagonalScatter):
    """A variance for each component and column: `scatter_root`² + floor. The moments of S are diag S."""

    name, compact = "diag", True
    entries: Tensor  # (..., K, d)

    @classmethod
    def blank(cls, deviations: Tensor, rank: int | None) -> RawParameters:
        return {"scatter_root": deviations.clone()}

    @classmethod
    def from_raw(cls, raw: RawParameters, floor: Tensor) -> Self:
        return cls(raw["scatter_root"].square() + floor)

    def raw(self, floor: Tensor) -> RawParameters:
        return {"scatter_root": (self.entries - floor).clamp(min=MIN_RELATIVE_ROOT**2 * self.entries).sqrt()}

    def dense(self) -> Tensor:
        return torch.diag_embed(self.entries)

    def fitted(self, moments: Tensor, floor: Tensor) -> Self:
        return type(self)(moments[..., 0].maximum(floor))

    @classmethod
    def relative(cls, raw: RawParameters, gradients: RawParameters) -> RawParameters:
        return {"scatter_root": gradients["scatter_root"] * raw["scatter_root"] / 2}

    def direction(
        self, raw: RawParameters, relative: RawParameters, boost: Tensor
    ) -> tuple[RawParameters, Tensor]:
        step = relative["scatter_root"] + boost[..., None] * relative["scatter_root"].mean(-1, keepdim=True)
        return {"scatter_root": step * raw["scatter_root"]}, step.abs().amax(-1) / MAX_ROOT_STEP

    @classmethod
    def rows_needed(cls, dim: int, rank: int | None) -> int:
        return min(dim, 2)

    @lazy_property
    def half_log_det(self) -> Tensor:
        return self.entries.log().sum(-1) / 2

    def variances(self) -> Tensor:
        return self.entries

    def inverse_variances(self) -> Tensor:
        return self.entries.reciprocal()

    def multiply(self, vectors: Tensor) -> Tensor:
        return vectors * self.entries[..., None]

    def solve(self, vectors: Tensor) -> Tensor:
        return vectors / self.entries[..., None]

    def distances(self, offsets: Tensor) -> Tensor:
        return (offsets * self.entries.rsqrt()[..., None].to(offsets)).square().sum(-2)

    def way(self, components: Components, like: Tensor) -> DistanceKernel:
        kernel_type = (
            separable.SphericalDistanceKernel if self.isotropic else separable.DiagonalDistanceKernel
        )
        build = partial(kernel_type, components.means, self.inverse_variances())
        return separable.build_accurate_kernel(build, components, like)

    def draw(self, component: int, n: int, generator: torch.Generator | None) -> Tensor:
        return draw_standard_normal(n, self.entries, generator) * self.entries[component].sqrt()

    def marginal(self, indices: list[int]) -> Self:
        return type(self)(self.entries[..., indices])

    def given(self, seen: list[int], rest: list[int], offsets: Tensor) -> tuple[Tensor, Self]:
        return torch.zeros_like(offsets[..., :1, :]), self.marginal(rest)

    def moments(self, a: Tensor, b: Tensor) -> Tensor:
        return (a * b).sum(-1, keepdim=True)

    def own_moments(self) -> Tensor:
        return self.entries[..., None]

    def diagonal_moments(self, entries: Tensor) -> Tensor:
        return entries[..., None]

    def trace(self, moments: Tensor) -> Tensor:
        return self.solve(moments).sum((-2, -1))

    def uncorrelated(self, moments: Tensor) -> Tensor:
        return moments

    def limit_moments(self, moments: Tensor) -> Tensor:
        return moments.minimum(MAX_TARGET_RATIO * self.own_moments())

    def gradients(self, misfit: Tensor) -> tuple[Tensor, ...]:
        return (misfit[..., 0] / (2 * self.entries.square()),)


@dataclass(frozen=True)
class Spherical(Diagonal):
    """One variance for each component: `scatter_root`² + the mean of the floor.

    The moments of S are the mean of its diagonal, repeated for each column.
    """

    name, isotropic = "spherical", True

    @classmethod
    def blank(cls, deviations: Tensor, rank: int | None) -> RawParameters:
        return {"scatter_root": deviations.square().mean(-1, keepdim=True).sqrt()}

    @classmethod
    def from_raw(cls, raw: RawParameters, floor: Tensor) -> Self:
        return super().from_raw(raw, _average_columns(floor))

    def raw(self, floor: Tensor) -> RawParameters:
        return {"scatter_root": super().raw(_average_columns(floor))["scatter_root"][..., :1]}

    def fitted(self, moments: Tensor, floor: Tensor) -> Self:
        return type(self)(_average_columns(moments[..., 0]).maximum(_average_columns(floor)))

    def moments(self, a: Tensor, b: Tensor) -> Tensor:
        return separable.average_columns(super().moments(a, b))

    def direction(
        self, raw: RawParameters, relative: RawParameters, boost: Tensor
    ) -> tuple[RawParameters, Tensor]:
        return super().direction(
            raw, {"scatter_root": relative["scatter_root"] / self.entries.shape[-1]}, boost
        )


def _average_columns(entries: Tensor) -> Tensor:
    return entries.mean(-1, keepdim=True).expand_as(entries)
