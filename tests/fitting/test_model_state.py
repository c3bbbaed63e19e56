"""What a model and its checkpoint retain of the data: scale, column names, a checksum, and being fitted."""

import numpy as np
import pandas as pd
import pytest
import torch
from sklearn.metrics import adjusted_rand_score

import stm
from stm.data.checksums import compute_row_checksum
from tests.helpers import load_photo

CLASSES = np.arange(300) % 3
ROWS = np.random.default_rng(0).normal(size=(300, 3)) + 8 * np.eye(3)[CLASSES]
FRAME = pd.DataFrame(ROWS, columns=["mass", "length", "age"])


def fit_model(data, structure="full", **options):
    model = stm.StudentTMixture(3, 3, structure=structure)
    return model, stm.fit(model, data, starts=1, max_iter=3, tol=0, **options).log_likelihood


@pytest.mark.parametrize(
    ("scales", "dtype", "structure"),
    [
        ([1e-22] * 3, np.float64, "full"),
        ([1e22] * 3, np.float64, "low-rank"),
        ([1e100, 1, 1e-100], np.float64, "full"),
        ([1, 1e-22, 1], np.float32, "diag"),
        ([1e18] * 3, np.float32, "diag"),
    ],
)
def test_fit_is_equivariant_to_extreme_scales(scales, dtype, structure):
    x = (ROWS * scales).astype(dtype)
    model, log_likelihood = fit_model(x, structure)
    assert adjusted_rand_score(CLASSES, model.predict(x)) == 1
    reference, expected = fit_model(ROWS, structure)
    assert log_likelihood + np.log(scales).sum() == pytest.approx(expected, abs=0.01)
    assert reference.dtype == torch.float32


@pytest.mark.parametrize("scale", [1e-170, 1e170])
def test_variance_outside_float64_raises(scale):
    with pytest.raises(ValueError, match="column 1 has values of about .* rescale it"):
        fit_model(ROWS * [1, scale, 1])


def test_checkpoint_rejects_any_change_of_rows_or_weights(tmp_path):
    weights, corrected = 1.0 + np.arange(300) % 2, ROWS.copy()
    corrected[123, 1] += 1e-3
    swapped_weights = weights[[1, 0, *range(2, 300)]]
    _, expected = fit_model(ROWS, weights=weights, checkpoint=tmp_path / "run")
    for x, changed_weights in [
        (ROWS[:, ::-1], weights),
        (-ROWS, weights),
        (corrected, weights),
        (ROWS, swapped_weights),
    ]:
        with pytest.raises(ValueError, match="dataset checksum"):
            fit_model(x, weights=changed_weights, checkpoint=tmp_path / "run")
    assert fit_model(FRAME, weights=weights, checkpoint=tmp_path / "run")[1] == pytest.approx(expected)


def test_row_checksum_is_independent_of_dtype_and_shards():
    x = torch.tensor(ROWS).bfloat16()
    shard_sum = compute_row_checksum(x[:70]) + compute_row_checksum(x[70:], 70)
    assert shard_sum % 2**48 == compute_row_checksum(np.asfortranarray(x.double().numpy()))


def test_image_checkpoints_reject_one_changed_pixel(tmp_path):
    image, model = load_photo(40), stm.JointModel(2, 2)
    changed = image.clone()
    changed[..., 0, 0] += 1e-3
    for run in (stm.fit, stm.tune):
        run(model, image, max_iter=1, checkpoint=tmp_path / run.__name__)
        with pytest.raises(ValueError, match="dataset checksum"):
            run(model, changed, max_iter=1, checkpoint=tmp_path / run.__name__)


def test_frames_are_matched_by_name_after_save_and_load(tmp_path):
    stm.save(fit_model(FRAME)[0], tmp_path / "model")
    model, reordered = stm.load(tmp_path / "model"), FRAME[["age", "mass", "length"]].assign(note="text")
    expected = model.log_prob(ROWS)
    assert torch.equal(model.log_prob(reordered), expected)
    assert torch.equal(model.log_prob(pd.DataFrame(ROWS)), expected)
    torch.testing.assert_close(model.log_prob(reordered.iloc[0]), expected[0])
    with pytest.raises(ValueError, match="one column named 'age', but the data has 0"):
        model.predict(FRAME.rename(columns={"age": "years"}))


def test_refit_validation_and_chunks_are_matched_by_name():
    reordered = FRAME.iloc[:, ::-1]
    expected, _ = fit_model(ROWS, validation=ROWS)
    actual, _ = fit_model(iter([FRAME[:100], reordered[100:]]), validation=reordered)
    stm.fit(expected, ROWS, max_iter=1)
    stm.fit(actual, reordered, max_iter=1)
    torch.testing.assert_close(actual.means, expected.means)
    stm.initialise(actual, reordered, starts=1)
    assert actual.column_names == ("age", "length", "mass")


def test_marginal_and_condition_accept_names():
    model, _ = fit_model(FRAME)
    assert torch.equal(model.marginal(["age", "mass"])(FRAME), model.marginal([2, 0])(ROWS[:, [2, 0]]))
    conditional = model.condition(["age", "mass"], FRAME[:4])
    assert conditional.column_names == ("length",)
    assert torch.equal(conditional.means, model.condition([2, 0], ROWS[:4, [2, 0]]).means)
    with pytest.raises(ValueError, match="named 'height'"):
        model.marginal(["height"])
    with pytest.raises(ValueError, match="no column names"):
        stm.GaussianMixture(1, 3).marginal(["mass"])


def test_unfitted_model_raises():
    model = stm.StudentTMixture(2, 3, structure="low-rank").double()
    for method in (model.predict, model.aic, model.bic, model.compute_p_values, stm.ICA(3).bic):
        with pytest.raises(ValueError, match="is not fitted"):
            method(torch.tensor(ROWS))


def test_model_trained_by_an_optimizer_or_assigned_predicts():
    x, trained, assigned = (
        torch.tensor(ROWS),
        stm.GaussianMixture(1, 3, structure="diag"),
        stm.GaussianMixture(3, 3),
    )
    (-trained(x).mean()).backward()
    torch.optim.SGD(trained.parameters(), lr=1e-5).step()
    assert trained.bic(x) == pytest.approx(6 * np.log(300) - 2 * trained(x).sum().item())
    assigned.means.data.copy_(8 * torch.eye(3))
    assert assigned.predict(x).tolist() == CLASSES.tolist()
