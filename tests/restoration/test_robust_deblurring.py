import pytest
import torch
from skimage.restoration import richardson_lucy

import stm
from stm.operators import Blur, Downsample, Mask, gaussian_kernel
from stm.operators.grid import compute_local_mean
from stm.restoration import large_images, tiling
from stm.restoration.noise.spectra import compute_dct_powers
from stm.restoration.solvers import blur_outliers
from stm.restoration.solvers.blur_outliers import replace_blur_outliers
from stm.restoration.solvers.iterate_spectra import build_iterate_spectra, measure_operator_power
from stm.restoration.solvers.model_error import CAMERA_GAMMA, estimate_model_error
from stm.restoration.solvers.schedules import Schedule
from stm.restoration.solvers.stopband import estimate_stopband_sigma
from tests.helpers import add_noise, compute_psnr, load_photo

SIGMA = 1 / 255


def build_streak(length):
    """Return a thin, bent streak of `length` pixels in a 15 × 15 kernel."""
    times = torch.linspace(-0.5, 0.5, 50)[:, None]
    rows, columns = (
        (-2 * (torch.arange(-7, 8) - path) ** 2).exp() for path in (8 * times**2 - 0.7, length * times)
    )
    return rows.T @ columns


BLUR = Blur(build_streak(11), "valid")


def capture(x, blur=BLUR, gamma=1.0):
    return add_noise(blur.A(x**gamma).relu() ** (1 / gamma), SIGMA).clamp(0, 1)


def load_scene_with_lights(brightness):
    x = 0.5 * load_photo(78)
    for row, column in (20, 25), (50, 30), (35, 55):
        x[..., row : row + 2, column : column + 2] = brightness
    return x


def estimate_error(y, blur=BLUR):
    return estimate_model_error(y, blur, torch.tensor([SIGMA]))


def test_exact_model_has_no_significant_error():
    error = estimate_error(capture(0.9 * load_photo(160)))
    assert not error.is_significant
    assert 0.5 * SIGMA < error.sigma < 1.3 * SIGMA


def test_tone_curve_is_detected():
    assert estimate_error(capture(0.9 * load_photo(160), gamma=CAMERA_GAMMA)).gamma == CAMERA_GAMMA


def test_estimated_kernel_error_bounds_the_true_one():
    true_blur = Blur(build_streak(9), "valid")
    true_error = (true_blur.kernel / true_blur.kernel.sum() - BLUR.kernel / BLUR.kernel.sum()).norm()
    assert estimate_error(capture(0.9 * load_photo(160), true_blur)).kernel_error > true_error


@pytest.mark.parametrize("value", [0.0, 1.0])
def test_constant_image_is_unchanged(value):
    y = torch.full((1, 1, 48, 48), value)
    torch.testing.assert_close(stm.deblur(y, BLUR.kernel), y, atol=1e-3, rtol=0)


@pytest.mark.parametrize("sigma", [None, SIGMA])
def test_clipped_lights_exceed_richardson_lucy_psnr(sigma):
    x = load_scene_with_lights(20)
    y, expected = capture(x), BLUR.crop(x).clamp(max=1)
    peer = richardson_lucy(y[0, 0].numpy(), (BLUR.kernel / BLUR.kernel.sum()).numpy(), 30)
    baseline = max(compute_psnr(y, expected), compute_psnr(torch.tensor(peer)[None, None], expected))
    assert compute_psnr(stm.deblur(y, BLUR.kernel, sigma).clamp(0, 1), expected) > baseline + 6


def test_inexact_kernel_in_linear_light_exceeds_least_squares_psnr():
    x = 0.9 * load_photo(110)
    y, expected = capture(x, Blur(build_streak(10), "valid"), CAMERA_GAMMA), BLUR.crop(x)
    least_squares_psnr = compute_psnr(stm.deblur(y, BLUR.kernel, SIGMA), expected)
    assert compute_psnr(stm.deblur(y, BLUR.kernel), expected) > least_squares_psnr + 2


@pytest.mark.parametrize(("noise_channel_count", "expected_ratio"), [(3, 1), (1, 3**0.5)])
def test_stopband_sigma_is_that_of_the_brightness(noise_channel_count, expected_ratio):
    blur = Blur(gaussian_kernel(2.0), "valid")
    y = blur.A(stm.images.sample()[..., 100:260, 100:260])
    y = y + add_noise(torch.zeros_like(y[:, :noise_channel_count]), 0.01)
    assert estimate_stopband_sigma(y, blur) == pytest.approx(0.01 * expected_ratio, rel=0.15)


def test_kernel_wider_than_the_blur_exceeds_least_squares_psnr():
    x = 0.9 * load_photo(110)
    y, kernel = capture(x), Blur(gaussian_kernel(1.5)).A(BLUR.kernel[None, None])[0, 0]
    least_squares_psnr = compute_psnr(stm.deblur(y, kernel, SIGMA), BLUR.crop(x))
    assert estimate_stopband_sigma(y, Blur(kernel)) > 3 * SIGMA
    assert compute_psnr(stm.deblur(y, kernel), BLUR.crop(x)) > least_squares_psnr + 2


def test_outliers_are_replaced_and_light_trails_are_kept():
    y, noise = capture(load_photo(78)), stm.Noise(SIGMA)
    corrupted = y.clone()
    corrupted[..., 10::20, 10::20] += 0.25
    assert (replace_blur_outliers(corrupted, BLUR, noise) - y).abs().max() < 0.06
    trails = capture(load_scene_with_lights(3))
    assert torch.equal(replace_blur_outliers(trails, BLUR, noise), trails)


def test_outliers_are_replaced_in_every_tile(monkeypatch):
    y = capture(load_photo(110))
    corrupted = y.clone()
    corrupted[..., 10::19, 10::19] += 0.25
    monkeypatch.setattr(blur_outliers, "_MAX_TILE_PIXEL_COUNT", 48**2)
    assert (replace_blur_outliers(corrupted, BLUR, stm.Noise(SIGMA)) - y).abs().max() < 0.06


def test_iterate_spectrum_matches_the_noise_of_a_data_step():
    blur, rho = Blur(BLUR.kernel, "periodic"), torch.full((1, 1), 0.01)
    zeros = torch.zeros(1, 1, 256, 256)
    noise = blur.solve(add_noise(zeros, 1.0), zeros, rho)
    expected = compute_dct_powers(noise.unfold(2, 16, 8).unfold(3, 16, 8)).mean((0, 1, 2, 3))
    coefficients = torch.eye(5)[0].view(5, 1, 1)
    actual = build_iterate_spectra(measure_operator_power(blur, zeros), rho, coefficients)[0, 0, 0]
    assert torch.stack([actual.flatten(), expected.flatten()]).corrcoef()[0, 1] > 0.9


def test_iterate_spectra_raise_psnr(monkeypatch):
    x, blur = load_photo(64), Blur(BLUR.kernel, "periodic")
    y = add_noise(blur.A(x), 0.01)
    psnr = compute_psnr(stm.restore(y, blur, 0.01), x)
    monkeypatch.setattr(Schedule, "has_spectra", False)
    assert psnr > compute_psnr(stm.restore(y, blur, 0.01), x) + 0.1


def test_large_tiles_match_the_untiled_local_function(monkeypatch):
    def filter_locally(x, factors):
        sizes.append(x.numel())
        return factors * compute_local_mean(x, 3)

    x, factors, sizes = torch.rand(2, 3, 20, 30), torch.rand(2, 1, 20, 30), []
    for name, value in ("MAX_UNTILED_SAMPLE_COUNT", 0), ("MAX_TILE_SAMPLE_COUNT", 300), ("HALO", 3):
        monkeypatch.setattr(tiling, name, value)
    tiled = tiling.map_large_tiles(filter_locally, x, factors)
    assert max(sizes) < x.numel() / 2
    torch.testing.assert_close(tiled, filter_locally(x, factors))


def test_plain_wall_has_no_ripples():
    x = load_photo(78)
    x[..., :44] = 0.5
    wall = stm.deblur(add_noise(BLUR.A(x), 0.01), BLUR.kernel, 0.01)[..., 8:-8, 8:24]
    assert wall.std() < 0.00046


@pytest.mark.parametrize("name", ["valid", "periodic", "mask", "downsample"])
def test_tiled_inversion_matches_untiled_psnr(monkeypatch, name):
    x = load_photo(120)[..., :24, :]
    operator = {
        "valid": Blur(gaussian_kernel(1.0), "valid"),
        "periodic": Blur(gaussian_kernel(1.0), "periodic"),
        "mask": Mask(torch.rand(24, 120) > 0.5),
        "downsample": Downsample(2),
    }[name]
    y, expected = add_noise(operator.A(x), SIGMA), operator.crop(x)
    # Tiles assume nothing beyond the frame, whatever the boundary.
    untiled = stm.restore(y, Blur(operator.kernel, "valid") if name == "periodic" else operator, SIGMA)
    monkeypatch.setattr(large_images, "MAX_UNTILED_SAMPLE_COUNT", 0)
    monkeypatch.setattr(large_images, "HALO", 12)
    height, width = y.shape[2:]
    tiles = [[slice(0, height)], [slice(0, width // 2), slice(width // 2, width)]]
    monkeypatch.setattr(large_images, "split_into_tiles", lambda *_: tiles)
    tiled = stm.restore(y, operator, SIGMA)
    assert tiled.shape == untiled.shape and not torch.equal(tiled, untiled)
    assert compute_psnr(tiled, expected) > compute_psnr(untiled, expected) - 0.3
