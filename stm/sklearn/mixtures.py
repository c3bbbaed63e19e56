"""The mixtures as density estimators, with the interface of `sklearn.mixture.GaussianMixture`."""

import math
from dataclasses import replace
from typing import Any, ClassVar, Self

import numpy as np
import torch
from sklearn.base import DensityMixin
from sklearn.utils import check_random_state
from sklearn.utils.validation import check_is_fitted

from stm.fitting.fit import fit_rows
from stm.fitting.initialisation.initialise import initialise
from stm.fitting.partial_fit import partial_fit
from stm.mixtures import modules
from stm.monitoring.records import FitResult, Record
from stm.numerics.limits import check_count
from stm.sklearn import starts
from stm.sklearn.attributes import AttributeEstimator, ParameterArray
from stm.sklearn.base import draw_seed

_MODEL_SETTINGS = ("n_components", "covariance_type", "rank", "nu")  # A warm start needs these unchanged.


class _MixtureEstimator(DensityMixin, AttributeEstimator):
    _model_type: ClassVar[type[modules.MixtureModel]]
    n_components: int
    covariance_type: str
    rank: int | None
    method: str
    n_init: int | None
    init_params: str
    means_init: Any
    warm_start: bool
    verbose: int
    verbose_interval: int

    def __init__(
        self,
        n_components: int = 1,
        *,
        covariance_type: str = "full",
        rank: int | None = None,
        method: str = "auto",
        tol: float = 1e-3,
        max_iter: int | None = None,
        n_init: int | None = None,
        shrinkage: float | None = None,
        reg_covar: Any = None,
        init_params: str = "auto",
        weights_init: Any = None,
        means_init: Any = None,
        precisions_init: Any = None,
        warm_start: bool = False,
        random_state: Any = None,
        verbose: int = 0,
        verbose_interval: int = 10,
        device: torch.device | str = "cpu",
    ) -> None:
        self._store_parameters(locals())

    def fit(self, X: Any, y: Any = None, sample_weight: Any = None) -> Self:
        """Fit the rows of X. A `sample_weight` of 3 counts as three copies, and `y` is ignored."""
        if self.init_params not in starts.INIT_METHODS:
            raise ValueError(f"init_params must be one of {starts.INIT_METHODS}, got {self.init_params!r}")
        is_warm_start = self.warm_start and self._can_continue()
        rows, random_state = (
            self._validate_rows(X, reset=not is_warm_start),
            check_random_state(self.random_state),
        )
        # "auto" compares its starts within one fit.
        is_single_fit = is_warm_start or self.init_params == "auto" or self.means_init is not None
        fits = []
        for index in range(1 if is_single_fit or self.n_init is None else check_count("n_init", self.n_init)):
            if self.verbose:
                print(f"Initialization {index}")
            model = (
                self.model_.to(self.device)
                if is_warm_start
                else self._create_full_start(rows, sample_weight, random_state)
            )
            fits.append((model, self._run_fit(model, rows, sample_weight, draw_seed(random_state))))
        model, result = max(fits, key=lambda fit: fit[1].log_likelihood or 0.0)
        assert result.log_likelihood is not None
        if is_warm_start and abs(result.log_likelihood - getattr(self, "lower_bound_", math.inf)) < self.tol:
            result = replace(result, reason="converged")  # Even if `max_iter` is too small to show it.
        self.model_, self._fitted_settings = model, self._get_model_settings()
        self.lower_bound_, self.lower_bounds_ = result.log_likelihood, _list_lower_bounds(result)
        self._record_result(result)
        return self

    def partial_fit(self, X: Any, y: Any = None, sample_weight: Any = None) -> Self:
        """Add the rows of X to those fitted so far, by `stm.partial_fit`, which selects its own settings."""
        is_new = not self._can_continue()
        rows, random_state = self._validate_rows(X, reset=is_new), check_random_state(self.random_state)
        model = (
            self._create_start(rows, sample_weight, random_state) if is_new else self.model_.to(self.device)
        )
        partial_fit(model, rows, weights=sample_weight, seed=draw_seed(random_state))
        self.model_, self._fitted_settings = model, self._get_model_settings()
        return self

    def fit_predict(self, X: Any, y: Any = None, sample_weight: Any = None) -> np.ndarray:
        """Fit, and return each row's most responsible component."""
        return self.fit(X, sample_weight=sample_weight).predict(X)

    @torch.no_grad()
    def predict(self, X: Any) -> np.ndarray:
        """The most responsible component for each row."""
        x = self._prepare_input(X)
        return self.model_.predict(x).cpu().numpy()

    @torch.no_grad()
    def predict_proba(self, X: Any) -> np.ndarray:
        """The responsibilities, of shape (n, K)."""
        x = self._prepare_input(X)
        return self.model_.responsibilities(x).cpu().numpy()

    @torch.no_grad()
    def predict_log_proba(self, X: Any) -> np.ndarray:
        """The log responsibilities, of shape (n, K)."""
        x = self._prepare_input(X)
        return self.model_.predict_log_proba(x).cpu().numpy()

    def compute_p_values(self, X: Any) -> np.ndarray:
        """For each row, the probability that a row from the model has a lower density."""
        x = self._prepare_input(X)
        return self.model_.compute_p_values(x).cpu().numpy()

    @torch.no_grad()
    def score_samples(self, X: Any) -> np.ndarray:
        """log p(x) for each row."""
        x = self._prepare_input(X)
        return self.model_.log_prob(x).cpu().numpy()

    def score(self, X: Any, y: Any = None) -> float:
        """The mean of log p(x)."""
        return float(self.score_samples(X).mean(dtype=float))

    @torch.no_grad()
    def aic(self, X: Any) -> float:
        """Akaike's criterion. Lower is better."""
        x = self._prepare_input(X)
        return self.model_.aic(x)

    @torch.no_grad()
    def bic(self, X: Any) -> float:
        """The Bayesian criterion. Lower is better."""
        x = self._prepare_input(X)
        return self.model_.bic(x)

    @torch.no_grad()
    def sample(self, n_samples: int = 1) -> tuple[np.ndarray, np.ndarray]:
        """Return random rows and their component labels."""
        check_is_fitted(self)
        check_count("n_samples", n_samples)
        seed = self._draw_seed()
        generator = torch.Generator(self.model_.device).manual_seed(seed)
        rows, labels = self.model_.mixture().sample_with_labels(n_samples, generator)
        return rows.to(self.model_.dtype).cpu().numpy(), labels.cpu().numpy()

    def _get_model_settings(self) -> dict[str, Any]:
        return {name: getattr(self, name, None) for name in _MODEL_SETTINGS}

    def _can_continue(self) -> bool:
        """Return whether there is a fitted model with the form that the parameters now describe."""
        settings = self._get_model_settings()
        return self.__sklearn_is_fitted__() and settings == getattr(self, "_fitted_settings", settings)

    def _create_model(self, rows: np.ndarray, component_count: int, **options: Any) -> modules.MixtureModel:
        return self._create_module(
            self._model_type, rows, component_count, structure=self.covariance_type, rank=self.rank, **options
        )

    def _create_start(
        self, rows: np.ndarray, weights: Any, random_state: np.random.RandomState
    ) -> modules.MixtureModel:
        """Return a new model with any initial means that the parameters specify. A fit sets the others."""
        model, means = self._create_model(rows, self.n_components), self.means_init
        if means is None and self.init_params != "auto":
            means = starts.draw_initial_means(
                rows, weights, self.n_components, self.init_params, random_state
            )
        if means is not None:
            means = starts.convert_initial_value("means_init", means, tuple(model.means.shape))
            model.means.detach().copy_(torch.from_numpy(means))
        return model

    def _create_full_start(
        self, rows: np.ndarray, weights: Any, random_state: np.random.RandomState
    ) -> modules.MixtureModel:
        """Return `_create_start`, initialised if weights or precisions are given, or if no step follows."""
        model = self._create_start(rows, weights, random_state)
        values = {
            name: value
            for name in ("weights_init", "precisions_init")
            if (value := getattr(self, name)) is not None
        }
        if values or self.max_iter == 0:
            options = {"starts": self.n_init, "shrinkage": self.shrinkage, "floor": self.reg_covar}
            initialise(
                model, rows, weights=weights, seed=draw_seed(random_state), distributed=False, **options
            )
            starts.assign_initial_values(model, values)
        return model

    def _run_fit(self, model: modules.MixtureModel, rows: np.ndarray, weights: Any, seed: int) -> FitResult:
        if self.max_iter == 0:
            return FitResult(self.method, "max_iter", [], 0, -math.inf, None)
        callbacks = [self._print_progress] if self.verbose else []
        options = self._create_fit_options(
            method=self.method, weights=weights, starts=self.n_init, seed=seed, callbacks=callbacks
        )
        result = fit_rows(model, rows, options)
        if self.verbose:
            print(f"Initialization {'converged' if result.converged else 'did not converge'}.")
        return result

    def _print_progress(self, model: torch.nn.Module, record: Record) -> None:
        if record.iteration % check_count("verbose_interval", self.verbose_interval) == 0:
            details = f"\t time {record.seconds:.5f}s\t lower bound {record.log_likelihood:.5f}"
            print(f"  Iteration {record.iteration}{details if self.verbose > 1 else ''}")


def _list_lower_bounds(result: FitResult) -> list[float | None]:
    """Return the mean log-likelihood after each check. A record holds that from before its step."""
    return [*(record.log_likelihood for record in result.history[1:]), result.log_likelihood][
        : result.iterations
    ]


class GaussianMixture(_MixtureEstimator):
    """A mixture of Gaussians that replaces `sklearn.mixture.GaussianMixture`, fitted by `stm.fit`.

    Args:
        n_components: The number of components, K.
        covariance_type: "full", "tied", "diag", "spherical" or "low-rank".
        rank: The rank of a "low-rank" covariance. By default ⌊√d⌋.
        method: "auto", "em", "mmf", "online", "palm", "ipalm", "spring" or "ispring".
        tol: The minimum gain in nats per row that counts as progress.
        max_iter: The maximum number of steps. With 0 the model is only initialised.
        n_init: The number of initialisations to compare. By default up to 32.
        shrinkage: The pseudo-count that shrinks each component towards the average scatter shape.
        reg_covar: The variance floor, for all columns or per column. By default from their resolution.
        init_params: "auto" for the starts of `stm.fit`, or scikit-learn's initial means by "kmeans",
            "k-means++", "random" or "random_from_data". Each of `n_init` such starts is fitted in full.
        weights_init: The initial weights (K,).
        means_init: The initial means (K, d).
        precisions_init: The initial precisions, with the shape of `precisions_`.
        warm_start: Whether a second `fit` continues from the first, unless the model's form has changed.
        random_state: Seeds the initialisation, the minibatches and `sample`.
        verbose: 1 prints the progress, and 2 adds times and likelihoods.
        verbose_interval: The number of steps between such lines.
        device: The torch device to compute on.

    Fitting sets `weights_`, `means_`, `covariances_`, `precisions_`, `precisions_cholesky_`, `converged_`,
    `n_iter_`, `lower_bound_` and `lower_bounds_` as scikit-learn does. `model_` is the `stm.GaussianMixture`.

    >>> GaussianMixture(2).fit([[0.0], [1.0], [2.0], [50.0], [51.0], [52.0]]).weights_.round(2)
    array([0.5, 0.5])
    """

    _model_type = modules.GaussianMixture


class StudentTMixture(_MixtureEstimator):
    """A mixture of Student-t distributions as a scikit-learn estimator, fitted by `stm.fit`.

    Args:
        n_components: The number of components, K.
        nu: Fixed degrees of freedom for all components. By default each learns its own.
        covariance_type: "full", "tied", "diag", "spherical" or "low-rank".
        rank: The rank of a "low-rank" covariance. By default ⌊√d⌋.
        method: "auto", "em", "mmf", "online", "palm", "ipalm", "spring" or "ispring".
        tol: The minimum gain in nats per row that counts as progress.
        max_iter: The maximum number of steps. With 0 the model is only initialised.
        n_init: The number of initialisations to compare. By default up to 32.
        shrinkage: The pseudo-count that shrinks each component towards the average scatter shape.
        reg_covar: The variance floor, for all columns or per column. By default from their resolution.
        init_params: "auto" for the starts of `stm.fit`, or scikit-learn's initial means by "kmeans",
            "k-means++", "random" or "random_from_data". Each of `n_init` such starts is fitted in full.
        weights_init: The initial weights (K,).
        means_init: The initial means (K, d).
        precisions_init: The initial precisions, with the shape of `precisions_`.
        warm_start: Whether a second `fit` continues from the first, unless the model's form has changed.
        random_state: Seeds the initialisation, the minibatches and `sample`.
        verbose: 1 prints the progress, and 2 adds times and likelihoods.
        verbose_interval: The number of steps between such lines.
        device: The torch device to compute on.

    Fitting sets `nu_`, and the attributes of scikit-learn's `GaussianMixture`. Of those, `covariances_` holds
    the scatter matrices Σ: the covariances are Σ ν/(ν − 2), and only exist for ν > 2. `model_` is the
    `stm.StudentTMixture`.

    >>> StudentTMixture(2, nu=4.0).fit([[0.0], [1.0], [2.0], [50.0], [51.0], [52.0]]).nu_
    array([4., 4.])
    """

    _model_type = modules.StudentTMixture
    nu: float | None
    nu_ = ParameterArray()

    def __init__(
        self,
        n_components: int = 1,
        *,
        nu: float | None = None,
        covariance_type: str = "full",
        rank: int | None = None,
        method: str = "auto",
        tol: float = 1e-3,
        max_iter: int | None = None,
        n_init: int | None = None,
        shrinkage: float | None = None,
        reg_covar: Any = None,
        init_params: str = "auto",
        weights_init: Any = None,
        means_init: Any = None,
        precisions_init: Any = None,
        warm_start: bool = False,
        random_state: Any = None,
        verbose: int = 0,
        verbose_interval: int = 10,
        device: torch.device | str = "cpu",
    ) -> None:
        self._store_parameters(locals())

    def _create_model(self, rows: np.ndarray, component_count: int, **options: Any) -> modules.MixtureModel:
        return super()._create_model(rows, component_count, nu=self.nu)
