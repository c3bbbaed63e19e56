"""The convolutional blocks of a gate's network, on a grid of patches (B, ..., width)."""

from collections.abc import Callable, Sequence
from functools import lru_cache
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from stm.numerics.linalg import can_read_without_sync, compute_row_products

# oneDNN's fused convolutions are private operators, which are tested here only on x86.
_HAS_ONEDNN = torch.backends.mkldnn.is_available() and torch.backends.cpu.get_cpu_capability().startswith(
    "AVX"
)
_GEOMETRY = [1, 1], [1, 1], [1, 1], 1  # padding, stride, dilation and groups
_MAX_PACKED_LAYOUTS = 8  # for each convolution

# Maps channels-first x to relu(conv(x)), or with a `residual` to conv(x) + residual, which it may overwrite.
type Convolution = Callable[[Tensor, Tensor | None], Tensor]


class Affine(NamedTuple):
    weight: Tensor
    bias: Tensor

    def project(self, rows: Tensor) -> Tensor:
        """rows · weightᵀ + bias. Older releases of torch.compile cannot trace a named tuple's `__call__`."""
        return compute_row_products(rows, self.weight, self.bias)

    def get_taps(self, ndim: int) -> Tensor:
        """`weight` as a convolution's, with three taps along each of `ndim` axes."""
        return self.weight.view(len(self.weight), *[3] * ndim, -1).movedim(-1, 1)


def run_blocks(convolutions: Sequence[Convolution], state: Tensor) -> Tensor:
    """Residual blocks of two convolutions each, the first at half resolution."""
    pool = F.avg_pool2d if state.ndim == 4 else F.avg_pool3d
    coarse = convolutions[0](pool(state.movedim(-1, 1), 2).relu_(), None)
    coarse = convolutions[1](coarse, torch.zeros_like(coarse)).movedim(1, -1)
    cells = [length for count in coarse.shape[1:-1] for length in (count, 2)]
    upsampled = coarse.reshape(len(state), *[1 if i % 2 else n for i, n in enumerate(cells)], -1)
    state = (state.view(len(state), *cells, -1) + upsampled).view_as(state).movedim(-1, 1)
    for first, second in zip(convolutions[2::2], convolutions[3::2], strict=True):
        state = second(first(state.relu(), None), state)
    return state.movedim(1, -1)


def create_convolution(layer: Affine) -> Convolution:
    """A differentiable convolution, for any device."""

    def convolve(x: Tensor, residual: Tensor | None) -> Tensor:
        function = F.conv2d if x.ndim == 4 else F.conv3d
        output = function(x, layer.get_taps(x.ndim - 2), layer.bias, padding=1)
        return output.relu_() if residual is None else output.add_(residual)

    return convolve


def supports_packed_convolutions(state: Tensor) -> bool:
    return (
        _HAS_ONEDNN
        and can_read_without_sync(state)
        and state.ndim == 4
        and state.dtype == torch.float32
        and bool(torch.backends.mkldnn.enabled)
    )


def create_packed_convolution(layer: Affine) -> Convolution:
    """A 2-D convolution without gradients, whose weight stays in oneDNN's layout."""
    operators = torch.ops.mkldnn
    with_relu, with_sum = operators._convolution_pointwise.default, operators._convolution_pointwise_.binary

    # The layout depends on both arguments, and a conversion between two packed layouts takes milliseconds.
    @lru_cache(_MAX_PACKED_LAYOUTS)
    def pack_weight(input_shape: torch.Size, thread_count: int) -> Tensor:
        return operators._reorder_convolution_weight(layer.get_taps(2), *_GEOMETRY, input_shape)

    def convolve(x: Tensor, residual: Tensor | None) -> Tensor:
        weight = pack_weight(x.shape, torch.get_num_threads())
        if residual is None:
            return with_relu(x, weight, layer.bias, *_GEOMETRY, "relu", [], "")
        return with_sum(residual, x, weight, layer.bias, *_GEOMETRY, "add", None, None, [], None)

    return convolve
