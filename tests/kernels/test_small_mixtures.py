"""The E-step of a batch of small mixtures, against the dense float64 formula for each member."""

import pytest
import torch

from stm import kernels
from tests.kernels import reference
from tests.kernels.reference import make_random_mixture, sample_normal


@pytest.mark.parametrize(
    ("dim", "student", "row_batch"),
    [(1, False, (1, 1)), (5, True, (2, 1)), (17, False, (2, 2)), (32, True, (1, 1))],
)
def test_each_member_matches_the_reference(fused, monkeypatch, dim, student, row_batch):
    # Each program then processes several tiles.
    monkeypatch.setattr("stm.kernels.fused.small_mixtures._MAX_SPLITS", 2)
    members = [make_random_mixture(2, dim, student) for _ in range(4)]
    batch = members[0].map(lambda *tensors: torch.stack(tensors).unflatten(0, (2, 2)), *members[1:])
    x, weights = sample_normal(*row_batch, 131, dim), sample_normal(*row_batch, 131).abs()
    actual = kernels.compute_em_statistics(x, batch.components, weights).map(lambda t: t.flatten(0, 1))
    x, weights = x.expand(2, 2, -1, -1).flatten(0, 1), weights.expand(2, 2, -1).flatten(0, 1)
    for index, member in enumerate(members):
        expected = reference.compute_statistics(x[index], member, weights[index])
        for values, expected_values in zip(actual.tensors(), expected.tensors(), strict=True):
            torch.testing.assert_close(values[index], expected_values, rtol=1e-4, atol=1e-3)


@pytest.mark.parametrize("student", [False, True])
def test_far_means_outliers_and_strided_rows_lose_no_accuracy(fused, student):
    mixture = make_random_mixture(3, 4, student)
    mixture = type(mixture)(mixture.log_weights, mixture.means + 1e4, mixture.structure, mixture.family)
    x = (sample_normal(4, 70) + 1e4).T
    x[3] += 1e3
    actual = kernels.compute_em_statistics(x, mixture.components, None)
    expected = reference.compute_statistics(x, mixture)
    torch.testing.assert_close(actual.tensors(), expected.tensors(), rtol=1e-4, atol=1e-3)
