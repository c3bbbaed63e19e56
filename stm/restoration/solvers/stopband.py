"""Estimates the noise that a deconvolution amplifies, at the edge of the kernel's stopband.

A noise estimator reads high frequencies. Under a wide blur the lower ones matter, where a camera's noise is
several times as strong, and where a kernel wider than the true blur leaves power that acts as noise. So
frequencies are grouped into bands by |K|². The power in one band bounds the scene's part of the power in the
next, since a scene's spectrum does not rise. The remainder is noise.
"""

import torch
from torch import Tensor

from stm.numerics.transfers import get_cached_constant
from stm.operators import Blur
from stm.restoration.solvers.periodograms import (
    build_frequencies,
    build_sine_taper,
    compute_expected_power,
    compute_gradient_periodograms,
    compute_gradient_power,
    extract_windows,
)

# Selected on simulations from the BSDS500 training images.
_WINDOW_SIZE, _WINDOW_STRIDE, _MAX_WINDOWS_PER_AXIS = 64, 16, 12
_BAND_POWERS = (0.03, 0.01, 0.003, 0.001, 0.0003)  # the |K|² at which each band's weight peaks
_BAND_ROLLOFF = 5  # the power of |K|² by which that weight falls above its peak
_MIN_GRADIENT_POWER = 0.04  # bounds the weight 1 / f², which favours the edge of the stopband
_SCENE_SLOPE = -0.5  # the exponent of f² in the flattest spectrum assumed; photographs have about −1
_MAX_SCENE_RATIO = 0.7  # two bands whose scene powers are more alike do not separate scene from noise
# Noise above this multiple of the high-frequency σ keeps rising into the passband: its excess counts twice.
_COLOURED_SIGMA_RATIO = 1.1
_MAX_SIGMA_RATIO = 4.0  # to the high-frequency σ; bounds the harm to text, whose spectrum does rise


def estimate_stopband_sigma(y: Tensor, blur: Blur) -> Tensor:
    """Return the scalar σ of the white noise that has the effect of the noise in one image y (1, C, H, W)."""
    windows = extract_windows(y, _WINDOW_SIZE, _WINDOW_STRIDE, _MAX_WINDOWS_PER_AXIS)
    # A camera's noise is mostly in the brightness. Equal channels are restored as one grey image.
    channel_gain = torch.where((windows == windows[:, :1]).all(), 1, y.shape[1] ** 0.5)
    brightness, taper = channel_gain * windows.mean(1, keepdim=True), build_sine_taper(windows)
    frequencies = get_cached_constant(build_frequencies, *windows.shape[2:], like=y)
    gradient_power = compute_gradient_power(frequencies).flatten()[1:]
    periodograms = compute_gradient_periodograms(brightness, taper).flatten(1)[:, 1:]
    densities = periodograms / (gradient_power * taper.square().mean())

    kernel_power = compute_expected_power(blur, taper).flatten()[1:] + torch.finfo(y.dtype).eps
    relative_powers = kernel_power / get_cached_constant(torch.tensor, _BAND_POWERS, like=y)[:, None]
    bands = relative_powers / (1 + relative_powers / _BAND_ROLLOFF) ** (_BAND_ROLLOFF + 1)
    weights = bands / (gradient_power + _MIN_GRADIENT_POWER)
    weights = weights / weights.sum(1, keepdim=True)

    powers, scene_powers = densities @ weights.T, weights @ (kernel_power * gradient_power**_SCENE_SLOPE)
    ratios = scene_powers[1:] / scene_powers[:-1]
    variances = ((powers[:, 1:] - ratios * powers[:, :-1]) / (1 - ratios)).where(ratios < _MAX_SCENE_RATIO, 0)
    estimates = torch.stack([variances.amax(1).relu(), densities @ bands[-1] / bands[-1].sum()])
    # Lights and edges make a window's estimate unreliable, so only the half with the least power counts.
    quiet_indices = powers[:, 0].argsort()[: (len(windows) + 1) // 2]
    sigma, high_frequency_sigma = estimates[:, quiet_indices].sort().values[:, len(quiet_indices) // 2].sqrt()
    excess = (sigma - _COLOURED_SIGMA_RATIO * high_frequency_sigma).relu()
    return (sigma + excess).minimum(_MAX_SIGMA_RATIO * high_frequency_sigma)
