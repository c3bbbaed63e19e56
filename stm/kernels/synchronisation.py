"""Detection of operators that synchronise the host with a device, which a CUDA graph cannot capture."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor
from torch.utils._python_dispatch import TorchDispatchMode

_COMPOSITE = torch._C.DispatchKey.CompositeImplicitAutograd
_DATA_DEPENDENT = {torch.Tag.data_dependent_output, torch.Tag.dynamic_output_shape}
# `lift_fresh` ends `torch.tensor`, which has copied from the host. The others read a status code.
_UNTAGGED = {"lift_fresh", "_linalg_check_errors", "_linalg_eigh", "_linalg_svd", "linalg_eig"}
_INDEXING = {"index", "index_put", "index_put_", "_index_put_impl_"}


class SynchronisationDetector(TorchDispatchMode):
    """A context that sets `detected` if an operator reads from `device` or copies to it from the host.

    Unlike `torch.cuda.set_sync_debug_mode`, it does not affect other threads.
    """

    def __init__(self, device: torch.device) -> None:
        super().__init__()
        self.device, self.detected = device, False

    @classmethod
    def _should_skip_dynamo(cls) -> bool:
        return False  # otherwise the first operator imports `torch._dynamo`, which takes seconds

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if torch.is_inference_mode_enabled() and func.has_kernel_for_dispatch_key(_COMPOSITE):
            with self:  # inference mode does not decompose composite operators
                return func._op_dk(_COMPOSITE, *args, **kwargs)
        result = func(*args, **kwargs)
        self.detected = self.detected or self._is_synchronising(func, args, kwargs, result)
        return result

    def _is_synchronising(self, func: Any, args: Sequence[Any], kwargs: dict[str, Any], result: Any) -> bool:
        name = func.overloadpacket.__name__
        if name == "_to_copy":
            return bool(args[0].device != result.device)
        if name == "copy_":  # a scalar on the host becomes a `fill_`
            return bool(args[0].device != args[1].device and (args[1].ndim or not args[1].is_cpu))
        if not (args and isinstance(args[0], Tensor) and args[0].device == self.device):
            return False
        if name in _INDEXING:
            return any(i is not None and (i.dtype == torch.bool or i.device != self.device) for i in args[1])
        if name == "repeat_interleave":
            return kwargs.get("output_size") is None
        return name in _UNTAGGED or not _DATA_DEPENDENT.isdisjoint(func.tags)
