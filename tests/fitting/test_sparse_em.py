"""Sparse EM, which scores only each row's active set, compared with dense EM."""

import pytest
import torch

import stm
from stm.fitting.algorithms import sparse_em
from stm.kernels import sparse
from stm.numerics.patch_grids import PatchGrid, get_detail_basis
from tests.helpers import compute_mean_log_prob, load_photo


@pytest.fixture(scope="module")
def rows():
    image = load_photo(400, top=0, left=50)
    image = image + 0.002 * torch.randn(image.shape, generator=torch.Generator().manual_seed(0))
    return PatchGrid(image.shape, 7, 4).extract_patches(image) @ get_detail_basis(1, 7, 2).T.float()


@pytest.fixture
def rescore_calls(monkeypatch):
    """Force sparse steps, which a fit this small would not select, and record each `rescore_entries` call."""
    calls, rescore_entries = [], sparse.rescore_entries
    monkeypatch.setattr(sparse, "should_use_sparse_statistics", lambda *_: True)
    monkeypatch.setattr(sparse, "MAX_ENTRIES", 40_000)
    monkeypatch.setattr(
        sparse, "rescore_entries", lambda *arguments: calls.append(1) or rescore_entries(*arguments)
    )
    return calls


def fit_model(rows, family=stm.StudentTMixture, **options):
    model = family(8, 48, dtype=rows.dtype)
    return model, stm.fit(model, rows, "mmf", max_iter=20, tol=0, **options)


def assert_sparse_em_matches_dense_em(rows, rescore_calls, monkeypatch, family):
    weights = torch.rand(len(rows)) + 0.5
    model, result = fit_model(rows, family, weights=weights)
    assert len(rescore_calls) > 10
    assert (torch.tensor([record.log_likelihood for record in result.history]).diff() > -1e-4).all()
    monkeypatch.setattr(sparse_em, "_MAX_STEPS", 0)
    dense_model, _ = fit_model(rows, family, weights=weights)
    assert compute_mean_log_prob(model, rows) == pytest.approx(
        compute_mean_log_prob(dense_model, rows), abs=5e-3
    )


@pytest.mark.parametrize("family", [stm.GaussianMixture, stm.StudentTMixture])
def test_sparse_em_reaches_dense_em_likelihood(rows, rescore_calls, monkeypatch, family):
    assert_sparse_em_matches_dense_em(rows, rescore_calls, monkeypatch, family)


def test_small_components_acquire_rows_between_full_steps(rows, rescore_calls, monkeypatch):
    """This seed gives components of under 10 d rows. Without active-set margins the fit loses 0.03 nats."""
    torch.manual_seed(5)
    assert_sparse_em_matches_dense_em(rows, rescore_calls, monkeypatch, stm.GaussianMixture)


def test_checkpoint_resumes_exactly_between_full_steps(rows, rescore_calls, tmp_path):
    def stop_after_sparse_step(*_):
        return bool(rescore_calls)

    _, result = fit_model(rows, checkpoint=tmp_path / "run", callbacks=[stop_after_sparse_step])
    assert result.reason == "callback"
    iterations = []
    resumed, _ = fit_model(
        rows, checkpoint=tmp_path / "run", callbacks=[lambda _, r: iterations.append(r.iteration)]
    )
    assert iterations == list(range(result.iterations + 1, 21))
    torch.testing.assert_close(resumed.state_dict(), fit_model(rows)[0].state_dict(), rtol=0, atol=0)


def test_fit_converges_only_on_full_step(rows, rescore_calls):
    call_counts = []
    result = stm.fit(
        stm.StudentTMixture(8, 48),
        rows,
        "mmf",
        max_iter=400,
        callbacks=[lambda *_: call_counts.append(len(rescore_calls))],
    )
    assert result.reason == "converged" and call_counts[-1] == call_counts[-2] > 0


def test_float64_disables_sparse_steps(rows, rescore_calls):
    fit_model(rows[::3].double())
    assert not rescore_calls
