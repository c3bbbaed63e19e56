"""Periodograms of windows of a blurred image, and the kernel's power spectrum as it appears in them."""

import math

import torch
from torch import Tensor
from torch.fft import irfft2, rfft2

from stm.operators import Blur
from stm.operators.circulant import compute_power_spectrum


def extract_windows(y: Tensor, side: int, stride: int, max_count_per_axis: int) -> Tensor:
    """Return windows (n, C, h, w) of at most `side` pixels that are spread evenly over one image y."""
    spans = []
    for length in y.shape[2:]:
        size = min(length, side)
        count = min(1 + round((length - size) / stride), max_count_per_axis)
        starts = (round((length - size) * (index + 0.5) / count) for index in range(count))
        spans.append([slice(start, start + size) for start in starts])
    return torch.cat([y[..., rows, columns] for rows in spans[0] for columns in spans[1]])


def build_sine_taper(windows: Tensor) -> Tensor:
    """Return the product (1, 1, h, w) of a half period of a sine along each axis."""
    rows, columns = (
        torch.linspace(0, math.pi, n, dtype=windows.dtype, device=windows.device).sin()
        for n in windows.shape[2:]
    )
    return (rows[:, None] * columns)[None, None]


def compute_gradient_periodograms(windows: Tensor, taper: Tensor) -> Tensor:
    """Return the power of the windows' gradients, whose flat spectrum limits the taper's leakage."""
    gradients = (windows.roll(1, axis) - windows for axis in (2, 3))
    rows, columns = (compute_power_spectrum(rfft2(part * taper, norm="ortho")) for part in gradients)
    return rows + columns


def compute_gradient_power(frequencies: Tensor) -> Tensor:
    """Return the power of the gradient of unit white noise at `frequencies` (2, ...)."""
    return (2 * (math.pi * frequencies).sin()).square().sum(0)


def compute_expected_power(blur: Blur, taper: Tensor) -> Tensor:
    """Return |K|² smoothed by the spectrum of `taper`, as it appears in a periodogram."""
    size = taper.shape[2:]
    taper_correlation = irfft2(compute_power_spectrum(rfft2(taper)).sum((0, 1)), size)
    kernel_correlation = irfft2(compute_power_spectrum(blur.get_transfer_function(size, taper)), size)
    return rfft2(kernel_correlation * taper_correlation / taper_correlation[0, 0]).real.clamp(0, 1)


def build_frequencies(height: int, width: int) -> Tensor:
    """Return the vertical and horizontal frequencies (2, h, w // 2 + 1) of a real FFT."""
    axes = torch.fft.fftfreq(height, device="cpu"), torch.fft.rfftfreq(width, device="cpu")
    return torch.stack(torch.meshgrid(*axes, indexing="ij"))
