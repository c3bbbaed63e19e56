"""Proximal operators: `prox(x, step)` is a minimiser of step·f(u) + ½‖u − x‖² over u.

For a constraint, f is the indicator of a set and the operator is the projection, whatever the step.
"""

import math
from dataclasses import dataclass

import torch
from torch import Tensor

from stm.numerics.linalg import use_full_precision
from stm.numerics.transfers import cast_like
from stm.optim import arguments

__all__ = ["L0", "L1", "Ball", "Box", "NonNegative", "Orthogonal", "Simplex"]


@dataclass(frozen=True)
class NonNegative:
    """The constraint x ≥ 0."""

    def __call__(self, x: Tensor, step: Tensor | float) -> Tensor:
        return x.clamp(min=0)


@dataclass(frozen=True)
class Box:
    """The constraint `low` ≤ x ≤ `high`.

    Args:
        low: The lower bound of each entry.
        high: The upper bound of each entry.
    """

    low: float = -math.inf
    high: float = math.inf

    def __post_init__(self) -> None:
        if not self.low <= self.high:
            raise ValueError(f"Box needs low <= high, got low={self.low}, high={self.high}")

    def __call__(self, x: Tensor, step: Tensor | float) -> Tensor:
        return x.clamp(self.low, self.high)


@dataclass(frozen=True)
class Simplex:
    """The constraint x ≥ 0, Σx = 1.

    Args:
        dim: The axis of the sum.

    >>> Simplex()(torch.tensor([1.0, 0.5, -1.0]), 1.0)
    tensor([0.7500, 0.2500, 0.0000])
    """

    dim: int = -1

    def __call__(self, x: Tensor, step: Tensor | float) -> Tensor:
        # The projection ignores a common shift; removing it keeps the 1 below from being rounded away.
        x = x - x.amax(self.dim, keepdim=True)
        excess = x.sort(self.dim, descending=True).values.cumsum(self.dim) - 1
        support_sizes = torch.ones_like(x).cumsum(self.dim)
        return (x - (excess / support_sizes).amax(self.dim, keepdim=True)).clamp(min=0)


@dataclass(frozen=True)
class Ball:
    """The constraint ‖x‖₂ ≤ `radius`.

    Args:
        radius: The positive bound on the norm.
        dim: The axis of the constrained vectors. None constrains the whole tensor.
    """

    radius: float = 1.0
    dim: int | None = None

    def __post_init__(self) -> None:
        arguments.check_positive("radius", self.radius)

    def __call__(self, x: Tensor, step: Tensor | float) -> Tensor:
        length = torch.linalg.vector_norm(x, dim=self.dim, keepdim=True)
        return x / (length / self.radius).clamp(min=1)


@dataclass(frozen=True)
class L1:
    """The penalty `weight`·‖x‖₁ (soft thresholding).

    Args:
        weight: The non-negative factor on the norm.
        nonnegative: Whether to add the constraint x ≥ 0.

    >>> L1(2.0)(torch.tensor([3.0, 0.5, -2.0]), 0.5)
    tensor([ 2.,  0., -1.])
    """

    weight: float = 1.0
    nonnegative: bool = False

    def __post_init__(self) -> None:
        arguments.check_number("weight", self.weight)

    def __call__(self, x: Tensor, step: Tensor | float) -> Tensor:
        threshold = cast_like(torch.as_tensor(self.weight * step, dtype=x.dtype), x)
        shrunk = x - x.clamp(-threshold, threshold)
        return shrunk.clamp(min=0) if self.nonnegative else shrunk


@dataclass(frozen=True)
class L0:
    """The penalty `weight` times the number of non-zero entries (hard thresholding).

    Args:
        weight: The non-negative penalty for each non-zero entry.
    """

    weight: float = 1.0

    def __post_init__(self) -> None:
        arguments.check_number("weight", self.weight)

    def __call__(self, x: Tensor, step: Tensor | float) -> Tensor:
        return x.masked_fill(x.square() <= 2 * self.weight * step, 0)


@dataclass(frozen=True)
class Orthogonal:
    """The Stiefel constraint on the last two dimensions: XᵀX = I if X is tall, XXᵀ = I if it is wide."""

    def __call__(self, x: Tensor, step: Tensor | float) -> Tensor:
        if x.ndim < 2:
            raise ValueError(
                f"Orthogonal needs matrices, got shape {tuple(x.shape)}; put biases in another group"
            )
        left, _, right = torch.linalg.svd(x, full_matrices=False)
        with use_full_precision(x.device):
            return left @ right
