"""Training images from files, directories, tensors and datasets, in a prior's units."""

import os
from collections.abc import Iterator, Sequence
from typing import Any

from torch import Tensor

from stm import images
from stm.numerics.contrast import estimate_intensity_range
from stm.numerics.linalg import promote_to_float32
from stm.numerics.volumes import flatten_slices


def list_images(source: Any, paired: bool = False) -> Sequence[Any]:
    """Return one entry per image in a path, a batch (B, C, ...), or a list or Dataset of paths and images.

    If `paired`, the source must be a list or Dataset of (high, low) pairs.
    """
    if isinstance(source, str | os.PathLike):
        source = [source]
    if isinstance(source, Tensor) or not hasattr(source, "__getitem__"):
        source = list(source)
    if isinstance(source, list | tuple):
        path_types = str | os.PathLike
        source = [
            entry
            for item in source
            for entry in (images.find(item, True) if isinstance(item, path_types) else [item])
        ]
    if len(source) == 0:
        raise ValueError("no training images: the source is empty or contains no image files")
    if paired and not (isinstance(source[0], tuple | list) and len(source[0]) == 2):
        raise ValueError(
            f"a paired model trains on a list of (high, low) pairs, got an entry of type "
            f"{type(source[0]).__name__}"
        )
    return source


def load_training_image(entry: Any, channels: int, ndim: int) -> tuple[Tensor, float]:
    """Return an entry of `list_images` as (B, channels, ...), and its quantisation step (0 for floats).

    Frames and positions are separate images. If `channels` is 1, RGB becomes luma and other channels become
    separate images. If `ndim` is 2, so do the slices of a volume.
    """
    x = entry[0] if isinstance(entry, tuple | list) else entry
    picture, quantisation_step, name = None, 0.0, "a training image"
    if isinstance(x, str | os.PathLike):
        picture, name = images.read(x), str(x)
        x = images.Scene(picture).pixels
        quantisation_step = 0.0 if picture.dtype.kind == "f" else 1 / picture.peak
    if not (isinstance(x, Tensor) and x.is_floating_point()):
        raise TypeError(f"training images must be paths or float tensors, got {getattr(x, 'dtype', type(x))}")
    x = x.detach().cpu()
    x = x[None] if x.ndim == ndim + 1 and picture is None else x
    x = flatten_slices(x) if ndim == 2 else x
    if x.ndim != ndim + 2:
        expected_shape = "(C, H, W)" if ndim == 2 else "(C, D, H, W)"
        raise ValueError(f"{name} has shape {tuple(x.shape)}, but the model needs {expected_shape}")
    if not x.isfinite().all():
        raise ValueError(f"{name} contains NaN or infinite pixels")
    if channels == 1 and x.shape[1] == 3 and (picture is None or picture.is_rgb):
        x = images.to_grey(x)
        if quantisation_step:
            x = (x / quantisation_step).round() * quantisation_step
    elif channels == 1:
        x = x.flatten(0, 1)[:, None]
    elif x.shape[1] == 1:
        x = x.expand(-1, channels, *x.shape[2:])
    elif x.shape[1] != channels:
        raise ValueError(f"{name} has {x.shape[1]} channels, but the model needs {channels}")
    return promote_to_float32(x), quantisation_step


def iterate_normalised_images(
    source: Any, channels: int, ndim: int, data_range: float | None
) -> Iterator[tuple[Tensor, float]]:
    """Yield each centred image (channels, ...) and its quantisation step.

    Both are divided by `data_range`, or by the image's contrast if that is None.
    """
    entries = list_images(source)
    for index in range(len(entries)):
        batch, quantisation_step = load_training_image(entries[index], channels, ndim)
        for x, centre, contrast in zip(batch, *estimate_intensity_range(batch), strict=True):
            scale = data_range or float(contrast)
            yield ((x - centre) / scale).float(), quantisation_step / scale
