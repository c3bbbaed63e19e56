"""The noise spectra that the prior steps of a deconvolution are given.

A data step adds noise with the power |K|² / (|K|² + ρ)², which peaks where |K|² = ρ. A denoiser that is given
this spectrum removes more there, and keeps more detail at the frequencies that the blur passes.
"""

import torch
from torch import Tensor
from torch.fft import rfft2
from torch.nn.functional import avg_pool2d

from stm.numerics.transfers import get_cached_constant
from stm.operators import Operator
from stm.restoration.noise.spectra import SPECTRUM_SIZE

_OVERSAMPLING = 4  # of the operator's spectrum over a table's, since |K|² has narrow zeros
_PERIOD = 2 * _OVERSAMPLING * SPECTRUM_SIZE
_POWER_FLOOR = 0.1  # relative to the mean power; stands for the error that the last prior step left


def measure_operator_power(operator: Operator, x_like: Tensor) -> Tensor:
    """Return |K|² (B, n, n // 2 + 1), from the response of AᵀA to an impulse at the centre of `x_like`."""
    impulse, (row, column) = torch.zeros_like(x_like), (length // 2 for length in x_like.shape[2:])
    impulse[..., row, column].fill_(1)
    response = operator.normal(impulse)[..., max(row - _PERIOD // 2, 0) :, max(column - _PERIOD // 2, 0) :]
    return rfft2(response, (_PERIOD, _PERIOD)).abs().mean(1)


def build_iterate_spectra(operator_power: Tensor, penalties: Tensor, coefficients: Tensor) -> Tensor:
    """Return opponent-colour spectra (step, B, 3, n, n) of mean 1, for data steps' `penalties` (step, B).

    Their logarithms are linear in `coefficients` (5, step, B), the spectral fields of `schedules.Step`.
    """
    relative_power = operator_power / penalties[..., None, None]
    noise_powers = _reduce_to_table(relative_power / (1 + relative_power).square())
    noise_powers = noise_powers / (
        noise_powers.mean((2, 3), keepdim=True) + torch.finfo(penalties.dtype).tiny
    )
    radii = get_cached_constant(_build_radii, like=penalties)
    passband = _reduce_to_table(relative_power / (1 + relative_power))
    noise_exponent, tilt, curvature, chroma, passband_exponent = coefficients[..., None, None]
    luma = (
        noise_exponent * (noise_powers + _POWER_FLOOR).log()
        + passband_exponent * (passband + _POWER_FLOOR).log()
        + tilt * radii
        + curvature * (radii - 1).square()
    )
    spectra = torch.stack([luma, luma + chroma, luma + chroma], 2).exp()
    return spectra / spectra.mean((2, 3, 4), keepdim=True)


def _reduce_to_table(powers: Tensor) -> Tensor:
    """Average the `powers` (step, B, ...) of a real FFT over both signs of a frequency, and over blocks."""
    symmetric = powers.lerp(powers.flip(2).roll(1, 2), 0.5)[..., : _PERIOD // 2, : _PERIOD // 2]
    return avg_pool2d(symmetric, _OVERSAMPLING)


def _build_radii() -> Tensor:
    """Return the frequencies of a table, in units of a quarter of a cycle per pixel."""
    frequencies = 2 * torch.arange(SPECTRUM_SIZE, dtype=torch.float64, device="cpu") / SPECTRUM_SIZE
    return torch.hypot(frequencies[:, None], frequencies)
