"""Default fits give the right density on degenerate columns, narrow axes and overlapping clusters."""

import numpy as np
import pytest
import torch
from scipy import optimize, stats
from sklearn import datasets

import stm

ROW_COUNT = 1500
EXTRA_COLUMNS = {
    "constant": lambda x, rng: np.zeros((len(x), 12)),
    "dependent": lambda x, rng: x @ rng.normal(size=(4, 6)),
    "indicator": lambda x, rng: rng.random((len(x), 3)) < 0.02,
    "sparse": lambda x, rng: (rng.random((len(x), 6)) < 0.005) * rng.normal(5, 1, (len(x), 6)),
}


def fit_with_extra_columns(kind, nu, method="auto", structure="full", **options):
    """Return a Student-t fitted to 4 columns of scatter I and `nu` degrees of freedom, and more of `kind`."""
    rng = np.random.default_rng(0)
    x = stats.multivariate_t(np.zeros(4), df=nu).rvs(ROW_COUNT, rng)
    x = np.hstack([x, EXTRA_COLUMNS[kind](x, rng)])
    model = stm.StudentTMixture(1, x.shape[1], structure=structure)
    stm.fit(model, x, method, **options)
    return model


def compute_half_width(model):
    """Return the half-width of the central 95% interval of column 0."""
    return stats.t(model.nu.item()).ppf(0.975) * model.variances[0, 0].sqrt().item()


@pytest.mark.parametrize("kind", EXTRA_COLUMNS)
def test_degenerate_columns_keep_gaussian_width(kind):
    assert compute_half_width(fit_with_extra_columns(kind, np.inf)) == pytest.approx(1.96, rel=0.07)


@pytest.mark.parametrize(
    ("method", "structure"),
    [("mmf", "tied"), ("em", "diag"), ("mmf", "low-rank"), ("online", "full"), ("ipalm", "full")],
)
def test_constant_columns_keep_heavy_tails(method, structure):
    model = fit_with_extra_columns("constant", 3.0, method, structure, batch_size=500, max_iter=60)
    assert model.nu.item() == pytest.approx(3, rel=0.15)
    assert compute_half_width(model) == pytest.approx(stats.t(3).ppf(0.975), rel=0.1)


def test_samples_of_digits_have_the_spread_of_the_data():
    x, model = torch.tensor(datasets.load_digits().data[:600]), stm.StudentTMixture(3, 64)
    stm.fit(model, x, starts=1, max_iter=10)
    actual, expected = ((rows - x.mean(0)).square().mean().sqrt() for rows in (model.sample(5000), x))
    assert actual.item() == pytest.approx(expected.item(), rel=0.15)


@pytest.mark.parametrize(
    ("family", "structure", "method", "dim", "row_count", "is_rotated"),
    [
        (stm.GaussianMixture, "full", "auto", 2, 300, False),
        (stm.StudentTMixture, "full", "auto", 20, 300, True),
        (stm.GaussianMixture, "full", "ipalm", 2, 40, True),
        (stm.StudentTMixture, "diag", "auto", 6, 300, False),
        (stm.GaussianMixture, "low-rank", "auto", 6, 300, False),
    ],
)
def test_regularisation_keeps_narrow_axis(family, structure, method, dim, row_count, is_rotated):
    rng, deviations = np.random.default_rng(0), np.ones((2, 1, dim))
    deviations[:, 0, :2] = [10, 0.1], [0.1, 10]
    clusters = rng.normal(size=(2, row_count, dim)) * deviations + [[[0]], [[200]]]
    axes = stats.ortho_group.rvs(dim, random_state=rng) if is_rotated else np.eye(dim)
    model = family(2, dim, structure=structure)
    stm.fit(model, clusters.reshape(-1, dim) @ axes, method, starts=2)
    scatter = model.scatter[model.means.norm(dim=1).argmin()].detach().double().numpy()
    assert np.sqrt(axes[1] @ scatter @ axes[1]) == pytest.approx(clusters[0, :, 1].std(), rel=0.2)


@pytest.mark.parametrize("batch_shape", [(), (1,)])
def test_overlapping_gaussians_reach_maximum_likelihood(batch_shape):
    x = np.random.default_rng(1).normal(size=8000) + 2 * (np.arange(8000) % 4 == 0)

    def compute_loss(parameters):
        weight, *moments = parameters
        density = weight * stats.norm.pdf(x, *moments[:2]) + (1 - weight) * stats.norm.pdf(x, *moments[2:])
        return -np.log(density).sum()

    expected = optimize.minimize(
        compute_loss, [0.75, 0, 1, 2, 1], bounds=[(0.1, 0.9), *[(-1, 3), (0.5, 2)] * 2]
    )
    model = stm.GaussianMixture(2, 1, batch_shape=batch_shape)
    result = stm.fit(model, x.reshape(-1, *batch_shape, 1), starts=1)
    assert result.converged and result.log_likelihood * len(x) > -expected.fun - 0.2
    assert model.weights.max().item() == pytest.approx(expected.x[0], abs=0.025)
