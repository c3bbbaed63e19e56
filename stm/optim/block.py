"""One parameter group during an optimizer step: its gradients, options and state."""

import math
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor

from stm.optim.closure import Closure
from stm.optim.geometry import Geometry

Vector = list[Tensor]  # one tensor for each parameter of a block
Prox = Callable[[Tensor, Tensor], Tensor]
Metric = Callable[[Vector], Vector]


def clone_tensors(x: Sequence[Tensor]) -> Vector:
    return [part.detach().clone() for part in x]


def assign_tensors(params: Vector, values: Vector) -> None:
    for param, value in zip(params, values, strict=True):
        param.copy_(value)


def add(x: Vector, y: Vector, scale: Tensor | float = 1.0) -> Vector:
    if isinstance(scale, Tensor):
        return [a.addcmul(b, scale) for a, b in zip(x, y, strict=True)]
    return [a.add(b, alpha=scale) for a, b in zip(x, y, strict=True)]


def subtract(x: Vector, y: Vector) -> Vector:
    return [a - b for a, b in zip(x, y, strict=True)]


def dot(x: Vector, y: Vector) -> Tensor:
    return torch.stack([(a * b).sum() for a, b in zip(x, y, strict=True)]).sum()


def norm(x: Vector) -> Tensor:
    return dot(x, x).sqrt()


@contextmanager
def use_temporary_values(params: Vector, values: Vector, original: Vector) -> Iterator[None]:
    """Set `params` to `values` inside the context, and to `original` on exit."""
    try:
        assign_tensors(params, values)
        yield
    finally:
        assign_tensors(params, original)


@dataclass(frozen=True)
class Evaluation:
    """The mean loss over `batch`, and one block's gradient.

    If the closure takes no indices, `batch` is None, and `rows` is the size of its own batch, if known.
    """

    batch: Tensor | None
    loss: Tensor
    gradient: Vector
    rows: int = 0


@dataclass(frozen=True)
class StateLayout:
    """Keys of a block's state, which `Block.allocate_state` creates.

    Attributes:
        vectors: Keys with a tensor like each parameter of the block.
        global_vectors: Keys with a tensor like each trainable parameter of all blocks.
        tables: Keys with a stack of tensors like each parameter of the block, and the stack's length.
        scalars: Keys with one 0-d tensor.
        numbers: Keys with one Python number, and its initial value.
    """

    vectors: tuple[str, ...] = ()
    global_vectors: tuple[str, ...] = ()
    tables: dict[str, int] = field(default_factory=dict)
    scalars: tuple[str, ...] = ()
    numbers: dict[str, float] = field(default_factory=dict)


class Block:
    """The trainable parameters of one group, with the closure of the current step.

    Attributes:
        all_params: The trainable parameters of all groups.
        state: The optimizer's state. Checkpoints store its keys, so they cannot be renamed.
        takes_indices: Whether the closure takes sample indices. Otherwise it supplies its own batch.
        synchronises: Whether this step may read device values on the host.
        deferred_writes: Updates of `state`, applied at the end of the step so that a failed step makes none.
        unused_params: Those that have had no gradient in this step.
        pending_evaluation: If set, the result of the next `evaluate`.
    """

    def __init__(
        self,
        index: int,
        group: dict[str, Any],
        state: dict[Tensor, Any],
        closure: Closure,
        synchronises: bool,
    ) -> None:
        self.index = index
        self.group = group
        self.params: Vector = [param for param in group["params"] if param.requires_grad]
        self.all_params = closure.params
        self.state = state
        self.closure = closure
        self.takes_indices = closure.takes_indices
        self.synchronises = synchronises
        self.point: Vector = []
        self.geometry = group["metric"] if isinstance(group["metric"], Geometry) else None
        self.deferred_writes: list[Callable[[], object]] = []
        self.unused_params = set(self.params)
        self.pending_evaluation: Evaluation | None = None

    @property
    def is_averaged(self) -> bool:
        """Whether the parameters hold an average of the iterates. Without `decay`, the loss may change."""
        return bool(self.group["averaging"] and self.group["decay"])

    def set_point(self, point: Vector) -> None:
        """Set the parameters to the `point` of the next gradient estimate. Do not modify it afterwards."""
        assign_tensors(self.params, point)
        self.point = point
        self.notify_geometry(point[0])

    def notify_geometry(self, point_key: Tensor | None) -> None:
        if self.geometry:
            self.geometry.visit(point_key)

    def capture_all_params(self) -> Vector:
        """Return the current values of `all_params`, in tensors that are never modified."""
        values = dict(zip(self.params, self.point, strict=True))
        return [values[param] if param in values else param.detach().clone() for param in self.all_params]

    @contextmanager
    def use_earlier_point(self, earlier_point: Vector, original: Vector) -> Iterator[None]:
        """Set `all_params` to `earlier_point` inside the context. Both come from `capture_all_params`."""
        with use_temporary_values(self.all_params, earlier_point, original):
            self.notify_geometry(dict(zip(self.all_params, earlier_point, strict=True))[self.params[0]])
            yield
        self.notify_geometry(self.point[0])

    def allocate_state(self, layout: StateLayout) -> None:
        """Create each missing key of `layout`. Tensors are placeholders, for which `has_<key>` is False.

        `torch.distributed.checkpoint` loads into the state of a new optimizer, so all states have equal keys.
        """

        def allocate_tensors(key: str, params: Vector, get_shape: Callable[[Tensor], Sequence[int]]) -> None:
            for param in params:
                state = self.state[param]
                state.setdefault(f"has_{key}", key in state)
                if key not in state:
                    state[key] = param.new_zeros(get_shape(param))

        for key in layout.vectors:
            allocate_tensors(key, self.params, Tensor.size)
        for key in layout.global_vectors:
            allocate_tensors(key, self.all_params, Tensor.size)
        for key, length in layout.tables.items():
            allocate_tensors(key, self.params, lambda param, length=length: (length, *param.shape))  # type: ignore[misc]
        for key in layout.scalars:
            allocate_tensors(key, self.params[:1], lambda _: ())
        for key, value in layout.numbers.items():
            self.state[self.params[0]].setdefault(key, value)

    def get_state(self, key: str, params: Vector | None = None) -> Vector | None:
        """Return the state `key` of each of `params`, by default the block's, or None if any is unset."""
        states = [self.state[param] for param in params or self.params]
        return [state[key] for state in states] if all(has_value(state, key) for state in states) else None

    def set_state(self, key: str, values: Vector, params: Vector | None = None) -> None:
        """Queue a write of each value to its parameter's state, which `load_state_dict` casts to match."""

        def write_values() -> None:
            for param, value in zip(params or self.params, values, strict=True):
                self.state[param] |= {key: value, f"has_{key}": True}

        self.deferred_writes.append(write_values)

    def get_number(self, key: str, default: float = 0.0) -> float:
        """Return the block's Python number `key`, or `default` if it is unset."""
        return self.state[self.params[0]].get(key, default)

    def set_numbers(self, **values: float) -> None:
        """Queue a write of Python numbers to the block's state."""
        self.deferred_writes.append(lambda: self.state[self.params[0]].update(values))

    def get_scalar_state(self, key: str, default: float = 0.0) -> Tensor:
        """Return the block's scalar state `key` as a 0-d tensor, or `default` if it is unset."""
        [value] = self.get_state(key, self.params[:1]) or [self.params[0].new_full((), default)]
        return value

    def get_host_scalar(self, key: str, default: float) -> float:
        """Return the scalar state `key` as a float. Unless `synchronises`, return the last value read."""
        if not self.synchronises:
            return self.get_number(f"{key}_as_read", default)
        value = float(self.get_scalar_state(key, default))
        self.set_numbers(**{f"{key}_as_read": value})
        return value

    def set_scalar_state(self, key: str, value: Tensor) -> None:
        # Cast now as `load_state_dict` would later, so that a resumed run is bitwise identical.
        self.set_state(key, [value.to(self.params[0].dtype)], self.params[:1])

    def evaluate(self, batch: Tensor | None) -> Evaluation:
        """Call the closure once on `batch`, at the current parameter values."""
        if (evaluation := self.pending_evaluation) is not None:
            self.pending_evaluation = None
            return evaluation
        earlier_rows = self.geometry.count_rows() if self.geometry else 0
        loss, gradients = self.closure(batch, self.params)
        pairs = list(zip(self.params, gradients, strict=True))
        self.unused_params -= {param for param, gradient in pairs if gradient is not None}
        gradient = [torch.zeros_like(param) if part is None else part for param, part in pairs]
        if not self.geometry:
            return Evaluation(batch, loss, gradient)
        rows = (
            self.closure.sum_over_replicas(self.geometry.count_rows() - earlier_rows) if batch is None else 0
        )
        return Evaluation(batch, loss, self.geometry.framed(gradient), rows)

    def compute_squared_norm(self, gradient: Vector) -> Tensor:
        return self.geometry.energy(gradient) if self.geometry else dot(gradient, gradient)

    def precondition(self, gradient: Vector, batch_size: float = math.inf) -> Vector:
        if self.geometry:
            return self._check_shapes("metric", self.geometry.direction(gradient, batch_size))
        if self.group["metric"] is None:
            return gradient
        # A copy, since a metric that works in place would corrupt the estimator's state.
        return self._check_shapes("metric", list(self.group["metric"](clone_tensors(gradient))))

    def compute_prox_step(self, start: Vector, direction: Vector, step: Tensor) -> Vector:
        """Return prox(start − step·direction, step) for each tensor."""
        updated = add(start, direction, -step)
        if self.group["prox"] is None:
            return updated
        return self._check_shapes("prox", [self.group["prox"](part, step) for part in updated])

    def restore_unused(self, values: Vector, start: Vector) -> Vector:
        """Return `values`, with those of `unused_params` replaced by theirs in `start`."""
        triples = zip(self.params, values, start, strict=True)
        return [initial if param in self.unused_params else value for param, value, initial in triples]

    def _check_shapes(self, option: str, values: Vector) -> Vector:
        expected = [tuple(param.shape) for param in self.params]
        actual = [
            tuple(value.shape) if isinstance(value, Tensor) else type(value).__name__ for value in values
        ]
        if actual != expected:
            raise ValueError(
                f"the {option} of block {self.index} must return shapes {expected}, got {actual}"
            )
        return values


def has_value(state: dict[str, Any], key: str) -> bool:
    """Return whether one parameter's `state` holds more than a placeholder for `key`."""
    return key in state and state.get(f"has_{key}", True)
