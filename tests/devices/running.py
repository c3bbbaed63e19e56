"""Runs a function on a named device with TF32 enabled, as many users have it."""

from contextlib import contextmanager
from importlib import import_module

import torch
from torch import Tensor
from torch.utils._pytree import tree_map_only

SIMULATED = {"like-cuda": "LIKE_CUDA", "without-float64": "WITHOUT_FLOAT64"}


def run_on_device(name, function, *arguments):
    """`function(device, *arguments)`, whose tensors must be on that device. They are returned on the CPU."""
    if name in SIMULATED:
        device = getattr(import_module("tests.devices.simulation"), SIMULATED[name])
    else:
        device = torch.empty(0, device=name).device

    def move_to_host(tensor):
        assert tensor.device == device, f"a result is on {tensor.device}, not on {device}"
        return tensor.detach().cpu()

    torch.manual_seed(0)
    with _enable_tf32():
        return tree_map_only(Tensor, move_to_host, function(device, *arguments))


@contextmanager
def _enable_tf32():
    matmul = torch.backends.cuda.matmul
    previous, matmul.fp32_precision = matmul.fp32_precision, "tf32"
    try:
        yield
        assert matmul.fp32_precision == "tf32", "the user's setting was changed"
    finally:
        matmul.fp32_precision = previous
