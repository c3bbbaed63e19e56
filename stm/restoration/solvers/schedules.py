"""The hyperparameters of half-quadratic splitting for each kind of operator and quality."""

from typing import NamedTuple

import torch
from torch import Tensor

from stm.numerics.transfers import get_cached_constant

MIN_SIGMA = 0.3 / 255  # the quantisation noise of an 8-bit file; keeps ρ positive at σ = 0
_DOWNSAMPLING_EXPONENT = 0.25  # the initial σ grows with this power of x.numel() / y.numel()
_HIGH_NOISE_SIGMA = 10 / 255  # σ / contrast at which the weak-noise and strong-noise settings weigh equally
_HIGH_NOISE_AVERAGING_DECAY = 0.75
_MAX_INITIAL_STEP_FRACTION = (
    0.35  # the weight of the strong-noise settings from which no initial data step helps
)


class Step(NamedTuple):
    """One iteration's deviations from plain HQS. All but `momentum` vanish under strong noise.

    With z = denoise(x), the data step starts from e = z + momentum · (z − previous z) + feedback · (z − x),
    and its change to e is multiplied by the gain. The last iteration has no momentum or feedback.
    """

    log_sigma: float = 0.0  # of a factor on the denoiser's σ
    log_penalty: float = 0.0  # of a factor on ρ
    log_gain: float = 0.0
    feedback: float = 0.0  # cancels the noise that the denoiser passes, like an Onsager correction
    momentum: float = 0.0  # speeds up convergence in the operator's null space
    # The logarithm of the noise spectrum that the denoiser is given: see `iterate_spectra`.
    noise_exponent: float = 0.0  # on the power of the data step's noise
    tilt: float = 0.0  # its slope and curvature in the radial frequency
    curvature: float = 0.0
    log_chroma: float = 0.0  # of the power of chroma relative to luma
    passband_exponent: float = 0.0  # on the fraction of the data that the data step fits
    best_quality: bool = False  # whether the prior step uses the best-quality denoiser


class Schedule(NamedTuple):
    """HQS hyperparameters. Each σ is in 8-bit grey levels, and is scaled by the image's contrast."""

    steps: tuple[Step, ...]
    prior_weight: float  # factor on the penalty ρ under weak noise
    initial_sigma: float  # the denoiser's first σ
    final_sigma_factor: float  # the denoiser's last σ, relative to the measurement's
    min_sigma: float = 1.5  # added to the last σ in quadrature
    residual_sigma: float = 2.5  # assumed error of the last prior step, which sets the final ρ
    averaging_decay: float = 0.0  # of the exponential moving average of z
    high_noise_prior_weight: float = 1.0  # replaces `prior_weight` under strong noise
    starts_with_data_step: bool = False
    flat_threshold: float = 0.0  # the local detail, relative to σ, at which the final data step is halved
    default_weight: float = 0.0  # of the default quality's result in the mean, since its errors are different

    @property
    def step_count(self) -> int:
        return len(self.steps)

    @property
    def has_spectra(self) -> bool:
        return any(step.noise_exponent for step in self.steps)

    def compute_sigmas(self, sigma: Tensor, contrast: Tensor, downsampling_ratio: float = 1.0) -> Tensor:
        """Return the denoiser's σ (step_count, B), decreasing geometrically."""
        last = torch.hypot(self.final_sigma_factor * sigma, self.min_sigma / 255 * contrast)
        first = torch.hypot(
            self.initial_sigma / 255 * max(downsampling_ratio, 1) ** _DOWNSAMPLING_EXPONENT * contrast, last
        )
        exponents = torch.linspace(0, 1, self.step_count, dtype=last.dtype, device=last.device)
        return first * (last / first) ** exponents[:, None]


Schedules = dict[str, dict[str, Schedule]]  # by kind of operator and by quality


class StepPlan(NamedTuple):
    """A schedule's values for a batch: (step_count, B) each, unless noted."""

    denoiser_sigmas: Tensor
    penalties: Tensor
    gains: Tensor
    feedbacks: Tensor
    momenta: Tensor
    spectrum_coefficients: Tensor  # (5, step_count, B)
    averaging_decay: Tensor  # (B,)
    initial_gain: Tensor  # (B,), of the data step before the first prior step


def plan_steps(
    sigma: Tensor,
    contrast: Tensor,
    operator_norm: Tensor | float,
    schedule: Schedule,
    downsampling_ratio: float,
) -> tuple[Tensor, ...]:
    """Return the fields of the `StepPlan` for images with noise `sigma` (B,) and `contrast` (B,)."""
    high_noise_fraction = sigma**2 / (sigma**2 + (_HIGH_NOISE_SIGMA * contrast) ** 2)
    low_noise_fraction = 1 - high_noise_fraction
    table = get_step_table(schedule.steps, sigma)[..., None]
    log_sigmas, log_penalties, log_gains, feedbacks, _, *coefficients = low_noise_fraction * table
    sigmas = schedule.compute_sigmas(sigma, contrast, downsampling_ratio)
    weight = (
        schedule.prior_weight * low_noise_fraction + schedule.high_noise_prior_weight * high_noise_fraction
    )
    residual_sigmas = torch.cat([sigmas[1:], schedule.residual_sigma / 255 * contrast[None]])
    penalties = weight * (operator_norm * torch.hypot(sigma, MIN_SIGMA * contrast) / residual_sigmas) ** 2
    return (
        sigmas * log_sigmas.exp(),
        penalties * log_penalties.exp(),
        log_gains.exp(),
        feedbacks,
        table[Step._fields.index("momentum")].expand_as(feedbacks),
        torch.stack(coefficients),
        schedule.averaging_decay * low_noise_fraction + _HIGH_NOISE_AVERAGING_DECAY * high_noise_fraction,
        (2 - 2 * high_noise_fraction / _MAX_INITIAL_STEP_FRACTION).clamp(0, 1),
    )


def get_step_table(steps: tuple[Step, ...], like: Tensor) -> Tensor:
    """Return the numeric fields of `steps` as a tensor (field, step)."""
    return get_cached_constant(_build_step_table, steps, like=like)


def _build_step_table(steps: tuple[Step, ...]) -> Tensor:
    return torch.tensor([step[:-1] for step in steps], dtype=torch.float64, device="cpu").T


def _repeat_step(count: int, momentum: float = 0.0, best_quality: bool = False) -> tuple[Step, ...]:
    """Return `count` plain steps. The first update is too large to extrapolate."""
    return tuple(Step(momentum=momentum * (index > 1), best_quality=best_quality) for index in range(count))


# Selected on the BSDS500 training images; the tables of steps by scripts/tune_schedules.py.
_BLUR_STEPS = (
    Step(0.46, -0.45, 0.58, 0.53, 0.0),
    Step(0.54, 0.14, 0.25, 1.42, -0.39),
    Step(0.79, -0.66, 0.6, 0.94, 0.2),
    Step(0.04, -0.3, 0.03, 0.59, -0.19),
    Step(0.57, -0.43, 0.14, 0.42, -0.09),
    Step(0.55, -0.57, 0.19, 0.24, -0.22),
    Step(0.55, -0.69, 0.21, 0.03, -0.35),
    Step(0.62, -0.74, 0.2, -0.08, -0.37),
    Step(0.53, -0.76, 0.24, -0.1, -0.38),
    Step(0.31, -0.26, -0.18, 0.0, 0.0),
)
# The first seven of those steps, and then ten non-local ones, whose denoiser tolerates a lower ρ.
_BEST_BLUR_STEPS = (
    Step(0.46, -0.18, 0.58, 0.53, 0.0),
    Step(0.41, 0.68, 0.25, 1.42, -0.39),
    Step(0.52, 0.14, 0.6, 0.94, 0.2),
    Step(-0.36, 0.77, 0.03, 0.59, -0.19),
    Step(0.03, 0.91, 0.14, 0.42, -0.09),
    Step(-0.12, 1.04, 0.19, 0.24, -0.22),
    Step(-0.25, 1.19, 0.21, 0.03, -0.35),
    Step(-0.26, 0.28, 0.2, 0.0, 0.0, best_quality=True),
    Step(-0.18, 0.13, 0.2, 0.0, 0.0, best_quality=True),
    Step(-0.11, -0.02, 0.2, 0.0, 0.0, best_quality=True),
    Step(-0.03, -0.17, 0.2, 0.0, 0.0, best_quality=True),
    Step(0.04, -0.32, 0.2, 0.0, 0.0, best_quality=True),
    Step(0.12, -0.47, 0.2, 0.0, 0.0, best_quality=True),
    Step(0.19, -0.62, 0.2, 0.0, 0.0, best_quality=True),
    Step(0.27, -0.77, 0.2, 0.0, 0.0, best_quality=True),
    Step(0.34, -0.92, 0.2, 0.0, 0.0, best_quality=True),
    Step(0.42, -0.25, -0.18, 0.0, 0.0, best_quality=True),
)
# These give the denoiser a noise spectrum.
_COLOURED_STEPS = (
    Step(0.56, -0.46, 0.46, 1.34, 0.00, 0.99, 0.04, 0.46, 0.08, 0.02),
    Step(0.42, -0.20, 0.33, 1.40, -0.03, 0.05, -0.56, 0.73, -0.39, 0.18),
    Step(0.96, -0.96, 0.53, 0.16, -0.27, -0.14, -0.47, 0.29, -0.26, 0.73),
    Step(0.12, -0.63, 0.55, 0.71, -0.27, 0.39, -0.86, 0.54, -0.01, 0.66),
    Step(0.49, -0.70, 0.83, 0.89, -0.26, 0.18, -0.74, 0.80, 0.38, 0.38),
    Step(0.50, -0.77, 0.66, 0.66, -0.31, -0.04, -0.67, 0.60, 0.31, 0.55),
    Step(0.74, -0.76, 0.61, 0.55, -0.39, -0.16, -0.45, 0.45, 0.36, 0.34),
    Step(0.67, -1.16, 0.88, 0.17, -0.13, 0.18, -0.36, 0.58, 0.17, 0.37),
    Step(0.43, -0.98, 0.40, 0.21, -0.35, 0.58, -0.56, 0.05, -0.05, 0.12),
    Step(0.55, -0.10, 0.00, 0.00, 0.00, 0.00, -0.06, 0.33, 0.16, 0.29),
)
_BEST_COLOURED_STEPS = (
    Step(0.32, -0.31, 0.30, 1.42, 0.00, 0.85, 0.24, 0.75, -0.08, -0.22),
    Step(0.26, 0.02, 0.68, 1.66, -0.05, -0.22, -0.53, 1.08, -0.23, 0.07),
    Step(0.24, -0.46, 0.69, 0.36, 0.05, 0.02, -0.01, 0.90, -0.65, 0.33),
    Step(-0.40, -0.11, 0.79, 0.70, -0.27, -0.06, -1.37, 0.80, -0.06, 0.97),
    Step(-0.10, 0.12, 0.72, 1.03, -0.10, 0.26, -0.85, 0.82, 0.35, 0.63),
    Step(0.32, 0.22, 0.80, 0.95, -0.11, 0.16, -0.72, 0.37, 0.27, 0.38, True),
    Step(0.60, -0.46, 0.77, 0.66, -0.40, -0.08, -0.89, 0.80, 0.37, 0.58, True),
    Step(0.61, -0.50, 0.83, 0.50, -0.21, -0.01, -0.46, 0.55, 0.10, 0.40, True),
    Step(0.84, -0.62, 0.64, 0.54, -0.34, -0.22, -0.42, 0.43, 0.05, 0.37, True),
    Step(0.38, -0.91, 0.98, 0.25, -0.12, 0.50, -0.65, 0.77, 0.32, 1.03, True),
    Step(0.74, -1.31, 0.95, 0.35, -0.59, 0.35, -0.45, 0.57, 0.09, 0.70, True),
    Step(0.64, -1.03, 0.63, 0.33, -0.34, 0.66, -0.61, -0.11, -0.18, 0.30, True),
    Step(1.14, 0.06, -0.05, 0.00, 0.00, -0.24, 0.08, 0.11, 0.15, 0.17, True),
)
_BLUR = Schedule(
    steps=_BLUR_STEPS,
    prior_weight=0.75,
    initial_sigma=52,
    final_sigma_factor=0.8,
    min_sigma=2.6,
    residual_sigma=1.85,
    averaging_decay=0.2,
    starts_with_data_step=True,
    flat_threshold=0.5,
)
_COLOURED = _BLUR._replace(steps=_COLOURED_STEPS, prior_weight=0.69, averaging_decay=0.35)
_MASK_STEPS = (
    Step(-0.2, -0.2, 0.04, -0.26, 0.0),
    Step(-0.27, -0.42, 0.09, 0.1, 0.09),
    Step(0.0, -0.47, 0.86, 0.21, 0.38),
    Step(0.2, -0.57, 0.77, 0.39, 0.39),
    Step(-0.23, -0.82, 0.34, 0.54, 0.29),
    Step(-0.03, -0.7, 0.23, 0.49, 0.32),
    Step(0.03, -0.82, 0.49, 0.77, 0.25),
    Step(0.32, -0.67, 0.36, 0.65, 0.36),
    Step(0.12, -0.43, 0.51, 0.8, 0.55),
    Step(0.31, 0.08, -0.16, 0.0, 0.0),
)
_MASK = Schedule(
    steps=_MASK_STEPS, prior_weight=0.45, initial_sigma=120, final_sigma_factor=1.1, min_sigma=1.33
)
_DOWNSAMPLING = Schedule(
    steps=_repeat_step(8, 0.53),
    prior_weight=0.45,
    initial_sigma=52,
    final_sigma_factor=1.1,
    min_sigma=3.0,
    high_noise_prior_weight=0.4,
)
_POISSON = Schedule(
    steps=_repeat_step(8), prior_weight=0.75, initial_sigma=90, final_sigma_factor=1.5, averaging_decay=0.3
)
SCHEDULES = {
    "blur": {
        "default": _BLUR,
        "best": _BLUR._replace(steps=_BEST_BLUR_STEPS, averaging_decay=0.5, default_weight=0.35),
    },
    "mask": {
        "default": _MASK,
        "best": _MASK._replace(steps=_repeat_step(12, 0.6, True), averaging_decay=0.3, default_weight=0.4),
    },
    "downsampling": {
        "default": _DOWNSAMPLING,
        "best": _DOWNSAMPLING._replace(steps=_repeat_step(24, 0.53), averaging_decay=0.6),
    },
    "poisson": {
        "default": _POISSON,
        "best": _POISSON._replace(steps=_repeat_step(16), averaging_decay=0.6),
    },
}
# A volume's iterates have no 2-D spectrum, and gates are trained on those of `SCHEDULES`.
IMAGE_SCHEDULES = SCHEDULES | {
    "blur": {"default": _COLOURED, "best": _COLOURED._replace(steps=_BEST_COLOURED_STEPS)}
}
# The tables rely on a posterior-mean denoiser. MAP estimates lose 0.9 dB with them, and take plain steps.
_PLAIN_BLUR = _BLUR._replace(
    steps=_repeat_step(8, 0.38), averaging_decay=0.0, starts_with_data_step=False, flat_threshold=0.0
)
_PLAIN_MASK = _MASK._replace(steps=_repeat_step(8, 0.6))
PLAIN_SCHEDULES = SCHEDULES | {
    "blur": {
        "default": _PLAIN_BLUR,
        "best": _PLAIN_BLUR._replace(steps=_repeat_step(12, 0.38), averaging_decay=0.3),
    },
    "mask": {
        "default": _PLAIN_MASK,
        "best": _PLAIN_MASK._replace(steps=_repeat_step(12, 0.6), averaging_decay=0.3),
    },
}
