"""The interface between the fitting loop and an algorithm."""

from abc import ABC, abstractmethod
from functools import reduce
from operator import add
from typing import Any, NamedTuple

from torch import Tensor

from stm.data.samples import Samples
from stm.kernels import ActiveSet, Statistics
from stm.mixtures.mixture import Mixture


class MinibatchConfig(NamedTuple):
    """How a stochastic algorithm draws minibatches. The field names are keys of a checkpoint's identity."""

    batch_size: int
    seed: int
    estimator: str


class FitAlgorithm(ABC):
    """An iterative algorithm that maximises an objective, by default the mean log-likelihood.

    For each check, `FitLoop` calls `run_steps`, `record_objective`, `write_parameters` (if anything reads the
    model) and `get_diagnostics`, in that order.
    """

    is_stochastic = False  # whether a step uses only a minibatch
    is_monotone = False  # whether a small change of the objective implies convergence
    objective_name = "log_likelihood"  # the `Record` field that stores the result of `step`
    rows_seen = 0
    may_prefetch = False  # whether a step may enqueue the next one: no other device work runs between them
    extrapolation_tol = 0.0  # if positive, a step may take more passes, while they gain about this much

    @abstractmethod
    def step(self) -> Tensor:
        """Update the parameters, and return the objective before the update, as a scalar tensor."""

    def run_steps(self, count: int) -> list[Tensor]:
        """Run `count` steps and return their objectives. The model is not read between them."""
        return [self.step() for _ in range(count)]

    def request_exact_step(self) -> bool:
        """Called when a check shows no progress. Return True if that check must not count as a stall.

        An algorithm whose last objective was only a lower bound returns True and makes its next step exact.
        """
        return False

    def record_objective(self, objective: float) -> None:  # noqa: B027
        """Called after `run_steps` with the mean of its objectives, copied to the host."""

    def get_prefetched_objective(self) -> float | None:
        """Return the objective of the current parameters if a prefetched step computed it, or None."""
        return None

    def restore_best(self, objective: float) -> bool:
        """Called at the end: revert to parameters that beat the final `objective`, and return True if so."""
        return False

    def write_parameters(self) -> None:  # noqa: B027
        """Copy the current parameters into the model, unless `step` updates it in place."""

    def get_diagnostics(self) -> dict[str, dict[str, float]]:
        """Return `Record.blocks`: metrics by name, for each block of parameters."""
        return {}

    def state_dict(self) -> dict[str, Any]:
        """Return the state that resuming needs besides the model, as tensors and JSON values."""
        return {}

    def load_state_dict(self, state: dict[str, Any]) -> None:  # noqa: B027
        """Restore the result of `state_dict`. The model was loaded before this object was constructed."""


def compute_mean_statistics(
    mixture: Mixture,
    samples: Samples,
    indices: Tensor | None = None,
    active_sets: dict[int, list[ActiveSet]] | None = None,
) -> Statistics:
    """Return the E-step statistics of the rows `indices` (by default all), averaged over all processes' rows.

    `active_sets` maps the index of each block of rows to its active sets, for a sparse E-step.
    """
    parts = (
        mixture.compute_statistics(*block, None if active_sets is None else active_sets[i])
        for i, block in enumerate(samples.iterate_blocks(indices))
    )
    local_statistics: Statistics = (
        samples.custom_e_step(mixture, samples, indices, active_sets)
        if samples.custom_e_step
        else reduce(add, parts)
    )
    return local_statistics.with_tensors(samples.process_group.all_reduce_sum(local_statistics.tensors())) * (
        1 / len(samples if indices is None else indices)
    )
