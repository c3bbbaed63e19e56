"""Sampling from a `Noise` model."""

import torch
from torch import Tensor

from stm.numerics.linalg import to_widest_float
from stm.numerics.transfers import cast_like
from stm.restoration.noise.model import Noise
from stm.restoration.noise.spectra import from_opponent, resample_spectrum, to_opponent


def simulate_noisy_images(x: Tensor, noise: Noise, generator: torch.Generator | None = None) -> Tensor:
    """Return the clean images `x` (B, C, ...) with `noise` applied, except for its JPEG quantisation.

    Outliers take the values of the clipping limits, or else the extremes of `x`. Random numbers are drawn on
    the device of `generator`, or on the CPU.
    """
    noise.check_fits(x.shape[1])
    sigma, gain, offset = noise.per_channel(x)
    device = torch.device("cpu") if generator is None else generator.device
    error = sigma * cast_like(torch.randn(x.shape, generator=generator, device=device), x)
    if noise.gain.any():
        rate = to_widest_float(((x - offset) / gain).relu().where(gain != 0, 0).to(device))
        error = error + gain * cast_like(torch.poisson(rate, generator) - rate, x)
    y = (x + _apply_spectrum(error, noise) * noise.resample_profile(x)).clamp(*noise.clipping)
    if noise.outliers:
        uniform = cast_like(torch.rand(x[:, :1].shape, generator=generator, device=device), x)
        limits = cast_like(torch.tensor(noise.clipping, dtype=x.dtype, device="cpu"), x)
        dead, hot = limits.where(limits.isfinite(), torch.stack(x.aminmax()))
        y = y.where(uniform >= noise.outliers, torch.where(uniform < noise.outliers / 2, dead, hot))
    return y


def _apply_spectrum(white: Tensor, noise: Noise) -> Tensor:
    """Filter each slice of `white` to the spectrum of `noise`, preserving the variance."""
    if (powers := noise.powers()) is None:
        return white
    height, width = white.shape[-2:]
    table = resample_spectrum(cast_like(powers, white), (height // 2 + 1, width // 2 + 1))
    rows = torch.arange(height, device=white.device)
    table = table[:, rows.minimum(height - rows)]
    columns = torch.arange(width, device=white.device)
    means = table[..., columns.minimum(width - columns)].mean((1, 2), keepdim=True)
    response = (table / (means if noise.chroma is None else means.mean())).sqrt()
    response = response.view(len(table), *[1] * (white.ndim - 4), height, -1)
    white = white if noise.chroma is None else to_opponent(white)
    filtered = torch.fft.irfft2(torch.fft.rfft2(white) * response, (height, width))
    return filtered if noise.chroma is None else from_opponent(filtered)
