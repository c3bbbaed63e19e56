"""Train a gate until a deadline, with a learning-rate schedule that follows the measured speed."""

import time
import traceback

import torch
from torch.utils._python_dispatch import _disable_current_modes

from stm.numerics.collectives import ProcessGroup
from stm.training.tuning.gate_loss import denoise_crops
from stm.training.tuning.gate_objective import GateObjective, GateSettings
from stm.training.tuning.tune import TuningAlgorithm

CROP_STRIDES = 27  # 108 pixels: less border than stm.tune's 84, and divisible by every downsampling scale
STEPS_PER_CHECK = 10
WARMUP_STEPS = 40  # they compile kernels and capture graphs, so they are excluded from the measured speed
UNKNOWN_STEP_COUNT = 10**7  # the schedule's length until the speed is measured


class CompiledDenoiser:
    """`denoise_crops` through `torch.compile`. Its first call with each shape takes up to a minute."""

    def __init__(self):
        # Tensor cores need row lengths that are multiples of 8, and several of a gate's are not.
        self.compiled = torch.compile(denoise_crops, dynamic=False, options={"force_shape_pad": True})

    def __call__(self, *arguments):
        # torch.compile skips functions under a dispatch mode, such as the graphs' synchronisation check.
        with _disable_current_modes():
            return self.compiled(*arguments)


def create_algorithm(prior, scenes, batch_size, lr, hqs_fraction, use_compiler, seed):
    """Return the algorithm of `stm.tune`, for a `prior` that has a gate and for noiseless `scenes`."""
    settings = GateSettings(CROP_STRIDES, hqs_fraction, CompiledDenoiser() if use_compiler else denoise_crops)
    objective = GateObjective(prior, scenes, seed, 0.0, settings=settings)
    return TuningAlgorithm(objective, ProcessGroup(prior.model.device), UNKNOWN_STEP_COUNT, batch_size, lr)


def warm_up(algorithm):
    """Take the first steps. If compilation fails, training continues without it."""
    try:
        algorithm.step()
    except Exception:
        if algorithm.objective.loss is None or algorithm.objective.loss.denoise is denoise_crops:
            raise
        print(f"continuing without torch.compile after this error:\n{traceback.format_exc()}", flush=True)
        algorithm.objective.loss.denoise = denoise_crops
    algorithm.run_steps(WARMUP_STEPS)[-1].item()


def train_until(algorithm, deadline, report, report_seconds):
    """Step until `time.monotonic()` reaches `deadline`, when the learning rate reaches zero.

    `report(step_count, psnr)` is called every `report_seconds`, with the mean PSNR since its last call.
    """
    start_time = report_time = time.monotonic()
    first_step, psnrs = algorithm.completed_steps, []
    while algorithm.completed_steps < algorithm.optimizer.step_count:
        step_count = min(STEPS_PER_CHECK, algorithm.optimizer.step_count - algorithm.completed_steps)
        psnrs.append(torch.stack(algorithm.run_steps(step_count)).nanmean())
        now = time.monotonic()
        steps_per_second = (algorithm.completed_steps - first_step) / (now - start_time)
        algorithm.optimizer.step_count = algorithm.completed_steps + int((deadline - now) * steps_per_second)
        if now - report_time >= report_seconds:
            report(algorithm.completed_steps, torch.stack(psnrs).mean().item())
            report_time, psnrs = now, []
