"""The noise network's prediction for a batch, converted to the parameters of `Noise`."""

from typing import NamedTuple

import torch
from torch import Tensor

from stm.numerics.linalg import can_read_without_sync, may_contain_true, to_widest_float
from stm.restoration.noise.clipping import detect_clipping
from stm.restoration.noise.features import compute_batch_features
from stm.restoration.noise.model import Noise, build_unchecked_noise
from stm.restoration.noise.network import compute_relative_variances, load_bundled_network
from stm.restoration.noise.sampling import (
    compute_masked_mean,
    compute_masked_median,
    extract_boxes,
)
from stm.restoration.noise.spectra import (
    SPECTRUM_SIZE,
    compute_neighbour_correlation,
    compute_patch_variances,
)
from stm.restoration.noise.spectrum_correction import correct_spectra

_MAX_MISSING_FRACTION = 0.06  # Of a usable patch.
_MIN_LOG_LEVEL_RANGE = 0.12  # Channels whose log σ differ by less get one common σ.
_BOUND_TOLERANCE = 2  # A linear variance function overestimates the dark regions of speckle by this.
_MIN_SLOPE = 0.05  # A smaller change of the variance with brightness is not worth stabilising.
_MAX_WHITE_CORRELATION = 0.1  # The predicted spectrum must agree with the classification as white.
_VALUES_PER_CHANNEL = 2 + SPECTRUM_SIZE**2  # σ, gain and spectrum, in a row of `fit_noise`.


class NoiseSummary(NamedTuple):
    """The first columns of a row of `fit_noise`. The channels' σ, gains and spectra follow."""

    patch_count: float
    is_white: float = 0
    has_gain: float = 0
    has_channel_levels: float = 0
    typical_sigma: float = 0
    block_sigma: float = 0  # The standard deviation within the 2×2 blocks of the median patch.
    offset: float = 0
    low: float = 0
    high: float = 0
    jpeg_step: float = 0

    def exceeds_bound(self, max_block_sigma: float) -> bool:
        """Return whether the image is too quiet for this noise. JPEG hides errors up to its step."""
        # Without light there is no shot noise, so a background at the lower limit may be constant.
        if self.has_gain and max_block_sigma > 0 and self.offset <= self.low:
            return False
        return self.block_sigma > max(_BOUND_TOLERANCE * max_block_sigma, self.jpeg_step)


def fit_noise(
    pixels: Tensor, observed: Tensor | None, jpeg_steps: Tensor, positions: Tensor, min_count: int
) -> Tensor:
    """Run the network and return one row of parameters per volume, laid out as `NoiseSummary` describes.

    Only `patch_count` is valid in a row with fewer than `min_count` usable patches.
    """
    channel_count, (patches, usable) = pixels.shape[1], _extract_patches(pixels, observed, positions)
    counts = to_widest_float(usable.sum(1, keepdim=True))
    if not may_contain_true(counts >= min_count):
        return counts.repeat(1, len(NoiseSummary._fields) + channel_count * _VALUES_PER_CHANNEL)
    features = compute_batch_features(patches, jpeg_steps, usable)
    log_powers, slope, levels, logits = map(
        to_widest_float, load_bundled_network(channel_count, pixels.device)(features, usable)
    )
    is_white, powers = logits[:, 0] > 0, log_powers.exp()
    has_gain = (logits[:, 1] > 0) & (slope.abs() > _MIN_SLOPE)
    is_white &= compute_neighbour_correlation(powers).abs() < _MAX_WHITE_CORRELATION
    block_power = compute_patch_variances(powers.mean(1, keepdim=True), 2, 2)[:, 1:].mean(1)
    powers = correct_spectra(powers, slope * has_gain, jpeg_steps > 0)
    # The variance is lowest at the brightness `origin`, and grows towards the sign of `span`.
    unit, is_rising = to_widest_float(features.unit), slope >= 0
    origin, span = (
        to_widest_float(pair[:, 0].where(is_rising, pair[:, 1]))
        for pair in (features.brightness_limits, features.brightness_spans)
    )
    variance = powers.mean((1, 2, 3)) * unit**2
    has_levels = levels.amax(1) - levels.amin(1) > _MIN_LOG_LEVEL_RANGE
    levels = levels.exp().where(has_levels[:, None], 1)
    gain = (variance * slope.abs() / span).where(has_gain, 0)
    lowest, highest = (to_widest_float(t) for t in pixels.flatten(1).aminmax(dim=1))
    offset = (origin - span / slope.abs()).clamp(lowest, highest).where(has_gain, 0)
    relative_variances = compute_relative_variances(slope, features.relative_brightness)
    mean_variance = variance * compute_masked_mean(relative_variances, usable)
    block_sigma = unit * (block_power * compute_masked_median(relative_variances, usable)).sqrt()
    # A stationary model takes the variance at the median pixel, since stars raise the means of most patches.
    median_pixel = to_widest_float(compute_masked_median(patches[..., 0, 0].mean(2), usable))
    median_variance = variance * (1 + slope.abs() * ((median_pixel - origin) / span).relu())
    sigma = (variance + gain * (offset - origin)).relu().where(has_gain, median_variance).sqrt()
    sigmas, gains = sigma[:, None] * levels, gain[:, None] * levels**2
    means = patches.mean((3, 4))
    deviations = (sigmas[:, None] ** 2 + (gains[:, None] * (means - offset[:, None, None])).relu()).sqrt()
    limits = detect_clipping(patches, usable, means, deviations.to(patches))
    scalars = torch.stack([is_white, has_gain, has_levels, mean_variance.sqrt(), block_sigma, offset], 1)
    return torch.cat([counts, scalars, limits, jpeg_steps[:, None], sigmas, gains, powers.flatten(1)], 1)


def read_summaries(rows: Tensor) -> list[NoiseSummary]:
    """Return the first columns of the `rows` of `fit_noise`, which are on the host."""
    return [NoiseSummary(*row) for row in rows[:, : len(NoiseSummary._fields)].tolist()]


def build_noises(summaries: list[NoiseSummary], rows: Tensor) -> list[Noise]:
    """Build each volume's `Noise` from the `rows` of `fit_noise`, which are on the host."""
    values = rows[:, len(NoiseSummary._fields) :]
    channel_count = values.shape[1] // _VALUES_PER_CHANNEL
    sigmas, gains, powers = values.tensor_split([channel_count, 2 * channel_count], 1)
    offsets = rows[:, NoiseSummary._fields.index("offset"), None]
    tables = powers.float().unflatten(1, (-1, SPECTRUM_SIZE, SPECTRUM_SIZE))
    noises = []
    for i, summary in enumerate(summaries):
        level_count, fields = channel_count if summary.has_channel_levels else 1, {}
        if not summary.is_white:
            chroma = tables[i, 1:] if channel_count > 1 else None
            fields = {"spectrum": tables[i, :1], "chroma": chroma, "quantisation": summary.jpeg_step}
        sigma, gain = sigmas[i, :level_count], gains[i, : level_count if summary.has_gain else 1]
        noises.append(
            build_unchecked_noise(sigma, gain, offsets[i], clipping=(summary.low, summary.high), **fields)
        )
    return noises


def _extract_patches(pixels: Tensor, observed: Tensor | None, positions: Tensor) -> tuple[Tensor, Tensor]:
    """Return patches (B, n, C, h, w) and the mask (B, n) of the nearly complete, non-constant ones.

    Unusable patches are dropped, or replaced by a copy of a usable one.
    """
    patches = extract_boxes(pixels, positions, (1, SPECTRUM_SIZE, SPECTRUM_SIZE))[:, :, :, 0]
    usable = (patches != patches[..., :1, :1]).flatten(2).any(2)
    if observed is not None:
        observed_fractions = (
            extract_boxes(observed, positions, (1, SPECTRUM_SIZE, SPECTRUM_SIZE)).flatten(2).float().mean(2)
        )
        usable &= observed_fractions >= 1 - _MAX_MISSING_FRACTION
    if can_read_without_sync(usable) and len(usable) == 1:  # Dropping unusable patches saves work.
        return patches[usable][None], usable[usable][None]
    first_usable = patches.take_along_dim(usable.byte().argmax(1).view(-1, 1, 1, 1, 1), 1)
    return patches.where(usable[..., None, None, None], first_usable), usable
