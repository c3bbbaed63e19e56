"""Noise spectra: tables (..., n, n) of the power at k/2n cycles per pixel, vertically and horizontally."""

import math

import torch
from torch import Tensor
from torch.nn.functional import interpolate

from stm.numerics.patch_grids import build_dct_basis
from stm.numerics.transfers import get_cached_constant

# The side of estimated spectra and of the patches that they are measured on. The bundled noise networks and
# saved gates were trained with this value.
SPECTRUM_SIZE = 16
_POWER_FLOOR = 0.003  # Keeps each coefficient's noise variance positive. Saved gates were trained with it.
_GRAIN_SPECTRUM_SIZE = 4 * SPECTRUM_SIZE  # Resolves the narrow spectrum of a wide blur.
_FREQUENCY_OFFSET = 0.1  # In Nyquist frequencies; bounds the 1/f weight of the lowest frequencies.


def compute_dct_powers(patches: Tensor) -> Tensor:
    """Return the squared DCT coefficients of `patches` (..., n, n); for noise, their mean is its spectrum."""
    basis = get_cached_constant(build_dct_basis, patches.shape[-1], like=patches)
    return (basis @ patches @ basis.T).square()


def to_opponent(x: Tensor) -> Tensor:
    """Rotate the channels of `x` (B, C, ...) to orthonormal opponent colours; the first is luma."""
    return torch.einsum("oc,bc...->bo...", get_cached_constant(build_dct_basis, x.shape[1], like=x), x)


def from_opponent(x: Tensor) -> Tensor:
    return torch.einsum("oc,bo...->bc...", get_cached_constant(build_dct_basis, x.shape[1], like=x), x)


def resample_spectrum(spectrum: Tensor, shape: tuple[int, int]) -> Tensor:
    """Return `spectrum` resampled to a table of `shape`."""
    planes = spectrum.reshape(-1, 1, *spectrum.shape[-2:])
    return interpolate(planes, shape, mode="bilinear", antialias=True).view(*spectrum.shape[:-2], *shape)


def compute_patch_variances(spectrum: Tensor, size: int, ndim: int) -> Tensor:
    """Return the variances (B, P) of a patch's DCT coefficients, for per-slice spectra (B, C, n, n)."""
    leakage = get_cached_constant(_build_leakage_matrix, size, like=spectrum)
    side = leakage.shape[1]
    spectrum = spectrum if spectrum.shape[-1] == side else resample_spectrum(spectrum, (side, side))
    variances = (leakage @ spectrum @ leakage.T).flatten(2) + _POWER_FLOOR
    return variances.repeat(1, 1, size ** (ndim - 2)).flatten(1)


def build_grain_spectrum(width: float) -> Tensor:
    """Return the spectrum of white noise after a Gaussian blur with standard deviation `width` pixels."""
    frequencies = torch.arange(_GRAIN_SPECTRUM_SIZE, device="cpu")
    profile = torch.exp(-((math.pi * width * frequencies / _GRAIN_SPECTRUM_SIZE) ** 2))
    return profile[:, None] * profile


def compute_half_resolution_spectrum(spectrum: Tensor) -> Tensor:
    """Return the spectrum of 2×2 block means, times four so that a white spectrum is unchanged."""
    spectrum = resample_spectrum(spectrum, (2 * SPECTRUM_SIZE, 2 * SPECTRUM_SIZE))
    transmission = torch.cos(
        math.pi / (4 * SPECTRUM_SIZE) * _build_frequency_indices(spectrum[..., :SPECTRUM_SIZE])
    ).square()
    for _ in range(2):  # Along each axis, combine every frequency with its alias.
        spectrum = spectrum.flip(-1)[..., :SPECTRUM_SIZE].lerp(spectrum[..., :SPECTRUM_SIZE], transmission).mT
    return spectrum


def compute_cross_slice_spectrum(spectrum: Tensor, axis: int) -> Tensor:
    """Return the spectrum in a plane across independent slices, at a fixed index on `axis` (-2 or -1)."""
    return spectrum.mean(axis)[..., None, :].expand_as(spectrum)


def compute_equivalent_white_sigma(spectrum: Tensor) -> Tensor:
    """Return σ (C,) for methods that assume white noise: power is weighted by 1/f, as in natural images."""
    frequencies = (_build_frequency_indices(spectrum) + 0.5) / spectrum.shape[-1]
    weights = 1 / (torch.hypot(frequencies[:, None], frequencies) + _FREQUENCY_OFFSET)
    return ((spectrum * weights).sum((-2, -1)) / weights.sum()).sqrt()


def compute_neighbour_correlation(spectrum: Tensor) -> Tensor:
    """Return the correlation (...) of adjacent pixels for spectra (..., C, n, n), over axes and channels."""
    cosines = torch.cos(math.pi * (_build_frequency_indices(spectrum) + 0.5) / spectrum.shape[-1])
    axes = (-3, -2, -1)
    return (spectrum * (cosines + cosines[:, None])).sum(axes) / (2 * spectrum.sum(axes))


def _build_frequency_indices(spectrum: Tensor) -> Tensor:
    return torch.arange(spectrum.shape[-1], dtype=spectrum.dtype, device=spectrum.device)


def _build_leakage_matrix(size: int) -> Tensor:
    """Return the weight of each table frequency in each DCT coefficient of a patch. Rows sum to one."""
    windows = build_dct_basis(max(size, SPECTRUM_SIZE)).unfold(1, size, 1)
    return (windows @ build_dct_basis(size).T).square().mean(1).T
