"""Bayer mosaics: their detection, and a rearrangement after which each colour plane is an ordinary image."""

import math

import torch
from torch import Tensor
from torch.nn.functional import avg_pool2d

from stm.numerics.transfers import get_cached_constant

_WINDOW_SIZE = 12  # Even. It averages the noise down to an eighth, and most colours are constant in it.
_MAX_WINDOWS_PER_AXIS = 16
_POOL_SIZE = 3  # Adjacent windows are averaged, which detects mosaics of a few photons per pixel.
MIN_MOSAIC_SIDE = 4 * _WINDOW_SIZE  # Smaller images have too few windows for a significant vote.
_MIN_CONTRAST_RATIO = 3  # Of |R − B| to |G1 − G2|. Noise alone exceeds it in a fifth of the windows.
_MAX_ROUGHNESS_RATIO = 0.95  # Of differences within planes to those between planes. Grid lines have 1.
_MID_RANGE_RADIUS = 0.25  # Of a window's range. Dithering has no value there, even with noise.
_MIN_VOTE_FRACTION = 0.15  # Of all windows. The others may be dark, grey or saturated.
_MIN_VOTE_COUNT = 12
_MIN_VOTE_RATIO = 4  # Between the two diagonals, which are equivalent in any other image.


def detect_mosaics(y: Tensor) -> Tensor:
    """Return whether each of the one-channel images or volumes `y` is a Bayer mosaic (B,). NaN is ignored.

    In each 2 × 2 cell, the two greens on one diagonal agree, and red and blue on the other differ. In
    checkerboards both diagonals agree, and in stripes both differ. Windows vote for the differing one.
    """
    windows = y if y.ndim == 4 else y[:, :, y.shape[2] // 2]
    for axis in (2, 3):
        # An even stride keeps the windows in phase with the cells.
        stride = 2 * math.ceil((windows.shape[axis] - _WINDOW_SIZE + 1) / (2 * _MAX_WINDOWS_PER_AXIS))
        windows = windows.unfold(axis, _WINDOW_SIZE, max(stride, _WINDOW_SIZE // 2))
    windows = windows[:, 0].permute(3, 4, 0, 1, 2).contiguous()  # Pixels first, so reductions vectorise.
    low = windows.amin((0, 1))
    windows = (windows - low) / (windows.amax((0, 1)) - low)
    is_multilevel = (windows - 0.5).abs_().amin((0, 1)) < _MID_RANGE_RADIUS

    diagonals = (windows * get_cached_constant(_build_diagonal_weights, like=windows)).sum((1, 2))
    features = torch.stack([*diagonals, _measure_roughness(windows, 1), _measure_roughness(windows, 2)], 1)
    features = avg_pool2d(features.where(is_multilevel[:, None], 0), _POOL_SIZE, stride=1).flatten(2)
    contrasts, between_planes, within_planes = features.abs().split([2, 1, 1], 1)
    is_periodic = within_planes < _MAX_ROUGHNESS_RATIO * between_planes
    votes = (is_periodic & (contrasts > _MIN_CONTRAST_RATIO * contrasts.flip(1))).sum(2)
    min_votes = (_MIN_VOTE_RATIO * votes.amin(1)).clamp(min=_MIN_VOTE_COUNT)
    return votes.amax(1) >= min_votes.clamp(min=math.ceil(_MIN_VOTE_FRACTION * features.shape[2]))


def _build_diagonal_weights() -> Tensor:
    """Return the weights (2, side, side, 1, 1, 1) of the difference along each diagonal of the cells."""
    positions = torch.arange(_WINDOW_SIZE, dtype=torch.float64, device="cpu")
    # A Hann taper centres all four planes on the same point, so that gradients cancel.
    taper = ((positions + 0.5) * (math.pi / _WINDOW_SIZE)).sin().square()
    signs = torch.tensor([[[1, 0], [0, -1]], [[0, 1], [-1, 0]]], device="cpu")
    return (taper[:, None] * taper * signs.tile(_WINDOW_SIZE // 2, _WINDOW_SIZE // 2))[..., None, None, None]


def _measure_roughness(windows: Tensor, distance: int) -> Tensor:
    vertical = (windows[distance:] - windows[:-distance]).abs_().sum((0, 1))
    horizontal = (windows[:, distance:] - windows[:, :-distance]).abs_().sum((0, 1))
    return (vertical + horizontal) / (_WINDOW_SIZE * (_WINDOW_SIZE - distance))


def separate_planes(images: Tensor, is_mosaic: Tensor) -> Tensor:
    """Move the four planes of the images with `is_mosaic` (B, 1, ...) into the quadrants of those images.

    Planes are mirrored so that the scene is continuous across the seams. The shape is unchanged, so mosaics
    can share a batch with other images, and all four planes contribute to one noise estimate.
    """
    separated = images
    for axis in (-2, -1):
        separated = separated.index_select(axis, _compute_plane_order(images.shape[axis], images.device))
    return separated.where(is_mosaic, images)


def interleave_planes(images: Tensor, is_mosaic: Tensor) -> Tensor:
    """Invert `separate_planes`."""
    interleaved = images
    for axis in (-2, -1):
        order = _compute_plane_order(images.shape[axis], images.device)
        interleaved = interleaved.index_select(axis, order.argsort())
    return interleaved.where(is_mosaic, images)


def _compute_plane_order(length: int, device: torch.device) -> Tensor:
    """Return the even indices in increasing order, and then the odd ones in decreasing order."""
    indices = torch.arange(length, device=device)
    return torch.cat([indices[::2], indices[1::2].flip(0)])
