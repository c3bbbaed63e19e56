"""Log responsibilities, p-values, and the CDF and quantiles in one dimension, against scipy."""

import numpy as np
import pytest
import torch
from scipy import special, stats

import stm
from tests.helpers import make_structured_model

WEIGHTS, MEANS, SCALES = np.array([0.7, 0.3]), np.array([-1.0, 4.0]), np.array([0.5, 2.0])


def make_model(weights, means, scatter, nu=None):
    family = stm.GaussianMixture if nu is None else stm.StudentTMixture
    return family.from_parameters(weights, means, np.asarray(scatter, dtype=float), nu)


def make_univariate_pair(nu):
    """Return a model and scipy's distribution of its components."""
    components = stats.norm(MEANS, SCALES) if nu is None else stats.t(nu, MEANS, SCALES)
    return make_model(WEIGHTS, MEANS[:, None], SCALES[:, None, None] ** 2, nu), components


def test_predict_log_proba_is_exact_where_responsibilities_underflow():
    model, components = make_univariate_pair(None)
    x = torch.tensor([[0.5], [300.0]], dtype=torch.float64, requires_grad=True)
    expected = special.log_softmax(components.logpdf(x.detach().numpy()) + np.log(WEIGHTS), 1)
    np.testing.assert_allclose(model.predict_log_proba(x).detach(), expected, rtol=1e-9, atol=1e-12)
    assert torch.autograd.gradcheck(model.predict_log_proba, x)


@pytest.mark.parametrize("nu", [None, 0.2, 1.0, 4.5, 9.0, 60.0, 1e6])
def test_cdf_and_icdf_match_scipy(nu):
    model, components = make_univariate_pair(nu)
    values = np.concatenate([np.linspace(-12, 14, 261), [-1e9, 1e9, -np.inf, np.inf]])
    np.testing.assert_allclose(
        model.cdf(values).detach(), components.cdf(values[:, None]) @ WEIGHTS, rtol=1e-8
    )
    q = np.array([1e-12, 0.025, 0.5, 0.7, 0.975, 1 - 1e-12])
    quantiles = model.icdf(q).numpy()[:, None]
    np.testing.assert_allclose(components.cdf(quantiles) @ WEIGHTS, q, rtol=1e-8)
    np.testing.assert_allclose(components.sf(quantiles) @ WEIGHTS, 1 - q, rtol=1e-8)
    assert model.icdf([0, 1]).tolist() == [-np.inf, np.inf]


def test_cdf_gradient_is_the_density():
    model, components = make_univariate_pair(3.0)
    values = torch.tensor([-30.0, -1.0, 0.0, 4.0, 50.0], dtype=torch.float64, requires_grad=True)
    model.cdf(values).sum().backward()
    np.testing.assert_allclose(values.grad, components.pdf(values.detach().numpy()[:, None]) @ WEIGHTS)


def test_conditional_batch_broadcasts():
    model = make_model([1.0], [[0.0, 0.0]], [[[1.0, 0.6], [0.6, 1.0]]])
    observed, q = np.array([-2.0, 0.0, 3.0]), np.array([[0.05], [0.95]])
    conditional = model.condition([0], observed[:, None])
    expected = stats.norm(0.6 * observed, 0.8).ppf(q)
    np.testing.assert_allclose(conditional.icdf(q), expected)
    np.testing.assert_allclose(conditional.cdf(expected).detach(), q.repeat(3, 1))
    np.testing.assert_allclose(
        conditional.compute_p_values(expected[..., None]), np.full((2, 3), 0.1), atol=1e-3
    )


def test_invalid_arguments_raise():
    with pytest.raises(ValueError, match="got dim=2"):
        make_model([1.0], [[0.0, 0.0]], [np.eye(2)]).cdf(0.0)
    with pytest.raises(ValueError, match=r"probabilities must be in \[0, 1\], got 95"):
        make_univariate_pair(None)[0].icdf([0.5, 95])
    with pytest.raises(ValueError, match="infinite"):
        make_univariate_pair(None)[0].compute_p_values(torch.tensor([[torch.inf]]))


@pytest.mark.parametrize(("dim", "nu"), [(1, None), (3, 0.5), (40, None), (40, 5.0)])
def test_single_component_p_values_match_scipy_in_the_far_tail(dim, nu):
    expected = np.array([0.9, 0.5, 0.05, 1e-4, 1e-10])
    delta = stats.chi2(dim).isf(expected) if nu is None else dim * stats.f(dim, nu).isf(expected)
    model = make_model([1.0], np.ones((1, dim)), [4 * np.eye(dim)], nu)
    x = 1 + 2 * np.sqrt(delta / dim)[:, None] * np.ones(dim)
    np.testing.assert_allclose(model.compute_p_values(x), expected, rtol=0.01)


@pytest.mark.parametrize("structure", ["full", "tied", "diag", "spherical", "low-rank"])
def test_mixture_p_values_match_ranks_of_samples(structure):
    model = make_structured_model(structure, 4.0)
    x = model.sample(40_000)
    ranks = stats.rankdata(model.log_prob(x).detach()) / len(x)
    p_values = model.compute_p_values(x)
    np.testing.assert_allclose(p_values, ranks, atol=0.012)
    assert 0.045 < (p_values < 0.05).double().mean() < 0.055
