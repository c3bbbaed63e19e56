"""Compares fixed kernels by their marginal likelihood. Values are in nats per pixel."""

from typing import NamedTuple

from torch import Tensor

from stm.restoration.solvers.blind.posterior import ScenePosterior
from stm.restoration.solvers.blind.pyramid import Level, compute_transfer

_SOFTNESS = 0.4  # Of the scene, in pixels.


class EvidenceFit(NamedTuple):
    """How the scene is fitted: see `ScenePosterior`. Only evidences from equal fits are comparable."""

    step_count: int
    model_error: float
    filter_step_size: float = 0.0


SCREENING_FIT = EvidenceFit(step_count=6, model_error=0.05, filter_step_size=0.7)
RANKING_FIT = SCREENING_FIT._replace(step_count=14)


def compute_log_evidence(level: Level, kernel: Tensor, fit: EvidenceFit) -> Tensor:
    """Return each pixel's share of log p(y | kernel), up to a constant; 0 at unreliable pixels."""
    return _fit_scene(level, compute_transfer(kernel, level.period), fit)


def compute_mean_evidence(level: Level, kernel: Tensor, fit: EvidenceFit) -> float:
    return average_over_pixels(level, compute_log_evidence(level, kernel, fit))


def compute_phase_gain(level: Level, kernel: Tensor, fit: EvidenceFit) -> float:
    """Return the evidence of `kernel` less that of the kernel with the same power spectrum and no phase.

    A scene's texture or softness can imitate a blur's power spectrum. Only a true blur's phase makes the
    scene's edges sparser. The gain is small for a symmetric blur.
    """
    transfer = compute_transfer(kernel, level.period)
    gains = _fit_scene(level, transfer, fit) - _fit_scene(level, transfer.abs().to(transfer), fit)
    return average_over_pixels(level, gains)


def average_over_pixels(level: Level, values: Tensor) -> float:
    return (values.sum() / level.is_reliable.sum().clamp(min=1)).item()


def _fit_scene(level: Level, transfer: Tensor, fit: EvidenceFit) -> Tensor:
    posterior = ScenePosterior(level, transfer, _SOFTNESS)
    posterior.update(transfer, fit.model_error)
    for _ in range(fit.step_count):
        if fit.filter_step_size:
            posterior.update_filter(posterior.compute_derivatives(), fit.filter_step_size)
        posterior.update(transfer, fit.model_error)
    return posterior.compute_log_evidence()
