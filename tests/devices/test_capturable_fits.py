"""The functions that a fit passes to CUDA graphs do not synchronise, and prefetching changes no result."""

import copy
from unittest.mock import patch

import pytest
import torch

import stm
from stm import kernels
from stm.kernels import graphs
from tests.devices.counting import OperatorCounter
from tests.devices.mixture_cases import DIM, make_clusters, make_initialised_model


def count_synchronisations_in_graphs(device, structure, method):
    x, synchronisations, counted_calls = make_clusters(90).to(device), {}, set()

    def run_counted(call, *tensors):
        if call in counted_calls:
            return call(*tensors)
        counted_calls.add(call)
        call(*tensors)  # fills the caches, as the first eager run does
        with OperatorCounter() as counter:
            outputs = call(*tensors)
        synchronisations.setdefault(call.function.__name__, []).extend(counter.synchronisations)
        return outputs

    model = stm.StudentTMixture(3, DIM, structure=structure).to(device)
    with (
        patch.object(graphs, "run_with_cuda_graph", run_counted),
        patch.object(kernels, "is_fused", lambda x: True),
    ):
        stm.fit(model, x, method, weights=torch.rand(len(x)), starts=2, batch_size=45, max_iter=1)
    return synchronisations


@pytest.mark.parametrize(
    ("structure", "method"),
    [("full", "online"), ("tied", "em"), ("diag", "mmf"), ("spherical", "em"), ("low-rank", "mmf")],
)
def test_initialisation_and_iterations_do_not_synchronise(run_once, structure, method):
    synchronisations = run_once(count_synchronisations_in_graphs, structure, method)
    assert {"run_iteration", "build_starts", "_assign_with_draws"} <= synchronisations.keys()
    assert not any(synchronisations.values()), synchronisations


def fit_with_and_without_prefetching(device):
    """A callback disables prefetching."""
    x, outcomes = make_clusters(150).to(device), []
    start = make_initialised_model(x.cpu(), device)
    for callbacks in ([], [lambda model, record: False]):
        model = copy.deepcopy(start)
        with patch.object(model, "log_prob", wraps=model.log_prob) as log_prob:
            result = stm.fit(model, x, "mmf", tol=0.05, callbacks=callbacks)
        history = [record.log_likelihood for record in result.history]
        error = result.log_likelihood - model.log_prob(x).mean().item()
        outcomes.append(((result.reason, history, model.scatter.tolist()), error, log_prob.call_count))
    return outcomes


def test_prefetching_gives_the_same_fit_and_saves_the_final_pass(run_once):
    (actual, error, pass_count), (expected, _, plain_pass_count) = run_once(fit_with_and_without_prefetching)
    assert actual == expected and actual[0] == "converged"
    assert abs(error) < 1e-5 and (pass_count, plain_pass_count) == (0, 1)
