"""Provisional values for missing cells, so that k-means and the column statistics get complete rows."""

import math

import torch
from torch import Tensor

from stm.data.samples import Samples
from stm.data.tables import describe_column
from stm.fitting.algorithms.em import StepOptions, run_m_step
from stm.mixtures.low_rank import LowRank
from stm.mixtures.missing.e_step import IncompleteRows
from stm.mixtures.missing.queries import impute_rows
from stm.mixtures.mixture import Mixture
from stm.mixtures.scatter import Full
from stm.mixtures.shrinkage import Shrinkage
from stm.numerics.families import Gaussian
from stm.numerics.linalg import get_widest_float_dtype

_STEP_COUNT = 4  # Of EM for the one Gaussian that predicts the missing values.
_RIDGE = 1e-3  # Its variance floor, in standardised units.
_PAIR_PSEUDO_COUNT = 1.0  # Shrinks the correlation of columns that few rows share.
_MAX_FULL_RANK_DIM = 64  # In more dimensions it has a low rank, since a row costs (missing count)³.
_TAIL_FRACTION = 0.01  # Of a column's values, at each end, that are clamped so that they do not dominate it.
_MIN_OBSERVED_COUNT = 32  # Values that give a column's scale.


def fill_missing_values(x: Tensor, weights: Tensor, samples: Samples) -> Tensor:
    """Return the subsample `x` (n, d) of `samples`, with each NaN replaced by a value from its column.

    Each is the observed value nearest to a linear prediction, so the columns keep their resolution.
    """
    candidates, counts = _collect_observed_values(x, samples)
    if not counts.all():
        column = describe_column(samples.column_names, int(counts.argmin()))
        raise ValueError(f"{column} has only missing values (NaN) in the rows to fit: drop it")
    low, high = (
        candidates.gather(1, ((counts - 1) * level).round().long()).T
        for level in (_TAIL_FRACTION, 1 - _TAIL_FRACTION)
    )
    scales = (high - low).where(high > low, 1.0)
    z = (x.clamp(low, high) - low) / scales
    means = z.nanmean(0).nan_to_num(0.5)
    deviations = (z - means).square().nanmean(0).sqrt()
    deviations = deviations.where(deviations > 0, 1.0)
    z = (z - means) / deviations
    predictions = (_predict_with_noise(_fit_gaussian(z, weights), z) * deviations + means) * scales + low

    midpoints = candidates[:, 1:] / 2 + candidates[:, :-1] / 2
    nearest = candidates.gather(1, torch.searchsorted(midpoints, predictions.T.contiguous()))
    return nearest.T.where(x.isnan(), x)


def _collect_observed_values(x: Tensor, samples: Samples) -> tuple[Tensor, Tensor]:
    """Return each column's sorted values (d, m), padded with infinity, and their counts (d, 1)."""
    if len(x) != samples.nonzero_weight_count and (~x.isnan()).sum(0).min() < _MIN_OBSERVED_COUNT:
        x = torch.cat([x, _find_first_observed_values(samples).to(x)])
    return x.T.nan_to_num(torch.inf).sort().values.contiguous(), (~x.isnan()).sum(0)[:, None]


def _find_first_observed_values(samples: Samples) -> Tensor:
    """Return (m, d): the first few values of each column in each process, padded with NaN."""
    group = samples.process_group
    values = torch.full((_MIN_OBSERVED_COUNT, samples.dim), torch.nan, device=group.device)
    for block, weights in samples.iterate_blocks(dtype=get_widest_float_dtype(group.device)):
        values = torch.cat([values, block if weights is None else block[weights > 0]])
        values = values.gather(0, values.isnan().byte().argsort(dim=0, stable=True)[:_MIN_OBSERVED_COUNT])
    table = values.new_zeros(group.size, *values.shape)
    table[group.rank] = values
    return group.all_reduce_sum([table])[0].flatten(0, 1)


def _predict_with_noise(gaussian: Mixture, z: Tensor) -> Tensor:
    """Return the conditional means, plus conditional noise in proportion to the missing fraction.

    Noise blurs the clusters. But without it a sparse column starts with far too small a variance, which EM
    corrects slowly, and sparse rows form a cluster of their own.
    """
    is_missing, generator = z.isnan(), torch.Generator().manual_seed(0)
    draws = gaussian.to_device(torch.device("cpu")).sample(len(z), generator).to(z.dtype).to(z.device)
    predictions, predicted_draws = impute_rows(
        gaussian, torch.cat([z, draws.masked_fill(is_missing, torch.nan)])
    ).chunk(2)
    fractions = is_missing.to(z).mean(0).maximum(is_missing.to(z).mean(1, keepdim=True))
    return predictions + (draws - predicted_draws) * fractions


def _estimate_pairwise_correlations(z: Tensor) -> Tensor:
    """Return the correlations over the rows that have both columns, made positive definite."""
    is_observed, values = (~z.isnan()).to(z), z.nan_to_num()
    powers = values.square().T @ is_observed + _PAIR_PSEUDO_COUNT
    correlations = (values.T @ values / (powers * powers.T).sqrt()).fill_diagonal_(1.0)
    eigenvalues, eigenvectors = torch.linalg.eigh(correlations.cpu())
    return (eigenvectors * eigenvalues.abs().clamp(min=_RIDGE) @ eigenvectors.T).to(z.device)


def _fit_gaussian(z: Tensor, weights: Tensor) -> Mixture:
    dim = z.shape[1]
    means = z.new_zeros(1, dim)
    floor = means + _RIDGE
    structure = (
        Full(_estimate_pairwise_correlations(z)[None])
        if dim <= _MAX_FULL_RANK_DIM
        else LowRank.from_raw(LowRank.blank(means + 1, math.isqrt(dim)), floor)
    )
    mixture = Mixture(z.new_zeros(1), means, structure, Gaussian())
    options = StepOptions(Shrinkage(floor, None), frozenset({"log_weights", "family"}), z.dtype)
    rows = IncompleteRows(z, weights / weights.sum())
    for _ in range(_STEP_COUNT):
        mixture = run_m_step(mixture, rows.compute_statistics(mixture, floor), options).mixture
    return mixture
