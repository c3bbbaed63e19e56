"""Statistics from only the responsibilities that are not negligible.

In high dimensions a row belongs to a few components. Gathering each component's rows then costs far less than
a dense product, and centres them exactly. Shapes depend on the data, so this is for the CPU.
"""

from collections.abc import Iterator, Sequence
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor
from torch.nn.functional import pad

from stm.kernels.operands import ActiveSet, Components, DistanceKernel, Statistics
from stm.numerics.linalg import argsort_labels, get_chunk_size, to_widest_float

# Nats below a row's best score from which a component is dropped: about −log of the dtype's rounding error.
_SCORE_CUTOFFS = {torch.float32: 13.0, torch.float64: 33.0}
_PROBE_ROW_COUNT = 128
_MIN_WORK = 2**27  # n·K·d², below which the loop over components costs more than it saves
MAX_ENTRIES = 2**24  # n·K in one call, which bounds the memory even if no entry is dropped
# Measured costs: a gathered entry takes 4 d² + 5000 units of time, and a dense one d² + 500.
_GATHERED_COST_FACTOR, _GATHERED_OVERHEAD, _DENSE_OVERHEAD = 4, 5000, 500
_COLUMN_MULTIPLE = 8  # CPU products are fastest at multiples of this width
MIN_LOG_RESPONSIBILITY = -50.0  # `exp` is slow where it underflows


class Entries(NamedTuple):
    """Pairs of a row and a component, ordered by component, and the δ of each."""

    pairs: ActiveSet
    delta: Tensor


class ActiveSetsWithMargins(list[ActiveSet]):
    """Active sets for reuse in later steps: the cutoff of component k is `margins[k]` nats lower."""

    def __init__(self, margins: Tensor) -> None:
        self.margins = margins


def should_use_sparse_statistics(x: Tensor, components: Components, distance_kernel: DistanceKernel) -> bool:
    """Whether the sparse path is faster than the dense one, as estimated from a sample of the rows."""
    component_count, dim = components.means.shape
    if not x.is_cpu or len(x) < 2 * _PROBE_ROW_COUNT or len(x) * component_count * dim**2 < _MIN_WORK:
        return False
    entry_count = len(screen_entries(x[:: len(x) // _PROBE_ROW_COUNT], components, distance_kernel).delta)
    sparse_cost = entry_count / _PROBE_ROW_COUNT * (_GATHERED_COST_FACTOR * dim**2 + _GATHERED_OVERHEAD)
    return sparse_cost < component_count * (dim**2 + _DENSE_OVERHEAD)


def screen_entries(
    x: Tensor, components: Components, distance_kernel: DistanceKernel, active_sets: Sequence[ActiveSet] = ()
) -> Entries:
    """Score all pairs, and return those above the cutoff, which any margins of `active_sets` lower."""
    component_count, dim = components.means.shape
    chunk_size = get_chunk_size(2 * max(component_count, dim), x.device)
    cutoff: float | np.ndarray = -_SCORE_CUTOFFS[x.dtype]
    if isinstance(active_sets, ActiveSetsWithMargins):
        cutoff = cutoff - active_sets.margins.to(x).numpy()
    parts = [
        _find_significant_entries(x[i : i + chunk_size], components, distance_kernel, i, cutoff)
        for i in range(0, len(x), chunk_size)
    ]
    rows, labels, delta = (torch.cat(part) for part in zip(*parts, strict=True))
    order, row_counts = argsort_labels(labels), torch.bincount(labels, minlength=component_count)
    return Entries(ActiveSet(rows.index_select(0, order), row_counts), delta.index_select(0, order))


def _find_significant_entries(
    x: Tensor,
    components: Components,
    distance_kernel: DistanceKernel,
    first_row: int,
    cutoff: float | np.ndarray,
) -> Iterator[Tensor]:
    """Row index, component and δ of each entry whose score minus its row's best exceeds `cutoff`."""
    delta = distance_kernel.compute_distances(x)
    scores = components.family.to(x).log_kernel(delta, x.shape[1], rough=True).add_(components.bias.to(x))
    relative_scores = scores.sub_(scores.amax(1, keepdim=True)).numpy()
    flat_indices = np.flatnonzero(relative_scores > cutoff)  # four times as fast as torch
    rows, labels = np.divmod(flat_indices.astype(np.int32), delta.shape[1])
    return map(torch.from_numpy, (rows + first_row, labels, delta.numpy().take(flat_indices)))


def rescore_entries(x: Tensor, components: Components, pairs: ActiveSet) -> Entries:
    """The entries of an earlier screening, under these components."""
    whiteners = pad(components.whiteners.to(x), (0, _get_padding(x), 0, _get_padding(x)))
    # Not `compute_row_products`: oneDNN would compile a kernel for each component's row count.
    whitened_rows = map(
        torch.mm, _iterate_centred_rows(x, components.means.to(x), pairs), whiteners.mT, strict=True
    )
    return Entries(pairs, torch.cat([whitened.square_().sum(1) for whitened in whitened_rows]))


def _drop_negligible_entries(
    x: Tensor, components: Components, entries: Entries
) -> tuple[Entries, Tensor, Tensor]:
    """The entries above the cutoff, their scores minus their row's best, and each row's best score.

    Margins keep several times as many entries for later steps, and their moments would dominate the cost.
    """
    (pairs, delta), labels = entries, torch.repeat_interleave(entries.pairs.row_counts)
    scores = components.family.to(x).at(labels).log_kernel(delta, x.shape[1])
    scores += components.bias.to(x).index_select(0, labels)
    best_scores = x.new_full((len(x),), -torch.inf).scatter_reduce_(
        0, pairs.row_indices.long(), scores, "amax"
    )
    scores -= best_scores.index_select(0, pairs.row_indices)
    kept = torch.from_numpy(np.flatnonzero(~(scores.numpy() < -_SCORE_CUTOFFS[x.dtype])))  # NaN propagates
    rows, labels, delta, scores = (
        t.index_select(0, kept) for t in (pairs.row_indices, labels, delta, scores)
    )
    return (
        Entries(ActiveSet(rows, labels.bincount(minlength=len(pairs.row_counts))), delta),
        scores,
        best_scores,
    )


def compute_statistics(x: Tensor, components: Components, weights: Tensor, entries: Entries) -> Statistics:
    (pairs, delta), relative_scores, best_scores = _drop_negligible_entries(x, components, entries)
    dim, rows, labels = x.shape[1], pairs.row_indices, torch.repeat_interleave(pairs.row_counts)
    family = components.family.to(x).at(labels)
    log_kernel, responsibilities = family.log_kernel(delta, dim), relative_scores.exp_()
    totals = torch.zeros_like(best_scores).index_add_(0, rows, responsibilities)
    responsibilities *= (weights / totals).index_select(0, rows)

    scaled = family.weigh(responsibilities, delta, dim)
    mass, scaled_mass, log_kernel_sum = (
        torch.segment_reduce(to_widest_float(values), "sum", lengths=pairs.row_counts)
        for values in (responsibilities, scaled, responsibilities * log_kernel)
    )
    means = components.means.to(x)
    first, second = compute_moments(x, means, pairs, scaled)
    log_likelihood = to_widest_float(totals.log_().add_(best_scores)) @ to_widest_float(weights)
    log_scaled_mass = components.family.log_weight_sum(mass, log_kernel_sum, dim)
    sums = Statistics(
        log_likelihood, mass, scaled_mass, log_scaled_mass, to_widest_float(first), to_widest_float(second)
    )
    return sums.shift_origin(components.means - to_widest_float(means), components.scatter)


def _get_padding(x: Tensor) -> int:
    """The number of columns to append: at least one, and up to a multiple of `_COLUMN_MULTIPLE`."""
    return _COLUMN_MULTIPLE - x.shape[1] % _COLUMN_MULTIPLE


def _iterate_centred_rows(x: Tensor, means: Tensor, pairs: ActiveSet) -> Iterator[Tensor]:
    """Yield each component's rows minus its mean, padded with columns of ones."""
    points, centres = pad(x, (0, _get_padding(x)), value=1.0), pad(means, (0, _get_padding(x)))
    for rows, centre in zip(pairs.row_indices.split(pairs.row_counts.tolist()), centres, strict=True):
        yield points.index_select(0, rows).sub_(centre)


def compute_moments(x: Tensor, means: Tensor, pairs: ActiveSet, weights: Tensor) -> tuple[Tensor, Tensor]:
    """Each component's weighted first and second moments about its mean."""
    dim, component_weights = x.shape[1], weights[:, None].split(pairs.row_counts.tolist())
    sums = x.new_empty(len(means), dim + _get_padding(x), dim + _get_padding(x))
    for centred, weight, moment in zip(
        _iterate_centred_rows(x, means, pairs), component_weights, sums, strict=True
    ):
        torch.mm((centred * weight).T, centred, out=moment)
    return sums[:, :dim, dim], sums[:, :dim, :dim]
