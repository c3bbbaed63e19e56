"""The "auto" back end: correct kernels pass their first-call check, and wrong ones are replaced by torch."""

import warnings
from dataclasses import replace
from pkgutil import resolve_name
from unittest.mock import Mock

import pytest
import torch
from torch.testing import assert_close
from typer.testing import CliRunner

from stm import kernels
from stm.cli import app
from stm.kernels import dispatch
from stm.restoration.denoisers.gated import GatedDenoiser
from tests.kernels.reference import (
    DEVICE,
    make_random_gate,
    make_random_mixture,
    make_random_patch_step,
    sample_normal,
)


@pytest.fixture(autouse=True)
def auto_backend(fused, monkeypatch):
    monkeypatch.delenv("STM_KERNELS", raising=False)
    changes = {"_chosen": None, "_AUTO_DEVICE_TYPES": (DEVICE.type,), "_verified": set(), "_fallbacks": {}}
    for name, value in changes.items():
        monkeypatch.setattr(dispatch, name, value)
    with warnings.catch_warnings():
        warnings.filterwarnings("error", "the Triton kernel")
        yield


def create_call(name):
    """A call of the operation with fixed arguments, and the path of its Triton implementation."""
    if name == "denoise_tile":
        gate, axes = make_random_gate(1, 4, 2, 3, 15)
        tile, sigma = sample_normal(1, 1, 11, 7), torch.ones(1, device=DEVICE)
        denoiser = GatedDenoiser.from_gate(axes, gate, tile)
        return lambda: denoiser.denoise_tile(tile, sigma), "stm.kernels.fused.gate.denoise_tile"
    if name.endswith("patches"):
        arguments = make_random_patch_step((2, 1, 7, 5), 3, 2, 2, True, False)[name == "filter_patches"]
    else:
        mixture = make_random_mixture(3, 4, True, spread=5)
        arguments = mixture.sample(30).float(), mixture.components
    function = getattr(kernels, name)
    return lambda: function(*arguments), f"stm.kernels.fused.{name}"


CORRUPTIONS = {
    "compute_log_prob": lambda scores: scores.index_fill(0, torch.arange(25, 30, device=DEVICE), torch.nan),
    "compute_log_joint": lambda scores: scores + 0.5,
    "predict_labels": lambda labels: (labels + 1) % 3,
    "compute_statistics": lambda sums: replace(sums, second_moments=sums.second_moments * 1.05),
    "score_patches": lambda scores: scores.flip(1),
    "filter_patches": lambda image: image + 0.02,
    "denoise_tile": lambda tile: tile * 1.2,
}


def get_tensors(result):
    return result.tensors() if isinstance(result, kernels.Statistics) else result


@pytest.mark.parametrize("name", CORRUPTIONS)
def test_correct_kernel_is_checked_once_and_used(name, monkeypatch):
    call, path = create_call(name)
    monkeypatch.setattr(path, kernel := Mock(wraps=resolve_name(path)))
    call(), call()
    assert kernel.call_count == 3


@pytest.mark.parametrize("name", CORRUPTIONS)
def test_wrong_kernel_falls_back_with_one_warning(name, monkeypatch):
    call, path = create_call(name)
    correct = resolve_name(path)
    monkeypatch.setattr(path, lambda *arguments: CORRUPTIONS[name](correct(*arguments)))
    with pytest.warns(RuntimeWarning, match="replaced by torch, because its result differs") as caught:
        actual = [get_tensors(call()) for _ in range(2)]
    assert len(caught) == 1
    kernels.use("torch")
    assert_close(actual, [get_tensors(call())] * 2, rtol=0, atol=0)


def test_compilation_failure_affects_only_its_operation(monkeypatch):
    call, path = create_call("compute_log_prob")
    monkeypatch.setattr(path, Mock(side_effect=RuntimeError("Failed to find C compiler")))
    with pytest.warns(RuntimeWarning, match="log_prob.*RuntimeError: Failed to find C compiler"):
        assert call().isfinite().all()
    create_call("predict_labels")[0]()
    assert list(dispatch.get_fallbacks(sample_normal(1).device)) == ["log_prob (full scatter)"]
    kernels.use("triton")
    with pytest.raises(RuntimeError, match="C compiler"):
        call()


def test_invalid_input_does_not_disable_a_kernel(monkeypatch):
    components = make_random_mixture(2, 4, True).components
    assert kernels.compute_log_prob(sample_normal(9, 4) * torch.nan, components).isnan().all()
    monkeypatch.setattr("stm.kernels.fused.compute_statistics", Mock(side_effect=torch.OutOfMemoryError))
    with pytest.raises(torch.OutOfMemoryError):
        kernels.compute_statistics(sample_normal(9, 4), components)
    assert not dispatch._fallbacks and not dispatch._verified


def test_info_reports_backend_and_fallbacks(monkeypatch):
    def run_info():
        return " ".join(CliRunner().invoke(app, ["info"]).output.split())

    monkeypatch.setattr("stm.kernels.fused.gate.denoise_tile", Mock(side_effect=OSError("no compiler")))
    output = run_info()
    assert "Triton 3." in output and "torch for gated denoising, because it failed with OSError" in output
    assert "statistics" not in output
    kernels.use("torch")
    assert "torch (the back end is set to 'torch')" in run_info()
