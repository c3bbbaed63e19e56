"""Replaces the pixels of a blurred image that no scene can explain, such as dust and hot pixels.

A deconvolution would turn each into a pattern of ripples. A blur spreads every point of the scene over the
kernel, so a least-squares fit explains stars and light trails, but leaves most of an outlier in its residual.
"""

import itertools

import torch
from torch import Tensor

from stm.operators import Blur
from stm.operators.cg import run_conjugate_gradients
from stm.operators.grid import compute_local_mean
from stm.operators.holes import fill_holes_thin_plate
from stm.restoration.noise.model import Noise
from stm.restoration.solvers.model_error import CLIPPING_TOLERANCE
from stm.restoration.tiling import add_halo, split_into_tiles

_FIT_ITERATION_COUNT, _SPARSE_FIT_ITERATION_COUNT = 8, 12  # early stopping regularises the fits
_MAX_PASS_COUNT = 3  # each pass removes the outer pixels of a cluster
_MAX_TILE_PIXEL_COUNT = 2**20  # bounds memory, and confines later passes to the tiles that have outliers
_SCALE_RADIUS, _SPIKE_RADIUS = 12, 3  # of the windows of the residual's scale and of a pixel's surroundings
_MIN_TRAIL_FRACTION = 0.05  # three pixels of the latter window
_MIN_RESIDUAL = 7.0  # relative to that scale, which is 4.7 σ of Gaussian noise
_MIN_RESIDUAL_IN_SIGMAS = 5.0
# The range of the residual over the pixel's difference from its surroundings. Detail of the scene is below
# it, and the ripples that the fit leaves around an outlier are outside it.
_MIN_UNEXPLAINED_FRACTION, _MAX_UNEXPLAINED_FRACTION = 0.25, 1.5


def replace_blur_outliers(y: Tensor, blur: Blur, noise: Noise) -> Tensor:
    """Return one image y (1, C, H, W) with its outliers interpolated."""
    cores = list(itertools.product(*split_into_tiles(y.shape[2:], _MAX_TILE_PIXEL_COUNT)))
    blur = blur if len(cores) == 1 else Blur(blur.kernel, "valid")
    halo = max(blur.kernel.shape) + _SCALE_RADIUS
    result = y
    for channel, plane in enumerate(y.split(1, 1)):
        sigma = noise.channel(channel).variance(plane.detach()).sqrt()
        for core in cores:
            window, interior = add_halo(core, halo)
            tile = plane[window]
            replaced = _replace_in_plane(tile, blur, sigma[window])
            if replaced is not tile:
                result = y.clone() if result is y else result
                result[:, channel : channel + 1, *core] = replaced[interior]
    return result


def _replace_in_plane(y: Tensor, blur: Blur, sigma: Tensor) -> Tensor:
    is_replaced = torch.zeros_like(y, dtype=torch.bool)
    for _ in range(_MAX_PASS_COUNT):
        is_outlier = _detect_outliers(y, blur, sigma)
        if is_outlier is None:
            break
        is_replaced = is_replaced | is_outlier
        y = fill_holes_thin_plate(y, ~is_replaced)
    return y


@torch.no_grad()
def _detect_outliers(y: Tensor, blur: Blur, sigma: Tensor) -> Tensor | None:
    """Return the mask of y's outliers, or None if there are none."""
    residual = y - blur.A(blur.guess(y))
    descent = blur.A_adjoint(residual)
    change = run_conjugate_gradients(blur.normal, descent, _FIT_ITERATION_COUNT)
    is_outlier = _find_spikes(residual - blur.A(change), y, sigma)
    if not is_outlier.any() or not is_outlier.logical_and_(~_find_clipped_trails(y)).any():
        return None
    # That fit is too smooth for the thin trail of a light. One that favours the largest changes explains it.
    weights = change.square_().add_(change.mean())
    change = run_conjugate_gradients(blur.normal, descent, _SPARSE_FIT_ITERATION_COUNT, weights.mul)
    is_outlier &= _find_spikes(residual - blur.A(change), y, sigma)
    return is_outlier if is_outlier.any() else None


def _find_clipped_trails(y: Tensor) -> Tensor:
    """Return the surroundings of clusters at y's maximum. No blur explains a light's clipped trail."""
    low, high = y.aminmax()
    is_bright = (y >= high.lerp(low, CLIPPING_TOLERANCE)).to(y)
    is_cluster = compute_local_mean(is_bright, _SPIKE_RADIUS) > _MIN_TRAIL_FRACTION
    return compute_local_mean(is_cluster.to(y), _SPIKE_RADIUS) > 0


def _find_spikes(residual: Tensor, y: Tensor, sigma: Tensor) -> Tensor:
    scale = compute_local_mean(residual.abs().sqrt(), _SCALE_RADIUS).square()  # insensitive to the outlier
    is_large = residual.abs() > (_MIN_RESIDUAL * scale).maximum(_MIN_RESIDUAL_IN_SIGMAS * sigma)
    fraction = residual / (y - compute_local_mean(y, _SPIKE_RADIUS))
    return is_large & (fraction > _MIN_UNEXPLAINED_FRACTION) & (fraction < _MAX_UNEXPLAINED_FRACTION)
