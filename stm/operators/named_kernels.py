"""Blur kernels given by a name and parameters, such as "disc:4"."""

import math
from collections.abc import Callable

import torch
from torch import Tensor

from stm.operators.blur import gaussian_kernel

KERNEL_SYNTAX = "gaussian:SIGMA, disc:RADIUS or motion:LENGTH[,DEGREES]"
_MAX_RADIUS = 256  # In pixels. A larger kernel is a typing error, and could exhaust the memory.
_GAUSSIAN_MAX_SIGMA = _MAX_RADIUS // 4
_SAMPLES_PER_PIXEL = 64  # Of the quadratures, whose error is then below 0.2% of a pixel's area.


def build_disc_kernel(radius: float) -> Tensor:
    """Return the defocus of a circular aperture: each pixel's area within a disc, in float64 with sum one.

    Args:
        radius: In pixels.

    >>> build_disc_kernel(4).shape
    torch.Size([9, 9])
    """
    _check_length("radius", radius, _MAX_RADIUS)
    offsets = _list_offsets(math.ceil(radius - 0.5))
    rows = (offsets[:, None] + _list_midpoints(_SAMPLES_PER_PIXEL))[..., None]
    half_chords = (max(radius, 0.5) ** 2 - rows**2).clamp(min=0).sqrt()
    overlaps = half_chords.minimum(offsets + 0.5) - (-half_chords).maximum(offsets - 0.5)
    areas = overlaps.clamp(min=0).sum(1)
    return (areas + areas.T) / (2 * areas.sum())


def build_motion_kernel(length: float, angle: float = 0.0) -> Tensor:
    """Return the blur of uniform motion along a line, in float64 with sum one.

    Args:
        length: In pixels. An odd length along an axis gives that many equal weights.
        angle: In degrees, anticlockwise from the horizontal as the image is displayed.

    >>> build_motion_kernel(5)
    tensor([[0.2000, 0.2000, 0.2000, 0.2000, 0.2000]], dtype=torch.float64)
    """
    _check_length("length", length, 2 * _MAX_RADIUS)
    if not math.isfinite(angle):
        raise ValueError(f"angle must be finite, got {angle}")
    # One point for each pixel of the length, or a few more, interpolated bilinearly.
    half_span = max(length - 1, 0) / 2
    positions = torch.linspace(-half_span, half_span, math.ceil(length), dtype=torch.float64, device="cpu")
    weights = []
    for direction in -math.sin(math.radians(angle)), math.cos(math.radians(angle)):
        coordinates = (positions * direction).round(decimals=9)
        offsets = _list_offsets(math.ceil(coordinates.abs().max()))
        weights.append((1 - (coordinates[:, None] - offsets).abs()).clamp(min=0))
    return weights[0].T @ weights[1] / len(positions)


def is_kernel_name(text: str) -> bool:
    """Whether `text` starts with the name of a kernel, whatever its parameters."""
    return text.partition(":")[0] in _list_builders(2)


def parse_kernel(text: str, ndim: int = 2) -> Tensor:
    """Return the kernel that `text` names. A Gaussian has `ndim` axes, and the others two.

    >>> parse_kernel("motion:15,90").shape
    torch.Size([15, 1])
    """
    name, _, parameters = text.partition(":")
    try:
        build, max_parameter_count = _list_builders(ndim)[name]
        values = [float(parameter) for parameter in parameters.split(",", max_parameter_count - 1)]
    except KeyError, ValueError:
        raise ValueError(f"kernel must be {KERNEL_SYNTAX}, got {text!r}") from None
    return build(*values)


def _list_builders(ndim: int) -> dict[str, tuple[Callable[..., Tensor], int]]:
    """Map each name to its builder and its maximum number of parameters."""

    def build_gaussian_kernel(sigma: float) -> Tensor:
        _check_length("the Gaussian's sigma", sigma, _GAUSSIAN_MAX_SIGMA)
        return gaussian_kernel(sigma, ndim)

    return {
        "gaussian": (build_gaussian_kernel, 1),
        "disc": (build_disc_kernel, 1),
        "motion": (build_motion_kernel, 2),
    }


def _check_length(name: str, value: float, maximum: int) -> None:
    if not 0 < value <= maximum:
        raise ValueError(f"{name} must be above 0 and at most {maximum} pixels, got {value}")


def _list_offsets(radius: int) -> Tensor:
    return torch.arange(-radius, radius + 1, dtype=torch.float64, device="cpu")


def _list_midpoints(count: int) -> Tensor:
    """Return the midpoints of `count` equal parts of [-0.5, 0.5]."""
    return (torch.arange(count, dtype=torch.float64, device="cpu") + 0.5) / count - 0.5
