"""The sparse statistics and the recomputation of inaccurate distances, against dense formulas."""

import pytest
import torch

import stm
from stm.kernels import mahalanobis, sparse
from tests.helpers import make_random_parameters


@pytest.mark.parametrize("nu", [None, 30.0])
@pytest.mark.parametrize(
    ("component_count", "dim", "spread"), [(40, 24, 1.5), (40, 23, 300.0), (12, 100, 1.0)]
)
def test_sparse_statistics_match_the_dense_sums(nu, component_count, dim, spread, monkeypatch):
    family = stm.GaussianMixture if nu is None else stm.StudentTMixture
    model = (
        family.from_parameters(*make_random_parameters(component_count, dim, spread=spread), nu)
        .float()
        .requires_grad_(False)
    )
    mixture, x, weights = model.mixture(), model.sample(7000), torch.randn(7000)
    assert sparse.should_use_sparse_statistics(
        x, mixture.components, mahalanobis.select_distance_kernel(mixture.components, x)
    )
    monkeypatch.setattr(sparse, "MAX_ENTRIES", 2500 * component_count)
    active_sets = []
    screened, rescored = (mixture.compute_statistics(x, weights, active_sets) for _ in range(2))
    assert len(active_sets) == 3

    offsets = x.double() - mixture.means[:, None]
    delta = (offsets * torch.linalg.solve(mixture.scatter, offsets.mT).mT).sum(2)
    scores = mixture.components.bias[:, None] + (
        -delta / 2 if nu is None else -(nu + dim) / 2 * (delta / nu).log1p()
    )
    r, u = scores.softmax(0) * weights, torch.ones_like(delta) if nu is None else (nu + dim) / (nu + delta)
    weighted = offsets * (r * u)[..., None]
    expected = [
        scores.logsumexp(0) @ weights.double(),
        r.sum(1),
        (r * u).sum(1),
        (r * u.log()).sum(1),
        weighted.sum(1),
        weighted.mT @ offsets,
    ]
    for actual in (screened, rescored):
        torch.testing.assert_close(actual.tensors(), expected, atol=0.05, rtol=1e-4)
