"""Restores the local mean brightness after denoising at low photon counts.

The unbiased inverse of the variance-stabilising transform needs the mean of the transformed pixel. Below a
few photons that pixel's distribution is skewed, and a denoiser for Gaussian noise returns a value nearer to
its mode. The missing light is in the residual y − x, whose mean must be zero.
"""

import math
from collections.abc import Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import pad

from stm.kernels import is_fused
from stm.kernels.calls import replay_flat_call
from stm.numerics.transfers import cast_like
from stm.restoration.batching import map_distinct
from stm.restoration.noise.chunking import map_channels
from stm.restoration.noise.model import Noise
from stm.restoration.noise.significance import compute_local_mean, downsample, upsample
from stm.restoration.noise.stabilising import Stabiliser

# Counts are variances divided by gain², so they include the read noise.
_MAX_BIASED_COUNT = 20.0  # Above this the bias is negligible, and residuals would only add noise.
_BIAS_DECAY_COUNT = 2.0  # The bias in photons falls off above this count. Selected on simulated images.
_MIN_COUNT = 0.02  # Added to the variance, since x may be black where y has photons.
_EPSILON = 1e-8  # Keeps a quotient at 0 in regions that are excluded.
_GRID_LEVEL = 2  # Corrections are computed on a grid that is this many times halved.
# For each level of `compute_local_mean` on that grid (128 to 16 pixels wide), the number of standard
# deviations below which a residual is left as noise. Fine levels would add the most noise.
_MIN_Z_SCORES = {4: 0.0, 3: 0.5, 2: 1.25, 1: 1.5}
_PIXELS_PER_CELL = 2.25  # A triangular filter averages this many pixels for each one that it reduces by.


def restore_flux(x: Tensor, y: Tensor, noises: Sequence[Noise]) -> Tensor:
    """Return `x`, the denoised `y`, with the mean of y in the whole image and in each significant region."""
    stabiliser = Stabiliser.from_noises(noises)
    if not _is_count_limited(stabiliser.sigma, stabiliser.gain).any():
        return x
    powers = cast_like(torch.stack(map_distinct(_get_low_frequency_power, noises)), y)
    *parameters, clipping = stabiliser.copy_parameters(y.device if is_fused(y) else stabiliser.gain.device)
    correct = partial(replay_flat_call, _correct_flux) if is_fused(y) else _correct_flux
    return map_channels(lambda *arguments: correct(*arguments, clipping), x, y, powers, *parameters)


def _is_count_limited(sigma: Tensor, gain: Tensor) -> Tensor:
    return sigma < math.sqrt(_MAX_BIASED_COUNT) * gain.abs()


def _get_low_frequency_power(noise: Noise) -> Tensor:
    powers = noise.powers()
    return torch.ones((), device="cpu") if powers is None else powers[:, 0, 0].mean().float()


def _correct_flux(x: Tensor, y: Tensor, powers: Tensor, *parameters: Any) -> Tensor:
    """`powers` (B,) is the noise power at low frequencies. `parameters` are those of a `Stabiliser`."""
    stabiliser = Stabiliser(*parameters)
    spatial_axes = (..., *[None] * (x.ndim - 2))
    sigma, gain, offset = (cast_like(t, x)[spatial_axes] for t in parameters[:3])
    is_biased = _is_count_limited(sigma, gain)
    step = gain.where(is_biased, 1)
    # The correction is smooth, so it is computed at half resolution.
    coarse_x, coarse_y = _pool_planes(x), _pool_planes(y)
    count = (((coarse_x - offset) / step).relu() + (sigma / step).square()).clamp(max=_MAX_BIASED_COUNT)
    inclusion = (2 - 2 * count / _MAX_BIASED_COUNT).clamp(max=1) * is_biased
    residual = inclusion * (coarse_y - stabiliser.add_clipping_bias(coarse_x)) / step
    variance = inclusion * (count + _MIN_COUNT) * powers[:, None][spatial_axes]
    bias_shape = inclusion / (count + _BIAS_DECAY_COUNT)
    correction = bias_shape * _fit_smooth_factor(residual, bias_shape, variance)
    # Rates cannot be negative. The final scaling makes the total flux exact despite this bound.
    rate, axes = ((x - offset) / step).relu(), tuple(range(2, x.ndim))
    correction = upsample(correction.reshape(-1, 1, *correction.shape[-2:]), x).view(x.shape).maximum(-rate)
    light = (rate + correction) * (1 - rate / _MAX_BIASED_COUNT).relu() * is_biased
    surplus = correction.mean(axes, keepdim=True) - residual.mean(axes, keepdim=True)
    scale = (surplus / (light.mean(axes, keepdim=True) + _EPSILON)).clamp(-1, 1)
    return stabiliser.clamp_to_limits(x.addcmul(step, correction.addcmul(scale, light, value=-1)))


def _pool_planes(x: Tensor) -> Tensor:
    """Return the means of 2 × 2 blocks. An odd side repeats its last pixel."""
    planes = x.reshape(-1, *x.shape[-2:])
    if x.shape[-1] % 2 or x.shape[-2] % 2:
        planes = pad(planes, (0, x.shape[-1] % 2, 0, x.shape[-2] % 2), mode="replicate")
    rows = planes[:, ::2] + planes[:, 1::2]
    return ((rows[..., ::2] + rows[..., 1::2]) / 4).unflatten(0, x.shape[:-2])


def _fit_smooth_factor(residual: Tensor, bias_shape: Tensor, variance: Tensor) -> Tensor:
    """Return a smooth factor whose product with `bias_shape` has the local means of `residual`.

    It is refined from coarse to fine, wherever the remaining residual is significant given its `variance`.
    The arguments are at half resolution, but `variance` is that of one full-resolution pixel.
    """
    planes = [t.reshape(-1, 1, *residual.shape[-2:]) for t in (residual, bias_shape, variance)]
    residuals, weights, variances = (downsample(t, _GRID_LEVEL - 1) for t in planes)

    def fit_constant(values: Tensor) -> Tensor:
        rows, row_weights = (t.reshape(*residual.shape[:2], -1) for t in (values, weights))
        constants = rows.mean(2, keepdim=True) / (row_weights.mean(2, keepdim=True) + _EPSILON)
        return constants.expand_as(rows).reshape(values.shape)

    factor = fit_constant(residuals)
    for level, z_score in _MIN_Z_SCORES.items():
        local_residuals, local_weights, local_variances = (
            compute_local_mean(t, level) for t in (residuals - factor * weights, weights, variances)
        )
        threshold = z_score**2 * local_variances / (_PIXELS_PER_CELL * 4 ** (level + _GRID_LEVEL))
        shrinkage = (1 - threshold / (local_residuals.square() + _EPSILON**2)).relu()
        factor = factor + shrinkage * local_residuals / (local_weights + _EPSILON)
    return upsample(factor + fit_constant(residuals - factor * weights), residual).view(residual.shape)
