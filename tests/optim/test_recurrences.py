"""The optimizers compared with the published recurrences, in float64."""

from functools import partial

import pytest
import torch

from stm.optim import IPALM, ISPRING, PALM, SPRING
from stm.optim.prox import L1, Box

assert_close = partial(torch.testing.assert_close, rtol=0, atol=1e-12)
ESTIMATORS = ["sarah", "saga", "minibatch"]
BLOCKS = [
    {"alpha": 0.7, "beta": 0.3, "lipschitz": 20.0, "lr": 0.8, "prox": L1(0.05)},
    {"alpha": 0.2, "beta": 0.6, "lipschitz": 30.0, "lr": 1.0, "prox": Box(-1, 1)},
]


def run_reference_ipalm(x, gradient, steps, blocks=BLOCKS):
    x, previous = list(x), list(x)
    for k in range(1, steps + 1):
        for i, block in enumerate(blocks):
            y = x[i] + block["alpha"] * (k - 1) / (k + 2) * (x[i] - previous[i])
            z = x[i] + block["beta"] * (k - 1) / (k + 2) * (x[i] - previous[i])
            step = block["lr"] / block["lipschitz"]
            previous[i] = x[i]
            x[i] = block["prox"](y - step * gradient(i, [*x[:i], z, *x[i + 1 :]]), step)
    return x


def test_ipalm_matches_reference(problem):
    expected = run_reference_ipalm(problem.clone_params(), problem.compute_gradient, 30)
    assert_close(problem.run_steps(IPALM(problem.make_groups(*BLOCKS)), 30), expected)


def test_palm_matches_reference(problem):
    expected = run_reference_ipalm(
        problem.clone_params(), problem.compute_gradient, 30, [b | {"alpha": 0, "beta": 0} for b in BLOCKS]
    )
    blocks = [{key: block[key] for key in ("lipschitz", "lr", "prox")} for block in BLOCKS]
    assert_close(problem.run_steps(PALM(problem.make_groups(*blocks)), 30), expected)


@pytest.mark.parametrize("estimator", ESTIMATORS)
def test_ispring_matches_reference_on_recorded_batches(problem, estimator):
    start, n = problem.clone_params(), problem.n
    options = {"full_batch_size": n, "refresh_period": 4} if estimator == "sarah" else {}
    result = problem.run_steps(
        ISPRING(problem.make_groups(*BLOCKS), n, 5, estimator=estimator, **options), 30
    )
    batches, state = iter(problem.batches), {}

    def estimate_minibatch(i, point):
        return problem.compute_gradient(i, point, next(batches))

    def estimate_sarah(i, point):
        batch = next(batches)
        estimate = problem.compute_gradient(i, point, batch)
        if len(batch) < n:
            assert torch.equal(next(batches), batch)
            old_point, old_estimate = state[i]
            estimate += old_estimate - problem.compute_gradient(i, old_point, batch)
        state[i] = point, estimate
        return estimate

    def estimate_saga(i, point):
        def compute_sample_gradients(batch):
            return torch.stack([problem.compute_gradient(i, point, [j]) for j in batch])

        batch = next(batches)
        if i not in state:
            state[i] = compute_sample_gradients(range(n))
            indices = torch.cat([batch, *(next(batches) for _ in range(4))])
            assert indices.sort().values.tolist() == list(range(n))
        gradients = compute_sample_gradients(batch.tolist())
        estimate = (gradients - state[i][batch]).sum(0) * 5 / n + state[i].mean(0)
        state[i][batch] = gradients
        return estimate

    estimators = {"sarah": estimate_sarah, "saga": estimate_saga, "minibatch": estimate_minibatch}
    assert_close(result, run_reference_ipalm(start, estimators[estimator], 30))
    assert next(batches, None) is None


@pytest.mark.parametrize("estimator", ESTIMATORS)
def test_ispring_without_inertia_is_spring(problem, problem_copy, estimator):
    inertial = ISPRING(problem.make_groups(), problem.n, 5, estimator=estimator, alpha=0, beta=0)
    assert_close(
        problem.run_steps(inertial, 20),
        problem_copy.run_steps(
            SPRING(problem_copy.make_groups(), problem_copy.n, 5, estimator=estimator), 20
        ),
    )


@pytest.mark.parametrize("lipschitz", [20.0, None])
@pytest.mark.parametrize(
    "options", [{"refresh_period": 1e9}, {"full_batch_size": 4}, *({"estimator": e} for e in ESTIMATORS)]
)
def test_ispring_on_full_batches_is_ipalm(problem, problem_copy, options, lipschitz):
    blocks = [block | {"lipschitz": lipschitz} for block in BLOCKS]
    result = problem.run_steps(ISPRING(problem.make_groups(*blocks), problem.n, problem.n, **options), 15)
    assert_close(result, problem_copy.run_steps(IPALM(problem_copy.make_groups(*blocks)), 15), atol=1e-9)


def test_metric_preconditions_the_gradient_at_the_extrapolated_point(problem):
    def metric(gradients):
        return [gradients[0].div_(1 + problem.params[0].square())]  # in place, which must not corrupt state

    def gradient(i, point):
        return problem.compute_gradient(i, point) / (1 + point[0].square() if i == 0 else 1)

    expected = run_reference_ipalm(
        problem.clone_params(), gradient, 20, [BLOCKS[0] | {"prox": lambda x, _: x}, BLOCKS[1]]
    )
    groups = problem.make_groups(BLOCKS[0] | {"prox": None, "metric": metric}, BLOCKS[1])
    assert_close(problem.run_steps(ISPRING(groups, problem.n, problem.n, refresh_period=1e9), 20), expected)


@pytest.mark.parametrize("estimator", ["sarah", "saga"])
def test_estimator_error_decreases_as_iterates_converge(problem, estimator):
    errors = []

    def record_error(gradients):
        errors.append((gradients[0] - problem.compute_gradient(0, problem.clone_params())).norm())
        return gradients

    optimizer = ISPRING(
        problem.make_groups({"metric": record_error}), problem.n, 6, estimator=estimator, lipschitz=4.0
    )
    problem.run_steps(optimizer, 300)
    assert max(errors[-30:]) < 1e-3 * max(errors[:30])


@pytest.mark.parametrize("forget", [0.3, 1.0])
def test_sarah_with_forget_and_decay_matches_reference(problem, forget):
    (u, v), points = problem.clone_params(), []
    optimizer = SPRING(problem.params[:1], problem.n, 5, lipschitz=8.0, forget=forget, decay=4)
    result, batches = problem.run_steps(optimizer, 12), iter(problem.batches)
    for k in range(12):
        gradient = problem.compute_gradient(0, [u, v], next(batches))
        if points and forget < 1:
            point, estimate = points[-1]
            gradient += (1 - forget) * (estimate - problem.compute_gradient(0, [point, v], next(batches)))
        points.append((u, gradient))
        u = u - 0.5 / 8 / (1 + (1 - 5 / problem.n) * k / 4) * gradient
    assert_close(result[0], u)


def test_auto_forget_averages_stream_with_noise_free_differences():
    """When estimating a mean, gradient differences are noise-free, so SARAH should average all batches."""
    stream, x = torch.randn(200, 8, 50), torch.zeros(50, requires_grad=True)
    optimizer = ISPRING([x], lr=0.2)
    for batch in stream:
        optimizer.step(lambda batch=batch: (x - batch).square().mean())
    assert x.square().mean() < 6 / (200 * 8)  # plain minibatches have about 40 times the minimum error
