"""The default step sizes on problems with known solutions."""

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from scipy.optimize import nnls
from sklearn.linear_model import Lasso

from stm.optim import IPALM, ISPRING, PALM, SPRING
from stm.optim.prox import L1, NonNegative, Orthogonal

N_SAMPLES = 120
METHODS = {
    "palm": PALM,
    "ipalm": IPALM,
    "spring": lambda params, **options: SPRING(params, N_SAMPLES, 20, **options),
    "ispring": lambda params, **options: ISPRING(params, N_SAMPLES, 20, **options),
    "saga": lambda params, **options: ISPRING(params, N_SAMPLES, 20, estimator="saga", **options),
}
parametrize_methods = pytest.mark.parametrize("method", METHODS.values(), ids=METHODS)


def make_regression_problem(dim=6):
    a, y = torch.randn(N_SAMPLES, dim).double(), torch.randn(N_SAMPLES).double()
    x = torch.zeros(dim, dtype=torch.float64, requires_grad=True)
    return a, y, x, lambda batch=slice(None): (a[batch] @ x - y[batch]).square().mean() / 2


def run_steps(optimizer, closure, steps):
    for _ in range(steps):
        optimizer.step(closure)


@parametrize_methods
def test_strongly_convex_problem_converges_linearly(method):
    a, y, x, loss = make_regression_problem()
    solution, optimizer = torch.linalg.lstsq(a, y).solution, method([x])
    for stage in range(1, 5):
        run_steps(optimizer, loss, 40)
        assert (x - solution).norm() < 0.1**stage * solution.norm()


@parametrize_methods
def test_nonnegative_least_squares_matches_scipy(method):
    a, y, x, loss = make_regression_problem()
    run_steps(method([x], prox=NonNegative()), loss, 150)
    assert x.tolist() == pytest.approx(nnls(a, y)[0], abs=1e-5)


@parametrize_methods
def test_lasso_matches_scikit_learn(method):
    a, y, x, loss = make_regression_problem()
    run_steps(method([x], prox=L1(0.05)), loss, 150)
    assert x.tolist() == pytest.approx(Lasso(0.05, fit_intercept=False, tol=1e-12).fit(a, y).coef_, abs=1e-5)


def test_stiefel_constraint_finds_the_leading_eigenspace():
    spectrum = torch.tensor([5.0, 4, 2, 1, 0.5])
    x = torch.linalg.qr(torch.randn(5, 2)).Q.requires_grad_()
    run_steps(IPALM([x], prox=Orthogonal()), lambda: -(spectrum[:, None] * x.square()).sum(), 60)
    torch.testing.assert_close(x @ x.T, torch.diag(torch.tensor([1.0, 1, 0, 0, 0])), atol=1e-4, rtol=0)


def test_ipalm_minimises_rosenbrock():
    x = torch.tensor([-1.2, 1.0], dtype=torch.float64, requires_grad=True)
    run_steps(IPALM([x]), lambda: (1 - x[0]) ** 2 + 100 * (x[1] - x[0] ** 2) ** 2, 1500)
    assert x.tolist() == pytest.approx([1, 1], abs=0.05)


@pytest.mark.parametrize("estimator", ["sarah", "saga", "minibatch"])
def test_small_batches_of_heavy_tailed_data_are_stable(estimator):
    a, solution = torch.randn(1000, 20) * torch.randn(1000, 1).exp(), torch.randn(20)
    x = torch.zeros(20, requires_grad=True)
    optimizer = ISPRING([x], 1000, 16, estimator=estimator)
    run_steps(optimizer, lambda batch: (a[batch] @ (x - solution)).square().mean(), 600)
    assert (x - solution).norm() < 0.05 * solution.norm()


@given(log_scale=st.integers(-8, 8), log_distance=st.integers(-4, 4))
def test_palm_converges_at_any_loss_and_solution_scale(log_scale, log_distance):
    target = torch.tensor([1.0, -2.0]) * 10.0**log_distance
    x = torch.zeros(2, requires_grad=True)
    run_steps(PALM([x]), lambda: 10.0**log_scale * (x - target).square().sum(), 40)
    torch.testing.assert_close(x.detach(), target, rtol=1e-4, atol=0)


def test_ipalm_converges_from_zero_curvature():
    x = torch.zeros(1, requires_grad=True)
    run_steps(IPALM([x]), lambda: torch.nn.functional.huber_loss(x, torch.tensor([50.0])), 80)
    assert x.item() == pytest.approx(50, abs=1e-3)


def test_block_with_zero_initial_gradient_converges():
    u, v = torch.ones(1, requires_grad=True), torch.zeros(1, requires_grad=True)
    run_steps(
        PALM([{"params": [u]}, {"params": [v]}]), lambda: (u * v - 3).square() + (u - 1) ** 2 * v**2, 100
    )
    assert [u.item(), v.item()] == pytest.approx([1, 3], abs=1e-2)


def test_probe_outside_the_domain_shortens_the_step():
    x = torch.tensor([0.5], requires_grad=True)
    run_steps(PALM([x]), lambda: 10 * x - 2 * x.sqrt(), 100)
    assert x.item() == pytest.approx(0.01, rel=1e-3)


def test_float32_stays_at_the_solution():
    a, y = torch.randn(30, 4), torch.randn(30)
    x = torch.zeros(4, requires_grad=True)
    optimizer, solution = IPALM([x]), torch.linalg.lstsq(a, y).solution
    for step in range(300):
        optimizer.step(lambda: (a @ x - y).square().mean())
        assert step < 80 or (x - solution).norm() < 1e-5


def test_curvature_is_measured_in_the_metric():
    curvature = torch.tensor([1e-3, 1.0, 1e3], dtype=torch.float64)
    x = torch.full((3,), 2.0, dtype=torch.float64, requires_grad=True)
    optimizer = PALM([x], lr=1, metric=lambda gradients: [gradients[0] / (4 * curvature)])
    optimizer.step(lambda: (curvature * (x - 1).square()).sum() / 2)
    assert optimizer.diagnostics()[0]["step_size"].item() == pytest.approx(4)
    assert x.tolist() == pytest.approx([1, 1, 1])


def test_curvature_is_correct_with_custom_backward():
    class Exp(torch.autograd.Function):
        @staticmethod
        def forward(ctx, x):
            ctx.result = x.exp()  # detached, so a Hessian-vector product would be zero
            return x.exp()

        @staticmethod
        def backward(ctx, upstream):
            return upstream * ctx.result

    x = torch.tensor(2.0, dtype=torch.float64, requires_grad=True)
    optimizer = PALM([x], lr=1)
    optimizer.step(lambda: Exp.apply(x))
    # The step goes from 2 to about 1, so τ lies between the secant and the largest curvature in between.
    assert torch.e**2 - torch.e < 1 / optimizer.diagnostics()[0]["step_size"] < torch.e**2
