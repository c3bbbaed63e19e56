"""`stm.partial_fit` on streams, and `stm.fit(model, chunk, "online")` on a fitted model."""

import copy
import pickle

import pandas as pd
import pytest
import torch

import stm
from stm.data.reservoir import Reservoir
from tests.helpers import compute_mean_log_prob

CLASS_COUNT, DIM = 4, 3


def make_sorted_rows(row_count, seed=0):
    """Return rows of equally large, separated Gaussian classes, sorted by class, and the true mixture."""
    generator = torch.Generator().manual_seed(0)
    means = 8 * torch.randn(CLASS_COUNT, DIM, generator=generator)
    noise = torch.randn(row_count, DIM, generator=generator.manual_seed(seed + 1))
    scatter = torch.eye(DIM).expand(CLASS_COUNT, -1, -1)
    truth = stm.GaussianMixture.from_parameters(torch.full([CLASS_COUNT], 1 / CLASS_COUNT), means, scatter)
    return means.repeat_interleave(row_count // CLASS_COUNT, 0) + noise, truth


def shuffle_rows(x):
    return x[torch.randperm(len(x), generator=torch.Generator().manual_seed(0))]


def compute_gap(model, truth, x):
    return compute_mean_log_prob(truth, x) - compute_mean_log_prob(model, x)


@pytest.mark.parametrize("family", [stm.GaussianMixture, stm.StudentTMixture])
def test_stream_with_uneven_chunks_reaches_true_likelihood_in_bounded_memory(family):
    (x, truth), model = make_sorted_rows(40_000), family(CLASS_COUNT, DIM)
    for chunk in shuffle_rows(x).tensor_split([1, 1, 9_000, 9_001, 30_000]):
        stm.partial_fit(model, chunk)
    assert compute_gap(model, truth, x) < 0.02
    assert model.fitted_row_count == len(x) and len(model.reservoir.rows) == 3 * 4096


def test_sorted_stream_reaches_true_likelihood():
    (x, truth), model = make_sorted_rows(32_000), stm.GaussianMixture(CLASS_COUNT, DIM)
    for chunk in x.split(4000):
        stm.partial_fit(model, chunk)
    assert compute_gap(model, truth, x) < 0.02


@pytest.mark.parametrize("update", [stm.partial_fit, lambda model, chunk: stm.fit(model, chunk, "online")])
def test_chunk_of_one_class_is_added_to_earlier_fit(update):
    (x, _), model = make_sorted_rows(2000), stm.GaussianMixture(CLASS_COUNT, DIM)
    chunk = make_sorted_rows(2000, seed=1)[0][:500] + 0.5
    stm.fit(model, x, starts=4)
    joint = copy.deepcopy(model)
    stm.fit(joint, torch.cat([x, chunk]))
    update(model, chunk)
    assert model.fitted_row_count == 2500
    torch.testing.assert_close(model.weights, joint.weights, rtol=0, atol=0.005)
    torch.testing.assert_close(model.means, joint.means, rtol=0, atol=0.02)
    torch.testing.assert_close(model.scatter, joint.scatter, rtol=0, atol=0.02)


def test_online_fit_on_same_rows_is_not_anchored_to_earlier_fit():
    (x, truth), model = make_sorted_rows(2000), stm.GaussianMixture(CLASS_COUNT, DIM)
    stm.fit(model, x, starts=4)
    model.means.data += 1
    stm.fit(model, x, "online", max_iter=5)
    assert compute_gap(model, truth, x) < 0.01 and model.fitted_row_count == len(x)


def test_online_fit_with_earlier_rows_resumes_exactly(tmp_path):
    (x, _), model = make_sorted_rows(2000), stm.GaussianMixture(CLASS_COUNT, DIM)
    stm.fit(model, x, starts=1)
    uninterrupted, options = copy.deepcopy(model), {"batch_size": 100, "tol": 0}
    stm.fit(uninterrupted, x[:500], "online", max_iter=20, **options)
    for max_iter in (10, 20):
        stm.fit(model, x[:500], "online", max_iter=max_iter, checkpoint=tmp_path / "run", **options)
    torch.testing.assert_close(model.state_dict(), uninterrupted.state_dict(), rtol=0, atol=0)


def test_stream_continues_in_saved_copies_which_hold_no_rows(tmp_path):
    x, model = shuffle_rows(make_sorted_rows(20_000)[0]), stm.StudentTMixture(CLASS_COUNT, DIM)
    stm.partial_fit(model, x[:16_000])
    stm.save(model, tmp_path / "model")
    assert (tmp_path / "model").stat().st_size < 10_000 and len(pickle.dumps(model)) < 20_000
    copies = [stm.load(tmp_path / "model"), copy.deepcopy(model), stm.StudentTMixture(CLASS_COUNT, DIM)]
    copies[-1].load_state_dict(model.state_dict())
    for instance in (model, *copies):
        stm.partial_fit(instance, x[16_000:])
    for instance in copies:
        torch.testing.assert_close(instance.state_dict(), model.state_dict(), rtol=1e-6, atol=0)


def test_missing_values_are_marginalised_also_after_load(tmp_path):
    x, model = torch.randn(12_000, 2) @ torch.tensor([[1.0, 1.0], [0.0, 0.3]]), stm.GaussianMixture(1, 2)
    x[0, 1] = x[x[:, 0] > 1, 1] = torch.nan  # the observed values of this column have a mean of −0.29
    for chunk in x.tensor_split([1, 9000]):
        stm.partial_fit(model, chunk)
    assert model.means.abs().max() < 0.05
    stm.save(model, tmp_path / "model")
    assert stm.load(tmp_path / "model").expects_missing_values


def test_weighted_chunks_give_weighted_moments():
    x, model = torch.randn(12_000, 2), stm.GaussianMixture(1, 2)
    x[9000:] += 3
    weights = torch.tensor([2.0, 0.0, 5.0]).repeat_interleave(torch.tensor([8500, 500, 3000]))
    for chunk, chunk_weights in zip(x.split(9000), weights.split(9000), strict=True):
        stm.partial_fit(model, chunk, weights=chunk_weights)
    torch.testing.assert_close(model.means[0], weights @ x / weights.sum(), rtol=0, atol=1e-3)
    torch.testing.assert_close(model.scatter[0], x.T.cov(correction=0, aweights=weights), rtol=0, atol=0.01)


def test_columns_of_later_frames_are_selected_by_name():
    frame, model = pd.DataFrame({"a": [0.0, 1, 2], "b": [50.0, 51, 52]}), stm.GaussianMixture(1, 2)
    for chunk in (frame, frame[["b", "a"]]):
        stm.partial_fit(model, chunk)
    assert model.means.round().tolist() == [[1, 51]]


@pytest.mark.parametrize(
    ("model", "chunk", "message"),
    [
        (stm.SingleGaussian(2), torch.zeros(3, 2), "got SingleGaussian"),
        (stm.GaussianMixture(2, 2, batch_shape=[3]), torch.zeros(3, 2), r"batch_shape=\(3,\)"),
        (stm.GaussianMixture(2, 2), torch.zeros(3, 5), r"\(3, 5\)"),
        (stm.GaussianMixture(2, 2), torch.full((3, 2), torch.inf), "infinite"),
    ],
)
def test_invalid_arguments_raise(model, chunk, message):
    with pytest.raises((TypeError, ValueError), match=message):
        stm.partial_fit(model, chunk)


def test_drift_is_detected_in_location_and_scale_only():
    x, is_late = torch.randn(8000, 20), torch.arange(8000)[:, None] >= 7800
    variants = [x, (x > 3).float(), x + 3 * is_late, x * (1 + 9 * is_late)]
    assert [Reservoir(rows, torch.ones(8000)).detect_drift() for rows in variants] == [False] * 2 + [True] * 2
