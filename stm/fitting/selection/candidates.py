"""Candidates of one structure and several component counts, which EM updates as one padded batch."""

import math
from collections.abc import Iterable
from dataclasses import dataclass, field, replace
from typing import Literal, NamedTuple

import torch
from torch import Tensor

from stm.fitting.algorithms.em import StepOptions, run_iteration
from stm.fitting.algorithms.missing_values import run_incomplete_iteration
from stm.fitting.initialisation.multistart import SMALL_COMPONENT_PENALTY
from stm.fitting.initialisation.starts import compute_min_start_mass
from stm.mixtures.missing import queries
from stm.mixtures.mixture import Mixture
from stm.numerics.linalg import get_chunk_size, to_widest_float

type Criterion = Literal["icl", "bic", "aic"]
CRITERIA = ("icl", "bic", "aic")

_PADDING_LOG_WEIGHT = -1e4  # The weight underflows to zero, and sums of log weights stay finite.


@dataclass(frozen=True)
class Candidate:
    """One model that `stm.select_mixture` compared.

    Attributes:
        n_components: K.
        structure: The form of the scatter matrices.
        criterion: The information criterion on all rows. Lower is better.
        log_likelihood: The mean log-likelihood of a row, in nats.
        n_parameters: The number of free parameters.
        mixture: Its parameters, which `from_mixture` converts to a model.
    """

    n_components: int
    structure: str
    criterion: float
    log_likelihood: float
    n_parameters: int
    mixture: Mixture = field(repr=False, compare=False)

    @property
    def key(self) -> tuple[int, str]:
        return self.n_components, self.structure

    def compute_bic(self, row_count: float) -> float:
        return self.n_parameters * math.log(row_count) - 2 * row_count * self.log_likelihood

    def __lt__(self, other: Candidate) -> bool:
        return self.criterion < other.criterion


class Rows(NamedTuple):
    """Rows (n, d) that may hold NaN, and their frequency weights (n,)."""

    x: Tensor
    weights: Tensor
    has_missing_values: bool


@dataclass(frozen=True)
class CandidateBatch:
    """M mixtures (M, K), of which member m uses only its first `component_counts[m]` components."""

    mixtures: Mixture
    component_counts: Tensor

    @classmethod
    def from_mixture(cls, mixture: Mixture) -> CandidateBatch:
        count = torch.full((1,), len(mixture.log_weights), device=mixture.means.device)
        return cls(mixture.map(lambda t: t[None]), count)

    @classmethod
    def from_removals(cls, mixture: Mixture, removed_indices: Tensor) -> CandidateBatch:
        """Return a copy of `mixture` without each of the components at `removed_indices`."""
        count = len(mixture.log_weights)
        indices = (removed_indices[:, None] + torch.arange(1, count, device=removed_indices.device)) % count
        mixtures = mixture.map(lambda t: t[indices % len(t)][:, : len(t)])  # A tied scatter has length 1.
        mixtures = replace(mixtures, log_weights=mixtures.log_weights.log_softmax(-1))
        return cls(mixtures, torch.full_like(removed_indices, count - 1))

    @property
    def is_padding(self) -> Tensor:
        indices = torch.arange(self.mixtures.means.shape[1], device=self.component_counts.device)
        return indices >= self.component_counts[:, None]

    def select_members(self, indices: Tensor) -> CandidateBatch:
        """Return the members at `indices`, without the components that none of them uses."""
        counts = self.component_counts[indices]
        width = int(counts.max())
        return CandidateBatch(self.mixtures.map(lambda t: t[indices, :width]), counts)

    def run_em(self, rows: Rows, options: StepOptions, step_count: int) -> tuple[CandidateBatch, Tensor]:
        """Return the updated batch, and the mean log-likelihoods (step_count, M) before each step."""
        run_step = run_incomplete_iteration if rows.has_missing_values else run_iteration
        mixtures, is_padding, history = self.mixtures, self.is_padding, []
        x, weights = rows.x[None], (rows.weights / rows.weights.sum())[None]

        def mask_padding(mixtures: Mixture) -> Mixture:
            log_weights = mixtures.log_weights.masked_fill(is_padding, _PADDING_LOG_WEIGHT)
            return replace(mixtures, log_weights=log_weights)

        for _ in range(step_count):
            mixtures, log_likelihoods, *_ = run_step(mask_padding(mixtures), x, weights, 1.0, options)
            history.append(log_likelihoods)
        return replace(self, mixtures=mask_padding(mixtures)), torch.stack(history).nan_to_num(-torch.inf)

    def find_best_starts(self, scores: Tensor, total_weight: Tensor) -> Tensor:
        """Return the index of the member with the highest of `scores`, for each component count."""
        counts = self.component_counts
        min_mass = compute_min_start_mass(counts[:, None], total_weight)
        is_overfitted = ((self.mixtures.weights < min_mass) & ~self.is_padding).any(-1)
        order = (scores - SMALL_COMPONENT_PENALTY * is_overfitted).argsort(descending=True, stable=True)
        return order[(counts[order, None] == counts[order]).tril().sum(-1) == 1]

    def count_parameters(self) -> Tensor:
        """Return each member's `MixtureModel.n_parameters`."""
        structure, dim, counts = self.mixtures.structure, self.mixtures.dim, self.component_counts
        scatter_counts = [structure.n_parameters(count, dim, structure.rank) for count in counts.tolist()]
        return counts * (1 + dim + len(self.mixtures.family.raw())) - 1 + counts.new_tensor(scatter_counts)

    def score_members(self, blocks: Iterable[Rows], criterion: Criterion) -> Tensor:
        """Return the members' criteria and mean log-likelihoods on the rows of `blocks`, (2, M)."""
        total_weight, log_likelihood, entropy = sum(map(self._sum_scores, blocks), torch.zeros(()))
        penalty = self.count_parameters() * (2 if criterion == "aic" else total_weight.log())
        if criterion == "icl":
            penalty = penalty + 2 * entropy
        criteria = (penalty - 2 * log_likelihood).nan_to_num(math.inf)
        return torch.stack([criteria, log_likelihood / total_weight])

    def _sum_scores(self, rows: Rows) -> Tensor:
        """Return the weighted sums (3, M) of 1, of log p(x) and of the entropy of p(k | x)."""
        compute_log_joint = queries.compute_log_joint if rows.has_missing_values else Mixture.log_joint
        chunk_size = get_chunk_size(self.mixtures.log_weights.numel(), rows.x.device)
        total = self.mixtures.means.new_zeros(3, len(self.component_counts))
        for x, weights in zip(rows.x.split(chunk_size), rows.weights.split(chunk_size), strict=True):
            log_joint = compute_log_joint(self.mixtures, x.expand(len(self.component_counts), -1, -1))
            log_prob, entropy = log_joint.logsumexp(-1), torch.special.entr(log_joint.softmax(-1)).sum(-1)
            terms = torch.stack([torch.ones_like(log_prob), log_prob, entropy])
            total += to_widest_float(terms) @ to_widest_float(weights)
        return total

    def list_candidates(self, scores: Tensor) -> list[Candidate]:
        """Return the members, given the result of `score_members`."""
        columns = self.component_counts.tolist(), scores.T.tolist(), self.count_parameters().tolist()
        name = self.mixtures.structure.name
        return [
            Candidate(count, name, criterion, log_likelihood, size, self._extract_mixture(index, count))
            for index, (count, (criterion, log_likelihood), size) in enumerate(zip(*columns, strict=True))
        ]

    def _extract_mixture(self, index: int, component_count: int) -> Mixture:
        return self.mixtures.map(lambda t: t[index, :component_count])
