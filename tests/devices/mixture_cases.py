"""Densities, their training, and the optimizers."""

import copy
import tempfile
from pathlib import Path

import numpy as np
import torch
from torch.distributions import MultivariateNormal, kl_divergence
from torch.utils.data import DataLoader

import stm
from stm.mixtures.scatter import STRUCTURES
from stm.optim import prox
from tests.devices.cases import register_case
from tests.helpers import make_random_parameters, make_structured_model

DIM = 5


def make_clusters(row_count=600, component_count=3):
    return 12 * torch.randn(component_count, DIM).repeat(row_count // component_count, 1) + torch.randn(
        row_count // component_count * component_count, DIM
    )


def make_initialised_model(x, device, family=stm.StudentTMixture, **options):
    model = family(3, DIM, **options)
    stm.initialise(model, x, starts=1)
    return model.to(device)


@register_case("StudentTMixture", variants=STRUCTURES)
def score_rows(device, structure):
    model = make_structured_model(structure, 4.0).float().to(device)
    x = torch.randn(40, DIM)
    conditional = model.condition([0, 2], x[:3, :2].to(device))
    with torch.no_grad():
        from_array, x = model.log_prob(x.numpy()), x.to(device)
        results = model(x), model.responsibilities(x), model.predict(x), model.scatter, model.variances
        return *results, from_array, model.bic(x), conditional(x[:3, 2:]), model.marginal([1, 3])(x[:, :2])


@register_case(tolerance=1e-3)
def compute_probabilities(device):
    model, x = make_structured_model("full", 4.0).float().to(device), torch.randn(6, DIM).to(device)
    marginal = model.marginal([0])
    return model.predict_log_proba(x), marginal.cdf(x[:, 0]), marginal.icdf([0.1, 0.9])


@register_case(tolerance=1e-2)
def compute_p_values(device):
    """The tolerance is the Monte Carlo error, since the draws depend on the device and its dtype."""
    model = make_structured_model("full", 4.0).float()
    x = model.sample(20)
    return model.to(device).compute_p_values(x.to(device))


@register_case("GaussianMixture")
def score_many_rows(device):
    """Enough rows for the expanded square, with a distant, narrow component whose δ is recomputed."""
    weights, means, scatter = (torch.tensor(t).float() for t in make_random_parameters(8, DIM))
    means[0], scatter[0] = 300, 1e-3 * scatter[0]
    model = stm.GaussianMixture.from_parameters(weights, means, scatter)
    x, model = model.sample(4000).to(device), model.to(device)
    with torch.no_grad():
        return model(x), model.predict(x), model.mixture().compute_statistics(x).second_moments.float()


@register_case(variants=["full", "low-rank"])
def compute_gradients(device, structure):
    model = make_structured_model(structure, 4.0).float().to(device)
    x = torch.randn(40, DIM).to(device).requires_grad_()
    [input_gradients] = torch.autograd.grad(model(x).sum(), x, create_graph=True)
    loss = model(x).mean() + model.responsibilities(x)[:, 0].mean() + input_gradients.square().mean()
    return torch.autograd.grad(loss, [x, *model.parameters()])


@register_case(variants=[40, 4000])
def score_rows_on_other_device(device, row_count):
    """Rows are scored on their own device, and gradients return to the model's."""
    model, x = make_structured_model("full", 4.0, n_components=8).float(), torch.randn(row_count, DIM)
    rows = x.to(device)
    results = model(rows), model.responsibilities(rows), model.predict(rows)
    results[0].mean().backward()
    return results, model.means.grad.numpy(), model.to(device)(x).detach().numpy()


@register_case("from_sklearn to_sklearn")
def convert_models(device):
    parameters = [torch.tensor(t).float().to(device) for t in make_random_parameters(3, DIM)]
    x, model = torch.randn(9, DIM).to(device), stm.GaussianMixture.from_parameters(*parameters)
    student, estimator = stm.StudentTMixture.from_parameters(*parameters, nu=4.0), stm.to_sklearn(model)
    with torch.device(device):
        converted = stm.from_sklearn(estimator)
    return model(x), student(x), converted.double()(x).float(), estimator.covariances_.astype("float32")


@register_case(tolerance=0.1, variants=["full", "low-rank"])
def draw_samples(device, structure):
    """A GPU has its own random number generator, so only moments can agree."""
    model = make_structured_model(structure, 30.0, spread=3.0).float().to(device)
    first, second = (model.sample(8000, torch.Generator(device).manual_seed(1)) for _ in range(2))
    reparameterised = model.distribution().rsample((8000,))
    assert torch.equal(first, second) and torch.autograd.grad(reparameterised.sum(), model.logits)[0].any()
    return first.square().mean(0), reparameterised.square().mean(0)


@register_case("MultivariateStudentT")
def evaluate_distributions(device):
    _, means, scatter = (torch.tensor(t).float().to(device) for t in make_random_parameters(3, DIM))
    t, x = stm.MultivariateStudentT(5.0, means, scatter), torch.randn(3, DIM).to(device)
    divergence = kl_divergence(t, MultivariateNormal(means, scatter))
    return t.log_prob(x), t.entropy(), t.variance, t.mean, divergence, t.rsample((2,)).isfinite()


@register_case("MixtureHead", variants=["full", "diag"])
def evaluate_mixture_head(device, structure):
    head = stm.MixtureHead(4, 3, DIM, structure=structure).to(device)
    distribution = head(torch.randn(6, 4).to(device))
    log_prob = distribution.log_prob(torch.randn(6, DIM).to(device))
    gradients = torch.autograd.grad(log_prob.sum(), list(head.parameters()))
    return log_prob, distribution.mean, distribution.variance, distribution.rsample().isfinite(), *gradients


@register_case("fit FitResult Record", tolerance=1e-3, variants=["em", "mmf", "online", "ipalm", "spring"])
def fit_mixture(device, method):
    x = make_clusters()
    model = make_initialised_model(x, device)
    options = {"batch_size": 200, "estimator": "saga", "max_iter": 3, "tol": 0}
    result = stm.fit(model, x.to(device), method, weights=torch.rand(len(x)).to(device), **options)
    return result.log_likelihood, model.means, model.scatter, model.nu


@register_case(tolerance=1e-3, variants=["tied", "diag", "spherical", "low-rank"])
def fit_host_data(device, structure):
    x = make_clusters()
    model = make_initialised_model(x, device, stm.GaussianMixture, structure=structure)
    data = x.double().numpy() if structure == "tied" else DataLoader(x.to(device), 300)
    result = stm.fit(model, data, "em", max_iter=2, validation=x[:50], floor=torch.full([1], 0.01).to(device))
    return result.held_out_log_likelihood, model.means, model.variances


@register_case(tolerance=2e-3)
def resume_ispring(device):
    """On a device SARAH's choices lag by a few steps, so only the likelihood agrees with the CPU's."""
    x = make_clusters()
    uninterrupted, resumed = (copy.deepcopy(model) for model in [make_initialised_model(x, device)] * 2)
    options = {"method": "ispring", "batch_size": 200, "tol": 0}
    result = stm.fit(uninterrupted, x, max_iter=12, **options)
    with tempfile.TemporaryDirectory() as directory:
        for steps in (10, 12):
            stm.fit(resumed, x, max_iter=steps, checkpoint=Path(directory, "run"), **options)
    torch.testing.assert_close(resumed.means.cpu(), uninterrupted.means.cpu())
    return result.log_likelihood


@register_case("initialise", tolerance=1e-3, variants=[3, 24])
def initialise_mixture(device, component_count):
    """With 24 components a device samples several seeds in each round. It must still find every cluster."""
    x = make_clusters(480, component_count).to(device)
    model = stm.GaussianMixture(component_count, DIM).to(device)
    stm.initialise(model, x, starts=2)
    return model.means.sort(0).values, model(x).mean()


@register_case(tolerance=1e-3)
def initialise_on_wide_rows(device):
    x = (3 * torch.randn(2, 70).repeat(60, 1) + torch.randn(120, 70)).to(device)
    model = stm.GaussianMixture(2, 70, structure="diag").to(device)
    stm.initialise(model, x, starts=2)
    return model.means.sort(0).values


@register_case(tolerance=1e-3)
def fit_batch(device):
    x = torch.stack([make_clusters(90), make_clusters(90)], 1)
    model = stm.GaussianMixture(3, DIM, batch_shape=[2]).to(device)
    result = stm.fit(model, x.double(), starts=1, max_iter=3)
    return result.log_likelihood, model(x.to(device))


@register_case("partial_fit", tolerance=1e-3)
def fit_stream(device):
    x = make_clusters()
    model = make_initialised_model(x, device)
    for chunk in x.to(device).chunk(2):
        stm.partial_fit(model, chunk)
    return model.means, model.scatter


@register_case("ISPRING", tolerance=1e-3)
def run_custom_loop(device):
    x = make_clusters()
    model, x = make_initialised_model(x, device), x.to(device)
    optimizer = stm.optim.ISPRING(model.blocks(), len(x), 200)
    for _ in range(5):
        optimizer.step(lambda rows: -model(x[rows]).mean())
    return model.means, model.scatter, optimizer.diagnostics()


@register_case("PALM IPALM SPRING", tolerance=1e-3, variants=["PALM", "IPALM", "SPRING"])
def step_optimizers(device, name):
    target = torch.randn(8, 3, 3).to(device)
    x, y = (torch.rand(3, 3).to(device).requires_grad_() for _ in range(2))
    groups = [{"params": [x], "prox": prox.L1(0.01)}, {"params": [y], "lr": torch.tensor(0.5)}]
    optimizer = getattr(stm.optim, name)(groups, *([8, 4] if name == "SPRING" else []))

    def closure(rows=slice(None)):
        loss = (x * y - target[rows]).square().mean()
        loss.backward()
        return loss.item()

    for _ in range(2):
        optimizer.step(closure)
    return x, y


@register_case(" ".join(prox.__all__))
def apply_proximal_operators(device):
    x = torch.randn(4, 3).to(device)
    return [getattr(prox, name)()(x, step) for name in prox.__all__ for step in (0.3, x.new_full((), 0.3))]


@register_case(
    "ICA IndependentPixels SingleGaussian SparsePCA",
    2e-3,
    ["ICA", "IndependentPixels", "SingleGaussian", "SparsePCA"],
)
def fit_classic_model(device, name):
    x = (torch.randn(300, 3) * torch.rand(300, 1) * torch.tensor([3.0, 2, 1])).to(device)
    model = getattr(stm, name)(3).to(device)
    stm.fit(model, x, max_iter=2)
    return model(x), model.posterior_mean(x, 0.1), model.sample(4, torch.Generator(device)).isfinite()


@register_case("save load bundled")
def save_and_load(device):
    model, x = make_structured_model("full", 4.0).float().to(device), torch.randn(9, DIM).to(device)
    with tempfile.TemporaryDirectory() as directory:
        stm.save(model, Path(directory, "model"))
        return stm.load(Path(directory, "model"), device)(x)


@register_case(tolerance=1e-3)
def fit_with_default_device(device):
    x = make_clusters()
    with torch.device(device):
        model = stm.StudentTMixture(3, DIM)
        return stm.fit(model, x.numpy(), weights=[1.0] * len(x), starts=1, max_iter=2).log_likelihood


@register_case("fit", tolerance=1e-3)
def fit_incomplete_rows_with_labels(device):
    x, model = make_clusters(150), stm.StudentTMixture(3, DIM, device=device)
    labels = make_initialised_model(x, "cpu").predict(x).where(torch.arange(150) < 30, -1)
    x = x.masked_fill(torch.rand(x.shape) < 0.2, torch.nan).to(device)
    stm.fit(model, x, labels=labels, starts=2, max_iter=2, tol=0)
    return model.means, model.log_prob(x), model.impute(x), model.predict(x)


@register_case("select_mixture", tolerance=1e-3)
def select_among_candidates(device):
    x = make_clusters(150).to(device)
    return stm.select_mixture(x, [2, 3], ["full", "diag"]).model.log_prob(x)


@register_case("stm-cluster", tolerance=1e-3)
def cluster_table(device):
    from typer.testing import CliRunner

    from stm.cli import app

    with tempfile.TemporaryDirectory() as directory:
        source, target = Path(directory, "in.csv"), Path(directory, "out.csv")
        np.savetxt(source, make_clusters(90), delimiter=",")
        options = f"--components 3 --structure diag --header-row 0 --device {device}".split()
        result = CliRunner().invoke(
            app, ["cluster", str(source), str(target), *options], catch_exceptions=False
        )
        assert result.exit_code == 0, result.output
        return np.loadtxt(target, delimiter=",", skiprows=1)[:, -2].mean().item()
