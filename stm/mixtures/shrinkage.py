"""Regularisation of the scatter: a variance floor, and pseudo-counts with the components' average shape.

Both are added to the E-step's statistics, so EM and gradient steps have the same fixed points.
"""

from dataclasses import dataclass
from typing import NamedTuple

import torch
from torch import Tensor

from stm.mixtures.floor_correction import FloorCorrection
from stm.mixtures.mixture import Mixture
from stm.numerics.linalg import may_contain_true, to_widest_float

_EPSILON = 1e-30  # avoids 0 / 0 for components of weight zero


class PriorStatistics(NamedTuple):
    """Each component's sums over its pseudo-observations, as in `Statistics`, divided by the row count."""

    mass: Tensor
    scaled_mass: Tensor
    second: Tensor | float
    correction: FloorCorrection

    @property
    def tail_mass(self) -> Tensor:
        """The weight of the prior on the family's parameters, relative to the E-step's tail statistic."""
        return self.mass / self.correction.tail_ratio

    def compute_divisor(self, mass: Tensor) -> Tensor:
        """Return EM's divisor of the second moments, for components whose rows have the total `mass`."""
        return (mass + self.mass) * self.correction.mean_weight


@dataclass(frozen=True)
class Shrinkage:
    """The regularisation of one fit.

    Attributes:
        floor: The diagonal of the variance floor F, (..., 1, d).
        pseudo_counts: Each matrix's pseudo-count divided by the row count, (..., 1). None means zero.
        limits_target: Whether the target is limited along a component's narrow axes.
    """

    floor: Tensor
    pseudo_counts: Tensor | None
    limits_target: bool = True

    @classmethod
    def from_buffers(cls, floor: Tensor, pseudo_counts: Tensor, wait: bool = True) -> Shrinkage:
        """Build from a model's `floor` and `shrinkage`. With `wait`, synchronise to detect zero counts."""
        is_enabled = pseudo_counts.any() if wait else may_contain_true(pseudo_counts)
        return cls(
            to_widest_float(floor).unsqueeze(-2),
            to_widest_float(pseudo_counts)[..., None] if is_enabled else None,
        )

    def compute_prior_statistics(
        self, mixture: Mixture, min_variances: Tensor | None = None
    ) -> PriorStatistics:
        """Return the prior of `mixture`. `min_variances` is what its M-step adds, if more than the floor."""
        structure, family, weights = mixture.structure, mixture.family, mixture.weights
        mass = scaled_mass = torch.zeros_like(weights)
        second: Tensor | float = 0.0
        if self.pseudo_counts is not None:
            pooled_weights = structure.pooled(weights)
            fractions = weights.clamp(min=_EPSILON) / pooled_weights.clamp(min=_EPSILON)
            mass = scaled_mass = self.pseudo_counts * fractions
            target = self._compute_target(mixture, pooled_weights, self.pseudo_counts)
            if family.heavy:  # heavy tails constrain the scale weakly, so u = 1 would bias it
                scaled_mass = family.weigh(mass, structure.trace(target), mixture.dim)
            second = structure.pooled(scaled_mass)[..., None, None] * target
        return PriorStatistics(
            mass,
            scaled_mass,
            second,
            FloorCorrection.from_mixture(mixture, self.floor if min_variances is None else min_variances),
        )

    def _compute_target(self, mixture: Mixture, weights: Tensor, pseudo_counts: Tensor) -> Tensor:
        """Return a pseudo-observation's moments: the average shape, at a scale shrunk towards the average."""
        structure = mixture.structure
        log_scales = structure.half_log_det * (2 / mixture.dim)
        log_scales = log_scales - (weights * log_scales).sum(-1, keepdim=True)
        # With about as many rows as columns, even the average's correlations are noise.
        diagonal_shrinkage = (2 * pseudo_counts).square().clamp(max=1)[..., None, None]
        target = structure.compute_shrinkage_target(
            weights, log_scales.exp(), self.floor, diagonal_shrinkage, self.limits_target
        )
        exponents = -pseudo_counts / (weights + pseudo_counts).clamp(min=_EPSILON)
        return target * (log_scales * exponents).exp()[..., None, None]

    def compute_gradients(self, mixture: Mixture, prior: PriorStatistics) -> tuple[Tensor, ...]:
        """Return the terms that `prior` and the floor add to the mean log-likelihood's gradient.

        There is one for each of `mixture.tensors()`.
        """
        structure, family = mixture.structure, mixture.family
        weights, floor = mixture.weights, structure.diagonal_moments(self.floor)
        divisor = structure.pooled(prior.compute_divisor(weights))[..., None, None]
        extra_mass = divisor - structure.pooled(weights)[..., None, None]
        residual = prior.second + divisor * floor - extra_mass * structure.own_moments()
        tail_bias = family.expected_excess(mixture.dim) - prior.correction.compute_expected_excess(mixture)
        tail_statistic = prior.tail_mass * family.usual_excess(mixture.dim) + weights * tail_bias
        # At a fixed point, the rows' latent weights make up for those that the pseudo-observations lack.
        mean_weight = prior.correction.mean_weight
        tail_statistic = tail_statistic - (prior.mass * mean_weight - prior.scaled_mass) * (
            1 - 1 / mean_weight
        )
        return (
            torch.zeros_like(weights),
            torch.zeros_like(mixture.means),
            *structure.gradients(residual),
            *family.gradients(prior.tail_mass, tail_statistic, mixture.dim),
        )
