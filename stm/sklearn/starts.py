"""scikit-learn's ways to initialise a mixture: `init_params`, and given initial parameters."""

from typing import Any

import numpy as np
from sklearn import mixture

from stm.data import tables
from stm.mixtures.conversion import assign_sklearn_attribute, build_sklearn_attributes
from stm.mixtures.modules import MixtureModel

INIT_METHODS = ("auto", "kmeans", "k-means++", "random", "random_from_data")
_REG_COVAR = 1.0  # Any value that keeps the unused variances positive, whatever their rounding error.


def draw_initial_means(
    rows: np.ndarray, weights: Any, component_count: int, method: str, random_state: np.random.RandomState
) -> np.ndarray:
    """Return the means that scikit-learn starts from, for the rows of non-zero weight without their NaN."""
    if np.shape(weights) == (len(rows),):
        rows = rows[np.asarray(weights) > 0]
    masked = np.ma.masked_invalid(rows)
    estimator = mixture.GaussianMixture(
        component_count,
        covariance_type="spherical",
        reg_covar=_REG_COVAR,
        max_iter=0,
        init_params=method,
        random_state=random_state,
    )
    return estimator.fit(masked.filled(masked.mean(0).filled(0.0)).astype(float)).means_


def convert_initial_value(name: str, value: Any, shape: tuple[int, ...]) -> np.ndarray:
    """Return the parameter `name`, such as "means_init", as a finite array of `shape`."""
    array = tables.as_array(value).astype(float)
    if array.shape != shape:
        raise ValueError(f"{name} must have shape {shape}, got {array.shape}")
    if not np.isfinite(array).all():
        raise ValueError(f"{name} must be finite, got {array}")
    return array


def assign_initial_values(model: MixtureModel, values: dict[str, Any]) -> None:
    """Set the parts of an initialised `model` from `values`, by parameter name such as "weights_init"."""
    attributes = build_sklearn_attributes(model.mixture())
    for name, value in values.items():
        attribute = name.removesuffix("init")
        array = convert_initial_value(name, value, attributes[attribute].shape)
        try:
            assign_sklearn_attribute(model, attribute, array)
        except ValueError as error:
            raise ValueError(f"{name} is invalid: {error}") from error
