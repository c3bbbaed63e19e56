"""Mixture discriminant analysis: one mixture whose components belong to classes."""

import math
from numbers import Integral
from typing import Any, Self

import numpy as np
import torch
from sklearn.base import ClassifierMixin
from sklearn.utils.multiclass import check_classification_targets
from sklearn.utils.validation import (
    _check_sample_weight,
    assert_all_finite,
    check_consistent_length,
    column_or_1d,
)

from stm.data.labels import UNLABELLED
from stm.data.tables import is_missing
from stm.fitting.fit import fit_rows
from stm.fitting.options import FitOptions
from stm.mixtures.modules import FAMILIES, MixtureModel
from stm.monitoring.records import FitResult
from stm.numerics.limits import check_count
from stm.sklearn.base import ModelEstimator

_MAX_FULL_DIM = 1024  # With more columns, "auto" avoids the d³ cost of full matrices.
_AMPLE_ROWS_PER_COLUMN = 20  # In the mean class. With more, separate matrices do not overfit.
_FOLD_COUNT = 3
_MIN_BRIER_GAIN = 4.0  # Two misclassified rows. A smaller gain over the most flexible form is noise.
_FOLD_STEP_COUNT = 6  # Of EM, in each fold.
_COMPONENT_COUNTS = (1, 2, 3, 5, 8, 12, 18)  # Tried for each class, in this order.
_MAX_FAILED_COUNTS = 2  # Consecutive counts without a lower BIC that end the search.
_MIN_ROWS_PER_COMPONENT = 15  # Beyond those that determine its scatter matrix.
_MAX_SEARCH_ROWS = 5000  # Of each class.
_SEARCH_TOLERANCE = 0.03  # Nats per row. The joint fit converges further.
_SEARCH_STARTS = 2


class MixtureClassifier(ClassifierMixin, ModelEstimator):
    """A classifier that models each class by a mixture. Rows may have missing values, and may be unlabelled.

    With one Gaussian per class it is quadratic discriminant analysis, with the covariances shrunk towards
    their average; with `covariance_type="tied"` it is linear discriminant analysis.

    Args:
        n_components: The number of components of every class, or a sequence in the order of `classes_`.
            "auto" selects each class's number by BIC.
        family: "student-t", which is robust to outliers, or "gaussian". "auto" is the former, unless rows
            are few and cross-validation prefers the latter.
        covariance_type: "full", "tied", "diag", "spherical" or "low-rank". "auto" chooses likewise between
            "full" and "tied", or for more than 1,024 columns between "low-rank" and "diag".
        rank: The rank of a "low-rank" covariance. By default ⌊√d⌋.
        unlabelled: The label of rows without a class, besides None and NaN. It is an ordinary class if `y`
            has only one other, as with labels −1 and 1.
        tol: The minimum gain in nats per row that counts as progress.
        max_iter: The maximum number of steps.
        shrinkage: The pseudo-count that shrinks each component towards the average scatter shape.
        reg_covar: The variance floor, for all columns or per column. By default from their resolution.
        random_state: Seeds the initialisation.
        device: The torch device to compute on.

    Fitting sets `classes_`, `n_components_` (of each class), `family_`, `covariance_type_`, `converged_` and
    `n_iter_`. `model_` is the mixture of all components, class by class.

    >>> rows = [[0.0], [1.0], [2.0], [50.0], [51.0], [52.0]]
    >>> classifier = MixtureClassifier().fit(rows, ["low", None, None, "high", None, None])
    >>> classifier.predict([[3.0], [49.0]]).tolist()
    ['low', 'high']
    """

    n_components: Any
    family: str
    covariance_type: str
    rank: int | None
    unlabelled: Any

    def __init__(
        self,
        n_components: Any = "auto",
        *,
        family: str = "auto",
        covariance_type: str = "auto",
        rank: int | None = None,
        unlabelled: Any = -1,
        tol: float = 1e-3,
        max_iter: int | None = None,
        shrinkage: float | None = None,
        reg_covar: Any = None,
        random_state: Any = None,
        device: torch.device | str = "cpu",
    ) -> None:
        self._store_parameters(locals())

    def fit(self, X: Any, y: Any, sample_weight: Any = None) -> Self:
        """Fit the rows of X and their labels `y`. A `sample_weight` of 3 counts as three copies."""
        rows = self._validate_rows(X, reset=True)
        self.classes_, labels = _encode_labels(y, self.unlabelled)
        check_consistent_length(rows, labels)
        weights = _check_sample_weight(sample_weight, rows, dtype=float, ensure_non_negative=True)
        (rows, labels, weights), seed = _merge_duplicates(rows, labels, weights), self._draw_seed()
        counts = self._validate_component_counts()

        self.family_, self.covariance_type_ = self._select_form(rows, labels, weights, seed)
        # One component per class assigns the unlabelled rows, which the search for more components needs.
        result = self._fit_single_components(rows, labels, weights, seed=seed)
        if counts != self.n_components_.tolist():
            classes = np.where(labels == UNLABELLED, self.model_.predict(rows).cpu().numpy(), labels)
            class_means = [
                self._find_component_means(
                    rows[classes == index], weights[classes == index], index, count, seed
                )
                for index, count in enumerate(counts)
            ]
            if (counts := [len(means) for means in class_means]) != self.n_components_.tolist():
                result = self._fit_jointly(
                    rows, labels, weights, counts, np.concatenate(class_means), seed=seed
                )
        self._record_result(result)
        return self

    def predict(self, X: Any) -> np.ndarray:
        """The most probable class of each row."""
        indices = self.predict_log_proba(X).argmax(1)
        return self.classes_[indices]

    def predict_proba(self, X: Any) -> np.ndarray:
        """The class probabilities, of shape (n, classes)."""
        return np.exp(self.predict_log_proba(X))

    def predict_log_proba(self, X: Any) -> np.ndarray:
        """The log class probabilities, of shape (n, classes)."""
        return self._compute_log_probabilities(self._prepare_input(X))

    @torch.no_grad()
    def _compute_log_probabilities(self, rows: np.ndarray | torch.Tensor) -> np.ndarray:
        parts = self.model_.predict_log_proba(rows).split(self.n_components_.tolist(), 1)
        return torch.stack([part.logsumexp(1) for part in parts], 1).cpu().numpy()

    def _validate_component_counts(self) -> list[Any]:
        """Return the number of components of each class, or None where it is to be selected."""
        counts, class_count = self.n_components, len(self.classes_)
        if isinstance(counts, str) and counts == "auto":
            return [None] * class_count
        counts = [counts] * class_count if isinstance(counts, Integral) else counts
        if np.shape(counts) != (class_count,):
            raise ValueError(
                f"n_components must be 'auto', an integer, or one for each of {class_count} classes, "
                f"got {counts!r}"
            )
        return [check_count("n_components", count) for count in counts]

    def _list_forms(self, dim: int) -> list[tuple[str, str]]:
        """Return the pairs of a family and a structure that the parameters allow, the most flexible first."""
        if self.family not in ("auto", *FAMILIES):
            raise ValueError(f"family must be 'auto' or one of {list(FAMILIES)}, got {self.family!r}")
        structures: tuple[str, ...] = ("full", "tied") if dim <= _MAX_FULL_DIM else ("low-rank", "diag")
        if self.covariance_type != "auto" or self.rank is not None:
            structures = ("low-rank" if self.covariance_type == "auto" else self.covariance_type,) * 2
        flexible, simple = ("student-t", "gaussian") if self.family == "auto" else (self.family,) * 2
        return list(
            dict.fromkeys([(flexible, structures[0]), (simple, structures[0]), (simple, structures[1])])
        )

    def _select_form(
        self, rows: np.ndarray, labels: np.ndarray, weights: np.ndarray, seed: int
    ) -> tuple[str, str]:
        """Return the form with the lowest cross-validated Brier score, or on many rows the most flexible."""
        forms, class_count = self._list_forms(rows.shape[1]), len(self.classes_)
        if len(forms) == 1 or len(rows) >= _AMPLE_ROWS_PER_COLUMN * rows.shape[1] * class_count:
            return forms[0]
        folds, errors = _assign_folds(labels, seed), np.zeros(len(forms))
        for index, form in enumerate(forms):
            self.family_, self.covariance_type_ = form
            for is_held_out in (folds == fold for fold in np.unique(folds[folds >= 0])):
                training_data = (array[~is_held_out] for array in (rows, labels, weights))
                self._fit_single_components(*training_data, seed=seed, max_iter=_FOLD_STEP_COUNT)
                residuals = np.exp(self._compute_log_probabilities(rows[is_held_out]))
                residuals -= labels[is_held_out, None] == np.arange(class_count)
                errors[index] += weights[is_held_out] @ np.square(residuals).sum(1)
        return forms[errors.argmin() if errors.min() < errors[0] - _MIN_BRIER_GAIN else 0]

    def _create_model(self, rows: np.ndarray, component_count: int) -> MixtureModel:
        options = {"structure": self.covariance_type_, "rank": self.rank}
        return self._create_module(FAMILIES[self.family_], rows, component_count, **options)

    def _fit_single_components(
        self, rows: np.ndarray, labels: np.ndarray, weights: np.ndarray, **options: Any
    ) -> FitResult:
        """Set `model_` to a fit with one component for each class."""
        class_count, is_labelled = len(self.classes_), (labels != UNLABELLED).all()
        means = _compute_class_means(rows, labels, weights, class_count) if is_labelled else None
        return self._fit_jointly(rows, labels, weights, [1] * class_count, means, **options)

    def _fit_jointly(
        self,
        rows: np.ndarray,
        labels: np.ndarray,
        weights: np.ndarray,
        counts: list[int],
        means: np.ndarray | None,
        **options: Any,
    ) -> FitResult:
        """Set `model_` to a fit with `counts` components for the classes, from any initial `means`."""
        model = self._create_model(rows, sum(counts))
        if means is not None:
            model.means.detach().copy_(torch.from_numpy(means))
        component_classes = np.repeat(np.arange(len(counts)), counts).tolist()
        options |= {"weights": weights, "labels": labels, "component_classes": component_classes}
        result = fit_rows(model, rows, self._create_fit_options(**options))
        self.model_, self.n_components_ = model, np.array(counts)
        return result

    def _find_component_means(
        self, rows: np.ndarray, weights: np.ndarray, index: int, count: int | None, seed: int
    ) -> np.ndarray:
        """Return the means of `count` components, or of the best number, for the `rows` of class `index`."""
        class_mean = self.model_.means[index : index + 1].numpy(force=True)
        if count and count > len(rows):
            raise ValueError(
                f"n_components={count} exceeds the {len(rows)} distinct rows of class {self.classes_[index]}"
            )
        selection = np.random.default_rng(seed).permutation(len(rows))[:_MAX_SEARCH_ROWS]
        rows, weights = rows[selection], weights[selection]
        min_rows = _MIN_ROWS_PER_COMPONENT + self.model_.structure_type.rows_needed(
            rows.shape[1], self.model_.rank
        )
        counts = [count] if count else [k for k in _COMPONENT_COUNTS if k * min_rows <= len(rows)]
        if max(counts, default=1) == 1:
            return class_mean
        rows = np.where(np.isnan(rows).all(0), class_mean, rows)  # A class may lack a column altogether.
        options = FitOptions(
            weights=weights,
            tol=_SEARCH_TOLERANCE,
            starts=_SEARCH_STARTS,
            floor=self.reg_covar,
            seed=seed,
            distributed=False,
        )
        row_count, criteria, models = max(weights.sum(), len(rows)), [], []
        for component_count in counts:
            models.append(model := self._create_model(rows, component_count))
            log_likelihood = fit_rows(model, rows, options).log_likelihood
            assert log_likelihood is not None
            criteria.append(model.n_parameters * math.log(row_count) - 2 * row_count * log_likelihood)
            if len(criteria) - np.argmin(criteria) > _MAX_FAILED_COUNTS:
                break
        return models[np.argmin(criteria)].means.numpy(force=True)


def _encode_labels(y: Any, unlabelled: Any) -> tuple[np.ndarray, np.ndarray]:
    """Return the sorted classes in `y`, and each row's class index or `UNLABELLED`."""
    if y is None:
        raise ValueError("MixtureClassifier requires y to be passed, but the target y is None")
    is_text = isinstance(y, list | tuple) and any(isinstance(label, str) for label in y)
    y = column_or_1d(np.asarray(y, dtype=object if is_text else None), warn=True)  # Keeps −1 among strings.
    is_known = np.array([not is_missing(label) and label == label for label in y.tolist()], dtype=bool)
    is_labelled = is_known.copy()
    is_labelled[is_known] = [label != unlabelled for label in y[is_known].tolist()]
    if len(set(y[is_labelled].tolist())) < 2 and y.dtype != object:
        is_labelled = is_known
    if not is_labelled.any():
        raise ValueError(f"Input y contains NaN, None or {unlabelled!r} in every row: label at least one")
    known_labels = np.array(y[is_labelled].tolist()) if y.dtype == object else y[is_labelled]
    assert_all_finite(known_labels, input_name="y")
    check_classification_targets(known_labels)
    labels = np.full(len(y), UNLABELLED)
    classes, labels[is_labelled] = np.unique(known_labels, return_inverse=True)
    return classes, labels


def _merge_duplicates(
    rows: np.ndarray, labels: np.ndarray, weights: np.ndarray
) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Return the distinct labelled rows of positive weight, sorted, with their total weights.

    Then neither the order of the rows nor the choice between copies and weights affects a fit.
    """
    table = np.column_stack([rows, labels.astype(rows.dtype)])[weights > 0]
    keys = table.view((np.void, table.shape[1] * table.itemsize))[:, 0]
    _, indices, inverse = np.unique(keys, return_index=True, return_inverse=True)
    return table[indices, :-1], table[indices, -1].astype(int), np.bincount(inverse, weights[weights > 0])


def _assign_folds(labels: np.ndarray, seed: int) -> np.ndarray:
    """Return each row's fold, stratified by class. It is −1 for an unlabelled row and a class's only row."""
    folds, order = np.full(len(labels), -1), np.random.default_rng(seed).permutation(len(labels))
    for label in np.unique(labels[labels != UNLABELLED]):
        if len(members := order[labels[order] == label]) > 1:
            folds[members] = np.arange(len(members)) % _FOLD_COUNT
    return folds


def _compute_class_means(
    rows: np.ndarray, labels: np.ndarray, weights: np.ndarray, class_count: int
) -> np.ndarray:
    """Return each class's weighted mean. Where it has no observed value, that is the mean of all rows."""
    is_observed, sums = ~np.isnan(rows), np.zeros((2, class_count, rows.shape[1]))
    for index in range(class_count):
        members = labels == index
        sums[:, index] = (
            weights[members] @ np.nan_to_num(rows[members]),
            weights[members] @ is_observed[members],
        )
    sums = np.where(sums[1] > 0, sums, sums.sum(1, keepdims=True))
    return sums[0] / np.where(sums[1] > 0, sums[1], 1.0)
