"""The centre and the pixel size of a kernel."""

import math
from collections.abc import Sequence

import torch
from numpy.typing import ArrayLike
from torch import Tensor

from stm.numerics.linalg import is_traced
from stm.numerics.transfers import cast_like

_MIN_WRAPPED_SIDE = 4  # A shorter axis has no middle between its ends.
_MIN_END_TO_GAP = 50  # A continuous trajectory does not slow down this much at both of its ends.
_NEGLIGIBLE_FRACTION = 1e-3  # Of the kernel's peak.
_MAX_ASYMMETRY = 0.5  # Of a PSF about its peak: 0 is symmetric, and 2 is one-sided.
_CUBIC_RADIUS = 2
_MAX_RESAMPLED_SIZE = 2**27  # Elements.


def centre_wrapped_kernel(kernel: Tensor | ArrayLike) -> Tensor:
    """Move a kernel that is centred on index 0 and wraps around, as FFT tools save it, to index size // 2.

    The depth of a 3-D kernel is judged separately from its rows and columns. Any other kernel is returned
    unchanged, even if it is off centre, as camera shake often is.

    >>> from stm.operators import gaussian_kernel
    >>> kernel = gaussian_kernel(1.0)
    >>> torch.equal(centre_wrapped_kernel(torch.fft.ifftshift(kernel)), kernel)
    True
    """
    kernel = torch.as_tensor(kernel)
    if kernel.ndim not in (2, 3) or kernel.requires_grad or is_traced():
        return kernel
    axes = [axis for axis, side in enumerate(kernel.shape) if side >= _MIN_WRAPPED_SIDE]
    if not axes or not kernel.numel():
        return kernel
    values = kernel.cpu().double()
    wrapped_axes = []
    for group in [a for a in axes if a < kernel.ndim - 2], [a for a in axes if a >= kernel.ndim - 2]:
        if all(_is_centred_on_zero(values.movedim(axis, 0).flatten(1).amax(1)) for axis in group):
            wrapped_axes += group
    if len(wrapped_axes) == len(axes):
        wrapped_axes = list(range(kernel.ndim))
    return torch.fft.fftshift(kernel, wrapped_axes) if wrapped_axes else kernel


def _is_centred_on_zero(profile: Tensor) -> bool:
    """Whether a kernel's maximum projection onto one axis is one lobe that wraps around index 0."""
    negligible, middle = _NEGLIGIBLE_FRACTION * profile.max(), profile[len(profile) // 2]
    if profile[[-1, 0, 1]].min() > max(_MIN_END_TO_GAP * middle, negligible):
        return True
    # A background or a long tail fills the gap, so the lobe must be symmetric about its peak.
    if profile[1:].max() >= profile[0]:
        return False
    if profile[1:].max() <= negligible:
        return True
    tails = (profile[1:] - middle).clamp(min=0)
    return bool((tails - tails.flip(0)).abs().sum() < _MAX_ASYMMETRY * tails.sum())


def resample_kernel(kernel: Tensor | ArrayLike, zoom: float | Sequence[float]) -> Tensor:
    """Resample a kernel to another pixel size, about index size // 2. The result has sum one.

    Antialiased cubic interpolation preserves the kernel's centroid and width.

    Args:
        kernel: A 2-D or 3-D kernel.
        zoom: The kernel's pixel size divided by the image's: one number, or one for each axis.

    >>> from stm.operators import gaussian_kernel
    >>> narrow = resample_kernel(gaussian_kernel(4.0), 0.5)
    >>> bool((narrow - gaussian_kernel(2.0)).abs().max() < 1e-3)
    True
    """
    kernel = torch.as_tensor(kernel)
    kernel = kernel if kernel.is_floating_point() else kernel.float()
    zooms = list(zoom) if isinstance(zoom, Sequence) else [zoom] * kernel.ndim
    if len(zooms) != kernel.ndim or not all(0 < factor < math.inf for factor in zooms):
        raise ValueError(f"zoom must be one positive number, or {kernel.ndim} of them, got {zoom}")
    if math.prod(n * factor for n, factor in zip(kernel.shape, zooms, strict=True)) > _MAX_RESAMPLED_SIZE:
        raise ValueError(f"zoom {zoom} gives the kernel more than {_MAX_RESAMPLED_SIZE:,} elements")
    result = kernel
    for axis, factor in enumerate(zooms):
        if factor != 1:
            weights = cast_like(_build_cubic_weights(kernel.shape[axis], factor), kernel)
            result = (result.movedim(axis, -1) @ weights).movedim(-1, axis)
    result = result.clamp(min=kernel.min().clamp(max=0))  # removes the interpolation's undershoot
    return result / result.sum()


def _build_cubic_weights(side: int, zoom: float) -> Tensor:
    """Return the Catmull-Rom matrix (side, new side), widened by 1 / `zoom` if that is above one."""
    radius = math.ceil(side // 2 * zoom)
    old = (torch.arange(side, dtype=torch.float64, device="cpu") - side // 2) * zoom
    distance = (old[:, None] - torch.arange(-radius, radius + 1, device="cpu")).abs() / max(zoom, 1)
    inner = (1.5 * distance - 2.5) * distance**2 + 1
    outer = -0.5 * (distance - 1) * (distance.clamp(max=_CUBIC_RADIUS) - _CUBIC_RADIUS) ** 2
    return inner.where(distance < 1, outer)
