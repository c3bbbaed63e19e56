"""Full float32 precision for the matrix products of backward passes.

A backward pass runs after `use_full_precision` has exited, interleaved with nodes of the user's layers. So
the autograd nodes that one call created get hooks, which suspend TF32 only while each of them runs.
"""

import re
from collections.abc import Callable, Iterator
from functools import cache, wraps
from threading import get_ident
from typing import Any
from weakref import finalize

import torch
from torch import Tensor
from torch.autograd.function import BackwardCFunction

from stm.numerics.precision import EXACT_PRODUCTS

# Built-in nodes whose derivative formulas multiply matrices. CopySlices wraps in-place operators on views.
_PRODUCT_NODES = re.compile("mm|mv|addr|matmul|linear|linalg|cholesky|solve|dist|copyslices", re.IGNORECASE)
_HOOKED_KEY = "stm.exact_products"

# Each thread numbers its autograd nodes consecutively. This returns the next number.
_get_sequence_number = torch.autograd._get_sequence_nr


def with_exact_products[**P, R](function: Callable[P, R]) -> Callable[P, R]:
    """Decorate `function` so that it and its derivatives of every order are computed without TF32.

    Its result is a tensor, or a tuple or list of them. The settings at the time of the call decide whether
    hooks are needed. A compiled graph has no hooks, and follows the user's settings.
    """

    @wraps(function)
    def wrapper(*arguments: P.args, **options: P.kwargs) -> R:
        if torch.compiler.is_compiling():
            return function(*arguments, **options)
        first_number = _get_sequence_number()
        with EXACT_PRODUCTS:
            result = function(*arguments, **options)
        if _get_sequence_number() != first_number and EXACT_PRODUCTS.is_needed():
            _hook_new_nodes(result, first_number)
        return result

    return wrapper


def _find_root_nodes(result: object) -> Iterator[Any]:
    if isinstance(result, tuple | list):
        for item in result:
            yield from _find_root_nodes(item)
    elif isinstance(result, Tensor):
        yield result.grad_fn
        # Each `torch.func` transform wraps the tensor, and each level can have its own graph.
        if (inner := torch.func.debug_unwrap(result, recurse=False)) is not result:
            yield from _find_root_nodes(inner)


def _hook_new_nodes(result: object, first_number: int) -> None:
    """Hook the product nodes that lead to `result` and whose sequence number is at least `first_number`."""
    pending, visited = list(_find_root_nodes(result)), {None}
    end_number = _get_sequence_number()
    while pending:
        node = pending.pop()
        if node in visited or not first_number <= node._sequence_nr() < end_number:
            continue
        visited.add(node)
        pending += (parent for parent, _ in node.next_functions)
        if _may_multiply_matrices(node.__class__) and _HOOKED_KEY not in node.metadata:
            node.metadata[_HOOKED_KEY] = True
            hooks = _NodeHooks()
            node.register_prehook(hooks.suspend_tf32)
            node.register_hook(hooks.restore_tf32)


@cache
def _may_multiply_matrices(node_type: type) -> bool:
    return issubclass(node_type, BackwardCFunction) or bool(_PRODUCT_NODES.search(node_type.__name__))


class _NodeHooks:
    """The hooks before and after one node. Several threads may run that node concurrently."""

    def __init__(self) -> None:
        # Thread id -> (finalizer that exits the context, next sequence number on entry).
        self._running: dict[int, tuple[finalize, int]] = {}

    def suspend_tf32(self, _: object) -> None:
        # If the node raises, the engine skips `restore_tf32` and releases its callbacks unrun.
        def sentinel() -> None: ...

        torch.autograd.Variable._execution_engine.queue_callback(sentinel)
        EXACT_PRODUCTS.__enter__()
        self._running[get_ident()] = finalize(sentinel, EXACT_PRODUCTS.__exit__), _get_sequence_number()

    def restore_tf32(self, gradients: tuple[Tensor | None, ...], _: object) -> None:
        exit_context, first_number = self._running.pop(get_ident())
        exit_context()  # a finalizer runs only once
        if torch.is_grad_enabled():  # create_graph=True
            _hook_new_nodes(gradients, first_number)
