"""P-values of incomplete rows, each under the marginal distribution of its observed columns.

A simulation for every pattern of missing values would cost thousands of times the scoring, so only the most
frequent patterns get their own. The other rows are ranked by the p-value that would be exact without overlap
of the components. That is comparable between patterns, so one simulation with all of them calibrates it.
"""

import torch
from torch import Tensor

from stm.mixtures import p_values
from stm.mixtures.missing.marginals import ChunkScores, Marginals
from stm.mixtures.missing.queries import map_over_members
from stm.mixtures.mixture import Mixture

_MAX_SIMULATED_PATTERNS = 16  # All patterns of four columns.
_MIN_SAMPLE_WEIGHT = 1e-30  # Lighter samples are not scored. Those are most, for light tails.


@torch.no_grad()
@map_over_members
def compute_marginal_p_values(mixture: Mixture, x: Tensor) -> Tensor:
    """Return the probability (..., n) of observed values less likely than each row's, or 1 without any."""
    masks, pattern_indices, counts = (~x.isnan()).cpu().unique(dim=0, return_inverse=True, return_counts=True)
    is_pooled, result = masks.any(1), x.new_ones(len(x))
    priorities = counts.where(~masks.all(1), len(x)) * is_pooled  # Complete rows come first.
    for index in priorities.argsort(descending=True, stable=True)[:_MAX_SIMULATED_PATTERNS]:
        if is_pooled[index]:
            rows, columns = (pattern_indices == index).to(x.device), masks[index].nonzero()[:, 0].tolist()
            result[rows] = p_values.compute_p_values(mixture.marginal(columns), x[rows][:, columns])
            is_pooled[index] = False
    if is_pooled.any():
        rows = is_pooled[pattern_indices].to(x.device)
        # Sorted, so that the result does not depend on the order of the rows.
        pooled_masks = masks[is_pooled].repeat_interleave(counts[is_pooled], 0).to(x.device)
        result[rows] = _compute_pooled_p_values(mixture, x[rows].to(mixture.means), pooled_masks).to(x.dtype)
    return result


def _compute_pooled_p_values(mixture: Mixture, x: Tensor, observed_masks: Tensor) -> Tensor:
    marginals, generator = Marginals(mixture, x), torch.Generator().manual_seed(0)

    def compute_thresholds(scores: ChunkScores) -> Tensor:
        """Return the value of each component's log_kernel at which it reaches the row's highest score."""
        return scores.log_joint.amax(0) - scores.bias

    def score_rows(rows: Tensor) -> tuple[Tensor, Tensor]:
        return marginals.map_rows(rows, compute_thresholds), (~rows.isnan()).sum(1)

    parts, weights = [], []
    for rows, row_weights in p_values.iterate_samples(mixture):
        if len(indices := (row_weights > _MIN_SAMPLE_WEIGHT).nonzero()[:, 0]):
            draws = torch.randint(len(observed_masks), indices.shape, generator=generator, device="cpu")
            parts.append(score_rows(rows[indices].where(observed_masks[draws.to(x.device)], torch.nan)))
            weights.append(row_weights[indices])
    statistics = _compute_separated_p_values(
        mixture, *map(torch.cat, zip(*parts, score_rows(x), strict=True))
    )
    return p_values.EmpiricalCDF(statistics[: -len(x)], torch.cat(weights)).evaluate(statistics[-len(x) :])


def _compute_separated_p_values(mixture: Mixture, thresholds: Tensor, observed_counts: Tensor) -> Tensor:
    """Return Σ_k π_k P(log_kernel < `thresholds`[:, k]), in each row's number of observed dimensions."""
    result, shifts = thresholds.new_empty(len(thresholds)), torch.zeros_like(mixture.log_weights)
    for dim in observed_counts.unique().tolist():
        delta, probabilities = p_values.build_distance_grid(mixture.family, dim, shifts)
        log_kernels, rows = mixture.family.log_kernel(delta, dim), observed_counts == dim
        tails = p_values.EmpiricalCDF(log_kernels.T, probabilities.T).evaluate(thresholds[rows].T)
        result[rows] = mixture.weights @ tails
    return result
