"""Calls that bypass the active `torch.func` transforms."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor


def call_outside_transforms[T](function: Callable[..., T], *tensors: Tensor) -> T:
    """Return `function(*tensors)` without gradients, on unwrapped tensors, safe for NumPy and caches."""
    results: list[T] = []
    _UnwrappedCall.apply(lambda *unwrapped: results.append(function(*unwrapped)), *tensors)
    return results[0]


class _UnwrappedCall(torch.autograd.Function):
    """`torch.func` unwraps the arguments of an autograd function, and is suspended in its `forward`."""

    @staticmethod
    def forward(function: Callable[..., None], *tensors: Tensor) -> Tensor:
        function(*tensors)
        return torch.zeros((), dtype=torch.bool, device="cpu")

    @staticmethod
    def setup_context(ctx: Any, inputs: tuple[Any, ...], output: Tensor) -> None:
        pass
