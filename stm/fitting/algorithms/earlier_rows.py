"""The rows that a fitted mixture summarises, which `stm.fit(model, chunk, "online")` must not forget."""

from dataclasses import replace
from typing import NamedTuple, cast

import torch
from torch import Tensor

from stm.data.patches import Patches
from stm.data.samples import Samples
from stm.fitting.algorithms.em import compute_implied_statistics
from stm.kernels import Statistics
from stm.mixtures.density import Density
from stm.mixtures.mixture import Mixture
from stm.mixtures.modules import MixtureModel
from stm.mixtures.shrinkage import Shrinkage

_FINGERPRINT_ROW_COUNT = 16
_IGNORED_MANTISSA_BITS = 8  # so that the order of a summation rarely changes a fingerprint


class EarlierRows(NamedTuple):
    """The `mixture` that was fitted to earlier rows, and their `fraction` of all rows."""

    mixture: Mixture
    fraction: float

    def blend_statistics(self, statistics: Statistics, current: Mixture, shrinkage: Shrinkage) -> Statistics:
        """Return the mean statistics of all rows, from those of the new rows about `current.means`."""
        correction = shrinkage.compute_prior_statistics(self.mixture).correction
        earlier = compute_implied_statistics(self.mixture, shrinkage.floor, correction)
        earlier = earlier.shift_origin(current.means - self.mixture.means, current.structure)
        blended = earlier * self.fraction + statistics * (1 - self.fraction)
        return replace(blended, log_likelihood=statistics.log_likelihood)


def count_earlier_rows(model: Density, samples: Samples) -> int:
    """Return the number of rows that `model` summarises, or 0 if that is unknown or they are `samples`."""
    if not isinstance(model, MixtureModel) or isinstance(samples.rows, Patches):
        return 0
    summary = int(model.fitted_row_count), int(model.data_fingerprint)
    row_count, fingerprint = cast(tuple[int, int], samples.process_group.broadcast_object(summary))
    is_same_size = row_count == round(samples.effective_row_count)
    return 0 if is_same_size and fingerprint == int(_compute_fingerprint(samples)) else row_count


def record_fitted_rows(model: MixtureModel, samples: Samples, earlier_row_count: int) -> None:
    """Record that `model` is being fitted to `samples` and to `earlier_row_count` earlier rows."""
    row_count = earlier_row_count + round(samples.effective_row_count)
    model.reset_stream()
    if earlier_row_count:
        model.shrinkage *= earlier_row_count / row_count
    if not isinstance(samples.rows, Patches):  # generated rows have no meaningful count
        model.fitted_row_count.fill_(min(row_count, torch.iinfo(torch.int64).max))
        model.data_fingerprint.copy_(_compute_fingerprint(samples))


def _compute_fingerprint(samples: Samples) -> Tensor:
    """Return an integer that depends on a few of the rows, without synchronising."""
    x, weights = samples.draw_subsample(_FINGERPRINT_ROW_COUNT, torch.Generator().manual_seed(0))
    statistic = weights @ x.nan_to_num().asinh().sum(1)
    return statistic.float().view(torch.int32) >> _IGNORED_MANTISSA_BITS
