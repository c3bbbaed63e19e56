"""Mixtures whose parameters are a network's outputs: `MixtureHead` and `from_parameters`."""

import copy

import numpy as np
import pytest
import torch
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator
from torch.distributions import Categorical, MixtureSameFamily, MultivariateNormal
from torch.testing import assert_close

import stm
from tests.helpers import compute_scipy_log_prob, make_random_model, make_random_parameters
from tests.optim.test_examples import load_example

parametrize_heads = pytest.mark.parametrize(
    ("family", "structure"), [(f, s) for f in ("student-t", "gaussian") for s in ("full", "diag")]
)


def make_random_head(family, structure):
    head = stm.MixtureHead(4, 3, 2, family=family, structure=structure, dtype=torch.float64)
    torch.nn.init.normal_(head.linear.weight, std=0.3)
    return head


@parametrize_heads
def test_head_log_prob_matches_scipy(family, structure):
    features, y = torch.randn(2, 5, 4).double(), torch.randn(7, 2, 5, 2).double()
    distribution = make_random_head(family, structure).requires_grad_(False)(features)
    assert (distribution.batch_shape, distribution.event_shape) == ((2, 5), (2,))
    components = distribution.component_distribution
    scatter = components.scale_tril @ components.scale_tril.mT
    assert scatter[..., 0, 1].any() == (structure == "full")
    parameters = [distribution.mixture_distribution.probs, components.loc, scatter]
    parameters += [components.df] if family == "student-t" else []
    expected = compute_scipy_log_prob(y[:, 1, 3].numpy(), *(t[1, 3].numpy() for t in parameters))
    np.testing.assert_allclose(distribution.log_prob(y)[:, 1, 3], expected)
    assert_close(distribution.expand((7, 2, 5)).log_prob(y), distribution.log_prob(y))


@parametrize_heads
def test_head_samples_have_its_moments(family, structure):
    head = make_random_head(family, structure)
    distribution = head(0.5 * torch.randn(4).double())
    for samples in (distribution.sample((10_000,)), distribution.rsample((10_000,))):
        assert_close(samples.mean(0), distribution.mean, atol=0.07, rtol=0)
        assert_close(samples.var(0), distribution.variance, atol=0, rtol=0.25)
    assert torch.autograd.grad(samples.square().mean(), head.linear.bias)[0].isfinite().all()


@parametrize_heads
def test_new_head_is_finite_and_unrounded_under_autocast(family, structure):
    head = stm.MixtureHead(32, 3, 24, family=family, structure=structure)
    features, y = (100 * torch.randn(8, 32)).bfloat16(), 100 * torch.randn(8, 24)
    with torch.autocast("cpu"):
        actual = head(features).log_prob(y)
    assert torch.equal(actual, head(features.float()).log_prob(y))
    assert all(g.isfinite().all() for g in torch.autograd.grad(actual.sum(), list(head.parameters())))


def test_head_rejects_invalid_arguments():
    for options in ({"family": "cauchy"}, {"structure": "tied"}, {"nu": 0}, {"nu": 3, "family": "gaussian"}):
        with pytest.raises(ValueError, match=f"^{next(iter(options))} must"):
            stm.MixtureHead(4, 3, 1, **options)
    head = stm.MixtureHead(4, 3, 1, structure="diag", nu=1.0)
    with pytest.raises(ValueError, match=r"in_features=4, got shape \(6, 5\)"):
        head(torch.randn(6, 5))
    with pytest.raises(ValueError, match=r"rows of 1 numbers, got shape \(6,\)"):
        head(torch.randn(6, 4)).log_prob(torch.randn(6))
    assert (head(torch.randn(4)).component_distribution.df == 1).all()


def test_mixture_density_network_example_separates_modes_and_logs(tmp_path):
    metrics = load_example("mixture_density_network").train_model(250, "student-t", tmp_path)
    assert metrics["distance/sample"] < 0.8 * metrics["distance/mean"]
    assert len(EventAccumulator(str(tmp_path)).Reload().Scalars("log_likelihood")) == 5


def test_from_parameters_passes_gradients_to_batched_arguments():
    inputs = [torch.randn(shape).double().requires_grad_() for shape in ([4, 3], [4, 3, 2], [4, 3, 2, 5])]
    logits, means, roots = inputs
    x, scatter = torch.randn(4, 2).double(), roots @ roots.mT
    model = stm.GaussianMixture.from_parameters(logits.softmax(-1), means, scatter)
    reference = MixtureSameFamily(Categorical(logits=logits), MultivariateNormal(means, scatter))
    expected = torch.autograd.grad(reference.log_prob(x).sum(), inputs, retain_graph=True)
    for _ in range(2):  # the second call uses the cached factorisation
        assert_close(torch.autograd.grad(model.log_prob(x).sum(), inputs, retain_graph=True), expected)
    assert torch.autograd.grad(model.means.sum(), means)[0].eq(1).all()


def test_from_parameters_has_finite_gradients_at_zero_weight():
    weights, nu = torch.tensor([0.0, 1.0], requires_grad=True), torch.tensor(4.0, requires_grad=True)
    model = stm.StudentTMixture.from_parameters(weights, *make_random_parameters(2, 3)[1:], nu)
    model.log_prob(torch.randn(5, 3)).sum().backward()
    assert weights.grad.isfinite().all() and nu.grad != 0


def test_model_from_differentiable_parameters_can_be_copied_and_trained():
    source, x = make_random_model(2, 3), torch.randn(50, 3).double()
    model = stm.GaussianMixture.from_parameters(source.weights, source.means, source.scatter)
    initial, optimizer = copy.deepcopy(model), torch.optim.Adam(model.parameters(), 0.01)
    for _ in range(3):
        optimizer.zero_grad()
        (-model.log_prob(x).mean()).backward()
        optimizer.step()
    assert model.log_prob(x).mean() > initial.log_prob(x).mean()


def test_condition_passes_gradients_to_values():
    model, x = make_random_model(2, 3, nu=4.0), torch.randn(5, 3).double().requires_grad_()
    actual = model.condition([0], x[:, :1]).log_prob(x[:, 1:])
    expected = model.log_prob(x) - model.marginal([0]).log_prob(x[:, :1])
    assert_close(*(torch.autograd.grad(t.sum(), x) for t in (actual, expected)))
