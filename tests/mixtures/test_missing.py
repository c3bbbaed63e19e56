"""Scores, conditional means and E-step statistics of incomplete rows, against one marginal per row."""

import numpy as np
import pandas as pd
import pytest
import torch
from scipy import special

import stm
from stm.mixtures.missing import e_step, marginals, p_values, patterns
from tests.helpers import (
    compute_scipy_log_joint,
    get_dense_parameters,
    make_random_model,
    make_structured_model,
)

# With 40 columns, low-rank scatter has its own algorithm, and dense matrices are inverted by LAPACK.
STRUCTURES = [
    ("full", 5),
    ("tied", 5),
    ("diag", 5),
    ("spherical", 5),
    ("low-rank", 5),
    ("low-rank", 40),
    ("full", 40),
]


def make_incomplete_rows(model, row_count=12, fraction=0.4):
    """Return samples with NaN. The first row is complete, and the second has no observed value."""
    x = model.sample(row_count)
    is_missing = torch.rand(x.shape) < fraction
    is_missing[0], is_missing[1] = False, True
    return x.masked_fill(is_missing, torch.nan)


def compute_reference(model, x):
    """Return each row's log joint (n, K) by scipy, and its conditional mean (n, d)."""
    weights, means, scatter, *nu = get_dense_parameters(model)
    log_joints, rows = [], []
    for row in x.numpy():
        observed = ~np.isnan(row)
        log_joint, completed = np.log(weights), means
        if observed.any():
            block = scatter[:, observed][:, :, observed]
            [log_joint] = compute_scipy_log_joint(
                row[None, observed], weights, means[:, observed], block, *nu
            )
            solved = np.linalg.solve(block, (row - means)[:, observed, None])
            completed = means + (scatter[:, :, observed] @ solved)[..., 0]
        log_joints.append(log_joint)
        rows.append(special.softmax(log_joint) @ completed)
    return np.array(log_joints), np.array(rows)


@pytest.mark.parametrize("nu", [None, 4.0])
@pytest.mark.parametrize(("structure", "dim"), STRUCTURES)
@torch.no_grad()
def test_queries_match_scipy_marginals(structure, dim, nu):
    model = make_structured_model(structure, nu, dim=dim, spread=0.3)
    x = make_incomplete_rows(model, 7)
    log_joint, imputed = compute_reference(model, x)
    for repeats in (1, 3):  # Repeated rows share their patterns' inverses.
        rows = x.repeat(repeats, 1)
        np.testing.assert_allclose(model.log_prob(rows)[:7], special.logsumexp(log_joint, 1), atol=1e-8)
        np.testing.assert_allclose(model.impute(rows)[:7], imputed, atol=1e-8)
    np.testing.assert_allclose(model.predict_log_proba(x), special.log_softmax(log_joint, 1), atol=1e-8)
    assert model.predict(x).tolist() == log_joint.argmax(1).tolist()


@pytest.mark.parametrize(("structure", "dim"), STRUCTURES)
def test_statistics_give_the_gradient_of_the_observed_likelihood(structure, dim):
    """By Fisher's identity, this holds only if every expected statistic is exact."""
    model = make_structured_model(structure, 4.0, dim=dim, spread=0.3)
    x, weights = make_incomplete_rows(model).repeat(3, 1), torch.rand(36, dtype=torch.float64)
    expected = torch.autograd.grad(model.log_prob(x) @ weights, list(model.parameters()))
    mixture = model.mixture()
    with torch.no_grad():
        statistics = e_step.IncompleteRows(x, weights).compute_statistics(mixture, x.new_zeros(1, dim))
    gradients = mixture.detach().compute_gradients(statistics)
    actual = torch.autograd.grad(mixture.tensors(), list(model.parameters()), gradients)
    torch.testing.assert_close(actual, expected)


def test_chunked_gradients_match_finite_differences(monkeypatch):
    monkeypatch.setattr(patterns, "get_chunk_size", lambda *_: 2)
    monkeypatch.setattr(marginals, "_MAX_STORED_CHUNKS", 1)
    model = make_structured_model("full", 4.0, dim=3)
    x = make_incomplete_rows(model, 5).requires_grad_()
    for query in (model.log_prob, model.impute):
        assert torch.autograd.gradcheck(query, x, fast_mode=True)


@torch.no_grad()
def test_float32_is_accurate_for_nearly_dependent_columns():
    root = torch.tensor([[1.0, 1.0, 0.5], [0.0, 2e-3, 0.0], [0.0, 0.0, 1.0]])
    model = stm.GaussianMixture.from_parameters([1.0], [[0.0] * 3], (root.T @ root)[None])
    x = torch.tensor([[torch.nan, torch.nan, 2.0]])
    log_joint, imputed = compute_reference(model, x.double())
    np.testing.assert_allclose(model.log_prob(x), log_joint[0], rtol=1e-5)
    np.testing.assert_allclose(model.impute(x), imputed, rtol=1e-5)


def test_impute_keeps_observed_values_of_a_nullable_frame():
    model = make_random_model(2, 2).float()
    model.column_names = ("count", "size")
    frame = pd.DataFrame({"size": [0.1, None, 0.3], "count": pd.array([None, 2, 3], dtype="Int64")})
    imputed = model.impute(frame)
    assert imputed.isfinite().all() and (imputed[0, 1], imputed[1, 0]) == (0.1, 2)
    with pytest.raises(ValueError, match="'size' contains values that are infinite"):
        model.impute(frame.assign(size=np.inf))


@torch.no_grad()
def test_batch_members_score_their_own_rows():
    model, x = make_structured_model("full", 4.0, dim=2, batch_shape=(2,)), torch.randn(6, 2, 2).double()
    expected = model.marginal([1]).log_prob(x[..., 1:])
    x[..., 0] = torch.nan
    torch.testing.assert_close(model.log_prob(x), expected)


def test_traced_model_marginalises_if_it_expects_missing_values():
    model = make_structured_model("full", 4.0)
    x = make_incomplete_rows(model)
    assert torch.vmap(model.log_prob)(x).isnan().equal(x.isnan().any(1))
    model.expects_missing_values = True
    torch.testing.assert_close(torch.vmap(model.log_prob)(x), model.log_prob(x))


def test_p_values_are_uniform_and_match_those_of_the_marginals(monkeypatch):
    monkeypatch.setattr(p_values, "_MAX_SIMULATED_PATTERNS", 2)
    model = make_random_model(2, 7, nu=5.0, spread=1.0)
    x = make_incomplete_rows(model, 4000, fraction=0.3)
    p = model.compute_p_values(x)
    assert p[1] == 1 and 0.04 < (p < 0.05).double().mean() < 0.06 and 0.47 < p.mean() < 0.53
    for index in (0, 2, 3, 4):
        columns = x[index].isfinite().nonzero()[:, 0]
        expected = model.marginal(columns).compute_p_values(x[index, columns])
        assert abs(p[index] - expected) < 0.03
