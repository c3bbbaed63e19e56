"""Upper bounds on operators and synchronisations, which cost a GPU more than most calls' arithmetic."""

import copy
from typing import NamedTuple
from unittest.mock import patch

import pytest
import torch

import stm
from stm.data import patches, samples
from stm.numerics import change_detection
from stm.numerics.collectives import ProcessGroup
from tests.devices.counting import OperatorCounter
from tests.devices.image_cases import make_gated_prior, make_ungated_prior
from tests.devices.mixture_cases import make_clusters, make_initialised_model
from tests.devices.workloads import WORKLOADS, ProblemSize
from tests.helpers import add_noise, load_photo


class Cost(NamedTuple):
    operator_count: float
    synchronisation_count: float


# The last four operator limits are about a quarter above the measured counts.
TRITON_LIMITS = {
    "EM iteration": Cost(operator_count=30, synchronisation_count=1),
    "iSPRING step": Cost(operator_count=200, synchronisation_count=0),
    "Initialisation": Cost(operator_count=200, synchronisation_count=10),
    "Denoising": Cost(operator_count=200, synchronisation_count=1),
    "Blind denoising": Cost(operator_count=55, synchronisation_count=12),
    "Deblurring": Cost(operator_count=930, synchronisation_count=14),
    "Inpainting": Cost(operator_count=260, synchronisation_count=7),
    "Upscaling": Cost(operator_count=185, synchronisation_count=1),
}
TORCH_SYNCHRONISATION_LIMITS = {"EM iteration": 2, "iSPRING step": 2, "Denoising": 1}
# Only initialisation has more operators for more components.
MANY_COMPONENTS = ProblemSize(row_count=720, dim=32, component_count=200)


def measure_cost(device, name, backend):
    size = MANY_COMPONENTS if name == "Initialisation" else ProblemSize()
    counter = WORKLOADS[name](device, size, backend)
    return Cost(counter.operator_count, counter.synchronisation_count)


@pytest.mark.parametrize("name", WORKLOADS)
def test_triton_backend_stays_within_limits(run_once, name):
    pytest.importorskip("triton")
    cost, limit = run_once(measure_cost, name, "triton"), TRITON_LIMITS[name]
    assert 0 < cost.operator_count <= limit.operator_count
    assert cost.synchronisation_count <= limit.synchronisation_count


@pytest.mark.parametrize("name", TORCH_SYNCHRONISATION_LIMITS)
def test_torch_backend_stays_within_synchronisation_limits(run_once, name):
    cost = run_once(measure_cost, name, "torch")
    assert cost.operator_count > 0
    assert cost.synchronisation_count <= TORCH_SYNCHRONISATION_LIMITS[name]


def count_basic_synchronisations(device):
    x, counts = torch.arange(4.0, device=device), []
    for call in (
        x.exp,
        x.tolist,
        x[0].item,
        lambda: x[x > 1],
        lambda: x.new_tensor([1]),
        lambda: x.cpu().to(device),
    ):
        with OperatorCounter() as counter:
            call()
        counts.append(counter.synchronisation_count)
    return counts


def test_counter_detects_each_kind_of_synchronisation(run_once):
    assert run_once(count_basic_synchronisations) == [0, 1, 1, 1, 1, 2]


def count_factorisations_in_three_steps(device):
    x, counts = make_clusters(), []
    for step_count in (2, 5):
        model = make_initialised_model(x, device)
        with OperatorCounter() as counter:
            stm.fit(model, x, "ispring", batch_size=200, max_iter=step_count, tol=0)
        counts.append(counter.names["linalg_cholesky_ex"])
    return counts[1] - counts[0]


def test_gradient_step_factorises_scatter_and_shrinkage_target_once_each(run_once):
    assert 0 < run_once(count_factorisations_in_three_steps) <= 2 * 3


def fit_with_nan_between_checks(device):
    x = make_clusters().to(device)
    model, states = make_initialised_model(x, device), []

    def corrupt_data(model, record):
        states.append(copy.deepcopy(model.state_dict()))
        x.fill_(torch.nan)

    with pytest.raises(FloatingPointError, match="NaN"):
        stm.fit(model, x, "ispring", batch_size=200, max_iter=12, tol=0, callbacks=[corrupt_data])
    return model.state_dict(), *states


def test_nan_restores_parameters_of_last_check(run_once):
    torch.testing.assert_close(*run_once(fit_with_nan_between_checks), rtol=0, atol=0)


def load_minibatch(device, kind, has_memory):
    data = (
        make_ungated_prior(device).training_rows(load_photo(40))
        if kind == "patches"
        else torch.randn(99, 15).numpy()
    )
    with (
        patch.object(patches, "has_free_memory", lambda *_: has_memory),
        patch.object(samples, "has_free_memory", lambda *_: has_memory),
    ):
        source = samples.Samples(data, None, 15, torch.float32, ProcessGroup(device))
    next(source.iterate_blocks(torch.arange(1)))  # copies the cached constants to the device
    with OperatorCounter() as counter:
        [(rows, _)] = source.iterate_blocks(torch.arange(50))
    stored = source.rows.pixels if kind == "patches" else torch.as_tensor(source.rows)
    return rows, stored.device == device, counter.synchronisation_count


@pytest.mark.parametrize("kind", ["patches", "rows"])
def test_minibatches_are_gathered_on_the_device_if_the_data_fits(run_once, kind):
    (rows, is_resident, synchronisation_count), (streamed_rows, is_resident_without_memory, _) = (
        run_once(load_minibatch, kind, has_memory) for has_memory in (True, False)
    )
    assert is_resident and synchronisation_count == 0 and not is_resident_without_memory
    torch.testing.assert_close(rows, streamed_rows)


def denoise_with_modified_prior(device):
    prior, y = make_gated_prior().to(device), add_noise(load_photo(12), 0.1).repeat(3, 1, 1, 1).to(device)
    before = stm.denoise(y[:1], 0.1, prior=prior)
    with OperatorCounter() as counter:
        stm.denoise(y, 0.1, prior=prior)
    prior.model.scatter_root.data[0, 0].mul_(3)
    check_operator_count = counter.count_operators_from(change_detection)
    return check_operator_count, counter.synchronisation_count, before, stm.denoise(y[:1], 0.1, prior=prior)


def test_model_cache_checks_once_per_batch_and_detects_changes(run_once):
    operator_count, synchronisation_count, before, after = run_once(denoise_with_modified_prior)
    assert 0 < operator_count <= 9 and synchronisation_count <= 2 and not torch.equal(before, after)


def count_eigendecompositions(device, gated):
    module = stm.Denoiser(make_gated_prior() if gated else make_ungated_prior("cpu")).to(device)
    if not gated:
        module.prior.tuning = module.prior.blank_tuning()
    y, counts = add_noise(load_photo(8), 0.1).to(device), []
    for trains_density, batch_size in ((True, 2), (False, 1), (False, 1)):
        module.prior.model.requires_grad_(trains_density)
        with OperatorCounter() as counter:
            assert module(y.repeat(batch_size, 1, 1, 1), 0.1).requires_grad
        counts.append(counter.names["_linalg_eigh"])
    return counts


@pytest.mark.parametrize(("gated", "limit"), [(True, 1), (False, 3)])
def test_eigendecomposition_runs_once_per_batch_and_is_cached_if_frozen(run_once, gated, limit):
    trainable_count, first_frozen_count, second_frozen_count = run_once(count_eigendecompositions, gated)
    assert 0 < trainable_count <= limit and first_frozen_count <= limit and second_frozen_count == 0
