import copy

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from scipy import optimize, special
from sklearn.mixture import GaussianMixture as SklearnMixture
from torch.utils.data import DataLoader, TensorDataset

import stm
from tests.helpers import (
    compute_mean_log_prob,
    compute_scipy_log_joint,
    load_photo,
    make_random_model,
    make_random_parameters,
)

METHODS = ["em", "mmf", "online", "palm", "ipalm", "spring", "ispring"]
NO_REGULARISATION = {"shrinkage": 0, "floor": 0}
parametrize_family = pytest.mark.parametrize("family", [stm.GaussianMixture, stm.StudentTMixture])


def fit_mixture(family, component_count, x, method="mmf", **options):
    model = family(component_count, x.shape[1], dtype=x.dtype)
    stm.fit(model, x, method, **options)
    return model


def test_gaussian_em_matches_scikit_learn():
    weights, means, scatter = make_random_parameters(3, 4)
    model, x = make_random_model(3, 4), make_random_model(3, 4, seed=1).sample(500)
    initial_parameters = {
        "weights_init": weights,
        "means_init": means,
        "precisions_init": np.linalg.inv(scatter),
    }
    with pytest.warns(UserWarning):
        reference = SklearnMixture(3, max_iter=3, tol=0, reg_covar=0, **initial_parameters).fit(x.numpy())
    stm.fit(model, x, "em", max_iter=3, tol=0, **NO_REGULARISATION)
    np.testing.assert_allclose(model.scatter.detach(), reference.covariances_, atol=1e-3)
    np.testing.assert_allclose(model.means.detach(), reference.means_, atol=1e-3)


@pytest.mark.parametrize("method", ["em", "mmf"])
@pytest.mark.parametrize("nu", [0.5, 4.0, 300.0])
def test_student_t_step_matches_reference_formulas(method, nu):
    weights, means, scatter = make_random_parameters(2, 3)
    model, x = make_random_model(2, 3, nu), make_random_model(2, 3, 3.0).sample(400).numpy()
    responsibilities = special.softmax(compute_scipy_log_joint(x, weights, means, scatter, nu), axis=1)
    stm.fit(model, x, method, max_iter=1, **NO_REGULARISATION)
    floor = model.floor.numpy()
    for k, r in enumerate(responsibilities.T):
        u = (nu + 3) / (nu + np.einsum("ni,ij,nj->n", x - means[k], np.linalg.inv(scatter[k]), x - means[k]))
        mean = (r * u) @ x / (r @ u)
        floor_trace = np.diag(np.linalg.inv(scatter[k])) @ floor
        u *= (nu + 3 - floor_trace) / (nu + 3)
        divisor = r @ u if method == "mmf" else r.sum()
        expected_scatter = ((x - mean).T * r * u) @ (x - mean) / divisor + np.diag(floor)

        def compute_nu_residual(v, excess=r @ (u - np.log(u) - 1) / r.sum()):  # noqa: B008
            half_posterior_nu = ((v if method == "mmf" else nu) + 3) / 2
            return (
                special.digamma(v / 2)
                - np.log(v / 2)
                - special.digamma(half_posterior_nu)
                + np.log(half_posterior_nu)
                + excess
            )

        np.testing.assert_allclose(model.means[k].detach(), mean, atol=1e-8)
        np.testing.assert_allclose(model.scatter[k].detach(), expected_scatter, atol=1e-7)
        assert model.nu[k].item() == pytest.approx(optimize.brentq(compute_nu_residual, 0.01, 1e5), rel=1e-6)


@pytest.mark.parametrize("method", METHODS)
@pytest.mark.parametrize("nu", [None, 2.0])
def test_every_method_recovers_generating_likelihood(method, nu):
    true_model = make_random_model(4, 3, nu, spread=6.0).float()
    x, held_out = true_model.sample(8000), true_model.sample(8000)
    model = fit_mixture(type(true_model), 4, x, method, batch_size=1000)
    assert compute_mean_log_prob(model, held_out) > compute_mean_log_prob(true_model, held_out) - 0.03


def test_methods_and_estimators_give_distinct_results():
    x, log_likelihoods = make_random_model(3, 3, 3.0).sample(600), set()
    choices = [(method, "auto") for method in METHODS] + [("ispring", "saga"), ("ispring", "minibatch")]
    for method, estimator in choices:
        model = make_random_model(3, 3, 5.0, seed=1)
        result = stm.fit(model, x, method, estimator=estimator, max_iter=20, tol=0, batch_size=50)
        is_stochastic = method in ("online", "spring", "ispring")
        assert (result.method, len(result.history)) == (method, 2 if is_stochastic else 20)
        log_likelihoods.add(result.log_likelihood)
    assert len(log_likelihoods) == len(choices)


@pytest.mark.parametrize(
    ("row_count", "trainable", "expected"),
    [(1000, True, "mmf"), (1001, True, "ispring"), (1001, False, "online")],
)
def test_auto_selects_stochastic_method_above_20_minibatches(row_count, trainable, expected):
    model = stm.StudentTMixture(2, 2).requires_grad_(trainable)
    assert stm.fit(model, torch.randn(row_count, 2), batch_size=50, max_iter=1).method == expected


def test_auto_selects_online_em_for_many_patches():
    prior = stm.PatchPrior(stm.StudentTMixture(2, 3, zero_mean=True))
    assert stm.fit(prior, load_photo(), sigma=0, batch_size=50, max_iter=1).method == "online"


@pytest.mark.parametrize("estimator", ["saga", "sarah", "minibatch"])
def test_every_estimator_recovers_generating_likelihood(estimator):
    true_model = make_random_model(3, 3, 3.0, spread=6.0).float()
    x = true_model.sample(6000)
    model = fit_mixture(stm.StudentTMixture, 3, x, "ispring", batch_size=1000, estimator=estimator)
    assert compute_mean_log_prob(model, x) > compute_mean_log_prob(true_model, x) - 0.02


@given(st.integers(1, 5), st.integers(1, 6), st.none() | st.floats(1, 30), st.sampled_from(["em", "mmf"]))
def test_em_never_decreases_likelihood(component_count, dim, nu, method):
    true_model = make_random_model(3, dim, nu)
    result = stm.fit(
        type(true_model)(component_count, dim).double(), true_model.sample(400), method, max_iter=6, tol=0
    )
    assert np.diff([record.log_likelihood for record in result.history]).min() > -1e-6


@parametrize_family
@pytest.mark.parametrize("method", ["em", "online", "ispring"])
@pytest.mark.parametrize(("offset", "scale"), [(1e4, 1.0), (0.0, 1e-5), (0.0, 1e8), (0.0, [1e-5, 1e4] * 4)])
def test_float32_fit_is_invariant_to_offset_and_scale(family, method, offset, scale):
    x, scale = make_random_model(8, 8, 8.0).float().sample(4000), torch.tensor(scale).expand(8)
    transformed, options = x * scale + offset, {"max_iter": 30, "batch_size": 2048}
    baseline = compute_mean_log_prob(fit_mixture(family, 8, x, method, **options), x)
    assert (
        compute_mean_log_prob(fit_mixture(family, 8, transformed, method, **options), transformed)
        + scale.log().sum()
        > baseline - 0.05
    )


@parametrize_family
@pytest.mark.parametrize("method", ["em", "ispring"])
def test_fit_recovers_tight_distant_clusters(family, method):
    weights, means, scatter = make_random_parameters(12, 6, spread=1e3)
    true_model = stm.GaussianMixture.from_parameters(weights, means, 1e-4 * scatter).float()
    x = true_model.sample(4000)
    assert (
        compute_mean_log_prob(fit_mixture(family, 12, x, method, max_iter=100), x)
        > compute_mean_log_prob(true_model, x) - 0.02
    )


DEGENERATE_DATA = {
    "duplicates": lambda: torch.randn(3, 5).repeat(100, 1),
    "one point": lambda: torch.full((50, 5), 7.0),
    "zeros": lambda: torch.zeros(50, 5),
    "constant column": lambda: torch.cat([torch.randn(300, 4), torch.full((300, 1), 1e4)], 1),
    "rank two": lambda: torch.randn(5000, 2) @ torch.randn(2, 12),
    "fewer rows than columns": lambda: torch.randn(8, 30),
    "outlier": lambda: torch.cat([torch.randn(3000, 12), torch.full((1, 12), 1e8)]),
}


@parametrize_family
@pytest.mark.parametrize("method", ["em", "mmf", "online", "ispring"])
@pytest.mark.parametrize("zero_mean", [False, True])
@pytest.mark.parametrize("name", DEGENERATE_DATA)
def test_degenerate_data_gives_finite_log_prob(family, method, zero_mean, name):
    x = DEGENERATE_DATA[name]()
    model = family(6, x.shape[1], zero_mean)
    stm.fit(model, x, method, max_iter=8, tol=0, batch_size=2048)
    assert model.log_prob(x).isfinite().all()


@parametrize_family
@pytest.mark.parametrize("row_count", [200, 6000])
def test_integer_weights_equal_repeated_rows(family, row_count):
    x, copies = make_random_model(3, 2, 5.0).sample(row_count), torch.randint(0, 4, (row_count,))
    weighted = fit_mixture(family, 3, x, "em", weights=copies, max_iter=5, tol=0)
    copied = fit_mixture(family, 3, x.repeat_interleave(copies, 0), "em", max_iter=5, tol=0)
    torch.testing.assert_close(weighted.mixture().tensors(), copied.mixture().tensors())


@pytest.mark.parametrize(
    "wrap",
    [
        lambda x: x.numpy()[::-1].copy()[::-1],
        lambda x: x.tolist(),
        TensorDataset,
        lambda x: torch.utils.data.Subset(TensorDataset(x, x[:, 0]), range(len(x))),
        lambda x: DataLoader(x, batch_size=64),
        lambda x: iter(x.split(100)),
    ],
)
def test_every_data_source_gives_same_fit(wrap):
    x, model = torch.randn(300, 2), stm.StudentTMixture(2, 2)
    stm.fit(model, wrap(x), "mmf")
    torch.testing.assert_close(model.state_dict(), fit_mixture(stm.StudentTMixture, 2, x).state_dict())


def test_seed_determines_result_and_global_rng_is_unchanged():
    x = torch.randn(3000, 2)
    models = [stm.GaussianMixture(4, 2) for _ in range(3)]
    rng_state = torch.get_rng_state()
    for model, seed in zip(models, (1, 1, 2), strict=True):
        stm.fit(model, x, "ispring", seed=seed, batch_size=500, max_iter=10)
    assert torch.equal(rng_state, torch.get_rng_state())
    assert torch.equal(models[0].means, models[1].means) and not torch.equal(models[0].means, models[2].means)


@pytest.mark.parametrize("method", ["em", "online", "ipalm", "ispring"])
def test_dead_component_is_reseeded(method):
    x = torch.cat([torch.randn(500, 1) - 4, torch.randn(500, 1) + 4])
    model = stm.GaussianMixture.from_parameters([0.5, 0.5], [[0.0], [1e4]], [[[9.0]], [[1.0]]])
    stm.fit(model, x, method, max_iter=120, tol=0, batch_size=500)
    assert sorted(model.means.flatten().tolist()) == pytest.approx([-4, 4], abs=0.2)


def test_initialisation_is_robust_to_heavy_tails():
    true_model = make_random_model(4, 2, 0.7, spread=30.0)
    x = true_model.sample(4000)
    assert (
        compute_mean_log_prob(fit_mixture(stm.StudentTMixture, 4, x), x)
        > compute_mean_log_prob(true_model, x) - 0.02
    )


def test_result_reports_stop_reason():
    x, records = make_random_model(2, 2).sample(300), []
    model = stm.GaussianMixture(2, 2)
    result = stm.fit(copy.deepcopy(model), x)
    assert (result.reason, result.converged) == ("converged", True)
    result = stm.fit(copy.deepcopy(model), x, "em", max_iter=20, tol=0)
    assert (result.reason, result.converged, result.iterations) == ("max_iter", False, 20)
    assert stm.fit(copy.deepcopy(model), x, tol=0, max_seconds=0).reason == "max_seconds"
    result = stm.fit(
        model, x, tol=0, callbacks=[lambda _, record: records.append(record) or record.iteration == 3]
    )
    assert (result.reason, result.history) == ("callback", records) and len(records) == 3


def test_early_stopping_restores_best_model():
    model, held_out = stm.GaussianMixture(8, 4), torch.randn(500, 4)
    result = stm.fit(model, torch.randn(150, 4), "em", validation=held_out)
    scores = [record.held_out_log_likelihood for record in result.history]
    assert result.reason == "early_stopping" and scores[-1] < max(scores)
    assert (
        compute_mean_log_prob(model, held_out) == pytest.approx(max(scores)) == result.held_out_log_likelihood
    )


@pytest.mark.parametrize("mode", [torch.no_grad, torch.autocast])
def test_fit_is_independent_of_no_grad_and_autocast(mode):
    x = torch.randn(3000, 3)
    with mode("cpu") if mode is torch.autocast else mode():
        model = fit_mixture(stm.StudentTMixture, 2, x, "ispring", max_iter=3)
    torch.testing.assert_close(
        model.means, fit_mixture(stm.StudentTMixture, 2, x, "ispring", max_iter=3).means
    )


@pytest.mark.parametrize(
    ("data", "options", "message"),
    [
        (torch.tensor([[0.0, torch.nan]] * 5), {}, "NaN"),
        (torch.tensor([[0.0, torch.inf]] * 5), {}, "infinite"),
        (torch.zeros(2, 2), {}, "fewer rows"),
        (torch.zeros(0, 2), {}, "no rows"),
        (torch.zeros(5, 3), {}, r"shape \(n, 2\)"),
        (torch.zeros(5, 2), {"weights": [1, 1, 1, 1, -1]}, "non-negative"),
        (torch.zeros(5, 2), {"weights": [1]}, "one weight"),
        (torch.zeros(5, 2), {"method": "adam"}, "ispring"),
        (torch.zeros(5, 2), {"max_iter": 0}, "max_iter"),
    ],
)
def test_invalid_input_raises_and_leaves_model_unfitted(data, options, message):
    model = stm.GaussianMixture(3, 2)
    with pytest.raises(ValueError, match=message):
        stm.fit(model, data, **options)
    assert not model.fitted
