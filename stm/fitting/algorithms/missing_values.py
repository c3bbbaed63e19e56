"""EM for rows with missing values (NaN), which maximises the likelihood of the observed values."""

from torch import Tensor

from stm.data.samples import Samples
from stm.fitting.algorithms.em import StepOptions, StepResult, run_m_step
from stm.fitting.algorithms.grouped_e_step import GroupedEStep
from stm.kernels import Statistics
from stm.mixtures.missing.e_step import IncompleteRows
from stm.mixtures.mixture import Mixture
from stm.mixtures.modules import MixtureModel


def compute_incomplete_statistics(
    mixture: Mixture, x: Tensor, weights: Tensor | None, floor: Tensor
) -> Statistics:
    """Run the E-step on rows `x` (..., n, d), which a batch of mixtures shares. `floor` is (..., 1, d)."""
    rows = IncompleteRows(x.flatten(0, -2), None if weights is None else weights.flatten())
    return rows.compute_statistics(mixture, floor)


def run_incomplete_iteration(
    mixture: Mixture, x: Tensor, weights: Tensor | None, scale: float, options: StepOptions
) -> StepResult:
    """`run_iteration` for rows with missing values."""
    statistics = compute_incomplete_statistics(mixture, x, weights, options.shrinkage.floor)
    return run_m_step(mixture, statistics * scale, options)


def enable_missing_values(model: MixtureModel, samples: Samples) -> None:
    """If `samples` has missing values, make all algorithms and the scoring of `model` marginalise them."""
    if samples.has_missing_values:
        samples.custom_e_step, model.expects_missing_values = GroupedEStep(model), True
