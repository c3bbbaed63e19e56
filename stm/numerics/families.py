"""Component families: Gaussian, Student-t and other scale mixtures N(μ, sΣ) with a latent scale s.

Below, δ = (x−μ)ᵀΣ⁻¹(x−μ) with the components along its last axis, r is a responsibility, and u = E[1/s | x].
"""

import math
from abc import ABC, abstractmethod
from collections.abc import Callable
from dataclasses import dataclass
from functools import cache
from typing import ClassVar, Self

import torch
from torch import Tensor

from stm.numerics.linalg import can_read_without_sync
from stm.numerics.special import (
    compute_beta_fraction,
    compute_digamma_gap,
    compute_digamma_gap_derivative,
    compute_log1p,
    compute_log_gamma_ratio,
)
from stm.numerics.values import TensorDataclass

RawParameters = dict[str, Tensor]  # Unconstrained parameters, or their gradients, by name.

# Quadrature over the latent scale. Saved tunings were trained with these nodes.
SCALE_NODE_COUNT = 16
_LOG_SCALE_RANGE = (-3, 7)  # In standard deviations of log s, whose right tail is the longer.
NU_FLOOR = 0.01  # ν = `nu_root`² + NU_FLOOR. Model files store `nu_root`, so they depend on this value.
PRIOR_NU = 5.0  # The initial ν, and the target of its shrinkage.
NU_RANGE = (0.1, 1e6)  # The M-step clamps ν to this range.
NEWTON_STEP_COUNT = 4  # Suffices because the equation for ν is nearly linear in log ν.
_MAX_NU_ROOT_STEP = 0.2  # Relative; the Fisher metric is only locally accurate.
_MAX_SCALE_BOOST = 3.0  # Bounds (dim + 2) / ν, which diverges as ν → 0.
_MIN_NU_ROOT = 1e-3  # Keeps the maximum step positive as `nu_root` → 0.
_MIN_FISHER_INFORMATION = 1e-24  # The information in `nu_root` vanishes as ν → ∞.
_MIN_EXCESS = 1e-30  # Keeps the Newton target positive despite rounding.
_NEWTON_EXPONENT_RANGE = (-1, -0.5)  # Range of d log ν / d log gap: the gap decays as 1/ν to 1/ν².
_MIN_FAST_LOG_SIZE = 4096  # Elements; in smaller tensors, reading ν costs more than log(1 + x) saves.
_MAX_FAST_LOG_NU = 200  # The exponent multiplies the rounding error of log(1 + x) by ν/2.
_MAX_ROUGH_FAST_LOG_NU = 2e6  # The same limit where the result only ranks components.
_MAX_CENTRAL_DELTA = 9.0  # Both continued fractions of the CDF reach full precision at this z², for any ν.


class Family(TensorDataclass, ABC):
    """The distribution of s: a frozen dataclass whose tensors have one entry per component.

    The four abstract methods define a family without parameters. A family with parameters also overrides
    `blank` and the methods after it.
    """

    heavy: ClassVar[bool] = True  # Whether u depends on x.

    @abstractmethod
    def log_normalizer(self, dim: int) -> Tensor | float:
        """Return the term of the log density that depends on neither δ nor Σ."""

    @abstractmethod
    def log_kernel(self, delta: Tensor, dim: int, rough: bool = False) -> Tensor:
        """Return the term that depends on δ, as a new tensor. If `rough`, only its ranking must be right."""

    @abstractmethod
    def weigh(self, responsibilities: Tensor, delta: Tensor, dim: int) -> Tensor:
        """Apply the latent weights: return r u, where u = −2 ∂`log_kernel`/∂δ."""

    @abstractmethod
    def draw_scales(self, components: Tensor, generator: torch.Generator | None) -> Tensor:
        """Sample one s for each index in `components`."""

    def resolution(self, dim: int) -> Tensor | float:
        """Return the scale that an absolute error in δ is compared with as δ → 0."""
        return dim

    def given(self, delta: Tensor, dim: int) -> tuple[Family, Tensor]:
        """Condition on `dim` coordinates at distance `delta`: return the family and the scatter's factor."""
        raise NotImplementedError(f"{type(self).__name__} components cannot be conditioned")

    def compute_cdf(self, z: Tensor) -> Tensor:
        """Return P(x ≤ `z`) in one dimension, for μ = 0 and Σ = 1."""
        raise NotImplementedError(f"{type(self).__name__} components have no cdf")

    def scale_grid(self, like: Tensor) -> tuple[Tensor, Tensor]:
        """Return quadrature nodes of s and their log weights, each (K, G) with K = len(like)."""
        raise NotImplementedError(f"{type(self).__name__} components cannot restore images")

    def at(self, components: Tensor) -> Self:
        """Return the family indexed by `components`, with tensors of that shape."""
        return self.map(lambda t: t.index_select(0, components.flatten()).view(components.shape))

    @classmethod
    def blank(cls, like: Tensor) -> RawParameters:
        """Return the initial raw parameters, each with the shape, dtype and device of `like`."""
        return {}

    @classmethod
    def from_raw(cls, raw: RawParameters) -> Self:
        """Create the family from unconstrained parameters."""
        return cls()

    def raw(self) -> RawParameters:
        """Return the unconstrained parameters; the inverse of `from_raw`."""
        return {}

    def log_weight_sum(self, mass: Tensor, log_kernel_sum: Tensor, dim: int) -> Tensor:
        """Return Σ r log u from `mass` = Σ r and `log_kernel_sum` = Σ r log_kernel."""
        return torch.zeros_like(mass)

    def expected_excess(self, dim: int) -> Tensor | float:
        """Return the tail statistic E[u − log u − 1] under each component."""
        return 0.0

    @classmethod
    def usual_excess(cls, dim: int) -> float:
        """Return the prior tail statistic: `expected_excess` of a new model, the target of shrinkage."""
        return 0.0

    def fitted(self, excess: Tensor, dim: int, accelerated: bool) -> Self:
        """Run the M-step: return the family fitted to `excess`, the mean of u − log u − 1."""
        return self

    def gradients(self, mass: Tensor, excess: Tensor, dim: int) -> tuple[Tensor, ...]:
        """Return ∇ Σ log p(x) for each of `tensors()`; `mass` is Σ r, `excess` is Σ r (u − log u − 1)."""
        return ()

    def direction(
        self, raw: RawParameters, gradients: RawParameters, dim: int
    ) -> tuple[RawParameters, Tensor]:
        """Return the natural gradient, and each component's step length divided by its maximum."""
        raise NotImplementedError

    def discount_dimensions(self, dim: int, floored: Tensor, tail_dim: Tensor) -> tuple[Tensor, Tensor]:
        """Return the corrections for rows that do not vary in `floored` of their `dim` dimensions.

        Returns:
            The ratio of u to its value in `dim` − `floored` dimensions, and the ratio of `expected_excess` to
            its value in `tail_dim` dimensions. Ones mean no correction.
        """
        return torch.ones_like(floored), torch.ones_like(floored)

    def oversize(
        self, mass: Tensor, scaled_mass: Tensor, floored: Tensor, pooled: Callable[[Tensor], Tensor]
    ) -> Tensor | float:
        """Return the scale correction: the factor by which EM's next scatter exceeds its fixed point.

        `mass` is EM's divisor of the second moments, `scaled_mass` is Σ r u, `floored` is tr Σ⁻¹F for the
        variance floor F, and `pooled` sums over components with a common scatter.
        """
        return 1.0

    def scale_boost(self, dim: int) -> Tensor | float:
        """Return how much a gradient step may exceed EM's change of the scatter's overall scale."""
        return 0.0


@dataclass(frozen=True)
class Gaussian(Family):
    """s = 1, the limit ν → ∞."""

    heavy = False
    nu: ClassVar[None] = None

    def log_normalizer(self, dim: int) -> float:
        return -dim / 2 * math.log(2 * math.pi)

    def log_kernel(self, delta: Tensor, dim: int, rough: bool = False) -> Tensor:
        return -0.5 * delta

    def weigh(self, responsibilities: Tensor, delta: Tensor, dim: int) -> Tensor:
        return responsibilities

    def draw_scales(self, components: Tensor, generator: torch.Generator | None) -> Tensor:
        return torch.ones_like(components, dtype=torch.float32)

    def given(self, delta: Tensor, dim: int) -> tuple[Gaussian, Tensor]:
        return self, torch.ones_like(delta)

    def compute_cdf(self, z: Tensor) -> Tensor:
        return torch.erfc(-z / math.sqrt(2)) / 2

    def scale_grid(self, like: Tensor) -> tuple[Tensor, Tensor]:
        return like.new_ones(len(like), 1), like.new_zeros(len(like), 1)


@dataclass(frozen=True)
class StudentT(Family):
    """s is inverse-gamma(ν/2, ν/2). The raw parameter is `nu_root`, with ν = `nu_root`² + ε."""

    nu: Tensor

    def log_normalizer(self, dim: int) -> Tensor:
        return compute_log_gamma_ratio(self.nu / 2, dim / 2) + Gaussian().log_normalizer(dim)

    def log_kernel(self, delta: Tensor, dim: int, rough: bool = False) -> Tensor:
        exponent = -0.5 * (self.nu + dim)
        # On a CPU, log(1 + x) is much faster than log1p(x).
        max_nu = _MAX_ROUGH_FAST_LOG_NU if rough else _MAX_FAST_LOG_NU
        if can_read_without_sync(delta) and delta.numel() > _MIN_FAST_LOG_SIZE and self.nu.max() < max_nu:
            return torch.addcdiv(delta.new_ones(()), delta, self.nu).log_() * exponent
        return compute_log1p(delta / self.nu) * exponent

    def weigh(self, responsibilities: Tensor, delta: Tensor, dim: int) -> Tensor:
        return (responsibilities * (self.nu + dim)).div_(self.nu + delta)

    def draw_scales(self, components: Tensor, generator: torch.Generator | None) -> Tensor:
        shape = self.nu[components] / 2
        return shape / torch._standard_gamma(shape, generator)  # The public samplers take no generator.

    def resolution(self, dim: int) -> Tensor:
        return self.nu.clamp(max=dim)

    def given(self, delta: Tensor, dim: int) -> tuple[StudentT, Tensor]:
        return StudentT(self.nu + dim), (self.nu + delta) / (self.nu + dim)

    def compute_cdf(self, z: Tensor) -> Tensor:
        # The tail is I(ν/(ν + z²); ν/2, 1/2) / 2. Near the centre, its complement converges faster.
        limit = math.sqrt(torch.finfo(z.dtype).max * NU_FLOOR) / 2  # Keeps z²/ν finite.
        clamped, half_nu = z.clamp(-limit, limit), self.nu / 2
        delta = clamped.square()
        is_tail = delta > self.nu.clamp(max=_MAX_CENTRAL_DELTA)
        fraction = compute_beta_fraction(
            half_nu.where(is_tail, 0.5), self.nu.where(is_tail, delta) / (self.nu + delta), half_nu + 0.5
        )
        log_density = self.log_normalizer(1) - (half_nu + 0.5) * (delta / self.nu).log1p()
        term = clamped * log_density.exp() * fraction
        tail_cdf = (z > 0).to(z.dtype) - (term / self.nu).where(z.isfinite(), 0.0)
        return tail_cdf.where(is_tail, 0.5 + term).where(~z.isnan(), torch.nan)

    def scale_grid(self, like: Tensor) -> tuple[Tensor, Tensor]:
        # The standard deviation of log s is about √(2/ν).
        shape = self.nu[:, None] / 2
        steps = torch.linspace(*_LOG_SCALE_RANGE, SCALE_NODE_COUNT, dtype=like.dtype, device=like.device)
        log_scales = steps * (shape + 0.5).rsqrt()
        return log_scales.exp(), (-shape * (log_scales + (-log_scales).expm1())).log_softmax(-1)

    @classmethod
    def blank(cls, like: Tensor) -> RawParameters:
        return cls(torch.full_like(like, PRIOR_NU)).raw()

    @classmethod
    def from_raw(cls, raw: RawParameters) -> Self:
        return cls(raw["nu_root"].square() + NU_FLOOR)

    def raw(self) -> RawParameters:
        return {"nu_root": (self.nu - NU_FLOOR).sqrt()}

    def log_weight_sum(self, mass: Tensor, log_kernel_sum: Tensor, dim: int) -> Tensor:
        return mass * (dim / self.nu).log1p() + 2 * log_kernel_sum / (self.nu + dim)

    def expected_excess(self, dim: int) -> Tensor:
        return compute_digamma_gap((self.nu + dim) / 2) - compute_digamma_gap(self.nu / 2)

    @classmethod
    @cache
    def usual_excess(cls, dim: int) -> float:
        return cls(torch.tensor(PRIOR_NU, dtype=torch.float64, device="cpu")).expected_excess(dim).item()

    def fitted(self, excess: Tensor, dim: int, accelerated: bool) -> Self:
        """Solve g((ν* + d)/2) − g(ν′/2) = `excess` for ν′, where g = ψ − log.

        EM has ν* = ν. If `accelerated`, ν* = ν′ (the multivariate myriad filter, MMF).
        """
        half_nu = self.nu / 2
        target = excess if accelerated else excess - compute_digamma_gap(half_nu + dim / 2)
        target = target.clamp(min=_MIN_EXCESS)
        for _ in range(NEWTON_STEP_COUNT):
            if accelerated:
                arguments = torch.stack([half_nu + dim / 2, half_nu])
                gap = torch.sub(*compute_digamma_gap(arguments))
                slope = torch.sub(*compute_digamma_gap_derivative(arguments))
            else:
                gap, slope = -compute_digamma_gap(half_nu), -compute_digamma_gap_derivative(half_nu)
            exponent = (gap / (slope * half_nu)).clamp(*_NEWTON_EXPONENT_RANGE)
            half_nu = (half_nu * (target / gap).pow(exponent)).clamp(NU_RANGE[0] / 2, NU_RANGE[1] / 2)
        return type(self)(2 * half_nu)

    def gradients(self, mass: Tensor, excess: Tensor, dim: int) -> tuple[Tensor, ...]:
        return ((mass * self.expected_excess(dim) - excess) / 2,)

    def direction(
        self, raw: RawParameters, gradients: RawParameters, dim: int
    ) -> tuple[RawParameters, Tensor]:
        fisher_information = self.nu * (
            compute_digamma_gap_derivative(self.nu / 2) - compute_digamma_gap_derivative((self.nu + dim) / 2)
        )
        step = gradients["nu_root"] / fisher_information.clamp(min=_MIN_FISHER_INFORMATION)
        max_step = _MAX_NU_ROOT_STEP * raw["nu_root"].abs().clamp(min=_MIN_NU_ROOT)
        return {"nu_root": step}, step.abs() / max_step

    def discount_dimensions(self, dim: int, floored: Tensor, tail_dim: Tensor) -> tuple[Tensor, Tensor]:
        gaps = compute_digamma_gap(torch.stack([self.nu + dim, self.nu + tail_dim, self.nu]) / 2)
        return (self.nu + dim) / (self.nu + (dim - floored)), torch.div(*(gaps[:2] - gaps[2]))

    def oversize(
        self, mass: Tensor, scaled_mass: Tensor, floored: Tensor, pooled: Callable[[Tensor], Tensor]
    ) -> Tensor:
        return pooled(self.nu * scaled_mass) / pooled(self.nu * mass)

    def scale_boost(self, dim: int) -> Tensor:
        return ((dim + 2) / self.nu).clamp(max=_MAX_SCALE_BOOST)


def create_family(nu: Tensor | None) -> Family:
    """Return a Student-t family with `nu` degrees of freedom, or a Gaussian one if `nu` is None."""
    return Gaussian() if nu is None else StudentT(nu)
