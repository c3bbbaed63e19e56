"""The conventions of torch and Lightning that an optimizer with repeated evaluations must keep."""

import copy

import pytest
import torch
import torch.distributed.checkpoint as dcp
from torch import nn
from torch.distributed.checkpoint.state_dict import StateDictOptions, get_state_dict, set_state_dict

import stm
from stm.optim import IPALM, ISPRING, SPRING
from stm.optim.prox import NonNegative

ROWS = torch.randn(60, 3, generator=torch.Generator().manual_seed(0))


def build_network_run(estimator):
    model = nn.Linear(3, 1)
    groups = [{"params": [p]} for p in model.parameters()]
    optimizer = ISPRING(groups, len(ROWS), 20, estimator=estimator, seed=int(torch.randint(99, ())))
    return model, optimizer, lambda indices: (model(ROWS[indices]) - 1).square().mean()


def build_mixture_run():
    model = stm.GaussianMixture(2, 3)
    return model, ISPRING(model.blocks()), lambda: -model(ROWS).mean()


@pytest.mark.filterwarnings("ignore:torch.distributed is")
@pytest.mark.parametrize(
    ("build_run", "is_flat"),
    [
        (lambda: build_network_run("sarah"), False),
        (lambda: build_network_run("saga"), True),
        (build_mixture_run, False),
    ],
)
def test_distributed_checkpoint_resumes_exactly(tmp_path, build_run, is_flat):
    runs, options = [build_run(), build_run()], StateDictOptions(flatten_optimizer_state_dict=is_flat)
    (model, optimizer, closure), (new_model, new_optimizer, _) = runs
    for _ in range(5):
        optimizer.step(closure)
    names = "model_state_dict", "optim_state_dict"
    saved, loaded = (dict(zip(names, get_state_dict(*run[:2], options=options), strict=True)) for run in runs)
    # Copying ahead would use the streams of the simulated devices, which have none.
    dcp.save(saved, storage_writer=dcp.FileSystemWriter(tmp_path, per_thread_copy_ahead=0))
    dcp.load(loaded, checkpoint_id=tmp_path)
    set_state_dict(new_model, new_optimizer, **loaded, options=options)
    for _, optimizer, closure in runs * 5:
        optimizer.step(closure)
    torch.testing.assert_close(new_model.state_dict(), model.state_dict(), rtol=0, atol=0)


def test_placeholder_state_does_not_change_first_steps():
    model, optimizer, closure = build_network_run("sarah")
    initial_state = copy.deepcopy(model.state_dict())
    other = copy.deepcopy(optimizer)
    other.param_groups[0]["params"], other.param_groups[1]["params"] = [model.weight], [model.bias]
    get_state_dict(model, other)
    assert other.state and other.diagnostics() == [{}, {}]
    results = []
    for instance in (optimizer, other):
        model.load_state_dict(initial_state)
        results.append([instance.step(closure) for _ in range(4)])
    torch.testing.assert_close(*results, rtol=0, atol=0)


def test_optimizers_on_the_same_groups_count_their_own_steps(problem):
    groups = problem.make_groups()
    first = IPALM(groups)
    problem.run_steps(first, 3)
    assert (IPALM(groups).sweeps, first.sweeps) == (0, 3)


@pytest.mark.parametrize("layer_type", [nn.BatchNorm1d, nn.InstanceNorm1d])
def test_running_statistics_are_updated_once_per_step(layer_type):
    norm, linear = layer_type(3, track_running_stats=True), nn.Linear(5, 1)
    expected, optimizer = copy.deepcopy(norm), ISPRING(linear.parameters())
    for batch in ROWS.view(2, 2, 3, 15)[..., :5].repeat(2, 1, 1, 1):
        optimizer.step(lambda batch=batch: linear(norm(batch)).square().mean())
        expected(batch)
    torch.testing.assert_close(norm.state_dict(), expected.state_dict(), rtol=0, atol=0)


@pytest.mark.parametrize("calls_backward", [False, True])
def test_parameter_stops_when_it_has_no_gradient(calls_backward):
    x, y = (torch.ones(2, requires_grad=True) for _ in range(2))
    optimizer = ISPRING([x, y], lipschitz=20.0)

    def run_steps(used):
        def closure():
            loss = sum(param.square().sum() for param in used)
            if calls_backward:
                loss.backward()
            return loss

        for _ in range(3):
            optimizer.step(closure)
        return x.tolist(), y.tolist()

    before, after = run_steps([x, y]), run_steps([x])
    assert after[0] < before[0] and after[1] == before[1] < [1, 1]


def test_closure_that_returns_none_skips_the_step(problem, problem_copy):
    optimizer = IPALM(problem.make_groups())
    problem.run_steps(optimizer, 3)
    assert optimizer.step(lambda: None) is None
    expected = problem_copy.run_steps(IPALM(problem_copy.make_groups()), 6)
    torch.testing.assert_close(problem.run_steps(optimizer, 3), expected, rtol=0, atol=0)


@pytest.mark.parametrize("passes_closure", [False, True])
def test_grad_scaler_raises_with_alternative(problem, passes_closure):
    scaler = torch.amp.GradScaler("cpu")
    scaler.scale(problem()).backward()
    with pytest.raises(RuntimeError, match="GradScaler does not support.*bfloat16"):
        scaler.step(ISPRING(problem.params), *[problem] * passes_closure)


def test_gradients_from_another_optimizer_are_dropped(problem, problem_copy):
    def closure():
        (loss := problem()).backward()
        return loss

    closure()
    IPALM(problem.params).step(closure)
    expected = problem_copy.run_steps(IPALM(problem_copy.params), 1)
    torch.testing.assert_close(problem.clone_params(), expected, rtol=0, atol=0)


def test_averaging_returns_weighted_mean_of_unchanged_iterates(problem, problem_copy):
    options = {"n_samples": problem.n, "batch_size": 5, "lipschitz": 8.0, "decay": 4}
    plain = SPRING(problem_copy.params, **options)
    iterates = torch.stack([torch.cat(problem_copy.run_steps(plain, 1)) for _ in range(12)])
    # With this option, iterate k has a weight proportional to k.
    result = problem.run_steps(SPRING(problem.params, averaging=0.5 / (1 - 5 / problem.n), **options), 12)
    weights = torch.arange(1.0, 13, dtype=torch.float64)
    torch.testing.assert_close(torch.cat(result), weights @ iterates / weights.sum())


def test_averaging_with_prox_raises(problem):
    with pytest.raises(ValueError, match="both a prox and averaging"):
        ISPRING(problem.params, prox=NonNegative(), averaging=0.3)
