"""Decides which blur an image has, if any: a free-form kernel, a disc or a Gaussian.

Texture, repeated patterns and depth of field all make some kernel more likely than none, so the evidence
alone would sharpen sharp photographs. The limits were selected on BSDS500 training images, both PolyU sets
and scikit-image's samples, sharp and with simulated blur. Gains are in nats per pixel.
"""

import math
from operator import attrgetter
from typing import NamedTuple

from torch import Tensor
from torch.nn.functional import avg_pool2d

from stm.numerics.transfers import cast_like
from stm.operators import build_disc_kernel, gaussian_kernel
from stm.restoration.solvers.blind.crops import Crops
from stm.restoration.solvers.blind.defocus import estimate_disc_radius
from stm.restoration.solvers.blind.evidence import (
    EvidenceFit,
    average_over_pixels,
    compute_log_evidence,
    compute_mean_evidence,
    compute_phase_gain,
)
from stm.restoration.solvers.blind.kernel_steps import remove_noise_taps, resize_kernel
from stm.restoration.solvers.blind.pyramid import Level
from stm.restoration.solvers.blind.shapes import KernelShape

# Shake is tested at half size and on the strongest edges, where compression and coloured noise matter little.
_SHAKE_SCALE, _SHAKE_FIT = 0.5, EvidenceFit(step_count=16, model_error=0.3)
_SHAKE_NULL_SIGMAS = (0.3, 0.7)  # The softness of sharp photographs, in pixels of that size.
_MIN_SHAKE_GAIN, _MIN_PHASE_GAIN = 0.01, 0.005
_MIN_BLUR_DEVIATION = 1.6  # Along a kernel's longer axis, in pixels. A narrower kernel is that softness.
_MAX_BLUR_TAP = 0.2  # A larger tap is a sharp image, and the other taps are its scene's structure.
_MAX_TRAJECTORY_FAINT_MASS = 0.3  # A scene's dominant direction gives a line with long, faint tails.
_MAX_CLEAN_FAINT_MASS = 0.18  # Only a clean line may be the blur of an image that has pixel-sized detail.
_MAX_TRAJECTORY_AREA, _MIN_TRAJECTORY_ELONGATION = 120, 1.8
_MAX_SPAN, _MAX_TRAJECTORY_SPAN = 0.97, 0.8  # A scene's lines continue to the kernel's borders.
_MAX_AREA, _MAX_AREA_FRACTION = 350, 0.3  # In pixels, and of the support. A larger kernel copies a pattern.
# Most taps of a large support are haze, so the floor of `remove_noise_taps` rises with their number.
_MAX_HAZE_FLOOR, _HAZY_TAP_COUNT = 0.5, 230

_DEFOCUS_FIT = EvidenceFit(step_count=7, model_error=0.05)
_PROFILE_FIT = EvidenceFit(step_count=12, model_error=0.01, filter_step_size=0.7)
_DEFOCUS_NULL_SIGMAS = (0.5, 1.0)
_MIN_DETAIL_GAIN = 0.1  # Of the first of those over the second.
_DETAIL_KERNEL_SIDE = 31  # It sets the border between the crops' periodic copies.
_DISC_BANDS = (0.3, 0.5)  # In cycles per pixel. Above the first, a JPEG's noise is far from white.
_MIN_DISC_RADIUS = 2.0  # A smaller disc is as narrow as those Gaussians.
_GAUSSIAN_SIGMAS = (1.5, 1.9, 2.4, 3.0, 3.8, 4.8, 6.0)
_RETAINED_SIGMA = 0.55  # The part of a Gaussian that is left in the image as its natural softness.
_MIN_DEFOCUS_GAIN = 0.02  # Any blur makes a small disc or Gaussian slightly more likely than none.
_DISC_BONUS = 0.005  # A disc is a likelier cause than a free-form kernel that resembles it.
_BLOCK_SIDE, _MIN_BLOCK_GAIN = 32, -0.1  # A block below this gain is in focus.


class Defocus(NamedTuple):
    """A disc or a Gaussian."""

    kernel: Tensor
    evidence: float
    is_uniform: bool  # Whether no part of the image is in focus.


class _Candidate(NamedTuple):
    kernel: Tensor
    evidence: float
    pixel_evidences: Tensor


def _has_pixel_detail(crops: Crops) -> bool:
    """Return whether `crops` have detail at the scale of one pixel, as those of a sharp image have."""
    level = Level.from_crops(crops, 1, _DETAIL_KERNEL_SIDE)
    sharp, soft = (
        compute_mean_evidence(level, _build_gaussian(sigma, level.y), _DEFOCUS_FIT)
        for sigma in _DEFOCUS_NULL_SIGMAS
    )
    return sharp > soft + _MIN_DETAIL_GAIN


def is_point_like(shape: KernelShape) -> bool:
    """Return whether a kernel of this `shape` is what a sharp scene yields."""
    return shape.max_tap > _MAX_BLUR_TAP or shape.major_deviation < _MIN_BLUR_DEVIATION


def find_shake(crops: Crops, estimate: Tensor) -> Tensor | None:
    """Return `estimate` without its haze, if it is likely and has a blur's shape or phase."""
    shape = KernelShape.from_kernel(estimate)
    max_area = min(_MAX_AREA, _MAX_AREA_FRACTION * estimate.numel())
    if shape.major_deviation < _MIN_BLUR_DEVIATION or shape.area > max_area:
        return None
    if shape.faint_mass > _MAX_CLEAN_FAINT_MASS and _has_pixel_detail(crops):
        return None
    kernel = remove_noise_taps(estimate, _MAX_HAZE_FLOOR * min(1, shape.tap_count / _HAZY_TAP_COUNT) ** 2)
    if (trimmed_shape := KernelShape.from_kernel(kernel)).span > _MAX_SPAN:
        return None
    level = Level.from_crops(crops, _SHAKE_SCALE, len(kernel))
    reduced = resize_kernel(kernel, level.kernel_side, level.scale)
    null_evidence = max(
        compute_mean_evidence(level, _build_gaussian(sigma, kernel), _SHAKE_FIT)
        for sigma in _SHAKE_NULL_SIGMAS
    )
    gain = compute_mean_evidence(level, reduced, _SHAKE_FIT) - null_evidence
    overfitting = _estimate_overfitting(level, reduced)
    is_clean = not is_point_like(shape) and shape.faint_mass < _MAX_TRAJECTORY_FAINT_MASS
    is_trajectory = is_clean and _is_thin_and_long(trimmed_shape)
    if is_trajectory and gain > _MIN_SHAKE_GAIN + overfitting:
        return kernel
    min_phase_gain = _MIN_PHASE_GAIN + overfitting / 2  # The phase is half of the kernel's parameters.
    return kernel if gain > 0 and compute_phase_gain(level, reduced, _SHAKE_FIT) > min_phase_gain else None


def _estimate_overfitting(level: Level, kernel: Tensor) -> float:
    """Return Akaike's penalty of one nat for each fitted tap, which matters in a small image."""
    return average_over_pixels(level, kernel > 0)


def _is_thin_and_long(shape: KernelShape) -> bool:
    is_long = shape.major_deviation > _MIN_TRAJECTORY_ELONGATION * shape.minor_deviation
    return is_long and shape.area < _MAX_TRAJECTORY_AREA and shape.span < _MAX_TRAJECTORY_SPAN


def score_against_defocus(level: Level, kernel: Tensor) -> float:
    """Return the evidence of a free-form `kernel`, for comparison with that of a `Defocus`."""
    return compute_mean_evidence(level, kernel, _DEFOCUS_FIT) - _estimate_overfitting(level, kernel)


def find_defocus(crops: Crops, level: Level) -> Defocus | None:
    """Return the best disc or Gaussian at the full-size `level`, if it exceeds no blur's evidence."""
    nulls = [_score_kernel(level, _build_gaussian(sigma, level.y)) for sigma in _DEFOCUS_NULL_SIGMAS]
    null = max(nulls, key=attrgetter("evidence"))
    radii = {estimate_disc_radius(crops.pixels, level.kernel_side / 2 - 1, band) for band in _DISC_BANDS}
    discs = [cast_like(build_disc_kernel(radius), level.y) for radius in radii if radius > _MIN_DISC_RADIUS]
    candidates = [*(_score_kernel(level, disc, _DISC_BONUS) for disc in discs), _fit_gaussian(level, null)]
    candidates = [c for c in candidates if c.evidence > null.evidence + _MIN_DEFOCUS_GAIN]
    if not candidates:
        return None
    # A soft scene favours the Gaussian, unless the scene filter is fitted.
    best = max(candidates, key=lambda candidate: compute_mean_evidence(level, candidate.kernel, _PROFILE_FIT))
    block_gains = avg_pool2d(best.pixel_evidences - null.pixel_evidences, _BLOCK_SIDE, _BLOCK_SIDE // 2)
    return Defocus(best.kernel, best.evidence, is_uniform=bool(block_gains.min() > _MIN_BLOCK_GAIN))


def _fit_gaussian(level: Level, best: _Candidate) -> _Candidate:
    """Widen a Gaussian for as long as its evidence rises above that of `best`."""
    for sigma in _GAUSSIAN_SIGMAS:
        gaussian = _build_gaussian(sigma, level.y)
        if (
            len(gaussian) > level.kernel_side
            or (wider := _score_kernel(level, gaussian)).evidence < best.evidence
        ):
            break
        best = wider._replace(kernel=_build_gaussian(math.sqrt(sigma**2 - _RETAINED_SIGMA**2), level.y))
    return best


def _score_kernel(level: Level, kernel: Tensor, bonus: float = 0.0) -> _Candidate:
    evidences = compute_log_evidence(level, kernel, _DEFOCUS_FIT)
    return _Candidate(kernel, average_over_pixels(level, evidences) + bonus, evidences)


def _build_gaussian(sigma: float, like: Tensor) -> Tensor:
    return cast_like(gaussian_kernel(sigma), like)
