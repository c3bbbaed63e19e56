"""Selects the parts of an image from which its kernel is estimated."""

import math
from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn.functional import avg_pool2d, interpolate, max_pool2d

from stm.operators.holes import fill_holes
from stm.restoration.noise import noise_level

_MAX_CROP_SIDE = 384
_MAX_PIXEL_COUNT = 3 * 2**17  # Of all crops. It bounds the time, whatever the image's size.
_RANKING_STRIDE = 4  # Edges are ranked at this reduction, which suppresses noise.
_MIN_EIGENVALUE_RATIO = 0.002  # Of the structure tensor. The longest linear motion leaves more.
_STANDARD_DEVIATION = 0.2  # Of the normalised crops, as in a photograph in [0, 1].
_CLIPPING_MARGIN = 0.05  # Values of any channel this near the maximum, relative to the range, may be clipped.
_CLIPPING_RADIUS = 2  # Pixels this near a clipped one do not follow a linear blur.
_MAX_CLIPPED_FRACTION = 0.3  # A larger area at the maximum is a white background.


class Crops(NamedTuple):
    """Grey crops of one image, normalised to the contrast of a photograph.

    Attributes:
        pixels: (N, 1, H, W), in float32.
        is_reliable: Like `pixels`: 0 at missing pixels and near clipped ones, else 1.
        sigma: The standard deviation of their noise.
    """

    pixels: Tensor
    is_reliable: Tensor
    sigma: Tensor


def select_crops(image: Tensor, device: torch.device) -> Crops | None:
    """Return the crops of `image` (C, H, W) with the strongest edges, or None if they are constant."""
    height, width = (side // math.ceil(side / _MAX_CROP_SIDE) for side in image.shape[1:])
    grey = image.mean(0, dtype=torch.promote_types(image.dtype, torch.float32))
    tiles, brightest = (
        plane.unfold(0, height, height).unfold(1, width, width).flatten(0, 1)[:, None]
        for plane in (grey, image.amax(0))
    )
    if len(tiles) > (count := _MAX_PIXEL_COUNT // (height * width)):
        indices = _compute_edge_strengths(tiles).topk(count).indices
        tiles, brightest = tiles.index_select(0, indices), brightest.index_select(0, indices)
    is_valid = tiles.isfinite()
    values = tiles[is_valid]
    if len(values) < 2 or not (deviation := values.std()) > 0:
        return None
    low, high = brightest[is_valid].aminmax()
    is_clipped = brightest >= high.lerp(low, _CLIPPING_MARGIN)
    is_excluded = ~is_valid | is_clipped & (is_clipped.float().mean() < _MAX_CLIPPED_FRACTION)
    tiles = ((tiles - values.mean()) * (_STANDARD_DEVIATION / deviation) + 0.5).float().to(device)
    if len(values) < tiles.numel():
        is_valid = is_valid.to(device)
        tiles = fill_holes(tiles.where(is_valid, 0), is_valid)
    # Demosaicing and compression remove the noise at high frequencies only, so it is also read at half size.
    sigma = noise_level(tiles).maximum(2 * noise_level(reduce_images(tiles, 0.5))).to(tiles).mean()
    return Crops(tiles, 1 - dilate(is_excluded.to(tiles), _CLIPPING_RADIUS), sigma)


def reduce_images(images: Tensor, scale: float) -> Tensor:
    return interpolate(images, scale_factor=scale, mode="bicubic", antialias=True) if scale < 1 else images


def dilate(images: Tensor, radius: int) -> Tensor:
    """Return the maxima over square windows, on the last two of at least three axes."""
    side = 2 * radius + 1
    return max_pool2d(max_pool2d(images, (1, side), 1, (0, radius)), (side, 1), 1, (radius, 0))


def has_edges_in_two_directions(pixels: Tensor) -> bool:
    """Return whether crops (N, 1, H, W) determine a kernel. Parallel edges hide any blur along them."""
    vertical, horizontal, mixed = (moments.sum() for moments in _compute_structure_tensors(pixels))
    return bool(vertical * horizontal - mixed**2 > _MIN_EIGENVALUE_RATIO * (vertical + horizontal) ** 2)


def _compute_edge_strengths(tiles: Tensor) -> Tensor:
    """Return each tile's determinant of the structure tensor: a kernel needs edges in all directions."""
    vertical, horizontal, mixed = _compute_structure_tensors(tiles)
    return vertical * horizontal - mixed.square()


def _compute_structure_tensors(tiles: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    """Return each tile's sums of the squared vertical and horizontal gradients, and of their products."""
    small = avg_pool2d(tiles, _RANKING_STRIDE)[:, 0]
    gradients = (
        torch.stack([small.diff(dim=1)[..., 1:], small.diff(dim=2)[:, 1:]]).flatten(2).nan_to_num(0, 0, 0)
    )
    vertical, horizontal = gradients / gradients.abs().max()
    return vertical.square().sum(1), horizontal.square().sum(1), (vertical * horizontal).sum(1)
