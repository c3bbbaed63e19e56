"""Shortens the dark tail of stabilised noise, which a denoiser would keep as black specks.

The transform is steepest at and below the offset. Among pixels of a few photons, one that falls below an
estimated offset becomes far darker than Gaussian noise of variance one can be.
"""

from collections.abc import Sequence
from functools import partial, reduce

import torch
from torch import Tensor
from torch.nn.functional import pad

from stm.kernels.calls import replay_flat_call
from stm.numerics.linalg import can_read_without_sync
from stm.numerics.transfers import cast_like
from stm.restoration.noise.chunking import map_channels
from stm.restoration.noise.model import Noise
from stm.restoration.noise.stabilising import Stabiliser

# The correction rises to full strength this far below the offset, whose stabilised value is 0. Raising pixels
# at the offset itself would bias exact counts, of which 5% are zero at 3 photons.
_FULL_CORRECTION_DEPTH = 1.0
# The correction applies between these means of the neighbours, and fades over one unit at each end. Below one
# photon a dark pixel is within the noise, and above 17 it is a feature of the image.
_MIN_NEIGHBOUR_MEAN, _MAX_NEIGHBOUR_MEAN = 1.5, 7.0
_NEIGHBOUR_POSITIONS = [(i, j) for i in range(3) for j in range(3) if (i, j) != (1, 1)]


def suppress_dark_specks(stabilised: Tensor, noises: Sequence[Noise]) -> Tensor:
    """Rescale the depth of isolated dark pixels by the transform's slope at their neighbours.

    Depth is measured from the second darkest of 8 neighbours, so lines and edges do not change.
    """
    stabiliser = Stabiliser.from_noises(noises)
    if not stabiliser.gain.any() or min(stabilised.shape[-2:]) < 2:
        return stabilised
    curvature = stabiliser.gain / (2 * stabiliser.dark_sigma.where(stabiliser.gain != 0, 1))
    return map_channels(
        partial(replay_flat_call, _rescale_dark_pixels), stabilised, cast_like(curvature, stabilised)
    )


def _rescale_dark_pixels(stabilised: Tensor, curvature: Tensor) -> Tensor:
    """At the stabilised value t the slope is 1 / (1 + `curvature` · t) times that at the offset."""
    curvature = curvature[(..., *[None] * (stabilised.ndim - 2))]
    t = stabilised * curvature.sign()
    height, width = t.shape[-2:]
    padded = pad(t.reshape(-1, height, width), (1, 1, 1, 1), mode="reflect").unflatten(0, t.shape[:-2])
    neighbours = [padded[..., i : i + height, j : j + width] for i, j in _NEIGHBOUR_POSITIONS]
    if not can_read_without_sync(t):
        return stabilised + _compute_correction(t, curvature, neighbours)
    # Few pixels qualify, so selecting them is several times faster on a CPU.
    rows = padded[..., :-2] + padded[..., 1:-1] + padded[..., 2:]
    total = rows[..., :-2, :] + rows[..., 1:-1, :] + rows[..., 2:, :] - t
    indices = ((t < 0) & (total > len(neighbours) * _MIN_NEIGHBOUR_MEAN)).nonzero(as_tuple=True)
    correction = _compute_correction(
        t[indices], curvature.expand_as(t)[indices], [n[indices] for n in neighbours]
    )
    return stabilised.index_put(indices, correction, accumulate=True)


def _compute_correction(t: Tensor, curvature: Tensor, neighbours: list[Tensor]) -> Tensor:
    """`t` and `neighbours` are stabilised values, with the sign that increases with the photon count."""
    darkest = second_darkest = torch.full_like(t, torch.inf)
    for neighbour in neighbours:
        second_darkest = second_darkest.minimum(darkest.maximum(neighbour))
        darkest = darkest.minimum(neighbour)
    mean = reduce(torch.add, neighbours) / len(neighbours)
    weight = (mean - _MIN_NEIGHBOUR_MEAN).minimum(_MAX_NEIGHBOUR_MEAN - mean).clamp(0, 1)
    weight = weight * (-t / _FULL_CORRECTION_DEPTH).clamp(0, 1)
    slope = 1 / (1 + curvature.abs() * mean.relu())
    return curvature.sign() * weight * (1 - slope) * (second_darkest - t).relu()
