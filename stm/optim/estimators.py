"""Gradient estimators. They hold only settings: their state is in the optimizer's `state`."""

import math
from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any, ClassVar

import numpy as np
import torch
from torch import Tensor

from stm.numerics.linalg import to_widest_float
from stm.numerics.sampling import draw_indices
from stm.optim.block import Block, Evaluation, StateLayout, Vector, add, subtract

_NOISE_PERIOD = 4  # steps between the extra evaluations that measure the variance between batches
_MAX_BATCH_GROWTH = 16  # SARAH's largest batch, as a multiple of `batch_size`
_MAX_USEFUL_DRIFT = 0.5  # above it, SARAH's correction reduces the variance less than a second batch would
_MAX_DRIFT = 2.0  # the variance of the difference of two independent gradients, in units of one's
_DRIFT_SMOOTHING = 0.3  # the weight of the newest measurement in the drift's exponential moving average

ESTIMATORS: dict[str, type[Minibatch]] = {}  # the stochastic estimators, by `name`


@dataclass(frozen=True)
class Estimate:
    """An estimate of a block's gradient.

    Attributes:
        loss: The loss at the current point, on the batch.
        gradient: One tensor for each parameter of the block.
        samples: Evaluations at this point on one or two independent batches, for the step-size rule.
        horizon: The typical age, in steps, of the gradients that the estimate reuses.
        rows: The batch size. Infinite if the gradient is exact or the size is unknown.
        unseen: The fraction of all samples that is not in the batch.
    """

    loss: Tensor
    gradient: Vector
    samples: list[Evaluation]
    horizon: float = 0.0
    rows: float = math.inf
    unseen: float = 0.0


class Estimator(ABC):
    """The source of each block's gradient."""

    name: ClassVar[str]
    takes_own_batches: ClassVar[bool] = True  # whether it supports a closure that takes no indices
    n_samples: int
    batch_size: int

    @abstractmethod
    def __call__(self, block: Block, sweep: int) -> Estimate:
        """Return an estimate of the gradient of `block` at the current parameter values.

        Called once for each block in each step. `sweep` is the zero-based step index.
        `block.evaluate(indices)` calls the closure, and returns its loss and gradient.
        """

    def check_fits(self, params: Vector) -> None:  # noqa: B027
        """Raise a ValueError if the estimator's state for `params` would exceed its memory limit.

        Called when a parameter group is added, with all trainable parameters.
        """

    def describe_state(self, block: Block) -> StateLayout:
        """Return the keys that `__call__` may set in `block`, so that distributed checkpoints restore them.

        Called after each step, and before a distributed checkpoint is loaded.
        """
        return StateLayout()

    def get_settings(self) -> dict[str, Any]:
        """Return the estimator's `name` and constructor arguments, for the optimizer's groups.

        `load_state_dict` passes the arguments to the constructor by name.
        """
        return {"estimator": self.name, **vars(self)}


class Exact(Estimator):
    """The gradient of a closure that takes no batch."""

    name, n_samples, batch_size = "exact", 0, 0

    def __call__(self, block: Block, sweep: int) -> Estimate:
        evaluation = block.evaluate(None)
        return Estimate(evaluation.loss, evaluation.gradient, [evaluation])


@dataclass
class Minibatch(Estimator):
    """The mean gradient on `batch_size` of `n_samples`, drawn without replacement, or on the closure's batch.

    Defining a subclass registers it under its `name`, for `ISPRING` and `stm.fit`. It overrides `__call__`,
    which can use the methods below.
    """

    name = "minibatch"

    n_samples: int  # 0 if unknown
    batch_size: int  # 0 if unknown
    seed: int

    def __init_subclass__(cls) -> None:
        if "name" in vars(cls):
            ESTIMATORS[cls.name] = cls

    def __call__(self, block: Block, sweep: int) -> Estimate:
        sample = self.evaluate_random_batch(block, self.generator(sweep, block))
        return Estimate(sample.loss, sample.gradient, [sample], **self.coverage(self.batch_size))

    def coverage(self, size: int) -> dict[str, float]:
        """Return the fields `rows` and `unseen` of an `Estimate` on a batch of `size` samples."""
        unseen = 1 - size / self.n_samples if self.n_samples else 1.0
        return {"rows": size if size and unseen else math.inf, "unseen": unseen}

    def generator(self, sweep: int, block: Block | None = None) -> np.random.Generator:
        """Return a generator seeded by `seed`, the step index `sweep` and, if given, the `block`."""
        key = (sweep,) if block is None else (sweep, block.index)
        return np.random.default_rng(np.random.SeedSequence(self.seed, spawn_key=key))

    def evaluate_random_batch(self, block: Block, generator: np.random.Generator) -> Evaluation:
        return block.evaluate(self.draw(generator, self.batch_size) if block.takes_indices else None)

    def top_up(
        self, samples: list[Evaluation], block: Block, generator: np.random.Generator, sweep: int
    ) -> list[Evaluation]:
        """Return `samples` plus evaluations on any further random batches that the step-size rule needs."""
        if block.group["lipschitz"] is not None:
            return samples
        measures_noise = (
            block.takes_indices and self.batch_size < self.n_samples and sweep % _NOISE_PERIOD == 0
        )
        missing_count = (2 if measures_noise else 1) - len(samples)
        return samples + [self.evaluate_random_batch(block, generator) for _ in range(missing_count)]

    def draw(self, generator: np.random.Generator, size: int) -> Tensor:
        """Return `size` distinct indices, sorted for locality, in time independent of `n_samples`."""
        return draw_indices(generator, self.n_samples, size)


ESTIMATORS[Minibatch.name] = Minibatch


@dataclass
class Sarah(Minibatch):
    """g ← ∇H_B(x) + (1 − a)(g − ∇H_B(x′)), or with probability 1 / `refresh_period` a full gradient.

    The anchor x′ holds all parameters as they were at this block's previous estimate: its own extrapolation,
    with earlier blocks updated and later ones not. Any other x′ breaks the telescoping sum.

    The published recursion has a = 0 and needs refreshes. With a forgetting factor a > 0 it needs none.
    """

    name = "sarah"

    refresh_period: float | None
    refresh_size: int
    full_batch_size: int

    def describe_state(self, block: Block) -> StateLayout:
        return StateLayout(
            vectors=("estimate",),
            global_vectors=(f"anchor_{block.index}",),
            scalars=("drift", "error"),
            numbers={"drift_as_read": 1.0},
        )

    def __call__(self, block: Block, sweep: int) -> Estimate:
        forget, period = block.group["forget"], self.refresh_period
        if forget is None:
            forget = 0.0 if block.takes_indices else "auto"
        if period is None:
            period = math.inf if forget else max(self.refresh_size / max(self.batch_size, 1), 1)
        generator, size = self.generator(sweep, block), self._compute_batch_size(block, sweep)
        anchor_key, refreshes = f"anchor_{block.index}", block.takes_indices and period < math.inf
        anchor, previous_estimate = block.get_state(anchor_key, block.all_params), block.get_state("estimate")
        point = block.capture_all_params()

        if refreshes and (
            anchor is None or previous_estimate is None or self.generator(sweep).random() * period < 1
        ):
            is_full = self.refresh_size == self.n_samples
            batch = range(self.n_samples) if is_full else self.draw(generator, self.refresh_size)
            current = self._evaluate_in_chunks(block, batch)
            gradient = current.gradient
            samples = [current] if self.refresh_size == size <= self.full_batch_size else []
        else:
            if block.takes_indices:
                current = self._evaluate_in_chunks(block, self.draw(generator, size), size)
            else:
                current = block.evaluate(None)
            gradient, samples = current.gradient, [current] if size == self.batch_size else []
            discards_estimate = forget and size == self.n_samples > 0  # the batch's gradient is exact
            if anchor is not None and previous_estimate is not None and not discards_estimate:
                at_anchor = partial(block.use_earlier_point, anchor, point)
                gradient = self._correct_gradient(block, sweep, current, at_anchor, previous_estimate, forget)
        block.set_state(anchor_key, point, block.all_params)
        block.set_state("estimate", gradient)

        horizon = period - 1 if refreshes and self.batch_size < self.n_samples else 0.0
        samples = self.top_up(samples, block, generator, sweep) or [current]
        return Estimate(current.loss, gradient, samples, horizon, **self.coverage(size))

    def _is_in_first_pass(self, block: Block, sweep: int) -> bool:
        """Return whether the steps before `sweep` have drawn fewer than about `n_samples` samples."""
        return block.takes_indices and sweep * self._compute_batch_size(block, sweep // 2) < self.n_samples

    def _compute_batch_size(self, block: Block, sweep: int) -> int:
        """Return the batch size in step `sweep`, which grows by multiples of `batch_size`."""
        if not block.takes_indices:
            return self.batch_size
        multiple = min(1 + int(block.group["growth"] * sweep), _MAX_BATCH_GROWTH)
        return min(self.batch_size * multiple, self.n_samples)

    def _correct_gradient(
        self,
        block: Block,
        sweep: int,
        current: Evaluation,
        at_anchor: Callable[[], Any],
        previous_estimate: Vector,
        forget: float | str,
    ) -> Vector:
        """Return ∇H_B(x) + (1 − a)(g − ∇H_B(x′)), with a = `forget`, or estimated if that is "auto"."""

        def compute_anchor_gradient() -> Vector:
            with at_anchor():
                if current.batch is None:
                    return block.evaluate(None).gradient
                return self._evaluate_in_chunks(block, current.batch, len(current.batch)).gradient

        if not isinstance(forget, str):
            if forget == 1:
                return current.gradient
            return add(current.gradient, subtract(previous_estimate, compute_anchor_gradient()), 1 - forget)

        is_too_noisy = block.get_host_scalar("drift", 1.0) > _MAX_USEFUL_DRIFT and sweep % _NOISE_PERIOD
        # An average over new samples gains no information from their second evaluation.
        if is_too_noisy or (block.is_averaged and self._is_in_first_pass(block, sweep)):
            block.set_scalar_state("error", block.params[0].new_ones(()))
            return current.gradient
        # A Kalman filter. In units of one batch's variance, `previous_estimate` has variance `error`, and the
        # difference between the gradients at the current point and the anchor has variance `drift` × `error`.
        error, drift = (to_widest_float(block.get_scalar_state(key, 1.0)) for key in ("error", "drift"))
        size, previous_size = (max(self._compute_batch_size(block, k), 1) for k in (sweep, sweep - 1))
        error = error * (size / previous_size)
        anchor_gradient = compute_anchor_gradient()
        covariance, innovation_variance = (1 - drift * error / 2).relu(), 1 + error
        innovation = subtract(previous_estimate, anchor_gradient)
        squared_difference = block.compute_squared_norm(subtract(current.gradient, anchor_gradient))
        squared_error = block.compute_squared_norm(innovation) * (error / innovation_variance)
        measured_drift = (squared_difference / squared_error).nan_to_num(_MAX_DRIFT).clamp(max=_MAX_DRIFT)
        gain = covariance / innovation_variance
        block.set_scalar_state("drift", drift.lerp(measured_drift, _DRIFT_SMOOTHING))
        block.set_scalar_state("error", 1 - covariance * gain)
        return add(current.gradient, innovation, gain)

    def _evaluate_in_chunks(self, block: Block, batch: Tensor | range, drawn_size: int = 0) -> Evaluation:
        """Evaluate `batch` in chunks of `full_batch_size`.

        A minibatch of `drawn_size` samples is split only if it has grown beyond `batch_size`.
        """
        chunk_size = max(self.full_batch_size, min(drawn_size, self.batch_size))
        if isinstance(batch, Tensor) and len(batch) <= chunk_size:
            return block.evaluate(batch)
        losses, gradient = [], [torch.zeros_like(param) for param in block.params]
        for start in range(0, len(batch), chunk_size):
            chunk = batch[start : start + chunk_size]
            indices = (
                chunk if isinstance(chunk, Tensor) else torch.arange(chunk.start, chunk.stop, device="cpu")
            )
            evaluation, fraction = block.evaluate(indices), len(indices) / len(batch)
            losses.append(evaluation.loss * fraction)
            gradient = add(gradient, evaluation.gradient, fraction)
        return Evaluation(
            batch if isinstance(batch, Tensor) else indices, torch.stack(losses).sum(0), gradient
        )


@dataclass
class Saga(Minibatch):
    """g = ∇H_j(x) − table[j] + mean(table), then table[j] ← ∇H_j(x), for a random j.

    The table has a row for each of m fixed minibatches, not for each sample. Minibatch j holds samples
    j, j + m, j + 2m, …, and is weighted by its size.
    """

    name, takes_own_batches = "saga", False

    max_table_bytes: int

    @property
    def batch_count(self) -> int:
        return -(-self.n_samples // self.batch_size)

    def describe_state(self, block: Block) -> StateLayout:
        return StateLayout(vectors=("table_mean",), tables={"table": self.batch_count})

    def check_fits(self, params: Vector) -> None:
        table_bytes = self.batch_count * sum(param.nbytes for param in params)
        if table_bytes > self.max_table_bytes:
            raise ValueError(
                f"the SAGA table needs {table_bytes:,} bytes, over max_table_bytes={self.max_table_bytes:,}: "
                "increase max_table_bytes or batch_size, or use estimator='sarah'"
            )

    def __call__(self, block: Block, sweep: int) -> Estimate:
        generator = self.generator(sweep, block)
        row = int(generator.integers(self.batch_count))
        sample, gradient = self._evaluate_row(block, row)
        tables, mean = block.get_state("table"), block.get_state("table_mean")
        if tables is None:
            tables, mean = self._build_tables(block, precomputed={row: gradient}), None
            block.set_state("table", tables)
        if mean is None or sweep % self.batch_count == 0:  # recomputed each epoch to bound rounding error
            mean = [table.mean(0) for table in tables]

        change = subtract(gradient, [table[row] for table in tables])
        block.set_state("table_mean", add(mean, change, 1 / self.batch_count))
        block.deferred_writes.append(lambda: self._write_row(tables, row, gradient))
        samples = self.top_up([sample], block, generator, sweep)
        # Twice the mean age of a row: with the mean age, inertial runs are only marginally stable.
        horizon = 2 * (self.batch_count - 1)
        return Estimate(sample.loss, add(mean, change), samples, horizon, **self.coverage(self.batch_size))

    def _evaluate_row(self, block: Block, row: int) -> tuple[Evaluation, Vector]:
        batch = torch.arange(row, self.n_samples, self.batch_count, device="cpu")
        sample = block.evaluate(batch)
        weight = len(batch) * self.batch_count / self.n_samples
        return sample, [weight * part for part in sample.gradient]

    def _build_tables(self, block: Block, precomputed: dict[int, Vector]) -> Vector:
        tables = [param.new_empty((self.batch_count, *param.shape)) for param in block.params]
        for row in range(self.batch_count):
            self._write_row(
                tables, row, precomputed[row] if row in precomputed else self._evaluate_row(block, row)[1]
            )
        return tables

    @staticmethod
    def _write_row(tables: Sequence[Tensor], row: int, values: Vector) -> None:
        for table, value in zip(tables, values, strict=True):
            table[row] = value
