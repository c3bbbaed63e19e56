"""The optimizer and the learning rate of each parameter of a gate."""

import re

from torch import Tensor

from stm.priors.gate import Gate
from stm.training.tuning.optimizers import ScheduledMuonAdam

_LR_DIVISOR = 10  # of `stm.tune`'s `lr`, as its docstring states
_MUON_WEIGHT_DECAY = 0.01
# Every parameter of `GateStage` is in exactly one of these two tables, without its list index. Checkpoints
# depend on them: they determine the optimizers' parameter groups.
_MUON_PARAMETERS = frozenset({"embedding.weight", "convolutions.weight"})
_ADAM_LR_FACTORS = {
    "filters": 0.3,
    "basis_correction": 0.3,
    "log_variance_correction": 3.0,
    "log_energy_weight": 3.0,
    "skip_scale": 1.0,
    "embedding.bias": 1.0,
    "convolutions.bias": 1.0,
    "noise_embedding.weight": 1.0,
    "noise_embedding.bias": 1.0,
    "score_head.weight": 1.0,
    "score_head.bias": 1.0,
    "variance_head.weight": 1.0,
    "variance_head.bias": 1.0,
    "global_variance_head.weight": 1.0,
    "global_variance_head.bias": 1.0,
    "window_head.weight": 1.0,
    "window_head.bias": 1.0,
    "mean_head.weight": 1.0,
    "mean_head.bias": 1.0,
}


def create_gate_optimizer(gate: Gate, lr: float, step_count: int) -> ScheduledMuonAdam:
    """Raises `KeyError` unless the parameters of `gate` are exactly those in this module's tables."""
    parameters: list[tuple[str, Tensor]] = [
        (re.sub(r"^stages\.\d+\.|\d+\.", "", name), parameter) for name, parameter in gate.named_parameters()
    ]
    actual, expected = {name for name, _ in parameters}, _MUON_PARAMETERS | _ADAM_LR_FACTORS.keys()
    if actual != expected:
        raise KeyError(
            f"gate parameters without an optimizer setting: {sorted(actual - expected)}; "
            f"settings without a parameter: {sorted(expected - actual)}"
        )
    return ScheduledMuonAdam(
        [parameter for name, parameter in parameters if name in _MUON_PARAMETERS],
        [(p, _ADAM_LR_FACTORS[name]) for name, p in parameters if name not in _MUON_PARAMETERS],
        lr / _LR_DIVISOR,
        step_count,
        _MUON_WEIGHT_DECAY,
    )
