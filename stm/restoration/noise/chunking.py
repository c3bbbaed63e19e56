"""Applies functions to parts of large images, which bounds their temporary memory."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from stm.restoration.tiling import trim_heap

_MAX_CHUNK_SIZE = 2**22  # Elements of one image. Up to here, temporaries are smaller than a denoiser's tile.


def map_strips(function: Callable[[Tensor], Tensor], images: Tensor) -> Tensor:
    """Return `function(images)` for a pointwise `function`, computed in horizontal strips."""
    size, height = images.shape[1:].numel(), images.shape[-2]
    if size <= _MAX_CHUNK_SIZE:
        return function(images)
    result, strip_height = torch.empty_like(images), max(1, _MAX_CHUNK_SIZE * height // size)
    for top in range(0, height, strip_height):
        result[..., top : top + strip_height, :] = function(images[..., top : top + strip_height, :])
    return result


def map_channels(function: Callable[..., Any], images: Tensor, *arguments: Any) -> Any:
    """Return `function(images, *arguments)`, a tensor or a tuple of them, computed one channel at a time.

    An argument is split if it is a tensor (B or 1, C, ...), and is otherwise shared by all channels.
    """
    channel_count = images.shape[1]
    if channel_count == 1 or images.shape[1:].numel() <= _MAX_CHUNK_SIZE:
        return function(images, *arguments)
    columns = (
        t.split(1, 1) if isinstance(t, Tensor) and t.shape[1:2] == (channel_count,) else [t] * channel_count
        for t in (images, *arguments)
    )
    results = []
    for channel_arguments in zip(*columns, strict=True):
        results.append(function(*channel_arguments))
        trim_heap()
    if isinstance(results[0], Tensor):
        return torch.cat(results, 1)
    return tuple(torch.cat(parts, 1) for parts in zip(*results, strict=True))
