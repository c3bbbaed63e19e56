"""The fitting algorithms by model type and method name, and their defaults."""

import math
from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import partial
from typing import Any, Self

import torch

from stm.data.patches import Patches
from stm.data.samples import Samples
from stm.fitting.algorithms import em, online_em
from stm.fitting.algorithms.earlier_rows import count_earlier_rows
from stm.fitting.algorithms.gradient_steps import FULL_BATCH_OPTIMIZERS, STOCHASTIC_OPTIMIZERS, GradientSteps
from stm.fitting.initialisation.initialise import estimate_multiplications_per_row
from stm.fitting.loop.algorithm import FitAlgorithm, MinibatchConfig
from stm.mixtures.density import Density
from stm.mixtures.modules import MixtureModel
from stm.numerics.limits import check_count

DEFAULT_FULL_BATCH_STEPS = 200
_DEFAULT_STOCHASTIC_STEPS = 1000
# "auto" selects a full-batch method if the rows fill at most this many minibatches.
_MAX_FULL_BATCH_MINIBATCHES = 20
# iSPRING stops after about 150 steps at best, whereas MMF often needs under ten passes. So with the default
# batch size, "auto" also selects MMF for data within both of these limits: about a CPU second per pass.
_MAX_FAST_PASS_MINIBATCHES = 256
_MAX_FAST_PASS_MULTIPLICATIONS = 1e10
# Multiplications in a pass that takes a GPU no longer than the launches of about 20 minibatch steps.
_MAX_GPU_PASS_MULTIPLICATIONS = 2e12
# A pass with fewer multiplications is cheap, so a fit may spend up to the horizon on leaving a plateau.
_MAX_CHEAP_PASS_MULTIPLICATIONS = 1e9
_CHEAP_PASS_EXTRAPOLATION_HORIZON = 100.0

# Checkpoints depend on the constants below: a changed batch size or row count changes a run's identity.
_GENERATED_MINIBATCHES = 50  # the size of a full-batch method's data, if rows are generated on demand
_NON_MIXTURE_BATCH_SIZE = 1000  # gives the 50,000 rows on which Zoran and Weiss fit their models
_MIN_MIXTURE_BATCH_SIZE = 4096  # amortises the fixed cost of a step
_MAX_ROW_REQUIREMENT_FLOOR = 32  # every structure is sized for at least min(dim, this) rows per component

type _AlgorithmTable = dict[str, Callable[..., FitAlgorithm]]

_ALGORITHMS_BY_MODEL_TYPE: dict[type, _AlgorithmTable] = {
    MixtureModel: {
        "em": em.EM,
        "mmf": em.MMF,
        "online": online_em.OnlineEM,
        **{name: partial(GradientSteps, name) for name in (*FULL_BATCH_OPTIMIZERS, *STOCHASTIC_OPTIMIZERS)},
    }
}
_STOCHASTIC_METHODS = {"auto", "online", *STOCHASTIC_OPTIMIZERS}  # "auto" may resolve to a stochastic method


def register_algorithm[T: FitAlgorithm](model_type: type[Density], name: str) -> Callable[[type[T]], type[T]]:
    """Return a class decorator that registers an algorithm as `method=name` for `model_type`."""

    def register(algorithm_type: type[T]) -> type[T]:
        algorithms = _ALGORITHMS_BY_MODEL_TYPE.setdefault(model_type, {})
        if name in algorithms:
            raise ValueError(f"method {name!r} is already registered for {model_type.__name__}")
        algorithms[name] = algorithm_type
        return algorithm_type

    return register


@dataclass(frozen=True)
class FitConfig:
    """A model's method and minibatch settings. A mixture's `method` may be "auto" until `resolve`.

    If `earlier_row_count` is positive, the fit adds its rows to that many which the model already summarises.
    """

    model: Density
    method: str
    minibatch: MinibatchConfig
    earlier_row_count: int = 0

    @classmethod
    def from_arguments(
        cls, model: Density, method: str, batch_size: int | None, seed: int, estimator: str
    ) -> Self:
        """Validate these arguments of `stm.fit`, and resolve the defaults that do not depend on the data."""
        methods = list(_get_algorithms(model))
        if method != "auto" and method not in methods:
            raise ValueError(f"method must be 'auto' or one of {methods}, got {method!r}")
        if not isinstance(model, MixtureModel):
            [method] = methods
        batch_size = (
            get_default_batch_size(model) if batch_size is None else check_count("batch_size", batch_size)
        )
        estimator = "sarah" if estimator == "auto" else estimator
        return cls(model, method, MinibatchConfig(batch_size, seed, estimator))

    @property
    def is_stochastic(self) -> bool:
        return self.method in _STOCHASTIC_METHODS

    @property
    def default_max_iter(self) -> int:
        return _DEFAULT_STOCHASTIC_STEPS if self.is_stochastic else DEFAULT_FULL_BATCH_STEPS

    @property
    def max_generated_rows(self) -> int | None:
        """The limit on rows that are generated on demand. A stochastic method has none."""
        return None if self.is_stochastic else _GENERATED_MINIBATCHES * self.minibatch.batch_size

    @property
    def identity(self) -> dict[str, Any]:
        """The entries of a checkpoint's identity that this configuration determines."""
        return {"method": self.method, **self.minibatch._asdict()}

    def resolve(self, samples: Samples) -> Self:
        """Return a copy with "auto" resolved for `samples`, and `batch_size` limited to their count."""
        batch_size = self.minibatch.batch_size
        method = _select_method(self.model, samples, batch_size) if self.method == "auto" else self.method
        minibatch = self.minibatch._replace(batch_size=min(batch_size, len(samples)))
        earlier_row_count = count_earlier_rows(self.model, samples) if self.method == "online" else 0
        return replace(self, method=method, minibatch=minibatch, earlier_row_count=earlier_row_count)

    def apply_identity(self, identity: dict[str, Any]) -> Self:
        """Return a copy with the method and estimator of a checkpoint's `identity`."""
        minibatch = self.minibatch._replace(estimator=identity["estimator"])
        return replace(self, method=identity["method"], minibatch=minibatch)

    def get_extrapolation_horizon(self, samples: Samples) -> float:
        """Return `FitLoop.extrapolation_horizon`, which exceeds 1 only if a pass over `samples` is cheap."""
        is_cheap = _estimate_pass_multiplications(self.model, samples) < _MAX_CHEAP_PASS_MULTIPLICATIONS
        return _CHEAP_PASS_EXTRAPOLATION_HORIZON if is_cheap else 1.0

    def create_algorithm(self, samples: Samples) -> FitAlgorithm:
        algorithm = _get_algorithms(self.model)[self.method](self.model, samples, self.minibatch)
        if isinstance(algorithm, online_em.OnlineEM) and self.earlier_row_count:
            algorithm.retain_earlier_rows(self.earlier_row_count)
        return algorithm


def _get_algorithms(model: Density) -> _AlgorithmTable:
    for model_type in type(model).__mro__:
        if model_type in _ALGORITHMS_BY_MODEL_TYPE:
            return _ALGORITHMS_BY_MODEL_TYPE[model_type]
    raise TypeError(f"no training method is registered for a model of type {type(model).__name__}")


def get_default_batch_size(model: Density) -> int:
    """Return the default number of rows in a minibatch."""
    if not isinstance(model, MixtureModel):
        return _NON_MIXTURE_BATCH_SIZE
    # On average, each component gets twice the rows that a full-rank scatter requires.
    required_rows = model.structure_type.rows_needed(model.dim, model.rank)
    required_rows = max(required_rows, min(model.dim, _MAX_ROW_REQUIREMENT_FLOOR))
    return max(_MIN_MIXTURE_BATCH_SIZE, 2 * model.n_components * required_rows)


def _estimate_pass_multiplications(model: Density, samples: Samples) -> float:
    """Return the cost of a pass over `samples`, or infinity for a model with no cost estimate."""
    if not isinstance(model, MixtureModel):
        return math.inf
    return len(samples) * estimate_multiplications_per_row(model)


def _select_method(model: Density, samples: Samples, batch_size: int) -> str:
    """Resolve `method="auto"` for a mixture."""
    if len(samples) <= _MAX_FULL_BATCH_MINIBATCHES * batch_size:
        return "mmf"
    multiplications = _estimate_pass_multiplications(model, samples)
    if (
        batch_size == get_default_batch_size(model)
        and len(samples) <= _MAX_FAST_PASS_MINIBATCHES * batch_size
        and multiplications <= _MAX_FAST_PASS_MULTIPLICATIONS
        and not isinstance(samples.rows, Patches)
    ):
        return "mmf"
    is_on_one_gpu = (
        isinstance(samples.rows, torch.Tensor) and samples.rows.is_cuda and samples.process_group.size == 1
    )
    if is_on_one_gpu and multiplications <= _MAX_GPU_PASS_MULTIPLICATIONS:
        return "mmf"
    is_differentiable = (
        any(p.requires_grad for p in model.parameters()) and not torch.is_inference_mode_enabled()
    )
    # On `Patches`, the last tenths of a nat bring no benefit, and online EM has the cheapest steps.
    return "ispring" if is_differentiable and not isinstance(samples.rows, Patches) else "online"
