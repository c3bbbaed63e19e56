# mypy: allow-untyped-defs
"""`StudentT.fitted` as one float64 kernel, instead of about 70 operators on K values."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from stm.kernels.fused.layout import launch
from stm.numerics.families import NEWTON_STEP_COUNT, NU_RANGE, StudentT

_BLOCK_SIZE = 32
_SHIFT = tl.constexpr(10)  # of the argument, after which the asymptotic series are accurate to 1e-13


@triton.jit
def _compute_digamma_gap(a):
    """g(a) = ψ(a) − log a, and g′(a)."""
    gap, slope = tl.log((a + _SHIFT) / a), 1 / (a + _SHIFT) - 1 / a
    for i in tl.static_range(_SHIFT):
        term = 1 / (a + i)
        gap -= term
        slope += term * term
    r = 1 / (a + _SHIFT)
    s = r * r
    gap -= r / 2 + s * (1 / 12 - s * (1 / 120 - s * (1 / 252 - s * (1 / 240 - s / 132))))
    slope += s * (1 / 2 + r * (1 / 6 - s * (1 / 30 - s * (1 / 42 - s * (1 / 30 - s * (5 / 66))))))
    return gap, slope


@triton.jit
def _clamp(x, LOW: tl.constexpr, HIGH: tl.constexpr):
    """Unlike `tl.clamp`, it keeps NaN and does not round the bounds to float32."""
    low, high = tl.full(x.shape, LOW, tl.float64), tl.full(x.shape, HIGH, tl.float64)
    return tl.where(x < low, low, tl.where(x > high, high, x))


@triton.jit(do_not_specialize=["component_count", "dim"])
def _solve_nu_kernel(
    old_nu_ptr,
    tail_statistic_ptr,
    new_nu_ptr,
    component_count,
    dim,
    ACCELERATED: tl.constexpr,
    STEP_COUNT: tl.constexpr,
    MIN_NU: tl.constexpr,
    MAX_NU: tl.constexpr,
    BLOCK_SIZE: tl.constexpr,
):
    indices = tl.program_id(0) * BLOCK_SIZE + tl.arange(0, BLOCK_SIZE)
    half_nu = tl.load(old_nu_ptr + indices, indices < component_count, 1.0) / 2
    half_dim = dim.to(tl.float64) / 2
    target = tl.load(tail_statistic_ptr + indices, indices < component_count, 1.0)
    if not ACCELERATED:
        target -= _compute_digamma_gap(half_nu + half_dim)[0]
    target = _clamp(target, 1e-30, 1e300)
    for _ in range(STEP_COUNT):
        gap, slope = _compute_digamma_gap(half_nu)
        gap, slope = -gap, -slope
        if ACCELERATED:
            upper_gap, upper_slope = _compute_digamma_gap(half_nu + half_dim)
            gap, slope = gap + upper_gap, slope + upper_slope
        exponent = _clamp(gap / (slope * half_nu), -1.0, -0.5)
        half_nu = _clamp(half_nu * tl.exp(exponent * tl.log(target / gap)), MIN_NU / 2, MAX_NU / 2)
    tl.store(new_nu_ptr + indices, 2 * half_nu, indices < component_count)


def fit_family(
    placeholder: Tensor, family: StudentT, tail_statistic: Tensor, dim: int, accelerated: bool
) -> StudentT:
    tail_statistic, component_count = tail_statistic.contiguous(), tail_statistic.numel()
    new_nu = torch.empty_like(tail_statistic)
    launch(_solve_nu_kernel, triton.cdiv(component_count, _BLOCK_SIZE))(
        *(family.nu.expand_as(tail_statistic).contiguous(), tail_statistic, new_nu, component_count, dim),
        *(accelerated, NEWTON_STEP_COUNT, *NU_RANGE, _BLOCK_SIZE),
        num_warps=1,
    )
    return StudentT(new_nu)
