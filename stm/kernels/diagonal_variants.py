"""Which of the fused kernels for diagonal scatter a problem launches. This depends on shapes alone."""

from typing import NamedTuple

import torch
from torch import Tensor

from stm.kernels.operands import Components
from stm.kernels.separable import DiagonalScatter
from stm.numerics.families import Gaussian, StudentT

MAX_DIM = 1024
MAX_BATCH_SIZE = 2**16 - 1  # CUDA's limit on a grid's second and third axes
MIN_PRODUCT_DIM = 9  # narrower rows are mostly padding for the tensor cores
MIN_PRODUCT_WORK = 2**27  # B n K d: for smaller problems the direct formula is used, in fewer launches
MAX_HALF_DIM = 128  # a row must fit in one tile
MIN_HALF_ROWS = 2**16  # with fewer, float16 rounding errors do not average out
MIN_HALF_COMPONENTS = 32  # with fewer, the products are a small part of the work


class Variant(NamedTuple):
    uses_products: bool  # whether the tensor-core kernels are launched
    uses_half: bool  # whether those of one float16 product are, by `log_prob` and `statistics`
    min_row_count: int  # the smallest n that selects the same kernels


def get_batch_shape(x: Tensor, components: Components) -> torch.Size:
    shape = components.bias.shape[:-1]
    return shape if x.ndim == 2 else torch.broadcast_shapes(x.shape[:-2], shape)


def supports(x: Tensor, components: Components) -> bool:
    """Whether the kernels apply to these components and to the shape of x."""
    return (
        isinstance(components.scatter, DiagonalScatter)
        and type(components.family) in (Gaussian, StudentT)
        and x.shape[-1] == components.means.shape[-1] <= MAX_DIM
        and 0 < get_batch_shape(x, components).numel() <= MAX_BATCH_SIZE
    )


def select_variant(x: Tensor, components: Components) -> Variant:
    row_count, (component_count, dim) = x.shape[-2], components.means.shape[-2:]
    min_product_rows = -(
        -MIN_PRODUCT_WORK // (get_batch_shape(x, components).numel() * component_count * dim)
    )
    if dim < MIN_PRODUCT_DIM or row_count < min_product_rows:
        return Variant(False, False, 1)
    if dim > MAX_HALF_DIM or component_count < MIN_HALF_COMPONENTS or row_count < MIN_HALF_ROWS:
        return Variant(True, False, min_product_rows)
    return Variant(True, True, max(min_product_rows, MIN_HALF_ROWS))
