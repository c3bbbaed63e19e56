"""EPLL's patch step in plain torch: score, select, shrink and average. All of it is differentiable."""

from dataclasses import dataclass

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from stm.kernels import quadratic
from stm.kernels.operands import PatchFilters, PatchScorer
from stm.numerics.linalg import (
    argsort_labels,
    can_read_without_sync,
    compute_row_products,
    get_chunk_size,
    is_grad_required,
    multiply_matrix_vector,
)
from stm.numerics.patch_grids import PatchGrid

_BLOCK_SIZE = 32  # patches that are filtered with one copy of a component's matrices
_MAX_PACKED_COLUMNS = 512  # a column index replaces up to 9 of the lowest bits of a float32 score
_MIN_LOG_WEIGHT = -30  # relative to the largest weight; `exp` is slow where it underflows
MIN_CHOICE_WEIGHT = 1e-6  # keeps the total weight positive if scores tie; saved gates depend on it
_TEMPORARY_COUNT = 8  # tensors of a chunk's size that filtering holds at once


def score_patches(image: Tensor, grid: PatchGrid, scorer: PatchScorer) -> Tensor:
    patches = grid.extract_patches(image).unflatten(1, (image.shape[1], -1))
    # Scores ignore each channel's offset, which would only cause cancellation.
    relative = patches - patches[..., :1]
    return score_rows(compute_row_products(relative.flatten(1), scorer.frame), scorer)


def score_rows(rows: Tensor, scorer: PatchScorer) -> Tensor:
    """The scores (n, K) of `rows` (n, d) that are already in the coordinates of `scorer.frame`."""
    block, diagonal, block_dim = scorer.block, scorer.diagonal, scorer.block.shape[1]
    if torch.compiler.is_exporting():
        delta = (rows[:, :block_dim] @ block.mT).square().sum(2).T
    else:
        delta = quadratic.evaluate_forms(rows[:, :block_dim], block.mT @ block)
    if diagonal.numel():
        delta += compute_row_products(rows[:, block_dim:].square(), diagonal.square())
    if (centres := scorer.centres) is not None:
        linear_terms = torch.cat(
            [multiply_matrix_vector(block.mT, centres[:, :block_dim]), diagonal * centres[:, block_dim:]], 1
        )
        delta += centres.square().sum(1) - 2 * compute_row_products(rows, linear_terms)
    return scorer.family.log_kernel(delta.relu_(), rows.shape[1], rough=True).add_(scorer.bias)


def _find_top_indices(scores: Tensor, count: int) -> Tensor:
    """The columns of each row's `count` highest scores, best first."""
    if torch.compiler.is_compiling():  # a compiler fuses these reductions, but not `topk`
        remaining, indices = scores.detach().clamp(min=torch.finfo(scores.dtype).min), []
        for _ in range(count):
            indices.append(remaining.argmax(1, keepdim=True))
            remaining = remaining.masked_fill(
                torch.arange(scores.shape[1], device=scores.device) == indices[-1], -torch.inf
            )
        return torch.cat(indices, 1)
    if not (
        can_read_without_sync(scores)
        and scores.dtype == torch.float32
        and scores.shape[1] <= _MAX_PACKED_COLUMNS
    ):
        return scores.topk(count).indices
    # NumPy's vectorised sort is five times as fast as `topk`, so the column is kept in the score's low bits.
    column_count = scores.shape[1]
    mask = (1 << (column_count - 1).bit_length()) - 1
    packed = scores.detach().clamp(min=torch.finfo(scores.dtype).min).numpy()
    bits = packed.view(np.int32)
    bits &= ~mask
    bits |= np.arange(column_count, dtype=np.int32)
    packed.sort(1)
    columns = bits[:, : -count - 1 : -1] & mask
    return torch.from_numpy(np.minimum(columns, column_count - 1, dtype=np.int64))  # NaN has no valid column


def select_components(scores: Tensor, count: int) -> tuple[Tensor, Tensor]:
    """The `count` best components of each row, and their weights.

    A weight tends to zero as its score approaches the best unselected one, so the result is continuous.
    """
    if scores.shape[1] <= count:
        return torch.arange(scores.shape[1], device=scores.device).repeat(len(scores), 1), scores.softmax(1)
    choices = _find_top_indices(scores, count + 1)
    best = scores.T.gather(0, choices.T)  # with the patches along the last axis, operators are vectorised
    probabilities = (best - best[0]).clamp(min=_MIN_LOG_WEIGHT).exp()
    weights = (probabilities[:-1] - probabilities[-1]).relu() + MIN_CHOICE_WEIGHT
    return choices[:, :-1].contiguous(), (weights / weights.sum(0)).T.contiguous()


@dataclass(frozen=True)
class ComponentBlocks:
    """Choices (n, m) sorted into blocks that each use one component, so that its matrices are read once."""

    component_indices: Tensor  # (blocks,) the component of each block
    row_indices: Tensor  # (blocks, block_size) the row in each slot; padding slots repeat row 0
    slot_indices: Tensor  # (n, m) the flat slot of each choice

    @classmethod
    def from_choices(
        cls, choices: Tensor, component_count: int, block_size: int = _BLOCK_SIZE
    ) -> ComponentBlocks:
        if can_read_without_sync(choices):
            return cls(
                *map(torch.from_numpy, _build_blocks_on_host(choices.numpy(), component_count, block_size))
            )
        flat = choices.flatten()
        positions = torch.arange(len(flat), device=flat.device)
        counts, ranks = _rank_within_labels(flat, positions, component_count)
        block_counts = (counts + block_size - 1) // block_size
        ends = block_counts.cumsum(0)
        slots = ranks + ((ends - block_counts) * block_size)[flat]
        # Allocating for the worst case costs less than reading the exact count.
        block_count = len(flat) // block_size + component_count
        component_indices = (torch.arange(block_count, device=flat.device)[:, None] >= ends[:-1]).sum(1)
        row_indices = flat.new_zeros(block_count * block_size).index_put(
            (slots,), positions // choices.shape[1]
        )
        return cls(component_indices, row_indices.view(block_count, block_size), slots.view_as(choices))


def _build_blocks_on_host(choices: np.ndarray, component_count: int, block_size: int) -> list[np.ndarray]:
    """The fields of `ComponentBlocks`, without unused blocks. NumPy sorts and indexes five times as fast."""
    flat = choices.ravel()
    order = flat.astype(np.uint16).argsort(kind="stable")
    counts = np.bincount(flat, minlength=component_count)
    padding = -counts % block_size
    slots = np.empty_like(order)
    slots[order] = np.arange(len(flat)) + (padding.cumsum() - padding).repeat(counts)
    component_indices = np.arange(component_count).repeat((counts + padding) // block_size)
    row_indices = np.zeros((len(component_indices), block_size), np.int64)
    row_indices.ravel()[slots] = np.arange(len(choices)).repeat(choices.shape[1])
    return [component_indices, row_indices, slots.reshape(choices.shape)]


def _rank_within_labels(labels: Tensor, positions: Tensor, label_count: int) -> tuple[Tensor, Tensor]:
    """The count of each label, and for each of `labels` the number of equal ones before it."""
    if torch.compiler.is_exporting():  # ONNX has neither a stable sort nor `searchsorted`
        running_counts = (labels[:, None] == torch.arange(label_count, device=labels.device)).cumsum(0)
        return running_counts[-1], running_counts.gather(1, labels[:, None])[:, 0] - 1
    order = argsort_labels(labels)
    sorted_labels = labels[order]
    bounds = torch.searchsorted(sorted_labels, torch.arange(label_count + 1, device=labels.device))
    ranks = torch.empty_like(labels)
    ranks[order] = positions - bounds[sorted_labels]
    return bounds.diff(), ranks


def sum_weighted_rows(table: Tensor, indices: Tensor, weights: Tensor) -> Tensor:
    """Σ_j weights[i, j] · table[indices[i, j]], for each i."""
    if torch.compiler.is_exporting():  # `embedding_bag` becomes a loop over the rows in ONNX
        return (table[indices] * weights[..., None]).sum(1)
    return F.embedding_bag(indices, table, per_sample_weights=weights, mode="sum")


def _compute_corrections(patches: Tensor, component_indices: Tensor, filters: PatchFilters) -> Tensor:
    """Windowed corrections for blocks of `patches` (blocks, block_size, P)."""

    def select_per_block(table: Tensor) -> Tensor:
        return table.index_select(0, component_indices)

    basis = select_per_block(filters.basis)
    coefficients = patches @ basis
    if filters.centres is not None:
        coefficients = coefficients - select_per_block(filters.centres)[:, None]
    shrinkage = select_per_block(filters.shrinkage)
    if shrinkage.shape[1] > 1:
        # Scales are on axis 1, since a softmax over a short last axis is slow.
        logits = torch.baddbmm(
            select_per_block(filters.log_prior)[..., None],
            select_per_block(filters.energy),
            (coefficients * coefficients).mT,
        )
        posterior = (logits - logits.detach().amax(1, keepdim=True)).clamp(min=_MIN_LOG_WEIGHT).exp()
        shrinkage = (posterior / posterior.sum(1, keepdim=True)).mT @ shrinkage
    return ((coefficients * shrinkage) @ basis.mT) * -select_per_block(filters.window)[:, None]


def filter_patches(
    image: Tensor, grid: PatchGrid, choices: Tensor, weights: Tensor, filters: PatchFilters
) -> Tensor:
    patches, blocks = grid.extract_patches(image), ComponentBlocks.from_choices(choices, len(filters.basis))
    patch_dim = patches.shape[1]
    chunk_size = (
        len(blocks.component_indices)
        if is_grad_required(image, filters.shrinkage)
        else get_chunk_size(_TEMPORARY_COUNT * _BLOCK_SIZE * patch_dim, image.device)
    )
    parts = [
        _compute_corrections(
            patches.index_select(0, row_indices.flatten()).view(-1, _BLOCK_SIZE, patch_dim),
            component_indices,
            filters,
        )
        for row_indices, component_indices in zip(
            blocks.row_indices.split(chunk_size), blocks.component_indices.split(chunk_size), strict=True
        )
    ]
    corrections = sum_weighted_rows(torch.cat(parts).view(-1, patch_dim), blocks.slot_indices, weights)
    coverage = sum_weighted_rows(filters.window, choices, weights)
    return image + grid.overlap_add(corrections) / grid.overlap_add(coverage)
