"""Denoising of white noise by standard operators alone, for `torch.export` and ONNX.

A graph cannot branch on values, so it detects neither missing pixels nor mosaics. ONNX has no
eigendecomposition, so the factorised priors are constants of the graph.
"""

from typing import Any

import torch
from torch import Tensor

from stm.mixtures.modules import MixtureModel
from stm.numerics.linalg import promote_to_float32, use_full_precision
from stm.numerics.tracing import call_outside_tracing, copy_with_real_tensors
from stm.priors.patch_prior import PatchPrior
from stm.restoration.channels import ImageFlags, compute_flag_rows
from stm.restoration.checks import check_images
from stm.restoration.denoisers.adapter import ImageDenoiser, check_prior_compatible
from stm.restoration.solvers.epll import PatchRestorer


def has_standard_graph(restorer: PatchRestorer, y: Tensor, sigma: Any) -> bool:
    """Return whether `denoise_by_standard_operators` supports these arguments."""
    is_white = isinstance(sigma, int | float) or (
        isinstance(sigma, Tensor) and (sigma.numel() == 1 or sigma.shape[0] == sigma.numel() == y.shape[0])
    )
    has_mixture = restorer.prior is None or isinstance(restorer.prior.model, MixtureModel)
    is_static = all(isinstance(size, int) for size in y.shape)
    return is_white and has_mixture and is_static and y.ndim == 4 and restorer.quality == "default"


def denoise_by_standard_operators(restorer: PatchRestorer, y: Tensor, sigma: Any) -> Tensor:
    check_images(y)
    check_prior_compatible(restorer.prior, y)
    x = promote_to_float32(y)
    sigmas = (sigma.to(x).reshape(-1) if isinstance(sigma, Tensor) else x.new_full((1,), sigma)).expand(
        x.shape[0]
    )

    def denoise(name: str) -> Tensor:
        with use_full_precision(x.device):
            return _build_denoiser(restorer, restorer.prior or restorer.bundled(name), x).denoise(x, sigmas)

    result = denoise("grey")
    if restorer.prior is None and x.shape[1] == 3:
        flags: Any = ImageFlags._make(compute_flag_rows(x)[..., None, None, None].unbind(1))
        result = denoise("colour").where(flags.has_distinct_channels & flags.has_shared_structure, result)
    return result.where(sigmas.view(-1, 1, 1, 1) > 0, x).to(y.dtype)


def _build_denoiser(restorer: PatchRestorer, prior: PatchPrior, x: Tensor) -> ImageDenoiser:
    dtype, device, channel_count = x.dtype, x.device, x.shape[1]

    def factorise_prior() -> Any:
        real_prior = copy_with_real_tensors(prior)
        if not real_prior.model.is_fitted:
            raise ValueError("the prior is not fitted yet: call stm.fit first")
        like = torch.empty((), dtype=dtype, device=device)
        return restorer.get_prior_denoiser(real_prior, like, is_standalone=True, best_quality=False)

    return ImageDenoiser(
        call_outside_tracing(factorise_prior),
        prior.channels,
        prior.ndim,
        prior.size,
        prior.contrast,
        data_range=restorer.data_range or prior.data_range,
        has_equal_channels=channel_count == 1 and prior.channels == 3,
        shift_period=None,
    )
