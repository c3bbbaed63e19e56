"""Image quality, one number per image of a batch (B, C, H, W) or (B, C, D, H, W)."""

import torch
from torch import Tensor

from stm.images import to_grey

SSIM_WINDOW = 7  # scikit-image's default.
_SSIM_C1, _SSIM_C2 = 0.01**2, 0.03**2  # The stabilising constants of Wang et al., for a data range of 1.


def psnr(x: Tensor, reference: Tensor, data_range: float = 1.0) -> Tensor:
    """Return the peak signal-to-noise ratio in dB, −10 log₁₀ mean(((x − reference) / data_range)²).

    Args:
        x: Images (B, C, H, W) or volumes (B, C, D, H, W).
        reference: The ground truth, with the same shape.
        data_range: The distance from black to white.

    >>> psnr(torch.full((1, 1, 4, 4), 0.1), torch.zeros(1, 1, 4, 4))
    tensor([20.])
    """
    x, reference = _normalise_pair(data_range, x, reference)
    return -10 * (x - reference).square().flatten(1).mean(1).log10()


def ssim(x: Tensor, reference: Tensor, data_range: float = 1.0) -> Tensor:
    """Return each image's SSIM (Wang et al. 2004), averaged over channels and complete windows.

    As in scikit-image, the window is uniform and 7 pixels wide, and variances are sample variances.

    Args:
        x: Images (B, C, H, W) or volumes (B, C, D, H, W).
        reference: The ground truth, with the same shape.
        data_range: The distance from black to white.
    """
    x, reference = _normalise_pair(data_range, x, reference)
    if min(x.shape[2:]) < SSIM_WINDOW:
        raise ValueError(f"SSIM needs {SSIM_WINDOW} pixels along every axis, got {tuple(x.shape[2:])}")
    channels = [_compute_channel_ssim(a, b) for a, b in zip(x.unbind(1), reference.unbind(1), strict=True)]
    return torch.stack(channels).mean(0)


def luma(x: Tensor) -> Tensor:
    """Return the BT.601 luma as one channel from 16/255 to 235/255.

    Args:
        x: RGB or grey images or volumes in [0, 1].
    """
    if x.ndim not in (4, 5) or x.shape[1] not in (1, 3) or not x.is_floating_point():
        raise ValueError(f"luma needs a float batch with 1 or 3 channels, got {x.dtype} {tuple(x.shape)}")
    return (16 + 219 * to_grey(x)) / 255


def _normalise_pair(data_range: float, x: Tensor, reference: Tensor) -> tuple[Tensor, Tensor]:
    if x.shape != reference.shape or x.ndim not in (4, 5):
        shapes = f"{tuple(x.shape)} and {tuple(reference.shape)}"
        raise ValueError(f"expected two batches of one shape, (B, C, H, W) or (B, C, D, H, W), got {shapes}")
    if not data_range > 0:
        raise ValueError(f"data_range must be positive, got {data_range}")
    dtype = torch.promote_types(torch.result_type(x, reference), torch.float32)
    return x.to(dtype) / data_range, reference.to(dtype) / data_range


def _compute_channel_ssim(a: Tensor, b: Tensor) -> Tensor:
    # Subtract the mean to avoid catastrophic cancellation in the variances.
    offset = b.detach().mean(tuple(range(1, b.ndim)), keepdim=True)
    a, b = a - offset, b - offset
    mean_a, mean_b = _compute_window_mean(a), _compute_window_mean(b)
    bessel_correction = 1 / (1 - SSIM_WINDOW ** (1 - a.ndim))
    variances = bessel_correction * (_compute_window_mean(a * a + b * b) - mean_a**2 - mean_b**2)
    covariance = bessel_correction * (_compute_window_mean(a * b) - mean_a * mean_b)
    mean_a, mean_b = mean_a + offset, mean_b + offset
    luminance = (2 * mean_a * mean_b + _SSIM_C1) / (mean_a**2 + mean_b**2 + _SSIM_C1)
    structure = (2 * covariance + _SSIM_C2) / (variances + _SSIM_C2)
    return (luminance * structure).flatten(1).mean(1)


def _compute_window_mean(x: Tensor) -> Tensor:
    for axis in range(1, x.ndim):
        x = x.unfold(axis, SSIM_WINDOW, 1).mean(-1)
    return x
