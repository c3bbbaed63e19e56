"""A gate's stages in plain torch. All of it is differentiable, and in units of the noise's σ.

Saved gates depend on every constant in this file.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from functools import lru_cache

import torch
import torch.nn.functional as F
from torch import Tensor

from stm.kernels.operands import WienerFilterBank
from stm.kernels.residual_blocks import (
    Affine,
    Convolution,
    create_convolution,
    create_packed_convolution,
    run_blocks,
    supports_packed_convolutions,
)
from stm.kernels.wiener import shrink_patches
from stm.numerics.linalg import compute_row_products, get_inplace_output
from stm.numerics.patch_grids import MAX_CACHED_GRIDS, PatchGrid, is_plain_host_tensor
from stm.numerics.values import lazy_property

# A patch's signal level starts from softplus(energy − NOISE_ENERGY, ENERGY_SHARPNESS) + MIN_SIGNAL_ENERGY,
# a smooth estimate of its mean square less that of the noise.
NOISE_ENERGY, ENERGY_SHARPNESS, MIN_SIGNAL_ENERGY = 0.9, 4.0, 0.03
MAX_LOG_STRENGTH = 40.0  # keeps the signal variance within float32
MIN_WINDOW_LOGIT = -9.0  # keeps each pixel's total weight positive
RESIDUAL_GAIN = 3.0  # scale and offset of the logit of the shrinkage outside a component's directions
MEAN_GAIN = 3.0  # brings the noise in differences of patch means to about unit size
# A patch's mean moves towards a neighbour's by difference / (MEAN_DAMPING + MEAN_EDGE_DAMPING · difference²).
MEAN_DAMPING, MEAN_EDGE_DAMPING = 3.0, 1.2


@dataclass(frozen=True, eq=False)
class StageOperands:
    """All of a gate's stage that does not depend on the image. P is the number of values in a patch."""

    size: int  # a patch's side
    stride: int
    margins: tuple[int, int]  # pixels of the tile before and after this stage's grid, along each axis
    neighbour_distances: tuple[int, int]  # in patches
    noise_level: float  # expected in the stage's input, relative to σ
    filters: Tensor  # (F, P), whose log energies are the network's features
    embedding: Affine
    noise_embedding: Affine  # its last output is the logit of the input's weight in the result
    skip_scale: Tensor  # (width,), on the previous stage's state
    convolutions: tuple[Affine, ...]
    score_head: Affine
    variance_head: Affine
    window_head: Affine
    patch_head: Affine  # the signal level, that outside the directions, and a weight for each neighbour
    bank: WienerFilterBank
    has_residual: bool  # whether the bank's directions leave part of the patch unspanned
    colours: Tensor  # (C, C), the opponent colour axes as rows
    filter_noise: Tensor  # (F, P), the fraction of each filter's energy in each DCT coefficient
    direction_noise: Tensor  # (K, r, P), the same for the bank's directions

    def list_weights(self) -> list[Tensor]:
        """The tensors that gradients can reach."""
        heads = self.score_head, self.variance_head, self.window_head, self.patch_head
        layers = self.embedding, self.noise_embedding, *self.convolutions, *heads
        return [
            self.filters,
            self.skip_scale,
            *vars(self.bank).values(),
            *(t for layer in layers for t in layer),
        ]

    @lazy_property
    def packed_convolutions(self) -> list[Convolution]:
        return [create_packed_convolution(layer) for layer in self.convolutions]

    def select_convolutions(self, state: Tensor) -> list[Convolution]:
        """The fastest implementation of `convolutions` for the network's `state`."""
        if torch.is_inference_mode_enabled() and supports_packed_convolutions(state):
            return self.packed_convolutions
        return [create_convolution(layer) for layer in self.convolutions]

    def crop(self, tile: Tensor) -> Tensor:
        """The part of `tile` that the stage's grid covers."""
        before, after = self.margins
        return tile[(..., *[slice(before, -after or None)] * (tile.ndim - 2))]

    def compute_noise_tables(self, powers: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        """From the noise powers (B, P) of the DCT coefficients: the whitening gains of the patch means (B, C)
        and of the filters (B, F), and the power along each direction (B, K, r)."""
        mean_gains = powers[:, :: powers.shape[1] // len(self.colours)].rsqrt()
        filter_gains = (powers @ self.filter_noise.T).rsqrt()
        direction_powers = powers @ self.direction_noise.flatten(0, 1).T
        return mean_gains, filter_gains, direction_powers.unflatten(1, self.bank.variances.shape)


def denoise_tile(
    tile: Tensor,
    stages: Sequence[StageOperands],
    sigma: Tensor,
    noise_features: Tensor,
    powers: Tensor | None,
    scores: list[Tensor] | None = None,
) -> Tensor:
    """See `stm.kernels.denoise_tile`."""
    unit = sigma.view(-1, *[1] * (tile.ndim - 1))
    x = y = tile / unit
    state = None
    for stage in stages:
        conditioning = stage.noise_embedding.project(noise_features).view(
            len(noise_features), *[1] * (x.ndim - 2), -1
        )
        change, state, stage_scores = _run_stage(stage, stage.crop(x), conditioning[..., :-1], powers, state)
        input_blend = conditioning[..., -1:].sigmoid()
        x = (x + F.pad(change, stage.margins * (x.ndim - 2))).lerp(y, input_blend.movedim(-1, 1))
        if scores is not None:
            scores.append(stage_scores)
    return x * unit


def _run_stage(
    stage: StageOperands, x: Tensor, conditioning: Tensor, powers: Tensor | None, state: Tensor | None
) -> tuple[Tensor, Tensor, Tensor]:
    """The change to x, the network's state, and each patch's scores."""
    grid, (batch_size, channel_count) = PatchGrid(x.shape, stage.size, stage.stride), x.shape[:2]
    patches = grid.extract_patches(x / stage.noise_level).unflatten(1, (channel_count, -1))
    means = patches.mean(2, keepdim=True)
    details = patches.sub_(means).flatten(1)
    rows = details.to(stage.filters)
    differences = _compute_mean_differences(stage, means, grid)
    responses = compute_row_products(rows, stage.filters)
    whitened, direction_noise = differences, None
    if powers is not None:
        mean_gains, filter_gains, direction_noise = stage.compute_noise_tables(powers)
        whitened = (differences.unflatten(0, (batch_size, -1)) * mean_gains[:, None, :, None]).flatten(0, 1)
        responses = (responses.unflatten(0, (batch_size, -1)) * filter_gains.to(rows)[:, None]).flatten(0, 1)

    features = torch.cat([responses, whitened.flatten(1).to(rows)], 1)
    half = features.new_full((), 0.5)
    features = torch.addcmul(half, features, features, value=0.5, out=get_inplace_output(features)).log_()
    hidden = stage.embedding.project(features).view(batch_size, *grid.patch_counts, -1).add_(conditioning)
    hidden = hidden if state is None else hidden.addcmul_(state, stage.skip_scale)
    state = run_blocks(stage.select_convolutions(hidden), hidden)
    hidden = state.relu().flatten(0, -2)

    scores = stage.score_head.project(hidden).to(x)
    level, residual_level, mean_weights = stage.patch_head.project(hidden).to(x).tensor_split([1, 2], 1)
    norms = torch.linalg.vector_norm(details, dim=1, keepdim=True)
    excess_energy = torch.addcmul(norms.new_full((), -NOISE_ENERGY), norms, norms, value=1 / details.shape[1])
    level = (F.softplus(excess_energy, ENERGY_SHARPNESS) + MIN_SIGNAL_ENERGY).log() + level
    strengths = stage.variance_head.project(hidden).to(x).add_(level).clamp_(max=MAX_LOG_STRENGTH).exp_()
    residual_shrinkage = (
        torch.sigmoid(RESIDUAL_GAIN * (1 - residual_level) - level) if stage.has_residual else None
    )
    removed = shrink_patches(
        rows, scores, strengths, stage.bank, direction_noise, residual_shrinkage
    ).view_as(patches)
    damping = torch.addcmul(whitened.new_full((), MEAN_DAMPING), whitened, whitened, value=MEAN_EDGE_DAMPING)
    mean_shifts = (differences * mean_weights.view_as(differences) / damping).sum(2) @ stage.colours
    change = torch.sub(mean_shifts[..., None], removed, out=get_inplace_output(removed)).flatten(1)
    window = stage.window_head.project(hidden).to(x).clamp_(min=MIN_WINDOW_LOGIT).sigmoid_()
    change = grid.overlap_add(change.mul_(window)) / grid.overlap_add(window)
    return change * stage.noise_level, state, scores


def _compute_mean_differences(stage: StageOperands, means: Tensor, grid: PatchGrid) -> Tensor:
    """From each patch's mean to its neighbours', (n, opponent colours, neighbours)."""
    field = means.flatten(1) @ (MEAN_GAIN * stage.colours.T)
    arguments = (grid.shape[0], *grid.patch_counts, field.shape[1]), stage.neighbour_distances
    if is_plain_host_tensor(field):
        indices = _get_neighbour_indices(*arguments)
        neighbours = field.view(-1).index_select(0, indices).view(*field.shape, -1)
    else:
        neighbours = _gather_neighbours(field, *arguments)
    return neighbours - field[..., None]


def _gather_neighbours(field: Tensor, shape: tuple[int, ...], distances: tuple[int, int]) -> Tensor:
    """The values (n, C, neighbours) around each entry of `field` (n, C), which lies on a grid of `shape`."""
    counts, max_distance = shape[1:-1], distances[-1]
    planes = field.view(shape).movedim(-1, 1).contiguous()
    padded, rings = F.pad(planes, [max_distance] * 2 * len(counts), mode="replicate"), []
    for distance in distances:
        ring = padded
        for axis, count in enumerate(counts, 2):
            ring = ring.narrow(axis, max_distance - distance, count + 2 * distance).unfold(
                axis, count, distance
            )
        rings.append(ring)
    neighbours = torch.stack(rings, 2).flatten(2, 2 + len(counts))
    return neighbours.flatten(3).movedim(3, 1).flatten(0, 1).contiguous()


@lru_cache(MAX_CACHED_GRIDS)
@torch.inference_mode(False)
def _get_neighbour_indices(shape: tuple[int, ...], distances: tuple[int, int]) -> Tensor:
    positions = torch.arange(math.prod(shape), dtype=torch.int32, device="cpu")
    return _gather_neighbours(positions, shape, distances).flatten()
