"""Wiener filtering of patches by the two components that a gate scores highest. It is differentiable."""

import math
from collections.abc import Callable
from functools import partial, reduce
from typing import Any

import torch
from torch import Tensor

from stm.kernels.operands import WienerFilterBank
from stm.kernels.patch_steps import ComponentBlocks, select_components, sum_weighted_rows
from stm.numerics.linalg import get_chunk_size, is_grad_required

_CHOICE_COUNT = 2  # components for each patch; saved gates depend on it
# Each block copies its component's basis, and each component wastes half a block. The block size that
# balances those costs is about √(_BASIS_COPY_COST · choices / K).
_BASIS_COPY_COST, _MAX_BLOCK_SIZE = 48, 128
_TEMPORARY_COUNT = 16  # tensors of a chunk's size that filtering creates


def _gather_rows(table: Tensor, indices: Tensor) -> Tensor:
    """The rows of `table` (..., width), counted over all its leading axes, at `indices`."""
    return table.flatten(0, -2).index_select(0, indices.flatten()).view(*indices.shape, -1)


def _prefers_gathers(rows: Tensor) -> bool:
    """Whether to avoid the gradient of a plain gather, which takes atomic additions or a sort."""
    return not rows.is_cpu or torch.compiler.is_compiling()


def _sum_rows(table: Tensor, indices: Tensor) -> Tensor:
    return reduce(torch.add, [_gather_rows(table, column) for column in indices.unbind(-1)])


class _GatherSum(torch.autograd.Function):
    """Sums the rows of `table` at `indices` (..., m). The gradient does the same at `adjoint_indices`.

    `ComponentBlocks.row_indices` and `slot_indices` are such a pair if unused slots have zero weight.
    """

    @staticmethod
    def forward(table: Tensor, indices: Tensor, adjoint_indices: Tensor) -> Tensor:
        return _sum_rows(table, indices)

    @staticmethod
    def setup_context(ctx: Any, inputs: tuple[Tensor, ...], output: Tensor) -> None:
        ctx.save_for_backward(inputs[2])

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        return _sum_rows(grad, *ctx.saved_tensors), None, None


def shrink_patches(
    rows: Tensor,
    scores: Tensor,
    strengths: Tensor,
    bank: WienerFilterBank,
    noise: Tensor | None,
    residual_shrinkage: Tensor | None,
) -> Tensor:
    """The noise estimate (n, P) that the filters of each patch's best components subtract from it.

    Args:
        rows: The patches without their means, image by image.
        strengths: (n, r), each patch's factors on the variances.
        noise: (images or 1, K, r), the noise power along each direction. None is 1 everywhere.
        residual_shrinkage: (n, 1), the fraction to remove outside the directions, unless they span P.
    """
    choices, weights = select_components(scores, _CHOICE_COUNT)
    component_count, patch_dim, rank = bank.basis.shape
    block_size = min(
        _MAX_BLOCK_SIZE, 2 ** round(math.log2(choices.numel() * _BASIS_COPY_COST / component_count + 1) / 2)
    )
    blocks = ComponentBlocks.from_choices(choices, component_count, block_size)

    def shrink_coefficients(
        gather: Callable[[Tensor], Tensor], row_indices: Tensor, component_indices: Tensor, basis: Tensor
    ) -> Tensor:
        """The coefficients to remove, for the blocks of `row_indices` and their components."""
        coefficients = (gather(rows) @ basis).to(strengths)
        signal = gather(strengths) * bank.variances.index_select(0, component_indices)[:, None]
        signal = signal.addcmul_(coefficients, coefficients * bank.energy_weights)
        if noise is not None:
            images = 0 if len(noise) == 1 else row_indices // (len(rows) // len(noise))
            signal = signal / noise.flatten(0, 1)[images * component_count + component_indices[:, None]]
        removed = coefficients / signal.add_(1)
        return (
            removed
            if residual_shrinkage is None
            else removed.addcmul_(coefficients, gather(residual_shrinkage), value=-1)
        )

    def filter_blocks(row_indices: Tensor, component_indices: Tensor, out: Tensor | None = None) -> Tensor:
        basis = bank.basis.index_select(0, component_indices)
        removed = shrink_coefficients(
            partial(_gather_rows, indices=row_indices), row_indices, component_indices, basis
        )
        return torch.bmm(removed.to(basis), basis.mT, out=out)

    is_differentiated = is_grad_required(rows, strengths, bank.basis)
    if is_differentiated and _prefers_gathers(rows):
        row_indices, slot_indices = blocks.row_indices[..., None], blocks.slot_indices
        one_hot = blocks.component_indices[:, None] == torch.arange(component_count, device=rows.device)
        basis = (one_hot.to(bank.basis) @ bank.basis.flatten(1)).view(-1, patch_dim, rank)
        removed = shrink_coefficients(
            lambda table: _GatherSum.apply(table, row_indices, slot_indices),
            blocks.row_indices,
            blocks.component_indices,
            basis,
        )
        slot_weights = weights.new_zeros(row_indices.numel()).scatter(
            0, slot_indices.flatten(), weights.flatten()
        )
        weighted = (removed * slot_weights.view_as(row_indices)).to(basis) @ basis.mT
        total = _GatherSum.apply(weighted, slot_indices, row_indices).to(strengths)
        return total if residual_shrinkage is None else total.addcmul(residual_shrinkage, rows)
    chunk_size = get_chunk_size(_TEMPORARY_COUNT * patch_dim, rows.device) // block_size + 1
    if is_differentiated or len(blocks.row_indices) <= chunk_size or torch.compiler.is_exporting():
        removed_by_slot = filter_blocks(blocks.row_indices, blocks.component_indices)
    else:  # in chunks that fit in the cache
        removed_by_slot = rows.new_empty(*blocks.row_indices.shape, patch_dim)
        for parts in zip(
            *(t.split(chunk_size) for t in (blocks.row_indices, blocks.component_indices, removed_by_slot)),
            strict=True,
        ):
            filter_blocks(*parts)
    removed_by_slot = removed_by_slot.to(strengths).view(-1, patch_dim)
    total = sum_weighted_rows(removed_by_slot, blocks.slot_indices, weights)
    return total if residual_shrinkage is None else total.addcmul_(residual_shrinkage, rows)
