"""Heavy-tailed fits of rows that do not fill all dimensions: constant, dependent and sparse columns.

A dimension whose variance is at the floor adds nothing to δ. A Student-t takes that as evidence of a small
latent scale, and lowers ν without bound. Fits therefore count only the dimensions in which the rows vary.
That multiplies each component's latent weights u by a constant, so it is applied after the E-step.
"""

from typing import NamedTuple

import torch
from torch import Tensor

from stm.kernels import Statistics
from stm.mixtures.mixture import Mixture

_MIN_EFFECTIVE_DIM = 0.01  # Keeps the equation for ν defined if all of a component's rows are equal.
# If a fraction φ of a column's variance is the floor step²/12, its rare values add about 12 φ² (1 − φ) more
# to the variance of δ than Gaussian values would. One Gaussian dimension adds 2.
_SPARSE_COLUMN_DIMS = 6.0


class FloorCorrection(NamedTuple):
    """Each component's corrections, (..., K). See `Family.discount_dimensions`."""

    floored: Tensor  # tr Σ⁻¹F: the effective number of dimensions whose variance is at the floor F
    mean_weight: Tensor  # the factor by which the E-step's u is too large, and so its mean at a fixed point
    tail_ratio: Tensor  # converts the tail statistic in the effective dimensions to that in all dimensions

    @classmethod
    def from_mixture(cls, mixture: Mixture, floor: Tensor) -> FloorCorrection:
        """Compute the corrections of `mixture` for the variance `floor` (..., 1, d)."""
        structure, dim = mixture.structure, mixture.dim
        if not mixture.family.heavy:
            ones = torch.ones_like(mixture.log_weights)
            return cls(torch.zeros_like(ones), ones, ones)
        floored = (structure.inverse_variances() * floor).sum(-1).clamp(max=dim - _MIN_EFFECTIVE_DIM)
        fractions = (floor / structure.variances()).clamp(max=1)
        tail_dim = (dim - floored).add(
            (fractions.square() * (1 - fractions)).sum(-1), alpha=_SPARSE_COLUMN_DIMS
        )
        floored, tail_dim = (t.expand_as(mixture.log_weights) for t in (floored, tail_dim))
        return cls(floored, *mixture.family.discount_dimensions(dim, floored, tail_dim))

    def correct_tail_statistic(self, statistics: Statistics) -> Tensor:
        """Return `statistics.tail_statistic` for the corrected u, converted to all dimensions."""
        mass, mean_weight = statistics.mass, self.mean_weight
        excess = (
            statistics.scaled_mass / mean_weight - statistics.log_scaled_mass + mass * (mean_weight.log() - 1)
        )
        return excess * self.tail_ratio

    def compute_expected_excess(self, mixture: Mixture) -> Tensor:
        """Return the E-step's mean of u − log u − 1 for which `mixture` is a fixed point."""
        excess = mixture.family.expected_excess(mixture.dim) / self.tail_ratio
        return excess + (self.mean_weight - 1 - self.mean_weight.log())
