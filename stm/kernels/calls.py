"""CUDA graphs of pure functions that take other arguments besides tensors.

`replay_nested_call` finds tensors inside tuples, dicts and dataclasses, which costs a traversal in each call.
`replay_flat_call` treats every argument that is not itself a tensor as a constant.
"""

from collections.abc import Callable, Hashable, Iterator
from dataclasses import is_dataclass
from functools import lru_cache
from typing import Any, NamedTuple

import torch
from torch import Tensor

from stm import kernels
from stm.kernels import graphs

_MAX_CACHED_CALLS = 256


class _Node(NamedTuple):
    """The structure of a tuple, dict or dataclass, without its tensors."""

    kind: type
    names: tuple[str, ...] | None
    children: tuple[Hashable, ...]


_TENSOR = object()


def replay_nested_call[Result](
    device: torch.device, function: Callable[..., Result], *arguments: Any
) -> Result:
    """`function(*arguments)` from a CUDA graph, with one graph for all calls of the same signature.

    Arguments and results nest tuples, dicts and dataclasses. Their leaves are tensors on `device`, or
    hashable constants, which are part of the signature. `function` must read no other tensor that can change,
    and the structure of its result must not depend on the shapes or values of tensors.
    """
    if not uses_graphs(device):
        return function(*arguments)
    tensors: list[Tensor] = []
    call = _get_nested_call(function, _flatten(arguments, tensors))
    if sum(t.numel() for t in tensors) > graphs.MAX_ELEMENTS:
        return function(*arguments)
    # Contiguous, so that eager runs and replays round identically.
    outputs = graphs.run_with_cuda_graph(call, get_placeholder(device), *[t.contiguous() for t in tensors])
    result: Result = _unflatten(call.result_structure, iter(outputs))
    return result


class _FlatCall(NamedTuple):
    """Unlike a `partial`, it compares by value. Each `...` among the arguments stands for a tensor."""

    function: Callable[..., Any]
    arguments: tuple[Hashable, ...]

    def __call__(self, *tensors: Tensor) -> Any:
        remaining = iter(tensors)
        return self.function(*[next(remaining) if value is ... else value for value in self.arguments])


def replay_flat_call[Result](function: Callable[..., Result], *arguments: Any) -> Result:
    """`function(*arguments)` from a CUDA graph, with one graph for each value of the non-tensor arguments.

    Those must be hashable. The first tensor selects the back end, and the result is a tensor or a plain tuple
    of tensors.
    """
    static = tuple([... if isinstance(value, Tensor) else value for value in arguments])
    call: Any = _FlatCall(function, static)
    return graphs.run_with_cuda_graph(call, *[t for t in arguments if isinstance(t, Tensor)])


def uses_graphs(device: torch.device) -> bool:
    return kernels.is_fused(get_placeholder(device))


@lru_cache
@torch.inference_mode(False)
def get_placeholder(device: torch.device) -> Tensor:
    """The float32 first argument by which `run_with_cuda_graph` and `Operation` select the back end."""
    return torch.empty(1, dtype=torch.float32, device=device)


class _NestedCall:
    """A function with the structure of its arguments, as a function of their tensors."""

    result_structure: Hashable = None

    def __init__(self, function: Callable[..., Any], structure: Hashable) -> None:
        self.function, self.structure = function, structure

    def __call__(self, placeholder: Tensor, *tensors: Tensor) -> tuple[Tensor, ...]:
        outputs: list[Tensor] = []
        self.result_structure = _flatten(self.function(*_unflatten(self.structure, iter(tensors))), outputs)
        return tuple([t.contiguous() for t in outputs])


_get_nested_call = lru_cache(_MAX_CACHED_CALLS)(_NestedCall)


def _flatten(item: Any, tensors: list[Tensor]) -> Hashable:
    """Append the tensors of `item` to `tensors`, and return its structure."""
    if isinstance(item, Tensor):
        tensors.append(item)
        return _TENSOR
    if isinstance(item, tuple):
        return _Node(type(item), None, tuple([_flatten(child, tensors) for child in item]))
    if isinstance(item, dict):
        fields = item
    elif is_dataclass(item) and not isinstance(item, type):
        fields = {name: getattr(item, name) for name in item.__match_args__}  # type: ignore[attr-defined]
    else:
        return item
    return _Node(type(item), tuple(fields), tuple([_flatten(child, tensors) for child in fields.values()]))


def _unflatten(structure: Hashable, tensors: Iterator[Tensor]) -> Any:
    if structure is _TENSOR:
        return next(tensors)
    if not isinstance(structure, _Node):
        return structure
    kind, names = structure.kind, structure.names
    children = [_unflatten(child, tensors) for child in structure.children]
    if names is not None:
        return kind(**dict(zip(names, children, strict=True)))
    return tuple(children) if kind is tuple else kind(*children)
