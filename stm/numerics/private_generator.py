"""Random draws that neither read nor write torch's global generator, in code that takes no generator."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode

_FACTORIES = ("rand", "randn", "randint", "randperm", "rand_like", "randn_like", "randint_like")
_SAMPLERS = ("normal", "bernoulli", "poisson", "multinomial")
_IN_PLACE_SAMPLERS = (
    "uniform_",
    "normal_",
    "random_",
    "bernoulli_",
    "exponential_",
    "log_normal_",
    "cauchy_",
)
_RANDOM_FUNCTION_NAMES = frozenset(_FACTORIES + _SAMPLERS + _IN_PLACE_SAMPLERS)


class PrivateGenerator(TorchFunctionMode):
    """A context in which this thread's random draws on the CPU use a new generator with `seed`.

    It replaces `torch.random.fork_rng`, which restores the global state on exit, so that other threads repeat
    the numbers that they drew in the meantime.
    """

    def __init__(self, seed: int = 0) -> None:
        super().__init__()
        self.generator = torch.Generator().manual_seed(seed)

    def __torch_function__(
        self, function: Callable[..., Any], types: Any, arguments: Any = (), keywords: Any = None
    ) -> Any:
        keywords = keywords or {}
        # The functions of `nn.init` always pass the keyword.
        is_random = "generator" in keywords or getattr(function, "__name__", None) in _RANDOM_FUNCTION_NAMES
        if is_random and keywords.get("generator") is None:
            devices = (
                value.device for value in (*arguments, *keywords.values()) if isinstance(value, Tensor)
            )
            device = keywords.get("device") or next(devices, None) or torch.get_default_device()
            if torch.device(device).type == "cpu":
                keywords = keywords | {"generator": self.generator}
        return function(*arguments, **keywords)
