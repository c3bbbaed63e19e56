"""Back end selection, and the determinism of the Triton kernels."""

import subprocess
import sys
from dataclasses import replace
from unittest.mock import Mock

import pytest
import torch

from stm import kernels
from tests.kernels.reference import make_random_mixture, make_random_patch_step, sample_normal


@pytest.fixture
def launchers(fused, monkeypatch):
    """Mocks that record which operations reach the Triton package."""
    calls = Mock()
    for name in ("compute_log_prob", "score_patches", "filter_patches"):
        monkeypatch.setattr(f"stm.kernels.fused.{name}", getattr(calls, name))
    return calls


def test_use_overrides_environment_variable(fused, monkeypatch):
    x = sample_normal(2, 2)
    monkeypatch.delenv("STM_KERNELS", raising=False)
    kernels.use(None)
    assert kernels.is_fused(x) == x.is_cuda
    monkeypatch.setenv("STM_KERNELS", "triton")
    assert kernels.is_fused(x)
    kernels.use("torch")
    assert not kernels.is_fused(x)


def test_unknown_backend_raises(fused, monkeypatch):
    with pytest.raises(ValueError, match="'auto', 'torch' or 'triton', got 'cuda'"):
        kernels.use("cuda")
    kernels.use(None)
    monkeypatch.setenv("STM_KERNELS", "fast")
    with pytest.raises(ValueError, match="STM_KERNELS"):
        kernels.is_fused(sample_normal(1))


def test_float64_and_wide_rows_take_the_torch_path(launchers):
    for x in (sample_normal(2, 3).double(), sample_normal(2, 321)):
        assert (
            kernels.compute_log_prob(x, make_random_mixture(1, x.shape[1], False).components).isfinite().all()
        )
    launchers.compute_log_prob.assert_not_called()
    kernels.compute_log_prob(sample_normal(2, 320), make_random_mixture(1, 320, False).components)
    launchers.compute_log_prob.assert_called_once()


def test_gradients_of_the_patch_step_take_the_torch_path(launchers):
    (image, grid, scorer), (*_, choices, weights, filters) = make_random_patch_step(
        (1, 1, 5, 5), 3, 2, 2, True, True
    )
    scorer.family.nu.requires_grad_()
    filters = replace(filters, window=filters.window.requires_grad_())
    assert kernels.score_patches(image, grid, scorer).requires_grad
    assert kernels.filter_patches(image, grid, choices, weights, filters).requires_grad
    assert not launchers.mock_calls
    with torch.no_grad():
        kernels.score_patches(image, grid, scorer)
        kernels.filter_patches(image, grid, choices, weights, filters)
    assert len(launchers.mock_calls) == 2


def test_missing_triton_selects_torch():
    program = """
import sys
sys.modules["triton"] = None
import torch
from stm import kernels
kernels.use("triton")
assert not kernels.is_fused(torch.ones(1, device="cuda" if torch.cuda.is_available() else "cpu"))
"""
    subprocess.run([sys.executable, "-c", program], check=True)


def test_triton_results_are_deterministic(fused, request):
    previous = torch.get_deterministic_debug_mode()
    request.addfinalizer(lambda: torch.set_deterministic_debug_mode(previous))
    torch.set_deterministic_debug_mode("error")  # which also fills new tensors with NaN
    x, components = sample_normal(50, 5), make_random_mixture(2, 5, True).components
    scoring, filtering = make_random_patch_step((1, 1, 7, 7), 3, 2, 2, True, False)

    def run_operations():
        sums = kernels.compute_statistics(x, components).tensors()
        return *sums, kernels.score_patches(*scoring), kernels.filter_patches(*filtering)

    torch.testing.assert_close(run_operations(), run_operations(), rtol=0, atol=0)
