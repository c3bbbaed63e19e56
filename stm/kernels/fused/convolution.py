# mypy: allow-untyped-defs
"""The residual blocks of a gate's network in float16, on channels-last tensors (B, H, W, width)."""

from collections.abc import Sequence

import torch
import triton
import triton.language as tl
from torch import Tensor

from stm.kernels.fused.layout import launch
from stm.kernels.gate_stage import Affine

OPTIONS = {"BLOCK_ROWS": 128, "num_warps": 4, "num_stages": 3}
_MAX_HALF = tl.constexpr(torch.finfo(torch.float16).max)


@triton.jit
def round_to_half(values):
    return tl.clamp(values, -_MAX_HALF, _MAX_HALF).to(tl.float16)


@triton.jit(do_not_specialize=["position_count", "row_count", "column_count"])
def _convolve_kernel(
    input_ptr,
    layer,
    state_ptr,
    output_ptr,
    position_count,
    row_count,
    column_count,
    SCALE: tl.constexpr,
    WIDTH: tl.constexpr,
    BLOCK_ROWS: tl.constexpr,
):
    """Write relu(convolution). With a state, add the result upsampled by SCALE, and write relu(state)."""
    positions = tl.program_id(0) * BLOCK_ROWS + tl.arange(0, BLOCK_ROWS)[:, None]
    row, column, is_valid = positions // column_count, positions % column_count, positions < position_count
    image_row, channels = row % row_count, tl.arange(0, WIDTH)
    input_ptrs = input_ptr + positions.to(tl.int64) * WIDTH + channels[None, :]
    result = tl.zeros((BLOCK_ROWS, WIDTH), tl.float32)
    for tap in range(9):
        row_offset, column_offset = tap // 3 - 1, tap % 3 - 1
        is_inside = is_valid & (image_row + row_offset >= 0) & (image_row + row_offset < row_count)
        is_inside &= (column + column_offset >= 0) & (column + column_offset < column_count)
        inputs = tl.load(input_ptrs + (row_offset * column_count + column_offset) * WIDTH, is_inside, 0.0)
        weight = tl.load(layer.weight + (tap * WIDTH + channels[:, None]) * WIDTH + channels[None, :])
        result = tl.dot(inputs, weight, result)
    result += tl.load(layer.bias + channels)[None, :]
    for child in range(SCALE * SCALE):
        targets = (row * SCALE + child // SCALE) * (column_count * SCALE) + column * SCALE + child % SCALE
        offsets = targets.to(tl.int64) * WIDTH + channels[None, :]
        total = result
        if state_ptr is not None:
            total += tl.load(state_ptr + offsets, is_valid, 0.0)
            tl.store(state_ptr + offsets, round_to_half(total), is_valid)
        tl.store(output_ptr + offsets, round_to_half(tl.maximum(total, 0.0)), is_valid)


def _convolve(inputs: Tensor, layer: Affine, state: Tensor | None = None) -> Tensor:
    output, position_count = torch.empty_like(inputs if state is None else state), inputs.shape[:3].numel()
    launch(_convolve_kernel, triton.cdiv(position_count, OPTIONS["BLOCK_ROWS"]))(
        *(inputs, layer, state, output, position_count, *inputs.shape[1:3]),
        SCALE=output.shape[1] // inputs.shape[1],
        WIDTH=inputs.shape[3],
        **OPTIONS,
    )
    return output


def run_blocks(layers: Sequence[Affine], pooled: Tensor, state: Tensor) -> Tensor:
    """Add each block's result to `state` in place, and return relu(state).

    Args:
        layers: Two for each block, with weights (9, inputs, outputs).
        pooled: The first block's input, at half the resolution.
    """
    activations = pooled
    for first, second in zip(layers[::2], layers[1::2], strict=True):
        activations = _convolve(_convolve(activations, first), second, state)
    return activations
