# mypy: allow-untyped-defs
"""Tables of δ with shape (K, n), and the scores, log-sum-exp and row lists that are computed from them.

Tables are small enough for 32-bit offsets.
"""

from typing import NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

from stm.kernels.fused.approximations import exp, log1p
from stm.kernels.fused.layout import launch, to_contiguous_float
from stm.numerics.families import Family, StudentT

MAX_SEGMENT_LENGTH = 2**15  # rows that one program lists for one component
SCAN_BLOCK_ROWS = 1024  # rows in each iteration of such a program
_MIN_PROGRAMS = 1024  # several waves on a large GPU
TABLE_BLOCK_ROWS, UNROLL_FACTOR = 512, 4  # of the kernels that loop over all components of a table
ROW_ALIGNMENT = 32  # of a table's stride, so that loads are vectorised
_SEGMENT_ALIGNMENT = 16  # Triton specialises on multiples of this
MAX_SCORE = tl.constexpr(3e38)  # near the largest float32


class ScoreParameters(NamedTuple):
    """score_k = bias_k + log_kernel(δ). `nu` is None for Gaussians."""

    bias: Tensor
    nu: Tensor | None

    @classmethod
    def from_family(cls, bias: Tensor, family: Family) -> ScoreParameters:
        return cls(
            to_contiguous_float(bias),
            to_contiguous_float(family.nu) if isinstance(family, StudentT) else None,
        )


class LogSumExpState(NamedTuple):
    """For each row: its highest score, Σ exp(score − peak), and the component with that score."""

    peaks: Tensor
    totals: Tensor
    labels: Tensor

    @classmethod
    def allocate(cls, like: Tensor, row_count: int) -> LogSumExpState:
        peaks, totals = allocate_table(like, 2, row_count)
        return cls(peaks, totals, like.new_empty(row_count, dtype=torch.long))

    @property
    def log_prob(self) -> Tensor:
        return self.peaks + self.totals.log()


class RowIndexLists(NamedTuple):
    """A list of row indices for each segment of the rows and each component."""

    rows: Tensor  # (segments, K, segment_length)
    lengths: Tensor  # (segments, K)

    @classmethod
    def allocate(cls, table: Tensor, max_segment_count: int | None = None) -> RowIndexLists:
        """Lists for `table` (K, n). The segment count never decreases as n grows."""
        component_count, row_count = table.shape
        min_segment_count = min(
            triton.cdiv(_MIN_PROGRAMS, component_count), triton.cdiv(row_count, SCAN_BLOCK_ROWS)
        )
        segment_count = min(
            max(triton.cdiv(row_count, MAX_SEGMENT_LENGTH), min_segment_count), max_segment_count or row_count
        )
        segment_length = triton.cdiv(row_count, _SEGMENT_ALIGNMENT * segment_count) * _SEGMENT_ALIGNMENT
        rows = table.new_empty(segment_count, component_count, segment_length, dtype=torch.int32)
        return cls(rows, rows.new_empty(segment_count, component_count))

    @property
    def launch_grid(self) -> tuple[int, ...]:
        """(K, segments), so that the programs that read one segment run together."""
        return self.lengths.shape[::-1]


def allocate_table(
    like: Tensor, component_count: int, row_count: int, buffer: Tensor | None = None
) -> Tensor:
    """An uninitialised (component_count, row_count) with a padded stride. Kernels may read the padding."""
    stride = triton.cdiv(row_count, ROW_ALIGNMENT) * ROW_ALIGNMENT
    return (like.new_empty(component_count * stride) if buffer is None else buffer).as_strided(
        (component_count, row_count), (stride, 1)
    )


@triton.jit
def get_list_index():
    """This program's component, and the flat index of its list."""
    component = tl.program_id(0)
    return component, tl.program_id(1) * tl.num_programs(0) + component


@triton.jit
def compute_list_positions(length, is_selected):
    """The positions at which the selected rows are appended to a list of `length`, and its new length."""
    ones = is_selected.to(tl.int32)
    return length + tl.cumsum(ones, 0) - 1, length + tl.sum(ones)


@triton.jit
def compute_score(delta, bias_ptr, nu_ptr, component, DIM: tl.constexpr):
    if nu_ptr is None:
        score = tl.load(bias_ptr + component) - 0.5 * delta
    else:
        nu = tl.load(nu_ptr + component)
        score = tl.load(bias_ptr + component) - 0.5 * (nu + DIM) * log1p(delta * (1 / nu))
    return score


@triton.jit
def update_logsumexp(score, component, peak, total, label):
    """The running (peak, total, label) after one more `score`."""
    is_better = score > peak
    ratio = exp(-tl.abs(score - peak))
    return (
        tl.where(is_better, score, peak),
        tl.where(is_better, total * ratio + 1, total + ratio),
        tl.where(is_better, component, label),
    )


@triton.jit
def initialise_logsumexp(BLOCK_ROWS: tl.constexpr):
    """The initial (peak, total, label). The peak is finite, so that a score of −∞ causes no NaN."""
    return (
        tl.full((BLOCK_ROWS,), -MAX_SCORE, tl.float32),
        tl.zeros((BLOCK_ROWS,), tl.float32),
        tl.zeros((BLOCK_ROWS,), tl.int32),
    )


@triton.jit(do_not_specialize=["row_count", "component_count"])
def _reduce_table_kernel(
    table_ptr,
    bias_ptr,
    nu_ptr,
    peaks_ptr,
    totals_ptr,
    labels_ptr,
    row_count,
    component_count,
    table_stride,
    DIM: tl.constexpr,
    BLOCK_ROWS: tl.constexpr,
    UNROLL_FACTOR: tl.constexpr,
):
    rows = tl.program_id(0) * BLOCK_ROWS + tl.arange(0, BLOCK_ROWS)
    peak, total, label = initialise_logsumexp(BLOCK_ROWS)
    for component in tl.range(component_count, loop_unroll_factor=UNROLL_FACTOR):
        delta = tl.load(table_ptr + component * table_stride + rows, rows < table_stride, 0.0)
        peak, total, label = update_logsumexp(
            compute_score(delta, bias_ptr, nu_ptr, component, DIM), component, peak, total, label
        )
    tl.store(peaks_ptr + rows, peak, rows < row_count)
    tl.store(totals_ptr + rows, total, rows < row_count)
    tl.store(labels_ptr + rows, label, rows < row_count)


def reduce_table(table: Tensor, parameters: ScoreParameters, dim: int) -> LogSumExpState:
    component_count, row_count = table.shape
    state = LogSumExpState.allocate(table, row_count)
    launch(_reduce_table_kernel, triton.cdiv(row_count, TABLE_BLOCK_ROWS))(
        table,
        *parameters,
        *state,
        row_count,
        component_count,
        table.stride(0),
        dim,
        TABLE_BLOCK_ROWS,
        UNROLL_FACTOR,
    )
    return state
