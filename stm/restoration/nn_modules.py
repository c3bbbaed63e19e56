"""Restoration as nn.Modules. They follow deepinv's conventions without importing it."""

import difflib
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor, nn

from stm import storage
from stm.numerics.linalg import promote_to_float32
from stm.numerics.patch_grids import PatchGrid
from stm.numerics.tracing import is_exporting_eagerly, is_vmapped, mark_constant_result
from stm.operators import as_operator
from stm.priors.patch_prior import PatchPrior
from stm.restoration.checks import check_images
from stm.restoration.measurement import Sigma
from stm.restoration.opaque_calls import call_opaque
from stm.restoration.physics import convert_channel_sigmas, convert_physics
from stm.restoration.restorer import Quality
from stm.restoration.solvers.epll import PatchRestorer
from stm.restoration.standard_graph import denoise_by_standard_operators, has_standard_graph

_OPTION_NAMES = "sigma", "return_std", "prior", "quality", "data_range", "method"
_PHYSICS_PARAMETER_NAMES = "filter", "kernel", "mask"
_MIN_NAME_SIMILARITY = 0.8  # one wrong letter in five


class _PriorModule(nn.Module):
    """Holds `prior`, or frozen copies of the bundled priors, which `requires_grad_()` makes trainable."""

    def __init__(self, prior: PatchPrior | None) -> None:
        super().__init__()
        PatchRestorer(prior)  # checks its type
        self.prior = prior or storage.bundled("grey").requires_grad_(False)
        self.colour_prior = None if prior else storage.bundled("colour").requires_grad_(False)


def _build_restorer(
    prior: PatchPrior, colour_prior: PatchPrior | None, quality: Quality, data_range: float | None
) -> PatchRestorer:
    if colour_prior is None:
        return PatchRestorer(prior, quality, data_range, trainable=True)
    bundled = {"grey": prior, "colour": colour_prior}.__getitem__
    return PatchRestorer(None, quality, data_range, trainable=True, bundled=bundled)


class _RestorerModule(_PriorModule):
    def __init__(
        self, prior: PatchPrior | None = None, quality: Quality = "default", data_range: float | None = None
    ) -> None:
        super().__init__(prior)
        self.quality, self.data_range = quality, data_range
        _build_restorer(*self._get_options())  # checks them

    def _get_options(self) -> tuple[PatchPrior, PatchPrior | None, Quality, float | None]:
        return self.prior, self.colour_prior, self.quality, self.data_range


class Denoiser(_RestorerModule):
    """`stm.denoise` as a module, differentiable in the image, in σ and in the prior.

    Args:
        prior: A `PatchPrior`. By default, frozen bundled priors; `requires_grad_()` unfreezes them.
        quality: "default", or "best", which takes up to ten times as long.
        data_range: The distance from black to white. By default it follows from each image's contrast.

    >>> Denoiser()(torch.rand(2, 1, 16, 16), torch.tensor([0.05, 0.1])).shape
    torch.Size([2, 1, 16, 16])
    """

    def forward(
        self, x: Tensor, sigma: Sigma = None, *, return_std: bool = False, **keywords: Any
    ) -> Tensor | tuple[Tensor, Tensor]:
        """Denoise x (B, C, ...). `sigma` and `return_std` are as in `stm.denoise`.

        `sigma` may also be (C,) or (B, C), for each channel. Other keywords, which deepinv passes to every
        denoiser, are ignored unless they resemble an option.
        """
        _check_ignored_keywords(tuple(keywords), _OPTION_NAMES)
        options = self._get_options()
        if is_exporting_eagerly() and not return_std:
            restorer = _build_restorer(*options)
            if has_standard_graph(restorer, x, sigma):
                return denoise_by_standard_operators(restorer, x, sigma)
        if _needs_opaque_call():
            arguments = x, _convert_to_input(sigma), return_std, *options
            outputs: Sequence[Tensor] = call_opaque(_denoise, arguments, 2 if return_std else 1)
        else:
            outputs = _denoise(x, sigma, return_std, *options)
        return (outputs[0], outputs[1].detach()) if return_std else outputs[0]

    @staticmethod
    def _handle_sigma(
        sigma: Any, batch_size: int = 1, ndim: int = 1, device: Any = None, dtype: Any = None, **_: Any
    ) -> Tensor:
        """Return `sigma` with `ndim` axes, batch first. deepinv's wrappers call this on their denoiser."""
        values = torch.as_tensor(sigma, dtype=dtype, device=device)
        if values.ndim == 1 and len(values) != batch_size:  # one for each channel
            values = values[None]
        return values[(..., *[None] * (ndim - values.ndim))]


class EPLL(_RestorerModule):
    """`stm.restore` as a module, differentiable in the measurement, in σ and in the prior.

    Args:
        prior: A `PatchPrior`. By default, frozen bundled priors; `requires_grad_()` unfreezes them.
        quality: "default", or "best", which takes up to ten times as long.
        data_range: The distance from black to white. By default it follows from each image's contrast.

    >>> from stm.operators import Downsample
    >>> EPLL()(torch.rand(1, 1, 8, 8), Downsample(2), 0.01).shape
    torch.Size([1, 1, 16, 16])
    """

    def forward(self, y: Any, physics: Any, sigma: Sigma = None, **keywords: Any) -> Tensor:
        """Restore y. If `sigma` is None, use `physics.noise_model`, or estimate the noise without one.

        For deepinv's stacked physics, y lists their measurements. Other keywords are as in `Denoiser`.
        """
        _check_ignored_keywords(tuple(keywords), _OPTION_NAMES + _PHYSICS_PARAMETER_NAMES)
        if _needs_opaque_call():
            arguments = y, physics, _convert_to_input(sigma), *self._get_options()
            return call_opaque(_restore, arguments, 1, _infer_restored_shape)[0]
        return _restore(y, physics, sigma, *self._get_options())[0]


@mark_constant_result
def _check_ignored_keywords(names: tuple[str, ...], reserved_names: tuple[str, ...]) -> None:
    """Raise a TypeError if one of `names` resembles a reserved one, since its caller expects an effect."""
    for name in names:
        if matches := difflib.get_close_matches(name, reserved_names, 1, _MIN_NAME_SIMILARITY):
            raise TypeError(f"unexpected keyword {name!r}, which would not set {matches[0]!r}")


def _needs_opaque_call() -> bool:
    if is_exporting_eagerly() and torch.onnx.is_in_onnx_export():
        raise ValueError(
            "ONNX export needs a Denoiser with a mixture prior and quality='default', 2-D images of a "
            "fixed shape, and one sigma for each image"
        )
    return torch.compiler.is_compiling() or is_vmapped()


def _convert_to_input(sigma: Sigma) -> Sigma:
    """Return a number as a tensor, so that a graph serves all of its values."""
    if isinstance(sigma, float | int):
        return torch.ones((), dtype=torch.float64, device="cpu") * sigma
    return sigma


def _denoise(x: Tensor, sigma: Sigma, return_std: bool, *options: Any) -> Sequence[Tensor]:
    result = _build_restorer(*options).denoise(x, convert_channel_sigmas(sigma, x), return_std)
    return result if isinstance(result, tuple) else [result]


def _restore(y: Any, physics: Any, sigma: Sigma, *options: Any) -> Sequence[Tensor]:
    return [_build_restorer(*options)(*convert_physics(y, physics, sigma))]


def _infer_restored_shape(y: Any, physics: Any, *_: Any) -> torch.Size:
    operator = as_operator(physics)
    return operator.crop(operator.A_adjoint(y)).shape


class PatchLoss(_PriorModule):
    """A regulariser for images in [0, 1]: their patches' mean negative log-likelihood per dimension.

    Args:
        prior: A `PatchPrior`. By default, frozen bundled priors; `requires_grad_()` unfreezes them.
        stride: The distance between patches.

    >>> PatchLoss()(torch.rand(2, 1, 16, 16)).shape
    torch.Size([])
    """

    def __init__(self, prior: PatchPrior | None = None, stride: int = 3) -> None:
        super().__init__(prior)
        self.stride = stride

    def forward(self, x: Tensor) -> Tensor:
        """Return the scalar loss of x (B, C, ...), differentiable in x."""
        check_images(x)
        prior = self.colour_prior if self.colour_prior and x.shape[1] == 3 else self.prior
        if prior.channels not in (1, x.shape[1]) or prior.ndim != x.ndim - 2 or min(x.shape[2:]) < prior.size:
            raise ValueError(
                f"x of shape {tuple(x.shape)} does not fit the patches of a prior with {prior.extra_repr()}"
            )
        x = promote_to_float32(x.reshape(-1, prior.channels, *x.shape[2:]))
        rows = prior.encode(PatchGrid(x.shape, prior.size, self.stride).extract_patches(x))
        return -prior.model.log_prob(rows).mean() / prior.model.dim
