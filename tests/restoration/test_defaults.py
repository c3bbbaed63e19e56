"""Default behaviour, checked against equivalent explicit calls."""

import copy

import deepinv
import pytest
import torch

import stm
from stm.operators import Blur, Downsample, Mask, gaussian_kernel
from stm.restoration.noise.spectra import build_grain_spectrum
from tests.helpers import add_correlated_noise, add_noise, compute_psnr, fit_small_prior, load_photo


@pytest.mark.parametrize("missing_fraction", [1 / 64**2, 0.01])
def test_inpainting_with_few_missing_pixels_matches_denoising_psnr(missing_fraction):
    x, mask = load_photo(64), torch.randperm(64**2).view(64, 64) >= missing_fraction * 64**2
    y = add_noise(x, 0.1)
    assert compute_psnr(stm.inpaint(y, mask, 0.1), x) > compute_psnr(stm.denoise(y, 0.1), x) - 0.3


def test_inpainting_and_deblurring_remove_correlated_noise():
    x, mask, noise = (
        load_photo(64),
        torch.rand(64, 64) > 0.02,
        stm.Noise(0.06, spectrum=build_grain_spectrum(1.0)),
    )
    y = add_correlated_noise(x, 0.06, 1.0)
    denoised = compute_psnr(stm.denoise(y, noise), x)
    assert compute_psnr(stm.inpaint(y, mask, noise), x) > denoised - 0.3
    assert compute_psnr(stm.deblur(y, torch.ones(1, 1), noise), x) > denoised - 1


@pytest.mark.parametrize(
    "operator", [Blur(gaussian_kernel(0.8, 2)), Downsample(2)], ids=["blur", "reduction"]
)
def test_joint_restoration_exceeds_psnr_of_denoising_then_inverting(operator):
    x = load_photo(96)
    y = add_noise(operator.A(x), 0.1)
    sequential = stm.restore(stm.denoise(y, 0.1), operator, 0.01)
    assert compute_psnr(stm.restore(y, operator, 0.1), x) > compute_psnr(sequential, x)


def test_deepinv_denoising_and_inpainting_match_native_tasks():
    x, physics = load_photo(64), deepinv.physics.Denoising(deepinv.physics.GaussianNoise(0.1))
    y = physics(x)
    torch.testing.assert_close(stm.EPLL()(y, physics), stm.denoise(y, 0.1))
    physics = deepinv.physics.Inpainting((1, 64, 64), mask=0.5)
    torch.testing.assert_close(stm.restore(physics.A(x), physics), stm.inpaint(x, physics.mask))


def test_noise_estimate_ignores_pixels_masked_in_composed_operator():
    x, operator = load_photo(64), Mask(torch.rand(64, 64) > 0.3) @ Blur(gaussian_kernel(1.0, 2))
    y = operator.A(add_noise(x, 0.0)) + operator.outer.A(0.01 * torch.randn_like(x))
    assert compute_psnr(stm.restore(y, operator), x) > compute_psnr(stm.restore(y, operator, 0.01), x) - 0.5


def test_deblurring_with_deepinv_poisson_gaussian_noise_improves_psnr():
    noise = deepinv.physics.PoissonGaussianNoise(gain=0.02, sigma=0.01)
    physics = deepinv.physics.Blur(gaussian_kernel(1.0, 2).float()[None, None], "circular", noise_model=noise)
    x = load_photo(64)
    y = physics(x)
    assert compute_psnr(stm.EPLL()(y, physics), x) > compute_psnr(y, x) + 7


@pytest.mark.parametrize("normalize", [True, False])
def test_deepinv_poisson_noise_model_sets_gain(normalize):
    physics = deepinv.physics.Denoising(deepinv.physics.PoissonNoise(0.02, normalize=normalize))
    y = physics(load_photo(32))
    expected = stm.denoise(y if normalize else 0.02 * y, stm.Noise(gain=0.02))
    torch.testing.assert_close(stm.EPLL()(y, physics), expected, atol=1e-4, rtol=0)


@pytest.mark.parametrize(("sigma", "name"), [(0.1, None), (None, None), (0.1, "colour")])
def test_grey_saved_as_rgb_is_restored_as_grey(sigma, name):
    y, prior = add_noise(load_photo(64), 0.1), name and stm.bundled(name)
    grey, rgb = (stm.denoise(image, sigma, prior=prior) for image in (y, y.expand(1, 3, -1, -1)))
    torch.testing.assert_close(rgb, grey.expand(1, 3, -1, -1))


def test_colour_prior_denoises_grey_image():
    x = load_photo(64)
    y = add_noise(x, 0.1)
    assert compute_psnr(stm.denoise(y, 0.1, prior=stm.bundled("colour")), x) > compute_psnr(y, x) + 7


@pytest.mark.parametrize("sigma", [0.1, None])
def test_zero_channel_remains_zero(sigma):
    y = add_noise(load_photo(64, colour=True), 0.1) * torch.tensor([1, 1, 0])[:, None, None]
    assert not stm.denoise(y, sigma)[:, 2].any()


@pytest.mark.parametrize(("has_gate", "max_psnr_loss"), [(True, 0.15), (False, 0.3)])
def test_large_data_range_is_clamped_for_dark_image(has_gate, max_psnr_loss):
    x, prior = 0.02 * load_photo(64), None if has_gate else fit_small_prior()
    y = add_noise(x, 0.002)
    explicit, estimated = (
        stm.denoise(y, 0.002, prior=prior, data_range=white_level) for white_level in (1, None)
    )
    assert compute_psnr(explicit, x) > compute_psnr(estimated, x) - max_psnr_loss
    assert torch.equal(explicit, stm.denoise(y, 0.002, prior=prior, data_range=100))


def test_prior_data_range_is_default():
    prior, y = stm.bundled("grey"), add_noise(load_photo(32), 0.1)
    explicit = stm.denoise(y, 0.1, data_range=0.8)
    prior.data_range = 0.8
    assert torch.equal(stm.denoise(y, 0.1, prior=prior), explicit) and not torch.equal(
        stm.denoise(y, 0.1), explicit
    )


def test_permuted_weights_invalidate_model_cache():
    prior, y = fit_small_prior(), add_noise(load_photo(20), 0.1)
    before = stm.denoise(y, 0.1, prior=prior)
    prior.model.logits.data = prior.model.logits.data.flip(0)
    after = stm.denoise(y, 0.1, prior=prior)
    assert torch.equal(after, stm.denoise(y, 0.1, prior=copy.deepcopy(prior))) and not torch.equal(
        after, before
    )


def test_blur_reflects_in_place_kernel_update():
    kernel, x = torch.eye(5), load_photo(20)
    blur = Blur(kernel)
    blur.A(x)
    kernel.numpy()[:] = kernel.flip(0).numpy()
    torch.testing.assert_close(blur.A(x), Blur(torch.eye(5).flip(0)).A(x))


@pytest.mark.parametrize(
    "call",
    [
        lambda y: stm.Denoiser()(y, sigm=0.1),
        lambda y: stm.EPLL()(y, Blur(torch.eye(3)), filter=torch.eye(3)),
        lambda y: stm.denoise(y, 0.1, qualty="best"),
        lambda y: stm.denoise(y, 0.1, method="tv", prior=stm.bundled("grey")),
    ],
)
def test_unsupported_option_raises(call):
    with pytest.raises((TypeError, ValueError), match=r"unexpected keyword|takes no prior"):
        call(load_photo(8))


def test_blind_deblurring_of_a_dark_field_does_not_ring_below_its_minimum():
    x, kernel = 3 + 4000 * (torch.rand(1, 1, 96, 96) < 0.003).float(), gaussian_kernel(1.5, 2)
    y = add_noise(Blur(kernel, "reflect").A(x), 1.0)
    blind, least_squares = stm.deblur(y, kernel), stm.deblur(y, kernel, 1.0)
    assert least_squares.min() < y.min() - 5 and blind.min() >= y.min() - 0.1
    assert (blind - x).norm() < (least_squares - x).norm()
