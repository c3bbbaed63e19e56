"""The input validation and the fit that all estimators share."""

import inspect
import warnings
from typing import Any

import numpy as np
import torch
from sklearn.base import BaseEstimator
from sklearn.exceptions import ConvergenceWarning
from sklearn.utils import Tags, check_random_state
from sklearn.utils.validation import check_array, check_is_fitted, validate_data

from stm.data import tables
from stm.fitting.options import FitOptions
from stm.mixtures.modules import MixtureModel
from stm.monitoring.records import FitResult
from stm.numerics.private_generator import PrivateGenerator

_ARRAY_OPTIONS = {"dtype": [np.float64, np.float32], "ensure_all_finite": False}


class ModelEstimator(BaseEstimator):
    """An estimator whose fitted state is the module `model_`. Its rows may have missing values."""

    model_: Any
    tol: float
    max_iter: int | None
    shrinkage: float | None
    reg_covar: Any
    random_state: Any
    device: torch.device | str

    @torch.no_grad()
    def impute(self, X: Any) -> np.ndarray:
        """Return the rows with each missing value replaced by its conditional mean."""
        rows = self._prepare_input(X)
        return self.model_.impute(rows).cpu().numpy()

    def __sklearn_tags__(self) -> Tags:
        tags = super().__sklearn_tags__()
        tags.input_tags.allow_nan = True
        return tags

    def __sklearn_is_fitted__(self) -> bool:
        return "model_" in vars(self)

    def __setstate__(self, state: dict[str, Any]) -> None:
        """Give the parameters that an earlier version's pickle lacks their defaults."""
        parameters = inspect.signature(type(self)).parameters
        super().__setstate__({name: parameter.default for name, parameter in parameters.items()} | state)

    def _store_parameters(self, arguments: dict[str, Any]) -> None:
        """Store a constructor's `locals()`. scikit-learn reads the parameters from its signature."""
        self.__dict__.update({name: value for name, value in arguments.items() if name != "self"})

    def _draw_seed(self) -> int:
        return draw_seed(check_random_state(self.random_state))

    def _create_module(
        self, model_type: type[MixtureModel], rows: np.ndarray, component_count: int, **options: Any
    ) -> MixtureModel:
        with PrivateGenerator():  # The constructor draws means.
            model = model_type(component_count, rows.shape[1], dtype=torch.from_numpy(rows).dtype, **options)
        model.column_names = tuple(getattr(self, "feature_names_in_", ())) or None
        return model.to(self.device)

    def _create_fit_options(self, **options: Any) -> FitOptions:
        shared: dict[str, Any] = {
            "tol": self.tol,
            "max_iter": self.max_iter,
            "shrinkage": self.shrinkage,
            "floor": self.reg_covar,
        }
        return FitOptions(**shared | options, distributed=False)

    def _record_result(self, result: FitResult) -> None:
        self.converged_, self.n_iter_ = result.converged, result.iterations
        if result.iterations and not result.converged:
            warnings.warn(
                f"the fit did not converge in {result.iterations} steps: increase max_iter or tol",
                ConvergenceWarning,
                stacklevel=3,
            )

    def _validate_rows(self, X: Any, reset: bool = False) -> np.ndarray:
        """Return `X` as a new float array, with NaN for None, pandas' NA and masked entries."""
        # scikit-learn would drop a mask, and would not name an invalid column.
        if hasattr(X, "columns") or np.ma.isMaskedArray(X):
            validate_data(self, X, reset=reset, skip_check_array=True)
            rows = check_array(tables.as_tensor(X, allow_missing=True).numpy(), **_ARRAY_OPTIONS)
        else:
            rows = validate_data(self, X, reset=reset, **_ARRAY_OPTIONS)
        return tables.as_tensor(rows, allow_missing=True).numpy()

    def _prepare_input(self, X: Any) -> torch.Tensor:
        """Check that the estimator is fitted, and return the validated rows on the model's device."""
        check_is_fitted(self)
        rows, model = self._validate_rows(X), self.model_
        if model.device.type != "cpu" and np.isnan(rows).any():
            model.expects_missing_values = True
        return torch.from_numpy(rows).to(model.device)


def draw_seed(random_state: np.random.RandomState) -> int:
    return int(random_state.randint(np.iinfo(np.int32).max))
