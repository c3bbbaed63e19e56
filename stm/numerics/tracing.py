"""Which tracer is active, and access to the real values behind its tensors."""

import copy
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from contextlib import AbstractContextManager
from functools import cache
from itertools import chain
from threading import current_thread
from typing import Any

import torch
from torch import Tensor, nn

_UNTRACED_THREAD_NAME = "stm-untraced"


def is_vmapped() -> bool:
    """Return whether `torch.vmap` is among the active transforms."""
    interpreters = torch._C._functorch.get_interpreter_stack() or ()
    return any(level.key() == torch._C._functorch.TransformType.Vmap for level in interpreters)


def is_exporting_eagerly() -> bool:
    """Return whether `torch.export` runs this code as Python, as it does unless `strict=True`."""
    return torch.compiler.is_exporting() and not torch.compiler.is_dynamo_compiling()


def is_recorded() -> bool:
    """Return whether a compiler records this code. torch's own flag also holds in `call_outside_tracing`."""
    if not torch.compiler.is_compiling():
        return False
    return torch.compiler.is_dynamo_compiling() or not current_thread().name.startswith(_UNTRACED_THREAD_NAME)


def call_outside_tracing[T](function: Callable[[], T]) -> T:
    """Return `function()` on real tensors, without gradients. A tracer records only its own thread."""
    with ThreadPoolExecutor(1, _UNTRACED_THREAD_NAME) as executor:
        return executor.submit(torch.no_grad()(function)).result()


def use_default_dispatch() -> AbstractContextManager[None]:
    """Return a context that enables what the dispatcher suspends inside a custom operator.

    That is autograd, by which some physics compute their adjoint, and under a dispatch mode lazy conjugation.
    """
    return torch._C._ForceDispatchKeyGuard(*_get_default_dispatch_keys())


@cache
def _get_default_dispatch_keys() -> tuple[Any, Any]:
    return call_outside_tracing(
        lambda: (torch._C._dispatch_tls_local_include_set(), torch._C._dispatch_tls_local_exclude_set())
    )


def copy_with_real_tensors[Module: nn.Module](module: Module) -> Module:
    """Return a copy of `module` with the parameters and buffers that `torch.export` has replaced by fakes."""
    tensors = chain(module.parameters(), module.buffers())
    return copy.deepcopy(module, {id(t): _find_real_tensor(t) for t in tensors})


def _find_real_tensor(tensor: Any) -> Tensor:
    if not hasattr(tensor, "fake_mode"):
        return tensor
    converter = tensor.fake_mode.fake_tensor_converter.meta_converter
    for real, key in converter.describer.lookup_tensor.items():
        if converter.tensor_memo.get(key) is tensor:
            return real
    raise ValueError(f"a parameter of shape {tuple(tensor.shape)} is computed in the graph, and has no value")


def mark_constant_result[Function](function: Function) -> Function:
    """`torch.compiler.assume_constant_result` without importing the compiler, which takes seconds."""
    vars(function)["_dynamo_marked_constant"] = True
    return function
