"""The cumulative distribution function of a mixture in one dimension, and its inverse."""

import math

import torch
from torch import Tensor

from stm.mixtures.mixture import Mixture

_BISECTION_STEPS = 64  # Reduces the bracket to the resolution of float64.


def compute_cdf(mixture: Mixture, values: Tensor) -> Tensor:
    """Return P(x ≤ `values`), broadcast against the batch shape. It is differentiable."""
    return _sum_component_cdfs(mixture, (values[..., None] - mixture.means[..., 0]) / _get_scales(mixture))


@torch.no_grad()
def compute_quantiles(mixture: Mixture, probabilities: Tensor) -> Tensor:
    """Invert `compute_cdf` by bisection of asinh(x), which covers heavy tails in a fixed number of steps."""
    if not (is_valid := (probabilities >= 0) & (probabilities <= 1)).all():
        raise ValueError(f"probabilities must be in [0, 1], got {float(probabilities[~is_valid][0])}")
    means, scales = mixture.means[..., 0], _get_scales(mixture)
    centre, unit = (
        means.gather(-1, mixture.log_weights.argmax(-1, keepdim=True)),
        scales.amin(-1, keepdim=True),
    )
    # Above the median, solve for the upper tail: the CDF is rounded near 1.
    tail = probabilities.minimum(1 - probabilities)
    sign = torch.ones_like(tail).where(probabilities <= 0.5, -1.0)[..., None]
    position, step = torch.zeros_like(sign), math.log(torch.finfo(tail.dtype).max) / 2
    for _ in range(_BISECTION_STEPS):
        standardised = (sign * (centre - means) + unit * position.sinh()) / scales
        is_below = (_sum_component_cdfs(mixture, standardised) < tail)[..., None]
        position, step = (position + step).where(is_below, position - step), step / 2
    offsets = (unit * position.sinh()).where(tail[..., None] > 0, -torch.inf)
    return (centre + sign * offsets)[..., 0]


def _get_scales(mixture: Mixture) -> Tensor:
    if mixture.dim != 1:
        raise ValueError(f"cdf and icdf need dim=1, got dim={mixture.dim}: call marginal or condition first")
    return mixture.structure.variances()[..., 0].sqrt()


def _sum_component_cdfs(mixture: Mixture, standardised: Tensor) -> Tensor:
    return (mixture.weights * mixture.family.compute_cdf(standardised)).sum(-1).clamp(max=1)
