"""Least squares with a total-variation penalty (L2-TV), the classic baseline."""

import math
from typing import Any

import torch
from torch import Tensor

from stm.numerics.contrast import clamp_data_range, estimate_intensity_range
from stm.operators import Operator, as_operator
from stm.operators.grid import compute_differences, compute_differences_adjoint, get_spatial_axes
from stm.restoration.measurement import Measurement
from stm.restoration.restorer import Restorer

_STEP_FRACTION = 0.07  # expected distance from the initial estimate to the solution, relative to its contrast
_MIN_STEP, _MAX_STEP = 1e-3, 1e3  # bounds of the primal step size
_RELAXATION = 1.8  # over-relaxation factor; convergence requires less than 2
_NORM_MARGIN = 1.05  # factor on ‖A‖², which power iteration underestimates
_MIN_SIGMA = 1e-3  # keeps the default weight positive without noise


class TVRestorer(Restorer, method="tv"):
    """L2-TV with `default_weight`. Any noise is approximated by its equivalent white noise."""

    accepts_sigma_map = False

    def solve(self, measurement: Measurement) -> Tensor:
        y, operator = measurement.y, measurement.operator
        device = self.like(y).device
        if device != y.device and operator.portable:
            y = y.to(device)
            operator = operator.simplified(y)
        x, sigma = operator.guess(y), measurement.sigma.to(y.device)
        unit = estimate_intensity_range(x, (sigma / operator.norm(x)).view(-1, *[1] * (x.ndim - 1)))[1]
        unit = clamp_data_range(self.data_range, unit)
        weight = default_weight(sigma / unit.flatten(), operator, y)
        x = solve_tv(y / unit.view(-1, *[1] * (y.ndim - 1)), operator, weight) * unit
        return x.to(measurement.y.device)


def solve_tv(y: Tensor, operator: Any, weight: float | Tensor, iterations: int = 300) -> Tensor:
    """The x that minimises ½‖Ax − y‖² + λ Σᵢ ‖(∇x)ᵢ‖, each norm taken over all axes and channels.

    This is Chambolle and Pock's primal-dual method, over-relaxed, with both terms dualised so that it needs
    nothing but AᵀA. The result is uncropped: `operator.crop` aligns it with y.

    Args:
        y: The measurement.
        operator: Any object with `A` and `A_adjoint`.
        weight: λ ≥ 0, a number or one per image.
        iterations: How many times AᵀA is applied.
    """
    operator = as_operator(operator)
    x, adjoint_y = operator.guess(y), operator.A_adjoint(y)
    # Dividing the objective by ‖A‖² makes the step sizes independent of the operator's scale.
    gain = _NORM_MARGIN * operator.norm(x) ** 2 or 1.0
    radius = _expand_weight(weight, x) / gain
    # The step size balances the primal distance to the solution against the dual one, which is `radius`.
    contrast = x.std((1, *get_spatial_axes(x)), correction=0, keepdim=True)
    primal_distance = (_STEP_FRACTION * contrast).clamp_min(torch.finfo(x.dtype).tiny ** 0.25)
    step = (primal_distance / (radius + primal_distance / _MAX_STEP)).clamp_min(_MIN_STEP)
    data_step, gradient_step = 0.5 / step, 0.5 / step / (4 * len(get_spatial_axes(x)))

    data_dual, gradient_dual = torch.zeros_like(x), torch.zeros_like(compute_differences(x))
    for _ in range(iterations):
        update = -step * (data_dual + compute_differences_adjoint(gradient_dual))
        extrapolated = x.add(update, alpha=2)
        next_data_dual = (data_dual + data_step / gain * (operator.normal(extrapolated) - adjoint_y)) / (
            1 + data_step
        )
        next_gradient_dual = _project_onto_ball(
            gradient_dual.addcmul(gradient_step, compute_differences(extrapolated)), radius
        )
        x = x.add(update, alpha=_RELAXATION)
        data_dual, gradient_dual = (
            data_dual.lerp(next_data_dual, _RELAXATION),
            gradient_dual.lerp(next_gradient_dual, _RELAXATION),
        )
    return x


def default_weight(sigma: float | Tensor, operator: Any, y: Tensor | None = None) -> float | Tensor:
    """A weight for photographs in [0, 1]: λ = 2 ‖A‖² s^1.35 √(g/‖A‖) with s = max(σ/‖A‖, 0.001).

    The rule was fitted to the best weights on crops of the BSDS500 training images.

    Args:
        sigma: σ ≥ 0, the noise's standard deviation, a number or one per image.
        operator: A, with the gain g = ‖Ax‖/‖x‖ on white noise.
        y: A measurement, on which g and ‖A‖ are then measured. Without it ‖A‖ is taken as 1, so pass it for
            another library's operator.
    """
    sigmas = torch.as_tensor(sigma)
    if not ((sigmas >= 0) & (sigmas < math.inf)).all():
        raise ValueError(f"sigma must be finite and at least 0, got {sigmas.tolist()}")
    operator = as_operator(operator)
    norm, gain = (1.0, operator.typical_gain()) if y is None else _measure_gains(operator, y)
    weight = 2 * norm**1.5 * gain**0.5 * (sigmas / norm).clamp_min(_MIN_SIGMA) ** 1.35
    return weight if isinstance(sigma, Tensor) else float(weight)


@torch.no_grad()
def _measure_gains(operator: Operator, y: Tensor) -> tuple[float, float]:
    """Return ‖A‖ and the gain ‖Ax‖/‖x‖ on white noise."""
    x = operator.A_adjoint(y)
    white_noise = (
        torch.randn(x.shape[1:], generator=torch.Generator().manual_seed(0), device="cpu").to(x).expand_as(x)
    )
    return operator.norm(x) or 1.0, float(operator.A(white_noise).norm() / white_noise.norm())


def _project_onto_ball(gradient_dual: Tensor, radius: Tensor) -> Tensor:
    squared_norms = gradient_dual.square().sum(0).sum(1, keepdim=True)
    floor = radius.square().clamp_min(torch.finfo(gradient_dual.dtype).tiny ** 0.5)
    return gradient_dual * (radius * squared_norms.clamp_min(floor).rsqrt())


def _expand_weight(weight: float | Tensor, x: Tensor) -> Tensor:
    weight = torch.as_tensor(weight, dtype=x.dtype, device=x.device)
    if weight.numel() not in (1, len(x)) or not ((weight >= 0) & (weight < math.inf)).all():
        raise ValueError(
            f"weight must be finite and at least 0, either one number or one per image, got {weight.tolist()}"
        )
    return weight.reshape(-1, *[1] * (x.ndim - 1))
