"""The step-size rule: a running estimate τ of the Lipschitz constant of a block's gradient.

It uses gradient differences, because Hessian-vector products through a hand-written backward are
silently wrong. Every decision is a tensor operation, so nothing synchronises with the host.
"""

import math

import torch
from torch import Tensor

from stm.optim.block import Block, Vector, add, clone_tensors, dot, norm, subtract, use_temporary_values
from stm.optim.estimators import Estimate

_FIRST_PROBE_SCALE = 1e-3  # without an estimate of τ, a full step could overshoot the local curvature
_CURVATURE_SMOOTHING = 0.1  # the weight of a lower measurement in the moving average of log τ
_MAX_CURVATURE_DECREASE = 2  # the largest factor by which τ falls in one step
_BACKOFF = 10.0  # the factor on τ when the gradient at the probe is not finite
_NOISE_SMOOTHING = 0.25  # the weight of the newest measurement in the moving average of σ²


def estimate_lipschitz(block: Block, estimate: Estimate, direction: Vector) -> Tensor:
    """Return τ for this step: the running curvature, or more if it varies between batches."""
    previous = block.get_scalar_state("curvature")
    if block.get_state("curvature", block.params[:1]) is None:
        previous, _ = _measure_curvature(block, estimate, direction, previous, _FIRST_PROBE_SCALE)
    curvature, secant_std = _measure_curvature(block, estimate, direction, previous, 1.0)
    block.set_scalar_state("curvature", curvature)
    tau = torch.maximum(curvature, _compute_noise_bound(block, estimate.horizon, curvature, secant_std))
    return torch.where(tau > 0, tau, 1.0)


def _measure_curvature(
    block: Block, estimate: Estimate, direction: Vector, previous: Tensor, min_scale: float
) -> tuple[Tensor, Tensor | None]:
    """Update the curvature `previous` (0 if unknown) with the secant ‖∇H(z + v) − ∇H(z)‖ / ‖v‖.

    v is at least `min_scale` times the step for τ = `previous`. Both gradients use the same batch, so their
    sampling noise cancels. The curvature rises to a higher secant immediately and decays slowly to a lower
    one, so a flat batch or an inflection cannot cause a large step.

    Returns:
        The curvature, and the secant's standard deviation σ between batches, or None with one batch.
    """
    point = clone_tensors(block.params)
    point_norm = norm(point)

    # Where H is flat, only this bound limits the step: to the block's norm, or to 1 near the origin.
    min_tau = norm(direction) / point_norm.clamp(min=1)
    trial_tau = torch.maximum(previous, min_tau)
    trial_tau = torch.where(trial_tau > 0, trial_tau, 1.0)
    displacement = subtract(block.compute_prox_step(point, direction, 1 / trial_tau), point)

    # Near a solution the displacement is lengthened, so that rounding does not dominate the difference.
    eps = max(torch.finfo(param.dtype).eps for param in block.params)
    length = norm(displacement)
    scale = torch.where(length > 0, (eps ** (2 / 3) * (point_norm + eps) / length).clamp(min=min_scale), 0.0)
    with use_temporary_values(block.params, add(point, displacement, scale), point):
        changes = [subtract(block.evaluate(base.batch).gradient, base.gradient) for base in estimate.samples]

    # A metric P measures gradients by ⟨g, Pg⟩ and displacements by ⟨v, P⁻¹v⟩, where v = −Pg / trial_tau.
    distance = (
        length if block.group["metric"] is None else dot(estimate.gradient, direction).sqrt() / trial_tau
    )

    def compute_secant(change: Vector) -> Tensor:
        return dot(change, block.precondition(change)).sqrt() / (scale * distance)

    secant = compute_secant(changes[0])
    secant = torch.where(secant.isfinite(), secant, _BACKOFF * trial_tau)
    smoothed = torch.maximum(
        previous ** (1 - _CURVATURE_SMOOTHING) * secant**_CURVATURE_SMOOTHING,
        previous / _MAX_CURVATURE_DECREASE,
    )
    curvature = torch.where(length > 0, torch.stack([secant, smoothed, min_tau]).amax(), previous)
    return curvature, compute_secant(subtract(*changes)) / math.sqrt(2) if len(changes) == 2 else None


def _compute_noise_bound(
    block: Block, horizon: float, curvature: Tensor, secant_std: Tensor | None
) -> Tensor:
    """Return the minimum τ that is stable for an estimator that reuses gradients `horizon` steps old.

    Each displacement v adds an error of σ‖v‖, with σ the moving average of `secant_std`. The errors
    accumulate as a random walk and enter the next steps, which inertia lengthens by 1 / (1 − α).
    """
    noise = block.get_scalar_state("noise")
    if secant_std is not None:
        weight = torch.where(noise > 0, _NOISE_SMOOTHING, 1.0)
        mean = torch.hypot((1 - weight).sqrt() * noise, weight.sqrt() * secant_std)
        noise = torch.where(mean.isfinite(), mean, noise)
    noise = torch.minimum(noise, curvature)  # the secant includes σ, so a larger σ is stale
    block.set_scalar_state("noise", noise)
    return noise * math.sqrt(horizon) / max(1 - block.group["alpha"], 1 / (horizon + 1))
