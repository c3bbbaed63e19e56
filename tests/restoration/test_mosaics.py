"""Bayer mosaics are recognised and restored plane by plane."""

import pytest
import torch

import stm
from stm.restoration.mosaics import detect_mosaics
from tests.helpers import add_noise, compute_psnr, load_photo

INDICES = torch.arange(96)
DITHER_MATRIX = torch.tensor([[0, 8, 2, 10], [12, 4, 14, 6], [3, 11, 1, 9], [15, 7, 13, 5]])


def create_mosaic(side, layout="RGGB"):
    """Return a photograph as a sensor records it, before white balance."""
    x = load_photo(side, colour=True) * torch.tensor([0.7, 1, 0.4]).view(3, 1, 1)
    mosaic = torch.empty(1, 1, side, side)
    for index, colour in enumerate(layout):
        plane = (..., slice(index // 2, None, 2), slice(index % 2, None, 2))
        mosaic[plane] = x[:, "RGB".index(colour)][plane]
    return mosaic


@pytest.mark.parametrize("layout", ["RGGB", "GRBG", "GBRG", "BGGR"])
def test_each_layout_is_detected(layout):
    x = create_mosaic(65, layout)
    assert detect_mosaics(torch.cat([x, torch.poisson(40 * x)])).all()


@pytest.mark.parametrize("sigma", [0, 0.04])
def test_other_patterns_are_not_mosaics(sigma):
    photo, rows = load_photo(96), INDICES[:, None]
    images = [
        photo,
        photo + (rows + INDICES) % 2,
        photo + rows % 2,
        (0.4 * photo + (DITHER_MATRIX.repeat(24, 24) + 0.5) / 16).floor(),
        0 * photo + ((rows % 8 == 0) | (INDICES % 8 == 0)),
        0 * photo,
    ]
    assert not detect_mosaics(add_noise(torch.cat(images), sigma)).any()


def test_blind_denoising_matches_denoising_each_plane():
    x = create_mosaic(160)
    y = add_noise(x, 0.03)
    expected = torch.pixel_shuffle(stm.denoise(torch.pixel_unshuffle(y, 2), 0.03), 2)
    assert compute_psnr(stm.denoise(y), x) > compute_psnr(expected, x) - 0.4


def test_batch_with_mosaic_equals_loop():
    y = add_noise(torch.cat([create_mosaic(49), load_photo(49)]), 0.03)
    torch.testing.assert_close(stm.denoise(y, 0.03), torch.cat([stm.denoise(t, 0.03) for t in y.split(1)]))


def test_inpainting_fills_each_plane_with_its_own_colour():
    x, observed = create_mosaic(49), torch.ones(49, 49, dtype=torch.bool)
    observed[20:32, 20:32] = False
    actual = stm.inpaint(x * observed, observed, 0.0)
    assert torch.equal(actual[..., observed], x[..., observed])
    plane_errors = torch.pixel_unshuffle((actual - x)[..., 20:32, 20:32], 2).mean((2, 3))
    assert plane_errors.abs().max() < 0.04


def test_sigma_map_and_deviation_follow_the_input_layout():
    x, sigma_map = create_mosaic(48), torch.linspace(0.005, 0.05, 48).expand(48, 48)
    denoised, deviation = stm.denoise(add_noise(x, sigma_map), sigma_map, return_std=True)
    assert (deviation <= sigma_map).all() and deviation[..., -8:].mean() > 2 * deviation[..., :8].mean()
    assert (denoised - x)[..., :4].std() < 0.008
