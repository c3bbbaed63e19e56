"""Online EM, and the warm-up that it gives a full-batch fit."""

from typing import Any

import numpy as np
import torch
from torch import Tensor

from stm.data.samples import Samples
from stm.fitting.algorithms.earlier_rows import EarlierRows
from stm.fitting.algorithms.em import MIN_SIGNIFICANT_GAIN, MMF, run_iteration, run_m_step
from stm.fitting.loop.algorithm import MinibatchConfig, compute_mean_statistics
from stm.kernels.calls import replay_nested_call
from stm.mixtures.modules import MixtureModel
from stm.mixtures.reseeding import reseed_components
from stm.numerics.sampling import draw_indices

# Online EM's step size is initial_rate / (1 + step_count / _RATE_HALVING_STEP).
_INITIAL_RATE = 0.5
_RATE_HALVING_STEP = 50
_WARM_UP_INITIAL_RATE = 0.9  # Higher, since full-batch steps later remove the minibatch noise.
_MIN_WARM_UP_STEPS = 4  # With fewer minibatches per pass, the warm-up is skipped.
_MAX_WARM_UP_ROUNDS = 3
_PLATEAU_STEPS = 3  # A round ends when this many steps span no significant gain.
_DEPLETED_WEIGHT_FRACTION = 0.4  # Of the mean weight 1/K. Only lighter components are reseeded in warm-up.


class OnlineEM(MMF):
    """MMF on minibatch statistics, blended into the running statistics with the decaying step size `rate`."""

    is_stochastic, is_monotone = True, False
    step_count = 0
    initial_rate = _INITIAL_RATE
    earlier_rows: EarlierRows | None = None

    def retain_earlier_rows(self, row_count: int) -> None:
        """Make the steps also fit the `row_count` earlier rows that the current parameters summarise."""
        fraction = row_count / (row_count + self.samples.effective_row_count)
        self.earlier_rows = EarlierRows(self.mixture, fraction)

    @property
    def rate(self) -> float:
        is_full_batch = self.minibatch_config.batch_size >= len(self.samples)
        return 1.0 if is_full_batch else self.initial_rate / (1 + self.step_count / _RATE_HALVING_STEP)

    @torch.inference_mode()
    def step(self) -> Tensor:
        batch_size = self.minibatch_config.batch_size
        generator = np.random.default_rng([self.minibatch_config.seed, self.step_count])
        indices = draw_indices(generator, len(self.samples), batch_size)
        options = self._build_options(self.rate, batch_size / self.rate)
        if self.earlier_rows is None and self._can_use_single_graph(batch_size):
            [block] = self.samples.iterate_blocks(indices)
            result = replay_nested_call(
                self.device, run_iteration, self.mixture, *block, 1 / batch_size, options
            )
        else:
            statistics = compute_mean_statistics(self.mixture, self.samples, indices)
            if self.earlier_rows is not None:
                statistics = self.earlier_rows.blend_statistics(statistics, self.mixture, self.shrinkage)
            result = replay_nested_call(self.device, run_m_step, self.mixture, statistics, options)
        self.mixture = result.mixture
        self.step_count += 1
        self.rows_seen += batch_size
        return result.log_likelihood

    def get_diagnostics(self) -> dict[str, dict[str, float]]:
        return {"statistics": {"step_size": self.rate}}

    def state_dict(self) -> dict[str, Any]:
        state = {**super().state_dict(), "steps": self.step_count}
        if self.earlier_rows is not None:
            state["earlier_rows"] = [self.earlier_rows.mixture.tensors(), self.earlier_rows.fraction]
        return state

    def load_state_dict(self, state: dict[str, Any]) -> None:
        super().load_state_dict(state)
        self.step_count = state["steps"]
        self.earlier_rows = None
        if "earlier_rows" in state:
            tensors, fraction = state["earlier_rows"]
            mixture = self.mixture.with_tensors(t.to(self.device) for t in tensors)
            self.earlier_rows = EarlierRows(mixture, fraction)


def run_minibatch_warm_up(model: MixtureModel, samples: Samples, minibatch_config: MinibatchConfig) -> None:
    """Run one or two passes of online EM, which from a new start gain as much as many full-batch steps."""
    max_steps = len(samples) // minibatch_config.batch_size
    is_unweighted = samples.total_weight == samples.nonzero_weight_count == len(samples)
    if max_steps < _MIN_WARM_UP_STEPS or not is_unweighted:
        return
    algorithm = OnlineEM(model, samples, minibatch_config)
    algorithm.initial_rate, reference_weights = _WARM_UP_INITIAL_RATE, algorithm.mixture.weights
    for remaining_rounds in reversed(range(_MAX_WARM_UP_ROUNDS)):
        history: list[float] = []
        while len(history) < max_steps and (
            len(history) < _PLATEAU_STEPS or history[-1] > history[-_PLATEAU_STEPS] + MIN_SIGNIFICANT_GAIN
        ):
            history.append(float(algorithm.step()))
        # Reseed light components that have lost half their weight. That of a small cluster keeps its weight.
        min_weights = (reference_weights / 2).clamp(max=_DEPLETED_WEIGHT_FRACTION / model.n_components)
        is_depleted = algorithm.mixture.weights < min_weights
        if model.zero_mean or not remaining_rounds or not is_depleted.any():
            break
        algorithm.mixture = replay_nested_call(
            model.device, reseed_components, algorithm.mixture, is_depleted, algorithm.fixed
        )
        reference_weights = reference_weights.maximum(algorithm.mixture.weights)
        max_steps = _MIN_WARM_UP_STEPS + 1
    algorithm.write_parameters()
