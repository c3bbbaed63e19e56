"""Validation of restoration arguments."""

from collections.abc import Collection
from typing import Any

import torch
from torch import Tensor

from stm.images import MAX_PIXELS


def check_images(y: Any) -> None:
    if not isinstance(y, Tensor):
        raise TypeError(f"expected a torch tensor, got {type(y).__name__}")
    if not y.is_floating_point():
        raise TypeError(f"expected a float tensor, got {y.dtype}: convert it, as in x.float() / 255")
    if y.ndim not in (4, 5) or y.numel() == 0:
        raise ValueError(
            f"expected images (B, C, H, W) or volumes (B, C, D, H, W), got shape {tuple(y.shape)}"
        )
    if y.shape[1] > 4 and y.shape[-1] in (1, 3, 4):
        raise ValueError(f"shape {tuple(y.shape)} looks channels-last: pass x.movedim(-1, 1)")
    check_sample_count(y.numel() // len(y))


def check_sample_count(sample_count: int) -> None:
    if sample_count > MAX_PIXELS:
        raise ValueError(f"an image of {sample_count:,} samples is above the limit of {MAX_PIXELS:,}")


def check_flag(name: str, value: object) -> bool:
    if not isinstance(value, bool):
        raise TypeError(f"{name} must be True or False, got {value!r}")
    return value


def check_choice(name: str, value: Any, choices: Collection[str]) -> None:
    if value not in choices:
        raise ValueError(f"{name} must be one of {', '.join(map(repr, choices))}, got {value!r}")


def expand_sigma(sigma: Tensor | float, y: Tensor) -> Tensor:
    """Validate `sigma` and return it as a differentiable (B,) tensor on the host."""
    host_sigma = sigma.cpu() if isinstance(sigma, Tensor) else sigma
    values = torch.as_tensor(host_sigma, dtype=y.dtype, device="cpu").reshape(-1)
    if len(values) not in (1, len(y)):
        raise ValueError(f"sigma must be one number, or one for each of {len(y)} images, got {len(values)}")
    if not (values.isfinite() & (values >= 0)).all():
        raise ValueError(f"sigma must be finite and not negative, got {values.tolist()}")
    return values.expand(len(y))


def validate_device(device: torch.device | str | None, default: torch.device) -> torch.device:
    """Return `device`, or `default` if it is None. Raise a ValueError if it is unavailable."""
    try:
        device = default if device is None else torch.device(device)
    except RuntimeError:
        raise ValueError(f"device must be a torch device such as 'cpu' or 'cuda', got {device!r}") from None
    available = (
        torch.accelerator.current_accelerator(check_available=True) if device.type != "cpu" else device
    )
    if (
        available is None
        or available.type != device.type
        or device.index
        and device.index >= torch.accelerator.device_count()
    ):
        raise ValueError(f"device {device} was requested, but torch finds no such GPU")
    return device
