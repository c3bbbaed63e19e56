"""Gives each image a kernel, or the reason why it has none."""

from collections.abc import Sequence
from enum import Enum
from typing import NamedTuple

import torch
from torch import Tensor

from stm.numerics.linalg import use_full_precision
from stm.operators import Blur, Identity
from stm.operators.blur import Boundary
from stm.priors.patch_prior import PatchPrior
from stm.restoration.measurement import Measurement, Sigma
from stm.restoration.model_cache import assume_models_unchanged
from stm.restoration.progress import consume_progress, track_progress
from stm.restoration.restorer import Restorer
from stm.restoration.solvers.blind.alternation import estimate_free_form_kernel
from stm.restoration.solvers.blind.crops import has_edges_in_two_directions, select_crops
from stm.restoration.solvers.blind.kernel_steps import resize_kernel
from stm.restoration.solvers.blind.patch_refinement import refine_with_patch_prior
from stm.restoration.solvers.blind.pyramid import Level
from stm.restoration.solvers.blind.shapes import KernelShape
from stm.restoration.solvers.blind.verification import (
    find_defocus,
    find_shake,
    is_point_like,
    score_against_defocus,
)
from stm.restoration.solvers.epll import PatchRestorer

MAX_KERNEL_SIDE = 51
MIN_IMAGE_SIDE = 48  # A smaller image has too few edges to tell blur from content.
_MIN_IMAGE_TO_KERNEL_RATIO = 3
_ESTIMATION_TIME_FRACTION, _SEARCH_TIME_FRACTION = 0.7, 0.8  # Of deblurring, and of the estimation.


class Verdict(Enum):
    """The outcome of an estimate. Each value completes a sentence about the image."""

    BLURRED = "is blurred, and its kernel was estimated"
    SHARP = "is sharp, so it is not deblurred"
    UNEXPLAINED = "is not deblurred: no single kernel explains it better than no blur"
    TOO_SMALL = f"is not deblurred: estimating a kernel needs at least {MIN_IMAGE_SIDE} pixels a side"


class KernelEstimate(NamedTuple):
    """A kernel without zero margins, which is [[1]] unless the verdict is `BLURRED`."""

    kernel: Tensor
    verdict: Verdict


def measure_without_kernel(
    y: Tensor, restorer: Restorer, boundary: Boundary, sigmas: Sequence[Sigma], ignored: Tensor | None = None
) -> tuple[list[KernelEstimate], list[Measurement]]:
    """Return each image's kernel, and its measurement for `restorer`, which is exact if it has no kernel.

    `sigmas` has an item for each image, and `ignored` marks the pixels to leave out of a noise estimate.
    """
    with consume_progress(_ESTIMATION_TIME_FRACTION):
        estimates = estimate_kernels(y, restorer)
    masks = [None] * len(y) if ignored is None else ignored.to(y.device).split(1)
    return estimates, [
        restorer.measure(image, Blur(kernel, boundary), sigma, mask)
        if verdict is Verdict.BLURRED
        else restorer.measure(image, Identity(), 0.0)
        for image, (kernel, verdict), sigma, mask in zip(y.split(1), estimates, sigmas, masks, strict=True)
    ]


@torch.no_grad()
def estimate_kernels(y: Tensor, restorer: Restorer) -> list[KernelEstimate]:
    """Estimate the kernel of each image, on the device of `restorer`, with its prior if that is grey."""
    if y.ndim != 4:
        raise ValueError(
            f"a kernel can be estimated only for images (B, C, H, W), got shape {tuple(y.shape)}: "
            "pass the volume's PSF as the kernel"
        )
    device, prior = restorer.like(y).device, restorer.prior
    is_usable = isinstance(prior, PatchPrior) and (prior.channels, prior.ndim) == (1, 2)
    patch_restorer = PatchRestorer(prior if is_usable else None)
    dtype, estimates = torch.promote_types(y.dtype, torch.float32), []
    with assume_models_unchanged(), use_full_precision(device):
        for image in track_progress(y):
            result = _estimate_kernel(image, patch_restorer, device)
            if isinstance(result, Verdict):
                estimates.append(KernelEstimate(y.new_ones(1, 1, dtype=dtype), result))
            else:
                estimates.append(
                    KernelEstimate(_trim_zero_margins(result).to(y.device, dtype), Verdict.BLURRED)
                )
    return estimates


def _estimate_kernel(image: Tensor, restorer: PatchRestorer, device: torch.device) -> Tensor | Verdict:
    """Return the kernel of `image` (C, H, W), or the reason why it has none."""
    if min(image.shape[1:]) < MIN_IMAGE_SIDE:
        return Verdict.TOO_SMALL
    if (crops := select_crops(image, device)) is None:
        return Verdict.SHARP
    if not has_edges_in_two_directions(crops.pixels):
        return Verdict.UNEXPLAINED
    max_side = min(MAX_KERNEL_SIDE, min(image.shape[1:]) // _MIN_IMAGE_TO_KERNEL_RATIO)
    with consume_progress(_SEARCH_TIME_FRACTION):
        estimate, has_point_optimum = estimate_free_form_kernel(crops, max_side)
    level = Level.from_crops(crops, 1, max_side)
    defocus, shake = find_defocus(crops, level), find_shake(crops, estimate)
    if (
        defocus
        and defocus.is_uniform
        and (shake is None or defocus.evidence > score_against_defocus(level, shake))
    ):
        return defocus.kernel
    if shake is not None:
        return resize_kernel(refine_with_patch_prior(level, shake, restorer), len(shake), 1)  # centred
    is_sharp = defocus is None and (has_point_optimum or is_point_like(KernelShape.from_kernel(estimate)))
    return Verdict.SHARP if is_sharp else Verdict.UNEXPLAINED


def _trim_zero_margins(kernel: Tensor) -> Tensor:
    """Remove zero rows and columns in pairs, so that the centre stays."""
    centre = len(kernel) // 2
    height, width = (kernel.cpu().nonzero() - centre).abs().amax(0).tolist()
    return kernel[centre - height : centre + height + 1, centre - width : centre + width + 1].contiguous()
