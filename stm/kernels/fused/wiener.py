# mypy: allow-untyped-defs
"""A gate's Wiener step as one kernel, for white and coloured noise.

A choice is a pair of a patch and one of its two components. Each program takes one component and one segment
of the choices, lists those that name its component, and filters them in tiles. So no global sort is needed,
and the basis is read once for each program.
"""

from typing import NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

from stm.kernels.fused.layout import launch, pad_to_tiles
from stm.kernels.fused.tiles import multiply_split, scale_and_split
from stm.kernels.operands import WienerFilterBank

SEGMENT_LENGTH = 2048  # choices: with 64 components, an average list fills half a tile
_NO_CHOICE = tl.constexpr(127)  # the largest int8, which sorts after every component
OPTIONS = {"BLOCK_ROWS": 64, "num_stages": 1}


class PackedBank(NamedTuple):
    """A `WienerFilterBank` padded with zeros to whole tiles. The basis is the sum of two float16 parts."""

    basis_high: Tensor  # (K, P, r)
    basis_low: Tensor
    variances: Tensor  # (K, r)
    energy_weights: Tensor  # (r,)

    @classmethod
    def from_bank(cls, bank: WienerFilterBank) -> PackedBank:
        basis = pad_to_tiles(bank.basis.float(), 2)
        high = basis.half()
        tables = (pad_to_tiles(t.float(), 1) for t in (bank.variances, bank.energy_weights))
        return cls(high, (basis - high).half(), *tables)


@triton.jit(do_not_specialize=["choice_count", "patches_per_table"])
def _shrink_patches_kernel(
    details_ptr,
    choices_ptr,
    weights_ptr,
    strengths_ptr,
    residual_shrinkage_ptr,
    noise_ptr,
    bank,
    order_ptr,
    removed_ptr,
    choice_count,
    patches_per_table,
    COMPONENT_COUNT: tl.constexpr,
    RANK: tl.constexpr,
    SEGMENT_LENGTH: tl.constexpr,
    BLOCK_PIXELS: tl.constexpr,
    BLOCK_RANK: tl.constexpr,
    BLOCK_ROWS: tl.constexpr,
):
    component = tl.program_id(0) % COMPONENT_COUNT
    segment_start = (tl.program_id(0) // COMPONENT_COUNT).to(tl.int64) * SEGMENT_LENGTH
    offsets = tl.arange(0, SEGMENT_LENGTH)
    choices = tl.load(
        choices_ptr + segment_start + offsets, segment_start + offsets < choice_count, _NO_CHOICE
    )
    is_selected = (choices == component).to(tl.int32)
    length = tl.sum(is_selected)
    if length == 0:
        return
    list_ptr = order_ptr + segment_start + tl.sum((choices < component).to(tl.int32))
    tl.store(list_ptr + tl.cumsum(is_selected, 0) - 1, offsets, is_selected != 0)
    tl.debug_barrier()  # other threads read the list

    pixels, ranks = tl.arange(0, BLOCK_PIXELS), tl.arange(0, BLOCK_RANK)[None, :]
    basis_offsets = (component * BLOCK_PIXELS + pixels[:, None]) * BLOCK_RANK + ranks
    basis_high, basis_low = tl.load(bank.basis_high + basis_offsets), tl.load(bank.basis_low + basis_offsets)
    for start in range(0, length, BLOCK_ROWS):
        indices = start + tl.arange(0, BLOCK_ROWS)[:, None]
        choice = segment_start + tl.load(list_ptr + tl.minimum(indices, length - 1))
        patch = choice // 2
        detail_ptrs = details_ptr + patch * BLOCK_PIXELS + pixels[None, :]
        high, low, scale = scale_and_split(tl.load(detail_ptrs), 1)
        coefficients = multiply_split(high, low, basis_high, basis_low) * scale

        strengths = tl.load(strengths_ptr + patch * BLOCK_RANK + ranks)
        signal = strengths * tl.load(bank.variances + component * BLOCK_RANK + ranks)
        signal += coefficients * coefficients * tl.load(bank.energy_weights + ranks)
        if noise_ptr is not None:
            table = patch // patches_per_table * COMPONENT_COUNT + component
            signal /= tl.load(noise_ptr + table * RANK + ranks, ranks < RANK, 1.0)
        fractions = 1 / (signal + 1)
        if residual_shrinkage_ptr is not None:
            residual_shrinkage = tl.load(residual_shrinkage_ptr + patch)
            fractions -= residual_shrinkage
        high, low, scale = scale_and_split(coefficients * fractions, 1)
        removed = multiply_split(high, low, tl.trans(basis_high), tl.trans(basis_low)) * scale
        if residual_shrinkage_ptr is not None:
            removed += residual_shrinkage * tl.load(detail_ptrs)
        removed *= tl.load(weights_ptr + choice)
        tl.store(removed_ptr + choice * BLOCK_PIXELS + pixels[None, :], removed, indices < length)


def shrink_patches(
    details: Tensor,
    choices: Tensor,
    weights: Tensor,
    strengths: Tensor,
    bank: PackedBank,
    noise: Tensor | None,
    residual_shrinkage: Tensor | None,
) -> Tensor:
    """Each choice's noise estimate times its weight, (n, 2, P). All tensors are contiguous.

    Args:
        details: (n, P), the patches without their means, padded like the bank.
        choices: (n, 2) int8 component indices, with their `weights`.
        strengths: (n, r), padded like the bank.
        noise: (images or 1, K, r), not padded. None is white noise.
        residual_shrinkage: (n,), the fraction to remove outside the directions. None if they span the patch.
    """
    component_count, padded_pixel_count, padded_rank = bank.basis_high.shape
    removed = details.new_empty(*choices.shape, padded_pixel_count)
    order = torch.empty_like(choices, dtype=torch.int32)
    launch(_shrink_patches_kernel, triton.cdiv(choices.numel(), SEGMENT_LENGTH) * component_count)(
        *(details, choices, weights, strengths, residual_shrinkage, noise, bank, order, removed),
        choice_count=choices.numel(),
        patches_per_table=len(details) // (1 if noise is None else len(noise)),
        COMPONENT_COUNT=component_count,
        RANK=0 if noise is None else noise.shape[2],
        SEGMENT_LENGTH=SEGMENT_LENGTH,
        BLOCK_PIXELS=padded_pixel_count,
        BLOCK_RANK=padded_rank,
        num_warps=4 if padded_pixel_count <= 64 else 8,  # wider patches would spill registers
        **OPTIONS,
    )
    return removed
