"""Half-quadratic splitting (HQS): inverts an operator by alternating prior steps and data steps."""

from collections.abc import Callable
from typing import NamedTuple

import torch
from torch import Tensor

from stm.kernels.calls import replay_flat_call
from stm.numerics.patch_grids import iterate_orientations
from stm.operators.grid import compute_local_mean
from stm.restoration.measurement import Measurement
from stm.restoration.progress import track_progress
from stm.restoration.solvers.iterate_spectra import build_iterate_spectra, measure_operator_power
from stm.restoration.solvers.schedules import SCHEDULES, Schedules, StepPlan, plan_steps
from stm.restoration.tiling import ALL_ORIENTATIONS, TRANSPOSED_ORIENTATIONS

MIN_DOWNSAMPLING_RATIO = 3  # the x.numel() / y.numel() from which an operator is treated as downsampling
_DETAIL_RADIUS, _DETAIL_ENERGY_RADIUS = 1, 2  # of the windows that measure local detail, in pixels
_ORIENTATION_STRIDE = 5  # coprime with 8, so 8 consecutive steps use every orientation


class StepDenoiser(NamedTuple):
    """The denoiser of a solver's prior steps."""

    apply: Callable[[Tensor, Tensor, int, Tensor | None], Tensor]  # (images, σ (B,), grid shift, spectra)
    contrast: Tensor  # (B,) of the images

    def __call__(self, x: Tensor, sigma: Tensor, step: int, spectra: Tensor | None = None) -> Tensor:
        """Denoise x in an orientation and on a grid that vary with `step`, so errors do not accumulate.

        `spectra` (B, 3, n, n) are those of the noise along the opponent colour axes, or None if it is white.
        """
        index = _ORIENTATION_STRIDE * step % len(ALL_ORIENTATIONS)
        transform, inverse_transform = list(iterate_orientations(x.ndim - 2))[index]
        if spectra is not None and index in TRANSPOSED_ORIENTATIONS:
            spectra = spectra.mT
        return inverse_transform(self.apply(transform(x), sigma, step, spectra))


DenoiserFactory = Callable[..., StepDenoiser]  # (initial estimate, σ (B,), best_quality)


class HQSSolver:
    """Alternates the prior step z = denoise(x) with the data step x = argmin ‖Ax − y‖² + ρ‖x − z‖².

    The data step starts from an extrapolation of z, and is over-relaxed: see `schedules.Step`.

    Attributes:
        x: The input of the next prior step.
        plan: The parameters of each step and image.
    """

    def __init__(
        self,
        measurement: Measurement,
        denoiser_factory: DenoiserFactory,
        quality: str,
        initial_estimate: Tensor | None = None,
        schedules: Schedules = SCHEDULES,
    ) -> None:
        self.y, self.operator = y, operator = measurement.y, measurement.operator
        self.x = operator.guess(y) if initial_estimate is None else initial_estimate
        operator_norm, downsampling_ratio = operator.compute_norm(self.x), self.x.numel() / y.numel()
        if operator.keeps_pixels:
            operator_kind = "mask"
        else:
            operator_kind = "downsampling" if downsampling_ratio >= MIN_DOWNSAMPLING_RATIO else "blur"
        self.schedule = schedules[operator_kind][quality]
        self.sigma = measurement.sigma / operator_norm
        self.denoisers = {
            is_best: denoiser_factory(self.x, self.sigma, is_best)
            for is_best in {step.best_quality for step in self.schedule.steps}
        }
        self.contrast = next(iter(self.denoisers.values())).contrast
        self.plan = StepPlan(
            *replay_flat_call(
                plan_steps, self.sigma, self.contrast, operator_norm, self.schedule, downsampling_ratio
            )
        )
        self.spectra = self._build_spectra() if self.schedule.has_spectra else None
        self.previous: Tensor | None = None
        if self.schedule.starts_with_data_step:
            solution = self._run_data_step(self.x, self.plan.penalties[0])
            self.x = self.x.lerp(solution, self._expand(self.plan.initial_gain))

    def run_iteration(self, step: int) -> Tensor:
        """Return z from the prior step. Unless `step` is the last, update `x` by the data step."""
        z = self._run_prior_step(step)
        if step + 1 < self.schedule.step_count:
            start = z.lerp(self.x, -self._expand(self.plan.feedbacks[step]))
            if self.previous is not None:
                start = start.addcmul(z - self.previous, self._expand(self.plan.momenta[step]))
            self.previous = z
            solution = self._run_data_step(start, self.plan.penalties[step])
            self.x = start.lerp(solution, self._expand(self.plan.gains[step]))
        return z

    def run_final_data_step(self, z: Tensor) -> Tensor:
        """Return the data step from z with the last penalty, which restores detail that denoising removed."""
        return self._run_data_step(z, self.plan.penalties[-1])

    def solve(self) -> Tensor:
        average = self.x
        for step in track_progress(range(self.schedule.step_count)):
            z = self.run_iteration(step)
            average = z.lerp(average, self._expand(self.plan.averaging_decay)) if step else z
        gain = self._expand(self.plan.gains[-1])
        if self.schedule.flat_threshold:
            gain = gain * self._compute_detail_weights(average)
        return average.lerp(self.run_final_data_step(average), gain)

    def _build_spectra(self) -> Tensor:
        """Return the noise spectrum of the input of each prior step, which follows a data step."""
        penalties = torch.cat([self.plan.penalties[:1], self.plan.penalties[:-1]])
        power = measure_operator_power(self.operator, self.x)
        return replay_flat_call(build_iterate_spectra, power, penalties, self.plan.spectrum_coefficients)

    def _compute_detail_weights(self, z: Tensor) -> Tensor:
        """Return 1 where z has detail and 0 where it is flat. There a data step would only add noise."""
        contrast = self._expand(self.contrast)
        detail = (z - compute_local_mean(z, _DETAIL_RADIUS)) / contrast
        energy = compute_local_mean(detail.square().mean(1, keepdim=True), _DETAIL_ENERGY_RADIUS)
        threshold = self.schedule.flat_threshold * self._expand(self.sigma) / contrast
        return 1 - threshold**2 / (energy + threshold**2 + torch.finfo(z.dtype).eps ** 2)

    def _run_prior_step(self, step: int) -> Tensor:
        return self._denoise(self.x, step)

    def _denoise(self, x: Tensor, step: int) -> Tensor:
        denoise = self.denoisers[self.schedule.steps[step].best_quality]
        return denoise(
            x, self.plan.denoiser_sigmas[step], step, None if self.spectra is None else self.spectra[step]
        )

    def _run_data_step(self, z: Tensor, rho: Tensor) -> Tensor:
        return self.operator.solve(self.y, z, self._expand(rho))

    def _expand(self, values: Tensor) -> Tensor:
        """Return one value per image (B,) in a shape that broadcasts against x."""
        return values.view(-1, *[1] * (self.x.ndim - 1))
