"""Detection of impulses: pixels whose value is independent of the scene.

One pixel rarely proves that it is an impulse: a sharp star or the dot of an i is as far from its neighbours.
So each test is also applied to all candidates of a channel, and is relaxed only if most of them pass it.
"""

from collections.abc import Callable, Sequence
from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn.functional import pad

from stm.kernels import compute_neighbour_range
from stm.numerics.linalg import may_contain_true
from stm.restoration.noise.chunking import map_channels

_CPU_STRIP_PIXELS = 2**18  # Chunk sizes, which bound the temporary memory.
_DEVICE_STRIP_PIXELS = 2**24
_WIDE_WINDOW_RADIUS = 4
_SPATIAL_AXES = (2, 3, 4)
# A candidate lies outside its neighbours' range by a multiple of that range plus a multiple of σ.
_RANGE_FACTOR = 3
SIGMA_FACTOR = 5
# The halo is the mean of the four nearest neighbours above that of the pixels at twice their distance.
_MIN_HALO_FRACTION = 0.12  # Of the peak, for a point source with a FWHM of one pixel.
_HALO_ERROR = 1.4  # Two standard errors of the halo, in σ.
_MIN_VOTE_DEVIATIONS = 2  # The majority of candidates that counts as significant, in standard deviations.
_STUCK_RANGE_FACTOR = 2  # In place of `_RANGE_FACTOR`, for the pixels that identify a stuck value.
_MIN_STUCK_COUNT = 5
_MIN_STUCK_FRACTION = 0.25  # Of the isolated pixels at a stuck value. Clipped noise stays below it.
_MAX_STUCK_DENSITY = 0.35  # At one value. Random binary patterns have 0.5.
_MIN_SITE_FRACTION = 0.25  # Of the pixels expected in context 0. Gaps between dense lines stay below it.
_NEAR_LIMIT_FRACTION = 1 / 16  # Of max − min.
_COUNT_TOLERANCE = 2  # Pixels over an expected count, which is near zero for sparse impulses.


class _NeighbourComparison(NamedTuple):
    """Each pixel against the range from its second lowest to its second highest neighbour."""

    is_candidate: Tensor
    is_distant: Tensor  # The test for stuck values. It ignores σ, which dense impulses inflate.
    repaired: Tensor  # With each candidate replaced by the middle of that range.


def detect_impulse_outliers(
    volumes: Tensor, sigma: Tensor | float, min_excess: Tensor
) -> tuple[Tensor, Tensor]:
    """Return the mask of impulses in `volumes` (B, C, D, H, W), and the volumes with those replaced.

    Impulses at a channel's minimum or maximum are found at any density up to `_MAX_STUCK_DENSITY` each.
    Others are found singly or in pairs, if they lie more than `min_excess` outside their neighbours' range.
    """
    return map_channels(_detect_impulses, volumes, sigma, min_excess)


def _detect_impulses(volumes: Tensor, sigma: Tensor | float, min_excess: Tensor) -> tuple[Tensor, Tensor]:
    comparison = _compare_with_neighbours(volumes, sigma, min_excess)
    is_stuck = _detect_stuck_pixels(volumes, comparison.is_distant)
    if may_contain_true(is_stuck):
        volumes = _interpolate_pixels(volumes, is_stuck)
        comparison = _compare_with_neighbours(volumes, sigma, min_excess)
    if not may_contain_true(comparison.is_candidate):
        return is_stuck, volumes
    is_isolated = _reject_structure(volumes, comparison, sigma)
    return is_stuck | is_isolated, comparison.repaired.where(is_isolated, volumes)


def _compare_with_neighbours(
    volumes: Tensor, sigma: Tensor | float, min_excess: Tensor
) -> _NeighbourComparison:
    strips = []
    for rows in _split_into_strips(volumes):
        y = volumes[..., rows.start : rows.stop, :]
        bounds = compute_neighbour_range(volumes.flatten(0, 1), rows)
        below, above = (bound.view(y.shape) for bound in bounds)
        excess, spread = (y - above).maximum(below - y), above - below
        is_distant = excess > (_STUCK_RANGE_FACTOR * spread).maximum(min_excess)
        is_candidate = is_distant & (excess > _RANGE_FACTOR * spread + SIGMA_FACTOR * sigma)
        repaired = ((above + below) / 2).where(is_candidate, y) if may_contain_true(is_candidate) else y
        strips.append((is_candidate, is_distant, repaired))
    return _NeighbourComparison._make(_concatenate_strips(strips))


def _split_into_strips(volumes: Tensor) -> list[range]:
    height, strip_pixels = volumes.shape[3], _CPU_STRIP_PIXELS if volumes.is_cpu else _DEVICE_STRIP_PIXELS
    strip_height = max(1, strip_pixels * height // volumes.numel())
    return [range(top, min(top + strip_height, height)) for top in range(0, height, strip_height)]


def _concatenate_strips(strips: Sequence[Sequence[Tensor]]) -> list[Tensor]:
    return [parts[0] if len(parts) == 1 else torch.cat(parts, 3) for parts in zip(*strips, strict=True)]


def _detect_stuck_pixels(volumes: Tensor, is_distant: Tensor) -> Tensor:
    """Return the mask of impulses at each channel's minimum or maximum.

    Impulses are equally frequent in every context, where a pixel's context is its count of neighbours near
    the limit. So context 0 gives their density, and any surplus in other contexts belongs to the scene:
    strokes in contexts 1 and 2, saturated regions in higher ones. A pixel at the limit is an impulse if
    impulses explain at least half of such pixels in its context.
    """
    is_stuck = torch.zeros_like(is_distant)
    if not may_contain_true(is_distant):
        return is_stuck
    low, high = _compute_limits(volumes)
    for limit in (low, high):
        is_at_limit = volumes == limit
        distant_count = _count_pixels(is_at_limit & is_distant).flatten(2)
        if not may_contain_true(distant_count >= _MIN_STUCK_COUNT):
            continue
        is_near = (volumes - limit).abs() <= _NEAR_LIMIT_FRACTION * (high - low)
        contexts = _count_neighbours(is_near).long()
        site_counts = _count_by_context(contexts, torch.ones_like(is_at_limit))
        counts = _count_by_context(contexts, is_at_limit)
        isolated_count = counts[..., :1]
        density = isolated_count / site_counts[..., :1].clamp(min=1)
        expected_counts = density * site_counts
        stroke_count = (counts - expected_counts)[..., 1:3].sum(2, keepdim=True)
        expected_site_count = (1 - density) ** 8 * _count_pixels(~is_near).flatten(2)
        is_stuck_value = (
            (distant_count >= (_MIN_STUCK_FRACTION * isolated_count).clamp(min=_MIN_STUCK_COUNT))
            & (2 * stroke_count < isolated_count)
            & (site_counts[..., :1] > _MIN_SITE_FRACTION * expected_site_count)
            & (density < _MAX_STUCK_DENSITY)
        )
        is_explained = is_stuck_value & (counts <= 2 * expected_counts + _COUNT_TOLERANCE)
        is_stuck = is_stuck | is_at_limit & is_explained.gather(2, contexts.flatten(2)).view(volumes.shape)
    return is_stuck


def _reject_structure(volumes: Tensor, comparison: _NeighbourComparison, sigma: Tensor | float) -> Tensor:
    """Return the candidates that are neither point sources, with a halo, nor details of nearby structure."""
    is_candidate, _, background = comparison
    limits, strips = _compute_limits(background), []
    for rows in _split_into_strips(volumes):
        top = max(rows.start - _WIDE_WINDOW_RADIUS, 0)
        window = (..., slice(top, rows.stop + _WIDE_WINDOW_RADIUS), slice(None))
        masks = _test_shapes(volumes[window], background[window], sigma, *limits)
        strips.append([mask.narrow(3, rows.start - top, len(rows)) for mask in masks])
    is_unique, may_lack_halo, has_weak_halo, lacks_halo, is_near_range = _concatenate_strips(strips)
    is_possible, is_likely = is_candidate & may_lack_halo, is_candidate & is_unique & has_weak_halo

    is_single, candidate_count = (
        is_candidate & (_count_neighbours(is_candidate) == 0),
        _count_pixels(is_candidate),
    )
    majority = 2 * _count_pixels(is_likely & is_single) - candidate_count
    # Where most candidates are ends of strokes, a lone dot of the same value is punctuation.
    has_strokes = 2 * _count_pixels(is_unique & is_single) < candidate_count
    is_certain = is_likely & lacks_halo & ~(has_strokes & is_near_range)
    return is_possible.where(majority >= _MIN_VOTE_DEVIATIONS * candidate_count.sqrt(), is_certain)


def _test_shapes(
    volumes: Tensor, background: Tensor, sigma: Tensor | float, low: Tensor, high: Tensor
) -> tuple[Tensor, ...]:
    """Return the local tests of `_reject_structure`. `low` and `high` are those of the whole background."""
    deviation = volumes - background
    sign, height = deviation.sign(), deviation.abs()
    halo = sign * (_average_axial_neighbours(background, 1) - _average_axial_neighbours(background, 2))
    lowest, highest = (_reduce_wide_windows(background, bound) for bound in (torch.minimum, torch.maximum))
    min_halo, halo_error = _MIN_HALO_FRACTION * height, _HALO_ERROR * sigma
    return (
        2 * (highest - background).where(sign > 0, background - lowest) < height,
        halo < min_halo / 2 + halo_error,
        halo < min_halo / 2,
        halo.abs() < min_halo - halo_error,
        (low - height / 2 < volumes) & (volumes < high + height / 2),
    )


def _interpolate_pixels(volumes: Tensor, mask: Tensor) -> Tensor:
    """Replace the pixels of `mask` by the mean of their other neighbours, if they have any."""
    weights = (~mask).to(volumes.dtype)
    sums, counts = (_reduce_windows(pad(t, [1] * 4), torch.add) for t in (weights * volumes, weights))
    return (sums / counts.clamp(min=1)).where(mask & (counts > 0), volumes)


def _compute_limits(volumes: Tensor) -> tuple[Tensor, Tensor]:
    return volumes.amin(_SPATIAL_AXES, keepdim=True), volumes.amax(_SPATIAL_AXES, keepdim=True)


def _count_neighbours(mask: Tensor) -> Tensor:
    """Return how many of each pixel's eight neighbours are in `mask`."""
    return _reduce_windows(pad(mask.byte(), [1] * 4), torch.add) - mask.byte()


def _count_pixels(mask: Tensor) -> Tensor:
    return mask.sum(_SPATIAL_AXES, keepdim=True, dtype=torch.int32)


def _count_by_context(contexts: Tensor, mask: Tensor) -> Tensor:
    """Return the counts (B, C, 9) of the pixels of `mask` with each value of `contexts`, from 0 to 8."""
    row_counts = contexts.new_zeros(*contexts.shape[:-1], 9, dtype=torch.int32)
    return row_counts.scatter_add(4, contexts, mask.int()).sum((2, 3))


def _reduce_windows(padded: Tensor, combine: Callable[[Tensor, Tensor], Tensor], dilation: int = 1) -> Tensor:
    """Reduce each 3 × 3 window by `combine`. The result is smaller by `dilation` on each side."""
    for axis in (-1, -2):
        length = padded.shape[axis] - 2 * dilation
        first, second, third = (padded.narrow(axis, i * dilation, length) for i in range(3))
        padded = combine(combine(first, second), third)
    return padded


def _reduce_wide_windows(volumes: Tensor, combine: Callable[[Tensor, Tensor], Tensor]) -> Tensor:
    """Reduce the 9 × 9 window around each pixel, which reaches from punctuation to the nearest letter."""
    padded = _pad_by_replication(volumes, _WIDE_WINDOW_RADIUS)
    return _reduce_windows(_reduce_windows(padded, combine), combine, dilation=3)


def _average_axial_neighbours(volumes: Tensor, distance: int) -> Tensor:
    padded, inner, span = _pad_by_replication(volumes, distance), slice(distance, -distance), 2 * distance
    vertical = padded[..., span:, inner] + padded[..., :-span, inner]
    return (vertical + padded[..., inner, span:] + padded[..., inner, :-span]) / 4


def _pad_by_replication(volumes: Tensor, width: int) -> Tensor:
    return pad(volumes, [width] * 4 + [0, 0], mode="replicate")
