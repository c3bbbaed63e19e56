"""Detection of exact photon counts, whose gain is the step between grey levels.

Given their total n, the counts of a 2×2 block with a uniform rate are multinomial. Each of the block's three
Haar details then has variance n at any rate, so the test needs no flat region and holds far below one photon.
"""

import math

import torch
from torch import Tensor

from stm.numerics.linalg import may_contain_true
from stm.restoration.noise.quantisation import measure_grey_steps
from stm.restoration.noise.sampling import compute_masked_median, extract_boxes

COUNT_BLOCK_COUNT = 8192  # At 0.1 photons, 500 of these have two or more.
_STEP_SAMPLE_STRIDE = 7  # Subsamples the pixels to measure the step.
_OCTAVE_COUNT = 16  # Blocks are binned by log₂ n, so that the variance must follow the brightness.
_MAX_COUNT = 2**20  # A finer step is the rounding of floats.
_MAX_DISPERSION = 6.0  # Bounds the contribution of an edge or a star, and lowers the mean of χ² by under 3%.
# Of the blocks, at that bound. Noise has 0.014. Flat blocks and edges of line art need 0.13 for a mean of 1.
_MAX_EDGE_FRACTION = 0.08
_DISPERSION_TOLERANCE = 0.1  # Of a bin's mean, in addition to its sampling error.
_MAX_STANDARD_ERRORS = 3
_MIN_BIN_SIZE = 16
_MIN_UNIT_FRACTION = 0.5  # See `_test_unit_differences`.
_MIN_CONSISTENT_FRACTION = 0.85  # Of the blocks with n >= 2.


def detect_photon_counts(volumes: Tensor, observed: Tensor | None, positions: Tensor) -> Tensor:
    """Return the gain and offset (B, C, 2) of `volumes` (B, C, D, H, W), with gain 0 if not counts.

    The blocks at `positions` are tested with the offset at zero, and at the lowest value.
    """
    blocks = extract_boxes(volumes, positions, (1, 2, 2)).flatten(3).permute(3, 0, 2, 1).contiguous()
    is_complete = torch.ones_like(blocks[0], dtype=torch.bool)
    if observed is not None:
        is_complete = extract_boxes(observed, positions, (1, 2, 2)).flatten(3).all(3).mT
    low = blocks.amin(0).where(is_complete, math.inf).amin(2, keepdim=True)
    blocks = blocks.where(is_complete, low)
    values = blocks.movedim(0, 3).flatten(2).flatten(0, 1)[:, ::_STEP_SAMPLE_STRIDE]
    step = measure_grey_steps(values).view_as(low)
    a, b, c, d = counts = (blocks - low) / step
    max_counts = counts.amax((0, 3)).round()
    if not may_contain_true(is_quantised := max_counts < _MAX_COUNT):
        return blocks.new_zeros(*low.shape[:2], 2)
    offsets = torch.stack([torch.zeros_like(low), low])
    totals = (counts.sum(0) + len(counts) * (low - offsets) / step).round().nan_to_num(0, 0, 0)
    # Texture has less diagonal than axial detail, so the two are tested separately.
    energies = torch.stack([(a - b - c + d).square(), (a - d).square() + (b - c).square()])
    is_poisson = _test_dispersion(energies, totals * is_complete)
    is_poisson &= (max_counts > 1) & (offsets <= low)[..., 0]  # Binary images are no counts.
    is_poisson &= _test_unit_differences(torch.cat([a - b, c - d], 2).abs().round())
    gain = step[..., 0].where(is_poisson.any(0) & is_quantised, 0)
    return torch.stack([gain, low[..., 0].where(is_poisson[1] & ~is_poisson[0], 0)], 2)


def _test_unit_differences(differences: Tensor) -> Tensor:
    """Return whether `differences` (B, C, n) of one count are about as frequent as the median positive one.

    Among Poisson counts, smaller differences are more frequent. A pattern of two levels has only one size.
    """
    median = compute_masked_median(differences, differences > 0)[..., None]
    unit_count, median_count = ((differences == size).sum(2) for size in (1, median))
    return unit_count >= _MIN_UNIT_FRACTION * median_count - _MIN_BIN_SIZE


def _test_dispersion(energies: Tensor, totals: Tensor) -> Tensor:
    """Return whether `energies` (2, B, C, n) have the mean `totals` (offsets, B, C, n) in most blocks."""
    octaves = totals.clamp(min=1).log2().clamp(max=_OCTAVE_COUNT).long()
    dispersions = (energies[:, None] / totals.clamp(min=1)).clamp(max=_MAX_DISPERSION)
    terms = torch.cat([dispersions, torch.ones_like(totals)[None]])
    bins = terms.new_zeros(*terms.shape[:-1], _OCTAVE_COUNT + 1)
    # The first bin has n < 2, where any image has the expected energy.
    sums, sizes = bins.scatter_add(-1, octaves.expand_as(terms), terms)[..., 1:].tensor_split([2])
    tolerance = _DISPERSION_TOLERANCE + _MAX_STANDARD_ERRORS * (2 / sizes).sqrt()
    is_consistent = (((sums / sizes - 1).abs() < tolerance) & (sizes >= _MIN_BIN_SIZE)).all(0)
    block_count = sizes[0].sum(-1)
    edge_count = ((dispersions[0] == _MAX_DISPERSION) & (octaves > 0)).sum(-1)
    return (edge_count < _MAX_EDGE_FRACTION * block_count) & (
        (sizes[0] * is_consistent).sum(-1) > _MIN_CONSISTENT_FRACTION * block_count
    )
