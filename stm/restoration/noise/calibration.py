"""Complete a noise model of which the user knows the gain."""

import math

import torch
from torch import Tensor
from torch.nn.functional import avg_pool2d

from stm.numerics.volumes import flatten_slices
from stm.restoration.noise.model import Noise

BLOCK_SIDE = 8  # Pixels averaged for one sample of the brightness.
REFERENCE_QUANTILE = 0.25  # The offset and the read noise are best determined in the dark parts.
DARKEST_QUANTILE = 0.02  # Bounds the offset from above. The minimum could be a dead region.
VARIANCE_TOLERANCE = 0.3  # A smaller relative difference is within the error of a blind estimate.


def complete_shot_noise(
    estimate: Noise, y: Tensor, gain: float, offset: float | None, sigma: float | None
) -> Noise:
    """Return white noise of `gain`, whose `offset` and `sigma`, where None, reproduce `estimate` in `y`.

    The variance σ² + gain · (x − offset) determines only one of the two. They stay 0 if that fits, and
    otherwise a variance that is too high sets the offset, and one that is too low sets σ.

    Args:
        estimate: The blind estimate for `y`.
        y: One image (1, C, ...) or volume, without holes.
        gain: The value that one photon adds.
        offset: The black level, or None.
        sigma: The read noise, or None.
    """
    planes = flatten_slices(y)
    blocks = avg_pool2d(planes, [min(BLOCK_SIDE, n) for n in planes.shape[2:]]).transpose(0, 1).flatten(1)
    levels, max_offsets = (
        blocks.kthvalue(math.ceil(quantile * blocks.shape[1])).values
        for quantile in (REFERENCE_QUANTILE, DARKEST_QUANTILE)
    )
    variances = estimate.variance(levels.view(1, -1, 1, 1)).flatten()
    sigmas, offsets = [], []
    for level, variance, max_offset in torch.stack([levels, variances, max_offsets], 1).tolist():
        excess = variance - (sigma or 0.0) ** 2 - gain * max(level - (offset or 0.0), 0.0)
        excess = excess if abs(excess) > VARIANCE_TOLERANCE * variance else 0.0
        sigmas.append(math.sqrt(max(excess, 0.0)) if sigma is None else sigma)
        offsets.append(max(min(-excess / gain, max_offset), 0.0) if offset is None else offset)
    return Noise(sigmas, gain, offsets)
