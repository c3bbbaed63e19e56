"""Deconvolution of photon counts: half-quadratic splitting with a Poisson data term.

Read noise is modelled as additional photons (the shifted Poisson model). The data step is the Richardson-Lucy
iteration with a quadratic penalty towards the last prior step. The prior step denoises the Anscombe transform
of the counts. The result is bounded below by the dark level.
"""

from dataclasses import dataclass

import torch
from torch import Tensor
from torch.nn.functional import avg_pool2d

from stm.numerics.transfers import cast_like
from stm.operators import Operator
from stm.restoration.measurement import Measurement
from stm.restoration.noise.model import Noise
from stm.restoration.noise.spectra import compute_equivalent_white_sigma
from stm.restoration.progress import track_progress
from stm.restoration.solvers.hqs import DenoiserFactory
from stm.restoration.solvers.schedules import SCHEDULES

_DATA_STEP_ITERATIONS, _MAX_MOMENTUM = 10, 0.85
_MIN_VARIANCE_RATIO = 1.5  # max / min noise variance in an image, below which the Gaussian data term is used
_MAX_READ_NOISE = 300  # in photons; larger values lose precision without changing the result
# Sparse objects cover too few pixels to show their shot noise, and Richardson-Lucy iterations hardly converge
# on them under a large shift. So without a gain the read noise falls to this, as the dark fraction rises.
_SPARSE_READ_NOISE, _DENSE_DARK_FRACTION, _SPARSE_DARK_FRACTION = 10, 0.75, 0.9
_ANSCOMBE_OFFSET = 3 / 8
_MIN_COUNT = 1e-3  # in photons; a multiplicative update cannot leave zero
_NEGATIVE_OFFSET_SIGMAS = 6  # a negative offset is the dark level only if a pixel is this many σ below zero
# Bright objects on a dark background: the median's largest position within the range, and the range in σ.
_MAX_DARK_MEDIAN, _MIN_DARK_FIELD_RANGE = 0.1, 50
_BACKGROUND_SIDE = 4  # of the blocks whose lowest mean is the dark level, about 1 σ below the background


def detect_poisson_images(measurement: Measurement) -> list[bool]:
    """Return for each image whether it takes the non-negative Poisson data step.

    That needs a non-negative operator, and Poisson noise or, if the noise was estimated, a dark background.
    There least squares rings below the dark level, and weak shot noise is too uncertain to decide by.
    """
    is_estimated = measurement.is_noise_estimated
    may_count = is_estimated or any(noise.gain.any() for noise in measurement.noises)
    if not (may_count and measurement.operator.spreads_light(measurement.y)):
        return [False] * len(measurement.noises)
    pairs = zip(measurement.whole.split(1), measurement.noises, strict=True)
    return torch.stack([_is_photon_image(*pair, is_estimated) for pair in pairs]).tolist()


def _is_photon_image(y: Tensor, noise: Noise, is_estimated: bool) -> Tensor:
    # JPEG or demosaiced data are not counts, and under a negative gain light lowers the values.
    if noise.quantisation or noise.chroma is not None or (noise.gain < 0).any():
        return y.new_zeros((), dtype=torch.bool)
    values, variances = y.detach().flatten(2), noise.variance(y.detach()).flatten(2)
    has_shot_noise = (variances.amax(2) > _MIN_VARIANCE_RATIO * variances.amin(2)).any()
    if not is_estimated:
        return has_shot_noise
    (low, high), sigma = values.aminmax(dim=2), variances.mean(2).sqrt()
    is_dark_field = (
        (_measure_dark_fraction(y) > 0.5) & (sigma > 0) & (high - low > _MIN_DARK_FIELD_RANGE * sigma)
    )
    return has_shot_noise | is_dark_field.all()


def _measure_dark_fraction(y: Tensor) -> Tensor:
    """Return the fraction (B, C) of each channel's pixels that are near its minimum."""
    values = y.detach().flatten(2)
    low, high = values.aminmax(dim=2, keepdim=True)
    return (values < low.lerp(high, _MAX_DARK_MEDIAN)).to(y.dtype).mean(2)


def deconvolve_poisson(measurement: Measurement, denoiser_factory: DenoiserFactory, quality: str) -> Tensor:
    y, operator, schedule = measurement.whole, measurement.operator, SCHEDULES["poisson"][quality]
    calibrations = [
        _compute_photon_calibration(*pair) for pair in zip(y.split(1), measurement.noises, strict=True)
    ]
    gain, zero, dark = (torch.cat(column) for column in zip(*calibrations, strict=True))
    counts, floor = ((y - zero) / gain).relu(), (dark - zero) / gain
    u = operator.guess(counts)
    throughput = operator.A(torch.ones_like(u)).amax()
    u, floor = u.maximum(floor) / throughput, floor / throughput
    likelihood = _PoissonLikelihood(operator, counts, operator.A_adjoint(torch.ones_like(y)).relu(), floor)

    unit_sigma = y.new_ones(len(y))
    denoise = denoiser_factory(_apply_anscombe(u), unit_sigma, False, 1 / measurement.sigma)
    denoiser_sigmas = schedule.compute_sigmas(unit_sigma / throughput.sqrt(), denoise.contrast)
    z = average = u
    for step, denoiser_sigma in enumerate(track_progress(denoiser_sigmas)):
        weight = (schedule.prior_weight / denoiser_sigma**2).view(-1, *[1] * (u.ndim - 1))
        u = likelihood.run_data_step(u, z, weight / (z + _ANSCOMBE_OFFSET))
        z = (denoise(_apply_anscombe(u), denoiser_sigma, step).square() / 4 - _ANSCOMBE_OFFSET).maximum(floor)
        average = z.lerp(average, schedule.averaging_decay if step else 0)
    return (average * gain + zero / throughput).maximum(dark / throughput)


def _apply_anscombe(counts: Tensor) -> Tensor:
    return 2 * (counts + _ANSCOMBE_OFFSET).sqrt()


def _compute_photon_calibration(y: Tensor, noise: Noise) -> tuple[Tensor, Tensor, Tensor]:
    """Return one image's per-channel gain, its value at zero shifted counts, and its dark level."""
    sigma, gain, offset = noise.per_channel(y)
    if (powers := noise.powers()) is not None:  # only low frequencies matter under a blur
        sigma_factor = cast_like(compute_equivalent_white_sigma(powers), y).view(-1, *[1] * (y.ndim - 2))
        sigma, gain = sigma * sigma_factor, gain * sigma_factor**2
    axes = tuple(range(2, y.ndim))
    minimum = y.detach().amin(axes, keepdim=True)
    # Counts are non-negative, so values far below zero imply a negative offset.
    dark = offset.where((offset >= 0) | (minimum < -_NEGATIVE_OFFSET_SIGMAS * sigma), 0)
    # Without a gain there is no offset. The darkest pixel would be several σ below the background.
    blocks = avg_pool2d(y.detach().flatten(1, -3), [min(_BACKGROUND_SIDE, side) for side in y.shape[-2:]])
    dark = dark.where(gain > 0, blocks.view(*y.shape[:2], -1).amin(2).view_as(minimum))
    dark_fraction = _measure_dark_fraction(y).view_as(minimum)
    sparsity = (dark_fraction - _DENSE_DARK_FRACTION) / (_SPARSE_DARK_FRACTION - _DENSE_DARK_FRACTION)
    read_noise = _MAX_READ_NOISE * (_SPARSE_READ_NOISE / _MAX_READ_NOISE) ** (
        sparsity.clamp(0, 1) * (gain == 0)
    )
    gain = gain.maximum(sigma / read_noise).clamp(min=torch.finfo(y.dtype).tiny ** 0.5)
    zero = offset.where(noise.per_channel(y)[1] > 0, minimum) - sigma**2 / gain
    return gain.expand_as(minimum), zero, dark


@dataclass(frozen=True)
class _PoissonLikelihood:
    operator: Operator
    counts: Tensor
    sensitivity: Tensor  # Aᵀ1
    floor: Tensor

    def run_data_step(self, u: Tensor, z: Tensor, weight: Tensor) -> Tensor:
        """Iterate from u towards the minimiser of Σ (Au − counts · log Au) + ½ Σ weight · (u − z)²."""
        linear_term, previous = self.sensitivity - weight * z, u
        for index in range(_DATA_STEP_ITERATIONS):
            # Extrapolate with momentum, and keep the result positive.
            momentum = min(index / (index + 2), _MAX_MOMENTUM)
            extrapolated = (u + momentum * (u - previous)).maximum(u / 2) + _MIN_COUNT
            ratios = self.counts / self.operator.A(extrapolated).clamp(min=_MIN_COUNT)
            expected_counts = extrapolated * self.operator.A_adjoint(ratios).relu()
            # The positive root of weight · u² + linear_term · u = expected_counts, without cancellation.
            root_sum = (linear_term**2 + 4 * weight * expected_counts + 1e-20).sqrt() + linear_term.abs()
            root = torch.where(linear_term > 0, 2 * expected_counts / root_sum, root_sum / (2 * weight))
            previous, u = u, root.maximum(self.floor)
        return u
