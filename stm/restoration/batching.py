"""Splits a batch into groups of images that can be processed in one call, and reassembles the results."""

from collections import defaultdict
from collections.abc import Callable, Hashable, Iterable, Sequence
from typing import overload

import torch
from torch import Tensor

from stm.numerics.transfers import copy_to_device
from stm.restoration.progress import track_progress

# Limits per call on an accelerator: enough to fill a GPU, with bounded memory. A CPU is fastest on single
# images.
_MAX_ELEMENTS, _MAX_IMAGES = 2**24, 128


def get_batch_size(images: Tensor) -> int:
    """Return the number of `images` to process in one call."""
    if torch.compiler.is_exporting():  # each call would add its operators to the graph
        return len(images)
    return 1 if images.is_cpu else max(1, min(_MAX_IMAGES, _MAX_ELEMENTS * len(images) // images.numel()))


def group_indices[Key: Hashable](keys: Iterable[Key], images: Tensor) -> list[tuple[Key, list[int]]]:
    """Group the indices of `images` by their `keys`, with at most `get_batch_size(images)` per group."""
    groups, batch_size = defaultdict(list), get_batch_size(images)
    for index, key in enumerate(keys):
        groups[key].append(index)
    return [
        (key, group[i : i + batch_size])
        for key, group in groups.items()
        for i in range(0, len(group), batch_size)
    ]


@overload
def select_images(batch: Tensor, indices: Sequence[int]) -> Tensor: ...
@overload
def select_images(batch: None, indices: Sequence[int]) -> None: ...
def select_images(batch: Tensor | None, indices: Sequence[int]) -> Tensor | None:
    """`batch[indices]` for increasing `indices`, without synchronising. It is a view where possible."""
    if batch is None or len(indices) == len(batch):
        return batch
    if indices[-1] - indices[0] + 1 == len(indices):
        return batch[indices[0] : indices[-1] + 1]
    return batch.index_select(0, copy_to_device(torch.tensor(indices, device="cpu"), batch.device))


def concatenate_images(parts: Sequence[Tensor]) -> Tensor:
    return parts[0] if len(parts) == 1 else torch.cat(list(parts))


def map_groups[Key](
    function: Callable[[Key, list[int]], Tensor], groups: Sequence[tuple[Key, list[int]]]
) -> Tensor:
    """Concatenate `function(key, indices)` over all `groups`, in the original batch order."""
    results = concatenate_images([function(key, indices) for key, indices in track_progress(groups)])
    order = [index for _, indices in groups for index in indices]
    if order == sorted(order):
        return results
    return results.index_select(
        0, copy_to_device(torch.tensor(order, device="cpu").argsort(), results.device)
    )


def map_distinct[Item: Hashable, Result](
    function: Callable[[Item], Result], items: Sequence[Item]
) -> list[Result]:
    """`map(function, items)` with one call for each distinct item."""
    results = {item: function(item) for item in dict.fromkeys(items)}
    return [results[item] for item in items]


def map_noise_levels(
    denoise: Callable[[Tensor, Tensor, Tensor | None], Tensor],
    y: Tensor,
    sigma: Tensor,
    spectrum: Tensor | None,
) -> Tensor:
    """Apply `denoise`, which takes one scalar σ and one spectrum, to a batch that has one or B of each."""
    if sigma.numel() == 1 and (spectrum is None or len(spectrum) == 1):
        return denoise(y, sigma.reshape(()), spectrum)
    spectra = [None] * len(y) if spectrum is None else spectrum.expand(len(y), -1, -1, -1).split(1)
    arguments = zip(y.split(1), sigma.expand(len(y)), spectra, strict=True)
    return torch.cat([denoise(*image_arguments) for image_arguments in track_progress(arguments)])
