"""Conversion to and from scikit-learn's Gaussian mixtures."""

import copy
from dataclasses import replace
from typing import Any

import numpy as np
import torch
from torch import Tensor

from stm.mixtures.mixture import Mixture
from stm.mixtures.modules import GaussianMixture, MixtureModel
from stm.mixtures.parameterised import RELATIVE_FLOOR
from stm.mixtures.scatter import STRUCTURES, Scatter
from stm.mixtures.validation import convert_parameter
from stm.numerics.families import NU_FLOOR, Gaussian, StudentT

_COVARIANCE_TYPES = ("full", "tied", "diag", "spherical")  # the structures that scikit-learn has


def from_sklearn(estimator: Any) -> MixtureModel:
    """Return a new model with the density of a scikit-learn mixture.

    Args:
        estimator: A fitted `sklearn.mixture.GaussianMixture`, or a fitted estimator of `stm.sklearn`. A
            `BayesianGaussianMixture` is refused: its scores are variational bounds, not a mixture's density.
    """
    from sklearn import mixture

    if isinstance(getattr(estimator, "model_", None), MixtureModel):
        return copy.deepcopy(estimator.model_)
    if not isinstance(estimator, mixture.GaussianMixture) or not hasattr(estimator, "covariances_"):
        raise ValueError(
            "estimator must be a fitted sklearn.mixture.GaussianMixture or stm.sklearn estimator, "
            f"got {estimator!r}"
        )
    weights, means, covariances = (
        torch.tensor(array, dtype=torch.float64, device="cpu")
        for array in (estimator.weights_, estimator.means_, estimator.covariances_)
    )
    structure = _build_structure(estimator.covariance_type, covariances, means)
    dtype = torch.from_numpy(estimator.covariances_[:0].copy()).dtype
    model = GaussianMixture.from_mixture(Mixture(weights.log(), means, structure, Gaussian()), dtype)
    model.column_names = tuple(getattr(estimator, "feature_names_in_", ())) or None
    return model


def _build_structure(covariance_type: str, covariances: Tensor, means: Tensor) -> Scatter:
    if covariance_type in ("diag", "spherical"):
        covariances = covariances.view(len(means), -1).expand_as(means)
    else:
        covariances = covariances.view(-1, *covariances.shape[-2:])
    return STRUCTURES[covariance_type](covariances)  # type: ignore[call-arg]


@torch.no_grad()
def assign_sklearn_attribute(model: MixtureModel, name: str, array: np.ndarray) -> None:
    """Set the part of `model` that the attribute `name` describes. `array` must have its shape."""
    mixture, values = model.mixture(), convert_parameter(name, array, model.means)
    part: str
    value: Any
    if name == "means_":
        part, value = "means", values
    elif name == "weights_":
        if (values < 0).any() or not values.any():
            raise ValueError(f"weights_ must be non-negative and not all zero, got {array}")
        part, value = "log_weights", (values / values.sum()).log()
    elif name == "nu_":
        if not model.parts["family"] or (values <= NU_FLOOR).any():
            raise ValueError(f"nu_ must be above {NU_FLOOR}, and the parameter nu must be None, got {array}")
        part, value = "family", StudentT(values)
    else:
        covariances = _convert_to_covariances(name, values, model.structure)
        part, value = "structure", _build_structure(model.structure, covariances.contiguous(), mixture.means)
        model.floor.copy_(model.floor.minimum(RELATIVE_FLOOR / value.inverse_variances().amax(-2)))
    model.assign(replace(mixture, **{part: value}), keep=model.parts.keys() - {part})


def _convert_to_covariances(name: str, values: Tensor, covariance_type: str) -> Tensor:
    if covariance_type not in _COVARIANCE_TYPES:
        raise ValueError(
            f"{name} is read-only for covariance_type={covariance_type!r}: change model_ instead"
        )
    is_diagonal = covariance_type in ("diag", "spherical")
    matrices = values[..., None, None] if is_diagonal else values
    if name == "precisions_cholesky_":
        matrices = matrices @ matrices.mT
    factors, error_codes = torch.linalg.cholesky_ex(matrices)
    if error_codes.any():
        raise ValueError(f"{name} must describe positive definite matrices, got {values.cpu().numpy()}")
    covariances = matrices if name == "covariances_" else torch.cholesky_inverse(factors)
    return covariances.view_as(values)


@torch.no_grad()
def build_sklearn_attributes(mixture: Mixture) -> dict[str, Any]:
    """Return the parameters as arrays with scikit-learn's names and shapes; "full" for other structures."""
    structure = mixture.structure
    if structure.name in ("diag", "spherical"):
        variances = structure.variances() if structure.name == "diag" else structure.variances()[:, 0]
        matrices = [variances, 1 / variances, variances.rsqrt()]
    else:
        matrices = [structure.dense(), structure.precisions, structure.whiteners.mT]
        matrices = [t[0] for t in matrices] if structure.name == "tied" else matrices
    names = ("weights_", "means_", "covariances_", "precisions_", "precisions_cholesky_")
    tensors = [mixture.weights, mixture.means, *matrices]
    attributes = dict(zip(names, tensors, strict=True))
    if isinstance(mixture.family, StudentT):
        attributes["nu_"] = mixture.family.nu
    return {name: tensor.cpu().numpy().copy() for name, tensor in attributes.items()}


@torch.no_grad()
def to_sklearn(model: GaussianMixture) -> Any:
    """Return the fitted `sklearn.mixture.GaussianMixture` that equals a Gaussian mixture.

    Args:
        model: A `stm.GaussianMixture`. A structure that scikit-learn lacks becomes "full".
    """
    from sklearn import mixture

    if not isinstance(model, GaussianMixture):
        raise TypeError(f"scikit-learn has only Gaussian mixtures, but model is a {type(model).__name__}")
    covariance_type = model.structure if model.structure in _COVARIANCE_TYPES else "full"
    estimator = mixture.GaussianMixture(model.n_components, covariance_type=covariance_type)
    attributes = build_sklearn_attributes(model.mixture())
    vars(estimator).update(attributes, n_features_in_=model.dim, converged_=True)
    if model.column_names:
        estimator.feature_names_in_ = np.array(model.column_names, dtype=object)
    return estimator
