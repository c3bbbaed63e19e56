"""Seeded random numbers for simulations: scalars on the host, and tensors on the device."""

import math
from dataclasses import dataclass
from itertools import accumulate, pairwise
from random import Random

import torch
from torch import Tensor

from stm.numerics.transfers import cast_like, copy_to_device


class SeededRandom(Random):
    """A seeded generator of scalars and tensors. Tensors are drawn on a CUDA `device`, else on the CPU."""

    def __init__(self, seed: int, device: torch.device | None = None) -> None:
        super().__init__(seed)
        self.device = device if device is not None and device.type == "cuda" else torch.device("cpu")
        self.generator = torch.Generator(self.device).manual_seed(seed)

    def draw_bool(self, probability: float) -> bool:
        return self.random() < probability

    def draw_log_uniform(self, low: float, high: float) -> float:
        return low * (high / low) ** self.random()

    def draw_normal(self, like: Tensor) -> Tensor:
        return cast_like(torch.randn(like.shape, generator=self.generator, device=self.device), like)

    def draw_uniform(self, like: Tensor, low: float = 0.0, high: float = 1.0) -> Tensor:
        values = torch.empty(like.shape, dtype=torch.float32, device=self.device)
        return cast_like(values.uniform_(low, high, generator=self.generator), like)

    def draw_poisson(self, rate: Tensor) -> Tensor:
        return cast_like(torch.poisson(copy_to_device(rate, self.device), self.generator), rate)

    def draw_counts(self, weights: list[float], total: int) -> list[int]:
        """Return counts that sum to `total`, each within 1 of its expectation under `weights`.

        Unlike multinomial counts they give few distinct tensor shapes, each of which needs its own FFT plan.
        """
        cumulative, phase = list(accumulate(weights)), self.random()
        bounds = [int(total * (weight / cumulative[-1]) + phase) for weight in cumulative]
        return [stop - start for start, stop in pairwise([0, *bounds])]

    def create_sampler(self, images: Tensor) -> ParameterSampler:
        return ParameterSampler(self, images[(slice(None), *[slice(1)] * (images.ndim - 1))])


@dataclass(frozen=True)
class ParameterSampler:
    """Draws one parameter per image, with the shape (B, 1, ...), the dtype and the device of `like`."""

    rng: SeededRandom
    like: Tensor

    def uniform(self, low: float = 0.0, high: float = 1.0) -> Tensor:
        return self.rng.draw_uniform(self.like, low, high)

    def log_uniform(self, low: float, high: float) -> Tensor:
        return self.uniform(math.log(low), math.log(high)).exp()

    def normal(self, deviation: Tensor | float) -> Tensor:
        return deviation * self.rng.draw_normal(self.like)

    def bernoulli(self, probability: float) -> Tensor:
        return self.uniform() < probability
