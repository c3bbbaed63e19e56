"""Blind estimates on images whose structure resembles noise, and on noise that resembles structure."""

import io

import numpy as np
import pytest
import skimage.data
import torch
from PIL import Image, ImageDraw
from scipy import ndimage
from torch.nn.functional import avg_pool2d, pad

import stm
from stm.restoration.noise.photon_counts import detect_photon_counts
from stm.restoration.noise.quantisation import measure_jpeg_steps
from stm.restoration.noise.quiet_level import measure_quiet_levels
from stm.restoration.noise.sampling import sample_positions
from tests.helpers import add_correlated_noise, add_noise, compute_psnr, load_photo


def draw_print(side=96):
    canvas = Image.new("L", (side, side), 230)
    ImageDraw.Draw(canvas).text((1, 0), "Pack my box with\nfive dozen liquor jugs\n" * 5, 30, spacing=1)
    return torch.tensor(list(canvas.tobytes())).view(1, 1, side, side) / 255


def draw_code(module_size, side=96):
    modules = torch.rand(1, 1, side // module_size, side // module_size).round()
    return torch.kron(modules, torch.ones(module_size, module_size))


def compute_rms_sigma(noise, x):
    return noise.variance(x).mean().sqrt().item()


@pytest.mark.parametrize("side", [36, 96])
@pytest.mark.parametrize("module_size", [None, 2, 3])
def test_clean_print_and_codes_have_zero_noise(module_size, side):
    x = draw_print(side) if module_size is None else draw_code(module_size, side)
    assert stm.estimate_noise(x).is_silent and stm.noise_level(x).item() == 0


@pytest.mark.parametrize("module_size", [None, 1, 3])
def test_sigma_of_noisy_print_and_codes_excludes_structure(module_size):
    x = draw_print() if module_size is None else draw_code(module_size)
    assert compute_rms_sigma(stm.estimate_noise(add_noise(x, 0.02)), x) == pytest.approx(0.02, rel=0.25)


def test_constant_border_does_not_lower_sigma():
    y = pad(add_noise(load_photo(80), 0.05), (24,) * 4, value=0.5)
    assert compute_rms_sigma(stm.estimate_noise(y), y) == pytest.approx(0.05, rel=0.15)


def test_clipped_paper_does_not_bound_sigma():
    y = add_noise(draw_print() + 25 / 255, 0.08).clamp(0, 1)[:, :, None]
    assert measure_quiet_levels(y, None, sample_positions((1, 81, 81), 512, y.device), 16)[0, 0, 0] > 0.08


def test_highlight_does_not_change_sigma():
    x = load_photo(128).clone()
    x[..., 10:30, 90:110] = 1000
    noise = stm.estimate_noise(add_noise(x, 0.05))
    assert compute_rms_sigma(noise, x[..., 40:, :]) == pytest.approx(0.05, rel=0.15)


def test_inpainting_assumes_no_noise_in_clean_depth_map():
    x = (1500 + 7 * torch.arange(128.0) + 4 * torch.arange(96.0)[:, None])[None, None]
    x[..., 30:70, 40:90] -= 600
    mask = torch.ones_like(x)
    mask[..., 30:70, 32:40] = 0
    assert stm.estimate_noise(x * mask, stm.operators.Mask(mask)).is_silent


@pytest.mark.parametrize("photon_count", [0.1, 0.5, 4])
@pytest.mark.parametrize("offset", [0, 100])
def test_photon_counts_give_exact_gain_and_offset(photon_count, offset):
    x = load_photo(96)
    noise = stm.estimate_noise(offset + 3 * torch.poisson(photon_count * x / x.mean()))
    assert (noise.sigma.item(), noise.gain.item(), noise.offset.item()) == (0, 3, offset)
    assert noise.spectrum is None and not noise.is_clipped


def test_other_integer_images_are_not_detected_as_counts():
    photo = 255 * load_photo(96)
    images = [photo, 0.05 * photo, add_noise(photo, 10), draw_code(1), 3 * draw_print()]
    images.append(add_correlated_noise(torch.full_like(photo, 100), 10, 1.0))
    volumes = torch.stack(images).round()
    assert not detect_photon_counts(volumes, None, sample_positions((1, 95, 95), 8192, volumes.device)).any()


def test_noise_is_detected_on_background_without_light():
    rate = 30 * torch.kron((torch.rand(1, 1, 16, 16) < 0.3).float(), torch.ones(6, 6))
    rate = torch.tensor(ndimage.gaussian_filter(rate.numpy(), 0.8, axes=(2, 3)))
    counts = torch.poisson(rate)
    y = (counts + 0.5 * counts.sqrt() * torch.randn_like(rate)).relu()
    assert compute_rms_sigma(stm.estimate_noise(y), rate) == pytest.approx((y - rate).std().item(), rel=0.3)


def test_texture_without_smooth_regions_is_mostly_preserved():
    x = torch.tensor(skimage.data.grass()[:192, :192] / 255).float()[None, None]
    x = avg_pool2d(x, 2)
    assert compute_psnr(stm.denoise(x), x) > 40


def test_stars_do_not_set_the_gain():
    points = (torch.rand(1, 1, 128, 128) < 0.003) * 20_000 * torch.rand(1, 1, 128, 128)
    x = 100 + torch.tensor(ndimage.gaussian_filter(points.numpy(), 0.7, axes=(2, 3)))
    noise = stm.estimate_noise(add_noise(torch.poisson(x), 2))
    ratios = noise.variance(x) / (x + 4)
    assert ratios.median().sqrt().item() == pytest.approx(1, abs=0.25) and ratios.max() < 3


def test_negative_has_negative_gain():
    counts = 10 + 60 * load_photo(128)
    noise = stm.estimate_noise(100 - torch.poisson(counts))
    assert noise.gain < 0
    assert (noise.variance(100 - counts) / counts).log().abs().mean() < 0.2


def test_correlated_speckle_is_estimated_as_noise():
    x = 0.2 + torch.kron(torch.rand(1, 1, 4, 4), torch.ones(32, 32))
    fields = add_correlated_noise(torch.zeros(1, 8, 128, 128), 1, 0.9)
    amplitude = fields.square().mean(1, keepdim=True).sqrt()
    y = x * amplitude / amplitude.mean()
    assert compute_rms_sigma(stm.estimate_noise(y), x) == pytest.approx((y - x).std().item(), rel=0.25)


def test_graphic_with_few_levels_is_not_a_jpeg():
    board = torch.tensor(skimage.data.checkerboard())[None, None] / 255
    assert stm.estimate_noise(board).quantisation == 0


def draw_contours(period, side=96):
    """Antialiased lines about 2 pixels wide and `period` apart, which leave no patch blank."""
    field = ndimage.gaussian_filter(torch.randn(3 * side, 3 * side).numpy(), 30, mode="wrap")
    field = torch.tensor(field)[None, None]
    slope = torch.hypot(*torch.gradient(field, dim=(2, 3)))
    phase = field / (3 * period * slope.mean())
    is_line = (phase - phase.round()).abs() < slope / (period * slope.mean())
    return 0.15 + 0.7 * avg_pool2d(is_line.float(), 3)


@pytest.mark.parametrize("sigma", [0.02, 0.05])
def test_dense_line_art_does_not_inflate_sigma(sigma):
    x = draw_contours(period=6)
    assert compute_rms_sigma(stm.estimate_noise(add_noise(x, sigma)), x) == pytest.approx(sigma, rel=0.25)


def test_clean_phantom_is_preserved():
    x = torch.tensor(skimage.data.shepp_logan_phantom()).float()[None, None]
    assert compute_rms_sigma(stm.estimate_noise(x), x) < 1 / 255


def test_noisy_bar_code_is_not_a_jpeg():
    bars = 0.1 + 0.8 * torch.rand(20, 1, 1, 38).round().repeat_interleave(2, 3).expand(-1, -1, 76, -1)
    y = (255 * add_noise(pad(bars, (10,) * 4, value=0.9), 2 / 255)).round() / 255
    assert not measure_jpeg_steps(y).any()


def test_edges_among_flat_blocks_are_not_photon_counts():
    """A sixth of the blocks have a strong detail, so that the mean of the bounded dispersion is one."""
    blocks = torch.full((2, 2, 48, 48), 100.0)
    blocks[0, 0] += 100 * (torch.rand(48, 48) < 1 / 6)
    y = blocks.permute(2, 0, 3, 1).reshape(1, 1, 1, 96, 96)
    y[..., 0, :] = torch.arange(96) % 2  # Sets the grey step and the lowest value.
    assert not detect_photon_counts(y, None, sample_positions((1, 95, 95), 8192, y.device)).any()


def test_code_whose_variance_equals_its_mean_is_not_photon_counts():
    y = 2 + 4 * draw_code(1, 128)  # The mean and the variance are both 4.
    y[..., 5::31, 7::11] = 1  # Impulses make the grey step 1.
    noise = stm.estimate_noise(y)
    assert compute_rms_sigma(noise, y) < 0.2


def test_weak_shot_noise_in_blurred_image_has_gain():
    points = (torch.rand(1, 1, 128, 128) < 0.002).float()
    x = 200 + 1e6 * torch.tensor(ndimage.gaussian_filter(points.numpy(), 4, axes=(2, 3)))
    noise = stm.estimate_noise(add_noise(torch.poisson(x), 10))
    assert (noise.variance(x) / (x + 100)).log().abs().mean() < 0.25


def compress_to_jpeg(x, quality):
    file = io.BytesIO()
    Image.fromarray((255 * x[0].clamp(0, 1)).round().byte().permute(1, 2, 0).numpy()).save(
        file, "JPEG", quality=quality
    )
    with Image.open(file) as image:
        return torch.tensor(np.array(image)).permute(2, 0, 1)[None] / 255, image.quantization[0]


@pytest.mark.parametrize("top, left", [(0, 0), (3, 5), (7, 0), (1, 1)])
def test_cropped_jpeg_keeps_its_step(top, left):
    y, table = compress_to_jpeg(load_photo(160, colour=True), 75)
    expected = np.mean([table[i] for i in (1, 2, 8, 9, 10, 16, 17)])
    actual = 255 * measure_jpeg_steps(y[..., top : top + 144, left : left + 144]).item()
    assert actual == pytest.approx(expected, rel=0.1)


def test_demosaiced_noise_is_not_read_as_texture():
    """Green sites are interpolated by a wide kernel, and keep more noise than the other sites."""
    x = ndimage.gaussian_filter(load_photo(160)[0, 0].numpy(), 2)
    is_green = np.add.outer(np.arange(160), np.arange(160)) % 2 == 0
    frequencies = np.abs(np.fft.fftfreq(160))
    response = (1 + (np.add.outer(frequencies, frequencies) / 0.35) ** 8) ** -0.5
    noise = np.fft.ifft2(
        np.fft.fft2(np.random.default_rng(0).normal(size=x.shape) * is_green) * response
    ).real
    noise *= np.where(is_green, 1.3, 1)
    x, noise = (torch.tensor(t).float()[None, None] for t in (0.3 * x, 0.06 * noise / noise.std()))
    assert compute_psnr(stm.denoise(x + noise), x) > compute_psnr(x + noise, x) + 12
