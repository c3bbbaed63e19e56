"""Default starts find clusters that k-means misses, and do not depend on rounding."""

import numpy as np
import pytest
import torch
from scipy import special
from scipy.spatial import distance
from sklearn import datasets
from sklearn.metrics import adjusted_rand_score

import stm

parametrize_family = pytest.mark.parametrize("family", [stm.GaussianMixture, stm.StudentTMixture])


def compute_initial_rand_index(family, x, classes, seed=0):
    model = family(classes.max() + 1, x.shape[1])
    stm.initialise(model, x, seed=seed)
    return adjusted_rand_score(classes, model.predict(x))


@pytest.mark.parametrize(
    ("family", "dim", "sizes"),
    [(stm.GaussianMixture, 1, [20_000, 100, 100]), (stm.StudentTMixture, 6, [3000, 15, 15])],
)
def test_start_finds_small_distant_clusters(family, dim, sizes):
    classes = np.repeat([0, 1, 2], sizes)
    x = np.random.default_rng(0).normal(size=(len(classes), dim))
    x[:, 0] += 30 * classes
    assert compute_initial_rand_index(family, x, classes) > 0.99


def test_fit_reaches_generating_likelihood_with_many_overlapping_clusters():
    rng = np.random.default_rng(0)
    means = 0.3 * rng.normal(size=(32, 128))
    x = means[rng.integers(32, size=22_000)] + rng.normal(size=(22_000, 128))
    model, held_out = stm.GaussianMixture(32, 128, structure="spherical"), x[17_000:]
    stm.fit(model, x[:17_000], starts=1, max_iter=2)
    expected = special.logsumexp(-distance.cdist(held_out, means, "sqeuclidean") / 2, axis=1) - np.log(32)
    # Sampling error in the means accounts for 0.12 nats.
    assert model.log_prob(held_out).mean().item() > expected.mean() - 64 * np.log(2 * np.pi) - 0.2


def test_start_does_not_depend_on_rounding():
    x = datasets.load_iris().data
    models = [stm.GaussianMixture(3, 4) for _ in range(4)]
    for index, model in enumerate(models):
        stm.initialise(model, x * (1 + 1e-7 * index) + index)
        assert torch.equal(model.predict(x + index), models[0].predict(x))


@parametrize_family
@pytest.mark.parametrize(("dim", "cluster_count"), [(2, 5), (6, 3)])
def test_start_separates_long_parallel_clusters(family, dim, cluster_count):
    classes = np.arange(600) % cluster_count
    x = np.random.default_rng(0).normal(size=(600, dim))
    length, width = 30 * x[:, 0], x[:, 1] + 6 * classes
    x[:, 0], x[:, 1] = length + width, length - width
    assert compute_initial_rand_index(family, x, classes) > 0.97
