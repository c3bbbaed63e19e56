"""The column names of data frames, by which a model selects and orders the columns that it was fitted to."""

import reprlib
from collections.abc import Hashable, Iterable, Iterator, Sequence
from itertools import chain
from numbers import Integral
from typing import Any

from torch import Tensor

type ColumnNames = tuple[str, ...]


def get_column_names(data: Any) -> ColumnNames | None:
    """Return a data frame's column labels or a Series' index, unless all are integers (positions)."""
    labels = _get_labels(data)
    is_named = all(isinstance(label, Hashable) for label in labels) and not all(
        isinstance(label, Integral) for label in labels
    )
    return tuple(map(str, labels)) if is_named else None


def select_columns(data: Any, names: ColumnNames | None) -> Any:
    """Return the columns `names` of `data`, in that order. If either has no names, return `data`."""
    if names is None or (data_names := get_column_names(data)) in (None, names):
        return data
    labels = _get_labels(data)
    return data[[labels[index] for index in _find_column_indices(names, data_names, "the data")]]


def align_columns(data: Any, names: ColumnNames | None) -> tuple[Any, ColumnNames | None]:
    """Return `select_columns` of a table or an iterator of tables, and `names`, by default its own."""
    if not isinstance(data, Iterator):
        return select_columns(data, names), names or get_column_names(data)
    if (first_chunk := next(data, None)) is None:
        return data, names
    names = names or get_column_names(first_chunk)
    return (select_columns(chunk, names) for chunk in chain([first_chunk], data)), names


def convert_names_to_indices(dims: Any, names: ColumnNames | None) -> Any:
    """Return the selection `dims` with each string replaced by its index in a model's column `names`."""
    if isinstance(dims, Tensor) or not isinstance(dims, Iterable):
        return dims
    return [
        _find_column_indices([dim], names, "the model")[0] if isinstance(dim, str) else dim
        for dim in ([dims] if isinstance(dims, str) else dims)
    ]


def _find_column_indices(names: Sequence[str], available: ColumnNames | None, owner: str) -> list[int]:
    """Return the index of each of `names` among the `available` names of `owner`, which errors mention."""
    if available is None:
        raise ValueError(
            f"{owner} has no column names, got {reprlib.repr(list(names))}: fit it to a data frame"
        )
    indices: dict[str, list[int]] = {}
    for index, name in enumerate(available):
        indices.setdefault(name, []).append(index)
    for name in names:
        if (count := len(indices.get(name, ()))) != 1:
            raise ValueError(
                f"expected one column named {name!r}, but {owner} has {count} among {reprlib.repr(available)}"
            )
    return [indices[name][0] for name in names]


def _get_labels(data: Any) -> list[Any]:
    if hasattr(data, "columns"):
        return list(data.columns)
    return list(data.index) if hasattr(data, "iloc") else []
