"""Conversion of arrays, data frames and `__array__` objects, with errors that name the column."""

import math
from collections.abc import Iterable
from decimal import Decimal
from numbers import Real
from typing import Any

import numpy as np
import torch
from torch import Tensor

from stm.numerics.transfers import copy_to_host


def as_array(data: Any) -> np.ndarray:
    """Return `data` as a real array, with NaN for missing entries. Numeric arrays are not copied."""
    if np.ma.isMaskedArray(data) and np.ma.is_masked(data):
        return np.where(np.ma.getmaskarray(data), np.nan, as_array(data.data))
    array = np.asarray(data)
    if array.dtype.kind in "buif":
        return array
    if array.ndim == 0:
        raise TypeError(
            f"data must be real numbers in a tensor, array, table or loader, got {type(data).__name__}"
        )
    if isinstance(data, list | tuple):  # With one string in it, np.asarray converts every number to str.
        array = np.asarray(data, dtype=object)
    columns = [
        _convert_column(array[..., j], describe_column(getattr(data, "columns", None), j))
        for j in range(array.shape[-1])
    ]
    return np.stack(columns, -1)


def as_tensor(data: Any, dtype: torch.dtype | None = None, allow_missing: bool = False) -> Tensor:
    """Return `data` as a new tensor of `dtype`, which passes `check_finite`."""
    array = as_array(data)
    x = torch.from_numpy(np.array(array, dtype=np.result_type(array.dtype, np.float32), order="C")).to(dtype)
    check_finite(x, data, allow_missing)
    return x


def check_finite(x: Tensor, source: Any = None, allow_missing: bool = False) -> bool:
    """Return whether `x` (..., d) has missing values (NaN). Column names come from `source.columns`.

    Raise ValueError for infinity, and for NaN unless `allow_missing`.
    """
    if x.numel() == 0 or all(map(math.isfinite, copy_to_host(*x.detach().aminmax()))):
        return False
    rows = torch.atleast_2d(x).flatten(0, -2)
    is_invalid = rows.isinf() if allow_missing else ~rows.isfinite()
    if not is_invalid.any():
        return True
    column = int(is_invalid.any(0).nonzero()[0])
    name = describe_column(getattr(source, "columns", None), column)
    problem = (
        f"values that are infinite as {x.dtype}" if rows[:, column].isinf().any() else "missing values (NaN)"
    )
    raise ValueError(f"{name} contains {problem}: drop or replace them")


def _convert_column(column: np.ndarray, name: str) -> np.ndarray:
    value_types = set(map(type, column.flat))
    other_types = {t for t in value_types if not issubclass(t, Real | Decimal | np.bool_)}
    if column.dtype.kind == "O" and not other_types:
        return column.astype(float)
    for value in column.flat:
        if column.dtype.kind != "O" or (type(value) in other_types and not is_missing(value)):
            type_name = "text" if isinstance(value, str | bytes) else type(value).__name__
            raise TypeError(f"{name} holds {type_name} ({value!s:.40}), not real numbers: drop or encode it")
    values = [math.nan if type(value) in other_types else value for value in column.flat]
    return np.array(values, dtype=float).reshape(column.shape)


def is_missing(value: Any) -> bool:
    """Return whether `value` is None or one of pandas' sentinels for a missing value."""
    return value is None or type(value).__name__ in ("NAType", "NaTType")


def describe_column(names: Iterable[Any] | None, column: int) -> str:
    """Return "column" with the name or index of `column`, for an error message."""
    return f"column {column}" if names is None else f"column {list(names)[column]!r}"
