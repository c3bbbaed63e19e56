"""The parameters of a gate: a small network that selects the components that filter each noisy patch.

Saved gates depend on `SPECTRUM_BAND_EDGES`, `_NEIGHBOUR_RING_COUNT`, the fields of `GateShape`, the parameter
names, and the constants of restoration/denoisers/gated.py. Checkpoints also depend on the parameters' order.
"""

import math
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from stm.numerics.limits import check_count
from stm.numerics.migratable import MigratableModule
from stm.priors.tuning import Tuning

# Frequency indices, along each axis, that bound the bands of the noise spectrum that a gate receives.
SPECTRUM_BAND_EDGES = (0, 1, 2, 4, 8, 16)
# The number of distances at which the means of neighbouring patches correct a patch's mean.
_NEIGHBOUR_RING_COUNT = 2
_SIGMA_FEATURE_COUNT = 2  # The normalised log σ and its square.

_INITIAL_SKIP_SCALE = 0.5
# Initial logit of the noisy input's weight in a stage's output: 0.29, and 0.007 in the last stage.
_INITIAL_BLEND_LOGIT, _INITIAL_LAST_BLEND_LOGIT = -math.log(2.5), -5.0

# These bound the memory that a damaged model file can request.
_MAX_SIZE, _MAX_STAGES, _MAX_BLOCKS = 4096, 4, 8


class PrincipalAxes(NamedTuple):
    """The eigenvectors and eigenvalues of each component's second moment, in descending order."""

    vectors: Tensor  # (K, P, d) as flattened patches
    variances: Tensor  # (K, d)

    def to(self, like: Tensor) -> PrincipalAxes:
        return PrincipalAxes(self.vectors.to(like), self.variances.to(like))

    def select_for_stage(self, stage: GateStage) -> PrincipalAxes:
        """Return the uncorrected leading axes of the components of `stage`, with relative variances."""
        rank, variances = stage.log_variance_correction.shape[1], self.variances[stage.component_indices]
        return PrincipalAxes(
            self.vectors[stage.component_indices, :, :rank], (variances / variances.mean(1, True))[:, :rank]
        )


class GateShape(NamedTuple):
    """The sizes of a gate. Model files store them under these names."""

    channels: int
    size: int  # The side of a patch.
    ndim: int
    stride: int  # Between patches.
    stages: int
    components: int  # Mixture components in each stage.
    directions: int  # Leading eigenvectors that have their own gain. The others have one common gain.
    filters: int  # Linear filters whose log energies are the network's input.
    width: int  # Hidden channels.
    blocks: int  # Residual blocks of two convolutions.

    @property
    def pixel_count(self) -> int:
        return self.channels * self.size**self.ndim

    @property
    def neighbour_count(self) -> int:
        return self.channels * _NEIGHBOUR_RING_COUNT * 3**self.ndim

    @property
    def min_parameter_count(self) -> int:
        """A lower bound on the number of parameters, from the matrices that can dominate it."""
        linear_count = (
            self.filters + self.neighbour_count + self.pixel_count + self.components + self.directions
        )
        convolution_count = (2 * self.blocks + 2) * 3**self.ndim * self.width
        filter_count = (self.filters + self.components * self.pixel_count) * self.pixel_count
        return self.stages * (
            (linear_count + convolution_count) * self.width + filter_count + self.components * self.directions
        )


def create_gate_shape(sizes: dict[str, int]) -> GateShape:
    """Return the `GateShape` with the fields `sizes`. Raise ValueError if they are out of range."""
    shape = GateShape(**{name: check_count(name, value, _MAX_SIZE) for name, value in sizes.items()})
    if shape.stride > shape.size or shape.stages > _MAX_STAGES or shape.blocks > _MAX_BLOCKS:
        raise ValueError(
            f"expected stride <= size, stages <= {_MAX_STAGES} and blocks <= {_MAX_BLOCKS}, got "
            f"stride={shape.stride}, size={shape.size}, stages={shape.stages}, blocks={shape.blocks}"
        )
    return shape


class GateStage(MigratableModule):
    """One denoising pass over all patches. A new stage applies its components' Wiener filters unchanged."""

    component_indices: Tensor  # Into the mixture's components, shape (components,).

    def __init__(self, shape: GateShape, is_last: bool) -> None:
        super().__init__()
        component_count, rank = shape.components, shape.directions
        pixel_count, width = shape.pixel_count, shape.width
        band_count = shape.channels * (len(SPECTRUM_BAND_EDGES) - 1) ** 2
        self.register_buffer("component_indices", torch.arange(component_count))

        self.filters = nn.Parameter(torch.zeros(shape.filters, pixel_count))
        self.embedding = nn.Linear(shape.filters + shape.neighbour_count, width)
        # The last output is the logit of the noisy input's weight in the stage's output.
        self.noise_embedding = nn.Linear(_SIGMA_FEATURE_COUNT + band_count, width + 1)
        # Weight of the previous stage's hidden state.
        self.skip_scale = nn.Parameter(torch.full((width,), _INITIAL_SKIP_SCALE))
        # Each convolution is a matrix whose columns are ordered by tap, then by channel.
        self.convolutions: Any = nn.ModuleList(
            nn.Linear(3**shape.ndim * width, width) for _ in range(2 * shape.blocks + 2)
        )

        self.score_head = nn.Linear(width, component_count)
        # Log signal variance along each leading eigenvector.
        self.variance_head = nn.Linear(width, rank)
        # Log signal variance common to the leading eigenvectors, and that of the remaining subspace.
        self.global_variance_head = nn.Linear(width, 2)
        self.window_head = nn.Linear(width, pixel_count)
        self.mean_head = nn.Linear(width, shape.neighbour_count)

        # A component's eigenvectors V become V + basis_correction @ V, which is independent of their signs.
        self.basis_correction = nn.Parameter(torch.zeros(component_count, pixel_count, pixel_count))
        self.log_variance_correction = nn.Parameter(torch.zeros(component_count, rank))
        # Log weight of a coefficient's squared value in its signal variance.
        self.log_energy_weight = nn.Parameter(torch.zeros(rank))

        heads = self.variance_head, self.global_variance_head, self.window_head, self.mean_head
        with torch.no_grad():
            for layer in (self.noise_embedding, *heads):
                layer.weight.zero_()
                layer.bias.zero_()
            self.noise_embedding.bias[-1] = _INITIAL_LAST_BLEND_LOGIT if is_last else _INITIAL_BLEND_LOGIT


class Gate(Tuning):
    """The stages of a prior's gated denoiser. `sizes` are the fields of `GateShape`."""

    kind = "gate"

    def __init__(self, **sizes: int) -> None:
        super().__init__()
        self.shape = shape = create_gate_shape(sizes)
        self.stages: Any = nn.ModuleList(
            GateStage(shape, is_last=index == shape.stages - 1) for index in range(shape.stages)
        )

    def config(self) -> dict[str, int]:
        return self.shape._asdict()

    @torch.no_grad()
    def rebase_corrections(self, old_axes: PrincipalAxes, new_axes: PrincipalAxes) -> None:
        """Express the corrections relative to `new_axes`, so that the corrected filters are unchanged."""
        for stage in self.stages:
            old, new = old_axes.select_for_stage(stage), new_axes.select_for_stage(stage)
            filters = torch.baddbmm(old.vectors, stage.basis_correction.to(old.vectors), old.vectors)
            stage.basis_correction.copy_((filters - new.vectors) @ new.vectors.mT)
            log_ratio = (old.variances / new.variances).log()
            stage.log_variance_correction.add_(log_ratio.to(stage.log_variance_correction))
