"""Estimation of the σ of white Gaussian noise from a noisy image.

Small groups of pixels are transformed to an orthonormal basis. The coefficients with the least signal energy
measure the noise, and the others select the groups with weak texture. White noise is independent between the
two sets of coefficients, so the selection does not bias the estimate.
"""

import math
from typing import Any

import torch
from torch import Tensor

from stm.kernels.calls import replay_flat_call
from stm.numerics.linalg import can_read_without_sync, get_diagonal, to_widest_float, use_full_precision
from stm.numerics.transfers import cast_like, copy_to_device, copy_to_host, get_cached_constant
from stm.operators import Mask
from stm.operators.grid import get_spatial_axes
from stm.restoration.batching import group_indices, map_groups, select_images
from stm.restoration.noise.sampling import compute_masked_mean, extract_boxes, sample_positions
from stm.restoration.progress import report_progress

# Sample sizes, which bound time and memory.
_PATCH_COUNT = 8192
_MIN_PATCH_COUNT = 400
_PATCH_PIXEL_COUNTS = (49, 25, 25, 16)  # For 1, 2, 3 and 4 channels.
_NEIGHBOURHOOD_COUNT = 3072
_NEIGHBOUR_COUNT = 12
_SEARCH_PIXEL_COUNT = 169
_RESAMPLING_FACTOR = 8  # Enlarges a sample in which few positions are valid.
_MIN_VALID_PATCH_COUNT = _PATCH_COUNT // 4  # With fewer, a larger sample is drawn.
_MIN_FACE_PIXELS = 4  # A smaller face of a patch can be constant by chance.

# Chosen on the BSDS500 training images.
_MAX_DIAGONAL_LOADING = 2.0  # Relative to the scatter matrix's smallest diagonal entry.
_NOISE_FRACTION = 0.3  # Of the coefficients, which measure the noise.
_MIN_SELECTED_FRACTION = 0.1  # Of the groups.
_MIN_SELECTED_COUNT = 200


def estimate_sigma(y: Tensor, mask: Tensor | None = None) -> Tensor:
    """Return the standard deviation (B,) of the white Gaussian noise in each image, in the units of `y`.

    Constant, clipped and non-finite regions are excluded. The result is 0 if no pixels remain.

    Args:
        y: Images (B, C, H, W) or volumes (B, C, D, H, W).
        mask: 1 where observed; it broadcasts to y.

    >>> noise = torch.randn(1, 1, 128, 128, generator=torch.Generator().manual_seed(0))
    >>> round(float(estimate_sigma(0.5 + 0.1 * noise)), 2)
    0.1
    """
    get_spatial_axes(y)
    observed = None if mask is None else Mask(mask).observed(y)

    def estimate_group(channels: tuple[int, ...], indices: list[int]) -> Tensor:
        if not channels:
            return y.new_zeros(len(indices))
        images, observed_mask = (_select_channels(select_images(t, indices), channels) for t in (y, observed))
        return _estimate_from_patches(images, observed_mask, _PATCH_COUNT)

    with use_full_precision(y.device), report_progress(lambda _: None):
        positions = sample_positions(y.shape[2:], _PATCH_COUNT, y.device)
        rows = replay_flat_call(_find_informative_channels, y.detach(), observed, positions).tolist()
        keys = [tuple(channel for channel in row if channel >= 0) for row in rows]
        return map_groups(estimate_group, group_indices(keys, y))


def _select_channels(images: Any, channels: tuple[int, ...]) -> Any:
    if images is None or len(channels) == images.shape[1]:
        return images
    return torch.stack([images[:, channel] for channel in channels], 1)


def _estimate_from_patches(images: Tensor, observed_mask: Tensor | None, sample_size: int) -> Tensor:
    """Return σ (B,) of `images` whose channels are all informative."""
    sides = _choose_box_sides(images.shape[2:], _PATCH_PIXEL_COUNTS[images.shape[1] - 1])
    position_grid = tuple(length - side + 1 for length, side in zip(images.shape[2:], sides, strict=True))
    positions = sample_positions(position_grid, sample_size, images.device)
    halves, valid_mask, scatters, counts = replay_flat_call(
        _analyse_patches, images, observed_mask, positions, sides
    )
    scatters, counts = copy_to_host(scatters, counts)
    can_resample = sample_size == _PATCH_COUNT < math.prod(position_grid)

    def resample(indices: list[int]) -> Tensor:
        return _estimate_from_patches(
            select_images(images, indices),
            select_images(observed_mask, indices),
            _RESAMPLING_FACTOR * _PATCH_COUNT,
        )

    def use_patches(indices: list[int]) -> Tensor:
        # On the host, which is faster for small matrices.
        bases = cast_like(_compute_eigenvectors(select_images(scatters, indices)), images)
        return replay_flat_call(
            _cross_validate_level, select_images(halves, indices), select_images(valid_mask, indices), bases
        )

    def use_neighbourhoods(indices: list[int]) -> Tensor:
        masks = torch.ones_like(images, dtype=torch.bool) if observed_mask is None else observed_mask
        return torch.stack([_estimate_from_neighbourhoods(images[i], masks[i]) for i in indices])

    methods = [
        resample
        if can_resample and 0 < count < _MIN_VALID_PATCH_COUNT
        else use_patches
        if count >= _MIN_PATCH_COUNT
        else use_neighbourhoods
        for count in counts.tolist()
    ]
    return map_groups(lambda method, indices: method(indices), group_indices(methods, images))


def _estimate_from_neighbourhoods(image: Tensor, observed_mask: Tensor) -> Tensor:
    """Return σ of one `image` (C, ...) with too few complete patches. Shapes depend on the mask."""
    positions = sample_positions(image.shape[1:], _PATCH_COUNT, image.device)
    is_finite = _read_points(image, observed_mask, positions).isfinite()
    # If few pixels have every channel, as in a Bayer mosaic, estimate each channel separately.
    if 2 * is_finite.all(0).sum() < is_finite.any(0).sum():
        return estimate_sigma(image[:, None], observed_mask[:, None]).median()
    coefficients = _compute_neighbourhood_coefficients(image, observed_mask)[None]
    if coefficients.shape[1] == 0:
        return image.new_zeros(())
    valid_mask = torch.ones_like(coefficients[..., 0], dtype=torch.bool)
    return _estimate_from_weak_texture(coefficients, valid_mask)[0]


def _estimate_from_weak_texture(coefficients: Tensor, valid_mask: Tensor) -> Tensor:
    """Return σ (B,) from the valid groups of `coefficients` (B, n, d), in order of rising signal energy."""
    dim, scale = coefficients.shape[2], _compute_max_magnitude(coefficients)
    counts = to_widest_float(valid_mask.sum(1, keepdim=True))
    energy = (coefficients / scale).square()
    noise_dim = math.ceil(_NOISE_FRACTION * dim)
    texture, order = energy[..., noise_dim:].mean(2).where(valid_mask, math.inf).sort()
    noise = energy[..., :noise_dim].mean(2).gather(1, order)
    # Select the smoothest groups, and all others whose texture energy is consistent with noise alone.
    min_counts = (_MIN_SELECTED_FRACTION * counts).ceil().maximum(counts.clamp(max=_MIN_SELECTED_COUNT))
    is_smoothest = torch.arange(valid_mask.shape[1], device=valid_mask.device) < min_counts
    limit = compute_masked_mean(noise, is_smoothest) * (1 + math.sqrt(2 / max(dim - noise_dim, 1)))
    return scale.flatten() * compute_masked_mean(noise, is_smoothest | (texture <= limit[:, None])).sqrt()


def _cross_validate_level(halves: Tensor, valid_mask: Tensor, bases: Tensor) -> Tensor:
    """Return σ (B,) from each half of the patches in the eigenbasis of the other half's covariance.

    A sample's lowest eigenvalues underestimate σ², since their eigenvectors overfit that sample's noise.
    Measuring on held-out patches removes this bias.
    """
    return _estimate_from_weak_texture((halves @ bases.flip(1)).flatten(1, 2), valid_mask.flatten(1))


def _analyse_patches(
    images: Tensor, observed_mask: Tensor | None, positions: Tensor, sides: tuple[int, ...]
) -> tuple[Tensor, Tensor, Tensor, Tensor]:
    """Split each image's valid patches at `positions` into halves, in raster order.

    Returns their coefficients (B, 2, n, d), padded with zeros; which rows are not padding; each half's
    scatter matrix; and each image's number of patches.
    """
    boxes = _read_boxes(images, observed_mask, positions, sides)
    patches = boxes.flatten(3)
    is_valid = _find_valid_groups(patches)
    for axis, side in enumerate(sides, 3):
        # A constant face indicates a constant region that overlaps the patch.
        for index in {0, side - 1} if math.prod(sides) >= _MIN_FACE_PIXELS * side else ():
            face = boxes.select(axis, index).flatten(3)
            is_valid &= (face != face[..., :1]).any((2, 3))
    indices, valid_mask = _split_in_halves(is_valid)
    patches = patches[torch.arange(len(images), device=images.device)[:, None, None], indices]
    details = (patches - patches[..., :1]).where(valid_mask[..., None, None], 0)
    halves = (details @ get_cached_constant(_build_box_basis, sides, images.dtype, like=images)).flatten(3)
    scaled = halves.detach() / _compute_max_magnitude(halves) if halves.numel() else halves.detach()
    scatters, counts = scaled.mT @ scaled, is_valid.sum(1).to(images.dtype)
    if scatters.numel():
        # If noise dominates the covariance, this loading orders the eigenvectors from fine to coarse.
        ramp = torch.linspace(0, _MAX_DIAGONAL_LOADING, math.prod(sides) - 1, device=images.device)
        ramp = ramp.repeat(images.shape[1])
        get_diagonal(scatters).add_(get_diagonal(scatters).amin(2, keepdim=True) * ramp)
    return halves, valid_mask, scatters, counts


def _split_in_halves(mask: Tensor) -> tuple[Tensor, Tensor]:
    """Return the indices (B, 2, n) of the two halves of each row's true entries, and their validity mask."""
    ranks = mask.cumsum(1)
    counts = ranks[:, -1:]
    first_counts, max_count = (
        (counts + 1) // 2,
        int(counts.max()) if can_read_without_sync(counts) else mask.shape[1],
    )
    target_ranks = torch.arange(1, (max_count + 1) // 2 + 1, device=mask.device).expand(len(mask), -1)
    indices = torch.searchsorted(ranks, torch.cat([target_ranks, target_ranks + first_counts], 1)).clamp(
        max=mask.shape[1] - 1
    )
    is_valid = torch.stack([target_ranks <= first_counts, target_ranks <= counts - first_counts], 1)
    return indices.view(is_valid.shape), is_valid


def _compute_neighbourhood_coefficients(image: Tensor, observed_mask: Tensor) -> Tensor:
    """Return coefficients (n, d) of pixels' nearest observed neighbours, for sparse masks and tiny images."""
    size = copy_to_device(torch.tensor(image.shape[1:], device="cpu"), image.device)
    box = copy_to_device(
        _list_box_offsets(_choose_box_sides(image.shape[1:], _SEARCH_PIXEL_COUNT)), image.device
    )
    centres = sample_positions(image.shape[1:], _RESAMPLING_FACTOR * _NEIGHBOURHOOD_COUNT, image.device)
    centres = centres[_read_points(image, observed_mask, centres).isfinite().all(0)]
    centres = centres[:: max(1, math.ceil(len(centres) / _NEIGHBOURHOOD_COUNT))]
    origins = (centres - box[-1] // 2).clamp_min(0).minimum(size - 1 - box[-1])
    points = origins[:, None] + box
    values = _read_points(image, observed_mask, points).movedim(0, 1)
    distances = (points - centres[:, None]).square().sum(-1).to(values)
    distances = distances.where(values.isfinite().all(1), math.inf)
    count = min(_NEIGHBOUR_COUNT, int(distances.isfinite().sum(1).median())) if len(centres) else 0
    if count < 2:
        return image.new_zeros(0, 1)
    nearest = distances.topk(count, largest=False).indices
    values, points = values.take_along_dim(nearest[:, None], 2), points.take_along_dim(nearest[..., None], 1)
    valid_mask = _find_valid_groups(values[None])[0]
    values, points = values[valid_mask], points[valid_mask].to(values)
    coefficients = ((values - values[..., :1]) @ _build_brownian_basis(points)).mT
    chroma = coefficients @ cast_like(
        _build_brownian_basis(torch.arange(len(image), device="cpu").to(values.dtype)[:, None]), values
    )
    return torch.cat([chroma.flatten(1), coefficients.sum(2) / math.sqrt(len(image))], 1)


def _find_valid_groups(groups: Tensor) -> Tensor:
    """Return the mask (B, n) of the `groups` (B, n, C, pixels) that are complete, varying and unclipped."""
    lowest = groups.nan_to_num(math.inf).amin((1, 3), keepdim=True)
    highest = groups.nan_to_num(-math.inf).amax((1, 3), keepdim=True)
    is_clipped = ((groups == lowest).sum(3) > 1) | ((groups == highest).sum(3) > 1)
    is_constant = (groups == groups[..., :1]).all(3)
    return groups.sum((2, 3)).isfinite() & ~(is_clipped | is_constant).any(2)


def _find_informative_channels(images: Tensor, observed_mask: Tensor | None, positions: Tensor) -> Tensor:
    """Return the first few channels that are not constant (alpha) or duplicates (grey stored as RGB).

    Each image's row is padded with -1.
    """
    sample = _read_boxes(images, observed_mask, positions, (1,) * (images.ndim - 2)).flatten(2).mT
    is_finite, comparable = sample.isfinite(), sample.nan_to_num()
    is_candidate = sample.where(is_finite, math.inf).amin(2) < sample.where(is_finite, -math.inf).amax(2)
    channels = []
    for _ in range(min(images.shape[1], len(_PATCH_PIXEL_COUNTS))):
        channel = is_candidate.byte().argmax(1, keepdim=True)
        channels.append(channel.where(is_candidate.any(1, keepdim=True), -1))
        is_candidate &= (comparable != comparable.take_along_dim(channel[..., None], 1)).any(2)
    return torch.cat(channels, 1)


def _read_boxes(
    images: Tensor, observed_mask: Tensor | None, positions: Tensor, sides: tuple[int, ...]
) -> Tensor:
    """Return `extract_boxes`, with NaN for unobserved pixels."""
    boxes = extract_boxes(images, positions, sides)
    return (
        boxes
        if observed_mask is None
        else boxes.where(extract_boxes(observed_mask, positions, sides), math.nan)
    )


def _read_points(image: Tensor, observed_mask: Tensor, points: Tensor) -> Tensor:
    """Return the values (C, ...) at `points` (..., ndim), with NaN for unobserved pixels."""
    index = points.unbind(-1)
    return torch.stack(
        [
            values[index].where(mask[index], math.nan)
            for values, mask in zip(image, observed_mask, strict=True)
        ]
    )


def _choose_box_sides(size: torch.Size, pixel_count: float) -> tuple[int, ...]:
    """Return the sides of the most cubic box of about `pixel_count` pixels that fits into `size`."""
    sides = [1] * len(size)
    for assigned_count, axis in enumerate(sorted(range(len(size)), key=size.__getitem__)):
        sides[axis] = min(
            size[axis], round((pixel_count / math.prod(sides)) ** (1 / (len(size) - assigned_count)))
        )
    return tuple(sides)


def _list_box_offsets(sides: tuple[int, ...]) -> Tensor:
    return torch.ones(sides, device="cpu").nonzero()


def _build_box_basis(sides: tuple[int, ...], dtype: torch.dtype) -> Tensor:
    return _build_brownian_basis(_list_box_offsets(sides).to(dtype))


def _build_brownian_basis(points: Tensor) -> Tensor:
    """Return orthonormal zero-sum vectors (..., n, n − 1) on `points` (..., n, ndim), from rough to smooth.

    They are the principal axes of Brownian motion, whose increments approximate those of photographs.
    """
    contrasts = torch.linalg.qr(points.new_ones(points.shape[-2], 1), mode="complete").Q[:, 1:]
    return contrasts @ _compute_eigenvectors(-contrasts.T @ torch.cdist(points, points) @ contrasts)


def _compute_max_magnitude(x: Tensor) -> Tensor:
    """Return max |x| of each matrix, a scale at which its squares cannot overflow or underflow."""
    return x.detach().abs().amax((-2, -1), keepdim=True).clamp_min(torch.finfo(x.dtype).tiny)


def _compute_eigenvectors(covariance: Tensor) -> Tensor:
    """Return eigenvectors as columns by rising variance, detached since low eigenvalues nearly coincide."""
    return torch.linalg.eigh(covariance.detach()).eigenvectors
