import pytest
import torch

import stm
from stm.operators import Identity, Mask
from stm.restoration import Measurement, Restorer
from stm.restoration.noise.simulation import simulate_noisy_images
from stm.restoration.noise.spectra import build_grain_spectrum
from stm.restoration.uncertainty import estimate_posterior_std
from tests.helpers import add_noise, load_photo


def test_std_matches_dense_gaussian_posterior():
    """The prior is a Gaussian Markov random field, and σ differs between the halves of the image."""
    side = 24
    differences, identity = torch.eye(side).double().diff(dim=0), torch.eye(side).double()
    laplacian = differences.T @ differences
    sigma = torch.where(torch.arange(side) < side // 2, 0.3, 1.2).double().expand(side, side)
    precision = (
        torch.kron(laplacian, identity) + torch.kron(identity, laplacian) + sigma.flatten().pow(-2).diag()
    )
    covariance = precision.inverse()

    def compute_posterior_mean(measurement):
        return (covariance @ (measurement.y / sigma**2).flatten()).view_as(measurement.y)

    measurement = Measurement.of(
        torch.randn(1, 1, side, side).double(), Identity(), stm.Noise(1, profile=sigma)
    )
    actual = estimate_posterior_std(compute_posterior_mean, measurement)[0, 0]
    expected = covariance.diag().sqrt().view(side, side)
    for actual_half, expected_half in zip(actual.chunk(2, 1), expected.chunk(2, 1), strict=True):
        assert 0.8 < expected_half.norm() / actual_half.norm() < 1.25


@pytest.mark.parametrize(
    "noise",
    [stm.Noise(25 / 255), stm.Noise(0.01, 0.02), stm.Noise(0.06, spectrum=build_grain_spectrum(0.8))],
    ids=["white", "shot", "correlated"],
)
def test_std_is_calibrated_in_each_fifth(noise):
    x = load_photo(128)
    denoised, std = stm.denoise(simulate_noisy_images(x, noise), noise, return_std=True)
    order = std.flatten().argsort()
    errors, variances = (t.flatten()[order].square().tensor_split(5) for t in (denoised - x, std))
    ratios = [
        (error.mean() / variance.mean()).sqrt() for error, variance in zip(errors, variances, strict=True)
    ]
    assert min(ratios) > 0.8 and max(ratios) < 1.25
    assert variances[-1].mean() > 3 * variances[0].mean()


@pytest.mark.parametrize("shape", [(1, 3, 12, 12), (2, 1, 2, 12, 12)])
def test_return_std_keeps_the_result_and_follows_the_units(shape):
    y = add_noise(torch.zeros(shape), 0.1)
    x, std = stm.denoise(y, 0.1, return_std=True)
    assert torch.equal(x, stm.denoise(y, 0.1))
    assert std.shape == y.shape and std.dtype == y.dtype and std.min() > 0 and std.max() < 0.1
    torch.testing.assert_close(
        stm.denoise(1e3 * y + 50, 100.0, return_std=True)[1], 1e3 * std, rtol=0.01, atol=0
    )


def test_module_returns_differentiable_result_and_constant_std():
    y = add_noise(load_photo(16), 0.1).requires_grad_()
    x, std = stm.Denoiser()(y, 0.1, return_std=True)
    assert x.requires_grad and not std.requires_grad
    torch.testing.assert_close(std, stm.denoise(y, 0.1, return_std=True)[1], rtol=0.01, atol=0)


def test_std_is_zero_where_pixels_are_returned_unchanged():
    y = add_noise(load_photo(24), 0.1)
    assert not stm.denoise(y, 0.0, return_std=True)[1].any()
    y[..., :6, :] = -9999
    std = stm.denoise(y, 0.1, return_std=True)[1]
    assert not std[..., :6, :].any() and std[..., 6:, :].min() > 0


def test_std_needs_a_posterior_mean_and_denoising():
    y, restorer = torch.rand(1, 1, 8, 8), Restorer.from_method()
    for method in ("map", "tv"):
        with pytest.raises(ValueError, match=f"method '{method}' has no posterior deviation"):
            stm.denoise(y, 0.1, method=method, return_std=True)
    with pytest.raises(ValueError, match="needs the Identity operator"):
        restorer.estimate_std(restorer.measure(y, Mask(y > 0.5), 0.1))


def test_replaced_outliers_have_a_larger_std():
    y = add_noise(load_photo(32), 0.02)
    y[..., 16, 16] = 5
    std = stm.denoise(y, stm.Noise(0.02, outliers=0.001), return_std=True)[1][0, 0]
    assert std[16, 16] > 1.1 * std[16, 15:18:2].max()


def test_std_in_flat_regions_is_not_negligible_beside_sigma():
    measurement = Measurement.of(torch.randn(1, 1, 16, 16), Identity(), 2.0)
    std = estimate_posterior_std(lambda measurement: 0 * measurement.y, measurement)
    assert std.min() > 0.1 and std.max() < 0.3
