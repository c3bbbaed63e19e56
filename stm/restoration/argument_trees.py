"""Splits a call's arguments into their tensors and a description of the rest, and joins them again.

`torch.compile` traces `describe_value`, and so recompiles if anything in the description changes. While it
compiles, a description holds only JSON values. Priors and plain objects are described by value, so another
process can rebuild them. Other modules and local functions are references, valid only in this process.
"""

import json
from collections.abc import Callable, Iterator
from functools import lru_cache, partial
from pkgutil import resolve_name
from threading import RLock
from types import FunctionType, MethodType
from typing import Any

import torch
from torch import Tensor, nn

from stm.mixtures.density import DENSITIES
from stm.numerics.private_generator import PrivateGenerator
from stm.numerics.tracing import mark_constant_result
from stm.priors.patch_prior import PatchPrior

_MAX_CACHED_PRIORS = 8
_references: dict[str, Any] = {}  # Compiled graphs name these, so they are never released.
_swap_lock = RLock()  # `functional_call` modifies its modules while it runs.


def describe_value(value: Any, tensors: list[Tensor]) -> Any:
    """Append the tensors of `value` to `tensors`, and return a constant or a list [kind, ...]."""
    if isinstance(value, Tensor):
        tensors.append(value)
        return ["tensor"]
    if value is None or isinstance(value, str | bool):
        return value
    if type(value) in (int, float):
        return _make_constant(value)
    if type(value) in (list, tuple, torch.Size):
        kind = "list" if isinstance(value, list) else "tuple"
        return [kind, *[describe_value(item, tensors) for item in value]]
    if type(value) is dict:
        return ["dict", *[describe_value(item, tensors) for item in value.items()]]
    if isinstance(value, nn.Module):
        return _describe_module(value, tensors)
    if isinstance(value, type | FunctionType | MethodType | partial) or not hasattr(value, "__dict__"):
        return _describe_reference(value)
    attributes = {name: None if name.startswith("_cached") else item for name, item in vars(value).items()}
    return ["object", _describe_reference(type(value)), describe_value(attributes, tensors)]


def _make_constant(number: float) -> float:
    """Undo the compiler's conversion to a symbol of a number that changed between calls."""
    if not torch.compiler.is_compiling():
        return number
    from torch.fx.experimental.symbolic_shapes import guard_scalar  # imports SymPy

    return guard_scalar(number)


def _describe_module(module: nn.Module, tensors: list[Tensor]) -> list[Any]:
    state = dict(module.named_parameters()) | dict(module.named_buffers())
    tensors.extend(state.values())
    if type(module) is PatchPrior and torch.compiler.is_compiling():
        return ["prior", list(state), describe_value(_describe_prior(module), [])]
    return ["module", list(state), _describe_reference(module)]


def _describe_prior(prior: PatchPrior) -> dict[str, Any]:
    entries = prior.build_description(lambda density: {"kind": density.kind, "config": density.config()})
    return entries | {"config": prior.config()}


def _describe_reference(value: Any) -> list[Any]:
    return ["name", _register_reference(value)] if torch.compiler.is_compiling() else ["reference", value]


@mark_constant_result
def _register_reference(value: Any) -> str:
    name = f"{getattr(value, '__module__', '')}:{getattr(value, '__qualname__', '<instance>')}"
    if "<" in name or isinstance(value, MethodType) or _references.get(name, value) is not value:
        name = f"<{type(value).__name__} at {id(value):#x}>"
    _references[name] = value
    return name


@mark_constant_result
def serialise_description(description: Any) -> str:
    return json.dumps(description)


def call_with_rebuilt_value[T](function: Callable[[Any], T], description: Any, tensors: list[Tensor]) -> T:
    """Return `function(value)` for the value of `description`, with `tensors` instead of its own."""
    builder = _ValueBuilder(iter(tensors))
    value = builder.build(description)
    with _swap_lock:
        return torch.func.functional_call(builder, builder.state, (function, value), tie_weights=False)


class _ValueBuilder(nn.Module):
    """Rebuilds a value. It holds the value's modules, whose tensors `functional_call` sets to `state`."""

    def __init__(self, tensors: Iterator[Tensor]) -> None:
        super().__init__()
        self.tensors, self.held_modules = tensors, nn.ModuleList()
        self.state: dict[str, Tensor] = {}

    def forward(self, function: Callable[[Any], Any], value: Any) -> Any:
        return function(value)

    def build(self, description: Any) -> Any:
        match description:
            case ["tensor"]:
                return next(self.tensors)
            case ["list" | "tuple" | "dict" as kind, *items]:
                return {"list": list, "tuple": tuple, "dict": dict}[kind](map(self.build, items))
            case ["object", class_description, attributes]:
                instance = object.__new__(self.build(class_description))
                vars(instance).update(self.build(attributes))
                return instance
            case ["prior" | "module" as kind, names, source]:
                state, module = {name: next(self.tensors) for name in names}, self.build(source)
                if kind == "prior":
                    module = _build_prior(json.dumps(module), id(state[names[0]].untyped_storage()))
                prefix = f"held_modules.{len(self.held_modules)}."
                self.state |= {prefix + name: tensor for name, tensor in state.items()}
                self.held_modules.append(module)
                return module
            case ["reference", value]:
                return value
            case ["name", name]:
                if name.startswith("<") and name not in _references:
                    raise ValueError(f"the graph refers to {name}, which exists only where it was traced")
                return _references[name] if name in _references else resolve_name(name)
        return description


@lru_cache(_MAX_CACHED_PRIORS)
@torch.inference_mode(False)
def _build_prior(description: str, storage_id: int) -> PatchPrior:
    """Return an unfitted prior. There is one for each `storage_id`, since each caches one factorisation."""
    with PrivateGenerator():
        return PatchPrior.from_description(
            json.loads(description), lambda density: DENSITIES[density["kind"]](**density["config"])
        )
