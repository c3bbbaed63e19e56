# mypy: allow-untyped-defs
"""The kernels before and after the residual blocks of a gate's network: its embedding and its heads."""

import triton
import triton.language as tl

from stm.kernels import gate_stage, patch_steps
from stm.kernels.fused.approximations import exp, log, sigmoid
from stm.kernels.fused.convolution import round_to_half
from stm.kernels.fused.tiles import scale_and_split

_NEIGHBOURS = tl.constexpr(18)  # of each colour: two rings of 3 × 3
_NOISE_ENERGY = tl.constexpr(gate_stage.NOISE_ENERGY)
_ENERGY_SHARPNESS = tl.constexpr(gate_stage.ENERGY_SHARPNESS)
_MIN_SIGNAL_ENERGY = tl.constexpr(gate_stage.MIN_SIGNAL_ENERGY)
_MAX_LOG_STRENGTH = tl.constexpr(gate_stage.MAX_LOG_STRENGTH)
_MIN_WINDOW_LOGIT = tl.constexpr(gate_stage.MIN_WINDOW_LOGIT)
_RESIDUAL_GAIN = tl.constexpr(gate_stage.RESIDUAL_GAIN)
_MIN_CHOICE_WEIGHT = tl.constexpr(patch_steps.MIN_CHOICE_WEIGHT)
_MEAN_DAMPING = tl.constexpr(gate_stage.MEAN_DAMPING)
_MEAN_EDGE_DAMPING = tl.constexpr(gate_stage.MEAN_EDGE_DAMPING)


@triton.jit
def _load_mean_differences(
    means_ptr,
    gains_ptr,
    patch,
    row_count,
    column_count,
    near_distance,
    far_distance,
    noise_count,
    CHANNELS: tl.constexpr,
    LANES: tl.constexpr,
):
    """From each patch's mean to its neighbours', as they are and whitened. Padding lanes are zero."""
    lanes = tl.arange(0, LANES)[None, :]
    axis, is_neighbour = lanes // _NEIGHBOURS, lanes < CHANNELS * _NEIGHBOURS
    distance = tl.where(lanes % _NEIGHBOURS < 9, near_distance, far_distance)
    row, column = patch // column_count % row_count, patch % column_count
    row_offset = tl.minimum(tl.maximum((lanes % 9 // 3 - 1) * distance, -row), row_count - 1 - row)
    column_offset = tl.minimum(tl.maximum((lanes % 3 - 1) * distance, -column), column_count - 1 - column)
    own_ptrs = means_ptr + patch * CHANNELS + axis
    differences = tl.load(
        own_ptrs + (row_offset * column_count + column_offset) * CHANNELS, is_neighbour, 0.0
    )
    differences -= tl.load(own_ptrs, is_neighbour, 0.0)
    whitened = differences
    if gains_ptr is not None:
        table = patch // (row_count * column_count) % noise_count
        whitened *= tl.load(gains_ptr + table * CHANNELS + axis, is_neighbour, 0.0)
    return differences, whitened


@triton.jit
def _multiply(inputs, matrix_ptr, OUTPUTS: tl.constexpr):
    rows, columns = tl.arange(0, inputs.shape[1])[:, None], tl.arange(0, OUTPUTS)[None, :]
    return tl.dot(inputs, tl.load(matrix_ptr + rows * OUTPUTS + columns))


@triton.jit
def _apply_layer(inputs, layer, OUTPUTS: tl.constexpr):
    return _multiply(inputs, layer.weight, OUTPUTS) + tl.load(layer.bias + tl.arange(0, OUTPUTS))[None, :]


@triton.jit
def _compute_log_energy(values):
    return log(0.5 + 0.5 * values * values).to(tl.float16)


@triton.jit(
    do_not_specialize=[
        "patch_count",
        "row_count",
        "column_count",
        "near_distance",
        "far_distance",
        "noise_count",
        "conditioning_count",
        "has_state",
    ]
)
def embed_patches_kernel(
    details_ptr,
    means_ptr,
    mean_gains_ptr,
    filter_gains_ptr,
    conditioning_ptr,
    weights,
    state_ptr,
    pooled_ptr,
    patch_count,
    row_count,
    column_count,
    near_distance,
    far_distance,
    noise_count,
    conditioning_count,
    has_state,
    CHANNELS: tl.constexpr,
    FILTER_COUNT: tl.constexpr,
    WIDTH: tl.constexpr,
    BLOCK_PIXELS: tl.constexpr,
    BLOCK_FILTERS: tl.constexpr,
    BLOCK_NEIGHBOURS: tl.constexpr,
    BLOCK_WIDTH: tl.constexpr,
    BLOCK_ROWS: tl.constexpr,
):
    """Update the state with the patches' features, and pool it. Four consecutive rows are a 2 × 2 cell."""
    indices = tl.program_id(0) * BLOCK_ROWS + tl.arange(0, BLOCK_ROWS)[:, None]
    cell, is_valid = tl.minimum(indices, patch_count - 1) // 4, indices < patch_count
    cell_row, cell_column = cell // (column_count // 2), cell % (column_count // 2)
    patch = (2 * cell_row + indices % 4 // 2) * column_count + 2 * cell_column + indices % 2
    image = patch // (row_count * column_count)

    details = tl.load(details_ptr + patch.to(tl.int64) * BLOCK_PIXELS + tl.arange(0, BLOCK_PIXELS)[None, :])
    rounded, _, row_scale = scale_and_split(details, 1)
    responses = _multiply(rounded, weights.filters, BLOCK_FILTERS) * row_scale
    if filter_gains_ptr is not None:
        filters = tl.arange(0, BLOCK_FILTERS)[None, :]
        gain_ptrs = filter_gains_ptr + image % noise_count * FILTER_COUNT + filters
        responses *= tl.load(gain_ptrs, filters < FILTER_COUNT, 0.0)
    _, whitened = _load_mean_differences(
        means_ptr,
        mean_gains_ptr,
        patch,
        row_count,
        column_count,
        near_distance,
        far_distance,
        noise_count,
        CHANNELS,
        BLOCK_NEIGHBOURS,
    )
    hidden = _multiply(_compute_log_energy(responses), weights.from_responses, BLOCK_WIDTH)
    hidden += _multiply(_compute_log_energy(whitened), weights.from_neighbours, BLOCK_WIDTH)

    lanes = tl.arange(0, BLOCK_WIDTH)[None, :]
    hidden += tl.load(weights.bias + lanes)
    hidden += tl.load(conditioning_ptr + image % conditioning_count * (WIDTH + 1) + lanes, lanes < WIDTH, 0.0)
    state_ptrs = state_ptr + patch.to(tl.int64) * BLOCK_WIDTH + lanes
    previous_state = tl.load(state_ptrs, indices < patch_count * has_state, 0.0)
    hidden += previous_state * tl.load(weights.skip_scale + lanes)
    tl.store(state_ptrs, round_to_half(hidden), is_valid)

    pooled = tl.maximum(tl.sum(tl.reshape(hidden, (BLOCK_ROWS // 4, 4, BLOCK_WIDTH)), 1) / 4, 0.0)
    cells = tl.program_id(0).to(tl.int64) * (BLOCK_ROWS // 4) + tl.arange(0, BLOCK_ROWS // 4)[:, None]
    tl.store(pooled_ptr + cells * BLOCK_WIDTH + lanes, round_to_half(pooled), cells < patch_count // 4)


@triton.jit
def _pop_best(scores):
    """Each row's highest score, its column, and the scores without it."""
    columns = tl.arange(0, scores.shape[1])[None, :]
    best = tl.max(scores, 1, keep_dims=True)
    # With NaN no column matches, and column 0 is still a valid component.
    index = tl.max(tl.where(scores == best, columns, 0), 1, keep_dims=True)
    return best, index, tl.where(columns == index, float("-inf"), scores)


@triton.jit(
    do_not_specialize=[
        "patch_count",
        "row_count",
        "column_count",
        "near_distance",
        "far_distance",
        "noise_count",
    ]
)
def apply_heads_kernel(
    hidden_ptr,
    means_ptr,
    mean_gains_ptr,
    energy_ptr,
    colours_ptr,
    heads,
    choices_ptr,
    weights_ptr,
    strengths_ptr,
    residual_shrinkage_ptr,
    window_ptr,
    mean_shifts_ptr,
    patch_count,
    row_count,
    column_count,
    near_distance,
    far_distance,
    noise_count,
    CHANNELS: tl.constexpr,
    BLOCK_COMPONENTS: tl.constexpr,
    BLOCK_RANK: tl.constexpr,
    BLOCK_PIXELS: tl.constexpr,
    BLOCK_NEIGHBOURS: tl.constexpr,
    BLOCK_WIDTH: tl.constexpr,
    BLOCK_ROWS: tl.constexpr,
):
    """Write the network's outputs for each patch. Rows beyond the last patch repeat it."""
    patch = tl.minimum(tl.program_id(0) * BLOCK_ROWS + tl.arange(0, BLOCK_ROWS)[:, None], patch_count - 1)
    rows = patch.to(tl.int64)
    hidden = tl.load(hidden_ptr + rows * BLOCK_WIDTH + tl.arange(0, BLOCK_WIDTH)[None, :])

    # As `select_components`: a weight tends to zero as its score approaches the third best.
    first, first_index, scores = _pop_best(_apply_layer(hidden, heads.score, BLOCK_COMPONENTS))
    second, second_index, scores = _pop_best(scores)
    threshold = exp(tl.max(scores, 1, keep_dims=True) - first) - _MIN_CHOICE_WEIGHT
    first_weight, second_weight = 1 - threshold, exp(second - first) - threshold
    tl.store(choices_ptr + 2 * rows, first_index.to(tl.int8))
    tl.store(choices_ptr + 2 * rows + 1, second_index.to(tl.int8))
    tl.store(weights_ptr + 2 * rows, first_weight / (first_weight + second_weight))
    tl.store(weights_ptr + 2 * rows + 1, second_weight / (first_weight + second_weight))

    outputs = _apply_layer(hidden, heads.patch, BLOCK_NEIGHBOURS)
    lanes = tl.arange(0, BLOCK_NEIGHBOURS)[None, :]
    signal_energy = tl.load(energy_ptr + patch) - _NOISE_ENERGY
    softplus = (
        tl.maximum(signal_energy, 0.0)
        + log(1 + exp(-tl.abs(signal_energy) * _ENERGY_SHARPNESS)) / _ENERGY_SHARPNESS
    )
    level = tl.sum(tl.where(lanes == CHANNELS * _NEIGHBOURS, outputs, 0.0), 1, keep_dims=True)
    level += log(softplus + _MIN_SIGNAL_ENERGY)
    strengths = exp(tl.minimum(_apply_layer(hidden, heads.variance, BLOCK_RANK) + level, _MAX_LOG_STRENGTH))
    tl.store(strengths_ptr + rows * BLOCK_RANK + tl.arange(0, BLOCK_RANK)[None, :], strengths)
    if residual_shrinkage_ptr is not None:
        residual_level = tl.sum(
            tl.where(lanes == CHANNELS * _NEIGHBOURS + 1, outputs, 0.0), 1, keep_dims=True
        )
        tl.store(residual_shrinkage_ptr + patch, sigmoid((1 - residual_level) * _RESIDUAL_GAIN - level))

    differences, whitened = _load_mean_differences(
        means_ptr,
        mean_gains_ptr,
        patch,
        row_count,
        column_count,
        near_distance,
        far_distance,
        noise_count,
        CHANNELS,
        BLOCK_NEIGHBOURS,
    )
    shifts = differences * outputs / (whitened * whitened * _MEAN_EDGE_DAMPING + _MEAN_DAMPING)
    for c in tl.static_range(CHANNELS):
        colour = tl.load(
            colours_ptr + lanes // _NEIGHBOURS * CHANNELS + c, lanes < CHANNELS * _NEIGHBOURS, 0.0
        )
        tl.store(mean_shifts_ptr + patch * CHANNELS + c, tl.sum(shifts * colour, 1, keep_dims=True))

    window = sigmoid(tl.maximum(_apply_layer(hidden, heads.window, BLOCK_PIXELS), _MIN_WINDOW_LOGIT))
    tl.store(window_ptr + rows * BLOCK_PIXELS + tl.arange(0, BLOCK_PIXELS)[None, :], window.to(tl.float16))
