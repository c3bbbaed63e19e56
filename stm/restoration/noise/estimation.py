"""Blind estimation of an image's `Noise`."""

import math
from dataclasses import replace
from typing import Any, NamedTuple

import torch
from torch import Tensor

from stm.kernels import measure_contrast
from stm.kernels.calls import replay_flat_call
from stm.numerics.linalg import (
    promote_to_float32,
    use_full_precision,
)
from stm.numerics.transfers import copy_to_host
from stm.operators import Identity, Operator, as_operator
from stm.operators.holes import fill_holes
from stm.restoration.batching import group_indices, select_images
from stm.restoration.channels import ImageFlags, inspect_channels
from stm.restoration.checks import check_images
from stm.restoration.noise.impulses import detect_impulse_outliers
from stm.restoration.noise.level import estimate_sigma
from stm.restoration.noise.model import Noise, build_white_noises
from stm.restoration.noise.outliers import MIN_OUTLIER_CONTRAST, find_outliers
from stm.restoration.noise.photon_counts import COUNT_BLOCK_COUNT, detect_photon_counts
from stm.restoration.noise.prediction import NoiseSummary, build_noises, fit_noise, read_summaries
from stm.restoration.noise.profile_estimation import attach_profiles, estimate_profiles, remove_profiles
from stm.restoration.noise.quantisation import measure_grey_steps, measure_jpeg_steps
from stm.restoration.noise.quiet_level import (
    QUIET_PATCH_COUNT,
    QUIET_PATCH_SIDE,
    limit_white_sigmas,
    measure_quiet_levels,
)
from stm.restoration.noise.sampling import (
    compute_masked_median,
    extract_boxes,
    sample_positions,
)
from stm.restoration.noise.spectra import SPECTRUM_SIZE

_MIN_SAMPLE_SIZE, _MAX_FIRST_SAMPLE_SIZE = 128, 256  # Enough for one white σ.
_MAX_SAMPLE_SIZE = 1024  # For a spectrum or a gain.
_PIXELS_PER_PATCH = 48  # A denser sample would only add overlapping patches.
_MIN_USABLE_DIVISOR = 4  # If under a quarter of the sample is usable, a larger one is drawn.
_RESAMPLING_FACTOR = 16
_MIN_PATCH_COUNT = 32  # With fewer usable patches, only a white σ is estimated.
_PIXEL_SAMPLE_SIZE = 4096  # For the grey step and the preliminary white σ.
MIN_PIXEL_COUNT = 48**2  # With fewer pixels, only a white σ is estimated.
_SMALL_IMAGE_SIDE = 96  # Below this side, the threshold for weak noise grows as 1 / side.
_MAX_CHANNEL_SIGMA_RATIO = 3.0  # Channels with a larger ratio of σ are estimated separately.
# The σ that texture alone can produce in a sharp, clean photograph, relative to its contrast.
_MAX_WHITE_TEXTURE_SIGMA = 6 / 255  # From `estimate_sigma`.
_MAX_TEXTURE_SIGMA = 3.5 / 255  # From the network.
_MIN_OUTLIER_GREY_STEPS = 6  # Smaller deviations are ordinary in coarsely quantised images.
_MAX_ESTIMATED_OUTLIER_FRACTION = 0.49  # `Noise` requires less than 0.5.
_MEDIAN_ABSOLUTE_DETAIL = 1.349  # Of a 2×2 diagonal difference of white noise with σ = 1: 2 · 0.6745.


def noise_level(y: Tensor, operator: Any = None) -> Tensor:
    """Return each image's σ (B,), assuming white Gaussian noise. `estimate_noise` fits a general model.

    Args:
        y: Images (B, C, H, W) or volumes (B, C, D, H, W).
        operator: The degradation that produced `y`, if any.
    """
    _check_estimable(y)
    y = promote_to_float32(y.detach())
    operator = (Identity() if operator is None else as_operator(operator)).simplified(y)
    observed = operator.observed(y)
    quiet_levels = _measure_quiet_levels(_to_volumes(y), None if observed is None else _to_volumes(observed))
    sigma = limit_white_sigmas(estimate_sigma(y, observed), quiet_levels)
    if is_usually_noiseless(operator):
        contrast = measure_contrast(y if observed is None else fill_holes(y, observed))
        sigma = sigma * (sigma > _MAX_WHITE_TEXTURE_SIGMA * contrast)
    return sigma


def _check_estimable(y: Tensor) -> None:
    if isinstance(y, Tensor) and y.is_floating_point() and y.ndim not in (4, 5):
        raise ValueError(
            f"the noise in a measurement of shape {tuple(y.shape)} cannot be estimated: give sigma"
        )
    check_images(y)


def is_usually_noiseless(operator: Operator) -> bool:
    """Return whether `operator` is a mask or a sharp downsampling, whose outputs are usually clean."""
    return operator.keeps_sharpness and operator != Identity()


class _VolumeBatch(NamedTuple):
    """Grey or RGB volumes that each get one `Noise`. An image is a volume of one slice."""

    pixels: Tensor  # (B, 1 or 3, D, H, W)
    observed: Tensor | None
    white_sigmas: Tensor  # (B, 1 or 3), preliminary estimates that assume white noise.
    quiet_levels: Tensor  # (B, 1 or 3, 2), from `measure_quiet_levels`.
    jpeg_steps: Tensor  # (B,)

    def select(self, indices: list[int]) -> _VolumeBatch:
        return _VolumeBatch._make(select_images(t, indices) for t in self)

    def split_channels(self) -> _VolumeBatch:
        channels = [t if t is None else t.flatten(0, 1)[:, None] for t in self[:-1]]
        steps = self.jpeg_steps[:, None].expand_as(self.white_sigmas).flatten()
        return _VolumeBatch._make([*channels, steps])


@torch.no_grad()
def estimate_noise_models(
    y: Tensor, observed: Tensor | None, ignore_weak_noise: bool, image_flags: list[ImageFlags] | None = None
) -> list[Noise]:
    """Return each image's `Noise`, estimated from its `observed` pixels.

    If `ignore_weak_noise`, noise at the level of a clean photograph's texture is reported as zero. Each stage
    runs on a whole batch with fixed shapes; the host only selects the images for the next stage.
    """
    _check_estimable(y)
    noises = []
    with use_full_precision(y.device):
        for _, indices in group_indices([None] * len(y), y):
            images, observed_mask = select_images(y.detach(), indices), select_images(observed, indices)
            images = images if observed_mask is None else fill_holes(images, observed_mask)
            flags = [image_flags[i] for i in indices] if image_flags else inspect_channels(images)
            profiles = estimate_profiles(images, observed_mask)
            images = remove_profiles(images, profiles)
            noises += attach_profiles(
                _estimate_images(images, observed_mask, flags, ignore_weak_noise), profiles
            )
    return noises


def _estimate_images(
    y: Tensor, observed: Tensor | None, flags: list[ImageFlags], ignore_weak_noise: bool
) -> list[Noise]:
    pixels, observed_volumes = _to_volumes(y), None if observed is None else _to_volumes(observed)
    positions = _sample_squares(pixels, 2, _PIXEL_SAMPLE_SIZE) if min(y.shape[-2:]) >= 2 else None
    white_sigmas, jpeg_steps = replay_flat_call(
        _measure_sigmas_and_jpeg_steps, y, observed_volumes, positions
    )
    quiet_levels = _measure_quiet_levels(pixels, observed_volumes)
    volumes = _VolumeBatch(pixels, observed_volumes, white_sigmas, quiet_levels, jpeg_steps)
    is_joint = [image.has_distinct_channels and image.has_shared_structure for image in flags]
    if any(is_joint):
        levels = volumes.white_sigmas.tolist()
        is_joint = [
            joint and max(row) <= _MAX_CHANNEL_SIGMA_RATIO * min(row)
            for joint, row in zip(is_joint, levels, strict=True)
        ]
    joint_indices = [index for index, joint in enumerate(is_joint) if joint]
    noises = _estimate_selected(volumes, joint_indices, ignore_weak_noise)
    channel_count = y.shape[1]
    channel_indices = {
        index: range(
            index * channel_count, index * channel_count + (1 if image.has_equal_channels else channel_count)
        )
        for index, image in enumerate(flags)
        if not is_joint[index]
    }
    if channel_indices:
        selected = [i for indices in channel_indices.values() for i in indices]
        channel_noises = _estimate_selected(volumes.split_channels(), selected, ignore_weak_noise)
        for index, indices in channel_indices.items():
            parts = [channel_noises[i] for i in indices]
            noises[index] = parts[0] if len(parts) == 1 else _merge_channel_noises(parts)
    return [noises[index] for index in range(len(y))]


def _estimate_selected(
    volumes: _VolumeBatch, indices: list[int], ignore_weak_noise: bool
) -> dict[int, Noise]:
    noises: dict[int, Noise] = {}
    for _, group in group_indices([None] * len(indices), volumes.pixels):
        selected = [indices[i] for i in group]
        noises.update(
            zip(selected, _estimate_volumes(volumes.select(selected), ignore_weak_noise), strict=True)
        )
    return noises


def _estimate_volumes(volumes: _VolumeBatch, ignore_weak_noise: bool) -> list[Noise]:
    pixels, pixel_count = volumes.pixels, math.prod(volumes.pixels.shape[2:])
    if pixel_count < SPECTRUM_SIZE**2:  # Too small to separate noise from texture.
        return [Noise() for _ in pixels]
    if pixel_count < MIN_PIXEL_COUNT or min(pixels.shape[3:]) < SPECTRUM_SIZE:
        return _estimate_white(volumes, ignore_weak_noise)
    positions = _sample_squares(pixels, 1, _PIXEL_SAMPLE_SIZE)
    repaired_pixels, statistics = replay_flat_call(
        _replace_outlier_candidates, pixels, volumes.white_sigmas, positions
    )
    rows = _fit_noise_on_enough_patches(volumes._replace(pixels=repaired_pixels))
    del repaired_pixels  # Lowers the peak memory of `find_outliers`.
    calibrations = replay_flat_call(
        detect_photon_counts, pixels, volumes.observed, _sample_squares(pixels, 2, COUNT_BLOCK_COUNT)
    )
    statistics, calibrations, quiet_levels = copy_to_host(statistics, calibrations, volumes.quiet_levels)
    contrasts, has_candidates = statistics.tolist()
    count_indices = calibrations[..., 0].all(1).nonzero().flatten().tolist()
    summaries = read_summaries(rows)
    noises = build_noises(summaries, rows)

    other_indices = [i for i in range(len(noises)) if i not in count_indices]
    fitted_indices = [i for i in other_indices if summaries[i].patch_count >= _MIN_PATCH_COUNT]
    if unfitted_indices := [i for i in other_indices if i not in fitted_indices]:
        white_noises = _estimate_white(volumes.select(unfitted_indices), ignore_weak_noise)
        for i, noise in zip(unfitted_indices, white_noises, strict=True):
            noises[i] = noise
    bounds, quiet_sigmas = quiet_levels.amax(1).T.tolist()
    for i in fitted_indices:
        # A model above the bound describes structure, so its spectrum, gain and clipping are discarded too.
        if summaries[i].exceeds_bound(bounds[i]):
            noises[i] = Noise(min(quiet_sigmas[i], summaries[i].typical_sigma))
    for i in count_indices:
        gain, offset = (
            values[:1] if values.unique().numel() == 1 else values for values in calibrations[i].T
        )
        noises[i] = Noise(gain=gain.double(), offset=offset.double())
    outlier_indices = [i for i in count_indices if has_candidates[i]]
    for i in fitted_indices:
        sigma = float(noises[i].sigma) if noises[i].is_plain else summaries[i].typical_sigma
        if ignore_weak_noise and sigma < _MAX_TEXTURE_SIGMA * contrasts[i]:
            noises[i] = Noise()
        elif has_candidates[i]:
            outlier_indices.append(i)
    # Single photons also look like outliers, so detection is repeated after stabilisation.
    if outlier_indices:
        outliers = find_outliers(select_images(pixels, outlier_indices), [noises[i] for i in outlier_indices])
        for i, fraction in zip(outlier_indices, outliers.flatten(1).float().mean(1).tolist(), strict=True):
            noises[i] = replace(noises[i], outliers=min(fraction, _MAX_ESTIMATED_OUTLIER_FRACTION))
    return noises


def _to_volumes(y: Tensor) -> Tensor:
    return y if y.ndim == 5 else y[:, :, None]


def _replace_outlier_candidates(
    pixels: Tensor, white_sigmas: Tensor, positions: Tensor
) -> tuple[Tensor, Tensor]:
    """Return `pixels` with outlier candidates replaced, and (contrast, has candidates) (2, B)."""
    contrasts = measure_contrast(pixels)
    grey_steps = measure_grey_steps(extract_boxes(pixels, positions, (1, 1, 1)))
    min_excess = (
        (MIN_OUTLIER_CONTRAST * contrasts).maximum(_MIN_OUTLIER_GREY_STEPS * grey_steps).view(-1, 1, 1, 1, 1)
    )
    is_candidate, repaired = detect_impulse_outliers(pixels, white_sigmas[..., None, None, None], min_excess)
    return repaired, torch.stack([contrasts, is_candidate.flatten(1).any(1)])


def _estimate_white(volumes: _VolumeBatch, ignore_weak_noise: bool) -> list[Noise]:
    sigmas = limit_white_sigmas(estimate_sigma(volumes.pixels, volumes.observed), volumes.quiet_levels)
    if ignore_weak_noise:
        # A smaller image is less likely to contain a smooth region, so more texture passes as noise.
        side = math.prod(volumes.pixels.shape[2:]) ** 0.5
        threshold = _MAX_WHITE_TEXTURE_SIGMA * max(1, _SMALL_IMAGE_SIDE / side)
        sigmas = sigmas * (sigmas > threshold * measure_contrast(volumes.pixels))
    return build_white_noises(sigmas)


def _fit_noise_on_enough_patches(volumes: _VolumeBatch) -> Tensor:
    """Return `fit_noise` on the host, with a larger sample if few patches are usable or noise is complex."""

    def fit_sample(batch: _VolumeBatch, sample_size: int, min_count: int) -> Tensor:
        positions = _sample_squares(batch.pixels, SPECTRUM_SIZE, sample_size)
        rows = replay_flat_call(
            fit_noise, batch.pixels, batch.observed, batch.jpeg_steps, positions, min_count
        )
        return rows.cpu().double()

    pixel_count = math.prod(volumes.pixels.shape[2:])
    full_size = min(_MAX_SAMPLE_SIZE, max(_MIN_SAMPLE_SIZE, pixel_count // _PIXELS_PER_PATCH))
    first_size = min(full_size, _MAX_FIRST_SAMPLE_SIZE)
    min_usable_count = first_size // _MIN_USABLE_DIVISOR
    rows = fit_sample(volumes, first_size, min_usable_count)

    def choose_sample_size(summary: NoiseSummary) -> int:
        if summary.patch_count < min_usable_count:
            return _RESAMPLING_FACTOR * first_size
        return first_size if summary.is_white and not summary.has_gain else full_size

    sizes = list(map(choose_sample_size, read_summaries(rows)))
    for size, indices in group_indices(sizes, volumes.pixels):
        if size != first_size:
            rows[indices] = fit_sample(volumes.select(indices), size, _MIN_PATCH_COUNT)
    return rows


def _merge_channel_noises(noises: list[Noise]) -> Noise:
    """Combine the `noises` of single channels into one `Noise`."""
    tables = [noise.spectrum for noise in noises]
    spectra = None
    if any(table is not None for table in tables):
        spectra = torch.cat(
            [torch.ones(1, SPECTRUM_SIZE, SPECTRUM_SIZE, device="cpu") if t is None else t for t in tables]
        )

    nonzero_noises = [noise for noise in noises if noise.sigma or noise.gain] or noises
    return Noise(
        [float(noise.sigma) for noise in noises],
        [float(noise.gain) for noise in noises],
        [float(noise.offset) for noise in noises],
        spectra,
        outliers=sum(noise.outliers for noise in noises) / len(noises),
        clipping=(
            min(noise.clipping[0] for noise in nonzero_noises),
            max(noise.clipping[1] for noise in nonzero_noises),
        ),
        quantisation=noises[0].quantisation,
    )


def _sample_squares(volumes: Tensor, side: int, count: int) -> Tensor:
    """Return the corners of up to `count` squares of `side` pixels, sampled over all slices."""
    depth, height, width = volumes.shape[2:]
    return sample_positions((depth, height - side + 1, width - side + 1), count, volumes.device)


def _measure_quiet_levels(volumes: Tensor, observed: Tensor | None) -> Tensor:
    side = min(QUIET_PATCH_SIDE, *volumes.shape[3:]) // 2 * 2
    if side == 0:
        return volumes.new_full((*volumes.shape[:2], 2), math.inf)
    positions = _sample_squares(volumes, side, QUIET_PATCH_COUNT)
    return replay_flat_call(measure_quiet_levels, volumes, observed, positions, side)


def _measure_sigmas_and_jpeg_steps(
    y: Tensor, observed: Tensor | None, positions: Tensor | None
) -> tuple[Tensor, Tensor]:
    """Return each channel's σ (B, C) from its median absolute diagonal detail, and the JPEG steps (B,)."""
    if positions is None:
        return y.new_zeros(y.shape[:2]), measure_jpeg_steps(y)
    detail = extract_boxes(_to_volumes(y), positions, (1, 2, 2)).diff(dim=4).diff(dim=5).flatten(2).abs()
    usable = detail > 0
    if observed is not None:
        usable &= extract_boxes(observed, positions, (1, 2, 2)).flatten(3).all(3)
    medians = compute_masked_median(detail.mT, usable.mT).nan_to_num(posinf=0)
    return medians / _MEDIAN_ABSOLUTE_DETAIL, measure_jpeg_steps(y)
