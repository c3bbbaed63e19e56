"""A gate's stages on images, as `stm.kernels.gate_stage` defines them.

The network runs in float16. Pixels, patch means and the Wiener step keep the precision of float32.
A table that may have one row for all images is indexed by `image % table_count`.
"""

from collections.abc import Sequence

import torch
import triton
from torch import Tensor

from stm.kernels.fused.convolution import run_blocks
from stm.kernels.fused.gate_network import apply_heads_kernel, embed_patches_kernel
from stm.kernels.fused.gate_patches import blend_patches_kernel, extract_patches_kernel
from stm.kernels.fused.gate_weights import get_packed_stage
from stm.kernels.fused.layout import launch
from stm.kernels.fused.wiener import shrink_patches
from stm.kernels.gate_stage import StageOperands

BLOCK_ROWS, BLOCK_OUTPUTS = 64, 512  # patches, and pixels, in one program


@torch.no_grad()
def denoise_tile(
    tile: Tensor,
    stages: Sequence[StageOperands],
    sigma: Tensor,
    noise_features: Tensor,
    powers: Tensor | None,
) -> Tensor:
    x = noisy = tile.contiguous()
    sigma, state = sigma.contiguous(), None
    for stage in stages:
        x, state = _run_stage(
            stage, x, noisy, sigma, stage.noise_embedding.project(noise_features), powers, state
        )
    return x


def _run_stage(
    stage: StageOperands,
    x: Tensor,
    noisy: Tensor,
    sigma: Tensor,
    conditioning: Tensor,
    powers: Tensor | None,
    state: Tensor | None,
) -> tuple[Tensor, Tensor]:
    """The next estimate, and the network's state, which is updated in place."""
    packed, (batch_size, channel_count, height, width) = get_packed_stage(stage), x.shape
    counts = [(length - sum(stage.margins) - stage.size) // stage.stride + 1 for length in (height, width)]
    patch_count = batch_size * counts[0] * counts[1]
    _, padded_pixel_count, padded_rank = packed.bank.basis_high.shape
    padded_neighbour_count, padded_width = packed.embedding.from_neighbours.shape
    mean_gains, filter_gains, direction_noise = (
        (None, None, None) if powers is None else (t.contiguous() for t in stage.compute_noise_tables(powers))
    )
    program_count = triton.cdiv(patch_count, BLOCK_ROWS)
    patch_layout = {"CHANNELS": channel_count, "BLOCK_PIXELS": padded_pixel_count}
    image_layout = {"SIZE": stage.size, "STRIDE": stage.stride, **patch_layout}
    network_layout = {"BLOCK_NEIGHBOURS": padded_neighbour_count, "BLOCK_WIDTH": padded_width, **patch_layout}
    network_sizes = patch_count, *counts, *stage.neighbour_distances, 1 if powers is None else len(powers)

    details, energy = x.new_empty(patch_count, padded_pixel_count), x.new_empty(patch_count)
    means, mean_shifts = (x.new_empty(patch_count, channel_count) for _ in range(2))
    launch(extract_patches_kernel, program_count)(
        *(x, sigma, packed.colours, details, means, energy, stage.noise_level),
        *(patch_count, *counts, height, width, stage.margins[0], len(sigma)),
        BLOCK_ROWS=BLOCK_ROWS,
        num_warps=8,
        **image_layout,
    )

    has_state = state is not None
    state = x.new_empty(batch_size, *counts, padded_width, dtype=torch.half) if state is None else state
    pooled = state.new_empty(batch_size, counts[0] // 2, counts[1] // 2, padded_width)
    launch(embed_patches_kernel, program_count)(
        *(details, means, mean_gains, filter_gains, conditioning, packed.embedding, state, pooled),
        *(*network_sizes, len(conditioning), int(has_state)),
        FILTER_COUNT=len(stage.filters),
        WIDTH=len(stage.skip_scale),
        BLOCK_FILTERS=packed.embedding.filters.shape[1],
        BLOCK_ROWS=BLOCK_ROWS,
        **network_layout,
    )
    hidden = run_blocks(packed.convolutions, pooled, state)

    choices, weights = x.new_empty(patch_count, 2, dtype=torch.int8), x.new_empty(patch_count, 2)
    strengths, window = x.new_empty(patch_count, padded_rank), torch.empty_like(details, dtype=torch.half)
    residual_shrinkage = torch.empty_like(energy) if stage.has_residual else None
    launch(apply_heads_kernel, program_count)(
        *(hidden, means, mean_gains, energy, packed.colours, packed.heads),
        *(choices, weights, strengths, residual_shrinkage, window, mean_shifts, *network_sizes),
        BLOCK_COMPONENTS=len(packed.heads.score.bias),
        BLOCK_RANK=padded_rank,
        BLOCK_ROWS=BLOCK_ROWS,
        **network_layout,
    )
    removed = shrink_patches(
        details, choices, weights, strengths, packed.bank, direction_noise, residual_shrinkage
    )

    output = torch.empty_like(x)
    launch(blend_patches_kernel, triton.cdiv(x.numel(), BLOCK_OUTPUTS))(
        *(x, noisy, sigma, conditioning, removed, window, mean_shifts, output, stage.noise_level),
        *(x.numel(), height, width, stage.margins[0], *counts, len(sigma), len(conditioning)),
        WIDTH=len(stage.skip_scale),
        BLOCK_OUTPUTS=BLOCK_OUTPUTS,
        num_warps=8,
        **image_layout,
    )
    return output, state
