"""The unconstrained parameters of a mixture module, and their conversion to and from `Mixture`."""

import math
from collections.abc import Collection, Sequence
from typing import Any, ClassVar, Self

import torch
from torch import Tensor, nn

from stm.mixtures import (
    low_rank,  # noqa: F401  (registers the built-in structures in STRUCTURES)
)
from stm.mixtures.fisher import BLOCK_OPTIONS, FisherMetric
from stm.mixtures.mixture import Mixture
from stm.mixtures.scatter import STRUCTURES
from stm.mixtures.stream_buffers import STREAM_BUFFERS, StreamingDensity
from stm.mixtures.validation import build_checked_mixture
from stm.numerics.families import Family, RawParameters
from stm.numerics.limits import MAX_COMPONENTS, MAX_SCATTER_ENTRIES, check_count
from stm.numerics.linalg import disable_autocast, is_grad_required, to_widest_float
from stm.numerics.migratable import MigratableModule
from stm.numerics.private_generator import PrivateGenerator
from stm.numerics.transfers import cast_like, copy_to_host

RELATIVE_FLOOR = 1e-6  # the default variance floor, as a fraction of a column's variance
FIT_ONLY_BUFFERS = ("drawn_means", "shrinkage", *STREAM_BUFFERS)  # the density does not depend on these

# The order of `parameters()`. Saved optimizer states index the parameters, so they depend on it.
_PARTS = ("log_weights", "structure", "means", "family")
_LOG10_SCALE_RANGE = 0.3  # new zero-mean components have standard deviations from about 1/2 to 2
_MIN_LOGIT = -1e4  # represents a weight of zero, and is finite in float16
_PRESET_TOLERANCE = 1e-2  # relative; exceeds the rounding error of bfloat16


class ParameterisedMixture(StreamingDensity, MigratableModule):
    """The parameters of a `MixtureModel`.

    Any values of the raw parameters give a valid density, so any optimizer can train them. `parts` maps each
    field of `Mixture` to the names of the raw parameters that build it.
    """

    family_type: ClassVar[type[Family]]
    logits: Tensor
    means: Tensor
    drawn_means: Tensor  # the initial means, with which `preset_parts` compares `means`
    floor: Tensor  # the minimum variance of each column
    shrinkage: Tensor  # each component's pseudo-count, divided by the row count
    scored_row_count = 0  # per mixture and with gradients; an optimizer derives each batch's size from it
    _sources: RawParameters = {}  # the differentiable values that `from_mixture` copied into the parameters

    def __init__(
        self,
        n_components: int,
        dim: int,
        zero_mean: bool = False,
        *,
        structure: str = "full",
        rank: int | None = None,
        batch_shape: Sequence[int] = (),
        device: torch.device | str | None = None,
        dtype: torch.dtype | None = None,
    ) -> None:
        super().__init__(dim)
        if structure not in STRUCTURES:
            raise ValueError(f"structure must be one of {list(STRUCTURES)}, got {structure!r}")
        self.structure, self.structure_type = structure, STRUCTURES[structure]
        self.n_components = check_count("n_components", n_components, MAX_COMPONENTS)
        self.zero_mean, self.rank = bool(zero_mean), self.structure_type.validate_rank(rank, self.dim)
        self.batch_shape = tuple(check_count("batch_shape", size) for size in batch_shape)
        scatter_size = self.structure_type.n_parameters(self.n_components, self.dim, self.rank)
        check_count(
            "the number of scatter parameters",
            math.prod(self.batch_shape) * scatter_size,
            MAX_SCATTER_ENTRIES,
        )

        initial, shape = self._create_initial_parameters(), (*self.batch_shape, self.n_components, self.dim)
        self.register_buffer("drawn_means", None if zero_mean else torch.randn(shape))
        if zero_mean:
            self.register_buffer("means", torch.zeros(shape))
            initial["means"] = {}
        else:
            initial["means"] = {"means": self.drawn_means.clone()}
        self.parts = {part: list(initial[part]) for part in _PARTS}
        for part, names in self.parts.items():
            for name in names:
                self.register_parameter(name, nn.Parameter(initial[part][name].contiguous()))
        self.register_buffer("floor", torch.full((*self.batch_shape, self.dim), RELATIVE_FLOOR))
        self.register_buffer("shrinkage", torch.zeros(self.batch_shape))
        # `torch.export` miscounts the buffers that follow one which is None.
        self._buffers = dict(sorted(self._buffers.items(), key=lambda item: item[1] is None))
        self.to(device=device, dtype=dtype)

    def _create_initial_parameters(self, device: torch.device | None = None) -> dict[str, RawParameters]:
        """Return the initial raw parameters of each part except "means", which are random."""
        count = self.n_components
        logits = torch.zeros(*self.batch_shape, count, device=device)
        scales = logits.new_ones(count)
        if self.zero_mean and count > 1:  # identical components would stay identical under gradient descent
            scales = torch.logspace(-_LOG10_SCALE_RANGE, _LOG10_SCALE_RANGE, count, device=device)
        return {
            "log_weights": {"logits": logits},
            "structure": self.structure_type.blank(
                scales[:, None].expand(*logits.shape, self.dim), self.rank
            ),
            "family": self.family_type.blank(logits),
        }

    def config(self) -> dict[str, Any]:
        optional = {
            "structure": self.structure != "full" and self.structure,
            "rank": self.rank,
            "batch_shape": list(self.batch_shape),
        }
        required = {"n_components": self.n_components, "dim": self.dim, "zero_mean": self.zero_mean}
        return required | {name: value for name, value in optional.items() if value}

    # Conversion between the raw parameters and `Mixture`

    def raw(self, part: str, given: RawParameters | None = None) -> RawParameters:
        """Return the raw parameters of `part` in the widest dtype. Entries of `given` override them."""
        return {name: self._get_raw_tensor(name, given) for name in self.parts[part]}

    def _get_raw_tensor(self, name: str, overrides: RawParameters | None) -> Tensor:
        return to_widest_float(overrides[name] if overrides and name in overrides else getattr(self, name))

    def _build_family(self, given: RawParameters | None = None) -> Family:
        return self.family_type.from_raw(self.raw("family", given))

    def mixture(self, given: RawParameters | None = None) -> Mixture:
        """Return the current parameters as an immutable `Mixture`, differentiable in the raw parameters.

        Entries of `given` override the raw parameters with the same names.
        """
        return Mixture(**{part: self.build_part(part, given) for part in self.parts})

    def build_part(self, part: str, given: RawParameters | None = None) -> Any:
        """Return the field `part` of `mixture(given)`."""
        if part == "structure":
            with disable_autocast(self.device):
                raw = self.raw(part, given)
                return self.structure_type.from_raw(raw, to_widest_float(self.floor).unsqueeze(-2))
        if part == "means":
            return self._get_raw_tensor("means", given).clone()
        if part == "family":
            return self._build_family(given)
        return self.raw(part, given)["logits"].log_softmax(-1)

    @torch.no_grad()
    def assign(self, mixture: Mixture, keep: Collection[str] = ()) -> Self:
        """Set the raw parameters from `mixture`, except the parts in `keep`. The floor still applies."""
        return self._assign_raw(self._convert_to_raw(mixture, keep))

    def _convert_to_raw(self, mixture: Mixture, keep: Collection[str] = ()) -> RawParameters:
        raw = {
            "logits": mixture.log_weights.clamp(min=_MIN_LOGIT),
            "means": mixture.means,
            **mixture.family.raw(),
        }
        if "structure" not in keep:
            raw |= mixture.structure.raw(to_widest_float(self.floor).unsqueeze(-2))
        return {name: raw[name] for part in self.parts.keys() - keep for name in self.parts[part]}

    @torch.no_grad()
    def _assign_raw(self, raw: RawParameters) -> Self:
        self._sources = {}
        for name, value in raw.items():
            getattr(self, name).copy_(value)
        if not self.zero_mean:
            self.drawn_means.zero_()
        self.fitted.fill_(True)
        return self

    def __getattr__(self, name: str) -> Any:
        """Return a parameter that still equals its entry of `_sources` as a function of both."""
        value: Any = super().__getattr__(name)
        if name in self._sources and torch.is_grad_enabled():
            source = self._sources[name].to(value)
            if torch.equal(source, value):
                return value + (source - source.detach())
        return value

    def __getstate__(self) -> dict[str, Any]:
        """Pickle and copy the model without the autograd graph of `_sources`."""
        return super().__getstate__() | {"_sources": {}}

    def blocks(self, **options: Any) -> list[dict[str, Any]]:
        """Return the parameter groups with which an optimizer of `stm.optim` trains as `stm.fit` does.

        The loss must be −mean log p(x). The groups hold the Fisher metric, which also applies the floor and
        the shrinkage and reseeds dead components, and its Lipschitz constant. For minibatches they set
        step-size decay, and SARAH's forgetting and batch growth. `options` override any of these.

        >>> import stm
        >>> x, model = torch.randn(500, 3), stm.GaussianMixture(2, 3)
        >>> stm.initialise(model, x)
        >>> optimizer = stm.optim.ISPRING(model.blocks(), n_samples=len(x), batch_size=100)
        >>> loss = optimizer.step(lambda rows: -model.log_prob(x[rows]).mean())
        """
        # One block, since one E-step gives the gradients of all parameters.
        return [{"params": list(self.parameters()), "metric": FisherMetric(self)} | BLOCK_OPTIONS | options]

    def fixed_parts(self) -> set[str]:
        """Return the parts that a fit must not update: those with no parameter, or with a frozen one.

        If all parameters are frozen, none counts as frozen: EM can fit such a model without gradients.
        """
        frozen = {name for name, p in self.named_parameters() if not p.requires_grad}
        if not any(p.requires_grad for p in self.parameters()):
            frozen.clear()
        return {part for part, names in self.parts.items() if not names or frozen.intersection(names)}

    def preset_parts(self, tolerance: float = _PRESET_TOLERANCE) -> set[str]:
        """Return the parts whose values differ from the initial ones, by assignment or by training."""
        initial = self._create_initial_parameters(self.device)
        if not self.zero_mean:
            initial["means"] = {"means": self.drawn_means}

        def compute_excess(name: str, initial_value: Tensor) -> Tensor:
            actual = getattr(self, name).detach()
            expected = cast_like(initial_value, actual)
            return (actual - expected).abs().sub(expected.abs(), alpha=tolerance).amax()

        checks = [(part, compute_excess(*item)) for part, raw in initial.items() for item in raw.items()]
        excesses = copy_to_host(*(excess for _, excess in checks))
        return {part for (part, _), excess in zip(checks, excesses, strict=True) if not excess <= 0}

    @property
    def is_fitted(self) -> bool:
        return bool(self.fitted) or "structure" in self.preset_parts()

    def _has_initial_parameters(self) -> bool:
        return not self.preset_parts(tolerance=0.0)

    @classmethod
    def from_parameters(cls, weights: Any, means: Any, scatter: Any, nu: Any = None) -> Self:
        """Build a model from `weights` (K,), `means` (K, d), `scatter` (K, d, d) and Student-t `nu` (K,).

        Leading axes make it a batch of mixtures. Gradients reach the arguments that require them, such as a
        network's outputs, for as long as the model's own parameters keep these values.
        """
        like = scatter if isinstance(scatter, Tensor) else torch.as_tensor(scatter, device="cpu")
        mixture = build_checked_mixture(weights, means, scatter, nu, like)
        if not isinstance(mixture.family, cls.family_type):
            raise ValueError(f"a Student-t mixture needs nu and a Gaussian one takes none, got nu={nu}")
        return cls.from_mixture(mixture, like.dtype if like.is_floating_point() else torch.float32)

    @classmethod
    def from_mixture(cls, mixture: Mixture, dtype: torch.dtype, zero_mean: bool = False) -> Self:
        """Build a model with the values, structure and device of `mixture`, differentiable in it."""
        structure, (*batch_shape, n_components, dim) = mixture.structure, mixture.means.shape
        with PrivateGenerator(), torch.device("cpu"):  # the constructor draws means
            model = cls(
                n_components,
                dim,
                zero_mean,
                structure=structure.name,
                rank=structure.rank,
                batch_shape=batch_shape,
            ).to(mixture.means.device, dtype)
        with disable_autocast(model.device):
            model.floor.copy_(RELATIVE_FLOOR / structure.inverse_variances().detach().amax(-2))
            raw = model._convert_to_raw(mixture)
        model._assign_raw(raw)
        model._sources = {
            name: value.to(dtype).expand_as(getattr(model, name))
            for name, value in raw.items()
            if is_grad_required(value)
        }
        return model

    # The parameters in their usual form

    @property
    def dtype(self) -> torch.dtype:
        return torch.promote_types(self.logits.dtype, torch.float32)  # faster than listing the parameters

    @property
    def weights(self) -> Tensor:
        """The mixture weights π, (K,)."""
        return self.logits.softmax(-1)

    @property
    def scatter(self) -> Tensor:
        """The dense scatter matrices (K, d, d), for any structure."""
        return self.mixture().scatter.to(self.dtype)

    @property
    def variances(self) -> Tensor:
        """The diagonals of `scatter`, (K, d), computed without the dense matrices."""
        return self.mixture().structure.variances().expand_as(self.means).to(self.dtype)

    @property
    def n_parameters(self) -> int:
        other_count = sum(getattr(self, name).numel() for name in self.parts["means"] + self.parts["family"])
        scatter_count = self.structure_type.n_parameters(self.n_components, self.dim, self.rank)
        return other_count + math.prod(self.batch_shape) * (self.n_components - 1 + scatter_count)
