"""The Fisher metric of a mixture's raw parameters: a natural gradient step of size 1 approximates EM's."""

import math
from collections.abc import Iterator, Sequence
from typing import Any

import torch
from torch import Tensor

from stm.mixtures.factorisation_cache import FactorisationCache, ParameterSnapshot, TensorFunction
from stm.mixtures.protocols import MixtureModule, get_trainable_parameters
from stm.mixtures.reseeding import reseed_components
from stm.mixtures.shrinkage import Shrinkage
from stm.numerics.families import RawParameters
from stm.numerics.linalg import to_widest_float
from stm.optim import Geometry

# The options of `MixtureModel.blocks()`.
BLOCK_OPTIONS: dict[str, Any] = {
    "lipschitz": 1.1,  # about 1 in the Fisher metric, plus a margin
    "decay": 60.0,  # minibatch steps are halved after 60 steps
    "forget": "auto",
    "growth": 0.02,  # the batch grows by its initial size every 50 steps
    "averaging": 1 / 3,  # this and the next were tuned on image patches
    "boost": 2.0,
}

_MAX_LOGIT_STEP = 0.2  # the change of a logit over which the metric stays accurate
_MAX_DECAYED_MASS_EXCESS = 2.0  # |mass / weight − 1| × step factor, above which a step overshoots its batch
_IMBALANCE_THRESHOLD = 6.0  # multiples of the sampling variance of a mass that count as chance
_MIN_BATCH_DAMPING = 0.05  # so that components with few rows in a batch still move
_BATCH_ROWS_FACTOR = 2  # steps are damped below this multiple of `Scatter.rows_needed` rows per component
_MIN_DIVISOR_WEIGHT = 1e-12  # gradients are divided by the weights
_DIMENSIONLESS_PARAMETERS = ("logits", "scatter_root", "nu_root")  # whose `framed` gradients have no unit

# A component is dead if its mass in a batch is below _MIN_RELATIVE_MASS times its weight although the weight
# predicts more than _MIN_EXPECTED_ROWS rows (probability e⁻²⁰), or if its weight is below _MIN_WEIGHT.
_MIN_RELATIVE_MASS = 1e-5
_MIN_EXPECTED_ROWS = 20
_MIN_WEIGHT = 1e-8


class FisherMetric(Geometry):
    """Maps gradients of −mean log p(x) to natural gradients, and adds the model's floor and shrinkage.

    Image patches give scatter matrices with condition numbers of 1e5, on which Euclidean gradient descent
    stalls. The metric is evaluated at the current parameters, and each component's step is damped to a trust
    region.

    Attributes:
        diagnostics: The last step's (mean damping factor, gradient norm), by parameter name.
    """

    def __init__(self, model: MixtureModule) -> None:
        self.model = model
        self.diagnostics: dict[str, Tensor] = {}
        self.cache = FactorisationCache(model)

    def get_trainable_parameters(self) -> RawParameters:
        return get_trainable_parameters(self.model)

    def visit(self, mark: Tensor | None) -> None:
        self.cache.current_key = mark

    def framed(self, gradient: list[Tensor]) -> list[Tensor]:
        """Divide each component's gradient by its weight, and make the scatter's relative to the matrix."""
        mixture_count = math.prod(self.model.batch_shape)  # a mean loss has been divided by it
        return list(self.cache.run(self._precondition_gradient, *gradient, settings=(mixture_count,)))

    def _precondition_gradient(self, scale: float, *gradient: Tensor) -> list[Tensor]:
        gradients, results = self._name_gradients(gradient), RawParameters()
        for part, raw, weights, part_gradients in self._iterate_parts(gradients):
            scaled = {name: g * _unsqueeze_like(scale / weights, g) for name, g in part_gradients.items()}
            results |= self.model.structure_type.relative(raw, scaled) if part == "structure" else scaled
        return [results[name].to(g) for name, g in gradients.items()]

    def energy(self, gradient: list[Tensor]) -> Tensor:
        return self.cache.run(self._compute_squared_norm, *gradient)[0]

    def _compute_squared_norm(self, *gradient: Tensor) -> list[Tensor]:
        weights, gradients = self.model.weights, self._name_gradients(gradient)
        squares = (g.square() for name, g in gradients.items() if name in _DIMENSIONLESS_PARAMETERS)
        terms = (
            (square * _unsqueeze_like(_pool_weights(weights, square), square)).sum() for square in squares
        )
        return [sum(terms, weights.new_zeros(()))]

    def count_rows(self) -> int:
        return self.model.scored_row_count

    def measure_imbalance(self, gradient: list[Tensor], rows: float) -> Tensor:
        """Return the mean over the components of their squared misfit beyond chance, each at most 1.

        The misfit is that of the weight, relative to it, or that of the mean, in standard deviations. The
        result is 0 unless the model has been initialised, since only then does it describe all the data.
        """
        model, gradients = self.model, self._name_gradients(gradient)
        chance_variance = _IMBALANCE_THRESHOLD / (rows * model.weights)
        excess = torch.zeros_like(chance_variance)
        if "logits" in gradients:
            excess = gradients["logits"].square() - chance_variance
        if "means" in gradients:
            offsets = to_widest_float(gradients["means"])
            distances = (model.mixture().structure.multiply(offsets[..., None])[..., 0] * offsets).sum(-1)
            excess = excess.maximum(distances - model.dim * chance_variance)
        return excess.clamp(0, 1).mean() * model.fitted

    def direction(self, gradient: list[Tensor], rows: float) -> list[Tensor]:
        return self._run_steps(self._compute_clipped_steps, *gradient, settings=(rows,))

    def compute_decayed_direction(self, gradient: list[Tensor], rows: float, factor: float) -> list[Tensor]:
        # As tensors, since each Python number would need its own CUDA graph.
        like = to_widest_float(self.model.logits)
        return self._run_steps(
            self._compute_steps, like.new_full((), rows), like.new_full((), factor), *gradient
        )

    def _run_steps(
        self, function: TensorFunction, *tensors: Tensor, settings: tuple[float, ...] = ()
    ) -> list[Tensor]:
        *steps, metrics = self.cache.run_with_snapshot(function, *tensors, settings=settings)
        self.diagnostics = dict(zip(self.get_trainable_parameters(), metrics.view(-1, 2), strict=True))
        return steps

    def _compute_clipped_steps(
        self, snapshot: ParameterSnapshot, row_count: float, *gradient: Tensor
    ) -> list[Tensor]:
        return self._compute_steps(snapshot, row_count, None, *gradient)

    def _compute_steps(
        self, snapshot: ParameterSnapshot, row_count: Tensor | float, factor: Tensor | None, *gradient: Tensor
    ) -> list[Tensor]:
        """Return the step of each parameter, followed by the flattened values of `diagnostics`.

        The trust region limits the step times `factor`, or the step itself if that is None.
        """
        model, mixture, structure = self.model, snapshot.mixture, snapshot.mixture.structure
        shrinkage = Shrinkage.from_buffers(model.floor, model.shrinkage, wait=False)
        prior = shrinkage.compute_prior_statistics(mixture)
        raw_prior_gradient = snapshot.backpropagate(shrinkage.compute_gradients(mixture, prior))
        prior_gradient = self._precondition_gradient(1, *raw_prior_gradient)
        gradients = self._name_gradients(list(map(torch.add, gradient, prior_gradient, strict=True)))

        min_row_count = _BATCH_ROWS_FACTOR * model.structure_type.rows_needed(model.dim, model.rank)
        # Pseudo-counts add curvature. So do duplicate values under heavy tails, whose latent weights u are
        # large in the update of the means.
        extra_curvature: dict[str, Tensor | float] = {
            "log_weights": 0.0,
            "means": mixture.weights * (prior.correction.mean_weight - 1),
            "structure": structure.pooled(prior.compute_divisor(mixture.weights) - mixture.weights),
            "family": prior.tail_mass,
        }
        results, metrics = RawParameters(), {}
        for part, raw, weights, part_gradients in self._iterate_parts(gradients):
            scaled = {
                name: g / _unsqueeze_like(1 + extra_curvature[part] / weights, g)
                for name, g in part_gradients.items()
            }
            # `length` is each component's step divided by the radius of its trust region.
            if part == "log_weights":
                steps, length = scaled, scaled["logits"].abs() / _MAX_LOGIT_STEP
            elif part == "means":
                steps = {"means": structure.multiply(scaled["means"][..., None])[..., 0]}
                length = (steps["means"] * scaled["means"]).sum(-1).clamp(min=0).sqrt()
            elif part == "structure":
                boost = structure.pooled(mixture.weights * mixture.family.scale_boost(model.dim)) / weights
                steps, length = structure.direction(raw, scaled, boost)
            else:
                steps, length = mixture.family.direction(raw, scaled, model.dim)
            # With fewer than min_row_count rows in a batch, a component's gradient is dominated by noise.
            coverage = (weights * (row_count / min_row_count)).clamp(max=1)
            if factor is None:
                damping = coverage.clamp(min=_MIN_BATCH_DAMPING) / length.clamp(min=1)
            else:
                # A component that fills the batch has a gradient of mass / weight times its misfit.
                mass_excess = gradients.get("logits", torch.zeros_like(mixture.weights)).abs()
                overshoot = _pool_weights(mass_excess * mixture.weights, weights) / weights
                overshoot = overshoot / _MAX_DECAYED_MASS_EXCESS
                length = overshoot if part == "log_weights" else length.maximum(overshoot)
                damping = 1 / (1 + factor * (1 / coverage - 1)).maximum(factor * length)
            for name in gradients.keys() & raw.keys():
                results[name] = (steps[name] * _unsqueeze_like(damping, raw[name])).to(gradients[name])
                metrics[name] = damping.mean(), gradients[name].norm()
        flat_metrics = torch.stack([value for name in gradients for value in metrics[name]])
        return [*(results[name] for name in gradients), flat_metrics]

    def repair(self, gradient: list[Tensor], rows: float) -> bool:
        """Reseed the dead components, and return whether there were any."""
        model, gradients = self.model, self._name_gradients(gradient)
        if "logits" not in gradients:  # the weights are frozen
            return False
        weights, relative_mass = model.weights, (1 - gradients["logits"]).abs()
        is_empty = (relative_mass < _MIN_RELATIVE_MASS) & (weights * rows > _MIN_EXPECTED_ROWS)
        is_dead = is_empty | (weights < _MIN_WEIGHT)
        if not is_dead.any():
            return False
        fixed_parts = model.fixed_parts()
        model.assign(reseed_components(model.mixture(), is_dead, fixed_parts), keep=fixed_parts)
        return True

    def _name_gradients(self, gradient: Sequence[Tensor]) -> RawParameters:
        return dict(zip(self.get_trainable_parameters(), gradient, strict=True))

    def _iterate_parts(
        self, gradients: RawParameters
    ) -> Iterator[tuple[str, RawParameters, Tensor, RawParameters]]:
        """Yield each trainable part's name, raw parameters, pooled weights and gradients (0 if frozen)."""
        weights = to_widest_float(self.model.logits).softmax(-1).clamp(min=_MIN_DIVISOR_WEIGHT)
        for part, names in self.model.parts.items():
            if gradients.keys() & names:
                raw = self.model.raw(part)
                part_gradients = {
                    name: to_widest_float(gradients[name]) if name in gradients else 0 * raw[name]
                    for name in names
                }
                yield part, raw, _pool_weights(weights, raw[names[0]]), part_gradients


def _pool_weights(weights: Tensor, parameter: Tensor) -> Tensor:
    """Return `weights` (..., K), summed over K if `parameter` is tied across the components."""
    return weights.sum_to_size(parameter.shape[: weights.ndim])


def _unsqueeze_like(values: Tensor, like: Tensor) -> Tensor:
    """Append axes of size 1 to the per-component `values`, so that they broadcast against `like`."""
    missing_axes = like.ndim - values.ndim
    return values[(..., *[None] * missing_axes)] if missing_axes else values
