# mypy: allow-untyped-defs
"""The layout of the float32 partial sums of a diagonal E-step, and their reduction in float64.

Partial sums are (B, splits, channels, K′): each program owns one split of a block of components, so none
needs an atomic. HALF and SPLIT sum the features y and y², and DIRECT sums z = (x − μ) / σ and z².
"""

from typing import NamedTuple

import triton
import triton.language as tl
from torch import Tensor

from stm.kernels.fused.diagonal.operands import (
    CENTRE,
    DIRECT,
    HALF,
    SCALE,
    load_columns,
    load_parameters,
)
from stm.kernels.fused.diagonal.routing import get_direct_count

# Channels: Σ r, Σ r u, Σ r (u − log u − 1), Σ r u δ, then d′ first moments and, unless spherical, d′ second.
MASS, SCALED_MASS, TAIL_SUM, DISTANCE_SUM, MOMENTS = map(tl.constexpr, range(5))
REDUCED_COMPONENTS = tl.constexpr(16)  # for each program
REDUCED_COLUMNS = tl.constexpr(8)
_SPLIT_BLOCK = tl.constexpr(8)


class PartialSums(NamedTuple):
    buffer: Tensor  # (B, splits, channels, K′)
    batch_stride: int
    split_stride: int


def get_channel_count(padded_dim: int, spherical: bool) -> int:
    return MOMENTS.value + padded_dim * (1 if spherical else 2)


@triton.jit
def get_split_pointer(sums, batch, split):
    return sums.buffer + batch * sums.batch_stride + split.to(tl.int64) * sums.split_stride


@triton.jit
def _sum_splits(sums, batch, offsets, mask, split_count):
    """The float64 sum over the first `split_count` splits at 2D `offsets`, or 0 outside `mask`."""
    total = tl.zeros((_SPLIT_BLOCK, offsets.shape[0], offsets.shape[1]), tl.float64)
    for start in range(0, split_count, _SPLIT_BLOCK):
        splits = start + tl.arange(0, _SPLIT_BLOCK)[:, None, None]
        ptrs = get_split_pointer(sums, batch, splits) + offsets[None, :, :]
        total += tl.load(ptrs, (splits < split_count) & mask[None, :, :], 0.0).to(tl.float64)
    return tl.sum(total, 0)


@triton.jit(
    do_not_specialize=["row_count", "component_count", "half_splits", "split_splits", "direct_splits"]
)
def reduce_statistics_kernel(
    parameters,
    operands,
    routing,
    product_sums,
    direct_sums,
    masses_ptr,
    moments_ptr,
    row_count,
    component_count,
    padded_count,
    half_splits,
    split_splits,
    direct_splits,
    DIRECT_BLOCK_ROWS: tl.constexpr,
    DIM: tl.constexpr,
    PADDED_DIM: tl.constexpr,
    SPHERICAL: tl.constexpr,
):
    """Write a tile of moments (2, B, K, d) about the means. The first tiles write the masses (3, B, K)."""
    batch = tl.program_id(2).to(tl.int64)
    columns = tl.program_id(1) * REDUCED_COLUMNS + tl.arange(0, REDUCED_COLUMNS)[:, None]
    components = tl.program_id(0) * REDUCED_COMPONENTS + tl.arange(0, REDUCED_COMPONENTS)[None, :]
    means, variances, mask = load_parameters(parameters, batch, components, columns, component_count, DIM)
    first_offsets = (columns + MOMENTS) * padded_count + components
    if SPHERICAL:
        second_offsets = (tl.zeros_like(columns) + DISTANCE_SUM) * padded_count + components
    else:
        second_offsets = first_offsets + padded_count * PADDED_DIM

    # Programs with no rows have written nothing.
    direct_tiles = tl.cdiv(get_direct_count(routing, batch, row_count), DIRECT_BLOCK_ROWS)
    direct_splits = tl.minimum(direct_splits, direct_tiles)
    first = _sum_splits(direct_sums, batch, first_offsets, mask, direct_splits) * tl.sqrt(variances)
    second = _sum_splits(direct_sums, batch, second_offsets, mask, direct_splits) * variances
    is_component = components < component_count
    if routing is not None:
        precision = tl.load(routing.precision + batch)
        splits = tl.where(precision == DIRECT, 0, tl.where(precision == HALF, half_splits, split_splits))
        if splits > 0:
            weight_offsets = components + padded_count * SCALED_MASS
            weight = _sum_splits(product_sums, batch, weight_offsets, is_component, splits)
            linear = _sum_splits(product_sums, batch, first_offsets, mask, splits)
            quadratic = _sum_splits(product_sums, batch, second_offsets, mask, splits)
            scale = load_columns(operands, batch, SCALE, columns, PADDED_DIM).to(tl.float64)
            offsets = (means - load_columns(operands, batch, CENTRE, columns, PADDED_DIM)) * scale
            first += (linear - offsets * weight) / scale
            if SPHERICAL:
                second += quadratic * variances
            else:
                second += (quadratic - offsets * (2 * linear - offsets * weight)) / (scale * scale)
    outputs = batch * component_count + components
    plane_size = tl.num_programs(2).to(tl.int64) * component_count
    tl.store(moments_ptr + outputs * DIM + columns, first, mask)
    tl.store(
        moments_ptr + (plane_size + outputs) * DIM + columns, second / DIM if SPHERICAL else second, mask
    )

    if tl.program_id(1) == 0:
        channels = tl.arange(0, MOMENTS)[:, None]
        mass_offsets, is_mass = channels * padded_count + components, (channels <= TAIL_SUM) & is_component
        totals = _sum_splits(direct_sums, batch, mass_offsets, is_mass, direct_splits)
        if routing is not None:
            totals += _sum_splits(product_sums, batch, mass_offsets, is_mass, splits)
        log_scaled_mass = tl.sum(tl.where(channels == SCALED_MASS, totals, -totals), 0, keep_dims=True)
        totals = tl.where(channels == TAIL_SUM, log_scaled_mass, totals)
        tl.store(masses_ptr + channels * plane_size + outputs, totals, is_mass)
