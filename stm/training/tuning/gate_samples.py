"""Batches of training inputs for a gate: noisy crops, and iterates of half-quadratic splitting (HQS)."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import torch
from torch import Tensor

from stm.numerics.transfers import cast_like, copy_to_device, get_cached_constant
from stm.restoration.measurement import Measurement
from stm.restoration.noise.features import get_band_windows
from stm.restoration.noise.spectra import SPECTRUM_SIZE, compute_dct_powers, to_opponent
from stm.restoration.noise.stabilising import Stabiliser
from stm.restoration.solvers.hqs import HQSSolver, StepDenoiser
from stm.training.simulation.degradations import Degradation, propagate_error
from stm.training.simulation.noise_simulators import ShotNoise, SimulatedSample
from stm.training.simulation.random_draws import SeededRandom
from stm.training.tuning.objectives import ERROR_FLOOR_FRACTION

_MIN_SIGMA = 1e-5  # keeps the stabiliser finite on a crop without noise
_MID_GREY = 0.3  # the brightness at which shot noise is reported to the gate
_MIN_ERROR_FLOOR = 1e-7  # bounds the loss of a crop without noise
_HQS_ERROR_FLOOR = 3e-5  # a PSNR of 45 dB
# The weight of the squared error of a crop's mean, at one photon or less at mid-grey. Such counts are
# skewed, and the per-pixel error alone trains a gate whose output is too dark.
_MEAN_ERROR_WEIGHT = 10.0
# Standard deviations of the log errors in the noise parameters and the contrast that the gate is given.
_SIGMA_LOG_ERROR, _GAIN_LOG_ERROR = 0.15, 0.07
_WHITE_CONTRAST_LOG_ERROR, _CONTRAST_LOG_ERROR, _HQS_CONTRAST_LOG_ERROR = 0.1, 0.4, 0.2
_OUTLIER_CONTRAST_LOG_ERROR, _OUTLIER_PROBABILITY = 0.8, 0.1


class DenoisingSamples(NamedTuple):
    """Noisy crops after variance stabilisation, with the noise parameters that an estimator would report."""

    noisy: Tensor  # in units of the noise's σ
    level: Tensor  # (B,), that σ relative to the contrast
    spectra: Tensor  # (B, C, SPECTRUM_SIZE, SPECTRUM_SIZE)
    error_floor: Tensor  # (B,), see `BatchLoss`
    clean: Tensor
    target: Tensor
    mean_weight: Tensor  # (B,)
    sigma: Tensor  # (B, 1), like the next two: the stabiliser's parameters
    gain: Tensor
    offset: Tensor
    table_means: Tensor  # (B, 1, nodes), like the next: `Stabiliser.tabulate_bias`
    table_biases: Tensor

    def compute_errors(self, denoised: Tensor) -> tuple[Tensor, Tensor]:
        """Return each crop's mean squared error, and the penalty on the error of its mean."""
        restored = Stabiliser(self.sigma, self.gain, self.offset).invert_transform(
            denoised, (self.table_means, self.table_biases)
        )
        residual = (restored - self.target).flatten(1)
        target_errors = residual.square().mean(1)
        errors = (restored.detach() - self.clean).flatten(1).square().mean(1)
        # The value of `errors` with the gradient of `target_errors`: the target's noise must not affect a
        # crop's weight in the logarithmic loss.
        return target_errors + (errors - target_errors).detach(), self.mean_weight * residual.mean(1).square()


class HQSSamples(NamedTuple):
    """The denoiser's inputs in deblurring, inpainting and upscaling, and the data step that follows it.

    Without these samples a gate preserves the iterates' artefacts. The error is measured after the data
    step, since measuring it before costs 0.3 dB in these tasks.
    """

    noisy: Tensor  # the first five fields are as in `DenoisingSamples`
    level: Tensor
    spectra: Tensor
    error_floor: Tensor
    clean: Tensor
    noise_error: Tensor  # the data step's error after a perfect denoiser
    mask: Tensor  # the last three are the arguments of `propagate_error`
    transfer: Tensor
    inverse_gram: Tensor

    def compute_errors(self, denoised: Tensor) -> tuple[Tensor, Tensor]:
        error = denoised * self.level.view(-1, 1, 1, 1) - self.clean
        residual = self.noise_error + propagate_error(error, self.mask, self.transfer, self.inverse_gram)
        return residual.square().mean((1, 2, 3)), torch.zeros_like(self.level)


def shuffle_samples[Samples: (DenoisingSamples, HQSSamples)](
    groups: Sequence[Samples], rng: SeededRandom
) -> Samples:
    """Return the concatenation of `groups`, in random order."""
    order = rng.draw_uniform(torch.cat([group.level for group in groups])).argsort()
    return type(groups[0])(*(torch.cat(parts)[order].contiguous() for parts in zip(*groups, strict=True)))


def create_denoising_samples(sample: SimulatedSample, rng: SeededRandom) -> DenoisingSamples:
    """Stabilise `sample.noisy` with noise parameters that have about the errors of `stm.estimate_noise`."""
    residual, draw = sample.noisy - sample.clean, rng.create_sampler(sample.clean)
    variance = residual.square().mean(tuple(range(1, residual.ndim)), keepdim=True)
    if sample.shot_noise is None:
        noise = ShotNoise(variance.sqrt() + _MIN_SIGMA, *[torch.zeros_like(variance)] * 2)
    else:
        sigma, gain, offset = sample.shot_noise
        noise = ShotNoise(
            sigma * draw.normal(_SIGMA_LOG_ERROR).exp() + _MIN_SIGMA,
            gain * draw.normal(_GAIN_LOG_ERROR).exp(),
            offset,
        )
    if sample.is_white is True:
        spectra = residual.new_ones(*residual.shape[:2], SPECTRUM_SIZE, SPECTRUM_SIZE)
    else:
        spectra = _estimate_spectra(
            residual / (noise.compute_variance(sample.clean) + noise.gain**2 / 8).sqrt(), rng
        )
        spectra = spectra if sample.is_white is False else spectra.masked_fill(sample.is_white, 1)
        power = spectra.mean((1, 2, 3), keepdim=True)
        noise, spectra = (
            ShotNoise(noise.sigma * power.sqrt(), noise.gain * power, noise.offset),
            spectra / power,
        )
    is_white_gaussian = sample.is_white is True and sample.shot_noise is None
    contrast_error = _WHITE_CONTRAST_LOG_ERROR if is_white_gaussian else _CONTRAST_LOG_ERROR
    log_error = draw.normal(_OUTLIER_CONTRAST_LOG_ERROR).where(
        draw.bernoulli(_OUTLIER_PROBABILITY), draw.normal(contrast_error)
    )
    sigma, gain, offset = (parameter.reshape(-1, 1) for parameter in noise)
    rows = slice(1 if sample.shot_noise is None else None)  # without shot noise all tables are equal
    table = Stabiliser(sigma[rows], gain[rows], offset[rows]).tabulate_bias()
    return DenoisingSamples(
        Stabiliser(sigma, gain, offset)(sample.noisy),
        (noise.compute_variance(_MID_GREY).sqrt() * log_error.exp()).flatten(),
        spectra,
        ERROR_FLOOR_FRACTION * variance.flatten() + _MIN_ERROR_FLOOR,
        sample.clean,
        sample.clean if sample.target is None else sample.target,
        _MEAN_ERROR_WEIGHT * (gain.flatten() / _MID_GREY).clamp(max=1),
        sigma,
        gain,
        offset,
        *(cast_like(column, sigma).expand(len(sigma), -1, -1) for column in table),
    )


def _estimate_spectra(noise: Tensor, rng: SeededRandom) -> Tensor:
    """Return the band-averaged power spectra of `noise`, with random estimation errors."""
    patches = (
        to_opponent(noise)
        .unfold(2, SPECTRUM_SIZE, SPECTRUM_SIZE // 2)
        .unfold(3, SPECTRUM_SIZE, SPECTRUM_SIZE // 2)
    )
    band_windows = get_cached_constant(get_band_windows, like=noise)
    log_band_powers = (
        compute_dct_powers(patches).mean((2, 3)).flatten(2) @ (band_windows.T / band_windows.sum(1)) + 1e-4
    ).log()
    draw, band_scales = (
        rng.create_sampler(log_band_powers),
        torch.linspace(1.5, 0.5, len(band_windows), device=noise.device),
    )
    errors = draw.uniform(0, 0.3) * rng.draw_normal(log_band_powers) * band_scales.to(
        log_band_powers
    ) + draw.normal(draw.uniform(0, 0.6))
    return ((log_band_powers + errors) @ band_windows).exp().unflatten(2, (SPECTRUM_SIZE, SPECTRUM_SIZE))


@dataclass(frozen=True)
class _SimulatedMeasurement(Measurement):
    """A measurement with white noise, whose `sigma` (B,) stays on the device instead of in `Noise`."""

    sigma: Tensor = field(kw_only=True)


def create_hqs_samples(
    clean: Tensor,
    degradation: Degradation,
    denoise: Callable[[Tensor, Tensor], Tensor],
    sample_count: int,
    rng: SeededRandom,
) -> HQSSamples:
    """Degrade each `clean` crop, run HQS on it, and return `sample_count` of all the crops' iterates.

    `denoise` takes crops in units of their σ, and that σ (B,).
    """

    def denoise_iterate(x: Tensor, level: Tensor, *_: Any) -> Tensor:
        unit = level.view(-1, 1, 1, 1)
        return denoise(x / unit, level) * unit

    operator, sigma, mask, transfer, gram_spectrum = degradation
    y, contrast = operator.A(clean), rng.create_sampler(clean).normal(_HQS_CONTRAST_LOG_ERROR).exp().flatten()
    y = y + sigma * rng.draw_normal(y)
    measurement = _SimulatedMeasurement(y, operator, None, [], y, sigma=sigma.flatten())
    solver = HQSSolver(measurement, lambda *_: StepDenoiser(denoise_iterate, contrast), "default")
    selected = rng.sample(range(solver.schedule.step_count * len(clean)), sample_count)
    iterates = [solver.x]
    for step in range(max(selected) // len(clean)):
        solver.run_iteration(step)
        iterates.append(solver.x)
    indices = copy_to_device(torch.tensor(selected, device="cpu"), clean.device)
    level = torch.cat(list(solver.plan.denoiser_sigmas))[indices]
    per_crop = (
        clean,
        solver.run_final_data_step(clean) - clean,
        mask,
        transfer,
        1 / (gram_spectrum + solver.plan.penalties[-1].view(-1, 1, 1, 1)),
    )
    crop_indices = indices % len(clean)
    return HQSSamples(
        torch.cat(iterates)[indices] / level.view(-1, 1, 1, 1),
        level,
        clean.new_ones(sample_count, clean.shape[1], SPECTRUM_SIZE, SPECTRUM_SIZE),
        torch.full_like(level, _HQS_ERROR_FLOOR),
        *(t.expand(len(clean), -1, -1, -1)[crop_indices] for t in per_crop),
    )
