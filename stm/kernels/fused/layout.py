"""Kernel launches, and the memory layout of rows and patches."""

import math
from collections.abc import Callable
from functools import partial
from typing import Any, cast

import torch
import torch.nn.functional as F
import triton
from torch import Tensor

from stm.numerics.patch_grids import PatchGrid

MIN_TILE_SIZE = 16  # along each axis of `tl.dot`


def launch(kernel: Any, *grid: int) -> Callable[..., Any]:
    return partial(kernel[grid], enable_fp_fusion=True)  # overrides $TRITON_DEFAULT_FP_FUSION


def to_contiguous_float[Table: Tensor | None](tensor: Table) -> Table:
    return cast(Table, None if tensor is None else tensor.float().contiguous())


def get_tile_size(length: int) -> int:
    """The smallest valid tile size, a power of two, that is at least `length`."""
    return max(MIN_TILE_SIZE, triton.next_power_of_2(length))


def pad_to_tiles(tensor: Tensor, axis_count: int) -> Tensor:
    """A contiguous tensor whose last `axis_count` axes are zero-padded to tile sizes."""
    lengths = reversed(tensor.shape[-axis_count:])
    padding = [end for n in lengths for end in (0, get_tile_size(n) - n)]
    return F.pad(tensor, padding).contiguous()


def make_columns_contiguous(x: Tensor) -> Tensor:
    """x (n, d) with a column stride of 1, copied only if necessary."""
    return x if x.stride(1) == 1 else x.contiguous()


def compute_patch_offsets(grid: PatchGrid, device: torch.device) -> tuple[Tensor, Tensor]:
    """Offsets in a contiguous image: of each patch's corner (n,), and of its values from there (P,)."""
    offsets = torch.arange(math.prod(grid.shape), device=device).view(grid.shape)
    corners, pixels = offsets[:, 0], offsets[0]
    for axis, count in enumerate(grid.patch_counts, start=1):
        corners = corners.unfold(axis, 1, grid.stride)[..., 0].narrow(axis, 0, count)
        pixels = pixels.narrow(axis, 0, grid.size)
    return corners.contiguous().view(-1), pixels.contiguous().view(-1)
