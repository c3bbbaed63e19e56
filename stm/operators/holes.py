"""Multigrid interpolation of missing pixels."""

from collections.abc import Callable
from functools import reduce

import torch
from torch import Tensor
from torch.nn.functional import interpolate, pad

from stm.kernels.calls import replay_flat_call
from stm.numerics.linalg import may_contain_true
from stm.operators.grid import build_axis_index, crop_to_size, get_spatial_axes, trim_margins

SWEEPS_PER_LEVEL = 4  # Jacobi sweeps of the harmonic fill.
_SMALL_HOLE_LEVEL_COUNT = 3  # A hole that disappears after this many halvings is smaller than a patch.
_MIN_COARSE_SIDE = 8  # A smaller image does not hold one patch.
_MAX_HARMONIC_SIDE = 4  # Levels up to this size use the harmonic fill instead of the thin plate.
_CHEBYSHEV_STEP_COUNT = 16  # Per level of the thin-plate fill.
_MAX_JOINT_SAMPLE_COUNT = 2**24  # Larger images are filled by channel, since a fill makes ten copies.
_TENSION = 0.3  # Per squared pixel; extrapolated slopes decay over 1/√tension pixels.


def replace_unobserved(y: Tensor, observed: Tensor) -> Tensor:
    """Return `y` with each image's unobserved pixels set to its first `observed` value."""
    first_index = observed.flatten(1).byte().argmax(1, keepdim=True)
    return y.where(observed, y.flatten(1).gather(1, first_index).view(-1, *[1] * (y.ndim - 1)))


def fill_holes(y: Tensor, observed: Tensor) -> Tensor:
    """Return `y` with the pixels that are not `observed` replaced by nearly harmonic interpolation."""
    if _is_large(y):
        return _fill_each_channel(fill_holes, y, observed)
    return replay_flat_call(_fill_harmonic, y.where(observed, 0), observed.to(y.dtype))


def fill_holes_thin_plate(y: Tensor, observed: Tensor) -> Tensor:
    """Return `y` with its holes filled by a thin plate under tension, which extrapolates slopes."""
    if _is_large(y):
        return _fill_each_channel(fill_holes_thin_plate, y, observed)
    return replay_flat_call(_fill_thin_plate, y.where(observed, 0), observed.to(y.dtype), _TENSION)


def fill_holes_multiscale(
    y: Tensor, observed: Tensor, restore: Callable[[Tensor, Tensor, Tensor], Tensor]
) -> Tensor:
    """Return an initial estimate in which large holes are restored recursively at half resolution.

    `restore(y, observed, initial_estimate)` is called once for each coarser level.
    """
    counts = coarsest = _sum_pool(observed.to(y.dtype))
    for _ in range(_SMALL_HOLE_LEVEL_COUNT - 1):
        coarsest = _sum_pool(coarsest)
    has_only_small_holes = coarsest.flatten(1).all(1).view(-1, *[1] * (y.ndim - 1))
    if has_only_small_holes.all() or min(counts.shape[-2:]) < _MIN_COARSE_SIDE:
        return fill_holes_thin_plate(y, observed)
    coarse_y, coarse_observed = _sum_pool(y.where(observed, 0)) / counts.clamp_min(1), counts > 0
    coarse_estimate = fill_holes_multiscale(coarse_y, coarse_observed, restore)
    upsampled = _upsample_by_two(restore(coarse_y, coarse_observed, coarse_estimate), y.shape[2:])
    is_hole_interior = (
        (_upsample_by_two(coarse_observed.to(y), y.shape[2:]) < 0.5) & ~has_only_small_holes & ~observed
    )
    return fill_holes_thin_plate(upsampled.where(is_hole_interior, y), observed | is_hole_interior)


def _is_large(y: Tensor) -> bool:
    return y.shape[1] > 1 and y.numel() > _MAX_JOINT_SAMPLE_COUNT


def _fill_each_channel(fill: Callable[[Tensor, Tensor], Tensor], y: Tensor, observed: Tensor) -> Tensor:
    pairs = zip(y.split(1, 1), observed.expand_as(y).split(1, 1), strict=True)
    return torch.cat([fill(*pair) for pair in pairs], 1)


def _fill_thin_plate(sums: Tensor, counts: Tensor, tension: float) -> Tensor:
    """Fill the next coarser level, upsample it, and refine the result by Chebyshev iteration."""
    observed = counts > 0
    if max(sums.shape[2:]) <= _MAX_HARMONIC_SIDE or not may_contain_true(~observed):
        return _fill_harmonic(sums, counts)
    coarse = _fill_thin_plate(_sum_pool(sums), _sum_pool(counts), 4 * tension)
    x = (sums / counts.clamp_min(1)).where(observed, _upsample_by_two(coarse, sums.shape[2:]))
    max_eigenvalue = 2 * (2 + tension / (2 * (x.ndim - 2)))  # Of the energy's Hessian.
    update, step_size = torch.zeros_like(x), (~observed) / max_eigenvalue
    for step in range(_CHEBYSHEV_STEP_COUNT):
        momentum, gain = (2 * step - 1) / (2 * step + 3), (8 * step + 4) / (2 * step + 3)
        descent = _compute_descent(x - _compute_neighbour_mean(x), max_eigenvalue / 2 - 1)
        update = descent.mul_(step_size).mul_(gain).add_(update, alpha=momentum)
        x = x + update
    return x


def _compute_descent(laplacian: Tensor, diagonal: float) -> Tensor:
    """Return the negative gradient of the thin plate's energy."""
    return _compute_neighbour_mean(laplacian).sub_(laplacian, alpha=diagonal)


def _upsample_by_two(x: Tensor, size: torch.Size) -> Tensor:
    return crop_to_size(interpolate(x, scale_factor=2, mode="bilinear" if x.ndim == 4 else "trilinear"), size)


def _fill_harmonic(sums: Tensor, counts: Tensor) -> Tensor:
    """Return `sums` / `counts` in the cells with observations, and nearly harmonic values between them."""
    means = sums / counts.clamp_min(1)
    if max(sums.shape[2:]) == 1:
        return means
    coarse = _fill_harmonic(_sum_pool(sums), _sum_pool(counts))
    x = _upsample_by_two(coarse, sums.shape[2:])
    observed = counts > 0
    x = torch.where(observed, means, x)
    for _ in range(SWEEPS_PER_LEVEL):
        x = torch.where(observed, means, _compute_neighbour_mean(x))
    return x


def _sum_pool(x: Tensor) -> Tensor:
    """Sum pairs of pixels along each spatial axis. An unpaired last pixel is kept."""
    for axis in get_spatial_axes(x):
        merged = x[build_axis_index(axis, slice(0, None, 2))].clone()
        merged.narrow(axis, 0, x.shape[axis] // 2).add_(x[build_axis_index(axis, slice(1, None, 2))])
        x = merged
    return x


def _compute_neighbour_mean(x: Tensor) -> Tensor:
    ndim = x.ndim - 2
    padded = pad(x, [1] * 2 * ndim, mode="replicate")
    first, second, *others = (
        trim_margins(padded, [margins if other == axis else (1, 1) for other in range(ndim)])
        for axis in range(ndim)
        for margins in ((0, 2), (2, 0))
    )
    return reduce(Tensor.add_, others, first + second).div_(2 * ndim)
