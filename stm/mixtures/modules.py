"""Mixtures as nn.Modules: scoring, sampling and derived distributions."""

import math
from collections.abc import Callable, Sequence
from typing import Any, Self

import torch
from torch import Tensor

from stm.data import tables
from stm.data.batches import is_row_source, iterate_row_batches
from stm.data.column_names import convert_names_to_indices, select_columns
from stm.mixtures import p_values, univariate
from stm.mixtures.distributions import MixtureDistribution
from stm.mixtures.missing import queries
from stm.mixtures.missing.p_values import compute_marginal_p_values
from stm.mixtures.mixture import Dims, Mixture
from stm.mixtures.parameterised import ParameterisedMixture
from stm.mixtures.scoring_cache import Score, get_cached_mixture, score_with_cache
from stm.mixtures.validation import convert_parameter, convert_to_widest
from stm.numerics.families import NU_FLOOR, Gaussian, RawParameters, StudentT
from stm.numerics.linalg import get_widest_float_dtype, is_grad_required, is_traced, to_widest_float
from stm.numerics.transfers import copy_to_device


class MixtureModel(ParameterisedMixture):
    """The base class of `GaussianMixture` and `StudentTMixture`.

    A subclass for another family sets the class attributes `kind` and `family_type`.

    Rows may have missing values (NaN), and are then scored by the density of their observed values. A tensor
    on a GPU or in a traced graph is searched for NaN only if `expects_missing_values` is True, since that
    synchronises or enlarges the graph. Otherwise such rows score NaN. A fit to incomplete rows sets it.
    """

    expects_missing_values = False

    def log_prob(self, x: Any) -> Tensor:
        """Return log p(x) for rows (..., dim), differentiable in `x` and in the parameters."""
        return self._score_rows(Mixture.log_prob, queries.compute_log_prob, x)

    def responsibilities(self, x: Any) -> Tensor:
        """Return p(k | x), of shape (..., K), differentiable in `x` and in the parameters."""
        return self._score_rows(Mixture.log_joint, queries.compute_log_joint, x).softmax(-1)

    def predict_log_proba(self, x: Any) -> Tensor:
        """Return log p(k | x), of shape (..., K), differentiable and finite where p(k | x) underflows."""
        return self._score_rows(Mixture.log_joint, queries.compute_log_joint, x).log_softmax(-1)

    def compute_p_values(self, x: Any) -> Tensor:
        """Return, for each row of `x`, the probability that a row from the model has a lower density.

        It is a repeatable Monte Carlo estimate, with a standard error of at most about 0.002 at p = 0.05.
        """
        self._check_fitted()
        return self._score_rows(p_values.compute_p_values, compute_marginal_p_values, x, validate=True)

    def impute(self, x: Any) -> Tensor:
        """Return rows `x` with each NaN replaced by its mean given the row's observed values.

        The result is differentiable, and its other entries are those of `x`, unrounded.
        """
        self._check_fitted()
        if is_row_source(x):
            return self._map_batches(self.impute, x)
        if not isinstance(x, Tensor):
            x = tables.as_tensor(select_columns(x, self.column_names), allow_missing=True)
            x = copy_to_device(
                x, self.device, None if x.itemsize <= 4 else get_widest_float_dtype(self.device)
            )
        return self._score_rows(
            lambda _, rows: rows.clone(), queries.impute_rows, x, validate=not is_traced()
        )

    def cdf(self, values: Any) -> Tensor:
        """Return P(x ≤ v) for each v in `values`, if `dim` is 1. It is differentiable."""
        values, dtype = self._convert_elementwise(values)
        return univariate.compute_cdf(get_cached_mixture(self).to_device(values.device), values).to(dtype)

    def icdf(self, probabilities: Any) -> Tensor:
        """Return the quantile at each of `probabilities`, if `dim` is 1. It has no gradient."""
        q, dtype = self._convert_elementwise(probabilities)
        return univariate.compute_quantiles(get_cached_mixture(self).to_device(q.device), q).to(dtype)

    def _convert_elementwise(self, values: Any) -> tuple[Tensor, torch.dtype]:
        """Return the argument of `cdf` or `icdf` in the widest dtype, and the dtype of the result."""
        self._check_fitted()
        if isinstance(values, Tensor):
            return to_widest_float(values), torch.promote_types(values.dtype, self.dtype)
        return convert_to_widest(values, self.means), self.dtype

    @torch.no_grad()
    def predict(self, x: Any) -> Tensor:
        """Return each row's most probable component. Infinity in `x` raises a ValueError."""
        if is_traced():  # a traced graph cannot raise, so non-finite rows get the label −1
            max_scores, labels = self._score_rows(Mixture.log_joint, queries.compute_log_joint, x).max(-1)
            return labels.where(max_scores.isfinite(), -1)
        self._check_fitted()
        return self._score_rows(Mixture.predict_labels, queries.predict_labels, x, validate=True)

    def _map_batches(self, function: Callable[[Any], Tensor], source: Any) -> Tensor:
        """Concatenate `function(batch)` over a DataLoader, Dataset or iterator, on the model's device."""
        results = [
            function(copy_to_device(batch, self.device) if isinstance(batch, Tensor) else batch)
            for batch in iterate_row_batches(source, self.dim)
        ]
        if not results:
            raise ValueError(f"x must yield at least one batch, got an empty {type(source).__name__}")
        return torch.cat(results)

    def _score_rows(self, score: Score, incomplete_score: Score, x: Any, validate: bool = False) -> Tensor:
        """Return `score(mixture, rows)` for `x` (..., dim), broadcast against `batch_shape`.

        `incomplete_score` replaces `score` if `x` has NaN. If `validate`, infinity in a tensor raises too.
        """
        if not isinstance(x, Tensor):
            if is_row_source(x):
                return self._map_batches(lambda b: self._score_rows(score, incomplete_score, b, validate), x)
            x = tables.as_tensor(select_columns(x, self.column_names), self.dtype, allow_missing=True)
            x, is_incomplete = x.to(self.device), queries.has_missing_values(x, is_expected=True)
        elif validate:
            is_incomplete = tables.check_finite(x, allow_missing=True)
        else:
            is_incomplete = queries.has_missing_values(x, self.expects_missing_values)
        rows, shape = self._flatten_rows(x)
        batch, axis = self.batch_shape, len(self.batch_shape)
        if batch:
            broadcast_shape = torch.broadcast_shapes(shape, batch)
            if broadcast_shape[-axis:] != batch:
                raise ValueError(f"x of shape {(*shape, self.dim)} does not match batch_shape={batch}")
            rows = rows.view(*shape, -1).expand(*broadcast_shape, -1)
            rows, shape = rows.reshape(-1, *batch, self.dim).movedim(0, -2), broadcast_shape
        if torch.is_grad_enabled() and not is_traced():
            vars(self)["scored_row_count"] = self.scored_row_count + rows.shape[-2]
        scores = score_with_cache(self, incomplete_score if is_incomplete else score, rows)
        if not batch and len(shape) == 1:
            return scores
        scores = scores.movedim(axis, 0)
        return scores.reshape((*shape, *scores.shape[axis + 1 :]))

    @torch.no_grad()
    def sample(self, n: int, generator: torch.Generator | None = None) -> Tensor:
        """Return `n` independent rows, (n, *batch_shape, dim), drawn with `generator`."""
        return get_cached_mixture(self).sample(n, generator).movedim(-2, 0).to(self.dtype)

    def distribution(self) -> MixtureDistribution:
        """Return the current density as a `torch.distributions` object, differentiable in the parameters.

        It is a `MixtureSameFamily` with dense matrices and `rsample`. With one component it supports
        `kl_divergence` to Gaussians.
        """
        return MixtureDistribution.from_mixture(get_cached_mixture(self), self.dtype)

    @torch.no_grad()
    def marginal(self, dims: Dims | Sequence[str]) -> Self:
        """Return a new model of the coordinates `dims`, which are indices or column names."""
        mixture = get_cached_mixture(self)
        indices = mixture.resolve_dims(convert_names_to_indices(dims, self.column_names))
        model = self.from_mixture(mixture.marginal(indices), self.dtype, self.zero_mean)
        model.column_names = self._select_names(indices)
        return model

    def condition(self, dims: Dims | Sequence[str], values: Any) -> Self:
        """Return a new model of the other coordinates given x[dims] = `values`; a batch for several rows.

        If `values` requires gradients, the new model passes its gradients on, as in `from_parameters`.
        """
        with torch.set_grad_enabled(isinstance(values, Tensor) and is_grad_required(values)):
            mixture = get_cached_mixture(self)
        observed, unobserved = mixture.partition_dims(convert_names_to_indices(dims, self.column_names))
        values = convert_parameter("values", select_columns(values, self._select_names(observed)), self.means)
        model = self.from_mixture(mixture.condition(observed, values), self.dtype)
        model.column_names = self._select_names(unobserved)
        return model

    def _select_names(self, indices: list[int]) -> tuple[str, ...] | None:
        return self.column_names and tuple(self.column_names[index] for index in indices)


class GaussianMixture(MixtureModel):
    """A mixture of Gaussians, p(x) = Σ_k π_k N(x | μ_k, Σ_k). `stm.fit` trains it, and so can any optimizer.

    Args:
        n_components: K, the number of components.
        dim: d, the number of columns.
        zero_mean: Fix all means at zero, as for image patches.
        structure: The form of Σ_k: "full", "tied" (one for all), "diag", "spherical" or "low-rank" (diagonal
            plus a matrix of low rank).
        rank: The rank for "low-rank". By default ⌊√d⌋.
        batch_shape: The shape of a batch of independent mixtures, for rows (..., *batch_shape, d).
        device: The device of the parameters.
        dtype: The dtype of the parameters.

    >>> model = GaussianMixture.from_parameters([1.0], [[0.0]], [[[1.0]]])
    >>> round(model.log_prob(torch.zeros(1)).item(), 4)
    -0.9189
    """

    kind, family_type = "gaussian-mixture", Gaussian


class StudentTMixture(MixtureModel):
    """A mixture of multivariate Student-t distributions, whose heavy tails are robust to outliers.

    p(x) = Σ_k π_k t(x | ν_k, μ_k, Σ_k). `stm.fit` trains it, and so can any optimizer.

    Args:
        n_components: K, the number of components.
        dim: d, the number of columns.
        zero_mean: Fix all means at zero, as for image patches.
        nu: Fixed degrees of freedom for all components. By default they are fitted per component.
        **options: The keywords below.

    Keyword Args:
        structure: The form of Σ_k: "full", "tied" (one for all), "diag", "spherical" or "low-rank" (diagonal
            plus a matrix of low rank).
        rank: The rank for "low-rank". By default ⌊√d⌋.
        batch_shape: The shape of a batch of independent mixtures, for rows (..., *batch_shape, d).
        device: The device of the parameters.
        dtype: The dtype of the parameters.

    >>> cauchy = StudentTMixture.from_parameters([1.0], [[0.0]], [[[1.0]]], nu=[1.0])
    >>> round(1 / cauchy.log_prob(torch.zeros(1)).exp().item(), 4)
    3.1416
    """

    kind, family_type = "student-t-mixture", StudentT

    def __init__(
        self, n_components: int, dim: int, zero_mean: bool = False, *, nu: float | None = None, **options: Any
    ) -> None:
        if nu is not None and not NU_FLOOR < float(nu) < math.inf:
            raise ValueError(f"nu must be finite and above {NU_FLOOR}, got {nu}")
        self.fixed_nu = nu and float(nu)
        super().__init__(n_components, dim, zero_mean, **options)

    def _create_initial_parameters(self, device: torch.device | None = None) -> dict[str, RawParameters]:
        return super()._create_initial_parameters(device) | ({"family": {}} if self.fixed_nu else {})

    def _build_family(self, given: RawParameters | None = None) -> StudentT:
        if self.fixed_nu:
            return StudentT(torch.full_like(to_widest_float(self.logits.detach()), self.fixed_nu))
        return StudentT.from_raw(self.raw("family", given))

    def config(self) -> dict[str, Any]:
        return super().config() | ({"nu": self.fixed_nu} if self.fixed_nu else {})

    @property
    def nu(self) -> Tensor:
        """Each component's degrees of freedom, (K,)."""
        return self._build_family().nu.to(self.dtype)


FAMILIES: dict[str, type[MixtureModel]] = {"student-t": StudentTMixture, "gaussian": GaussianMixture}
