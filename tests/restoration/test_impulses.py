"""Impulses are found, and strokes, stars, dithering and clipped noise are not taken for them."""

import numpy as np
import pytest
import torch
from PIL import Image, ImageDraw, ImageFont
from scipy import ndimage

import stm
from stm.restoration.noise.outliers import find_outliers
from tests.helpers import add_noise, compute_psnr, load_photo


def find_outlier_mask(y, noise):
    return find_outliers(y[:, :, None], [noise])[:, :, 0]


def add_impulses(y, density):
    is_impulse = torch.rand_like(y) < density
    return torch.randint_like(y, 2).where(is_impulse, y), is_impulse


def draw_print(font_mode):
    canvas = Image.new("L", (96, 96), 220)
    draw = ImageDraw.Draw(canvas)
    draw.fontmode = font_mode
    draw.multiline_text(
        (2, 0), "illicit mill.   .   lil i: li, fill it\n" * 7, 30, ImageFont.load_default(10)
    )
    return torch.tensor(np.array(canvas))[None, None] / 255


def draw_stars():
    """Return 60 Gaussian stars with a FWHM of 1.2 pixels, in photons, and an empty strip on the right."""
    rows, columns = (-2 * (torch.arange(96) - 84 * torch.rand(2, 60, 1)) ** 2).exp()
    return (100 + (rows * torch.logspace(2.3, 4, 60)[:, None]).T @ columns)[None, None]


@pytest.mark.parametrize("font_mode", ["L", "1"])
def test_small_print_has_no_outliers(font_mode):
    assert not find_outlier_mask(add_noise(draw_print(font_mode), 0.015), stm.Noise(0.015)).any()


def test_hot_pixel_is_found_among_sharp_stars():
    y = torch.poisson(draw_stars())
    y[..., 40, 93] = 1500
    assert find_outlier_mask(y, stm.Noise(gain=1)).nonzero()[:, 2:].tolist() == [[40, 93]]


@pytest.mark.parametrize("density", [0.01, 0.2, 0.5])
@pytest.mark.parametrize("sigma", [0, 0.02])
def test_impulses_are_found_at_any_density(density, sigma):
    y, expected = add_impulses(add_noise(0.2 + 0.6 * load_photo(96), sigma), density)
    assert torch.equal(find_outlier_mask(y, stm.Noise(sigma)), expected)


def test_saturated_region_is_kept_among_impulses():
    x = 0.2 + 0.6 * load_photo(96)
    x[..., 20:50, 20:50] = 1
    y, _ = add_impulses(x, 0.1)
    actual, inner = find_outlier_mask(y, stm.Noise(0.01)), (..., slice(23, 47), slice(23, 47))
    assert actual[y == 0].all() and actual[inner][y[inner] == 1].float().mean() < 0.1


def test_impulses_of_random_value_are_found():
    y, is_impulse = add_noise(0.3 * load_photo(96), 0.01), torch.rand(1, 1, 96, 96) < 0.01
    actual = find_outlier_mask((0.6 + 0.4 * torch.rand_like(y)).where(is_impulse, y), stm.Noise(0.01))
    assert actual[is_impulse].float().mean() > 0.8 and not actual[~is_impulse].any()


@pytest.mark.parametrize(
    ("create_image", "noise"),
    [
        (lambda: add_noise(load_photo(96), 0.3).clamp(0, 1), stm.Noise(0.3)),
        (lambda: torch.poisson(torch.full((1, 1, 96, 96), 0.02)), stm.Noise(gain=1)),
        (lambda: torch.poisson(torch.full((1, 1, 96, 96), 2.0)), stm.Noise(gain=1)),
        (lambda: (torch.rand(1, 1, 96, 96) < 0.5).float(), stm.Noise()),
    ],
    ids=["clipped", "single photons", "zero counts", "binary code"],
)
def test_frequent_extreme_values_are_not_impulses(create_image, noise):
    assert not find_outlier_mask(create_image(), noise).any()


def test_dense_impulses_are_restored_nearly_as_with_their_mask():
    x = 0.1 + 0.8 * load_photo(64)
    y, is_impulse = add_impulses(x, 0.25)
    psnr = compute_psnr(stm.denoise(y), x)
    assert psnr > compute_psnr(stm.inpaint(y, ~is_impulse, 0.0), x) - 1
    assert psnr > compute_psnr(torch.tensor(ndimage.median_filter(y.numpy(), 3, axes=(2, 3))), x) + 5
