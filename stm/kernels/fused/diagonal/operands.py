# mypy: allow-untyped-defs
"""Kernel operands for a batch of diagonal mixtures, and the lowest precision that each mixture allows.

With y = (x − centre) · scale, and m and p a component's mean and precision in those coordinates,
δ = Σ_j (p_j y_j² − 2 p_j m_j y_j + p_j m_j²) is a matrix product with the features (y, y²). Its terms
cancel where p m² is large, so there are three precisions:

- HALF: one float16 product (11 bits). The precision that all components share is applied in float32.
- SPLIT: three float16 products of high and low parts (22 bits).
- DIRECT: Σ_j ((x_j − μ_j) / σ_j)² in float32, which has no cancellation and uses no tensor cores.
"""

from typing import NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

from stm.kernels.fused.approximations import LOG2_E
from stm.kernels.fused.layout import get_tile_size, launch
from stm.kernels.fused.tiles import split_halves

HALF, SPLIT, DIRECT = map(tl.constexpr, range(3))

# Planes of `Operands.columns`, `.scalars`, `.products` and `.whitening`.
CENTRE, SCALE, SHARED_PRECISION, LINEAR_BOUND, QUADRATIC_BOUND, COLUMN_PLANES = map(tl.constexpr, range(6))
BIAS, NU, CONSTANT, NORM_GAIN, HALF_CONSTANT, HALF_SLOPE, HALF_BIAS, SCALAR_PLANES = map(
    tl.constexpr, range(8)
)
ROUNDED, HIGH, LOW, PRODUCT_PLANES = map(tl.constexpr, range(4))
MEAN, INVERSE_DEVIATION, MEAN_RESIDUAL, WHITENING_PLANES = map(tl.constexpr, range(4))

# The root mean square of y. y² overflows float16 at 64 times this value.
_FEATURE_RMS = tl.constexpr(4.0)
# Below this y², the absolute error of subnormal float16 values exceeds the rounding error of SPLIT.
_UNDERFLOW_SQUARE = tl.constexpr(0.25)
# SPLIT has a relative error near 3e-7. These limits on max_j p m², Σ_j p m², and that sum times the largest
# Student-t weight u keep a variance within 0.1%, a typical score within 0.001 and any score within 0.05.
_MAX_COLUMN_OFFSET = tl.constexpr(2.0**10)
_MAX_TOTAL_OFFSET = tl.constexpr(2.0**13)
_MAX_AMPLIFIED_OFFSET = tl.constexpr(2.0**18)
# A HALF score has a standard error of 1.5e-4 times the 2-norm of the product's terms. This limit on that
# norm, for rows drawn from the component, gives 0.005 nats.
_MAX_TERM_NORM = tl.constexpr(32.0)
_MAX_HALF_NU = tl.constexpr(2.0**10)  # ν multiplies the error of the approximate logarithm
# Where all components have terms of one size, a bound from their maximum is tight and needs this margin.
_MEAN_SQUARE_MARGIN = tl.constexpr(6.0)
_MAX_SHARED_RATIO = tl.constexpr(4.0)  # to the smallest precision, which bounds the cancellation it adds

_COMPONENT_BLOCK = tl.constexpr(8)  # components for each program, and for each entry of `Operands.precisions`
_COLUMN_BLOCK = tl.constexpr(8)
_SCANNED_COMPONENTS = tl.constexpr(128)


class Parameters(NamedTuple):
    """Contiguous parameters of B mixtures. `nu` is None for Gaussians."""

    bias: Tensor  # (B, K)
    nu: Tensor | None  # (B, K)
    means: Tensor  # (B, K, d)
    variances: Tensor  # (B, K, d)


class Data(NamedTuple):
    """Rows (B, n, d) with adjacent columns, and optional weights (B, n). A batch stride may be 0."""

    x: Tensor
    batch_stride: int
    row_stride: int
    weights: Tensor | None
    weight_batch_stride: int


class Operands(NamedTuple):
    """Padded to K′ components and d′ columns. The last three are None if only DIRECT is used."""

    scalars: Tensor  # (B, planes, K′)
    whitening: Tensor  # (B, planes, d′, K′)
    columns: Tensor | None  # (B, planes, d′)
    products: Tensor | None  # (B, planes, 1 or 2, K′, d′) in float16: the coefficients of y, then of y²
    precisions: Tensor | None  # (B, K′ / 8): HALF, SPLIT or DIRECT for each block of components


@triton.jit
def load_scalars(operands, batch, PLANE: tl.constexpr, components, padded_count):
    return tl.load(operands.scalars + (batch * SCALAR_PLANES + PLANE) * padded_count + components)


@triton.jit
def load_columns(operands, batch, PLANE: tl.constexpr, columns, PADDED_DIM: tl.constexpr):
    return tl.load(operands.columns + (batch * COLUMN_PLANES + PLANE) * PADDED_DIM + columns)


@triton.jit
def get_row_pointers(data, batch, rows):
    return data.x + batch * data.batch_stride + rows.to(tl.int64) * data.row_stride


@triton.jit
def load_weights(data, batch, rows, mask):
    return tl.load(data.weights + batch * data.weight_batch_stride + rows, mask, 0.0)


@triton.jit
def load_features(
    data, operands, batch, rows, row_mask, columns, DIM: tl.constexpr, PADDED_DIM: tl.constexpr
):
    """y as (rows, columns), with 0 in masked rows and padding columns."""
    ptrs = get_row_pointers(data, batch, rows)[:, None] + columns[None, :]
    x = tl.load(ptrs, row_mask[:, None] & (columns < DIM)[None, :], 0.0)
    centre = load_columns(operands, batch, CENTRE, columns, PADDED_DIM)[None, :]
    scale = load_columns(operands, batch, SCALE, columns, PADDED_DIM)[None, :]
    return tl.where(row_mask[:, None], (x - centre) * scale, 0.0)


@triton.jit
def get_product_pointer(
    operands,
    batch,
    PLANE: tl.constexpr,
    POWER: tl.constexpr,
    padded_count,
    PADDED_DIM: tl.constexpr,
    SPHERICAL: tl.constexpr,
):
    """The (K′, d′) coefficients of y to the `POWER` 1 or 2."""
    index = (batch * PRODUCT_PLANES + PLANE) * (1 if SPHERICAL else 2) + (POWER - 1)
    return operands.products + index * padded_count * PADDED_DIM


@triton.jit
def get_parameter_precision(operands, batch, padded_count):
    """The highest precision that any component of the mixture requires."""
    block_count = padded_count // _COMPONENT_BLOCK
    precision = tl.zeros((256,), tl.int32)
    for start in range(0, block_count, 256):
        blocks = start + tl.arange(0, 256)
        required = tl.load(operands.precisions + batch * block_count + blocks, blocks < block_count, 0)
        precision = tl.maximum(precision, required)
    return tl.max(precision)


@triton.jit
def load_parameters(parameters, batch, components, columns, component_count, DIM: tl.constexpr):
    """(means, variances, mask) in float64. Masked entries have mean 0 and variance 1."""
    components, columns = tl.broadcast(components, columns)
    mask = (components < component_count) & (columns < DIM)
    offsets = (batch * component_count + components) * DIM + columns
    means = tl.load(parameters.means + offsets, mask, 0.0).to(tl.float64)
    return means, tl.load(parameters.variances + offsets, mask, 1.0).to(tl.float64), mask


@triton.jit(do_not_specialize=["component_count"])
def _prepare_columns_kernel(
    parameters,
    operands,
    component_count,
    DIM: tl.constexpr,
    PADDED_DIM: tl.constexpr,
    SPHERICAL: tl.constexpr,
):
    """Write `operands.columns` for one block of columns. The bounds are squared coefficients of y and y²."""
    batch = tl.program_id(1).to(tl.int64)
    columns = tl.program_id(0) * _COLUMN_BLOCK + tl.arange(0, _COLUMN_BLOCK)
    precision_sum = tl.zeros((_SCANNED_COMPONENTS, _COLUMN_BLOCK), tl.float64)
    weighted_sum = tl.zeros((_SCANNED_COMPONENTS, _COLUMN_BLOCK), tl.float64)
    max_variance = tl.zeros((_SCANNED_COMPONENTS, _COLUMN_BLOCK), tl.float64)
    for start in range(0, component_count, _SCANNED_COMPONENTS):
        components = start + tl.arange(0, _SCANNED_COMPONENTS)[:, None]
        means, variances, mask = load_parameters(
            parameters, batch, components, columns[None, :], component_count, DIM
        )
        precisions = tl.where(components < component_count, 1 / variances, 0.0)
        precision_sum += precisions
        weighted_sum += precisions * means
        max_variance = tl.maximum(max_variance, tl.where(components < component_count, variances, 0.0))
    total_precision = tl.sum(precision_sum, 0)
    centre = (tl.sum(weighted_sum, 0) / total_precision).to(tl.float32)
    shared = tl.minimum(total_precision / component_count, 1 / tl.max(max_variance, 0) * _MAX_SHARED_RATIO)

    square_sum = tl.zeros((_SCANNED_COMPONENTS, _COLUMN_BLOCK), tl.float64)
    linear_sum = tl.zeros((_SCANNED_COMPONENTS, _COLUMN_BLOCK), tl.float64)
    linear_max = tl.zeros((_SCANNED_COMPONENTS, _COLUMN_BLOCK), tl.float64)
    quadratic_sum = tl.zeros((_SCANNED_COMPONENTS, _COLUMN_BLOCK), tl.float64)
    quadratic_max = tl.zeros((_SCANNED_COMPONENTS, _COLUMN_BLOCK), tl.float64)
    for start in range(0, component_count, _SCANNED_COMPONENTS):
        components = start + tl.arange(0, _SCANNED_COMPONENTS)[:, None]
        means, variances, mask = load_parameters(
            parameters, batch, components, columns[None, :], component_count, DIM
        )
        offsets, precisions = means - centre[None, :], 1 / variances
        square_sum += tl.where(components < component_count, variances + offsets * offsets, 0.0)
        linear = tl.where(mask, 2 * offsets * precisions, 0.0)
        quadratic = tl.where(mask, precisions - shared[None, :], 0.0)
        linear_sum += linear * linear
        quadratic_sum += quadratic * quadratic
        linear_max = tl.maximum(linear_max, linear * linear)
        quadratic_max = tl.maximum(quadratic_max, quadratic * quadratic)
    scale = (1 / tl.sqrt(tl.sum(square_sum, 0) / component_count) * _FEATURE_RMS).to(tl.float32)
    unit = 1 / (scale.to(tl.float64) * scale)
    margin = 1 / component_count * _MEAN_SQUARE_MARGIN
    linear_bound = tl.maximum(tl.max(linear_max, 0), margin * tl.sum(linear_sum, 0)) * unit
    quadratic_bound = tl.maximum(tl.max(quadratic_max, 0), margin * tl.sum(quadratic_sum, 0)) * unit * unit
    if SPHERICAL:  # δ has the term NORM_GAIN · Σ_j SHARED_PRECISION_j y_j², in float32
        shared = total_precision / component_count
        quadratic_bound = tl.zeros_like(quadratic_bound)

    output_ptrs = operands.columns + batch * COLUMN_PLANES * PADDED_DIM + columns
    tl.store(output_ptrs + CENTRE * PADDED_DIM, centre)
    tl.store(output_ptrs + SCALE * PADDED_DIM, scale)
    tl.store(output_ptrs + SHARED_PRECISION * PADDED_DIM, shared * unit)
    tl.store(output_ptrs + LINEAR_BOUND * PADDED_DIM, linear_bound)
    tl.store(output_ptrs + QUADRATIC_BOUND * PADDED_DIM, quadratic_bound)


@triton.jit
def _store_coefficients(ptrs, plane_stride, coefficients, half_coefficients):
    """Write the three planes, and return the rounding error of `half_coefficients`."""
    rounded = half_coefficients.to(tl.float32).to(tl.float16)
    high, low = split_halves(coefficients.to(tl.float32))
    tl.store(ptrs + ROUNDED * plane_stride, rounded)
    tl.store(ptrs + HIGH * plane_stride, high)
    tl.store(ptrs + LOW * plane_stride, low)
    return rounded.to(tl.float32) - half_coefficients


@triton.jit(do_not_specialize=["component_count"])
def _prepare_components_kernel(
    parameters,
    operands,
    component_count,
    padded_count,
    DIM: tl.constexpr,
    PADDED_DIM: tl.constexpr,
    SPHERICAL: tl.constexpr,
):
    """Write the other operands for one block of components. Padding components have a bias of −∞."""
    batch = tl.program_id(1).to(tl.int64)
    components = tl.program_id(0) * _COMPONENT_BLOCK + tl.arange(0, _COMPONENT_BLOCK)
    BLOCK_WIDTH: tl.constexpr = 64 if PADDED_DIM > 64 else PADDED_DIM
    constant = tl.zeros((_COMPONENT_BLOCK,), tl.float64)
    rounding_bias, term_square = tl.zeros_like(constant), tl.zeros_like(constant)
    column_offset, norm_gain = tl.zeros_like(constant), tl.zeros_like(constant)
    for start in range(0, PADDED_DIM, BLOCK_WIDTH):
        columns = start + tl.arange(0, BLOCK_WIDTH)[None, :]
        means, variances, mask = load_parameters(
            parameters, batch, components[:, None], columns, component_count, DIM
        )
        rounded_means, inverse_deviations = means.to(tl.float32), 1 / tl.sqrt(variances)
        plane_size = PADDED_DIM * padded_count
        output_ptrs = operands.whitening + batch * WHITENING_PLANES * plane_size
        output_ptrs += columns * padded_count + components[:, None]
        tl.store(output_ptrs + MEAN * plane_size, rounded_means)
        tl.store(output_ptrs + INVERSE_DEVIATION * plane_size, tl.where(mask, inverse_deviations, 0.0))
        tl.store(output_ptrs + MEAN_RESIDUAL * plane_size, (rounded_means - means) * inverse_deviations)
        if operands.products is not None:
            scale = load_columns(operands, batch, SCALE, columns, PADDED_DIM).to(tl.float64)
            shared = load_columns(operands, batch, SHARED_PRECISION, columns, PADDED_DIM)
            centre = load_columns(operands, batch, CENTRE, columns, PADDED_DIM)
            means, variances = tl.where(mask, (means - centre) * scale, 0.0), variances * scale * scale
            precisions = tl.where(mask, 1 / variances, 0.0)
            linear, squares = -2 * precisions * means, means * means + variances
            constant += tl.sum(precisions * means * means, 1)
            column_offset = tl.maximum(
                column_offset, tl.max(precisions * (means * means + _UNDERFLOW_SQUARE), 1)
            )
            ptrs = get_product_pointer(operands, batch, ROUNDED, 1, padded_count, PADDED_DIM, SPHERICAL)
            ptrs += components[:, None] * PADDED_DIM + columns
            plane_stride = plane_size * (1 if SPHERICAL else 2)
            errors = _store_coefficients(ptrs, plane_stride, linear, linear) * means
            terms = linear * linear * squares
            if SPHERICAL:
                norm_gain = tl.maximum(norm_gain, tl.max(precisions / shared, 1))
            else:
                quadratic = tl.where(mask, precisions - shared, 0.0)
                errors += (
                    _store_coefficients(ptrs + plane_size, plane_stride, precisions, quadratic) * squares
                )
                terms += (
                    quadratic * quadratic * (squares * squares + 2 * variances * (squares + means * means))
                )
            rounding_bias += tl.sum(errors, 1)
            term_square += tl.sum(terms, 1)

    output_ptrs = operands.scalars + batch * SCALAR_PLANES * padded_count + components
    inputs, is_component = batch * component_count + components, components < component_count
    bias = tl.load(parameters.bias + inputs, is_component, float("-inf")).to(tl.float64)
    tl.store(output_ptrs + BIAS * padded_count, bias)
    if parameters.nu is not None:
        nu = tl.load(parameters.nu + inputs, is_component, 1.0).to(tl.float64)
        tl.store(output_ptrs + NU * padded_count, nu)
    if operands.products is not None:
        allows_split = (column_offset <= _MAX_COLUMN_OFFSET) & (constant <= _MAX_TOTAL_OFFSET)
        allows_half = term_square <= _MAX_TERM_NORM * _MAX_TERM_NORM
        # Subtracting the expected effect of the rounded coefficients leaves errors with a mean of zero.
        unbiased_constant = constant - rounding_bias
        if parameters.nu is None:
            half_bias = (bias - unbiased_constant / 2) * LOG2_E
        else:
            allows_split &= constant * (nu + DIM) <= nu * _MAX_AMPLIFIED_OFFSET
            allows_half &= nu <= _MAX_HALF_NU
            half_bias = (bias - (nu + DIM) / 2 * tl.log(1 + DIM / nu)) * LOG2_E
            tl.store(output_ptrs + HALF_SLOPE * padded_count, 1 / (nu + DIM))
            # Padding components must not have the smallest 1 / u of a row.
            intercept = tl.where(is_component, (nu + unbiased_constant) / (nu + DIM), 1e6)
            tl.store(output_ptrs + HALF_CONSTANT * padded_count, intercept)
        tl.store(output_ptrs + HALF_BIAS * padded_count, half_bias)
        tl.store(output_ptrs + CONSTANT * padded_count, constant)
        tl.store(output_ptrs + NORM_GAIN * padded_count, norm_gain)
        required = tl.where(allows_split, tl.where(allows_half, HALF, SPLIT), DIRECT)
        tl.store(operands.precisions + batch * tl.num_programs(0) + tl.program_id(0), tl.max(required))


def get_padded_dim(dim: int) -> int:
    """A power of two up to 128, so that one tile holds a row, and above that a multiple of 64."""
    return get_tile_size(dim) if dim <= 128 else triton.cdiv(dim, 64) * 64


def prepare_operands(
    parameters: Parameters, padded_count: int, spherical: bool, with_products: bool
) -> Operands:
    """Two launches, or one if not `with_products`. `padded_count` is K′, a multiple of 16."""
    batch_size, component_count, dim = parameters.means.shape
    padded_dim, block_count = get_padded_dim(dim), padded_count // _COMPONENT_BLOCK.value

    def allocate(*shape: int, dtype: torch.dtype = torch.float32) -> Tensor:
        return parameters.means.new_empty(batch_size, *shape, dtype=dtype)

    scalars = allocate(SCALAR_PLANES.value, padded_count)
    whitening = allocate(WHITENING_PLANES.value, padded_dim, padded_count)
    if with_products:
        shape = PRODUCT_PLANES.value, 1 if spherical else 2, padded_count, padded_dim
        columns, products = allocate(COLUMN_PLANES.value, padded_dim), allocate(*shape, dtype=torch.float16)
        operands = Operands(scalars, whitening, columns, products, allocate(block_count, dtype=torch.int32))
        launch(_prepare_columns_kernel, padded_dim // _COLUMN_BLOCK.value, batch_size)(
            parameters, operands, component_count, dim, padded_dim, spherical, num_warps=8
        )
    else:
        operands = Operands(scalars, whitening, None, None, None)
    launch(_prepare_components_kernel, block_count, batch_size)(
        parameters, operands, component_count, padded_count, dim, padded_dim, spherical, num_warps=8
    )
    return operands
