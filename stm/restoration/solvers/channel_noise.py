"""Denoises colour images whose channels have white noise of different, known σ.

Scaling each channel to unit noise distorts the colours that the prior expects, which costs up to 7 dB. So the
scaling is treated as an operator, and inverted.
"""

from collections.abc import Callable
from dataclasses import dataclass, replace

import torch
from torch import Tensor

from stm.numerics.transfers import cast_like
from stm.operators import Operator
from stm.restoration.batching import group_indices, map_groups, select_images
from stm.restoration.channels import inspect_channels
from stm.restoration.measurement import Measurement
from stm.restoration.noise.model import Noise, build_white_noises

_MIN_SIGMA_RATIO = 1.25  # Of the largest to the smallest. Below it, inversion gains under 0.2 dB.
_MIN_RELATIVE_SIGMA = 0.01  # Keeps the weights positive if a channel is noiseless.


@dataclass(frozen=True, eq=False)
class _ChannelWeights(Operator):
    """Multiplies by `weights` (B, C, 1, ...), whose largest value in each image is 1."""

    weights: Tensor

    def A(self, x: Tensor) -> Tensor:
        return self.weights * x

    def A_adjoint(self, y: Tensor) -> Tensor:
        return self.weights * y

    def solve(self, y: Tensor, z: Tensor, rho: Tensor) -> Tensor:
        return z + self.weights * (y - self.A(z)) / (self.weights.square() + rho)

    def guess(self, y: Tensor) -> Tensor:
        return y / self.weights

    def norm(self, x_like: Tensor) -> float:
        return 1.0


def denoise_by_channel_noise(
    measurement: Measurement,
    denoise: Callable[[Measurement], Tensor],
    invert: Callable[[Measurement], Tensor],
) -> Tensor:
    """Apply `invert` to the colour images with given, unequal channel noise, and `denoise` to the others."""
    y, noises = measurement.y, measurement.noises
    if measurement.is_noise_estimated or not any(map(_has_unequal_white_noise, set(noises))):
        return denoise(measurement)

    def solve_group(is_weighted: bool, indices: list[int]) -> Tensor:
        group = replace(measurement, y=select_images(y, indices), noises=[noises[i] for i in indices])
        return _invert_weights(group, invert) if is_weighted else denoise(group)

    keys = [
        _has_unequal_white_noise(noise) and flags.has_distinct_channels and flags.has_shared_structure
        for noise, flags in zip(noises, measurement.get_image_flags() or inspect_channels(y), strict=True)
    ]
    return map_groups(solve_group, group_indices(keys, y))


def _has_unequal_white_noise(noise: Noise) -> bool:
    sigma = noise.sigma
    return (
        len(sigma) == 3
        and bool(sigma.max() > _MIN_SIGMA_RATIO * sigma.min())
        and replace(noise, sigma=sigma.max()).is_plain
    )


def _invert_weights(measurement: Measurement, invert: Callable[[Measurement], Tensor]) -> Tensor:
    """Weight the channels to the noise of the least noisy one, and invert. A noiseless one is unchanged."""
    y, sigmas = measurement.y, torch.stack([noise.sigma for noise in measurement.noises])
    shape = (len(y), -1, *[1] * (y.ndim - 2))
    is_noisy = cast_like(sigmas, y).view(shape) > 0
    sigmas = sigmas.maximum(_MIN_RELATIVE_SIGMA * sigmas.amax(1, keepdim=True))
    common_sigma = sigmas.amin(1, keepdim=True)
    operator = _ChannelWeights(cast_like(common_sigma / sigmas, y).view(shape))
    noises = build_white_noises(common_sigma[:, 0])
    return invert(replace(measurement, y=operator.A(y), operator=operator, noises=noises)).where(is_noisy, y)
