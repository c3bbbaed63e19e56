import numpy as np
import pytest
import torch
from scipy import stats
from torch.distributions import kl_divergence

from stm import MultivariateStudentT
from tests.helpers import make_random_parameters, make_structured_model


@pytest.mark.parametrize("df", [0.3, 2.5, 300.0, 1e8])
@pytest.mark.parametrize(("dtype", "tolerance"), [(torch.float64, 1e-6), (torch.float32, 1e-4)])
def test_log_prob_and_entropy_match_scipy(df, dtype, tolerance):
    _, [loc], [scatter] = make_random_parameters(1, 3)
    actual = MultivariateStudentT(df, torch.tensor(loc, dtype=dtype), torch.tensor(scatter, dtype=dtype))
    expected, x = stats.multivariate_t(loc, scatter, df=df), torch.randn(20, 3, dtype=dtype)
    np.testing.assert_allclose(actual.log_prob(x), expected.logpdf(x), rtol=tolerance)
    assert actual.entropy().item() == pytest.approx(expected.entropy(), rel=10 * tolerance)


def test_shapes_broadcast_as_in_torch():
    t = MultivariateStudentT(torch.full((4, 1), 3.0), torch.zeros(5, 2), scale_tril=torch.eye(2))
    assert (t.batch_shape, t.event_shape) == ((4, 5), (2,))
    assert t.log_prob(t.sample((7,))).shape == (7, 4, 5)
    assert t.expand((3, 4, 5)).rsample().shape == (3, 4, 5, 2)
    assert t.log_prob(torch.zeros(2)).shape == (4, 5)
    assert torch.distributions.MixtureSameFamily(
        torch.distributions.Categorical(torch.ones(4, 5)), t
    ).sample().shape == (4, 2)


def test_mean_and_variance_are_finite_only_for_sufficient_df():
    t = MultivariateStudentT(torch.tensor([0.5, 1.5, 10.0]), torch.ones(1), 2 * torch.eye(1))
    torch.testing.assert_close(t.mean[:, 0], torch.tensor([torch.nan, 1, 1]), equal_nan=True)
    torch.testing.assert_close(t.variance[:, 0], torch.tensor([torch.nan, torch.inf, 2.5]), equal_nan=True)


def test_rsample_is_differentiable_in_df():
    df = torch.tensor(10.0, requires_grad=True)
    second_moment = MultivariateStudentT(df, torch.zeros(2), torch.eye(2)).rsample((100_000,)).square().mean()
    second_moment.backward()
    assert (second_moment.item(), df.grad.item()) == pytest.approx((10 / 8, -2 / 64), rel=0.05)


def test_invalid_arguments_raise():
    with pytest.raises(ValueError, match="df"):
        MultivariateStudentT(-1.0, torch.zeros(2), torch.eye(2))
    with pytest.raises(ValueError, match="exactly one"):
        MultivariateStudentT(1.0, torch.zeros(2))


@pytest.mark.parametrize("nu", [None, 6.0])
@pytest.mark.parametrize("structure", ["full", "tied", "low-rank"])
def test_distribution_log_prob_matches_model(structure, nu):
    model = make_structured_model(structure, nu, batch_shape=(2,))
    distribution = model.distribution()
    x = distribution.expand((4, 2)).rsample((3,))
    assert x.shape == (3, 4, 2, 5)
    torch.testing.assert_close(distribution.log_prob(x), model.log_prob(x))


@pytest.mark.parametrize("nu", [None, 12.0])
def test_mixture_rsample_gradients_match_analytic_moments(nu):
    model, quadratic_form = (
        make_structured_model("full", nu, dim=2, spread=0.7),
        torch.tensor([[1.0, 0.8], [0.8, -0.5]]).double(),
    )
    x = model.distribution().rsample((60_000,))
    sampled = ((x @ quadratic_form) * x).sum(1).mean()
    traces = (model.scatter * quadratic_form).sum((1, 2)) * (model.nu / (model.nu - 2) if nu else 1)
    exact = model.weights @ (traces + ((model.means @ quadratic_form) * model.means).sum(1))
    actual, expected = ([y, *torch.autograd.grad(y, list(model.parameters()))] for y in (sampled, exact))
    torch.testing.assert_close(actual, expected, atol=0.025, rtol=0.02)


@pytest.mark.parametrize("nu", [None, 9.0])
def test_closed_form_kl_divergence_matches_monte_carlo(nu):
    p, q = (make_structured_model("full", df, n_components=1, dim=2).distribution() for df in (nu, None))
    x = p.sample((50_000,))
    assert kl_divergence(p, q).item() == pytest.approx(
        (p.log_prob(x) - q.log_prob(x)).mean().item(), rel=0.03
    )
    assert (
        kl_divergence(make_structured_model("full", 1.0, n_components=1, dim=2).distribution(), q)
        == torch.inf
    )
    with pytest.raises(NotImplementedError, match="no closed form"):
        kl_divergence(make_structured_model("full", dim=2).distribution(), q)
