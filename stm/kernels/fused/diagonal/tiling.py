"""Tile sizes and launch options of the diagonal kernels, by problem shape and GPU architecture."""

from functools import cache
from typing import NamedTuple

import torch
import triton

MAX_TILE_ROWS = 256  # per-row buffers are padded to a multiple of this
_HOPPER = 90  # the one architecture with its own tiles. The others fit the 99 KB of shared memory of sm_86.


class TileConfig(NamedTuple):
    rows: int
    components: int
    num_warps: int
    num_stages: int
    programs_per_processor: int = 1
    width: int | None = None  # columns in each step of the loop that computes δ, if the kernel has one
    max_registers: int | None = None

    def get_options(self) -> dict[str, int | None]:
        options: dict[str, int | None] = {"BLOCK_ROWS": self.rows, "BLOCK_COMPONENTS": self.components}
        options |= {"num_warps": self.num_warps, "num_stages": self.num_stages, "maxnreg": self.max_registers}
        return options if self.width is None else options | {"BLOCK_WIDTH": self.width}


class Tiling(NamedTuple):
    """For both passes at each precision. `half_sums.rows` must not exceed `half_scores.rows`."""

    half_scores: TileConfig
    half_sums: TileConfig
    split_scores: TileConfig
    split_sums: TileConfig
    direct_scores: TileConfig
    direct_sums: TileConfig

    def get_padded_count(self, component_count: int) -> int:
        """The smallest multiple of every tile's components that is at least `component_count`."""
        multiple = max(tile.components for tile in self)
        return triton.cdiv(component_count, multiple) * multiple


@cache
def get_processor_count(device: torch.device) -> int:
    """The number of multiprocessors. The interpreter runs its programs in sequence."""
    return torch.cuda.get_device_properties(device).multi_processor_count if device.type == "cuda" else 1


def select_tiling(component_count: int, padded_dim: int, spherical: bool) -> Tiling:
    interpreted = triton.knobs.runtime.interpret
    is_hopper = interpreted or triton.runtime.driver.active.get_current_target().arch == _HOPPER
    return _build_tiling(min(triton.next_power_of_2(component_count), 128), padded_dim, spherical, is_hopper)


@cache
def _build_tiling(max_components: int, padded_dim: int, spherical: bool, is_hopper: bool) -> Tiling:
    def clamp_components(components: int) -> int:
        return max(16, min(components, max_components))

    # Each thread of DIRECT has one component and up to 16 rows.
    direct = TileConfig(
        rows=min(128, 2048 // max_components),
        components=max_components,
        num_warps=4,
        num_stages=1,
        programs_per_processor=4,
        width=4,
    )
    width = min(padded_dim, 32)
    # Programs of 4 warps: while one of a multiprocessor computes exponentials, another can multiply.
    half_scores = TileConfig(rows=64, components=clamp_components(64), num_warps=4, num_stages=2)
    half_sums = TileConfig(
        rows=32, components=clamp_components(64), num_warps=4, num_stages=2, programs_per_processor=2
    )
    split = TileConfig(
        rows=64,
        components=clamp_components(64),
        num_warps=4,
        num_stages=2,
        programs_per_processor=3,
        width=width,
    )
    if is_hopper:
        half_scores = TileConfig(
            rows=128, components=clamp_components(64), num_warps=8, num_stages=3, max_registers=128
        )
        half_sums = TileConfig(
            rows=64, components=clamp_components(64), num_warps=4, num_stages=3, programs_per_processor=2
        )
        if padded_dim > 64 and not spherical:  # two such programs would not fit in shared memory
            half_scores = TileConfig(rows=128, components=clamp_components(128), num_warps=8, num_stages=2)
            half_sums = (
                TileConfig(rows=64, components=128, num_warps=8, num_stages=3, programs_per_processor=2)
                if max_components == 128
                else half_sums._replace(num_stages=2)
            )
        if max_components == 128:
            split = TileConfig(
                rows=128, components=128, num_warps=8, num_stages=2, programs_per_processor=1, width=width
            )
    return Tiling(half_scores, half_sums, split, split, direct, direct)
