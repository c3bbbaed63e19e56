"""Batched k-means++ on rows (..., S, n, d) for S starts, with a logarithmic cost, robust to outliers."""

import math
from collections.abc import Iterator
from functools import reduce
from itertools import starmap

import torch
from torch import Tensor

from stm.kernels.calls import replay_nested_call
from stm.numerics.linalg import get_chunk_size
from stm.numerics.transfers import cast_like

EPSILON = 1e-30  # Guards divisions and logarithms against zero. It is a normal number in float32.
_LLOYD_STEPS = 3  # EM refines the clusters afterwards.
_TRIALS_PER_LOG_CLUSTER = 1.5  # Greedy k-means++ draws 1.5 ln K candidates per seed from each distribution.
_INLIER_SQUARED_RADIUS = 4  # In multiples of the cluster's geometric mean squared distance.
# Splitting a large cluster lowers the cost more than a centre in a small, distant one does. These starts
# therefore draw their seeds only from the rows that are farthest from the earlier seeds.
FARTHEST_FIRST_STARTS = slice(2, None, 8)
_FARTHEST_ROW_COUNT = 8  # Below the size of a component, but enough that a few outliers do not fill it.
# On a GPU, more than _MAX_SEQUENTIAL_SEEDS seeds are selected in rounds, to save kernel launches.
_MAX_SEQUENTIAL_SEEDS = 16
_MAX_ROUND_LENGTH = 72
_MAX_ROUND_GROWTH = 8  # Factor by which one round may multiply the number of seeds.
_MAX_ROUND_ELEMENTS = 2**23  # Each seed of a round reads the whole cost table, which must fit in L2 cache.


def assign_clusters(
    x: Tensor, weights: Tensor, cluster_count: int, stride: int, generator: torch.Generator
) -> Tensor:
    """Fit `cluster_count` centres to every `stride`-th row, and return the labels (..., n) of all rows."""
    trial_count = max(1, int(_TRIALS_PER_LOG_CLUSTER * math.log(cluster_count)))
    draws = cast_like(
        torch.rand(cluster_count, *x.shape[:-2], 2, trial_count, generator=generator, device="cpu"), x
    )
    return replay_nested_call(x.device, _assign_with_draws, x, weights, draws, stride)


def _assign_with_draws(x: Tensor, weights: Tensor, draws: Tensor, stride: int) -> Tensor:
    centres = fit_centres(x[..., ::stride, :].contiguous(), weights[..., ::stride].float(), draws)
    return find_nearest_centres(x, centres)[1]


def fit_centres(x: Tensor, weights: Tensor, draws: Tensor) -> Tensor:
    """Return centres (..., K, d) that approximately minimise Σ log(distance² + geometric mean distance²).

    `draws` (K, ..., 2, trial_count) are the uniform random numbers that select each seed's candidates.
    """
    centres = _select_seeds(x, weights, draws)
    for _ in range(_LLOYD_STEPS):
        squared_distances, labels = find_nearest_centres(x, centres)
        robust_weights = compute_robust_weights(squared_distances, weights, labels, len(draws))
        centres = average_by_label(x, labels, weights * robust_weights, centres)
    return centres


def find_nearest_centres(x: Tensor, centres: Tensor) -> tuple[Tensor, Tensor]:
    """Return each row's squared distance to its nearest centre, and that centre's index."""
    chunks = x.split(get_chunk_size(centres.shape[:-1].numel(), x.device), -2)
    minima = [
        _compute_squared_distances(chunk, _compute_squared_norms(chunk), centres).min(-2) for chunk in chunks
    ]
    if len(minima) == 1:
        return minima[0]
    return torch.cat([m.values for m in minima], -1), torch.cat([m.indices for m in minima], -1)


def sum_by_label(
    values: Tensor, labels: Tensor, weights: Tensor, cluster_count: int
) -> tuple[Tensor, Tensor]:
    """Return each cluster's weighted sum (..., K, m) of `values` (..., n, m), and total weight (..., K)."""
    cluster_indices = torch.arange(cluster_count, device=labels.device)[:, None]
    chunk_size = get_chunk_size(cluster_count * labels.shape[:-1].numel(), labels.device)
    chunks = zip(
        values.split(chunk_size, -2), labels.split(chunk_size, -1), weights.split(chunk_size, -1), strict=True
    )

    def sum_chunk(values: Tensor, labels: Tensor, weights: Tensor) -> tuple[Tensor, Tensor]:
        membership = weights.unsqueeze(-2).where(labels.unsqueeze(-2) == cluster_indices, 0.0)
        return membership @ values, membership.sum(-1)

    return reduce(lambda a, b: (a[0] + b[0], a[1] + b[1]), starmap(sum_chunk, chunks))


def average_by_label(x: Tensor, labels: Tensor, weights: Tensor, fallback: Tensor) -> Tensor:
    """Return each cluster's weighted mean, or its row of `fallback` (..., K, d) if it is empty."""
    sums, mass = sum_by_label(x, labels, weights, fallback.shape[-2])
    return (sums / mass[..., None]).where(mass[..., None] > 0, fallback)


def compute_geometric_mean(values: Tensor, weights: Tensor) -> Tensor:
    """Return the weighted geometric mean of the positive `values` along the last axis, which is kept."""
    positive_weights = weights * (values > 0)
    log_sum = positive_weights.xlogy(values).sum(-1, keepdim=True)
    return (log_sum / positive_weights.sum(-1, keepdim=True).clamp(min=EPSILON)).exp()


def compute_robust_weights(
    squared_distances: Tensor, weights: Tensor, labels: Tensor, cluster_count: int
) -> Tensor:
    """Return weights (..., n) that are 1 within each cluster's inlier radius and ∝ 1/distance² beyond it."""
    logs = squared_distances.clamp(min=torch.finfo(squared_distances.dtype).tiny).log()
    sums, mass = sum_by_label(logs[..., None], labels, weights * (squared_distances > 0), cluster_count)
    cluster_scales = (sums[..., 0] / mass.clamp(min=EPSILON)).exp().gather(-1, labels)
    return (_INLIER_SQUARED_RADIUS * cluster_scales / squared_distances).clamp(max=1)


def _compute_squared_norms(x: Tensor) -> Tensor:
    return (x * x).sum(-1).unsqueeze(-2)


def _compute_squared_distances(x: Tensor, squared_norms: Tensor, centres: Tensor) -> Tensor:
    """Return shape (..., K, n). `squared_norms` (..., 1, n) are those of `x`."""
    return ((-2 * centres) @ x.mT).add_(squared_norms).add_(_compute_squared_norms(centres).mT).clamp_(min=0)


def _select_seeds(x: Tensor, weights: Tensor, draws: Tensor) -> Tensor:
    """Return greedy k-means++ seeds (..., K, d): each is the sampled candidate that lowers the cost most.

    The seeds of one round are selected from a common pool of candidates.
    """
    cluster_count, trial_count, squared_norms = len(draws), draws.shape[-1], _compute_squared_norms(x)

    def sample_rows(probabilities: Tensor, uniform: Tensor) -> Tensor:
        cdf = probabilities.cumsum(-1)
        return _gather_rows(x, torch.searchsorted(cdf, uniform * cdf[..., -1:]).flatten(-2)[..., None])

    seeds = [sample_rows(weights.expand(x.shape[:-1]).unsqueeze(-2), draws[0, ..., :1, :1])]
    squared_distances, weights = _compute_squared_distances(x, squared_norms, seeds[0]), weights.unsqueeze(-2)
    for seed_indices in _iterate_rounds(cluster_count, 2 * trial_count * x.shape[:-1].numel(), x.device):
        # Update the cost's offset whenever the number of seeds doubles.
        if any(index.bit_count() == 1 for index in seed_indices):
            offset = compute_geometric_mean(squared_distances, weights)
        uniform = draws[seed_indices.start : seed_indices.stop].movedim(0, -2).flatten(-2)
        # Sampling by distance² finds small, distant clusters, but only outliers if the tails are heavy.
        # Half of the candidates are therefore sampled by log distance².
        probabilities = torch.cat([squared_distances, (squared_distances / offset).log1p()], -2) * weights
        if x.shape[-3] > FARTHEST_FIRST_STARTS.start:
            selection = ..., FARTHEST_FIRST_STARTS, slice(None), slice(None)
            probabilities[selection] = _weigh_farthest_rows(squared_distances[selection], weights)
        candidates = sample_rows(probabilities, uniform)
        candidate_distances = _compute_squared_distances(x, squared_norms, candidates).minimum(
            squared_distances
        )
        best_indices = _select_greedily((candidate_distances + offset).log_(), weights.mT, len(seed_indices))
        seeds.append(_gather_rows(candidates, best_indices))
        if seed_indices.stop < cluster_count:
            squared_distances = _gather_rows(candidate_distances, best_indices).amin(-2, keepdim=True)
    return torch.cat(seeds, -2)


def _weigh_farthest_rows(squared_distances: Tensor, weights: Tensor) -> Tensor:
    """Return `weights` for the farthest rows, up to a total of `_FARTHEST_ROW_COUNT`, and otherwise 0."""
    weights = weights.expand_as(squared_distances)
    values, indices = (squared_distances * (weights > 0)).topk(min(_FARTHEST_ROW_COUNT, weights.shape[-1]))
    counts = weights.gather(-1, indices)
    is_within_count = counts.cumsum(-1) - counts < _FARTHEST_ROW_COUNT
    return weights * (squared_distances >= values.where(is_within_count, torch.inf).amin(-1, keepdim=True))


def _iterate_rounds(cluster_count: int, elements_per_seed: int, device: torch.device) -> Iterator[range]:
    """Yield the indices of each round's seeds, from seed 1 on.

    A round's arithmetic is quadratic in its length, which is acceptable only where kernel launches dominate.
    """
    is_sequential = device.type == "cpu" or cluster_count <= _MAX_SEQUENTIAL_SEEDS
    max_length = (
        1 if is_sequential else min(_MAX_ROUND_LENGTH, max(1, _MAX_ROUND_ELEMENTS // elements_per_seed))
    )
    start = 1
    while start < cluster_count:
        stop = min(start + max_length, _MAX_ROUND_GROWTH * start, cluster_count)
        yield range(start, stop)
        start = stop


def _select_greedily(costs: Tensor, weights: Tensor, seed_count: int) -> Tensor:
    """Return the indices (..., seed_count, 1) of candidates that greedily minimise the total cost.

    A row's cost is its minimum in `costs` (..., m, n) over the selected candidates. `costs` is overwritten.
    """
    selected = [(costs @ weights).argmin(-2, keepdim=True)]
    while len(selected) < seed_count:
        torch.minimum(costs, _gather_rows(costs, selected[-1]), out=costs)
        selected.append((costs @ weights).argmin(-2, keepdim=True))
    return selected[0] if seed_count == 1 else torch.cat(selected, -2)


def _gather_rows(table: Tensor, indices: Tensor) -> Tensor:
    return table.gather(-2, indices.expand(*indices.shape[:-1], table.shape[-1]))
