"""A race between candidates. They share a subsample and a floor, and all structures share their starts.

EM runs in short rounds. After each, a candidate retires if it has converged or cannot reach the leader.
"""

import math
from collections.abc import Iterator, Sequence
from dataclasses import replace
from typing import NamedTuple

import torch
from torch import Tensor

from stm import kernels
from stm.data.samples import Samples
from stm.fitting.algorithms.em import StepOptions
from stm.fitting.initialisation import kmeans
from stm.fitting.initialisation.column_statistics import ColumnStatistics
from stm.fitting.initialisation.feature_transforms import stack_features
from stm.fitting.initialisation.filling import fill_missing_values
from stm.fitting.initialisation.initialise import estimate_multiplications_per_row
from stm.fitting.initialisation.promotion import promote_if_needed
from stm.fitting.initialisation.starts import (
    StartSpec,
    build_starts,
    compute_default_pseudo_count,
    summarise_clusters,
)
from stm.fitting.selection.candidates import Candidate, CandidateBatch, Criterion, Rows
from stm.mixtures.modules import MixtureModel
from stm.mixtures.shrinkage import Shrinkage
from stm.numerics.transfers import cast_like

SUBSAMPLE_ROWS = 4096
_STARTS_PER_COUNT = 4  # One for each kind of feature transform.
_MAX_START_COMPONENTS = 144  # In all starts of a batch, padding included.
_START_MULTIPLICATIONS = 4e9  # Budget for one step of a batch's starts: about 0.2 s of a CPU core.
_REMOVAL_STARTS = 2
_RELATIVE_FLOOR = 0.01  # Of the added noise, which the floor then does not add a second time.
_STEPS_PER_ROUND = 3
_MAX_ROUNDS = 16
_GAIN_HORIZON = 10  # A candidate is expected to gain at most this many times its last step's gain.
_INITIAL_GAIN_PER_ROW = 0.05  # Nats. It stands for that gain before a candidate's first step.
_CONVERGED_GAIN = 0.5  # Of the criterion, in one step.


class _Progress(NamedTuple):
    batch: CandidateBatch
    gains: Tensor  # By how much the last step lowered each member's criterion.


class Search:
    """Fits candidates with the family and the structures of `models`, which it may promote to float64.

    Attributes:
        candidates: The best one so far for each `Candidate.key`.
        noise_variances: Of the noise that is added to each column, once the first candidates exist.
    """

    def __init__(self, models: list[MixtureModel], samples: Samples, criterion: Criterion, seed: int) -> None:
        self.models, self.samples, self.criterion = models, samples, criterion
        self.candidates: dict[tuple[int, str], Candidate] = {}
        self.is_subsampled = max(len(samples), samples.total_weight) > SUBSAMPLE_ROWS
        self._seed, self._generator = seed, torch.Generator().manual_seed(seed)
        self._x, weights = samples.draw_subsample(SUBSAMPLE_ROWS, self._generator)
        filled_x = fill_missing_values(self._x, weights, samples) if samples.has_missing_values else self._x
        self._filled_x, self._weights, self._total_weight = filled_x[None], weights[None], weights.sum()
        self._columns = ColumnStatistics.from_rows(self._filled_x, self._weights, SUBSAMPLE_ROWS)
        self._shrinkages: dict[str, Shrinkage] = {}  # by structure
        self._leading_criterion = math.inf  # on the subsample

    @property
    def best(self) -> Candidate:
        return min(self.candidates.values())

    def fit_counts(self, counts: Sequence[int]) -> None:
        """Add a candidate for each structure and each of the ascending component `counts`."""
        first_model, *other_models = self.models
        [starts] = self._build_batches([first_model], *self._cluster_rows(counts))
        # Full shrinkage keeps a start from winning by a component that is narrow by chance.
        leaders = self._run_round(starts, limits_target=False)
        self._run_race([leaders, *self._convert_batch(leaders.batch, other_models)])

    def fit_structures(self, candidate: Candidate) -> None:
        """Start from `candidate` with each structure that has no candidate of its component count."""
        models = [m for m in self.models if (candidate.n_components, m.structure) not in self.candidates]
        self._run_race(self._convert_batch(CandidateBatch.from_mixture(candidate.mixture), models))

    def remove_component(self, candidate: Candidate) -> Candidate:
        """Start from `candidate` without a redundant component. Return the best candidate of that size."""
        mixture = candidate.mixture
        responsibilities = mixture.log_joint(self._filled_x[0].to(self.samples.dtype)).softmax(-1)
        log_remainders = (1 - responsibilities).clamp(min=torch.finfo(responsibilities.dtype).eps).log()
        changes = self._weights[0] @ (log_remainders - (-mixture.weights).log1p())  # of the log-likelihood
        starts = CandidateBatch.from_removals(mixture, changes.topk(_REMOVAL_STARTS).indices)
        self._run_race([self._run_round(starts)])
        return self.candidates[candidate.n_components - 1, candidate.structure]

    def add_candidates(self, candidates: list[Candidate]) -> None:
        for candidate in candidates:
            self.candidates[candidate.key] = min(self.candidates.get(candidate.key, candidate), candidate)

    def score_batch(self, batch: CandidateBatch) -> list[Candidate]:
        """Return the members of `batch`, scored on all rows."""
        return batch.list_candidates(batch.score_members(self._iterate_blocks(), self.criterion))

    def _cluster_rows(self, counts: Sequence[int]) -> tuple[Tensor, Tensor]:
        """Return the labels (M, n) of several k-means clusterings for each of `counts`, and their counts."""
        x, weights, generator = self._filled_x, self._weights, self._generator
        start_cost = x.shape[1] * counts[-1] * estimate_multiplications_per_row(self.models[0])
        total_count = min(_MAX_START_COMPONENTS // counts[-1], int(_START_MULTIPLICATIONS / start_cost))
        start_count = max(1, min(total_count // len(counts), _STARTS_PER_COUNT))
        features = stack_features(x, weights, self._columns, counts[-1], start_count, generator)
        # The floor follows from the first clustering, so that one has the most clusters.
        labels = {
            count: kmeans.assign_clusters(
                features if count > 1 else features[:1], weights, count, 1, generator
            )
            for count in reversed(counts)
        }
        member_counts = [count for count, clusterings in labels.items() for _ in clusterings]
        return torch.cat([*labels.values()]), torch.tensor(member_counts, device=x.device)

    def _convert_batch(self, batch: CandidateBatch, models: list[MixtureModel]) -> list[_Progress]:
        """Return starts with the clusters of `batch`, for the structure of each of `models`."""
        if not models:
            return []
        labels = kernels.predict_labels(self._filled_x.to(self.samples.dtype), batch.mixtures.components)
        gain = 2 * self._total_weight * _INITIAL_GAIN_PER_ROW
        return [
            _Progress(starts, gain) for starts in self._build_batches(models, labels, batch.component_counts)
        ]

    def _build_batches(
        self, models: list[MixtureModel], labels: Tensor, counts: Tensor
    ) -> list[CandidateBatch]:
        """Return a start for each clustering in `labels` (M, n), for the structure of each of `models`."""
        x, total_weight = self._filled_x, self._total_weight.view(1, 1)
        weights, centres = self._weights / total_weight, x.new_zeros(1, int(counts.max()), x.shape[-1])
        clusters, floor = summarise_clusters(x, weights, labels, self._columns, centres, False, True)
        if not self._shrinkages:
            self._set_regularisation(floor)
        batches = []
        for model in models:
            pseudo_count = compute_default_pseudo_count(model)
            spec = StartSpec(model.structure_type, model.family_type, model.rank, pseudo_count, {}, None)
            starts = build_starts(
                x.to(self.samples.dtype), weights, total_weight, clusters, self.noise_variances, spec
            )
            batches.append(CandidateBatch(starts, counts))
        return batches

    def _set_regularisation(self, floor: Tensor) -> None:
        samples, first_model = self.samples, self.models[0]
        promote_if_needed(first_model, self._filled_x, self._columns, floor, not samples.is_exact_in_float32)
        samples.dtype = first_model.dtype
        # On exact rows, a component would gain from fitting one level of a rounded column, and heavy tails
        # from constant or dependent columns. Noise of the floor's size, and at least one step, prevents both.
        self.noise_variances = floor.maximum(self._columns.step.square())
        self._rows = self._add_noise(self._x, self._weights[0])
        floor = _RELATIVE_FLOOR * self.noise_variances
        for model in self.models:
            prior_mass = compute_default_pseudo_count(model) / self._total_weight
            self._shrinkages[model.structure] = Shrinkage(floor, prior_mass.view(1, 1))

    def _add_noise(self, x: Tensor, weights: Tensor) -> Rows:
        noise = torch.randn(x.shape, generator=torch.Generator().manual_seed(self._seed), device="cpu")
        x = x + cast_like(noise, x) * self.noise_variances[0].sqrt()
        return Rows(x.to(self.samples.dtype), weights.to(self.samples.dtype), self.samples.has_missing_values)

    def _run_race(self, results: list[_Progress]) -> None:
        for remaining_rounds in reversed(range(_MAX_ROUNDS)):
            all_scores = [batch.score_members([self._rows], self.criterion) for batch, _ in results]
            self._leading_criterion = min([self._leading_criterion, *(float(s[0].min()) for s in all_scores)])
            previous_results, results = results, []
            for (batch, gains), scores in zip(previous_results, all_scores, strict=True):
                can_win = scores[0] - _GAIN_HORIZON * gains <= self._leading_criterion
                is_running = can_win & (gains > _CONVERGED_GAIN) & (remaining_rounds > 0)
                if not is_running.all():
                    self._retire_members(batch.select_members(~is_running), scores[:, ~is_running])
                if is_running.any():
                    results.append(self._run_round(batch.select_members(is_running)))

    def _run_round(self, batch: CandidateBatch, limits_target: bool = True) -> _Progress:
        """Return each candidate's best start after a few steps."""
        shrinkage = replace(self._shrinkages[batch.mixtures.structure.name], limits_target=limits_target)
        options = StepOptions(shrinkage, frozenset(), self.samples.dtype)
        batch, history = batch.run_em(self._rows, options, _STEPS_PER_ROUND)
        indices = batch.find_best_starts(history[-1], self._total_weight)
        gains = 2 * self._total_weight * (history[-1] - history[-2]).abs()
        return _Progress(batch.select_members(indices), gains[indices])

    def _retire_members(self, batch: CandidateBatch, scores: Tensor) -> None:
        self.add_candidates(self.score_batch(batch) if self.is_subsampled else batch.list_candidates(scores))

    def _iterate_blocks(self) -> Iterator[Rows]:
        mean_weight = self.samples.effective_row_count / len(self.samples)
        for x, weights in self.samples.iterate_blocks():
            weights = x.new_ones(len(x)) if weights is None else weights
            yield self._add_noise(x, weights * mean_weight)
