# mypy: allow-untyped-defs
"""The kernels of `stm.kernels.image_statistics`. Each reduction runs over chunks, then over images."""

import math

import torch
import triton
import triton.language as tl
from torch import Tensor

from stm.kernels import image_statistics as reference
from stm.kernels.fused.layout import launch
from stm.numerics import contrast

_INFINITY = tl.constexpr(math.inf)
_MAX_KEY = tl.constexpr(2**31 - 1)
_MAX_CHUNKS = tl.constexpr(256)  # of one image: enough to fill a GPU, and few enough for one program to sum
_TILE = tl.constexpr(1024)  # pixels that a program loads at once
_BLOCKS_PER_TILE = tl.constexpr(64)
_GROUPS_PER_CHUNK = tl.constexpr(16)
_GROUP_SIZE = tl.constexpr(reference.GROUP_SIZE)
_BLOCK = tl.constexpr(reference.STRUCTURE_BLOCK)
_NO_DATA_GAP = tl.constexpr(reference.NO_DATA_GAP)
_NO_DATA_SENTINEL = tl.constexpr(reference.NO_DATA_SENTINEL)
_NO_DATA_SAMPLES = tl.constexpr(reference.NO_DATA_SAMPLES)
_MIN_EDGE_CORRELATION = tl.constexpr(reference.MIN_EDGE_CORRELATION)
_MIN_EDGE_SNR = tl.constexpr(reference.MIN_EDGE_SNR)
_MAX_EDGE_RATIO = tl.constexpr(reference.MAX_EDGE_RATIO)
_TYPICAL_SPAN = tl.constexpr(contrast.TYPICAL_SPAN)
_MIN_SPAN_FRACTION = tl.constexpr(contrast.MIN_SPAN_FRACTION)
# The partial results of each chunk and channel. The last three are sums, and "next" is the next channel.
_LOW, _HIGH, _DIFFERS_FROM_NEXT, _POWER, _PRODUCT_WITH_NEXT, _CURVATURE, _PARTIAL_COUNT = map(
    tl.constexpr, range(7)
)


def compute_image_flags(y: Tensor) -> Tensor:
    y, is_colour = y.contiguous(), y.shape[1] == 3
    lane_count, pixel_count = (4, y.numel() // len(y) // 3) if is_colour else (1, y.numel() // len(y))
    compares_edges = is_colour and min(y.shape[2:]) >= reference.MIN_STRUCTURE_SIDE
    height, width = y.shape[2:] if compares_edges else (0, 0)
    chunk_count = min(-(-pixel_count // _TILE.value), _MAX_CHUNKS.value)
    partials = y.new_empty(len(y), _PARTIAL_COUNT.value, lane_count, chunk_count, dtype=torch.float64)
    flags = y.new_empty(len(y), 5, dtype=torch.bool)
    launch(_reduce_chunks_kernel, len(y) * chunk_count)(
        y, partials, pixel_count, height, width, chunk_count, lane_count, num_warps=8
    )
    launch(_write_flags_kernel, len(y))(
        y, partials, flags, pixel_count, height, width, chunk_count, lane_count
    )
    return flags


@triton.jit
def _load_block_means(plane_ptrs, row, column, width, mask):
    """(lanes, blocks) in float64, for `plane_ptrs` (lanes, 1) and blocks at (row, column)."""
    pixel = tl.arange(0, _BLOCK * _BLOCK)
    corner_ptrs = plane_ptrs + ((row * width + column) * _BLOCK)[None, :]
    offsets = pixel // _BLOCK * width + pixel % _BLOCK
    values = tl.load(corner_ptrs[:, :, None] + offsets[None, None, :], mask[None, :, None], 0.0)
    return (tl.sum(values, 2) / (_BLOCK * _BLOCK)).to(tl.float64)


@triton.jit
def _load_edges(plane_ptrs, index, height, width):
    """The differences from each block's mean to those below and beside it, or zero at the border."""
    rows, columns = height // _BLOCK, width // _BLOCK
    row, column = index // columns, index % columns
    has_below, has_beside = row + 1 < rows, (row < rows) & (column + 1 < columns)
    centre = _load_block_means(plane_ptrs, row, column, width, row < rows)
    down = _load_block_means(plane_ptrs, row + 1, column, width, has_below) - centre
    across = _load_block_means(plane_ptrs, row, column + 1, width, has_beside) - centre
    return tl.where(has_below[None, :], down, 0.0), tl.where(has_beside[None, :], across, 0.0)


@triton.jit
def _count_curvatures(height, width):
    """The rows and columns of second differences that are sampled, one for each block."""
    return (height + _BLOCK - 2) // _BLOCK, (width + _BLOCK - 3) // _BLOCK


@triton.jit(do_not_specialize=["pixel_count", "height", "width", "chunk_count"])
def _reduce_chunks_kernel(y_ptr, partials_ptr, pixel_count, height, width, chunk_count, LANES: tl.constexpr):
    """A colour image has four lanes, of which the last repeats the first channel."""
    image, chunk = tl.program_id(0) // chunk_count, tl.program_id(0) % chunk_count
    lane = tl.arange(0, LANES)
    y_ptr += image.to(tl.int64) * pixel_count * (3 if LANES > 1 else 1)
    plane_ptrs = y_ptr + (lane % 3).to(tl.int64)[:, None] * pixel_count
    next_plane_ptrs = y_ptr + ((lane + 1) % 3).to(tl.int64)[:, None] * pixel_count
    output_ptrs = partials_ptr + (image.to(tl.int64) * _PARTIAL_COUNT * LANES + lane) * chunk_count + chunk

    low = tl.full((LANES, _TILE), _INFINITY, tl.float32)
    high, differs = -low, tl.zeros((LANES, _TILE), tl.float32)
    for start in range(chunk * _TILE, pixel_count, chunk_count * _TILE):
        index = tl.minimum(start + tl.arange(0, _TILE), pixel_count - 1)[None, :]
        values = tl.load(plane_ptrs + index)
        values = tl.where(values == values, values, _INFINITY)  # the extremes would ignore NaN
        low, high = tl.minimum(low, values), tl.maximum(high, values)
        if LANES > 1:
            differs = tl.where(values == tl.load(next_plane_ptrs + index), differs, 1.0)
    tl.store(output_ptrs + _LOW * LANES * chunk_count, tl.min(low, 1))
    tl.store(output_ptrs + _HIGH * LANES * chunk_count, tl.max(high, 1))
    if LANES > 1:
        tl.store(output_ptrs + _DIFFERS_FROM_NEXT * LANES * chunk_count, tl.max(differs, 1))
        power = tl.zeros((LANES, _BLOCKS_PER_TILE), tl.float64)
        product, curvature = power, power
        rows, columns = _count_curvatures(height, width)
        for start in range(chunk * _BLOCKS_PER_TILE, rows * columns, chunk_count * _BLOCKS_PER_TILE):
            block = start + tl.arange(0, _BLOCKS_PER_TILE)
            down, across = _load_edges(plane_ptrs, block, height, width)
            next_down, next_across = _load_edges(next_plane_ptrs, block, height, width)
            power += down * down + across * across
            product += down * next_down + across * next_across
            first_ptrs = (
                plane_ptrs + ((block // columns * _BLOCK + 1) * width + block % columns * _BLOCK)[None, :]
            )
            mask = (block < rows * columns)[None, :]
            middle = tl.load(first_ptrs + 1, mask, 0.0)
            second = (
                tl.load(first_ptrs + 2, mask, 0.0) - middle - (middle - tl.load(first_ptrs, mask, 0.0))
            ).to(tl.float64)
            curvature += second * second
        tl.store(output_ptrs + _POWER * LANES * chunk_count, tl.sum(power, 1))
        tl.store(output_ptrs + _PRODUCT_WITH_NEXT * LANES * chunk_count, tl.sum(product, 1))
        tl.store(output_ptrs + _CURVATURE * LANES * chunk_count, tl.sum(curvature, 1))


@triton.jit
def _load_partials(partials_ptr, KIND: tl.constexpr, lane, chunk_count, padding, LANES: tl.constexpr):
    chunk = tl.arange(0, _MAX_CHUNKS)[None, :]
    return tl.load(
        partials_ptr + (KIND * LANES + lane[:, None]) * chunk_count + chunk, chunk < chunk_count, padding
    )


@triton.jit
def _measure_edges(partials_ptr, lane, height, width, chunk_count, edge_count):
    """The strength of each lane's edges, and whether it exceeds the noise."""
    rows, columns = _count_curvatures(height, width)
    curvature = tl.sum(_load_partials(partials_ptr, _CURVATURE, lane, chunk_count, 0.0, 4), 1)
    noise = curvature / (rows * columns) / (3 * _BLOCK * _BLOCK)
    power = tl.sum(_load_partials(partials_ptr, _POWER, lane, chunk_count, 0.0, 4), 1) / edge_count
    return tl.sqrt(tl.maximum(power - noise, noise)), power >= noise * _MIN_EDGE_SNR


@triton.jit(do_not_specialize=["pixel_count", "height", "width", "chunk_count"])
def _write_flags_kernel(
    y_ptr, partials_ptr, flags_ptr, pixel_count, height, width, chunk_count, LANES: tl.constexpr
):
    image, lane = tl.program_id(0).to(tl.int64), tl.arange(0, LANES)
    partials_ptr += image * _PARTIAL_COUNT * LANES * chunk_count
    flags_ptr += image * 5
    lows = tl.min(_load_partials(partials_ptr, _LOW, lane, chunk_count, _INFINITY, LANES), 1).to(tl.float32)
    highs = tl.max(_load_partials(partials_ptr, _HIGH, lane, chunk_count, -_INFINITY, LANES), 1).to(
        tl.float32
    )
    low, high = tl.min(lows, 0), tl.max(highs, 0)
    tl.store(flags_ptr, (low > -_INFINITY) & (high < _INFINITY))

    size = pixel_count.to(tl.int64) * (3 if LANES > 1 else 1)
    index = tl.arange(0, 1024) * (size // _NO_DATA_SAMPLES + 1)
    sample = tl.load(y_ptr + image * size + index, index < size, _INFINITY)
    between = (low < sample) & (sample < high)
    inner_range = tl.max(tl.where(between, sample, low), 0) - tl.min(tl.where(between, sample, high), 0)
    has_repeated_low = (low < 0) & (tl.sum((sample == low).to(tl.int32), 0) > 1)
    has_sentinel = tl.sum((sample == _NO_DATA_SENTINEL).to(tl.int32), 0) > 0
    tl.store(flags_ptr + 1, (inner_range * _NO_DATA_GAP < high - low) | has_repeated_low | has_sentinel)

    if LANES > 1:
        differs = tl.max(_load_partials(partials_ptr, _DIFFERS_FROM_NEXT, lane, chunk_count, 0.0, LANES), 1)
        tl.store(flags_ptr + 2, tl.max(differs, 0) == 0)
        tl.store(flags_ptr + 3, tl.min(tl.where(lows < highs, differs, 0.0), 0) > 0)
        rows, columns = height // _BLOCK, width // _BLOCK
        edge_count = 2 * rows * columns - rows - columns
        strengths, is_clear = _measure_edges(partials_ptr, lane, height, width, chunk_count, edge_count)
        next_strengths, _ = _measure_edges(
            partials_ptr, (lane + 1) % 3, height, width, chunk_count, edge_count
        )
        products = tl.sum(_load_partials(partials_ptr, _PRODUCT_WITH_NEXT, lane, chunk_count, 0.0, LANES), 1)
        correlations = tl.abs(products / edge_count / strengths / next_strengths)
        is_correlated = tl.sum(tl.where(lane < 3, correlations, 0.0), 0) / 3 > _MIN_EDGE_CORRELATION
        is_balanced = tl.max(strengths, 0) < tl.min(strengths, 0) * _MAX_EDGE_RATIO
        is_unclear = (height == 0) | (tl.max(is_clear.to(tl.int32), 0) == 0)
        tl.store(flags_ptr + 4, is_unclear | (is_correlated & is_balanced))
    else:
        column = tl.arange(0, 4)
        tl.store(flags_ptr + 2 + column, column < 0, column < 3)


def measure_contrast(x: Tensor, sigma: Tensor) -> Tensor:
    """The k-th smallest value is in one of the k groups with the smallest minima, so it reads only those."""
    x, sample = x.contiguous(), contrast.plan_contrast_sample(x.shape)
    group_count = reference.select_group_count(sample.size)
    chunk_count = group_count // _GROUPS_PER_CHUNK.value
    # Axis 1 holds the values and their negatives, so that both tails are minima.
    values, group_minima, chunk_minima = (
        x.new_empty(len(x), 2, count) for count in (group_count * _GROUP_SIZE.value, group_count, chunk_count)
    )
    candidates = x.new_empty(
        len(x), 2, chunk_count, dtype=torch.int32
    )  # `sample.rank` never exceeds `chunk_count`
    result = x.new_empty(len(x))
    launch(_sample_blocks_kernel, len(x) * chunk_count)(
        x,
        values,
        group_minima,
        chunk_minima,
        x.numel() // len(x),
        *x.shape[-2:],
        sample.step,
        sample.size,
        chunk_count,
        *sample.block,
        num_warps=8,
    )
    launch(_select_tails_kernel, len(x))(
        values,
        group_minima,
        chunk_minima,
        candidates,
        sigma,
        result,
        sigma.stride(0),
        sample.rank,
        chunk_count,
        num_warps=4 if group_count <= 2048 else 8,
    )
    return result


@triton.jit(do_not_specialize=["image_size", "height", "width", "sample_step", "sample_size", "chunk_count"])
def _sample_blocks_kernel(
    x_ptr,
    values_ptr,
    group_minima_ptr,
    chunk_minima_ptr,
    image_size,
    height,
    width,
    sample_step,
    sample_size,
    chunk_count,
    BLOCK_HEIGHT: tl.constexpr,
    BLOCK_WIDTH: tl.constexpr,
):
    image, chunk = (tl.program_id(0) // chunk_count).to(tl.int64), tl.program_id(0) % chunk_count
    x_ptr += image * image_size
    group = chunk * _GROUPS_PER_CHUNK + tl.arange(0, _GROUPS_PER_CHUNK)
    index = group[:, None] * _GROUP_SIZE + tl.arange(0, _GROUP_SIZE)[None, :]
    mask, rows, columns = index < sample_size, height // BLOCK_HEIGHT, width // BLOCK_WIDTH
    row, column = index * sample_step // columns, index * sample_step % columns
    corner_ptrs = x_ptr + (row // rows * height + row % rows * BLOCK_HEIGHT) * width + column * BLOCK_WIDTH
    means = tl.zeros((_GROUPS_PER_CHUNK, _GROUP_SIZE), tl.float32)
    for pixel in tl.static_range(BLOCK_HEIGHT * BLOCK_WIDTH):
        means += tl.load(corner_ptrs + pixel // BLOCK_WIDTH * width + pixel % BLOCK_WIDTH, mask, 0.0)
    means = tl.div_rn(means, tl.full(means.shape, BLOCK_HEIGHT * BLOCK_WIDTH, tl.float32))

    low = tl.full((4 * _TILE,), _INFINITY, tl.float32)
    high = -low
    for start in range(chunk * 4 * _TILE, image_size, chunk_count * 4 * _TILE):
        pixels = tl.load(x_ptr + tl.minimum(start + tl.arange(0, 4 * _TILE), image_size - 1))
        low, high = tl.minimum(low, pixels), tl.maximum(high, pixels)
    for side in tl.static_range(2):
        signed = tl.where(mask, (1 - 2 * side) * means, _INFINITY)
        first_chunk = (2 * image + side) * chunk_count
        tl.store(values_ptr + first_chunk * _GROUPS_PER_CHUNK * _GROUP_SIZE + index, signed)
        tl.store(group_minima_ptr + first_chunk * _GROUPS_PER_CHUNK + group, tl.min(signed, 1))
        tl.store(chunk_minima_ptr + first_chunk + chunk, tl.min(-high if side else low, 0))


@triton.jit
def _flip_negative(bits):
    """Maps the bits of floats to integers of the same order, and back."""
    return bits ^ ((bits >> 31) & _MAX_KEY)


@triton.jit
def _select_key(keys, rank):
    """The `rank`-th smallest of each row of `keys`, bit by bit."""
    key = tl.where(tl.sum((keys < 0).to(tl.int32), 1) < rank, 0, -_MAX_KEY - 1).to(tl.int32)
    for shift in range(31):
        candidate = key + (0x40000000 >> shift)
        key = tl.where(tl.sum((keys < candidate[:, None]).to(tl.int32), 1) < rank, candidate, key)
    return key


@triton.jit(do_not_specialize=["sigma_stride", "rank"], do_not_specialize_on_alignment=["sigma_ptr"])
def _select_tails_kernel(
    values_ptr,
    group_minima_ptr,
    chunk_minima_ptr,
    candidates_ptr,
    sigma_ptr,
    result_ptr,
    sigma_stride,
    rank,
    CHUNK_COUNT: tl.constexpr,
):
    GROUP_COUNT: tl.constexpr = CHUNK_COUNT * _GROUPS_PER_CHUNK
    image = tl.program_id(0).to(tl.int64)
    sides, group = (2 * image + tl.arange(0, 2))[:, None], tl.arange(0, GROUP_COUNT)[None, :]
    keys = _flip_negative(tl.load(group_minima_ptr + sides * GROUP_COUNT + group).to(tl.int32, bitcast=True))
    bound = _select_key(keys, rank)

    is_candidate = (keys < bound[:, None]).to(tl.int32)
    tl.store(candidates_ptr + sides * CHUNK_COUNT + tl.cumsum(is_candidate, 1) - 1, group, is_candidate > 0)
    tl.debug_barrier()
    slot = tl.arange(0, CHUNK_COUNT * _GROUP_SIZE)[None, :]
    mask = slot // _GROUP_SIZE < tl.sum(is_candidate, 1)[:, None]
    sources = tl.load(candidates_ptr + sides * CHUNK_COUNT + slot // _GROUP_SIZE, mask, 0)
    members = tl.load(
        values_ptr + (sides * GROUP_COUNT + sources) * _GROUP_SIZE + slot % _GROUP_SIZE, mask, _INFINITY
    )
    tails = tl.minimum(bound, _select_key(_flip_negative(members.to(tl.int32, bitcast=True)), rank))

    span = -tl.sum(_flip_negative(tails).to(tl.float32, bitcast=True), 0)
    extent = -tl.sum(
        tl.min(tl.load(chunk_minima_ptr + sides * CHUNK_COUNT + tl.arange(0, CHUNK_COUNT)[None, :]), 1), 0
    )
    scale = tl.where(span > extent * _MIN_SPAN_FRACTION, span / _TYPICAL_SPAN, extent)
    scale = tl.maximum(scale, 2 * tl.load(sigma_ptr + image * sigma_stride))
    tl.store(result_ptr + image, tl.where(scale > 0, scale, 1.0))


def compute_neighbour_range(planes: Tensor, rows: range) -> tuple[Tensor, Tensor]:
    batch_size, channel_count, height, width = planes.shape
    second_lowest, second_highest = (
        planes.new_empty(batch_size, channel_count, len(rows), width) for _ in range(2)
    )
    tile_count = -(-len(rows) * width // _TILE.value)
    launch(_compute_neighbour_range_kernel, batch_size * channel_count * tile_count)(
        planes.contiguous(),
        second_lowest,
        second_highest,
        height,
        width,
        rows.start,
        len(rows),
        tile_count,
        num_warps=8,
    )
    return second_lowest, second_highest


@triton.jit
def _reflect(index, length):
    return length - 1 - tl.abs(length - 1 - tl.abs(index))


@triton.jit(do_not_specialize=["height", "width", "first_row", "row_count", "tile_count"])
def _compute_neighbour_range_kernel(
    planes_ptr, second_lowest_ptr, second_highest_ptr, height, width, first_row, row_count, tile_count
):
    plane = (tl.program_id(0) // tile_count).to(tl.int64)
    index = tl.program_id(0) % tile_count * _TILE + tl.arange(0, _TILE)
    row, column, mask = first_row + index // width, index % width, index < row_count * width
    planes_ptr += plane * height * width
    lowest = tl.full((_TILE,), _INFINITY, tl.float32)
    second_lowest, highest, second_highest = lowest, -lowest, -lowest
    for i in tl.static_range(9):
        if i != 4:
            offsets = _reflect(row + (i // 3 - 1), height) * width + _reflect(column + (i % 3 - 1), width)
            value = tl.load(planes_ptr + offsets, mask, 0.0)
            second_lowest = tl.minimum(second_lowest, tl.maximum(value, lowest))
            second_highest = tl.maximum(second_highest, tl.minimum(value, highest))
            lowest, highest = tl.minimum(lowest, value), tl.maximum(highest, value)
    tl.store(second_lowest_ptr + plane * row_count * width + index, second_lowest, mask)
    tl.store(second_highest_ptr + plane * row_count * width + index, second_highest, mask)
