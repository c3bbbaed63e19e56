"""Patches of images (B, C, H, W) and volumes (B, C, D, H, W), and the bases that they are modelled in."""

import itertools
import math
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from functools import lru_cache, partial, reduce
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.autograd import forward_ad
from torch.nn.functional import pad

from stm.numerics.linalg import can_read_without_sync
from stm.numerics.values import lazy_property

MAX_CACHED_GRIDS = 16  # The indices for one tile take a few megabytes.

ImageTransform = Callable[[Tensor], Tensor]


def build_dct_basis(size: int) -> Tensor:
    """Return the orthonormal DCT-II matrix (size, size), with one basis vector per row."""
    indices = torch.arange(size, dtype=torch.float64, device="cpu")
    return torch.nn.functional.normalize(
        torch.cos(math.pi / size * indices[:, None] * (indices + 0.5)), dim=1
    )


@lru_cache
@torch.inference_mode(False)
def get_detail_basis(channels: int, size: int, ndim: int) -> Tensor:
    """Return orthonormal rows that span the patches with zero mean in each channel.

    Such patches have a singular covariance in pixel space, so saved priors are defined in this basis.

    >>> get_detail_basis(1, 8, 2).shape
    torch.Size([63, 64])
    """
    spatial = reduce(torch.kron, [build_dct_basis(size)] * ndim)[1:]
    return torch.kron(build_dct_basis(channels), spatial)


def build_full_basis(channels: int, size: int, ndim: int) -> Tensor:
    """Return the complete DCT basis of a patch as orthonormal rows, grouped by colour component."""
    return reduce(torch.kron, [build_dct_basis(channels), *[build_dct_basis(size)] * ndim])


def reflect_indices(indices: Tensor, length: int) -> Tensor:
    """Map any `indices` into [0, `length`) by symmetric reflection, b a | a b."""
    return torch.minimum(indices % (2 * length), (-1 - indices) % (2 * length))


def extract_window(x: Tensor, spans: Sequence[range]) -> Tensor:
    """Return `x` at the index ranges `spans` of its spatial axes, reflected beyond the borders."""
    for axis, span in sorted(enumerate(spans, start=2), key=lambda item: len(item[1]) / x.shape[item[0]]):
        length = x.shape[axis]
        if span.start >= 0 and span.stop <= length:
            x = x.narrow(axis, span.start, len(span))
        else:
            get_indices = _get_host_span_indices if is_plain_host_tensor(x) else _build_span_indices
            x = x[(slice(None),) * axis + (get_indices(span, length, x.device),)]
    return x


def _build_span_indices(span: range, length: int, device: torch.device) -> Tensor:
    return reflect_indices(torch.arange(span.start, span.stop, device=device), length)


_get_host_span_indices = lru_cache(torch.inference_mode(False)(_build_span_indices))


@dataclass(frozen=True)
class PatchGrid:
    """Patches of side `size`, `stride` apart, that exactly cover images of `shape` (B, C, ...)."""

    shape: tuple[int, ...]
    size: int
    stride: int

    @lazy_property
    def patch_counts(self) -> tuple[int, ...]:
        """The number of patches along each spatial axis."""
        return tuple((length - self.size) // self.stride + 1 for length in self.shape[2:])

    def extract_patches(self, x: Tensor) -> Tensor:
        """Return one row per patch, (B · patches, C · size^ndim), in raster order."""
        ndim = len(self.patch_counts)
        for axis in range(2, 2 + ndim):
            x = x.unfold(axis, self.size, self.stride)
        return x.movedim(1, 1 + ndim).flatten(1 + ndim).flatten(0, ndim)

    def overlap_add(self, rows: Tensor) -> Tensor:
        """Apply the adjoint of `extract_patches`: sum the overlapping patches in `rows` into images."""
        run_length = math.gcd(self.size, self.stride, self.shape[-1])
        if (
            run_length > 1 and rows.dtype == torch.float32 and is_plain_host_tensor(rows)
        ):  # five times as fast
            runs = rows.reshape(-1, run_length)
            sums = torch.embedding_bag(runs, *_get_overlap_bags(self, rows.shape[1:].numel(), run_length))[0]
            return sums.view(self.shape[0], -1, *self.shape[2:])
        ndim = len(self.patch_counts)
        x = rows.view(self.shape[0], *self.patch_counts, -1, *[self.size] * ndim).movedim(1 + ndim, 1)
        merge = _OverlapAdd.apply if x.requires_grad else _OverlapAdd.forward
        if torch.compiler.is_exporting():
            merge = _overlap_add_out_of_place
        for axis in range(2, 2 + ndim):
            x = merge(x.movedim(2 + ndim, axis + 1), axis, self.stride, self.shape[axis])
        return x


def is_plain_host_tensor(x: Tensor) -> bool:
    """Return whether `x` is on the CPU and untracked, so that NumPy and cached indices may be used."""
    return can_read_without_sync(x) and not x.requires_grad and forward_ad.unpack_dual(x).tangent is None


@lru_cache(MAX_CACHED_GRIDS)
@torch.inference_mode(False)
def _get_overlap_bags(grid: PatchGrid, patch_dim: int, run_length: int) -> tuple[Tensor, Tensor]:
    """Return `embedding_bag`'s indices and offsets that sum overlapping runs of pixels in a patch's rows."""
    counts, pixel_count = grid.patch_counts, grid.size ** len(grid.patch_counts)

    def list_sources(axis: int) -> tuple[np.ndarray, np.ndarray]:
        """Return the offsets (positions, m) of the patch entries at each position, and which exist."""
        positions = np.arange(grid.shape[2 + axis])[:, None]
        patches = positions // grid.stride - np.arange(-(-grid.size // grid.stride))
        pixels = positions - patches * grid.stride
        offsets = patches * math.prod(counts[axis + 1 :]) * patch_dim + pixels * grid.size ** (
            len(counts) - 1 - axis
        )
        return offsets, (patches >= 0) & (patches < counts[axis]) & (pixels < grid.size)

    # The sources (lines, m) of each line of pixels, from the image, the channel and all axes but the last.
    starts = np.add.outer(
        np.arange(grid.shape[0]) * math.prod(counts) * patch_dim, np.arange(0, patch_dim, pixel_count)
    )
    lines, is_line = starts.reshape(-1, 1), np.ones((starts.size, 1), bool)
    for offsets, exists in map(list_sources, range(len(counts) - 1)):
        shape = len(lines) * len(offsets), -1
        lines = (lines[:, None, :, None] + offsets[:, None]).reshape(shape)
        is_line = (is_line[:, None, :, None] & exists[:, None]).reshape(shape)
    columns, is_column = (table[::run_length] for table in list_sources(len(counts) - 1))
    run, line_source, column_source = np.nonzero(is_column[:, None].repeat(lines.shape[1], 1))
    line_runs, column_runs = (
        (t // run_length).astype(np.int32) for t in (lines, columns[run, column_source])
    )
    indices = (line_runs.take(line_source, 1) + column_runs)[is_line.take(line_source, 1)]
    bag_sizes = np.outer(is_line.sum(1, np.int32), is_column.sum(1, np.int32)).ravel()
    return torch.from_numpy(indices), torch.from_numpy(bag_sizes.cumsum(dtype=np.int32) - bag_sizes)


def _overlap_add_out_of_place(x: Tensor, axis: int, stride: int, length: int) -> Tensor:
    """`_OverlapAdd` by padding, since an exported graph turns each write to a slice into a scatter."""
    parts, later_axes = x.split(stride, axis + 1), [0, 0] * (x.ndim - axis - 2)
    padded = (
        pad(part, [*later_axes, 0, stride - part.shape[axis + 1], shift, len(parts) - 1 - shift])
        for shift, part in enumerate(parts)
    )
    return reduce(torch.add, padded).flatten(axis, axis + 1).narrow(axis, 0, length)


class _OverlapAdd(torch.autograd.Function):
    """Merge the axes (patch, pixel) at `axis` into one of `length`, by a few strided additions."""

    @staticmethod
    def forward(x: Tensor, axis: int, stride: int, length: int) -> Tensor:
        count, size = x.shape[axis : axis + 2]
        cells = x.new_zeros(*x.shape[:axis], count + (size - 1) // stride, stride, *x.shape[axis + 2 :])
        for shift, part in enumerate(x.split(stride, axis + 1)):
            cells.narrow(axis, shift, count).narrow(axis + 1, 0, part.shape[axis + 1]).add_(part)
        return cells.flatten(axis, axis + 1).narrow(axis, 0, length)

    @staticmethod
    def setup_context(ctx: Any, inputs: tuple[Any, ...], output: Tensor) -> None:
        x, axis, stride, _ = inputs
        ctx.layout = axis, x.shape[axis + 1], stride

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        axis, size, stride = ctx.layout
        return grad.unfold(axis, size, stride).movedim(-1, axis + 1), None, None, None


def iterate_orientations(ndim: int) -> Iterator[tuple[ImageTransform, ImageTransform]]:
    """Yield (transform, inverse) for eight flips and transpositions, starting with the identity."""
    for transpose, *flips in itertools.product((False, True), repeat=3):
        axes = [axis for axis, flip in zip((-2, -1), flips, strict=True) if flip]
        if ndim == 3:  # Slice spacing may differ from pixel spacing, so volumes are only flipped.
            axes, transpose = axes + [-3] * transpose, False
        yield (
            partial(_apply_orientation, axes=axes, transpose=transpose),
            partial(_undo_orientation, axes=axes, transpose=transpose),
        )


def _apply_orientation(x: Tensor, axes: list[int], transpose: bool) -> Tensor:
    x = x.flip(axes) if axes else x
    return x.mT if transpose else x


def _undo_orientation(x: Tensor, axes: list[int], transpose: bool) -> Tensor:
    return _apply_orientation(x.mT if transpose else x, axes, False)
