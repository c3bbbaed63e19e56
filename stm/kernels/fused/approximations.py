# mypy: allow-untyped-defs
"""Elementary functions as single instructions, accurate to 22 bits. Exact ones would be too slow."""

import math

import triton
import triton.language as tl

_INTERPRETED = tl.constexpr(triton.knobs.runtime.interpret)  # the interpreter runs no assembly
LOG2_E, _LN_2 = tl.constexpr(math.log2(math.e)), tl.constexpr(math.log(2))
MAX_SERIES_ARGUMENT = tl.constexpr(0.1)  # below it, the series of log(1 + x) is more accurate than `log`


@triton.jit
def _run_instruction(CODE: tl.constexpr, x):
    return tl.inline_asm_elementwise(CODE, "=f,f", [x], tl.float32, is_pure=True, pack=1)


@triton.jit
def reciprocal(x):
    return 1 / x if _INTERPRETED else _run_instruction("rcp.approx.ftz.f32 $0, $1;", x)


@triton.jit
def exp(x):
    return tl.exp2(x * LOG2_E)


@triton.jit
def log(x):
    return tl.log(x) if _INTERPRETED else _run_instruction("lg2.approx.ftz.f32 $0, $1;", x) * _LN_2


@triton.jit
def log1p_deficit(x):
    """x − log(1 + x), for |x| < MAX_SERIES_ARGUMENT."""
    return x * x * (1 / 2 - x * (1 / 3 - x * (1 / 4 - x * (1 / 5 - x * (1 / 6)))))


@triton.jit
def log1p(x):
    """For x ≥ 0."""
    return tl.where(x < MAX_SERIES_ARGUMENT, x - log1p_deficit(x), log(1 + x))


@triton.jit
def sigmoid(logits):
    return 1 / (1 + exp(-logits))


@triton.jit
def compute_tail_term(u, u_minus_one):
    """u − log u − 1, without cancellation near u = 1."""
    is_near_one = tl.abs(u_minus_one) < MAX_SERIES_ARGUMENT
    return tl.where(is_near_one, log1p_deficit(u_minus_one), u_minus_one - log(u))
