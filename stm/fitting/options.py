"""The arguments of a fit."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from stm.files import AnyPath
from stm.fitting.loop.checkpoint import CheckpointStore
from stm.monitoring.records import Callback
from stm.numerics.limits import check_count


@dataclass(frozen=True, kw_only=True)
class FitOptions:
    """The arguments of `stm.fit` that apply to every model. Its docstring describes them."""

    method: str = "auto"
    weights: Any = None
    labels: Any = None
    component_classes: Sequence[int] | None = None  # The label of each component; by default its index.
    validation: Any = None
    max_iter: int | None = None
    max_seconds: float | None = None
    tol: float = 1e-3
    patience: int | None = None
    batch_size: int | None = None
    estimator: str = "auto"
    starts: int | None = None
    shrinkage: float | None = None
    floor: Any = None
    seed: int = 0
    callbacks: Sequence[Callback] = ()
    logdir: AnyPath | None = None
    writer: Any = None
    checkpoint: CheckpointStore | None = None
    distributed: bool = True

    def __post_init__(self) -> None:
        if not 0 <= self.tol < math.inf:
            raise ValueError(f"tol must be finite and at least 0, got {self.tol}")
        for name, count in {"max_iter": self.max_iter, "patience": self.patience}.items():
            if count is not None:
                check_count(name, count)
