"""Empirical corrections of the noise network's spectra, for real sensors whose noise is correlated.

The constants give a low denoising error on PolyU and on simulated captures, with the bundled networks. Choose
them again after retraining.
"""

import torch
from torch import Tensor

from stm.restoration.noise.spectra import SPECTRUM_SIZE, compute_neighbour_correlation

_MIN_CORRELATION = 0.15  # Of adjacent pixels. At or below this, there is no correction.
_CORRELATION_RAMP_WIDTH = 0.25  # The corrections rise linearly to their full size over this width.
# The factor on σ at high frequencies, its increase at frequency 0, and the DCT index that halves that.
_GREY_CORRECTION, _LUMA_CORRECTION, _CHROMA_CORRECTION = (1, 0.4, 3), (1.55, 0.6, 3), (0.7, 1.5, 2)
_GREY_JPEG_SIGMA_FACTOR = 1.2
# A colour camera's fine-scale noise is mostly in luma.
_FINE_SCALE_RADIUS = 4  # In DCT indices.
_MIN_LUMA_TO_CHROMA_POWER = 2
_SPREAD_POWER_FRACTION = 0.2  # Of the mean power.


def correct_spectra(powers: Tensor, slope: Tensor, is_jpeg: Tensor) -> Tensor:
    """Return the corrected spectra `powers` (B, C, n, n).

    Real sensors have more low-frequency noise than the network finds. Colour cameras also leave more noise at
    edges than in flat regions, and little fine chroma noise.

    Args:
        slope: (B,) as in `NoisePrediction`, or 0 where the variance is taken as constant.
        is_jpeg: (B,)
    """
    frequencies = torch.arange(SPECTRUM_SIZE, dtype=powers.dtype, device=powers.device)
    radii = torch.hypot(frequencies[:, None], frequencies)
    grey, luma, chroma = (
        base + increase / (1 + (radii / radius) ** 2)
        for base, increase, radius in (_GREY_CORRECTION, _LUMA_CORRECTION, _CHROMA_CORRECTION)
    )
    ramp = ((compute_neighbour_correlation(powers) - _MIN_CORRELATION) / _CORRELATION_RAMP_WIDTH).clamp(0, 1)
    ramp, slope, is_jpeg = (t.view(-1, 1, 1, 1) for t in (ramp, slope, is_jpeg))
    if powers.shape[1] == 1:
        # The excess belongs to the additive part of the noise, so speckle has none.
        factors = 1 + (grey - 1) / (1 + slope.abs())
        factors = (_GREY_JPEG_SIGMA_FACTOR * factors).where(is_jpeg, factors)
    else:
        fine_powers = (powers * (radii > _FINE_SCALE_RADIUS)).sum((2, 3), keepdim=True)
        is_camera = fine_powers[:, :1] >= _MIN_LUMA_TO_CHROMA_POWER * fine_powers[:, 1:].mean(1, True)
        factors = torch.stack([luma, chroma, chroma]).where(is_camera, 1)
    # Stabilising the variance is not linear, so it spreads some power into the empty frequencies.
    floor = _SPREAD_POWER_FRACTION * powers.mean((2, 3), keepdim=True) * ramp * (slope != 0)
    return powers * (1 + ramp * (factors - 1)) ** 2 + floor
