"""The rows in the batches of a DataLoader, a Dataset or an iterator."""

from collections.abc import Iterator, Mapping
from itertools import chain
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.utils.data import DataLoader, Dataset, IterableDataset

LOADER_BATCH_SIZE = 4096  # For reading a Dataset of single rows.


def is_row_source(data: Any) -> bool:
    """Return whether `iterate_row_batches` accepts `data`."""
    return isinstance(data, DataLoader | Dataset | Iterator)


def iterate_row_batches(source: DataLoader | Dataset | Iterator[Any], dim: int) -> Iterator[Any]:
    """Yield the rows (n, `dim`) of each batch of `source`, as a tensor, an array or a data frame.

    The items of an `IterableDataset` may be single rows or chunks of any size.
    """
    if isinstance(source, IterableDataset):
        items = iter(source)
        if (first_item := next(items, None)) is None:
            return
        items = chain([first_item], items)
        source = items if np.ndim(_select_rows(first_item, dim)) == 2 else _IteratorDataset(items)
    if isinstance(source, Dataset):
        source = DataLoader(source, batch_size=LOADER_BATCH_SIZE, generator=torch.Generator())
    for batch in source:
        yield _select_rows(batch, dim)


class _IteratorDataset(IterableDataset[Any]):
    """Lets a DataLoader collate an iterator that has already started."""

    def __init__(self, items: Iterator[Any]) -> None:
        self.items = items

    def __iter__(self) -> Iterator[Any]:
        return self.items


def _select_rows(batch: Any, dim: int) -> Any:
    """Return the first item of a tuple, the entry of a dict that has `dim` columns, or else `batch`."""
    if isinstance(batch, tuple | list):
        return batch[0]
    if not isinstance(batch, Mapping):
        return batch
    shapes = {key: tuple(getattr(value, "shape", ())) for key, value in batch.items()}
    keys = [key for key, shape in shapes.items() if shape[-1:] == (dim,)]
    # Labels have the same last axis if a batch has `dim` rows, but fewer axes. Masks are not floating-point.
    ranks = {key: (len(shapes[key]), _is_floating_point(batch[key])) for key in keys}
    keys = [key for key in keys if ranks[key] == max(ranks.values())]
    if len(keys) != 1:
        raise ValueError(f"a dict batch needs exactly one entry of shape (n, {dim}), got the shapes {shapes}")
    return batch[keys[0]]


def _is_floating_point(values: Any) -> bool:
    return values.is_floating_point() if isinstance(values, Tensor) else np.asarray(values).dtype.kind == "f"
