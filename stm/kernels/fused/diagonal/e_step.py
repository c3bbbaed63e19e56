"""Scores and E-step statistics for diagonal and spherical scatter, with no n × K intermediate.

The first pass computes log p(x), and the second scores the rows again and accumulates their moments. The
kernels of every precision are launched, and those that the device did not select return immediately.
"""

from collections.abc import Iterator
from functools import reduce
from operator import add
from typing import Any, cast

import torch
import triton
from torch import Tensor

from stm.kernels.diagonal_variants import get_batch_shape, select_variant
from stm.kernels.fused.diagonal.half import HalfRows, accumulate_half_rows_kernel, score_half_rows_kernel
from stm.kernels.fused.diagonal.operands import (
    DIRECT,
    SPLIT,
    Data,
    Parameters,
    get_padded_dim,
    prepare_operands,
)
from stm.kernels.fused.diagonal.reduction import (
    REDUCED_COLUMNS,
    REDUCED_COMPONENTS,
    PartialSums,
    get_channel_count,
    reduce_statistics_kernel,
)
from stm.kernels.fused.diagonal.routing import (
    LIST_BLOCK,
    ROW_GROUP,
    SAMPLE_SIZE,
    Routing,
    RowScores,
    list_direct_rows_kernel,
    select_precision_kernel,
)
from stm.kernels.fused.diagonal.single import accumulate_single_rows_kernel, score_single_rows_kernel
from stm.kernels.fused.diagonal.tiling import MAX_TILE_ROWS, TileConfig, get_processor_count, select_tiling
from stm.kernels.fused.layout import launch
from stm.kernels.operands import Components, Statistics
from stm.kernels.separable import DiagonalScatter
from stm.numerics.families import StudentT

MAX_CHUNK_ROWS = 2**20  # B n in one E-step launch, which bounds the float16 features to 512 MiB
MAX_SUM_BYTES = 2**27  # for each of the two buffers of partial sums, unless one split is larger


class EStep:
    """The operands of one call, with the batch axes flattened, and the launches that use them."""

    def __init__(self, x: Tensor, components: Components, allow_half: bool) -> None:
        scatter, family = cast(DiagonalScatter, components.scatter), components.family
        self.batch_shape = get_batch_shape(x, components)
        self.batch_size = self.batch_shape.numel()
        row_count, (self.component_count, dim) = x.shape[-2], components.means.shape[-2:]
        self.x = self.flatten_batch(x if x.stride(-1) == 1 else x.contiguous(), row_count, dim)
        self.parameters = Parameters(
            self.flatten_batch(components.bias, self.component_count).contiguous(),
            self.flatten_batch(family.nu, self.component_count).contiguous()
            if isinstance(family, StudentT)
            else None,
            self.flatten_batch(components.means, self.component_count, dim).contiguous(),
            self.flatten_batch(scatter.entries, self.component_count, dim).contiguous(),
        )
        variant = select_variant(x, components)
        self.uses_products, self.uses_half = variant.uses_products, variant.uses_half and allow_half
        self.spherical, self.padded_dim = scatter.isotropic, get_padded_dim(dim)
        self.tiling = select_tiling(self.component_count, self.padded_dim, self.spherical)
        self.padded_count = self.tiling.get_padded_count(self.component_count)
        self.operands = prepare_operands(
            self.parameters, self.padded_count, self.spherical, self.uses_products
        )
        self.shape_constants = {"DIM": dim, "PADDED_DIM": self.padded_dim, "SPHERICAL": self.spherical}
        self.constants = {"STUDENT": isinstance(family, StudentT), **self.shape_constants}

    def flatten_batch(self, tensor: Tensor, *shape: int) -> Tensor:
        return tensor.expand(*self.batch_shape, *shape).reshape(self.batch_size, *shape)

    def restore_batch(self, tensor: Tensor) -> Tensor:
        return tensor.view((*self.batch_shape, *tensor.shape[1:]))

    def allocate(self, *shape: int, dtype: torch.dtype = torch.float32) -> Tensor:
        return self.x.new_empty(self.batch_size, *shape, dtype=dtype)

    def split_rows(self, weights: Tensor | None) -> Iterator[Data]:
        """Chunks of about equal size."""
        row_count = self.x.shape[1]
        chunk_count = triton.cdiv(row_count, max(MAX_CHUNK_ROWS // self.batch_size, MAX_TILE_ROWS))
        chunk_rows = _pad_rows(triton.cdiv(row_count, chunk_count))
        for start in range(0, row_count, chunk_rows):
            rows = slice(start, start + chunk_rows)
            yield _make_data(self.x[:, rows], None if weights is None else weights[:, rows])

    def score_rows(
        self,
        data: Data,
        half_rows: HalfRows | None = None,
        labels: Tensor | None = None,
        log_joint: Tensor | None = None,
    ) -> tuple[RowScores, Routing | None]:
        """The first pass. It also fills the outputs that are given."""
        row_count = data.x.shape[1]
        padded_row_count = _pad_rows(row_count)
        scores, routing = RowScores(self.allocate(padded_row_count), self.allocate(padded_row_count)), None
        if self.uses_products:
            routing = Routing(
                self.allocate(dtype=torch.int32),
                self.allocate(padded_row_count, dtype=torch.int8),
                self.allocate(padded_row_count // ROW_GROUP.value, dtype=torch.int32),
                self.allocate(padded_row_count, dtype=torch.int32),
                self.allocate(dtype=torch.int32),
            )
            self._select_precision(data, routing, scores, half_rows)
            self._score_single(SPLIT.value, data, routing, scores, labels, log_joint)
            launch(list_direct_rows_kernel, triton.cdiv(row_count, LIST_BLOCK.value), self.batch_size)(
                routing, row_count, padded_row_count
            )
        self._score_single(DIRECT.value, data, routing, scores, labels, log_joint)
        return scores, routing

    def _select_precision(
        self, data: Data, routing: Routing, scores: RowScores, half_rows: HalfRows | None
    ) -> None:
        """Run the first pass at HALF if it is in use, and write `routing.precision`."""
        sizes = row_count, _, _ = data.x.shape[1], scores.peaks.shape[1], self.padded_count
        sample_step = triton.cdiv(row_count, SAMPLE_SIZE.value) | 1  # odd, against periodic data
        sample_scores = None
        if self.uses_half:
            tile = self.tiling.half_scores
            launch(score_half_rows_kernel, triton.cdiv(row_count, tile.rows), self.batch_size)(
                data,
                self.operands,
                routing,
                scores,
                half_rows,
                *sizes,
                **self.constants,
                **tile.get_options(),
            )
            sample_scores = RowScores(self.allocate(SAMPLE_SIZE.value), self.allocate(SAMPLE_SIZE.value))
            self._score_single(
                SPLIT.value, _make_data(data.x[:, ::sample_step]), routing, sample_scores, is_sample=True
            )
        launch(select_precision_kernel, self.batch_size)(
            self.operands,
            routing,
            scores,
            sample_scores,
            *sizes,
            triton.cdiv(row_count, sample_step),
            sample_step,
        )

    def _score_single(
        self,
        precision: int,
        data: Data,
        routing: Routing | None,
        scores: RowScores,
        labels: Tensor | None = None,
        log_joint: Tensor | None = None,
        is_sample: bool = False,
    ) -> None:
        tile = self.tiling.split_scores if precision == SPLIT.value else self.tiling.direct_scores
        row_count = data.x.shape[1]
        launch(score_single_rows_kernel, self._get_program_count(tile, row_count, 1), self.batch_size)(
            *(_make_data(data.x), self.operands, routing, scores, labels, log_joint),
            *(
                row_count,
                scores.peaks.shape[1],
                self.component_count,
                self.padded_count,
                int(is_sample),
                precision,
            ),
            **self.constants,
            **tile.get_options(),
        )

    def _get_program_count(self, tile: TileConfig, row_count: int, block_count: int) -> int:
        """The number of programs that divide the rows, for each of `block_count` blocks of components."""
        program_count = get_processor_count(self.x.device) * tile.programs_per_processor
        return max(
            1, min(triton.cdiv(row_count, tile.rows), program_count // (block_count * self.batch_size))
        )

    def _get_grid(self, tile: TileConfig, row_count: int) -> tuple[int, int, int]:
        """(blocks of components, splits, B) for the second pass."""
        block_count = triton.cdiv(self.component_count, tile.components)
        split_bytes = (
            4 * self.batch_size * get_channel_count(self.padded_dim, self.spherical) * self.padded_count
        )
        split_count = min(self._get_program_count(tile, row_count, block_count), MAX_SUM_BYTES // split_bytes)
        return block_count, max(split_count, 1), self.batch_size

    def _allocate_sums(self, split_count: int) -> PartialSums:
        sums = self.allocate(
            split_count, get_channel_count(self.padded_dim, self.spherical), self.padded_count
        )
        return PartialSums(sums, *sums.stride()[:2])

    def _allocate_half_rows(self, data: Data) -> HalfRows:
        padded_row_count = _pad_rows(data.x.shape[1])
        linear = self.allocate(padded_row_count, self.padded_dim, dtype=torch.float16)
        return HalfRows(
            linear,
            linear if self.spherical else torch.empty_like(linear),
            self.allocate(padded_row_count),
            self.allocate(padded_row_count),
            self.allocate(padded_row_count),
        )

    def compute_statistics(self, data: Data) -> Statistics:
        """Both passes and the reduction, for one chunk of rows."""
        half_rows = self._allocate_half_rows(data) if self.uses_half else None
        scores, routing = self.score_rows(data, half_rows)
        (_, row_count, dim), tiling = data.x.shape, self.tiling
        sizes = row_count, scores.peaks.shape[1], self.padded_count
        half_grid, split_grid, direct_grid = (
            self._get_grid(tile, row_count)
            for tile in (tiling.half_sums, tiling.split_sums, tiling.direct_sums)
        )

        def accumulate(precision: Any, tile: TileConfig, grid: tuple[int, ...], sums: PartialSums) -> None:
            launch(accumulate_single_rows_kernel, *grid)(
                *(data, self.operands, routing, scores, sums, *sizes, precision.value),
                **self.constants,
                **tile.get_options(),
            )

        product_sums, direct_sums = None, self._allocate_sums(direct_grid[1])
        if self.uses_products:
            product_sums = self._allocate_sums(max(half_grid[1] if self.uses_half else 0, split_grid[1]))
            if self.uses_half:
                launch(accumulate_half_rows_kernel, *half_grid)(
                    *(self.operands, routing, half_rows, product_sums, *sizes),
                    WEIGHTED=data.weights is not None,
                    **self.constants,
                    **tiling.half_sums.get_options(),
                )
            accumulate(SPLIT, tiling.split_sums, split_grid, product_sums)
        accumulate(DIRECT, tiling.direct_sums, direct_grid, direct_sums)

        masses = self.x.new_empty(3, *self.batch_shape, self.component_count, dtype=torch.float64)
        moments = masses.new_empty(2, *self.batch_shape, self.component_count, dim)
        blocks = (
            triton.cdiv(self.component_count, REDUCED_COMPONENTS.value),
            triton.cdiv(dim, REDUCED_COLUMNS.value),
        )
        launch(reduce_statistics_kernel, *blocks, self.batch_size)(
            *(self.parameters, self.operands, routing, product_sums, direct_sums, masses, moments),
            *(
                row_count,
                self.component_count,
                self.padded_count,
                half_grid[1],
                split_grid[1],
                direct_grid[1],
            ),
            DIRECT_BLOCK_ROWS=tiling.direct_sums.rows,
            **self.shape_constants,
        )
        log_density = _get_log_prob(scores, row_count).double()
        log_likelihood = (log_density if data.weights is None else log_density.mul_(data.weights)).sum(1)
        mass, scaled_mass, log_scaled_mass = masses
        return Statistics(
            self.restore_batch(log_likelihood),
            mass,
            scaled_mass,
            log_scaled_mass,
            moments[0],
            moments[1, ..., None],
        )


def _pad_rows(row_count: int) -> int:
    return triton.cdiv(row_count, MAX_TILE_ROWS) * MAX_TILE_ROWS


def _make_data(x: Tensor, weights: Tensor | None = None) -> Data:
    """The batch strides of a single mixture are 0, so that the kernels are not specialised on its n."""
    if len(x) == 1:
        return Data(x, 0, x.stride(1), weights, 0)
    return Data(x, x.stride(0), x.stride(1), weights, 0 if weights is None else weights.stride(0))


def _get_log_prob(scores: RowScores, row_count: int) -> Tensor:
    return scores.peaks[:, :row_count] + scores.log_totals[:, :row_count]


def compute_log_joint(x: Tensor, components: Components) -> Tensor:
    step = EStep(x, components, allow_half=False)
    result = step.allocate(x.shape[-2], step.component_count)
    step.score_rows(_make_data(step.x), log_joint=result)
    return step.restore_batch(result)


def compute_log_prob(x: Tensor, components: Components) -> Tensor:
    step = EStep(x, components, allow_half=True)
    scores, _ = step.score_rows(_make_data(step.x))
    return step.restore_batch(_get_log_prob(scores, x.shape[-2]))


def predict_labels(x: Tensor, components: Components) -> Tensor:
    step = EStep(x, components, allow_half=False)
    labels = step.allocate(x.shape[-2], dtype=torch.long)
    step.score_rows(_make_data(step.x), labels=labels)
    return step.restore_batch(labels)


def compute_statistics(x: Tensor, components: Components, weights: Tensor | None = None) -> Statistics:
    step = EStep(x, components, allow_half=True)
    if weights is not None:
        weights = step.flatten_batch(weights.float(), x.shape[-2])
        weights = weights if weights.stride(1) == 1 else weights.contiguous()
    return reduce(add, map(step.compute_statistics, step.split_rows(weights)))
