"""`stm.select_mixture`: its arguments, the order in which it tries candidates, and the final fit."""

import math
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, replace
from itertools import batched
from typing import Any

import numpy as np
import torch

from stm.data.samples import Samples
from stm.fitting.fit import fit_rows
from stm.fitting.options import FitOptions
from stm.fitting.selection.candidates import CRITERIA, Candidate, CandidateBatch, Criterion
from stm.fitting.selection.search import SUBSAMPLE_ROWS, Search
from stm.mixtures.mixture import Mixture
from stm.mixtures.modules import FAMILIES, MixtureModel
from stm.numerics.collectives import ProcessGroup
from stm.numerics.limits import MAX_COMPONENTS, check_count
from stm.numerics.linalg import use_full_precision
from stm.numerics.private_generator import PrivateGenerator

_DEFAULT_MAX_COMPONENTS = 48
_MIN_ROWS_PER_COMPONENT = 5  # Limits the default component counts.
_COUNTS_PER_BATCH = 6
_COUNT_GROWTH = 1.5
_MAX_RELIABLE_COUNT = 3  # Up to here, the k-means starts seldom miss a cluster.
# Default structures. Low rank is tried in many dimensions, and full matrices are not if the rows are too few.
_MIN_LOW_RANK_DIM = 32
_MAX_FULL_DIM = 128


@dataclass(frozen=True)
class Selection:
    """The result of `stm.select_mixture`.

    Attributes:
        model: The fitted mixture of the first candidate. Its components are in order of decreasing weight.
        candidates: Every model that was compared, the best first.
    """

    model: MixtureModel
    candidates: list[Candidate]


def select_mixture(
    data: Any,
    n_components: int | Iterable[int] | None = None,
    structure: str | Iterable[str] | None = None,
    *,
    family: str = "student-t",
    criterion: Criterion = "icl",
    weights: Any = None,
    seed: int = 0,
    device: torch.device | str | None = None,
    progress: Callable[[float], None] | None = None,
) -> Selection:
    """Fit mixtures of several sizes and structures to `data`, and return the best by a criterion.

    Candidates are compared on rows with added noise of each column's resolution, so that no component stands
    for one level of a rounded column. A candidate's fit stops once it cannot win. The best is then continued
    by `stm.fit` on the exact rows.

    Args:
        data: Rows (n, dim) as a tensor, array or data frame. NaN marks a missing value.
        n_components: The values of K to compare. By default K rises from 1 for as long as that improves the
            fit, up to 48.
        structure: The structures to compare. By default all that suit the data's size.
        family: "student-t" or "gaussian".
        criterion: "icl" finds distinct clusters: it is BIC plus twice the entropy of the responsibilities.
            "bic" and "aic" also count components that overlap, which suits a density.
        weights: One weight per row. A weight of 3 counts as three copies.
        seed: Seeds the subsample and the starts.
        device: The device of the fits and of the model. By default that of `data`.
        progress: Called now and then with an estimate of the completed fraction.

    >>> rows = torch.randn(200, 2) + 10 * torch.arange(2).repeat(100)[:, None]
    >>> select_mixture(rows).model.n_components
    2
    """
    if family not in FAMILIES:
        raise ValueError(f"family must be one of {list(FAMILIES)}, got {family!r}")
    if criterion not in CRITERIA:
        raise ValueError(f"criterion must be one of {list(CRITERIA)}, got {criterion!r}")
    dim = _get_dim(data)
    if isinstance(data, torch.Tensor):
        data, device = data.detach(), device or data.device
    structures = [structure] if isinstance(structure, str) else structure
    if structures is None:
        structures = _list_default_structures(len(data), dim)
    with PrivateGenerator():
        models = [
            FAMILIES[family](1, dim, structure=name, device=device) for name in dict.fromkeys(structures)
        ]
    if not models:
        raise ValueError(f"structure must name at least one structure, got {structure!r}")
    template = models[0]
    group = ProcessGroup(template.device)
    samples = Samples(data, weights, dim, template.dtype, group, may_promote=True, allow_missing=True)
    allowed_counts = _list_component_counts(n_components, samples)

    with torch.inference_mode(), use_full_precision(template.device):
        search = Search(models, samples, criterion, seed)
        for index, counts in enumerate(_group_counts(allowed_counts, n_components is None), 1):
            search.fit_counts(counts)
            if progress:
                progress(index / (index + 1))
            if n_components is None and not _may_need_more_components(search):
                break
        _refine_best(search, allowed_counts)
    options = FitOptions(weights=weights, seed=seed, distributed=False)
    if search.is_subsampled:
        _refit_finalists(search, data, options)
    model = template.from_mixture(search.best.mixture, template.dtype)
    fit_rows(model, data, options)
    model.assign(_sort_components(model.mixture()))
    return Selection(model, sorted(search.candidates.values()))


def _group_counts(counts: list[int], may_skip: bool) -> list[Sequence[int]]:
    """Return the batches of `counts`. If `may_skip`, they grow geometrically after the first batch."""
    groups: list[Sequence[int]] = list(batched(counts, _COUNTS_PER_BATCH, strict=False))
    if may_skip:
        del groups[1:]
        while (last_count := groups[-1][-1]) < counts[-1]:
            groups.append([min(math.ceil(_COUNT_GROWTH * last_count), counts[-1])])
    return groups


def _may_need_more_components(search: Search) -> bool:
    """Return whether a count above all those tried may have a better criterion."""
    candidates, row_count = search.candidates, search.samples.effective_row_count
    *smaller_counts, count = sorted({count for count, _ in candidates})
    # Too few components for many clusters overlap, and so can have a worse ICL than a single one.
    best_by_bic = min(candidates.values(), key=lambda candidate: candidate.compute_bic(row_count))
    if count <= _COUNT_GROWTH * max(search.best.n_components, best_by_bic.n_components):
        return True

    def extrapolate_criterion(structure: str) -> float:
        """To twice `count`. A simple structure may fit badly until each cluster has its own component."""
        previous, last = (candidates[k, structure].criterion for k in (smaller_counts[-1], count))
        return last + (last - previous) * count / (count - smaller_counts[-1])

    return count > _COUNTS_PER_BATCH and any(
        extrapolate_criterion(model.structure) < search.best.criterion for model in search.models
    )


def _refine_best(search: Search, allowed_counts: list[int]) -> None:
    """Remove components one by one, from the next larger candidate down to one below the best.

    That fills in skipped counts, and a larger candidate often covers clusters that other starts missed.
    """
    previous_best = None
    while (best := search.best) is not previous_best and best.n_components > _MAX_RELIABLE_COUNT:
        larger_counts = (
            k for k, name in search.candidates if k > best.n_components and name == best.structure
        )
        current = search.candidates[min(larger_counts, default=best.n_components), best.structure]
        while current.n_components >= search.best.n_components and current.n_components - 1 in allowed_counts:
            current = search.remove_component(current)
        previous_best = search.best
        search.fit_structures(search.best)


@torch.no_grad()
def _refit_finalists(search: Search, data: Any, options: FitOptions) -> None:
    """Continue on all rows the best candidate, and the one that is expected to be best after that."""
    template, gain_per_parameter = search.models[0], search.samples.effective_row_count / SUBSAMPLE_ROWS
    rival = min(search.candidates.values(), key=lambda c: c.criterion - gain_per_parameter * c.n_parameters)
    for candidate in {search.best.key: search.best, rival.key: rival}.values():
        model = template.from_mixture(candidate.mixture, template.dtype)
        fit_rows(model, data, replace(options, floor=search.noise_variances))
        search.add_candidates(search.score_batch(CandidateBatch.from_mixture(model.mixture())))


def _sort_components(mixture: Mixture) -> Mixture:
    order = mixture.log_weights.argsort(descending=True, stable=True)
    return mixture.map(lambda t: t if len(t) == 1 else t[order])  # A tied scatter has length 1.


def _get_dim(data: Any) -> int:
    shape = tuple(np.shape(data))
    if len(shape) != 2:
        raise ValueError(f"data must be a tensor, array or data frame of shape (n, dim), got shape {shape}")
    return int(shape[1])


def _list_default_structures(row_count: int, dim: int) -> list[str]:
    if dim == 1:  # The other structures equal "full".
        return ["full", "tied"]
    dense = ["full", "tied"] if dim <= _MAX_FULL_DIM and dim < row_count else []
    return [*dense, "diag", "spherical", *(["low-rank"] if dim >= _MIN_LOW_RANK_DIM else [])]


def _list_component_counts(n_components: int | Iterable[int] | None, samples: Samples) -> list[int]:
    row_count = samples.nonzero_weight_count
    if n_components is None:
        return [*range(1, max(1, min(_DEFAULT_MAX_COMPONENTS, row_count // _MIN_ROWS_PER_COMPONENT)) + 1)]
    values = n_components if isinstance(n_components, Iterable) else [n_components]
    counts = sorted({check_count("n_components", count, MAX_COMPONENTS) for count in values})
    if not counts or counts[-1] > row_count:
        raise ValueError(f"n_components must hold counts of at most the {row_count} rows, got {n_components}")
    return counts
