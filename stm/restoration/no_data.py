"""Detection of pixels that hold no measurement."""

import torch
from torch import Tensor
from torch.nn.functional import pad

from stm.kernels import NO_DATA_GAP, NO_DATA_SAMPLES, NO_DATA_SENTINEL, compute_inner_range
from stm.operators.holes import replace_unobserved
from stm.restoration.noise.quantisation import measure_grey_steps

# The gap above a negative fill value. Clipped values and the zeros of photon counts have none.
_MIN_REGION_GAP_FRACTION = 1 / 8  # Of the other values' range. −9999 below any 16-bit data exceeds it.
_MIN_REGION_SIZE = 16  # In pixels.
_MIN_REGION_GAP_STEPS = 6  # In grey steps.
# Edges between a region and the other pixels. A random mask has about 4 per pixel of its smaller part.
_MAX_EDGES_PER_REGION_PIXEL = 2.1  # A line that is one pixel wide has 2.
_MAX_EDGES_PER_OTHER_PIXEL = 0.5


def detect_no_data(y: Tensor, observed: Tensor | None) -> Tensor | None:
    """Return the mask of the pixels that hold a fill value, or None if there are none.

    A fill value is an extreme value far from all others. If it covers regions, it may also be −9999, or a
    negative minimum with a gap above it.
    """
    y = (y if observed is None else replace_unobserved(y, observed)).detach()
    flat = y.flatten(1)
    low, high = flat.amin(1, keepdim=True), flat.amax(1, keepdim=True)
    inner_low, inner_high = compute_inner_range(flat, low, high)
    is_low, is_high, is_sentinel = flat == low, flat == high, flat == NO_DATA_SENTINEL
    # In a drawing, the extremes are ink and paper, and few pixels lie between them.
    low_count, high_count = is_low.sum(1, keepdim=True), is_high.sum(1, keepdim=True)
    is_drawing = flat.shape[1] - low_count - high_count < low_count.minimum(high_count)
    inner_range = (inner_high - inner_low).where((inner_high > inner_low) & ~is_drawing, torch.inf)
    is_no_data = is_low & (inner_low - low > NO_DATA_GAP * inner_range)
    is_no_data |= is_high & (high - inner_high > NO_DATA_GAP * inner_range)
    if y.ndim in (4, 5):
        grey_steps = measure_grey_steps(flat[:, :: flat.shape[1] // NO_DATA_SAMPLES + 1])[:, None]
        min_gap = (_MIN_REGION_GAP_FRACTION * inner_range).maximum(_MIN_REGION_GAP_STEPS * grey_steps)
        for mask in (is_sentinel, is_low & (low < 0) & (inner_low - low > min_gap)):
            is_no_data |= mask & _is_contiguous(mask.view(y.shape))[:, None]
    is_no_data = is_no_data.view(y.shape) if observed is None else is_no_data.view(y.shape) & observed
    return is_no_data if is_no_data.any() else None


def _is_contiguous(mask: Tensor) -> Tensor:
    """Return whether each image's `mask` and its complement form regions (B,), not scattered pixels."""
    edge_count = mask.diff(dim=-1).flatten(1).sum(1) + mask.diff(dim=-2).flatten(1).sum(1)
    region_size = mask.flatten(1).sum(1)
    return (
        (region_size >= _MIN_REGION_SIZE)
        & (edge_count < _MAX_EDGES_PER_REGION_PIXEL * region_size)
        & (edge_count < _MAX_EDGES_PER_OTHER_PIXEL * (mask[0].numel() - region_size))
    )


def find_single_pixels(mask: Tensor) -> Tensor:
    """Return the true pixels of `mask` that have no true 4-connected neighbour."""
    padded = pad(mask, (1, 1, 1, 1))
    return mask & ~(
        padded[..., 2:, 1:-1] | padded[..., :-2, 1:-1] | padded[..., 1:-1, 2:] | padded[..., 1:-1, :-2]
    )
