"""Loading, degradation and scoring of the benchmark data. docs/results.md describes the DATA directory."""

import argparse
import math
import time
import warnings
from collections.abc import Callable
from pathlib import Path

import torch

from stm import images, metrics
from stm.data import Patches
from stm.numerics.patch_grids import get_detail_basis
from stm.operators import Downsample

GOLDHILL_SIGMA = 2 / 255
VALIDATION_IMAGE_COUNT = 20
# Converts a log density of the 63 DCT coefficients to the published convention, which drops the last pixel.
DROPPED_PIXEL_NATS = math.log(64) / 2
# With one thread, CPU time equals wall-clock time without the time that other processes used.
read_clock = time.process_time if torch.get_num_threads() == 1 else time.perf_counter


def split_training_files(data_directory: Path) -> tuple[list[Path], list[Path]]:
    """Split BSDS500's train and test photographs into 380 training and 20 validation files."""
    files = images.find(data_directory / "bsds500/train") + images.find(data_directory / "bsds500/test")
    return files[:-VALIDATION_IMAGE_COUNT], files[-VALIDATION_IMAGE_COUNT:]


def read_pixels(path: Path) -> torch.Tensor:
    return images.read(path).pixels


def read_grey_pixels(path: Path) -> torch.Tensor:
    return (images.to_grey(read_pixels(path)) * 255).round() / 255


def create_likelihood_patches(
    files: list[Path], count: int | None = None, seed: int = 0, augment: bool = True, size: int = 8
) -> Patches:
    """Return random square patches, (pixel + U[0, 1)) / 256, without their mean."""
    basis = get_detail_basis(1, size, 2).T.float()
    grey_images = ((read_grey_pixels(path)[0] * 255 / 256, 1 / 256) for path in files)
    return Patches(grey_images, size, count, augment=augment, seed=seed, transform=lambda x: x @ basis.to(x))


def add_seeded_noise(x: torch.Tensor, sigma: float, seed: int) -> torch.Tensor:
    return x + sigma * torch.randn(x.shape, generator=torch.Generator().manual_seed(seed))


def compute_mean_psnr(result: torch.Tensor, reference: torch.Tensor) -> float:
    return metrics.psnr(result.clamp(0, 1), reference).mean().item()


def create_goldhill_operator(scale: int) -> Downsample:
    return Downsample(scale, "fourier", blur=0.5)


def measure_min_seconds(job, repeats: int = 3) -> float:
    """Return the minimum duration of `repeats` calls of `job`, after one warm-up call."""
    job()
    synchronize = torch.cuda.synchronize if torch.cuda.is_available() else lambda: None
    durations = []
    for _ in range(repeats):
        synchronize()
        start_time = time.perf_counter()
        job()
        synchronize()
        durations.append(time.perf_counter() - start_time)
    return min(durations)


def time_call(function, *arguments):
    """Return the result of `function(*arguments)` and its duration in seconds of `read_clock`."""
    start_time = read_clock()
    return function(*arguments), read_clock() - start_time


def run_parts(description: str, parts: dict[str, Callable], seed_count: int) -> None:
    """Parse the command line, and call each selected part with the data directory and the seeds."""
    parser = argparse.ArgumentParser(description=description)
    parser.add_argument("data", type=Path)
    parser.add_argument("parts", nargs="*", help=f"any of {', '.join(parts)}; by default all")
    parser.add_argument("--quick", action="store_true", help=f"one seed instead of {seed_count}")
    arguments = parser.parse_args()
    warnings.simplefilter("ignore")
    for name in arguments.parts or parts:
        parts[name](arguments.data, range(1 if arguments.quick else seed_count))
