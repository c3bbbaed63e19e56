"""Finds the trails of point lights, each of which is a picture of the kernel (Hu et al. 2014).

They are needed as starts: a thin trail also looks like a sharp line, so no blur is a local optimum.
"""

import math

import torch
from torch import Tensor
from torch.nn.functional import pad

from stm.operators.grid import compute_local_mean
from stm.restoration.solvers.blind.crops import dilate
from stm.restoration.solvers.blind.kernel_steps import resize_kernel

_MAX_STREAK_COUNT, _PIXELS_PER_STREAK = 10, 5000
_MAX_HALF_WIDTH = 4  # In pixels. Wider structures are background.
_MIN_PEAK_DISTANCE = 14
_THRESHOLD = 0.25  # Of a streak's peak.
_WINDOW_RADIUS_PER_SIDE = 0.7  # The peak may be at one end of the streak.
_TINY = 1e-12


def extract_streaks(crops: Tensor, side: int) -> Tensor:
    """Return thin bright structures of `crops` (N, 1, H, W) as kernels (n, side, side), brightest first."""
    smoothed = crops.lerp(compute_local_mean(crops, 1), 0.5)[:, 0]
    top_hat = smoothed - dilate(-dilate(-smoothed, _MAX_HALF_WIDTH), _MAX_HALF_WIDTH)
    peaks = top_hat * (top_hat == dilate(top_hat, _MIN_PEAK_DISTANCE))
    count = min(_MAX_STREAK_COUNT, math.ceil(peaks.numel() / _PIXELS_PER_STREAK))
    indices, (height, width) = peaks.flatten().topk(count).indices, peaks.shape[1:]
    radius = round(_WINDOW_RADIUS_PER_SIDE * side)
    windows = pad(top_hat, [radius] * 4).unfold(1, 2 * radius + 1, 1).unfold(2, 2 * radius + 1, 1)
    windows = windows[indices // (height * width), indices // width % height, indices % width]
    windows = (windows - _THRESHOLD * windows[:, radius, radius, None, None]).relu()
    is_connected = centre = pad(windows.new_ones(1, 1, 1), [radius] * 4)
    for _ in range(side):
        is_connected = dilate(is_connected, 1) * (windows > 0)
    streaks = windows * is_connected + _TINY * centre
    return torch.stack([resize_kernel(streak / streak.sum(), side, 1) for streak in streaks])
