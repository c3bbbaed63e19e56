"""Muon (Jordan et al. 2024): SGD with Nesterov momentum, whose updates are approximately orthogonalised."""

from collections import defaultdict
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

_MOMENTUM = 0.9
# The coefficients of x, x³ and x⁵ in the Newton-Schulz iteration, and its length, as in `torch.optim.Muon`.
_NEWTON_SCHULZ_COEFFICIENTS, _NEWTON_SCHULZ_STEPS = (3.4445, -4.775, 2.0315), 5
_ADAM_UPDATE_RMS = 0.2  # typical at lr = 1; matching it lets both optimizers use one learning rate


class Muon(torch.optim.Optimizer):
    """Updates all matrices of equal shape in one batch, in their own dtype.

    `torch.optim.Muon` works in bfloat16, which dominates the tuning time on a CPU that emulates it.
    """

    def __init__(self, matrices: Sequence[Tensor], weight_decay: float) -> None:
        super().__init__(matrices, {"lr": 0.0, "weight_decay": weight_decay})

    @torch.no_grad()
    def step(self, closure: Any = None) -> Any:
        [group], matrices_by_shape = self.param_groups, defaultdict(list)
        for matrix in group["params"]:
            matrices_by_shape[matrix.shape].append(matrix)
            if matrix not in self.state:
                self.state[matrix]["momentum_buffer"] = torch.zeros_like(matrix)
        for shape, matrices in matrices_by_shape.items():
            momenta = [self.state[m]["momentum_buffer"].lerp_(m.grad, 1 - _MOMENTUM) for m in matrices]
            nesterov_gradients = torch.stack([m.grad for m in matrices]).lerp_(
                torch.stack(momenta), _MOMENTUM
            )
            updates = _orthogonalise(nesterov_gradients) * (_ADAM_UPDATE_RMS * max(shape) ** 0.5)
            updates = updates.add_(torch.stack(matrices), alpha=group["weight_decay"]).mul_(group["lr"])
            for matrix, update in zip(matrices, updates, strict=True):
                matrix.sub_(update)


def _orthogonalise(x: Tensor) -> Tensor:
    """Move the singular values of each matrix of x (B, m, n) close to 1."""
    if x.shape[1] > x.shape[2]:
        return _orthogonalise(x.mT).mT
    linear, cubic, quintic = _NEWTON_SCHULZ_COEFFICIENTS
    x = x / torch.linalg.matrix_norm(x, keepdim=True).clamp(min=1e-7)
    for _ in range(_NEWTON_SCHULZ_STEPS):
        gram = x @ x.mT
        x = torch.baddbmm(x, torch.baddbmm(gram, gram, gram, beta=cubic, alpha=quintic), x, beta=linear)
    return x
