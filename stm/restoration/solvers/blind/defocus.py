"""Finds the radius of a defocus disc from the rings of zeros that it leaves in the power spectrum."""

import math

import torch
from torch import Tensor

from stm.operators.circulant import compute_power_spectrum

_MIN_RADIUS, _RADIUS_RATIO = 1.5, 1.025  # Of the grid of radii, in pixels.
_MIN_FREQUENCY_INDEX = 3  # Lower frequencies are dominated by the window.
_SLOPES = (1.6, 2.0, 2.4, 2.8, 3.2)  # A sharp image's power falls with these powers of the frequency.
_ZERO_DEPTH = 0.1  # Aberrations fill the zeros to this fraction of the power between them.
_FIT_STEP_COUNT = 12


def estimate_disc_radius(crops: Tensor, max_radius: float, max_frequency: float) -> float:
    """Return the radius under which the radial spectrum of `crops` (N, 1, H, W) is the most likely.

    The model is a power law times the disc's response, plus white noise, fitted by Whittle's likelihood
    up to `max_frequency`, in cycles per pixel.
    """
    frequencies, powers = _compute_radial_spectrum(crops, max_frequency)
    count = max(1, int(math.log(max_radius / _MIN_RADIUS, _RADIUS_RATIO)))
    radii = _MIN_RADIUS * _RADIUS_RATIO ** torch.arange(count, dtype=torch.float64, device="cpu")
    phases = 2 * math.pi * radii[:, None, None] * frequencies
    first, zeroth = torch.special.bessel_j1(phases), torch.special.bessel_j0(phases)
    responses = (first**2 + _ZERO_DEPTH * zeroth**2 * (phases / (1 + phases)) ** 8) / phases**2
    shapes = responses * frequencies ** -radii.new_tensor(_SLOPES)[:, None]
    components = torch.stack([shapes * (powers[0] / shapes[..., :1]), powers.min().expand_as(shapes)])
    for _ in range(_FIT_STEP_COUNT):  # multiplicative updates; a ring's weight is its circumference
        model = components.sum(0)
        weights = frequencies * components / model
        components = components * ((weights * powers / model).sum(-1) / weights.sum(-1))[..., None]
    model = components.sum(0)
    losses = (frequencies * (model.log() + powers / model)).sum(-1)
    return radii[losses.amin(1).argmin()].item()


def _compute_radial_spectrum(crops: Tensor, max_frequency: float) -> tuple[Tensor, Tensor]:
    """Return frequencies in cycles per pixel and the mean power at each, on the host."""
    size, side = crops.shape[2:], min(crops.shape[2:])
    rows, columns = (torch.hann_window(n, dtype=crops.dtype, device=crops.device) for n in size)
    windowed = (crops - crops.mean((2, 3), keepdim=True)) * rows[:, None] * columns
    powers = compute_power_spectrum(torch.fft.rfft2(windowed)).mean((0, 1)).cpu().double()
    radii = torch.fft.fftfreq(size[0], device="cpu")[:, None].hypot(torch.fft.rfftfreq(size[1], device="cpu"))
    rings = (radii * side).round().long().flatten()
    means = torch.bincount(rings, powers.flatten()) / torch.bincount(rings)
    indices = torch.arange(_MIN_FREQUENCY_INDEX, int(side * max_frequency), device="cpu")
    return indices.double() / side, means[indices]
