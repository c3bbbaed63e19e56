"""The restoration methods that use a patch prior."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import cache, partial
from typing import NamedTuple

import torch
from torch import Tensor

from stm.kernels import measure_contrast
from stm.mixtures.modules import MixtureModel
from stm.numerics.transfers import cast_like, copy_to_host
from stm.operators import Identity, Mask
from stm.operators.holes import fill_holes_multiscale
from stm.priors.gate import PrincipalAxes
from stm.priors.patch_prior import PatchPrior, compute_principal_axes
from stm.restoration.batching import (
    concatenate_images,
    group_indices,
    map_distinct,
    map_groups,
    select_images,
)
from stm.restoration.channels import ImageFlags, inspect_channels
from stm.restoration.denoisers.adapter import ImageDenoiser, PriorDenoiser, check_prior_compatible
from stm.restoration.denoisers.gated import GatedDenoiser
from stm.restoration.denoisers.non_local import refine_prior_step
from stm.restoration.denoisers.published import PublishedEPLL
from stm.restoration.denoisers.two_scales import denoise_at_two_scales
from stm.restoration.denoisers.ungated import UngatedDenoiser
from stm.restoration.large_images import needs_tiles, solve_in_tiles
from stm.restoration.measurement import Measurement, build_batch_mask
from stm.restoration.model_cache import build_from_density, get_or_build_cached
from stm.restoration.noise.equalising import compute_reference_sigma, denoise_equalised
from stm.restoration.noise.flux import restore_flux
from stm.restoration.noise.model import Noise, build_white_noises, stack_white_sigmas
from stm.restoration.noise.specks import suppress_dark_specks
from stm.restoration.noise.stabilising import stabilise_variance
from stm.restoration.progress import report_progress
from stm.restoration.restorer import Restorer
from stm.restoration.solvers import hqs, poisson, robust
from stm.restoration.solvers.channel_noise import denoise_by_channel_noise
from stm.restoration.solvers.model_error import ModelError
from stm.restoration.solvers.schedules import IMAGE_SCHEDULES, PLAIN_SCHEDULES, SCHEDULES
from stm.restoration.tiling import Window, map_large_tiles

# Predenoising of white noise ramps from none to full strength over this range of σ / contrast.
_WEAK_NOISE_SIGMA, _STRONG_NOISE_SIGMA = 3 / 255, 10 / 255
_NEGLIGIBLE_NOISE_SIGMA = 1.5 / 255  # for other noise but JPEG's, the ramp goes from here to the weak level
_RESIDUAL_NOISE_FRACTION = 0.4  # σ after removing non-white noise, relative to σ before
_RESIDUAL_JPEG_FRACTION = 0.8  # lower bound of that σ, in JPEG quantisation steps
# Inpainting blends the HQS result into the denoised one. The HQS weight reaches 1 when half is missing.
_HQS_WEIGHT_PER_MISSING_FRACTION = 2.0


class PredenoiseWeights(NamedTuple):
    """Parameters of `PatchRestorer.predenoise_measurement` at full strength."""

    blend: float  # weight of the denoised measurement
    sigma_reduction: float  # fraction by which σ is reduced


PREDENOISE_WEIGHTS = PredenoiseWeights(blend=0.75, sigma_reduction=0.5)
_DOWNSAMPLING_PREDENOISE_WEIGHTS = PredenoiseWeights(blend=1.0, sigma_reduction=0.75)


class _NoiseKind(NamedTuple):
    """The noise properties that must be equal for images to be denoised in one call."""

    is_silent: bool
    is_plain: bool
    spectrum_shape: torch.Size | None
    has_chroma: bool
    has_profile: bool


@dataclass(frozen=True)
class PatchRestorer(Restorer, method="epll"):
    """Expected patch log-likelihood (EPLL), with each patch's posterior mean.

    Attributes:
        predenoise: The weights of `predenoise_measurement`. None selects them by the operator.
    """

    models = (PatchPrior,)
    is_posterior_mean = True

    predenoise: PredenoiseWeights | None = None

    def solve(self, measurement: Measurement) -> Tensor:
        measurement = measurement.mask_dense_outliers()
        if measurement.operator == Identity():
            return denoise_by_channel_noise(measurement, self.denoise_measurement, self._run_hqs)
        if measurement.operator.keeps_pixels:
            return self._inpaint(measurement)
        measurement, errors = robust.inspect_blur(measurement)
        if not any(errors):
            return self._invert(measurement)
        sigmas = torch.tensor([error.sigma if error else 0.0 for error in errors], device="cpu")

        def invert_group(error: ModelError | None, indices: list[int]) -> Tensor:
            noises = [measurement.noises[i] for i in indices]
            group = replace(measurement, y=select_images(measurement.y, indices), noises=noises)
            stopband_sigma = cast_like(sigmas[indices], group.y)
            if error is None:
                return self._invert(group, stopband_sigma)
            solver_type = partial(robust.RobustSolver, error=error)
            return self._run_hqs(self._whiten_noise(group, stopband_sigma), solver_type=solver_type)

        keys = [error if error and error.is_significant else None for error in errors]
        if not any(keys):
            return invert_group(None, list(range(len(keys))))
        return map_groups(invert_group, group_indices(keys, measurement.y))

    def _whiten_noise(self, measurement: Measurement, stopband_sigma: Tensor | None) -> Measurement:
        """Predenoise y, and add to its σ the part of `stopband_sigma` (B,) that is not yet accounted for.

        Predenoising accounts for the whole σ of white noise. It leaves the low frequencies of other noise.
        """
        denoised = self.predenoise_measurement(measurement)
        if stopband_sigma is None:
            return denoised
        is_white = build_batch_mask([noise.spectrum is None for noise in measurement.noises], stopband_sigma)
        excess_variance = stopband_sigma.square() - measurement.sigma.where(is_white, denoised.sigma).square()
        return denoised.with_white_noise(
            denoised.y, (denoised.sigma.square() + excess_variance.relu()).sqrt()
        )

    def _run_hqs(
        self,
        measurement: Measurement,
        initial_estimate: Tensor | None = None,
        solver_type: Callable[..., hqs.HQSSolver] = hqs.HQSSolver,
    ) -> Tensor:
        """Run the solver, on tiles if x is large. All tiles use the contrast and the prior of the whole."""
        schedules = IMAGE_SCHEDULES if measurement.y.ndim == 4 else SCHEDULES
        schedules = schedules if self.is_posterior_mean else PLAIN_SCHEDULES

        def solve(part: Measurement, factory: hqs.DenoiserFactory, start: Tensor | None) -> Tensor:
            solver = solver_type(part, factory, self.quality, start, schedules)
            x, weight = solver.solve(), solver.schedule.default_weight
            if not weight:
                return x
            with report_progress(lambda _: None):
                return x.lerp(solver_type(part, factory, "default", start, schedules).solve(), weight)

        if not needs_tiles(measurement):
            return solve(measurement, self.build_step_denoiser, initial_estimate)
        whole = measurement.y if initial_estimate is None else initial_estimate
        get_denoiser = cache(partial(self.build_step_denoiser, whole, measurement.sigma))

        def solve_tile(tile: Measurement, window: Window) -> Tensor:
            start = None if initial_estimate is None else initial_estimate[window]
            return solve(tile, lambda x, sigma, is_best: get_denoiser(is_best), start)

        return solve_in_tiles(solve_tile, measurement)

    def _invert(self, measurement: Measurement, stopband_sigma: Tensor | None = None) -> Tensor:
        is_poisson = poisson.detect_poisson_images(measurement)
        poisson_result = (
            solve_in_tiles(
                lambda tile, _: poisson.deconvolve_poisson(tile, self.build_step_denoiser, self.quality),
                measurement,
            )
            if any(is_poisson)
            else None
        )
        if poisson_result is not None and all(is_poisson):
            return poisson_result
        x = self._run_hqs(self._whiten_noise(measurement, stopband_sigma))
        # The operator may differ per image, so both solvers run on the full batch.
        return x if poisson_result is None else poisson_result.where(build_batch_mask(is_poisson, x), x)

    def denoise_measurement(self, measurement: Measurement) -> Tensor:
        """Denoise y without inverting the operator."""
        return self._denoise_batch(measurement.whole, measurement.noises, measurement.get_image_flags())

    def predenoise_measurement(self, measurement: Measurement) -> Measurement:
        """Return `measurement` with y partly denoised if its noise is strong or not white.

        The residual noise is modelled as white Gaussian. Noise is easier to remove from y than after a data
        step has correlated it.
        """
        preserves_geometry, noises = measurement.operator.keeps_places, measurement.noises
        if all(noise.is_plain and (noise.is_silent or not preserves_geometry) for noise in set(noises)):
            return measurement
        y = measurement.whole
        sigmas, contrasts = copy_to_host(measurement.sigma, measure_contrast(y))
        strengths = (
            (sigmas / contrasts - _WEAK_NOISE_SIGMA) / (_STRONG_NOISE_SIGMA - _WEAK_NOISE_SIGMA)
        ).clamp(0, 1) * preserves_geometry
        is_downsampling = strengths.any() and (
            measurement.operator.guess(y).numel() >= hqs.MIN_DOWNSAMPLING_RATIO * y.numel()
        )
        weights = self.predenoise or (
            _DOWNSAMPLING_PREDENOISE_WEIGHTS if is_downsampling else PREDENOISE_WEIGHTS
        )
        is_plain = build_batch_mask([noise.is_plain for noise in noises], sigmas)
        quantisation_steps = sigmas.new_tensor([noise.quantisation for noise in noises])
        residual_sigmas = (_RESIDUAL_NOISE_FRACTION * sigmas).clamp(
            min=_RESIDUAL_JPEG_FRACTION * quantisation_steps
        )
        coloured_blends = (
            ((sigmas / contrasts - _NEGLIGIBLE_NOISE_SIGMA) / (_WEAK_NOISE_SIGMA - _NEGLIGIBLE_NOISE_SIGMA))
            .clamp(0, 1)
            .where(quantisation_steps == 0, 1)
        )
        new_sigmas = (sigmas * (1 - weights.sigma_reduction * strengths)).where(
            is_plain, sigmas.lerp(residual_sigmas, coloured_blends)
        )
        blends = (weights.blend * strengths).where(is_plain, coloured_blends)
        if blends.any():
            pairs = zip(noises, build_white_noises(0 * sigmas), blends.tolist(), strict=True)
            removed_noises = [noise if blend else zero_noise for noise, zero_noise, blend in pairs]
            restorer = replace(self, quality="default")
            denoised = restorer._denoise_batch(y, removed_noises, measurement.get_image_flags())
            y = y.lerp(denoised, cast_like(blends, y).view(-1, *[1] * (y.ndim - 1)))
        return measurement.with_white_noise(y, new_sigmas)

    def build_step_denoiser(
        self, x: Tensor, sigma: Tensor, best_quality: bool, range_factor: Tensor | None = None
    ) -> hqs.StepDenoiser:
        """Build the prior step of a solver that starts at the images x, with noise `sigma` (B,).

        `range_factor` (B,) converts `data_range` to x's units.
        """
        groups = []
        for denoiser, indices in self._group_by_denoiser(
            x, None, has_chroma=False, is_standalone=False, best_quality=best_quality
        ):
            arguments = select_images(x, indices), select_images(sigma, indices)
            units = denoiser.compute_units(*arguments, select_images(range_factor, indices))
            groups.append(((denoiser, units), indices))

        def denoise(images: Tensor, sigmas: Tensor, shift: int, spectra: Tensor | None) -> Tensor:
            def denoise_group(group: tuple[ImageDenoiser, Tensor], indices: list[int]) -> Tensor:
                arguments = select_images(images, indices), select_images(sigmas, indices)
                powers = select_images(spectra, indices)
                return group[0].denoise(
                    *arguments, units=group[1], shift=shift, powers=powers, has_chroma=powers is not None
                )

            return map_groups(denoise_group, groups)

        def compute_contrast(group: tuple[ImageDenoiser, Tensor], indices: list[int]) -> Tensor:
            return group[1].view(len(indices), -1).amax(1) * group[0].contrast

        with report_progress(lambda _: None):
            return hqs.StepDenoiser(denoise, map_groups(compute_contrast, groups))

    def get_prior_denoiser(
        self, prior: PatchPrior, x: Tensor, is_standalone: bool, best_quality: bool
    ) -> PriorDenoiser:
        """Return a denoiser for images like x: a complete one if `is_standalone`, else a prior step."""
        if not isinstance(prior.model, MixtureModel):
            published = get_or_build_cached(
                prior, PublishedEPLL.from_posterior_mean, self.like(x), self.trainable
            )
            return published if is_standalone else published.run_prior_step
        denoiser = get_or_build_cached(prior, _build_mixture_denoiser, self.like(x), self.trainable)
        if not best_quality:
            return denoiser
        denoiser = denoiser.enable_best_quality(is_iterative=not is_standalone, is_volume=x.ndim == 5)
        return (
            denoiser if is_standalone or x.ndim == 5 else partial(refine_prior_step, denoiser, self.like(x))
        )

    def _group_by_denoiser(
        self,
        x: Tensor,
        image_flags: list[ImageFlags] | None,
        has_chroma: bool,
        is_standalone: bool,
        best_quality: bool,
    ) -> list[tuple[ImageDenoiser, list[int]]]:
        """Three channels use the colour prior if they have common edges or chroma noise (`has_chroma`)."""

        def build_denoiser(is_colour: bool, has_equal_channels: bool) -> ImageDenoiser:
            prior = self.prior or self.bundled("colour" if is_colour else "grey")
            denoiser = self.get_prior_denoiser(prior, x, is_standalone, best_quality)
            check_prior_compatible(prior, x)
            is_replayable = not best_quality and self.device is None
            return ImageDenoiser(
                denoiser,
                prior.channels,
                prior.ndim,
                prior.size,
                prior.contrast,
                data_range=self.data_range or prior.data_range,
                has_equal_channels=has_equal_channels or x.shape[1] == 1 and prior.channels == 3,
                shift_period=denoiser.shape.stride
                if is_replayable and isinstance(denoiser, GatedDenoiser)
                else None,
            )

        keys = [
            (
                image.has_distinct_channels and (has_chroma or image.has_shared_structure),
                image.has_equal_channels,
            )
            for image in image_flags or inspect_channels(x)
        ]
        return [(build_denoiser(*key), indices) for key, indices in group_indices(keys, x)]

    def _denoise_batch(self, y: Tensor, noises: list[Noise], image_flags: list[ImageFlags] | None) -> Tensor:
        def denoise_group(kind: _NoiseKind, indices: list[int]) -> Tensor:
            images, group_noises = select_images(y, indices), [noises[i] for i in indices]
            if kind.is_silent:
                check_prior_compatible(self.prior, images)
                return images
            if kind.is_plain:
                return self._remove_white_noise(
                    images, group_noises, image_flags and [image_flags[i] for i in indices]
                )
            return self._remove_stabilised_noise(images, group_noises, kind.has_chroma)

        return map_groups(denoise_group, group_indices(map_distinct(_classify_noise, noises), y))

    def _remove_white_noise(
        self, y: Tensor, noises: list[Noise], image_flags: list[ImageFlags] | None
    ) -> Tensor:
        sigma = stack_white_sigmas(noises, y)
        return map_groups(
            lambda denoiser, indices: denoiser.denoise(
                select_images(y, indices), select_images(sigma, indices)
            ),
            self._group_by_denoiser(
                y, image_flags, has_chroma=False, is_standalone=True, best_quality=self.quality == "best"
            ),
        )

    def _remove_stabilised_noise(self, y: Tensor, noises: list[Noise], has_chroma: bool) -> Tensor:
        stabilised, invert = stabilise_variance(y, noises)
        stabilised = suppress_dark_specks(stabilised, noises)
        tables = [table for table in map_distinct(Noise.powers, noises) if table is not None]
        powers = cast_like(torch.stack(tables), y) if tables else None
        profiles = (
            None if noises[0].profile is None else concatenate_images([n.resample_profile(y) for n in noises])
        )

        def denoise_group(stabilised: Tensor, denoiser: ImageDenoiser, indices: list[int]) -> Tensor:
            images, profile = select_images(stabilised, indices), select_images(profiles, indices)
            sigma = y.new_ones(len(indices)) if profile is None else compute_reference_sigma(profile)
            units = None
            if denoiser.data_range:
                stationary = [replace(noises[i], profile=None) for i in indices]
                white_sigmas = stack_white_sigmas(stationary, select_images(y, indices))
                units = denoiser.compute_units(images, sigma, 1 / white_sigmas)
            elif profile is not None:  # the contrast before equalisation
                units = denoiser.compute_units(images, sigma)
            has_two_scales = (
                powers is not None and y.ndim == 4 and isinstance(denoiser.prior_denoiser, GatedDenoiser)
            )
            denoise = partial(
                partial(denoise_at_two_scales, denoiser) if has_two_scales else denoiser.denoise,
                sigma=sigma,
                units=units,
                powers=select_images(powers, indices),
                has_chroma=has_chroma,
            )
            if profile is None:
                return denoise(images)
            return map_large_tiles(partial(denoise_equalised, denoise, sigma=sigma), images, profile)

        groups = self._group_by_denoiser(
            stabilised, None, has_chroma, is_standalone=True, best_quality=self.quality == "best"
        )
        stabilised = map_groups(partial(denoise_group, stabilised), groups)
        x = invert(stabilised)
        del stabilised  # as large as the image
        x = restore_flux(x, y, noises)
        return x if profiles is None else x.where(profiles > 0, y)

    def _inpaint(self, measurement: Measurement) -> Tensor:
        """Fill the holes by HQS, then denoise. Under white noise, blend the two by the missing fraction."""
        assert measurement.observed is not None

        def inpaint_coarse_level(y: Tensor, observed: Tensor, initial_estimate: Tensor) -> Tensor:
            noises = build_white_noises(measurement.sigma / 2)
            coarse = Measurement(y, Mask(observed), observed, noises, y)
            with report_progress(lambda _: None):
                return replace(self, quality="default")._run_hqs(coarse, initial_estimate)

        missing_fraction = 1 - measurement.observed.flatten(1).float().mean(1)
        initial_estimate = fill_holes_multiscale(measurement.y, measurement.observed, inpaint_coarse_level)
        x = self._run_hqs(measurement, initial_estimate)
        del initial_estimate  # as large as the image
        if all(noise.is_silent for noise in measurement.noises):
            return x
        is_plain = build_batch_mask([noise.is_plain for noise in measurement.noises], x)
        hqs_weight = _HQS_WEIGHT_PER_MISSING_FRACTION * missing_fraction.view_as(is_plain) * is_plain

        def denoise_and_blend(x: Tensor, y: Tensor, observed: Tensor) -> Tensor:
            denoised = self.denoise_measurement(replace(measurement, y=y.where(observed, x), observed=None))
            return denoised.lerp(x, hqs_weight.clamp(max=1).to(x))

        images = x, measurement.y, measurement.observed
        with report_progress(lambda _: None):
            if any(noise.profile is not None for noise in measurement.noises):  # it spans the whole image
                return denoise_and_blend(*images)
            return map_large_tiles(denoise_and_blend, *images)


class MAPRestorer(PatchRestorer, method="map"):
    """EPLL as published: each patch's MAP estimate under its most likely component."""

    is_posterior_mean = False

    def get_prior_denoiser(
        self, prior: PatchPrior, x: Tensor, is_standalone: bool, best_quality: bool
    ) -> PriorDenoiser:
        published = get_or_build_cached(prior, PublishedEPLL.from_map_estimate, self.like(x), self.trainable)
        return published if is_standalone else published.run_prior_step


def _build_mixture_denoiser(prior: PatchPrior, like: Tensor) -> GatedDenoiser | UngatedDenoiser:
    if prior.tuning_kind != "gate":
        return UngatedDenoiser.from_prior(prior, like)
    return GatedDenoiser.from_gate(
        build_from_density(prior, _build_principal_axes, like), prior.get_gate(), like
    )


def _build_principal_axes(model: MixtureModel, like: Tensor, basis: Tensor) -> PrincipalAxes:
    return PrincipalAxes(*(cast_like(t, like) for t in compute_principal_axes(model, basis)))


def _classify_noise(noise: Noise) -> _NoiseKind:
    shape = None if noise.spectrum is None else noise.spectrum.shape
    return _NoiseKind(
        noise.is_silent, noise.is_plain, shape, noise.chroma is not None, noise.profile is not None
    )
