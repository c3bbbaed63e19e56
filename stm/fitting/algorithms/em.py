"""Expectation-maximisation: classic and accelerated (MMF)."""

import math
from collections.abc import Collection
from dataclasses import replace
from functools import cached_property
from typing import Any, NamedTuple

import torch
from torch import Tensor

from stm.data.patches import Patches
from stm.data.samples import Samples
from stm.fitting.algorithms.extrapolation import run_extrapolated_steps
from stm.fitting.algorithms.sparse_em import SparseEStep
from stm.fitting.loop.algorithm import FitAlgorithm, MinibatchConfig
from stm.kernels import Statistics, compute_em_statistics, graphs
from stm.kernels.calls import replay_nested_call, uses_graphs
from stm.kernels.parameters import fit_family
from stm.mixtures.floor_correction import FloorCorrection
from stm.mixtures.mixture import Mixture
from stm.mixtures.modules import MixtureModel
from stm.mixtures.reseeding import compute_min_mass, reseed_components
from stm.mixtures.shrinkage import Shrinkage
from stm.numerics.host_copy import HostCopy
from stm.numerics.linalg import may_contain_true, to_widest_float

_MIN_MASS = 1e-30  # Avoids division by zero for empty components.
_ROUNDING_ERROR = 4  # Relative error of a sum of squares, in multiples of the dtype's eps.
MIN_SIGNIFICANT_GAIN = 1e-3  # Nats per row.
# With more dimensions at the floor, the likelihood rewards too small a ν, so it does not rank the iterates.
_MAX_NEGLIGIBLE_FLOORED = 0.1


def update_parameters(
    mixture: Mixture,
    statistics: Statistics,
    shrinkage: Shrinkage,
    fixed: Collection[str],
    dtype: torch.dtype,
    accelerated: bool = True,
    rate: Tensor | float = 1.0,
) -> Mixture:
    """Return `mixture` with all parts except `fixed` updated from per-row `statistics` of `dtype` rows.

    If `accelerated`, use MMF's update, in which the scatter's scale and the tail parameter converge faster.
    If `rate` < 1, first blend `statistics` with those for which `mixture` is a fixed point.
    """
    structure, family, floor = mixture.structure, mixture.family, shrinkage.floor
    # The rounding error of the second moments is part of the floor.
    min_variances = floor.add(structure.variances(), alpha=_ROUNDING_ERROR * torch.finfo(dtype).eps)
    prior = shrinkage.compute_prior_statistics(mixture, min_variances)
    if isinstance(rate, Tensor) or rate < 1:
        statistics = (
            compute_implied_statistics(mixture, floor, prior.correction) * ((1 - rate) / rate) + statistics
        )
    mass, updates = statistics.mass.clamp(min=_MIN_MASS), dict[str, Any]()
    if "log_weights" not in fixed:
        updates["log_weights"] = mass.log().log_softmax(-1)
    if "means" not in fixed:
        means = torch.addcdiv(
            mixture.means, statistics.first_moments, statistics.scaled_mass.clamp(min=_MIN_MASS)[..., None]
        )
        # Round to the rows' dtype, so that the scatter is centred on the means that the E-step uses.
        updates["means"] = to_widest_float(means.to(dtype))
        statistics = statistics.shift_origin(updates["means"] - mixture.means, structure)
    if "structure" not in fixed:
        total_mass = prior.compute_divisor(mass)
        divisor = structure.pooled(total_mass)
        if accelerated and family.heavy:
            scaled_mass = (statistics.scaled_mass + prior.scaled_mass).clamp(min=_MIN_MASS)
            divisor = divisor * family.oversize(
                total_mass, scaled_mass, prior.correction.floored, structure.pooled
            )
        moments = torch.addcdiv(
            structure.diagonal_moments(min_variances),
            statistics.second_moments + prior.second,
            divisor[..., None, None],
        )
        updates["structure"] = structure.fitted(moments, floor)
    if "family" not in fixed:
        tail_statistic = prior.correction.correct_tail_statistic(statistics).add(
            prior.mass, alpha=family.usual_excess(mixture.dim)
        )
        updates["family"] = fit_family(family, tail_statistic / (mass + prior.mass), mixture.dim, accelerated)
    return replace(mixture, **updates)


def compute_implied_statistics(mixture: Mixture, floor: Tensor, correction: FloorCorrection) -> Statistics:
    """Return the statistics whose M-step yields `mixture`."""
    structure, mass = mixture.structure, mixture.weights
    scaled_mass = mass * correction.mean_weight
    log_weight_sums = scaled_mass - mass * (1 + correction.compute_expected_excess(mixture))
    second_moments = structure.pooled(scaled_mass)[..., None, None] * (
        structure.own_moments() - structure.diagonal_moments(floor)
    )
    return Statistics(
        mass.new_zeros(()),
        mass,
        scaled_mass,
        log_weight_sums,
        torch.zeros_like(mixture.means),
        second_moments,
    )


class StepOptions(NamedTuple):
    """The arguments of `update_parameters`, and the weight below which a component is reseeded, if any."""

    shrinkage: Shrinkage
    fixed: frozenset[str]
    dtype: torch.dtype
    accelerated: bool = True
    rate: Tensor | float = 1.0
    min_mass: Tensor | float | None = None


class StepResult(NamedTuple):
    """The next mixture, with the log-likelihood and the components' masses under the previous one."""

    mixture: Mixture
    log_likelihood: Tensor
    mass: Tensor
    may_have_reseeded: bool


class _EnqueuedStep(NamedTuple):
    scored_mixture: Mixture
    result: StepResult
    log_likelihood: HostCopy


def run_m_step(mixture: Mixture, statistics: Statistics, options: StepOptions) -> StepResult:
    """Update `mixture` from per-row `statistics`, then reseed components below `options.min_mass`."""
    shrinkage, fixed, dtype, accelerated, rate, min_mass = options
    updated = update_parameters(mixture, statistics, shrinkage, fixed, dtype, accelerated, rate)
    if min_mass is not None:
        mass = (
            mixture.weights.lerp(statistics.mass, rate)
            if isinstance(rate, Tensor) or rate < 1
            else statistics.mass
        )
        if may_contain_true(is_dead := mass < min_mass):
            return StepResult(
                reseed_components(updated, is_dead, fixed), statistics.log_likelihood, statistics.mass, True
            )
    return StepResult(updated, statistics.log_likelihood, statistics.mass, False)


def run_iteration(
    mixture: Mixture, x: Tensor, weights: Tensor | None, scale: float, options: StepOptions
) -> StepResult:
    """Run one EM iteration on rows whose weights sum to 1 / `scale`. Suitable for `replay_nested_call`."""
    statistics = compute_em_statistics(x, mixture.components, weights)
    # If the E-step synchronises or is too large for a graph, the M-step still has its own.
    return replay_nested_call(
        x.device, run_m_step, mixture, statistics if scale == 1 else statistics * scale, options
    )


class EM(FitAlgorithm):
    """Full-batch EM. It updates a float64 copy of the parameters, which `write_parameters` assigns."""

    is_monotone = True
    accelerated = False
    can_reseed = True  # False if labels tie each component to a class.

    def __init__(self, model: MixtureModel, samples: Samples, minibatch_config: MinibatchConfig) -> None:
        self.model, self.samples, self.minibatch_config, self.device = (
            model,
            samples,
            minibatch_config,
            model.device,
        )
        with torch.no_grad():
            self.mixture, self.fixed = model.mixture().detach(), frozenset(model.fixed_parts())
        self.shrinkage = Shrinkage.from_buffers(model.floor, model.shrinkage)
        self.sparse_e_step = SparseEStep(samples)
        self.best: tuple[float, Mixture] | None = None
        self._prefetched: _EnqueuedStep | None = None

    @torch.inference_mode()
    def step(self) -> Tensor:
        if self.extrapolation_tol:
            self.mixture = run_extrapolated_steps(
                self.mixture, self._run_exact_step, self.shrinkage.floor, self.fixed, self.extrapolation_tol
            )
        self.scored_mixture = self.mixture
        self.rows_seen += len(self.samples)
        if self.device.type == "cpu" or self.samples.process_group.size > 1 or not self.may_prefetch:
            result = self._run_full_step(self.mixture)
            self.mixture = result.mixture
            return result.log_likelihood
        # The next iteration is enqueued before this one's likelihood is read, so the device is never idle.
        enqueued = self._get_prefetched() or self._enqueue_step()
        self.mixture = enqueued.result.mixture
        self._prefetched = self._enqueue_step()
        return enqueued.log_likelihood.get_result()

    def _run_exact_step(self, mixture: Mixture) -> tuple[Mixture, Tensor]:
        """Run a step from any `mixture`, for which the active sets of earlier steps need not hold."""
        self.sparse_e_step.reset()
        self.rows_seen += len(self.samples)
        return self._run_full_step(mixture)[:2]

    def _enqueue_step(self) -> _EnqueuedStep:
        result = self._run_full_step(self.mixture)
        return _EnqueuedStep(self.mixture, result, HostCopy(result.log_likelihood))

    def _get_prefetched(self) -> _EnqueuedStep | None:
        return (
            self._prefetched if self._prefetched and self._prefetched.scored_mixture is self.mixture else None
        )

    def get_prefetched_objective(self) -> float | None:
        # A prior is scored on a subset of its patches, and half precision would change the model's score.
        is_final = not isinstance(self.samples.rows, Patches) and self.model.logits.dtype == self.model.dtype
        return (
            float(step.log_likelihood.get_result()) if is_final and (step := self._get_prefetched()) else None
        )

    def _run_full_step(self, mixture: Mixture) -> StepResult:
        options, row_count = self._full_step_options, len(self.samples)
        if self._can_use_single_graph(row_count):
            return replay_nested_call(
                self.device, run_iteration, mixture, *self._block, 1 / row_count, options
            )
        result = replay_nested_call(
            self.device,
            run_m_step,
            mixture,
            self.sparse_e_step.compute_statistics(mixture),
            options,
        )
        if result.may_have_reseeded:
            self.sparse_e_step.reset()
        return result

    def _can_use_single_graph(self, row_count: int) -> bool:
        """Whether the E-step over `row_count` rows can be in the same graph as the M-step."""
        samples = self.samples
        is_one_block = row_count <= min(samples.block_size, graphs.MAX_ELEMENTS // samples.dim)
        is_capturable = samples.process_group.size == 1 and not samples.custom_e_step
        return is_one_block and is_capturable and uses_graphs(self.device)

    @cached_property
    def _block(self) -> tuple[Tensor, Tensor | None]:
        [block] = self.samples.iterate_blocks()
        return block

    @cached_property
    def _full_step_options(self) -> StepOptions:
        return self._build_options(1.0, self.samples.effective_row_count)

    def _build_options(self, rate: float, row_count: float) -> StepOptions:
        """Return the options for statistics whose effective row count is `row_count`."""

        def to_operand(value: float) -> Tensor | float:  # Each Python number would need its own graph.
            return self.shrinkage.floor.new_full((), value) if uses_graphs(self.device) else value

        min_mass = to_operand(compute_min_mass(self.model.n_components, row_count))
        settings = self.shrinkage, self.fixed, self.samples.dtype, self.accelerated
        return StepOptions(
            *settings, to_operand(rate) if rate < 1 else rate, min_mass if self.can_reseed else None
        )

    def record_objective(self, objective: float) -> None:
        # Skip the initial mixture: its likelihood may be higher only because it has less shrinkage.
        if (
            self.is_monotone
            and self.rows_seen > len(self.samples)
            and objective > (self.best or [-math.inf])[0]
        ):
            self.best = objective, self.scored_mixture

    def restore_best(self, objective: float) -> bool:
        if self.best is None or objective > self.best[0] - MIN_SIGNIFICANT_GAIN:
            return False
        if (
            FloorCorrection.from_mixture(self.mixture, self.shrinkage.floor).floored.max()
            > _MAX_NEGLIGIBLE_FLOORED
        ):
            return False
        self.mixture = self.best[1]
        return True

    def request_exact_step(self) -> bool:
        return self.sparse_e_step.request_exact_step()

    def write_parameters(self) -> None:
        self.model.assign(self.mixture, keep=self.fixed)

    def state_dict(self) -> dict[str, Any]:
        best = self.best and [self.best[0], self.best[1].tensors()]
        return {"mixture": self.mixture.tensors(), "pruning": self.sparse_e_step.state_dict(), "best": best}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        def build_mixture(tensors: list[Tensor]) -> Mixture:
            return self.mixture.with_tensors(t.to(self.model.device) for t in tensors)

        self.mixture = build_mixture(state["mixture"])
        if best := state["best"]:
            self.best = best[0], build_mixture(best[1])
        self.sparse_e_step.load_state_dict(state["pruning"], self.mixture)


class MMF(EM):
    """The multivariate myriad filter of Hasannasab, Hertrich, Laus and Steidl. For Gaussians it is EM."""

    accelerated = True
