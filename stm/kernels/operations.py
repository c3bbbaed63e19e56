"""The operations that have Triton kernels: what selects a variant, and how a sample of it is checked."""

from collections.abc import Callable, Hashable, Sequence
from dataclasses import replace
from typing import Any, NamedTuple

import torch
from torch import Tensor

from stm.kernels import diagonal_variants, e_step, gate_stage, patch_steps
from stm.kernels.dispatch import Operation
from stm.kernels.gate_stage import StageOperands
from stm.kernels.operands import Components, PatchFilters, PatchScorer, Statistics
from stm.kernels.separable import DiagonalScatter
from stm.numerics.families import Gaussian, StudentT
from stm.numerics.patch_grids import PatchGrid

MAX_DENSE_DIM = 320  # the largest d at which the kernels for full scatter are tested
# The largest gate whose tiles fit in registers: that of `stm.tune`, with up to 128 values in a patch.
_MAX_GATE_PIXELS, _MAX_GATE_FILTERS, _MAX_GATE_WIDTH = 128, 128, 64
# Mixtures whose E-step costs less than the launches that would prepare the tables of the other kernels.
# A pair is a row and a component. Above half of _MAX_SMALL_DIM, tiles are twice as wide and pairs cost 4×.
_MAX_SMALL_DIM, _MAX_SMALL_COMPONENTS, _MAX_SMALL_PAIRS = 32, 256, 2**23
_SAMPLE_ROWS = 208  # more than one tile, and not a multiple of one
_SAMPLE_PATCHES = 16  # along each axis
# The tolerances are far above the rounding of either path: the check is for a miscompiled kernel.
_SCORE_TOLERANCE, _RELATIVE_TOLERANCE = 0.1, 1e-2
_SCORE_QUANTILE = 0.98  # in float32, single rows can be ill-conditioned on both paths


def _measure_score_error(actual: Tensor, expected: Tensor, *_: Any) -> Tensor:
    errors = (actual - expected).abs() / (_SCORE_TOLERANCE + _RELATIVE_TOLERANCE / 10 * expected.abs())
    errors = errors.where(actual != expected, 0.0).flatten().sort().values  # both may be −∞
    return errors[round(_SCORE_QUANTILE * (len(errors) - 1))]


def _measure_relative_error(difference: Tensor, scale: Tensor) -> Tensor:
    return difference.double().norm() / (_RELATIVE_TOLERANCE * scale.double().norm() + 1e-300)


# Mixtures


def _get_dense_variant(x: Tensor, components: Components, *_: Any) -> Hashable:
    has_kernels = components.is_dense and type(components.family) in (Gaussian, StudentT)
    is_supported = has_kernels and x.shape[-1] <= MAX_DENSE_DIM
    return (components.means.shape, type(components.family)) if is_supported else None


def _sample_rows(x: Tensor, components: Components, *weights: Tensor | None) -> tuple[Any, ...]:
    """Evenly spaced rows."""
    return _select_rows(slice(None, None, -(-x.shape[-2] // _SAMPLE_ROWS)), x, components, *weights)


def _select_rows(rows: slice, x: Tensor, components: Components, *weights: Tensor | None) -> tuple[Any, ...]:
    """The arguments for these `rows`. Weights lose their sign, so that sums do not cancel."""
    sampled_weights = (w if w is None else w[..., rows].abs() for w in weights)
    return x[..., rows, :].contiguous(), components, *sampled_weights


def _get_diagonal_variant(x: Tensor, components: Components, weights: Tensor | None = None) -> Hashable:
    if not diagonal_variants.supports(x, components):
        return None
    uses_products, uses_half, _ = diagonal_variants.select_variant(x, components)
    types = type(components.scatter), type(components.family)
    return components.means.shape[-2:], types, uses_products, uses_half, weights is None


def _sample_diagonal_rows(x: Tensor, components: Components, *weights: Tensor | None) -> tuple[Any, ...]:
    """Evenly spaced rows, and enough of them to select the same kernels as x."""
    row_count = max(diagonal_variants.select_variant(x, components).min_row_count, _SAMPLE_ROWS)
    step = max(x.shape[-2] // row_count, 1)
    return _select_rows(slice(None, row_count * step, step), x, components, *weights)


def _measure_label_error(actual: Tensor, expected: Tensor, x: Tensor, components: Components) -> Tensor:
    """Compare the scores of the labels, since rounding may break near ties differently."""
    scores = e_step.compute_log_joint(x, components)
    labels = (t.clamp(0, scores.shape[-1] - 1)[..., None] for t in (actual, expected))
    return _measure_score_error(*(scores.gather(-1, t) for t in labels))


def _measure_statistics_error(actual: Statistics, expected: Statistics, *_: Any) -> Tensor:
    mass, scaled_mass = expected.mass, expected.scaled_mass
    scales = Statistics(
        expected.log_likelihood.abs() + mass.sum(-1),
        mass,
        scaled_mass,
        expected.log_scaled_mass.abs() + mass,
        (expected.second_moments.abs().sum() * scaled_mass.sum()).sqrt(),
        expected.second_moments,
    )
    errors = (actual + expected * -1).map(_measure_relative_error, scales)
    return torch.stack(errors.tensors()).max()


def compute_statistics(x: Tensor, components: Components, weights: Tensor | None) -> Statistics:
    return e_step.compute_statistics(x, components, weights, [])


class MixtureOperations(NamedTuple):
    log_joint: Operation[Tensor]
    log_prob: Operation[Tensor]
    predict: Operation[Tensor]
    statistics: Operation[Statistics]


def _define_mixture_operations(
    structure: str,
    module: str,
    get_variant: Callable[..., Hashable],
    take_sample: Callable[..., tuple[Any, ...]],
) -> MixtureOperations:
    def define_operation(
        name: str, torch_function: Callable[..., Any], measure_error: Callable[..., Tensor]
    ) -> Operation[Any]:
        """`module` has a Triton implementation with the name of `torch_function`."""
        path = f"{module}:{torch_function.__name__}"
        return Operation(
            f"{name} ({structure})", torch_function, path, get_variant, take_sample, measure_error
        )

    return MixtureOperations(
        log_joint=define_operation("log_joint", e_step.compute_log_joint, _measure_score_error),
        log_prob=define_operation("log_prob", e_step.compute_log_prob, _measure_score_error),
        predict=define_operation("predict", e_step.predict_labels, _measure_label_error),
        statistics=define_operation("statistics", compute_statistics, _measure_statistics_error),
    )


_DENSE = _define_mixture_operations("full scatter", "stm.kernels.fused", _get_dense_variant, _sample_rows)
_DIAGONAL = _define_mixture_operations(
    "diagonal scatter", "stm.kernels.fused.diagonal", _get_diagonal_variant, _sample_diagonal_rows
)


def get_mixture_operations(components: Components) -> MixtureOperations:
    return _DIAGONAL if isinstance(components.scatter, DiagonalScatter) else _DENSE


def _get_small_variant(x: Tensor, components: Components, weights: Tensor | None) -> Hashable:
    (component_count, dim), family = components.means.shape[-2:], type(components.family)
    if components.scatter.compact or family not in (Gaussian, StudentT):
        return None
    pair_count = x.shape[-2] * components.bias.numel() * (1 if dim <= _MAX_SMALL_DIM // 2 else 4)
    is_small = (
        dim <= _MAX_SMALL_DIM and component_count <= _MAX_SMALL_COMPONENTS and pair_count <= _MAX_SMALL_PAIRS
    )
    return (dim, family, weights is None) if is_small else None


SMALL_STATISTICS = Operation(
    "statistics (small mixtures)",
    lambda x, components, weights: get_mixture_operations(components).statistics(x, components, weights),
    "stm.kernels.fused.small_mixtures:compute_statistics",
    _get_small_variant,
    _sample_rows,
    _measure_statistics_error,
)


# Patches of a prior without a gate


def _get_scorer_variant(image: Tensor, grid: PatchGrid, scorer: PatchScorer) -> Hashable:
    if len(scorer.frame) > MAX_DENSE_DIM or type(scorer.family) not in (Gaussian, StudentT):
        return None
    return image.shape[1], scorer.frame.shape, type(scorer.family), scorer.centres is None


def _get_filter_variant(
    image: Tensor, grid: PatchGrid, choices: Tensor, _: Tensor, filters: PatchFilters
) -> Hashable:
    if filters.basis.shape[2] > MAX_DENSE_DIM:
        return None
    patch_layout = image.ndim, image.shape[1], grid.size, grid.stride
    return patch_layout, choices.shape[1], filters.shrinkage.shape[1:], filters.centres is None


def _sample_patches(image: Tensor, grid: PatchGrid, *arguments: Any) -> tuple[Any, ...]:
    """A corner of the first image, with the rows of each tensor in `arguments` that belong to it."""
    counts = [min(count, _SAMPLE_PATCHES) for count in grid.patch_counts]
    corner = image[(slice(1), slice(None), *(slice((n - 1) * grid.stride + grid.size) for n in counts))]

    def sample_table(table: Tensor) -> Tensor:
        return table.unflatten(0, (-1, *grid.patch_counts))[(0, *map(slice, counts))].flatten(0, -2)

    tables = (sample_table(t) if isinstance(t, Tensor) else t for t in arguments)
    return corner.contiguous(), replace(grid, shape=corner.shape), *tables


def _measure_image_error(actual: Tensor, expected: Tensor, image: Tensor, *_: Any) -> Tensor:
    """Relative to the change that the operation makes, and to the rounding of the pixels."""
    return _measure_relative_error(actual - expected, (expected - image).abs() + 1e-3 * image.abs())


SCORE_PATCHES = Operation(
    "patch scores",
    patch_steps.score_patches,
    "stm.kernels.fused:score_patches",
    _get_scorer_variant,
    _sample_patches,
    _measure_score_error,
)
FILTER_PATCHES = Operation(
    "patch filtering",
    patch_steps.filter_patches,
    "stm.kernels.fused:filter_patches",
    _get_filter_variant,
    _sample_patches,
    _measure_image_error,
)


# Gates


def _get_gate_variant(
    tile: Tensor, stages: Sequence[StageOperands], sigma: Tensor, features: Tensor, powers: Tensor | None
) -> Hashable:
    stage = stages[0]
    (component_count, pixel_count, rank), width = stage.bank.basis.shape, len(stage.skip_scale)
    is_supported = (
        tile.ndim == 4
        and tile.numel() < 2**31
        and tile.shape[1] <= 3
        and component_count >= 3  # the weights of two choices depend on the third best score
        and max(component_count, rank, width) <= _MAX_GATE_WIDTH
        and pixel_count <= _MAX_GATE_PIXELS
        and len(stage.filters) <= _MAX_GATE_FILTERS
    )
    sizes = stage.bank.basis.shape, stage.filters.shape, width, stage.size, stage.stride
    return (sizes, stage.has_residual, powers is None) if is_supported else None


def _sample_tile(tile: Tensor, stages: Sequence[StageOperands], *tables: Tensor | None) -> tuple[Any, ...]:
    """A corner of the first image, with an even number of patches along each axis."""
    period = 2 * stages[0].stride
    lengths = (min(n, n % period + _SAMPLE_PATCHES // 2 * period) for n in tile.shape[2:])
    return (
        tile[(slice(1), slice(None), *map(slice, lengths))],
        stages,
        *(t if t is None else t[:1] for t in tables),
    )


def _measure_gate_error(
    actual: Tensor, expected: Tensor, tile: Tensor, _: Any, sigma: Tensor, *__: Any
) -> Tensor:
    """Relative to 3σ, since the network is in float16, and to the rounding of the pixels."""
    return _measure_relative_error(actual - expected, 3 * sigma + 1e-3 * tile.abs())


DENOISE_TILE = Operation(
    "gated denoising",
    lambda *arguments: gate_stage.denoise_tile(*arguments),
    "stm.kernels.fused.gate:denoise_tile",
    _get_gate_variant,
    _sample_tile,
    _measure_gate_error,
)
