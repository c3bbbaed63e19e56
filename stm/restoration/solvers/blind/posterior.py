"""The posterior of the sharp scene under a kernel, and the kernel's marginal likelihood (its evidence).

The model is y = kernel ∗ filter ∗ x + noise. The gradients of x are Gaussian, with a variance for each pixel
that MacKay's updates fit. x is integrated out, so unlike the joint probability of x and the kernel, the
evidence does not favour the absence of blur (Levin et al. 2009). The posterior covariance treats each pixel's
neighbourhood as stationary, which makes it a table over the variance.

The scene filter has a smooth, real spectrum. It stands for the scene's own softness and dominant directions,
which would otherwise thicken the kernel, or be mistaken for blur in a sharp photograph.
"""

import math
from typing import NamedTuple

import torch
from torch import Tensor
from torch.fft import rfft2

from stm.operators.circulant import compute_power_spectrum
from stm.restoration.solvers.blind.pyramid import (
    Level,
    apply_gradient_adjoint,
    compute_gradients,
    compute_squared_norms,
    smooth_periodically,
)

# Selected on simulated shake of the BSDS500 training images.
# Variances are relative to `Level.gradient_energy`.
_MIN_VARIANCE, _MAX_VARIANCE, _INITIAL_VARIANCE = 0.045, 1e3, 2.0
_TABLE_SIZE = 12
_VARIANCE_NEIGHBOUR_WEIGHT = 0.15
_VARIANCE_STEP_EXPONENT = 0.6
_VARIANCE_SHRINKAGE = 1.3  # Above one, the gradients are sparser than by maximum likelihood.
_ADMM_STEP_COUNT, _ADMM_PENALTY, _ADMM_RELAXATION = 2, 0.4, 1.6
_OUTLIER_SENSITIVITY = 0.3  # A pixel's weight is halved where its squared residual is the noise's over this.
# EM's curvature is far above the evidence's where the data determine x. These weigh the two estimates of it.
_EM_CURVATURE_WEIGHT, _MARGINAL_CURVATURE_WEIGHT = 0.02, 0.5
_FILTER_RIDGE = 0.02
_NOISE_DECAYS = (0.0, 0.5, 2.0)  # White noise, and two spectra like those of demosaicing and compression.
_MIN_NOISE_VARIANCE = 1e-7
_TINY = 1e-12


class KernelDerivatives(NamedTuple):
    """Of the negative log evidence per pixel, with respect to the kernel.

    Attributes:
        gradient, curvature: Spectra on the level's grid.
        degrees_of_freedom: The fraction of x that the data determine, to which the gradient is proportional.
    """

    gradient: Tensor
    curvature: Tensor
    degrees_of_freedom: Tensor


class ScenePosterior:
    """An iterative fit that follows a changing kernel. The other methods refer to the last `update`.

    Args:
        transfer: The kernel's `compute_transfer`, as in `update`.
        softness: The σ of the Gaussian at which the scene filter starts, in pixels.
    """

    def __init__(self, level: Level, transfer: Tensor, softness: float) -> None:
        self.level = level
        self.spectrum = level.deconvolve_linearly(transfer)
        self.gradients = compute_gradients(level.invert_spectrum(self.spectrum))
        self.dual = torch.zeros_like(self.gradients)
        self.next_variances = (
            compute_squared_norms(self.gradients) + _INITIAL_VARIANCE * level.gradient_energy
        )
        exponents = torch.linspace(0, 1, _TABLE_SIZE, dtype=level.y.dtype, device=level.y.device)
        self.table_variances = (
            level.gradient_energy * _MIN_VARIANCE * (_MAX_VARIANCE / _MIN_VARIANCE) ** exponents
        )
        self.scene_filter = self.initial_filter = (-(softness**2) / 2 * level.laplacian).exp()
        self.filter_coefficients = level.y.new_zeros(len(level.filter_basis))
        self.sensor_noise_power = (level.noise_variance + _MIN_NOISE_VARIANCE) * torch.stack(
            [(-decay * level.laplacian).exp() for decay in _NOISE_DECAYS]
        ).sum(0)
        self.update_count = 0

    def update(self, transfer: Tensor, model_error: float) -> None:
        """Improve x and its variances. `model_error` is the variance of an error in y's gradients.

        It is relative to their energy. A large one leaves only the strongest edges in x, which lets the
        kernel leave a wrong local minimum.
        """
        level = self.level
        self.noise_power = self.sensor_noise_power + model_error * level.gradient_energy / level.laplacian
        self.kernel_transfer, self.transfer = transfer, transfer * self.scene_filter
        self.data_precision = compute_power_spectrum(self.transfer) / self.noise_power
        self.variances = self.next_variances.clamp(self.table_variances[0], self.table_variances[-1])
        data_spectrum = self._impute_data()
        self._update_mean(data_spectrum)
        self.residual = data_spectrum - self.transfer * self.spectrum
        self._update_variances()
        self.update_count += 1

    def _impute_data(self) -> Tensor:
        """Return y's spectrum, with unreliable pixels and outliers replaced by the prediction."""
        level, prediction = self.level, self.transfer * self.spectrum
        errors = level.compute_gradient_errors(prediction)
        self.outlier_scores = torch.zeros_like(level.y)
        if self.update_count > 1:  # The first residuals are those of the initial estimate.
            noise_energy = (self.noise_power * level.laplacian).mean()
            self.outlier_scores = smooth_periodically(compute_squared_norms(errors), 1.0) * (
                _OUTLIER_SENSITIVITY / noise_energy
            )
        self.weights = level.is_reliable / (1 + self.outlier_scores)
        return prediction + level.integrate_gradients(self.weights * errors)

    def _update_mean(self, data_spectrum: Tensor) -> None:
        """Run ADMM steps that split x from its gradients, starting from the last call's."""
        level, penalty = self.level, _ADMM_PENALTY / self.level.gradient_energy
        self.prior_gain = penalty / (self.data_precision + penalty * level.laplacian)
        data_term = self.transfer.conj() * data_spectrum * (self.prior_gain / (penalty * self.noise_power))
        shrinkage = self.variances / (self.variances + 1 / penalty)
        for _ in range(_ADMM_STEP_COUNT):
            prior_term = rfft2(apply_gradient_adjoint(self.gradients - self.dual))
            self.spectrum = data_term + self.prior_gain * prior_term
            target = compute_gradients(level.invert_spectrum(self.spectrum))
            target = self.gradients.lerp(target, _ADMM_RELAXATION).add_(self.dual)
            self.gradients = target * shrinkage
            self.dual = target - self.gradients

    def _update_variances(self) -> None:
        signal_to_noise = self.table_variances[:, None, None] * (self.data_precision / self.level.laplacian)
        self.variance_ratios = (1 + signal_to_noise).reciprocal_()  # posterior over prior
        positions = (self.variances / self.table_variances[0]).log() * (
            (_TABLE_SIZE - 1) / math.log(_MAX_VARIANCE / _MIN_VARIANCE)
        )
        self.table_indices = positions.nan_to_num().long().clamp(0, _TABLE_SIZE - 2)
        self.table_fractions = positions - self.table_indices
        energies, degrees_of_freedom = (
            smooth_periodically(values, _VARIANCE_NEIGHBOUR_WEIGHT)
            for values in (
                compute_squared_norms(self.gradients),
                self._look_up(1 - self.variance_ratios.mean((1, 2))),
            )
        )
        factors = energies / (_VARIANCE_SHRINKAGE * self.variances * degrees_of_freedom + _TINY)
        self.next_variances = self.variances * factors.clamp(1e-2, 1e2) ** _VARIANCE_STEP_EXPONENT

    def _look_up(self, table: Tensor) -> Tensor:
        """Interpolate a function of `table_variances` at each pixel's variance."""
        return table.take(self.table_indices).lerp(table[1:].take(self.table_indices), self.table_fractions)

    def _compute_covariance_spectrum(self) -> Tensor:
        """Return the posterior variance of x at each frequency, as a weighted mean over the pixels."""
        indices, upper = self.table_indices.flatten(), (self.weights * self.table_fractions).flatten()
        histogram = upper.new_zeros(_TABLE_SIZE).index_add_(0, indices, self.weights.flatten() - upper)
        histogram = histogram.index_add_(0, indices + 1, upper) / len(indices)
        return (
            torch.tensordot(histogram * self.table_variances, self.variance_ratios, 1) / self.level.laplacian
        )

    def compute_derivatives(self, covariance_weight: float = 1.0) -> KernelDerivatives:
        """A `covariance_weight` above one favours wide kernels, and one below favours narrow ones."""
        covariance, count = self._compute_covariance_spectrum(), self.level.y.numel()
        correlation = (self.spectrum.conj() * self.residual).sum((0, 1)) / count
        power = compute_power_spectrum(self.spectrum).sum((0, 1)) / count + covariance_weight * covariance
        gain = self.scene_filter / self.noise_power
        damping = _EM_CURVATURE_WEIGHT + _MARGINAL_CURVATURE_WEIGHT * self.prior_gain * self.level.laplacian
        return KernelDerivatives(
            (covariance_weight * covariance * self.transfer - correlation) * gain,
            power * self.scene_filter * gain * damping,
            (covariance * self.data_precision).mean() + _TINY,
        )

    def update_filter(self, derivatives: KernelDerivatives, step_size: float) -> None:
        """Take a damped Newton step on the coefficients of the scene filter's logarithm."""
        basis = self.level.filter_basis
        gradient = (self.kernel_transfer.conj() * derivatives.gradient).real.flatten()
        curvature = (compute_power_spectrum(self.kernel_transfer) * derivatives.curvature).flatten()
        ridge = _FILTER_RIDGE * derivatives.degrees_of_freedom * len(gradient)
        hessian = (basis * curvature) @ basis.T + ridge.expand(len(basis)).diag()
        step = torch.linalg.solve_ex(hessian, basis @ gradient + ridge * self.filter_coefficients).result
        self.filter_coefficients = self.filter_coefficients - step_size * step / step.norm().clamp(min=1)
        self.scene_filter = self.initial_filter * (self.filter_coefficients @ basis).exp().view_as(
            self.initial_filter
        )

    def compute_log_evidence(self) -> Tensor:
        """Return each pixel's share of log p(y | kernel) in nats, up to a constant; 0 at excluded pixels."""
        level, scores = self.level, self.outlier_scores + _TINY
        # `residual` was multiplied by the weights. This is the Student-t loss that they minimise.
        misfits = level.invert_spectrum(self.residual * self.noise_power.rsqrt()).square()
        misfits = misfits * (1 + scores).square() * scores.log1p() / scores
        # ADMM's Lagrangian, whose error is of second order in the gap between x's gradients and their copy.
        extrapolated = 2 * compute_gradients(level.invert_spectrum(self.spectrum)) - self.gradients
        energies = (self.gradients * extrapolated).sum(1, keepdim=True) / self.variances
        log_determinants = self._look_up(-self.variance_ratios.log().mean((1, 2)))
        return -0.5 * (misfits + energies + log_determinants) * level.is_reliable
