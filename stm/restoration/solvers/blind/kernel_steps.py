"""A kernel's Newton step, sparsity penalties and resampling. Kernels are square, with an odd side."""

import torch
from torch import Tensor
from torch.fft import irfft2, rfft2
from torch.nn.functional import max_pool2d

from stm.operators.circulant import find_fast_fft_length
from stm.restoration.solvers.blind.crops import dilate
from stm.restoration.solvers.blind.pyramid import Level, compute_transfer, smooth_periodically

_SOLVER_STEP_COUNT = 12
_MIN_FREQUENCY = 0.1  # In radians per pixel. Below it, shading in the scene would give the kernel a floor.
_MIN_COMPONENT_MASS = 0.04  # Relative to the largest connected component's.
_DOUBLING_RADIUS = 47  # The support's penalty is doubled this many full-size pixels from the centre.
_RIDGE_RADIUS, _RIDGE_NEIGHBOUR_WEIGHT, _RIDGE_KNEE = 2, 0.2, 0.3  # Of `compute_thickness_penalties`.
_TINY = 1e-12


def take_newton_step(
    level: Level, kernel: Tensor, gradient: Tensor, curvature: Tensor, penalties: Tensor
) -> Tensor:
    """Minimise a quadratic model plus `penalties` · kernel over non-negative kernels, by FISTA.

    `gradient` and `curvature` are spectra on the grid of `level`. The result sums to one.
    """
    side = len(kernel)
    period = (find_fast_fft_length(2 * side),) * 2
    eigenvalues = compute_transfer(_crop_lags(level.invert_spectrum(curvature), side - 1), period).real.relu()
    lipschitz = eigenvalues.max() + _TINY
    contraction = 1 - eigenvalues / lipschitz

    def contract_kernel(values: Tensor) -> Tensor:
        return irfft2(rfft2(values, period) * contraction, period)[:side, :side]

    high_pass = level.laplacian / (level.laplacian + _MIN_FREQUENCY**2)
    slopes = _crop_lags(level.invert_spectrum(gradient * high_pass), side // 2) + penalties
    offset, result = kernel - contract_kernel(kernel) - slopes / lipschitz, kernel
    extrapolated = result
    for step in range(_SOLVER_STEP_COUNT):
        previous, result = result, (contract_kernel(extrapolated) + offset).relu_()
        extrapolated = previous.lerp(result, 1 + step / (step + 3))
    return torch.where(result.sum() > 0, result / result.sum(), kernel)


def _crop_lags(correlation: Tensor, radius: int) -> Tensor:
    lags = torch.arange(-radius, radius + 1, device=correlation.device)
    rows, columns = (lags % length for length in correlation.shape)
    return correlation.index_select(0, rows).index_select(1, columns)


def compute_support_penalties(kernel: Tensor, knee: float, scale: float) -> Tensor:
    """Return L1 weights that spare the support: they halve at `knee` times the kernel's typical value."""
    smoothed = smooth_periodically(kernel, 1.0)
    typical = _compute_typical_value(kernel, smoothed)
    squared_offsets = (list_offsets(len(kernel), kernel) / (scale * _DOUBLING_RADIUS)).square()
    return (1 + squared_offsets[:, None] + squared_offsets) / (1 + smoothed / (knee * typical))


def _compute_typical_value(kernel: Tensor, smoothed: Tensor) -> Tensor:
    """Return the geometric mean of `smoothed` over the kernel's mass, which faint parts lower."""
    return (kernel * (smoothed + _TINY).log()).sum().exp()


def compute_thickness_penalties(kernel: Tensor) -> Tensor:
    """Return L1 weights that are lowest on a trajectory's ridge, however faint that is."""
    smoothed = smooth_periodically(kernel, _RIDGE_NEIGHBOUR_WEIGHT)
    return 1 / (1 + smoothed / (_RIDGE_KNEE * dilate(smoothed[None], _RIDGE_RADIUS)[0] + _TINY))


def remove_noise_taps(kernel: Tensor, floor: float) -> Tensor:
    """Remove the taps below `floor` times the typical value, and then the small connected components."""
    kernel = kernel * (kernel > floor * _compute_typical_value(kernel, smooth_periodically(kernel, 1.0)))
    is_support = (kernel > 0)[None]
    labels = (
        torch.arange(1, kernel.numel() + 1, device=kernel.device).to(kernel).view_as(is_support) * is_support
    )
    for _ in range(2 * len(kernel)):
        labels = max_pool2d(labels, 3, 1, 1) * is_support
    indices = labels.flatten().long()
    masses = kernel.new_zeros(kernel.numel() + 1).index_add(0, indices, kernel.flatten())
    kernel = kernel * (masses.index_select(0, indices) >= _MIN_COMPONENT_MASS * masses.max()).view_as(kernel)
    return kernel / kernel.sum()


def list_offsets(side: int, like: Tensor) -> Tensor:
    return torch.arange(side, dtype=like.dtype, device=like.device) - side // 2


def resize_kernel(kernel: Tensor, side: int, zoom: float) -> Tensor:
    """Resample `kernel` bilinearly by `zoom`, about the pixel that is nearest to its centroid."""
    old, new = list_offsets(len(kernel), kernel), list_offsets(side, kernel) / zoom
    rows, columns = (
        (1 - (new[:, None] + (kernel.sum(axis) @ old).round() - old).abs() * min(zoom, 1)).relu()
        for axis in (1, 0)
    )
    resized = rows @ kernel @ columns.T
    return resized / resized.sum()
