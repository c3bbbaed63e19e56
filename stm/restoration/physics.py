"""Converts deepinv's noise levels, noise models and stacked physics, without importing it."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from stm.numerics.transfers import cast_like
from stm.operators import Operator, as_operator
from stm.restoration.measurement import Measurement, Sigma
from stm.restoration.noise.model import Noise

# The least σ of a stacked measurement, relative to the largest. It bounds the condition number of the stack.
_MIN_RELATIVE_SIGMA = 0.03


def convert_channel_sigmas(sigma: Any, y: Tensor) -> Sigma:
    """Return each image's `Noise` if `sigma` has a value for each channel of y, and else `sigma`."""
    is_number_list = isinstance(sigma, list | tuple) and all(isinstance(s, int | float) for s in sigma)
    if not (isinstance(y, Tensor) and y.ndim in (4, 5) and (is_number_list or isinstance(sigma, Tensor))):
        return sigma
    table = _arrange_by_channel(torch.as_tensor(sigma), y)
    return sigma if table is None or table.shape[1] == 1 else [Noise(row) for row in table]


def _arrange_by_channel(values: Tensor, y: Tensor) -> Tensor | None:
    """Return `values` as (B, 1 or C), or None. A vector of length B has one value for each image."""
    if y.ndim not in (4, 5):
        return values.reshape(-1, 1).expand(len(y), 1) if values.numel() in (1, len(y)) else None
    if values.ndim <= 1:
        values = values.reshape((-1, 1) if values.numel() == len(y) else (1, -1))
    elif values.ndim > 2:  # it broadcasts against y
        values = values[(None,) * (y.ndim - values.ndim)].flatten(2).squeeze(2)
    elif values.shape[0] == 1 and values.shape[1] == y.shape[-1] != 1:  # a map with a σ for each column
        return None
    is_table = values.ndim == 2 and values.shape[0] in (1, len(y)) and values.shape[1] in (1, y.shape[1])
    return values.expand(len(y), -1) if is_table else None


def convert_physics(y: Any, physics: Any, sigma: Sigma) -> tuple[Tensor, Any, Sigma]:
    """Return the measurement, operator and noise to restore. A `sigma` of None is `physics.noise_model`'s."""
    if hasattr(physics, "physics_list") and not isinstance(y, Tensor):
        return _stack_measurements(y, physics.physics_list, sigma)
    model = getattr(physics, "noise_model", None) if sigma is None else None
    sigma, gain = getattr(model, "sigma", sigma), getattr(model, "gain", None)
    if gain is None:
        return y, physics, convert_channel_sigmas(sigma, y)
    sigmas, gains = (
        _arrange_by_channel(torch.as_tensor(t).cpu().to(y.dtype), y)
        for t in (0 if sigma is None else sigma, gain)
    )
    if sigmas is None or gains is None:
        raise ValueError(
            "the sigma and gain of physics.noise_model must be one number, or one for each image or channel "
            f"of y, which has shape {tuple(y.shape)}"
        )
    if not getattr(model, "normalize", True):  # y is in photon counts
        y = y * cast_like(gains, y).view(*gains.shape, *[1] * (y.ndim - 2))
    return y, physics, [Noise(*pair) for pair in zip(sigmas, gains, strict=True)]


def _stack_measurements(
    ys: Any, physics_list: Sequence[Any], sigma: Sigma
) -> tuple[Tensor, Operator, Tensor]:
    """Concatenate the measurements, each weighted so that all have white noise of the same σ."""
    if len(ys) != len(physics_list):
        raise ValueError(
            f"y must hold one measurement for each of {len(physics_list)} physics, got {len(ys)}"
        )
    parts = [Measurement.of(*convert_physics(ys[i], part, sigma)) for i, part in enumerate(physics_list)]
    sigmas = torch.stack([part.sigma for part in parts])
    sigmas = sigmas.maximum(_MIN_RELATIVE_SIGMA * sigmas.amax(0))
    is_noiseless = sigmas == 0
    common_sigma = sigmas.amin(0)
    weights = (common_sigma / sigmas.masked_fill(is_noiseless, 1)).masked_fill(is_noiseless, 1)
    measurements = [part.interleave_mosaics(part.y) for part in parts]
    operator = _StackedOperator(physics_list, [y.shape for y in measurements], weights[..., None])
    return operator.concatenate(measurements), operator, common_sigma


class _StackedOperator(Operator):
    """Several operators on one x, whose measurements of `shapes` are flattened, weighted and concatenated."""

    def __init__(self, operators: Sequence[Any], shapes: list[torch.Size], weights: Tensor) -> None:
        self.operators, self.shapes, self.weights = list(map(as_operator, operators)), shapes, weights

    def concatenate(self, measurements: list[Tensor]) -> Tensor:
        return torch.cat([w * y.flatten(1) for w, y in zip(self.weights, measurements, strict=True)], 1)

    def A(self, x: Tensor) -> Tensor:
        return self.concatenate([operator.A(x) for operator in self.operators])

    def A_adjoint(self, y: Tensor) -> Tensor:
        parts = y.split([shape[1:].numel() for shape in self.shapes], 1)
        terms = zip(self.operators, self.weights, parts, self.shapes, strict=True)
        return torch.stack([op.A_adjoint((w * part).view(shape)) for op, w, part, shape in terms]).sum(0)
