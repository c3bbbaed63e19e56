"""Blind estimation of `Noise.profile`: noise that varies across the frame, other than with brightness.

The log power of sampled patches at high frequencies is regressed on a function of brightness plus a surface,
which is a smooth function plus a multiple of the local median, so that it can have steps. Texture also adds
power that varies across the frame, so the surface is accepted only if it passes a goodness-of-fit test:
the power of noise scatters about its mean by a known amount, and texture's by more.
"""

import math
from dataclasses import replace

import torch
from torch import Tensor

from stm.kernels.calls import replay_flat_call
from stm.numerics.linalg import compute_cholesky, invert_lower_triangular, may_contain_true
from stm.numerics.transfers import get_cached_constant
from stm.restoration.batching import concatenate_images
from stm.restoration.noise.equalising import blur_planes
from stm.restoration.noise.model import Noise
from stm.restoration.noise.sampling import compute_masked_mean, extract_boxes, sample_positions
from stm.restoration.noise.spectra import compute_dct_powers
from stm.restoration.tiling import map_large_tiles

_PATCH_SIDE = 16
_PATCH_COUNT = 512
_MAX_CHANNEL_COUNT = 4  # further channels are not measured
_MIN_IMAGE_SIDE = 64  # smaller images have too few independent patches for a surface
_BAND_RADII = (5, 11)  # in DCT indices: where the middle and the high band start
_MAX_EXTREME_FRACTION = 0.05  # of a patch at the image's minimum or maximum, where noise may be clipped
_KNOT_COUNT = 6  # of the surface along each axis, and of the function of brightness
_PROFILE_SIDE = 32
_ITERATION_COUNT = 3
_SURFACE_PENALTY, _BRIGHTNESS_PENALTY = 0.1, 0.01  # ridge weights, in patches; brightness explains first
_LOCAL_MEAN_SIGMA = 4.0  # in pixels; the local mean holds almost none of a patch's noise
_POWER_FLOOR = 1e-14  # relative to the squared range of the image; the rounding error of float32

# The rest are in log power, and were selected on BSDS500 under stationary and varying noise.
_MAX_SLOPE = 0.35  # of a patch's middle over its high band; 1.6 standard deviations of white noise
_MAX_RESIDUAL = 0.35  # three standard deviations of a patch of noise; more is attributed to texture
_NOISE_SCATTER = 0.11  # the standard deviation of a patch of noise: √(2 / frequencies in the high band)
_MAX_SCATTER = 0.2  # the root mean square residual that a surface may leave
# A surface must explain this root mean square, which is 15% of σ, plus a multiple of any excess scatter.
_MIN_VARIATION, _VARIATION_PER_EXCESS_SCATTER = 0.3, 1.0
_CHANCE_MARGIN = 3  # times the mean square that a surface explains in stationary noise by chance
_NEIGHBOURHOOD_RADIUS = 0.05  # of the local median, relative to the frame; it pools about 16 patches
_OVERLAP_DISTANCE = 10  # in pixels
_MAX_INTERIOR_SPREAD = 0.5  # between the local quartiles; a patch with more is at a step, and is not fitted
_MIN_INTERIOR_FRACTION = 0.6  # of the patches of noise
_MIN_NOISE_FRACTION = 0.12  # of the patches, whose spectrum must be that of white noise


def estimate_profiles(y: Tensor, observed: Tensor | None) -> list[Tensor | None]:
    """Return each image's profile on the host, with mean square one, or None if its noise is stationary.

    Only white noise is examined. The slices of a volume share one profile.
    """
    if min(y.shape[-2:]) < _MIN_IMAGE_SIDE:
        return [None] * len(y)

    def convert_to_volumes(images: Tensor) -> Tensor:
        return images.reshape(*images.shape[:2], -1, *images.shape[-2:])[:, :_MAX_CHANNEL_COUNT]

    volumes = convert_to_volumes(y)
    depth, height, width = volumes.shape[2:]
    positions = sample_positions(
        (depth, height - _PATCH_SIDE + 1, width - _PATCH_SIDE + 1), _PATCH_COUNT, y.device
    )
    observed = None if observed is None else convert_to_volumes(observed.expand_as(y))
    profiles = replay_flat_call(_fit_profiles, volumes, observed, positions).cpu()
    is_accepted = profiles[:, 0, 0].isfinite().tolist()
    return [profile if accepted else None for profile, accepted in zip(profiles, is_accepted, strict=True)]


def remove_profiles(y: Tensor, profiles: list[Tensor | None]) -> Tensor:
    """Return y with stationary noise, for estimating the rest of each `Noise`.

    Only the details are divided by the profile, so brightness and clipping limits are preserved.
    """

    def remove_profile(image: Tensor, profile: Tensor | None) -> Tensor:
        if profile is None:
            return image
        low, high = image.aminmax()

        def scale_details(tile: Tensor, factors: Tensor) -> Tensor:
            local_mean = blur_planes(tile, _LOCAL_MEAN_SIGMA)
            stationary = local_mean + (tile - local_mean) / factors
            return stationary.clamp(low, high).where((low < tile) & (tile < high), tile)

        return map_large_tiles(scale_details, image, Noise(profile=profile).resample_profile(image))

    if all(profile is None for profile in profiles):
        return y
    return concatenate_images([remove_profile(*pair) for pair in zip(y.split(1), profiles, strict=True)])


def attach_profiles(noises: list[Noise], profiles: list[Tensor | None]) -> list[Noise]:
    """Return `noises`, which were estimated after `remove_profiles`, with those `profiles`."""
    return [
        noise if profile is None or noise.is_silent else replace(noise, profile=profile)
        for noise, profile in zip(noises, profiles, strict=True)
    ]


def _fit_profiles(volumes: Tensor, observed: Tensor | None, positions: Tensor) -> Tensor:
    """Fit profiles (B, side, side) to the patches at `positions` (n, 3). A rejected one is NaN."""
    log_power, slope, brightness, usable = _measure_patches(volumes, observed, positions)
    log_power, slope, usable = log_power.flatten(1), slope.flatten(1), usable.flatten(1)
    is_noise = usable & (slope < _MAX_SLOPE)
    brightness_basis, channel_count = _build_brightness_basis(brightness), volumes.shape[1]
    stationary_residuals = _fit_ridge(log_power, is_noise, brightness_basis)[1]
    may_vary = (is_noise.float().mean(1) > _MIN_NOISE_FRACTION) & (
        compute_masked_mean(stationary_residuals.square(), is_noise) > _MIN_VARIATION**2
    )
    if not may_contain_true(may_vary):
        return log_power.new_full((len(volumes), _PROFILE_SIDE, _PROFILE_SIDE), math.nan)

    # The surface is evaluated at the centres of the patches, and then at those of the profile's cells.
    rows, columns = ((positions[:, i] + _PATCH_SIDE / 2).to(log_power) / volumes.shape[i + 2] for i in (1, 2))
    cells = (torch.arange(_PROFILE_SIDE, device=rows.device).to(rows) + 0.5) / _PROFILE_SIDE
    points = torch.cat([torch.stack([rows, columns], 1), torch.cartesian_prod(cells, cells)])
    row_basis, column_basis = _build_axis_basis(points).unbind(1)
    surface = (row_basis[:, :, None] * column_basis[:, None]).flatten(1).expand(len(volumes), -1, -1)
    proximities = _compute_log_proximities(points, len(positions), volumes.shape[3:])
    basis, selected, is_interior = surface, is_noise, is_noise
    for iteration in range(_ITERATION_COUNT):
        patch_basis = basis[:, : len(positions)].repeat(1, channel_count, 1)
        coefficients, residuals = _fit_ridge(log_power, selected, brightness_basis, patch_basis)
        # Texture only adds power, so a textured patch below the surface is evidence too.
        selected = is_noise & (residuals < _MAX_RESIDUAL) | usable & (residuals < 0)
        if iteration < _ITERATION_COUNT - 1:
            levels = residuals + (patch_basis @ coefficients)[..., 0]
            lower, median, upper = _compute_local_quartiles(levels, is_noise, proximities)
            is_interior = (upper - lower < _MAX_INTERIOR_SPREAD)[:, : len(positions)].repeat(1, channel_count)
            basis = torch.cat([surface, median[..., None]], 2)
            selected = selected if iteration else is_noise
        selected = selected & is_interior
    stationary_residuals = _fit_ridge(log_power, selected, brightness_basis)[1]
    explained = compute_masked_mean(stationary_residuals.square() - residuals.square(), selected)
    scatter = compute_masked_mean(residuals.square(), is_noise & is_interior).sqrt()
    min_variation = _MIN_VARIATION + _VARIATION_PER_EXCESS_SCATTER * (scatter - _NOISE_SCATTER).relu()
    independent_count = min(len(positions), math.prod(volumes.shape[2:]) / _PATCH_SIDE**2)
    chance = _CHANCE_MARGIN * _NOISE_SCATTER**2 * _KNOT_COUNT**2 / independent_count
    is_accepted = may_vary & (scatter < _MAX_SCATTER) & (explained > min_variation**2 + chance)
    is_accepted &= compute_masked_mean(is_interior.float(), is_noise) > _MIN_INTERIOR_FRACTION

    variance = (basis[:, len(positions) :] @ coefficients).exp().view(-1, _PROFILE_SIDE, _PROFILE_SIDE)
    return (variance / variance.mean((1, 2), keepdim=True)).sqrt().where(is_accepted[:, None, None], math.nan)


def _compute_log_proximities(points: Tensor, patch_count: int, size: torch.Size) -> Tensor:
    """Return the log weight (m, patches) of each patch, among the first of `points` (m, 2), at each point.

    Overlapping patches share their noise, so they are no evidence for each other.
    """
    row_distances, column_distances = ((t[:, None] - t[:patch_count]).abs() for t in points.unbind(1))
    is_overlapping = (row_distances * size[0]).maximum(column_distances * size[1]) < _OVERLAP_DISTANCE
    is_overlapping[patch_count:] = False
    exponents = (row_distances.square() + column_distances.square()) / (-2 * _NEIGHBOURHOOD_RADIUS**2)
    return exponents.masked_fill(is_overlapping, -math.inf)


def _compute_local_quartiles(levels: Tensor, is_valid: Tensor, log_proximities: Tensor) -> Tensor:
    """Return the quartiles (3, B, m) of the valid `levels` (B, C · n) around each of m points."""
    levels, is_valid = (t.unflatten(1, (-1, log_proximities.shape[1])).mT for t in (levels, is_valid))
    ordered, order = compute_masked_mean(levels, is_valid).nan_to_num().sort()
    log_mask = is_valid.any(2).gather(1, order).float().log()
    cumulative_weights = (log_proximities.T[order] + log_mask[..., None]).softmax(1).cumsum(1)
    ranks = [(cumulative_weights[:, :-1] < quantile).sum(1) for quantile in (0.25, 0.5, 0.75)]
    return torch.stack([ordered.gather(1, rank) for rank in ranks])


def _measure_patches(
    volumes: Tensor, observed: Tensor | None, positions: Tensor
) -> tuple[Tensor, Tensor, Tensor, Tensor]:
    """Return each patch's log high-band power, log middle / high power, mean and validity, each (B, C, n)."""
    sides = (1, _PATCH_SIDE, _PATCH_SIDE)
    patches = extract_boxes(volumes, positions, sides)[:, :, :, 0].transpose(1, 2)
    low, high = patches.amin((2, 3, 4), keepdim=True), patches.amax((2, 3, 4), keepdim=True)
    patches = ((patches - low) / (high - low).clamp(min=torch.finfo(patches.dtype).tiny)).float()
    powers = compute_dct_powers(patches).flatten(3) @ get_cached_constant(_build_band_weights, like=patches)
    extreme_fraction = (patches - 0.5).abs_().ge_(0.5).mean((3, 4))
    usable = (extreme_fraction < _MAX_EXTREME_FRACTION) & (powers[..., 1] > _POWER_FLOOR)
    if observed is not None:
        usable &= extract_boxes(observed, positions, sides).flatten(3).all(3).mT
    log_middle, log_high = (powers + _POWER_FLOOR).log().unbind(3)
    return log_high, log_middle - log_high, patches.mean((3, 4)), usable


def _build_band_weights() -> Tensor:
    """Return the weights (_PATCH_SIDE², 2) that average the middle and the high band."""
    indices = torch.arange(_PATCH_SIDE, dtype=torch.float64, device="cpu")
    radius = torch.hypot(indices[:, None], indices).flatten()
    is_high = radius >= _BAND_RADII[1]
    bands = torch.stack([(radius >= _BAND_RADII[0]) & ~is_high, is_high], 1).double()
    return bands / bands.sum(0)


def _build_axis_basis(coordinates: Tensor) -> Tensor:
    """Return Gaussian basis functions (..., _KNOT_COUNT) at `coordinates` in [0, 1], which sum to one."""
    knots = torch.arange(_KNOT_COUNT, device=coordinates.device)
    return (-(coordinates[..., None] * (_KNOT_COUNT - 1) - knots).square()).softmax(-1)


def _build_brightness_basis(brightness: Tensor) -> Tensor:
    """Return the basis (B, C · n, terms) of a separate function of `brightness` (B, C, n) in each channel.

    Its arguments are the rank and the value: either alone can be nearly constant over part of the range.
    """
    ranks = brightness.argsort(2).argsort(2).to(brightness) / (brightness.shape[2] - 1)
    basis = torch.cat([_build_axis_basis(ranks), _build_axis_basis(brightness)], 3)
    identity = torch.eye(brightness.shape[1], device=basis.device)
    return (basis[:, :, :, None] * identity[:, None, :, None]).flatten(1, 2).flatten(2)


def _fit_ridge(
    targets: Tensor, selected: Tensor, brightness_basis: Tensor, surface_basis: Tensor | None = None
) -> tuple[Tensor, Tensor]:
    """Fit the `selected` of `targets` (B, n); return the surface's coefficients and all residuals."""
    basis = brightness_basis if surface_basis is None else torch.cat([brightness_basis, surface_basis], 2)
    penalties = basis.new_full(basis.shape[2:], _SURFACE_PENALTY)
    penalties[: brightness_basis.shape[2]] = _BRIGHTNESS_PENALTY
    targets = targets - compute_masked_mean(targets, selected).nan_to_num()[:, None]
    weighted = (basis * selected[..., None]).mT
    whitening = invert_lower_triangular(compute_cholesky(weighted @ basis + penalties.diag()))
    coefficients = whitening.mT @ (whitening @ (weighted @ targets[..., None]))
    return coefficients[:, brightness_basis.shape[2] :], targets - (basis @ coefficients)[..., 0]
