"""Small models and data used by several test modules."""

import numpy as np
import torch
from scipy import ndimage, special, stats

import stm


def make_random_parameters(n_components, dim, seed=0, spread=3.0):
    rng = np.random.default_rng(seed)
    roots = rng.normal(size=(n_components, dim, dim + 2))
    scatter = roots @ roots.transpose(0, 2, 1) / dim
    return rng.dirichlet(np.full(n_components, 5.0)), spread * rng.normal(size=(n_components, dim)), scatter


def make_random_model(n_components, dim, nu=None, seed=0, spread=3.0):
    """Return a float64 mixture: Gaussian, or Student-t if `nu` is given."""
    family = stm.GaussianMixture if nu is None else stm.StudentTMixture
    return family.from_parameters(*make_random_parameters(n_components, dim, seed, spread), nu)


def make_structured_model(structure, nu=None, n_components=3, dim=5, spread=1.0, **options):
    """Return a float64 mixture with random raw parameters."""
    family = stm.GaussianMixture if nu is None else stm.StudentTMixture
    model = family(n_components, dim, structure=structure, dtype=torch.float64, **options)
    for parameter in model.parameters():
        parameter.data.add_(torch.randn_like(parameter), alpha=0.15)
    model.means.data.mul_(spread)
    if nu is not None:
        model.nu_root.data.mul_((nu / 5) ** 0.5)
    return model


def get_dense_parameters(model):
    """Return the weights, means, scatter and any ν, as arrays."""
    names = ["weights", "means", "scatter"] + ["nu"] * hasattr(model, "nu")
    return [getattr(model, name).detach().double().numpy() for name in names]


def compute_scipy_log_joint(x, weights, means, scatter, nu=None):
    components = [
        stats.multivariate_normal(m, s)
        if nu is None
        else stats.multivariate_t(m, s, df=np.broadcast_to(nu, len(means))[k])
        for k, (m, s) in enumerate(zip(means, scatter, strict=True))
    ]
    return np.stack([np.atleast_1d(component.logpdf(x)) for component in components], 1) + np.log(weights)


def compute_scipy_log_prob(x, *parameters):
    return special.logsumexp(compute_scipy_log_joint(x, *parameters), axis=1)


def compute_mean_log_prob(model, x):
    with torch.no_grad():
        return model.log_prob(x).double().mean().item()


def load_photo(size=64, colour=False, top=100, left=170):
    image = stm.images.sample()[..., top : top + size, left : left + size]
    return image if colour else stm.images.to_grey(image)


def add_noise(x, sigma):
    return x + sigma * torch.randn_like(x)


def add_correlated_noise(x, sigma, width):
    """Add noise with deviation `sigma`, smoothed within each slice by a Gaussian of `width` pixels."""
    field = torch.tensor(ndimage.gaussian_filter(torch.randn_like(x).numpy(), width, axes=(-2, -1)))
    return x + sigma * field / field.std()


def compute_psnr(x, reference):
    return stm.metrics.psnr(x, reference).mean().item()


def fit_small_prior(family=stm.StudentTMixture, n_components=8, size=4, zero_mean=True, dtype=torch.float32):
    prior = stm.PatchPrior(family(n_components, size**2 - 1, zero_mean, dtype=dtype))
    stm.fit(prior, load_photo(200, top=250, left=50), "online", max_iter=10, tol=0, batch_size=2000)
    return prior
