import numpy as np
import pandas as pd
import pytest
import torch
from sklearn import datasets, mixture
from sklearn.discriminant_analysis import LinearDiscriminantAnalysis
from sklearn.exceptions import ConvergenceWarning
from sklearn.metrics import adjusted_rand_score
from sklearn.model_selection import GridSearchCV, KFold
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler
from sklearn.utils.estimator_checks import check_estimator

import stm
from stm.sklearn import GaussianMixture, MixtureClassifier, StudentTMixture
from tests.helpers import compute_scipy_log_prob

X, LABELS = datasets.make_blobs(240, 3, centers=3, random_state=1)


@pytest.mark.parametrize("estimator", [GaussianMixture, StudentTMixture])
def test_estimator_passes_scikit_learn_checks(estimator):
    results = check_estimator(estimator(), on_fail=None, on_skip=None)
    assert len(results) > 40
    assert not [(r["check_name"], r["exception"]) for r in results if r["status"] == "failed"]


def test_grid_search_over_pipeline_recovers_clusters():
    pipeline = make_pipeline(StandardScaler(), stm.sklearn.StudentTMixture(nu=8.0, random_state=0))
    search = GridSearchCV(pipeline, {"studenttmixture__n_components": [1, 2, 3]}, cv=KFold(2)).fit(X)
    assert adjusted_rand_score(LABELS, search.predict(X)) == 1


@pytest.mark.parametrize("covariance_type", ["full", "tied", "diag", "spherical"])
def test_unregularised_fit_matches_scikit_learn(covariance_type):
    options = {
        "covariance_type": covariance_type,
        "means_init": [X[k == LABELS][0] for k in range(3)],
        "tol": 1e-6,
    }
    actual = GaussianMixture(3, shrinkage=0, reg_covar=0, **options).fit(X)
    expected = mixture.GaussianMixture(3, random_state=0, **options).fit(X)
    for name in ("weights_", "means_", "covariances_", "precisions_", "precisions_cholesky_", "lower_bound_"):
        np.testing.assert_allclose(getattr(actual, name), getattr(expected, name), atol=1e-3, err_msg=name)
    for name in ("predict", "predict_proba", "score_samples", "score", "aic", "bic"):
        np.testing.assert_allclose(
            getattr(actual, name)(X), getattr(expected, name)(X), atol=1e-3, err_msg=name
        )


def test_attributes_match_density_and_sample_labels_match_predictions():
    estimator = StudentTMixture(3, covariance_type="low-rank", rank=1, random_state=0).fit(X)
    expected = compute_scipy_log_prob(
        X, estimator.weights_, estimator.means_, estimator.covariances_, estimator.nu_
    )
    np.testing.assert_allclose(estimator.score_samples(X), expected)
    rows, labels = estimator.sample(300)
    assert (estimator.predict(rows) == labels).mean() > 0.97


def test_warm_start_continues_and_unconverged_fit_warns():
    estimator, rng_state = GaussianMixture(5, max_iter=1, n_init=1, warm_start=True), torch.get_rng_state()
    with pytest.warns(ConvergenceWarning):
        first, second = (estimator.set_params(random_state=0).fit(X).lower_bound_ for _ in range(2))
    assert second > first and torch.equal(rng_state, torch.get_rng_state())
    assert estimator.set_params(tol=0.5).fit(X).converged_


def test_error_names_invalid_column():
    frame = pd.DataFrame(X, columns=list("abc"))
    with pytest.raises(TypeError, match="'kind' holds text"):
        GaussianMixture().fit(frame.assign(kind="blob"))
    with pytest.raises(ValueError, match="'b' contains values that are infinite"):
        GaussianMixture().fit(frame).predict(frame.assign(b=np.inf))
    with pytest.raises(ValueError, match="'b' has only missing values"):
        GaussianMixture().fit(frame.assign(b=pd.NA))
    with pytest.raises(ValueError, match="feature names"):
        GaussianMixture().fit(frame).predict(frame[["c", "b", "a"]])


@pytest.mark.parametrize(
    "estimator", [StudentTMixture(2, n_init=1), GaussianMixture(2, covariance_type="low-rank", n_init=1)]
)
def test_from_sklearn_copies_the_density(estimator):
    model = stm.from_sklearn(estimator.set_params(random_state=0).fit(X))
    np.testing.assert_allclose(model.log_prob(X).detach(), estimator.score_samples(X))
    assert model is not estimator.model_


def test_from_sklearn_rejects_bayesian_mixture():
    with pytest.raises(ValueError, match="got BayesianGaussianMixture"):
        stm.from_sklearn(mixture.BayesianGaussianMixture(random_state=0).fit(X))


def test_conversions_keep_column_names():
    estimator = GaussianMixture(random_state=0).fit(pd.DataFrame(X, columns=list("abc")))
    assert stm.from_sklearn(stm.to_sklearn(estimator.model_)).column_names == ("a", "b", "c")


def test_warm_start_restarts_if_the_model_form_changes():
    estimator = StudentTMixture(2, n_init=1, warm_start=True, random_state=0).fit(X)
    assert estimator.set_params(n_components=3).fit(X).means_.shape == (3, 3)
    assert estimator.set_params(covariance_type="diag").fit(X).covariances_.shape == (3, 3)
    assert estimator.set_params(nu=4.0).fit(X).nu_.tolist() == [4.0] * 3


@pytest.mark.parametrize("covariance_type", ["full", "tied", "diag", "spherical"])
def test_changed_attributes_act_as_in_scikit_learn(covariance_type):
    actual = GaussianMixture(3, covariance_type=covariance_type, n_init=1, random_state=0).fit(X)
    expected = stm.to_sklearn(actual.model_)
    for estimator in (actual, expected):
        estimator.weights_ = np.array([0.6, 0.3, 0.1])
        estimator.means_ = estimator.means_[::-1]
        estimator.means_[0] += 1
        estimator.covariances_ = estimator.covariances_ / 1e8  # below the fitted floor
        estimator.precisions_cholesky_ = estimator.precisions_cholesky_ * 1e4
    np.testing.assert_allclose(actual.score_samples(X), expected.score_samples(X))


def test_changed_nu_is_used_and_invalid_attributes_raise():
    estimator = StudentTMixture(2, n_init=1, random_state=0).fit(X)
    estimator.nu_[0] = 1.5
    estimator.covariances_ *= 2
    parameters = estimator.weights_, estimator.means_, estimator.covariances_, estimator.nu_
    for name, value in {"means_": [0.0], "weights_": [-1, 2], "precisions_": -estimator.precisions_}.items():
        with pytest.raises(ValueError, match=name):
            setattr(estimator, name, value)
    np.testing.assert_allclose(estimator.score_samples(X), compute_scipy_log_prob(X, *parameters))


@pytest.mark.parametrize("covariance_type", ["full", "tied", "diag", "spherical"])
def test_step_from_given_parameters_matches_scikit_learn_in_float32(covariance_type):
    """Uniform weights and unit precisions are also a new module's values, and must count as given."""
    precisions = {
        "full": [np.eye(3)] * 2,
        "tied": np.eye(3),
        "diag": np.ones((2, 3)),
        "spherical": [1.0, 1.0],
    }
    options = {
        "weights_init": [0.5, 0.5],
        "means_init": X[:2] / 8,
        "precisions_init": precisions[covariance_type],
    }
    options |= {"covariance_type": covariance_type, "max_iter": 1, "reg_covar": 1e-3, "tol": 0}
    with pytest.warns(ConvergenceWarning):
        actual, expected = (
            estimator.fit((X / 8).astype(np.float32))
            for estimator in (
                GaussianMixture(2, shrinkage=0, **options),
                mixture.GaussianMixture(2, **options),
            )
        )
    for name in ("weights_", "means_", "covariances_"):
        np.testing.assert_allclose(getattr(actual, name), getattr(expected, name), atol=1e-5, err_msg=name)
        assert getattr(actual, name).dtype == np.float32


@pytest.mark.parametrize("init_params", ["kmeans", "k-means++", "random", "random_from_data"])
def test_zero_steps_give_the_initial_means_of_scikit_learn(init_params):
    options = {"init_params": init_params, "max_iter": 0, "random_state": 3}
    actual, expected = (t(3, **options).fit(X) for t in (GaussianMixture, mixture.GaussianMixture))
    np.testing.assert_allclose(actual.means_, expected.means_)
    assert (actual.n_iter_, actual.converged_, actual.lower_bounds_) == (0, False, [])


def test_verbose_prints_each_start_and_lower_bounds_end_with_the_score(capsys):
    estimator = GaussianMixture(
        3, init_params="random", n_init=2, verbose=1, verbose_interval=2, random_state=0
    )
    estimator.fit(X)
    output = capsys.readouterr().out
    assert "Initialization 1\n  Iteration 2\n" in output and "Iteration 1\n" not in output
    assert len(estimator.lower_bounds_) == estimator.n_iter_
    assert estimator.lower_bounds_[-1] == estimator.lower_bound_ == pytest.approx(estimator.score(X))


def test_assigned_attributes_replace_a_fit():
    estimator = GaussianMixture(2, covariance_type="diag")
    estimator.weights_, estimator.means_, estimator.covariances_ = [0.3, 0.7], X[:2], [[1, 2, 3], [4, 5, 6]]
    expected = compute_scipy_log_prob(X, [0.3, 0.7], X[:2], [np.diag([1, 2, 3]), np.diag([4, 5, 6])])
    np.testing.assert_allclose(estimator.score_samples(X), expected)


def test_nullable_columns_are_missing_values():
    frame = pd.DataFrame(X, columns=list("abc")).astype("Float64")
    frame.iloc[::4, 0] = pd.NA
    estimator = GaussianMixture(3, n_init=1, random_state=0).fit(frame)
    assert adjusted_rand_score(LABELS, estimator.predict(frame)) == 1
    assert np.std(estimator.impute(frame)[::4, 0] - X[::4, 0]) < 1.2  # The clusters' deviation is 1.


def test_partial_fit_accumulates_chunks():
    estimator = GaussianMixture(random_state=0)
    for label in range(3):
        estimator.partial_fit(X[label == LABELS])
    np.testing.assert_allclose(estimator.means_[0], X.mean(0), atol=0.01)


def test_classifier_passes_scikit_learn_checks():
    results = check_estimator(
        MixtureClassifier(1, family="gaussian", covariance_type="tied", tol=1e3), on_fail=None, on_skip=None
    )
    assert len(results) > 50
    assert not [(r["check_name"], r["exception"]) for r in results if r["status"] == "failed"]


def test_unregularised_tied_classifier_is_linear_discriminant_analysis():
    rows, classes = datasets.load_iris(return_X_y=True)
    actual = MixtureClassifier(1, family="gaussian", covariance_type="tied", shrinkage=0, reg_covar=0)
    expected = LinearDiscriminantAnalysis(solver="lsqr")
    np.testing.assert_allclose(
        *(e.fit(rows, classes).predict_proba(rows) for e in (actual, expected)), atol=1e-3
    )


def test_classifier_selects_components_from_incomplete_rows_and_labels():
    rows, blobs = datasets.make_blobs(180, centers=[[-8, -8], [0, 0], [8, 8]], random_state=0)
    expected = np.where(blobs == 1, "inner", "outer")
    labels = [-1 if index % 3 == 0 else label for index, label in enumerate(expected.tolist())]
    rows[::5, 0] = np.nan
    classifier = MixtureClassifier(family="gaussian", random_state=0).fit(rows, labels)
    assert classifier.n_components_.tolist() == [1, 2] and classifier.score(rows, expected) == 1


def test_classifier_shares_the_covariance_if_rows_are_fewer_than_columns():
    rng, classes = np.random.default_rng(0), np.arange(300) % 2
    rows = (
        rng.normal(size=(300, 40))
        + rng.normal(size=(300, 2)) @ rng.normal(size=(2, 40))
        + 0.7 * classes[:, None]
    )
    classifier = MixtureClassifier(random_state=0).fit(rows[:50], classes[:50])
    assert classifier.covariance_type_ == "tied" and classifier.score(rows[50:], classes[50:]) > 0.9
