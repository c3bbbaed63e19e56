"""Background subtraction for measured blur kernels, such as the image of a bead."""

import math

import torch
from numpy.typing import ArrayLike
from torch import Tensor
from torch.nn.functional import avg_pool2d

_MIN_KERNEL_SIDE = 9  # A smaller kernel has too few background pixels.
_BACKGROUND_RADIUS = 0.9  # The background starts here; the midpoints of the kernel's sides are at radius 1.
_CORNER_RADIUS = 1.15  # Separates the background's sides from its corners.
_MAX_VARIATION = 0.15  # Of the background, relative to its level.
_MIN_BACKGROUND_FRACTION = 1e-3  # Of the kernel's sum; a smaller background is ignored.
_WINDOW_SIDES = (1, 3, 7, 15, 31)  # Larger windows detect fainter signal in the noise.
_SIGNIFICANCE = 3  # Standard errors.
_MIN_LEVEL_TO_SPREAD = 2  # Below this ratio, noise makes some background pixels non-positive.
_MAX_SPREAD_TO_NOISE = 2  # Allowance for noise in the spread of a flat background.
_MIN_HEIGHT_TO_SLOPE = 50  # A larger drop from the sides to the corners is the kernel's own tail.
_MIN_HEIGHT_TO_SPREAD = 8  # For a peak in a single pixel.
_MIN_BROAD_HEIGHT_TO_SPREAD = 3  # For a peak in the mean over a window.
_BROAD_PEAK_SIDE = 3  # Side of that window.
_MAX_LEVEL_TO_HEIGHT = 20  # A lower peak is a ripple on a box kernel.
_WINSORISING_DIVISOR = 10  # A tenth of the values is clamped at each end.
_WINSORISED_NORMAL_STD = 0.82  # Of a standard normal distribution after that clamping.


def subtract_background(kernel: Tensor | ArrayLike) -> Tensor:
    """Subtract a measured kernel's constant background, and remove its noise.

    A camera's offset is small per pixel, but often dominates the kernel's sum. It is detected as a level that
    is constant, up to noise, from the kernel's sides to its corners, with a peak well above it. Any other
    kernel is returned unchanged: a box has no peak, camera shake has level zero, and a Gaussian is not flat.

    >>> from stm.operators import gaussian_kernel
    >>> exact = gaussian_kernel(2.0)
    >>> subtract_background(exact) is exact
    True
    >>> bool((subtract_background(exact + 0.01) - exact).abs().max() < 1e-4)
    True
    """
    kernel = torch.as_tensor(kernel)
    if kernel.ndim not in (2, 3) or min(kernel.shape[-2:]) < _MIN_KERNEL_SIDE or kernel.requires_grad:
        return kernel
    values = kernel.cpu().double().reshape(-1, *kernel.shape[-2:])
    level, noise = _estimate_background(values)
    if not level:
        return kernel
    cleaned = _threshold_noise(values - level, noise).view(kernel.shape)
    return cleaned.to(kernel.device, kernel.dtype if kernel.is_floating_point() else torch.float32)


def _estimate_background(values: Tensor) -> tuple[float, float]:
    """Return the background's level and noise σ for `values` (D, H, W), or zeros if there is none."""
    rows, columns = (torch.linspace(-1, 1, n, device="cpu") for n in values.shape[1:])
    distance = rows[:, None].hypot(columns)
    is_background = distance > _BACKGROUND_RADIUS
    level, spread = _compute_winsorised_moments(values[:, is_background])
    noise = _estimate_noise_std(values, is_background)
    sides = values[:, is_background & (distance <= _CORNER_RADIUS)]
    corners = values[:, distance > _CORNER_RADIUS]
    slope = abs(_compute_winsorised_moments(sides)[0] - _compute_winsorised_moments(corners)[0])
    error = _SIGNIFICANCE * noise * math.sqrt(1 / sides.numel() + 1 / corners.numel())
    height, tolerance = float(values.max()) - level, _MAX_VARIATION * abs(level)

    has_background = abs(level) > max(error, _MIN_BACKGROUND_FRACTION * float(values.mean()))
    # Aliased diffraction rings resemble noise, but unlike noise of that size they stay positive.
    has_background &= level > _MIN_LEVEL_TO_SPREAD * spread or bool(values[:, is_background].min() <= 0)
    is_flat = slope <= min(tolerance, height / _MIN_HEIGHT_TO_SLOPE) + error
    is_flat &= spread <= tolerance + _MAX_SPREAD_TO_NOISE * noise
    broad_height = float(_compute_window_sums(values - level, _BROAD_PEAK_SIDE).max()) / _BROAD_PEAK_SIDE**2
    has_peak = max(height / _MIN_HEIGHT_TO_SPREAD, broad_height / _MIN_BROAD_HEIGHT_TO_SPREAD) > spread
    has_peak &= height > abs(level) / _MAX_LEVEL_TO_HEIGHT
    return (level, noise) if has_background and is_flat and has_peak else (0.0, 0.0)


def _compute_winsorised_moments(values: Tensor) -> tuple[float, float]:
    """Return a mean and standard deviation that are robust to hot pixels. A median would round counts."""
    ordered = values.flatten().sort().values
    tail_count = len(ordered) // _WINSORISING_DIVISOR
    winsorised = ordered.clamp(ordered[tail_count], ordered[-1 - tail_count])
    return float(winsorised.mean()), float(winsorised.std()) / _WINSORISED_NORMAL_STD


def _estimate_noise_std(values: Tensor, is_background: Tensor) -> float:
    """Return the smallest σ implied by differences between adjacent or point-symmetric background pixels.

    In a synthetic kernel, at least one of these differences is near zero.
    """
    rotated = values.flip(1, 2)
    differences = [
        (values - other)[:, is_background] / math.sqrt(2) for other in (rotated, rotated.roll((1, 1), (1, 2)))
    ]
    differences.append(values.diff(dim=1).diff(dim=2)[:, is_background[1:, 1:] & is_background[:-1, :-1]] / 2)
    return min(_compute_winsorised_moments(difference)[1] for difference in differences)


def _threshold_noise(values: Tensor, noise: float) -> Tensor:
    """Keep significant pixels, average those significant only over a window, and zero the others.

    Clamping at zero instead would leave a positive bias in the background.
    """
    threshold = noise * math.sqrt(2 * math.log(values.numel()))  # Expected maximum of pure noise.
    signal = torch.zeros_like(values)
    is_unassigned = torch.ones_like(values, dtype=torch.bool)
    for side in _WINDOW_SIDES:
        total = _compute_window_sums(values * is_unassigned, side)
        count = _compute_window_sums(is_unassigned.double(), side)
        is_significant = is_unassigned & (total > threshold * count.sqrt())
        signal = torch.where(is_significant, total / count, signal)
        is_unassigned &= ~is_significant
    return signal


def _compute_window_sums(planes: Tensor, side: int) -> Tensor:
    for window in (side, 1), (1, side):
        planes = avg_pool2d(planes, window, 1, (window[0] // 2, window[1] // 2), divisor_override=1)
    return planes
