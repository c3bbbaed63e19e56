"""Simulated camera shake, and the score of a restoration whose position is ambiguous."""

import math

import numpy as np
import torch
from scipy import ndimage
from torch import Tensor

MAX_SHIFT, SHIFT_STEP, BORDER = 5, 0.25, 15  # The protocol of Levin et al. 2009, in pixels.
_TRAJECTORY_LENGTH = 2000


def simulate_shake_kernel(extent: int, seed: int, lens_sigma: float = 0.5) -> Tensor:
    """Return a smooth random trajectory that spans `extent` pixels, centred on its centroid."""
    generator = np.random.default_rng(seed)
    harmonics = np.arange(1, 7)
    phases = np.outer(np.linspace(0, math.pi, _TRAJECTORY_LENGTH), harmonics)
    points = sum(
        wave(phases) @ (generator.normal(size=(len(harmonics), 2)) / harmonics[:, None] ** 1.7)
        for wave in (np.sin, np.cos)
    )
    points = (points - points.mean(0)) * (extent - 1) / np.ptp(points, axis=0).max()
    radius = math.ceil(np.abs(points).max()) + 2
    rows, columns = np.maximum(1 - np.abs(points.T[..., None] - np.arange(-radius, radius + 1)), 0)
    kernel = ndimage.gaussian_filter(rows.T @ columns, lens_sigma, mode="constant")
    return torch.from_numpy(kernel / kernel.sum()).float()


def compute_aligned_psnr(result: Tensor, reference: Tensor) -> float:
    """Return the PSNR of one image at its best bilinear shift, without `BORDER` pixels at each side."""
    height, width = (n - 2 * BORDER for n in reference.shape[-2:])
    result, reference = result.clamp(0, 1), reference[..., BORDER:-BORDER, BORDER:-BORDER]

    def crop_shifted(row: int, column: int) -> Tensor:
        return result.narrow(-2, BORDER + row, height).narrow(-1, BORDER + column, width)

    def compute_error(shift: tuple[float, float]) -> float:
        row, column = map(math.floor, shift)
        upper, lower = (
            crop_shifted(r, column).lerp(crop_shifted(r, column + 1), shift[1] - column)
            for r in (row, row + 1)
        )
        return (upper.lerp(lower, shift[0] - row) - reference).square().mean().item()

    best = (0.0, 0.0)
    for radius, step in (MAX_SHIFT, 1), (1, SHIFT_STEP):
        offsets = np.arange(-radius, radius + step, step).tolist()
        shifts = [(best[0] + row, best[1] + column) for row in offsets for column in offsets]
        best = min((shift for shift in shifts if max(map(abs, shift)) <= MAX_SHIFT), key=compute_error)
    return -10 * math.log10(compute_error(best))
