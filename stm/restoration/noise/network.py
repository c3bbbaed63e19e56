"""A small network that separates noise from texture, given the features of an image's patches.

Maximum likelihood alone confuses the two. The network predicts each patch's weight in each band and the
part of its power that is noise. The weighted mean and the regression on brightness are not learned.
"""

from functools import cache
from importlib.resources import as_file, files
from typing import NamedTuple

import torch
from torch import Tensor, nn

from stm.numerics.private_generator import PrivateGenerator
from stm.numerics.transfers import get_cached_constant
from stm.numerics.transforms import call_outside_transforms
from stm.restoration.noise.features import PatchFeatures, count_descriptors, get_band_windows
from stm.restoration.noise.spectra import SPECTRUM_SIZE
from stm.storage import archive

FORMAT = "stm-noise-network"

# The bundled noise networks were trained with these values. After changing one, retrain them with
# scripts/train_noise_network.py.
_WIDTH = 96
_HEAD_COUNT = 4
_LAYER_COUNT = 3
_LOGIT_COUNT = 2  # See `NoisePrediction.logits`.
_LOG_POWER_DIVISOR = 2  # Brings log powers to a magnitude of about one.
_MAX_LOG_RATIO = 3  # Of a power to its prediction. Beyond it, the power is texture or has been clipped.
_FIRST_SLOPE_BAND = 5  # The lower luma bands are mostly texture, so the slope is fitted without them.
_BAND_CORRECTION_SCALE = 0.3  # This and the next two keep the learned corrections small at initialisation.
_SPECTRUM_CORRECTION_SCALE = 0.1
_CHANNEL_LEVEL_SCALE = 0.1
_SLOPE_CANDIDATE_COUNT = 32  # Of each sign.
_MAX_LOG_SLOPE = 6  # Of log(1 + |slope|).
_SLOPE_SHARPNESS = 60  # A candidate's weight is its residual variance to the power of minus this.
_RESIDUAL_VARIANCE_FLOOR = 1e-3


class NoisePrediction(NamedTuple):
    """The network's output. A patch's noise power is exp(log_spectra) · (1 + |slope| · b) · unit².

    Here b is the first column of `relative_brightness`, or the second if `slope` < 0, for a variance that
    falls with brightness. It and `unit` are fields of `PatchFeatures`.
    """

    log_spectra: Tensor  # (B, C, SPECTRUM_SIZE, SPECTRUM_SIZE)
    slope: Tensor  # (B,)
    log_channel_levels: Tensor  # (B, C) log σ of each channel, minus the mean over channels.
    logits: Tensor  # (B, 2) that the noise is white, and that its variance depends on brightness.


class NoiseNetwork(nn.Module):
    """Predicts the noise of images with 1 or 3 `channels`. Its attribute names are stored keys."""

    def __init__(self, channels: int) -> None:
        super().__init__()
        self.channels, band_count = channels, channels * len(get_band_windows())
        self.embedding = nn.Linear(band_count + count_descriptors(channels), _WIDTH)
        self.feedback = nn.Linear(band_count, _WIDTH)
        self.patch_layers = nn.ModuleList(nn.Linear(_WIDTH, _WIDTH) for _ in range(_LAYER_COUNT))
        self.pooling_layers = nn.ModuleList(_Pooling() for _ in range(_LAYER_COUNT))
        self.patch_head = nn.Linear(_WIDTH, 2 * band_count + 2)
        self.summary = nn.Linear(_WIDTH + band_count + 1, 2 * _WIDTH)
        self.output_head = nn.Linear(2 * _WIDTH, band_count + channels + _LOGIT_COUNT)
        self.spectrum_head = nn.Linear(2 * _WIDTH, channels * SPECTRUM_SIZE**2)

    def forward(
        self, features: PatchFeatures, usable: Tensor | None = None, pass_count: int = 2
    ) -> NoisePrediction:
        """Predict the noise from batched `features`. Patches that are not `usable` (B, n) get no weight.

        Each later pass also reads every patch's power relative to the previous pass's prediction.
        """
        log_mask = 0.0 if usable is None else usable.float().log()[..., None]
        inputs = torch.cat([features.bands / _LOG_POWER_DIVISOR, features.descriptors], 2)
        embedded = hidden = self.embedding(inputs)
        for _ in range(pass_count - 1):
            with torch.no_grad():
                log_ratios = self._run_pass(hidden.relu(), features, log_mask)[1]
            hidden = embedded + self.feedback(log_ratios.clamp(-_MAX_LOG_RATIO, _MAX_LOG_RATIO))
        return self._run_pass(hidden.relu(), features, log_mask)[0]

    def _run_pass(
        self, hidden: Tensor, features: PatchFeatures, log_mask: Tensor | float
    ) -> tuple[NoisePrediction, Tensor]:
        """Return a prediction, and the log ratios (B, n, C × bands) of the patches' powers to it."""
        context = hidden.new_zeros(len(hidden), _WIDTH)
        for layer, pool in zip(self.patch_layers, self.pooling_layers, strict=True):
            hidden = hidden + (layer(hidden) + context[:, None]).relu()
            context = context + pool(hidden, log_mask)
        band_count = features.bands.shape[2]
        band_logits, texture, slope_logits, luma_texture = (
            self.patch_head(hidden).float().split([band_count, band_count, 1, 1], 2)
        )
        luma = features.bands[..., _FIRST_SLOPE_BAND : len(get_band_windows())].mean(2)
        slope_weights = (slope_logits + log_mask)[..., 0].softmax(1)
        slope = _fit_variance_slope(luma - luma_texture[..., 0], slope_weights, features.relative_brightness)
        log_variances = compute_relative_variances(slope, features.relative_brightness).log()
        log_powers = features.bands - log_variances[..., None]
        bands = ((band_logits + log_mask).softmax(1) * (log_powers - texture)).sum(1)
        pooled = torch.cat([context, bands / _LOG_POWER_DIVISOR, slope.abs().log1p()[:, None]], 1)
        summary = self.summary(pooled).relu()
        correction, log_levels, logits = (
            self.output_head(summary).float().split([band_count, self.channels, _LOGIT_COUNT], 1)
        )
        bands = bands + _BAND_CORRECTION_SCALE * correction
        with torch.autocast(bands.device.type, enabled=False):
            windows = get_cached_constant(get_band_windows, like=bands)
            log_spectra = bands.unflatten(1, (self.channels, -1)) @ windows
        spectrum_correction = self.spectrum_head(summary).view_as(log_spectra)
        log_spectra = log_spectra + _SPECTRUM_CORRECTION_SCALE * spectrum_correction
        prediction = NoisePrediction(
            log_spectra.unflatten(2, (SPECTRUM_SIZE, SPECTRUM_SIZE)),
            slope,
            _CHANNEL_LEVEL_SCALE * (log_levels - log_levels.mean(1, True)),
            logits,
        )
        return prediction, log_powers - bands[:, None]


class _Pooling(nn.Module):
    """Multi-head attention pooling over the patches of each image."""

    def __init__(self) -> None:
        super().__init__()
        self.attention, self.merge = nn.Linear(_WIDTH, _HEAD_COUNT), nn.Linear(_HEAD_COUNT * _WIDTH, _WIDTH)
        self.out = nn.Linear(_WIDTH, _WIDTH)

    def forward(self, hidden: Tensor, log_mask: Tensor | float) -> Tensor:
        weights = (self.attention(hidden) + log_mask).mT.softmax(2)
        return self.out(self.merge((weights @ hidden).flatten(1)).relu())


def compute_relative_variances(slope: Tensor, relative_brightness: Tensor) -> Tensor:
    """Return 1 + |`slope`| · b (B, n), as `NoisePrediction` defines it."""
    rising, falling = relative_brightness.unbind(2)
    return 1 + (slope[:, None] * rising).maximum(-slope[:, None] * falling)


def _fit_variance_slope(log_variances: Tensor, weights: Tensor, brightness: Tensor) -> Tensor:
    """Return the slope (B,) whose `compute_relative_variances` best fit `log_variances` (B, n).

    The result is a soft argmin of the weighted squared error over a grid of candidates.
    """
    magnitudes = torch.linspace(0, _MAX_LOG_SLOPE, _SLOPE_CANDIDATE_COUNT, device=brightness.device)
    curves = (1 + brightness[..., None] * magnitudes.expm1()).log().flatten(2)
    residuals, weights = log_variances[..., None] - curves, weights[:, None]
    with torch.autocast(brightness.device.type, enabled=False):
        variance = (weights @ (residuals - weights @ residuals).square())[:, 0]
    candidate_weights = (-_SLOPE_SHARPNESS * (variance + _RESIDUAL_VARIANCE_FLOOR).log()).softmax(1)
    log_slope = (candidate_weights * torch.cat([magnitudes, -magnitudes])).sum(1)
    return log_slope.sign() * log_slope.abs().expm1()


@cache
@torch.inference_mode(False)
def load_bundled_network(channels: int, device: torch.device) -> NoiseNetwork:
    def create_network() -> NoiseNetwork:
        with PrivateGenerator(), torch.device("cpu"):
            return NoiseNetwork(channels).float().requires_grad_(False)

    network = call_outside_transforms(create_network)
    with as_file(files("stm") / "assets" / f"noise-{channels}.safetensors") as path:
        network.load_state_dict(archive.read(path, FORMAT))
    return call_outside_transforms(lambda: network.to(device))
