"""Chunks of incomplete rows, ordered so that the rows of a chunk have similar patterns of missing values."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Self

import torch
from torch import Tensor

from stm.numerics.linalg import get_chunk_size, to_widest_float

_TEMPORARY_COUNT = 4  # Tensors of a chunk's size that should fit in the cache together.
_MAX_PATTERN_FRACTION = 0.5  # Of a chunk's rows. With more patterns, sharing them saves less than it costs.


@dataclass(frozen=True)
class RowChunk:
    """n rows, as columns. Each of their g patterns lists its missing columns in m slots.

    Attributes:
        values: (d, n), with zeros for the missing values.
        observed_mask: (d, n), 1 for an observed value and 0 for a missing one.
        columns: (m, g), the column index of each slot.
        slot_mask: (m, g), False for the slots that pad a pattern with fewer than m missing columns.
        usage_counts: For each slot, the number of leading patterns after which it is only padding.
        pattern_indices: (n,), each row's pattern. If None, row i has pattern i.
    """

    values: Tensor
    observed_mask: Tensor
    columns: Tensor
    slot_mask: Tensor
    usage_counts: list[int]
    pattern_indices: Tensor | None = None

    @classmethod
    def from_rows(cls, x: Tensor, slot_count: int) -> Self:
        """Build a chunk from rows (n, d) whose counts of NaN descend, from at most `slot_count`."""
        patterns = is_missing = x.isnan()
        is_new_pattern = torch.cat([patterns.new_ones(1), (patterns[1:] ^ patterns[:-1]).any(1)])
        pattern_indices = None
        if is_new_pattern.sum() <= _MAX_PATTERN_FRACTION * len(x):
            patterns, pattern_indices = patterns[is_new_pattern], is_new_pattern.cumsum(0) - 1
        slot_mask = torch.arange(slot_count, device=x.device) < patterns.sum(1, keepdim=True)
        columns = torch.zeros_like(slot_mask, dtype=torch.long)
        columns.masked_scatter_(slot_mask, patterns.nonzero()[:, 1])
        tensors = x.masked_fill(is_missing, 0), (~is_missing).to(x.dtype), columns, slot_mask
        values, observed_mask, columns, slot_mask = (t.T.contiguous() for t in tensors)
        return cls(values, observed_mask, columns, slot_mask, slot_mask.sum(1).tolist(), pattern_indices)

    @classmethod
    def from_traced_rows(cls, x: Tensor) -> Self:
        """Build a chunk with a slot for every column, so that no shape depends on the values of `x`."""
        is_missing = x.T.isnan()
        columns = torch.arange(x.shape[1], device=x.device)[:, None].expand_as(is_missing)
        return cls(
            x.T.masked_fill(is_missing, 0),
            (~is_missing).to(x.dtype),
            columns,
            is_missing,
            [x.shape[0]] * x.shape[1],
        )

    def compute_entry_indices(self) -> Tensor:
        """Return each pattern's submatrix (m, m, g), as indices of a flat d × d matrix followed by 0 and 1.

        Those two entries make the padding slots a block of the identity matrix.
        """
        dim, slots = len(self.values), torch.arange(len(self.columns), device=self.columns.device)
        return (self.columns[:, None] * dim + self.columns).where(
            self.slot_mask[:, None] & self.slot_mask, dim**2 + (slots[:, None] == slots)[..., None].long()
        )

    def expand_to_rows(self, values: Tensor, axis: int = -1) -> Tensor:
        """Return `values`, whose `axis` indexes the patterns, for each row."""
        if self.pattern_indices is None:
            return values
        if axis == -1:  # `index_select` is slower along the last axis.
            return values.gather(-1, self.pattern_indices.expand(*values.shape[:-1], -1))
        return values.index_select(axis, self.pattern_indices)

    def sum_by_pattern(self, values: Tensor) -> Tensor:
        """Return the sums (..., g) of `values` (..., n) over the rows of each pattern."""
        if self.pattern_indices is None:
            return values
        return sum_by_index(values, self.pattern_indices, self.columns.shape[1])


def sum_by_index(values: Tensor, indices: Tensor, size: int) -> Tensor:
    """Return the sums (..., size) of the `values` (..., n) that have equal `indices` (n,)."""
    return values.new_zeros(*values.shape[:-1], size).scatter_add_(-1, indices.expand_as(values), values)


def sort_by_pattern(x: Tensor) -> tuple[Tensor, Tensor]:
    """Return the order of the rows `x` (n, d) by descending count of NaN, and those counts on the host."""
    # A key's integer part counts the missing values, and its fraction is a hash of their columns.
    dim = x.shape[1]
    column_keys = 1 + to_widest_float(torch.arange(1, dim + 1, device=x.device)).sin().square() / (2 * dim)
    blocks = x.split(get_chunk_size(_TEMPORARY_COUNT * dim, x.device))
    keys = torch.cat([block.isnan().to(column_keys) @ column_keys for block in blocks])
    keys, order = keys.sort(descending=True, stable=True)
    return order, keys.long().cpu()


def plan_chunks(
    missing_counts: Tensor, count_elements: Callable[[int], int], device: torch.device
) -> list[tuple[int, int]]:
    """Return the row count and slot count of each chunk, for rows with descending `missing_counts`.

    `count_elements(m)` is the size of a temporary tensor for one row with m slots.
    """
    chunks, start = [], 0
    while start < len(missing_counts):
        slot_count = max(1, int(missing_counts[start]))
        max_size = get_chunk_size(_TEMPORARY_COUNT * count_elements(slot_count), device)
        chunks.append((min(max_size, len(missing_counts) - start), slot_count))
        start += max_size
    return chunks
