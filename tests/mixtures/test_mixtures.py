import copy

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from scipy import special, stats
from sklearn.mixture import GaussianMixture as SklearnMixture

import stm
from tests.helpers import (
    compute_mean_log_prob,
    compute_scipy_log_joint,
    compute_scipy_log_prob,
    make_random_model,
    make_random_parameters,
)

parametrize_families = pytest.mark.parametrize("nu", [None, 3.0])


@pytest.mark.parametrize("nu", [None, 0.3, 1.0, 7.5, 199.0, 201.0, 1e4, 1e8])
@pytest.mark.parametrize(("dtype", "tolerance"), [(torch.float64, 1e-6), (torch.float32, 2e-4)])
@pytest.mark.parametrize(("n_components", "dim", "row_count"), [(3, 4, 50), (20, 11, 700)])
def test_log_prob_matches_scipy(nu, dtype, tolerance, n_components, dim, row_count):
    x = 3 * torch.randn(row_count, dim, dtype=dtype)
    expected = compute_scipy_log_prob(x.double().numpy(), *make_random_parameters(n_components, dim), nu)
    actual = make_random_model(n_components, dim, nu).to(dtype).log_prob(x)
    assert actual.dtype == dtype
    np.testing.assert_allclose(actual.detach(), expected, rtol=tolerance, atol=tolerance)


@given(st.integers(1, 30), st.integers(1, 20), st.integers(0, 600), st.none() | st.floats(0.3, 1e3))
def test_responsibilities_and_predictions_match_scipy_at_any_size(n_components, dim, row_count, nu):
    x, model = torch.randn(row_count, dim, dtype=torch.float64), make_random_model(n_components, dim, nu)
    assert model.log_prob(x).shape == (row_count,)
    if row_count:
        expected = special.softmax(
            compute_scipy_log_joint(x.numpy(), *make_random_parameters(n_components, dim), nu), axis=1
        )
        np.testing.assert_allclose(model.responsibilities(x).detach(), expected, atol=1e-8)
        assert model.predict(x).tolist() == expected.argmax(1).tolist()


@parametrize_families
def test_log_prob_passes_gradcheck_and_gradgradcheck(nu):
    model = make_random_model(2, 3, nu, spread=1.0)
    names, values = zip(*model.named_parameters(), strict=True)
    inputs = (torch.randn(4, 3, dtype=torch.float64, requires_grad=True), *values)

    def compute_log_prob(x, *parameters):
        return torch.func.functional_call(model, dict(zip(names, parameters, strict=True)), (x,))

    assert torch.autograd.gradcheck(compute_log_prob, inputs)
    assert torch.autograd.gradgradcheck(compute_log_prob, inputs)


@parametrize_families
def test_log_prob_gradients_match_log_joint_gradients(nu):
    model, x = (
        make_random_model(12, 9, nu, spread=1.0),
        torch.randn(2000, 9, dtype=torch.float64, requires_grad=True),
    )
    grad_output, inputs = torch.randn(2000, dtype=torch.float64), [x, *model.parameters()]
    expected = torch.autograd.grad(model.mixture().log_joint(x).logsumexp(1) @ grad_output, inputs)
    torch.testing.assert_close(torch.autograd.grad(model.log_prob(x) @ grad_output, inputs), expected)


@parametrize_families
def test_separated_clusters_score_accurately_in_float32(nu):
    weights, means, scatter = make_random_parameters(16, 8, spread=1e3)
    family = stm.GaussianMixture if nu is None else stm.StudentTMixture
    model = family.from_parameters(weights, means, 1e-2 * scatter, nu).float()
    x = model.sample(3000)
    torch.testing.assert_close(
        model.log_prob(x).double(), copy.deepcopy(model).double().log_prob(x), atol=1e-3, rtol=1e-4
    )


@pytest.mark.parametrize("nu", [None, 0.5, 4.0])
def test_samples_follow_the_density(nu):
    weights, means, scatter = make_random_parameters(3, 2)
    x = make_random_model(3, 2, nu).sample(20_000, torch.Generator().manual_seed(1)).sum(1).numpy()
    standard = stats.norm() if nu is None else stats.t(nu)
    scales = np.sqrt(scatter.sum((1, 2)))
    assert (
        stats.kstest(x, lambda t: standard.cdf((t[:, None] - means.sum(1)) / scales) @ weights).pvalue > 0.01
    )


@parametrize_families
def test_marginal_times_conditional_equals_joint(nu):
    model, x = make_random_model(4, 5, nu), torch.randn(5, dtype=torch.float64)
    weights, means, scatter = make_random_parameters(4, 5)
    observed, unobserved = [3, 0], [1, 2, 4]
    marginal = model.marginal(observed).log_prob(x[observed])
    assert marginal.item() == pytest.approx(
        compute_scipy_log_prob(
            x[observed], weights, means[:, observed], scatter[:, observed][..., observed], nu
        )[0]
    )
    torch.testing.assert_close(
        marginal + model.condition(observed, x[observed]).log_prob(x[unobserved]), model.log_prob(x)
    )


@pytest.mark.parametrize("covariance_type", ["full", "tied", "diag", "spherical"])
def test_sklearn_round_trip_preserves_density_and_criteria(covariance_type):
    x = make_random_model(3, 3).sample(300)
    estimator = SklearnMixture(3, covariance_type=covariance_type, random_state=0).fit(x.numpy())
    model = stm.from_sklearn(estimator)
    exported = stm.to_sklearn(model)
    np.testing.assert_allclose(model.log_prob(x).detach(), estimator.score_samples(x.numpy()))
    np.testing.assert_allclose(
        exported.predict_proba(x.numpy()), estimator.predict_proba(x.numpy()), atol=1e-9
    )
    assert (model.aic(x), model.bic(x)) == pytest.approx((exported.aic(x.numpy()), exported.bic(x.numpy())))


def test_n_parameters_counts_free_parameters():
    assert stm.StudentTMixture(4, 3).n_parameters == stm.GaussianMixture(4, 3).n_parameters + 4
    assert stm.GaussianMixture(4, 3, zero_mean=True).n_parameters == 3 + 4 * 6


def test_autocast_and_bfloat16_input_match_float32():
    model, x = make_random_model(20, 11, 3.0).float(), torch.randn(800, 11).bfloat16()
    with torch.autocast("cpu"):
        actual = model(x)
        joint = model.mixture().log_joint(x)
    assert torch.equal(actual, model(x.float())) and torch.equal(joint, model.mixture().log_joint(x.float()))


def test_state_dict_round_trip_preserves_model():
    source, target = make_random_model(3, 2, 2.0), stm.StudentTMixture(3, 2).double()
    target.load_state_dict(source.state_dict())
    x = torch.randn(2, 5, 2)
    assert target.fitted and torch.equal(target(x), source(x))


def test_adam_trains_the_raw_parameters():
    true_model = make_random_model(2, 2, 4.0, spread=1.0).float()
    x, model = true_model.sample(1000), stm.StudentTMixture(2, 2)
    optimizer = torch.optim.Adam(model.parameters(), 0.05)
    for _ in range(150):
        optimizer.zero_grad()
        model(x).mean().neg().backward()
        optimizer.step()
    assert compute_mean_log_prob(model, x) > compute_mean_log_prob(true_model, x) - 0.05
    assert model.is_fitted and not stm.StudentTMixture(3, 2, zero_mean=True).is_fitted


def test_fit_does_not_modify_earlier_mixture_value():
    model = make_random_model(2, 2)
    value = model.mixture()
    before = value.map(torch.clone)
    stm.fit(model, torch.randn(50, 2), max_iter=1)
    assert all(map(torch.equal, value.tensors(), before.tensors(), strict=True))


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: stm.GaussianMixture(0, 2), "at least 1"),
        (lambda: stm.GaussianMixture(2, 10**6), "limit"),
        (lambda: stm.GaussianMixture(60_000, 4000), "limit"),
        (lambda: stm.GaussianMixture(2, 3)(torch.zeros(5, 4)), "rows of 3"),
        (lambda: stm.GaussianMixture(2, 3).marginal([0, 0]), "distinct"),
        (lambda: stm.GaussianMixture(2, 3).marginal([3]), "below 3"),
        (lambda: stm.GaussianMixture(2, 3).condition([0], [1.0, 2.0]), "one value"),
        (lambda: stm.GaussianMixture.from_parameters([1], [[0]], [[[-1]]]), "positive definite"),
        (lambda: stm.StudentTMixture.from_parameters([1], [[0]], [[[1]]]), "needs nu"),
        (lambda: stm.StudentTMixture.from_parameters([1], [[0]], [[[1]]], nu=-2), "nu must.*got -2"),
        (lambda: stm.GaussianMixture.from_parameters([1], [[np.nan]], [[[1]]]), "means contains NaN"),
        (lambda: stm.GaussianMixture.from_parameters([-1], [[0]], [[[1]]]), r"weights must.*got \[-1"),
        (lambda: stm.GaussianMixture.from_parameters([1], [0], [[[1]]]), r"got \(1,\), \(1,\), \(1, 1, 1\)"),
    ],
)
def test_invalid_input_raises_value_error(call, message):
    with pytest.raises(ValueError, match=message):
        call()
