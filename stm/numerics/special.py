"""Special functions in forms that avoid cancellation at large degrees of freedom."""

import torch
from torch import Tensor

from stm.numerics.linalg import can_read_without_sync

_MIN_STIRLING_ARGUMENT = 100.0  # From here on, the series is more accurate than a difference of `lgamma`s.
_MIN_FAST_LOG_SIZE = 4096  # Elements; in smaller tensors, the extra operators cost more than they save.
_BETA_FRACTION_DEPTH = 20  # Pairs of terms. Sufficient for the arguments of Student's CDF.


def compute_log1p(x: Tensor) -> Tensor:
    """Return log(1 + x) for x ≥ 0. On a CPU, `log` with a rounding correction is five times as fast."""
    if not can_read_without_sync(x) or x.numel() < _MIN_FAST_LOG_SIZE:
        return x.log1p()
    rounded = x + 1
    with torch.no_grad():
        rounding_error = (rounded - 1).sub_(x).div_(rounded).nan_to_num_(0.0)
    return rounded.log_().sub_(rounding_error)


def compute_log_gamma_ratio(a: Tensor, h: float) -> Tensor:
    """Return log Γ(a + h) − log Γ(a) − h log a, which tends to zero as a → ∞.

    >>> round(compute_log_gamma_ratio(torch.tensor(1e8, dtype=torch.float64), 2.0).item() * 1e8, 5)
    1.0
    """
    if can_read_without_sync(a) and a.max() < _MIN_STIRLING_ARGUMENT:
        return _compute_ratio_by_lgamma(a, h)
    small, large = a.clamp(max=_MIN_STIRLING_ARGUMENT), a.clamp(min=_MIN_STIRLING_ARGUMENT)
    stirling = (
        (large + (h - 0.5)) * (h / large).log1p()
        - h
        + torch.sub(*_compute_stirling_remainder(torch.stack([large + h, large])))
    )
    return torch.where(a < _MIN_STIRLING_ARGUMENT, _compute_ratio_by_lgamma(small, h), stirling)


def _compute_ratio_by_lgamma(a: Tensor, h: float) -> Tensor:
    return torch.lgamma(a + h) - torch.lgamma(a) - h * a.log()


def _compute_stirling_remainder(a: Tensor) -> Tensor:
    """Return the first three terms of Stirling's series, 1/12a − 1/360a³ + 1/1260a⁵."""
    squares = a.square()
    return (1 / 12 - (1 / 360 - (1260 * squares).reciprocal()) / squares) / a


def compute_digamma_gap(a: Tensor) -> Tensor:
    """Return ψ(a) − log a."""
    return torch.digamma(a) - a.log()


def compute_digamma_gap_derivative(a: Tensor) -> Tensor:
    """Return ψ′(a) − 1/a."""
    return torch.polygamma(1, a) - a.reciprocal()


def compute_beta_fraction(a: Tensor, x: Tensor, total: Tensor) -> Tensor:
    """Return the continued fraction F of the regularised incomplete beta function, where `total` = a + b.

    I(x; a, b) = xᵃ (1 − x)ᵇ F / (a B(a, b)). The depth is fixed, so nothing synchronises.
    """
    denominator, b = torch.ones_like(x), total - a
    for m in reversed(range(_BETA_FRACTION_DEPTH)):
        base = a + (2 * m + 1)
        denominator = 1 + (m + 1) * (b - (m + 1)) * x / (base * (base + 1) * denominator)
        denominator = 1 - (a + m) * (total + m) * x / ((base - 1) * base * denominator)
    return denominator.reciprocal()
