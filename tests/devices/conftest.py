"""A test that takes `run` runs on both simulated devices, and on CUDA if available (`-k gpu`)."""

import multiprocessing
from concurrent.futures import ProcessPoolExecutor
from functools import partial

import pytest
import torch

from stm import kernels
from tests.devices.running import SIMULATED, run_on_device

_BACKENDS = {"gpu-triton": "triton", "gpu-torch": "torch"} if torch.cuda.is_available() else {}


@pytest.fixture(scope="session")
def simulate():
    """`run_on_device` in the process that holds the simulated devices."""
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn"), torch.set_num_threads, (1,)) as pool:
        yield lambda *arguments: pool.submit(run_on_device, *arguments).result()


def _create_runner(request, monkeypatch):
    if request.param in SIMULATED:
        return partial(request.getfixturevalue("simulate"), request.param)

    def run(*arguments):
        with monkeypatch.context() as changes:
            changes.setattr(kernels.dispatch, "_chosen", _BACKENDS[request.param])
            return run_on_device("cuda", *arguments)

    return run


@pytest.fixture(params=[*SIMULATED, *_BACKENDS])
def run(request, monkeypatch):
    """`run(function, *arguments)` calls `function(device, *arguments)`."""
    return _create_runner(request, monkeypatch)


@pytest.fixture(params=["like-cuda", *list(_BACKENDS)[:1]])
def run_once(request, monkeypatch):
    """`run` on one simulated device and one back end."""
    return _create_runner(request, monkeypatch)
