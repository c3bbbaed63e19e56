"""Copies between host and device that avoid the synchronisation of a blocking copy."""

from collections.abc import Callable, Hashable
from functools import cache

import torch
from torch import Tensor

from stm.numerics.linalg import get_widest_float_dtype, is_traced

_MAX_FREE_MEMORY_FRACTION = 0.25  # The rest is left for intermediate results.
_DEFAULT_MEMORY_BUDGET = 2**30  # Bytes, on devices other than CUDA, whose free memory is not queried.


def copy_to_device(x: Tensor, device: torch.device, dtype: torch.dtype | None = None) -> Tensor:
    """Return `x.to(device, dtype)`. A copy from the host is asynchronous."""
    if x.device == device:
        return x if dtype in (None, x.dtype) else x.to(dtype)
    if not x.is_cpu:  # Cast after the copy, since the source device may lack float64.
        return x.to(device).to(dtype=dtype)
    x = x.to(dtype=dtype)
    if device.type == "cuda" and not (is_traced() or x.requires_grad):
        # A private pinned buffer, which the caller cannot modify during the transfer.
        x = torch.empty(x.shape, dtype=x.dtype, device="cpu", pin_memory=True).copy_(x)
    return x.to(device, non_blocking=device.type != "mps")  # MPS may read `x` after it is freed.


def cast_like(x: Tensor, like: Tensor) -> Tensor:
    """Return `x.to(like)`. A copy from the host is asynchronous."""
    return copy_to_device(x, like.device, like.dtype)


def copy_to_host(*tensors: Tensor) -> list[Tensor]:
    """Copy small real `tensors` from one device to the host with a single synchronisation."""
    if tensors[0].is_cpu:
        return list(tensors)
    concatenated = torch.cat([t.flatten() for t in _to_common_dtype(tensors)]).cpu()
    parts = concatenated.split([t.numel() for t in tensors])
    return [part.view(t.shape).to(t.dtype) for part, t in zip(parts, tensors, strict=True)]


def _to_common_dtype(tensors: tuple[Tensor, ...]) -> tuple[Tensor, ...]:
    if len({t.dtype for t in tensors}) == 1:
        return tensors
    return tuple(t.to(get_widest_float_dtype(t.device)) for t in tensors)


def get_cached_constant(build: Callable[..., Tensor], *arguments: Hashable, like: Tensor) -> Tensor:
    """Return `build(*arguments).to(like)` from a cache that never evicts, so a CUDA graph may read it."""
    if is_traced():
        return build(*arguments).to(like)
    return _build_constant(build, arguments, like.dtype, like.device)


@cache
@torch.inference_mode(False)
def _build_constant(
    build: Callable[..., Tensor], arguments: tuple[Hashable, ...], dtype: torch.dtype, device: torch.device
) -> Tensor:
    return build(*arguments).to(dtype).to(device)


def has_free_memory(device: torch.device, byte_count: int) -> bool:
    """Return whether `byte_count` bytes can stay allocated on `device` and leave enough working memory."""
    if device.type != "cuda":
        return byte_count <= _DEFAULT_MEMORY_BUDGET
    cached_bytes = torch.cuda.memory_reserved(device) - torch.cuda.memory_allocated(device)
    return byte_count <= _MAX_FREE_MEMORY_FRACTION * (torch.cuda.mem_get_info(device)[0] + cached_bytes)
