"""Multistart initialisation: S starts are built and compared as one batch of mixtures.

Rows are (..., 1, n, d) and weights (..., 1, n), so that they broadcast against starts (..., S, K).
"""

import math
from collections.abc import Collection
from dataclasses import replace

import torch
from torch import Tensor

from stm import kernels
from stm.fitting.algorithms.em import StepOptions, run_iteration
from stm.fitting.algorithms.missing_values import run_incomplete_iteration
from stm.fitting.initialisation.kmeans import compute_geometric_mean
from stm.kernels.calls import replay_nested_call
from stm.mixtures.mixture import Mixture
from stm.mixtures.reseeding import reseed_components
from stm.mixtures.shrinkage import Shrinkage
from stm.numerics.linalg import may_contain_true

# Successive halving: all starts run the first round of EM steps, and the best third run the second.
_STEPS_PER_ROUND = (4, 6)
_REDUCTION_FACTOR = 3
_MAX_FILLED_FRACTION = 0.25  # Of the cells. With more, filled rows misjudge which starts should survive.
_SAME_OPTIMUM_TOLERANCE = 1e-3  # Nats. If the best starts agree within it, the second round is skipped.
SMALL_COMPONENT_PENALTY = 1e4  # Nats, far above the differences between starts.
# Nats per index. Rounding must not choose between starts that differ only in their components' order.
_INDEX_PENALTY = 2e-5
_MIN_RELATIVE_SCALE = 1e-20  # Of the geometric mean. A cluster below it has no spread, and takes that mean.


@torch.inference_mode()
def fit_scatter_to_labels(
    x: Tensor, weights: Tensor, labels: Tensor, mixture: Mixture, floor: Tensor, prior_mass: Tensor
) -> Mixture:
    """Return `mixture` with each cluster's scatter, shrunk towards the clusters' mean shape.

    `weights` sum to 1, or less if outliers are downweighted. `prior_mass` is the pseudo-count of each scatter
    matrix, divided by the row count.
    """
    masses = mixture.structure.pooled(mixture.weights)

    def compute_moments(current: Mixture) -> tuple[Tensor, Tensor, Tensor]:
        """Return the second moments, their shrunk scales and their mean shape."""
        # Labels replace the scores, so the bias need not be normalised.
        components = kernels.Components(current.family, current.log_weights, current.means, current.structure)
        second_moments = kernels.compute_labelled_moments(x, components, labels, weights)
        scales = current.structure.trace(second_moments) / masses
        mean_scale = compute_geometric_mean(scales.clamp(min=0), masses)
        scales = scales.where(scales > _MIN_RELATIVE_SCALE * mean_scale, mean_scale)
        shape = (second_moments / scales[..., None, None]).sum(-3, keepdim=True)
        diagonal_shrinkage = (2 * prior_mass).square().clamp(max=1)[..., None, None]
        scales = scales * (mean_scale / scales).pow(prior_mass / (masses + prior_mass))
        shape = shape.lerp(current.structure.uncorrelated(shape)[..., :1, :, :], diagonal_shrinkage)
        return second_moments, scales, shape

    def update_scatter(current: Mixture, moments: Tensor) -> Mixture:
        scatter = current.structure
        return replace(current, structure=scatter.fitted(moments + scatter.diagonal_moments(floor), floor))

    # Keep the scatter matrices equal during these steps: only then can their moments be summed.
    for _ in range(mixture.structure.settling_steps):
        _, scales, shape = compute_moments(mixture)
        mixture = update_scatter(mixture, shape * (masses * scales).sum(-1)[..., None, None, None])
    second_moments, scales, shape = compute_moments(mixture)
    second_moments = second_moments + (prior_mass * scales)[..., None, None] * shape
    return update_scatter(mixture, second_moments / (masses + prior_mass)[..., None, None])


def reseed_small_components(mixture: Mixture, min_mass: Tensor, fixed: Collection[str]) -> Mixture:
    """Replace each component whose weight is below `min_mass` by splitting a heavy one."""
    is_small = mixture.weights < min_mass
    return reseed_components(mixture, is_small, fixed) if may_contain_true(is_small) else mixture


@torch.inference_mode()
def select_best_start(
    starts: Mixture,
    x: Tensor,
    weights: Tensor,
    shrinkage: Shrinkage,
    min_mass: Tensor,
    fixed: Collection[str],
    incomplete_rows: Tensor | None = None,
) -> Mixture:
    """Run a few EM steps on `starts`, and return the updated best one with a start axis of length 1.

    If `x` was filled from `incomplete_rows`, those decide, at about three times the cost of a step.
    """
    axis = starts.log_weights.ndim - 2
    # Full shrinkage keeps a start from winning by a component that is narrow by chance.
    shrinkage = replace(shrinkage, limits_target=False)
    survivor_counts = math.ceil(starts.log_weights.shape[axis] / _REDUCTION_FACTOR), 1
    for step_count, survivor_count in zip(_STEPS_PER_ROUND, survivor_counts, strict=True):
        if starts.log_weights.shape[axis] == 1:
            break
        # The tails are fitted last. With a wrong ν to the end, a start would gain by splitting a cluster.
        options = StepOptions(
            shrinkage, frozenset(fixed if survivor_count == 1 else {*fixed, "family"}), x.dtype
        )
        run_step, rows = run_iteration, x
        if incomplete_rows is not None and (
            survivor_count == 1 or incomplete_rows.isnan().float().mean() > _MAX_FILLED_FRACTION
        ):
            run_step, rows = run_incomplete_iteration, incomplete_rows.to(x)
        for _ in range(step_count):
            starts, scores, mass, _ = replay_nested_call(
                x.device, run_step, starts, rows, weights, 1.0, options
            )
        starts, score_range = replay_nested_call(
            x.device, _select_starts, starts, scores, mass, min_mass, survivor_count
        )
        if survivor_count > 2 and score_range < _SAME_OPTIMUM_TOLERANCE:
            starts = starts.map(lambda t: t.narrow(axis, 0, 1))
    return starts


def _select_starts(
    starts: Mixture, scores: Tensor, mass: Tensor, min_mass: Tensor, count: int
) -> tuple[Mixture, Tensor]:
    """Return the best `count` starts in descending order, and the largest score range over the batch."""
    # A start with a component of mass < min_mass overfits, so select one only if all starts have one.
    penalties = SMALL_COMPONENT_PENALTY * (mass < min_mass).any(-1)
    penalties = penalties + _INDEX_PENALTY * torch.arange(scores.shape[-1], device=scores.device).to(scores)
    scores, indices = (scores.nan_to_num(-torch.inf) - penalties).topk(count)
    selected = starts.map(
        lambda t: t.take_along_dim(indices[(..., *[None] * (t.ndim - indices.ndim))], indices.ndim - 1)
    )
    return selected, (scores[..., 0] - scores[..., -1]).max()
