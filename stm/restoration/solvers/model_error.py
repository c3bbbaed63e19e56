"""Estimates from a blurred image how far it departs from the model y = kernel ∗ x + noise.

An exact blur removes the frequencies at which the kernel's transfer function K vanishes. Power that y keeps
there is model error, and is what a deconvolution amplifies into ringing. So y's periodogram is fitted by
S · (|K|² + ε² · (1 − |K|²)) + c, with Whittle's likelihood. S is a smooth scene spectrum, c is white noise,
and ε is the kernel's error. The fit is repeated in linear light, which wins if it leaves less error.
"""

import math
from itertools import compress
from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn.functional import pad

from stm.numerics.transfers import copy_to_device, copy_to_host, get_cached_constant
from stm.operators import Blur
from stm.operators.grid import compute_local_mean
from stm.restoration.solvers.periodograms import (
    build_frequencies,
    build_sine_taper,
    compute_expected_power,
    compute_gradient_periodograms,
    compute_gradient_power,
    extract_windows,
)
from stm.restoration.solvers.stopband import estimate_stopband_sigma

CAMERA_GAMMA = 2.2
_TONE_CURVE_OFFSET = 0.03  # of white; bounds the slope at black, as sRGB's linear segment does

# A sensor's limit shows as a spike in the histogram at the maximum.
_MIN_CLIPPED_COUNT = 8
CLIPPING_TOLERANCE = 0.02  # of the range; compression and noise move clipped values by this much
_MIN_CLIPPED_SHARE = 0.3  # of the values within that tolerance, the fraction that equals the maximum

_CLIPPING_RADIUS = 6  # pixels this near a clipped one are left out of the fit

_WINDOW_SIZE, _MAX_WINDOWS_PER_AXIS = 256, 4
_MIN_WINDOW_SIZE = 48  # a smaller window has too few frequencies for the fit
_MIN_FREQUENCY, _MAX_FREQUENCY = 0.015, 0.25  # in cycles per pixel; ringing is strongest in this band
_MAX_REMOVED_POWER = 0.05  # a kernel whose |K|² exceeds this in the whole band reveals no error, nor rings
# Beads or stars on a dark field have no smooth spectrum or tone curve, and are left to the Poisson solver.
_DARK_LEVEL, _MIN_DARK_FIELD_FRACTION = 0.1, 0.75
_KERNEL_ERRORS = (0, 0.005, 0.01, 0.018, 0.027, 0.04, 0.06, 0.09, 0.135, 0.2, 0.3)  # the candidates for ε
_SCORING_ITERATION_COUNT = 8
_SCORING_DAMPING = 1.0
_STANDARD_ERROR_COUNT = 2.0  # by which log c is reduced, since a weak blur leaves it undetermined
_TAIL_INDEX = 3.0  # of the Lomax law of a periodogram's values, since periodic textures give it spikes
# Selected on simulations from the BSDS500 training images.
# The gradients of a scene have a nearly flat spectrum. One that rises faster than this power of the
# frequency is penalised: it is more likely noise, or a kernel wider than the blur.
_MAX_SLOPE = 0.4
# The penalty is weak unless the image is clipped: else point sources, whose spectrum rises, are in the fit.
_WEAK_SLOPE_PRECISION, _STRONG_SLOPE_PRECISION = 60.0, 600.0
# In nats above the best fit: the loss up to which an ε is plausible, and from which ε = 0 is rejected.
_PLAUSIBLE_LOSS, _SIGNIFICANT_LOSS = 3.5, 5.5


class ModelError(NamedTuple):
    """How one image departs from a linear blur with an exact kernel. Levels are in the image's units."""

    black: float
    white: float
    is_clipped: bool = False  # whether values at `white` are only lower bounds
    kernel_error: float = 0.0  # ε: the root of the kernel's summed squared errors
    gamma: float = 1.0  # the exponent that converts values to the linear light in which the blur acts
    sigma: float = (
        0.0  # of the noise that a deconvolution amplifies, which may exceed that at high frequencies
    )

    @property
    def is_significant(self) -> bool:
        return self.is_clipped or self.kernel_error > 0 or self.gamma != 1

    def normalise(self, y: Tensor) -> Tensor:
        return (y - self.black) / (self.white - self.black)

    def denormalise(self, x: Tensor) -> Tensor:
        return self.black + (self.white - self.black) * x

    def find_clipped(self, normalised: Tensor) -> Tensor:
        return normalised >= (1 - CLIPPING_TOLERANCE if self.is_clipped else math.inf)


class ToneCurve(NamedTuple):
    """A power law between encoded values, with black at 0 and white at 1, and linear light."""

    gamma: float

    def decode(self, values: Tensor) -> Tensor:
        return (values.relu() + _TONE_CURVE_OFFSET) ** self.gamma

    def encode(self, light: Tensor) -> Tensor:
        return light.clamp(min=_TONE_CURVE_OFFSET**self.gamma) ** (1 / self.gamma) - _TONE_CURVE_OFFSET

    def compute_slope(self, values: Tensor) -> Tensor:
        """Return the derivative of `decode`."""
        return self.gamma * (values.relu() + _TONE_CURVE_OFFSET) ** (self.gamma - 1)


@torch.no_grad()
def estimate_model_error(y: Tensor, blur: Blur, sigma: Tensor) -> ModelError:
    """Estimate the model error of one image y (1, C, H, W), whose noise is about `sigma` (1,)."""
    [error] = detect_clipping(y)
    if min(y.shape[2:]) < _MIN_WINDOW_SIZE or error.white <= error.black:
        return error
    windows = error.normalise(extract_windows(y, _WINDOW_SIZE, _WINDOW_SIZE, _MAX_WINDOWS_PER_AXIS))
    taper = _build_taper(error.find_clipped(windows), windows)
    frequencies = get_cached_constant(build_frequencies, *windows.shape[2:], like=windows)
    band = copy_to_device(_build_band_indices(*windows.shape[2:]), y.device)
    curves = ToneCurve(1.0), ToneCurve(CAMERA_GAMMA)
    periodograms = torch.stack(
        [compute_gradient_periodograms(curve.decode(windows), taper).mean((0, 1)) for curve in curves]
    )
    noise_gains = torch.stack([(curve.compute_slope(windows) * taper).square().mean() for curve in curves])
    kernel_power = compute_expected_power(blur, taper).flatten()[band]
    fits = _fit_spectra(
        periodograms.flatten(1)[:, band] / noise_gains[:, None],
        kernel_power,
        frequencies.flatten(1)[:, band],
        (sigma / (error.white - error.black)).square(),
        _STRONG_SLOPE_PRECISION if error.is_clipped else _WEAK_SLOPE_PRECISION,
    )
    dark_fraction = (windows < windows.min().lerp(windows.max(), _DARK_LEVEL)).float().mean()
    losses, variances, stopband_sigma, min_power, dark_fraction = copy_to_host(
        *fits, estimate_stopband_sigma(y, blur), kernel_power.min(), dark_fraction
    )
    is_dark_field = dark_fraction > _MIN_DARK_FIELD_FRACTION and y.shape[1] != 3 and not error.is_clipped
    if min_power > _MAX_REMOVED_POWER or is_dark_field:
        return error
    error = error._replace(sigma=float(stopband_sigma.nan_to_num(0, 0)))
    return _select_model(error, losses - losses.amin(1, keepdim=True), variances)


def _select_model(error: ModelError, excess_losses: Tensor, variances: Tensor) -> ModelError:
    """Complete `error` from the fits (tone curve, candidate ε), whose losses are relative to the best ε's."""
    encoded_evidence, linear_evidence = excess_losses[:, 0].tolist()  # against an exact kernel
    is_linear_light = linear_evidence < min(encoded_evidence / 2, encoded_evidence - _PLAUSIBLE_LOSS)
    losses, variances = excess_losses[int(is_linear_light)], variances[int(is_linear_light)]
    if not (losses + variances).isfinite().all():
        return error
    is_plausible = losses < _PLAUSIBLE_LOSS
    # The largest plausible ε, since ringing harms more than smoothing.
    kernel_error = max(compress(_KERNEL_ERRORS, is_plausible.tolist()))
    is_inexact = losses[0] > _SIGNIFICANT_LOSS
    variance = variances[is_plausible].min() if is_inexact else variances[0]
    return error._replace(
        kernel_error=kernel_error if is_inexact else 0.0,
        gamma=CAMERA_GAMMA if is_linear_light else 1.0,
        sigma=max(error.sigma, (error.white - error.black) * float(variance.sqrt())),
    )


def detect_clipping(y: Tensor) -> list[ModelError]:
    """Return the levels of each image of y, and whether it is clipped, with one synchronisation."""
    low, high = y.detach().flatten(1).aminmax(dim=1, keepdim=True)
    limits = high, high.lerp(low, CLIPPING_TOLERANCE)
    counts = torch.stack([(y.flatten(1) >= limit).count_nonzero(1) for limit in limits], 1)
    levels, counts = copy_to_host(torch.cat([low.clamp(max=0), high], 1), counts)
    return [
        ModelError(black, white, is_clipped=_is_spike(max_count, near_max_count, y[0].numel()))
        for (black, white), (max_count, near_max_count) in zip(levels.tolist(), counts.tolist(), strict=True)
    ]


def _is_spike(max_count: int, near_max_count: int, sample_count: int) -> bool:
    min_count = max(_MIN_CLIPPED_COUNT, _MIN_CLIPPED_SHARE * near_max_count)
    return max_count >= min_count and near_max_count < sample_count


def _build_taper(is_clipped: Tensor, like: Tensor) -> Tensor:
    """Return sine windows (n, 1, h, w) that also vanish around clipped pixels, which follow no spectrum."""
    is_near = compute_local_mean(is_clipped.any(1, keepdim=True).to(like), _CLIPPING_RADIUS) > 0
    return build_sine_taper(like) * (1 - compute_local_mean(is_near.to(like), _CLIPPING_RADIUS // 2)) ** 2


def _build_band_indices(height: int, width: int) -> Tensor:
    radii = build_frequencies(height, width).norm(dim=0).flatten()
    return ((radii > _MIN_FREQUENCY) & (radii < _MAX_FREQUENCY)).nonzero()[:, 0]


def _build_scene_basis(frequencies: Tensor) -> Tensor:
    """Return the basis (n, 11) of log S: a power law with curvature, and harmonics of the orientation."""
    radii, angles = (frequencies.norm(dim=0) / _MAX_FREQUENCY).log(), torch.atan2(*frequencies)
    harmonics = [wave(order * angles) for order in (2, 4, 6) for wave in (torch.cos, torch.sin)]
    return torch.stack(
        [torch.ones_like(radii), radii, radii * harmonics[0], radii * harmonics[1], *harmonics], 1
    )


def _fit_spectra(
    periodograms: Tensor, kernel_power: Tensor, frequencies: Tensor, variance: Tensor, slope_precision: float
) -> tuple[Tensor, Tensor]:
    """Fit S and c by Fisher scoring, for each of `periodograms` (m, n) and each of `_KERNEL_ERRORS`.

    Return the negative log-posteriors and lower bounds of c, both (m, len(_KERNEL_ERRORS)).
    `variance` is the initial c, and `slope_precision` is that of the prior on S's slope.
    """
    basis, tiny = _build_scene_basis(frequencies), torch.finfo(periodograms.dtype).eps ** 2
    errors = get_cached_constant(torch.tensor, _KERNEL_ERRORS, like=periodograms)[:, None]
    response = kernel_power + errors**2 * (1 - kernel_power) + tiny
    noise_shape = compute_gradient_power(frequencies)
    weights = (_MAX_FREQUENCY / 2 / frequencies.norm(dim=0)).clamp(max=2)
    observed = periodograms[:, None] + tiny
    level = (observed.sum(2) / response.sum(1)).log()
    parameters = torch.cat(
        [pad(level[..., None], (0, basis.shape[1] - 1)), (variance + tiny).log().expand(*level.shape, 1)], 2
    )
    is_slope = torch.arange(parameters.shape[2], device=basis.device) == 1
    for iteration in range(_SCORING_ITERATION_COUNT + 1):
        signal = (parameters[..., :-1] @ basis.T).exp() * response
        noise = parameters[..., -1:].exp() * noise_shape
        ratios = observed / (signal + noise)
        excess_slope = (parameters - _MAX_SLOPE).relu() * is_slope
        if iteration == _SCORING_ITERATION_COUNT:
            break
        share = (signal / (signal + noise))[..., None]
        jacobian = torch.cat([share * basis, 1 - share], 3)
        weighted = jacobian.mT * weights
        hessian = weighted @ jacobian + torch.diag_embed(
            _SCORING_DAMPING + slope_precision * excess_slope.sign()
        )
        descent = (
            weighted @ ((_TAIL_INDEX + 1) * ratios / (_TAIL_INDEX + ratios) - 1)[..., None]
            - slope_precision * excess_slope[..., None]
        )
        covariance = torch.linalg.inv_ex(hessian).inverse
        step = covariance @ descent
        parameters = parameters + step[..., 0] / step.abs().amax(2).clamp(min=1)
    log_variance = parameters[..., -1] - _STANDARD_ERROR_COUNT * covariance[..., -1, -1].sqrt()
    prior_loss = slope_precision / 2 * excess_slope.square().sum(2)
    losses = (_TAIL_INDEX + 1) * (ratios / _TAIL_INDEX).log1p() - ratios.log()
    return losses @ weights + prior_loss, log_variance.exp()
