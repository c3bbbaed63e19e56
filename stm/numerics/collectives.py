"""Collective operations for distributed training. With one process they do not communicate."""

import io
import pickle
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn

from stm.numerics.linalg import get_widest_float_dtype
from stm.numerics.transfers import copy_to_device


@dataclass(frozen=True)
class ProcessGroup:
    """The `size` processes that train one model, with this process's `rank` and `device`."""

    device: torch.device
    rank: int = 0
    size: int = 1

    @classmethod
    def from_default_group(cls, device: torch.device, enabled: bool = True) -> ProcessGroup:
        """Return torch's default group if it is initialised and `enabled`, else a single process."""
        is_distributed = enabled and dist.is_available() and dist.is_initialized()
        return cls(device, dist.get_rank(), dist.get_world_size()) if is_distributed else cls(device)

    @property
    def is_main_rank(self) -> bool:
        """Whether this is rank 0, which alone writes files and logs."""
        return self.rank == 0

    def all_reduce_sum(self, tensors: Sequence[Tensor]) -> list[Tensor]:
        """Return each of `tensors` summed over all ranks, using one all-reduce."""
        if self.size == 1:
            return list(tensors)
        flat = torch.cat([t.flatten() for t in tensors])
        dist.all_reduce(flat)
        return [
            part.view_as(t) for part, t in zip(flat.split([t.numel() for t in tensors]), tensors, strict=True)
        ]

    def all_gather(self, *values: float) -> list[list[float]]:
        """Return, for each of `values`, the list of its values on all ranks."""
        if self.size == 1:
            return [[value] for value in values]
        table = torch.zeros(len(values), self.size, dtype=get_widest_float_dtype(self.device), device="cpu")
        table[:, self.rank] = table.new_tensor(values)
        return self.all_reduce_sum([copy_to_device(table, self.device)])[0].tolist()

    def broadcast_object(self, value: object) -> object:
        """Return rank 0's `value`. Other ranks receive its tensors on the CPU."""
        if self.size == 1:
            return value
        message = io.BytesIO()
        _HostPickler(message).dump(value if self.is_main_rank else None)
        objects = [message.getvalue()]
        dist.broadcast_object_list(objects, device=self.device)
        return value if self.is_main_rank else pickle.loads(objects[0])


class _HostPickler(pickle.Pickler):
    """Pickles tensors on the CPU. They would otherwise be unpickled on the sending rank's GPU."""

    def reducer_override(self, value: Any) -> Any:
        if not isinstance(value, Tensor) or value.is_cpu:
            return NotImplemented
        host_tensor = value.detach().cpu()
        host_value = (
            nn.Parameter(host_tensor, value.requires_grad) if isinstance(value, nn.Parameter) else host_tensor
        )
        return host_value.__reduce_ex__(pickle.DEFAULT_PROTOCOL)
