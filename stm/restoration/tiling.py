"""Applies operations tile by tile, to bound memory. A patch operation does not depend on the tiling."""

import ctypes
import itertools
import math
import sys
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import reduce

import torch
from torch import Tensor

from stm.numerics.linalg import raise_mmap_threshold
from stm.numerics.patch_grids import PatchGrid, extract_window, iterate_orientations
from stm.restoration.progress import track_progress

# Elements in a tile's per-patch tables: a size that a CPU's allocator reuses, or one that fills a GPU.
TILE_ELEMENT_COUNTS = {"cpu": 2**22, "cuda": 2**27}
_OTHER_DEVICE_ELEMENT_COUNT = 2**24
_LARGE_IMAGE_TILE_FRACTION = 0.4  # of a CPU's count; with a trimmed heap it saves 0.8 GB, for 15% more time
_MIN_PATCHES_PER_TILE = 32**2  # smaller tiles consist mostly of their halo

MAX_UNTILED_SAMPLE_COUNT = 2**24  # of an image; a solver holds up to 30 copies, which then take 2 GB
# With its halo, a colour tile is then one tile of the denoiser too, and takes under 1 GB.
MAX_TILE_SAMPLE_COUNT = MAX_UNTILED_SAMPLE_COUNT // 16
HALO = 48  # pixels by which a tile's border affects a restoration, besides a kernel's size

Window = tuple[slice, ...]  # an index into images (B, C, ...)

# Indices into `iterate_orientations`.
ALL_ORIENTATIONS = range(8)
TRANSPOSED_ORIENTATIONS = range(4, 8)  # of a 2-D image
NON_LOCAL_ORIENTATIONS = (0, 3, 5)  # the subset that is averaged when non-local refinement follows


@dataclass(frozen=True)
class PatchLayout:
    """Patches of side `size` that start at `offset` modulo `stride`.

    A patch's output depends on `neighbour_radius` patches in each direction. A negative radius means that a
    patch writes only to its centre, that many strides from its edge.
    """

    size: int
    stride: int
    offset: int = 0
    neighbour_radius: int = 0

    def compute_span(self, start: int, stop: int, length: int) -> range:
        """Return the pixel range needed to compute [start, stop) on an axis of `length` pixels."""
        halo = self.neighbour_radius * self.stride
        low, high = max(start - halo, 0) - self.size + 1, min(stop + halo, length) - 1
        first, last = low + (self.offset - low) % self.stride, high - (high - self.offset) % self.stride
        return range(first, last + self.size)


def apply_tiled(
    step: Callable[[Tensor, PatchGrid], Tensor],
    x: Tensor,
    layout: PatchLayout,
    elements_per_patch: int,
    device: torch.device,
    channels: int | None = None,
) -> Tensor:
    """Apply `step` on `device` to tiles of x, with mirror padding at the borders.

    `elements_per_patch` is the step's memory use, which sets the tile size. `channels` is its output channel
    count, by default x's.
    """
    element_count = TILE_ELEMENT_COUNTS.get(device.type, _OTHER_DEVICE_ELEMENT_COUNT)
    is_large = device.type == "cpu" and x[0].numel() > MAX_UNTILED_SAMPLE_COUNT
    element_count = int(_LARGE_IMAGE_TILE_FRACTION * element_count) if is_large else element_count
    max_patch_count = max(element_count // elements_per_patch // len(x), _MIN_PATCHES_PER_TILE)
    if device.type == "cpu":
        raise_mmap_threshold()
    out = x.new_empty(len(x), channels or x.shape[1], *x.shape[2:])
    for core in track_progress(
        itertools.product(*split_into_tiles(x.shape[2:], max_patch_count * layout.stride ** (x.ndim - 2)))
    ):
        spans = [
            layout.compute_span(c.start, c.stop, length) for c, length in zip(core, x.shape[2:], strict=True)
        ]
        tile = extract_window(x, spans).to(device)
        interior = (slice(c.start - s.start, c.stop - s.start) for c, s in zip(core, spans, strict=True))
        result = step(tile, PatchGrid(tile.shape, layout.size, layout.stride))[
            (slice(None), slice(None), *interior)
        ]
        out[(slice(None), slice(None), *core)] = result
        if is_large:
            trim_heap()
    return out


def trim_heap() -> None:
    """Return free blocks to the system. Tiles of differing shapes fragment glibc's heap, which keeps them."""
    if sys.platform == "linux" and hasattr(libc := ctypes.CDLL(None), "malloc_trim"):
        libc.malloc_trim(0)


def average_over_orientations(
    step: Callable[[Tensor, int], Tensor], x: Tensor, orientation_indices: Sequence[int]
) -> Tensor:
    """Average `step(view, index)` over the views of x at `orientation_indices`, undoing each transform."""
    transforms = list(iterate_orientations(x.ndim - 2))
    results = (
        transforms[orientation][1](step(transforms[orientation][0](x), i))
        for i, orientation in track_progress(enumerate(orientation_indices))
    )
    total = reduce(torch.add, results)
    return total / len(orientation_indices) if len(orientation_indices) > 1 else total


def map_large_tiles(function: Callable[..., Tensor], *images: Tensor) -> Tensor:
    """Return `function(*images)`, which has their shape. Large ones are cut into overlapping tiles.

    That bounds the memory of a `function` that makes many copies, and has little effect beyond `HALO` pixels.
    """
    first = images[0]
    if first[0].numel() <= MAX_UNTILED_SAMPLE_COUNT:
        return function(*images)
    result, pixel_count = torch.empty_like(first), MAX_TILE_SAMPLE_COUNT // first.shape[1]
    for core in track_progress(itertools.product(*split_into_tiles(first.shape[2:], pixel_count))):
        window, interior = add_halo(core, HALO)
        result[:, :, *core] = function(*(image[window] for image in images))[interior]
        trim_heap()
    return result


def add_halo(core: Sequence[slice], halo: int) -> tuple[Window, Window]:
    """Return the index of `core` extended by `halo` pixels in an image, and the index of `core` in that."""
    spans = [slice(max(part.start - halo, 0), part.stop + halo) for part in core]
    interior = [slice(c.start - s.start, c.stop - s.start) for c, s in zip(core, spans, strict=True)]
    return (slice(None), slice(None), *spans), (slice(None), slice(None), *interior)


def split_into_tiles(shape: tuple[int, ...], max_pixel_count: int) -> list[list[slice]]:
    """Return equal slices of each axis, for nearly cubic tiles of at most `max_pixel_count` pixels."""
    tile_counts = [1] * len(shape)
    while (
        math.prod(sides := [math.ceil(n / p) for n, p in zip(shape, tile_counts, strict=True)])
        > max_pixel_count
    ):
        tile_counts[sides.index(max(sides))] += 1
    return [
        [slice(i, min(i + side, n)) for i in range(0, n, side)] for n, side in zip(shape, sides, strict=True)
    ]
