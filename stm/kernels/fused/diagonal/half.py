# mypy: allow-untyped-defs
"""The two passes of a diagonal E-step at HALF precision, for rows that fit in one tile.

Scores are in base 2. The first pass writes the float16 features, and the second scores them again, so the
responsibilities of a row sum to 1.
"""

from typing import NamedTuple

import triton
import triton.language as tl
from torch import Tensor

from stm.kernels.fused.approximations import LOG2_E, log
from stm.kernels.fused.diagonal.operands import (
    CONSTANT,
    HALF,
    HALF_BIAS,
    HALF_CONSTANT,
    HALF_SLOPE,
    LINEAR_BOUND,
    NORM_GAIN,
    NU,
    QUADRATIC_BOUND,
    ROUNDED,
    SHARED_PRECISION,
    get_parameter_precision,
    get_product_pointer,
    load_columns,
    load_features,
    load_scalars,
    load_weights,
)
from stm.kernels.fused.diagonal.reduction import (
    DISTANCE_SUM,
    MASS,
    MOMENTS,
    SCALED_MASS,
    TAIL_SUM,
    get_split_pointer,
)
from stm.kernels.fused.diagonal.routing import store_deferred

_MAX_FEATURE = tl.constexpr(255.0)  # the largest integer whose square is finite in float16
# The limit on a row's upper bound for the 2-norm of the product's terms. A single term of this size has
# a standard error of 0.02 nats.
_MAX_TERM_BOUND = tl.constexpr(128.0)
_MIN_INVERSE_WEIGHT = tl.constexpr(1e-6)  # keeps log(1 / u) finite for rows that are deferred
_MIN_SCORE = tl.constexpr(-1e30)  # finite, so that a difference of two is never NaN
_WEIGHT_EXPONENT = tl.constexpr(14.0)  # each component's largest weight is scaled to 2¹⁴


class HalfRows(NamedTuple):
    """What the first pass writes for the second, for n′ padded rows."""

    linear: Tensor  # (B, n′, d′) y in float16
    quadratic: Tensor  # (B, n′, d′) y² in float16, unused if spherical
    norms: Tensor  # (B, n′) Σ_j SHARED_PRECISION_j y_j²
    log_weights: Tensor  # (B, n′) log₂(|weight| / p(x)), or −∞ for padding and deferred rows
    signs: Tensor  # (B, n′) of the row weights, unused if there are none


@triton.jit
def _load_score_terms(operands, batch, components, padded_count, STUDENT: tl.constexpr, DIM: tl.constexpr):
    bias = load_scalars(operands, batch, HALF_BIAS, components, padded_count)
    gain = load_scalars(operands, batch, NORM_GAIN, components, padded_count)
    if STUDENT:
        slope = load_scalars(operands, batch, HALF_SLOPE, components, padded_count)
        intercept = load_scalars(operands, batch, HALF_CONSTANT, components, padded_count)
        exponent = (load_scalars(operands, batch, NU, components, padded_count) + DIM) * (LOG2_E / 2)
    else:
        slope, intercept, exponent = bias, bias, bias  # unused
    return bias, gain, slope, intercept, exponent


@triton.jit(do_not_specialize=["row_count"])
def score_half_rows_kernel(
    data,
    operands,
    routing,
    scores,
    half_rows,
    row_count,
    padded_row_count,
    padded_count,
    STUDENT: tl.constexpr,
    DIM: tl.constexpr,
    PADDED_DIM: tl.constexpr,
    SPHERICAL: tl.constexpr,
    BLOCK_ROWS: tl.constexpr,
    BLOCK_COMPONENTS: tl.constexpr,
):
    """Write `scores`, the deferred rows and any `half_rows` for one tile of rows."""
    batch, first_row = tl.program_id(1).to(tl.int64), tl.program_id(0) * BLOCK_ROWS
    if get_parameter_precision(operands, batch, padded_count) != HALF:
        return
    rows, columns = first_row + tl.arange(0, BLOCK_ROWS), tl.arange(0, PADDED_DIM)
    is_row, outputs = rows < row_count, batch * padded_row_count + rows
    y = load_features(data, operands, batch, rows, is_row, columns, DIM, PADDED_DIM)
    is_finite = tl.abs(y) <= _MAX_FEATURE
    y = tl.where(is_finite, y, 0.0)
    squares = y * y
    linear, quadratic = y.to(tl.float16), squares.to(tl.float16)
    if half_rows is not None:
        tl.store(half_rows.linear + outputs[:, None] * PADDED_DIM + columns[None, :], linear)
        if not SPHERICAL:
            tl.store(half_rows.quadratic + outputs[:, None] * PADDED_DIM + columns[None, :], quadratic)
    bounds = load_columns(operands, batch, LINEAR_BOUND, columns, PADDED_DIM)[None, :]
    if not SPHERICAL:
        bounds += load_columns(operands, batch, QUADRATIC_BOUND, columns, PADDED_DIM)[None, :] * squares
    term_bound = tl.sqrt(tl.sum(tl.where(is_finite, bounds * squares, float("inf")), 1))
    norms = tl.sum(squares * load_columns(operands, batch, SHARED_PRECISION, columns, PADDED_DIM)[None, :], 1)

    table_ptr = get_product_pointer(operands, batch, ROUNDED, 1, padded_count, PADDED_DIM, SPHERICAL)
    peak, total = tl.full((BLOCK_ROWS,), _MIN_SCORE, tl.float32), tl.zeros((BLOCK_ROWS,), tl.float32)
    min_inverse_weight = tl.full((BLOCK_ROWS,), float("inf") if STUDENT else 1.0, tl.float32)
    for start in range(0, padded_count, BLOCK_COMPONENTS):
        components = start + tl.arange(0, BLOCK_COMPONENTS)[None, :]
        ptrs = table_ptr + components * PADDED_DIM + columns[:, None]
        bias, gain, slope, intercept, exponent = _load_score_terms(
            operands, batch, components, padded_count, STUDENT, DIM
        )
        distances = tl.dot(linear, tl.load(ptrs))  # δ without its constant term
        if SPHERICAL:
            distances += norms[:, None] * gain
        else:
            distances = tl.dot(quadratic, tl.load(ptrs + padded_count * PADDED_DIM), distances)
            distances += norms[:, None]
        if STUDENT:
            inverse_weights = tl.maximum(distances * slope + intercept, _MIN_INVERSE_WEIGHT)
            min_inverse_weight = tl.minimum(min_inverse_weight, tl.min(inverse_weights, 1))
            score = bias - exponent * log(inverse_weights)
        else:
            score = bias - distances * (LOG2_E / 2)
        new_peak = tl.maximum(peak, tl.max(score, 1))
        total = total * tl.exp2(peak - new_peak) + tl.sum(tl.exp2(score - new_peak[:, None]), 1)
        peak = new_peak

    # A score's error is u / 2 times the error in δ.
    is_accurate = (term_bound <= min_inverse_weight * _MAX_TERM_BOUND) & (total >= 1)
    store_deferred(routing, batch, first_row, is_row & ~is_accurate, padded_row_count)
    tl.store(scores.peaks + outputs, peak / LOG2_E)
    tl.store(scores.log_totals + outputs, tl.log(total))
    if half_rows is not None:
        log_weights = -peak - tl.log2(total)
        if data.weights is not None:
            weights = load_weights(data, batch, rows, is_row)
            log_weights += tl.log2(tl.abs(weights))
            tl.store(half_rows.signs + outputs, tl.where(weights < 0, -1.0, 1.0))
        tl.store(half_rows.log_weights + outputs, tl.where(is_row & is_accurate, log_weights, float("-inf")))
        tl.store(half_rows.norms + outputs, norms)


@triton.jit(do_not_specialize=["row_count"])
def accumulate_half_rows_kernel(
    operands,
    routing,
    half_rows,
    sums,
    row_count,
    padded_row_count,
    padded_count,
    STUDENT: tl.constexpr,
    DIM: tl.constexpr,
    PADDED_DIM: tl.constexpr,
    SPHERICAL: tl.constexpr,
    BLOCK_ROWS: tl.constexpr,
    BLOCK_COMPONENTS: tl.constexpr,
    WEIGHTED: tl.constexpr,
):
    """Write one split of the partial `sums` for one block of components.

    Weights are relative to each component's running maximum, so small ones do not underflow in float16.
    """
    split, batch = tl.program_id(1), tl.program_id(2).to(tl.int64)
    if tl.load(routing.precision + batch) != HALF:
        return
    components = tl.program_id(0) * BLOCK_COMPONENTS + tl.arange(0, BLOCK_COMPONENTS)
    columns = tl.arange(0, PADDED_DIM)
    table_ptr = get_product_pointer(operands, batch, ROUNDED, 1, padded_count, PADDED_DIM, SPHERICAL)
    table_ptr += components[:, None] * PADDED_DIM + columns[None, :]
    linear_table, first = tl.load(table_ptr), tl.zeros((BLOCK_COMPONENTS, PADDED_DIM), tl.float32)
    if not SPHERICAL:
        quadratic_table, second = tl.load(table_ptr + padded_count * PADDED_DIM), tl.zeros_like(first)
    bias, gain, slope, intercept, exponent = _load_score_terms(
        operands, batch, components[:, None], padded_count, STUDENT, DIM
    )
    peak = tl.full((BLOCK_COMPONENTS,), _MIN_SCORE, tl.float32)
    scaled_mass = tl.zeros((BLOCK_COMPONENTS,), tl.float32)
    mass, tail_sum, distance_sum = tl.zeros_like(peak), tl.zeros_like(peak), tl.zeros_like(peak)
    tile_offsets = tl.arange(0, BLOCK_ROWS)[:, None] * PADDED_DIM + columns[None, :]
    tile_count = tl.cdiv(row_count, BLOCK_ROWS)
    tl.assume(split < tile_count)  # if the loop could be empty, ptxas would serialise its products on Hopper
    for tile in range(split, tile_count, tl.num_programs(1)):
        first_row = batch * padded_row_count + tile * BLOCK_ROWS
        rows = first_row + tl.arange(0, BLOCK_ROWS)
        linear = tl.load(half_rows.linear + first_row * PADDED_DIM + tile_offsets)
        norms = tl.load(half_rows.norms + rows)[None, :]
        distances = tl.dot(linear_table, tl.trans(linear))
        if SPHERICAL:
            distances += norms * gain
        else:
            quadratic = tl.load(half_rows.quadratic + first_row * PADDED_DIM + tile_offsets)
            distances = tl.dot(quadratic_table, tl.trans(quadratic), distances) + norms
        if STUDENT:
            inverse_weights = tl.maximum(distances * slope + intercept, _MIN_INVERSE_WEIGHT)
            logarithms = log(inverse_weights)
            score = bias - (exponent + LOG2_E) * logarithms  # includes log₂ u
        else:
            score = bias - distances * (LOG2_E / 2)
        score += tl.load(half_rows.log_weights + rows)[None, :]
        new_peak = tl.maximum(peak, tl.max(score, 1) - _WEIGHT_EXPONENT)
        weights, decay = tl.exp2(score - new_peak[:, None]), tl.exp2(peak - new_peak)
        peak = new_peak
        if WEIGHTED:
            weights *= tl.load(half_rows.signs + rows)[None, :]
        scaled_mass = scaled_mass * decay + tl.sum(weights, 1)
        if STUDENT:
            mass = mass * decay + tl.sum(weights * inverse_weights, 1)
            tail_sum = tail_sum * decay + tl.sum(
                weights * (1 - inverse_weights + inverse_weights * logarithms), 1
            )
        half_weights = weights.to(tl.float16)
        first *= decay[:, None]
        if SPHERICAL:
            distance_sum = distance_sum * decay + tl.sum(weights * distances, 1)
        else:
            second = tl.dot(half_weights, quadratic, second * decay[:, None])
        first = tl.dot(half_weights, linear, first)

    scale = tl.exp2(peak)
    output_ptrs = get_split_pointer(sums, batch, split) + components
    tl.store(output_ptrs + MASS * padded_count, (mass if STUDENT else scaled_mass) * scale)
    tl.store(output_ptrs + SCALED_MASS * padded_count, scaled_mass * scale)
    tl.store(output_ptrs + TAIL_SUM * padded_count, tail_sum * scale)
    moment_ptrs = output_ptrs[:, None] + (columns[None, :] + MOMENTS) * padded_count
    tl.store(moment_ptrs, first * scale[:, None])
    if SPHERICAL:
        distance_sum += scaled_mass * load_scalars(operands, batch, CONSTANT, components, padded_count)
        tl.store(output_ptrs + DISTANCE_SUM * padded_count, distance_sum * scale)
    else:
        tl.store(moment_ptrs + PADDED_DIM * padded_count, second * scale[:, None])
