"""The user's closure: its calls, its gradients, and the side effects that repeated calls must not have."""

import threading
import warnings
from collections.abc import Callable, Iterator
from contextlib import contextmanager, nullcontext
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.nn.modules.module import register_module_forward_pre_hook


class StepSkipped(Exception):
    """The closure returned None without a gradient, as a Lightning module does to skip a batch."""


class ClosureResult(NamedTuple):
    """A detached loss, and a gradient for each requested parameter: None if the loss does not use it."""

    loss: Tensor
    gradients: list[Tensor | None]


@dataclass
class ClosureModules:
    """What the first call of a closure showed about the modules that it runs.

    Attributes:
        stateful: The modules whose forward pass updates their buffers, such as `BatchNorm1d`.
        process_group: That of a `DistributedDataParallel` module, if there is one.
    """

    is_known: bool = False
    stateful: list[nn.Module] = field(default_factory=list)
    process_group: dist.ProcessGroup | None = None

    @contextmanager
    def discover(self) -> Iterator[None]:
        """Record the modules that run inside the context."""
        thread_id, versions = threading.get_ident(), dict[nn.Module, list[tuple[int, int]]]()

        def record_module(module: nn.Module, inputs: Any) -> None:
            if not torch.compiler.is_compiling() and threading.get_ident() == thread_id:
                for submodule in module.modules():  # a compiled module calls no hooks for these
                    versions.setdefault(submodule, _get_buffer_versions(submodule))

        with warnings.catch_warnings(), register_module_forward_pre_hook(record_module):
            warnings.filterwarnings("ignore", "Using `torch.compile.module.` when there are global hooks")
            yield
        self.is_known = True
        for module, initial_versions in versions.items():
            is_norm_layer = getattr(module, "track_running_stats", False)  # their kernels count no versions
            if is_norm_layer or _get_buffer_versions(module) != initial_versions:
                self.stateful.append(module)
            if isinstance(module, nn.parallel.DistributedDataParallel):
                self.process_group = module.process_group


def _get_buffer_versions(module: nn.Module) -> list[tuple[int, int]]:
    return [(id(t), t._version) for t in module.buffers(recurse=False) if not t.is_inference()]


class Closure:
    """The closure of one step. Only its first call has a lasting effect on the buffers of modules.

    Attributes:
        takes_indices: Whether it takes sample indices. Otherwise it supplies its own batch.
        params: The trainable parameters of all groups.
        has_set_grad: Whether a call has filled `.grad`, and not only returned the loss.
    """

    def __init__(
        self, function: Callable[..., Any], takes_indices: bool, params: list[Tensor], modules: ClosureModules
    ) -> None:
        self.function, self.takes_indices = function, takes_indices
        self.params, self.modules = params, modules
        self.has_set_grad = False
        self._saved_buffers: list[tuple[nn.Module, str, Tensor]] | None = None

    def __call__(self, batch: Tensor | None, params: list[Tensor]) -> ClosureResult:
        """Return the loss on `batch` at the current parameter values, and its gradients in `params`."""
        for param in self.params:
            param.grad = None
        loss = self._compute_loss(batch)
        has_grad = any(param.grad is not None for param in self.params)
        self.has_set_grad |= has_grad
        if loss is None and not has_grad:
            raise StepSkipped
        if isinstance(loss, float):
            loss = torch.tensor(loss, device="cpu")
        if not isinstance(loss, Tensor) or loss.numel() != 1:
            actual = f"shape {tuple(loss.shape)}" if isinstance(loss, Tensor) else type(loss).__name__
            raise TypeError(f"the closure must return one loss, as in `return losses.mean()`, got {actual}")

        if not (has_grad or loss.requires_grad):
            raise ValueError(
                "closure produced no gradient: return the loss undetached or call loss.backward()"
            )
        if not has_grad:
            if not (dist.is_available() and dist.is_initialized()):
                return ClosureResult(loss.detach(), [*torch.autograd.grad(loss, params, allow_unused=True)])
            loss.backward(inputs=self.params)  # `autograd.grad` does not trigger DDP's all-reduce
        # Cloned because the closure may fill the same buffer on its next call.
        return ClosureResult(loss.detach(), [None if p.grad is None else p.grad.clone() for p in params])

    def _compute_loss(self, batch: Tensor | None) -> Any:
        with nullcontext() if self.modules.is_known else self.modules.discover(), torch.enable_grad():
            loss = self.function() if batch is None else self.function(batch)
        if self._saved_buffers is None:
            self._saved_buffers = [
                (module, name, buffer.clone())
                for module in self.modules.stateful
                for name, buffer in module.named_buffers(recurse=False)
            ]
        return loss

    def restore_buffers(self) -> None:
        """Reset the buffers of stateful modules to their values after the first call."""
        for module, name, value in self._saved_buffers or ():
            module.get_buffer(name).data = value

    def sum_over_replicas(self, count: int) -> int:
        """Return the sum of `count` over the processes whose gradients are averaged with this one's."""
        if self.modules.process_group is None:
            return count
        total = self.params[0].new_full((), count, dtype=torch.int64)
        dist.all_reduce(total, group=self.modules.process_group)
        return int(total)
