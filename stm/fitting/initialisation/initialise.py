"""`stm.initialise`: a mixture's initial parameters, variance floor and shrinkage, from its data."""

import math
import reprlib
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from stm import kernels
from stm.data.column_names import align_columns
from stm.data.samples import Samples, load_batched_rows
from stm.fitting.initialisation import kmeans
from stm.fitting.initialisation.column_statistics import ColumnStatistics
from stm.fitting.initialisation.feature_transforms import stack_features
from stm.fitting.initialisation.filling import fill_missing_values
from stm.fitting.initialisation.multistart import (
    select_best_start,
)
from stm.fitting.initialisation.promotion import promote_if_needed
from stm.fitting.initialisation.starts import (
    StartSpec,
    build_starts,
    compute_default_pseudo_count,
    compute_min_start_mass,
    summarise_clusters,
)
from stm.kernels.calls import replay_nested_call
from stm.mixtures.modules import MixtureModel
from stm.mixtures.shrinkage import Shrinkage
from stm.numerics.collectives import ProcessGroup
from stm.numerics.limits import check_count
from stm.numerics.linalg import to_widest_float, use_full_precision

_STARTS_PER_COMPONENT = 8
_MAX_STARTS = 32
_MULTISTART_MULTIPLICATIONS = 4e8  # Budget for one EM step of all starts: about 20 ms of a CPU core.
_MEMBER_OVERHEAD_ROWS = 150  # The fixed cost of one more member of a batch, in rows.
_SCORE_OVERHEAD_MULTIPLICATIONS = 400  # The cost of a row and component that does not depend on `dim`.
# Default shrinkage is off on data this large, unless the pseudo-counts exceed this fraction of the rows.
_LARGE_DATA_ROWS = 100_000
_NEGLIGIBLE_PRIOR_FRACTION = 0.01
# Subsample sizes. k-means and the column statistics need fewer rows than the scatter matrices do.
_MIN_KMEANS_ROWS = 4096
_KMEANS_ROWS_PER_COMPONENT = 50
_QUANTILE_ROWS_PER_COMPONENT = 16
_SCATTER_OVERSAMPLING = 4  # Multiple of the rows that a scatter matrix needs to be non-singular.
_MAX_SCATTER_ELEMENTS = 2**24


@dataclass(frozen=True)
class InitialisationOptions:
    """The arguments of `stm.initialise` with these names. None selects a data-dependent default.

    Checkpoints store the field names in their identity.
    """

    starts: int | None = None
    shrinkage: float | None = None
    floor: list[float] | None = None

    @classmethod
    def from_arguments(
        cls, dim: int, starts: int | None, shrinkage: float | None, floor: Any
    ) -> InitialisationOptions:
        if shrinkage is not None and not 0 <= shrinkage < math.inf:
            raise ValueError(f"shrinkage must be a finite pseudo-count of at least 0, got {shrinkage}")
        if floor is not None:
            floor = floor.cpu() if isinstance(floor, Tensor) else floor  # Its device may lack float64.
            floor = torch.as_tensor(floor, dtype=torch.float64, device="cpu").flatten()
            if len(floor) not in (1, dim) or not (floor.isfinite() & (floor >= 0)).all():
                raise ValueError(
                    f"floor must be a finite variance of at least 0, or one for each of {dim} columns, "
                    f"got {reprlib.repr(floor.tolist())}"
                )
        return cls(
            None if starts is None else check_count("starts", starts),
            None if shrinkage is None else float(shrinkage),
            None if floor is None else floor.tolist(),
        )


def estimate_multiplications_per_row(model: MixtureModel) -> int:
    """Return the approximate number of multiplications per row in one EM step."""
    scatter_cost = model.dim * model.structure_type.rows_needed(model.dim, model.rank)
    return model.n_components * (scatter_cost + _SCORE_OVERHEAD_MULTIPLICATIONS)


def initialise(
    model: MixtureModel,
    data: Any,
    *,
    weights: Any = None,
    starts: int | None = None,
    shrinkage: float | None = None,
    floor: Any = None,
    seed: int = 0,
    distributed: bool = True,
) -> None:
    """Set a mixture's initial parameters, floor and shrinkage as `stm.fit` does, for a custom training loop.

    Parameters that are frozen, or that were assigned on a new model, are kept. A float32 model becomes
    float64 if the data needs its precision or range, as timestamps do.

    Args:
        model: A `GaussianMixture` or a `StudentTMixture`. A fitted model is reinitialised.
        data: Rows (n, dim): a tensor, array, data frame, Dataset or DataLoader. A few thousand are used.
            For a batch of mixtures, a tensor or array (n, *batch_shape, dim).
        weights: One frequency weight per row: a weight of 3 counts as three copies.
        starts: The number of initialisations to compare. By default up to 32, and fewer for costly models.
        shrinkage: The pseudo-count with which each scatter matrix is shrunk towards the average shape. By
            default d/2 + 2 for full matrices, and 0 on large data.
        floor: The minimum variance, for all columns or for each. By default the quantisation variance of the
            column, step²/12. It is never below 10⁻⁶ of the column's variance within clusters.
        seed: Seeds the subsampling and k-means.
        distributed: Whether the other processes of a `torch.distributed` group call it too, each with its own
            shard. All then get the same start.

    >>> from stm import GaussianMixture
    >>> model = GaussianMixture(2, 1)
    >>> initialise(model, [[0.0], [1.0], [2.0], [50.0], [51.0], [52.0]])
    >>> sorted(model.means.flatten().round().tolist())
    [1.0, 51.0]
    """
    if not isinstance(model, MixtureModel):
        raise TypeError(f"model must be a GaussianMixture or a StudentTMixture, got {type(model).__name__}")
    options = InitialisationOptions.from_arguments(model.dim, starts, shrinkage, floor)
    if model.batch_shape:
        prepare_batched_model(model, data, weights, seed, options, reinitialise=True)
    else:
        data, column_names = align_columns(data, None)
        process_group = ProcessGroup.from_default_group(model.device, distributed)
        samples = Samples(
            data, weights, model.dim, model.dtype, process_group, may_promote=True, allow_missing=True
        )
        prepare_model(model, samples, seed, options, reinitialise=True)
        model.reset_stream()
        model.column_names = column_names


def prepare_batched_model(
    model: MixtureModel,
    data: Any,
    weights: Any,
    seed: int,
    options: InitialisationOptions,
    reinitialise: bool,
) -> tuple[Tensor, Tensor]:
    """Run `_prepare_from_rows` on a batch of mixtures. Return the rows (..., n, d) and weights (..., n)."""
    x, weights = load_batched_rows(data, weights, model.batch_shape, model.dim, model.device)
    if (min_row_count := int(weights.count_nonzero(-1).min())) < model.n_components:
        raise ValueError(
            f"a member of the batch has fewer rows ({min_row_count}) than components ({model.n_components})"
        )
    generator = torch.Generator().manual_seed(seed)
    _prepare_from_rows(model, x, weights, weights.sum(-1), options, generator, reinitialise)
    return x, weights


def prepare_model(
    model: MixtureModel, samples: Samples, seed: int, options: InitialisationOptions, reinitialise: bool
) -> None:
    """Run `_prepare_from_rows` on a subsample of `samples`, then set `samples.dtype` to the model's."""
    component_count, generator = model.n_components, torch.Generator().manual_seed(seed)
    if (row_count := samples.nonzero_weight_count) < component_count:
        raise ValueError(f"the data has fewer rows ({row_count}) than components ({component_count})")
    if samples.process_group.size > 1:
        model.load_state_dict(samples.process_group.broadcast_object(model.state_dict()))  # type: ignore[arg-type]
    subsample_size = _count_kmeans_rows(component_count)
    if reinitialise:
        rows_per_component = _SCATTER_OVERSAMPLING * model.structure_type.rows_needed(model.dim, model.rank)
        scatter_row_count = min(component_count * rows_per_component, _MAX_SCATTER_ELEMENTS // model.dim)
        subsample_size = max(subsample_size, scatter_row_count)
    x, weights = samples.draw_subsample(subsample_size, generator)
    effective_row_count = weights.new_full((), samples.effective_row_count)
    _prepare_from_rows(
        model,
        fill_missing_values(x, weights, samples) if samples.has_missing_values else x,
        weights,
        effective_row_count,
        options,
        generator,
        reinitialise,
        check_rounding=not samples.is_exact_in_float32,
        incomplete_rows=x if samples.has_missing_values else None,
    )
    samples.dtype = model.dtype


@torch.no_grad()
def _prepare_from_rows(
    model: MixtureModel,
    x: Tensor,
    weights: Tensor,
    effective_row_count: Tensor,
    options: InitialisationOptions,
    generator: torch.Generator,
    reinitialise: bool,
    check_rounding: bool = True,
    incomplete_rows: Tensor | None = None,
) -> None:
    """Set the model's floor and shrinkage from rows `x` (..., n, d), and its parameters if `reinitialise`.

    `effective_row_count` is that of the whole data. Clear `check_rounding` if `x` is exact in float32.
    If `x` was filled from `incomplete_rows`, the starts are compared on those.
    """
    fixed = model.fixed_parts()
    kept = fixed | (set() if model.fitted else model.preset_parts())
    start_axis, total_weight, device = len(model.batch_shape), weights.sum(-1)[..., None, None], x.device
    x, weights = x.unsqueeze(-3), weights.unsqueeze(-2) / total_weight
    means = to_widest_float(model.means).unsqueeze(start_axis)
    current = None if reinitialise else model.mixture()
    with use_full_precision(device):
        min_row_count = _QUANTILE_ROWS_PER_COMPONENT * model.n_components
        columns = replay_nested_call(device, ColumnStatistics.from_rows, x, weights, min_row_count)
        if current is not None:
            labels = kernels.predict_labels(x[..., 0, :, :].to(model.dtype), current.components).unsqueeze(-2)
        elif "means" in kept and not model.zero_mean:
            scaled_means = (means - columns.median) / columns.range
            labels = kmeans.find_nearest_centres(columns.winsorise_and_scale(x), scaled_means)[1]
        else:
            start_count = options.starts or _choose_start_count(model, x)
            labels = _cluster_rows(model, x, weights * total_weight, columns, start_count, generator)
        clusters, floor = replay_nested_call(
            device,
            summarise_clusters,
            x,
            weights,
            labels,
            columns,
            means,
            model.zero_mean,
            not options.floor,
        )

        if options.floor is not None:
            floor = floor.maximum(floor.new_tensor(options.floor))
        promote_if_needed(model, x, columns, floor, check_rounding)
        _set_regularisation(model, floor, effective_row_count, options, "structure" in fixed)
        if current is not None:  # The raw parameters encode the scatter relative to the new floor.
            model.assign(current, keep=model.parts.keys() - ({"structure"} - fixed))
            return
        shrinkage = Shrinkage.from_buffers(model.floor.unsqueeze(-2), model.shrinkage[..., None], wait=False)
        x = x.to(model.dtype)
        min_mass = compute_min_start_mass(model.n_components, total_weight)
        spec = StartSpec(
            structure_type=model.structure_type,
            family_type=model.family_type,
            rank=model.rank,
            pseudo_count=compute_default_pseudo_count(model),
            kept_parts=_repeat_parts(model, kept, labels.shape[-2]),
            min_mass=min_mass if model.zero_mean or "means" not in kept else None,
        )
        starts = replay_nested_call(
            device, build_starts, x, weights, total_weight, clusters, shrinkage.floor, spec
        )
        best_start = select_best_start(starts, x, weights.to(x), shrinkage, min_mass, kept, incomplete_rows)
        model.assign(best_start.map(lambda t: t.squeeze(start_axis)), keep=kept)


def _repeat_parts(model: MixtureModel, parts: set[str], start_count: int) -> dict[str, Any]:
    """Return the model's `parts`, expanded along a new start axis of length `start_count`."""
    axis = len(model.batch_shape)

    def repeat_tensor(t: Tensor) -> Tensor:
        return t.unsqueeze(axis).expand(*t.shape[:axis], start_count, *t.shape[axis:])

    values = {part: model.build_part(part) for part in sorted(parts)}
    return {
        part: repeat_tensor(v) if isinstance(v, Tensor) else v.map(repeat_tensor)
        for part, v in values.items()
    }


def _count_kmeans_rows(component_count: int) -> int:
    return max(_MIN_KMEANS_ROWS, _KMEANS_ROWS_PER_COMPONENT * component_count)


def _choose_start_count(model: MixtureModel, x: Tensor) -> int:
    # Zero-mean components overlap, so all starts reach about the same likelihood.
    if model.zero_mean or model.n_components == 1:
        return 1
    row_count = x.shape[:-1].numel() + _MEMBER_OVERHEAD_ROWS * (math.prod(model.batch_shape) - 1)
    start_count = int(_MULTISTART_MULTIPLICATIONS / (row_count * estimate_multiplications_per_row(model)))
    return max(1, min(start_count, _STARTS_PER_COMPONENT * model.n_components, _MAX_STARTS))


@torch.inference_mode()
def _cluster_rows(
    model: MixtureModel,
    x: Tensor,
    weights: Tensor,
    columns: ColumnStatistics,
    start_count: int,
    generator: torch.Generator,
) -> Tensor:
    """Return the labels (..., start_count, n) of `start_count` k-means clusterings."""
    if model.zero_mean:  # Such components differ in their variances, so cluster the log powers.
        power = (x / columns.range).square()
        log_power = (power + 0.5 * power.mean(-1, keepdim=True) + kmeans.EPSILON).log().float()
        features = (log_power - log_power.mean(-2, keepdim=True)).expand(*x.shape[:-3], start_count, -1, -1)
    else:
        features = stack_features(x, weights, columns, model.n_components, start_count, generator)
    stride = max(1, x.shape[-2] // _count_kmeans_rows(model.n_components))
    return kmeans.assign_clusters(features, weights, model.n_components, stride, generator)


def _set_regularisation(
    model: MixtureModel,
    floor: Tensor,
    effective_row_count: Tensor,
    options: InitialisationOptions,
    keep_floor: bool,
) -> None:
    """Set `model.floor` and `model.shrinkage`."""
    if not keep_floor:
        model.floor.copy_(floor.flatten(-3).clamp(min=torch.finfo(model.dtype).tiny))
    if options.shrinkage is not None:
        model.shrinkage.copy_(options.shrinkage / effective_row_count)
    else:
        prior_mass = compute_default_pseudo_count(model) / effective_row_count
        is_small_data = effective_row_count < _LARGE_DATA_ROWS
        is_significant = prior_mass * model.n_components > _NEGLIGIBLE_PRIOR_FRACTION
        model.shrinkage.copy_(prior_mass * (is_small_data | is_significant))
