# mypy: allow-untyped-defs
"""The E-step of a batch of small mixtures with full scatter, in two kernels that read float64 parameters.

It scores every pair of a row and a component, and prepares no tables: at these sizes launches dominate.
"""

import torch
import triton
import triton.language as tl
from torch import Tensor

from stm.kernels.fused.approximations import exp
from stm.kernels.fused.distance_tables import (
    ScoreParameters,
    compute_score,
    initialise_logsumexp,
    update_logsumexp,
)
from stm.kernels.fused.layout import get_tile_size, launch
from stm.kernels.fused.moments import compute_latent_weights
from stm.kernels.operands import Components, Statistics

_OPTIONS = {"BLOCK_ROWS": 64, "num_warps": 2, "num_stages": 1}
_TARGET_PROGRAMS = 2048  # enough to fill a large GPU
_MAX_SPLITS = 256
_SCALAR_COUNT = 4  # the sums of r, r u, r log u and r log p(x), which follow the moments


@triton.jit
def _load_rows(x_ptr, rows, row_count, x_row_stride, DIM: tl.constexpr, BLOCK_DIM: tl.constexpr):
    """Rows beyond `row_count` repeat the last."""
    columns = tl.arange(0, BLOCK_DIM)[None, :]
    return tl.load(
        x_ptr + tl.minimum(rows, row_count - 1).to(tl.int64)[:, None] * x_row_stride + columns,
        columns < DIM,
        0.0,
    )


@triton.jit
def _load_component(means_ptr, whiteners_ptr, component, DIM: tl.constexpr, BLOCK_DIM: tl.constexpr):
    """μ as the sum of two float32 vectors, and Wᵀ."""
    lanes = tl.arange(0, BLOCK_DIM)
    mean = tl.load(means_ptr + component * DIM + lanes, lanes < DIM, 0.0)
    high = mean.to(tl.float32)
    is_inside = (lanes[:, None] < DIM) & (lanes[None, :] < DIM)
    transposed = tl.load(
        whiteners_ptr + (component * DIM + lanes[None, :]) * DIM + lanes[:, None], is_inside, 0.0
    )
    return high[None, :], (mean - high.to(tl.float64)).to(tl.float32)[None, :], transposed.to(tl.float32)


@triton.jit(do_not_specialize=["row_count", "component_count", "x_member_stride", "x_row_stride"])
def _score_members_kernel(
    x_ptr,
    means_ptr,
    whiteners_ptr,
    bias_ptr,
    nu_ptr,
    table_ptr,
    row_count,
    component_count,
    x_member_stride,
    x_row_stride,
    DIM: tl.constexpr,
    BLOCK_DIM: tl.constexpr,
    BLOCK_ROWS: tl.constexpr,
):
    """Fill the table (members, K + 2, n) with the scores, each row's highest, and Σ exp(score − highest)."""
    tile_count = tl.cdiv(row_count, BLOCK_ROWS)
    member = (tl.program_id(0) // tile_count).to(tl.int64)
    rows = tl.program_id(0) % tile_count * BLOCK_ROWS + tl.arange(0, BLOCK_ROWS)
    tile = _load_rows(x_ptr + member * x_member_stride, rows, row_count, x_row_stride, DIM, BLOCK_DIM)
    output_ptrs = table_ptr + member * (component_count + 2) * row_count + rows
    peak, total, label = initialise_logsumexp(BLOCK_ROWS)
    for component in range(component_count):
        high, low, transposed = _load_component(
            means_ptr, whiteners_ptr, member * component_count + component, DIM, BLOCK_DIM
        )
        whitened = tl.dot(tile - high - low, transposed, input_precision="tf32x3")
        score = compute_score(
            tl.sum(whitened * whitened, 1), bias_ptr, nu_ptr, member * component_count + component, DIM
        )
        tl.store(output_ptrs + component * row_count, score, rows < row_count)
        peak, total, label = update_logsumexp(score, component, peak, total, label)
    tl.store(output_ptrs + component_count * row_count, peak, rows < row_count)
    tl.store(output_ptrs + (component_count + 1) * row_count, total, rows < row_count)


@triton.jit(
    do_not_specialize=[
        "row_count",
        "component_count",
        "x_member_stride",
        "x_row_stride",
        "weights_member_stride",
        "weights_row_stride",
    ]
)
def _sum_member_moments_kernel(
    x_ptr,
    weights_ptr,
    means_ptr,
    whiteners_ptr,
    nu_ptr,
    table_ptr,
    sums_ptr,
    row_count,
    component_count,
    x_member_stride,
    x_row_stride,
    weights_member_stride,
    weights_row_stride,
    DIM: tl.constexpr,
    BLOCK_DIM: tl.constexpr,
    BLOCK_ROWS: tl.constexpr,
    SCALAR_COUNT: tl.constexpr,
):
    """One component's sums over a subset of the tiles: those of r u z zᵀ and r u z, with z = W (x − μ)."""
    flat_component = tl.program_id(0).to(tl.int64)
    member, component = flat_component // component_count, flat_component % component_count
    high, low, transposed = _load_component(means_ptr, whiteners_ptr, flat_component, DIM, BLOCK_DIM)
    first = tl.zeros((BLOCK_ROWS, BLOCK_DIM), tl.float32)
    second = tl.zeros((BLOCK_DIM, BLOCK_DIM), tl.float32)
    mass, scaled_mass = tl.zeros((BLOCK_ROWS,), tl.float32), tl.zeros((BLOCK_ROWS,), tl.float32)
    tail_sum, log_likelihood = tl.zeros((BLOCK_ROWS,), tl.float32), tl.zeros((BLOCK_ROWS,), tl.float32)
    for start in range(tl.program_id(1) * BLOCK_ROWS, row_count, tl.num_programs(1) * BLOCK_ROWS):
        rows = start + tl.arange(0, BLOCK_ROWS)
        is_valid, input_ptrs = rows < row_count, table_ptr + member * (component_count + 2) * row_count + rows
        peak = tl.load(input_ptrs + component_count * row_count, is_valid, 0.0)
        total = tl.load(input_ptrs + (component_count + 1) * row_count, is_valid, 1.0)
        responsibility = (
            exp(tl.load(input_ptrs + component * row_count, is_valid, float("-inf")) - peak) / total
        )
        if weights_ptr is not None:
            responsibility *= tl.load(
                weights_ptr + member * weights_member_stride + rows.to(tl.int64) * weights_row_stride,
                is_valid,
                0.0,
            )
        tile = _load_rows(x_ptr + member * x_member_stride, rows, row_count, x_row_stride, DIM, BLOCK_DIM)
        # A row with zero responsibility may be so far away that its square overflows.
        offsets = tl.where(responsibility[:, None] == 0, 0.0, tile - high - low)
        whitened = tl.dot(offsets, transposed, input_precision="tf32x3")
        u, tail_term = compute_latent_weights(tl.sum(whitened * whitened, 1), nu_ptr, flat_component, DIM)
        weighted = whitened * (responsibility * u)[:, None]
        first += weighted
        second += tl.dot(tl.trans(weighted), whitened, input_precision="tf32x3")
        mass += responsibility
        scaled_mass += responsibility * u
        tail_sum += responsibility * tail_term
        log_likelihood += responsibility * (peak + tl.log(total))

    lanes, moment_count = tl.arange(0, BLOCK_DIM), (DIM + 1) * DIM
    output_ptrs = sums_ptr + (tl.program_id(1) * tl.num_programs(0) + flat_component) * (
        moment_count + SCALAR_COUNT
    )
    is_inside = (lanes[:, None] < DIM) & (lanes[None, :] < DIM)
    tl.store(output_ptrs + lanes[:, None] * DIM + lanes[None, :], second.to(tl.float64), is_inside)
    tl.store(output_ptrs + DIM * DIM + lanes, tl.sum(first, 0).to(tl.float64), lanes < DIM)
    total_mass, total_scaled_mass = tl.sum(mass.to(tl.float64)), tl.sum(scaled_mass.to(tl.float64))
    tl.store(output_ptrs + moment_count, total_mass)
    tl.store(output_ptrs + moment_count + 1, total_scaled_mass)
    tl.store(output_ptrs + moment_count + 2, total_scaled_mass - total_mass - tl.sum(tail_sum.to(tl.float64)))
    tl.store(output_ptrs + moment_count + 3, tl.sum(log_likelihood.to(tl.float64)))


def compute_statistics(x: Tensor, components: Components, weights: Tensor | None) -> Statistics:
    (*batch, component_count, dim), row_count = components.means.shape, x.shape[-2]
    x = x if x.stride(-1) == 1 else x.contiguous()
    x = x.expand(*batch, row_count, dim).reshape(-1, row_count, dim)
    weights = None if weights is None else weights.float().expand(*batch, row_count).reshape(-1, row_count)
    parameters = components.means.contiguous(), components.whiteners.contiguous()
    score_parameters = ScoreParameters.from_family(components.bias, components.family)
    block_dim = get_tile_size(dim)
    table = x.new_empty(len(x), component_count + 2, row_count)
    tile_count = triton.cdiv(row_count, _OPTIONS["BLOCK_ROWS"])
    launch(_score_members_kernel, len(x) * tile_count)(
        x,
        *parameters,
        *score_parameters,
        table,
        row_count,
        component_count,
        *x.stride()[:2],
        dim,
        block_dim,
        **_OPTIONS,
    )

    split_count = min(triton.cdiv(_TARGET_PROGRAMS, len(x) * component_count), tile_count, _MAX_SPLITS)
    partial_sums = x.new_empty(
        split_count, *batch, component_count, (dim + 1) * dim + _SCALAR_COUNT, dtype=torch.float64
    )
    launch(_sum_member_moments_kernel, len(x) * component_count, split_count)(
        *(
            x,
            weights,
            *parameters,
            score_parameters.nu,
            table,
            partial_sums,
            row_count,
            component_count,
            *x.stride()[:2],
        ),
        *((0, 0) if weights is None else weights.stride()),
        *(dim, block_dim),
        SCALAR_COUNT=_SCALAR_COUNT,
        **_OPTIONS,
    )
    whitened, scalars = partial_sums.sum(0).tensor_split([-_SCALAR_COUNT], -1)
    mass, scaled_mass, log_scaled_mass, log_likelihood = scalars.unbind(-1)
    moments = whitened.unflatten(-1, (dim + 1, dim)) @ components.factors.mT
    first, second = moments[..., dim, :], components.factors @ moments[..., :dim, :]
    return Statistics(log_likelihood.sum(-1), mass, scaled_mass, log_scaled_mass, first, second)
