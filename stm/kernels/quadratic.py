"""Many quadratic forms as one matrix product.

xᵀP_k x = φ(x)·w_k, where φ(x) holds the products x_i x_j. That is half the arithmetic of K linear maps,
with no n×K×d tensor. The products of x with its first d/2 + 1 cyclic shifts give φ in one broadcast multiply.
"""

from collections.abc import Callable
from functools import lru_cache
from typing import Any

import torch
from torch import Tensor

from stm.numerics.linalg import (
    compute_row_products,
    create_row_multiplier,
    get_chunk_size,
    use_full_precision,
)


def count_features(dim: int) -> int:
    return (dim // 2 + 1) * dim


def compute_features(x: Tensor, buffer: Tensor | None = None) -> Tensor:
    """φ(x) for each row, written to the first rows of `buffer` if it is given."""
    dim = x.shape[1]
    shifts = torch.cat([x, x[:, : dim // 2]], 1).unfold(1, dim, 1)
    out = x.new_empty(shifts.shape) if buffer is None else buffer[: len(x)].view(shifts.shape)
    return torch.mul(shifts, x[:, None], out=out).flatten(1)


@lru_cache
@torch.inference_mode(False)
def _get_layout(dim: int, device: torch.device) -> tuple[Tensor, Tensor, Tensor]:
    """Each feature's flat matrix index and multiplicity, and the feature index of each matrix entry."""
    shift, row = torch.meshgrid(torch.arange(dim // 2 + 1), torch.arange(dim), indexing="ij")
    column = (row + shift) % dim
    multiplicity = torch.where((shift == 0) | (2 * shift == dim), 1, 2)
    feature = torch.empty(dim, dim, dtype=torch.long)
    feature[row, column] = feature[column, row] = shift * dim + row
    entry, multiplicity, feature = (
        t.flatten().to(device) for t in (row * dim + column, multiplicity, feature)
    )
    return entry, multiplicity, feature


def pack_matrices(matrices: Tensor) -> Tensor:
    """The coefficients w_k (K, features) of symmetric matrices P_k (K, d, d)."""
    entry, multiplicity, _ = _get_layout(matrices.shape[-1], matrices.device)
    return matrices.flatten(1).gather(1, entry.expand(len(matrices), -1)) * multiplicity


def unpack_sums(sums: Tensor, dim: int) -> Tensor:
    """Convert weighted sums of φ(x) (K, features) to the same sums of xxᵀ (K, d, d)."""
    feature = _get_layout(dim, sums.device)[2]
    return sums.gather(1, feature.expand(len(sums), -1)).unflatten(1, (dim, dim))


def create_form_evaluator(table: Tensor, row_count: int) -> Callable[[Tensor], Tensor]:
    """The function x ↦ φ(x)·w_k for the rows w_k of `table`, optimised for `row_count` rows of x."""
    chunk_size = max(1, min(row_count, get_chunk_size(table.shape[1], table.device)))
    # All chunks reuse one buffer: page faults on new memory cost ten times as much as the features.
    buffer = table.new_empty(chunk_size, table.shape[1])
    multiply_by_table = create_row_multiplier(table, chunk_size)
    return lambda x: torch.cat(
        [multiply_by_table(compute_features(chunk, buffer)) for chunk in x.split(chunk_size)]
    )


class _QuadraticForms(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, matrices: Tensor) -> Tensor:
        ctx.save_for_backward(x, matrices)
        return create_form_evaluator(pack_matrices(matrices), len(x))(x)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, Tensor | None]:
        x, matrices = ctx.saved_tensors
        dim = x.shape[1]
        chunk_size = get_chunk_size(dim * dim, x.device)
        chunks = list(zip(x.split(chunk_size), grad.split(chunk_size), strict=True))
        grad_x = grad_matrices = None
        with use_full_precision(x.device):
            if ctx.needs_input_grad[0]:
                entries = matrices.flatten(1).T.contiguous()
                weighted_matrices = (
                    (chunk, compute_row_products(grad_chunk, entries).view(-1, dim, dim))
                    for chunk, grad_chunk in chunks
                )
                grad_x = 2 * torch.cat(
                    [(weighted * chunk[:, None]).sum(2) for chunk, weighted in weighted_matrices]
                )
            if ctx.needs_input_grad[1] and torch.is_grad_enabled():
                grad_matrices = torch.einsum("nk,ni,nj->kij", grad, x, x)
            elif ctx.needs_input_grad[1]:
                sums = x.new_zeros(len(matrices), count_features(dim))
                for chunk, grad_chunk in chunks:
                    sums += compute_row_products(grad_chunk.T, compute_features(chunk).T)
                grad_matrices = unpack_sums(sums, dim)
        return grad_x, grad_matrices


def evaluate_forms(x: Tensor, matrices: Tensor) -> Tensor:
    """xᵀP_k x (n, K) for rows x and symmetric `matrices` P_k. It is differentiable."""
    return _QuadraticForms.apply(x, matrices)
