import copy

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from scipy import optimize, stats
from skimage.restoration import denoise_tv_chambolle

import stm
from stm import kernels
from stm.numerics.patch_grids import PatchGrid
from stm.priors.stage_tuning import compute_noise_polynomial
from stm.restoration import progress, tiling
from stm.restoration.denoisers.eigenbases import TruncatedComponents
from stm.restoration.denoisers.published import PublishedEPLL
from stm.restoration.denoisers.ungated import UngatedDenoiser
from stm.restoration.denoisers.ungated_stage import StageSettings, UngatedStage
from tests.helpers import (
    add_noise,
    compute_psnr,
    compute_scipy_log_joint,
    fit_small_prior,
    get_dense_parameters,
    load_photo,
    make_random_model,
)


@pytest.fixture(scope="module")
def prior():
    return fit_small_prior(dtype=torch.float64)


@pytest.mark.parametrize("nu", [None, 1.0, 4.0, 1e5])
def test_ungated_stage_computes_posterior_mean(nu):
    prior, sigma = stm.PatchPrior(make_random_model(1, 3, nu, spread=1.0)), torch.tensor(0.7).double()
    stage_model = (
        UngatedDenoiser.from_prior(prior, sigma).stage_models[0]._replace(settings=StageSettings(1, 1, 1, 1))
    )
    stage = UngatedStage(stage_model, sigma, compute_noise_polynomial(sigma))
    patch = torch.tensor([[[[2.0, -1.0], [0.5, 3.0]]]]).double()
    actual = prior.encode(stage(patch, PatchGrid(patch.shape, 2, 2)).flatten())

    samples, observed = prior.model.sample(1_000_000), prior.encode(patch.flatten())
    importance = (-(samples - observed).square().sum(1) / (2 * sigma**2)).softmax(0)
    torch.testing.assert_close(actual, importance @ samples, atol=0.02, rtol=0)


@pytest.mark.parametrize("nu", [None, 3.0])
@pytest.mark.parametrize("coupled_dim", [1, 5, 8])
def test_truncated_components_ignore_correlations_of_low_variance_coordinates(nu, coupled_dim):
    prior, patches = stm.PatchPrior(make_random_model(4, 8, nu)), torch.randn(6, 1, 3, 3).double()
    truncated = TruncatedComponents.from_mixture(
        prior.model.mixture(), False, prior.basis, patches, coupled_dim
    )
    scorer = truncated.build_scorer(truncated.variances + 0.3, torch.zeros(4))
    actual = kernels.score_patches(patches, PatchGrid(patches.shape, 3, 3), scorer)

    weights, means, scatter = (
        t.detach().numpy() for t in (prior.model.weights, prior.model.means, prior.model.scatter)
    )
    mean_log_variances = weights @ np.log(scatter.diagonal(axis1=1, axis2=2))
    is_coupled = mean_log_variances >= np.sort(mean_log_variances)[-coupled_dim]
    truncated_scatter = scatter * (np.outer(is_coupled, is_coupled) | np.eye(8, dtype=bool)) + 0.3 * np.eye(8)
    expected = compute_scipy_log_joint(
        prior.encode(patches.flatten(1)).numpy(), weights, means, truncated_scatter, nu
    )
    np.testing.assert_allclose(actual.detach(), expected, atol=1e-6)


@pytest.mark.parametrize("nu", [None, 3.0])
def test_map_estimate_matches_numerical_optimum_of_most_likely_component(nu):
    prior, rows = stm.PatchPrior(make_random_model(3, 3, nu, spread=1.0)), 2 * torch.randn(5, 3).double()
    parameters = [t.detach().numpy() for t in (prior.model.weights, prior.model.means, prior.model.scatter)]
    actual = PublishedEPLL.from_map_estimate(prior, rows).estimate(rows, torch.tensor(0.1)).detach()
    for row, estimate in zip(rows.numpy(), actual, strict=True):
        k = compute_scipy_log_joint(row, *parameters, nu).argmax()
        mean, scatter = parameters[1][k], parameters[2][k]
        density = (
            stats.multivariate_normal(mean, scatter)
            if nu is None
            else stats.multivariate_t(mean, scatter, nu)
        )
        optimum = optimize.minimize(lambda z: ((z - row) ** 2).sum() / 0.2 - density.logpdf(z), row)  # noqa: B023
        np.testing.assert_allclose(estimate, optimum.x, atol=2e-3)


def test_map_method_matches_published_algorithm_1():
    prior = stm.PatchPrior(make_random_model(2, 3, spread=0.5), data_range=1.0)
    y, sigma, basis = 3 * torch.rand(1, 1, 16, 16).double(), 0.5, prior.basis.numpy()
    weights, means, scatter = get_dense_parameters(prior.model)
    x = observed = y[0, 0].numpy()
    for beta in (1, 4, 8, 16, 32):
        total = np.zeros_like(x)
        for i, j in np.ndindex(15, 15):
            patch = x[i : i + 2, j : j + 2].ravel()
            row = basis @ patch
            k = compute_scipy_log_joint(row, weights, means, scatter).argmax()
            z = means[k] + scatter[k] @ np.linalg.solve(
                scatter[k] + sigma**2 / beta * np.eye(3), row - means[k]
            )
            total[i : i + 2, j : j + 2] += (patch.mean() + z @ basis).reshape(2, 2)
        x = (observed + beta * total / 4) / (1 + beta)
    actual = stm.denoise(y, sigma, prior=prior, method="map")[0, 0]
    np.testing.assert_allclose(actual[5:-5, 5:-5], x[5:-5, 5:-5], atol=1e-8)  # excludes border effects


@pytest.mark.parametrize("colour", [False, True])
def test_denoise_exceeds_total_variation_psnr(colour):
    x = load_photo(96, colour)
    y = add_noise(x, 0.1)
    baselines = [denoise_tv_chambolle(y[0].numpy(), weight, channel_axis=0) for weight in (0.05, 0.08, 0.12)]
    assert (
        compute_psnr(stm.denoise(y, 0.1), x)
        > max(compute_psnr(torch.tensor(r)[None], x) for r in baselines) + 1
    )


def test_tuning_and_best_quality_each_improve_psnr():
    x, ungated = load_photo(96), stm.bundled("grey")
    y, ungated.tuning = add_noise(x, 0.1), None
    scores = [
        compute_psnr(stm.denoise(y, 0.1, **options), x)
        for options in ({"prior": ungated}, {}, {"quality": "best"})
    ]
    assert scores == sorted(set(scores))


@pytest.mark.parametrize("family", [stm.GaussianMixture, stm.StudentTMixture])
@pytest.mark.parametrize("zero_mean", [False, True])
@pytest.mark.parametrize("method", ["epll", "map"])
def test_every_mixture_family_denoises_as_prior(family, zero_mean, method):
    x = load_photo(48)
    y = add_noise(x, 0.1)
    gain = compute_psnr(
        stm.denoise(y, 0.1, prior=fit_small_prior(family, zero_mean=zero_mean), method=method), x
    ) - compute_psnr(y, x)
    assert gain > (6 if method == "epll" else 1)


def test_batch_matches_single_images():
    sigma = torch.tensor([0.02, 0.0, 0.2])
    y = add_noise(torch.cat([load_photo(30, top=top) for top in (0, 100, 300)]), sigma.view(3, 1, 1, 1))
    singles = [stm.denoise(image[None], float(level)) for image, level in zip(y, sigma, strict=True)]
    torch.testing.assert_close(stm.denoise(y, sigma), torch.cat(singles))
    assert torch.equal(singles[1][0], y[1])


def test_border_error_is_close_to_interior_error():
    """The reference is the same pixels denoised inside a larger image."""
    x = torch.cat([load_photo(150, top=top, left=left) for top in (0, 170, 340) for left in (0, 170, 340)])
    y, interior = add_noise(x, 0.1), (..., slice(27, 123), slice(27, 123))
    border = torch.ones(96, 96, dtype=torch.bool)
    border[4:-4, 4:-4] = False
    errors = [
        (r - x[interior])[..., border].square().mean()
        for r in (stm.denoise(y[interior], 0.1), stm.denoise(y, 0.1)[interior])
    ]
    assert errors[0] < 1.3 * errors[1]


@pytest.mark.parametrize("shape", [(1, 1, 90, 130), (1, 1, 12, 20, 70)])
def test_tiled_result_matches_untiled(prior, monkeypatch, shape):
    y, fractions = torch.rand(shape, dtype=torch.float64), []
    untiled = stm.denoise(y, 0.2, prior=prior)
    monkeypatch.setitem(tiling.TILE_ELEMENT_COUNTS, "cpu", 1)
    with progress.report_progress(fractions.append):
        torch.testing.assert_close(stm.denoise(y, 0.2, prior=prior), untiled)
    assert len(fractions) > 15 and fractions[-1] == pytest.approx(1)


@pytest.mark.parametrize("quality", ["default", "best"])
def test_progress_is_monotonic(prior, quality):
    fractions = [0.0]
    with progress.report_progress(fractions.append):
        stm.denoise(torch.rand(2, 2, 12, 12), 0.2, prior=prior, quality=quality)
    assert np.diff(fractions).min() > -1e-9 and fractions[-1] == pytest.approx(1)


@pytest.mark.parametrize(
    ("scale", "offset"), [(4095 / 65535, 0.0), (3000.0, -1000.0), (1e-6, 0.0), (0.05, 0.5)]
)
@pytest.mark.parametrize("sigma", [0.08, None])
def test_result_is_equivariant_to_scale_and_offset(scale, offset, sigma):
    y = add_noise(load_photo(48), 0.08)
    transformed = stm.denoise(y * scale + offset, sigma and sigma * scale)
    torch.testing.assert_close((transformed - offset) / scale, stm.denoise(y, sigma), atol=2e-3, rtol=0)


@given(st.integers(1, 4), st.integers(1, 12), st.integers(1, 12), st.floats(-5, 5))
def test_constant_image_of_any_size_is_unchanged(channels, height, width, value):
    y = torch.full((1, channels, height, width), value)
    torch.testing.assert_close(stm.denoise(y, 0.1), y, atol=1e-4, rtol=1e-4)


def test_two_channels_are_denoised_independently():
    y = add_noise(torch.cat([load_photo(24), load_photo(24, top=300)], 1), 0.1)
    per_channel = [stm.denoise(channel, 0.1, data_range=1) for channel in y.split(1, 1)]
    torch.testing.assert_close(
        stm.denoise(y, 0.1, data_range=1), torch.cat(per_channel, 1), atol=1e-4, rtol=0
    )


def make_blob_volume(size, seed):
    field = torch.randn(1, 1, 6, 6, 6, generator=torch.Generator().manual_seed(seed))
    return (4 * torch.nn.functional.interpolate(field, (size,) * 3, mode="trilinear")).sigmoid()


def test_volume_is_denoised_with_3d_and_bundled_priors():
    prior, x = stm.PatchPrior(stm.StudentTMixture(6, 26, zero_mean=True), ndim=3), make_blob_volume(20, 1)
    stm.fit(prior, [add_noise(make_blob_volume(24, 0)[0], 0.003)], max_iter=10)
    y = add_noise(x, 0.1)
    assert min(compute_psnr(stm.denoise(y, 0.1, prior=p), x) for p in (prior, None)) > compute_psnr(y, x) + 5
    assert compute_psnr(stm.denoise(y, 0.1, prior=prior, quality="best"), x) > compute_psnr(
        stm.denoise(y, 0.1, prior=prior), x
    )


def test_tuning_improves_psnr_and_preserves_density():
    prior, x = fit_small_prior(), load_photo(200, top=250, left=50)
    y, density = add_noise(x, 0.1), copy.deepcopy(prior.model.state_dict())
    before = compute_psnr(stm.denoise(y, 0.1, prior=prior), x)
    stm.tune(prior, x, max_iter=150, batch_size=2)
    assert compute_psnr(stm.denoise(y, 0.1, prior=prior), x) > before + 0.1
    torch.testing.assert_close(prior.model.state_dict(), density, rtol=0, atol=0)


def test_modified_prior_invalidates_model_cache():
    prior, y = fit_small_prior(), add_noise(load_photo(20), 0.1)
    before = stm.denoise(y, 0.1, prior=prior)
    with torch.no_grad():
        prior.model.scatter_root.mul_(3)
    after = stm.denoise(y, 0.1, prior=prior)
    assert not torch.allclose(before, after) and not after.requires_grad
    assert torch.equal(after, stm.denoise(y, 0.1, prior=copy.deepcopy(prior)))


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16, torch.float64])
def test_dtype_is_preserved_under_autocast_and_inference_mode(dtype):
    y = add_noise(load_photo(20), 0.1).to(dtype)
    with torch.autocast("cpu"), torch.inference_mode():
        actual = stm.denoise(y, 0.1)
    torch.testing.assert_close(actual, stm.denoise(y.float(), 0.1).to(dtype), atol=1e-4, rtol=0)


IMAGE = torch.zeros(1, 1, 9, 9)


@pytest.mark.parametrize(
    ("y", "options", "message"),
    [
        (IMAGE + torch.nan, {}, "NaN"),
        (IMAGE + torch.inf, {}, "infinite"),
        (IMAGE, {"sigma": -1}, "negative"),
        (IMAGE, {"sigma": torch.ones(2)}, "each of 1"),
        (IMAGE.byte(), {}, "float tensor"),
        (IMAGE.numpy(), {}, "torch tensor"),
        (IMAGE[0], {}, r"\(B, C, H, W\)"),
        (torch.zeros(1, 20, 20, 3), {}, "channels-last"),
        (IMAGE[..., :1, :1].expand(1, 1, 2**16, 2**16), {}, "limit"),
        (IMAGE, {"prior": stm.PatchPrior(stm.GaussianMixture(1, 3))}, "not fitted"),
        (IMAGE.expand(1, 2, 9, 9), {"prior": stm.bundled("colour")}, "3-channel"),
        (IMAGE, {"prior": stm.GaussianMixture(1, 3)}, "PatchPrior"),
        (IMAGE, {"quality": "fast"}, "quality"),
        (IMAGE, {"device": "cuda:99"}, "no such GPU"),
    ],
)
def test_invalid_input_raises_descriptive_error(y, options, message):
    with pytest.raises((ValueError, TypeError), match=message):
        stm.denoise(y, **options)
