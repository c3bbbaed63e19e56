"""Saving, copying, scheduling and interrupting."""

import copy
import io
from functools import partial

import numpy as np
import pytest
import torch

from stm.optim import IPALM, ISPRING, PALM

assert_identical = partial(torch.testing.assert_close, rtol=0, atol=0)
METHODS = {"ipalm": IPALM} | {
    name: partial(ISPRING, n_samples=np.int64(23), batch_size=5, estimator=name, seed=3)
    for name in ("sarah", "saga", "minibatch")
}
METHODS["sarah-forget"] = partial(METHODS["sarah"], forget="auto", growth=0.1, decay=9)
parametrize_methods = pytest.mark.parametrize("method", METHODS.values(), ids=METHODS)


def build_optimizer(method, problem):
    first = {"prox": lambda x, step: x.clamp(-0.5, 0.5), "lr": np.float64(0.4)}
    return method(problem.make_groups(first, {"metric": lambda g: [g[0] * torch.tensor([1.0, 0.3])]}))


def save_and_load(state):
    file = io.BytesIO()
    torch.save(state, file)
    file.seek(0)
    return torch.load(file, weights_only=True)


@parametrize_methods
@pytest.mark.parametrize("saved_at", [0, 7])
def test_resumes_bit_for_bit(problem, problem_copy, method, saved_at):
    optimizer = build_optimizer(method, problem)
    for param, value in zip(problem_copy.params, problem.run_steps(optimizer, saved_at), strict=True):
        param.data.copy_(value)
    resumed = build_optimizer(method, problem_copy)
    resumed.load_state_dict(save_and_load(optimizer.state_dict()))
    assert_identical(problem_copy.run_steps(resumed, 12), problem.run_steps(optimizer, 12))


def test_resumes_with_mixed_dtypes_and_the_saved_seed():
    data = torch.randn(40)

    def run_steps(params, optimizer):
        for _ in range(9):
            optimizer.step(lambda batch: (data[batch] * params[0] - params[1].exp()).square().mean())

    params = [torch.ones(1, dtype=dtype, requires_grad=True) for dtype in (torch.float32, torch.float64)]
    optimizer = ISPRING(params, 40, 4, seed=5)
    run_steps(params, optimizer)
    copies = copy.deepcopy(params)
    resumed = ISPRING(copies, 40, 4)
    resumed.load_state_dict(save_and_load(optimizer.state_dict()))
    run_steps(params, optimizer)
    run_steps(copies, resumed)
    assert_identical(copies, params)


@parametrize_methods
def test_deepcopy_continues_independently(problem, method):
    optimizer = build_optimizer(method, problem)
    problem.run_steps(optimizer, 7)
    other_problem, other = copy.deepcopy((problem, optimizer))
    assert_identical(problem.run_steps(optimizer, 12), other_problem.run_steps(other, 12))


@parametrize_methods
@pytest.mark.parametrize("failing_call", [2, 4])
def test_interrupted_step_restores_parameters_and_state(problem, problem_copy, method, failing_call):
    optimizer = build_optimizer(method, problem)
    before = problem.run_steps(optimizer, 5)
    problem.batches.clear()

    def interrupting_closure(*batch):
        if len(problem.batches) + 1 == failing_call:
            raise KeyboardInterrupt
        return problem(*batch)

    with pytest.raises(KeyboardInterrupt):
        optimizer.step(interrupting_closure)
    assert_identical(problem.clone_params(), before)
    assert_identical(
        problem.run_steps(optimizer, 10), problem_copy.run_steps(build_optimizer(method, problem_copy), 15)
    )


@pytest.mark.parametrize(
    ("other", "message"),
    [(IPALM, "estimator"), (torch.optim.Adam, "estimator"), (partial(ISPRING, n_samples=9), "n_samples")],
)
def test_incompatible_state_dict_raises(problem, other, message):
    with pytest.raises(ValueError, match=message):
        ISPRING(problem.params, 23).load_state_dict(other(problem.params).state_dict())


def test_scheduler_scales_the_step_and_diagnostics_report_it(problem):
    optimizer = PALM(problem.make_groups(), lr=1, lipschitz=8)
    scheduler = torch.optim.lr_scheduler.ExponentialLR(optimizer, 0.5)
    assert optimizer.diagnostics() == [{}, {}]
    for k in range(3):
        gradient, loss = problem.compute_gradient(0, problem.clone_params()), problem()
        assert_identical(optimizer.step(problem), loss)
        scheduler.step()
        expected = {"step_size": torch.tensor(0.5**k / 8).double(), "gradient_norm": gradient.norm()}
        torch.testing.assert_close(optimizer.diagnostics()[0], expected)


def test_zero_learning_rate_leaves_parameters_unchanged(problem):
    optimizer, start = IPALM(problem.make_groups(), lr=0), problem.clone_params()
    assert_identical(problem.run_steps(optimizer, 3), start)


@parametrize_methods
def test_blocks_can_be_added_frozen_and_unfrozen(problem, method):
    u, v = problem.params
    optimizer = method([u])
    start = problem.run_steps(optimizer, 3)
    optimizer.add_param_group({"params": [v]})
    before = problem.run_steps(optimizer, 3)
    assert not torch.equal(v, start[1])
    u.requires_grad_(False)
    assert_identical(problem.run_steps(optimizer, 3)[0], before[0])
    u.requires_grad_(True)
    loss = problem()
    assert not torch.equal(problem.run_steps(optimizer, 20)[0], before[0])
    assert problem() < loss


@pytest.mark.parametrize("lipschitz", [8.0, None])
def test_tensor_lr_is_scheduled_in_place(problem, problem_copy, lipschitz):
    rate = torch.tensor([0.5], dtype=torch.float64)
    for instance, lr in ((problem, rate), (problem_copy, 0.5)):
        optimizer = IPALM(instance.params, lr=lr, lipschitz=lipschitz)
        scheduler = torch.optim.lr_scheduler.ExponentialLR(optimizer, 0.5)
        for _ in range(3):
            optimizer.step(instance)
            scheduler.step()
    assert_identical(problem.clone_params(), problem_copy.clone_params())
    assert rate == 0.5**4


def test_state_dict_without_newer_options_resumes(problem, problem_copy):
    optimizer = ISPRING(problem.params, 23, 5, refresh_period=23 / 5)  # the default saved by version 0.2.0
    for param, value in zip(problem_copy.params, problem.run_steps(optimizer, 4), strict=True):
        param.data.copy_(value)
    state, resumed = save_and_load(optimizer.state_dict()), ISPRING(problem_copy.params, 23, 5)
    [group] = state["param_groups"]
    state |= {key: group.pop(key) for key in ("sweeps", "sampling")}
    for option in ("decay", "forget", "growth", "averaging", "prox", "metric"):
        del group[option]
    resumed.load_state_dict(state)
    assert_identical(problem_copy.run_steps(resumed, 5), problem.run_steps(optimizer, 5))
