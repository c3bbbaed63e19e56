"""Photon counts, volumes, large holes and wide images."""

import numpy as np
import pytest
import torch
from scipy import ndimage
from skimage.restoration import inpaint_biharmonic, richardson_lucy

import stm
from stm.operators import Blur, Downsample, downsample, gaussian_kernel
from stm.restoration.noise.spectra import build_grain_spectrum
from tests.helpers import add_correlated_noise, add_noise, compute_psnr, load_photo


@pytest.mark.parametrize("shape", [(96, 96), (16, 32, 32)])
def test_poisson_deconvolution_exceeds_richardson_lucy_psnr(shape):
    field = ndimage.gaussian_filter(np.random.default_rng(0).normal(size=shape), 2.5)
    x = torch.tensor(2 + 200.0 * (field > field.std()), dtype=torch.float32)[None, None]  # bright blobs
    kernel = gaussian_kernel(1.5, len(shape)).float()
    y, interior = torch.poisson(Blur(kernel).A(x)), (..., *[slice(5, -5)] * len(shape))
    actual = stm.deblur(y, kernel)
    baselines = (richardson_lucy(y[0, 0].numpy(), kernel.numpy(), n, clip=False) for n in (5, 10, 20, 40))
    assert compute_psnr(actual[interior], x[interior]) > max(
        compute_psnr(torch.tensor(r)[None, None][interior], x[interior]) for r in baselines
    )
    assert actual.min() >= 0 and actual.sum() / x.sum() == pytest.approx(1, abs=0.03)


def test_poisson_data_term_improves_psnr_of_point_sources():
    x = ndimage.gaussian_filter((np.random.default_rng(0).random((96, 96)) < 0.003).astype("float32"), 0.7)
    x, kernel = torch.tensor(10 + 3000 * x / x.max())[None, None], gaussian_kernel(2.0)
    y = torch.poisson(Blur(kernel).A(x))
    assert (
        compute_psnr(stm.deblur(y, kernel), x) > compute_psnr(stm.deblur(y, kernel, y.mean().sqrt()), x) + 2
    )


def test_poisson_deconvolution_is_equivariant_to_gain_and_offset():
    kernel = gaussian_kernel(1.5).float()
    y = torch.poisson(Blur(kernel).A(1 + 100 * (load_photo(32) > 0.6).float()))
    shifted = stm.deblur(500 + 3 * y, kernel, stm.Noise(gain=3, offset=500))
    torch.testing.assert_close(
        (shifted - 500) / 3, stm.deblur(y, kernel, stm.Noise(gain=1)), atol=0.5, rtol=0
    )


def denoise_each_slice(y, sigma):
    return stm.denoise(y[0].transpose(0, 1), sigma).transpose(0, 1)[None]


def test_unrelated_slices_match_per_slice_psnr():
    x = torch.stack([load_photo(48, top=40 * i) for i in range(9)], 2)
    y = add_noise(x, 0.08)
    assert compute_psnr(stm.denoise(y, 0.08), x) > compute_psnr(denoise_each_slice(y, 0.08), x) - 0.15


def test_cross_slice_denoising_improves_psnr_and_preserves_single_slice_event():
    x = load_photo(48)[:, :, None].repeat(1, 1, 9, 1, 1)
    x[:, :, 4, 20:28, 20:28] += 0.3
    y = add_noise(x, 0.08)
    actual = stm.denoise(y, 0.08)
    assert compute_psnr(actual, x) > compute_psnr(denoise_each_slice(y, 0.08), x) + 1
    event_amplitudes = (actual - load_photo(48)[:, :, None])[0, 0, :, 21:27, 21:27].mean((1, 2))
    assert event_amplitudes[4] > 0.26 and event_amplitudes[[3, 5]].abs().max() < 0.03


def test_cross_slice_denoising_improves_psnr_under_correlated_noise():
    x, noise = (
        load_photo(40)[:, :, None].repeat(1, 1, 9, 1, 1),
        stm.Noise(0.08, spectrum=build_grain_spectrum(1.5)),
    )
    y = add_correlated_noise(x, 0.08, 1.5)
    assert compute_psnr(stm.denoise(y, noise), x) > compute_psnr(denoise_each_slice(y, noise), x) + 1.2


def test_inpainting_large_hole_continues_gradient_and_edges():
    steps, mask = torch.linspace(0, 0.3, 128), torch.ones(128, 128, dtype=torch.bool)
    x = (0.2 + steps + steps[:, None])[None, None]
    mask[44:84, 44:84] = False
    assert (stm.inpaint(x * mask, mask) - x).abs().max() < 0.015
    x[..., 58:70] += 0.3
    baseline = torch.tensor(inpaint_biharmonic((x * mask)[0, 0].numpy(), ~mask.numpy()))[None, None]
    assert compute_psnr(stm.inpaint(x * mask, mask), x) > compute_psnr(baseline, x) + 1


@pytest.mark.parametrize(
    "operator", [Downsample(2), Downsample(3, "stride", 2.0), Downsample(2, "fourier", 0.5)]
)
def test_windowed_data_step_of_wide_image_solves_normal_equations(monkeypatch, operator):
    z = torch.rand(1, 1, 6, 700 * operator.scale, dtype=torch.float64)
    y, rho, lengths = operator.A(torch.rand_like(z)), torch.tensor(1e-3).double().view(1, 1, 1, 1), []
    eigh = torch.linalg.eigh
    monkeypatch.setattr(torch.linalg, "eigh", lambda gram: lengths.append(len(gram)) or eigh(gram))
    downsample._get_gram_eigenpairs.cache_clear()
    x = operator.solve(y, z, rho)
    gradient = operator.A_adjoint(operator.A(x) - y) + rho * (x - z)
    assert max(lengths) < 700 and gradient.norm() < 0.02 * operator.A_adjoint(operator.A(z) - y).norm()
