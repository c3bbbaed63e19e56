"""The restoration tasks. Images are float tensors (B, C, H, W) and volumes (B, C, D, H, W), in any units."""

import logging
import warnings
from typing import Any, Literal, TypedDict, Unpack, get_args, overload

import torch
from torch import Tensor

from stm.numerics.limits import MAX_SCALE, check_count
from stm.operators import Blur, Downsample, Identity, Mask
from stm.operators.blur import Boundary
from stm.operators.downsample import SamplingMode
from stm.operators.kernel_geometry import centre_wrapped_kernel
from stm.operators.measured import subtract_background
from stm.operators.named_kernels import parse_kernel
from stm.priors.image_model import ImageModel
from stm.restoration.checks import check_choice, check_flag, check_images, check_sample_count
from stm.restoration.measurement import Sigma
from stm.restoration.noise import Noise
from stm.restoration.noise.equalising import is_sigma_map
from stm.restoration.progress import track_progress
from stm.restoration.restorer import Quality, Restorer
from stm.restoration.solvers.blind.estimation import (
    KernelEstimate,
    Verdict,
    estimate_kernels,
    measure_without_kernel,
)
from stm.restoration.time_lapse import denoise_time_lapse, estimate_time_lapse_std


class Options(TypedDict, total=False):
    """The keyword arguments of every task. See `restore`."""

    prior: ImageModel | None
    method: str
    quality: Quality
    data_range: float | None
    device: torch.device | str | None


def restore(y: Tensor, operator: Any, sigma: Sigma = None, **options: Unpack[Options]) -> Tensor:
    """Estimate x from y = Ax + noise. The result is differentiable in y and σ.

    Args:
        y: The measurement, in any units: mostly float images (B, C, H, W) or volumes (B, C, D, H, W).
        operator: Any object with the linear methods `A` and `A_adjoint`.
        sigma: The noise in y's units: a `Noise`, or a number for the σ of white Gaussian noise, or one of
            either for each image; or a map of σ with at least two axes that broadcasts to y. If None, it is
            `estimate_noise(y, operator)`, and is logged at INFO level.
        **options: The keywords below.

    Keyword Args:
        prior: By default the bundled colour prior for colour images, and else the grey one.
        method: "epll" shrinks patches to their posterior mean. "map" is the published Algorithm 1, and
            "tv" is L2-TV, which needs no prior.
        quality: "best" takes up to ten times as long as "default".
        data_range: The distance from black to white. By default it follows from each image's contrast, and an
            explicit value is clamped to 1.5 times that estimate.
        device: The device that processes the tiles. By default, y's device.
    """
    return Restorer.from_method(**options)(y, operator, sigma)


@overload
def denoise(
    y: Tensor,
    sigma: Sigma = None,
    *,
    return_std: Literal[False] = False,
    temporal: bool = False,
    **options: Unpack[Options],
) -> Tensor: ...
@overload
def denoise(
    y: Tensor,
    sigma: Sigma = None,
    *,
    return_std: Literal[True],
    temporal: bool = False,
    **options: Unpack[Options],
) -> tuple[Tensor, Tensor]: ...
def denoise(
    y: Tensor,
    sigma: Sigma = None,
    *,
    return_std: bool = False,
    temporal: bool = False,
    **options: Unpack[Options],
) -> Tensor | tuple[Tensor, Tensor]:
    """Estimate x from y = x + noise. The result has y's shape and units, and is not clipped.

    Args:
        y: Float images (B, C, H, W) or volumes (B, C, D, H, W), in any units.
        sigma: The noise in y's units: a `Noise`, a number for the σ of white Gaussian noise, or one of either
            for each image; or a map of σ that broadcasts to y. By default it is estimated.
        return_std: Whether to return (x, deviation), with each pixel's posterior standard deviation in y's
            units. It has no gradient, and takes about ten times as long as denoising.
        temporal: Whether the batch axis is time. Each frame is then averaged with up to 15 neighbours
            wherever the scene is still.
        **options: A `prior` to replace the bundled one; a `method`, "epll" (the default), "map" or "tv";
            `quality="best"`; the `data_range` from black to white; a `device` to work on. See `stm.restore`.

    >>> noisy = 0.5 + 0.1 * torch.randn(1, 1, 32, 32)
    >>> bool(denoise(noisy, 0.1).std() < 0.02)
    True
    """
    restorer = Restorer.from_method(**options)
    if not check_flag("temporal", temporal):
        return restorer.denoise(y, sigma, return_std)
    check_images(y)
    check_flag("return_std", return_std)
    measurement = restorer.measure(y, Identity(), sigma)
    x = denoise_time_lapse(restorer, measurement)
    return (x, estimate_time_lapse_std(restorer, measurement)) if return_std else x


def deblur(
    y: Tensor,
    kernel: Any = None,
    sigma: Sigma = None,
    *,
    boundary: Literal["valid", "periodic", "reflect"] = "valid",
    **options: Unpack[Options],
) -> Tensor:
    """Estimate x from y = kernel ∗ x + noise. The result has y's shape and units, and is not clipped.

    Args:
        y: Float images (B, C, H, W) or volumes (B, C, D, H, W), in any units.
        kernel: The blur: a 2-D or 3-D array of any sum, a list with one such tensor for each image, or a name
            such as "gaussian:1.5", "disc:4" or "motion:15,30". An array that is centred on index 0 is
            recentred, and a constant background, such as a camera's offset, is subtracted. By default it is
            `estimate_kernel(y)`, and an image for which that finds no blur is returned unchanged.
        sigma: The noise in y's units: a `Noise`, a number for the σ of white Gaussian noise, or one of either
            for each image; or a map of σ that broadcasts to y. By default it is estimated.
        boundary: With "valid" the scene beyond the frame is estimated too, so real photographs do not ring.
            "periodic" wraps the image, and "reflect" mirrors it.
        **options: A `prior` to replace the bundled one; a `method`, "epll" (the default), "map" or "tv";
            `quality="best"`; the `data_range` from black to white; a `device` to work on. See `stm.restore`.

    >>> deblur(torch.rand(1, 1, 16, 16), "disc:1.5", 0.01).shape
    torch.Size([1, 1, 16, 16])
    """
    check_images(y)
    check_choice("boundary", boundary, get_args(Boundary))
    restorer = Restorer.from_method(**options)
    if kernel is not None and not _is_kernel_list(kernel):
        return restorer(y, Blur(_prepare_kernel(kernel, y), boundary), sigma)
    sigmas = _split_sigma(sigma, y)
    if kernel is None:
        estimates, measurements = measure_without_kernel(y, restorer, boundary, sigmas)
        _report_verdicts(estimates)
    elif len(kernel) == len(y):
        measurements = [
            restorer.measure(image, Blur(_prepare_kernel(item, y), boundary), noise)
            for image, item, noise in zip(y.split(1), kernel, sigmas, strict=True)
        ]
    else:
        raise ValueError(f"kernel must list one kernel for each of {len(y)} images, got {len(kernel)}")
    return torch.cat([restorer.restore(measurement) for measurement in track_progress(measurements)])


def estimate_kernel(y: Tensor, *, device: torch.device | str | None = None) -> Tensor | list[Tensor]:
    """Estimate the camera shake or defocus of a photograph: a 2-D kernel, or a list of them for a batch.

    A kernel spans at most 51 pixels and a third of the image, sums to one, and has no gradient. It is
    `[[1.0]]` if the image is sharp, and also, with a warning, if no single kernel explains the image.

    Args:
        y: Float images (B, C, H, W), in any units. Of a large one, only parts with strong edges are used.
        device: The device that processes those parts. By default, y's device.

    >>> estimate_kernel(torch.ones(1, 3, 64, 64))
    tensor([[1.]])
    """
    check_images(y)
    estimates = estimate_kernels(y, Restorer.from_method(device=device))
    _report_verdicts(estimates)
    return estimates[0].kernel if len(y) == 1 else [estimate.kernel for estimate in estimates]


def _report_verdicts(estimates: list[KernelEstimate]) -> None:
    for index, (_, verdict) in enumerate(estimates):
        message = f"y[{index}] {verdict.value}"
        if verdict in (Verdict.BLURRED, Verdict.SHARP):
            logging.getLogger("stm").info(message)
        else:
            warnings.warn(message, RuntimeWarning, stacklevel=3)


def _is_kernel_list(kernel: Any) -> bool:
    return isinstance(kernel, list | tuple) and all(isinstance(k, Tensor) and k.ndim > 1 for k in kernel)


def _prepare_kernel(kernel: Any, y: Tensor) -> Tensor:
    if isinstance(kernel, str):
        return parse_kernel(kernel, y.ndim - 2)
    return subtract_background(centre_wrapped_kernel(kernel))


def _split_sigma(sigma: Sigma, y: Tensor) -> list[Sigma]:
    """Return the `sigma` argument of each image of y."""
    if len(y) == 1 or sigma is None or isinstance(sigma, Noise | float | int):
        return [sigma] * len(y)
    if isinstance(sigma, Tensor) and is_sigma_map(sigma, y):
        return list(sigma.split(1)) if sigma.ndim == y.ndim and len(sigma) == len(y) else [sigma] * len(y)
    items: list[Sigma] = list(sigma.flatten() if isinstance(sigma, Tensor) else sigma)
    if len(items) not in (1, len(y)):
        raise ValueError(f"sigma must be one value, or one for each of {len(y)} images, got {len(items)}")
    return items * (len(y) // len(items))


def inpaint(y: Tensor, mask: Any, sigma: Sigma = None, **options: Unpack[Options]) -> Tensor:
    """Fill the missing pixels of y and remove its noise. With σ = 0, observed pixels are unchanged.

    Args:
        y: Float images (B, C, H, W) or volumes (B, C, D, H, W), in any units.
        mask: 1 or True where y is observed, in a shape that broadcasts to y's. Other pixels are ignored.
        sigma: The noise in y's units: a `Noise`, a number for the σ of white Gaussian noise, or one of either
            for each image; or a map of σ that broadcasts to y. By default it is estimated.
        **options: A `prior` to replace the bundled one; a `method`, "epll" (the default), "map" or "tv";
            `quality="best"`; the `data_range` from black to white; a `device` to work on. See `stm.restore`.

    >>> y = torch.ones(1, 1, 16, 16).tril()
    >>> bool(inpaint(y, y > 0, 0.0).min() > 0.99)
    True
    """
    check_images(y)
    return restore(y, Mask(mask), sigma, **options)


def upscale(
    y: Tensor,
    scale: int,
    sigma: Sigma = None,
    *,
    sampling: SamplingMode | None = None,
    blur: float | None = None,
    **options: Unpack[Options],
) -> Tensor:
    """Enlarge y along each spatial axis, and remove its noise.

    The default method, "auto", takes a joint model if one was trained for this degradation, and else "epll".
    "joint" requires one, and "joint-printed" is the published Algorithm 2.

    Args:
        y: Float images (B, C, H, W) or volumes (B, C, D, H, W), in any units.
        scale: The integer factor, up to 16.
        sigma: The noise in y's units: a `Noise`, a number for the σ of white Gaussian noise, or one of either
            for each image; or a map of σ that broadcasts to y. By default it is estimated.
        sampling: How y was sampled: "bicubic", "stride" or "fourier". By default as a joint `prior` was
            trained, and else by antialiased bicubic reduction.
        blur: The Gaussian blur before that, in high-resolution pixels. By default the prior's, or 0.
        **options: A `prior` to replace the bundled one; a `method`, one of those, "map" or "tv";
            `quality="best"`; the `data_range` from black to white; a `device` to work on. See `stm.restore`.

    >>> upscale(torch.rand(1, 3, 10, 12), 2).shape
    torch.Size([1, 3, 20, 24])
    """
    check_images(y)
    check_sample_count(y[0].numel() * check_count("scale", scale, MAX_SCALE) ** (y.ndim - 2))
    options.setdefault("method", "auto")
    return restore(y, resolve_downsampling(scale, sampling, blur, options.get("prior")), sigma, **options)


def resolve_downsampling(
    scale: int, sampling: SamplingMode | None, blur: float | None, prior: object
) -> Downsample:
    """Build the operator. A `sampling` or `blur` of None defaults to a joint `prior`'s, or to bicubic."""
    trained_operator = getattr(prior, "operator", None)
    default = trained_operator if isinstance(trained_operator, Downsample) else Downsample(scale)
    return Downsample(scale, sampling or default.sampling, default.blur if blur is None else blur)
