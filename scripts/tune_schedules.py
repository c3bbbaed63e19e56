"""Tune the steps of a schedule in stm/restoration/solvers/schedules.py, and print the new table.

python scripts/tune_schedules.py DATA blur|mask [--quality best] [--samples 300]

Adam minimises the log error of `stm.restore` on degraded crops of the BSDS500 training images.
"""

import argparse
import math
from pathlib import Path
from unittest.mock import patch

import torch
from protocols import read_pixels, split_training_files
from shake import simulate_shake_kernel
from torch.nn.functional import interpolate

import stm
from stm import images
from stm.operators import Blur, Mask
from stm.operators.named_kernels import parse_kernel
from stm.restoration.solvers import schedules

CROP_SIZE = 96
ERROR_FLOOR = 1e-4  # Keeps nearly flat crops from dominating the loss.
# Ripples on a plain wall are visible but hardly affect the error, so some crops get a wall with its own loss.
WALL_PROBABILITY, WALL_WIDTH, WALL_MARGIN, WALL_WEIGHT, WALL_ERROR_FLOOR = 0.25, 44, 10, 0.04, 1e-7
MAX_GRADIENT_NORM = 0.3
WARMUP_SAMPLE_COUNT = 5


def draw_uniform(low, high):
    return low + (high - low) * torch.rand(()).item()


def draw_crop(files):
    """Return a crop of a photograph, reduced to remove its JPEG artefacts. Three in four are grey."""
    x = read_pixels(files[torch.randint(len(files), ())])
    x = interpolate(x, scale_factor=draw_uniform(0.45, 0.9), mode="bicubic", antialias=True)
    top, left = (torch.randint(length - CROP_SIZE, ()) for length in x.shape[2:])
    x = x[..., top : top + CROP_SIZE, left : left + CROP_SIZE]
    return images.to_grey(x) if draw_uniform(0, 1) < 0.75 else x


def draw_blur():
    """Return camera shake or, one time in four, a Gaussian or a disc, and a σ of 0.8 to 7 grey levels."""
    if draw_uniform(0, 1) < 0.75:
        extent, seed = int(draw_uniform(7, 24)), int(draw_uniform(0, 1e6))
        kernel = simulate_shake_kernel(extent, seed, lens_sigma=draw_uniform(0.3, 0.9))
    else:
        name = "gaussian" if draw_uniform(0, 1) < 0.6 else "disc"
        kernel = parse_kernel(f"{name}:{draw_uniform(0.8, 2 if name == 'gaussian' else 5):.2f}", 2)
    return Blur(kernel, "periodic"), 0.8 * 3 ** (draw_uniform(0, 1) + draw_uniform(0, 1)) / 255


def draw_mask():
    """Return missing pixels or, one time in four, missing blocks, and a σ that is mostly 0."""
    is_scattered = draw_uniform(0, 1) < 0.75
    side, fraction = (1, draw_uniform(0.2, 0.85)) if is_scattered else (6, draw_uniform(0.1, 0.3))
    mask = torch.rand(CROP_SIZE // side, CROP_SIZE // side) > fraction
    mask = mask.repeat_interleave(side, 0).repeat_interleave(side, 1)
    return Mask(mask), max(draw_uniform(-30, 10), 0) / 255


DEGRADATIONS = {"blur": draw_blur, "mask": draw_mask}


def tune_steps(files, kind, quality, sample_count, learning_rate):
    """Return the tuned table (field, step) of the schedule for `kind` and `quality`."""
    steps, get_step_table = schedules.IMAGE_SCHEDULES[kind][quality].steps, schedules.get_step_table
    table = get_step_table(steps, torch.zeros(())).clone().requires_grad_()
    optimizer = torch.optim.Adam([table], betas=(0.85, 0.97))
    with patch.object(
        schedules, "get_step_table", lambda key, like: table if key == steps else get_step_table(key, like)
    ):
        for index in range(sample_count):
            ramp = min((index + 1) / WARMUP_SAMPLE_COUNT, 1, 1.5 * (1 - index / sample_count))
            optimizer.param_groups[0]["lr"] = learning_rate * ramp
            x, (operator, sigma) = draw_crop(files), DEGRADATIONS[kind]()
            has_wall = draw_uniform(0, 1) < WALL_PROBABILITY
            if has_wall:
                x[..., :WALL_WIDTH] = draw_uniform(0.2, 0.8)
            y = operator.A(x) + sigma * torch.randn_like(x)
            result = stm.restore(y, operator, sigma, quality=quality, data_range=1)
            optimizer.zero_grad()
            wall_variance = result[..., WALL_MARGIN : WALL_WIDTH - WALL_MARGIN].var()
            wall_loss = has_wall * WALL_WEIGHT * (wall_variance + WALL_ERROR_FLOOR).log()
            (((result - x).square().mean() + ERROR_FLOOR).log() + wall_loss).backward()
            if math.isfinite(torch.nn.utils.clip_grad_norm_(table, MAX_GRADIENT_NORM)):
                optimizer.step()
    return table.detach()


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", type=Path)
    parser.add_argument("kind", choices=DEGRADATIONS)
    parser.add_argument("--quality", default="default")
    parser.add_argument("--samples", type=int, default=300)
    parser.add_argument("--learning-rate", type=float, default=0.03)
    parser.add_argument("--seed", type=int, default=0)
    arguments = parser.parse_args()
    torch.manual_seed(arguments.seed)
    files = split_training_files(arguments.data)[0]
    table = tune_steps(files, arguments.kind, arguments.quality, arguments.samples, arguments.learning_rate)
    for values in table.T.tolist():
        print(f"({', '.join(f'{value:.2f}' for value in values)}),")


if __name__ == "__main__":
    main()
