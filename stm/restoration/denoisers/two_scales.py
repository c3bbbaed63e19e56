"""Denoises at full and at half resolution, since correlated noise has grain that is wider than a patch."""

from torch import Tensor
from torch.nn.functional import avg_pool2d, interpolate

from stm.restoration.denoisers.adapter import ImageDenoiser
from stm.restoration.noise.spectra import compute_half_resolution_spectrum
from stm.restoration.progress import report_progress

# These gain 0.1 dB on PolyU and on simulated captures.
_COARSE_WEIGHT = 0.55  # Of the half-resolution result.
_MAX_NOISE_DIFFERENCE = 1.2  # In σ at half resolution. A larger one is detail that half the resolution lost.


def denoise_at_two_scales(
    denoiser: ImageDenoiser, y: Tensor, sigma: Tensor, units: Tensor | None, powers: Tensor, has_chroma: bool
) -> Tensor:
    """`ImageDenoiser.denoise` for images (B, C, H, W), with low frequencies averaged over both scales."""
    coarse_powers = compute_half_resolution_spectrum(powers)
    mean_power = coarse_powers.mean((1, 2, 3))
    coarse_sigma = sigma * mean_power.sqrt() / 2
    with report_progress(lambda _: None):
        coarse = denoiser.denoise(
            _halve_resolution(y),
            coarse_sigma,
            units=units,
            powers=coarse_powers / mean_power.view(-1, 1, 1, 1),
            has_chroma=has_chroma,
        )
    x = denoiser.denoise(y, sigma, units=units, powers=powers, has_chroma=has_chroma)
    difference = coarse - _halve_resolution(x)
    weights = 1 / (1 + (difference / (_MAX_NOISE_DIFFERENCE * coarse_sigma.view(-1, 1, 1, 1))).square())
    correction = interpolate(weights * difference, scale_factor=2, mode="bicubic")
    return x.add(correction[..., : y.shape[2], : y.shape[3]], alpha=_COARSE_WEIGHT)


def _halve_resolution(x: Tensor) -> Tensor:
    return avg_pool2d(x, 2, ceil_mode=True)
