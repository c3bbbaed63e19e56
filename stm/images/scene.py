"""Prepare a picture's pixels for restoration, and convert the result back."""

import math
from dataclasses import replace

import numpy as np
import torch
from torch import Tensor
from torch.nn.functional import interpolate

from stm.images.picture import Picture, get_dtype_peak
from stm.images.samples import invert_samples

REFLECTION_DISTANCES = (2, 16)  # Pixels. Short distances go first, so that the nearest edge fills a pixel.
MIN_OPAQUE_ALPHA = 0.5  # A hole with a higher alpha was painted, not erased.
ROUNDING_RADIUS = 0.51  # Counts: half a step, plus a margin for floating-point error.


class Scene:
    """A picture's measured values, with the inverse conversion from a result to a picture.

    Transparent, no-data and NaN pixels would contaminate their neighbours, so they are filled by
    reflecting the visible pixels. Min-is-white samples are converted back to counts.

    Args:
        picture: As `read` returns it.
        observed: For inpainting, true where a pixel is not missing, as `mask_for` returns it.

    Attributes:
        pixels: Shaped like the picture's, and in units of its `peak`.
        hidden: Mask (B, 1 or C, ...) of the filled pixels, or None. Exclude them from noise estimation.

    >>> disc = Picture(torch.tensor([[[[1.0, 0.0]]]]), alpha=torch.tensor([[[[1.0, 0.0]]]]))
    >>> Scene(disc).pixels
    tensor([[[[1., 1.]]]])
    """

    def __init__(self, picture: Picture, observed: Tensor | None = None) -> None:
        self._source = picture if observed is None else _make_holes_opaque(picture, observed)
        self.hidden = find_hidden_pixels(self._source)
        self.pixels = toggle_inversion(picture, picture.pixels)
        if self.hidden is not None:
            known = ~self.hidden if observed is None else ~self.hidden & observed
            self.pixels = fill_by_reflection(self.pixels, known)
            if observed is not None:
                self.hidden = self.hidden & observed

    def picture(self, result: Tensor, centred: bool = True, dtype: np.dtype | None = None) -> Picture:
        """Return the source picture with `result` as its pixels.

        Args:
            result: Restored `pixels`, in the same units.
            centred: See `Picture.with_pixels`.
            dtype: The sample type, by default the source's. The file's values are not rescaled.
        """
        source, size = self._source, result.shape[2:]
        if dtype is not None and dtype != source.dtype:
            source = convert_dtype(source, dtype)
            result = result.to(source.pixels.dtype) * (self._source.peak / source.peak)
        result = toggle_inversion(source, result)
        if source.header.no_data is not None and source.dtype.kind != "f":
            result = _avoid_no_data_value(result, source)
        if self.hidden is not None and size == source.pixels.shape[2:]:
            result = torch.where(self.hidden, source.pixels, result)
        elif self.hidden is not None and (no_data_mask := _find_no_data(source)) is not None:
            no_data_mask = interpolate(no_data_mask.to(torch.uint8), size, mode="nearest-exact")
            result = result.masked_fill(no_data_mask.bool(), _get_no_data_value(source))
        return source.with_pixels(result, centred)


def convert_dtype(picture: Picture, dtype: np.dtype) -> Picture:
    """Return `picture` with the same sample values in `dtype`, and the metadata that remains valid."""
    values = toggle_inversion(picture, picture.pixels) * picture.peak
    values = values if picture.dtype.kind == "f" else values.round_()
    peak, header = get_dtype_peak(dtype), picture.header.adapt_to_dtype(dtype, picture.is_rgb)
    converted = replace(picture, pixels=values.div_(peak), peak=peak, dtype=dtype, header=header)
    return replace(converted, pixels=toggle_inversion(converted, converted.pixels))


def toggle_inversion(picture: Picture, pixels: Tensor) -> Tensor:
    """Undo or reapply the min-is-white inversion of `pixels`; this is an involution."""
    if not picture.header.min_is_white or picture.dtype.kind == "f":
        return pixels
    return invert_samples(0, picture.dtype, picture.peak) / picture.peak - pixels


def find_hidden_pixels(picture: Picture) -> Tensor | None:
    """Return the mask of fully transparent and no-data pixels, or None if there are none."""
    mask = None if picture.alpha is None else picture.alpha <= 0
    if (no_data_mask := _find_no_data(picture)) is not None:
        mask = no_data_mask if mask is None else mask | no_data_mask
    return mask if mask is not None and mask.any() else None


def fill_by_reflection(pixels: Tensor, known: Tensor) -> Tensor:
    """Fill `pixels` outside `known` (B, 1 or C, ...) by reflection, or with zero if `known` is empty."""
    filled = pixels.detach().where(known, 0).cpu()
    for image, masks in zip(filled.numpy(), known.cpu().numpy(), strict=True):
        for channels, mask in zip(np.split(image, len(masks)), masks.copy(), strict=True):
            distances = iter(REFLECTION_DISTANCES)
            while mask.any() and not mask.all():
                max_distance = next(distances, max(mask.shape))
                for axis in range(-1, -1 - mask.ndim, -1):
                    for step in 1, -1:
                        lines, known_lines = (x.swapaxes(axis, -1)[..., ::step] for x in (channels, mask))
                        _reflect_runs(lines, known_lines, max_distance)
    return filled.to(pixels.device)


def _reflect_runs(channels: np.ndarray, known: np.ndarray, max_distance: int) -> None:
    """Extend each known run along the last axis by its mirror image, in place."""
    indices = np.arange(known.shape[-1], dtype=np.int32)
    edges = np.maximum.accumulate(np.where(known, indices, -1), axis=-1)
    sources = 2 * edges + 1 - indices
    fill_mask = ~known & (indices - edges <= max_distance) & (sources >= 0)
    fill_mask &= np.take_along_axis(known, sources.clip(0, len(indices) - 1), -1)
    *lines, targets = fill_mask.nonzero()
    channels[:, *lines, targets] = channels[:, *lines, sources[fill_mask]]
    known |= fill_mask


def _make_holes_opaque(picture: Picture, observed: Tensor) -> Picture:
    """Make the holes opaque if they are transparent, so that the inpainted pixels are visible."""
    if picture.alpha is None or (picture.alpha.masked_select(~observed) > MIN_OPAQUE_ALPHA).any():
        return picture
    return replace(picture, alpha=picture.alpha.where(observed, 1))


def _get_no_data_value(picture: Picture) -> float:
    """Return the no-data sample value in the units of `picture.pixels`. By default it is NaN."""
    if picture.header.no_data is None:
        return math.nan
    count = torch.tensor(picture.header.no_data, dtype=torch.float64)
    return float(toggle_inversion(picture, count / picture.peak).to(picture.pixels.dtype))


def _find_no_data(picture: Picture) -> Tensor | None:
    if picture.dtype.kind == "f":
        return picture.pixels.isnan() | (picture.pixels == _get_no_data_value(picture))
    if picture.header.no_data is None:
        return None
    return (picture.pixels - _get_no_data_value(picture)).abs() < 0.5 / picture.peak


def _avoid_no_data_value(result: Tensor, source: Picture) -> Tensor:
    """Move by one count the results that would be rounded or clipped to the no-data value."""
    value, step = _get_no_data_value(source), 1 / source.peak
    clipped = result.clamp(np.iinfo(source.dtype).min * step, 1)
    return result.masked_fill(
        (clipped - value).abs() <= ROUNDING_RADIUS * step, value + (step if value < 0.5 else -step)
    )
