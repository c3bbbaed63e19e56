"""Fits of rows with missing values."""

import numpy as np
import pandas as pd
import pytest
import torch

import stm
from stm.data import samples
from stm.fitting.algorithms import grouped_e_step
from tests.helpers import make_random_model

UNREGULARISED = {"shrinkage": 0, "floor": 0, "starts": 1, "tol": 0}


def make_incomplete_rows(row_count=300, fraction=0.2, **options):
    x = make_random_model(2, 3, **options).sample(row_count)
    return x.masked_fill(torch.rand(x.shape) < fraction, torch.nan)


def test_monotone_pattern_gives_andersons_closed_form():
    """The second column is missing where the first is large, which biases the complete rows' moments."""
    x = np.random.default_rng(0).multivariate_normal([0, 5], [[1, 0.8], [0.8, 1]], 200)
    complete = x[x[:, 0] < 0.5]
    slope, intercept = np.polyfit(*complete.T, 1)
    x[x[:, 0] >= 0.5, 1] = np.nan
    stm.fit(model := stm.GaussianMixture(1, 2).double(), x, max_iter=50, **UNREGULARISED)
    variance = np.var(complete[:, 1] - slope * complete[:, 0]) + slope**2 * x[:, 0].var()
    actual = model.means[0, 1].item(), model.variances[0, 1].item()
    np.testing.assert_allclose(actual, [intercept + slope * x[:, 0].mean(), variance], rtol=1e-4)


@pytest.mark.parametrize("structure", ["full", "tied", "diag", "spherical", "low-rank"])
def test_fit_is_a_stationary_point_of_the_observed_likelihood(structure):
    options = {"structure": structure, "rank": 1 if structure == "low-rank" else None}
    x = torch.randn(200, 1) + torch.randn(200, 4)
    x = (x / torch.rand(200, 1) ** 0.4 + 30 * (torch.arange(200) % 2)[:, None]).double()
    x[torch.rand(x.shape) < 0.15] = torch.nan
    stm.fit(model := stm.StudentTMixture(2, 4, **options).double(), x, max_iter=25, **UNREGULARISED)
    gradients = torch.autograd.grad(model.log_prob(x).mean(), list(model.parameters()))
    assert max(gradient.abs().max() for gradient in gradients) < 5e-3 and model.expects_missing_values


def test_floor_does_not_accumulate_in_a_mostly_missing_column():
    x = torch.randn(400, 2).double()
    x[40:, 1] = torch.nan
    model = stm.GaussianMixture(1, 2, structure="diag").double()
    stm.fit(model, x, "online", floor=0.5, shrinkage=0, tol=0, max_iter=50)
    assert model.variances[0, 1].item() == pytest.approx(x[:40, 1].var(correction=0).item() + 0.5, rel=0.01)


@pytest.mark.parametrize("extra_columns", [torch.zeros(2, 8), torch.tensor([[1.0, 1, 2, 0], [1, -1, 0, 3]])])
def test_constant_and_dependent_columns_do_not_bias_the_tails(extra_columns):
    x = (
        stm.StudentTMixture.from_parameters([1.0], [[0.0, 0.0]], torch.eye(2)[None], 4.0)
        .sample(1500)
        .double()
    )
    x = torch.cat([x, x @ extra_columns.double()], 1)
    actual, expected = stm.StudentTMixture(1, x.shape[1]).double(), stm.StudentTMixture(1, 2).double()
    stm.fit(actual, x.where(torch.rand(x.shape) > 0.4, torch.nan))
    stm.fit(expected, x[:, :2])
    assert abs(actual.nu / expected.nu - 1) < 0.3
    torch.testing.assert_close(actual.variances[:, :2], expected.variances, rtol=0.1, atol=0)


def test_weights_count_as_copies_in_any_number_of_blocks(monkeypatch):
    x, models = make_incomplete_rows(100), [make_random_model(2, 3, 5.0) for _ in range(2)]
    weights, options = torch.arange(100) % 3, UNREGULARISED | {"max_iter": 3}
    stm.fit(models[0], x.repeat_interleave(weights, 0), **options)
    monkeypatch.setattr(samples, "_CPU_BLOCK_ELEMENTS", 120)
    stm.fit(models[1], x, weights=weights, **options)
    torch.testing.assert_close(models[0].scatter, models[1].scatter, rtol=1e-4, atol=1e-5)


@pytest.mark.parametrize("method", ["online", "ispring"])
def test_minibatch_methods_reach_the_likelihood_of_em(method):
    x = make_incomplete_rows(600)
    expected = stm.fit(stm.GaussianMixture(2, 3), x, starts=1).log_likelihood
    result = stm.fit(stm.GaussianMixture(2, 3), x, method, starts=1, batch_size=300, max_iter=20)
    assert result.log_likelihood == pytest.approx(expected, abs=0.01)


def test_sparse_steps_match_dense_steps_and_resume(monkeypatch, tmp_path):
    x, options = make_incomplete_rows(spread=8.0).float(), {"starts": 1, "tol": 0, "max_iter": 5}
    dense, sparse, resumed = (stm.GaussianMixture(2, 3) for _ in range(3))
    stm.fit(dense, x, **options)
    monkeypatch.setattr(grouped_e_step, "_MIN_SPARSE_ROWS_PER_COMPONENT", 10)
    stm.fit(sparse, x, **options)
    stm.fit(stm.GaussianMixture(2, 3), x, checkpoint=tmp_path / "run", **options | {"max_iter": 3})
    stm.fit(resumed, x, checkpoint=tmp_path / "run", **options)
    assert torch.equal(resumed.scatter, sparse.scatter) and not torch.equal(sparse.scatter, dense.scatter)
    torch.testing.assert_close(sparse.scatter, dense.scatter, rtol=1e-3, atol=1e-4)


def test_column_observed_only_outside_the_subsample_gets_its_own_scale():
    x = torch.randn(20_000, 2)
    x[3:, 1], x[:3, 1] = torch.nan, torch.tensor([900.0, 1000.0, 1100.0])
    stm.fit(model := stm.GaussianMixture(1, 2, structure="diag"), x, max_iter=2)
    assert abs(model.means[0, 1] - 1000) < 20 and 40 < model.variances[0, 1].sqrt() < 160


def test_column_without_values_raises():
    frame = pd.DataFrame({"age": [1.0, 2.0, 4.0], "pay": pd.array([None] * 3, dtype="Float64")})
    with pytest.raises(ValueError, match="column 'pay' has only missing values"):
        stm.fit(stm.GaussianMixture(1, 2), frame)
