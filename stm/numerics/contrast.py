"""Robust intensity range of images, which converts their units to those of the priors."""

import math
from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn.functional import avg_pool2d

from stm.numerics.sorting import sort_rows
from stm.numerics.transfers import cast_like

# Saved priors were fitted in the units that these constants define.
TYPICAL_SPAN = 0.85  # Inter-quantile span of photographs in [0, 1], which therefore have a scale near 1.
MIN_SPAN_FRACTION = 1e-6  # Of max − min. An image with a smaller inter-quantile span is blank.
_TAIL_FRACTION = 0.002  # Fraction of the sample trimmed from each tail.
_BLOCK_SIZE = 3  # Side of the averaged pixel blocks; averaging suppresses noise.
_MAX_SAMPLE_SIZE = 2**16  # Bounds the cost for large images.
_MAX_RANGE_RATIO = 1.5  # Between a given data range and the measured one.
_MIN_TRIMMED_SAMPLE_SIZE = 50  # From this size on, at least one value is trimmed from each tail.
_MIN_SCALE_IN_SIGMAS = 2  # Limits the normalised noise level to 0.5.
# The bulk of an image is the central 90% of its values, which excludes highlights of up to 5% of its area.
_BULK_QUANTILES = (0.05, 0.25, 0.75, 0.95)
_TYPICAL_BULK_SPAN = 0.65  # Of photographs in [0, 1].
_BULK_SAMPLE_SIZE = 1024
_MAX_SCALE_OVER_BULK = 16  # Beyond this ratio, the contrast is that of a highlight.
_MAX_SPAN_OVER_QUARTILES = 8  # Photographs have about 2. The tails of point sources have far more.
_MIN_SPAN_OVER_DIFFERENCE = 5  # Over the median difference of nearby pixels. Noise alone has 3.5.
_DIFFERENCE_DISTANCE = 4  # In pixels; beyond the correlation length of most noise.


class ContrastSample(NamedTuple):
    """Every `step`-th mean of a `block` of pixels: `size` values, trimmed at the `rank`-th from each end."""

    block: tuple[int, int]
    step: int
    size: int
    rank: int


def plan_contrast_sample(shape: torch.Size) -> ContrastSample:
    height, width = shape[-2:]
    block = (min(_BLOCK_SIZE, height), min(_BLOCK_SIZE, width))
    block_count = math.prod(shape[1:-2]) * (height // block[0]) * (width // block[1])
    step = math.ceil(block_count / _MAX_SAMPLE_SIZE) | 1
    size = -(-block_count // step)
    trimmed_count = max(int(_TAIL_FRACTION * size), size >= _MIN_TRIMMED_SAMPLE_SIZE)
    return ContrastSample(block, step, size, 1 + trimmed_count)


def estimate_intensity_range(x: Tensor, sigma: Tensor | float = 0.0) -> tuple[Tensor, Tensor]:
    """Return each image's mid-range and its contrast relative to a typical photograph, (B, 1, 1, 1[, 1]).

    Both are equivariant to affine changes of units, and robust to hot pixels, to highlights and to noise of
    level `sigma`.
    """
    sigma = cast_like(sigma, x) if isinstance(sigma, Tensor) else sigma
    centre, scale = estimate_trimmed_range(x, sigma)
    bulk_centre, bulk_scale = exclude_highlights(x, scale, sigma)
    return bulk_centre.where(bulk_scale < scale, centre), bulk_scale


def exclude_highlights(x: Tensor, scale: Tensor, sigma: Tensor | float) -> tuple[Tensor, Tensor]:
    """Return the mid-range of each image's bulk, and `scale`, reduced to the bulk's if a highlight set it.

    That requires a bulk that is an image in itself. The contrast of stars on an empty sky stays the stars'.
    """
    flat = x.flatten(1)
    if flat.shape[1] <= _DIFFERENCE_DISTANCE:
        return torch.zeros_like(scale), scale
    step = (flat.shape[1] // _BULK_SAMPLE_SIZE) | 1
    values, neighbours = flat[:, :-_DIFFERENCE_DISTANCE:step], flat[:, _DIFFERENCE_DISTANCE::step]
    ordered = sort_rows(torch.stack([values, (values - neighbours).abs()])).view(2, *scale.shape, -1)
    size = values.shape[1]
    low, lower_quartile, upper_quartile, high = (ordered[0, ..., int(q * size)] for q in _BULK_QUANTILES)
    span = high - low
    bulk_scale = (span / _TYPICAL_BULK_SPAN).clamp(min=_MIN_SCALE_IN_SIGMAS * sigma)
    has_highlight = (
        (scale > _MAX_SCALE_OVER_BULK * bulk_scale)
        & (span < _MAX_SPAN_OVER_QUARTILES * (upper_quartile - lower_quartile))
        & (span > _MIN_SPAN_OVER_DIFFERENCE * ordered[1, ..., size // 2])
    )
    return (low + high) / 2, bulk_scale.where(has_highlight, scale)


def estimate_trimmed_range(x: Tensor, sigma: Tensor | float) -> tuple[Tensor, Tensor]:
    """Return `estimate_intensity_range` before highlights are excluded. `sigma` is on the device of x."""
    planes, (block, step, _, rank) = x.flatten(1, -3), plan_contrast_sample(x.shape)
    values = avg_pool2d(planes, block).flatten(1)[:, ::step]
    output_shape = (-1, *[1] * (x.ndim - 1))
    low, high = (
        values.topk(rank, largest=is_upper).values[:, -1].view(output_shape) for is_upper in (False, True)
    )
    # A nearly blank image, such as sparse text, has all its contrast in the trimmed tails.
    extent = (planes.amax((1, 2, 3)) - planes.amin((1, 2, 3))).view(output_shape)
    scale = torch.where(high - low > MIN_SPAN_FRACTION * extent, (high - low) / TYPICAL_SPAN, extent)
    scale = scale.clamp(min=_MIN_SCALE_IN_SIGMAS * sigma)
    return (low + high) / 2, scale.where(scale > 0, 1.0)


def clamp_data_range(data_range: Tensor | float | None, measured: Tensor) -> Tensor:
    """Return `data_range` clamped to a factor `_MAX_RANGE_RATIO` of `measured`, or `measured` if None."""
    if data_range is None:
        return measured
    ranges = data_range + torch.zeros_like(measured)
    return ranges.clamp(measured / _MAX_RANGE_RATIO, measured * _MAX_RANGE_RATIO)
