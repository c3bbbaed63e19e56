"""Weighted rows from any source, indexed globally across all processes."""

from collections.abc import Callable, Iterable, Iterator
from itertools import chain
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.utils.data import DataLoader, IterableDataset, TensorDataset

from stm.data import tables
from stm.data.batches import LOADER_BATCH_SIZE, is_row_source, iterate_row_batches
from stm.data.checksums import compute_row_checksum, reduce_checksum
from stm.data.column_names import get_column_names
from stm.data.patches import Patches
from stm.data.spool import spool_to_file
from stm.numerics.collectives import ProcessGroup
from stm.numerics.linalg import get_widest_float_dtype
from stm.numerics.transfers import cast_like, copy_to_device, has_free_memory

# Elements per block of rows, which bounds the memory of one E-step.
_CPU_BLOCK_ELEMENTS = 2**23
_ACCELERATOR_BLOCK_ELEMENTS = 2**27
# Checkpoints store the fingerprint, so a change to its computation prevents them from resuming.
_FINGERPRINT_ROW_COUNT = 16


class Samples:
    """Training rows, of which this process holds the shard that begins at global index `first_index`.

    Every process draws the same global indices and loads those in its shard, so results do not depend on the
    number of processes. `iterate_blocks` rescales the weights to a mean of 1. If `may_promote`, the rows may
    exceed the range of `dtype`, which the caller then widens. If `allow_missing`, they may hold NaN.
    """

    # For rows with missing values or labels: returns this process's `Statistics`, given a mixture, these
    # samples, any indices and any active sets. It synchronises, so it cannot be part of a CUDA graph.
    custom_e_step: Callable[..., Any] | None = None

    def __init__(
        self,
        data: Any,
        weights: Any,
        dim: int,
        dtype: torch.dtype,
        process_group: ProcessGroup,
        may_promote: bool = False,
        allow_missing: bool = False,
    ) -> None:
        self.dim, self.dtype, self.process_group = dim, dtype, process_group
        self.column_names = get_column_names(data)
        block_elements = (
            _CPU_BLOCK_ELEMENTS if process_group.device.type == "cpu" else _ACCELERATOR_BLOCK_ELEMENTS
        )
        self.block_size = block_elements // dim
        if (
            weights is not None
            and isinstance(data, DataLoader)
            and not isinstance(data.dataset, IterableDataset)
        ):
            data, weights = _create_ordered_loader(data, weights)
        self.rows = _to_indexable_rows(data, dim, dtype)
        if process_group.device.type != "cpu":
            self.rows = self._move_rows_to_device()
        self.weights = None if weights is None else _validate_weights(weights, len(self.rows))
        local_count = len(self.rows)
        local_weight = local_count if self.weights is None else float(self.weights.sum())
        local_nonzero_count = local_count if self.weights is None else int(self.weights.count_nonzero())
        is_wider = may_promote and not self.is_exact_in_float32
        checked_dtype = get_widest_float_dtype(process_group.device) if is_wider else dtype
        has_nan, error = self._check_rows(data, checked_dtype, allow_missing)
        counts, self.rank_weights, nonzero_counts, error_flags, nan_flags = process_group.all_gather(
            local_count, local_weight, local_nonzero_count, error is not None, has_nan
        )
        self.has_missing_values = any(nan_flags)
        if any(error_flags):
            raise error or ValueError("another process's data contains NaN or infinite values")
        self.row_count, self.first_index = int(sum(counts)), int(sum(counts[: process_group.rank]))
        self.total_weight, self.nonzero_weight_count = sum(self.rank_weights), int(sum(nonzero_counts))
        if self.nonzero_weight_count == 0:
            raise ValueError(
                "the data has no rows" + (" whose weight is above zero" if self.row_count else "")
            )

    def __len__(self) -> int:
        return self.row_count

    def _move_rows_to_device(self) -> Tensor | np.ndarray | Patches:
        """Return the rows on the device if they fit in memory: a transfer takes longer than an E-step."""
        rows, device = self.rows, self.process_group.device
        if isinstance(rows, Patches):
            return rows.to(device)
        exact_dtype = torch.float32 if _is_exact_in_float32(rows) else get_widest_float_dtype(device)
        if isinstance(rows, Tensor) and rows.device == device:
            return rows
        if not has_free_memory(device, len(rows) * self.dim * exact_dtype.itemsize):
            return rows
        table = torch.empty(len(rows), self.dim, dtype=exact_dtype, device=device)
        for block_slice in self._list_block_slices():
            table[block_slice] = self._load_rows(block_slice, exact_dtype)
        return table

    def _check_rows(
        self, data: Any, dtype: torch.dtype, allow_missing: bool
    ) -> tuple[bool, ValueError | None]:
        """Return whether there is NaN, and any error for invalid values, to raise after the all-gather."""
        has_nan = False
        try:
            for block_slice in [] if isinstance(self.rows, Patches) else self._list_block_slices():
                has_nan |= tables.check_finite(self._load_rows(block_slice, dtype), data, allow_missing)
        except ValueError as error:
            return False, error
        return has_nan, None

    @property
    def effective_row_count(self) -> float:
        """The sum of the weights (frequency weights), but at least the number of non-zero weights."""
        return max(self.total_weight, self.nonzero_weight_count)

    @property
    def is_exact_in_float32(self) -> bool:
        """Whether the rows are known to be exact in float32."""
        return not isinstance(self.rows, Patches) and _is_exact_in_float32(self.rows)

    def iterate_blocks(
        self, indices: Tensor | None = None, dtype: torch.dtype | None = None
    ) -> Iterator[tuple[Tensor, Tensor | None]]:
        """Yield the local rows among `indices` (by default all) and their weights, in at least one block."""
        selectors: Iterable[Tensor | slice] = self._list_block_slices()
        if indices is not None:
            local_indices = indices.cpu() - self.first_index
            if self.process_group.size > 1:
                local_indices = local_indices[(local_indices >= 0) & (local_indices < len(self.rows))]
            selectors = local_indices.split(self.block_size)
        for selector in selectors:
            x = self._load_rows(selector, dtype)
            if self.weights is None:
                yield x, None
            else:
                yield x, cast_like(self.weights[selector] * (self.row_count / self.total_weight), x)

    def draw_subsample(self, size: int, generator: torch.Generator) -> tuple[Tensor, Tensor]:
        """Return a stratified sample of at most `size` rows and its weights, equal in all processes.

        A row of weight 3 is equivalent to three adjacent copies. Rows are not rounded to `dtype`.
        """
        if max(self.row_count, self.total_weight) <= size:
            local_indices = torch.arange(len(self.rows), device="cpu")
            weights = (
                torch.ones_like(local_indices, dtype=torch.float64) if self.weights is None else self.weights
            )
            output_indices, size = local_indices + self.first_index, self.row_count
            weights = weights * max(1.0, self.nonzero_weight_count / self.total_weight)
        else:
            jitter = torch.rand(size, generator=generator, dtype=torch.float64, device="cpu")
            # One position per stratum of the cumulative weight, of which this shard covers [low, high).
            positions = (torch.arange(size, device="cpu") + jitter) * (self.total_weight / size)
            shard_edges = jitter.new_tensor([0, *self.rank_weights]).cumsum(0)
            low, high = shard_edges[self.process_group.rank : self.process_group.rank + 2]
            output_indices = ((positions >= low) & (positions < high)).nonzero()[:, 0]
            positions = positions[output_indices] - low
            local_indices = (
                positions.long()
                if self.weights is None
                else torch.searchsorted(self.weights.cumsum(0), positions)
            )
            local_indices, weights = local_indices.clamp(max=len(self.rows) - 1), torch.ones_like(positions)
        dtype = get_widest_float_dtype(self.process_group.device)
        if self.process_group.size == 1:
            x = self._load_rows(local_indices[weights > 0], dtype)
            return x, cast_like(weights[weights > 0], x)
        table = torch.zeros(size, self.dim + 1, dtype=dtype, device=self.process_group.device)
        local_table = torch.cat(
            [self._load_rows(local_indices, table.dtype), cast_like(weights[:, None], table)], 1
        )
        table[copy_to_device(output_indices, table.device)] = local_table
        [table] = self.process_group.all_reduce_sum([table])
        table = table[table[:, -1] > 0]
        return table[:, :-1], table[:, -1]

    def compute_fingerprint(self) -> list[float]:
        """Return the row count, total weight and a statistic of a few rows, which tolerates rounding."""
        x, weights = self.draw_subsample(_FINGERPRINT_ROW_COUNT, torch.Generator().manual_seed(0))
        return [self.row_count, self.total_weight, float(f"{weights @ x.square().nansum(1):.4g}")]

    def compute_checksum(self) -> int:
        """Return a checksum of every row and weight, which does not depend on the number of processes."""
        if isinstance(self.rows, Patches):
            checksum = compute_row_checksum(self.rows.pixels[:, None])
        else:
            checksum = sum(
                compute_row_checksum(self.rows[block_slice], self.first_index + block_slice.start)
                for block_slice in self._list_block_slices()
            )
        if self.weights is not None:  # Relative to unit weights, which equal no weights.
            weights = self.weights[:, None]
            checksum += compute_row_checksum(weights, self.first_index)
            checksum -= compute_row_checksum(torch.ones_like(weights), self.first_index)
        return reduce_checksum(checksum, self.process_group)

    def _list_block_slices(self) -> list[slice]:
        return [slice(i, i + self.block_size) for i in range(0, max(len(self.rows), 1), self.block_size)]

    def _load_rows(self, selector: Tensor | slice, dtype: torch.dtype | None = None) -> Tensor:
        if isinstance(self.rows, np.ndarray):
            selected = self.rows[selector if isinstance(selector, slice) else selector.numpy()]
            x = torch.from_numpy(
                np.require(selected, np.result_type(selected.dtype, np.float32), ["C", "W", "E"])
            )
        elif isinstance(self.rows, Tensor) and isinstance(selector, Tensor):
            x = self.rows.index_select(0, copy_to_device(selector, self.rows.device))
        else:
            x = self.rows[selector]
        dtype = dtype or self.dtype
        # Downcast before the transfer and upcast after it, to minimise the bytes transferred.
        narrowed = x.to(dtype) if x.itemsize > dtype.itemsize else x
        return narrowed.to(self.process_group.device).to(dtype)


def load_batched_rows(
    data: Any, weights: Any, batch_shape: tuple[int, ...], dim: int, device: torch.device
) -> tuple[Tensor, Tensor]:
    """Convert `data` (n, *batch_shape, d) and `weights` (n, *batch_shape) for a batch of mixtures.

    Return them in the device's widest float dtype, with shapes (*batch_shape, n, d) and (*batch_shape, n).
    """
    x = data.detach() if isinstance(data, Tensor) else torch.tensor(tables.as_array(data), device="cpu")
    if x.shape[1:] != (*batch_shape, dim) or x.is_complex():
        expected_shape = ", ".join(map(str, ("n", *batch_shape, dim)))
        raise ValueError(f"data must be real, of shape ({expected_shape}), got {x.dtype} {tuple(x.shape)}")
    weights = torch.ones(x.shape[:-1]) if weights is None else _validate_weights(weights, *x.shape[:-1])
    x, weights = (
        copy_to_device(t, device, get_widest_float_dtype(device)).movedim(0, len(batch_shape))
        for t in (x, weights)
    )
    if not weights.any(-1).all():
        raise ValueError("a member of the batch has no rows whose weight is above zero")
    if not weights.all():  # Overwrite padding with a real row, so that it cannot affect initialisation.
        x = x.where(weights[..., None] > 0, x.take_along_dim(weights.argmax(-1)[..., None, None], -2))
    tables.check_finite(x)
    # Scale each member's weights to sum to its effective row count, as in `Samples`.
    return x.contiguous(), weights * (weights.count_nonzero(-1) / weights.sum(-1)).clamp(min=1)[..., None]


def _create_ordered_loader(loader: DataLoader, weights: Any) -> tuple[DataLoader, Tensor]:
    """Return a loader of the rows that `loader` samples, in index order, and the weights of those rows."""
    weights = _validate_weights(weights, len(loader.dataset))  # type: ignore[arg-type]
    if loader.batch_sampler is None:
        raise ValueError("weights cannot be matched to the rows of a DataLoader with batch_size=None")
    indices = sorted(int(index) for batch in loader.batch_sampler for index in batch)
    ordered = DataLoader(
        loader.dataset,
        loader.batch_size or LOADER_BATCH_SIZE,
        sampler=indices,
        generator=torch.Generator(),
        collate_fn=loader.collate_fn,
        num_workers=loader.num_workers,
        worker_init_fn=loader.worker_init_fn,
    )
    return ordered, weights[indices]


def _to_indexable_rows(data: Any, dim: int, dtype: torch.dtype) -> Tensor | np.ndarray | Patches:
    """Return rows with random access. Datasets and loaders are read once, into a temporary file."""
    if isinstance(data, TensorDataset):
        data = data.tensors[0]
    if isinstance(data, Patches):
        _check_shape(data[:1].shape, dim)
        return data
    if is_row_source(data):
        batches = iterate_row_batches(data, dim)
        blocks = (x if isinstance(x, Tensor) else tables.as_tensor(x, allow_missing=True) for x in batches)
        if (first_block := next(blocks, None)) is None:
            return torch.empty(0, dim)
        checked_blocks = (
            torch.as_tensor(_to_indexable_rows(x, dim, dtype)) for x in chain([first_block], blocks)
        )
        return spool_to_file(
            checked_blocks, dtype if _is_exact_in_float32(first_block) else torch.float64
        ).view(-1, dim)
    if isinstance(data, Tensor) and data.is_complex():
        raise TypeError(f"data must be real numbers, got {data.dtype}")
    rows = data.detach() if isinstance(data, Tensor) else tables.as_array(data)
    _check_shape(rows.shape, dim)
    return rows


def _is_exact_in_float32(rows: Tensor | np.ndarray) -> bool:
    """Whether float32 represents every value of `rows.dtype`."""
    is_float = rows.is_floating_point() if isinstance(rows, Tensor) else rows.dtype.kind == "f"
    return rows.itemsize <= (4 if is_float else 2)


def _check_shape(shape: tuple[int, ...], dim: int) -> None:
    if len(shape) != 2 or shape[1] != dim:
        raise ValueError(f"the model needs data of shape (n, {dim}), got {tuple(shape)}")


def _validate_weights(weights: Any, *shape: int) -> Tensor:
    if not isinstance(weights, Tensor):
        weights = torch.tensor(np.ma.filled(np.ma.asarray(weights, dtype=float), np.nan).copy(), device="cpu")
    weights = weights.detach().cpu().double()
    if weights.shape != shape:
        count = " × ".join(map(str, shape))
        raise ValueError(f"expected one weight for each of {count} rows, got shape {tuple(weights.shape)}")
    if not (is_valid := weights.isfinite() & (weights >= 0)).all():
        raise ValueError(
            f"weights must be finite and non-negative, without NaN, got {float(weights[~is_valid][0])}"
        )
    return weights
