"""The per-check records and the final result of a fit or tuning."""

from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Literal

from torch import nn

StopReason = Literal["converged", "early_stopping", "max_iter", "max_seconds", "callback"]
_MIN_SECONDS = 1e-9  # avoids division by zero


@dataclass(frozen=True)
class Record:
    """The state of a fit at one of its checks. Likelihoods are means, in nats per row.

    Attributes:
        iteration: The number of steps so far.
        max_iter: The maximum number of steps.
        seconds: The time spent on steps, without initialisation, checks and callbacks.
        rows_seen: The rows that the steps have scored, or the crops that they have restored.
        log_likelihood: Of the training rows, averaged over the steps since the last record.
        held_out_log_likelihood: Of the validation data, if there is any.
        psnr: On the training crops, when tuning on image error.
        blocks: The `step_size` and `gradient_norm` of each block of parameters, by its name.
    """

    iteration: int
    max_iter: int
    seconds: float
    rows_seen: int
    log_likelihood: float | None = None
    held_out_log_likelihood: float | None = None
    psnr: float | None = None
    blocks: dict[str, dict[str, float]] = field(default_factory=dict)

    @property
    def throughput(self) -> float:
        """Rows per second."""
        return self.rows_seen / max(self.seconds, _MIN_SECONDS)


Callback = Callable[[nn.Module, Record], bool | None]
"""Called with the model and each new record. Returning True stops the fit."""


@dataclass(frozen=True)
class FitResult:
    """The stop reason, history and final likelihoods of a fit or tuning.

    Attributes:
        method: The method that ran, such as "mmf" or "tune".
        reason: "converged", "early_stopping", "max_iter", "max_seconds" or "callback".
        history: A `Record` for each check.
        iterations: The number of steps run.
        log_likelihood: Of the training rows under the final model, in nats per row.
        held_out_log_likelihood: The same for the validation data, if there is any.
    """

    method: str
    reason: StopReason
    history: list[Record] = field(repr=False)
    iterations: int
    log_likelihood: float | None
    held_out_log_likelihood: float | None

    @property
    def converged(self) -> bool:
        """True if the run stopped because it made no progress, not at a limit or by a callback."""
        return self.reason in ("converged", "early_stopping")
