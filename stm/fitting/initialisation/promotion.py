"""Promotion of a float32 model to float64, if the data needs its precision or its range."""

import math

import torch
from torch import Tensor

from stm.fitting.initialisation.column_statistics import ColumnStatistics
from stm.mixtures.modules import MixtureModel
from stm.numerics.transfers import copy_to_host

_FLOOR_TO_ROUNDING_RATIO = 100  # The model becomes float64 if a squared rounding error exceeds floor / 100.
# In a column's units. Its square leaves room for sums over rows, and for clusters narrower than the column.
_RANGE_MARGIN = 1e4


def promote_if_needed(
    model: MixtureModel, x: Tensor, columns: ColumnStatistics, floor: Tensor, check_rounding: bool
) -> None:
    """Convert `model` to float64 if its dtype would round `x`, or cannot represent the columns' variances.

    `x` has the device's widest dtype. Raise ValueError if that cannot represent the variances either.
    """
    extents, magnitudes = columns.range, columns.low.abs().maximum(columns.high.abs())

    def find_out_of_range(dtype: torch.dtype, upper_margin: float) -> Tensor:
        limits = torch.finfo(dtype)
        is_too_small = extents < math.sqrt(limits.tiny) * _RANGE_MARGIN
        return is_too_small | (magnitudes > math.sqrt(limits.max) / upper_margin)

    is_needed = (
        find_out_of_range(model.dtype, _RANGE_MARGIN) | (floor < torch.finfo(model.dtype).tiny)
    ).any()
    if check_rounding and model.dtype != x.dtype:
        is_needed |= ((x.to(model.dtype) - x).square() > floor / _FLOOR_TO_ROUNDING_RATIO).any()
    is_needed, is_unsupported = copy_to_host(is_needed, find_out_of_range(x.dtype, 1.0))
    if is_unsupported.any():
        index = tuple(is_unsupported.nonzero()[0].tolist())
        raise ValueError(
            f"column {index[-1]} has values of about {float(magnitudes[index]):.0e}, whose variance is "
            f"outside the range of {x.dtype}: rescale it"
        )
    if is_needed and model.dtype != x.dtype:
        model.double()
