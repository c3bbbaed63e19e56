# mypy: allow-untyped-defs
"""Cholesky factors of small float64 matrices and their inverses. Each program holds one in registers."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from stm.kernels.fused.layout import launch

_ENTRIES_PER_WARP, _MAX_WARPS = 512, 16


@triton.jit(do_not_specialize=["dim"])
def _factorise_kernel(matrices_ptr, factors_ptr, inverses_ptr, dim, BLOCK_DIM: tl.constexpr):
    """Gaussian elimination in place. It leaves D Uᵀ in the upper triangle and U⁻¹ below, with Σ = U D Uᵀ."""
    lanes = tl.arange(0, BLOCK_DIM)
    rows, columns = lanes[:, None], lanes[None, :]
    start = tl.program_id(0).to(tl.int64) * dim * dim
    is_inside = (rows < dim) & (columns < dim)
    offsets = start + rows * dim + columns
    tile = tl.load(matrices_ptr + offsets, is_inside, 0.0)
    pivots = tl.full((BLOCK_DIM,), 1.0, tl.float64)
    for step in range(dim):
        row = tl.sum(tl.where(rows == step, tile, 0.0), 0)
        pivot = tl.sum(tl.where(lanes == step, row, 0.0))
        pivots = tl.where(lanes == step, pivot, pivots)
        # The trailing block is symmetric, so the pivot's row is also its column.
        multipliers = tl.where(lanes > step, row * (-1 / pivot), 0.0)[:, None]
        tile = tl.where((columns == step) & (rows > step), multipliers, tile + multipliers * row[None, :])

    is_definite = tl.min((pivots > 0).to(tl.int32)) > 0
    variances = tl.abs(tl.load(matrices_ptr + start + lanes * (dim + 1), lanes < dim, 1.0))
    roots = tl.sqrt(tl.where(is_definite, pivots, variances))[:, None]
    tile = tl.where(is_definite, tile * (1 / roots), 0.0)
    transposed = tl.where(rows == columns, roots, tl.where(rows < columns, tile, 0.0))
    tl.store(factors_ptr + offsets, transposed, is_inside)
    tl.store(
        inverses_ptr + offsets,
        tl.where(rows == columns, 1 / roots, tl.where(rows > columns, tile, 0.0)),
        is_inside,
    )


def factorise(placeholder: Tensor, matrices: Tensor) -> tuple[Tensor, Tensor]:
    matrices, dim = matrices.contiguous(), matrices.shape[-1]
    transposed, inverses = torch.empty_like(matrices), torch.empty_like(matrices)
    width = max(8, triton.next_power_of_2(dim))
    warp_count = min(max(1, width**2 // _ENTRIES_PER_WARP), _MAX_WARPS)
    launch(_factorise_kernel, matrices.shape[:-2].numel())(
        matrices, transposed, inverses, dim, width, num_warps=warp_count
    )
    return transposed.mT, inverses
