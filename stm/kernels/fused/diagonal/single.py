# mypy: allow-untyped-defs
"""The two passes of a diagonal E-step with float32 accuracy, SPLIT or DIRECT, for rows of any width.

Both loop over the columns, so the second pass keeps its partial sums in global memory.
"""

import triton
import triton.language as tl

from stm.kernels.fused.approximations import compute_tail_term, exp, log1p, reciprocal
from stm.kernels.fused.diagonal.operands import (
    BIAS,
    CONSTANT,
    DIRECT,
    HIGH,
    INVERSE_DEVIATION,
    LOW,
    MEAN,
    MEAN_RESIDUAL,
    NORM_GAIN,
    NU,
    SHARED_PRECISION,
    SPLIT,
    WHITENING_PLANES,
    get_product_pointer,
    get_row_pointers,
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
from stm.kernels.fused.diagonal.routing import get_direct_count, store_deferred
from stm.kernels.fused.tiles import compute_scale, multiply_split, split_halves

_MIN_SCORE = tl.constexpr(-3.0e38)  # finite, so that a difference of two is never NaN
# A row whose best Gaussian score is this far below the largest bias has a SPLIT error near 0.01 nats.
_MAX_SCORE_DEFICIT = tl.constexpr(2.0**14)


@triton.jit
def _whiten_column(row_ptrs, operands, batch, column, components, padded_count, PADDED_DIM: tl.constexpr):
    """z = (x − μ) / σ for one column, as (rows, components). μ has twice the bits of a float32."""
    plane_size = PADDED_DIM * padded_count
    table_ptr = (
        operands.whitening + batch * WHITENING_PLANES * plane_size + column * padded_count + components
    )
    offsets = tl.load(row_ptrs + column)[:, None] - tl.load(table_ptr + MEAN * plane_size)[None, :]
    residuals = tl.load(table_ptr + MEAN_RESIDUAL * plane_size)[None, :]
    return offsets * tl.load(table_ptr + INVERSE_DEVIATION * plane_size)[None, :] + residuals


@triton.jit
def _multiply_split(features, ptrs, low_offset):
    high, low = split_halves(features)
    return multiply_split(high, low, tl.load(ptrs), tl.load(ptrs + low_offset))


@triton.jit
def _compute_distances(
    data,
    operands,
    batch,
    rows,
    row_mask,
    components,
    padded_count,
    PRECISION: tl.constexpr,
    DIM: tl.constexpr,
    PADDED_DIM: tl.constexpr,
    SPHERICAL: tl.constexpr,
    BLOCK_WIDTH: tl.constexpr,
):
    """δ as (rows, components). With SPLIT, a row whose features overflow float16 gives NaN."""
    distances = tl.zeros((rows.shape[0], components.shape[0]), tl.float32)
    if PRECISION == DIRECT:
        row_ptrs = get_row_pointers(data, batch, rows)
        for column in tl.range(DIM, loop_unroll_factor=BLOCK_WIDTH):
            whitened = _whiten_column(row_ptrs, operands, batch, column, components, padded_count, PADDED_DIM)
            distances += whitened * whitened
    else:
        table_ptr = get_product_pointer(operands, batch, HIGH, 1, padded_count, PADDED_DIM, SPHERICAL)
        low_offset = (LOW - HIGH) * (1 if SPHERICAL else 2) * PADDED_DIM * padded_count
        norms = tl.zeros(rows.shape, tl.float32)
        for start in range(0, PADDED_DIM, BLOCK_WIDTH):
            columns = start + tl.arange(0, BLOCK_WIDTH)
            y = load_features(data, operands, batch, rows, row_mask, columns, DIM, PADDED_DIM)
            ptrs = table_ptr + components[None, :] * PADDED_DIM + columns[:, None]
            # Added outside the tensor cores, whose truncation would bias a long sum.
            distances += _multiply_split(y, ptrs, low_offset)
            if SPHERICAL:
                shared = load_columns(operands, batch, SHARED_PRECISION, columns, PADDED_DIM)[None, :]
                norms += tl.sum(y * y * shared, 1)
            else:
                distances += _multiply_split(y * y, ptrs + PADDED_DIM * padded_count, low_offset)
        if SPHERICAL:
            distances += (
                norms[:, None] * load_scalars(operands, batch, NORM_GAIN, components, padded_count)[None, :]
            )
        distances += load_scalars(operands, batch, CONSTANT, components, padded_count)[None, :]
        distances = tl.where(distances < 0, 0.0, distances)  # unlike `maximum`, this propagates NaN
    return distances


@triton.jit
def _compute_scores(
    distances, operands, batch, components, padded_count, STUDENT: tl.constexpr, DIM: tl.constexpr
):
    bias = load_scalars(operands, batch, BIAS, components, padded_count)[None, :]
    if STUDENT:
        nu = load_scalars(operands, batch, NU, components, padded_count)[None, :]
        distances = (nu + DIM) * log1p(distances * (1 / nu))
    return bias - 0.5 * distances


@triton.jit
def _get_rows(
    routing, batch, tile, row_count, padded_row_count, PRECISION: tl.constexpr, BLOCK_ROWS: tl.constexpr
):
    """(indices, mask) of a tile. With DIRECT, masked indices repeat the last row, so they can be loaded."""
    rows = tile * BLOCK_ROWS + tl.arange(0, BLOCK_ROWS)
    mask = rows < row_count
    if PRECISION == DIRECT:
        rows = tl.minimum(rows, row_count - 1)
        if routing is not None:
            rows = tl.load(routing.direct_rows + batch * padded_row_count + rows)
    return rows, mask


@triton.jit
def _get_row_count(routing, batch, row_count, PRECISION: tl.constexpr):
    """The number of rows to process at `PRECISION`."""
    if PRECISION == DIRECT:
        row_count = get_direct_count(routing, batch, row_count)
    else:
        row_count = tl.where(tl.load(routing.precision + batch) == SPLIT, row_count, 0)
    return row_count


@triton.jit(do_not_specialize=["row_count", "component_count", "is_sample"])
def score_single_rows_kernel(
    data,
    operands,
    routing,
    scores,
    labels_ptr,
    log_joint_ptr,
    row_count,
    padded_row_count,
    component_count,
    padded_count,
    is_sample,
    PRECISION: tl.constexpr,
    STUDENT: tl.constexpr,
    DIM: tl.constexpr,
    PADDED_DIM: tl.constexpr,
    SPHERICAL: tl.constexpr,
    BLOCK_ROWS: tl.constexpr,
    BLOCK_COMPONENTS: tl.constexpr,
    BLOCK_WIDTH: tl.constexpr,
):
    """Write `scores`, and any labels (B, n) or log joint (B, n, K).

    SPLIT also defers rows. If `is_sample`, it scores all rows, and neither depends on nor writes `routing`.
    """
    batch = tl.program_id(1).to(tl.int64)
    active_count = tl.where(is_sample != 0, row_count, _get_row_count(routing, batch, row_count, PRECISION))
    for tile in range(tl.program_id(0), tl.cdiv(active_count, BLOCK_ROWS), tl.num_programs(0)):
        rows, mask = _get_rows(routing, batch, tile, active_count, padded_row_count, PRECISION, BLOCK_ROWS)
        peak, total = tl.full((BLOCK_ROWS,), _MIN_SCORE, tl.float32), tl.zeros((BLOCK_ROWS,), tl.float32)
        label = tl.zeros((BLOCK_ROWS,), tl.int32)
        max_bias = tl.full((BLOCK_COMPONENTS,), _MIN_SCORE, tl.float32)
        for start in range(0, component_count, BLOCK_COMPONENTS):
            components = start + tl.arange(0, BLOCK_COMPONENTS)
            distances = _compute_distances(
                data,
                operands,
                batch,
                rows,
                mask,
                components,
                padded_count,
                PRECISION,
                DIM,
                PADDED_DIM,
                SPHERICAL,
                BLOCK_WIDTH,
            )
            score = _compute_scores(distances, operands, batch, components, padded_count, STUDENT, DIM)
            if log_joint_ptr is not None:
                outputs = (batch * row_count + rows[:, None]) * component_count + components[None, :]
                tl.store(
                    log_joint_ptr + outputs, score, mask[:, None] & (components < component_count)[None, :]
                )
            block_peak = tl.max(score, 1)
            if labels_ptr is not None:
                block_label = tl.min(
                    tl.where(score == block_peak[:, None], components[None, :], component_count - 1), 1
                )
                label = tl.where(block_peak > peak, block_label, label)
            new_peak = tl.maximum(peak, block_peak)
            total = total * exp(peak - new_peak) + tl.sum(exp(score - new_peak[:, None]), 1)
            peak = new_peak
            max_bias = tl.maximum(max_bias, load_scalars(operands, batch, BIAS, components, padded_count))
        tl.store(scores.peaks + batch * padded_row_count + rows, peak, mask)
        tl.store(scores.log_totals + batch * padded_row_count + rows, tl.log(total), mask)
        if labels_ptr is not None:
            tl.store(labels_ptr + batch * row_count + rows, label, mask)
        if PRECISION == SPLIT:
            is_accurate = total >= 1  # false for NaN
            if not STUDENT:
                is_accurate &= peak >= tl.max(max_bias) - _MAX_SCORE_DEFICIT
            if is_sample == 0:
                store_deferred(routing, batch, tile * BLOCK_ROWS, mask & ~is_accurate, padded_row_count)


@triton.jit
def _add_to_sums(ptrs, values, tile_offset):
    """The program's first tile, whose `tile_offset` is 0, overwrites the uninitialised sums."""
    is_initialised = tl.zeros(values.shape, tl.int32) < tile_offset
    tl.store(ptrs, tl.load(ptrs, is_initialised, 0.0) + values)


@triton.jit(do_not_specialize=["row_count"])
def accumulate_single_rows_kernel(
    data,
    operands,
    routing,
    scores,
    sums,
    row_count,
    padded_row_count,
    padded_count,
    PRECISION: tl.constexpr,
    STUDENT: tl.constexpr,
    DIM: tl.constexpr,
    PADDED_DIM: tl.constexpr,
    SPHERICAL: tl.constexpr,
    BLOCK_ROWS: tl.constexpr,
    BLOCK_COMPONENTS: tl.constexpr,
    BLOCK_WIDTH: tl.constexpr,
):
    """Write one split of the partial `sums` for one block of components, if the split has any rows."""
    split, batch = tl.program_id(1), tl.program_id(2).to(tl.int64)
    components = tl.program_id(0) * BLOCK_COMPONENTS + tl.arange(0, BLOCK_COMPONENTS)
    output_ptrs = get_split_pointer(sums, batch, split) + components
    active_count = _get_row_count(routing, batch, row_count, PRECISION)
    for tile in range(split, tl.cdiv(active_count, BLOCK_ROWS), tl.num_programs(1)):
        rows, mask = _get_rows(routing, batch, tile, active_count, padded_row_count, PRECISION, BLOCK_ROWS)
        inputs, tile_offset = batch * padded_row_count + rows, tile - split
        if PRECISION == SPLIT:
            mask = tl.load(routing.deferred + inputs, mask, 1) == 0
        distances = _compute_distances(
            data,
            operands,
            batch,
            rows,
            mask,
            components,
            padded_count,
            PRECISION,
            DIM,
            PADDED_DIM,
            SPHERICAL,
            BLOCK_WIDTH,
        )
        score = _compute_scores(distances, operands, batch, components, padded_count, STUDENT, DIM)
        score -= tl.load(scores.peaks + inputs, mask, 0.0)[:, None]
        weights = exp(score - tl.load(scores.log_totals + inputs, mask, 0.0)[:, None])
        if data.weights is not None:
            weights *= load_weights(data, batch, rows, mask)[:, None]
        weights = tl.where(mask[:, None], weights, 0.0)
        distances = tl.where(weights == 0, 0.0, distances)  # δ may be infinite
        scaled_mass = tl.sum(weights, 0)
        _add_to_sums(output_ptrs + MASS * padded_count, scaled_mass, tile_offset)
        tail_sum = tl.zeros_like(scaled_mass)
        if STUDENT:
            nu = load_scalars(operands, batch, NU, components, padded_count)[None, :]
            inverse_denominator = reciprocal(nu + distances)
            u, u_minus_one = (nu + DIM) * inverse_denominator, (DIM - distances) * inverse_denominator
            tail_sum = tl.sum(weights * compute_tail_term(u, u_minus_one), 0)
            weights *= u
            scaled_mass = tl.sum(weights, 0)
        _add_to_sums(output_ptrs + SCALED_MASS * padded_count, scaled_mass, tile_offset)
        _add_to_sums(output_ptrs + TAIL_SUM * padded_count, tail_sum, tile_offset)
        if SPHERICAL:
            _add_to_sums(
                output_ptrs + DISTANCE_SUM * padded_count, tl.sum(weights * distances, 0), tile_offset
            )

        second_offset = PADDED_DIM * padded_count
        if PRECISION == DIRECT:
            row_ptrs = get_row_pointers(data, batch, rows)
            for column in range(DIM):
                whitened = _whiten_column(
                    row_ptrs, operands, batch, column, components, padded_count, PADDED_DIM
                )
                weighted, moment_ptrs = whitened * weights, output_ptrs + (column + MOMENTS) * padded_count
                _add_to_sums(moment_ptrs, tl.sum(weighted, 0), tile_offset)
                if not SPHERICAL:
                    _add_to_sums(moment_ptrs + second_offset, tl.sum(weighted * whitened, 0), tile_offset)
        else:
            scale, inverse_scale = compute_scale(tl.max(tl.abs(weights), 0))
            weight_high, weight_low = split_halves(tl.trans(weights * inverse_scale[None, :]))
            for start in tl.range(0, PADDED_DIM, BLOCK_WIDTH, num_stages=1):
                columns = start + tl.arange(0, BLOCK_WIDTH)
                y = load_features(data, operands, batch, rows, mask, columns, DIM, PADDED_DIM)
                moment_ptrs = output_ptrs[:, None] + (columns[None, :] + MOMENTS) * padded_count
                high, low = split_halves(y)
                first = multiply_split(weight_high, weight_low, high, low)
                _add_to_sums(moment_ptrs, first * scale[:, None], tile_offset)
                if not SPHERICAL:
                    high, low = split_halves(y * y)
                    second = multiply_split(weight_high, weight_low, high, low)
                    _add_to_sums(moment_ptrs + second_offset, second * scale[:, None], tile_offset)
        tl.debug_barrier()  # the next tile may load a sum in another thread than the one that stored it
