"""Fits of a batch of mixtures, compared with individual fits."""

import pytest
import torch

import stm
from stm.mixtures.scatter import STRUCTURES
from tests.helpers import compute_mean_log_prob


def make_clustered_rows(*batch_shape):
    centres = torch.tensor([[0.0, 0, 0], [9, 0, 9]])[torch.arange(80) % 2].view(
        80, *[1] * len(batch_shape), 3
    )
    return (torch.randn(80, *batch_shape, 3) + centres) * torch.randn(*batch_shape, 1).mul(3).exp()


@pytest.mark.parametrize("structure", STRUCTURES)
@pytest.mark.parametrize("family", [stm.GaussianMixture, stm.StudentTMixture])
def test_batch_members_match_individual_fits(family, structure):
    x, batched_model = make_clustered_rows(2, 3), family(2, 3, structure=structure, batch_shape=(2, 3))
    result = stm.fit(batched_model, x, starts=2)
    assert result.converged
    assert result.log_likelihood == pytest.approx(compute_mean_log_prob(batched_model, x), abs=1e-4)
    for i, j in [(0, 1), (1, 2)]:
        single_result = stm.fit(family(2, 3, structure=structure), x[:, i, j], starts=2)
        assert batched_model(x)[:, i, j].mean().item() == pytest.approx(
            single_result.log_likelihood, abs=0.02
        )


def test_zero_weight_rows_are_ignored():
    x, weights, model = make_clustered_rows(2), torch.ones(80, 2), stm.GaussianMixture(1, 3, batch_shape=(2,))
    x[30:, 0], weights[30:, 0] = torch.nan, 0
    stm.fit(model, x, weights=weights)
    torch.testing.assert_close(model.means[:, 0].data, torch.stack([x[:30, 0].mean(0), x[:, 1].mean(0)]))


def test_batched_model_trains_in_custom_loop():
    x, (custom_loop_model, fitted_model) = (
        make_clustered_rows(4),
        (stm.GaussianMixture(2, 3, batch_shape=(4,)) for _ in range(2)),
    )
    stm.initialise(custom_loop_model, x)
    custom_loop_model.scatter_root.data.mul_(3)
    optimizer = stm.optim.ISPRING(custom_loop_model.blocks(), len(x))
    for _ in range(20):
        optimizer.step(lambda rows: -custom_loop_model(x[rows]).mean())
    assert compute_mean_log_prob(custom_loop_model, x) == pytest.approx(
        stm.fit(fitted_model, x).log_likelihood, abs=0.01
    )


@pytest.mark.parametrize(
    ("data", "options", "message"),
    [
        (torch.zeros(4, 9, 3), {}, r"shape \(n, 4, 3\)"),
        (torch.zeros(1, 4, 3), {}, "fewer rows"),
        (torch.full((9, 4, 3), torch.nan), {}, "missing"),
        (torch.zeros(9, 4, 3), {"weights": torch.ones(9)}, "9 × 4 rows"),
        (torch.zeros(9, 4, 3), {"method": "ispring"}, "takes the method"),
    ],
)
def test_invalid_input_raises_descriptive_error(data, options, message):
    with pytest.raises(ValueError, match=message):
        stm.fit(stm.GaussianMixture(2, 3, batch_shape=(4,)), data, **options)
