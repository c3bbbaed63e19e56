"""Input features of the noise network: patch statistics that are invariant to the images' units."""

import math
from functools import cache
from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn.functional import avg_pool2d

from stm.numerics.transfers import get_cached_constant
from stm.restoration.noise.sampling import compute_masked_mean, compute_masked_quartile
from stm.restoration.noise.spectra import SPECTRUM_SIZE, compute_dct_powers, to_opponent

# The bundled noise networks were trained with every constant and formula in this file. After changing
# one, retrain them with scripts/train_noise_network.py.
_RING_RADII = (1.0, 2.0, 3.3, 5.0, 7.5, 10.5, 14.0, 19.0)  # In DCT frequency indices.
_SECTOR_COUNT = 3  # Horizontal, diagonal and vertical.
_ISOTROPIC_LOW_RING_COUNT = 2  # These rings, and the last, have too few frequencies to split into sectors.
_REFERENCE_BANDS = slice(2, 14)  # The mid-frequency luma bands, whose power defines `PatchFeatures.unit`.
_LOG_EPSILON = 1e-16
_POWER_FLOOR = 1e-3  # Relative to `unit`²; added to powers before logarithms and divisions.
_CONTRAST_FLOOR = 0.1  # Added before the logarithm.
# Upper bounds relative to `unit`, which keep a highlight or a noiseless image inside the training range.
_MAX_CONTRAST = 100.0
_MAX_POWER = 1e5
_QUIET_POWER_FLOOR = 1e-5  # As `_POWER_FLOOR`, for the power between edges.
_QUIET_LOG_POWER_DIVISOR = 3
_BRIGHTNESS_FLOOR = 0.05  # Added before the logarithm.
_RESOLUTION_COUNT = 2  # Homogeneity is measured at full and at half resolution.
_LOCAL_ENERGY_SIDE = 3  # Pixels in a side of the blocks over which the Laplacian's energy is averaged.
_SHARED_DESCRIPTOR_COUNT = 6  # Two saturation fractions, two brightness values, contrast and JPEG step.
_CONTRAST_INDEX = 4  # Among the descriptors.
_SPARSITY_DESCRIPTOR_COUNT = 5  # Those of `_measure_sparsity`, and the distance from the highest brightness.
_TWO_LEVEL_DESCRIPTOR_COUNT = 7  # Those of `_measure_two_levels`.
_HOMOGENEITY_DESCRIPTOR_COUNT = 3  # Per channel and resolution.
_COLOUR_DESCRIPTOR_COUNT = 6  # Fine-scale power and mean of R, G and B.
# Scales and offsets that bring the descriptors to a magnitude of about one.
_LOG_CONTRAST_DIVISOR = 2
_CHANNEL_POWER_SCALE = 3
_CHANNEL_MEAN_SCALE = 2
_ENERGY_VARIATION_SCALE = 2
_LOG_KURTOSIS_OFFSET = 1
_ANISOTROPY_SCALE = 3


class PatchFeatures(NamedTuple):
    """Features of n patches with C channels. For a batch of images, each field has a leading axis B."""

    bands: Tensor  # (n, C × bands) log powers along the opponent colour axes, relative to `unit`².
    descriptors: Tensor  # (n, `count_descriptors(C)`) saturation, brightness and homogeneity.
    relative_brightness: Tensor  # (n, 2) (patch mean − `brightness_limits`) / `brightness_spans`, >= 0.
    unit: Tensor  # Mid-frequency amplitude of the smooth patches. This and the next two are in pixel units.
    brightness_limits: Tensor  # (2,) the lowest and the highest patch mean.
    brightness_spans: Tensor  # (2,) the average patch mean − `brightness_limits` ± `unit`; the second is < 0.


@cache
@torch.inference_mode(False)
def get_band_windows() -> Tensor:
    """Return overlapping windows (bands, SPECTRUM_SIZE²) in radius and direction, which sum to one."""
    frequencies = torch.arange(SPECTRUM_SIZE, dtype=torch.float32, device="cpu")
    vertical, horizontal = (t.flatten() for t in torch.meshgrid(frequencies, frequencies, indexing="ij"))
    radius = torch.hypot(vertical, horizontal).clamp(_RING_RADII[0], _RING_RADII[-1])
    knots = torch.tensor(_RING_RADII, device="cpu")
    ring_coordinate = ((radius[:, None] - knots[:-1]) / knots.diff()).clamp(0, 1).sum(1)
    rings = (1 - (ring_coordinate - torch.arange(len(knots), device="cpu")[:, None]).abs()).relu()
    angle = torch.atan2(vertical, horizontal) * (4 / math.pi)
    sectors = torch.stack([(1 - (angle - k).abs()).relu() for k in range(_SECTOR_COUNT)])
    low_rings, directional_rings = rings[:_ISOTROPIC_LOW_RING_COUNT], rings[_ISOTROPIC_LOW_RING_COUNT:-1]
    return torch.cat([low_rings, (directional_rings[:, None] * sectors).flatten(0, 1), rings[-1:]])


def count_descriptors(channel_count: int) -> int:
    homogeneity_count = _RESOLUTION_COUNT * _HOMOGENEITY_DESCRIPTOR_COUNT * channel_count
    colour_count = _COLOUR_DESCRIPTOR_COUNT * (channel_count > 1)
    luma_count = _SPARSITY_DESCRIPTOR_COUNT + _TWO_LEVEL_DESCRIPTOR_COUNT
    return _SHARED_DESCRIPTOR_COUNT + homogeneity_count + colour_count + luma_count


def compute_batch_features(patches: Tensor, jpeg_steps: Tensor, usable: Tensor) -> PatchFeatures:
    """Return the features of `patches` (B, n, 1 or 3, SPECTRUM_SIZE, SPECTRUM_SIZE).

    Patches that are not `usable` (B, n) must be copies of usable ones.
    """
    low, high = patches.amin((1, 2, 3, 4), keepdim=True), patches.amax((1, 2, 3, 4), keepdim=True)
    saturation = [(patches == value).flatten(2).float().mean(2, keepdim=True).sqrt() for value in (low, high)]
    patches = ((patches - low) / (high - low)).float()  # Avoids overflow and underflow of squares.
    low, extent = low.flatten(), (high - low).flatten()
    means = patches.mean((3, 4), keepdim=True)
    details = to_opponent((patches - means).flatten(0, 1)).unflatten(0, usable.shape)
    powers = average_bands(compute_dct_powers(details))
    log_powers = (powers[:, :, 0, _REFERENCE_BANDS] + _LOG_EPSILON).log().mean(2)
    reference_power = compute_masked_quartile(log_powers, usable).exp()
    unit, brightness = reference_power.sqrt(), means.mean((2, 3, 4))
    limits, mean = torch.stack(brightness.aminmax(dim=1), 1), compute_masked_mean(brightness, usable)
    distances = (mean[:, None] - limits).abs() + unit[:, None]
    spans = torch.stack([distances[:, 0], -distances[:, 1]], 1)
    relative_brightness = (brightness[..., None] - limits[:, None]) / spans[:, None]
    log_brightness = (relative_brightness + _BRIGHTNESS_FLOOR).log()

    details = (details / unit.view(-1, 1, 1, 1, 1)).flatten(0, 1)
    contrast = compute_masked_mean((brightness - mean[:, None]).square(), usable).sqrt() / unit
    log_contrast = (contrast.clamp(max=_MAX_CONTRAST) + _CONTRAST_FLOOR).log() / _LOG_CONTRAST_DIVISOR
    image_descriptors = torch.stack([log_contrast, (jpeg_steps / extent / unit).float().log1p()], 1)
    descriptors = [*saturation, log_brightness[..., :1], brightness[..., None]]
    sparsity, two_levels = (
        measure(details[:, :1]).unflatten(0, usable.shape)
        for measure in (_measure_sparsity, _measure_two_levels)
    )
    descriptors.append(image_descriptors[:, None].expand(*usable.shape, -1))
    for _ in range(_RESOLUTION_COUNT):
        descriptors += [descriptor.unflatten(0, usable.shape) for descriptor in _measure_homogeneity(details)]
        details = 2 * avg_pool2d(details, 2)  # The factor preserves the variance of white noise.
    if patches.shape[2] > 1:  # Each channel relative to the mean over channels.
        log_fine_power = (
            _compute_laplacian(patches / unit.view(-1, 1, 1, 1, 1)).square().mean((3, 4)) + _POWER_FLOOR
        ).log()
        descriptors.append(_CHANNEL_POWER_SCALE * (log_fine_power - log_fine_power.mean(2, keepdim=True)))
        descriptors.append(_CHANNEL_MEAN_SCALE * (means.flatten(2) - brightness[..., None]))
    bands = (powers.flatten(2) / reference_power[:, None, None] + _POWER_FLOOR).clamp(max=_MAX_POWER).log()
    return PatchFeatures(
        bands,
        torch.cat([*descriptors, sparsity, log_brightness[..., 1:], two_levels], 2),
        relative_brightness,
        unit * extent,
        low[:, None] + limits * extent[:, None],
        spans * extent[:, None],
    )


def get_contrast(descriptors: Tensor) -> Tensor:
    """Return the standard deviation (B,) of the patches' means, relative to `unit`."""
    return (_LOG_CONTRAST_DIVISOR * descriptors[:, 0, _CONTRAST_INDEX]).exp() - _CONTRAST_FLOOR


def average_bands(spectra: Tensor) -> Tensor:
    """Return the mean power (..., bands) of `spectra` (..., SPECTRUM_SIZE, SPECTRUM_SIZE) in each band."""
    return spectra.flatten(-2) @ get_cached_constant(_build_band_weights, like=spectra).T


def _build_band_weights() -> Tensor:
    """Return each band's window without the DC frequency, normalised to sum one."""
    windows = get_band_windows() * (torch.arange(SPECTRUM_SIZE**2, device="cpu") > 0)
    return windows / windows.sum(1, keepdim=True)


def _compute_laplacian(x: Tensor) -> Tensor:
    return (
        x[..., 1:-1, 1:-1] - (x[..., 2:, 1:-1] + x[..., :-2, 1:-1] + x[..., 1:-1, 2:] + x[..., 1:-1, :-2]) / 4
    )


def _measure_sparsity(luma: Tensor) -> Tensor:
    """Return descriptors (n, 4) of the pixels between the edges of `luma` (n, 1, h, w).

    They are the mean log power of the 2×2 diagonal details, the log power of the quietest 4×4 block, the
    fraction of equal neighbours, and the skewness. Print, codes and stars are sparse; noise is not.
    """
    differences = luma.diff(dim=3)
    power = (differences.diff(dim=2) / 2).square().clamp(max=_MAX_POWER) + _QUIET_POWER_FLOOR
    min_block_power = avg_pool2d(power, _LOCAL_ENERGY_SIDE).amin((2, 3))
    squares = luma.square()
    skewness = (squares * luma).mean((2, 3)) / (squares.mean((2, 3)) + _POWER_FLOOR) ** 1.5
    log_powers = torch.cat([power.log().mean((2, 3)), min_block_power.log()], 1) / _QUIET_LOG_POWER_DIVISOR
    return torch.cat([log_powers, 1 - differences.sign().abs().mean((2, 3)), skewness.asinh()], 1)


def _measure_two_levels(luma: Tensor) -> Tensor:
    """Return descriptors (n, 7) of the parts of `luma` (n, 1, h, w) below and above its mean, which is zero.

    They are each part's log variance and the log variance of its quiet 2×2 blocks, the log variance of the
    quietest 4×4 block, the balance of the parts, and the log kurtosis. In print, line art and codes, only
    noise varies within a part.
    """
    pixels = luma.flatten(1)
    parts = torch.stack([pixels.clamp(max=0), pixels.clamp(min=0)], 1)
    fractions = parts.sign().mean(2).abs().clamp(min=1 / pixels.shape[1])
    part_variances = parts.square().mean(2) / fractions - (parts.mean(2) / fractions).square()
    squares = pixels.square().clamp(max=_MAX_POWER) + _POWER_FLOOR
    kurtosis = squares.square().mean(1, keepdim=True) / squares.mean(1, keepdim=True).square()

    block_means, block_variances = _measure_blocks(luma)
    is_dark = (block_means < 0).flatten(1).to(luma)
    weights = torch.stack([is_dark, 1 - is_dark], 1) + _QUIET_POWER_FLOOR
    inverse_deviations = (block_variances.flatten(2).clamp(max=_MAX_POWER) + _POWER_FLOOR).rsqrt()
    quiet_variances = (weights.sum(2) / (weights * inverse_deviations).sum(2)).square()
    min_variance = (_measure_blocks(block_means)[1] + avg_pool2d(block_variances, 2)).amin((2, 3))
    variances = torch.cat([part_variances, quiet_variances, min_variance], 1).clamp(0, _MAX_POWER)
    log_variances = (variances + _POWER_FLOOR).log() / _QUIET_LOG_POWER_DIVISOR
    return torch.cat([log_variances, fractions.diff(), kurtosis.log() - _LOG_KURTOSIS_OFFSET], 1)


def _measure_blocks(x: Tensor) -> tuple[Tensor, Tensor]:
    """Return the mean and the variance of the disjoint 2×2 blocks of `x` (..., h, w)."""
    corners = torch.stack([x[..., i::2, j::2] for i in range(2) for j in range(2)])
    means = corners.mean(0)
    return means, (corners - means).square().mean(0)


def _measure_homogeneity(details: Tensor) -> list[Tensor]:
    """Return the spatial variation and kurtosis of the Laplacian's energy, and the gradient's anisotropy.

    All are low for noise, and higher for edges and most textures.
    """
    energy = _compute_laplacian(details).square() + _POWER_FLOOR
    mean_energy = energy.mean((2, 3))
    row_differences, column_differences = details.diff(dim=2)[..., 1:], details.diff(dim=3)[..., 1:, :]
    row_energy = row_differences.square().mean((2, 3))
    column_energy = column_differences.square().mean((2, 3))
    cross_energy = (row_differences * column_differences).mean((2, 3))
    mean_log_energy = avg_pool2d(energy, _LOCAL_ENERGY_SIDE).log().mean((2, 3))
    return [
        _ENERGY_VARIATION_SCALE * (mean_energy.log() - mean_log_energy).log1p(),
        (energy.square().mean((2, 3)) / mean_energy.square()).log() - _LOG_KURTOSIS_OFFSET,
        _ANISOTROPY_SCALE
        * torch.hypot(row_energy - column_energy, 2 * cross_energy)
        / (row_energy + column_energy + _POWER_FLOOR),
    ]
