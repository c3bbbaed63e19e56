"""Dense float64 formulas for the hot operations, and random operands for them."""

import itertools
import math

import torch

from stm.kernels import PatchFilters, PatchScorer, Statistics
from stm.mixtures.mixture import Mixture
from stm.mixtures.structures import Diagonal, Spherical
from stm.numerics.families import create_family
from stm.numerics.patch_grids import PatchGrid, get_detail_basis
from stm.priors.gate import Gate, PrincipalAxes

DEVICE = torch.device("cuda" if torch.cuda.is_available() else "cpu")


def sample_normal(*shape):
    return torch.randn(shape).to(DEVICE)


def make_random_mixture(component_count, dim, student, spread=0.3):
    """Components that overlap at any d, with means that float32 holds exactly."""
    roots = sample_normal(dim, 2 * dim).double() + sample_normal(component_count, dim, 2 * dim) / dim**0.5
    nu = 1 + 5 * sample_normal(component_count).double().abs() if student else None
    means = (spread * sample_normal(component_count, dim) / dim**0.5).double()
    return Mixture.from_dense(
        sample_normal(component_count).double().log_softmax(0), means, roots @ roots.mT / dim, nu
    )


def make_random_diagonal_mixture(component_count, dim, student=False, spherical=False, spread=0.3):
    variances = (
        (0.2 * sample_normal(component_count, 1 if spherical else dim).double())
        .exp()
        .expand(component_count, dim)
    )
    nu = 3 + 5 * sample_normal(component_count).double().abs() if student else None
    structure = (Spherical if spherical else Diagonal)(variances)
    means = spread * sample_normal(component_count, dim).double()
    return Mixture(
        sample_normal(component_count).double().log_softmax(0), means, structure, create_family(nu)
    )


def _compute_log_kernel(delta, nu, dim):
    return -delta / 2 if nu is None else -(nu.double() + dim) / 2 * (delta / nu).log1p()


def _compute_distances(x, mixture):
    offsets = x.double() - mixture.means[:, None]
    return offsets, (offsets * torch.linalg.solve(mixture.scatter, offsets.mT).mT).sum(2).T


def compute_log_joint(x, mixture):
    dim, nu = mixture.dim, mixture.family.nu
    constant = -dim / 2 * math.log(2 * math.pi)
    if nu is not None:
        constant = ((nu + dim) / 2).lgamma() - (nu / 2).lgamma() - dim / 2 * (math.pi * nu).log()
    bias = mixture.log_weights + constant - mixture.scatter.logdet() / 2
    return bias + _compute_log_kernel(_compute_distances(x, mixture)[1], nu, dim)


def compute_statistics(x, mixture, weights=None):
    weights = x.new_ones(len(x)).double() if weights is None else weights.double()
    scores, (offsets, delta) = compute_log_joint(x, mixture), _compute_distances(x, mixture)
    r = scores.softmax(1) * weights[:, None]
    u = (
        torch.ones_like(r)
        if mixture.family.nu is None
        else (mixture.family.nu + mixture.dim) / (mixture.family.nu + delta)
    )
    weighted = offsets * (r * u).T[..., None]
    masses = r.sum(0), (r * u).sum(0), (r * u.log()).sum(0)
    return Statistics(scores.logsumexp(1) @ weights, *masses, weighted.sum(1), weighted.mT @ offsets)


def make_random_patch_step(shape, size, stride, component_count, student, centred, choice_count=3):
    """The arguments of `score_patches`, and those of `filter_patches`."""
    image, grid = 0.5 + 0.2 * sample_normal(*shape), PatchGrid(shape, size, stride)
    details = get_detail_basis(shape[1], size, len(shape) - 2).to(image)
    dim, patch_dim = details.shape
    scale_count = 5 if student else 1
    patch_count = shape[0] * math.prod(grid.patch_counts)
    basis = details.T @ torch.linalg.qr(sample_normal(component_count, dim, dim)).Q
    family = create_family(1 + sample_normal(component_count).abs() if student else None)
    centres = 0.1 * sample_normal(component_count, dim) if centred else None
    block_dim = dim - dim // 3
    block = torch.linalg.qr(sample_normal(component_count, block_dim, block_dim)).Q * (
        4 + sample_normal(component_count, block_dim, 1)
    )
    scorer = PatchScorer(
        family,
        sample_normal(component_count),
        details,
        block,
        4 + sample_normal(component_count, dim - block_dim),
        centres,
    )
    energy = -sample_normal(component_count, scale_count, dim).abs()
    shrinkage = sample_normal(component_count, scale_count, dim).sigmoid()
    filters = PatchFilters(
        basis,
        centres,
        sample_normal(component_count, scale_count),
        energy,
        shrinkage,
        sample_normal(component_count, patch_dim).exp(),
    )
    patch_choices = sample_normal(patch_count, component_count).argsort(1)[:, :choice_count]
    return (image, grid, scorer), (
        image,
        grid,
        patch_choices,
        sample_normal(*patch_choices.shape).softmax(1),
        filters,
    )


def make_random_gate(channels, size, stride, components, directions):
    sizes = {"stages": 2, "filters": 21, "width": 19, "blocks": 1}
    gate = Gate(
        channels=channels,
        size=size,
        ndim=2,
        stride=stride,
        components=components,
        directions=directions,
        **sizes,
    )
    for parameter in gate.requires_grad_(False).parameters():
        parameter.add_(torch.randn_like(parameter), alpha=0.05)
    dim = channels * (size**2 - 1)
    vectors = torch.linalg.qr(sample_normal(components, channels * size**2, dim)).Q
    return gate.to(DEVICE), PrincipalAxes(vectors, sample_normal(components, dim).exp())


def _iterate_patch_indices(grid):
    for index, *corner in itertools.product(range(grid.shape[0]), *map(range, grid.patch_counts)):
        yield index, slice(None), *(slice(i * grid.stride, i * grid.stride + grid.size) for i in corner)


def score_patches(image, grid, scorer):
    patches = torch.stack([image[index].flatten(1) for index in _iterate_patch_indices(grid)]).double()
    details = (patches - patches.mean(2, keepdim=True)).flatten(1)
    parts = zip(scorer.block, scorer.diagonal, strict=True)
    whiteners = torch.stack([torch.block_diag(block, diagonal.diag()) for block, diagonal in parts]).double()
    whitened = torch.einsum("kde,ep,np->nkd", whiteners, scorer.frame.double(), details)
    if scorer.centres is not None:
        whitened -= scorer.centres
    return scorer.bias + _compute_log_kernel(whitened.square().sum(2), scorer.family.nu, whitened.shape[2])


def filter_patches(image, grid, choices, weights, filters):
    image = image.double()
    total, coverage = torch.zeros_like(image), torch.zeros_like(image)
    for index, patch_choices, patch_weights in zip(
        _iterate_patch_indices(grid), choices.tolist(), weights.tolist(), strict=True
    ):
        patch = image[index]
        for k, weight in zip(patch_choices, patch_weights, strict=True):
            basis, window = filters.basis[k].double(), weight * filters.window[k].double().view_as(patch)
            coefficients = patch.flatten() @ basis - (0 if filters.centres is None else filters.centres[k])
            posterior = (filters.log_prior[k] + filters.energy[k].double() @ coefficients**2).softmax(0)
            total[index] += window * (
                patch - (basis @ (coefficients * (posterior @ filters.shrinkage[k].double()))).view_as(patch)
            )
            coverage[index] += window
    return total / coverage
