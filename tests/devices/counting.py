"""Counts the operators that run on a device, and the host's synchronisations with it."""

import sys
from collections import Counter
from contextlib import contextmanager
from pathlib import Path
from typing import NamedTuple

import torch
from torch import Tensor
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

import stm

_PACKAGE = str(Path(stm.__file__).parent)
# Operators that launch no kernel.
_NO_LAUNCH = {"empty", "empty_like", "empty_strided", "new_empty", "new_empty_strided", "_unsafe_view"}
_NO_LAUNCH |= {"_local_scalar_dense", "_linalg_check_errors", "_has_compatible_shallow_copy_type"}
# Operators that return a number, a shape or an error that depends on the values.
_SYNCHRONISING = {
    "_local_scalar_dense",
    "is_nonzero",
    "item",
    "equal",
    "allclose",
    "nonzero",
    "masked_select",
}
_SYNCHRONISING |= {
    "bincount",
    "_unique2",
    "unique_consecutive",
    "_linalg_check_errors",
    "_linalg_eigh",
    "_linalg_svd",
}
_INDEXING = {"index", "index_put", "index_put_", "_index_put_impl_"}


class Caller(NamedTuple):
    filename: str
    line: int


class OperatorCounter(TorchDispatchMode):
    """A context that counts `operators` and `synchronisations` by calling line, and operators by name."""

    def __init__(self):
        super().__init__()
        self.operators, self.synchronisations, self.names = Counter(), Counter(), Counter()

    @property
    def operator_count(self):
        return self.operators.total()

    @property
    def synchronisation_count(self):
        return self.synchronisations.total()

    def count_operators_from(self, module):
        """The number of operators that lines of `module` called."""
        return sum(count for caller, count in self.operators.items() if caller.filename == module.__file__)

    def subtract(self, other, step_count):
        """The counts in excess of `other`, for each of `step_count` steps."""
        result = OperatorCounter()
        for counts, baseline, excess in zip(*(c._list_tables() for c in (self, other, result)), strict=True):
            excess.update({key: (counts[key] - baseline[key]) / step_count for key in counts | baseline})
        return result

    def _list_tables(self):
        return self.operators, self.synchronisations, self.names

    @contextmanager
    def count_as_replay(self, input_count):
        """Count the enclosed operators as one graph replay with its copies. Synchronisations still count."""
        previous = self.operators.copy(), self.names.copy()
        yield
        self.operators, self.names = previous
        for name in (*["copy_"] * input_count, "replay", "clone"):
            self.record_launch(name)

    def record_launch(self, name):
        self.operators[_find_caller()] += 1
        self.names[name] += 1

    def __torch_dispatch__(self, operator, types, args=(), kwargs=None):
        kwargs, name = kwargs or {}, operator.overloadpacket.__name__
        if operator.has_kernel_for_dispatch_key(torch._C.DispatchKey.CompositeImplicitAutograd):
            with self:  # inference mode does not decompose composite operators
                return operator._op_dk(torch._C.DispatchKey.CompositeImplicitAutograd, *args, **kwargs)
        result = operator(*args, **kwargs)
        tensors = [t for t in tree_leaves((args, kwargs, result)) if isinstance(t, Tensor)]
        if all(t.is_cpu for t in tensors):
            return result
        if _is_synchronising(name, args, kwargs, tensors):
            self.synchronisations[_find_caller(), name] += 1
        if not (operator.is_view or torch.Tag.inplace_view in operator.tags or name in _NO_LAUNCH):
            self.record_launch(name)
        return result


def _is_synchronising(name, args, kwargs, tensors):
    if name in ("_to_copy", "copy_"):
        is_non_blocking = kwargs.get("non_blocking") or name == "copy_" and any(args[2:])
        is_transfer = any(t.is_cpu for t in tensors) and not (
            name == "copy_" and args[1].is_cpu and not args[1].ndim
        )
        return is_transfer and not (is_non_blocking and not tensors[-1].is_cpu)
    if name in _INDEXING:
        return any(index is not None and (index.is_cpu or index.dtype == torch.bool) for index in args[1])
    if name == "lift_fresh":  # the end of `torch.tensor`, which has copied from the host
        return True
    return name in _SYNCHRONISING or name == "repeat_interleave" and kwargs.get("output_size") is None


def _find_caller():
    """The innermost line of `stm` on the stack."""
    frame = sys._getframe()
    while frame and not frame.f_code.co_filename.startswith(_PACKAGE):
        frame = frame.f_back
    if frame is None:
        return Caller("<test>", 0)
    return Caller(frame.f_code.co_filename, frame.f_lineno)
