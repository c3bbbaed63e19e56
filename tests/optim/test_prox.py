import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from scipy.linalg import polar
from scipy.optimize import minimize

from stm.optim.prox import L0, L1, Ball, Box, NonNegative, Orthogonal, Simplex

vectors = st.lists(st.floats(-3, 3), min_size=1, max_size=6).map(
    lambda x: torch.tensor(x, dtype=torch.float64)
)


@pytest.mark.parametrize(
    ("prox", "penalty"),
    [
        (NonNegative(), lambda u: torch.where(u < 0, torch.inf, 0)),
        (Box(-1, 0.5), lambda u: torch.where((u < -1) | (u > 0.5), torch.inf, 0)),
        (L1(0.7), lambda u: 0.7 * u.abs()),
        (L1(0.7, nonnegative=True), lambda u: torch.where(u < 0, torch.inf, 0.7 * u)),
        (L0(0.7), lambda u: 0.7 * (u != 0).double()),
    ],
)
@given(x=vectors, step=st.floats(0.01, 3))
def test_separable_prox_minimises_objective_on_grid(prox, penalty, x, step):
    def compute_objective(u):
        return step * penalty(u) + (u - x).square() / 2

    grid = torch.arange(-300, 301).double()[:, None] / 100
    assert (
        compute_objective(prox(x, torch.tensor(step, dtype=x.dtype)))
        <= compute_objective(grid).amin(0) + 1e-12
    ).all()


@pytest.mark.parametrize(
    ("prox", "constraints"),
    [
        (Simplex(), [{"type": "eq", "fun": lambda u: u.sum() - 1}, {"type": "ineq", "fun": lambda u: u}]),
        (Ball(1.5), [{"type": "ineq", "fun": lambda u: 1.5**2 - u @ u}]),
    ],
)
@given(x=vectors)
def test_projection_matches_scipy(prox, constraints, x):
    target = x.numpy()
    expected = minimize(lambda u: ((u - target) ** 2).sum(), 0 * target, constraints=constraints, tol=1e-12)
    assert prox(x, 1.0).tolist() == pytest.approx(expected.x, abs=1e-4)


@pytest.mark.parametrize("prox_type", [Simplex, Ball])
def test_dim_projects_each_vector(prox_type):
    x = torch.randn(4, 3)
    torch.testing.assert_close(
        prox_type(dim=0)(x, 1.0), torch.stack([prox_type()(column, 1.0) for column in x.T], 1)
    )


def test_simplex_is_exact_for_large_inputs():
    assert Simplex()(torch.tensor([1e9, 1e9, 0]), 1.0).tolist() == [0.5, 0.5, 0]


@pytest.mark.parametrize("shape", [(5, 3), (3, 5), (4, 4)])
def test_orthogonal_is_the_polar_factor(shape):
    x = torch.randn(2, *shape).double()
    for matrix, result in zip(x, Orthogonal()(x, 1.0), strict=True):
        assert result.numpy() == pytest.approx(polar(matrix.numpy())[0])


@pytest.mark.parametrize(
    ("build", "message"),
    [
        (lambda: Box(1, 0), "low <= high"),
        (lambda: Ball(0), "radius"),
        (lambda: L1(-1), "weight"),
        (lambda: L0(float("nan")), "weight"),
        (lambda: Orthogonal()(torch.ones(3), 1.0), "matrices"),
    ],
)
def test_invalid_arguments_raise(build, message):
    with pytest.raises(ValueError, match=message):
        build()
