import numpy as np
import pytest
import torch
from scipy.special import j1

from stm.operators.measured import subtract_background

PROFILES = {
    "gaussian": lambda r: np.exp(-(r**2) / 2),
    "airy": lambda r: (j1(2 * r) / r) ** 2,
    "lorentzian": lambda r: 1 / (1 + r**2),
    "halo": lambda r: np.exp(-(r**2) / 2) + 0.05 * np.exp(-(r**2) / 32),
    "disc": lambda r: 1.0 * (r < 2),
}


def compute_radii(*size, shift=0.0):
    return 1e-9 + np.sqrt(sum((x - n // 2 - shift) ** 2 for x, n in zip(np.indices(size), size, strict=True)))


def create_motion_kernel(side):
    kernel, steps = np.zeros((side, side)), np.random.default_rng(0).integers(-1, 2, (40, 2))
    np.add.at(kernel, tuple((side // 2 + steps.cumsum(0)).clip(0, side - 1).T), 1)
    return kernel


@pytest.mark.parametrize("side", [3, 9, 11, 16, 25])
def test_kernels_without_background_are_unchanged(side):
    kernels = [
        np.ones((side, side)),
        np.eye(side),
        create_motion_kernel(side),
        np.random.default_rng(0).random((side, side)),
    ]
    kernels += [np.ones((1, side)), PROFILES["gaussian"](compute_radii(side, side, side) / 2)]
    for profile in PROFILES.values():
        kernels += [
            profile(compute_radii(side, side, shift=x) / width)
            for width in (0.5, 1, 2, 3, 8)
            for x in (0, -0.3)
        ]
    for kernel in kernels:
        assert torch.equal(subtract_background(kernel), torch.tensor(kernel))


@pytest.mark.parametrize(
    "kernel",
    [
        PROFILES["gaussian"](compute_radii(25, 25) / 2),
        PROFILES["gaussian"](compute_radii(9, 20, 21) / 1.5),
        create_motion_kernel(21),
    ],
)
@pytest.mark.parametrize(("offset", "noise"), [(100, 0), (5000, 0), (-20, 0), (100, 5), (5, 2)])
def test_constant_background_is_subtracted(kernel, offset, noise):
    kernel = kernel / kernel.max()
    measured = np.random.default_rng(0).normal(2000 * kernel + offset, noise)
    cleaned = subtract_background(measured).numpy()
    assert cleaned.min() >= 0
    assert np.abs(cleaned / cleaned.sum() - kernel / kernel.sum()).sum() < (0.06 if noise else 1e-4)
