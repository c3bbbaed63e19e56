"""The mixtures from which EM starts, built from clusterings of the rows."""

from dataclasses import replace
from typing import Any, NamedTuple

import torch
from torch import Tensor

from stm.fitting.initialisation import kmeans
from stm.fitting.initialisation.column_statistics import ColumnStatistics
from stm.fitting.initialisation.multistart import fit_scatter_to_labels, reseed_small_components
from stm.mixtures.mixture import Mixture
from stm.mixtures.modules import MixtureModel
from stm.mixtures.scatter import Scatter
from stm.numerics.families import Family
from stm.numerics.linalg import to_widest_float

# A start's component is reseeded if it has both fewer rows and a smaller fraction of the mean weight 1/K.
_MIN_COMPONENT_ROWS = 10
_MIN_COMPONENT_FRACTION = 0.25
_EMPTY_CLUSTER_COUNT = 1e-3  # A pseudo-count that keeps the log weight of an empty cluster finite.


class Clusters(NamedTuple):
    """The clusterings of all S starts."""

    labels: Tensor  # (..., S, n)
    centres: Tensor  # (..., S, K, d)
    robust_weights: Tensor  # (..., S, n)
    within_variances: Tensor  # (..., 1, 1, d): the columns' variances within the first start's clusters.


class StartSpec(NamedTuple):
    """The model's settings that `build_starts` needs."""

    structure_type: type[Scatter]
    family_type: type[Family]
    rank: int | None
    pseudo_count: float
    kept_parts: dict[str, Any]  # Frozen or preset parts, by name.
    min_mass: Tensor | None  # The weight below which a component is reseeded, if any.


def build_starts(
    x: Tensor, weights: Tensor, total_weight: Tensor, clusters: Clusters, floor: Tensor, spec: StartSpec
) -> Mixture:
    """Return one mixture per clustering, with batch shape (..., S)."""
    (labels, centres, robust_weights, within_variances), kept_parts = clusters, spec.kept_parts
    mass = kmeans.sum_by_label(weights[..., None], labels, weights, centres.shape[-2])[1]
    deviations = (within_variances + floor).sqrt().expand_as(centres)
    structure = spec.structure_type.from_raw(spec.structure_type.blank(deviations, spec.rank), floor)
    family = spec.family_type.from_raw(spec.family_type.blank(mass))
    log_weights = (mass + _EMPTY_CLUSTER_COUNT / total_weight).log().log_softmax(-1)
    starts = Mixture(log_weights, to_widest_float(centres.to(x)), structure, family)
    starts = replace(starts, **{part: kept_parts[part] for part in kept_parts.keys() & {"means", "family"}})

    sample_weights = weights * robust_weights if starts.family.heavy else weights.expand_as(robust_weights)
    starts = fit_scatter_to_labels(
        x, sample_weights.to(x), labels, starts, floor, spec.pseudo_count / total_weight
    )
    starts = replace(starts, **kept_parts)
    return (
        starts if spec.min_mass is None else reseed_small_components(starts, spec.min_mass, kept_parts.keys())
    )


@torch.inference_mode()
def summarise_clusters(
    x: Tensor,
    weights: Tensor,
    labels: Tensor,
    columns: ColumnStatistics,
    model_means: Tensor,
    zero_mean: bool,
    cover_ties: bool,
) -> tuple[Clusters, Tensor]:
    """Return robust statistics of the clusters that `labels` define, and the variance floor."""

    def compute_residuals(centres: Tensor) -> Tensor:
        return (
            x if zero_mean else x - centres.gather(-2, labels[..., None].expand(*labels.shape, x.shape[-1]))
        )

    centres = model_means.expand(*labels.shape[:-1], -1, -1)
    if not zero_mean:
        centres = kmeans.average_by_label(
            x.clamp(columns.low, columns.high), labels, weights, columns.median.expand_as(centres)
        )
    squared_distances = (compute_residuals(centres) / columns.range).square().sum(-1).expand_as(labels)
    robust_weights = kmeans.compute_robust_weights(squared_distances, weights, labels, centres.shape[-2])
    if not zero_mean:
        centres = kmeans.average_by_label(x, labels, weights * robust_weights, centres)
    offset = kmeans.compute_geometric_mean(squared_distances, weights)
    sample_weights = (weights * robust_weights / (squared_distances + offset))[..., :1, None, :]
    squared_residuals = compute_residuals(centres)[..., :1, :, :].square()
    within_variances = sample_weights @ squared_residuals / sample_weights.sum(-1, keepdim=True)
    untied_weights = sample_weights.mT * (x != columns.mode)
    untied_variances = (untied_weights * squared_residuals).sum(-2, keepdim=True) / untied_weights.sum(
        -2, keepdim=True
    )
    clusters = Clusters(labels, centres, robust_weights, within_variances)
    return clusters, columns.compute_floor(within_variances, untied_variances.nan_to_num(0.0), cover_ties)


def compute_default_pseudo_count(model: MixtureModel) -> float:
    return model.structure_type.rows_needed(model.dim, model.rank) / 2 + 2


def compute_min_start_mass(component_count: Tensor | int, total_weight: Tensor) -> Tensor:
    """Return the weight below which a start's component can fit its rows too well."""
    return (_MIN_COMPONENT_ROWS / total_weight).clamp(max=_MIN_COMPONENT_FRACTION / component_count)
