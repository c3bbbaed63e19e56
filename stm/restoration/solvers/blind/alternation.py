"""Maximises the evidence of a free-form kernel from coarse to fine, from several starts."""

from collections.abc import Callable
from functools import cache
from typing import NamedTuple

from torch import Tensor

from stm.restoration.progress import consume_progress, track_progress
from stm.restoration.solvers.blind.crops import Crops
from stm.restoration.solvers.blind.evidence import (
    RANKING_FIT,
    SCREENING_FIT,
    compute_mean_evidence,
    compute_phase_gain,
)
from stm.restoration.solvers.blind.kernel_steps import (
    compute_support_penalties,
    compute_thickness_penalties,
    remove_noise_taps,
    resize_kernel,
    take_newton_step,
)
from stm.restoration.solvers.blind.posterior import ScenePosterior
from stm.restoration.solvers.blind.pyramid import Level, compute_transfer
from stm.restoration.solvers.blind.shapes import KernelShape
from stm.restoration.solvers.blind.streaks import extract_streaks

_ZOOM = 2**0.5  # Between adjacent levels. Level n has the scale _ZOOM ** -n.
_START_INDEX, _RANKING_INDEX = 2, 1  # The levels at which the starts end, and at which one is chosen.
_MIN_KERNEL_SIDE = 4  # A level at which the kernel would be smaller is skipped.
_MOMENTUM = 0.6  # Of the kernel.
_REFERENCE_PIXEL_COUNT = 2**16  # In fewer, the kernel's gradient is noisier, so its sparsity penalty rises.
_LIKELY_STREAK_COUNT = 2
_MIN_STREAK_DEVIATION = 2.0  # In pixels. The other starts find a shorter blur.
_START_FLOOR, _RANKING_FLOOR, _FINAL_FLOOR = 0.1, 0.12, 0.05  # For `remove_noise_taps`.
# Terms of a start's score, in nats per pixel. A point has a penalty so that a blur that is about as likely
# is refined and tested.
_TAP_PENALTY, _POINT_PENALTY, _PHASE_GAIN_WEIGHT = 3e-5, 0.03, 2.0
_MIN_POINT_MASS = 0.85
_TIME_FRACTIONS = 0.35, 0.2, 0.65  # Of the remaining time: the starts, the streaks, the ranking.


class Schedule(NamedTuple):
    """The alternation at one level. A pair holds the first and the last step's value.

    Attributes:
        model_errors, softness, covariance_weight, filter_step_size: See `ScenePosterior`.
        sparsities, knee: The weight and the argument of `compute_support_penalties`.
        thinning: The weight of `compute_thickness_penalties`.
        min_penalty_scale: Both weights are multiplied by the degrees of freedom, but at least by this.
        warmup_step_count: The steps that fit the scene to the initial kernel.
    """

    model_errors: tuple[float, float]
    sparsities: tuple[float, float]
    knee: float
    filter_step_size: float
    softness: float = 0.35
    thinning: float = 0.0
    covariance_weight: float = 1.0
    min_penalty_scale: float = 0.0
    step_count: int = 15
    warmup_step_count: int = 3


# Selected on simulated shake of the BSDS500 training images.
_COARSE = Schedule((1.2, 0.07), (0.34, 0.34), knee=0.29, filter_step_size=0.1, covariance_weight=0.75)
_STREAK = Schedule((0.3, 0.07), (0.4, 0.4), knee=0.29, filter_step_size=0.7, warmup_step_count=8)
_INTERMEDIATE = Schedule(
    (0.3, 0.02), (0.12, 0.45), knee=0.08, filter_step_size=0.16, softness=0.4, thinning=0.04
)
_FINE = Schedule(
    (0.05, 0.003),
    (0.4, 0.8),
    knee=0.03,
    filter_step_size=0.25,
    softness=0.55,
    thinning=0.05,
    min_penalty_scale=0.09,
    step_count=20,
)
# (First level, schedule). The later ones use fewer edges and favour wide kernels, to escape from no blur.
_STARTS = (
    (5, _COARSE),
    (6, _COARSE._replace(model_errors=(2.0, 0.3), sparsities=(0.5, 0.9), covariance_weight=1.2)),
    (7, _COARSE._replace(model_errors=(3.0, 0.3), sparsities=(0.8, 1.5), covariance_weight=1.5)),
)


class FreeFormEstimate(NamedTuple):
    kernel: Tensor
    has_point_optimum: bool  # Whether some start ended at no blur.


def estimate_free_form_kernel(crops: Crops, max_side: int) -> FreeFormEstimate:
    """Estimate a kernel (`max_side`, `max_side`), rounded up to odd."""
    get_level = cache(lambda index: Level.from_crops(crops, _ZOOM**-index, max_side))
    with consume_progress(_TIME_FRACTIONS[0]):
        starts = [_run_start(get_level, *start) for start in track_progress(_STARTS)]
    with consume_progress(_TIME_FRACTIONS[1]):
        starts += _refine_streaks(
            get_level(_START_INDEX), extract_streaks(crops.pixels, get_level(0).kernel_side)
        )
    level, kernels, scores = get_level(_RANKING_INDEX), [], []
    with consume_progress(_TIME_FRACTIONS[2]):
        for start in track_progress(starts):
            kernel = _refine_at_level(level, remove_noise_taps(start, _START_FLOOR), _INTERMEDIATE)
            kernels.append(remove_noise_taps(kernel, _RANKING_FLOOR))
            scores.append(_score_kernel(level, kernels[-1]))
    kernel = _refine_at_level(get_level(0), kernels[scores.index(max(scores))], _FINE)
    has_point_optimum = any(KernelShape.from_kernel(k).peak_mass > _MIN_POINT_MASS for k in kernels)
    return FreeFormEstimate(remove_noise_taps(kernel, _FINAL_FLOOR), has_point_optimum)


def _run_start(get_level: Callable[[int], Level], first_index: int, schedule: Schedule) -> Tensor:
    """Return the kernel at `_START_INDEX`, starting from no blur."""
    kernel = get_level(0).y.new_ones(1, 1)
    for index in range(first_index, _START_INDEX - 1, -1):
        if get_level(0).kernel_side * _ZOOM**-index >= _MIN_KERNEL_SIDE:
            kernel = _refine_at_level(get_level(index), kernel, schedule)
    return kernel


def _refine_streaks(level: Level, streaks: Tensor) -> list[Tensor]:
    """Return kernels at `level`, from the most likely of the full-size `streaks` and from the first."""
    kernels = [
        resize_kernel(streak, level.kernel_side, level.scale)
        for streak in streaks
        if KernelShape.from_kernel(streak).major_deviation > _MIN_STREAK_DEVIATION
    ]
    # The first is the brightest, whose clipping thickens it and so lowers its evidence.
    likely = sorted(kernels[1:], key=lambda kernel: -compute_mean_evidence(level, kernel, SCREENING_FIT))
    return [
        _alternate_steps(level, kernel, _STREAK) for kernel in kernels[:1] + likely[:_LIKELY_STREAK_COUNT]
    ]


def _score_kernel(level: Level, kernel: Tensor) -> float:
    shape = KernelShape.from_kernel(kernel)
    penalty = _TAP_PENALTY * shape.tap_count + _POINT_PENALTY * (shape.peak_mass > _MIN_POINT_MASS)
    phase_gain = compute_phase_gain(level, kernel, SCREENING_FIT._replace(filter_step_size=0.0))
    return compute_mean_evidence(level, kernel, RANKING_FIT) + _PHASE_GAIN_WEIGHT * phase_gain - penalty


def _refine_at_level(level: Level, coarser_kernel: Tensor, schedule: Schedule) -> Tensor:
    return _alternate_steps(level, resize_kernel(coarser_kernel, level.kernel_side, _ZOOM), schedule)


def _alternate_steps(level: Level, kernel: Tensor, schedule: Schedule) -> Tensor:
    """Return the kernel at `level` after alternating updates of the scene and of `kernel`."""
    extrapolated, transfer = kernel, compute_transfer(kernel, level.period)
    posterior = ScenePosterior(level, transfer, schedule.softness)
    noise_factor = max(1, level.scale * (_REFERENCE_PIXEL_COUNT / level.y.numel()) ** 0.5)
    for _ in range(schedule.warmup_step_count):
        posterior.update(transfer, schedule.model_errors[0])
    for step in range(schedule.step_count):
        model_error, sparsity = (
            first * (last / first) ** (step / (schedule.step_count - 1))
            for first, last in (schedule.model_errors, schedule.sparsities)
        )
        posterior.update(compute_transfer(extrapolated, level.period), model_error)
        derivatives = posterior.compute_derivatives(schedule.covariance_weight)
        posterior.update_filter(derivatives, schedule.filter_step_size)
        penalties = (
            sparsity * noise_factor * compute_support_penalties(extrapolated, schedule.knee, level.scale)
        )
        if schedule.thinning:
            penalties += schedule.thinning * compute_thickness_penalties(extrapolated)
        previous, (gradient, curvature, degrees_of_freedom) = kernel, derivatives
        kernel = take_newton_step(
            level,
            extrapolated,
            gradient,
            curvature,
            penalties * degrees_of_freedom.clamp(min=schedule.min_penalty_scale),
        )
        extrapolated = previous.lerp(kernel, 1 + _MOMENTUM).relu()
        extrapolated = extrapolated / extrapolated.sum()
    return kernel
