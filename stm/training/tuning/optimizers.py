"""Optimizers with a learning-rate schedule and gradient clipping, for tunings and the noise networks."""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from typing import Any, ClassVar

import torch
from torch import Tensor

from stm.kernels.graphs import run_with_cuda_graph
from stm.training.tuning.muon import Muon

_MAX_WARM_UP_STEPS = 20  # a run of under 200 steps warms up for a tenth of them
_NORM_EPSILON = 1e-6  # as in `torch.nn.utils.clip_grad_norm_`


class ScheduledOptimizer(ABC):
    """Steps `optimizers` at a learning rate that warms up to `lr`, holds, and decays linearly to zero.

    Checkpoints depend on the keys of `optimizers`, and on the order of their groups and parameters.

    Attributes:
        hold_fraction: The fraction of `step_count` after which the decay starts.
        parameters: Those of all `optimizers`, in the order of the flattened gradient.
    """

    hold_fraction: ClassVar[float]
    max_gradient_norm: ClassVar[float]

    def __init__(self, optimizers: dict[str, torch.optim.Optimizer], lr: float, step_count: int) -> None:
        self.optimizers, self.lr, self.step_count = optimizers, lr, step_count
        self.parameters = [parameter for group in self._list_groups() for parameter in group["params"]]

    def _list_groups(self) -> list[dict[str, Any]]:
        return [group for optimizer in self.optimizers.values() for group in optimizer.param_groups]

    @abstractmethod
    def _list_lr_factors(self) -> list[float]:
        """Return the multiplier of the scheduled learning rate for each of `_list_groups`."""

    def compute_lr(self, step: int) -> float:
        warm_up = (step + 1) / min(_MAX_WARM_UP_STEPS, self.step_count / 10)
        decay = (1 - step / self.step_count) / (1 - self.hold_fraction)
        return self.lr * min(warm_up, decay, 1)

    def step(self, step: int, gradient: Tensor) -> Tensor:
        """Apply the flattened `gradient` of `parameters`, and return its norm before clipping."""
        # The learning rate is a tensor so that a CUDA graph can replay the update.
        device = gradient.device if gradient.is_cuda else torch.device("cpu")
        lr = torch.full((), self.compute_lr(step), dtype=torch.float32, device=device)
        return run_with_cuda_graph(self._update_parameters, gradient, lr)

    @torch.no_grad()
    def _update_parameters(self, gradient: Tensor, lr: Tensor) -> Tensor:
        norm = torch.linalg.vector_norm(gradient)
        scale = (self.max_gradient_norm / (norm + _NORM_EPSILON)).clamp(max=1)
        # A non-finite gradient counts as zero, so that one sample cannot make the parameters NaN.
        clipped = (gradient * scale).nan_to_num_(0, 0, 0)
        sizes = [parameter.numel() for parameter in self.parameters]
        for parameter, values in zip(self.parameters, clipped.split(sizes), strict=True):
            parameter.grad = values.view_as(parameter)
        is_capturing = gradient.is_cuda and torch.cuda.is_current_stream_capturing()
        groups = self._list_groups()
        for group, factor in zip(groups, self._list_lr_factors(), strict=True):
            group.update(lr=lr * factor, capturable=is_capturing)
        for optimizer in self.optimizers.values():
            optimizer.step()
            optimizer.zero_grad()
        for group in groups:  # neither setting belongs in a checkpoint
            group.update(lr=0.0, capturable=False)
        return norm

    def state_dict(self) -> dict[str, Any]:
        return {name: optimizer.state_dict() for name, optimizer in self.optimizers.items()}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        for name, optimizer in self.optimizers.items():
            optimizer.load_state_dict(state[name])
            # torch does not compare the shapes, and fused Adam would access memory out of bounds.
            for parameter, entries in optimizer.state.items():
                for key, value in entries.items():
                    if key != "step" and value.shape != parameter.shape:
                        raise ValueError(
                            f"the checkpoint's {name} state has {key} of shape {tuple(value.shape)} "
                            f"for a parameter of shape {tuple(parameter.shape)}"
                        )


def _create_adam(groups: Any, device: torch.device, beta2: float) -> torch.optim.Adam:
    return torch.optim.Adam(groups, betas=(0.9, beta2), fused=device.type in ("cpu", "cuda"))


class ScheduledAdam(ScheduledOptimizer):
    """Adam with one learning rate for all `parameters`."""

    hold_fraction, max_gradient_norm = 0.0, 0.5

    def __init__(self, parameters: list[Tensor], lr: float, step_count: int) -> None:
        adam = _create_adam(parameters, parameters[0].device, beta2=0.99)
        super().__init__({"optimizer": adam}, lr, step_count)

    def _list_lr_factors(self) -> list[float]:
        return [1.0]


class ScheduledMuonAdam(ScheduledOptimizer):
    """Muon for a network's hidden weight matrices, and Adam for its other parameters.

    On a gate, it gains 0.1 dB over Adam alone after 1,000 steps.

    Args:
        adam_parameters: Pairs of a parameter and the multiplier of its learning rate.
        weight_decay: Applies to `muon_parameters` only.
    """

    hold_fraction, max_gradient_norm = 0.3, 1.0

    def __init__(
        self,
        muon_parameters: Sequence[Tensor],
        adam_parameters: Sequence[tuple[Tensor, float]],
        lr: float,
        step_count: int,
        weight_decay: float,
    ) -> None:
        groups: dict[float, dict[str, Any]] = {}  # one per factor, since each group launches its own kernels
        for parameter, factor in adam_parameters:
            groups.setdefault(factor, {"params": [], "factor": factor})["params"].append(parameter)
        adam = _create_adam(list(groups.values()), muon_parameters[0].device, beta2=0.98)
        super().__init__({"optimizer": adam, "muon": Muon(muon_parameters, weight_decay)}, lr, step_count)

    def _list_lr_factors(self) -> list[float]:
        return [*(group["factor"] for group in self.optimizers["optimizer"].param_groups), 1.0]
