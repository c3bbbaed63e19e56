"""Conjugate gradients for a batch of independent systems."""

import operator
from collections.abc import Callable, Hashable
from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.autograd.function import once_differentiable

from stm.kernels.calls import replay_flat_call

LinearMap = Callable[[Tensor], Tensor]
SystemBuilder = Callable[..., tuple[LinearMap, LinearMap]]  # Returns M and its preconditioner.

MAX_ITERATIONS = 300
ITERATIONS_PER_DEVICE_SYNC = 8


def compute_inner_products(a: Tensor, b: Tensor) -> Tensor:
    """Return the inner product of each image of `a` with that of `b`, shaped (B, 1, ..., 1)."""
    return (a * b).sum(tuple(range(1, a.ndim)), keepdim=True)


def solve_conjugate_gradients(matrix: LinearMap, b: Tensor, precondition: LinearMap = lambda r: r) -> Tensor:
    """Solve Mu = b for each image, to a relative residual of √ε of the dtype or for `MAX_ITERATIONS`.

    Gradients come from one more solve, du = M⁻¹(db − dM u), so no iterate is stored.

    Args:
        matrix: The symmetric positive semi-definite map M.
        b: The right-hand sides, with a leading batch dimension.
        precondition: A symmetric approximation of M⁻¹.
    """
    return _solve(operator.call, lambda: (matrix, precondition), b, ())


def solve_with_graphs(build: SystemBuilder, b: Tensor, *operands: Hashable) -> Tensor:
    """Run `solve_conjugate_gradients` on the system `build(*operands)`, with CUDA graphs if available.

    `build` must be a module-level function, and its maps must read no tensors but the `operands`.
    """
    return _solve(replay_flat_call, build, b, operands)


def run_conjugate_gradients(
    matrix: LinearMap, b: Tensor, count: int, precondition: LinearMap = lambda r: r
) -> Tensor:
    """Return the iterate of `solve_conjugate_gradients` after `count` iterations, with no synchronisation."""

    def build() -> tuple[LinearMap, LinearMap]:
        return matrix, precondition

    scale, target_energy, *state = _initialise_state(b, build)
    u, residual, direction, energy, is_active = state
    return _run_iterations(u, residual, direction, energy, is_active, target_energy, count, build)[0] * scale


def _solve(
    call: Callable[..., Any], build: SystemBuilder, b: Tensor, operands: tuple[Hashable, ...]
) -> Tensor:
    iterate = partial(_iterate, call, build, operands)
    u = iterate(b)
    if not torch.is_grad_enabled():
        return u
    return u + _InverseInBackward.apply(b - build(*operands)[0](u), iterate)


@torch.no_grad()
def _iterate(
    call: Callable[..., Any], build: SystemBuilder, operands: tuple[Hashable, ...], b: Tensor
) -> Tensor:
    """Run the iterations. On a device, convergence is tested only after each block of them."""
    scale, target_energy, *state = call(_initialise_state, b, build, *operands)
    block_size = 1 if b.is_cpu else ITERATIONS_PER_DEVICE_SYNC
    for iteration in range(0, MAX_ITERATIONS, block_size):
        if (b.is_cpu or iteration) and not state[-1].any():
            break
        state = call(_run_iterations, *state, target_energy, block_size, build, *operands)
    return state[0] * scale


def _initialise_state(b: Tensor, build: SystemBuilder, *operands: Hashable) -> tuple[Tensor, ...]:
    """Return the scale of `b`, the target energy rᵀM⁻¹r, and the first arguments of `_run_iterations`."""
    dtype_info, (_, precondition) = torch.finfo(b.dtype), build(*operands)
    # Unscaled squared norms could overflow or underflow.
    scale = b.abs().amax(tuple(range(1, b.ndim)), keepdim=True).clamp_min(dtype_info.tiny)
    residual = b / scale
    direction = precondition(residual)
    energy = compute_inner_products(residual, direction)
    target_energy = dtype_info.eps * energy
    return scale, target_energy, torch.zeros_like(b), residual, direction, energy, energy > target_energy


def _run_iterations(
    u: Tensor,
    residual: Tensor,
    direction: Tensor,
    energy: Tensor,
    is_active: Tensor,
    target_energy: Tensor,
    iteration_count: int,
    build: SystemBuilder,
    *operands: Hashable,
) -> tuple[Tensor, ...]:
    matrix, precondition = build(*operands)
    for _ in range(iteration_count):
        product = matrix(direction)
        curvature = compute_inner_products(direction, product)
        # A converged image takes zero steps, so its result does not depend on the rest of the batch.
        is_active = is_active & (curvature > 0)
        step = torch.where(is_active, energy / curvature, 0)
        u, residual = u.addcmul(step, direction), residual.addcmul(step, product, value=-1)
        preconditioned = precondition(residual)
        previous_energy, energy = energy, compute_inner_products(residual, preconditioned)
        is_active = is_active & (energy > target_energy)
        direction = torch.addcmul(
            preconditioned, torch.where(is_active, energy / previous_energy, 0), direction
        )
    return u, residual, direction, energy, is_active


class _InverseInBackward(torch.autograd.Function):
    """Has the value zero and the Jacobian of a symmetric `inverse`."""

    @staticmethod
    def forward(residual: Tensor, inverse: LinearMap) -> Tensor:
        return torch.zeros_like(residual)

    @staticmethod
    def setup_context(ctx: Any, inputs: tuple[Tensor, LinearMap], output: Tensor) -> None:
        ctx.inverse = inputs[1]

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor, None]:
        return ctx.inverse(gradient), None
