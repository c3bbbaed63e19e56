"""Deblurring of images that depart from the linear model: by clipping, a tone curve or an inexact kernel.

The data term is Σ (encode(A decode(x)) − y)² / v. Each pixel's variance v adds to the noise the error that a
kernel with inexact taps makes there, which is proportional to the variance of x under the kernel. So edges
and lights weigh little, and their errors do not ring into flat areas. A clipped pixel is only a lower bound.
"""

import math
from dataclasses import replace

import torch
from torch import Tensor

from stm.numerics.linalg import may_contain_true
from stm.operators import Blur
from stm.operators.cg import run_conjugate_gradients
from stm.operators.grid import compute_local_mean
from stm.operators.holes import fill_holes
from stm.restoration.batching import concatenate_images
from stm.restoration.measurement import Measurement
from stm.restoration.solvers.blur_outliers import replace_blur_outliers
from stm.restoration.solvers.hqs import DenoiserFactory, HQSSolver
from stm.restoration.solvers.model_error import ModelError, ToneCurve, detect_clipping, estimate_model_error
from stm.restoration.solvers.schedules import MIN_SIGMA, Schedules

# Selected on simulations from the BSDS500 training images. Levels are fractions of white.
_DATA_STEP_ITERATION_COUNT = 10
_HIDDEN_KERNEL_ERROR = 0.17  # added in quadrature if clipped, since ε is then estimated without the lights
# A large ε also stands for errors that are not local, such as coloured noise. At this one, every pixel gets
# the image's mean model variance as well as its own.
_NON_LOCAL_KERNEL_ERROR = 0.13
_MAX_TYPICAL_VARIANCE = 0.002  # keeps edges and lights out of that mean
_CLIPPING_SIGMA = 0.05  # the error of pixels at or beside clipped ones, where a sensor is not linear
_HIGHLIGHT_ITERATION_COUNT, _MAX_HIGHLIGHT_MOMENTUM = 60, 0.95
_HIGHLIGHT_RADIUS = 3  # pixels this near a clipped one are taken to hold a part of its light
_MIN_COVERAGE = 0.1  # bounds the steps of the pixels beyond the frame, which few measurements constrain
_MIN_LIGHT = 1e-6  # a multiplicative update cannot leave zero
_JACOBI_EXPONENT = 0.75


def inspect_blur(measurement: Measurement) -> tuple[Measurement, list[ModelError | None]]:
    """Return `measurement` without its outliers, and each image's model error, or None if it is not checked.

    Only images under a `Blur` are checked. A σ given as a number states the whole error of an unclipped one.
    """
    blur, y, noises = measurement.operator, measurement.y, measurement.noises
    if not isinstance(blur, Blur) or y.ndim != 4:
        return measurement, [None] * len(noises)
    if measurement.is_noise_estimated or not all(noise.is_plain for noise in set(noises)):
        is_checked = [True] * len(y)
    else:
        is_checked = [error.is_clipped for error in detect_clipping(y)]
    if not any(is_checked):
        return measurement, [None] * len(y)
    images, errors = list(y.split(1)), []
    for index, sigma in enumerate(measurement.sigma.split(1)):
        if is_checked[index]:
            images[index] = replace_blur_outliers(images[index], blur, noises[index])
        errors.append(estimate_model_error(images[index], blur, sigma) if is_checked[index] else None)
    return replace(measurement, y=concatenate_images(images)), errors


class RobustSolver(HQSSolver):
    """HQS whose data step is one Gauss-Newton step on the weighted data term."""

    def __init__(
        self,
        measurement: Measurement,
        denoiser_factory: DenoiserFactory,
        quality: str,
        initial_estimate: Tensor | None,
        schedules: Schedules,
        error: ModelError,
    ) -> None:
        self.error, self.curve = error, ToneCurve(error.gamma)
        is_underestimated = error.is_clipped and error.kernel_error > 0
        self.kernel_error = math.hypot(error.kernel_error, _HIDDEN_KERNEL_ERROR * is_underestimated)
        self.normalised_y = error.normalise(measurement.y)
        self.is_clipped = error.find_clipped(self.normalised_y)
        self.clipping_variance = _CLIPPING_SIGMA**2 * _dilate(self.is_clipped, 1).to(measurement.y)
        self.operator = measurement.operator
        if error.is_clipped:
            initial_estimate = error.denormalise(self._separate_highlights())
        super().__init__(measurement, denoiser_factory, quality, initial_estimate, schedules)

    def solve(self) -> Tensor:
        return super().solve().clamp(min=self.error.black)

    def _run_prior_step(self, step: int) -> Tensor:
        """Denoise x up to white, which is the range that the prior knows, and keep the light beyond."""
        if not self.error.is_clipped:
            return super()._run_prior_step(step)
        excess = (self.x - self.error.white).relu()
        return self._denoise(self.x - excess, step) + excess

    def _run_data_step(self, z: Tensor, rho: Tensor) -> Tensor:
        blur, curve, y, z = self.operator, self.curve, self.normalised_y, self.error.normalise(z).relu()
        noise_variance = self._expand(
            torch.hypot(self.sigma, MIN_SIGMA * self.contrast) / (self.error.white - self.error.black)
        ).square()
        prediction = curve.encode(blur.A(curve.decode(z)))
        local_variance = (blur.A(z.square()) - blur.A(z).square()).relu()
        typical_variance = local_variance.clamp(max=_MAX_TYPICAL_VARIANCE).mean((1, 2, 3), keepdim=True)
        model_variance = self.kernel_error**2 * (
            local_variance + (self.kernel_error / _NON_LOCAL_KERNEL_ERROR) ** 2 * typical_variance
        )
        is_active = ~(self.is_clipped & (prediction > y))
        weights = is_active / (noise_variance + model_variance + self.clipping_variance)
        # The unknown is the change of z in units of its prior deviation. Light beyond white is unconstrained.
        deviation = (noise_variance / self._expand(rho) + self.error.is_clipped * (z - 1).relu() ** 2).sqrt()
        column_scales, row_scales = deviation * curve.compute_slope(z), 1 / curve.compute_slope(prediction)
        row_weights = weights * row_scales.square()
        inverse_diagonal = (
            1 + column_scales.square() * blur.A_adjoint(row_weights).relu()
        ) ** -_JACOBI_EXPONENT
        change = run_conjugate_gradients(
            lambda u: u.addcmul(column_scales, blur.A_adjoint(row_weights * blur.A(column_scales * u))),
            column_scales * blur.A_adjoint(weights * row_scales * (y - prediction)),
            _DATA_STEP_ITERATION_COUNT,
            inverse_diagonal.mul,
        )
        return self.error.denormalise(z + deviation * change)

    @torch.no_grad()
    def _separate_highlights(self) -> Tensor:
        """Return an initial estimate in which the clipped trails of lights are contracted to their sources.

        Least squares cannot move that much light. So the background is interpolated under the trails, and
        Richardson-Lucy iterations with momentum find the non-negative light that explains the rest.
        """
        blur, light = self.operator, self.curve.decode(self.normalised_y)
        if not may_contain_true(self.is_clipped):  # a tile of a clipped image
            return blur.guess(self.normalised_y)
        is_trail = _dilate(self.is_clipped, _HIGHLIGHT_RADIUS)
        background = fill_holes(light, ~is_trail).minimum(light)
        coverage = blur.A_adjoint(torch.ones_like(light)).clamp(min=_MIN_COVERAGE)
        sources = previous = blur.A_adjoint(light - background).relu() / coverage + _MIN_LIGHT
        for index in range(_HIGHLIGHT_ITERATION_COUNT):
            momentum = min(index / (index + 3), _MAX_HIGHLIGHT_MOMENTUM)
            extrapolated = sources * (sources / previous).clamp(0.5, 2) ** momentum
            ratios = light / (background + blur.A(extrapolated).relu() + _MIN_LIGHT)
            ratios = ratios.clamp(min=1).where(self.is_clipped, ratios)
            factors = (1 + blur.A_adjoint(ratios - 1) / coverage).relu()
            previous, sources = sources, (extrapolated * factors).clamp(min=_MIN_LIGHT)
        return self.curve.encode(blur.guess(background) + sources)


def _dilate(mask: Tensor, radius: int) -> Tensor:
    return compute_local_mean(mask.float(), radius) > 0
