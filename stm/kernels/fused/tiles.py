# mypy: allow-untyped-defs
"""Products of float32 tiles on half-precision tensor cores.

An operand is scaled by a power of two into float16's range, and split into its nearest float16 and the rest.
Three products of those parts keep 22 bits, where one would keep 11.
"""

import triton
import triton.language as tl

from stm.kernels.fused.layout import get_tile_size

_MAX_BLOCK_WIDTH = 64


def get_column_blocks(size: int) -> dict[str, int]:
    """The kernel constants BLOCK_WIDTH and BLOCK_COUNT of the blocks that cover `size` columns."""
    width = min(_MAX_BLOCK_WIDTH, get_tile_size(size))
    return {"BLOCK_WIDTH": width, "BLOCK_COUNT": triton.cdiv(size, width)}


@triton.jit
def compute_scale(peak):
    """The power of two `scale` with 2¹⁴ ≤ peak / scale < 2¹⁵, and its inverse, from the exponent's bits."""
    exponent = tl.maximum((peak.to(tl.int32, bitcast=True) >> 23) - 14, 1)
    scale = (exponent << 23).to(tl.float32, bitcast=True)
    return scale, ((254 - exponent) << 23).to(tl.float32, bitcast=True)


@triton.jit
def split_halves(tile):
    """(high, low) in float16, with tile ≈ high + low."""
    high = tile.to(tl.float16)
    return high, (tile - high.to(tl.float32)).to(tl.float16)


@triton.jit
def scale_and_split(tile, AXIS: tl.constexpr):
    """(high, low, scale) with tile ≈ (high + low) × scale, where `scale` is constant along `AXIS`."""
    scale, inverse_scale = compute_scale(tl.max(tl.abs(tile), AXIS, keep_dims=True))
    high, low = split_halves(tile * inverse_scale)
    return high, low, scale


@triton.jit
def multiply_split(a_high, a_low, b_high, b_low):
    # The small terms go first, since tensor cores truncate as they add.
    return tl.dot(a_high, b_high, tl.dot(a_high, b_low, tl.dot(a_low, b_high)))


@triton.jit
def multiply_tiles(a, b):
    """a b, for float32 tiles of any magnitude."""
    a_high, a_low, a_scale = scale_and_split(a, 1)
    b_high, b_low, b_scale = scale_and_split(b, 0)
    return multiply_split(a_high, a_low, b_high, b_low) * a_scale * b_scale
