"""Gradient steps on the CUDA graph code path, compared with eager execution."""

import copy
import pickle

import pytest
import torch

import stm
from stm.kernels import graphs
from stm.mixtures.factorisation_cache import FactorisationCache
from tests.helpers import make_structured_model


@pytest.fixture
def graph_keys(monkeypatch):
    """Record each call's graph key. As in a replay, the first of several equal keys is the one that runs."""
    keys = []

    def replay_call(function, *tensors):
        keys.append(function)
        return keys[keys.index(function)](*(t.clone() for t in tensors))

    monkeypatch.setattr(FactorisationCache, "uses_cuda_graphs", True)
    monkeypatch.setattr(graphs, "run_with_cuda_graph", replay_call)
    return keys


def test_graph_fit_matches_eager_fit(request):
    start, x, weights = make_structured_model("full", 4.0), torch.randn(300, 5).double(), torch.rand(300)

    def fit_copy():
        model = copy.deepcopy(start)
        result = stm.fit(model, x, "ispring", weights=weights, batch_size=100, max_iter=9, tol=0)
        return model.state_dict(), result.history[-1].log_likelihood, result.history[-1].blocks

    expected, graph_keys = fit_copy(), request.getfixturevalue("graph_keys")
    torch.testing.assert_close(fit_copy(), expected)
    assert len(set(graph_keys)) == 4 and len(graph_keys) > 3 * 9


def test_reallocated_parameters_get_new_graph_keys(graph_keys):
    model, x = make_structured_model("full", 4.0), torch.randn(50, 5)
    optimizer = stm.optim.PALM(model.blocks())
    for change in (lambda: None, lambda: None, model.float):
        change()
        optimizer.state.clear()
        optimizer.step(lambda: -model(x).mean())
    assert graph_keys[:2] == graph_keys[2:4] and not set(graph_keys[:2]) & set(graph_keys[4:])
    assert pickle.loads(pickle.dumps(optimizer)).sweeps == 3
