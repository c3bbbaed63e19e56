import numpy as np
import pandas as pd
import pytest
import torch
from scipy import special, stats
from sklearn.datasets import make_blobs
from sklearn.metrics import adjusted_rand_score

import stm


def draw_clusters(centres, factors, row_count, seed=0):
    """Return rows `centres[k] + factors[k] @ noise`, and each one's k."""
    random, centres = np.random.default_rng(seed), np.asarray(centres, float)
    labels = np.arange(row_count) % len(centres)
    factors = np.broadcast_to(factors, (*centres.shape, centres.shape[1]))
    noise = random.normal(size=(row_count, centres.shape[1], 1))
    return centres[labels] + (factors[labels] @ noise)[..., 0], labels


CENTRES = 12 * np.eye(3, 4)
DENSE_FACTORS = np.eye(4) + 0.5 * np.random.default_rng(1).normal(size=(3, 4, 4))
FACTORS = {
    "full": DENSE_FACTORS,
    "tied": DENSE_FACTORS[0],
    "diag": np.eye(4) * np.array([[1, 0.3, 2, 1], [0.3, 2, 1, 1], [2, 1, 0.3, 0.3]])[:, None],
    "spherical": np.eye(4) * np.array([0.4, 1, 2])[:, None, None],
}


@pytest.mark.parametrize("structure", FACTORS)
def test_selects_the_true_count_and_structure(structure):
    x, labels = draw_clusters(CENTRES, FACTORS[structure], 450)
    model = stm.select_mixture(x).model
    assert (model.n_components, model.structure) == (3, structure)
    assert adjusted_rand_score(labels, model.predict(x)) > 0.98


@pytest.mark.parametrize("count", [1, 7, 16])
def test_finds_any_count_on_a_grid(count):
    x, labels = draw_clusters([divmod(k, 4) for k in range(count)], 0.1 * np.eye(2), 40 * count + 60)
    model = stm.select_mixture(x).model
    assert model.n_components == count and adjusted_rand_score(labels, model.predict(x)) > 0.99


@pytest.mark.parametrize("criterion", ["icl", "bic", "aic"])
def test_criterion_matches_scipy(criterion):
    x, _ = draw_clusters([[0, 0], [3, 0]], np.eye(2), 200)
    selection = stm.select_mixture(x, 2, ["full", "tied"], family="gaussian", criterion=criterion)
    best, other = selection.candidates
    components = zip(best.mixture.log_weights, best.mixture.means, best.mixture.scatter, strict=True)
    log_joint = np.array([float(w) + stats.multivariate_normal(m, s).logpdf(x) for w, m, s in components])
    entropy = stats.entropy(special.softmax(log_joint, 0)).sum()
    penalty = {"aic": 2 * 8, "bic": np.log(200) * 8, "icl": np.log(200) * 8 + 2 * entropy}[criterion]
    assert (best.structure, best.n_parameters, other.n_parameters) == ("tied", 8, 11)
    assert best.criterion == pytest.approx(penalty - 2 * special.logsumexp(log_joint, 0).sum(), abs=0.1)
    assert best.criterion < other.criterion


def test_icl_merges_overlapping_components_and_bic_does_not():
    x, _ = draw_clusters([[0, 0], [0, 0]], np.eye(2) * np.array([1, 3])[:, None, None], 1000)
    counts = [
        stm.select_mixture(x, range(1, 4), family="gaussian", criterion=criterion).model.n_components
        for criterion in ("icl", "bic")
    ]
    assert counts == [1, 2]


def test_levels_of_a_rounded_column_are_no_clusters():
    x, _ = draw_clusters([[0, 0]], np.eye(2), 600)
    x[:, 1] = x[:, 1] > 0
    assert stm.select_mixture(x, criterion="bic").model.n_components == 1


def test_constant_columns_do_not_add_components():
    x, _ = make_blobs(600, 3, centers=4, random_state=1)
    assert stm.select_mixture(np.c_[x, np.zeros((600, 5))]).model.n_components == 4


def test_data_frame_with_missing_cells_and_timestamps():
    x, labels = draw_clusters(CENTRES, np.eye(4), 240)
    x[np.random.default_rng(0).random(x.shape) < 0.1] = np.nan
    frame = pd.DataFrame(x + [0, 0, 0, 1.7e9], columns=list("abcd"))
    model = stm.select_mixture(frame, range(2, 5)).model
    assert model.n_components == 3 and model.column_names == tuple("abcd")
    assert adjusted_rand_score(labels, model.predict(frame)) > 0.95


def test_criterion_counts_all_rows_and_their_weights():
    x, labels = draw_clusters([[0], [9]], np.eye(1), 5000)
    weights = np.where(labels == 1, 3, 1)
    selection = stm.select_mixture(x, [1, 2], criterion="bic", weights=weights)
    assert selection.model.weights.tolist() == pytest.approx([0.75, 0.25], abs=1e-3)
    assert selection.candidates[0].criterion == pytest.approx(
        selection.model.bic(x.repeat(weights, 0)), abs=2
    )


def test_is_repeatable_and_leaves_the_global_generator_unchanged():
    x, state = draw_clusters(CENTRES, np.eye(4), 60)[0], torch.get_rng_state()
    first, second = (stm.select_mixture(x, 3, "diag") for _ in range(2))
    assert first.candidates == second.candidates and torch.equal(state, torch.get_rng_state())
    first.model.log_prob(x).sum().backward()
    assert first.model.means.grad.isfinite().all()


@pytest.mark.parametrize(
    "options, message",
    [
        ({"n_components": 11}, "n_components"),
        ({"n_components": [0, 1]}, "n_components"),
        ({"n_components": []}, "n_components"),
        ({"structure": "dense"}, "structure"),
        ({"structure": []}, "structure"),
        ({"family": "t"}, "family"),
        ({"criterion": "mdl"}, "criterion"),
        ({"data": np.zeros(10)}, "shape"),
    ],
)
def test_invalid_argument_is_named(options, message):
    with pytest.raises(ValueError, match=message):
        stm.select_mixture(**{"data": np.eye(10)} | options)
