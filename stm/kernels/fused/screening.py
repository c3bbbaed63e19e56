# mypy: allow-untyped-defs
"""δ from one float16 product, recomputed in full precision wherever its error could change a result.

Rows are centred, scaled and rounded once for all components. The error of √δ is then bounded by a row's norm
times a component's sensitivity. On image patches, 3% of the table is recomputed.
"""

from typing import NamedTuple

import torch
import torch.nn.functional as F
import triton
import triton.language as tl
from torch import Tensor

from stm.kernels.fused import distance_tables
from stm.kernels.fused.approximations import exp, reciprocal
from stm.kernels.fused.distance_tables import (
    MAX_SCORE,
    TABLE_BLOCK_ROWS,
    UNROLL_FACTOR,
    RowIndexLists,
    ScoreParameters,
    compute_list_positions,
    compute_score,
    get_list_index,
)
from stm.kernels.fused.layout import launch
from stm.kernels.fused.tiles import get_column_blocks, scale_and_split
from stm.kernels.fused.whitening import Whitening, whiten_rows
from stm.kernels.operands import Components
from stm.numerics.linalg import multiply_matrix_vector

MAX_DIM = 128  # a program's whiteners must stay in shared memory
# The limit on a responsibility times the bound on its relative error. Actual errors are about 50× smaller.
TOLERANCE = 1e-4
_ROUNDING_ERROR = 2**-10  # relative, of a row and a whitener together; measured errors reach 0.6 of it
_ROUND_BLOCK_ROWS, _RESCORE_BLOCK_ROWS, _ROWS_PER_PROGRAM = 32, 64, 2048


def _get_screening_options(block_count: int) -> dict[str, int]:
    return {"BLOCK_ROWS": 64, "GROUP_SIZE": 4 // block_count**2, "num_warps": 4, "num_stages": 3}


class ScreeningOperands(NamedTuple):
    """W (x − μ) ≈ scale × (((x − centre) ⊙ gains) whiteners − shifts), padded to S columns."""

    centre: Tensor  # (S,)
    gains: Tensor
    whiteners: Tensor  # (K, S, S) float16
    shifts: Tensor  # (K, S)
    scales: Tensor  # (K,)
    sensitivities: Tensor  # (K,) the bound on the error of √δ for a row of unit norm

    @classmethod
    def from_components(cls, components: Components, padded_dim: int) -> ScreeningOperands:
        means, padding = components.means.float(), (0, padded_dim - components.means.shape[1])
        centre = means.sort(0).values[len(means) // 2]
        offsets = means - centre
        gains = 1 / (torch.linalg.vector_norm(components.factors, dim=2) + offsets.abs()).mean(0).float()
        whiteners = components.whiteners / gains
        sensitivities = torch.linalg.vector_norm(whiteners, dim=1).amax(1) * _ROUNDING_ERROR
        scales = sensitivities * (2**-14 / _ROUNDING_ERROR)
        whiteners = whiteners / scales[:, None, None]
        shifts = multiply_matrix_vector(whiteners, (offsets * gains).to(whiteners))
        return cls(
            F.pad(centre, padding),
            F.pad(gains, padding),
            F.pad(whiteners.mT.half(), padding * 2).contiguous(),
            F.pad(shifts.float(), padding),
            scales.float(),
            sensitivities.float(),
        )


@triton.jit(do_not_specialize=["row_count"])
def _round_rows_kernel(
    x_ptr,
    centre_ptr,
    gains_ptr,
    rounded_ptr,
    row_scales_ptr,
    norms_ptr,
    row_count,
    x_row_stride,
    DIM: tl.constexpr,
    PADDED_DIM: tl.constexpr,
    BLOCK_ROWS: tl.constexpr,
):
    """Write the standardised rows in float16, with their scales and norms. Padding repeats the last row."""
    rows = tl.program_id(0).to(tl.int64) * BLOCK_ROWS + tl.arange(0, BLOCK_ROWS)[:, None]
    columns = tl.arange(0, PADDED_DIM)[None, :]
    tile = tl.load(x_ptr + tl.minimum(rows, row_count - 1) * x_row_stride + columns, columns < DIM, 0.0)
    tile = (tile - tl.load(centre_ptr + columns)) * tl.load(gains_ptr + columns)
    high, _, row_scale = scale_and_split(tile, 1)
    tl.store(rounded_ptr + rows * PADDED_DIM + columns, high)
    tl.store(row_scales_ptr + rows, row_scale)
    tl.store(norms_ptr + rows, tl.sqrt(tl.sum(tile * tile, 1, keep_dims=True)))


@triton.jit
def _sum_squares(product, row_scale, shifts, GROUP_SIZE: tl.constexpr):
    whitened = product * row_scale - shifts
    return tl.sum(
        tl.reshape(whitened * whitened, (whitened.shape[0], GROUP_SIZE, whitened.shape[1] // GROUP_SIZE)), 2
    )


@triton.jit(do_not_specialize=["row_count", "component_count"])
def _screen_distances_kernel(
    rounded_ptr,
    row_scales_ptr,
    whiteners_ptr,
    shifts_ptr,
    scales_ptr,
    table_ptr,
    row_count,
    component_count,
    table_stride,
    ROWS_PER_PROGRAM: tl.constexpr,
    BLOCK_ROWS: tl.constexpr,
    GROUP_SIZE: tl.constexpr,
    BLOCK_WIDTH: tl.constexpr,
    BLOCK_COUNT: tl.constexpr,
):
    """Write approximate δ for ROWS_PER_PROGRAM rows and GROUP_SIZE components."""
    PADDED_DIM: tl.constexpr = BLOCK_WIDTH * BLOCK_COUNT
    lanes, outputs = tl.arange(0, BLOCK_WIDTH), tl.arange(0, GROUP_SIZE * BLOCK_WIDTH)[None, :]
    output_components = tl.program_id(0) * GROUP_SIZE + outputs // BLOCK_WIDTH
    output_components = tl.minimum(output_components, component_count - 1).to(tl.int64)
    whitener_ptrs = (
        whiteners_ptr + (output_components * PADDED_DIM + lanes[:, None]) * PADDED_DIM + outputs % BLOCK_WIDTH
    )
    top = tl.load(whitener_ptrs)
    top_shifts = tl.load(shifts_ptr + output_components * PADDED_DIM + outputs % BLOCK_WIDTH)
    if BLOCK_COUNT == 2:  # a triangular W has three non-zero blocks
        cross = tl.load(whitener_ptrs + BLOCK_WIDTH)
        bottom = tl.load(whitener_ptrs + BLOCK_WIDTH * PADDED_DIM + BLOCK_WIDTH)
        bottom_shifts = tl.load(
            shifts_ptr + output_components * PADDED_DIM + BLOCK_WIDTH + outputs % BLOCK_WIDTH
        )
    component = tl.program_id(0).to(tl.int64) * GROUP_SIZE + tl.arange(0, GROUP_SIZE)[None, :]
    scale = tl.load(scales_ptr + component, component < component_count, 0.0)

    begin = tl.program_id(1) * ROWS_PER_PROGRAM
    for start in range(begin, tl.minimum(begin + ROWS_PER_PROGRAM, row_count), BLOCK_ROWS):
        rows = start + tl.arange(0, BLOCK_ROWS)[:, None]
        row_ptrs = rounded_ptr + rows.to(tl.int64) * PADDED_DIM + lanes[None, :]
        row_scale = tl.load(row_scales_ptr + rows)
        left = tl.load(row_ptrs)
        squares = _sum_squares(tl.dot(left, top), row_scale, top_shifts, GROUP_SIZE)
        if BLOCK_COUNT == 2:
            product = tl.dot(tl.load(row_ptrs + BLOCK_WIDTH), bottom, tl.dot(left, cross))
            squares += _sum_squares(product, row_scale, bottom_shifts, GROUP_SIZE)
        tl.store(
            table_ptr + component * table_stride + rows,
            squares * scale * scale,
            (component < component_count) & (rows < row_count),
        )


@triton.jit
def _compute_score_with_error(delta, error, bias_ptr, nu_ptr, component, DIM: tl.constexpr):
    """A score, and the bound on its error that follows from the bound `error` on that of √δ."""
    root = tl.sqrt(delta)
    score_error = error * (root + error)
    if nu_ptr is not None:
        nu, min_root = tl.load(nu_ptr + component), tl.maximum(root - error, 0.0)
        score_error *= (nu + DIM) * reciprocal(nu + min_root * min_root)
    return compute_score(delta, bias_ptr, nu_ptr, component, DIM), score_error


@triton.jit(do_not_specialize=["component_count"])
def _compute_lower_bounds_kernel(
    table_ptr,
    bias_ptr,
    nu_ptr,
    norms_ptr,
    sensitivities_ptr,
    lower_bounds_ptr,
    component_count,
    table_stride,
    DIM: tl.constexpr,
    BLOCK_ROWS: tl.constexpr,
    UNROLL_FACTOR: tl.constexpr,
):
    """Write a lower bound on each row's best score."""
    rows = tl.program_id(0) * BLOCK_ROWS + tl.arange(0, BLOCK_ROWS)
    is_valid = rows < table_stride
    norm = tl.load(norms_ptr + rows, is_valid, 0.0)
    lower_bound = tl.full((BLOCK_ROWS,), -MAX_SCORE, tl.float32)
    for component in tl.range(component_count, loop_unroll_factor=UNROLL_FACTOR):
        delta = tl.load(table_ptr + component * table_stride + rows, is_valid, 0.0)
        score, score_error = _compute_score_with_error(
            delta, norm * tl.load(sensitivities_ptr + component), bias_ptr, nu_ptr, component, DIM
        )
        lower_bound = tl.maximum(lower_bound, score - score_error)
    tl.store(lower_bounds_ptr + rows, lower_bound, is_valid)


@triton.jit(do_not_specialize=["row_count"])
def _list_rescore_candidates_kernel(
    table_ptr,
    bias_ptr,
    nu_ptr,
    norms_ptr,
    sensitivities_ptr,
    lower_bounds_ptr,
    weights_ptr,
    lists_ptr,
    lengths_ptr,
    row_count,
    table_stride,
    segment_length,
    DIM: tl.constexpr,
    TOLERANCE: tl.constexpr,
    BLOCK_ROWS: tl.constexpr,
):
    """List the rows whose responsibility may be inaccurate, or with weights this component's sums."""
    component, list_index = get_list_index()
    begin = tl.program_id(1) * segment_length
    end = tl.minimum(begin + segment_length, row_count)
    running_mass, length = 0.0, 0
    for start in range(begin, end, BLOCK_ROWS):
        rows = start + tl.arange(0, BLOCK_ROWS)
        is_valid, is_readable = rows < end, rows < table_stride
        error = tl.load(norms_ptr + rows, is_readable, 0.0) * tl.load(sensitivities_ptr + component)
        score, score_error = _compute_score_with_error(
            tl.load(table_ptr + component * table_stride + rows, is_readable, 0.0),
            error,
            bias_ptr,
            nu_ptr,
            component,
            DIM,
        )
        relative_score = score - tl.load(lower_bounds_ptr + rows, is_readable, 0.0)
        error_bound = exp(tl.minimum(relative_score + score_error, 0.0)) * tl.minimum(score_error, 1.0)
        # False if the float16 product overflowed.
        is_accurate = (error_bound <= TOLERANCE) & (score_error < MAX_SCORE)
        if weights_ptr is not None:  # relative to the component's mass, so that light ones are accurate too
            weight = tl.abs(tl.load(weights_ptr + rows, is_readable, 0.0))
            is_reliable = is_valid & (score_error < 1)
            row_mass = weight * exp(tl.minimum(relative_score - score_error, 0.0))
            running_mass += tl.sum(tl.where(is_reliable, row_mass, 0.0))
            is_accurate &= error_bound * weight <= running_mass * (
                TOLERANCE * tl.num_programs(0) / segment_length
            )
        positions, length = compute_list_positions(length, is_valid & ~is_accurate)
        tl.store(lists_ptr + list_index * segment_length + positions, rows, is_valid & ~is_accurate)
    tl.store(lengths_ptr + list_index, length)


@triton.jit
def _rescore_kernel(
    x_ptr,
    whitening,
    lists_ptr,
    lengths_ptr,
    table_ptr,
    x_row_stride,
    table_stride,
    segment_length,
    DIM: tl.constexpr,
    BLOCK_ROWS: tl.constexpr,
    BLOCK_WIDTH: tl.constexpr,
    BLOCK_COUNT: tl.constexpr,
):
    """Overwrite δ of the listed rows with values of float32 accuracy."""
    component, list_index = get_list_index()
    length = tl.load(lengths_ptr + list_index)
    for start in range(0, length, BLOCK_ROWS):
        positions = start + tl.arange(0, BLOCK_ROWS)
        list_ptr = lists_ptr + list_index * segment_length
        rows = tl.load(list_ptr + tl.minimum(positions, length - 1)).to(tl.int64)
        delta = tl.zeros((BLOCK_ROWS,), tl.float32)
        for block in tl.static_range(BLOCK_COUNT):
            whitened = whiten_rows(
                x_ptr + rows * x_row_stride,
                None,
                whitening,
                component,
                block,
                DIM,
                0,
                BLOCK_WIDTH,
                BLOCK_COUNT,
            )
            delta += tl.sum(whitened * whitened, 1)
        tl.store(table_ptr + component * table_stride + rows, delta, positions < length)


def fill_distance_table(
    table: Tensor,
    x: Tensor,
    operands: ScreeningOperands,
    whitening: Whitening,
    parameters: ScoreParameters,
    weights: Tensor | None,
) -> None:
    """Write δ to `table` (K, n), accurately enough for each row's density and for sums under `weights`.

    `weights` must be padded to the table's stride.
    """
    row_count, dim = x.shape
    component_count = len(table)
    table_stride = table.stride(0)
    padded_dim = len(operands.centre)
    tiles, lists = get_column_blocks(dim), RowIndexLists.allocate(table)
    options, segment_length = _get_screening_options(tiles["BLOCK_COUNT"]), lists.rows.shape[2]
    padded_row_count = triton.cdiv(table_stride, options["BLOCK_ROWS"]) * options["BLOCK_ROWS"]
    rounded = x.new_empty(padded_row_count, padded_dim, dtype=torch.half)
    row_scales, norms, lower_bounds = x.new_empty(3, padded_row_count)
    launch(_round_rows_kernel, padded_row_count // _ROUND_BLOCK_ROWS)(
        x,
        operands.centre,
        operands.gains,
        rounded,
        row_scales,
        norms,
        row_count,
        x.stride(0),
        dim,
        padded_dim,
        _ROUND_BLOCK_ROWS,
    )
    launch(
        _screen_distances_kernel,
        triton.cdiv(component_count, options["GROUP_SIZE"]),
        triton.cdiv(row_count, _ROWS_PER_PROGRAM),
    )(
        rounded,
        row_scales,
        operands.whiteners,
        operands.shifts,
        operands.scales,
        table,
        row_count,
        component_count,
        table_stride,
        _ROWS_PER_PROGRAM,
        **tiles,
        **options,
    )
    bound_arguments = table, *parameters, norms, operands.sensitivities, lower_bounds
    launch(_compute_lower_bounds_kernel, triton.cdiv(row_count, TABLE_BLOCK_ROWS))(
        *bound_arguments, component_count, table_stride, dim, TABLE_BLOCK_ROWS, UNROLL_FACTOR
    )
    launch(_list_rescore_candidates_kernel, *lists.launch_grid)(
        *bound_arguments,
        weights,
        *lists,
        row_count,
        table_stride,
        segment_length,
        dim,
        TOLERANCE,
        distance_tables.SCAN_BLOCK_ROWS,
    )
    launch(_rescore_kernel, *lists.launch_grid)(
        x,
        whitening,
        *lists,
        table,
        x.stride(0),
        table_stride,
        segment_length,
        dim,
        _RESCORE_BLOCK_ROWS,
        **tiles,
        num_stages=2,
    )
