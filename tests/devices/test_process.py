"""Process-wide state: torch's precision settings, the allocator, and messages to other processes."""

import pickle
import platform
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from itertools import product
from threading import Event
from unittest.mock import patch

import pytest
import torch

from stm.numerics.collectives import ProcessGroup
from stm.numerics.linalg import use_full_precision

BACKENDS, CUDA = torch.backends, torch.device("cuda")
MATMUL_BACKENDS = {"cuda": BACKENDS.cuda.matmul, "cpu": BACKENDS.mkldnn.matmul}
USER_SETTINGS = {
    "nothing": lambda: None,
    "allow_tf32": lambda: setattr(BACKENDS.cuda.matmul, "allow_tf32", True),
    "medium": lambda: torch.set_float32_matmul_precision("medium"),
    "for products": lambda: setattr(BACKENDS.cuda.matmul, "fp32_precision", "tf32"),
    "for everything": lambda: setattr(BACKENDS, "fp32_precision", "tf32"),
    "high": lambda: torch.set_float32_matmul_precision("high"),
    "for CUDA": lambda: setattr(BACKENDS.cudnn, "fp32_precision", "tf32"),
    "for oneDNN": lambda: setattr(BACKENDS.mkldnn.matmul, "fp32_precision", "bf16"),
    "ieee": lambda: setattr(BACKENDS.cuda.matmul, "fp32_precision", "ieee"),
}


def reset_precision():
    torch.set_float32_matmul_precision("highest")
    for backend in (BACKENDS, BACKENDS.cudnn, *MATMUL_BACKENDS.values()):
        backend.fp32_precision = "none"


@pytest.fixture
def restore_precision():
    yield
    reset_precision()


def read_precision_settings():
    values = [backend.fp32_precision for backend in (*MATMUL_BACKENDS.values(), BACKENDS.cudnn.conv)]
    for legacy_getter in (torch.get_float32_matmul_precision, lambda: BACKENDS.cuda.matmul.allow_tf32):
        try:
            values.append(legacy_getter())
        except RuntimeError:  # which torch raises once the two interfaces disagree
            values.append(None)
    return values


@pytest.mark.parametrize("device", MATMUL_BACKENDS)
@pytest.mark.parametrize("choice", USER_SETTINGS)
def test_full_precision_restores_settings(restore_precision, choice, device):
    def record_settings(enters_context):
        reset_precision()
        USER_SETTINGS[choice]()
        if enters_context:
            with pytest.raises(KeyError), use_full_precision(torch.device(device)):
                assert MATMUL_BACKENDS[device].fp32_precision in ("ieee", "none")
                raise KeyError
        first = read_precision_settings()
        BACKENDS.fp32_precision = "none" if choice == "for everything" else "tf32"
        return first, read_precision_settings()

    assert record_settings(True) == record_settings(False)


@pytest.mark.parametrize("device", MATMUL_BACKENDS)
def test_legacy_getters_work_inside_full_precision(restore_precision, device):
    for first, second in product(USER_SETTINGS.values(), repeat=2):
        reset_precision()
        first(), second()
        expected = read_precision_settings()
        with use_full_precision(torch.device(device)):
            assert torch.get_float32_matmul_precision() == "highest"
            assert BACKENDS.cuda.matmul.allow_tf32 is False
        assert read_precision_settings() == expected


@pytest.mark.parametrize("choice", ["allow_tf32", "high", "for oneDNN"])
def test_settings_changed_inside_full_precision_persist(restore_precision, choice):
    USER_SETTINGS["medium"]()
    USER_SETTINGS[choice]()
    expected = read_precision_settings()
    USER_SETTINGS["medium"]()
    with use_full_precision(CUDA):
        USER_SETTINGS[choice]()
        with use_full_precision(CUDA):
            assert BACKENDS.cuda.matmul.allow_tf32 is False
    assert read_precision_settings() == expected


def test_full_precision_lasts_until_last_thread_exits(restore_precision):
    BACKENDS.cuda.matmul.fp32_precision = "tf32"
    entered, left = Event(), Event()

    def read_after_other_thread_exits():
        with use_full_precision(CUDA):
            entered.set()
            assert left.wait(10)
            return BACKENDS.cuda.matmul.fp32_precision

    with ThreadPoolExecutor(1) as pool:
        with use_full_precision(CUDA):
            inside = pool.submit(read_after_other_thread_exits)
            assert entered.wait(10)
        left.set()
    assert (inside.result(), BACKENDS.cuda.matmul.fp32_precision) == ("ieee", "tf32")


def measure_product_errors(device):
    x = torch.randn(256, 256).to(device)
    exact = x.double() @ x.double()
    with use_full_precision(device):
        full_precision_result = x @ x
    return [float((result - exact).abs().max()) for result in (full_precision_result, x @ x)]


def test_full_precision_disables_tf32(run_once):
    full_precision_error, tf32_error = run_once(measure_product_errors)
    assert full_precision_error < 2e-4 < 5e-3 < tf32_error


def broadcast_layer(device):
    layer, messages = torch.nn.Linear(2, 2).to(device), []
    with patch("torch.distributed.broadcast_object_list", lambda objects, device: messages.extend(objects)):
        ProcessGroup(device, 0, 2).broadcast_object([layer, layer.state_dict()])
    received = pickle.loads(pickle.dumps(messages))
    with patch(
        "torch.distributed.broadcast_object_list", lambda objects, device: objects.__setitem__(0, received[0])
    ):
        module, state = ProcessGroup(device, 1, 2).broadcast_object(None)
    assert isinstance(module.weight, torch.nn.Parameter)
    return layer.weight, [(t.is_cpu, t.tolist()) for t in (module.weight, state["weight"])]


def test_broadcast_tensors_arrive_on_the_cpu(run_once):
    weight, received = run_once(broadcast_layer)
    assert received == [(True, weight.tolist())] * 2


_MMAP_PROGRAM = """
import ctypes, numpy, torch
libc = ctypes.CDLL(None)
libc.mallinfo2.restype = type("Info", (ctypes.Structure,), {"_fields_": [("n", ctypes.c_size_t * 10)]})
buffers = []  # freeing them would move the threshold

def uses_mmap():
    before = libc.mallinfo2().n[3]
    buffers.append(numpy.empty(30 * 2**20, "u1"))
    return libc.mallinfo2().n[3] > before

import stm
from stm import *
print(uses_mmap())
stm.GaussianMixture(2, 2)(torch.ones(5, 2))
print(uses_mmap())
"""


@pytest.mark.skipif(platform.libc_ver()[0] != "glibc", reason="other allocators have no such threshold")
def test_mmap_threshold_changes_on_first_use_not_on_import():
    process = subprocess.run(
        [sys.executable, "-c", _MMAP_PROGRAM], capture_output=True, text=True, check=True
    )
    assert process.stdout.split() == ["True", "False"]
