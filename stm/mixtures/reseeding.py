"""Reseeding of dead components: those with almost no responsibility for any row."""

from collections.abc import Collection
from dataclasses import replace

import torch
from torch import Tensor

from stm.mixtures.mixture import Mixture
from stm.numerics.linalg import to_widest_float

# A dead component is below both: a fraction of the uniform weight 1/K, and a fraction of one row.
_MIN_RELATIVE_WEIGHT = 1e-3
_MIN_ROW_COUNT = 0.1
_SPLIT_OFFSET = 0.5  # standard deviations by which a donor's mean moves, so that it overlaps its copy


def compute_min_mass(n_components: int, row_count: float) -> float:
    """Return the fraction of `row_count` rows below which a component is dead."""
    return min(_MIN_RELATIVE_WEIGHT / n_components, _MIN_ROW_COUNT / row_count)


def reseed_components(mixture: Mixture, is_dead: Tensor, fixed_parts: Collection[str]) -> Mixture:
    """Replace the components where `is_dead` (..., K) with perturbed copies of those of largest weight.

    A donor's weight is divided equally among it and its copies. `fixed_parts` are unchanged. No shape depends
    on the number of dead components, so nothing synchronises with the host.
    """
    n_components, component_axis, dead_rank = is_dead.shape[-1], is_dead.ndim - 1, is_dead.cumsum(-1) - 1
    by_weight = mixture.log_weights.masked_fill(is_dead, -torch.inf).argsort(
        dim=-1, descending=True, stable=True
    )
    donors = by_weight.take_along_dim(dead_rank % (~is_dead).sum(-1, keepdim=True).clamp(min=1), -1)
    sources = donors.where(is_dead, torch.arange(n_components, device=is_dead.device))
    copy_counts = (
        torch.zeros_like(sources).scatter_add_(-1, sources, torch.ones_like(sources)).gather(-1, sources)
    )
    # −1 for a donor, a distinct value in [1, 2) for each copy, and 0 for other components.
    offsets = to_widest_float(torch.where(is_dead, 1 + dead_rank / n_components, -(copy_counts > 1).float()))

    def gather_sources(tensor: Tensor) -> Tensor:
        if tensor.shape[component_axis] < n_components:  # tied across the components
            return tensor
        return tensor.take_along_dim(sources[(..., *[None] * (tensor.ndim - is_dead.ndim))], component_axis)

    copies = mixture.map(gather_sources)
    structure, means = copies.structure, copies.means
    if "means" not in fixed_parts:
        means = means + _SPLIT_OFFSET * offsets[..., None] * _compute_split_directions(copies)
    elif structure.pooled(offsets).shape == offsets.shape:
        structure = structure.scaled(1 + offsets.clamp(min=0))
    log_weights = (copies.log_weights - to_widest_float(copy_counts).log()).log_softmax(-1)
    reseeded = Mixture(log_weights, means, structure, copies.family)
    return replace(reseeded, **{part: getattr(mixture, part) for part in fixed_parts})


def _compute_split_directions(mixture: Mixture) -> Tensor:
    """Return Σ e_j / √Σ_jj for each component, (..., K, d), which has Mahalanobis length 1.

    Column j has the largest variance relative to that column's geometric mean over the components.
    """
    variances = mixture.structure.variances().expand_as(mixture.means)
    column = (variances / variances.log().mean(-2, keepdim=True).exp()).argmax(-1, keepdim=True)
    scaled_axes = torch.zeros_like(mixture.means).scatter_(-1, column, variances.gather(-1, column).rsqrt())
    return mixture.structure.multiply(scaled_axes[..., None])[..., 0]
