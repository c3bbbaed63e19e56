"""Boundaries, differences and transforms on a pixel grid."""

import math
from collections.abc import Sequence
from functools import cache, reduce
from typing import Literal

import torch
from torch import Tensor

from stm.numerics.linalg import is_traced
from stm.numerics.patch_grids import reflect_indices
from stm.numerics.transfers import copy_to_device

_LANCZOS_LOBE_COUNT = 4  # Saved joint models with a sample offset were fitted with this interpolation.
_MIN_SHIFT = 1e-3  # Pixels; smaller shifts are skipped.

PaddingMode = Literal["reflect", "periodic", "repeat"]
Margins = Sequence[tuple[int, int]]
"""The pixels before and after the image along each spatial axis."""


def get_spatial_axes(x: Tensor) -> tuple[int, ...]:
    """Return the axes after batch and channel. Raise unless `x` holds floating-point images or volumes."""
    if x.ndim not in (4, 5):
        raise ValueError(f"expected images (B, C, H, W) or volumes (B, C, D, H, W), got {tuple(x.shape)}")
    if not x.is_floating_point():
        raise TypeError(f"expected a floating-point tensor, got {x.dtype}")
    return tuple(range(2, x.ndim))


def build_axis_index(axis: int, part: slice) -> tuple[slice, ...]:
    """Return the index tuple that selects `part` of `axis`."""
    return (slice(None),) * axis + (part,)


def crop_to_size(x: Tensor, size: Sequence[int]) -> Tensor:
    """Return a view of the first `size` entries along the last axes."""
    return x[(slice(None),) * (x.ndim - len(size)) + tuple(slice(n) for n in size)]


def zero_pad_to_size(x: Tensor, size: Sequence[int]) -> Tensor:
    """Append zeros until the last axes have `size`; the adjoint of `crop_to_size`."""
    missing = [n - m for n, m in zip(reversed(size), reversed(x.shape), strict=False)]
    return torch.nn.functional.pad(x, [pad for n in missing for pad in (0, n)]) if any(missing) else x


def trim_margins(x: Tensor, margins: Margins) -> Tensor:
    """Return a view of `x` without its `margins`."""
    return x[(..., *(slice(before, -after or None) for before, after in margins))]


def pad_axis(x: Tensor, axis: int, before: int, after: int, mode: PaddingMode = "reflect") -> Tensor:
    """Pad `axis` by `before` and `after` pixels, which may exceed its length. "reflect" gives b a | a b."""
    indices_before, indices_after = _get_padding_indices(x.shape[axis], before, after, mode, x.device)
    return torch.cat([x.index_select(axis, indices_before), x, x.index_select(axis, indices_after)], axis)


def pad_axis_adjoint(x: Tensor, axis: int, before: int, after: int, mode: PaddingMode = "reflect") -> Tensor:
    """Apply the adjoint of `pad_axis`: add each padding pixel to its source pixel."""
    length = x.shape[axis] - before - after
    indices_before, indices_after = _get_padding_indices(length, before, after, mode, x.device)
    first, middle, last = x.split([before, length, after], axis)
    return middle.index_add(axis, indices_before, first).index_add_(axis, indices_after, last)


def _get_padding_indices(
    n: int, before: int, after: int, mode: PaddingMode, device: torch.device
) -> tuple[Tensor, ...]:
    get_indices = _build_padding_indices if is_traced() else _get_cached_padding_indices
    return get_indices(n, before, after, mode, device)


def _build_padding_indices(
    n: int, before: int, after: int, mode: PaddingMode, device: torch.device
) -> tuple[Tensor, ...]:
    """Return the source indices of the padding before and after an axis of length `n`."""
    outside = torch.cat([torch.arange(*span, device="cpu") for span in ((-before, 0), (n, n + after))])
    match mode:
        case "reflect":
            inside = reflect_indices(outside, n)
        case "periodic":
            inside = outside % n
        case "repeat":
            inside = outside.clamp(0, n - 1)
    return copy_to_device(inside, device).split([before, after])


# CUDA graphs read these small tensors, so the cache never evicts.
_get_cached_padding_indices = cache(torch.inference_mode(False)(_build_padding_indices))


def shift_subpixel(x: Tensor, distances: Sequence[float]) -> Tensor:
    """Return `x` sampled at j + distance along each spatial axis, by Lanczos interpolation."""
    for axis, distance in zip(get_spatial_axes(x), distances, strict=True):
        if abs(distance) > _MIN_SHIFT:
            radius = _LANCZOS_LOBE_COUNT + math.ceil(abs(distance))
            offsets = torch.arange(-radius, radius + 1, dtype=torch.float64, device="cpu") - distance
            taps = (
                offsets.sinc()
                * (offsets / _LANCZOS_LOBE_COUNT).sinc()
                * (offsets.abs() < _LANCZOS_LOBE_COUNT)
            )
            padded, length = pad_axis(x, axis, radius, radius), x.shape[axis]
            x = torch.zeros_like(x)
            for start, weight in enumerate((taps / taps.sum()).tolist()):
                x.add_(padded.narrow(axis, start, length), alpha=weight)
    return x


def compute_local_mean(x: Tensor, radius: int) -> Tensor:
    """Return the mean over windows of side 2 · `radius` + 1 on the last two axes, mirrored at the borders."""
    for axis in (x.ndim - 2, x.ndim - 1):
        padded, length = pad_axis(x, axis, radius, radius), x.shape[axis]
        first, *others = (padded.narrow(axis, start, length) for start in range(2 * radius + 1))
        x = reduce(Tensor.add_, others[1:], first + others[0]) if others else first
    return x / (2 * radius + 1) ** 2


def compute_differences(x: Tensor) -> Tensor:
    """Return the forward differences ∇x, shaped (spatial axes, *x.shape) and zero at the last index."""
    axes = get_spatial_axes(x)
    differences = x.new_zeros(len(axes), *x.shape)
    for i, axis in enumerate(axes):
        differences[i][build_axis_index(axis, slice(-1))] = x.diff(dim=axis)
    return differences


def compute_differences_adjoint(differences: Tensor) -> Tensor:
    """Return ∇ᵀ `differences`, the negative divergence."""
    x = torch.zeros_like(differences[0])
    for axis, difference in enumerate(differences, start=2):
        inner = difference[build_axis_index(axis, slice(-1))]
        x[build_axis_index(axis, slice(-1))].sub_(inner)
        x[build_axis_index(axis, slice(1, None))].add_(inner)
    return x


def apply_dct_filter(x: Tensor, response: Tensor) -> Tensor:
    """Multiply the DCT-II of x by `response`: a symmetric filter under mirrored boundaries."""
    axes = get_spatial_axes(x)
    phases = [
        torch.exp(0.5j * math.pi / n * torch.arange(n, dtype=x.dtype, device=x.device)) for n in x.shape[2:]
    ]
    for axis, phase in zip(axes, phases, strict=True):
        spectrum = torch.fft.rfft(x.movedim(axis, -1), 2 * len(phase))[..., :-1]
        x = (spectrum * phase.conj()).real.movedim(-1, axis)
    x = x * response
    for axis, phase in zip(axes, phases, strict=True):
        symmetric = torch.fft.irfft(x.movedim(axis, -1) * (2 * phase), 2 * len(phase))
        x = symmetric[..., : len(phase)].movedim(-1, axis)
    return x
