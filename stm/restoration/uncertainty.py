"""The posterior standard deviation of denoised pixels, from the denoiser's Jacobian.

For a posterior mean x̂(y) under Gaussian noise of covariance Σ, Cov[x | y] = JΣ with J = ∂x̂/∂y (Tweedie's
second-order formula). Its diagonal is estimated by finite differences along samples of the noise, so it needs
nothing from the denoiser but its output.
"""

from collections.abc import Callable
from dataclasses import replace

import torch
from torch import Tensor

from stm.restoration.channels import inspect_channels
from stm.restoration.measurement import Measurement, build_batch_mask
from stm.restoration.noise.equalising import blur_planes
from stm.restoration.noise.model import Noise
from stm.restoration.noise.simulation import simulate_noisy_images
from stm.restoration.noise.stabilising import add_quantisation_noise
from stm.restoration.progress import track_progress

# These were selected by the calibration and the likelihood of the errors on BSDS500.
_PROBE_COUNT = 8
_JACOBIAN_WINDOW_SIGMA = 5.0  # in pixels; the Jacobian's samples have either sign, and need more averaging
_RESPONSE_WINDOW_SIGMA = 1.0  # in pixels
_VARIANCE_PER_RESPONSE_ENERGY = 1.6  # the posterior variance over that of the noise which the denoiser passes
# Faint texture and coarse noise remain where the denoiser sees a flat region. In σ, these are the least
# deviation, and one that is added; the image's mean σ enters it, since a region may only look dark.
_MIN_RELATIVE_STD, _ADDED_RELATIVE_STD = 0.09, 0.055
_PROBE_SEED = 0x5EED_D1A6  # uncommon, since a probe must not equal noise that the caller simulated
_STEP_SIZE = 0.2  # in σ; above the rounding error of half-precision kernels, and within the linear range
# The lower bound of 1 − J. It limits a pixel's leave-one-out deviation to about 7 σ.
_MIN_SHRINKAGE = 0.02
_MIN_PHOTON_RATE = 0.01  # a pixel that is estimated as black still has some shot noise


@torch.no_grad()
def estimate_posterior_std(denoise: Callable[[Measurement], Tensor], measurement: Measurement) -> Tensor:
    """Return each pixel's posterior standard deviation, for a `measurement` of y = x + noise.

    `denoise` is called `_PROBE_COUNT` + 1 times. The probes are seeded, so the result is reproducible.
    """
    y, noises, steps = measurement.y, measurement.noises, track_progress(range(_PROBE_COUNT + 1))
    next(steps)
    x = denoise(measurement)
    sigma = torch.cat([_compute_noise_std(*pair) for pair in zip(x.split(1), noises, strict=True)])
    # Statistics are relative to each channel's largest σ, so that squares neither overflow nor underflow.
    tiny = torch.finfo(y.dtype).tiny
    unit = sigma.amax(tuple(range(2, y.ndim)), keepdim=True).clamp(min=tiny)
    sigma = sigma / unit

    image_flags = measurement.get_image_flags() or inspect_channels(y)
    has_equal_channels = build_batch_mask([flags.has_equal_channels for flags in image_flags], y)
    generator = torch.Generator().manual_seed(_PROBE_SEED)
    probe_energy, correlation, response_energy = (torch.zeros_like(y) for _ in range(3))
    for _ in steps:
        probe = torch.cat([_draw_probe(y[:1], noise, generator) for noise in noises])
        probe = probe[:, :1].where(has_equal_channels, probe)
        perturbed = y + _STEP_SIZE * unit * sigma * probe
        response = denoise(replace(measurement, y=perturbed, inspection=(perturbed, image_flags))) - x
        response = response / unit / _STEP_SIZE
        probe_energy.addcmul_(probe, probe)
        correlation.addcmul_(response, probe)
        response_energy.addcmul_(response, response)

    # One pixel's estimate of J is too noisy, so neighbours are pooled. They share the variance τ² of a pixel
    # given all the others, not J = τ² / (τ² + σ²), since σ may differ between them: τ² = Σ Jσ² / Σ (1 − J).
    shrinkage = (probe_energy - correlation / sigma).where(sigma > 0, 0)

    def pool_variances(variances: Tensor, window_sigma: float) -> Tensor:
        weight = blur_planes(shrinkage, window_sigma).clamp(min=_MIN_SHRINKAGE * _PROBE_COUNT)
        return blur_planes(variances, window_sigma).relu() / weight

    # The noise that the denoiser passes is a lower bound of its error. It also resolves finer structure than
    # the Jacobian's estimate, and their geometric mean is better calibrated than either.
    coarse = pool_variances(correlation * sigma, _JACOBIAN_WINDOW_SIGMA).maximum(
        pool_variances(response_energy, _JACOBIAN_WINDOW_SIGMA)
    )
    fine = _VARIANCE_PER_RESPONSE_ENERGY * pool_variances(response_energy, _RESPONSE_WINDOW_SIGMA)
    leave_one_out = coarse.sqrt() * fine.sqrt()
    posterior = leave_one_out * sigma**2 / (leave_one_out + sigma**2).clamp(min=tiny)
    posterior = posterior.maximum((_MIN_RELATIVE_STD * sigma) ** 2)
    rms_sigma = sigma.square().mean(tuple(range(2, y.ndim)), keepdim=True).sqrt()
    posterior = posterior + _ADDED_RELATIVE_STD**2 * sigma * rms_sigma
    is_replaced = y != measurement.original  # outliers, whose own value is not used
    std = leave_one_out.where(is_replaced, posterior).sqrt() * unit
    if measurement.blank is not None:  # 0 at a no-data value, and NaN at NaN
        std = (0 * measurement.original).abs().where(measurement.blank, std)
    return measurement.interleave_mosaics(std.to(measurement.original.dtype))


def _compute_noise_std(x: Tensor, noise: Noise) -> Tensor:
    """Return the standard deviation of `noise` at each pixel of the denoised image x (1, C, ...)."""
    if noise.is_plain:
        return noise.white_sigma(x).expand_as(x)
    _, gain, offset = noise.per_channel(x)
    min_variance = noise.variance((offset + _MIN_PHOTON_RATE * gain).expand_as(x))
    return add_quantisation_noise(noise.variance(x).maximum(min_variance).sqrt(), noise.quantisation)


def _draw_probe(like: Tensor, noise: Noise, generator: torch.Generator) -> Tensor:
    """Return Gaussian noise of variance one with the correlations of `noise`, in the shape of `like`."""
    unit_noise = Noise(1.0, spectrum=noise.spectrum, chroma=noise.chroma)
    return simulate_noisy_images(torch.zeros_like(like), unit_noise, generator)
