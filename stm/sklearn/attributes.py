"""scikit-learn's fitted attributes, such as `means_`, as views of a module that follows changes to them."""

from typing import Any

import numpy as np
import torch
from sklearn.utils.validation import check_is_fitted

from stm.mixtures.conversion import assign_sklearn_attribute, build_sklearn_attributes
from stm.mixtures.modules import MixtureModel
from stm.sklearn.base import ModelEstimator

_MATRIX_NAMES = ("covariances_", "precisions_", "precisions_cholesky_")


class ParameterArray:
    """A fitted attribute whose changes, by assignment or in place, are written to the estimator's `model_`.

    The estimator's `_snapshots` hold a copy of each array that was accessed, which reveals changes in place.
    As in scikit-learn, changing one of the three matrix attributes does not update the other two.
    """

    def __set_name__(self, owner: type, name: str) -> None:
        self.name = name

    def __get__(self, estimator: Any, owner: type | None = None) -> Any:
        if estimator is None:
            return self
        if self.name not in vars(estimator):
            check_is_fitted(estimator)
        array = vars(estimator)[self.name]
        if estimator.__sklearn_is_fitted__() and self.name not in estimator._snapshots:
            estimator._snapshots[self.name] = array.copy()
        return array

    def __set__(self, estimator: Any, value: Any) -> None:
        array = np.array(value, dtype=float)
        if not estimator.__sklearn_is_fitted__():
            vars(estimator)[self.name] = array
            estimator._build_from_attributes()
            return
        if array.shape != (shape := self.__get__(estimator).shape):
            raise ValueError(f"{self.name} must have shape {shape}, got {array.shape}")
        assign_sklearn_attribute(vars(estimator)["model_"], self.name, array)
        vars(estimator)[self.name], estimator._snapshots[self.name] = array, array.copy()


class AttributeEstimator(ModelEstimator):
    """An estimator with the attributes of scikit-learn's mixtures. Assigning them replaces a fit."""

    _snapshots: dict[str, np.ndarray]
    weights_ = ParameterArray()
    means_ = ParameterArray()
    covariances_ = ParameterArray()
    precisions_ = ParameterArray()
    precisions_cholesky_ = ParameterArray()

    @property
    def model_(self) -> Any:
        """The fitted module, updated with any changes to the attributes such as `means_`."""
        check_is_fitted(self)
        model = vars(self)["model_"]
        for name, snapshot in list(self._snapshots.items()):
            if not np.array_equal(array := vars(self)[name], snapshot):
                assign_sklearn_attribute(model, name, array)
                self._snapshots[name] = array.copy()
        return model

    @model_.setter
    def model_(self, model: MixtureModel) -> None:
        dtype = np.float64 if model.dtype == torch.float64 else np.float32
        arrays = {
            name: array.astype(dtype) for name, array in build_sklearn_attributes(model.mixture()).items()
        }
        self.__dict__.update(arrays, model_=model, _snapshots={})

    def __setstate__(self, state: dict[str, Any]) -> None:
        super().__setstate__(state)
        if "model_" in state and "_snapshots" not in state:  # Pickled by version 0.3.
            self.model_ = state["model_"]

    def _create_model(self, rows: np.ndarray, component_count: int) -> MixtureModel:
        """Return a new module for rows with the column count and dtype of `rows`."""
        raise NotImplementedError

    def _build_from_attributes(self) -> None:
        """Create `model_`, once the weights, the means and one of the matrix attributes are assigned."""
        arrays = {
            name: value
            for name, value in vars(self).items()
            if isinstance(getattr(type(self), name, None), ParameterArray)
        }
        if not (arrays.keys() >= {"weights_", "means_"} and arrays.keys() & _MATRIX_NAMES):
            return
        if (means := arrays["means_"]).ndim != 2:
            raise ValueError(f"means_ must have shape (n_components, n_features), got {means.shape}")
        self.model_, self.n_features_in_ = self._create_model(means, len(means)), means.shape[1]
        for name, array in arrays.items():
            setattr(self, name, array)
        self.model_ = self.model_  # Derives the other matrix attributes.
