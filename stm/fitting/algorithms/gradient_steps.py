"""The gradient methods of `stm.fit`: `optimizer.step(closure)` on `model.blocks()`."""

from collections import defaultdict
from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import Tensor

from stm import optim
from stm.data.samples import Samples
from stm.fitting.loop.algorithm import FitAlgorithm, MinibatchConfig, compute_mean_statistics
from stm.kernels import ActiveSet, Statistics, graphs
from stm.kernels.sparse import ActiveSetsWithMargins
from stm.mixtures.factorisation_cache import ParameterSnapshot
from stm.mixtures.modules import MixtureModel
from stm.numerics.transfers import copy_to_host
from stm.optim.block import assign_tensors, clone_tensors

# Nats. In float32 a minibatch's sparse E-step then drops responsibilities below e⁻⁶ of a row's largest, which
# change its gradient far less than sampling does. Moments and SARAH's second evaluation cost less than half.
_MINIBATCH_MARGIN = -7.0

_OptimizerFactories = dict[str, Callable[..., optim.AlternatingOptimizer]]
# Without inertia, or without gradient noise, `lr` can exceed the optimizers' defaults.
FULL_BATCH_OPTIMIZERS: _OptimizerFactories = {
    "palm": partial(optim.PALM, lr=1.1),
    "ipalm": partial(optim.IPALM, lr=1.1, alpha=0.5, beta=0.5),
}
STOCHASTIC_OPTIMIZERS: _OptimizerFactories = {
    "spring": partial(optim.SPRING, lr=0.66),
    "ispring": optim.ISPRING,
}


class GradientSteps(FitAlgorithm):
    """Steps of the optimizer `name`. Loss and gradients take one pass over the rows; autograd takes two."""

    def __init__(
        self, name: str, model: MixtureModel, samples: Samples, minibatch_config: MinibatchConfig
    ) -> None:
        self.model, self.samples, self.is_stochastic = model, samples, name in STOCHASTIC_OPTIMIZERS
        blocks, row_count = model.blocks(), len(samples)
        batch_size, seed, estimator = minibatch_config
        self.metric = blocks[0]["metric"]
        self.optimizer = (
            STOCHASTIC_OPTIMIZERS[name](
                blocks, row_count, batch_size, seed=seed, estimator=estimator, full_batch_size=row_count
            )
            if self.is_stochastic
            else FULL_BATCH_OPTIMIZERS[name](blocks)
        )
        self.indices: Tensor | None = None
        self.active_sets: dict[int, list[ActiveSet]] = {}
        self.graph_inputs: list[Tensor] | None = None  # The minibatch's rows and weights, if a graph is used.

    def compute_loss(self, indices: Tensor | None = None) -> Tensor:
        """Return the negative mean log-likelihood of the rows at `indices`, and set each `parameter.grad`."""
        # SARAH's second evaluation of a minibatch reuses the active sets of the first.
        if indices is None or indices is not self.indices:
            self.indices, self.active_sets = indices, defaultdict(self._create_active_sets)
            self.graph_inputs = self._load_graph_inputs(indices)
        with torch.no_grad():
            if self.graph_inputs is None:
                loss, *gradients = self.metric.cache.run_eagerly(self._evaluate_distributed, indices)
            else:
                loss, *gradients = self.metric.cache.run_with_snapshot(_evaluate_rows, *self.graph_inputs)
        parameters = self.metric.get_trainable_parameters().values()
        for parameter, gradient in zip(parameters, gradients, strict=True):
            parameter.grad = gradient.contiguous()
        self.rows_seen += len(self.samples if indices is None else indices)
        return loss

    def _create_active_sets(self) -> list[ActiveSet]:
        if not self.is_stochastic:
            return []
        return ActiveSetsWithMargins(torch.full((self.model.n_components,), _MINIBATCH_MARGIN, device="cpu"))

    def _load_graph_inputs(self, indices: Tensor | None) -> list[Tensor] | None:
        samples = self.samples
        if indices is None or samples.process_group.size > 1 or not self.metric.cache.uses_cuda_graphs:
            return None
        if samples.custom_e_step or len(indices) * samples.dim > graphs.MAX_ELEMENTS:
            return None
        [block] = samples.iterate_blocks(indices)
        return [t for t in block if t is not None]

    def _evaluate_distributed(self, snapshot: ParameterSnapshot, indices: Tensor | None) -> list[Tensor]:
        return _compute_loss_and_gradients(
            snapshot, compute_mean_statistics(snapshot.mixture, self.samples, indices, self.active_sets)
        )

    def step(self) -> Tensor:
        return self._run_step(wait=True)

    def _run_step(self, wait: bool) -> Tensor:
        loss = self.optimizer.step(self.compute_loss, wait=wait)
        assert loss is not None
        return -loss

    def run_steps(self, count: int) -> list[Tensor]:
        """Run `count` steps. On a GPU only the last synchronises; on NaN, all of them are rolled back."""
        if self.model.device.type == "cpu" or count == 1:
            return super().run_steps(count)
        parameters = list(self.metric.get_trainable_parameters().values())
        initial_values = clone_tensors(parameters)
        try:
            return [self._run_step(wait=index == count - 1) for index in range(count)]
        except FloatingPointError:
            with torch.no_grad():
                assign_tensors(parameters, initial_values)
            raise

    def get_diagnostics(self) -> dict[str, dict[str, float]]:
        [block], metric_diagnostics = self.optimizer.diagnostics(), self.metric.diagnostics
        step_size, *metrics = copy_to_host(block["step_size"], *metric_diagnostics.values())
        return {
            name: {"step_size": float(step_size * damping), "gradient_norm": float(norm)}
            for name, (damping, norm) in zip(metric_diagnostics, metrics, strict=True)
        }

    def state_dict(self) -> dict[str, Any]:
        return self.optimizer.state_dict() | {"sweeps": self.optimizer.sweeps, "reset_optimizer": False}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        if state["reset_optimizer"]:  # Only the step count resumes.
            self.optimizer.sweeps = state["sweeps"]
        else:
            self.optimizer.load_state_dict(state)


def _evaluate_rows(snapshot: ParameterSnapshot, x: Tensor, weights: Tensor | None = None) -> list[Tensor]:
    return _compute_loss_and_gradients(
        snapshot, snapshot.mixture.compute_statistics(x, weights) * (1 / len(x))
    )


def _compute_loss_and_gradients(snapshot: ParameterSnapshot, statistics: Statistics) -> list[Tensor]:
    return [
        -statistics.log_likelihood,
        *snapshot.backpropagate(snapshot.mixture.compute_gradients(statistics)),
    ]
