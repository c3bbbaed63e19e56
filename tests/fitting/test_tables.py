"""Default fits on realistic tables: small, rounded, with ties, and in arbitrary units."""

import numpy as np
import pandas as pd
import pytest
import torch
from sklearn import datasets
from sklearn.metrics import adjusted_rand_score
from torch.utils.data import DataLoader

import stm
from tests.helpers import (
    compute_mean_log_prob,
    compute_scipy_log_prob,
    get_dense_parameters,
    make_random_model,
)

parametrize_family = pytest.mark.parametrize("family", [stm.GaussianMixture, stm.StudentTMixture])


def fit_model(family, component_count, x, *method, **options):
    model = family(component_count, x.shape[1])
    return model, stm.fit(model, x, *method, **options)


def make_ratings(row_count=600):
    """Return integer ratings (row_count, 8) from 1 to 10, and classes. The larger class is mostly 1."""
    rng, classes = np.random.default_rng(0), np.arange(row_count) % 3 == 0
    low_ratings = rng.poisson(0.3, (row_count, 8))
    return 1.0 + np.where(classes[:, None], rng.binomial(9, 0.55, (row_count, 8)), low_ratings), classes


@parametrize_family
@pytest.mark.parametrize("method", ["auto", "online", "ispring"])
def test_reported_likelihood_matches_returned_model(family, method):
    x = datasets.load_digits().data[:400]
    model, result = fit_model(family, 4, x, method, max_iter=200 if method == "auto" else 10, starts=1)
    assert result.log_likelihood == pytest.approx(
        compute_scipy_log_prob(x, *get_dense_parameters(model)).mean(), abs=5e-3
    )
    if method == "auto":  # Writing EM's parameters to the module must preserve their likelihood.
        scores = [record.log_likelihood for record in result.history[1:]]
        expected = max(scores) if family is stm.GaussianMixture else scores[-1]
        assert result.log_likelihood == pytest.approx(expected, abs=5e-3)


@pytest.mark.parametrize("component_count", [1, 3])
def test_mmf_reaches_em_likelihood_on_tied_values(component_count):
    x = make_ratings()[0]
    em, mmf = (fit_model(stm.StudentTMixture, component_count, x, method)[1] for method in ("em", "mmf"))
    assert mmf.log_likelihood > em.log_likelihood - 0.02
    assert mmf.converged


def test_fit_continues_through_plateau():
    x = torch.cat([torch.randn(500, 1) - 2, torch.randn(500, 1) + 2])
    model = stm.GaussianMixture.from_parameters([1, 1], [[-0.6], [0.6]], [[[4.6]], [[4.6]]])
    result = stm.fit(model, x)
    assert result.history[1].log_likelihood - result.history[0].log_likelihood < 1e-3
    assert model.means.flatten().tolist() == pytest.approx([-2, 2], abs=0.2)


@parametrize_family
def test_components_do_not_collapse_onto_tied_values(family):
    x, classes = make_ratings()
    model, _ = fit_model(family, 2, x)
    assert adjusted_rand_score(classes, model.predict(x)) > 0.95
    assert model.variances.min() >= 0.999 / 12 and model.sample(20_000).abs().max() < 1e4


def test_bic_selects_at_most_three_components_for_iris():
    x = datasets.load_iris().data
    assert (
        min(
            (2, 3, 6, 10),
            key=lambda component_count: fit_model(stm.GaussianMixture, component_count, x)[0].bic(x),
        )
        <= 3
    )


@parametrize_family
def test_clusters_are_invariant_to_column_units(family):
    x, classes = datasets.load_wine(return_X_y=True)
    tables = x, x * np.logspace(5, -5, x.shape[1]) + 3 * np.logspace(5, -5, x.shape[1])
    first, second = (fit_model(family, 3, table)[0].predict(table) for table in tables)
    assert adjusted_rand_score(first, second) == 1 and adjusted_rand_score(classes, first) > 0.85


def test_smoothed_initialisation_beats_kmeans_in_high_dimensions():
    x, classes = datasets.load_digits(return_X_y=True)
    model = stm.GaussianMixture(10, 64, structure="low-rank")
    stm.fit(model, x, starts=1, max_iter=5)
    assert adjusted_rand_score(classes, model.predict(x)) > 0.72  # k-means scores 0.67.


def test_minibatch_warm_up_raises_likelihood_after_one_iteration():
    rng = np.random.default_rng(0)
    x = rng.normal(size=(12_000, 48)) + 0.4 * rng.normal(size=(12, 48))[rng.integers(12, size=12_000)]
    auto, mmf = (
        stm.fit(
            stm.GaussianMixture(12, 48, structure="diag"), x, method, max_iter=1, batch_size=1500, starts=1
        )
        for method in ("auto", "mmf")
    )
    assert auto.method == "mmf" and auto.log_likelihood > mmf.log_likelihood + 0.02


def test_fit_recovers_many_overlapping_clusters():
    rng = np.random.default_rng(0)
    means, deviations = 0.3 * rng.normal(size=(48, 192)), np.exp(0.25 * rng.normal(size=(48, 192)))
    classes = rng.integers(48, size=25_000)
    x = (means[classes] + deviations[classes] * rng.normal(size=(25_000, 192))).astype(np.float32)
    model = stm.GaussianMixture(48, 192, structure="diag")
    stm.fit(model, x)
    assert adjusted_rand_score(classes, model.predict(x)) > 0.995


@pytest.mark.parametrize("convert", [np.asarray, torch.tensor, pd.DataFrame])
def test_timestamps_keep_their_precision(convert):
    classes = np.arange(300) % 2
    x = np.random.default_rng(0).normal(size=(300, 2)) + [1.7e9, 0] + np.outer(classes, [20, 0])
    model, result = fit_model(stm.GaussianMixture, 2, convert(x))
    assert adjusted_rand_score(classes, model.predict(convert(x))) == 1
    assert result.log_likelihood == pytest.approx(
        compute_scipy_log_prob(x, *get_dense_parameters(model)).mean()
    )


def test_shrinkage_improves_small_fits_and_is_negligible_in_large_fits():
    true_model = make_random_model(2, 12)
    held_out, gains = true_model.sample(3000), []
    for x in (true_model.sample(50), true_model.sample(5000)):
        shrunk, unshrunk = (fit_model(stm.GaussianMixture, 2, x, shrinkage=value)[0] for value in (None, 0))
        gains.append(compute_mean_log_prob(shrunk, held_out) - compute_mean_log_prob(unshrunk, held_out))
    assert gains[0] > 1 and abs(gains[1]) < 0.02


def test_zero_shrinkage_gives_sample_covariance_plus_floor():
    x = make_ratings()[0]
    for floor in (0.0, 2.0):
        model, _ = fit_model(stm.GaussianMixture, 1, x, shrinkage=0, floor=floor)
        np.testing.assert_allclose(
            model.scatter[0].detach(), np.cov(x.T, ddof=0) + floor * np.eye(8), atol=1e-4
        )


def test_initial_components_have_at_least_ten_rows():
    x = torch.cat([torch.randn(400, 3), 30 + torch.randn(2, 3), torch.randn(3, 3) - 30])
    model = stm.StudentTMixture(4, 3)
    stm.initialise(model, x, starts=1)
    assert model.weights.min() * len(x) >= 10


@pytest.mark.parametrize("limits", [{"max_iter": 25, "tol": 0}, {}])
def test_validation_restores_best_model_for_any_stop_reason(limits):
    x, held_out = torch.randn(150, 4), torch.randn(500, 4)
    model, result = fit_model(stm.GaussianMixture, 8, x, "em", validation=held_out, shrinkage=0, **limits)
    scores = [record.held_out_log_likelihood for record in result.history]
    assert scores[-1] < max(scores) == pytest.approx(compute_mean_log_prob(model, held_out))
    assert result.log_likelihood == pytest.approx(compute_mean_log_prob(model, x))


def test_preset_means_determine_component_order():
    centres = torch.tensor([[9.0], [-9.0], [0.0]])
    x = torch.randn(300, 1) + centres.repeat(100, 1)
    for order in ([0, 1, 2], [2, 0, 1]):
        model = stm.GaussianMixture(3, 1)
        model.means.data.copy_(centres[order] + 1)
        stm.fit(model, x)
        torch.testing.assert_close(model.means.data, centres[order], atol=0.4, rtol=0)


@pytest.mark.parametrize("method", ["em", "mmf", "online", "ipalm", "ispring"])
def test_frozen_nu_is_unchanged(method):
    frozen, fixed = stm.StudentTMixture(2, 2), stm.StudentTMixture(2, 2, nu=3.0)
    frozen.nu_root.requires_grad_(False).fill_(2.99**0.5)
    for model in (frozen, fixed):
        stm.fit(model, torch.randn(200, 2), method, max_iter=3, starts=1)
        assert model.nu.tolist() == pytest.approx([3, 3])


def test_refit_recomputes_floor_from_new_data():
    model, _ = fit_model(stm.GaussianMixture, 1, 1e3 * make_ratings()[0])
    stm.fit(model, 1e-3 * torch.randn(2000, 8))
    assert model.variances.flatten().tolist() == pytest.approx([1e-6] * 8, rel=0.15)


def test_weights_match_rows_of_shuffled_loader():
    x, model = torch.arange(100.0)[:, None], stm.GaussianMixture(1, 1)
    stm.fit(model, DataLoader(x, batch_size=16, shuffle=True), weights=x[:, 0] < 10)
    assert model.means.item() == pytest.approx(4.5)


class ArrayLike:
    def __array__(self, dtype=None, copy=None):
        return make_ratings(60)[0]


@pytest.mark.parametrize(
    "table", [ArrayLike(), pd.DataFrame(make_ratings(60)[0]).astype({0: "Int64", 1: "float32"})]
)
def test_data_frames_and_array_likes_match_numpy_arrays(table):
    x, model = make_ratings(60)[0], stm.GaussianMixture(2, 8)
    stm.fit(model, table)
    torch.testing.assert_close(model.log_prob(table), fit_model(stm.GaussianMixture, 2, x)[0].log_prob(x))


@pytest.mark.parametrize(
    ("table", "message"),
    [
        (pd.DataFrame({"age": [1, 2], "town": ["Ulm", "Hof"]}), "'town' holds text"),
        (pd.DataFrame({"age": [1, 2], "day": pd.to_datetime(["2020-01-01"] * 2)}), "'day' holds Timestamp"),
        (pd.DataFrame({"age": [1, 2], "pay": [1.0, np.inf]}), "'pay' contains values that are infinite"),
        (torch.tensor([[1.0, 2.0], [-torch.inf, 1.0]]), "column 0 contains values that are infinite"),
        ([[1.0, "2"], [1.0, "3"]], "column 1 holds text"),
    ],
)
def test_text_and_infinity_errors_name_the_column(table, message):
    model = make_random_model(1, 2, None)
    for call in (lambda: stm.fit(model, table), lambda: model.predict(table)):
        with pytest.raises((TypeError, ValueError), match=message):
            call()
