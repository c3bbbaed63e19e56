"""The calls that the optimizers make to the closure, and the errors for invalid arguments."""

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from stm.optim import IPALM, ISPRING, PALM
from stm.optim.prox import NonNegative


def record_batches(steps, n, b, loss_scale=1.0, **options):
    x = torch.ones(2, requires_grad=True)
    optimizer, calls = ISPRING([x], n, b, **options), []

    def closure(batch):
        calls[-1].append(batch)
        return loss_scale * x.square().sum()

    for _ in range(steps):
        calls.append([])
        optimizer.step(closure)
    return calls


@pytest.mark.parametrize("stochastic", [False, True])
@pytest.mark.parametrize("style", ["backward", "detached", "float", "buffers"])
def test_closures_that_set_grad_give_identical_results(problem, problem_copy, style, stochastic):
    def build_optimizer(instance):
        groups = instance.make_groups()
        return ISPRING(groups, instance.n, 5) if stochastic else IPALM(groups)

    optimizer, buffers = build_optimizer(problem), problem.clone_params()

    def closure(*batch):
        optimizer.zero_grad()
        loss = problem(*batch)
        loss.backward()
        if style == "buffers":
            for param, buffer in zip(problem.params, buffers, strict=True):
                param.grad = buffer.copy_(param.grad)
        return loss if style == "backward" else loss.item() if style == "float" else loss.detach()

    for _ in range(10):
        optimizer.step(closure)
    torch.testing.assert_close(
        problem.clone_params(), problem_copy.run_steps(build_optimizer(problem_copy), 10), rtol=0, atol=0
    )


def test_only_current_block_is_differentiated(problem):
    differentiated = []
    for name, param in zip("uv", problem.params, strict=True):
        param.register_hook(lambda _, name=name: differentiated.append(name))
    problem.run_steps(PALM(problem.make_groups(), lipschitz=10), 2)
    assert differentiated == list("uvuv")


def test_unused_parameter_is_unchanged(problem):
    unused = torch.ones(2, requires_grad=True)
    problem.run_steps(ISPRING([*problem.make_groups(), {"params": [unused]}], problem.n, 5), 5)
    assert unused.tolist() == [1, 1]


def test_sarah_evaluates_two_batches_or_refreshes_at_expected_rate():
    sizes = [
        [len(batch) for batch in step]
        for step in record_batches(500, 50, 10, lipschitz=9, full_batch_size=20)
    ]
    assert sizes[0] == [20, 20, 10]
    assert sizes.count([10, 10]) + sizes.count([20, 20, 10]) == 500
    assert 75 < sizes.count([20, 20, 10]) < 125


@pytest.mark.parametrize(
    ("options", "calls"),
    [
        ({"refresh_period": 1e9}, [3, 3, 3, 5]),
        ({"estimator": "saga"}, [2, 2, 2, 4]),
        ({"estimator": "minibatch"}, [2] * 4),
    ],
)
def test_lipschitz_estimation_makes_expected_closure_calls(options, calls):
    assert [len(step) for step in record_batches(5, 50, 10, **options)[1:]] == calls


def test_large_n_samples_is_never_enumerated():
    first, second = record_batches(2, 10**15, 8, refresh_size=20, refresh_period=1e9, lipschitz=9)
    assert [len(batch) for batch in first + second] == [8, 8, 4, 8, 8]
    assert len(torch.cat(first).unique()) == 20
    assert second[0].max() > 2**32


def test_step_returns_the_mean_loss_over_uneven_chunks(problem):
    expected = problem()
    torch.testing.assert_close(ISPRING(problem.make_groups(), problem.n, 5).step(problem), expected)


@given(
    n=st.integers(1, 40),
    b=st.integers(1, 50),
    seed=st.integers(0, 2**64),
    estimator=st.sampled_from(["sarah", "saga"]),
)
def test_ranks_with_one_seed_make_the_same_valid_calls(n, b, seed, estimator):
    def run_rank(rank):
        global_state = torch.manual_seed(rank).get_state()
        calls = record_batches(4, n, b, loss_scale=rank, seed=seed, estimator=estimator)
        assert torch.equal(torch.get_rng_state(), global_state)
        return [batch for step in calls for batch in step]

    for batch, other_batch in zip(run_rank(1), run_rank(2), strict=True):
        assert torch.equal(batch, other_batch) and batch.dtype == torch.int64
        assert 0 < len(batch) == len(batch.unique()) <= b and batch.min() >= 0 and batch.max() < n


def test_different_seeds_draw_different_batches():
    first, second = (record_batches(1, 1000, 10, estimator="minibatch", seed=seed)[0][0] for seed in (0, 1))
    assert not torch.equal(first, second)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"lr": -1}, "lr must"),
        ({"alpha": 1.5}, "alpha must"),
        ({"beta": float("nan")}, "beta must"),
        ({"lipschitz": 0}, "lipschitz must"),
        ({"n_samples": 0}, "n_samples must"),
        ({"batch_size": 2.5}, "batch_size must"),
        ({"refresh_period": 0.1}, "refresh_period must"),
        ({"forget": "all"}, "forget"),
        ({"decay": 0}, "decay must"),
        ({"n_samples": None, "estimator": "saga"}, "need n_samples"),
        ({"estimator": "svrg"}, "one of"),
        ({"estimator": "saga", "refresh_size": 5}, "need estimator='sarah'"),
        ({"estimator": "saga", "n_samples": 10**12}, "SAGA table needs"),
        ({"prox": NonNegative}, r"prox=NonNegative\(\)"),
        ({"prox": "l1"}, "must be callable"),
        ({"prox": NonNegative(), "metric": lambda g: g}, "both a prox and a metric"),
    ],
)
def test_invalid_options_raise(problem, options, message):
    with pytest.raises((ValueError, TypeError), match=message):
        ISPRING(problem.params, **{"n_samples": 10, **options})


def test_invalid_group_is_not_added(problem):
    optimizer = PALM(problem.params[:1])
    with pytest.raises(ValueError, match="lr must"):
        optimizer.add_param_group({"params": problem.params[1:], "lr": -1})
    assert len(optimizer.param_groups) == 1


def test_invalid_step_raises_with_usage_hint(problem):
    exact, stochastic = PALM(problem.params), ISPRING(problem.params, problem.n)
    for optimizer, closure, message in [
        (exact, None, r"step\(lambda: "),
        (exact, problem(), r"step\(lambda: "),
        (exact, lambda batch: problem(batch), r"step\(lambda: "),
        (stochastic, None, r"step\(lambda batch: "),
        (ISPRING(problem.params, 23, estimator="saga"), lambda: problem(), r"step\(lambda batch: "),
        (ISPRING(problem.params), lambda batch: problem(batch), "or n_samples"),
        (exact, lambda: problem().backward(), "must return one loss"),
        (exact, lambda: problem.params[0] ** 2, r"shape \(3,\)"),
        (exact, lambda: problem().detach(), "no gradient"),
        (PALM(problem.params, prox=lambda x, step: x.sum()), problem, "prox of block 0"),
        (PALM(problem.params, metric=lambda g: g[:1]), problem, "metric of block 0"),
        (PALM([torch.ones(1)]), problem, "requires_grad=True"),
    ]:
        with pytest.raises((ValueError, TypeError), match=message):
            optimizer.step(closure)


def test_growing_batch_is_chunked_and_capped_at_n_samples():
    steps = record_batches(6, 35, 10, lipschitz=9, forget=1.0, growth=0.75)
    expected = [[10], [10], [10, 10], [10, 10, 10], [10, 10, 10, 5], [10, 10, 10, 5]]
    assert [[len(batch) for batch in step] for step in steps] == expected


def test_unknown_group_key_raises_with_suggestion(problem):
    with pytest.raises(ValueError, match="'porx': did you mean 'prox'"):
        PALM(problem.make_groups({"porx": NonNegative()}))
    PALM([{"params": [("u", problem.params[0])], "name": "left", "initial_lr": 1.0}])


@pytest.mark.parametrize(
    "corrupt", [lambda loss, u: loss * torch.nan, lambda loss, u: loss + (0 * u[0]).sqrt()]
)
def test_nan_in_later_block_rolls_back_step(problem, corrupt):
    optimizer = IPALM(problem.make_groups(), lipschitz=9)
    before, transforms = problem.run_steps(optimizer, 3), iter([lambda loss, u: loss, corrupt])
    with pytest.raises(FloatingPointError, match="NaN or infinite in step 4"):
        optimizer.step(lambda: next(transforms)(problem(), problem.params[1]))
    torch.testing.assert_close(problem.clone_params(), before, rtol=0, atol=0)


def test_closure_annotations_are_not_evaluated():
    x = torch.ones(2, requires_grad=True)

    def closure() -> Unimported:  # noqa: F821
        return x.square().sum()

    PALM([x]).step(closure)
    assert (x.abs() < 1).all()
