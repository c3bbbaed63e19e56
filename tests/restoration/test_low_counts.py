"""Denoising at low photon counts keeps the mean brightness and leaves no black specks."""

import numpy as np
import pytest
import torch
from scipy import ndimage, stats

import stm
from stm.operators import Blur, gaussian_kernel
from stm.restoration.noise.flux import restore_flux
from stm.restoration.noise.simulation import simulate_noisy_images
from stm.restoration.noise.specks import suppress_dark_specks
from stm.restoration.noise.stabilising import Stabiliser
from stm.restoration.solvers import poisson
from stm.restoration.solvers.poisson import _compute_photon_calibration
from tests.helpers import add_noise

COUNTS = stm.Noise(gain=1)


@pytest.mark.parametrize("method", ["epll", "map"])
@pytest.mark.parametrize("rate", [0.1, 1.0])
def test_flat_field_keeps_its_mean(rate, method):
    y = torch.poisson(torch.full((1, 1, 64, 64) if method == "epll" else (1, 1, 24, 24), rate))
    x = stm.denoise(y, COUNTS, method=method)
    assert x.mean() / y.mean() == pytest.approx(1, abs=0.02)
    assert x.std() < 0.2 * y.std()


@pytest.mark.parametrize("gain", [3.0, -3.0])
def test_dim_and_bright_regions_each_keep_their_mean(gain):
    rates = torch.tensor([0.25, 1.0]).repeat_interleave(128).expand(1, 1, 96, -1)
    counts = torch.poisson(rates)
    x = (stm.denoise(100 + gain * counts, stm.Noise(gain=gain, offset=100)) - 100) / gain
    for result, expected in zip(x.chunk(2, -1), counts.chunk(2, -1), strict=True):
        assert result.mean() / expected.mean() == pytest.approx(1, abs=0.02)


def test_each_slice_and_channel_of_a_volume_keeps_its_mean():
    rates = torch.tensor([[0.2, 0.6], [1.0, 0.1]]).view(1, 2, 2, 1, 1).expand(-1, -1, -1, 48, 48)
    y = torch.poisson(rates)
    torch.testing.assert_close(stm.denoise(y, COUNTS).mean((3, 4)), y.mean((3, 4)), rtol=0.02, atol=0)


def test_clipped_read_noise_does_not_count_as_light():
    noise = stm.Noise(0.5, 1, clipping=(0, np.inf))
    y = simulate_noisy_images(torch.full((1, 1, 128, 128), 0.25), noise)
    assert y.mean() > 0.38
    assert stm.denoise(y, noise).mean() == pytest.approx(0.25, abs=0.03)


def test_clipping_bias_matches_scipy():
    sigma, rates, counts = 0.5, np.array([0.1, 0.5, 2.0]), np.arange(30)
    rectified_means = counts * stats.norm.cdf(counts / sigma) + sigma * stats.norm.pdf(counts / sigma)
    expected = torch.tensor(stats.poisson.pmf(counts, rates[:, None]) @ rectified_means).view(1, 1, -1)
    x = torch.tensor(rates).view(1, 1, -1)
    stabiliser = Stabiliser.from_noises([stm.Noise(sigma, 1, clipping=(0, np.inf))])
    torch.testing.assert_close(stabiliser.add_clipping_bias(x), expected, rtol=0, atol=0.005)
    torch.testing.assert_close(stabiliser.remove_clipping_bias(expected), x, rtol=0, atol=0.005)


def test_flux_of_bright_and_gaussian_channels_is_not_changed():
    x = torch.tensor([500.0, 0.1]).view(1, 2, 1, 1).expand(-1, -1, 16, 16)
    assert torch.equal(restore_flux(x, 2 * x, [stm.Noise([0, 1], [1, 0])]), x)


def test_pixels_below_the_offset_leave_no_specks():
    y = 70 + 6 * torch.poisson(torch.full((1, 1, 64, 64), 6.0))
    y[..., 4::16, 4::16] = 58
    x = stm.denoise(y, stm.Noise(gain=6, offset=70))[0, 0].numpy()
    assert (ndimage.median_filter(x, 5) - x).max() < 15


def test_speck_suppression_is_the_same_without_selecting_pixels(monkeypatch):
    stabilised = 3 + 2 * torch.randn(1, 1, 16, 16)
    expected = suppress_dark_specks(stabilised, [COUNTS])
    monkeypatch.setattr("stm.restoration.noise.specks.can_read_without_sync", lambda _: False)
    assert not torch.equal(expected, stabilised)
    torch.testing.assert_close(suppress_dark_specks(stabilised, [COUNTS]), expected)


def test_speck_suppression_keeps_dark_lines_and_dots_on_a_bright_background():
    stabilised = torch.tensor([4.0, 12.0]).view(2, 1, 1, 1).repeat(1, 1, 9, 9)
    stabilised[0, :, 4] = stabilised[1, :, 4, 4] = -2
    assert torch.equal(suppress_dark_specks(stabilised, [COUNTS] * 2), stabilised)


def test_dark_level_without_gain_is_near_the_background():
    dark_level = _compute_photon_calibration(10 + torch.randn(1, 1, 64, 64), stm.Noise(1.0))[2]
    assert 9 < dark_level.item() < 10


def test_sparse_beads_without_a_gain_converge_with_reduced_read_noise(monkeypatch):
    x = Blur(gaussian_kernel(0.8)).A(5e3 * (torch.rand(1, 1, 96, 96) < 0.001).float()).relu() + 3
    kernel = gaussian_kernel(1.5)
    y = add_noise(Blur(kernel).A(x), 1.0)
    error = (stm.deblur(y, kernel) - x).norm()
    monkeypatch.setattr(poisson, "_SPARSE_READ_NOISE", poisson._MAX_READ_NOISE)
    assert error < 0.8 * (stm.deblur(y, kernel) - x).norm()
