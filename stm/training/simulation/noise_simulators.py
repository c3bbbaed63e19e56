"""Simulated cameras, microscopes and scanners. Each image of a batch gets its own random parameters.

Scenes are (B, C, H, W), from 0 for black to 1 for white. No simulator synchronises with a CUDA device.
The ranges of the draws define the training distribution of the bundled gates and noise networks. The order
of the draws determines a seed's samples, and so the steps that follow a checkpoint.
"""

import math
from collections.abc import Callable
from typing import NamedTuple

import torch
from torch import Tensor

from stm.restoration.noise.spectra import from_opponent, to_opponent
from stm.training.simulation.image_filters import blur_images, zoom_images
from stm.training.simulation.jpeg import simulate_jpeg
from stm.training.simulation.random_draws import SeededRandom

_IMAGE_AXES = 1, 2, 3
_MAX_JPEG_QUALITY, _MODAL_JPEG_QUALITY = 99, 92


class ShotNoise(NamedTuple):
    """The variance at brightness x is sigma² + gain · max(x − offset, 0). Each field is (B, 1, 1, 1)."""

    sigma: Tensor
    gain: Tensor
    offset: Tensor

    def compute_variance(self, x: Tensor | float) -> Tensor:
        return self.sigma**2 + self.gain * (x - self.offset).relu()


class SimulatedSample(NamedTuple):
    """A batch of clean images, their noisy versions, and the known properties of the noise."""

    clean: Tensor
    noisy: Tensor
    shot_noise: ShotNoise | None = None  # None if the variance is not modelled as signal-dependent
    is_white: Tensor | bool = False  # independent across pixels and channels; per image, or for the batch
    target: Tensor | None = None  # the regression target, if `clean` is only an estimate


NoiseSimulator = Callable[[Tensor, SeededRandom], SimulatedSample]


def simulate_white_noise(
    scene: Tensor, rng: SeededRandom, min_sigma: float = 1.5, max_sigma: float = 75
) -> SimulatedSample:
    """Add white Gaussian noise. The σ bounds are in 8-bit grey levels, and `scene` may be a volume."""
    sigma = rng.create_sampler(scene).uniform(math.sqrt(min_sigma), math.sqrt(max_sigma)) ** 2 / 255
    return SimulatedSample(scene, scene.addcmul(sigma, rng.draw_normal(scene)), is_white=True)


def simulate_scanner(scene: Tensor, rng: SeededRandom) -> SimulatedSample:
    """Add stationary noise with a random spectrum, as in tomography, resampling or line sensors."""
    draw = rng.create_sampler(scene)
    scene = simulate_lens_blur(scene, rng).where(draw.bernoulli(0.5), scene)
    rows, columns = (torch.fft.fftfreq(n, dtype=scene.dtype, device=scene.device) for n in scene.shape[2:])
    stretch = draw.log_uniform(0.4, 2.5).where(draw.bernoulli(0.25), 1)
    radius = torch.hypot(rows[:, None] * stretch, columns / stretch)
    envelope = torch.exp(-((2 * math.pi * draw.log_uniform(0.3, 2.0) * radius) ** 2))
    ramp_filter = (radius + draw.log_uniform(0.003, 0.1)) ** draw.uniform(0.5, 2)
    power_law = (radius + 0.02) ** -draw.uniform(0.3, 2)
    power = (envelope * ramp_filter).where(
        draw.bernoulli(0.4), power_law.where(draw.bernoulli(0.3), envelope)
    )
    power = power / power.mean(_IMAGE_AXES, True) + draw.bernoulli(0.6) * draw.log_uniform(0.003, 2)
    response = (power / power.mean(_IMAGE_AXES, True))[..., : len(columns) // 2 + 1].sqrt()
    noise = torch.fft.irfft2(torch.fft.rfft2(rng.draw_normal(scene)) * response, scene.shape[2:])
    stripes = rng.draw_normal(scene[:, :, :1]).where(draw.bernoulli(0.5), rng.draw_normal(scene[..., :1]))
    noise = noise + draw.bernoulli(0.08) * draw.uniform(0.2, 0.8) * stripes
    if scene.shape[1] == 3:
        luma = noise.mean(1, keepdim=True)
        noise = luma + draw.log_uniform(0.1, 1.5).where(draw.bernoulli(0.6), 1) * (noise - luma)
    return SimulatedSample(scene, scene + draw.log_uniform(2, 40) / 255 * noise)


def simulate_microscope(scene: Tensor, rng: SeededRandom) -> SimulatedSample:
    """Apply shot noise, amplifier noise, read noise and quantisation, usually to a dark, blurred scene."""
    draw = rng.create_sampler(scene)
    scene = simulate_lens_blur(simulate_fluorescence(scene, rng), rng, min_width=0.5).where(
        draw.bernoulli(0.75), scene
    )
    gain, pedestal = 1 / draw.log_uniform(3, 1500), draw.bernoulli(0.5) * draw.log_uniform(0.003, 0.2)
    clean = scene.relu() + draw.bernoulli(0.6) * draw.log_uniform(0.002, 0.2)
    excess = draw.bernoulli(0.4) * draw.uniform(0.1, 0.8)  # a photomultiplier's excess noise
    counts = rng.draw_poisson(clean * ((1 + excess) / gain))
    pulses = (counts + (excess * counts).sqrt() * rng.draw_normal(counts)).relu()
    sigma = draw.bernoulli(0.8) * (gain * draw.log_uniform(0.1, 6)).clamp(max=0.15)
    noise = pulses * (gain / (1 + excess)) - clean + sigma * rng.draw_normal(clean)
    # A colour mosaic, or an amplifier too slow for the scan, correlates the noise.
    is_white, width = draw.bernoulli(0.6), draw.uniform(0.35, 1.0)
    correlated = blur_images(noise, width, width * draw.bernoulli(2 / 3)).lerp(noise, draw.uniform(0, 0.3))
    correlated = noise.where(is_white, correlated)
    attenuation = (_compute_rms(correlated) + 1e-9) / (_compute_rms(noise) + 1e-9)
    noisy, gain, sigma = clean + pedestal + correlated, gain * attenuation**2, sigma * attenuation
    mean_deviation = (sigma**2 + gain * clean.mean(_IMAGE_AXES, True)).sqrt()
    is_quantised, step = draw.bernoulli(0.5), (draw.log_uniform(1, 4) / 255).minimum(mean_deviation + 1e-6)
    noisy = ((noisy.relu() / step).round() * step).where(is_quantised, noisy)
    sigma = torch.hypot(sigma, is_quantised * step / math.sqrt(12))
    return SimulatedSample(clean + pedestal, noisy, ShotNoise(sigma, gain, pedestal), is_white)


def simulate_low_counts(scene: Tensor, rng: SeededRandom) -> SimulatedSample:
    """Apply Poisson noise with 0.15 to 6 photons at white. Some scenes get a reduced contrast."""
    draw = rng.create_sampler(scene)
    gain, contrast = 1 / draw.log_uniform(0.15, 6), draw.uniform().where(draw.bernoulli(0.3), 1)
    clean = contrast * scene.relu() + (1 - contrast) / 2 + draw.log_uniform(0.005, 0.3)
    zero = torch.zeros_like(gain)
    return SimulatedSample(
        clean, gain * rng.draw_poisson(clean / gain), ShotNoise(zero, gain, zero), is_white=True
    )


def simulate_camera(scene: Tensor, rng: SeededRandom) -> SimulatedSample:
    """Apply lens blur, Bayer sensor noise, a tone curve, noise reduction, sharpening and JPEG coding."""
    draw = rng.create_sampler(scene)
    clean = simulate_lens_blur(scene, rng, min_width=0.25).clamp(0, 1) ** draw.log_uniform(
        0.7, 1.6
    ) * draw.uniform(0.5, 1)
    # Shot and read noise, times the slope of the tone curve.
    linear = (clean + draw.uniform(0.05, 0.25)) ** 2.2
    slope = linear ** -draw.uniform(0.45, 0.8) * (1.02 - clean) ** draw.uniform(0, 0.6)
    toe = (clean / draw.log_uniform(0.01, 0.15) + 0.3).clamp(max=1)
    deviation = (linear + draw.log_uniform(0.001, 0.1)).sqrt().expand(-1, 3, -1, -1)
    noise, chroma = to_opponent(simulate_demosaiced_noise(deviation, rng) * (slope * toe)).tensor_split(
        [1], 1
    )
    noise = _reduce_luma_noise(noise, clean, rng).where(draw.bernoulli(0.6), noise)
    sharpening = draw.bernoulli(0.6) * draw.uniform(0.2, 1.5)
    noise = noise + sharpening * (noise - blur_images(noise, draw.uniform(0.7, 1.5)))
    if clean.shape[1] == 3:
        retained = draw.log_uniform(0.01, 0.4).where(draw.bernoulli(0.75), 1)
        chroma = blur_images(chroma, draw.log_uniform(0.7, 5)).lerp(chroma, retained)
        noise = from_opponent(torch.cat([noise, chroma * draw.uniform(1, 2)], 1))  # the colour matrix's gain
    noisy = clean + noise * (draw.log_uniform(1.5, 20) / 255 / _compute_rms(noise))
    rounded = (255 * noisy.clamp(0, 1)).round() / 255
    return SimulatedSample(clean, _compress_randomly(noisy, rng, 70).where(draw.bernoulli(0.75), rounded))


def simulate_jpeg_file(scene: Tensor, rng: SeededRandom) -> SimulatedSample:
    """Apply JPEG coding, after white noise in 60% of the images."""
    draw = rng.create_sampler(scene)
    clean = simulate_lens_blur(scene, rng).where(draw.bernoulli(0.4), scene).clamp(0, 1)
    sigma = draw.bernoulli(0.6) * draw.log_uniform(2, 25) / 255
    return SimulatedSample(clean, _compress_randomly(clean + sigma * rng.draw_normal(clean), rng, 30))


def simulate_lens_blur(scene: Tensor, rng: SeededRandom, min_width: float = 0.0) -> Tensor:
    """Enlarge 60% of the images, then blur each with a Gaussian wider than `min_width` pixels."""
    draw = rng.create_sampler(scene)
    enlarged = zoom_images(scene, draw.log_uniform(1.1, 3).where(draw.bernoulli(0.6), 1))
    return blur_images(enlarged, min_width + draw.log_uniform(0.1, 1.3))


def _compute_rms(x: Tensor) -> Tensor:
    return x.square().mean(_IMAGE_AXES, True).sqrt()


def _compress_randomly(x: Tensor, rng: SeededRandom, min_quality: int) -> Tensor:
    """Apply JPEG coding with a triangularly distributed quality, and 4:4:4, 4:2:2 or 4:2:0 subsampling."""
    draw = rng.create_sampler(x)
    peak = (_MODAL_JPEG_QUALITY - min_quality) / (_MAX_JPEG_QUALITY - min_quality)
    first, second, subsampling = draw.uniform(), draw.uniform(), draw.uniform(0, 3)
    fraction = first.minimum(second).lerp(first.maximum(second), peak)
    quality = (min_quality + (_MAX_JPEG_QUALITY - min_quality) * fraction).round()
    return simulate_jpeg(x, quality, subsampling > 1, subsampling > 2)


def _reduce_luma_noise(noise: Tensor, clean: Tensor, rng: SeededRandom) -> Tensor:
    """Attenuate the high frequencies of `noise`, except at the edges of `clean` and in large outliers."""
    draw = rng.create_sampler(noise)
    detail = noise - blur_images(noise, draw.log_uniform(0.5, 1.6))
    activity = blur_images((clean - blur_images(clean, 1.0)).square().mean(1, True), 1.5).sqrt()
    retained = (draw.bernoulli(0.6) * activity / (activity + 0.02) + draw.log_uniform(0.05, 0.7)).clamp(max=1)
    threshold = 2.5 * _compute_rms(detail)
    return noise - (1 - retained) * detail.clamp(-threshold, threshold)


def simulate_fluorescence(scene: Tensor, rng: SeededRandom) -> Tensor:
    """Keep only the brightest regions of `scene`, or its ridges and spots, on a black background."""
    draw = rng.create_sampler(scene)
    ridges = (scene - blur_images(scene, draw.log_uniform(1, 5))).relu()
    ridges = ridges / (ridges.amax(_IMAGE_AXES, True) + 0.02) + draw.uniform(0, 0.3) * scene
    scene = ridges.where(draw.bernoulli(0.4), scene)
    samples = scene[..., ::4, ::4].flatten(1)
    median = samples.sort().values[:, samples.shape[1] // 2, None, None, None]
    scene = (scene - draw.uniform() * median).relu() ** draw.uniform(1, 2)
    return scene / (scene.amax(_IMAGE_AXES, True) + 0.05)


def simulate_demosaiced_noise(deviation: Tensor, rng: SeededRandom) -> Tensor:
    """Draw noise on a Bayer mosaic, amplify red and blue, and interpolate their differences from green."""
    draw = rng.create_sampler(deviation)
    channels, rows, columns = (torch.arange(n, device=deviation.device) for n in deviation.shape[1:])
    sites = (rows[:, None] % 2 + columns % 2 == channels[None, :, None, None]).to(deviation)
    balance = torch.cat([draw.uniform(1, 1.7), torch.ones_like(draw.like), draw.uniform(1, 1.7)], 1)
    raw = deviation * (balance * sites) * rng.draw_normal(deviation[:, :1])

    def interpolate_sites(values: Tensor, mask: Tensor) -> Tensor:
        return values.where(mask > 0, blur_images(values, 0.6) / blur_images(mask, 0.6).clamp(min=1e-6))

    green = interpolate_sites(raw[:, 1:2], sites[:, 1:2]) * draw.bernoulli(0.75)
    return green + interpolate_sites(raw - green * sites, sites)
