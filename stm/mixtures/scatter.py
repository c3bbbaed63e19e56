"""The interface of scatter structures, and full scatter. See also `structures.py` and `low_rank.py`."""

from abc import ABC, abstractmethod
from dataclasses import dataclass
from typing import Any, ClassVar, Self

import torch
from torch import Tensor

from stm.kernels.mahalanobis import DirectDistanceKernel
from stm.kernels.operands import Components, DistanceKernel
from stm.kernels.parameters import factorise_on_gpu
from stm.numerics.families import RawParameters
from stm.numerics.linalg import (
    can_read_without_sync,
    compute_cholesky,
    compute_half_log_det,
    compute_nearest_psd_root,
    get_diagonal,
    invert_lower_triangular,
)
from stm.numerics.values import TensorDataclass, lazy_property

STRUCTURES: dict[str, type[Scatter]] = {}  # by `name`
MAX_ROOT_STEP = 0.5  # the relative change of a root over which the Fisher metric stays accurate
# Sampling error alone leaves a shrunk matrix above a quarter of its target, at any row count. An axis that is
# narrower still is narrow in truth, so the target's variance along it is limited to this multiple of its own.
MAX_TARGET_RATIO = 4.0
# A full matrix has many axes that are narrow by chance, so the limit sets in at this ratio. With a lower one,
# held-out likelihoods of patches and tables fall.
_FULL_LIMIT_ONSET = 10.0


class Scatter(TensorDataclass, ABC):
    """The scatter matrices Σ of K components, as a frozen dataclass of tensors of shape (..., K, ...).

    Defining a subclass registers it under its `name`. It must implement the abstract methods. The others
    default to computations on the dense matrices, and are overridden for speed.

    Vectors are columns, (..., K, d, n). A `floor` holds the minimum variances, (..., 1, d). The "moments" of
    matrices S (..., K, d, d) are S itself, or if `compact` is True the linear function of S that `fitted`
    needs. If `fitted` is iterative, `settling_steps` is the number of extra calls at initialisation.
    """

    name: ClassVar[str]
    compact: ClassVar[bool] = False
    settling_steps: ClassVar[int] = 0

    def __init_subclass__(cls, **options: Any) -> None:
        super().__init_subclass__(**options)
        if "name" in vars(cls):
            STRUCTURES[cls.name] = cls

    @classmethod
    @abstractmethod
    def blank(cls, deviations: Tensor, rank: int | None) -> RawParameters:
        """Return initial raw parameters, by name, for matrices near diag(`deviations`²).

        Called when a model is constructed or initialised, with standard deviations (..., K, d) and the result
        of `validate_rank`. Each entry becomes an `nn.Parameter`.
        """

    @classmethod
    @abstractmethod
    def from_raw(cls, raw: RawParameters, floor: Tensor) -> Self:
        """Return the matrices, each ⪰ diag(`floor`), for any values of the `raw` parameters.

        Called each time the model is evaluated. It must be differentiable in `raw`.
        """

    @abstractmethod
    def raw(self, floor: Tensor) -> RawParameters:
        """Return the raw parameters that `from_raw` maps to these matrices, clamped to `floor`.

        `MixtureModel.assign` calls it to write a fit's result into the model.
        """

    @abstractmethod
    def dense(self) -> Tensor:
        """Return the matrices, (..., K, d, d). The default methods call it; it must be differentiable."""

    @abstractmethod
    def fitted(self, moments: Tensor, floor: Tensor) -> Self:
        """Return the maximum-likelihood matrices of this structure, or a step towards them.

        Called in each M-step, with the `moments` of the weighted sample scatter plus diag(`floor`).
        """

    @abstractmethod
    def direction(
        self, raw: RawParameters, relative: RawParameters, boost: Tensor
    ) -> tuple[RawParameters, Tensor]:
        """Return the natural gradient of each raw parameter, and its length for each matrix, (..., K).

        Called in each gradient step, with the `raw` parameters and the result of `relative`. The natural
        gradient should approximate EM's step, with the change of overall scale multiplied by 1 + `boost`
        (..., K). The length is in units of the longest safe step: the caller damps steps longer than 1.
        """

    @classmethod
    def relative(cls, raw: RawParameters, gradients: RawParameters) -> RawParameters:
        """Return `gradients` in the coordinates that `direction` expects, ideally invariant to Σ.

        Called on each gradient of the `raw` parameters, after its division by the component's weight.
        """
        return gradients

    @classmethod
    def validate_rank(cls, rank: int | None, dim: int) -> int | None:
        """Return the rank to use, or raise a ValueError. A model's constructor calls it with its `rank`."""
        if rank is not None:
            raise ValueError(f"rank={rank} does not apply to structure={cls.name!r}")
        return None

    @classmethod
    def n_parameters(cls, count: int, dim: int, rank: int | None) -> int:
        """Return the number of free parameters of `count` components, for AIC, BIC and the size limit."""
        return sum(t.numel() for t in cls.blank(torch.ones(count, dim), rank).values())

    @classmethod
    def rows_needed(cls, dim: int, rank: int | None) -> int:
        """Return the approximate number of rows that determine one matrix of size `dim`.

        Fits call it to choose their defaults, and to damp steps on small batches.
        """
        return dim

    @property
    def rank(self) -> int | None:
        """The `rank` that `MixtureModel.from_mixture` passes to the constructor."""
        return None

    # Algebra

    @lazy_property
    def _gpu_factorisation(self) -> tuple[Tensor, Tensor] | None:
        return factorise_on_gpu(self.dense()) if self.tensors()[0].is_cuda else None

    @lazy_property
    def factors(self) -> Tensor:
        """The lower Cholesky factors L, (..., K, d, d)."""
        return pair[0] if (pair := self._gpu_factorisation) else compute_cholesky(self.dense())

    @lazy_property
    def whiteners(self) -> Tensor:
        """L⁻¹, (..., K, d, d)."""
        return pair[1] if (pair := self._gpu_factorisation) else invert_lower_triangular(self.factors)

    @lazy_property
    def precisions(self) -> Tensor:
        """Σ⁻¹, (..., K, d, d)."""
        return self.whiteners.mT @ self.whiteners

    @lazy_property
    def half_log_det(self) -> Tensor:
        """½ log det Σ, (..., K), for the density's normaliser."""
        return compute_half_log_det(self.factors)

    def variances(self) -> Tensor:
        """Return the diagonal of Σ, (..., K, d). Each M-step calls it."""
        return get_diagonal(self.dense())

    def inverse_variances(self) -> Tensor:
        """Return the diagonal of Σ⁻¹, (..., K, d). Heavy-tailed fits call it in each step."""
        return self.whiteners.square().sum(-2)

    def multiply(self, vectors: Tensor) -> Tensor:
        """Return Σv for each column v of `vectors`. Natural gradients and reseeding call it."""
        return self.dense() @ vectors

    def solve(self, vectors: Tensor) -> Tensor:
        """Return Σ⁻¹v for each column v of `vectors`. The gradient in the means calls it."""
        return self.precisions @ vectors

    def distances(self, offsets: Tensor) -> Tensor:
        """Return vᵀΣ⁻¹v, (..., K, n), for the columns v of `offsets`, in their dtype. Scoring calls it."""
        whitened = self.whiteners.to(offsets) @ offsets
        return (whitened * whitened).sum(-2)

    def way(self, components: Components, like: Tensor) -> DistanceKernel:
        """Return the kernel that computes Mahalanobis distances to `components`.

        Called before rows with the dtype and device of `like` are scored. The default uses `distances`.
        """
        return DirectDistanceKernel(components, like)

    def draw(self, component: int, n: int, generator: torch.Generator | None) -> Tensor:
        """Return `n` rows (n, d) from N(0, Σ[`component`]). Sampling calls it for each component."""
        return draw_standard_normal(n, self.factors[component], generator) @ self.factors[component].T

    def scaled(self, factors: Tensor) -> Scatter:
        """Return each matrix times its entry of `factors` (..., K). Conditioning and reseeding call it."""
        return self.fitted(self.own_moments() * factors[..., None, None], torch.zeros_like(self.variances()))

    def marginal(self, indices: list[int]) -> Scatter:
        """Return the submatrices of the coordinates `indices`. Marginalising and conditioning call it."""
        return Full(self.dense()[..., indices, :][..., indices])

    def regression(self, seen: list[int], rest: list[int]) -> tuple[Tensor, Tensor]:
        """Regress the coordinates `rest` on the observed coordinates `seen`, for `given` and joint models.

        Returns:
            The coefficients Σ[rest, seen] Σ[seen, seen]⁻¹, and the dense Schur complement.
        """
        rows, whiteners = self.dense()[..., rest, :], self.marginal(seen).whiteners
        explained = rows[..., seen] @ whiteners.mT
        return explained @ whiteners, rows[..., rest] - explained @ explained.mT

    def given(self, seen: list[int], rest: list[int], offsets: Tensor) -> tuple[Tensor, Scatter]:
        """Condition on the observed coordinates `seen`, for `MixtureModel.condition`.

        Returns:
            The conditional mean offsets of the coordinates `rest`, given the observed `offsets`
            (..., K, len(seen), n) from the means, and the conditional scatter.
        """
        slopes, conditional_scatter = self.regression(seen, rest)
        return slopes @ offsets, Full(conditional_scatter)

    # Moments

    def moments(self, a: Tensor, b: Tensor) -> Tensor:
        """Return the moments of a bᵀ, for `a` and `b` (..., K, d, n). The E-step calls it on its rows."""
        return a @ b.mT

    def own_moments(self) -> Tensor:
        """Return the moments of Σ. Gradients, shrinkage and online EM call it."""
        return self.dense()

    def diagonal_moments(self, entries: Tensor) -> Tensor:
        """Return the moments of diag(`entries`), for `entries` (..., K, d). Fits call it to add the floor."""
        return torch.diag_embed(entries)

    def trace(self, moments: Tensor) -> Tensor:
        """Return tr Σ⁻¹S, (..., K), from the `moments` of S. Initialisation and shrinkage call it."""
        return (self.precisions * moments).sum((-2, -1))

    def pooled(self, amounts: Tensor) -> Tensor:
        """Return `amounts` (..., K), summed over components with a common matrix. Fits call it on masses."""
        return amounts

    def typical(self, shares: Tensor, sizes: Tensor, floor: Tensor) -> Tensor:
        """Return the moments of the shrinkage target of each Σ − diag(`floor`), in each step of a fit.

        The target is the mean of (Σ − diag(`floor`)) / `sizes` under the weights `shares` (..., K), times the
        matrix's own entry of the relative scales `sizes` (..., K).
        """
        shapes = (self.own_moments() - self.diagonal_moments(floor)) * (shares / sizes)[..., None, None]
        return shapes.sum(-3, keepdim=True) * sizes[..., None, None]

    def uncorrelated(self, moments: Tensor) -> Tensor:
        """Return the moments of the diagonal of S, from the `moments` of S. Shrinkage calls it."""
        return self.diagonal_moments(get_diagonal(moments))

    def limit_moments(self, moments: Tensor) -> Tensor:
        """Return the `moments` of S, reduced where S exceeds about `MAX_TARGET_RATIO` Σ. Shrinkage calls it.

        The default scales all of S. An override reduces only the directions in excess.
        """
        max_trace = MAX_TARGET_RATIO * self.variances().shape[-1]
        return moments * (max_trace / self.trace(moments).clamp(min=max_trace))[..., None, None]

    def compute_shrinkage_target(
        self, shares: Tensor, sizes: Tensor, floor: Tensor, diagonal_shrinkage: Tensor, is_limited: bool
    ) -> Tensor:
        """Return `typical`, blended with its diagonal by the fraction `diagonal_shrinkage`.

        If `is_limited`, it is then passed through `limit_moments`.
        """
        target = self.typical(shares, sizes, floor)
        target = target.lerp(self.uncorrelated(target), diagonal_shrinkage)
        return self.limit_moments(target) if is_limited else target

    def gradients(self, misfit: Tensor) -> tuple[Tensor, ...]:
        """Return the gradient of Σ log p(x) in each of `tensors()`, in each backward pass.

        `misfit` holds the moments of S − (Σ r) Σ, for the E-step's second moment S and responsibilities r.
        """
        _, compute_vjp = torch.func.vjp(lambda *t: self.with_tensors(t).dense(), *self.tensors())  # type: ignore[misc]
        return compute_vjp(self.precisions @ misfit @ self.precisions / 2)


@dataclass(frozen=True)
class Full(Scatter):
    """An unconstrained matrix for each component: Σ = RᵀR + diag(floor), with R = `scatter_root`."""

    name = "full"
    matrices: Tensor

    @classmethod
    def blank(cls, deviations: Tensor, rank: int | None) -> RawParameters:
        return {"scatter_root": torch.diag_embed(deviations)}

    @classmethod
    def from_raw(cls, raw: RawParameters, floor: Tensor) -> Self:
        return cls(raw["scatter_root"].mT @ raw["scatter_root"] + torch.diag_embed(floor))

    def raw(self, floor: Tensor) -> RawParameters:
        return {
            "scatter_root": compute_nearest_psd_root(
                self.matrices - torch.diag_embed(floor), self.variances() + floor
            )
        }

    def dense(self) -> Tensor:
        return self.matrices

    def fitted(self, moments: Tensor, floor: Tensor) -> Self:
        return type(self)(moments)

    @classmethod
    def relative(cls, raw: RawParameters, gradients: RawParameters) -> RawParameters:
        """Return the step as a matrix that multiplies the root from the left."""
        return {"scatter_root": gradients["scatter_root"] @ raw["scatter_root"].mT / 2}

    def direction(
        self, raw: RawParameters, relative: RawParameters, boost: Tensor
    ) -> tuple[RawParameters, Tensor]:
        step = (relative["scatter_root"] + relative["scatter_root"].mT) / 2
        get_diagonal(step).add_((boost * get_diagonal(step).mean(-1))[..., None])
        schatten_4_norm = torch.linalg.matrix_norm(step @ step).sqrt()  # bounds the spectral norm
        return {"scatter_root": step @ raw["scatter_root"]}, schatten_4_norm / MAX_ROOT_STEP

    @classmethod
    def n_parameters(cls, count: int, dim: int, rank: int | None) -> int:
        return count * dim * (dim + 1) // 2

    def limit_moments(self, moments: Tensor) -> Tensor:
        """Map each eigenvalue t of Σ⁻¹S to t (1 − (t/(t + c))⁴) < 4c, if the largest is far too large.

        This rational function needs no eigendecomposition, which is slow and synchronises.
        """
        whitened = self.whiteners @ moments @ self.whiteners.mT
        # Half a step of power iteration from each axis bounds the largest eigenvalue from below.
        largest = (whitened.square().sum(-1) / get_diagonal(whitened).clamp(min=1)).amax(-1)
        blend = (largest / _FULL_LIMIT_ONSET - 1).clamp(0, 1)[..., None, None]  # keeps the limit continuous
        matrices = self.matrices.expand_as(moments)
        if not can_read_without_sync(blend):
            return moments - blend * _compute_excess(moments, matrices)
        if not (is_limited := blend[..., 0, 0] > 0).any():
            return moments
        excess = blend[is_limited] * _compute_excess(moments[is_limited], matrices[is_limited])
        return moments.index_put((is_limited,), -excess, accumulate=True)

    def gradients(self, misfit: Tensor) -> tuple[Tensor, ...]:
        return (self.precisions @ misfit @ self.precisions / 2,)


def _compute_excess(moments: Tensor, matrices: Tensor) -> Tensor:
    """Return S ((S + cΣ)⁻¹ S)⁴ for S = `moments`, Σ = `matrices` and c = `MAX_TARGET_RATIO` / 4."""
    whiteners = invert_lower_triangular(compute_cholesky(moments.add(matrices, alpha=MAX_TARGET_RATIO / 4)))
    root = whiteners @ moments
    ratios = root @ whiteners.mT
    return root.mT @ (ratios @ ratios @ ratios) @ root


def draw_standard_normal(n: int, like: Tensor, generator: torch.Generator | None) -> Tensor:
    """Return (n, like.shape[-1]) standard normal values, with the dtype and device of `like`."""
    return torch.randn(n, like.shape[-1], dtype=like.dtype, device=like.device, generator=generator)
