from dataclasses import replace

import numpy as np
import pytest
import torch

from stm import kernels
from tests.kernels.reference import DEVICE


def _patch_loop_bounds(monkeypatch):
    """Triton 3.6's interpreter calls int() on a one-element array, which NumPy 2.4 rejects."""
    from triton.runtime import interpreter

    original = interpreter._patch_lang_tensor

    def patch_tensor(tensor, scope):
        original(tensor, scope)
        scope.set_attr(tensor, "__index__", lambda self: int(self.handle.data.item()))

    monkeypatch.setattr(interpreter, "_patch_lang_tensor", patch_tensor)


def _skip_redundant_interpreter_work(monkeypatch):
    """Patch `triton.language` once per launch and module, not at every call of a device function.

    Also skip the overflow conditions, which the interpreter computes and, without `debug`, never checks.
    """
    from triton.runtime import interpreter

    patch_language, launch, patched_modules = (
        interpreter._patch_lang,
        interpreter.GridExecutor.__call__,
        set(),
    )

    def patch_new_module(function):
        if function.__module__ not in patched_modules:
            patched_modules.add(function.__module__)
            return patch_language(function)
        return None

    def launch_unpatched(*arguments, **options):
        patched_modules.clear()
        return launch(*arguments, **options)

    monkeypatch.setattr(interpreter, "_patch_lang", patch_new_module)
    monkeypatch.setattr(interpreter.GridExecutor, "__call__", launch_unpatched)
    builder = interpreter.interpreter_builder
    monkeypatch.setattr(builder, "options", replace(builder.options, sanitize_overflow=False))


@pytest.fixture
def fused(monkeypatch):
    """Select the Triton back end."""
    triton = pytest.importorskip("triton")
    if DEVICE.type == "cpu":
        assert not isinstance(triton.language.sum, triton.JITFunction), (
            "Triton was imported before conftest.py"
        )
        _skip_redundant_interpreter_work(monkeypatch)
        if triton.__version__.startswith("3.6."):
            _patch_loop_bounds(monkeypatch)
    monkeypatch.setattr(kernels.dispatch, "_chosen", "triton")
    with np.errstate(all="ignore"):  # the interpreter also computes on padding, whose results are dropped
        yield


@pytest.fixture(params=["torch", "triton", "screened"])
def backend(request, monkeypatch):
    """Run a test on each path. "screened" is Triton with screening at any component count."""
    if request.param != "torch":
        request.getfixturevalue("fused")
    else:
        monkeypatch.setattr(kernels.dispatch, "_chosen", "torch")
    if request.param != "torch":
        min_count = 1 if request.param == "screened" else 2**31
        monkeypatch.setattr("stm.kernels.fused.scoring.MIN_SCREENED_COMPONENTS", min_count)
    assert kernels.is_fused(torch.ones(1, device=DEVICE)) == (request.param != "torch")
    return request.param
