"""Periodic convolution, and least squares when only the leading block of its output is observed."""

from collections.abc import Sequence

import torch
from torch import Tensor

from stm.kernels.calls import replay_flat_call
from stm.operators.cg import LinearMap, solve_with_graphs
from stm.operators.grid import build_axis_index, crop_to_size, get_spatial_axes, zero_pad_to_size

_FFT_RADIX_PRODUCT = 2 * 3 * 5 * 7  # FFT libraries have fast code paths for these prime factors.
_JITTER_IN_EPSILONS = 4  # Keeps a nearly singular block positive definite despite rounding.


def find_fast_fft_length(n: int) -> int:
    """Return the smallest even length ≥ `n` whose prime factors are at most 7.

    >>> find_fast_fft_length(274)
    280
    """
    n += n % 2
    while pow(_FFT_RADIX_PRODUCT, n.bit_length(), n):
        n += 2
    return n


def compute_power_spectrum(transfer: Tensor) -> Tensor:
    """Return |`transfer`|², in a form that is differentiable at zero."""
    return transfer.real.square().addcmul(transfer.imag, transfer.imag)


def apply_fourier_filter(x: Tensor, response: Tensor, period: Sequence[int]) -> Tensor:
    """Multiply the real FFT of x, zero-extended to `period`, by `response`."""
    axes = get_spatial_axes(x)
    return torch.fft.irfftn(torch.fft.rfftn(x, period, axes) * response, period, axes)


def complete_periodic_data(observed: Tensor, response: Tensor, period: Sequence[int]) -> Tensor:
    """Extend `observed` to the r of size `period` that minimises rᵀMr, for M the filter by `response` > 0.

    With M = ρ(CCᵀ + ρ)⁻¹, the extension equals the periodic problem's prediction, so the periodic solution
    for r also solves the problem with only the `observed` block (Reeves 2005).
    """
    size, period = observed.shape[2:], tuple(period)
    unknown_mask, b, *matrices = replay_flat_call(_prepare_completion, observed, response, period)
    # Outside the graphs, since torch may invert a batch of matrices with a library that synchronises.
    inverses = [torch.linalg.inv_ex(matrix).inverse for matrix in matrices]
    inverses = [(inverse + inverse.mH) / 2 for inverse in inverses]
    completed = unknown_mask * solve_with_graphs(
        _build_completion_system, b, unknown_mask, response, size, *inverses
    )
    crop_to_size(completed, size).add_(observed)
    return completed


def _list_slab_axes(size: Sequence[int], period: Sequence[int]) -> list[int]:
    """Return the axes along which `period` exceeds `size`, leaving an unobserved slab."""
    return [axis for axis, (start, length) in enumerate(zip(size, period, strict=True), 2) if length > start]


def _prepare_completion(observed: Tensor, response: Tensor, period: tuple[int, ...]) -> tuple[Tensor, ...]:
    """Return the mask of unknowns, the right-hand side, and M on each slab, Toeplitz at each frequency."""
    size, axes, matrices = observed.shape[2:], get_spatial_axes(observed), []
    unknown_mask = 1 - zero_pad_to_size(observed.new_ones(size), period)
    taps = torch.fft.irfftn(response.detach(), period, axes)
    peak = response.detach().amax(axes, keepdim=True)[..., 0]
    jitter = _JITTER_IN_EPSILONS * torch.finfo(taps.dtype).eps * peak
    for axis in _list_slab_axes(size, period):
        depth = period[axis - 2] - size[axis - 2]
        lags = torch.arange(1 - depth, depth, device=response.device) % period[axis - 2]
        other_axes = [other for other in axes if other != axis]
        diagonals = torch.fft.rfftn(taps.index_select(axis, lags), dim=other_axes).movedim(axis, -1)
        diagonals[..., depth - 1] += jitter
        matrices.append(diagonals.unfold(-1, depth, 1).flip(-1))
    return unknown_mask, -unknown_mask * apply_fourier_filter(observed, response, period), *matrices


def _build_completion_system(
    unknown_mask: Tensor, response: Tensor, size: Sequence[int], *inverses: Tensor
) -> tuple[LinearMap, LinearMap]:
    """Return M restricted to the unknowns, and its preconditioner: the sum of the slabs' `inverses`."""
    period = unknown_mask.shape

    def precondition(residual: Tensor) -> Tensor:
        total = torch.zeros_like(residual)
        for axis, inverse in zip(_list_slab_axes(size, period), inverses, strict=True):
            slab = build_axis_index(axis, slice(size[axis - 2], None))
            other_axes = [other for other in get_spatial_axes(residual) if other != axis]
            spectrum = torch.fft.rfftn(residual[slab], dim=other_axes).movedim(axis, -1)
            solved = (inverse * spectrum.unsqueeze(-2)).sum(-1).movedim(-1, axis)
            total[slab].add_(
                torch.fft.irfftn(solved, [period[other - 2] for other in other_axes], other_axes)
            )
        return total

    return lambda r: unknown_mask * apply_fourier_filter(r, response, period), precondition
