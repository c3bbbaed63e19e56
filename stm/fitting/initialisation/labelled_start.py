"""The start of a fit with labels.

The unsupervised start, renumbered to match the labels, is the better one if there are few of them. A fit to
the labelled rows is better if the clusters of that start are not the classes. So the two are compared.
"""

from collections.abc import Collection, Iterator, Sequence
from dataclasses import replace
from functools import reduce
from operator import add

import torch

from stm.data.samples import Samples
from stm.fitting.algorithms.em import update_parameters
from stm.fitting.algorithms.grouped_e_step import GroupedEStep, select_components
from stm.fitting.loop.algorithm import compute_mean_statistics
from stm.mixtures.missing.e_step import IncompleteRows
from stm.mixtures.mixture import Mixture
from stm.mixtures.modules import MixtureModel
from stm.mixtures.shrinkage import Shrinkage

_SUPERVISED_STEP_COUNT = 2  # The second weighs the rows, and fills their missing values, by the moved means.
_TRIAL_STEP_COUNT = 5
_EXTRA_PSEUDO_COUNT = 2  # Beyond the rows that determine a scatter matrix.


@torch.no_grad()
def adapt_start_to_labels(e_step: GroupedEStep, samples: Samples, kept_parts: Collection[str]) -> None:
    """Update the initialised model of `e_step`, except for the preset or frozen `kept_parts`."""
    model, mixture = e_step.model, e_step.model.mixture()
    if not any(model.parts[part] for part in kept_parts):  # Otherwise the user has numbered the components.
        mixture = select_components(mixture, _match_components(e_step, samples, mixture))
    if e_step.labels and e_step.labels.has_unlabelled_rows:  # Otherwise the first step replaces any start.
        candidates = mixture, _fit_labelled_rows(e_step, samples, mixture, kept_parts)
        mixture = max(candidates, key=lambda start: _score_start(model, samples, start))
    model.assign(mixture, keep=kept_parts)


def _score_start(model: MixtureModel, samples: Samples, mixture: Mixture) -> float:
    """Return the log-likelihood of the rows and labels after a few steps from `mixture`."""
    shrinkage = Shrinkage.from_buffers(model.floor, model.shrinkage)
    for _ in range(_TRIAL_STEP_COUNT):
        statistics = compute_mean_statistics(mixture, samples)
        mixture = update_parameters(mixture, statistics, shrinkage, model.fixed_parts(), model.dtype)
    return float(compute_mean_statistics(mixture, samples).log_likelihood)


def _fit_labelled_rows(
    e_step: GroupedEStep, samples: Samples, mixture: Mixture, kept_parts: Collection[str]
) -> Mixture:
    """Return `mixture` with the means and scatter of the labelled rows, for the classes that have any."""
    model = e_step.model
    shrinkage = Shrinkage.from_buffers(model.floor, model.shrinkage)
    # With few labels, pseudo-counts keep the scatter near that of the unsupervised start.
    pseudo_count = model.structure_type.rows_needed(model.dim, model.rank) + _EXTRA_PSEUDO_COUNT
    shrinkage = replace(shrinkage, pseudo_counts=shrinkage.floor.new_full((1,), pseudo_count / len(samples)))
    fixed = {*kept_parts, "log_weights", "family"}
    for _ in range(_SUPERVISED_STEP_COUNT):
        groups = _iterate_labelled_groups(e_step, samples)
        no_rows = IncompleteRows(mixture.means.new_empty(0, model.dim, dtype=model.dtype), None)
        statistics = reduce(
            add,
            (e_step.compute_group_statistics(mixture, *group) for group in groups),
            e_step.compute_group_statistics(mixture, None, no_rows),
        )
        statistics = statistics.with_tensors(samples.process_group.all_reduce_sum(statistics.tensors()))
        mixture = update_parameters(
            mixture, statistics * (1 / len(samples)), shrinkage, fixed, model.dtype, accelerated=False
        )
    return mixture


def _iterate_labelled_groups(
    e_step: GroupedEStep, samples: Samples
) -> Iterator[tuple[Sequence[int], IncompleteRows]]:
    for groups in e_step.iterate_groups(samples):
        yield from ((components, rows) for components, rows in groups if components is not None)


def _match_components(e_step: GroupedEStep, samples: Samples, mixture: Mixture) -> list[int]:
    """Return the component that becomes each component, greedily by the labelled rows that they share."""
    overlaps = mixture.means.new_zeros(len(mixture.means), len(mixture.means))
    for components, rows in _iterate_labelled_groups(e_step, samples):
        overlaps[list(components)] += e_step.compute_group_statistics(mixture, None, rows).mass
    overlaps = samples.process_group.all_reduce_sum([overlaps])[0].cpu()
    order = [0] * len(overlaps)
    for _ in order:
        target, source = divmod(int(overlaps.argmax()), len(order))
        order[target], overlaps[target], overlaps[:, source] = source, -1, -1
    return order
