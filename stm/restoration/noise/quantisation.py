"""Detection of JPEG quantisation from pixels: the blocks' DCT coefficients are multiples of a step."""

import itertools
import math
from functools import reduce

import torch
from torch import Tensor

from stm.images import to_grey
from stm.numerics.linalg import may_contain_true
from stm.numerics.patch_grids import build_dct_basis
from stm.numerics.sorting import sort_rows
from stm.numerics.transfers import get_cached_constant
from stm.restoration.noise.sampling import compute_masked_mean, compute_masked_median

# The JPEG step is an input feature: the bundled noise networks were trained with these values.
_BLOCK_SIZE = 8
_MAX_BLOCK_COUNT = 512  # Bounds the cost for large images.
_LOW_FREQUENCY_INDICES = [1, 8, 9, 2, 16, 10, 17]  # The lowest AC coefficients of a flattened block.
_CANDIDATE_STEPS = range(2, 81)  # In grey levels; a step of 1 is indistinguishable from rounding.
_GREY_STEP_STRIDE = 5  # Subsamples each block's pixels to measure the grey step.
_GREY_LEVEL_COUNT = 256
_SCORE_PSEUDO_COUNT = 4  # Shrinks the score of a step with few non-zero multiples.
_MAX_ROUNDING_ERROR = 1.0  # Of a decoded coefficient, in grey levels: 3.5 standard deviations.
_MIN_SIGNIFICANCE = 3  # Of score · √count.
_STEP_PREFERENCE_EXPONENT = 0.05  # Favours the largest step, since its divisors score almost as well.
_MIN_LEVEL_COUNT = 12  # Graphics with fewer levels repeat a few coefficients, which some step always divides.
_MIN_SCORE = 0.4
_MAX_LOG_STEP_RATIO = 0.7  # A frequency agrees if its step is within a factor of about 2 of the median.
_MIN_AGREEING_FREQUENCIES = 4
# The grid of a cropped JPEG is located on this many lines along each axis, of at most this length.
_LINE_COUNT, _MAX_LINE_LENGTH = 48, 512
_FINE_FREQUENCY_COUNT = 2  # The highest frequencies of a line's block, which JPEG usually sets to zero.


def measure_grey_steps(values: Tensor) -> Tensor:
    """Return the smallest positive gap (B,) between each image's `values` (B, ...); infinite if none."""
    return _measure_grey_levels(values)[0]


def _measure_grey_levels(values: Tensor) -> tuple[Tensor, Tensor]:
    """Return `measure_grey_steps`, and each image's count (B,) of distinct values."""
    gaps = sort_rows(values.flatten(1)).diff()
    is_new_level = gaps > 0
    return gaps.where(is_new_level, math.inf).amin(1), is_new_level.sum(1) + 1


def measure_jpeg_steps(images: Tensor) -> Tensor:
    """Return each image's mean quantisation step (B,) at the lowest frequencies, or 0 if it is no JPEG."""
    if images.ndim != 4 or images.shape[1] not in (1, 3) or min(images.shape[2:]) < 2 * _BLOCK_SIZE:
        return images.new_zeros(len(images), dtype=torch.float32)
    # In an image rotated by its EXIF orientation, the block grid is aligned with the opposite border.
    origins = itertools.product(*({0, n % _BLOCK_SIZE} for n in images.shape[2:]))
    samples = [_sample_blocks(images, *origin) for origin in origins]
    grey_steps, level_counts = _measure_grey_levels(samples[0][..., ::_GREY_STEP_STRIDE])
    extents = samples[0].amax((1, 2, 3)) - samples[0].amin((1, 2, 3))
    has_8_bits = (extents <= _GREY_LEVEL_COUNT * grey_steps) & (level_counts >= _MIN_LEVEL_COUNT)
    if not may_contain_true(has_8_bits):
        return torch.zeros_like(grey_steps)
    steps = reduce(torch.maximum, (_measure_aligned_steps(blocks, grey_steps) for blocks in samples))
    if may_contain_true(steps == 0):
        tops, lefts = (_find_grid_offsets(view, grey_steps) for view in (images.mT, images))
        cropped_steps = _measure_aligned_steps(_sample_blocks(images, tops, lefts), grey_steps)
        steps = cropped_steps.where(steps == 0, steps)
    return steps.where(has_8_bits, 0)


def _find_grid_offsets(images: Tensor, grey_steps: Tensor) -> Tensor:
    """Return the column offset (B, 1, 1) at which blocks have the least high-frequency power."""
    lines = images[..., :: math.ceil(images.shape[2] / _LINE_COUNT), :_MAX_LINE_LENGTH].float()
    windows = (to_grey(lines)[:, 0] / grey_steps[:, None, None]).unfold(2, _BLOCK_SIZE, 1)
    basis = get_cached_constant(build_dct_basis, _BLOCK_SIZE, like=windows)[-_FINE_FREQUENCY_COUNT:]
    log_powers = (windows @ basis.T).square().sum(3).log1p().mean(1)
    return log_powers.unfold(1, _BLOCK_SIZE, _BLOCK_SIZE).mean(1).argmin(1).view(-1, 1, 1)


def _sample_blocks(images: Tensor, tops: Tensor | int, lefts: Tensor | int) -> Tensor:
    """Return flattened blocks (B, C, n, 64) of the grids that start at `tops` and `lefts` (B, 1, 1)."""
    stride = math.ceil(math.sqrt(math.prod(images.shape[2:]) / _BLOCK_SIZE**2 / _MAX_BLOCK_COUNT))
    rows, columns = (
        torch.arange(0, length - 2 * _BLOCK_SIZE + 2, stride * _BLOCK_SIZE, device=images.device)
        for length in images.shape[2:]
    )
    windows = images.unfold(2, _BLOCK_SIZE, 1).unfold(3, _BLOCK_SIZE, 1).movedim(1, 3)
    indices = torch.arange(len(images), device=images.device).view(-1, 1, 1)
    blocks = windows[indices, tops + rows[:, None], lefts + columns]
    return blocks.flatten(1, 2).flatten(3).transpose(1, 2).float()


def _build_low_frequency_basis() -> Tensor:
    return torch.kron(build_dct_basis(_BLOCK_SIZE), build_dct_basis(_BLOCK_SIZE))[_LOW_FREQUENCY_INDICES]


def _measure_aligned_steps(blocks: Tensor, grey_steps: Tensor) -> Tensor:
    coefficients = (
        get_cached_constant(_build_low_frequency_basis, like=blocks)
        @ to_grey(blocks)[:, 0].mT
        / grey_steps[:, None, None]
    )
    steps = torch.arange(
        _CANDIDATE_STEPS.start, _CANDIDATE_STEPS.stop, dtype=blocks.dtype, device=blocks.device
    )
    multiples = coefficients[:, :, None] / steps[:, None]
    is_nonzero = multiples.abs() > 0.5  # Zero is a multiple of every step.
    counts = is_nonzero.sum(3)
    # A large step also divides the coefficients of a noisy two-level pattern, but only approximately.
    is_inexact = (multiples - multiples.round()).abs() > _MAX_ROUNDING_ERROR / steps[:, None]
    matches = (2 * math.pi * multiples).cos().minimum(~is_inexact)
    scores = (matches * is_nonzero).sum(3) / (counts + _SCORE_PSEUDO_COUNT)
    is_significant = scores * counts.sqrt() > _MIN_SIGNIFICANCE
    scores, best_indices = (scores * is_significant * steps**_STEP_PREFERENCE_EXPONENT).max(2)
    candidates, is_quantised = steps[best_indices], scores > _MIN_SCORE
    log_ratios = (candidates / compute_masked_median(candidates, is_quantised)[:, None]).log()
    is_consistent = is_quantised & (log_ratios.abs() < _MAX_LOG_STEP_RATIO)
    is_jpeg = is_consistent.sum(1) >= _MIN_AGREEING_FREQUENCIES
    return (grey_steps * compute_masked_mean(candidates, is_consistent)).where(is_jpeg, 0)
