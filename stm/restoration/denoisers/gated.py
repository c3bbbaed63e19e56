"""EPLL in which a gate network selects each patch's components and predicts its signal variances.

The stages work in units of σ, so the image contrast enters only through the noise conditioning.
"""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import lru_cache, partial

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from stm import kernels
from stm.kernels import Affine, StageOperands, WienerFilterBank
from stm.kernels.graphs import run_with_cuda_graph
from stm.numerics.linalg import use_full_precision
from stm.numerics.patch_grids import PatchGrid, build_dct_basis, build_full_basis
from stm.numerics.transforms import call_outside_transforms
from stm.operators.grid import trim_margins
from stm.priors.gate import SPECTRUM_BAND_EDGES, Gate, GateShape, GateStage, PrincipalAxes
from stm.priors.patch_prior import PatchPrior
from stm.restoration.denoisers.non_local import refine_non_local
from stm.restoration.noise.spectra import SPECTRUM_SIZE, compute_patch_variances, resample_spectrum
from stm.restoration.progress import track_progress
from stm.restoration.tiling import (
    ALL_ORIENTATIONS,
    NON_LOCAL_ORIENTATIONS,
    TRANSPOSED_ORIENTATIONS,
    PatchLayout,
    apply_tiled,
    average_over_orientations,
)

# Saved gates were trained with the values in this block. Changing one changes their results.
# Distances, in patches, of the neighbours whose means a stage reads. The first stage has the noisiest input.
_FIRST_NEIGHBOUR_DISTANCES, _LATER_NEIGHBOUR_DISTANCES = (2, 5), (1, 3)
_FIRST_NOISE_LEVEL = 0.9  # expected noise in the first stage's input, relative to σ
_NOISE_LEVEL_DECAY = 0.45  # the last stage's expected noise, relative to the first stage's
_HEAD_GAIN = 0.3  # scales the zero-initialised heads, which lowers their effective learning rate
_INITIAL_LOG_ENERGY_WEIGHT = -2  # the effective value of a `log_energy_weight` of zero
# The conditioning input is log(σ / reference) / _LOG_SIGMA_SCALE: about [-2, 1] for σ in _SIGMA_RANGE.
_SIGMA_RANGE = (1 / 255, 100 / 255)
_INVERSE_REFERENCE_SIGMA = 255 / 25
_LOG_SIGMA_SCALE = 1.5
_BAND_POWER_FLOOR = 0.01  # keeps the logarithm of an empty band finite; white noise still maps to 0
_LOG_BAND_POWER_SCALE = 6  # brings the log band powers to about [-1, 1]

# Photographs have fine chroma grain that the JPEG training images lack. Under weak noise a gate would remove
# it, so for colour images σ is reduced to σ² / hypot(σ, _CHROMA_GRAIN_SIGMA).
_CHROMA_GRAIN_SIGMA = 1.1 / 255
_COARSE_BLOCK_RADIUS = 6  # bounds the receptive radius of the half-resolution block, in patches
_OFFSET_PER_SHIFT = 3  # pixels by which each shift or orientation moves the grids


@lru_cache
@torch.inference_mode(False)
def _get_dct_bases(shape: GateShape, dtype: torch.dtype, device: torch.device) -> tuple[Tensor, ...]:
    """Return the DCT bases across channels (C, C) and across a patch (P, P)."""
    bases = build_dct_basis(shape.channels), build_full_basis(shape.channels, shape.size, shape.ndim)
    return call_outside_transforms(lambda: tuple(basis.to(dtype).to(device) for basis in bases))


def _compute_grid_offsets(shape: GateShape) -> list[int]:
    return [round(i * shape.stride / shape.stages) for i in range(shape.stages)]


def _prepare_stage(
    stage: GateStage, shape: GateShape, index: int, axes: PrincipalAxes, network_like: Tensor
) -> StageOperands:
    """Build the kernel operands of stage `index`, with network weights in the dtype of `network_like`."""

    def convert_layer(layer: nn.Linear, like: Tensor = network_like, gain: float = 1.0) -> Affine:
        return Affine((gain * layer.weight).to(like), (gain * layer.bias).to(like))

    like, offsets = axes.variances, _compute_grid_offsets(shape)
    vectors, variances = axes.select_for_stage(stage)
    variances = variances * stage.log_variance_correction.to(like).exp()
    basis = torch.baddbmm(vectors, stage.basis_correction.to(like), vectors)
    colours, cosines = _get_dct_bases(shape, like.dtype, like.device)
    filter_noise, direction_noise = (
        F.normalize((rows.detach().to(like) @ cosines.T).square(), 1, -1)
        for rows in (stage.filters, basis.mT)
    )
    patch_heads = [
        convert_layer(layer, gain=_HEAD_GAIN) for layer in (stage.global_variance_head, stage.mean_head)
    ]
    return StageOperands(
        size=shape.size,
        stride=shape.stride,
        margins=(offsets[index], offsets[-1] - offsets[index]),
        neighbour_distances=_LATER_NEIGHBOUR_DISTANCES if index else _FIRST_NEIGHBOUR_DISTANCES,
        noise_level=_FIRST_NOISE_LEVEL * _NOISE_LEVEL_DECAY ** (index / max(shape.stages - 1, 1)),
        filters=stage.filters.to(network_like),
        embedding=convert_layer(stage.embedding),
        noise_embedding=convert_layer(stage.noise_embedding, like),
        skip_scale=stage.skip_scale.to(network_like),
        convolutions=tuple(map(convert_layer, stage.convolutions)),
        score_head=convert_layer(stage.score_head),
        variance_head=convert_layer(stage.variance_head, gain=_HEAD_GAIN),
        window_head=convert_layer(stage.window_head, gain=_HEAD_GAIN),
        patch_head=Affine(*(torch.cat(parts) for parts in zip(*patch_heads, strict=True))),
        bank=WienerFilterBank(
            basis.to(network_like),
            variances,
            (stage.log_energy_weight.to(like) + _INITIAL_LOG_ENERGY_WEIGHT).exp(),
        ),
        has_residual=shape.directions < axes.vectors.shape[2],
        colours=colours,
        filter_noise=filter_noise,
        direction_noise=direction_noise,
    )


@dataclass(frozen=True)
class GateLayout(PatchLayout):
    """A layout whose spans cover the gate's receptive field, plus a `margin` for all stages' grids."""

    margin: int = 0

    def compute_span(self, start: int, stop: int, length: int) -> range:
        period, halo = 2 * self.stride, self.neighbour_radius * self.stride
        first = max(start - halo, 0) // period * period - self.margin - self.offset
        remaining_length = min(stop + halo, length) - first + self.margin - self.size
        return range(first, first + self.size + -(-remaining_length // period) * period)


@dataclass(frozen=True)
class GatedDenoiser:
    """The denoiser of a prior that has a gate, for images in the prior's units."""

    shape: GateShape
    stages: tuple[StageOperands, ...]
    orientation_indices: Sequence[int] = (0,)  # the orientations to average over
    use_non_local: bool = False  # whether `refine_non_local` follows

    @classmethod
    def from_prior(cls, prior: PatchPrior, like: Tensor) -> GatedDenoiser:
        return cls.from_gate(prior.axes().to(like), prior.get_gate(), like)

    @classmethod
    def from_gate(cls, axes: PrincipalAxes, gate: Gate, network_like: Tensor) -> GatedDenoiser:
        """Build the denoiser. The network runs in the dtype of `network_like`."""
        stages = (
            _prepare_stage(stage, gate.shape, i, axes, network_like) for i, stage in enumerate(gate.stages)
        )
        return cls(gate.shape, tuple(stages))

    @property
    def grid_offsets(self) -> list[int]:
        """The offset of each stage's patch grid, in pixels."""
        return _compute_grid_offsets(self.shape)

    @property
    def layout(self) -> GateLayout:
        size, stride, last = self.shape.size, self.shape.stride, self.grid_offsets[-1]
        neighbour_radius = sum(
            stage.neighbour_distances[-1] + 2 * self.shape.blocks + _COARSE_BLOCK_RADIUS + size // stride
            for stage in self.stages
        )
        # The smallest window with two patches of every grid, so that the patch counts are even for pooling.
        return GateLayout(
            size + stride + last, stride, neighbour_radius=neighbour_radius, margin=size - stride + last // 2
        )

    def enable_best_quality(self, is_iterative: bool, is_volume: bool) -> GatedDenoiser:
        """Return a best-quality copy. An `is_iterative` caller varies the orientation itself."""
        if is_volume and self.shape.ndim == 3:
            return replace(self, orientation_indices=ALL_ORIENTATIONS)
        orientation_indices = (0,) if is_iterative else NON_LOCAL_ORIENTATIONS
        return replace(self, orientation_indices=orientation_indices, use_non_local=True)

    def __call__(self, y: Tensor, sigma: Tensor, spectrum: Tensor | None = None, shift: int = 0) -> Tensor:
        """Denoise y (B, C, ...) given σ (B or 1,) and opponent-colour spectra (B or 1, C, n, n).

        `shift` offsets the patch grids.
        """
        like, layout = self.stages[0].colours, self.layout
        sigma = sigma.to(like).reshape(-1)
        if self.shape.channels > 1 and spectrum is None:
            sigma = sigma * (1 + (_CHROMA_GRAIN_SIGMA / sigma) ** 2).rsqrt()
        use_non_local = self.use_non_local and spectrum is None  # it assumes white noise
        orientation_indices = (
            ALL_ORIENTATIONS
            if len(self.orientation_indices) > 1 and not use_non_local
            else self.orientation_indices
        )

        def denoise_orientation(view: Tensor, index: int) -> Tensor:
            is_transposed = self.shape.ndim == 2 and orientation_indices[index] in TRANSPOSED_ORIENTATIONS
            noise_features = (
                ()
                if spectrum is None
                else self.compute_noise_features(spectrum.mT if is_transposed else spectrum)
            )
            arguments = [
                t.to(like.dtype).to(like.device, non_blocking=t.is_cpu) for t in (sigma, *noise_features)
            ]

            def run_tile(tile: Tensor, _: PatchGrid) -> Tensor:
                return run_with_cuda_graph(self.denoise_tile, tile, *arguments)

            shifted_layout = replace(layout, offset=_OFFSET_PER_SHIFT * (shift + index) % self.shape.stride)
            # A CPU is fastest on large tiles, even beyond its cache size. A GPU is limited by its memory.
            elements_per_patch = self.shape.pixel_count // 2 if like.is_cpu else 4 * self.shape.pixel_count
            return apply_tiled(run_tile, view, shifted_layout, elements_per_patch, like.device)

        x = y
        with use_full_precision(like.device):
            for is_refinement in track_progress((False, True) if use_non_local else (False,)):
                x = (
                    refine_non_local(x, y, sigma, shift, channel_count=1)
                    if is_refinement
                    else average_over_orientations(denoise_orientation, y, orientation_indices)
                )
        return x

    def denoise_tile(
        self,
        tile: Tensor,
        sigma: Tensor,
        powers: Tensor | None = None,
        spectrum_summary: Tensor | None = None,
        scores: list[Tensor] | None = None,
    ) -> Tensor:
        """Denoise a tile that spans `layout.compute_span` on each axis.

        For non-white noise, `powers` and `spectrum_summary` come from `compute_noise_features`. Each stage's
        component scores are appended to `scores`, for the distillation loss.
        """
        return kernels.denoise_tile(
            tile, self.stages, sigma, self._build_noise_conditioning(sigma, spectrum_summary), powers, scores
        )

    def crop_to_grid(self, tile: Tensor, offset: int) -> Tensor:
        """Return the part of `tile` that the grid at `offset` covers."""
        return trim_margins(tile, [(offset, self.grid_offsets[-1] - offset)] * self.shape.ndim)

    def compute_noise_features(self, spectra: Tensor) -> tuple[Tensor, Tensor]:
        """Return the DCT noise powers (B, P) and the log band powers of `spectra` (B, C, n, n)."""
        split_bands = partial(torch.tensor_split, indices=SPECTRUM_BAND_EDGES[1:-1])
        table = (
            spectra
            if spectra.shape[-1] == SPECTRUM_SIZE
            else resample_spectrum(spectra, (SPECTRUM_SIZE, SPECTRUM_SIZE))
        )
        for _ in range(2):
            table = torch.stack([band.mean(-1) for band in split_bands(table, dim=-1)], -2)
        powers = compute_patch_variances(spectra, self.shape.size, self.shape.ndim)
        log_band_powers = ((1 - _BAND_POWER_FLOOR) * table + _BAND_POWER_FLOOR).log()
        return powers, log_band_powers.flatten(1) / _LOG_BAND_POWER_SCALE

    def _build_noise_conditioning(self, sigma: Tensor, spectrum_summary: Tensor | None) -> Tensor:
        """Concatenate the scaled log σ, its square, and `spectrum_summary` (zeros for white noise)."""
        level = (sigma.clamp(*_SIGMA_RANGE) * _INVERSE_REFERENCE_SIGMA).log()[:, None] / _LOG_SIGMA_SCALE
        polynomial = torch.cat([level, level * level], 1)
        if spectrum_summary is None:
            return F.pad(
                polynomial, (0, self.stages[0].noise_embedding.weight.shape[1] - polynomial.shape[1])
            )
        batch_size = max(len(polynomial), len(spectrum_summary))
        return torch.cat([t.expand(batch_size, -1) for t in (polynomial, spectrum_summary)], 1)
