"""Reductions over whole images that restoration starts with. None synchronises with the host."""

import itertools
from collections.abc import Callable, Hashable

import torch
from torch import Tensor
from torch.nn.functional import avg_pool2d

from stm.kernels.dispatch import Operation
from stm.kernels.graphs import run_with_cuda_graph
from stm.numerics.contrast import estimate_trimmed_range, exclude_highlights, plan_contrast_sample
from stm.numerics.linalg import is_grad_required, is_traced, to_widest_float
from stm.numerics.transfers import cast_like

NO_DATA_GAP = 8  # between a no-data value and all others, as a multiple of their range
NO_DATA_SENTINEL = -9999  # the conventional no-data value of rasters, which may lie within the data's range
NO_DATA_SAMPLES = 1021  # a prime, so that the sample does not follow the columns
MIN_STRUCTURE_SIDE = 96  # smaller images have too few edges to compare channels by
STRUCTURE_BLOCK = 4  # the side of the blocks whose means define edges
MIN_EDGE_CORRELATION, MAX_EDGE_RATIO = 0.25, 8.0  # between the channels of a photograph
MIN_EDGE_SNR = 3  # edge power over noise power, below which a channel has no measurable edges
_MAX_STRUCTURE_PLANES = 16
_CONTRAST_TOLERANCE = 1e-4  # relative to the largest magnitude, which bounds the rounding of block means
_GROUP_COUNTS = (128, 512, 2048, 4096)  # the sizes that the selection kernel is compiled for
GROUP_SIZE = 16  # sampled values for each minimum that the selection kernel ranks


def compute_image_flags(y: Tensor) -> Tensor:
    """Booleans (B, 5) for y (B, C, ...), of which the last three are false unless C is 3.

    The columns say whether the image is finite; whether it may hold a no-data value; whether its channels
    are all equal; whether they all differ and vary; and whether their edges coincide.
    """
    return _IMAGE_FLAGS(y.detach())


def measure_contrast(x: Tensor, sigma: Tensor | float = 0.0) -> Tensor:
    """The contrast (B,) of `estimate_intensity_range`, under noise `sigma` with one value or B."""
    sigma = sigma.reshape(-1).expand(len(x)) if isinstance(sigma, Tensor) else x.new_full((len(x),), sigma)
    return run_with_cuda_graph(_measure_contrast_without_highlights, x, sigma)


def compute_neighbour_range(planes: Tensor, rows: range) -> tuple[Tensor, Tensor]:
    """The second lowest and second highest of the eight neighbours of each pixel in `rows`."""
    return _NEIGHBOUR_RANGE(planes, rows)


def compute_inner_range(flat: Tensor, low: Tensor, high: Tensor) -> tuple[Tensor, Tensor]:
    """The extremes of each row's values strictly between `low` and `high`, or (high, low) if it has none."""
    between = (low < flat) & (flat < high)
    return flat.where(between, high).amin(1, keepdim=True), flat.where(between, low).amax(1, keepdim=True)


def select_group_count(sample_size: int) -> int:
    return next(count for count in _GROUP_COUNTS if count * GROUP_SIZE >= sample_size)


def _compute_flags(y: Tensor) -> Tensor:
    channels, flat = y.flatten(2), y.flatten(1)
    lows, highs = channels.amin(2), channels.amax(2)
    low, high = lows.amin(1, keepdim=True), highs.amax(1, keepdim=True)
    sample = flat[:, :: flat.shape[1] // NO_DATA_SAMPLES + 1]
    inner_low, inner_high = compute_inner_range(sample, low, high)
    may_lack_data = (
        (NO_DATA_GAP * (inner_high - inner_low) < high - low)
        | (low < 0) & ((sample == low).sum(1, keepdim=True) > 1)
        | (sample == NO_DATA_SENTINEL).any(1, keepdim=True)
    )
    flags = [(low.isfinite() & high.isfinite())[:, 0], may_lack_data[:, 0]]
    if y.shape[1] != 3:
        return torch.stack(flags + [torch.zeros_like(flags[0])] * 3, 1)
    pairs = itertools.combinations(channels.unbind(1), 2)
    is_equal = torch.stack([(a - b).abs_().amax(1) == 0 for a, b in pairs], 1)
    is_distinct = ~(is_equal | (lows == highs)).any(1)
    return torch.stack([*flags, is_equal.all(1), is_distinct, _detect_shared_structure(y)], 1)


def _detect_shared_structure(y: Tensor) -> Tensor:
    """Whether the edges in each image's three channels are correlated and of similar strength.

    That holds for photographs and not for separate stains. It is true for images that are too small or too
    noisy for the comparison.
    """
    if min(y.shape[-2:]) < MIN_STRUCTURE_SIDE:
        return y.new_ones(len(y), dtype=torch.bool)
    planes = y.reshape(len(y), 3, -1, *y.shape[-2:])
    planes = planes[:, :, :: -(-planes.shape[2] // _MAX_STRUCTURE_PLANES)]
    means = to_widest_float(avg_pool2d(planes.flatten(1, 2), STRUCTURE_BLOCK)).unflatten(1, (3, -1))
    edges = torch.cat([means.diff(dim=axis).flatten(2) for axis in (3, 4)], 2)
    curvatures = to_widest_float(
        planes[..., 1::STRUCTURE_BLOCK, :].diff(2, 4)[..., ::STRUCTURE_BLOCK].flatten(2)
    )
    noise = curvatures.square().mean(2) / 6 * 2 / STRUCTURE_BLOCK**2  # the noise variance of an edge
    powers, products = edges.square().mean(2), (edges * edges.roll(-1, 1)).mean(2)
    strengths = (powers - noise).maximum(noise).sqrt()
    correlation = (products / strengths / strengths.roll(-1, 1)).abs().mean(1).nan_to_num(1)
    is_balanced = strengths.amax(1) < MAX_EDGE_RATIO * strengths.amin(1)
    return (powers < MIN_EDGE_SNR * noise).all(1) | (correlation > MIN_EDGE_CORRELATION) & is_balanced


def _get_flags_variant(y: Tensor) -> Hashable:
    is_colour = y.shape[1] == 3
    return None if is_traced() or is_colour and y.ndim != 4 else is_colour


def _compare_flags(actual: Tensor, expected: Tensor, _: Tensor) -> Tensor:
    """Only the first flag of an image that is not finite has a meaning."""
    differs = actual != expected
    return 2.0 * (differs[:, 0] | differs.any(1) & expected[:, 0]).any()


def _measure_contrast_without_highlights(x: Tensor, sigma: Tensor) -> Tensor:
    sigma = cast_like(sigma, x)
    return exclude_highlights(x, _CONTRAST(x, sigma), sigma)[1]


def _compute_contrast(x: Tensor, sigma: Tensor) -> Tensor:
    return estimate_trimmed_range(x, sigma.view(-1, *[1] * (x.ndim - 1)))[1].flatten()


def _get_contrast_variant(x: Tensor, sigma: Tensor) -> Hashable:
    if is_traced() or is_grad_required(x, sigma) or (sigma.device, sigma.dtype) != (x.device, x.dtype):
        return None
    sample = plan_contrast_sample(x.shape)
    return sample.block, select_group_count(sample.size)


def _compare_contrasts(actual: Tensor, expected: Tensor, x: Tensor, _: Tensor) -> Tensor:
    return (actual - expected).abs().max() / (_CONTRAST_TOLERANCE * x.abs().max() + torch.finfo(x.dtype).tiny)


def _compute_neighbour_range(planes: Tensor, rows: range) -> tuple[Tensor, Tensor]:
    padded = _extend_span(_extend_span(planes, rows, 2), range(planes.shape[3]), 3)
    left, middle, right = padded[..., :-2], padded[..., 1:-1], padded[..., 2:]
    # Each row's triples are sorted once, for the rows above and below. The pixel's own row has only a pair.
    pair_low, pair_high = left.minimum(right), left.maximum(right)
    median = middle.maximum(pair_low).minimum(pair_high)

    def select_second(first: Callable, last: Callable, pair_first: Tensor, pair_last: Tensor) -> Tensor:
        extreme = first(pair_first, middle)
        above, below = extreme[:, :, :-2], extreme[:, :, 2:]
        outer_second = first(last(above, below), first(median[:, :, :-2], median[:, :, 2:]))
        second = first(outer_second, pair_last[:, :, 1:-1])
        return first(second, last(first(above, below), pair_first[:, :, 1:-1]))

    return (
        select_second(torch.minimum, torch.maximum, pair_low, pair_high),
        select_second(torch.maximum, torch.minimum, pair_high, pair_low),
    )


def _extend_span(x: Tensor, span: range, axis: int) -> Tensor:
    """Return `span` of `axis` with one more index at each end, mirrored about the border pixel."""
    last = x.shape[axis] - 1
    before, after = min(abs(span.start - 1), last), max(last - abs(last - span.stop), 0)
    parts = x.narrow(axis, before, 1), x.narrow(axis, span.start, len(span)), x.narrow(axis, after, 1)
    return torch.cat(parts, axis)


_FUSED = "stm.kernels.fused.image_statistics"
_IMAGE_FLAGS = Operation(
    "image flags",
    _compute_flags,
    f"{_FUSED}:compute_image_flags",
    _get_flags_variant,
    lambda y: (y[:2],),
    _compare_flags,
)
_CONTRAST = Operation(
    "contrast",
    _compute_contrast,
    f"{_FUSED}:measure_contrast",
    _get_contrast_variant,
    lambda x, sigma: (x[:2], sigma[:2]),
    _compare_contrasts,
)
_NEIGHBOUR_RANGE = Operation(
    "neighbour range",
    _compute_neighbour_range,
    f"{_FUSED}:compute_neighbour_range",
    lambda planes, _: None if is_traced() or is_grad_required(planes) or min(planes.shape[2:]) < 2 else (),
    lambda planes, rows: (planes[:1], rows),
    lambda actual, expected, *_: 2.0 * (torch.stack(actual) != torch.stack(expected)).any(),
)
