# mypy: allow-untyped-defs
"""log π_k f_k(x) for rows or patches, with each row's log-sum-exp and best component."""

import math
from collections.abc import Iterator
from typing import NamedTuple

import torch
import torch.nn.functional as F
import triton
import triton.language as tl
from torch import Tensor

from stm.kernels.fused import screening
from stm.kernels.fused.distance_tables import (
    ROW_ALIGNMENT,
    LogSumExpState,
    ScoreParameters,
    allocate_table,
    compute_score,
    initialise_logsumexp,
    reduce_table,
    update_logsumexp,
)
from stm.kernels.fused.layout import (
    compute_patch_offsets,
    launch,
    make_columns_contiguous,
    to_contiguous_float,
)
from stm.kernels.fused.screening import ScreeningOperands
from stm.kernels.fused.tiles import get_column_blocks
from stm.kernels.fused.whitening import Whitening, load_row_block, whiten_block, whiten_rows
from stm.kernels.operands import Components, PatchScorer
from stm.numerics.patch_grids import PatchGrid

MIN_SCREENED_COMPONENTS = 32  # with fewer, the passes over the table cost more than screening saves
MAX_TABLE_ENTRIES = 2**28  # in one table
BLOCK_ROWS = 128  # with fewer, loading each whitener would take longer than its products


def _get_launch_options(block_count: int, reads_patches: bool) -> dict[str, int]:
    if block_count == 1:  # two programs then fit a multiprocessor, so one can multiply while the other splits
        return {"num_warps": 8, "num_stages": 3, "maxnreg": 128}
    # Prefetching wide patches would exceed the shared memory of sm_86.
    return {"num_warps": 8, "num_stages": 1 if reads_patches and block_count > 2 else 2}


@triton.jit
def _to_accumulator_layout(tile):
    """`tile` in the register layout of a product's result.

    Tensor cores then read operands that are computed from it directly from registers. A loaded tile would
    pass through shared memory for every component.
    """
    return tl.dot(tl.zeros((tile.shape[0], 16), tl.float16), tl.zeros((16, tile.shape[1]), tl.float16), tile)


@triton.jit
def _compute_squared_norm(
    whitened, centres_ptr, component, block, BLOCK_WIDTH: tl.constexpr, BLOCK_COUNT: tl.constexpr
):
    if centres_ptr is not None:
        block_ptr = centres_ptr + (tl.cast(component, tl.int64) * BLOCK_COUNT + block) * BLOCK_WIDTH
        whitened -= tl.load(block_ptr + tl.arange(0, BLOCK_WIDTH))[None, :]
    return tl.sum(whitened * whitened, 1)


@triton.jit(do_not_specialize=["row_count", "component_count", "x_row_stride", "table_stride"])
def _score_rows_kernel(
    x_ptr,
    corner_offsets_ptr,
    pixel_offsets_ptr,
    whitening,
    centres_ptr,
    bias_ptr,
    nu_ptr,
    table_ptr,
    peaks_ptr,
    totals_ptr,
    labels_ptr,
    row_count,
    component_count,
    x_row_stride,
    table_stride,
    WRITES_SCORES: tl.constexpr,
    DIM: tl.constexpr,
    ROW_LENGTH: tl.constexpr,
    CHANNEL_PIXELS: tl.constexpr,
    BLOCK_ROWS: tl.constexpr,
    BLOCK_WIDTH: tl.constexpr,
    BLOCK_COUNT: tl.constexpr,
):
    """Score a tile of rows. Any table receives δ (K, n), or the scores (n, K) if WRITES_SCORES."""
    rows = tl.program_id(0).to(tl.int64) * BLOCK_ROWS + tl.arange(0, BLOCK_ROWS)
    is_valid = rows < row_count
    clamped_rows = tl.minimum(rows, row_count - 1)
    row_ptrs = x_ptr + (
        tl.load(corner_offsets_ptr + clamped_rows) if CHANNEL_PIXELS else clamped_rows * x_row_stride
    )
    # Rows of one or two blocks stay in registers. Wider ones are read again for each component.
    if BLOCK_COUNT <= 2:
        left = _to_accumulator_layout(
            load_row_block(row_ptrs, pixel_offsets_ptr, 0, ROW_LENGTH, CHANNEL_PIXELS, BLOCK_WIDTH)
        )
    if BLOCK_COUNT == 2:
        right = _to_accumulator_layout(
            load_row_block(row_ptrs, pixel_offsets_ptr, 1, ROW_LENGTH, CHANNEL_PIXELS, BLOCK_WIDTH)
        )

    peak, total, label = initialise_logsumexp(BLOCK_ROWS)
    for component in range(component_count):
        delta = tl.zeros((BLOCK_ROWS,), tl.float32)
        if BLOCK_COUNT <= 2:
            for block in tl.static_range(BLOCK_COUNT):
                whitened = whiten_block(left, whitening, component, 0, block, BLOCK_WIDTH, BLOCK_COUNT)
                if BLOCK_COUNT == 2 and (CHANNEL_PIXELS > 0 or block == 1):
                    whitened += whiten_block(right, whitening, component, 1, block, BLOCK_WIDTH, BLOCK_COUNT)
                delta += _compute_squared_norm(
                    whitened, centres_ptr, component, block, BLOCK_WIDTH, BLOCK_COUNT
                )
        else:
            for block in range(BLOCK_COUNT):
                whitened = whiten_rows(
                    row_ptrs,
                    pixel_offsets_ptr,
                    whitening,
                    component,
                    block,
                    ROW_LENGTH,
                    CHANNEL_PIXELS,
                    BLOCK_WIDTH,
                    BLOCK_COUNT,
                )
                delta += _compute_squared_norm(
                    whitened, centres_ptr, component, block, BLOCK_WIDTH, BLOCK_COUNT
                )
        score = compute_score(delta, bias_ptr, nu_ptr, component, DIM)
        if WRITES_SCORES:
            tl.store(table_ptr + rows * table_stride + component, score, is_valid)
        elif table_ptr is not None:
            tl.store(table_ptr + tl.cast(component, tl.int64) * table_stride + rows, delta, is_valid)
        peak, total, label = update_logsumexp(score, component, peak, total, label)
    tl.store(peaks_ptr + rows, peak, is_valid)
    tl.store(totals_ptr + rows, total, is_valid)
    tl.store(labels_ptr + rows, label, is_valid)


class Scorer(NamedTuple):
    """The kernel operands for scores of δ = ‖W_k (x − μ_k) − centre_k‖²."""

    whitening: Whitening
    parameters: ScoreParameters
    dim: int
    centres: Tensor | None = None
    screening: ScreeningOperands | None = None

    @classmethod
    def from_components(cls, components: Components, may_screen: bool = True) -> Scorer:
        whitening = Whitening.from_whiteners(components.whiteners, components.means)
        component_count, dim = components.means.shape
        operands = None
        if may_screen and dim <= screening.MAX_DIM and component_count >= MIN_SCREENED_COMPONENTS:
            operands = ScreeningOperands.from_components(components, whitening.scales.shape[1])
        parameters = ScoreParameters.from_family(components.bias, components.family)
        return cls(whitening, parameters, dim, screening=operands)

    def score_exactly(
        self,
        x: Tensor,
        table: Tensor | None = None,
        grid: PatchGrid | None = None,
        writes_scores: bool = False,
    ) -> LogSumExpState:
        """Score the rows of x without screening, or its patches if `grid` is given.

        `table` receives δ (K, n), or the scores (n, K) if `writes_scores`.
        """
        if grid is None:
            x, corners, pixels, channel_pixels = make_columns_contiguous(x), None, None, 0
            row_count, row_length = x.shape
        else:
            x, (corners, pixels) = x.contiguous(), compute_patch_offsets(grid, x.device)
            row_count, row_length, channel_pixels = len(corners), len(pixels), len(pixels) // grid.shape[1]
        state, tiles = LogSumExpState.allocate(x, row_count), get_column_blocks(row_length)
        launch(_score_rows_kernel, triton.cdiv(row_count, BLOCK_ROWS))(
            *(x, corners, pixels, self.whitening, self.centres, *self.parameters, table, *state),
            *(row_count, len(self.parameters.bias), x.stride(0), 0 if table is None else table.stride(0)),
            WRITES_SCORES=writes_scores,
            DIM=self.dim,
            ROW_LENGTH=row_length,
            CHANNEL_PIXELS=channel_pixels,
            BLOCK_ROWS=BLOCK_ROWS,
            **tiles,
            **_get_launch_options(tiles["BLOCK_COUNT"], grid is not None),
        )
        return state

    def iterate_tables(
        self, x: Tensor, weights: Tensor | None
    ) -> Iterator[tuple[slice, Tensor, LogSumExpState]]:
        """Yield each chunk's rows, table of δ and log-sum-exp. The next chunk overwrites the table."""
        component_count = len(self.parameters.bias)
        chunk_count = triton.cdiv(len(x) * component_count, MAX_TABLE_ENTRIES)
        chunk_size = triton.cdiv(len(x), ROW_ALIGNMENT * chunk_count) * ROW_ALIGNMENT
        buffer = x.new_empty(component_count * chunk_size)
        for start in range(0, len(x), chunk_size):
            chunk = x[rows := slice(start, start + chunk_size)]
            table = allocate_table(x, component_count, len(chunk), buffer)
            if self.screening is None:
                yield rows, table, self.score_exactly(chunk, table)
            else:
                weight = None if weights is None else weights[rows]
                screening.fill_distance_table(
                    table, chunk, self.screening, self.whitening, self.parameters, weight
                )
                yield rows, table, reduce_table(table, self.parameters, self.dim)

    def compute_logsumexp(self, x: Tensor) -> LogSumExpState:
        if self.screening is None:
            return self.score_exactly(x)
        parts = [state for *_, state in self.iterate_tables(make_columns_contiguous(x), None)]
        return parts[0] if len(parts) == 1 else LogSumExpState(*map(torch.cat, zip(*parts, strict=True)))


def compute_log_joint(x: Tensor, components: Components) -> Tensor:
    table = x.new_empty(len(x), len(components.bias))
    Scorer.from_components(components, may_screen=False).score_exactly(x, table, writes_scores=True)
    return table


def compute_log_prob(x: Tensor, components: Components) -> Tensor:
    return Scorer.from_components(components).compute_logsumexp(x).log_prob


def predict_labels(x: Tensor, components: Components) -> Tensor:
    return Scorer.from_components(components).compute_logsumexp(x).labels


def score_patches(image: Tensor, grid: PatchGrid, patch_scorer: PatchScorer) -> Tensor:
    whitening, centres = Whitening.from_whiteners(patch_scorer.compute_whiteners()), patch_scorer.centres
    component_count, dim = len(patch_scorer.bias), len(patch_scorer.frame)
    if centres is not None:
        centres = F.pad(centres, (0, whitening.scales.shape[1] - dim))
    table = image.new_empty(len(image) * math.prod(grid.patch_counts), component_count)
    scorer = Scorer(
        whitening,
        ScoreParameters.from_family(patch_scorer.bias, patch_scorer.family),
        dim,
        to_contiguous_float(centres),
    )
    scorer.score_exactly(image, table, grid, writes_scores=True)
    return table
