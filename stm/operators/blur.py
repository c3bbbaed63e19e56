"""Convolution with a known kernel."""

import math
from collections.abc import Sequence
from copy import copy
from functools import reduce
from typing import Literal, get_args

import torch
from numpy.typing import ArrayLike
from torch import Tensor

from stm.numerics.linalg import is_traced
from stm.numerics.transfers import cast_like
from stm.operators.base import MAX_NEGATIVE_RESPONSE, Operator
from stm.operators.cg import LinearMap, solve_conjugate_gradients
from stm.operators.circulant import (
    apply_fourier_filter,
    complete_periodic_data,
    compute_power_spectrum,
    find_fast_fft_length,
)
from stm.operators.grid import (
    Margins,
    PaddingMode,
    apply_dct_filter,
    crop_to_size,
    get_spatial_axes,
    pad_axis,
    pad_axis_adjoint,
)

Boundary = Literal["reflect", "periodic", "valid"]

_GAUSSIAN_RADIUS_IN_SIGMAS = 4  # As in `scipy.ndimage`. Saved joint models with a blur depend on it.
_MIN_IMAGE_TO_KERNEL_RATIO = 8  # From this ratio of sides on, an averaging kernel has a norm of about 1.


def gaussian_kernel(sigma: float, ndim: int = 2) -> Tensor:
    """Return exp(−r²/2σ²) sampled out to 4σ along each axis, in float64 and with sum one.

    Args:
        sigma: σ, in pixels.
        ndim: The number of axes.

    >>> gaussian_kernel(1.0, 2).shape
    torch.Size([9, 9])
    """
    if not 0 <= sigma < math.inf:
        raise ValueError(f"sigma, the width of the Gaussian, must be finite and at least 0, got {sigma}")
    radius = int(_GAUSSIAN_RADIUS_IN_SIGMAS * sigma + 0.5)
    offsets = torch.arange(-radius, radius + 1, dtype=torch.float64, device="cpu")
    taps = torch.softmax(-0.5 * (offsets / (sigma or 1)) ** 2, 0)
    return reduce(lambda kernel, factor: kernel[..., None] * factor, [taps] * ndim)


class Blur(Operator):
    """The convolution (Ax)ᵢ = Σⱼ kⱼ x[i + c − j], centred on c = size // 2 as in `scipy.ndimage`.

    Args:
        kernel: k, 2-D or 3-D, scaled here to sum to one. A 2-D kernel blurs a volume slice by slice.
        boundary: "reflect" mirrors x and "periodic" wraps it. "valid" assumes nothing: x is larger than
            y by the kernel's size minus one, and `crop` removes that margin.
    """

    keeps_places = portable = True

    def __init__(self, kernel: Tensor | ArrayLike, boundary: Boundary = "reflect") -> None:
        kernel = torch.as_tensor(kernel)
        if boundary not in get_args(Boundary):
            raise ValueError(f"boundary must be one of {get_args(Boundary)}, got {boundary!r}")
        if kernel.ndim not in (2, 3):
            raise ValueError(f"kernel must be 2-D or 3-D, got shape {tuple(kernel.shape)}")
        if not is_traced() and not (kernel.isfinite().all() and kernel.sum() > 0):
            raise ValueError(f"kernel must be finite and have a positive sum, got sum {kernel.sum().item()}")
        self.kernel = kernel
        self.boundary = boundary
        self._padding_mode: PaddingMode = "periodic" if boundary == "periodic" else "reflect"
        self._cached_transfer: tuple[object, Tensor, Tensor] | None = None

    def A(self, x: Tensor) -> Tensor:
        if self.boundary != "valid":
            x = self._pad_image(x)
        size = [n - k + 1 for n, k in zip(x.shape[2:], self._get_kernel_size(x.ndim - 2), strict=True)]
        if min(size) < 1:
            raise ValueError(f"kernel {tuple(self.kernel.shape)} is larger than the image {tuple(x.shape)}")
        period = [find_fast_fft_length(n) for n in x.shape[2:]]
        return crop_to_size(apply_fourier_filter(x, self.get_transfer_function(period, x), period), size)

    def A_adjoint(self, y: Tensor) -> Tensor:
        size = [
            n + k - 1
            for n, k in zip(y.shape[2:], self._get_kernel_size(len(get_spatial_axes(y))), strict=True)
        ]
        period = [find_fast_fft_length(n) for n in size]
        x = crop_to_size(apply_fourier_filter(y, self.get_transfer_function(period, y).conj(), period), size)
        if self.boundary != "valid":
            for axis, padding in enumerate(self._get_padding(len(size)), start=2):
                x = pad_axis_adjoint(x, axis, *padding, self._padding_mode)
        return x

    def observed(self, y: Tensor) -> None:
        return None

    def spreads_light(self, y: Tensor) -> bool:
        """Read the kernel, since probing would take several copies of a large image."""
        return bool(self.kernel.min() >= -MAX_NEGATIVE_RESPONSE * self.kernel.max())

    def simplified(self, y: Tensor) -> Operator:
        if self.kernel.is_cpu or self.kernel.requires_grad:
            return self
        host_blur = copy(self)  # A host kernel is compared with the cached one without a synchronisation.
        host_blur.kernel = self.kernel.cpu()
        return host_blur

    def solve(self, y: Tensor, z: Tensor, rho: Tensor) -> Tensor:
        rho = cast_like(torch.as_tensor(rho), z)
        rho = rho[(None,) * (z.ndim - rho.ndim)]
        residual = y - self.A(z)
        if self.boundary == "reflect":
            precondition = self._build_reflect_preconditioner(z, rho)
            right_hand_side = self.A_adjoint(residual)
            return z + solve_conjugate_gradients(
                lambda step: self.normal(step) + rho * step, right_hand_side, precondition
            )
        size = z.shape[2:]
        period = [find_fast_fft_length(n) for n in size] if self.boundary == "valid" else list(size)
        transfer = self.get_transfer_function(period, z)
        inverse = (compute_power_spectrum(transfer) + rho).reciprocal()
        if self.boundary == "valid":
            residual = complete_periodic_data(residual, rho * inverse, period)
        else:
            residual = residual.roll(
                [-before for before, _ in self._get_padding(len(size))], get_spatial_axes(z)
            )
        return z + crop_to_size(apply_fourier_filter(residual, transfer.conj() * inverse, period), size)

    def guess(self, y: Tensor) -> Tensor:
        """Return `y`, padded by reflection if `boundary` is "valid"."""
        return self._pad_image(y) if self.boundary == "valid" else y

    def margins(self, of_y: Margins) -> Margins:
        if self.boundary != "valid":
            return of_y
        return [(a + c, b + d) for (a, b), (c, d) in zip(of_y, self._get_padding(len(of_y)), strict=True)]

    def norm(self, x_like: Tensor) -> float:
        return float(self.compute_norm(x_like))

    def compute_norm(self, x_like: Tensor) -> Tensor | float:
        if self.boundary == "periodic":
            return self.get_transfer_function(x_like.shape[2:], x_like).detach().abs().max()
        # The borders reduce an averaging kernel's norm by about (kernel width / image width)².
        is_large_image = all(
            n >= _MIN_IMAGE_TO_KERNEL_RATIO * (k - 1)
            for n, k in zip(x_like.shape[2:], self._get_kernel_size(x_like.ndim - 2), strict=True)
        )
        if is_large_image and self.boundary == "valid" and self.kernel.min() >= 0:
            return 1.0
        return self._estimate_squared_norms(x_like).max().sqrt()

    def typical_gain(self) -> float:
        kernel = self.kernel.detach()
        return float((kernel / kernel.sum()).norm())

    def _get_kernel_size(self, ndim: int) -> tuple[int, ...]:
        if self.kernel.ndim > ndim:
            raise ValueError(f"a 3-D kernel needs volumes (B, C, D, H, W), got {ndim} spatial axes")
        return (1,) * (ndim - self.kernel.ndim) + tuple(self.kernel.shape)

    def _get_padding(self, ndim: int) -> Margins:
        return [((k - 1) // 2, k // 2) for k in self._get_kernel_size(ndim)]

    def _pad_image(self, x: Tensor) -> Tensor:
        for axis, padding in enumerate(self._get_padding(len(get_spatial_axes(x))), start=2):
            x = pad_axis(x, axis, *padding, self._padding_mode)
        return x

    def _normalise_kernel(self, like: Tensor) -> Tensor:
        kernel = cast_like(self.kernel, like).reshape(self._get_kernel_size(like.ndim - 2))
        return kernel / kernel.sum()

    def get_transfer_function(self, period: Sequence[int], like: Tensor) -> Tensor:
        """Return the spectrum of the convolution with `period`, shifted so that valid outputs start at 0."""
        key = (tuple(period), like.dtype, like.device, torch.is_inference_mode_enabled())
        is_cacheable = self.kernel.is_cpu and not self.kernel.requires_grad
        # The kernel may alias the caller's array, so only a comparison of values detects a modification.
        if (
            is_cacheable
            and self._cached_transfer
            and self._cached_transfer[0] == key
            and torch.equal(self._cached_transfer[1], self.kernel)
        ):
            return self._cached_transfer[2]
        taps = self._normalise_kernel(like)
        for axis, n in enumerate(period):
            positions = torch.arange(1 - taps.shape[axis], 1, device=like.device) % n
            wrapped = taps.new_zeros(*taps.shape[:axis], n, *taps.shape[axis + 1 :])
            taps = wrapped.index_add(axis, positions, taps)
        transfer = torch.fft.rfftn(taps)
        if is_cacheable:
            self._cached_transfer = key, self.kernel.clone(), transfer
        return transfer

    @torch.no_grad()
    def _build_reflect_preconditioner(self, z: Tensor, rho: Tensor) -> LinearMap:
        """Return (AᵀA + ρ)⁻¹ for the kernel's power spectrum averaged over its mirror images.

        It is exact for a kernel that is symmetric along every axis.
        """
        size = z.shape[2:]
        spectrum = compute_power_spectrum(self.get_transfer_function([2 * n for n in size], z))
        for axis in range(len(size) - 1):
            spectrum = (spectrum + spectrum.flip(axis).roll(1, axis)) / 2
        response = 1 / (crop_to_size(spectrum, size) + rho)
        return lambda residual: apply_dct_filter(residual, response)
