"""The kernels for a mixture's parameters, and the blocked moments, against SciPy and dense formulas."""

import numpy as np
import pytest
import torch
from scipy.special import digamma

from stm.kernels import parameters
from stm.kernels.calls import get_placeholder
from stm.kernels.labelled import compute_blocked_moments
from stm.numerics.families import NU_RANGE, StudentT
from tests.kernels.reference import DEVICE, sample_normal


@pytest.mark.parametrize("dim", [1, 5, 16, 63, 100])
def test_factors_and_inverses_match_numpy(fused, dim):
    roots = sample_normal(2, 1, dim, dim + 1).double() * torch.logspace(-3, 3, dim, device=DEVICE)[:, None]
    matrices = roots @ roots.mT
    factors, inverses = parameters.FACTORISE(get_placeholder(DEVICE), matrices)
    expected = np.linalg.cholesky(matrices.cpu().numpy())
    np.testing.assert_allclose(factors.cpu(), expected, rtol=1e-5)
    np.testing.assert_allclose(
        (inverses @ factors).cpu(), np.broadcast_to(np.eye(dim), expected.shape), atol=1e-9
    )


def test_an_indefinite_matrix_is_replaced_by_its_diagonal(fused):
    matrices = torch.tensor([[[4.0, 7], [7, 9]], [[4, 2], [2, 2]]], dtype=torch.float64, device=DEVICE)
    factors, inverses = parameters.FACTORISE(get_placeholder(DEVICE), matrices)
    assert factors.tolist() == [[[2, 0], [0, 3]], [[2, 0], [1, 1]]]
    torch.testing.assert_close(inverses, factors.inverse())


@pytest.mark.parametrize("accelerated", [False, True])
@pytest.mark.parametrize("dim", [1, 63])
def test_nu_solves_its_equation(fused, dim, accelerated):
    expected, old = np.geomspace(0.2, 300, 40), np.full(40, 5.0)
    upper = ((expected if accelerated else old) + dim) / 2
    tail_statistic = digamma(upper) - np.log(upper) - digamma(expected / 2) + np.log(expected / 2)
    family = StudentT(torch.tensor(old, device=DEVICE))
    tail_statistic = torch.tensor(tail_statistic, device=DEVICE)
    actual = parameters.FIT_FAMILY(get_placeholder(DEVICE), family, tail_statistic, dim, accelerated)
    np.testing.assert_allclose(actual.nu.cpu(), expected, rtol=1e-8)


def test_nu_stays_in_its_range(fused):
    tail_statistic = torch.tensor([1e9, 0.0, -1.0], dtype=torch.float64, device=DEVICE)
    actual = parameters.FIT_FAMILY(
        get_placeholder(DEVICE), StudentT(torch.full_like(tail_statistic, 5)), tail_statistic, 3, True
    )
    assert actual.nu.tolist() == [NU_RANGE[0], NU_RANGE[1], NU_RANGE[1]]


@pytest.mark.parametrize("sizes", [(0, 128, 1, 300, 0), (129, 0, 0, 256, 7)])
def test_blocked_moments_match_the_dense_formula(sizes):
    labels = torch.arange(5).repeat_interleave(torch.tensor(sizes))[torch.randperm(sum(sizes))].to(DEVICE)
    x, means, weights = sample_normal(len(labels), 3), sample_normal(5, 3), sample_normal(len(labels)).abs()
    offsets = (x - means[:, None]).double()
    responsibilities = torch.nn.functional.one_hot(labels, 5).T * weights.double()
    expected = torch.einsum("kn,kni,knj->kij", responsibilities, offsets, offsets)
    torch.testing.assert_close(
        compute_blocked_moments(x, means, labels, weights), expected, rtol=1e-4, atol=1e-3
    )
