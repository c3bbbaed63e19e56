"""The distribution of log p(x) under a mixture, by importance sampling.

Each component gets random directions, and squared distances δ on a grid that reaches far into its tail. The
density of δ is known for every family, and gives the weights, so small p-values keep their relative accuracy.
"""

import math
from collections.abc import Iterator

import torch
import torch.nn.functional as F
from torch import Tensor

from stm.mixtures.mixture import Mixture
from stm.numerics.families import Family
from stm.numerics.linalg import get_chunk_size

_SAMPLE_COUNT = 2**16  # Over all components. The standard error at p = 0.05 is at most about 0.002.
_MIN_COMPONENT_SAMPLES = 128
_MIN_LOG_DELTA = -30.0  # In one dimension, smaller distances have a probability of 10⁻⁷.
_MAX_LOG_DELTA_FRACTION = 0.4  # Of the dtype's largest exponent, so that scoring does not overflow.


class EmpiricalCDF:
    """The distribution of `samples` (..., m) with `weights` (..., m)."""

    def __init__(self, samples: Tensor, weights: Tensor) -> None:
        self.samples, order = samples.nan_to_num(-torch.inf).contiguous().sort()
        cumulative = F.pad(weights.gather(-1, order).cumsum(-1), (1, 0))
        self.probabilities = cumulative / cumulative[..., -1:]

    def evaluate(self, values: Tensor) -> Tensor:
        """Return the fraction of the weight that is below each of `values` (..., n)."""
        values = values.to(self.samples).nan_to_num(-torch.inf).contiguous()
        return self.probabilities.gather(-1, torch.searchsorted(self.samples, values))


@torch.no_grad()
def compute_p_values(mixture: Mixture, x: Tensor) -> Tensor:
    """Return P(p(X) < p(x)) for X from `mixture` and rows `x` (..., n, d), of shape (..., n)."""
    if mixture.log_weights.ndim > 1:
        return torch.stack([compute_p_values(mixture.map(lambda t, i=i: t[i]), x[i]) for i in range(len(x))])
    mixture = mixture.to_device(x.device)
    return mixture.get_cached(_tabulate_scores).evaluate(mixture.log_prob(x)).to(x.dtype)


def _tabulate_scores(mixture: Mixture) -> EmpiricalCDF:
    chunks = [(mixture.log_prob(rows), weights) for rows, weights in iterate_samples(mixture)]
    return EmpiricalCDF(*map(torch.cat, zip(*chunks, strict=True)))


def iterate_samples(mixture: Mixture) -> Iterator[tuple[Tensor, Tensor]]:
    """Yield chunks of weighted samples (n, d), and their weights (n,). The seed is fixed."""
    means, structure = mixture.means, mixture.structure
    generator = torch.Generator(means.device).manual_seed(0)
    shifts = means.new_empty(len(means)).uniform_(generator=generator)
    delta, probabilities = build_distance_grid(mixture.family, mixture.dim, shifts)
    chunk_size = get_chunk_size(means.numel(), means.device)
    for chunk, weights in zip(
        delta.split(chunk_size), (probabilities * mixture.weights).split(chunk_size), strict=True
    ):
        offsets = torch.stack([structure.draw(k, len(chunk), generator) for k in range(len(means))])
        offsets = offsets * (chunk.T / structure.distances(offsets.mT)).sqrt()[..., None]
        yield (means[:, None] + offsets).transpose(0, 1).flatten(0, 1), weights.flatten()


def build_distance_grid(family: Family, dim: int, shifts: Tensor) -> tuple[Tensor, Tensor]:
    """Return values of δ and their probabilities within each component, each (n, K).

    log(δ/d) = w sinh(s) for evenly spaced s, where w is about the standard deviation of log δ for a Gaussian.
    `shifts` (K,), from 0 to 1, are the components' offsets in units of the spacing.
    """
    node_count, width = max(_SAMPLE_COUNT // len(shifts), _MIN_COMPONENT_SAMPLES), math.sqrt(2 / dim)
    max_log_delta = _MAX_LOG_DELTA_FRACTION * math.log(torch.finfo(shifts.dtype).max)
    low, high = math.asinh(_MIN_LOG_DELTA / width), math.asinh(max_log_delta / width)
    positions = low + (torch.arange(node_count, device=shifts.device)[:, None] + shifts) * (
        (high - low) / node_count
    )
    log_delta = math.log(dim) + width * positions.sinh()
    delta = log_delta.exp()
    log_density = dim / 2 * log_delta + family.log_kernel(delta, dim) + positions.cosh().log()
    return delta, log_density.softmax(0)
