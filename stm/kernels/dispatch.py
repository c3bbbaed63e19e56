"""Selects each operation's back end, and verifies a Triton kernel against torch before relying on it."""

import os
import warnings
from collections.abc import Callable, Hashable
from dataclasses import dataclass
from functools import cache
from importlib import import_module
from importlib.util import find_spec
from pkgutil import resolve_name
from threading import Lock
from typing import Any

import torch
from torch import Tensor

BACKENDS = ("auto", "torch", "triton")
_AUTO_DEVICE_TYPES = ("cuda",)  # on a CPU, Triton has only its interpreter
_MIN_CAPABILITY = (8, 0)

_chosen: str | None = None
_verified: set[tuple[str, torch.device, Hashable]] = set()
_fallbacks: dict[tuple[str, torch.device], str] = {}
_fallback_lock = Lock()


def use(backend: str | None) -> None:
    """Select the back end for the whole process.

    Args:
        backend: "auto" uses the Triton kernels on CUDA, and falls back to torch for one that fails its
            check. "triton" uses them unchecked, and "torch" never. None reads $STM_KERNELS, or is "auto".
    """
    global _chosen
    _chosen = None if backend is None else _validate_backend(backend, "backend")


def get_backend() -> str:
    return _chosen or _validate_backend(os.environ.get("STM_KERNELS") or "auto", "STM_KERNELS")


def _validate_backend(backend: str, source: str) -> str:
    if backend not in BACKENDS:
        raise ValueError(f"{source} must be 'auto', 'torch' or 'triton', got {backend!r}")
    return backend


def is_fused(x: Tensor) -> bool:
    """Whether the Triton kernels are in use for data with the dtype and device of x."""
    return find_torch_reason(x.device) is None and x.dtype == torch.float32 and x.numel() > 0


def find_torch_reason(device: torch.device) -> str | None:
    """Why all operations use the torch path on `device`, or None if the kernels are in use."""
    backend = get_backend()
    if backend == "torch":
        return "the back end is set to 'torch'"
    if backend == "auto" and device.type not in _AUTO_DEVICE_TYPES:
        return "not a CUDA device"
    return _find_missing_requirement(device)


@cache
def _find_missing_requirement(device: torch.device) -> str | None:
    if find_spec("triton") is None:
        return "Triton is not installed"
    if device.type == "cuda":
        is_supported = (
            torch.version.hip is None and torch.cuda.get_device_capability(device) >= _MIN_CAPABILITY
        )
        return None if is_supported else "not an NVIDIA GPU of compute capability 8.0 or more"
    is_interpreted = device.type == "cpu" and import_module("triton").knobs.runtime.interpret
    return None if is_interpreted else "not a CUDA device"


def get_fallbacks(device: torch.device) -> dict[str, str]:
    """The operations that have fallen back to torch on `device`, each with its cause."""
    return {name: cause for (name, failed_device), cause in _fallbacks.items() if failed_device == device}


@dataclass(frozen=True)
class Operation[Result]:
    """An operation with a torch and a Triton implementation. Its first argument is a tensor.

    Each callable takes the operation's arguments.

    Attributes:
        name: Identifies it in warnings.
        torch_function: The reference implementation.
        fused_path: "module:function" of the Triton implementation, which is imported on first use.
        get_variant: All that selects which kernels are compiled, or None if no kernel supports the arguments.
        take_sample: Returns small arguments of the same variant.
        measure_error: Takes the fused and the torch result before the arguments. Returns a scalar that is at
            most 1 if they agree.
    """

    name: str
    torch_function: Callable[..., Result]
    fused_path: str
    get_variant: Callable[..., Hashable]
    take_sample: Callable[..., tuple[Any, ...]]
    measure_error: Callable[..., Tensor]

    def __call__(self, x: Tensor, *arguments: Any) -> Result:
        if not is_fused(x):
            return self.torch_function(x, *arguments)
        is_checked = get_backend() == "auto"
        if is_checked and (self.name, x.device) in _fallbacks:
            return self.torch_function(x, *arguments)
        try:
            variant = self.get_variant(x, *arguments)
            if variant is not None and (not is_checked or self._verify(variant, x, *arguments)):
                with torch.cuda.device_of(x):  # Triton launches on the current device
                    return resolve_name(self.fused_path)(x, *arguments)
        except Exception as error:  # Triton, its C compiler and the driver each raise their own types
            if not is_checked or isinstance(error, torch.OutOfMemoryError):
                raise
            result = self.torch_function(x, *arguments)  # raises if the arguments were at fault
            message = str(error).strip().rpartition("\n")[2]
            self._fall_back(x.device, f"it failed with {type(error).__name__}: {message}")
            return result
        return self.torch_function(x, *arguments)

    def _verify(self, variant: Hashable, x: Tensor, *arguments: Any) -> bool:
        """Whether the variant is known to agree with torch. The first call synchronises with the host."""
        key = self.name, x.device, variant
        if key in _verified:
            return True
        if x.is_cuda and torch.cuda.is_current_stream_capturing():
            return False
        sample = self.take_sample(x, *arguments)
        with torch.cuda.device_of(x):
            actual = resolve_name(self.fused_path)(*sample)
        expected = self.torch_function(*sample)
        error = float(self.measure_error(actual, expected, *sample).nan_to_num(torch.inf, torch.inf))
        if error <= 1:
            _verified.add(key)
        elif self.measure_error(expected, expected, *sample) <= 1:  # false if the sample has NaN
            self._fall_back(x.device, f"its result differs from torch's by {error:.3g} times the tolerance")
        return key in _verified

    def _fall_back(self, device: torch.device, cause: str) -> None:
        with _fallback_lock:
            if (self.name, device) in _fallbacks:
                return
            _fallbacks[self.name, device] = cause
        message = f"the Triton kernel for {self.name} on {device} is replaced by torch, because {cause}"
        warnings.warn(message, RuntimeWarning, stacklevel=2)
