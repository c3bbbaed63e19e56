import math

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from scipy import ndimage

import stm
from stm.images.jpeg import apply_jpeg_compression
from stm.restoration.denoisers import two_scales
from stm.restoration.noise import prediction
from stm.restoration.noise.outliers import replace_outliers
from stm.restoration.noise.simulation import simulate_noisy_images
from stm.restoration.noise.spectra import build_grain_spectrum, resample_spectrum
from stm.restoration.noise.spectrum_correction import correct_spectra
from stm.restoration.noise.stabilising import stabilise_variance
from tests.helpers import add_correlated_noise, add_noise, compute_psnr, load_photo


@given(st.floats(0.3, 300), st.floats(0.5, 20), st.floats(0, 3))
def test_inverse_of_stabilised_mean_is_unbiased(photons, gain, read_noise):
    counts = torch.poisson(torch.full((1, 1, 500, 500), photons, dtype=torch.float64))
    y = 100 + gain * (counts + read_noise * torch.randn_like(counts))
    t, invert = stabilise_variance(y, stm.Noise(read_noise * gain, gain, 100))
    assert (invert(t.mean((2, 3), True)).item() - 100) / gain == pytest.approx(photons, rel=0.01, abs=0.02)
    assert photons < 4 or t.std().item() == pytest.approx(1, abs=0.07)


def test_denoise_preserves_mean_at_low_photon_counts():
    x = 3 * load_photo(128)
    assert stm.denoise(torch.poisson(x)).mean().item() == pytest.approx(x.mean().item(), rel=0.02)


def test_denoise_corrects_clipping_bias_in_dark_regions():
    x = torch.full((1, 1, 96, 96), 0.03)
    x[..., 48:] = 0.6
    y = add_noise(x, 0.1).clamp(0, 1)
    assert y[..., :40].mean() > 0.05
    assert stm.denoise(y)[..., :40].mean().item() == pytest.approx(0.03, abs=0.01)


def test_estimated_shot_noise_outperforms_fixed_sigma():
    x = 100 + 400 * load_photo(160) ** 2
    y = 100 + 4 * torch.poisson((x - 100) / 4)
    noise = stm.estimate_noise(y)
    assert (noise.variance(x) / (4 * (x - 100))).median().item() == pytest.approx(1, abs=0.15)
    assert noise.spectrum is None and "\n" not in str(noise)
    assert (
        compute_psnr(stm.denoise(y), x)
        > max(compute_psnr(stm.denoise(y, sigma), x) for sigma in (20, 25, 30)) + 0.1
    )


@pytest.mark.parametrize("colour", [False, True])
def test_estimated_correlated_noise_outperforms_fixed_sigma(colour):
    x = load_photo(160, colour)
    y = add_correlated_noise(x, 0.06, 1.0)
    assert stm.estimate_noise(y).sigma.mean().item() == pytest.approx(0.06, rel=0.2)
    assert compute_psnr(stm.denoise(y), x) > max(
        compute_psnr(stm.denoise(y, sigma), x) for sigma in (0.06, 0.12, 0.18)
    )


@pytest.mark.parametrize("quality", ["default", "best"])
def test_denoise_uses_direction_of_spectrum(quality):
    x, horizontal_spectrum = load_photo(48), torch.exp(-((torch.arange(16) / 3) ** 2)).expand(16, 16)
    y = simulate_noisy_images(x, stm.Noise(0.1, spectrum=horizontal_spectrum))
    default_psnr, actual_psnr, transposed_psnr = (
        compute_psnr(stm.denoise(y, stm.Noise(0.1, spectrum=spectrum), quality=q), x)
        for spectrum, q in (
            (horizontal_spectrum, "default"),
            (horizontal_spectrum, quality),
            (horizontal_spectrum.T, quality),
        )
    )
    assert actual_psnr >= default_psnr and actual_psnr > transposed_psnr + 3


def test_camera_correction_raises_correlated_luma_noise(monkeypatch):
    x = load_photo(160, colour=True)
    y = (
        x
        + add_correlated_noise(torch.zeros(1, 1, 160, 160), 0.05, 1.0)
        + add_correlated_noise(torch.zeros_like(x), 0.01, 1.0)
    )
    corrected = stm.estimate_noise(y)
    monkeypatch.setattr(prediction, "correct_spectra", lambda powers, *_: powers)
    assert 1.2 < corrected.white_sigma(y) / stm.estimate_noise(y).white_sigma(y) < 3


def test_spectrum_correction_depends_on_correlation_and_slope():
    white, grain = (
        torch.ones(1, 1, 16, 16),
        resample_spectrum(build_grain_spectrum(1.0), (16, 16))[None, None],
    )
    spectra, slopes = torch.cat([white, grain, grain]), torch.tensor([1.0, 0, 100])
    unchanged, additive, speckle = correct_spectra(spectra, slopes, torch.zeros(3, dtype=bool))[:, 0]
    assert torch.equal(unchanged, white[0, 0])
    assert additive[0, 1] > 1.5 * grain[0, 0, 0, 1] and additive[-1, -1] < 1e-3 * grain.mean()
    assert speckle[0, 1] < 1.05 * grain[0, 0, 0, 1] and speckle[-1, -1] > 0.05 * grain.mean()


@pytest.mark.parametrize("shape", [(96, 96), (95, 77)])
def test_half_resolution_pass_lowers_the_error_of_coarse_grain(monkeypatch, shape):
    x, noise = load_photo(96)[..., : shape[0], : shape[1]], stm.Noise(0.1, spectrum=build_grain_spectrum(1.2))
    y = simulate_noisy_images(x, noise)
    psnr = compute_psnr(stm.denoise(y, noise), x)
    monkeypatch.setattr(two_scales, "_COARSE_WEIGHT", 0)
    assert psnr > compute_psnr(stm.denoise(y, noise), x) + 0.02


def test_unrelated_channels_are_estimated_separately():
    stains = [load_photo(96, top=top) for top in (0, 150, 300)]
    y = torch.cat([add_correlated_noise(stain, 0.05, 0.8) for stain in stains], 1)
    combined, separate = stm.estimate_noise(y), [stm.estimate_noise(channel) for channel in y.split(1, 1)]
    assert combined.chroma is None
    torch.testing.assert_close(combined.sigma, torch.cat([noise.sigma for noise in separate]))


def test_weak_noise_is_ignored_with_downsample_operator():
    x, downsample = load_photo(128), stm.operators.Downsample(2)
    assert not stm.estimate_noise(x).is_silent and stm.estimate_noise(x, downsample).is_silent
    assert not stm.estimate_noise(add_noise(x, 0.04), downsample).is_silent


def test_quantisation_step_sets_minimum_noise_level():
    x = load_photo(96)
    y = apply_jpeg_compression(x, 15)
    assert compute_psnr(stm.denoise(y, stm.Noise(1e-4, quantisation=45 / 255)), x) > compute_psnr(y, x) + 0.3


@pytest.mark.parametrize("colour", [False, True])
@pytest.mark.parametrize("sigma", [0.04, 0.15])
def test_blind_denoising_of_white_noise_matches_known_sigma(colour, sigma):
    x = load_photo(160, colour)
    y = add_noise(x, sigma)
    assert compute_psnr(stm.denoise(y), x) > compute_psnr(stm.denoise(y, sigma), x) - 0.05


def test_sigma_is_estimated_per_channel():
    x = torch.cat([load_photo(96, top=top) for top in (0, 150, 300)], 1)
    sigmas = torch.tensor([0.2, 0.02, 0.06])
    y = add_noise(x, sigmas[:, None, None])
    torch.testing.assert_close(stm.estimate_noise(y).sigma.float(), sigmas, rtol=0.15, atol=0)
    for denoised, observed, clean, sigma in zip(
        *(t.split(1, 1) for t in (stm.denoise(y), y, x)), sigmas, strict=True
    ):
        assert compute_psnr(denoised, clean) > compute_psnr(stm.denoise(observed, sigma), clean) - 0.15


def test_dead_and_hot_pixels_are_replaced():
    x = 0.2 + 0.6 * load_photo(96)
    y, uniform = add_noise(x, 0.02), torch.rand_like(x)
    corrupted = y.where(uniform > 0.02, (uniform > 0.01).float())
    assert stm.estimate_noise(corrupted).outliers == pytest.approx(0.02, rel=0.25)
    assert compute_psnr(stm.denoise(corrupted), x) > compute_psnr(stm.denoise(y), x) - 1.5


def test_outlier_threshold_depends_on_local_brightness():
    x = torch.full((1, 1, 96, 96), 0.5)
    x[..., 64:] = 2000
    y = torch.poisson(x)
    y[..., 20, 20] = 110  # Within the noise of the bright region, but an outlier in the dark one.
    repaired = replace_outliers(y, stm.Noise(gain=1, outliers=0.001))
    assert (repaired != y).nonzero()[:, 2:].tolist() == [[20, 20]]


def test_point_sources_are_not_replaced_as_outliers():
    points = (torch.rand(1, 1, 96, 96) < 0.003).float()
    x = 100 + 5000 * torch.tensor(ndimage.gaussian_filter(points.numpy(), (0, 0, 1, 1)))
    assert stm.denoise(torch.poisson(x))[points > 0].mean() > 0.95 * x[points > 0].mean()


@pytest.mark.parametrize("sigma", [0.1, None])
@pytest.mark.parametrize("fault", ["hot pixel", "border"])
def test_extreme_value_does_not_affect_other_pixels(fault, sigma):
    x = load_photo(96)
    y, inner = add_noise(x, 0.1), (..., slice(12, None), slice(12, None))
    corrupted = y.clone()
    if fault == "border":
        corrupted[..., :6, :] = corrupted[..., :6] = -9999
    else:
        corrupted[..., 3, 3] = 1500
    denoised = stm.denoise(corrupted, sigma)
    assert (
        compute_psnr(denoised[inner], x[inner]) > compute_psnr(stm.denoise(y, sigma)[inner], x[inner]) - 0.1
    )
    assert fault != "border" or (denoised[..., :6, :] == -9999).all()


def test_noisy_jpeg_is_detected_and_denoised():
    x = load_photo(160, colour=True)
    y = apply_jpeg_compression(add_noise(x, 0.04), 75)
    assert stm.estimate_noise(y).quantisation * 255 == pytest.approx(6.3, abs=1.5)  # From libjpeg's table.
    assert compute_psnr(stm.denoise(y), x) > compute_psnr(y, x) + 2


@pytest.mark.parametrize("colour", [False, True])
def test_denoise_preserves_clean_photograph(colour):
    x = load_photo(200, colour)
    assert compute_psnr(stm.denoise(x), x) > 41


@given(st.integers(1, 4), st.integers(1, 70), st.integers(1, 70), st.floats(-1e4, 1e4))
def test_constant_image_has_zero_noise(channels, height, width, value):
    y = torch.full((1, channels, height, width), value)
    assert stm.estimate_noise(y).is_silent and torch.equal(stm.denoise(y), y)


def test_texture_of_tiny_image_is_not_estimated_as_noise():
    x = load_photo(32, top=350, left=150)
    assert torch.equal(stm.denoise(x[..., :9, :14]), x[..., :9, :14])
    assert torch.equal(stm.upscale(x, 2), stm.upscale(x, 2, 0.0))


def test_estimate_noise_returns_one_noise_per_image():
    y = torch.cat([add_noise(load_photo(64), 0.1), add_correlated_noise(load_photo(64), 0.05, 1.0)])
    noises = stm.estimate_noise(y)
    assert [noise.spectrum is None for noise in noises] == [True, False]
    torch.testing.assert_close(
        stm.denoise(y, noises), torch.cat([stm.denoise(image) for image in y.split(1)])
    )


def test_simulated_noise_follows_direction_of_spectrum():
    horizontal_spectrum = torch.exp(-((torch.arange(16) / 4) ** 2)).expand(16, 16)
    error = simulate_noisy_images(torch.zeros(1, 1, 200, 301), stm.Noise(2.0, spectrum=horizontal_spectrum))
    assert error.std().item() == pytest.approx(2, rel=0.03)
    assert error.diff(dim=3).std() < 0.5 * error.diff(dim=2).std()


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"sigma": -1}, "sigma must be finite and not negative, got -1"),
        ({"gain": math.nan}, "gain must be finite.*got nan"),
        ({"sigma": "3"}, "must be numbers"),
        ({"sigma": [1, 2], "gain": [1, 2, 3]}, r"different numbers of channels: \[2, 3, 1\]"),
        ({"sigma": [1, 2]}, "for 2 channels"),
        ({"spectrum": torch.zeros(4, 4)}, r"zero everywhere.*channels \[0\]"),
        ({"spectrum": torch.ones(4)}, r"\(n, n\)"),
        ({"chroma": torch.ones(2, 4, 4)}, r"needs one spectrum.*got chroma \(2, 4, 4\) and spectrum None"),
        ({"outliers": 0.7}, "outliers must be a fraction.*got 0.7"),
        ({"clipping": (1, 0)}, "lower to a higher"),
        ({"quantisation": -2}, "not negative"),
    ],
)
def test_invalid_noise_error_names_parameter(options, message):
    with pytest.raises((ValueError, TypeError), match=message):
        stm.denoise(load_photo(8), stm.Noise(**options))
