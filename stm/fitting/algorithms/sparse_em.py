"""Sparse EM (Neal and Hinton 1998): near convergence, each row's responsible components rarely change."""

from collections import defaultdict
from functools import partial
from typing import Any

import torch
from torch import Tensor

from stm.data.samples import Samples
from stm.fitting.loop.algorithm import compute_mean_statistics
from stm.kernels import ActiveSet, Statistics
from stm.kernels.sparse import ActiveSetsWithMargins
from stm.mixtures.mixture import Mixture

# All components are scored again after this gain in nats per row, or this many steps. Tuned on image patches.
_MAX_GAIN = 0.3
_MAX_STEPS = 5
_JOINING_DISTANCE = 2.5  # δ/d of a row that is about to join a component.
_TOLERATED_DRIFT = 3.0  # Nats by which an omitted score may rise and still be negligible.
_MAX_MARGIN = 12.0  # Nats. Bounds the active sets of nearly empty components.


def compute_margins(mixture: Mixture, row_count: float) -> Tensor:
    """Return active-set margins (K,) in nats, for the rise of each component's scores between full steps.

    A component of n rows that acquires a row at distance δ with latent weight u raises the scores of similar
    rows by up to (uδ)²/2n. A small component therefore soon acquires rows that were negligible at screening.
    """
    delta = torch.full_like(mixture.log_weights, _JOINING_DISTANCE * mixture.dim)
    drift = mixture.family.weigh(delta, delta, mixture.dim).square() / (2 * row_count * mixture.weights)
    return (drift - _TOLERATED_DRIFT).clamp(0, _MAX_MARGIN)


class SparseEStep:
    """An E-step that, between full steps (screenings), scores only each row's active set of components."""

    def __init__(self, samples: Samples) -> None:
        self.samples = samples
        self.is_enabled = samples.dtype == torch.float32 and samples.process_group.device.type == "cpu"
        self.reset()

    def reset(self) -> None:
        self.active_sets: dict[int, list[ActiveSet]] = defaultdict(list)  # By block index.
        self.screened_mixture: Mixture | None = None  # The mixture of the last full step.
        self.steps_since_screening = 0
        self.log_likelihoods: list[float] = []  # From the step before the last full step onwards.

    def compute_statistics(self, mixture: Mixture) -> Statistics:
        if not self.is_enabled:
            return compute_mean_statistics(mixture, self.samples)
        self.steps_since_screening += 1
        history = self.log_likelihoods
        if (
            len(history) < 2
            or self.steps_since_screening >= _MAX_STEPS
            or history[-1] - history[0] > _MAX_GAIN
        ):
            margins = compute_margins(mixture, self.samples.effective_row_count)
            self.active_sets = defaultdict(partial(ActiveSetsWithMargins, margins))
            self.screened_mixture, self.steps_since_screening, self.log_likelihoods = mixture, 0, history[-1:]
        statistics = compute_mean_statistics(mixture, self.samples, active_sets=self.active_sets)
        self.log_likelihoods.append(float(statistics.log_likelihood))
        return statistics

    def request_exact_step(self) -> bool:
        """Return whether the last step was sparse in any process. If so, make the next one a full step."""
        was_sparse = self.steps_since_screening > 0 and any(
            self.samples.process_group.all_gather(any(self.active_sets.values()))[0]
        )
        if was_sparse:
            self.reset()
        return was_sparse

    def state_dict(self) -> dict[str, Any]:
        return {
            "origin": self.screened_mixture and self.screened_mixture.tensors(),
            "age": self.steps_since_screening,
            "scores": self.log_likelihoods,
        }

    def load_state_dict(self, state: dict[str, Any], template: Mixture) -> None:
        """Restore `state`. The active sets are as large as the data, so they are recomputed, not stored."""
        if self.is_enabled and state["origin"]:
            self.compute_statistics(template.with_tensors(state["origin"]))
            self.steps_since_screening, self.log_likelihoods = state["age"], state["scores"]
