"""A mixture as an immutable value, which the modules build, EM updates and restoration reads."""

from collections.abc import Callable, Hashable, Sequence
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import Tensor
from torch.autograd import forward_ad

from stm import kernels
from stm.kernels import Components, Statistics
from stm.kernels.mahalanobis import DirectDistanceKernel, WhitenedDistanceKernel
from stm.mixtures.scatter import Full, Scatter
from stm.numerics.backward import with_exact_products
from stm.numerics.families import Family, create_family
from stm.numerics.linalg import (
    disable_autocast,
    get_chunk_size,
    get_widest_float_dtype,
    is_grad_required,
    is_traced,
    multiply_matrix_vector,
    promote_to_float32,
)
from stm.numerics.transfers import cast_like, copy_to_device
from stm.numerics.values import TensorDataclass, lazy_property

_BACKWARD_CHUNK_FACTOR = 8  # times `get_chunk_size`, to amortise the overhead of each autograd call
FEW_ROWS = 32  # Up to this count, selecting and preparing a distance kernel costs more than it saves.

Dims = Sequence[int] | slice | Tensor


@dataclass(frozen=True)
class Mixture(TensorDataclass):
    """p(x) = Σ_k π_k f(x | μ_k, Σ_k), or with leading axes a batch of such mixtures.

    The parameters are float64, since they are small and their factorisation needs it. Computations on rows
    (..., n, d) use the dtype and device of the rows.
    """

    log_weights: Tensor  # (..., K)
    means: Tensor  # (..., K, d)
    structure: Scatter
    family: Family

    @classmethod
    def from_dense(
        cls, log_weights: Tensor, means: Tensor, scatter: Tensor, nu: Tensor | None = None
    ) -> Mixture:
        """Build a mixture with full `scatter` (..., K, d, d): Student-t if `nu` is given, else Gaussian."""
        return cls(log_weights, means, Full(scatter), create_family(nu))

    @property
    def dim(self) -> int:
        return self.means.shape[-1]

    @property
    def weights(self) -> Tensor:
        return self.log_weights.exp()

    @property
    def scatter(self) -> Tensor:
        """The dense scatter matrices (..., K, d, d), for any structure."""
        return self.structure.dense().expand(*self.means.shape, -1)

    @lazy_property
    def components(self) -> Components:
        bias = self.log_weights + self.family.log_normalizer(self.dim) - self.structure.half_log_det
        return Components(self.family, bias, self.means, self.structure)

    @property
    def constant(self) -> Mixture:
        """This mixture without gradients. The scoring methods keep their factorisation in it."""
        return self._detached if any(t.requires_grad for t in self._tensors) else self

    @lazy_property
    def _tensors(self) -> tuple[Tensor, ...]:
        return self.tensors()

    @lazy_property
    def _detached(self) -> Mixture:
        return self.detach()

    def share_factorisation(self, constant: Mixture) -> Mixture:
        """Use `constant`, a detached mixture with equal values, as `constant`. Return this mixture."""
        vars(self)["_detached"] = constant
        return self

    def get_cached[T](self, build: Callable[..., T], *options: Hashable) -> T:
        """Return `build(self, *options)`, which is computed once for this mixture."""
        if (key := (build, *options)) not in self._cached_results:
            return self._cached_results.setdefault(key, build(self, *options))
        return self._cached_results[key]

    @lazy_property
    def _cached_results(self) -> dict[Hashable, Any]:
        return {}

    def to_device(self, device: torch.device) -> Mixture:
        """Return a differentiable copy on `device`, or the mixture itself if it is there already."""
        if device == self.means.device:
            return self
        return self.map(lambda t: copy_to_device(t, device, get_widest_float_dtype(device)))

    @with_exact_products
    def log_prob(self, x: Tensor) -> Tensor:
        """Return log p(x), (..., n), differentiable in `x` and in the parameters."""
        x = promote_to_float32(x)
        if x.device != self.means.device:
            return self.to_device(x.device).log_prob(x)
        if needs_native_autograd(x, *(tensors := self._tensors)):
            return kernels.compute_differentiable_log_joint(x, self.components).logsumexp(-1)
        if is_grad_required(x, *tensors):
            return _LogProb.apply(self.constant, x, *tensors)
        return self.constant._evaluate_log_prob(x)

    @with_exact_products
    def log_joint(self, x: Tensor) -> Tensor:
        """Return log π_k f_k(x), (..., n, K), differentiable in `x` and in the parameters."""
        x = promote_to_float32(x)
        if x.device != self.means.device:
            return self.to_device(x.device).log_joint(x)
        if needs_native_autograd(x, *(tensors := self._tensors)):
            return kernels.compute_differentiable_log_joint(x, self.components)
        if is_grad_required(x, *tensors):
            return _LogJoint.apply(self.constant, x, *tensors)
        return self.constant._evaluate_log_joint(x)

    @with_exact_products
    def predict_labels(self, x: Tensor) -> Tensor:
        """Return the index of the most probable component, (..., n)."""
        constant = self.to_device(x.device).constant
        if _has_few_rows(x):
            return constant._score_few_rows(x).argmax(-1)
        return kernels.predict_labels(x, constant.components)

    def _evaluate_log_prob(self, x: Tensor) -> Tensor:
        if _has_few_rows(x):
            return self._score_few_rows(x).logsumexp(-1)
        return kernels.compute_log_prob(x, self.components)

    def _evaluate_log_joint(self, x: Tensor) -> Tensor:
        return self._score_few_rows(x) if _has_few_rows(x) else kernels.compute_log_joint(x, self.components)

    def _score_few_rows(self, x: Tensor) -> Tensor:
        with disable_autocast(x.device):  # the public methods have suspended TF32
            return self.get_cached(_build_row_scorer, x.dtype)(x)

    def compute_statistics(
        self, x: Tensor, weights: Tensor | None = None, active_sets: list[kernels.ActiveSet] | None = None
    ) -> Statistics:
        """Run the E-step on rows `x` with optional `weights`, and return the sufficient statistics."""
        weights = None if weights is None else copy_to_device(weights, x.device)
        return kernels.compute_statistics(
            promote_to_float32(x), self.to_device(x.device).components, weights, active_sets
        )

    def compute_gradients(self, statistics: Statistics) -> tuple[Tensor, ...]:
        """Return the gradient of Σ log p(x) in each of `tensors()`, from the E-step's `statistics`."""
        structure = self.structure
        residual = (
            statistics.second_moments
            - structure.pooled(statistics.mass)[..., None, None] * structure.own_moments()
        )
        return (
            statistics.mass,
            structure.solve(statistics.first_moments[..., None])[..., 0],
            *structure.gradients(residual),
            *self.family.gradients(statistics.mass, statistics.tail_statistic, self.dim),
        )

    def sample(self, n: int, generator: torch.Generator | None = None) -> Tensor:
        """Return `n` independent rows, (..., n, d)."""
        if self.log_weights.ndim > 1:
            mixtures = (self.map(lambda t, i=i: t[i]) for i in range(len(self.means)))
            return torch.stack([mixture.sample(n, generator) for mixture in mixtures])
        return self.sample_with_labels(n, generator)[0]

    def sample_with_labels(self, n: int, generator: torch.Generator | None = None) -> tuple[Tensor, Tensor]:
        """Return `n` rows of an unbatched mixture, (n, d), and each row's component index, (n,)."""
        x = self.means.new_empty(n, self.dim)
        if n == 0:
            return x, x.new_empty(0, dtype=torch.long)
        labels = torch.multinomial(self.weights, n, replacement=True, generator=generator)
        for component, indices in enumerate(labels.argsort().split(labels.bincount().tolist())):
            x[indices] = self.structure.draw(component, len(indices), generator)
        x.mul_(self.family.draw_scales(labels, generator).sqrt()[:, None])
        return x.add_(self.means[labels]), labels

    def marginal(self, dims: Dims) -> Mixture:
        """Return the distribution of the coordinates `dims`, in that order."""
        indices = self.resolve_dims(dims)
        return replace(self, means=self.means[..., indices], structure=self.structure.marginal(indices))

    def compute_regression(self, dims: Dims) -> tuple[Tensor, Tensor, Tensor]:
        """Return each component's A, b, S: the other coordinates have mean A x[dims] + b and scatter ∝ S."""
        observed, unobserved = self.partition_dims(dims)
        slopes, scatter = (
            t.expand(*self.log_weights.shape, -1, -1) for t in self.structure.regression(observed, unobserved)
        )
        intercepts = self.means[..., unobserved] - multiply_matrix_vector(slopes, self.means[..., observed])
        return slopes, intercepts, scatter

    def condition(self, dims: Dims, values: Tensor) -> Mixture:
        """Return the distribution of the other coordinates given x[dims] = `values` (..., len(dims))."""
        observed, unobserved = self.partition_dims(dims)
        if values.shape[-1:] != (len(observed),):
            raise ValueError(
                f"values needs one value for each of {len(observed)} dims, got shape {tuple(values.shape)}"
            )
        marginal = self.marginal(observed)
        offsets = (cast_like(values, self.means).unsqueeze(-2) - marginal.means)[..., None]
        delta = marginal.structure.distances(offsets)[..., 0]
        log_joint = marginal.components.bias + self.family.log_kernel(delta, len(observed))
        log_weights = log_joint.log_softmax(-1)
        shifts, structure = self.structure.given(observed, unobserved, offsets)
        family, scale = self.family.given(delta, len(observed))
        means = self.means[..., unobserved] + shifts[..., 0]
        return Mixture(log_weights, means, structure.scaled(scale), family.map(lambda t: t.expand_as(delta)))

    def partition_dims(self, dims: Dims) -> tuple[list[int], list[int]]:
        """Return the indices that `dims` selects, and the remaining ones."""
        observed = self.resolve_dims(dims)
        if not (unobserved := sorted(set(range(self.dim)) - set(observed))):
            raise ValueError(f"dims must leave at least one of the {self.dim} coordinates free, got {dims}")
        return observed, unobserved

    def resolve_dims(self, dims: Dims) -> list[int]:
        """Return the distinct, non-negative indices that `dims` selects."""
        try:
            selection = dims if isinstance(dims, slice) else torch.as_tensor(dims).cpu()
            indices = torch.arange(self.dim, device="cpu")[selection]
        except IndexError as error:
            raise ValueError(f"dims must be coordinates below {self.dim}, got {dims}") from error
        if indices.ndim != 1 or not 0 < len(indices) == len(indices.unique()):
            raise ValueError(f"dims must list one or more distinct coordinates, got {dims}")
        return indices.tolist()


def _build_row_scorer(mixture: Mixture, dtype: torch.dtype) -> Callable[[Tensor], Tensor]:
    """Return x ↦ log π_k f_k(x) by the direct formula, with its operands converted to `dtype` once."""
    components, like = mixture.components, mixture.means.new_empty((), dtype=dtype)
    kernel = (WhitenedDistanceKernel if components.is_dense else DirectDistanceKernel)(components, like)
    family = components.family.map(lambda t: t.unsqueeze(-2).to(like))
    bias = components.bias.unsqueeze(-2).to(like)
    return lambda x: family.log_kernel(kernel.evaluate_chunk(x)[0], x.shape[-1]).add_(bias)


def _has_few_rows(x: Tensor) -> bool:
    return x.is_cpu and x.shape[-2] <= FEW_ROWS and not kernels.is_fused(x)


def needs_native_autograd(*tensors: Tensor) -> bool:
    """Return whether tracing or forward-mode AD is active, which the custom Functions do not support."""
    return is_traced() or any(forward_ad.unpack_dual(t).tangent is not None for t in tensors)


class _LogJoint(torch.autograd.Function):
    """log π_k f_k(x) that saves no (n, K, d) tensor: the backward pass recomputes the scores."""

    @staticmethod
    def forward(ctx: Any, mixture: Mixture, x: Tensor, *parameters: Tensor) -> Tensor:
        ctx.save_for_backward(x, *parameters)
        ctx.mixture = mixture
        return mixture._evaluate_log_joint(x)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        return None, *_compute_log_joint_gradients(ctx, grad)


class _LogProb(torch.autograd.Function):
    """log p(x) that saves no (n, K) tensor: the backward pass is an E-step."""

    @staticmethod
    def forward(ctx: Any, mixture: Mixture, x: Tensor, *parameters: Tensor) -> Tensor:
        ctx.save_for_backward(x, *parameters)
        ctx.mixture = mixture
        return mixture._evaluate_log_prob(x)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        mixture, (x, *parameters) = ctx.mixture, ctx.saved_tensors
        if torch.is_grad_enabled():  # create_graph=True, and the E-step is not differentiable
            responsibilities = mixture.with_tensors(parameters).log_joint(x).softmax(-1)
            return None, *_compute_log_joint_gradients(ctx, grad[..., None] * responsibilities)
        _, needs_x, *needs_parameters = ctx.needs_input_grad
        grad_x = grad[..., None] * kernels.compute_input_gradient(x, mixture.components) if needs_x else None
        if any(needs_parameters):
            return None, grad_x, *mixture.compute_gradients(mixture.compute_statistics(x, grad))
        return None, grad_x, *(None for _ in parameters)


def _compute_log_joint_gradients(ctx: Any, grad: Tensor) -> list[Tensor | None]:
    """Return the gradients of Σ grad · log_joint in the saved tensors, by autograd on chunks of rows."""
    create_graph = torch.is_grad_enabled()
    with torch.enable_grad():
        x, *parameters = inputs = [t.view_as(t) for t in ctx.saved_tensors]
        components = ctx.mixture.with_tensors(parameters).components
        differentiable_inputs = [t for t in inputs if t.requires_grad]
        chunk_size = _BACKWARD_CHUNK_FACTOR * get_chunk_size(components.means.numel(), x.device)
        totals = [torch.zeros_like(t) for t in differentiable_inputs]
        for chunk, grad_chunk in zip(x.split(chunk_size, -2), grad.split(chunk_size, -2), strict=True):
            scores = kernels.compute_differentiable_log_joint(chunk, components)
            gradients = torch.autograd.grad(
                scores, differentiable_inputs, grad_chunk, retain_graph=True, create_graph=create_graph
            )
            totals = list(map(torch.add, gradients, totals, strict=True))
    total_iterator = iter(totals)
    return [next(total_iterator) if t.requires_grad else None for t in inputs]
