"""Detection of the limits at which a sensor clipped its values."""

import math

import torch
from torch import Tensor

from stm.restoration.noise.sampling import compute_masked_mean

_MIN_TAIL_PROBABILITY = 0.02  # Patches less likely to reach a limit give no evidence of clipping.
_MIN_SATURATION_RATIO = 0.6  # Of the actual to the expected fraction of pixels at a limit.
_MIN_SATURATION_SURPLUS = 0.002  # Mean fraction of pixels at a limit, beyond that ratio.


def detect_clipping(patches: Tensor, usable: Tensor, means: Tensor, deviations: Tensor) -> Tensor:
    """Return the clipping limits (B, 2) of `patches` (B, n, C, h, w), infinite where there is no clipping.

    An extreme value is a limit if about as many pixels equal it as Gaussian noise with the patches' `means`
    and `deviations` (B, n, C) would clip. After smoothing or compression, fewer do, and no limit is reported.
    """
    limits = torch.stack([patches.amin((1, 2, 3, 4)), patches.amax((1, 2, 3, 4))])
    saturated_fractions = (patches == limits.view(2, -1, 1, 1, 1, 1)).float().mean((4, 5))
    expected = torch.special.ndtr(-(means - limits[..., None, None]).abs() / deviations)
    differences = (saturated_fractions - _MIN_SATURATION_RATIO * expected).where(
        expected > _MIN_TAIL_PROBABILITY, 0
    )
    surplus = compute_masked_mean(differences.mean(3), usable)
    is_clipped = surplus > _MIN_SATURATION_SURPLUS
    return torch.stack(
        [limits[0].where(is_clipped[0], -math.inf), limits[1].where(is_clipped[1], math.inf)], 1
    )
