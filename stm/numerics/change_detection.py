"""Detects changes to tensors, where possible without reading them.

torch's version counters miss fused optimizers and writes to `.data`, and a comparison of values costs more
than scoring a row. But every write through torch clears a storage's copy-on-write flag, which therefore
serves as a dirty bit.
"""

from collections import defaultdict
from collections.abc import Sequence
from typing import NamedTuple
from weakref import WeakKeyDictionary

import torch
from torch import Tensor, nn

from stm.numerics.linalg import can_read_without_sync
from stm.numerics.transfers import copy_to_host


class _WriteCounter:
    """Counts the writes detected in one storage, since several snapshots may share its dirty bit."""

    count = 0


_write_counters: WeakKeyDictionary[torch.UntypedStorage, _WriteCounter] = WeakKeyDictionary()
_PLAIN_TYPES = Tensor, nn.Parameter
_is_clean = torch._C._is_cow_tensor


class _Watch(NamedTuple):
    alias: Tensor
    counter: _WriteCounter
    write_count: int

    def is_unchanged(self, tensor: Tensor) -> bool:
        """Return whether `tensor` views the watched memory, and nothing has written to that."""
        return (
            type(tensor) in _PLAIN_TYPES
            and tensor.is_cpu
            and tensor.is_set_to(self.alias)
            and _is_clean(tensor)
            and self.counter.count == self.write_count
        )


class TensorSnapshot:
    """The values of `tensors`, held in `copies`, which nothing else may modify."""

    def __init__(self, tensors: Sequence[Tensor], copies: Sequence[Tensor]) -> None:
        self._copies, self._watches = copies, [_start_watch(t) for t in tensors]
        self._flattened = None if copies[0].is_cpu else _flatten_by_dtype(copies)

    def matches(self, tensors: Sequence[Tensor]) -> bool:
        """Return whether `tensors` have the snapshot's shapes, dtypes, devices and values."""
        if len(tensors) != len(self._copies):
            return False
        if not can_read_without_sync(tensors[0]):
            return all(
                map(_have_same_layout, tensors, self._copies, strict=True)
            ) and self._compare_on_device(tensors)
        for index, (tensor, watch) in enumerate(zip(tensors, self._watches, strict=True)):
            if watch is None or not watch.is_unchanged(tensor):
                if not _are_equal_on_host(tensor, self._copies[index]):
                    return False
                self._watches[index] = _start_watch(tensor)
        return True

    def _compare_on_device(self, tensors: Sequence[Tensor]) -> bool:
        copies = self._flattened or _flatten_by_dtype(self._copies)
        pairs = zip(_flatten_by_dtype(tensors), copies, strict=True)
        return all(copy_to_host(*((a == b).all() for a, b in pairs)))


def _start_watch(tensor: Tensor) -> _Watch | None:
    """Clear the dirty bit of `tensor`, or return None if some writes would not set it.

    Those are writes by a CUDA graph, by another process to shared memory, and by NumPy, whose arrays mark
    their storage as not resizable.
    """
    if not (tensor.is_cpu and type(tensor) in _PLAIN_TYPES and torch.func.debug_unwrap(tensor) is tensor):
        return None
    storage, alias = tensor.untyped_storage(), tensor.detach()
    if not storage.resizable() or storage.is_shared():
        return None
    counter = _write_counters.setdefault(storage, _WriteCounter())
    if not _is_clean(alias):
        counter.count += 1
        torch._lazy_clone(alias)  # The clone is released at once, so no write will copy.
    return _Watch(alias, counter, counter.count)


def _have_same_layout(a: Tensor, b: Tensor) -> bool:
    return (a.shape, a.dtype, a.device) == (b.shape, b.dtype, b.device)


def _are_equal_on_host(a: Tensor, b: Tensor) -> bool:
    if not _have_same_layout(a, b):
        return False
    if type(a) not in _PLAIN_TYPES or a.untyped_storage().resizable() or a.dtype == torch.bfloat16:
        return torch.equal(a, b)
    # Three times as fast, but only for a storage that can no longer be watched anyway.
    return bool((a.detach().numpy() == b.detach().numpy()).all())


@torch.no_grad()
def _flatten_by_dtype(tensors: Sequence[Tensor]) -> list[Tensor]:
    """Concatenate `tensors` into one flat tensor per dtype, so a GPU compares them in few launches."""
    groups = defaultdict(list)
    for t in tensors:
        groups[t.dtype].append(t.flatten())
    return [torch.cat(group) for group in groups.values()]
