"""The E-step for rows with missing values or labels, which scores each group under its own components."""

from collections.abc import Iterable, Sequence
from functools import reduce
from itertools import repeat
from operator import add

import torch
from torch import Tensor

from stm.data.labels import UNLABELLED, Labels
from stm.data.samples import Samples
from stm.kernels import ActiveSet, Statistics
from stm.kernels.sparse import ActiveSetsWithMargins
from stm.mixtures.missing.e_step import IncompleteRows
from stm.mixtures.mixture import Mixture
from stm.mixtures.modules import MixtureModel
from stm.numerics.linalg import argsort_labels, to_widest_float

# In sparse EM, an incomplete row is scored under one component if all others are this many nats below it.
_SCORE_CUTOFF = 13.0
_MIN_SPARSE_ROWS_PER_COMPONENT = 1000  # Amortises the fixed cost of a group.
_MIN_EXCLUSIVE_FRACTION = 0.3  # Of the rows. With fewer, regrouping costs more than it saves.

type _Group = tuple[Sequence[int] | None, IncompleteRows]  # The components, or None for all, and their rows.


class GroupedEStep:
    """A `Samples.custom_e_step`. A row with one of `labels` belongs to the components of that class."""

    def __init__(self, model: MixtureModel, labels: Labels | None = None) -> None:
        self.model, self.labels = model, labels
        # These are kept only for data of one block, since they are as large as the rows.
        self._groups: list[_Group] | None = None
        self._sparse_groups: tuple[ActiveSet, list[_Group]] | None = None

    def __call__(
        self,
        mixture: Mixture,
        samples: Samples,
        indices: Tensor | None,
        active_sets: dict[int, list[ActiveSet]] | None = None,
    ) -> Statistics:
        parts = []
        for block_index, groups in enumerate(self.iterate_groups(samples, indices)):
            for components, rows in groups:
                if components is None and active_sets is not None and indices is None:
                    parts += self._compute_sparse_statistics(mixture, rows, active_sets, block_index)
                else:
                    parts.append(self.compute_group_statistics(mixture, components, rows))
            parts = [reduce(add, parts)]
        return parts[0]

    def iterate_groups(self, samples: Samples, indices: Tensor | None = None) -> Iterable[list[_Group]]:
        """Return the groups of each block of rows."""
        label_blocks = self.labels.iterate_blocks(indices) if self.labels else repeat(None)
        classes = self.labels.components_by_class if self.labels else []
        blocks = (
            _split_rows(x, weights, labels, classes)
            for (x, weights), labels in zip(samples.iterate_blocks(indices), label_blocks, strict=False)
        )
        if indices is not None or len(samples.rows) > samples.block_size:
            return blocks
        self._groups = self._groups or next(blocks)
        return [self._groups]

    def compute_group_statistics(
        self, mixture: Mixture, components: Sequence[int] | None, rows: IncompleteRows
    ) -> Statistics:
        """Return the statistics of `rows` if only `components` may be responsible for them."""
        if components is None:
            return rows.compute_statistics(mixture, self._floor)
        indices, component_count = torch.tensor(components, device=rows.x.device), len(mixture.means)
        is_tied = len(mixture.structure.pooled(mixture.log_weights)) < component_count
        statistics = rows.compute_statistics(select_components(mixture, components), self._floor)
        return statistics.map(
            lambda t: (
                t.new_zeros(component_count, *t.shape[1:]).index_copy_(0, indices, t)
                if t.ndim and not (is_tied and t is statistics.second_moments)
                else t
            )
        )

    @property
    def _floor(self) -> Tensor:
        return to_widest_float(self.model.floor).unsqueeze(-2)

    def _compute_sparse_statistics(
        self,
        mixture: Mixture,
        rows: IncompleteRows,
        active_sets: dict[int, list[ActiveSet]],
        block_index: int,
    ) -> list[Statistics]:
        """Use or fill a block's active sets: one list for its complete rows, and one for the others."""
        complete_sets, incomplete_sets = active_sets[2 * block_index], active_sets[2 * block_index + 1]
        parts = [rows.compute_complete_statistics(mixture, complete_sets)]
        if incomplete_sets:
            groups = self._get_sparse_groups(rows, incomplete_sets[0])
            parts += [self.compute_group_statistics(mixture, *group) for group in groups]
        elif (
            isinstance(incomplete_sets, ActiveSetsWithMargins)
            and len(rows.indices)
            >= _MIN_SPARSE_ROWS_PER_COMPONENT * len(mixture.means)
            > _MIN_SPARSE_ROWS_PER_COMPONENT
        ):
            parts.append(self._screen_rows(mixture, rows, incomplete_sets))
        else:
            parts.append(rows.compute_chunked_statistics(mixture, self._floor))
        return [part for part in parts if part]

    def _screen_rows(
        self, mixture: Mixture, rows: IncompleteRows, active_sets: ActiveSetsWithMargins
    ) -> Statistics | None:
        """Score all components, and append the rows for which only one is significant to `active_sets`."""
        component_count, label_chunks = len(mixture.means), []
        cutoffs = -_SCORE_CUTOFF - active_sets.margins[:, None]

        def record_labels(scores: Tensor) -> None:
            is_significant = (scores > cutoffs.to(scores)).to(scores)
            labels = torch.arange(component_count).to(scores) @ is_significant
            label_chunks.append(labels.long().where(is_significant.sum(0) == 1, component_count))

        statistics = rows.compute_chunked_statistics(mixture, self._floor, record_labels)
        labels = torch.cat(label_chunks)
        counts = labels.bincount(minlength=component_count + 1)[:-1]
        if counts.sum() >= _MIN_EXCLUSIVE_FRACTION * len(labels):
            # The rows after those that `counts` covers have several significant components.
            active_sets.append(ActiveSet(rows.indices[argsort_labels(labels)], counts))
        return statistics

    def _get_sparse_groups(self, rows: IncompleteRows, active_set: ActiveSet) -> list[_Group]:
        if self._sparse_groups is None or self._sparse_groups[0] is not active_set:
            *exclusive, shared = active_set.row_indices.tensor_split(active_set.row_counts.cumsum(0))
            selections = [*(([k], indices) for k, indices in enumerate(exclusive)), (None, shared)]
            self._sparse_groups = active_set, _create_groups(rows.x, rows.weights, selections)
        return self._sparse_groups[1]


def select_components(mixture: Mixture, indices: Sequence[int]) -> Mixture:
    """Return the components of `mixture` at `indices`. Their weights are not normalised again."""
    selection = torch.tensor(indices, device=mixture.means.device)
    return mixture.map(lambda t: t[selection] if len(t) == len(mixture.means) else t)  # Others are tied.


def _split_rows(
    x: Tensor, weights: Tensor | None, labels: Tensor | None, components_by_class: list[list[int]]
) -> list[_Group]:
    if labels is None or not len(labels):
        return [(None, IncompleteRows(x, weights))]
    counts = (labels - UNLABELLED).bincount(minlength=len(components_by_class) + 1).tolist()
    selections = zip([None, *components_by_class], labels.argsort(stable=True).split(counts), strict=True)
    return _create_groups(x, weights, selections)


def _create_groups(
    x: Tensor, weights: Tensor | None, selections: Iterable[tuple[Sequence[int] | None, Tensor]]
) -> list[_Group]:
    """Return a group for each pair of components and row indices that is not empty."""
    return [
        (
            components,
            IncompleteRows(x.index_select(0, indices), None if weights is None else weights[indices]),
        )
        for components, indices in selections
        if len(indices)
    ]
