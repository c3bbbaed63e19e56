"""Denoises a time-lapse: each frame is averaged with its neighbours where they agree, then denoised.

The frame-by-frame result is the pilot estimate. It gives the noise variance of each pixel and the correlation
of the noise between frames, and it is the result wherever averaging does not reduce the noise.
"""

import math
from collections.abc import Sequence
from dataclasses import replace
from functools import partial
from typing import NamedTuple

import torch
from torch import Tensor

from stm.numerics.linalg import use_full_precision
from stm.operators import Identity
from stm.restoration.batching import select_images
from stm.restoration.measurement import Measurement
from stm.restoration.noise.model import Noise
from stm.restoration.noise.significance import compute_agreement, compute_local_mean
from stm.restoration.noise.stabilising import Stabiliser, add_quantisation_noise
from stm.restoration.progress import track_progress
from stm.restoration.restorer import Restorer
from stm.restoration.uncertainty import estimate_posterior_std

WINDOW_LENGTH = 16  # The maximum number of frames in one average. It bounds time and memory per frame.
_MIN_RELATIVE_VARIANCE = 0.01  # Of a frame's mean variance; shot noise is 0 where the pilot is black.
_MIN_INDEPENDENT_FRACTION = 0.01  # Of the variance; keeps the differences of duplicate frames finite.
# Pixels whose pilot has more local variance than this, in noise variances, hardly count in the correlation.
_FLAT_VARIANCE = 0.005
_DETAIL_LEVEL, _POOLING_LEVEL = 2, 3  # Arguments of `compute_local_mean`.
# Averaging removes at most this multiple of the measured variance between frames, which has sampling error.
_REMOVED_VARIANCE_TOLERANCE = 1.4
# The result goes from the pilot to the denoised average as the remaining variance falls over this range.
_MAX_VARIANCE_FRACTION, _FULL_BLEND_VARIANCE_FRACTION = 0.9, 0.4

# The thresholds of `compute_agreement`, against one frame and against the average. Selected on simulations.
_PAIR_Z_SCORE, _AVERAGE_Z_SCORE = 3.5, 3.0
# A frame's weight rises from 0 to 1 over this range of its agreement in the neighbourhood. Isolated agreement
# between unlike frames is a coincidence.
_NEIGHBOURHOOD_AGREEMENT_RANGE = (0.5, 0.9)
# The scale of the robust loss at each iteration, in noise variances. The last is about a pilot's error.
_BRIGHTNESS_LOSS_SCALES = (30.0, 3.0, 0.5, 0.2)
_MAX_BRIGHTNESS_SLOPE = 2 / 3  # Limits the gain between two frames to a factor of 2.


class _Frame(NamedTuple):
    """One frame or a stack of them. Each tensor is (T, C, D, H, W), with D = 1 for images."""

    y: Tensor
    pilot: Tensor
    variance: Tensor


def denoise_time_lapse(restorer: Restorer, measurement: Measurement) -> Tensor:
    """Return `restorer.restore(measurement)`, improved by treating the batch axis as time.

    Raises:
        ValueError: If the operator of `measurement` is not the identity.
    """
    return measurement.result(_solve(restorer, measurement))


def estimate_time_lapse_std(restorer: Restorer, measurement: Measurement) -> Tensor:
    """Return the posterior standard deviation of `denoise_time_lapse`, like `Restorer.estimate_std`."""
    restorer.check_posterior_mean()
    return estimate_posterior_std(partial(_solve, replace(restorer, quality="default")), measurement)


def _solve(restorer: Restorer, measurement: Measurement) -> Tensor:
    if measurement.operator != Identity():
        raise ValueError(f"a time-lapse needs the operator Identity(), got {measurement.operator!r}")
    y, noises, outliers = measurement.y, measurement.noises, measurement.outliers
    indices = [index for index, noise in enumerate(noises) if not noise.is_silent]
    if len(indices) < 2:
        return restorer.restore(Measurement(y, Identity(), None, noises, y, outliers=outliers))
    result = y.clone()
    frames: dict[int, _Frame] = {}
    for position, index in track_progress(enumerate(indices)):
        start = max(min(position - WINDOW_LENGTH // 2, len(indices) - WINDOW_LENGTH), 0)
        window = indices[start : start + WINDOW_LENGTH]
        stages = track_progress(range(2))
        next(stages)
        frames = {
            i: frames.get(i)
            or _prepare_frame(restorer, y[i : i + 1], noises[i], select_images(outliers, [i]))
            for i in track_progress(window)
        }
        for _ in stages:
            frame = _denoise_frame(restorer, list(frames.values()), position - start, noises[index], y.ndim)
            result[index] = frame[0]
    return result


def _denoise_image(restorer: Restorer, y: Tensor, noise: Noise, outliers: Tensor | None = None) -> Tensor:
    return restorer.restore(Measurement(y, Identity(), None, [noise], y, outliers=outliers))


def _prepare_frame(restorer: Restorer, y: Tensor, noise: Noise, outliers: Tensor | None) -> _Frame:
    pilot = _denoise_image(restorer, y, noise, outliers)
    y = y if outliers is None else pilot.where(outliers, y)  # The pilot is better than the interpolation.
    with torch.no_grad():
        variance = replace(noise, sigma=add_quantisation_noise(noise.sigma, noise.quantisation)).variance(
            pilot
        )
        floor = _MIN_RELATIVE_VARIANCE * variance.mean(tuple(range(2, y.ndim)), keepdim=True)
        variance = variance.maximum(floor).clamp(min=math.sqrt(torch.finfo(y.dtype).tiny))
    return _Frame(*(t if y.ndim == 5 else t[:, :, None] for t in (y, pilot, variance)))


def _denoise_frame(
    restorer: Restorer, frames: Sequence[_Frame], target: int, noise: Noise, ndim: int
) -> Tensor:
    """Return the estimate of `frames[target]`, which has `noise`, with `ndim` axes."""
    slices = []
    for depth in range(frames[0].y.shape[2]):
        stack = _Frame(*(torch.cat([t[:, :, depth] for t in field]) for field in zip(*frames, strict=True)))
        stack = _match_brightness(stack, target)
        with torch.no_grad(), use_full_precision(stack.y.device):
            weights, fraction, agreement = _compute_weights(stack, target, noise)
        slices.append(((weights * stack.y).sum(0, keepdim=True), fraction, agreement))
    average, fraction, agreement = (torch.stack(field, 2) for field in zip(*slices, strict=True))
    pilot = frames[target].pilot
    if ndim == 4:
        average, fraction, agreement, pilot = (t[:, :, 0] for t in (average, fraction, agreement, pilot))
    blend = (_MAX_VARIANCE_FRACTION - fraction) / (_MAX_VARIANCE_FRACTION - _FULL_BLEND_VARIANCE_FRACTION)
    blend = blend.clamp(0, 1) * agreement
    typical_fraction = (blend.sum() / (blend / fraction).sum()).item()
    if math.isnan(typical_fraction):  # `blend` is zero everywhere.
        return pilot
    # Where fewer frames agree, shrink the average towards the pilot, so that its noise level is uniform.
    stabiliser = Stabiliser.from_noises([noise])
    average = stabiliser.add_clipping_bias(pilot).lerp(
        average, (typical_fraction / fraction).clamp(max=1).sqrt()
    )
    average_noise = replace(
        noise.unbounded(),
        sigma=noise.sigma * math.sqrt(typical_fraction),
        gain=noise.gain * typical_fraction,
        quantisation=noise.quantisation * math.sqrt(typical_fraction),
    )
    return pilot.lerp(
        stabiliser.remove_clipping_bias(_denoise_image(restorer, average, average_noise)), blend
    )


def _compute_weights(stack: _Frame, target: int, noise: Noise) -> tuple[Tensor, Tensor, Tensor]:
    """Weight the planes (T, C, H, W) of `stack` for an average that estimates the plane `target`.

    Returns:
        The weights, which sum to one over T; the average's noise variance as a fraction of the target's; and
        the `compute_agreement` of the average with the target.
    """
    y, pilot, variance = stack
    selected = slice(target, target + 1)
    deviation = variance.sqrt()
    residuals = (y - pilot) / deviation
    residuals = residuals - compute_local_mean(residuals, _DETAIL_LEVEL)
    correlation = _estimate_correlation(residuals, pilot[selected], variance[selected])
    independence = (1 - correlation[target]).clamp(_MIN_INDEPENDENT_FRACTION, 1)[:, None, None, None]
    squared_gain = noise.per_channel(y)[1].square()

    pair_variance = variance + variance[selected]
    scores = (y - y[selected]) * (independence * pair_variance).rsqrt()
    weights = compute_agreement(scores, squared_gain / pair_variance, noise, _PAIR_Z_SCORE)
    low, high = _NEIGHBOURHOOD_AGREEMENT_RANGE
    weights = weights * ((compute_local_mean(weights, _POOLING_LEVEL + 1) - low) / (high - low)).clamp(0, 1)
    weights = weights * (variance[selected] / variance).mean((1, 2, 3), keepdim=True)
    weights = weights / weights.sum(0)

    scaled_weights = weights * deviation / deviation[selected]
    covariances = torch.einsum("st,tchw->schw", correlation, scaled_weights)
    fraction = (scaled_weights * covariances).sum(0, keepdim=True)
    fraction = fraction.maximum(scaled_weights.square().sum(0, keepdim=True))
    # Against the average, the test is more sensitive than against one frame.
    difference = y[selected] - (weights * y).sum(0, keepdim=True)
    difference_fraction = (1 + fraction - 2 * covariances[selected]).clamp(min=_MIN_INDEPENDENT_FRACTION)
    scores = difference * (difference_fraction * variance[selected]).rsqrt()
    agreement = compute_agreement(scores, squared_gain / variance[selected], noise, _AVERAGE_Z_SCORE)

    # Noise may repeat in only a part of the frame, as in the blocks that a video codec copies.
    energies = [
        (weights * t.square()).sum(0, keepdim=True)
        for t in (residuals - (weights * residuals).sum(0), residuals)
    ]
    removed, total = (compute_local_mean(energy, _POOLING_LEVEL) for energy in energies)
    fraction = fraction.maximum((1 - _REMOVED_VARIANCE_TOLERANCE * removed / total).nan_to_num(1))
    return weights, fraction, agreement


def _estimate_correlation(residuals: Tensor, pilot: Tensor, variance: Tensor) -> Tensor:
    """Return the correlation (T, T) of the noise between frames, from their `residuals` (T, C, H, W).

    Detail that the pilots lack is common to all residuals too, so flat regions of `pilot` have most weight.
    """
    detail = (pilot - compute_local_mean(pilot, _DETAIL_LEVEL)).square() / variance
    rows = (residuals / (_FLAT_VARIANCE + compute_local_mean(detail, _DETAIL_LEVEL)).sqrt()).flatten(1)
    rows = torch.nn.functional.normalize(rows, dim=1)
    return rows @ rows.T


def _match_brightness(stack: _Frame, target: int) -> _Frame:
    """Give each plane the gain and offset of the plane `target`, which undoes bleaching and flicker.

    The fit is iteratively reweighted least squares, so that moving objects have little effect on it.
    """
    y, pilot, variance = stack
    pair_variance, axes = variance + variance[target], (2, 3)
    midpoint, difference = (pilot + pilot[target]) / 2, y[target] - y
    pilot_difference, fitted = pilot[target] - pilot, torch.zeros_like(y)
    for loss_scale in _BRIGHTNESS_LOSS_SCALES:
        weights = (1 + (pilot_difference - fitted).square() / (loss_scale * pair_variance)) ** -2
        weights = weights / weights.sum(axes, keepdim=True).clamp(min=torch.finfo(y.dtype).tiny)
        centre, shift, noise_variance = (
            (weights * t).sum(axes, keepdim=True) for t in (midpoint, difference, pair_variance)
        )
        centred = midpoint - centre
        spread = (weights * centred.square()).sum(axes, keepdim=True) + _FLAT_VARIANCE * noise_variance
        slope = ((weights * centred * difference).sum(axes, keepdim=True) / spread).nan_to_num(0)
        slope = slope.clamp(-_MAX_BRIGHTNESS_SLOPE, _MAX_BRIGHTNESS_SLOPE)
        fitted = shift + slope * centred
    gain, offset = (2 + slope) / (2 - slope), 2 * (shift - slope * centre) / (2 - slope)
    return _Frame(gain * y + offset, gain * pilot + offset, gain.square() * variance)
