"""Denoising by expected patch log-likelihood, ‖x − y‖²/2σ² − Σ log p(P_i x), in a few tunable stages."""

from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, replace
from functools import cache, partial, reduce

import torch
from torch import Tensor
from torch.nn.functional import interpolate

from stm.mixtures.modules import MixtureModel
from stm.numerics.linalg import use_full_precision
from stm.numerics.patch_grids import build_full_basis, extract_window
from stm.numerics.transfers import cast_like, get_cached_constant
from stm.priors.patch_prior import PatchPrior
from stm.priors.stage_tuning import compute_noise_polynomial
from stm.restoration.batching import map_noise_levels
from stm.restoration.denoisers.eigenbases import ComponentEigenbases, TruncatedComponents
from stm.restoration.denoisers.non_local import refine_non_local
from stm.restoration.denoisers.ungated_stage import NEIGHBOUR_RADIUS, StageModel, StageSettings, UngatedStage
from stm.restoration.model_cache import build_from_density
from stm.restoration.noise.spectra import compute_half_resolution_spectrum, compute_patch_variances
from stm.restoration.progress import track_progress
from stm.restoration.tiling import (
    ALL_ORIENTATIONS,
    NON_LOCAL_ORIENTATIONS,
    PatchLayout,
    apply_tiled,
    average_over_orientations,
)

Step = Callable[[Tensor], Tensor]

# Three full-resolution stages and a half-resolution one, selected on the BSDS500 training images. Saved
# tunings are factors on these values. `output_weight` is ρ in `run_stages`, and for the last a blend weight.
_STAGE_SETTINGS = (
    StageSettings(selection_noise=0.95, filtering_noise=0.8, sharpness=0.6, output_weight=1.9),
    StageSettings(selection_noise=0.38, filtering_noise=0.57, sharpness=0.4, output_weight=5.4),
    StageSettings(selection_noise=0.15, filtering_noise=0.44, sharpness=0.3, output_weight=120.0),
    StageSettings(selection_noise=1.0, filtering_noise=1.0, sharpness=0.3, output_weight=0.4),
)


@dataclass(frozen=True)
class UngatedDenoiser:
    """The denoiser of a mixture prior without a gate: a few stages on strided, shifted patch grids.

    Images are in the prior's units. The filters depend on σ, so images with different σ run separately.
    """

    prior: PatchPrior
    stage_models: tuple[StageModel, ...]  # three at full resolution, then one at half resolution
    orientation_indices: Sequence[int] = (0,)  # each stage is averaged over these
    use_non_local: bool = False  # whether `refine_non_local` follows each stage but the first

    @classmethod
    def from_prior(cls, prior: PatchPrior, like: Tensor) -> UngatedDenoiser:
        """Factorise `prior` for images with the dtype and device of `like`."""
        eigenbases = build_from_density(prior, _build_eigenbases, like)
        get_truncated = cache(partial(build_from_density, prior, _build_truncated_components, like))
        tuning = prior.get_ungated_tuning()
        stage_models = []
        for settings, corrections in zip(_STAGE_SETTINGS, [*tuning.stages, tuning.coarse], strict=True):
            coupled_dim, candidate_count = corrections.budget.tolist()
            stage_models.append(
                StageModel(eigenbases, get_truncated(coupled_dim), candidate_count, settings, corrections)
            )
        return cls(prior, tuple(stage_models))

    def enable_best_quality(self, is_iterative: bool, is_volume: bool) -> UngatedDenoiser:
        """Return a best-quality copy. An `is_iterative` caller varies the orientation itself."""
        if is_volume:  # non-local refinement adds little to a volume's third axis
            return replace(self, orientation_indices=ALL_ORIENTATIONS)
        return replace(
            self, orientation_indices=(0,) if is_iterative else NON_LOCAL_ORIENTATIONS, use_non_local=True
        )

    def __call__(self, y: Tensor, sigma: Tensor, spectrum: Tensor | None = None, shift: int = 0) -> Tensor:
        """Denoise the images y. `shift` offsets the patch grids."""
        like = self.stage_models[0].truncated.bias
        with use_full_precision(like.device):
            spectrum = None if spectrum is None else cast_like(spectrum, like)
            return map_noise_levels(partial(self._denoise, shift=shift), y, cast_like(sigma, like), spectrum)

    def _compute_noise_covariance(self, spectrum: Tensor | None) -> Tensor | None:
        if spectrum is None:
            return None
        if len(self.orientation_indices) > 1:  # the same stages filter transposed views
            spectrum = (spectrum + spectrum.mT) / 2
        cosines = get_cached_constant(
            build_full_basis, self.prior.channels, self.prior.size, self.prior.ndim, like=spectrum
        )
        return cosines.T * compute_patch_variances(spectrum, self.prior.size, self.prior.ndim) @ cosines

    def _denoise(self, y: Tensor, sigma: Tensor, spectrum: Tensor | None, shift: int) -> Tensor:
        noise_polynomial, coarse_sigma = compute_noise_polynomial(sigma), sigma / 2 ** (y.ndim / 2 - 1)
        covariance, coarse_spectrum = (
            self._compute_noise_covariance(spectrum),
            None if spectrum is None else compute_half_resolution_spectrum(spectrum),
        )
        stages = [
            UngatedStage(stage_model, sigma, noise_polynomial, covariance)
            for stage_model in self.stage_models[:-1]
        ]
        coarse = UngatedStage(
            self.stage_models[-1],
            coarse_sigma,
            noise_polynomial,
            self._compute_noise_covariance(coarse_spectrum),
        )
        first, second, third = (self._build_step(stage, shift + i) for i, stage in enumerate(stages))

        use_non_local = self.use_non_local and spectrum is None  # it assumes white noise

        def build_refinement(noisy: Tensor, noise: Tensor, offset: int) -> list[Step]:
            return (
                [partial(refine_non_local, y=noisy, sigma=noise, shift=shift + offset)]
                if use_non_local
                else []
            )

        def apply_coarse_stage(z: Tensor) -> Tensor:
            coarse_image = _downsample_by_two(y)
            denoise = _compose_steps(
                self._build_step(coarse, shift), *build_refinement(coarse_image, coarse_sigma, 0)
            )
            return _blend_low_frequencies(z, denoise(coarse_image), coarse.output_weight)

        steps = (
            first,
            _compose_steps(second, apply_coarse_stage, *build_refinement(y, sigma, 0)),
            _compose_steps(third, *build_refinement(y, sigma, 2)),
        )
        return run_stages(y, zip(steps, (stage.output_weight for stage in stages), strict=True))

    def _build_step(self, stage: UngatedStage, shift: int) -> Step:
        size, basis = self.prior.size, stage.filters.basis
        component_count, pixel_count, _ = basis.shape
        stride = max(1, round(size / 3) if self.prior.ndim == 2 else size // 2)

        def denoise_orientation(view: Tensor, view_index: int) -> Tensor:
            layout = PatchLayout(size, stride, shift + view_index, NEIGHBOUR_RADIUS)
            return apply_tiled(stage, view, layout, max(component_count, 3 * pixel_count), basis.device)

        return lambda x: average_over_orientations(denoise_orientation, x, self.orientation_indices)


def _build_eigenbases(model: MixtureModel, like: Tensor, basis: Tensor) -> ComponentEigenbases:
    return ComponentEigenbases.from_mixture(model.mixture(), model.zero_mean, basis, like)


def _build_truncated_components(
    model: MixtureModel, like: Tensor, basis: Tensor, coupled_dim: int
) -> TruncatedComponents:
    return TruncatedComponents.from_mixture(model.mixture(), model.zero_mean, basis, like, coupled_dim)


def run_stages(y: Tensor, stages: Iterable[tuple[Step, Tensor]]) -> Tensor:
    """Starting at x = y, for each (step, ρ) set x to the minimiser of ‖z − y‖² + ρ‖z − step(x)‖²."""
    x = y
    for step, rho in track_progress(stages):
        x = step(x).lerp(y, 1 / (1 + cast_like(rho, y)))
    return x


def _compose_steps(*steps: Step) -> Step:
    return lambda x: reduce(lambda z, step: step(z), track_progress(steps), x)


def _blend_low_frequencies(x: Tensor, coarse_image: Tensor, weight: Tensor) -> Tensor:
    """Blend x's low frequencies towards `coarse_image`, since patch filters keep the noise of patch means."""
    change = (coarse_image - _downsample_by_two(x)) * cast_like(weight, x)
    change = interpolate(change, scale_factor=2, mode="bilinear" if x.ndim == 4 else "trilinear")
    return x + extract_window(change, [range(n) for n in x.shape[2:]])


def _downsample_by_two(x: Tensor) -> Tensor:
    even = extract_window(x, [range(n + n % 2) for n in x.shape[2:]])
    return (torch.nn.functional.avg_pool2d if x.ndim == 4 else torch.nn.functional.avg_pool3d)(even, 2)
