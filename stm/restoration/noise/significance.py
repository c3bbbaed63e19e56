"""A multiscale test of where a difference of images exceeds its noise."""

import math

import torch
from torch import Tensor
from torch.nn.functional import interpolate, pad

from stm.numerics.transfers import cast_like
from stm.restoration.noise.model import Noise
from stm.restoration.noise.spectra import resample_spectrum

_LEVEL_COUNT = 6  # The coarsest level pools about 60 × 60 pixels.
_MIN_LEVEL_SIDE = 4  # In a smaller level the borders truncate the filter, which raises the variance.
_SPECTRUM_SIDE = 2 ** (_LEVEL_COUNT + 1)  # Resolves the pass band of the coarsest level.
_Z_SCORE_RATIO = 1.45  # The weight falls from 1 at `min_z_score` to 0 at this multiple of it.
_VARIANCE_TOLERANCE = 1.1  # The factor by which a blind estimate may understate the variance.


def downsample(planes: Tensor, level: int = 1) -> Tensor:
    """Reduce `planes` (B, C, H, W) by 2 ** `level` with a triangular filter."""
    size = [math.ceil(side / 2**level) for side in planes.shape[-2:]]
    return interpolate(planes, size, mode="bilinear", antialias=True)


def upsample(planes: Tensor, like: Tensor) -> Tensor:
    return interpolate(planes, like.shape[-2:], mode="bilinear")


def compute_local_mean(planes: Tensor, level: int) -> Tensor:
    """Average `planes` (B, C, H, W) over a window about 2 ** (`level` + 1) pixels wide."""
    return upsample(downsample(planes, level), planes)


def compute_pyramid_statistics(noise: Noise, like: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    """Return three tables (levels, C or 1, 1, 1) for repeated `downsample` of `noise` with variance one.

    They are the variance, the pixel count of the filter, and the pixel count of one correlation area.
    """
    powers = noise.powers()
    powers = torch.ones(1, 1, 1, device="cpu") if powers is None else powers.detach().float()
    powers = powers if noise.chroma is None else powers.mean(0, keepdim=True)
    powers = resample_spectrum(powers, (_SPECTRUM_SIDE, _SPECTRUM_SIDE))
    frequencies = (torch.arange(_SPECTRUM_SIDE, device="cpu") + 0.5) * math.pi / _SPECTRUM_SIDE
    # Each reduction has the taps (1, 3, 3, 1) / 8, whose power response is cos⁶(ω / 2).
    steps = [(frequencies * 2**level / 2).cos() ** 6 for level in range(_LEVEL_COUNT - 1)]
    responses = torch.stack([torch.ones_like(frequencies), *steps]).cumprod(0)
    responses = responses[:, None, :, None] * responses[:, None, None, :]
    filtered = powers * responses
    variances, mean_responses, mean_squares = (
        table.mean((2, 3), keepdim=True) for table in (filtered, responses, filtered.square())
    )
    tables = torch.broadcast_tensors(variances, 1 / mean_responses, mean_squares / variances.square())
    variances, filter_areas, correlation_areas = cast_like(torch.stack(tables), like)
    return variances, filter_areas, correlation_areas


def compute_agreement(scores: Tensor, kurtosis: Tensor, noise: Noise, min_z_score: float) -> Tensor:
    """Return weights (B, 1, H, W), from 1 where `scores` are only noise to 0 where they hold a signal.

    Each level of a pyramid is tested by a χ² statistic, pooled over each coarser level. Pixels that one level
    rejects are excluded from the next, so that a strong signal does not reject its surroundings.

    Args:
        scores: Differences (B, C, H, W), divided by the standard deviation of their noise.
        kurtosis: The excess kurtosis of that noise, broadcastable to `scores`. It is large at low counts.
        noise: Supplies the spectrum.
        min_z_score: The largest z-score that counts as noise.
    """
    variances, filter_areas, correlation_areas = compute_pyramid_statistics(noise, scores)
    weights, energies = [], []
    for level in range(_LEVEL_COUNT):
        energies.append(scores.square() / (_VARIANCE_TOLERANCE * variances[level]))
        area, deviance = filter_areas[level], torch.zeros_like(scores)
        for index, energy in enumerate(energies):
            inverse_count = (correlation_areas[index] / area).clamp(max=1) if index < level else 1
            excess = (energy - 1).relu()
            deviance = deviance.maximum((excess - excess.log1p()) / (inverse_count + kurtosis / (2 * area)))
        z_scores = deviance.amax(1, keepdim=True).sqrt()
        weight = ((_Z_SCORE_RATIO - z_scores / min_z_score) / (_Z_SCORE_RATIO - 1)).clamp(0, 1)
        weights.append(1 - _dilate(_dilate(1 - weight)))  # A signal has faint margins.
        if min(scores.shape[-2:]) < 2 * _MIN_LEVEL_SIDE:
            break
        energies = [downsample((energy - 1) * weight + 1) for energy in energies]
        scores, kurtosis = downsample(scores * weight), downsample(kurtosis)
    result = weights.pop()
    for weight in reversed(weights):
        result = weight.minimum(upsample(result, weight))
    return result


def _dilate(planes: Tensor) -> Tensor:
    """Return the 3 × 3 maximum of the non-negative `planes`. On a CPU `max_pool2d` is slower."""
    planes = pad(planes, (1, 1, 1, 1))
    planes = planes[..., 1:-1].maximum(planes[..., :-2]).maximum(planes[..., 2:])
    return planes[..., 1:-1, :].maximum(planes[..., :-2, :]).maximum(planes[..., 2:, :])
