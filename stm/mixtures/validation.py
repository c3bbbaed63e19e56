"""Validation and conversion of mixture parameters that a user supplies."""

from typing import Any

import torch
from torch import Tensor

from stm.data import tables
from stm.mixtures.mixture import Mixture
from stm.numerics.families import NU_FLOOR
from stm.numerics.linalg import get_widest_float_dtype
from stm.numerics.transfers import copy_to_device


def convert_to_widest(values: Any, like: Tensor) -> Tensor:
    """Return `values` in the widest dtype on `like.device`."""
    return copy_to_device(_convert_on_host(values), like.device, get_widest_float_dtype(like.device))


def convert_parameter(name: str, values: Any, like: Tensor) -> Tensor:
    """Return `convert_to_widest(values, like)`. Raise ValueError unless the argument `name` is finite."""
    tensor = _convert_on_host(values)
    if count := int((~tensor.isfinite()).sum()):
        raise ValueError(f"{name} contains NaN or infinity in {count} of {tensor.numel()} entries")
    return convert_to_widest(tensor, like)


def _convert_on_host(values: Any) -> Tensor:
    if isinstance(values, Tensor):
        values = values.cpu()  # the device may lack float64
    elif hasattr(values, "__array__"):  # a copy, since it may be read-only or have negative strides
        values = tables.as_array(values).copy()
    return torch.as_tensor(values, dtype=torch.float64, device="cpu")


def build_checked_mixture(weights: Any, means: Any, scatter: Any, nu: Any, like: Tensor) -> Mixture:
    """Validate the arguments of `MixtureModel.from_parameters`, and return their mixture on `like.device`."""
    weights = convert_parameter("weights", weights, like)
    means = convert_parameter("means", means, like)
    scatter = convert_parameter("scatter", scatter, like)
    if (
        means.ndim < 2
        or weights.shape != means.shape[:-1]
        or scatter.shape != (*means.shape, means.shape[-1])
    ):
        shapes = ", ".join(str(tuple(t.shape)) for t in (weights, means, scatter))
        raise ValueError(f"expected weights (K,), means (K, d) and scatter (K, d, d), got {shapes}")
    if (weights < 0).any() or not weights.any(-1).all():
        raise ValueError(f"weights must be non-negative and not all zero, got {weights.numpy(force=True)}")
    if indices := torch.linalg.cholesky_ex(scatter).info.nonzero().tolist():
        raise ValueError(f"every scatter matrix must be positive definite, but scatter{indices[0]} is not")
    if nu is not None:
        nu = convert_parameter("nu", nu, like).expand_as(weights)
        if (nu <= NU_FLOOR).any():
            raise ValueError(f"nu must be above {NU_FLOOR}, got {nu.min().item():g}")
    is_zero = weights == 0  # the gradient of log 0 would be NaN
    log_weights = (weights / weights.sum(-1, keepdim=True)).masked_fill(is_zero, 1).log()
    return Mixture.from_dense(log_weights.masked_fill(is_zero, -torch.inf), means, scatter, nu)
