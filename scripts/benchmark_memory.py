"""Print the peak resident memory of each task, with default settings, for a colour result of 24 megapixels.

python scripts/benchmark_memory.py [TASK ...] [--megapixels 24] [--quick]

Each task runs in a new process, whose peak includes torch and the input.
"""

import argparse
import math
import resource
import time
from concurrent.futures import ProcessPoolExecutor

import torch
from shake import simulate_shake_kernel

import stm
from stm.operators import Blur, Downsample
from stm.restoration import large_images
from stm.restoration.solvers.schedules import SCHEDULES

ASPECT_RATIO = 1.5
SIGMA = 2 / 255
QUICK_STEP_COUNT = 3  # From its third step on, a solver holds all its arrays.
QUICK_TILE_COUNT = 1


def create_measurement(operator, height, width, gain=1.0, sigma=SIGMA):
    """Return a noisy, clipped measurement of `height` × `width` pixels that repeats a degraded photograph."""
    photograph = operator(gain * stm.images.sample())
    rows, columns = (torch.arange(n) % m for n, m in zip((height, width), photograph.shape[2:], strict=True))
    y = photograph[:, :, rows][..., columns]
    return y.add_(torch.randn_like(y), alpha=sigma).clamp_(0, 1)


def deblur(height, width, gain=0.8):
    kernel = simulate_shake_kernel(21, seed=0)
    return stm.deblur(create_measurement(Blur(kernel, "periodic").A, height, width, gain), kernel)


def inpaint(*size, sigma=SIGMA):
    return stm.inpaint(create_measurement(torch.clone, *size, sigma=sigma), torch.rand(size) > 0.5)


def denoise_varying_noise(height, width):
    y, sigmas = create_measurement(torch.clone, height, width), torch.linspace(0, 15 * SIGMA, width)
    return stm.denoise(y.addcmul_(torch.randn_like(y), sigmas))


TASKS = {
    "denoise": lambda *size: stm.denoise(create_measurement(torch.clone, *size)),
    "denoise-varying": denoise_varying_noise,
    "deblur": deblur,
    "deblur-clipped": lambda *size: deblur(*size, gain=1.5),
    "inpaint": inpaint,
    "inpaint-noisy": lambda *size: inpaint(*size, sigma=5 * SIGMA),
    "upscale": lambda *size: stm.upscale(create_measurement(Downsample(2).A, *(n // 2 for n in size)), 2),
}


def shorten_solvers():
    """Keep only the first steps of each solver and one interior tile. The rest need no more memory."""
    for schedules in SCHEDULES.values():
        schedules["default"] = schedules["default"]._replace(
            steps=schedules["default"].steps[:QUICK_STEP_COUNT]
        )
    split_into_tiles = large_images.split_into_tiles
    large_images.split_into_tiles = lambda *arguments: [
        parts[1:][:QUICK_TILE_COUNT] or parts for parts in split_into_tiles(*arguments)
    ]


def measure_task(name, megapixels, is_quick):
    """Return the peak memory in GB and the CPU time in seconds of this process, after running task `name`."""
    if is_quick:
        shorten_solvers()
    torch.manual_seed(0)
    height = round(math.sqrt(megapixels * 1e6 / ASPECT_RATIO))
    with torch.no_grad():
        TASKS[name](height, round(ASPECT_RATIO * height))
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * 1024 / 1e9, time.process_time()


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("tasks", nargs="*", choices=list(TASKS), help="by default all")
    parser.add_argument("--megapixels", type=float, default=24)
    parser.add_argument("--quick", action="store_true", help="run only three steps on one interior tile")
    arguments = parser.parse_args()
    for name in arguments.tasks or TASKS:
        with ProcessPoolExecutor(1) as pool:
            gigabytes, seconds = pool.submit(
                measure_task, name, arguments.megapixels, arguments.quick
            ).result()
        print(f"| {name} | {gigabytes:.2f} GB | {seconds:.0f} s |", flush=True)


if __name__ == "__main__":
    main()
