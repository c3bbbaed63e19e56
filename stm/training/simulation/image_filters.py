"""Separable filters with one parameter (B, 1, 1, 1) per image, applied as matrix products."""

import torch
from torch import Tensor

_MIN_WIDTH = 0.01  # pixels; a Gaussian this narrow is the identity
MIN_EXPONENT = -30.0  # keeps the weights out of the subnormal range, which is slow on a CPU


def blur_images(x: Tensor, width: Tensor | float, vertical_width: Tensor | None = None) -> Tensor:
    """Blur x (B, C, H, W) by a Gaussian, with the weights renormalised at the borders."""
    width = width if isinstance(width, Tensor) else x.new_full((1, 1, 1, 1), width)
    horizontal = _build_gaussian_matrix(x.shape[3], width)
    if vertical_width is None and x.shape[2] == x.shape[3]:
        return horizontal @ x @ horizontal.mT
    vertical = _build_gaussian_matrix(x.shape[2], width if vertical_width is None else vertical_width)
    return vertical @ x @ horizontal.mT


def zoom_images(x: Tensor, factor: Tensor) -> Tensor:
    """Return the top left corner of x (B, C, H, W) after bicubic enlargement by `factor` >= 1."""
    matrices = {length: _build_zoom_matrix(length, factor) for length in set(x.shape[2:])}
    return matrices[x.shape[2]] @ x @ matrices[x.shape[3]].mT


def _build_gaussian_matrix(length: int, width: Tensor) -> Tensor:
    positions = torch.arange(length, dtype=width.dtype, device=width.device)
    exponents = (positions[:, None] - positions).square() * (-0.5 / width.clamp(min=_MIN_WIDTH).square())
    return exponents.clamp_(min=MIN_EXPONENT).softmax(-1)


def _build_zoom_matrix(length: int, factor: Tensor) -> Tensor:
    """Keys' kernel with a = -3/4, as in `torch.nn.functional.interpolate`."""
    centres = torch.arange(length, dtype=factor.dtype, device=factor.device) + 0.5
    distances = (centres[:, None] / factor - centres).abs_().clamp_(max=2)
    inner, outer = (1.25 * distances - 1) * distances - 1, -0.75 * (distances - 2).square()
    weights = (distances - 1) * inner.where(distances < 1, outer)
    return weights / weights.sum(-1, keepdim=True)
