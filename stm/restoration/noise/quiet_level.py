"""An upper bound on the noise level, from the quietest pixels of each patch.

Structure only adds variance, and noise is present in every pixel. So if most patches contain 2×2 blocks with
far less variance than a noise model gives them, that model describes structure, such as print or a code.
"""

import math

import torch
from torch import Tensor

from stm.restoration.noise.quantisation import measure_grey_steps
from stm.restoration.noise.sampling import compute_masked_quantile, extract_boxes

QUIET_PATCH_COUNT = 128
QUIET_PATCH_SIDE = 16
_BLOCK_QUANTILE = 0.1  # Of the variances of a patch's blocks. Dense print leaves more blocks blank.
# That quantile relative to the mean, for χ² with 3 degrees of freedom (white noise) and with 2 (correlated).
_WHITE_QUANTILE_RATIO = 0.195
_CORRELATED_QUANTILE_RATIO = 0.105
_PATCH_QUANTILE = 0.7  # Borders and saturated areas lower the bound only if they touch this many patches.
_MAX_BIMODAL_KURTOSIS = 1.6  # Below that of uniform noise, 1.8.
_STEP_SAMPLE_STRIDE = 4  # Subsamples the patches to measure the grey step.
_MAX_ROUNDING_STEP = 1 / 10  # Of the range of values.
_MIN_BLOCK_COUNT = 8  # Fully observed blocks in a usable patch.


def measure_quiet_levels(volumes: Tensor, observed: Tensor | None, positions: Tensor, side: int) -> Tensor:
    """Return an upper bound and an estimate (B, C, 2) of the noise's standard deviation in 2×2 blocks.

    Both are measured in the patches of `volumes` (B, C, D, H, W) at `positions`, whose `side` is even, and
    are infinite if too few pixels are `observed`.
    """
    corners = _extract_block_corners(volumes, positions, side)
    low, high = corners.amin((0, 3, 4), keepdim=True), corners.amax((0, 3, 4), keepdim=True)
    extent = (high - low).clamp(min=torch.finfo(volumes.dtype).tiny)
    corners = (corners - low) / extent  # Avoids overflow and underflow of squares.
    variances = (corners - corners.mean(0)).square().sum(0) / (len(corners) - 1)
    # Clipping lowers the variance, so a block that touches a limit is evidence only if it is constant.
    # Clipped noise and photon counts also have constant blocks, whose expected fraction raises the quantile.
    limit_fractions = torch.stack([1 - corners.ceil(), corners.floor()]).mean(1)
    is_partly_clipped = (limit_fractions.sum(0) > 0) & (variances > 0)
    constant_fractions = (limit_fractions.mean(4, keepdim=True) ** len(corners)).sum(0)
    quantiles = _BLOCK_QUANTILE + (1 - _BLOCK_QUANTILE) * constant_fractions
    is_complete = torch.ones_like(is_partly_clipped)
    if observed is not None:
        is_complete = _extract_block_corners(observed, positions, side).all(0)
    quiet = compute_masked_quantile(
        variances.masked_fill(is_partly_clipped, math.inf), is_complete, quantiles
    )
    quiet = quiet.minimum(_WHITE_QUANTILE_RATIO * _bound_variance_by_kurtosis(corners))
    is_varying = corners.amin((0, 4)) < corners.amax((0, 4))
    is_usable = is_varying & (is_complete.sum(3) >= _MIN_BLOCK_COUNT)
    bound = compute_masked_quantile(quiet, is_usable, _PATCH_QUANTILE) / _CORRELATED_QUANTILE_RATIO
    # Rounding hides noise below the grey step, unless the image has so few levels that it is a drawing.
    steps = measure_grey_steps(corners[..., ::_STEP_SAMPLE_STRIDE, :].movedim(0, 2).flatten(0, 1)).view_as(
        bound
    )
    bound = bound.maximum(steps.square().where(steps < _MAX_ROUNDING_STEP, 0))
    estimate = compute_masked_quantile(quiet, is_usable, 0.5) / _WHITE_QUANTILE_RATIO
    return torch.stack([bound, estimate], 2).sqrt() * extent[0, ..., 0]


def limit_white_sigmas(sigmas: Tensor, quiet_levels: Tensor) -> Tensor:
    """Return `sigmas` (B,), with the estimate in `quiet_levels` (B, C, 2) where they exceed its bound."""
    bounds, estimates = quiet_levels.amax(1).unbind(1)
    return sigmas.where(sigmas <= bounds, estimates)


def _bound_variance_by_kurtosis(corners: Tensor) -> Tensor:
    """Return an upper bound (B, C, patches) on the noise variance of bimodal patches; infinite for others.

    Gaussian noise adds nothing to the higher cumulants, and any signal has kurtosis >= 1 + skewness². The
    bound is tight for a pattern of two levels, even one too fine to contain a blank block.
    """
    details = corners - corners.mean((0, 4), keepdim=True)
    squares = details.square()
    variance = squares.mean((0, 4))
    kurtosis = squares.square().mean((0, 4)) / variance.square()
    skewness = (squares * details).mean((0, 4)) / variance**1.5
    bound = variance * (1 - ((3 - kurtosis + skewness.square()) / 2).sqrt()).relu()
    return bound.where(kurtosis < _MAX_BIMODAL_KURTOSIS, math.inf)


def _extract_block_corners(volumes: Tensor, positions: Tensor, side: int) -> Tensor:
    """Return the four pixels (4, B, C, patches, blocks) of each patch's disjoint 2×2 blocks."""
    patches = extract_boxes(volumes, positions, (1, side, side))[:, :, :, 0].transpose(1, 2)
    return torch.stack([patches[..., i::2, j::2] for i in range(2) for j in range(2)]).flatten(4)
