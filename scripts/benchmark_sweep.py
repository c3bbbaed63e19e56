"""Denoise seeded pictures with default settings, and list those that lose the most.

python scripts/benchmark_sweep.py [--seed 0] [--scenes NAME ...] [--noises NAME ...] [--out DIRECTORY]

A noisy picture fails if it ends more than 0.3 dB under its input, and a clean one if it ends under 42 dB.
"""

import argparse
import io
from pathlib import Path
from typing import NamedTuple

import numpy as np
import torch
from PIL import Image
from scipy import ndimage
from sweep_scenes import SCENES, sample_log_uniform

import stm

MAX_LOSS_DB = 0.3
MIN_CLEAN_PSNR = 42
MAX_PSNR = 100  # Reported for an exact result.


def quantise_to_8_bits(x):
    return (x.clip(0, 1) * 255).round() / 255


def add_gaussian_noise(x, rng):
    return x + rng.normal(0, sample_log_uniform(rng, 2, 40) / 255, x.shape)


def add_shot_noise(x, rng):
    photon_count = sample_log_uniform(rng, 10, 3000)
    return (rng.poisson(x * photon_count) + rng.normal(0, rng.choice([0, 2]), x.shape)) / photon_count


def add_gamma_encoded_noise(x, rng):
    photon_count = sample_log_uniform(rng, 200, 5000)
    return quantise_to_8_bits((rng.poisson(x**2.2 * photon_count) / photon_count) ** (1 / 2.2))


def add_speckle(x, rng):
    look_count = sample_log_uniform(rng, 4, 100)
    return x * rng.gamma(look_count, 1 / look_count, x.shape)


def add_correlated_noise(x, rng):
    noise = ndimage.gaussian_filter(rng.normal(size=x.shape), rng.uniform(0.5, 1), axes=(0, 1))
    return x + noise / noise.std() * sample_log_uniform(rng, 3, 20) / 255


def add_impulses(x, rng):
    is_impulse = rng.random(x.shape) < sample_log_uniform(rng, 0.002, 0.3)
    noisy = quantise_to_8_bits(x + rng.normal(0, rng.choice([0, 3, 8]) / 255, x.shape))
    return np.where(is_impulse, rng.integers(2, size=x.shape), noisy)


def add_jpeg_noise(x, rng):
    noisy = quantise_to_8_bits(x + rng.normal(0, rng.uniform(3, 15) / 255, x.shape))
    file = io.BytesIO()
    Image.fromarray((noisy * 255).round().astype(np.uint8)).save(
        file, "JPEG", quality=int(rng.integers(70, 96))
    )
    return np.asarray(Image.open(file)) / 255


# The counts of scenes and noises are coprime, so consecutive indices cover every pair.
NOISES = {
    "clean": lambda x, rng: x,
    "clean-8-bit": lambda x, rng: quantise_to_8_bits(x),
    "gaussian": add_gaussian_noise,
    "gaussian-8-bit": lambda x, rng: quantise_to_8_bits(add_gaussian_noise(x, rng)),
    "shot": add_shot_noise,
    "negative": lambda x, rng: 1 - add_shot_noise(1 - x, rng),
    "gamma": add_gamma_encoded_noise,
    "speckle": add_speckle,
    "correlated": add_correlated_noise,
    "impulses": add_impulses,
    "jpeg": add_jpeg_noise,
}


class SweepResult(NamedTuple):
    margin: float  # In dB over the required PSNR; negative for a failure.
    index: int
    scene: str
    noise: str
    input_psnr: float
    output_psnr: float


def get_picture_names(index):
    """Return the names of the scene and the noise of picture `index`."""
    return list(SCENES)[index % len(SCENES)], list(NOISES)[index % len(NOISES)]


def create_picture(seed, index):
    """Return the truth and the input (1, C, H, W) of picture `index`."""
    rng, (scene, noise) = np.random.default_rng([seed, index]), get_picture_names(index)
    truth = SCENES[scene](rng)
    noisy = NOISES[noise](truth, rng)
    pair = (noisy if noise.startswith("clean") else truth, noisy)
    return [torch.tensor(np.atleast_3d(x)).permute(2, 0, 1)[None].float().contiguous() for x in pair]


def compute_psnr(x, truth):
    return min(MAX_PSNR, -10 * (x - truth).square().mean().log10().item())


def evaluate_picture(seed, index, output_directory):
    (truth, noisy), (scene, noise) = create_picture(seed, index), get_picture_names(index)
    restored = stm.denoise(noisy)
    input_psnr, output_psnr = compute_psnr(noisy, truth), compute_psnr(restored, truth)
    required_psnr = MIN_CLEAN_PSNR if noise.startswith("clean") else input_psnr - MAX_LOSS_DB
    if output_directory and output_psnr < required_psnr:
        panels = torch.cat([truth, noisy, restored], 3).clamp(0, 1)
        stm.images.write(output_directory / f"{index}-{scene}-{noise}.png", panels)
    return SweepResult(output_psnr - required_psnr, index, scene, noise, input_psnr, output_psnr)


def print_report(results, worst_count):
    print("| Group | Pictures | Failures | Median gain, dB |\n| --- | --- | --- | --- |")
    for name in [*SCENES, *NOISES]:
        if group := [result for result in results if name in (result.scene, result.noise)]:
            gain = np.median([result.output_psnr - result.input_psnr for result in group])
            print(f"| {name} | {len(group)} | {sum(result.margin < 0 for result in group)} | {gain:.1f} |")
    print("\n| Index | Scene | Noise | Input, dB | Output, dB | Margin |\n" + "| --- " * 6 + "|")
    for margin, index, scene, noise, before, after in sorted(results)[:worst_count]:
        print(f"| {index} | {scene} | {noise} | {before:.1f} | {after:.1f} | {margin:.1f} |")
    print(f"\n{sum(result.margin < 0 for result in results)} of {len(results)} pictures fail")


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--count", type=int, default=200, help="pictures before the two filters apply")
    parser.add_argument("--scenes", nargs="+", choices=SCENES, default=SCENES)
    parser.add_argument("--noises", nargs="+", choices=NOISES, default=NOISES)
    parser.add_argument("--worst", type=int, default=20, help="how many pictures to list")
    parser.add_argument("--out", type=Path, help="directory for each failure's truth, input and output")
    arguments = parser.parse_args()
    if arguments.out:
        arguments.out.mkdir(parents=True, exist_ok=True)
    results = []
    for index in range(arguments.count):
        scene, noise = get_picture_names(index)
        if scene in arguments.scenes and noise in arguments.noises:
            results.append(evaluate_picture(arguments.seed, index, arguments.out))
    print_report(results, arguments.worst)


if __name__ == "__main__":
    main()
