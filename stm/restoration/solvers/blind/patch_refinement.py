"""Refines a kernel with the patch prior, since a prior on gradients mistakes long edges for blur.

The scene is denoised far more than a restoration would. That removes the ringing of a wrong kernel, so a
regression of y on the result corrects the error.
"""

import torch
from torch import Tensor
from torch.fft import rfft2

from stm.numerics.transfers import cast_like
from stm.operators.circulant import compute_power_spectrum
from stm.restoration.progress import report_progress
from stm.restoration.solvers.blind.kernel_steps import (
    compute_support_penalties,
    remove_noise_taps,
    take_newton_step,
)
from stm.restoration.solvers.blind.pyramid import (
    MODEL_VARIANCE,
    Level,
    compute_gradients,
    compute_squared_norms,
    compute_transfer,
)
from stm.restoration.solvers.epll import PatchRestorer

# Selected on simulated shake of the BSDS500 training images.
_STEP_COUNT = 4
_DENOISER_SIGMA = 0.09
_INJECTED_NOISE_FRACTION = 0.5  # Of that σ. Without noise the denoiser would shrink the scene's spectrum.
_EDGE_ENERGY = 3.0  # Relative to the mean. Weaker gradients are mostly texture, and weigh less.
_SPARSITY, _SPARSITY_KNEE = 0.05, 0.03
_BLEND_WEIGHT, _NOISE_FLOOR = 0.3, 0.05  # The regression alone leaves a trajectory too thin, and noisy.


def refine_with_patch_prior(level: Level, kernel: Tensor, restorer: PatchRestorer) -> Tensor:
    """Return the kernel after a few alternations with the denoiser of `restorer`."""
    sigmas = level.y.new_full((len(level.y),), _DENOISER_SIGMA)
    denoise = restorer.build_step_denoiser(level.y, level.noise_variance.sqrt().expand_as(sigmas), False)
    penalty = (level.noise_variance + MODEL_VARIANCE) / _DENOISER_SIGMA**2
    spectrum = level.deconvolve_linearly(compute_transfer(kernel, level.period))
    initial_kernel, generator = kernel, torch.Generator().manual_seed(0)
    for step in range(_STEP_COUNT):
        transfer = compute_transfer(kernel, level.period)
        residual = level.integrate_gradients(
            level.is_reliable * level.compute_gradient_errors(transfer * spectrum)
        )
        x = level.invert_spectrum(
            spectrum + transfer.conj() * residual / (compute_power_spectrum(transfer) + penalty)
        )
        noise = cast_like(torch.randn(x.shape, generator=generator, dtype=x.dtype, device="cpu"), x)
        with report_progress(lambda _: None):
            x = denoise(x.add(noise, alpha=_INJECTED_NOISE_FRACTION * _DENOISER_SIGMA), sigmas, step)
        spectrum, gradients = rfft2(x), compute_gradients(x)
        energies = compute_squared_norms(gradients)
        edges = rfft2(gradients * energies / (energies + _EDGE_ENERGY * energies.mean())).conj()
        errors = level.is_reliable * level.compute_gradient_errors(transfer * spectrum)
        descent, curvature = ((edges * rfft2(other)).sum((0, 1)) for other in (errors, gradients))
        penalties = compute_support_penalties(kernel, _SPARSITY_KNEE, level.scale)
        weight = _SPARSITY * curvature.real.mean() * kernel.max()
        kernel = take_newton_step(level, kernel, -descent, curvature, weight * penalties)
    return remove_noise_taps(initial_kernel.lerp(kernel, _BLEND_WEIGHT), _NOISE_FLOOR)
