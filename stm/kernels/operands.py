"""The operand and result types of the hot operations."""

from abc import ABC, abstractmethod
from dataclasses import dataclass, replace
from typing import ClassVar, Protocol, Self

import torch
from torch import Tensor

from stm.numerics.families import Family
from stm.numerics.values import TensorDataclass


class DistanceKernel(ABC):
    """An algorithm for δ = (x−μ)ᵀΣ⁻¹(x−μ), of shape (..., n, K), and for the weighted moments of rows."""

    chunk_size: int  # the maximum row count for `evaluate_chunk`

    @abstractmethod
    def evaluate_chunk(self, x: Tensor) -> tuple[Tensor, Tensor, Tensor | None]:
        """Return δ, the features for `sum_moments`, and any mask (n,) of rows whose δ is inaccurate."""

    @abstractmethod
    def sum_moments(self, features: Tensor, weights: Tensor) -> Tensor:
        """Return a chunk's moments under `weights` (..., n, K), packed so that chunks can be added."""

    @abstractmethod
    def unpack_moments(self, sums: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        """Return the first and second moments in the total `sums`, and the origin that they refer to."""

    def compute_distances(self, x: Tensor) -> Tensor:
        """Return δ for any number of rows."""
        return torch.cat([self.evaluate_chunk(chunk)[0] for chunk in x.split(self.chunk_size, -2)], -2)


class Factorised(Protocol):
    """The members of `stm.mixtures.scatter.Scatter` that the hot operations use."""

    compact: ClassVar[bool]

    @property
    def factors(self) -> Tensor: ...
    @property
    def whiteners(self) -> Tensor: ...
    def distances(self, offsets: Tensor) -> Tensor: ...
    def moments(self, a: Tensor, b: Tensor) -> Tensor: ...
    def way(self, components: Components, like: Tensor) -> DistanceKernel: ...


@dataclass(frozen=True)
class Components:
    """A factorised mixture, in float64: log π_k f_k(x) = bias_k + log_kernel(‖W_k (x − μ_k)‖²).

    Leading axes make it a batch of mixtures, against which those of the rows broadcast.
    """

    family: Family
    bias: Tensor  # (..., K)
    means: Tensor  # (..., K, d)
    scatter: Factorised

    @property
    def is_dense(self) -> bool:
        """Whether this is a single mixture with a full scatter matrix for each component."""
        return self.bias.ndim == 1 and not self.scatter.compact

    @property
    def factors(self) -> Tensor:
        """The lower Cholesky factors of the scatter matrices, (..., K, d, d)."""
        return self.scatter.factors.expand(*self.means.shape, -1)

    @property
    def whiteners(self) -> Tensor:
        """The inverses W of `factors`."""
        return self.scatter.whiteners.expand(*self.means.shape, -1)


@dataclass(frozen=True)
class ActiveSet:
    """The pairs of a row and a component whose responsibility is not negligible, sorted by component."""

    row_indices: Tensor  # (pairs,)
    row_counts: Tensor  # (K,) the number of pairs of each component


@dataclass(frozen=True)
class Statistics(TensorDataclass):
    """Weighted sums over rows, in float64, with r the responsibility and u the E-step weight."""

    log_likelihood: Tensor  # Σ log p(x)
    mass: Tensor  # (K,) Σ r
    scaled_mass: Tensor  # (K,) Σ r u
    log_scaled_mass: Tensor  # (K,) Σ r log u
    first_moments: Tensor  # (K, d) Σ r u (x − μ)
    second_moments: Tensor  # Σ r u (x − μ)(x − μ)ᵀ, in the scatter structure's compact form

    def __add__(self, other: Self) -> Self:
        return self.map(torch.add, other)

    def __mul__(self, factor: Tensor | float) -> Self:
        return self.map(lambda t: t * factor)

    @property
    def tail_statistic(self) -> Tensor:
        """Σ r (u − log u − 1), the sufficient statistic for ν."""
        return self.scaled_mass - self.log_scaled_mass - self.mass

    def shift_origin(self, shift: Tensor, scatter: Factorised) -> Self:
        """The same sums about μ + shift."""
        first = torch.addcmul(self.first_moments, self.scaled_mass[..., None], shift, value=-1)
        correction = scatter.moments(
            torch.stack([shift, first], -1), torch.stack([self.first_moments, shift], -1)
        )
        return replace(self, first_moments=first, second_moments=self.second_moments - correction)


@dataclass(frozen=True)
class PatchScorer:
    """Scores for a flattened patch z of P values: bias_k + log_kernel(‖W_k F z − centre_k‖²).

    The rows of F sum to zero over each channel, so scores do not depend on a patch's means. W_k is a full
    block on the first m coordinates and diagonal on the rest, so the cost grows with m² and not with d².
    """

    family: Family
    bias: Tensor  # (K,)
    frame: Tensor  # (d, P), the F that all components share
    block: Tensor  # (K, m, m)
    diagonal: Tensor  # (K, d − m)
    centres: Tensor | None  # (K, d), or None for zero

    def compute_whiteners(self) -> Tensor:
        """W_k F, of shape (K, d, P)."""
        head, tail = self.frame.tensor_split([self.block.shape[1]])
        return torch.cat([self.block @ head, self.diagonal[..., None] * tail], 1)


@dataclass(frozen=True)
class PatchFilters:
    """How component k shrinks a flattened patch z, by its posterior over G scales:

    c = basisᵀ z − centre,   p = softmax(log_prior + energy c²),   correction = −basis (c ⊙ shrinkageᵀ p)
    """

    basis: Tensor  # (K, P, d)
    centres: Tensor | None  # (K, d), or None for zero
    log_prior: Tensor  # (K, G)
    energy: Tensor  # (K, G, d)
    shrinkage: Tensor  # (K, G, d)
    window: Tensor  # (K, P), the positive weight of each pixel when patches are averaged


@dataclass(frozen=True)
class WienerFilterBank:
    """Wiener filters along each component's r leading eigenvectors.

    From a coefficient c under noise of power n, they remove the fraction n / (n + strength · variance +
    energy_weight · c²).
    """

    basis: Tensor  # (K, P, r)
    variances: Tensor  # (K, r)
    energy_weights: Tensor  # (r,)
