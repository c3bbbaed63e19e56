"""The loop around a fitting algorithm: convergence checks, stopping, callbacks and checkpoints."""

import copy
import math
import time
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import nn

from stm.fitting.loop.algorithm import FitAlgorithm
from stm.fitting.loop.callbacks import Callbacks
from stm.fitting.loop.checkpoint import Checkpoint
from stm.monitoring.records import FitResult, Record, StopReason
from stm.numerics.collectives import ProcessGroup

_STEPS_PER_CHECK = 10  # for a stochastic algorithm; a full-batch one is checked after every step
PLAIN_ITERATION_COUNT = 10  # Most fits converge within these. Extrapolation starts after them.
# An extrapolated step whose score is within the range of this many before it has made no progress. Rounding
# errors can exceed `tol`, as with dependent columns.
_NOISE_WINDOW = 4
# `tol` is a gain per row, but the sampling error of a likelihood is about one nat per parameter. With more
# rows per parameter than this, the default `tol` would leave over 1% of that error unconverged.
_MAX_ROWS_PER_PARAMETER = 10


def compute_tolerance_factor(parameter_count: int, row_count: float) -> float:
    """Return a factor for `tol`, below 1 if rows are so many that smaller gains per row are significant."""
    return min(1.0, _MAX_ROWS_PER_PARAMETER * parameter_count / row_count)


@dataclass
class Progress:
    """The loop's own state. The field names are keys of a checkpoint."""

    history: list[Record] = field(default_factory=list)
    best_score: float = -math.inf
    best_state: dict[str, Any] | None = None
    reference_score: float = -math.inf  # the score at the last check that counted as progress
    stall_count: int = 0


@dataclass
class FitLoop:
    """Runs `algorithm` until its score gains less than `tol` in `patience` consecutive checks.

    Attributes:
        compute_score: Returns the score. By default the score is the objective that the steps return.
        has_validation: Whether the score is on held-out data. The best model is then restored at the end.
        compute_objective: Returns the objective of the current model, for the result.
        extrapolation_horizon: The maximum number of checks over which slowly decaying gains are summed. If
            it exceeds 1, an algorithm that is slow to converge may also extrapolate.
        rows_per_gain: `tol` is required once for every this many rows that the steps process.
        tolerance_factor: Multiplies `tol`. See `compute_tolerance_factor`.
    """

    model: nn.Module
    algorithm: FitAlgorithm
    process_group: ProcessGroup
    max_iter: int
    tol: float = 0.0
    patience: int = 1
    max_seconds: float | None = None
    compute_score: Callable[[], float] | None = None
    has_validation: bool = False
    checkpoint: Checkpoint | None = None
    compute_objective: Callable[[], float] | None = None
    extrapolation_horizon: float = 1.0
    rows_per_gain: float = math.inf
    tolerance_factor: float = 1.0
    progress: Progress = field(default_factory=Progress)

    def run(self, method_name: str, resumed_state: dict[str, Any] | None, callbacks: Callbacks) -> FitResult:
        """Run until a stop condition holds, from a checkpoint's `resumed_state` if there is one."""
        reason = None
        if resumed_state:
            self.algorithm.load_state_dict(resumed_state["method"])
            history = [Record(**record) for record in resumed_state["progress"]["history"]]
            self.progress = Progress(**{**resumed_state["progress"], "history": history})
            reason = self._get_stop_reason(is_stop_requested=False)
        try:
            with callbacks.open_for_run(self.process_group, self.progress.history) as active_callbacks:
                while reason is None:
                    record = self._run_to_next_check(
                        is_model_read=bool(active_callbacks or self.compute_score or self.checkpoint)
                    )
                    if self.checkpoint is not None:
                        self.checkpoint.update(self._snapshot_state())
                    stop_requests = [callback(callbacks.model, record) for callback in active_callbacks]
                    reason = self._get_stop_reason(any(stop_requests))
        finally:
            if self.checkpoint is not None:
                self.checkpoint.flush()
            self.algorithm.write_parameters()
        last_record, held_out_score = self.progress.history[-1], None
        if self.progress.best_state is not None:
            self.model.load_state_dict(self.progress.best_state)
            held_out_score = self.progress.best_score
        return FitResult(
            method_name,
            reason,
            self.progress.history,
            last_record.iteration,
            self._compute_final_objective(last_record),
            held_out_score,
        )

    def _compute_final_objective(self, last_record: Record) -> float | None:
        """Return the objective of the final model. Records hold only objectives from before an update."""
        if self.compute_objective is None:
            return last_record.log_likelihood
        objective = self.algorithm.get_prefetched_objective()
        if objective is None:
            objective = self.compute_objective()
        if not self.has_validation and self.algorithm.restore_best(objective):
            self.algorithm.write_parameters()
            objective = self.compute_objective()
        return objective

    def _run_to_next_check(self, is_model_read: bool) -> Record:
        last_record = self.progress.history[-1] if self.progress.history else Record(0, self.max_iter, 0.0, 0)
        period = _STEPS_PER_CHECK if self.algorithm.is_stochastic else 1
        step_count = min(period - last_record.iteration % period, self.max_iter - last_record.iteration)
        self.algorithm.rows_seen, start_time = last_record.rows_seen, time.perf_counter()
        self.algorithm.may_prefetch = not is_model_read
        may_extrapolate = self.extrapolation_horizon > 1 and not self.has_validation
        is_slow = last_record.iteration >= PLAIN_ITERATION_COUNT
        self.algorithm.extrapolation_tol = (
            self.tol * self.tolerance_factor if may_extrapolate and is_slow else 0.0
        )
        objectives = self.algorithm.run_steps(step_count)
        objective = float(objectives[0] if step_count == 1 else torch.stack(objectives).mean())
        seconds = last_record.seconds + time.perf_counter() - start_time
        if not math.isfinite(objective):
            raise FloatingPointError(
                f"the fit overflowed to {objective}: rescale the data, or fit in float64"
            )
        self.algorithm.record_objective(objective)
        if is_model_read:
            self.algorithm.write_parameters()
        score = self.compute_score() if self.compute_score else objective
        metrics: dict[str, Any] = {
            self.algorithm.objective_name: objective,
            "blocks": self.algorithm.get_diagnostics(),
        }
        if self.has_validation:
            metrics["held_out_log_likelihood"] = score
        record = Record(
            last_record.iteration + step_count, self.max_iter, seconds, self.algorithm.rows_seen, **metrics
        )
        self.progress.history.append(record)
        self._update_convergence(score)
        return record

    def _update_convergence(self, score: float) -> None:
        progress = self.progress
        if self.has_validation and score > progress.best_score:
            progress.best_score, progress.best_state = score, copy.deepcopy(self.model.state_dict())
        gain = score - progress.reference_score
        if self.algorithm.is_monotone and not self.has_validation:
            gain = self._estimate_remaining_gain(score)
        stall_window = progress.history[-progress.stall_count - 2 :]
        row_count = stall_window[-1].rows_seen - stall_window[0].rows_seen
        if gain >= self.tol * self.tolerance_factor * max(1.0, row_count / self.rows_per_gain):
            progress.reference_score, progress.stall_count = score, 0
        elif self.has_validation or not self.algorithm.request_exact_step():
            progress.stall_count += 1

    def _estimate_remaining_gain(self, score: float) -> float:
        """Return the gain to expect of a monotone algorithm. A loss counts too: reseeding must recover."""
        records = self.progress.history[-_NOISE_WINDOW - 1 : -1]
        scores = [getattr(record, self.algorithm.objective_name) for record in records]
        if self.algorithm.extrapolation_tol:
            return max(score - max(scores), min(scores) - score)
        gain = abs(score - self.progress.reference_score)
        if len(scores) < 2:
            return gain * self.extrapolation_horizon
        # Sum a geometric series of gains. On a plateau its ratio is near 1, so the horizon applies.
        previous_gain, last_gain = abs(scores[-1] - scores[-2]), abs(score - scores[-1])
        series_sum = previous_gain / (previous_gain - last_gain) if last_gain < previous_gain else math.inf
        # The first gains are those of fast modes. A slow mode that they hide matters if rows are many.
        factor = min(max(series_sum, 1 / self.tolerance_factor), self.extrapolation_horizon)
        # Under regularisation the objective may rise and then fall, and those changes cancel in `gain`.
        return max(gain, last_gain) * factor

    def _get_stop_reason(self, is_stop_requested: bool) -> StopReason | None:
        """Return why the run stops, or None. This is a collective call, so all ranks stop together."""
        last_record = self.progress.history[-1]
        is_timed_out = self.max_seconds is not None and last_record.seconds >= self.max_seconds
        any_rank_requested_stop, any_rank_timed_out = map(
            any, self.process_group.all_gather(is_stop_requested, is_timed_out)
        )
        if any_rank_requested_stop:
            return "callback"
        if self.tol > 0 and self.progress.stall_count >= self.patience:
            return "early_stopping" if self.has_validation else "converged"
        if last_record.iteration >= self.max_iter:
            return "max_iter"
        return "max_seconds" if any_rank_timed_out else None

    def _snapshot_state(self) -> dict[str, Any]:
        progress = {**vars(self.progress), "history": [vars(record) for record in self.progress.history]}
        return {
            **copy.deepcopy({"model": self.model.state_dict(), "method": self.algorithm.state_dict()}),
            "progress": progress,
        }
