# mypy: allow-untyped-defs
"""W_k (x − μ_k) for a tile of rows. Subtracting the mean first keeps distant, narrow components accurate."""

from typing import NamedTuple

import torch
import torch.nn.functional as F
import triton
import triton.language as tl
from torch import Tensor

from stm.kernels.fused.tiles import get_column_blocks, multiply_split, scale_and_split

_EXPONENT_MASK = 0x7F800000  # of a float32


class Whitening(NamedTuple):
    """W (x − μ) = (x ⊙ scales − shifts)(high + low), padded with zeros to S columns in whole blocks.

    The scales are powers of two, so they cause no rounding. They let columns differ in magnitude by any
    factor.
    """

    high: Tensor  # (K, S, S) float16
    low: Tensor
    scales: Tensor  # (K, S)
    shifts: Tensor

    @classmethod
    def from_whiteners(cls, whiteners: Tensor, means: Tensor | None = None) -> Whitening:
        _, outputs, inputs = whiteners.shape
        tiles = get_column_blocks(inputs)
        padded_dim = tiles["BLOCK_WIDTH"] * tiles["BLOCK_COUNT"]
        table = F.pad(whiteners.mT.float(), (0, padded_dim - outputs, 0, padded_dim - inputs)).contiguous()
        exponents = (table.abs().amax(2) * 2**-14).clamp(min=2**-126).view(torch.int32) & _EXPONENT_MASK
        scales = exponents.view(torch.float32)
        scaled = table / scales[..., None]
        high = scaled.half()
        shifts = (
            torch.zeros_like(scales)
            if means is None
            else scales * F.pad(means.float(), (0, padded_dim - inputs))
        )
        return cls(high, (scaled - high).half(), scales, shifts)


@triton.jit
def load_row_block(
    row_ptrs,
    pixel_offsets_ptr,
    block,
    ROW_LENGTH: tl.constexpr,
    CHANNEL_PIXELS: tl.constexpr,
    BLOCK_WIDTH: tl.constexpr,
):
    """Load one block of columns of the rows at `row_ptrs`, with zeros from `ROW_LENGTH` on.

    If `CHANNEL_PIXELS` is not 0, the rows are patches with that many pixels in each channel. Whitening
    ignores a channel's offset, so its first pixel is subtracted to avoid cancellation.
    """
    columns = block * BLOCK_WIDTH + tl.arange(0, BLOCK_WIDTH)[None, :]
    is_inside = columns < ROW_LENGTH
    if CHANNEL_PIXELS:
        values = tl.load(row_ptrs[:, None] + tl.load(pixel_offsets_ptr + columns, is_inside, 0))
        first_pixels = columns // CHANNEL_PIXELS * CHANNEL_PIXELS
        tile = values - tl.load(row_ptrs[:, None] + tl.load(pixel_offsets_ptr + first_pixels, is_inside, 0))
    else:
        tile = tl.load(row_ptrs[:, None] + columns, is_inside, 0.0)
    return tile


@triton.jit
def whiten_block(
    tile,
    whitening,
    component,
    input_block,
    output_block,
    BLOCK_WIDTH: tl.constexpr,
    BLOCK_COUNT: tl.constexpr,
):
    """The contribution of `tile`, the block `input_block` of x, to `output_block` of W_k (x − μ_k)."""
    lanes = tl.arange(0, BLOCK_WIDTH)
    inputs = (tl.cast(component, tl.int64) * BLOCK_COUNT + input_block) * BLOCK_WIDTH + lanes
    centred = tile * tl.load(whitening.scales + inputs)[None, :] - tl.load(whitening.shifts + inputs)[None, :]
    high, low, row_scale = scale_and_split(centred, 1)
    entries = inputs[:, None] * (BLOCK_COUNT * BLOCK_WIDTH) + (output_block * BLOCK_WIDTH + lanes)[None, :]
    return (
        multiply_split(high, low, tl.load(whitening.high + entries), tl.load(whitening.low + entries))
        * row_scale
    )


@triton.jit
def whiten_rows(
    row_ptrs,
    pixel_offsets_ptr,
    whitening,
    component,
    output_block,
    ROW_LENGTH: tl.constexpr,
    CHANNEL_PIXELS: tl.constexpr,
    BLOCK_WIDTH: tl.constexpr,
    BLOCK_COUNT: tl.constexpr,
):
    """The block `output_block` of W_k (x − μ_k), for the rows that `load_row_block` reads."""
    whitened = tl.zeros((row_ptrs.shape[0], BLOCK_WIDTH), tl.float32)
    for input_block in range(
        BLOCK_COUNT if CHANNEL_PIXELS or BLOCK_COUNT == 1 else output_block + 1
    ):  # a mixture's W is triangular
        tile = load_row_block(
            row_ptrs, pixel_offsets_ptr, input_block, ROW_LENGTH, CHANNEL_PIXELS, BLOCK_WIDTH
        )
        whitened += whiten_block(
            tile, whitening, component, input_block, output_block, BLOCK_WIDTH, BLOCK_COUNT
        )
    return whitened
