"""Downsampling by an integer factor."""

import math
from dataclasses import dataclass
from functools import lru_cache
from numbers import Integral
from typing import Literal, get_args

import torch
from torch import Tensor

from stm.kernels.calls import replay_flat_call
from stm.numerics.backward import with_exact_products
from stm.numerics.linalg import use_full_precision
from stm.numerics.transfers import copy_to_device
from stm.operators.base import Operator
from stm.operators.blur import gaussian_kernel
from stm.operators.grid import Margins, crop_to_size, get_spatial_axes, zero_pad_to_size
from stm.operators.samplers import FourierSampler, Sampler, TapSampler

SamplingMode = Literal["bicubic", "stride", "fourier"]

# The entries of (AAᵀ + ρ)⁻¹ decay to zero within a window's margin, which is discarded.
_MIN_WINDOW_MARGIN = 64  # Low-resolution samples.
_WINDOW_MARGIN_IN_SIGMAS = 16  # Standard deviations of the blur.
_WINDOW_SIZE_IN_MARGINS = 8
_GAIN_SAMPLE_COUNT = 32  # Axis length at which the borders have little effect on `typical_gain`.


@dataclass(frozen=True)
class Downsample(Operator):
    """A Gaussian blur, then one sample for every q pixels along each spatial axis.

    Args:
        scale: q. Pixels beyond the last multiple of q are ignored.
        sampling: "bicubic" is MATLAB's antialiased `imresize`, with sample j at qj + (q − 1)/2 and the edge
            pixels repeated, as in the Set5 pairs. "stride" takes pixel qj of the mirrored image. "fourier"
            truncates the spectrum, with sample j at qj, and is periodic.
        blur: The Gaussian's standard deviation, in high-resolution pixels.

    >>> Downsample(3).A(torch.ones(1, 1, 12, 10)).shape
    torch.Size([1, 1, 4, 3])
    """

    scale: int
    sampling: SamplingMode = "bicubic"
    blur: float = 0.0

    keeps_places = portable = True

    def __post_init__(self) -> None:
        if not isinstance(self.scale, Integral) or self.scale < 1:
            raise ValueError(f"scale must be a positive integer, got {self.scale!r}")
        if self.sampling not in get_args(SamplingMode):
            raise ValueError(f"sampling must be one of {get_args(SamplingMode)}, got {self.sampling!r}")
        if not 0 <= self.blur < math.inf:
            raise ValueError(f"blur must be finite and at least 0, got {self.blur}")
        object.__setattr__(self, "centred", self.sampling == "bicubic")
        object.__setattr__(self, "keeps_sharpness", self.centred and not self.blur)

    def A(self, x: Tensor) -> Tensor:
        axes = get_spatial_axes(x)
        if min(x.shape[2:]) < self.scale:
            raise ValueError(f"an image of size {tuple(x.shape[2:])} is too small for scale {self.scale}")
        x = crop_to_size(x, [n - n % self.scale for n in x.shape[2:]])
        for axis in axes:
            x = _get_sampler(self).sample(x, axis)
        return x

    def A_adjoint(self, y: Tensor) -> Tensor:
        for axis in reversed(get_spatial_axes(y)):
            y = _get_sampler(self).sample_adjoint(y, axis)
        return y

    def observed(self, y: Tensor) -> None:
        return None

    @with_exact_products
    def solve(self, y: Tensor, z: Tensor, rho: Tensor) -> Tensor:
        # x = z + Aᵀ(AAᵀ + ρ)⁻¹(y − Az), and AAᵀ is the Kronecker product of one matrix per axis.
        lengths = (min(n, self._window_size) for n in y.shape[2:])
        spectra = [t for n in lengths for t in _get_gram_eigenpairs(self, n, z.dtype, z.device)]
        with use_full_precision(z.device):
            return replay_flat_call(Downsample._solve, self, z, y, rho, *spectra)

    def _solve(self, z: Tensor, y: Tensor, rho: Tensor, *spectra: Tensor) -> Tensor:
        """`spectra` alternates the eigenvalues and the eigenvectors of AAᵀ along each spatial axis."""
        dual = self._solve_dual(y - self.A(z), rho, list(zip(spectra[::2], spectra[1::2], strict=True)))
        return z + zero_pad_to_size(self.A_adjoint(dual), z.shape[2:])

    def _solve_dual(self, residual: Tensor, rho: Tensor, spectra: list[tuple[Tensor, Tensor]]) -> Tensor:
        """Return (AAᵀ + ρ)⁻¹ `residual`."""
        axes = get_spatial_axes(residual)
        for axis in axes:
            if residual.shape[axis] > self._window_size:
                return self._solve_dual_in_windows(residual, rho, spectra, axis)
        dual, eigenvalues = residual, residual.new_ones(())
        for axis, (values, vectors) in zip(axes, spectra, strict=True):
            dual = (dual.movedim(axis, -1) @ vectors).movedim(-1, axis)
            eigenvalues = eigenvalues[..., None] * values
        dual = dual / (eigenvalues + rho)
        for axis, (_, vectors) in zip(axes, spectra, strict=True):
            dual = (dual.movedim(axis, -1) @ vectors.T).movedim(-1, axis)
        return dual

    @property
    def _window_size(self) -> int:
        """The maximum number of samples along an axis in one solve."""
        return _WINDOW_SIZE_IN_MARGINS * max(
            _MIN_WINDOW_MARGIN, math.ceil(_WINDOW_MARGIN_IN_SIGMAS * self.blur / self.scale)
        )

    def _solve_dual_in_windows(
        self, residual: Tensor, rho: Tensor, spectra: list[tuple[Tensor, Tensor]], axis: int
    ) -> Tensor:
        """Run `_solve_dual` in overlapping windows along `axis`; a full solve costs O(length³)."""
        length, window_size = residual.shape[axis], self._window_size
        margin, parts = window_size // _WINDOW_SIZE_IN_MARGINS, []
        for start in range(0, length, window_size - 2 * margin):
            window_start = (
                start - margin
                if self.sampling == "fourier"
                else min(max(start - margin, 0), length - window_size)
            )
            indices = torch.arange(window_start, window_start + window_size, device=residual.device) % length
            dual = self._solve_dual(residual.index_select(axis, indices), rho, spectra)
            parts.append(
                dual.narrow(axis, start - window_start, min(window_size - 2 * margin, length - start))
            )
        return torch.cat(parts, axis)

    def guess(self, y: Tensor) -> Tensor:
        """Return the cubic (for "fourier", trigonometric) interpolation of `y`, aligned with its samples."""
        return replay_flat_call(Downsample._interpolate, self, y)

    def _interpolate(self, y: Tensor) -> Tensor:
        for axis in reversed(get_spatial_axes(y)):
            y = _get_sampler(self).interpolate(y, axis)
        return y

    def margins(self, of_y: Margins) -> Margins:
        return [(self.scale * before, self.scale * after) for before, after in of_y]

    def norm(self, x_like: Tensor) -> float:
        lengths = (min(n // self.scale, self._window_size) for n in x_like.shape[2:])
        spectra = [_get_gram_eigenpairs(self, n, x_like.dtype, torch.device("cpu")) for n in lengths]
        return math.sqrt(math.prod(float(values[-1]) for values, _ in spectra))

    def typical_gain(self) -> float:
        values, _ = _get_gram_eigenpairs(self, _GAIN_SAMPLE_COUNT, torch.float64, torch.device("cpu"))
        return float(values.mean()) / self.scale


@lru_cache
def _get_sampler(operator: Downsample) -> Sampler:
    blur = gaussian_kernel(operator.blur, 1).numpy()
    if operator.sampling == "fourier":
        return FourierSampler(operator.scale, blur)
    return TapSampler(operator.scale, blur, antialias=operator.sampling == "bicubic")


@lru_cache(maxsize=24)
@torch.inference_mode(False)  # Cached tensors may later be used in a backward pass.
def _get_gram_eigenpairs(
    operator: Downsample, n: int, dtype: torch.dtype, device: torch.device
) -> tuple[Tensor, Tensor]:
    """Return the eigenvalues and eigenvectors of AAᵀ along an axis with `n` samples."""
    if device.type != "cpu":
        values, vectors = _get_gram_eigenpairs(operator, n, dtype, torch.device("cpu"))
        return copy_to_device(values, device), copy_to_device(vectors, device)
    sampler = _get_sampler(operator)
    gram = sampler.sample(sampler.sample_adjoint(torch.eye(n, dtype=torch.float64, device=device), 0), 0)
    values, vectors = torch.linalg.eigh(gram)
    return values.clamp_min(0).to(dtype), vectors.to(dtype)
