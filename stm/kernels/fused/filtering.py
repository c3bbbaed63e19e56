# mypy: allow-untyped-defs
"""Filter patches that are read directly from the image, and average them. Each pixel gathers its own sum."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from stm.kernels.fused.layout import compute_patch_offsets, get_tile_size, launch, to_contiguous_float
from stm.kernels.fused.tiles import get_column_blocks, multiply_tiles
from stm.kernels.operands import PatchFilters
from stm.kernels.patch_steps import ComponentBlocks
from stm.numerics.patch_grids import PatchGrid

_BLOCK_OUTPUTS = 256


@triton.jit
def _load_matrix_block(
    matrices_ptr, component, rows, columns, ROW_COUNT: tl.constexpr, COLUMN_COUNT: tl.constexpr
):
    """Entries of a component's matrix (ROW_COUNT, COLUMN_COUNT), with zeros outside it."""
    return tl.load(
        matrices_ptr + (component * ROW_COUNT + rows) * COLUMN_COUNT + columns,
        (rows < ROW_COUNT) & (columns < COLUMN_COUNT),
        0.0,
    )


@triton.jit
def _compute_coefficients(
    corner_ptrs,
    pixel_offsets_ptr,
    basis_ptr,
    centres_ptr,
    component,
    directions,
    DIM: tl.constexpr,
    PATCH_DIM: tl.constexpr,
    BLOCK_WIDTH: tl.constexpr,
):
    """basisᵀ z − centre along `directions`, for the patches z at `corner_ptrs`."""
    coefficients = tl.zeros((corner_ptrs.shape[0], BLOCK_WIDTH), tl.float32)
    for begin in range(0, PATCH_DIM, BLOCK_WIDTH):
        pixels = begin + tl.arange(0, BLOCK_WIDTH)
        patches = tl.load(
            corner_ptrs[:, None] + tl.load(pixel_offsets_ptr + pixels, pixels < PATCH_DIM, 0)[None, :]
        )
        coefficients += multiply_tiles(
            patches,
            _load_matrix_block(basis_ptr, component, pixels[:, None], directions[None, :], PATCH_DIM, DIM),
        )
    if centres_ptr is not None:
        coefficients -= tl.load(centres_ptr + component * DIM + directions, directions < DIM, 0.0)[None, :]
    return coefficients


@triton.jit
def _filter_patches_kernel(
    image_ptr,
    corner_offsets_ptr,
    pixel_offsets_ptr,
    component_indices_ptr,
    row_indices_ptr,
    basis_ptr,
    centres_ptr,
    log_prior_ptr,
    energy_ptr,
    shrinkage_ptr,
    removed_ptr,
    DIM: tl.constexpr,
    PATCH_DIM: tl.constexpr,
    SCALE_COUNT: tl.constexpr,
    BLOCK_SCALES: tl.constexpr,
    BLOCK_ROWS: tl.constexpr,
    BLOCK_WIDTH: tl.constexpr,
):
    """Write one block of columns of the noise estimates for a block of patches with one component."""
    component = tl.load(component_indices_ptr + tl.program_id(0))
    slots = tl.program_id(0).to(tl.int64) * BLOCK_ROWS + tl.arange(0, BLOCK_ROWS)
    corner_ptrs = image_ptr + tl.load(corner_offsets_ptr + tl.load(row_indices_ptr + slots))
    lanes = tl.arange(0, BLOCK_WIDTH)
    scale_indices = tl.arange(0, BLOCK_SCALES)
    if SCALE_COUNT > 1:
        prior = tl.load(
            log_prior_ptr + component * SCALE_COUNT + scale_indices,
            scale_indices < SCALE_COUNT,
            float("-inf"),
        )
        logits = tl.zeros((BLOCK_ROWS, BLOCK_SCALES), tl.float32) + prior[None, :]
        for begin in range(0, DIM, BLOCK_WIDTH):
            coefficients = _compute_coefficients(
                corner_ptrs,
                pixel_offsets_ptr,
                basis_ptr,
                centres_ptr,
                component,
                begin + lanes,
                DIM,
                PATCH_DIM,
                BLOCK_WIDTH,
            )
            logits += multiply_tiles(
                coefficients * coefficients,
                _load_matrix_block(
                    energy_ptr, component, scale_indices[None, :], begin + lanes[:, None], SCALE_COUNT, DIM
                ),
            )
        posterior = tl.exp(logits - tl.max(logits, 1, keep_dims=True))
        posterior /= tl.sum(posterior, 1, keep_dims=True)

    pixels = tl.program_id(1) * BLOCK_WIDTH + lanes[None, :]
    result = tl.zeros((BLOCK_ROWS, BLOCK_WIDTH), tl.float32)
    for begin in range(0, DIM, BLOCK_WIDTH):
        directions = begin + lanes
        if SCALE_COUNT > 1:
            shrinkage = multiply_tiles(
                posterior,
                _load_matrix_block(
                    shrinkage_ptr, component, scale_indices[:, None], directions[None, :], SCALE_COUNT, DIM
                ),
            )
        else:
            shrinkage = tl.load(shrinkage_ptr + component * DIM + directions, directions < DIM, 0.0)[None, :]
        removed = shrinkage * _compute_coefficients(
            corner_ptrs,
            pixel_offsets_ptr,
            basis_ptr,
            centres_ptr,
            component,
            directions,
            DIM,
            PATCH_DIM,
            BLOCK_WIDTH,
        )
        result += multiply_tiles(
            removed, _load_matrix_block(basis_ptr, component, pixels, directions[:, None], PATCH_DIM, DIM)
        )
    tl.store(removed_ptr + slots[:, None] * PATCH_DIM + pixels, result, pixels < PATCH_DIM)


@triton.jit
def find_covering_patch(position, count, step, SIDE: tl.constexpr, STRIDE: tl.constexpr):
    """Of `count` patches along one axis, the one `step` before the last that starts at or before `position`.

    Returns its index, the offset of `position` in it, and whether it covers `position`.
    """
    index = position // STRIDE - step
    offset = position - index * STRIDE
    return index, offset, (position >= 0) & (index >= 0) & (index < count) & (offset < SIDE)


@triton.jit(do_not_specialize=["pixel_count", "depth", "height", "width"])
def _average_patches_kernel(
    image_ptr,
    removed_ptr,
    slot_indices_ptr,
    choices_ptr,
    weights_ptr,
    window_ptr,
    output_ptr,
    pixel_count,
    depth,
    height,
    width,
    CHANNELS: tl.constexpr,
    SLICES: tl.constexpr,
    SIDE: tl.constexpr,
    STRIDE: tl.constexpr,
    CHOICE_COUNT: tl.constexpr,
    BLOCK_OUTPUTS: tl.constexpr,
):
    """Subtract from each pixel the weighted mean of its patches' noise estimates. SLICES is 1 in 2D."""
    PATCH_DIM: tl.constexpr = CHANNELS * SLICES * SIDE * SIDE
    OVERLAP: tl.constexpr = (SIDE + STRIDE - 1) // STRIDE
    indices = tl.program_id(0).to(tl.int64) * BLOCK_OUTPUTS + tl.arange(0, BLOCK_OUTPUTS)
    is_valid = indices < pixel_count
    flat_row = indices // width
    plane = flat_row // height
    volume = plane // depth
    x = (indices - flat_row * width).to(tl.int32)
    y = (flat_row - plane * height).to(tl.int32)
    z = (plane - volume * depth).to(tl.int32)
    change = tl.zeros((BLOCK_OUTPUTS,), tl.float32)
    coverage = tl.zeros((BLOCK_OUTPUTS,), tl.float32)
    layer_count = (depth - SLICES) // STRIDE + 1
    row_count, column_count = (height - SIDE) // STRIDE + 1, (width - SIDE) // STRIDE + 1
    for step in range((SLICES + STRIDE - 1) // STRIDE * OVERLAP * OVERLAP):
        layer, dz, in_z = find_covering_patch(z, layer_count, step // (OVERLAP * OVERLAP), SLICES, STRIDE)
        row, dy, in_y = find_covering_patch(y, row_count, step // OVERLAP % OVERLAP, SIDE, STRIDE)
        column, dx, in_x = find_covering_patch(x, column_count, step % OVERLAP, SIDE, STRIDE)
        patch = ((volume // CHANNELS * layer_count + layer) * row_count + row) * column_count + column
        pixel = ((volume % CHANNELS * SLICES + dz) * SIDE + dy) * SIDE + dx
        is_covered = is_valid & in_z & in_y & in_x
        for rank in range(CHOICE_COUNT):
            choice = patch * CHOICE_COUNT + rank
            slot = tl.load(slot_indices_ptr + choice, is_covered, 0)
            weight = tl.load(weights_ptr + choice, is_covered, 0.0)
            weight *= tl.load(
                window_ptr + tl.load(choices_ptr + choice, is_covered, 0) * PATCH_DIM + pixel, is_covered, 0.0
            )
            change += weight * tl.load(removed_ptr + slot * PATCH_DIM + pixel, is_covered, 0.0)
            coverage += weight
    tl.store(
        output_ptr + indices,
        tl.load(image_ptr + indices, is_valid) - change / tl.where(is_valid, coverage, 1.0),
        is_valid,
    )


def filter_patches(
    image: Tensor, grid: PatchGrid, choices: Tensor, weights: Tensor, filters: PatchFilters
) -> Tensor:
    image, choices = image.contiguous(), choices.contiguous()
    (component_count, patch_dim, dim), scale_count = filters.basis.shape, filters.shrinkage.shape[1]
    blocks, tiles = ComponentBlocks.from_choices(choices, component_count), get_column_blocks(patch_dim)
    removed, output = image.new_empty(blocks.row_indices.numel(), patch_dim), torch.empty_like(image)
    tables = filters.basis, filters.centres, filters.log_prior, filters.energy, filters.shrinkage
    launch(_filter_patches_kernel, len(blocks.component_indices), tiles["BLOCK_COUNT"])(
        image,
        *compute_patch_offsets(grid, image.device),
        blocks.component_indices,
        blocks.row_indices,
        *map(to_contiguous_float, tables),
        removed,
        DIM=dim,
        PATCH_DIM=patch_dim,
        SCALE_COUNT=scale_count,
        BLOCK_SCALES=get_tile_size(scale_count),
        BLOCK_ROWS=blocks.row_indices.shape[1],
        BLOCK_WIDTH=tiles["BLOCK_WIDTH"],
        num_stages=1,
    )
    volume = image if image.ndim == 5 else image[:, :, None]
    launch(_average_patches_kernel, triton.cdiv(image.numel(), _BLOCK_OUTPUTS))(
        *(
            image,
            removed,
            blocks.slot_indices,
            choices,
            to_contiguous_float(weights),
            to_contiguous_float(filters.window),
            output,
        ),
        *(image.numel(), *volume.shape[2:]),
        CHANNELS=image.shape[1],
        SLICES=grid.size if image.ndim == 5 else 1,
        SIDE=grid.size,
        STRIDE=grid.stride,
        CHOICE_COUNT=choices.shape[1],
        BLOCK_OUTPUTS=_BLOCK_OUTPUTS,
        num_warps=8,
    )
    return output
