"""Anderson acceleration of EM (Walker and Ni 2011), restarted in each call so that it keeps no state.

If components overlap, a plain step covers under a thousandth of the remaining distance. Each member of a
batch is accelerated independently.
"""

from collections.abc import Callable, Collection
from dataclasses import dataclass, replace
from typing import NamedTuple

import torch
from torch import Tensor

from stm.kernels.calls import replay_nested_call
from stm.mixtures.mixture import Mixture
from stm.numerics.linalg import can_read_without_sync, get_diagonal
from stm.numerics.values import TensorDataclass

_MAX_STEP_COUNT = 9  # With six, slow fits take several times as many steps in all.
# A call ends early if this many steps change the log-likelihood by less than this fraction of the tolerance.
_STALL_STEP_COUNT, _STALL_FRACTION = 3, 0.1
_RELATIVE_RIDGE = 1e-8  # Of the least-squares problem, whose columns are nearly parallel.
_MIN_RIDGE = 1e-14  # The squared rounding error of a step on float32 rows.
_SCORE_ROUNDING_ERROR = 1e-7  # Nats.
_DAMPING_FACTORS = 2.0, 0.25  # After an accepted and after a rejected extrapolation.
_MAX_FLOOR_FRACTION = 2.0  # An extrapolation is invalid if the floor exceeds this multiple of a variance.

type StepFunction = Callable[[Mixture], tuple[Mixture, Tensor]]


@dataclass(frozen=True)
class _Step(TensorDataclass):
    """One EM step. Coordinates (..., m) are the main parameters, scaled to about unit Fisher information."""

    score: Tensor  # The log-likelihood before the step.
    residual: Tensor  # The change of the coordinates.
    coordinates: Tensor
    result: Mixture


class _State(NamedTuple):
    history: _Step  # All steps, along a new first axis. The first step is repeated to give it a fixed length.
    current: _Step  # The last accepted step.
    damping: Tensor


class _Proposal(NamedTuple):
    mixture: Mixture  # An extrapolation if `is_valid`, and otherwise the current step's result.
    is_valid: Tensor
    length: Tensor  # In plain steps.


def run_extrapolated_steps(
    mixture: Mixture, run_step: StepFunction, floor: Tensor, fixed: Collection[str], tol: float
) -> Mixture:
    """Call `run_step` up to nine times, each on an estimate of its fixed point, and return the best result.

    The parts in `fixed` are not extrapolated. The calls end early if they gain much less than `tol`.
    """
    device, units = floor.device, (mixture.weights.sqrt()[..., None], mixture.structure.variances().rsqrt())

    def evaluate_step(start: Mixture) -> _Step:
        return replay_nested_call(device, _build_step, start, *run_step(start), *units)

    first = evaluate_step(mixture)
    second = evaluate_step(first.result)
    history = first.map(lambda a, b: torch.stack([a] * (_MAX_STEP_COUNT - 2) + [b]), second)
    state, scores = _State(history, second, torch.ones_like(first.score)), [first.score, second.score]
    plain_change = (second.score - first.score).abs()
    while len(scores) < _MAX_STEP_COUNT and not _has_stalled(scores, tol):
        proposal = replay_nested_call(device, _propose_fixed_point, state, floor, frozenset(fixed))
        step = evaluate_step(proposal.mixture)
        state = replay_nested_call(device, _update_state, state, proposal, step, plain_change)
        scores.append(step.score)
    return state.current.result


def _has_stalled(scores: list[Tensor], tol: float) -> bool:
    if len(scores) <= _STALL_STEP_COUNT:
        return False
    changes = torch.stack(scores[-_STALL_STEP_COUNT - 1 :]).diff(dim=0)
    return bool(changes.abs().sum(0).max() < _STALL_FRACTION * tol)


def _build_step(
    start: Mixture, result: Mixture, score: Tensor, root_weights: Tensor, scales: Tensor
) -> _Step:
    def compute_coordinates(mixture: Mixture) -> Tensor:
        tails = (mixture.family.expected_excess(mixture.dim) + torch.zeros_like(mixture.log_weights)).sqrt()
        log_deviations = (mixture.structure.variances().log() / 2).expand_as(mixture.means)
        parts = [torch.stack([mixture.log_weights, tails], -1), mixture.means * scales, log_deviations]
        return (torch.cat(parts, -1) * root_weights).flatten(-2)

    coordinates = compute_coordinates(result)
    return _Step(score, coordinates - compute_coordinates(start), coordinates, result)


def _propose_fixed_point(state: _State, floor: Tensor, fixed: frozenset[str]) -> _Proposal:
    """Return the affine combination of the results whose residuals cancel best, damped."""
    history, current, damping = state
    differences = (history.residual - current.residual).movedim(0, -2)
    gram = differences @ differences.mT
    get_diagonal(gram).add_(get_diagonal(gram).sum(-1, keepdim=True) * _RELATIVE_RIDGE + _MIN_RIDGE)
    solution = torch.linalg.solve_ex(gram, -differences @ current.residual[..., None]).result
    coefficients = solution[..., 0].movedim(-1, 0) * damping

    def sum_offsets(origin: Tensor, values: Tensor) -> Tensor:
        return ((values - origin) * _unsqueeze_like(coefficients, values)).sum(0)

    displacement = sum_offsets(current.coordinates, history.coordinates)
    # A fixed point that lies against the direction of EM is a saddle, so move away from it.
    coefficients = coefficients * (displacement * current.residual).sum(-1).sign()
    mixture = current.result.map(lambda origin, values: origin + sum_offsets(origin, values), history.result)
    mixture = replace(mixture, log_weights=mixture.log_weights.log_softmax(-1))
    mixture = replace(mixture, **{part: getattr(current.result, part) for part in fixed})
    is_valid, length = _is_valid(mixture, floor), displacement.norm(dim=-1) / current.residual.norm(dim=-1)
    return _Proposal(_select(is_valid, mixture, current.result), is_valid, length.nan_to_num(0.0))


def _update_state(state: _State, proposal: _Proposal, step: _Step, plain_change: Tensor) -> _State:
    """Record the `step` from `proposal`, and accept it unless it is worse than the current one."""
    (history, current, damping), is_finite = state, step.residual.isfinite().all(-1)
    # Regularisation can lower the likelihood on the way to the fixed point, by `plain_change` in each step.
    is_closer = (step.residual.norm(dim=-1) < current.residual.norm(dim=-1)) | (proposal.length < 1)
    max_decrease = is_closer * 2 * (1 + proposal.length) * plain_change + _SCORE_ROUNDING_ERROR
    is_success = proposal.is_valid & (step.score >= current.score - max_decrease)
    step = _select(is_finite, step, current)
    return _State(
        history.map(lambda old, new: torch.cat([old[1:], new[None]]), step),
        _select(is_success | ~proposal.is_valid, step, current),
        (damping * torch.where(is_success, *_DAMPING_FACTORS)).clamp(max=1),
    )


def _is_valid(mixture: Mixture, floor: Tensor) -> Tensor:
    """Return whether each member has a density, with no variance far below `floor`."""
    floor_fractions = mixture.structure.inverse_variances() * floor
    is_valid = (floor_fractions < _MAX_FLOOR_FRACTION) & (mixture.structure.variances() > 0)
    return (is_valid.all(-1) & mixture.components.bias.isfinite()).all(-1)


def _select[T: TensorDataclass](mask: Tensor, selected: T, other: T) -> T:
    """Return `selected` for the members where `mask` is True, and `other` for the rest."""
    if mask.ndim == 0 and can_read_without_sync(mask):  # Keeps the cached factorisation.
        return selected if mask else other
    return selected.map(lambda a, b: a.where(_unsqueeze_like(mask, a), b), other)


def _unsqueeze_like(values: Tensor, like: Tensor) -> Tensor:
    return values.reshape(*values.shape, *[1] * (like.ndim - values.ndim))
