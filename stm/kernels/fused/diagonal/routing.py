# mypy: allow-untyped-defs
"""Device-side choice of each mixture's precision, and the list of rows that are deferred to DIRECT."""

from typing import NamedTuple

import triton
import triton.language as tl
from torch import Tensor

from stm.kernels.fused.diagonal.operands import DIRECT, HALF, SPLIT, get_parameter_precision

ROW_GROUP = tl.constexpr(64)  # rows for each entry of `Routing.group_counts`
LIST_BLOCK = tl.constexpr(2048)  # rows or counts that a program reads at once
SAMPLE_SIZE = tl.constexpr(2048)  # rows on which HALF is compared with SPLIT
_MAX_MEAN_ERROR = tl.constexpr(5e-4)  # of log p(x) on that sample, in nats
_MAX_DEFERRED_FRACTION = tl.constexpr(1 / 16)  # above this, SPLIT for all rows is faster than HALF and DIRECT


class RowScores(NamedTuple):
    """(B, n′) each, for n′ padded rows: log p(x) = peak + log_total. The sum would round log_total away."""

    peaks: Tensor
    log_totals: Tensor


class Routing(NamedTuple):
    precision: Tensor  # (B,) HALF, SPLIT or DIRECT
    deferred: Tensor  # (B, n′) 1 for each row that HALF or SPLIT cannot score accurately
    group_counts: Tensor  # (B, n′ / ROW_GROUP) the sums of `deferred`
    direct_rows: Tensor  # (B, n′) the indices of the rows for DIRECT, in ascending order
    direct_count: Tensor  # (B,) their number


@triton.jit
def store_deferred(routing, batch, first_row, deferred, padded_row_count):
    """Record the mask `deferred` of the consecutive rows from `first_row`."""
    BLOCK_ROWS: tl.constexpr = deferred.shape[0]
    start = batch * padded_row_count + first_row
    tl.store(routing.deferred + start + tl.arange(0, BLOCK_ROWS), deferred.to(tl.int8))
    counts = tl.sum(tl.reshape(deferred.to(tl.int32), (BLOCK_ROWS // ROW_GROUP, ROW_GROUP)), 1)
    tl.store(routing.group_counts + start // ROW_GROUP + tl.arange(0, BLOCK_ROWS // ROW_GROUP), counts)


@triton.jit
def _count_deferred(routing, batch, end_row, padded_row_count):
    """The number of deferred rows in the groups that start before `end_row`."""
    group_count = tl.cdiv(end_row, ROW_GROUP)
    counts = tl.zeros((LIST_BLOCK,), tl.int32)
    for start in range(0, group_count, LIST_BLOCK):
        groups = start + tl.arange(0, LIST_BLOCK)
        counts += tl.load(
            routing.group_counts + batch * (padded_row_count // ROW_GROUP) + groups, groups < group_count, 0
        )
    return tl.sum(counts)


@triton.jit
def _load_log_prob(scores, offsets, mask):
    return tl.load(scores.peaks + offsets, mask, 0.0) + tl.load(scores.log_totals + offsets, mask, 0.0)


@triton.jit(do_not_specialize=["row_count", "sample_count", "sample_step"])
def select_precision_kernel(
    operands,
    routing,
    scores,
    sample_scores,
    row_count,
    padded_row_count,
    padded_count,
    sample_count,
    sample_step,
):
    """Keep HALF if it ran, deferred few rows, and has no bias against `sample_scores`, which SPLIT wrote.

    Parameters alone cannot exclude a bias: rows with few distinct values all have the same rounding errors.
    """
    batch = tl.program_id(0).to(tl.int64)
    precision = get_parameter_precision(operands, batch, padded_count)
    if sample_scores is None:
        precision = tl.maximum(precision, SPLIT)
    elif precision == HALF:
        samples = tl.arange(0, SAMPLE_SIZE)
        rows = batch * padded_row_count + samples * sample_step
        mask = tl.load(routing.deferred + rows, samples < sample_count, 1) == 0
        expected = _load_log_prob(sample_scores, batch * SAMPLE_SIZE + samples, mask)
        error = tl.sum(_load_log_prob(scores, rows, mask) - expected)
        deferred_count = _count_deferred(routing, batch, row_count, padded_row_count)
        is_unbiased = tl.abs(error) <= sample_count * _MAX_MEAN_ERROR
        precision = tl.where(
            is_unbiased & (deferred_count <= row_count * _MAX_DEFERRED_FRACTION), HALF, SPLIT
        )
    tl.store(routing.precision + batch, precision)


@triton.jit(do_not_specialize=["row_count"])
def list_direct_rows_kernel(routing, row_count, padded_row_count):
    """Compact the deferred rows, or all rows if the mixture's precision is DIRECT."""
    batch, first_row = tl.program_id(1).to(tl.int64), tl.program_id(0) * LIST_BLOCK
    rows = first_row + tl.arange(0, LIST_BLOCK)
    selected, offset = rows < row_count, first_row
    if tl.load(routing.precision + batch) != DIRECT:
        selected = tl.load(routing.deferred + batch * padded_row_count + rows, selected, 0) != 0
        offset = _count_deferred(routing, batch, first_row, padded_row_count)
    ends = offset + tl.cumsum(selected.to(tl.int32), 0)
    tl.store(routing.direct_rows + batch * padded_row_count + ends - 1, rows, selected)
    if tl.program_id(0) == tl.num_programs(0) - 1:
        tl.store(routing.direct_count + batch, tl.max(ends))


@triton.jit
def get_direct_count(routing, batch, row_count):
    """With no `routing`, DIRECT processes all rows."""
    return row_count if routing is None else tl.load(routing.direct_count + batch)
