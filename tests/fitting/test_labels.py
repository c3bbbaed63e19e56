"""Fits of rows with labels."""

import numpy as np
import pytest
import torch
from scipy import special

import stm
from tests.helpers import compute_scipy_log_joint, get_dense_parameters


def make_grid_clusters(row_count=200):
    """Return four clusters, and labels that follow the axis along which they are closer."""
    corners = torch.randint(2, (row_count, 2))
    return (corners * torch.tensor([30.0, 7.0]) + torch.randn(row_count, 2)).double(), corners


@pytest.mark.parametrize("structure", ["full", "tied", "diag"])
def test_fully_labelled_fit_gives_the_class_moments(structure):
    x, corners = make_grid_clusters()
    model, labels = stm.GaussianMixture(2, 2, structure=structure).double(), corners[:, 1]
    stm.fit(model, x, labels=labels, shrinkage=0, floor=0)
    means = torch.stack([x[labels == k].mean(0) for k in range(2)])
    variances = torch.stack([x[labels == k].var(0, correction=0) for k in range(2)])
    if structure == "tied":
        variances = (x - means[labels]).square().mean(0).expand(2, 2)
    torch.testing.assert_close((model.means, model.variances), (means, variances), rtol=1e-3, atol=0)


@pytest.mark.parametrize("order", [(0, 1, 2, 3), (2, 0, 3, 1)])
def test_one_label_numbers_each_cluster_and_the_last_needs_none(order):
    x, corners = make_grid_clusters()
    expected, labels = torch.tensor(order)[corners @ torch.tensor([2, 1])], torch.full((200,), -1)
    for label in range(3):
        labels[(expected == label).nonzero()[0]] = label
    stm.fit(model := stm.GaussianMixture(4, 2), x, labels=labels, starts=4)
    assert model.predict(x).equal(expected)


def test_labels_overrule_the_clusters_and_count_in_the_likelihood():
    x, corners = make_grid_clusters()
    labels, model = corners[:, 1].where(torch.arange(200) < 100, -1), stm.GaussianMixture(2, 2).double()
    result = stm.fit(model, x, labels=labels.numpy(), starts=1)
    assert model.predict(x).equal(corners[:, 1])
    scores = compute_scipy_log_joint(x.numpy(), *get_dense_parameters(model))
    expected = np.where(labels < 0, special.logsumexp(scores, 1), scores[range(200), labels])
    assert result.log_likelihood == pytest.approx(expected.mean())


def test_checkpoint_of_other_labels_is_refused(tmp_path):
    (x, corners), options = make_grid_clusters(), {"checkpoint": tmp_path / "run", "max_iter": 1}
    stm.fit(stm.GaussianMixture(2, 2), x, labels=corners[:, 0], **options)
    with pytest.raises(ValueError, match="different dataset checksum"):
        stm.fit(stm.GaussianMixture(2, 2), x, labels=corners[:, 1], **options)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"labels": [0, 1, 2]}, "from 0 to 1, or -1 for an unlabelled row, got 2"),
        ({"labels": [0, 1, 0.5]}, "got 0.5"),
        ({"labels": ["a", "b", "a"]}, "MixtureClassifier"),
        ({"labels": [0, 1]}, "one label for each of 3 rows"),
        ({"labels": [0, 1, 0], "method": "ispring"}, "got 'ispring'"),
    ],
)
def test_invalid_labels_raise(options, message):
    with pytest.raises((TypeError, ValueError), match=message):
        stm.fit(stm.GaussianMixture(2, 1), torch.randn(3, 1), **options)
