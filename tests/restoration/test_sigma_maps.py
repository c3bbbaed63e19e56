import pytest
import torch
from skimage import data

import stm
from stm.restoration.noise.profile_estimation import estimate_profiles
from tests.helpers import add_noise, compute_psnr, load_photo


def build_step_map(side, left, right):
    return torch.where(torch.arange(side) < side // 2, left, right).expand(side, side)


def build_vignetting(side):
    squares = torch.linspace(-1, 1, side).square()
    return 1 + squares[:, None] + squares


def test_step_map_matches_separate_calls_on_each_side():
    x, sigma_map = load_photo(64), build_step_map(64, 0.03, 0.15)
    actual = stm.denoise(add_noise(x, sigma_map), sigma_map)
    for sigma, columns in ((0.03, slice(32)), (0.15, slice(32, None))):
        expected = stm.denoise(add_noise(x, sigma), sigma)
        actual_psnr, expected_psnr = (
            compute_psnr(t[..., columns], x[..., columns]) for t in (actual, expected)
        )
        assert actual_psnr > expected_psnr - 0.7


def test_map_of_independent_values_beats_one_sigma():
    x, sigma_map = load_photo(48), 0.06 * (0.6 * torch.randn(48, 48)).exp()
    y = add_noise(x, sigma_map)
    stationary = stm.denoise(y, sigma_map.square().mean().sqrt())
    assert compute_psnr(stm.denoise(y, sigma_map), x) > compute_psnr(stationary, x) + 0.8


@pytest.mark.parametrize("spike_sigma", [1.0, 100.0])
def test_isolated_pixels_with_a_large_sigma_are_interpolated(spike_sigma):
    x, is_spike = load_photo(48), torch.rand(48, 48) < 0.02
    y, sigma_map = add_noise(x, 0.04), torch.where(is_spike, spike_sigma, 0.04)
    actual = stm.denoise(add_noise(y, spike_sigma * is_spike), sigma_map)
    assert compute_psnr(actual, x) > compute_psnr(stm.denoise(y, 0.04), x) - 1


def test_constant_map_equals_its_number():
    y = add_noise(load_photo(24), 0.1)
    torch.testing.assert_close(
        stm.denoise(y, torch.full((24, 24), 0.1)), stm.denoise(y, 0.1), atol=1e-4, rtol=0
    )


def test_pixels_with_zero_sigma_are_unchanged():
    x = load_photo(24, colour=True).expand(2, -1, -1, -1)
    sigma_map = torch.stack([build_step_map(24, 0.0, 0.1), torch.zeros(24, 24)])[:, None]
    y = add_noise(x, sigma_map)
    denoised = stm.denoise(y, sigma_map)
    assert torch.equal(denoised[..., :12], y[..., :12]) and torch.equal(denoised[1], y[1])
    assert compute_psnr(denoised[:1], x[:1]) > compute_psnr(y[:1], x[:1]) + 5


def test_map_is_distinguished_from_one_sigma_per_image():
    y, sigmas = torch.rand(3, 3, 3, 12, 12), torch.tensor([0.0, 0.2, 0.2])
    for shape, axis in (((3,), 0), ((3, 1, 1, 1, 1), 0), ((1, 3, 1, 1, 1), 1), ((1, 1, 3, 1, 1), 2)):
        is_unchanged = (stm.denoise(y, sigmas.view(shape)) == y).movedim(axis, 0).flatten(1).all(1)
        assert is_unchanged.tolist() == [True, False, False]


def test_gradient_in_the_map_matches_finite_differences():
    sigma_map = (0.05 + 0.1 * torch.rand(12, 12).double()).requires_grad_()
    y, direction = add_noise(load_photo(12).double(), 0.1), 1e-7 * torch.randn_like(sigma_map)

    def compute_loss(sigma):
        return (stm.denoise(y, sigma) - y).square().sum()

    [gradient] = torch.autograd.grad(compute_loss(sigma_map), sigma_map)
    expected = (compute_loss(sigma_map + direction) - compute_loss(sigma_map - direction)) / 2
    torch.testing.assert_close((gradient * direction).sum(), expected, rtol=0.02, atol=0)


def test_inpainting_uses_the_map():
    x, sigma_map, mask = load_photo(24), build_step_map(24, 0.0, 0.15), torch.rand(24, 24) > 0.2
    y = add_noise(x, sigma_map)
    restored = stm.inpaint(y, mask, sigma_map)
    assert torch.equal((restored * mask)[..., :12], (y * mask)[..., :12])
    assert compute_psnr(restored, x) > compute_psnr(y, x) + 5


@pytest.mark.parametrize(
    ("sigma_map", "method", "message"),
    [
        (torch.ones(4, 4), "epll", r"sigma of shape \(4, 4\) is neither"),
        (-torch.ones(8, 8), "epll", "not negative, got -1"),
        (torch.full((8, 8), torch.nan), "epll", "finite and not negative, got nan"),
        (torch.ones(8, 8), "tv", "method 'tv' takes one sigma for each image"),
    ],
)
def test_invalid_map_is_rejected(sigma_map, method, message):
    with pytest.raises(ValueError, match=message):
        stm.denoise(torch.rand(1, 1, 8, 8), sigma_map, method=method)


@pytest.mark.parametrize("has_shot_noise", [False, True])
def test_vignetting_is_estimated(has_shot_noise):
    x = 0.1 + load_photo(160)
    expected = build_vignetting(160) * (0.1 * x.sqrt() if has_shot_noise else 0.06)
    ratios = stm.estimate_noise(add_noise(x, expected)).variance(x).sqrt() / expected
    assert ratios.quantile(0.05) > 0.8 and ratios.quantile(0.95) < 1.25


def test_step_is_estimated():
    x, expected = load_photo(160), build_step_map(160, 0.05, 0.15)
    ratios = stm.estimate_noise(add_noise(x, expected)).variance(x).sqrt() / expected
    for half in (ratios[..., :70], ratios[..., 90:]):
        assert half.quantile(0.05) > 0.8 and half.quantile(0.95) < 1.25


@pytest.mark.parametrize("texture", [data.grass, data.gravel, data.brick, data.text])
def test_stationary_noise_over_texture_has_no_profile(texture):
    """The texture's contrast varies across the frame, smoothly or in a step, at constant brightness."""
    details = torch.tensor(texture()[:160, :160] / 255).float()
    envelopes = torch.stack([(build_vignetting(160) - 1) / 2, build_step_map(160, 0.0, 1.0)])[:, None]
    x = 0.5 + envelopes * (details - details.mean())
    y = torch.cat([add_noise(x, sigma / 255) for sigma in (1, 5, 15, 40)])
    assert all(profile is None for profile in estimate_profiles(y, None))


def test_noise_that_varies_with_brightness_has_no_profile():
    x = torch.stack([torch.linspace(0.02, 1, 160).expand(160, 160), build_vignetting(160) / 3])[:, None]
    y = torch.cat([add_noise(x, 0.05 * x**exponent) for exponent in (-0.5, 0.5, 1)])
    assert all(profile is None for profile in estimate_profiles(y, None))
