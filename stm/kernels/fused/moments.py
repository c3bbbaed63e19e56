# mypy: allow-untyped-defs
"""The E-step's statistics. Each component lists its rows of non-negligible weight, and sums their moments.

Rows are split into segments. A program owns one component's float64 sums for one segment, so it needs no
atomic.
"""

import torch
import triton
import triton.language as tl
from torch import Tensor

from stm.kernels.fused import distance_tables
from stm.kernels.fused.approximations import compute_tail_term, exp, reciprocal
from stm.kernels.fused.distance_tables import (
    RowIndexLists,
    allocate_table,
    compute_list_positions,
    compute_score,
    get_list_index,
)
from stm.kernels.fused.layout import launch, make_columns_contiguous
from stm.kernels.fused.scoring import Scorer
from stm.kernels.fused.tiles import compute_scale, get_column_blocks, multiply_split, split_halves
from stm.kernels.fused.whitening import whiten_rows
from stm.kernels.operands import Components, Statistics
from stm.numerics.linalg import multiply_matrix_vector

MIN_RESPONSIBILITY = 1e-5  # for a component of at least the average mass; it is lower for lighter ones
MAX_SUM_ENTRIES = 2**25  # float64 values in all segments' second moments, unless one segment needs more
_EXTENT_MARGIN = tl.constexpr(64)  # a screened δ may underestimate the whitened rows
OPTIONS = {"BLOCK_ROWS": 64, "num_warps": 4, "num_stages": 2}


@triton.jit
def compute_latent_weights(delta, nu_ptr, component, DIM: tl.constexpr):
    """The Student-t weight u = (ν + d) / (ν + δ), which is 1 for Gaussians, and u − log u − 1."""
    if nu_ptr is None:
        u = tl.full(delta.shape, 1.0, tl.float32)
        tail_term = tl.zeros(delta.shape, tl.float32)
    else:
        inverse_denominator = reciprocal(tl.load(nu_ptr + component) + delta)
        u = (tl.load(nu_ptr + component) + DIM) * inverse_denominator
        u_minus_one = (DIM - delta) * inverse_denominator
        tail_term = compute_tail_term(u, u_minus_one)
    return u, tail_term


@triton.jit(do_not_specialize=["row_count"])
def _list_rows_kernel(
    table_ptr,
    peaks_ptr,
    totals_ptr,
    weights_ptr,
    bias_ptr,
    nu_ptr,
    lists_ptr,
    lengths_ptr,
    listed_weights_ptr,
    extents_ptr,
    masses_ptr,
    row_count,
    table_stride,
    segment_length,
    DIM: tl.constexpr,
    MIN_RESPONSIBILITY: tl.constexpr,
    BLOCK_ROWS: tl.constexpr,
):
    """Sum r, r u and r (u − log u − 1), and list the rows above the threshold, each with its r u."""
    component, list_index = get_list_index()
    begin = tl.program_id(1) * segment_length
    end = tl.minimum(begin + segment_length, row_count)
    mass = tl.zeros((BLOCK_ROWS,), tl.float32)
    scaled_mass = tl.zeros((BLOCK_ROWS,), tl.float32)
    tail_sum = tl.zeros((BLOCK_ROWS,), tl.float32)
    extent = tl.zeros((BLOCK_ROWS,), tl.float32)
    running_mass, length = 0.0, 0
    for start in range(begin, end, BLOCK_ROWS):
        rows = start + tl.arange(0, BLOCK_ROWS)
        is_valid, is_readable = rows < end, rows < table_stride
        delta = tl.load(table_ptr + component * table_stride + rows, is_readable, 0.0)
        weight = tl.load(weights_ptr + rows, is_readable, 0.0)
        responsibility = exp(
            compute_score(delta, bias_ptr, nu_ptr, component, DIM)
            - tl.load(peaks_ptr + rows, is_readable, 0.0)
        )
        responsibility = tl.where(
            is_valid, responsibility * reciprocal(tl.load(totals_ptr + rows, is_readable, 1.0)) * weight, 0.0
        )
        delta = tl.where(responsibility == 0, 0.0, delta)
        u, tail_term = compute_latent_weights(delta, nu_ptr, component, DIM)
        mass += responsibility
        scaled_mass += responsibility * u
        tail_sum += responsibility * tail_term

        # The threshold is relative to the component's mass, so that light components are accurate too.
        magnitude = tl.abs(responsibility * u)
        running_mass += tl.sum(magnitude)
        relative_mass = running_mass * (tl.num_programs(0) / segment_length)
        threshold = MIN_RESPONSIBILITY * tl.minimum(tl.abs(weight), relative_mass)
        is_selected = is_valid & (magnitude * tl.maximum(delta * (1 / DIM), 1.0) > threshold)
        extent = tl.maximum(extent, magnitude * delta)
        positions, length = compute_list_positions(length, is_selected)
        tl.store(lists_ptr + list_index * segment_length + positions, rows, is_selected)
        tl.store(
            listed_weights_ptr + list_index * segment_length + positions, responsibility * u, is_selected
        )
    tl.store(lengths_ptr + list_index, length)
    tl.store(extents_ptr + list_index, tl.sqrt(tl.max(extent)))
    _add_to_sums(masses_ptr + 3 * list_index, tl.sum(mass))
    _add_to_sums(masses_ptr + 3 * list_index + 1, tl.sum(scaled_mass))
    _add_to_sums(masses_ptr + 3 * list_index + 2, tl.sum(tail_sum))


@triton.jit
def _add_to_sums(sum_ptrs, values):
    tl.store(sum_ptrs, tl.load(sum_ptrs) + values.to(tl.float64))


@triton.jit
def _sum_moments_kernel(
    x_ptr,
    whitening,
    lists_ptr,
    lengths_ptr,
    listed_weights_ptr,
    extents_ptr,
    first_moments_ptr,
    second_moments_ptr,
    x_row_stride,
    segment_length,
    DIM: tl.constexpr,
    BLOCK_ROWS: tl.constexpr,
    BLOCK_WIDTH: tl.constexpr,
    BLOCK_COUNT: tl.constexpr,
):
    """One block of the lower triangle of Σ r u z zᵀ, and of Σ r u z, over the listed z = W (x − μ)."""
    component, list_index = get_list_index()
    block_row = tl.program_id(2) // BLOCK_COUNT
    block_column = tl.program_id(2) % BLOCK_COUNT
    length = tl.load(lengths_ptr + list_index)
    if block_column > block_row or length == 0:
        return
    scale, inverse_scale = compute_scale(tl.load(extents_ptr + list_index) * _EXTENT_MARGIN)
    first = tl.zeros((BLOCK_ROWS, BLOCK_WIDTH), tl.float32)
    second = tl.zeros((BLOCK_WIDTH, BLOCK_WIDTH), tl.float32)
    for start in range(0, length, BLOCK_ROWS):
        positions = start + tl.arange(0, BLOCK_ROWS)
        rows = tl.load(lists_ptr + list_index * segment_length + tl.minimum(positions, length - 1))
        weight_ptrs = listed_weights_ptr + list_index * segment_length + positions
        weight = tl.load(weight_ptrs, positions < length, 0.0)[:, None]
        row_ptrs = x_ptr + rows.to(tl.int64) * x_row_stride
        # Each factor is multiplied by √|weight|, or Student-t outliers would determine the common scale.
        root = tl.sqrt(tl.abs(weight)) * inverse_scale
        whitened = whiten_rows(
            row_ptrs, None, whitening, component, block_row, DIM, 0, BLOCK_WIDTH, BLOCK_COUNT
        )
        first += whitened * weight
        a_high, a_low = split_halves(whitened * root)
        if BLOCK_COUNT == 1:
            b_high, b_low = a_high, a_low
        else:
            if block_column != block_row:
                whitened = whiten_rows(
                    row_ptrs, None, whitening, component, block_column, DIM, 0, BLOCK_WIDTH, BLOCK_COUNT
                )
            b_high, b_low = split_halves(whitened * root)
        sign = tl.where(weight < 0, -1.0, 1.0).to(tl.float16)
        # Added here and not by the tensor cores, whose truncation would bias a long sum.
        second += multiply_split(tl.trans(a_high), tl.trans(a_low), b_high * sign, b_low * sign) * scale
    lanes = tl.arange(0, BLOCK_WIDTH)
    output_rows = (list_index.to(tl.int64) * BLOCK_COUNT + block_row) * BLOCK_WIDTH + lanes
    _add_to_sums(
        second_moments_ptr
        + output_rows[:, None] * (BLOCK_COUNT * BLOCK_WIDTH)
        + (block_column * BLOCK_WIDTH + lanes)[None, :],
        second * scale,
    )
    if block_column == block_row:
        _add_to_sums(first_moments_ptr + output_rows, tl.sum(first, 0))


def compute_statistics(x: Tensor, components: Components, weights: Tensor | None = None) -> Statistics:
    x, scorer = make_columns_contiguous(x), Scorer.from_components(components)
    [padded] = allocate_table(x, 1, len(x))
    weights = padded.fill_(1) if weights is None else padded.copy_(weights)
    padded_dim, dim, tiles = scorer.whitening.scales.shape[1], scorer.dim, get_column_blocks(scorer.dim)
    log_likelihood, sums = x.new_zeros((), dtype=torch.float64), list[Tensor]()
    max_segment_count = max(1, MAX_SUM_ENTRIES // (len(components.bias) * padded_dim**2))
    for rows, table, state in scorer.iterate_tables(x, weights):
        lists, weight = RowIndexLists.allocate(table, max_segment_count), weights[rows]
        segment_length = lists.rows.shape[2]
        list_arguments = *lists, x.new_empty(lists.rows.shape), x.new_empty(lists.lengths.shape)
        sums = sums or [
            log_likelihood.new_zeros(*lists.lengths.shape, *shape)
            for shape in ([3], [padded_dim], [padded_dim, padded_dim])
        ]
        log_likelihood += state.log_prob.double() @ weight.double()
        launch(_list_rows_kernel, *lists.launch_grid)(
            *(table, state.peaks, state.totals, weight, *scorer.parameters, *list_arguments, sums[0]),
            *(
                len(weight),
                table.stride(0),
                segment_length,
                dim,
                MIN_RESPONSIBILITY,
                distance_tables.SCAN_BLOCK_ROWS,
            ),
        )
        launch(_sum_moments_kernel, *lists.launch_grid, tiles["BLOCK_COUNT"] ** 2)(
            x[rows],
            scorer.whitening,
            *list_arguments,
            *sums[1:],
            x.stride(0),
            segment_length,
            dim,
            **tiles,
            **OPTIONS,
        )

    masses, firsts, seconds = (t.sum(0) for t in sums)
    mass, scaled_mass, tail_statistic = masses.T.contiguous()
    factors, lower = components.factors, seconds[:, :dim, :dim]
    first = multiply_matrix_vector(factors, firsts[:, :dim])
    second = factors @ (lower.tril() + lower.tril(-1).mT) @ factors.mT
    result = Statistics(log_likelihood, mass, scaled_mass, scaled_mass - mass - tail_statistic, first, second)
    return result.shift_origin(components.means - components.means.float(), components.scatter)
