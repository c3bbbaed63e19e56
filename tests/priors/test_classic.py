import copy
import itertools

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from scipy import fft, integrate, stats

import stm
from stm.operators import gaussian_kernel
from tests.helpers import add_noise, compute_mean_log_prob, compute_psnr, load_photo

MODELS = [stm.IndependentPixels, stm.SingleGaussian, stm.SparsePCA, stm.ICA]
parametrize_model_type = pytest.mark.parametrize("model_type", MODELS)


def make_mixed_sources(n=2000, dim=3, seed=0):
    """Return rows that are linear mixtures of independent Laplace sources, and the mixing matrix."""
    rng = np.random.default_rng(seed)
    mixing = np.eye(dim) + rng.normal(size=(dim, dim)) / (2 * dim**0.5)
    return torch.tensor(rng.laplace(size=(n, dim)) @ mixing.T), torch.tensor(mixing)


def fit_model(model_type, x=None, max_iter=8, **options):
    x = make_mixed_sources()[0] if x is None else x
    model = model_type(x.shape[1]).to(x.dtype)
    stm.fit(model, x, max_iter=max_iter, tol=0, **options)
    return model.requires_grad_(False)


def expand_to_gaussian_mixture(model):
    """Return the weights and covariances of the equivalent mixture of K^d Gaussians."""
    log_weights, variances = (t.numpy() for t in model.response_density())
    basis = np.linalg.inv(model.filters().numpy())
    choices = np.array(list(itertools.product(range(len(variances)), repeat=model.dim)))
    return np.exp(log_weights[choices].sum(1)), basis * variances[choices][:, None] @ basis.T


def compute_exact_posterior_mean(model, y, variance):
    weights, covariances = expand_to_gaussian_mixture(model)
    noisy_covariances = covariances + variance * np.eye(model.dim)
    odds = weights[:, None] * np.array([stats.multivariate_normal(cov=s).pdf(y) for s in noisy_covariances])
    means = y.numpy() @ np.linalg.solve(noisy_covariances, covariances)
    return torch.tensor(np.einsum("kn,knd->nd", odds / odds.sum(0), means))


@parametrize_model_type
def test_density_integrates_to_one(model_type):
    dim = 3 if model_type is stm.IndependentPixels else 2  # the smallest patch is 2×2
    model = fit_model(model_type, make_mixed_sources(dim=dim)[0])
    axis = torch.linspace(-4, 4, 61 if dim == 3 else 501, dtype=torch.float64).sinh()
    mass = model.log_prob(torch.cartesian_prod(*[axis] * dim)).exp().view([len(axis)] * dim).numpy()
    for _ in range(dim):
        mass = integrate.simpson(mass, x=axis.numpy())
    assert mass == pytest.approx(1, abs=1e-3)


@parametrize_model_type
def test_samples_follow_the_density(model_type):
    model = fit_model(model_type)
    x = model.sample(20_000, torch.Generator().manual_seed(1))
    assert torch.equal(x, model.sample(20_000, torch.Generator().manual_seed(1)))
    assert model.sample(0).shape == (0, 3)
    weights, covariances = expand_to_gaussian_mixture(model)
    direction = np.array([1.0, -2.0, 0.5])
    deviations = np.sqrt(direction @ covariances @ direction)
    test = stats.kstest(
        x[:3000].numpy() @ direction, lambda t: stats.norm.cdf(t[:, None] / deviations) @ weights
    )
    assert test.pvalue > 0.01
    np.testing.assert_allclose(x.T.cov(), np.tensordot(weights, covariances, 1), atol=0.15)


def test_single_gaussian_matches_scipy():
    x, _ = make_mixed_sources()
    expected = stats.multivariate_normal(cov=x.T @ x / len(x)).logpdf(x)
    np.testing.assert_allclose(fit_model(stm.SingleGaussian, x).log_prob(x), expected, atol=1e-4)


def test_independent_pixels_recovers_pixel_variances():
    deviations = torch.linspace(0.5, 3, 16, dtype=torch.float64)[torch.randperm(16)]
    prior = stm.PatchPrior(stm.IndependentPixels(15).double())
    patches = deviations * torch.randn(20_000, 16, dtype=torch.float64) + 5 * torch.randn(20_000, 1)
    stm.fit(prior.model, prior.encode(patches), tol=1e-6)
    learned = prior.model.log_variances.detach().exp()
    torch.testing.assert_close(learned.sqrt(), deviations, rtol=0.05, atol=0)

    basis = fft.dctn(np.eye(16).reshape(16, 4, 4), axes=(1, 2), norm="ortho").reshape(16, 16).T[1:]
    expected = stats.multivariate_normal(cov=basis * learned.numpy() @ basis.T).logpdf(
        patches[:9].numpy() @ basis.T
    )
    np.testing.assert_allclose(prior.log_prob(patches[:9].view(9, 1, 4, 4)).detach(), expected)


def test_em_recovers_known_scale_mixture():
    scales = torch.where(torch.rand(10_000, 2) < 0.2, 2.0, 0.5)  # of variance 1
    model = stm.SparsePCA(2, n_scales=2)
    stm.fit(model, scales * torch.randn(10_000, 2) * torch.tensor([5.0, 1.0]), tol=1e-6)
    f = model.response_density()
    np.testing.assert_allclose(f.log_weights.detach().exp(), [0.2, 0.8], atol=0.02)
    np.testing.assert_allclose(f.variances.detach(), [4, 0.25], rtol=0.1)


@pytest.mark.parametrize("seed", range(3))
def test_ica_unmixes_known_sources(seed):
    x, mixing = make_mixed_sources(5000, 4, seed)
    ica, pca = stm.ICA(4), fit_model(stm.SparsePCA, x)
    assert stm.fit(ica, x, seed=seed).converged
    matches = torch.nn.functional.normalize(ica.filters().detach() @ mixing).abs().max(1)
    assert matches.values.min() > 0.99
    assert sorted(matches.indices.tolist()) == [0, 1, 2, 3]
    torch.testing.assert_close(ica.rotation @ ica.rotation.T, torch.eye(4))
    assert compute_mean_log_prob(ica, x) > compute_mean_log_prob(pca, x) + 0.05


@pytest.mark.parametrize("model_type", MODELS[:3])
@given(seed=st.integers(0, 1000), log_scale=st.integers(-6, 6))
def test_em_is_monotone_at_any_data_scale(model_type, seed, log_scale):
    x = make_mixed_sources(200, seed=seed)[0] * 10.0**log_scale
    history = stm.fit(model_type(3).double(), x, max_iter=5, tol=0).history
    assert (np.diff([record.log_likelihood for record in history]) > -1e-9).all()


@parametrize_model_type
def test_records_have_pre_step_likelihood_and_result_has_final_likelihood(model_type):
    x, _ = make_mixed_sources()
    result = stm.fit(model_type(3).double(), x, max_iter=4, tol=0)
    before, after = (compute_mean_log_prob(fit_model(model_type, x, steps), x) for steps in (3, 4))
    assert (result.history[-1].log_likelihood, result.log_likelihood) == pytest.approx(
        (before, after), abs=1e-4
    )


@pytest.mark.parametrize("model_type", MODELS[:3])
def test_posterior_mean_is_exact(model_type):
    model, y = fit_model(model_type), make_mixed_sources(20, seed=1)[0]
    torch.testing.assert_close(model.posterior_mean(y, 0.7), compute_exact_posterior_mean(model, y, 0.7))


def test_ica_posterior_mean_approximates_exact_mean():
    model = stm.ICA(8, n_scales=2).double().requires_grad_(False)
    model.rotation.copy_(torch.linalg.qr(torch.randn(8, 8, dtype=torch.float64))[0])
    model.log_variances.copy_(torch.linspace(1, -1, 8))
    model.logits.copy_(torch.tensor([0.2, 0.8]).log())
    model.log_scales.copy_(torch.tensor([4.8, 0.05]).log())
    y = add_noise(model.sample(500), 0.5)
    exact, variances = compute_exact_posterior_mean(model, y, 0.25), model.log_variances.exp()
    wiener = y * variances / (variances + 0.25)
    assert (model.posterior_mean(y, 0.25) - exact).square().mean() < 0.1 * (wiener - exact).square().mean()


@parametrize_model_type
def test_posterior_mean_at_the_extremes_of_noise(model_type):
    x = make_mixed_sources()[0].float()
    model = fit_model(model_type, x)
    torch.testing.assert_close(model.posterior_mean(x, 0.0), x, atol=1e-4, rtol=0)
    assert model.posterior_mean(x, 1e8).abs().max() < 1e-4


@parametrize_model_type
def test_gradients_match_finite_differences(model_type):
    model, x = fit_model(model_type).requires_grad_(), make_mixed_sources(3)[0].requires_grad_()
    variance = torch.tensor(0.3, dtype=torch.float64, requires_grad=True)
    # gradcheck perturbs its inputs in place, which changes the model's parameters.
    assert torch.autograd.gradcheck(
        lambda x, variance, *_: (model.log_prob(x), model.posterior_mean(x, variance)),
        (x, variance, *model.parameters()),
        fast_mode=True,
    )


@parametrize_model_type
def test_integer_weights_equal_repeated_rows(model_type):
    x, counts = make_mixed_sources(300)[0], torch.randint(4, (300,))
    weighted, copied = (
        fit_model(model_type, x, weights=counts),
        fit_model(model_type, x.repeat_interleave(counts, 0)),
    )
    torch.testing.assert_close(weighted.log_prob(x), copied.log_prob(x))


@parametrize_model_type
def test_resumed_fit_equals_uninterrupted_fit(model_type, tmp_path):
    x = make_mixed_sources()[0].float()
    options = {"validation": x[:100], "checkpoint": tmp_path / "run"}
    fit_model(model_type, x, 3, **options)
    steps, uninterrupted = [], fit_model(model_type, x, 6, validation=x[:100])
    resumed = fit_model(
        model_type, x, 6, callbacks=[lambda _, record: steps.append(record.iteration)], **options
    )
    assert steps == [4, 5, 6] and torch.equal(resumed.log_prob(x), uninterrupted.log_prob(x))


@parametrize_model_type
def test_refit_converges_on_new_data(model_type):
    x = 30 * make_mixed_sources(seed=1)[0]
    model = fit_model(model_type)
    stm.fit(model, x, max_iter=30, tol=0)
    assert compute_mean_log_prob(model, x) == pytest.approx(
        compute_mean_log_prob(fit_model(model_type, x, 30), x), abs=0.01
    )


@parametrize_model_type
def test_constant_and_repeated_columns_stay_finite(model_type):
    x = make_mixed_sources()[0][:, :1].float() * torch.tensor([1.0, 1.0, 0.0])
    assert fit_model(model_type, x).log_prob(x).isfinite().all()


@parametrize_model_type
def test_invalid_input_raises_value_error(model_type):
    model = model_type(3)
    with pytest.raises(ValueError, match="zero everywhere"):
        stm.fit(model, torch.zeros(10, 3))
    assert not model.fitted
    with pytest.raises(ValueError, match="method must be"):
        stm.fit(model, torch.randn(10, 3), "online")
    with pytest.raises(ValueError, match="rows of 3"):
        model.log_prob(torch.zeros(4))


def test_independent_pixels_requires_patch_dim():
    with pytest.raises(ValueError, match="for an integer size, got 10"):
        stm.IndependentPixels(10)
    assert stm.IndependentPixels(21, channels=3, ndim=3).n_parameters == 24


@pytest.fixture(scope="module", params=MODELS)
def prior(request):
    prior = stm.PatchPrior(request.param(15))
    stm.fit(prior, load_photo(200, top=250, left=50), max_iter=10, batch_size=100)
    return prior


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64])
def test_save_and_load_keep_log_prob(prior, dtype, tmp_path):
    prior = copy.deepcopy(prior).to(dtype)
    stm.save(prior, tmp_path / "prior.safetensors")
    loaded, patches = stm.load(tmp_path / "prior.safetensors"), torch.rand(5, 1, 4, 4)
    assert type(loaded.model) is type(prior.model)
    assert torch.equal(loaded.log_prob(patches), prior.log_prob(patches))
    y = add_noise(load_photo(16), 0.1)
    assert stm.denoise(y, 0.1, prior=loaded).dtype == y.dtype


def test_prior_raises_psnr_in_every_task(prior):
    # A crop with as much texture as the training image: a Gaussian prior cannot adapt to a smoother one.
    x, kernel = load_photo(32, top=350, left=150), gaussian_kernel(1.0)
    y = add_noise(x, 0.3)
    assert compute_psnr(stm.denoise(y, 0.3, prior=prior), x) > compute_psnr(y, x) + 3
    y = add_noise(stm.operators.Blur(kernel, "reflect").A(x), 0.005)
    assert (
        compute_psnr(stm.deblur(y, kernel, 0.005, boundary="reflect", prior=prior), x)
        > compute_psnr(y, x) + 1
    )
    mask = torch.rand_like(x) > 0.5
    assert (
        compute_psnr(stm.inpaint(x * mask, mask, 0.0, prior=prior), x)
        > compute_psnr(x.where(mask, x.mean()), x) + 3
    )
    y = stm.operators.Downsample(2).A(x)
    assert (
        compute_psnr(stm.upscale(y, 2, prior=prior), x)
        > compute_psnr(torch.nn.functional.interpolate(y, x.shape[2:]), x) + 1
    )
