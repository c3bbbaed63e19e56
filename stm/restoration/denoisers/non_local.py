"""Non-local refinement: one Gaussian model for each group of similar patches in an image.

It recovers repeated textures that the prior does not model. The groups and their Gaussians are computed from
a denoised estimate. Each group filters its noisy patches across pixels, as in non-local Bayes (Lebrun, Buades
and Morel 2013), and across patches, as in NL-Ridge (Herbreteau and Kervrann 2022).
"""

from functools import partial

import torch
from torch import Tensor

from stm.numerics.linalg import get_chunk_size, get_diagonal, invert_lower_triangular, use_full_precision
from stm.numerics.patch_grids import PatchGrid, build_dct_basis
from stm.numerics.transfers import cast_like, get_cached_constant
from stm.restoration.denoisers.adapter import PriorDenoiser
from stm.restoration.denoisers.patch_matching import (
    GROUP_SIZE,
    PatchGroups,
    build_coordinate_ramp,
    find_similar_patches,
)
from stm.restoration.progress import track_progress
from stm.restoration.tiling import PatchLayout, apply_tiled

# Selected on the BSDS500 training images.
_PATCH_SIZE, _SEARCH_RADIUS, _GROUP_STRIDE = 6, 18, 5  # in pixels
_PIXEL_FILTER_WEIGHT = 0.4  # weight of the filter across pixels; the filter across patches has the rest
_MEAN_RESIDUAL_WEIGHT = 0.7  # fraction of a group's mean residual that is treated as signal
# A correction's gain grows with the group's degrees of freedom: in smooth areas the prior is more accurate.
_MAX_GAIN, _HALF_GAIN_DOF = 1.5, 5.0
_DOF_WEIGHT_EXPONENT = -1.4  # a group's aggregation weight is this power of its degrees of freedom
_ESTIMATE_WEIGHT = 0.85  # aggregation weight of a zero correction, which dominates where few groups overlap
_RIDGE_SNR_OFFSET, _RIDGE_SNR_EXPONENT = 0.1, 0.2  # λ = noise · (scatter / noise + offset) ** exponent
_RIDGE_JITTER = 1e-5  # relative to the mean scatter; exceeds its float32 rounding error
_ITERATE_SIGMA_FRACTION = 0.58  # the noise in a deconvolution's iterate, relative to its prior step's σ


def refine_non_local(
    x: Tensor, y: Tensor, sigma: Tensor, shift: int = 0, channel_count: int | None = None
) -> Tensor:
    """Refine the estimate x of the noisy images y, given white noise of `sigma` (1 or B,).

    `shift` offsets the groups. Only the first `channel_count` opponent colours change; None means all.
    """
    layout = PatchLayout(_PATCH_SIZE + 2 * _SEARCH_RADIUS, _GROUP_STRIDE, shift)
    opponent = get_cached_constant(build_dct_basis, x.shape[1], like=x)[:channel_count]
    results = []
    with use_full_precision(sigma.device):
        for estimate, noisy, image_sigma in track_progress(zip(x, y, sigma.expand(len(x)), strict=True)):
            step = partial(_compute_corrections, sigma=image_sigma)
            parts = (torch.tensordot(opponent, part, 1) for part in (estimate, noisy - estimate))
            planes = torch.cat([build_coordinate_ramp(estimate), *parts])[None]
            change = apply_tiled(step, planes, layout, layout.size**2, sigma.device, len(opponent))
            results.append(estimate + torch.tensordot(opponent.T, change[0], 1))
    return torch.stack(results)


def refine_prior_step(
    denoise: PriorDenoiser,
    like: Tensor,
    y: Tensor,
    sigma: Tensor,
    spectrum: Tensor | None = None,
    shift: int = 0,
) -> Tensor:
    """Run a best-quality `denoise`, which refines only under white noise, and refine under any other.

    That noise is a deconvolution's, which is near enough to white. The work runs on the device of `like`.
    """
    x = denoise(y, sigma, spectrum, shift)
    if spectrum is None:
        return x
    return refine_non_local(x, y, _ITERATE_SIGMA_FRACTION * cast_like(sigma, like), shift, channel_count=1)


def _compute_corrections(tile: Tensor, windows: PatchGrid, sigma: Tensor) -> Tensor:
    """Return each channel's correction. `tile` stacks the ramp, the estimate and the residual."""
    ramp, planes = tile.tensor_split([1], 1)
    # Match on brightness, which has the highest signal-to-noise ratio.
    groups = find_similar_patches(planes[:, :1], ramp, _PATCH_SIZE, windows)
    pairs = torch.stack(planes.chunk(2, 1), 2).unbind(1)
    grid = PatchGrid(ramp.shape, _PATCH_SIZE, 1)
    return torch.cat([_compute_channel_correction(pair, groups, grid, sigma) for pair in pairs], 1)


def _compute_channel_correction(pair: Tensor, groups: PatchGroups, grid: PatchGrid, sigma: Tensor) -> Tensor:
    """Return the weighted mean of the groups' corrections. `pair` holds a channel's estimate and residual."""
    patches = grid.extract_patches(pair).unflatten(1, (2, -1))
    details = (patches - patches.mean(2, keepdim=True)).flatten(1)
    total, coverage = torch.zeros_like(patches[:, 0]), patches.new_zeros(len(patches))
    chunk_size = get_chunk_size(2 * GROUP_SIZE * details.shape[1], pair.device)
    for patch_indices, weights in zip(*(t.split(chunk_size) for t in groups), strict=True):
        indices = patch_indices.flatten()
        change, patch_weights = filter_groups(
            details.index_select(0, indices).unflatten(0, patch_indices.shape), weights, sigma
        )
        total.index_add_(0, indices, (change * patch_weights).flatten(0, 1))
        coverage.index_add_(0, indices, patch_weights.flatten())
    return grid.overlap_add(total) / (grid.overlap_add(coverage[:, None].expand_as(total)) + _ESTIMATE_WEIGHT)


def filter_groups(groups: Tensor, weights: Tensor, sigma: Tensor) -> tuple[Tensor, Tensor]:
    """Return corrections and weights for `groups` (n, GROUP_SIZE, 2P) of estimates X and residuals R.

    With X and Y = X + R centred, and A = (XᵀX + λI)⁻¹, the filters give Y(I − λA) and XAXᵀY.
    """
    pixels, mass = groups.shape[2] // 2, weights.sum(1, keepdim=True).clamp(min=1e-6)
    means = weights.mT @ groups / mass
    centred = groups - means
    scatter, cross = ((centred[..., :pixels] * weights).mT @ centred).chunk(2, 2)
    # The estimate retains more noise in textured areas, so λ grows with the group's scatter.
    noise, mean_scatter = sigma**2 * pixels * mass / GROUP_SIZE, get_diagonal(scatter).mean(1)[:, None, None]
    ridge = (
        noise * (mean_scatter / noise + _RIDGE_SNR_OFFSET) ** _RIDGE_SNR_EXPONENT
        + _RIDGE_JITTER * mean_scatter
    )
    identity = torch.eye(pixels, dtype=groups.dtype, device=groups.device)
    whiteners = invert_lower_triangular(torch.linalg.cholesky_ex(scatter / ridge + identity).L)
    residual_filter = whiteners.mT @ whiteners  # λA
    from_estimate = residual_filter @ (cross * ((1 - _PIXEL_FILTER_WEIGHT) / ridge)) - residual_filter
    maps = torch.cat([from_estimate, _PIXEL_FILTER_WEIGHT * (identity - residual_filter)], 1)
    effective_dof = 1 + pixels - get_diagonal(residual_filter).sum(1)[:, None, None]
    gain = _MAX_GAIN * effective_dof / (effective_dof + _HALF_GAIN_DOF)
    change = torch.baddbmm(means[..., pixels:] * (gain * _MEAN_RESIDUAL_WEIGHT), centred, maps * gain)
    return change, weights * effective_dof**_DOF_WEIGHT_EXPONENT
