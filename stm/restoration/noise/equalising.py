"""Denoising with a σ for each pixel, by transforming the image so that its noise is stationary.

Dividing the image by σ would do that, but it also creates edges and gradients wherever σ changes. Here the
image's gradients are divided instead, and integrated again by solving a Poisson equation.
"""

import math
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import max_pool2d

from stm.numerics.linalg import may_contain_true
from stm.operators import Blur, gaussian_kernel
from stm.operators.grid import apply_dct_filter, compute_differences, compute_differences_adjoint
from stm.restoration.noise.model import Noise
from stm.restoration.progress import track_progress

_REFERENCE_QUANTILE = 0.75  # of the positive σ; the noisier pixels hold most of the error
_MAX_AMPLIFICATION = 64  # of the gradients; at a still lower σ the factor falls again, and is 1 at σ = 0
_SPIKE_SIDE, _MIN_SPIKE_RATIO = 5, 2.0  # a spike of σ is narrower than this, and this far above its base
_INTERPOLATION_SIGMA, _ERROR_WINDOW_SIGMA = 1.0, 2.0  # in pixels
_MAX_SORTED_PIXEL_COUNT = 2**22  # a larger map of σ is subsampled, to bound memory
_MAX_SMOOTH_RATIO = 1.2  # of adjacent σ; up to this, a second pass gains nothing


def is_sigma_map(sigma: Any, y: Tensor) -> bool:
    """Return whether `sigma` is an array with a σ for each pixel, as opposed to one for each image."""
    shape = tuple(getattr(sigma, "shape", ()))
    if len(shape) < 2 or math.prod(shape) == 1:
        return False
    return not (math.prod(shape) == len(y) and (shape[0] == len(y) or not _can_broadcast(shape, y)))


def convert_sigma_map(sigma_map: Any, y: Tensor) -> list[Noise]:
    """Return each image's `Noise` for the white Gaussian noise of `sigma_map`. Gradients flow."""
    sigma_map = torch.as_tensor(sigma_map, device="cpu")
    if not _can_broadcast(sigma_map.shape, y):
        raise ValueError(
            f"sigma of shape {tuple(sigma_map.shape)} is neither one number for each of {len(y)} images nor "
            f"a map that broadcasts to their shape {tuple(y.shape)}"
        )
    if sigma_map.dtype == torch.bool or sigma_map.is_complex():
        raise TypeError(f"sigma must hold real numbers, got {sigma_map.dtype}")
    is_valid = sigma_map.isfinite() & (sigma_map >= 0)
    if not is_valid.all():
        raise ValueError(f"sigma must be finite and not negative, got {sigma_map[~is_valid][0].item():g}")
    sigma_map = sigma_map.to(torch.promote_types(sigma_map.dtype, torch.float32))
    noises = []
    for image_map in sigma_map[(None,) * (y.ndim - sigma_map.ndim)]:
        peak = image_map.max().item()
        noises.append(Noise(peak, profile=image_map / peak) if peak else Noise())
    return noises * (len(y) // len(noises))


def _can_broadcast(shape: tuple[int, ...], y: Tensor) -> bool:
    sizes = zip(shape[::-1], y.shape[::-1], strict=False)
    return len(shape) <= y.ndim and all(size in (1, expected) for size, expected in sizes)


def compute_reference_sigma(sigma_map: Tensor) -> Tensor:
    """Return the σ (B,) to which the noise of `sigma_map` (B, C, ...) is equalised. It is positive."""
    values = sigma_map.flatten(2)
    ordered = (
        values[..., :: 1 + values.shape[2] // _MAX_SORTED_PIXEL_COUNT].flatten(1).sort(descending=True).values
    )
    index = ((ordered > 0).sum(1, keepdim=True) * (1 - _REFERENCE_QUANTILE)).long()
    reference = ordered.gather(1, index)[:, 0]
    return reference.where(reference > 0, 1)


def denoise_equalised(
    denoise: Callable[[Tensor], Tensor], y: Tensor, sigma_map: Tensor, sigma: Tensor
) -> Tensor:
    """Remove the noise of `sigma_map`, in y's shape, with `denoise`, which removes noise of `sigma` (B,)."""
    sigma = sigma.view(-1, *[1] * (y.ndim - 1))
    y, sigma_map = _suppress_spikes(y, sigma_map, sigma)
    relative_sigma = sigma_map / sigma
    factor = (1 / relative_sigma.clamp(min=1 / _MAX_AMPLIFICATION)).minimum(
        (_MAX_AMPLIFICATION**2 * relative_sigma).clamp(min=1)
    )

    def remove_noise(equalised: Tensor) -> Tensor:
        return y - relative_sigma * (equalised - denoise(equalised))

    log_steps = compute_differences(factor.detach().log()).abs().movedim(1, 0)
    is_rough = log_steps.flatten(1).amax(1) > math.log(_MAX_SMOOTH_RATIO)
    passes = track_progress(range(2 if is_rough.any() else 1))
    next(passes)
    x = remove_noise(scale_gradients(y, factor))
    for _ in passes:
        # Across a step of σ the scaled gradients are not integrable, and amplified structure leaks to the
        # noisier side. Given an estimate x, only the residual has to be amplified.
        refined = remove_noise(scale_gradients(x, factor.clamp(max=1)) + factor * (y - x))
        x = refined.where(is_rough.view(-1, *[1] * (y.ndim - 1)), x)
    return x


def _suppress_spikes(y: Tensor, sigma_map: Tensor, min_base: Tensor) -> tuple[Tensor, Tensor]:
    """Return y and its σ after a local Wiener filter of pixels far noisier than their neighbours.

    Equalisation would multiply the denoiser's error at such a pixel by its relative σ.
    """

    def dilate(planes: Tensor) -> Tensor:
        return max_pool2d(planes, _SPIKE_SIDE, 1, _SPIKE_SIDE // 2)

    opened = dilate(-dilate(-sigma_map.reshape(-1, 1, *y.shape[-2:]))).reshape(y.shape)
    base = opened.maximum(min_base)
    is_spike = sigma_map > _MIN_SPIKE_RATIO * base
    if not may_contain_true(is_spike):
        return y, sigma_map
    weights = (base / sigma_map.maximum(base)).square()

    def compute_weighted_mean(values: Tensor, window_sigma: float) -> Tensor:
        total_weights = blur_planes(weights, window_sigma).clamp(min=torch.finfo(y.dtype).eps)
        return blur_planes(weights * values, window_sigma) / total_weights

    mean = compute_weighted_mean(y, _INTERPOLATION_SIGMA)
    relative_errors = ((y - mean) / base).square()
    variance = compute_weighted_mean(relative_errors, _ERROR_WINDOW_SIGMA).clamp(min=1) * weights
    gain = variance / (variance + 1)
    return mean.lerp(y, gain).where(is_spike, y), (sigma_map * gain.sqrt()).where(is_spike, sigma_map)


def scale_gradients(y: Tensor, factor: Tensor) -> Tensor:
    """Return the image whose gradients are closest to `factor` · ∇y in each plane, with the same mean."""
    planes, factors = (t.reshape(-1, 1, *y.shape[-2:]) for t in (y, factor.expand_as(y)))
    # A difference has the noise of its noisier pixel, so it takes the smaller factor.
    edge_factors = factors + compute_differences(factors).clamp(max=0)
    divergence = compute_differences_adjoint((edge_factors - 1) * compute_differences(planes))
    rows, columns = (
        (2 * (math.pi / (2 * n) * torch.arange(n, dtype=y.dtype, device=y.device)).sin()).square()
        for n in y.shape[-2:]
    )
    eigenvalues = rows[:, None] + columns
    return y + apply_dct_filter(divergence, (1 / eigenvalues).where(eigenvalues > 0, 0)).reshape(y.shape)


def blur_planes(x: Tensor, sigma: float) -> Tensor:
    """Return the local mean of x (..., H, W) under a Gaussian window of `sigma` pixels."""
    return Blur(gaussian_kernel(sigma), "reflect").A(x.reshape(-1, 1, *x.shape[-2:])).reshape(x.shape)
