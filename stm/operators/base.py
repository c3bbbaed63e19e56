"""The `Operator` interface, identity, masks, composition, and the adapter for other libraries."""

from abc import ABC, abstractmethod
from copy import copy
from dataclasses import dataclass
from typing import Any

import torch
from numpy.typing import ArrayLike
from torch import Tensor

from stm.numerics.linalg import is_traced
from stm.numerics.transfers import cast_like, copy_to_device
from stm.operators.cg import compute_inner_products, solve_conjugate_gradients
from stm.operators.grid import (
    Margins,
    compute_differences,
    compute_differences_adjoint,
    get_spatial_axes,
    trim_margins,
)
from stm.operators.holes import fill_holes_thin_plate

POWER_ITERATION_COUNT = 30
INITIAL_ESTIMATE_SMOOTHNESS = 3e-3  # λ in `Operator.guess`.
_IMPULSE_THRESHOLD = 1.998  # Selects 0.2% of a probe's pixels, so that their responses rarely overlap.
MAX_NEGATIVE_RESPONSE = 0.01  # Relative to the peak; allows for the rounding errors of FFTs.
_MIN_FLAT_RESPONSE_RATIO = 0.99  # Minimum over maximum of the response to a constant image.


class Operator(ABC):
    """A linear map A. Subclasses define `A` and `A_adjoint`, and override the rest for speed.

    Attributes:
        keeps_pixels: Whether each observed entry of Ax equals the same pixel of x.
        keeps_sharpness: Whether Ax is as sharp as a photograph, so that texture can be mistaken for noise.
        keeps_places: Whether A preserves geometry: Ax is an image of the same scene as x, at any resolution.
        scale: The sample spacing of Ax, in pixels of x.
        centred: Whether each sample of Ax is at the centre of its `scale` pixels of x.
        portable: Whether A accepts tensors on any device.
    """

    keeps_pixels = False
    keeps_sharpness = False
    keeps_places = False
    scale = 1
    centred = True
    portable = False

    @abstractmethod
    def A(self, x: Tensor) -> Tensor:
        """Return the noiseless measurement Ax."""

    @abstractmethod
    def A_adjoint(self, y: Tensor) -> Tensor:
        """Return Aᵀy."""

    @torch.no_grad()
    def observed(self, y: Tensor) -> Tensor | None:
        """Return the mask of the entries of the measurement `y` that depend on x, or None if all do."""
        is_observed = self.A(create_probe(self.A_adjoint(create_probe(y)))) != 0
        return None if is_observed.all() else is_observed

    def simplified(self, y: Tensor) -> Operator:
        """Return an equivalent operator for measurements like `y`, of a more specific type if possible."""
        return self

    @torch.no_grad()
    def spreads_light(self, y: Tensor) -> bool:
        """Return whether A is non-negative and maps a constant image to a constant measurement like `y`."""
        x = create_probe(self.A_adjoint(y))
        impulse_response, flat_response = self.A((x > _IMPULSE_THRESHOLD).to(x)), self.A(torch.ones_like(x))
        flat_response = flat_response[flat_response != 0]
        is_non_negative = impulse_response.min() >= -MAX_NEGATIVE_RESPONSE * impulse_response.max()
        return bool(is_non_negative & (flat_response.min() > _MIN_FLAT_RESPONSE_RATIO * flat_response.max()))

    def normal(self, x: Tensor) -> Tensor:
        """Return AᵀAx."""
        return self.A_adjoint(self.A(x))

    def solve(self, y: Tensor, z: Tensor, rho: Tensor) -> Tensor:
        """Return argmin ‖Ax − y‖² + ρ‖x − z‖², with one `rho` > 0 per image, shaped (B, 1, 1, 1[, 1])."""
        right_hand_side = self.A_adjoint(y - self.A(z))
        return z + solve_conjugate_gradients(lambda step: self.normal(step) + rho * step, right_hand_side)

    def guess(self, y: Tensor) -> Tensor:
        """Return an initial estimate of x, by default argmin ‖Ax − y‖² + λ‖A‖²‖∇x‖² for a small λ."""
        back_projection = self.A_adjoint(y)
        gain = self._estimate_squared_norms(back_projection).clamp_min(
            torch.finfo(back_projection.dtype).tiny
        )
        return solve_conjugate_gradients(
            lambda x: (
                self.normal(x) / gain
                + INITIAL_ESTIMATE_SMOOTHNESS * compute_differences_adjoint(compute_differences(x))
            ),
            back_projection / gain,
        )

    def crop(self, x: Tensor) -> Tensor:
        """Return the part of `x` that is aligned with the measurement."""
        return trim_margins(x, self.margins([(0, 0)] * len(get_spatial_axes(x))))

    def margins(self, of_y: Margins) -> Margins:
        """Return the margins to trim from x to align it with y trimmed by the margins `of_y`."""
        return of_y

    def norm(self, x_like: Tensor) -> float:
        """Return the largest singular value ‖A‖ for inputs like `x_like`. Power iteration underestimates."""
        return float(self._estimate_squared_norms(x_like).max().sqrt())

    def compute_norm(self, x_like: Tensor) -> Tensor | float:
        """Return `norm`, as a scalar on the device of `x_like` if a float would need a synchronisation."""
        return self.norm(x_like)

    def typical_gain(self) -> float:
        """Return the approximate ‖Ax‖/‖x‖ for a large white-noise image x, or 1 if it is unknown."""
        return 1.0

    @torch.no_grad()
    def _estimate_squared_norms(self, x_like: Tensor) -> Tensor:
        # The mean of `start` is near the top eigenvector of a low-pass operator; its noise covers the rest.
        start = torch.rand(x_like.shape[1:], generator=torch.Generator().manual_seed(0), device="cpu")
        product = cast_like(start, x_like).expand_as(x_like)
        for _ in range(POWER_ITERATION_COUNT):
            peak = product.abs().amax(tuple(range(1, product.ndim)), keepdim=True)
            x = product / peak.clamp_min(torch.finfo(product.dtype).tiny)
            product = self.normal(x)
        return compute_inner_products(x, product) / compute_inner_products(x, x).clamp_min(1)

    def __matmul__(self, inner: Any) -> Operator:
        return Composition(self, as_operator(inner))

    def __rmatmul__(self, outer: Any) -> Operator:
        return Composition(as_operator(outer), self)


def create_probe(like: Tensor) -> Tensor:
    """Return seeded uniform values in [1, 2), almost surely orthogonal to no non-zero row of an operator."""
    return 1 + cast_like(
        torch.rand(like.shape, generator=torch.Generator().manual_seed(0), device="cpu"), like
    )


@dataclass(frozen=True)
class Identity(Operator):
    """Ax = x, the operator of denoising."""

    keeps_pixels = keeps_sharpness = keeps_places = portable = True

    def observed(self, y: Tensor) -> None:
        return None

    def A(self, x: Tensor) -> Tensor:
        return x

    def A_adjoint(self, y: Tensor) -> Tensor:
        return y

    def solve(self, y: Tensor, z: Tensor, rho: Tensor) -> Tensor:
        return z + (y - z) / (1 + rho)

    def guess(self, y: Tensor) -> Tensor:
        return y

    def norm(self, x_like: Tensor) -> float:
        return 1.0


class Mask(Operator):
    """Keeps the observed pixels and zeroes the others, including NaN values.

    Args:
        mask: 1 or True where observed, 0 elsewhere; it broadcasts to the image.
    """

    keeps_pixels = keeps_sharpness = keeps_places = portable = True

    def __init__(self, mask: Tensor | ArrayLike) -> None:
        mask = torch.as_tensor(mask)
        if mask.dtype != torch.bool and not is_traced() and not ((mask == 0) | (mask == 1)).all():
            invalid_value = mask[(mask != 0) & (mask != 1)][0].item()
            raise ValueError(f"mask must hold only 1 (observed) and 0 (missing), got {invalid_value}")
        self.mask = mask.bool()

    def observed(self, x: Tensor) -> Tensor:
        """Return the mask as a boolean view with the shape and device of `x`."""
        sizes = zip(reversed(self.mask.shape), reversed(x.shape), strict=False)
        if self.mask.ndim > x.ndim or any(m not in (1, n) for m, n in sizes):
            raise ValueError(f"mask {tuple(self.mask.shape)} does not fit the image {tuple(x.shape)}")
        return copy_to_device(self.mask, x.device).expand_as(x)

    def simplified(self, y: Tensor) -> Operator:
        local_mask = self
        if self.mask.device != y.device:  # Copy the mask once, not on each call.
            local_mask = copy(self)
            local_mask.mask = copy_to_device(self.mask, y.device)
        return Identity() if local_mask.observed(y).all() else local_mask

    def A(self, x: Tensor) -> Tensor:
        return torch.where(self.observed(x), x, 0)

    def A_adjoint(self, y: Tensor) -> Tensor:
        return self.A(y)

    def solve(self, y: Tensor, z: Tensor, rho: Tensor) -> Tensor:
        return z + self.A(y - z) / (1 + rho)

    def guess(self, y: Tensor) -> Tensor:
        """Return `y` with its holes filled by thin-plate interpolation."""
        return fill_holes_thin_plate(y, self.observed(y))

    def norm(self, x_like: Tensor) -> float:
        return float(self.mask.any())

    def compute_norm(self, x_like: Tensor) -> Tensor | float:
        return self.norm(x_like) if self.mask.is_cpu else cast_like(self.mask.any(), x_like)

    def typical_gain(self) -> float:
        return float(self.mask.float().mean().sqrt())


@dataclass(frozen=True)
class Composition(Operator):
    """`outer @ inner`, which applies `inner` first."""

    outer: Operator
    inner: Operator

    def __post_init__(self) -> None:
        for attribute in ("keeps_pixels", "keeps_sharpness", "keeps_places", "centred", "portable"):
            object.__setattr__(
                self, attribute, getattr(self.outer, attribute) and getattr(self.inner, attribute)
            )
        object.__setattr__(self, "scale", self.outer.scale * self.inner.scale)

    def simplified(self, y: Tensor) -> Operator:
        outer = self.outer.simplified(y)
        inner = self.inner.simplified(outer.A_adjoint(y.detach()))
        if outer.keeps_pixels and inner.keeps_pixels:
            return Mask(outer.A(inner.A(torch.ones_like(y)))).simplified(y)
        return inner if outer == Identity() else outer if inner == Identity() else Composition(outer, inner)

    def A(self, x: Tensor) -> Tensor:
        return self.outer.A(self.inner.A(x))

    def A_adjoint(self, y: Tensor) -> Tensor:
        return self.inner.A_adjoint(self.outer.A_adjoint(y))

    def guess(self, y: Tensor) -> Tensor:
        return self.inner.guess(self.outer.guess(y))

    def margins(self, of_y: Margins) -> Margins:
        return self.inner.margins(self.outer.margins(of_y))

    def typical_gain(self) -> float:
        return self.outer.typical_gain() * self.inner.typical_gain()


@dataclass(frozen=True)
class ExternalOperator(Operator):
    """Adapts another library's operator. `physics` itself is not called, since in deepinv that adds noise."""

    physics: Any

    def A(self, x: Tensor) -> Tensor:
        return self.physics.A(x)

    def A_adjoint(self, y: Tensor) -> Tensor:
        return self.physics.A_adjoint(y)

    def simplified(self, y: Tensor) -> Operator:
        x = create_probe(y)
        if y.ndim not in (4, 5) or self.A_adjoint(x).shape != y.shape:
            return self
        response = self.A(x)
        is_unchanged = response == x
        if response.requires_grad or not (is_unchanged | (response == 0)).all():
            return self
        return Mask(is_unchanged).simplified(y)


def as_operator(candidate: Any) -> Operator:
    """Return `candidate` as an `Operator`.

    Args:
        candidate: Any object with the linear methods `A` and `A_adjoint`.
    """
    if isinstance(candidate, Operator):
        return candidate
    if not all(callable(getattr(candidate, name, None)) for name in ("A", "A_adjoint")):
        raise TypeError(f"an operator needs the methods A and A_adjoint, got {type(candidate).__name__}")
    return ExternalOperator(candidate)
