"""Fits whose initialisation and iterations replay from graphs, compared with eager fits."""

import pytest
import torch

import stm
import stm.fitting.fit  # before `is_traced` is patched, which a lazy import would keep
from stm import kernels
from stm.kernels import graphs
from stm.mixtures.scatter import STRUCTURES
from stm.numerics import linalg
from tests.kernels.reference import DEVICE
from tests.kernels.traced_graphs import emulate_graphs

BUILT_IN_STRUCTURES = [name for name, cls in STRUCTURES.items() if cls.__module__.startswith("stm.")]


@pytest.fixture(autouse=True)
def enable_graphs(monkeypatch):
    """On a CPU, emulate CUDA graphs with traces and select the GPU code paths."""
    if DEVICE.type == "cpu":
        emulate_graphs(monkeypatch)
        monkeypatch.setattr(kernels, "is_fused", lambda x: True)
        monkeypatch.setattr(linalg, "is_traced", lambda: True)
    graphs.forget()
    yield
    graphs.forget()


def run_fit(seed, model_type, structure, method, **options):
    generator = torch.Generator().manual_seed(seed)
    centres = 4 * torch.randn(3, 2, generator=generator)
    x = centres.repeat(40, 1) + torch.randn(120, 2, generator=generator)
    weights = seed + torch.rand(120, generator=generator)
    model = model_type(3, 2, structure=structure).to(DEVICE)
    result = stm.fit(model, x.to(DEVICE), method, weights=weights, seed=seed, max_iter=4, tol=0, **options)
    return [result.log_likelihood, model.weights, model.means, model.scatter]


def list_uncaptured_functions():
    [pool] = graphs._pools.values()
    return [key[0].function.__name__ for key in pool.run_counts if key not in pool.graphs]


CASES = [(stm.GaussianMixture, "full", "online", {"batch_size": 60, "starts": 2})]
if DEVICE.type == "cuda":  # On a CPU, tracing takes seconds per case.
    CASES += [(stm.StudentTMixture, structure, "mmf", {}) for structure in BUILT_IN_STRUCTURES]


@pytest.mark.parametrize(("model_type", "structure", "method", "options"), CASES)
def test_captured_graphs_are_reused_for_new_data(model_type, structure, method, options):
    for seed in (1, 2):
        run_fit(seed, model_type, structure, method, **options)
    assert list_uncaptured_functions() == []
    actual = run_fit(3, model_type, structure, method, **options)
    [pool] = graphs._pools.values()
    # One for each of the two rounds of starts, and one for all iterations.
    assert sum(key[0].function.__name__ == "run_iteration" for key in pool.run_counts) <= 3
    with graphs.run_eagerly():
        expected = run_fit(3, model_type, structure, method, **options)
    torch.testing.assert_close(actual, expected, rtol=0, atol=0)
