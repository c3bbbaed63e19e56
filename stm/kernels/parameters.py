"""Operations on a mixture's float64 parameters that have Triton kernels.

The first argument of each `Operation` is the float32 placeholder by which the dispatch selects the back end.
"""

from collections.abc import Hashable
from typing import Any

import torch
from torch import Tensor
from torch.autograd import forward_ad

from stm.kernels.calls import get_placeholder
from stm.kernels.dispatch import Operation
from stm.numerics.families import Family, StudentT
from stm.numerics.linalg import compute_cholesky, invert_lower_triangular, is_grad_required, is_traced

_MAX_FACTORISED_DIM = 128  # a larger matrix does not fit a multiprocessor's registers
_FACTOR_TOLERANCE = 1e-8
_NU_TOLERANCE = 1e-2  # torch's digamma cancels at large ν


def factorise_on_gpu(matrices: Tensor) -> tuple[Tensor, Tensor] | None:
    """Lower Cholesky factors and their inverses, or None if they are off CUDA or must be differentiable."""
    if not matrices.is_cuda or is_traced() or is_grad_required(matrices):
        return None
    if forward_ad.unpack_dual(matrices).tangent is not None:
        return None
    return FACTORISE(get_placeholder(matrices.device), matrices)


def fit_family(family: Family, tail_statistic: Tensor, dim: int, accelerated: bool) -> Family:
    """`family.fitted(tail_statistic, dim, accelerated)`, without gradients."""
    if not tail_statistic.is_cuda:
        return family.fitted(tail_statistic, dim, accelerated)
    return FIT_FAMILY(get_placeholder(tail_statistic.device), family, tail_statistic, dim, accelerated)


def _factorise(placeholder: Tensor, matrices: Tensor) -> tuple[Tensor, Tensor]:
    factors = compute_cholesky(matrices)
    return factors, invert_lower_triangular(factors)


def _get_matrix_variant(placeholder: Tensor, matrices: Tensor) -> Hashable:
    dim = matrices.shape[-1]
    has_kernel = matrices.dtype == torch.float64 and matrices.numel() > 0 and dim <= _MAX_FACTORISED_DIM
    return (dim - 1).bit_length() if has_kernel else None


def _build_matrix_sample(placeholder: Tensor, matrices: Tensor) -> tuple[Tensor, Tensor]:
    """A well-conditioned matrix of the same size. The given ones may be singular within rounding."""
    positions = torch.arange(matrices.shape[-1], dtype=matrices.dtype, device=matrices.device).sqrt()
    return placeholder, (positions[:, None] - positions).abs().neg().exp().expand(2, -1, -1)


def _measure_factor_error(actual: tuple[Tensor, Tensor], expected: tuple[Tensor, Tensor], *_: Any) -> Tensor:
    return (torch.stack(actual) - torch.stack(expected)).abs().max() / _FACTOR_TOLERANCE


def _get_family_variant(
    placeholder: Tensor, family: Family, tail_statistic: Tensor, dim: int, accelerated: bool
) -> Hashable:
    return (
        accelerated
        if type(family) is StudentT and tail_statistic.dtype == family.nu.dtype == torch.float64
        else None
    )


FACTORISE = Operation(
    "Cholesky factors",
    _factorise,
    "stm.kernels.fused.factorisation:factorise",
    _get_matrix_variant,
    _build_matrix_sample,
    _measure_factor_error,
)
FIT_FAMILY: Operation[Family] = Operation(
    "degrees of freedom",
    lambda placeholder, family, *arguments: family.fitted(*arguments),
    "stm.kernels.fused.degrees_of_freedom:fit_family",
    _get_family_variant,
    lambda *arguments: arguments,
    lambda actual, expected, *_: (actual.nu / expected.nu - 1).abs().max() / _NU_TOLERANCE,
)
