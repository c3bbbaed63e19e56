"""Measure how much light denoising keeps at low photon counts, and what a time-lapse gains.

python scripts/benchmark_photons.py [--cases CASES] [--side PIXELS] [--seed SEED]
"""

import argparse
from pathlib import Path

import numpy as np
import torch
from scipy import ndimage

import stm

PHOTON_RATES = (0.1, 0.25, 1, 4, 20)
FRAME_COUNT = 16
FRAME_SIGMA = 0.1
SPECK_DEPTH, SPECK_WINDOW = 15, 5  # grey levels below the median of a window of this side


def convert_to_batch(planes):
    return torch.tensor(np.array(planes), dtype=torch.float32)[:, None]


def generate_cells(side, generator):
    field = ndimage.gaussian_filter(generator.normal(size=(side, side)), 5)
    return 0.2 + 0.6 * ndimage.gaussian_filter((field > 0.8 * field.std()).astype(float), 1.5)


def compute_psnr(result, truth):
    return -10 * ((result - truth).square().mean() / truth.max() ** 2).log10().item()


def report_brightness(side, generator):
    """Print the result's mean over the input's, in the whole image and in its left half."""
    cells = generate_cells(side, generator)
    scenes = {
        "flat": np.ones((side, side)),
        "cells": cells / cells.mean(),
        "left half dim": np.where(np.arange(side) < side // 2, 1.0, 4.0) * np.ones((side, 1)),
    }
    print("| Scene | Photons | Given: mean, left half, PSNR | Blind: mean, left half, PSNR |")
    for name, scene in scenes.items():
        for rate in PHOTON_RATES:
            truth, y = convert_to_batch([rate * scene]), convert_to_batch([generator.poisson(rate * scene)])
            columns = []
            for noise in (stm.Noise(gain=1), None):
                x = stm.denoise(y, noise)
                left_ratio = x[..., : side // 2].mean() / y[..., : side // 2].mean()
                columns.append(f"{x.mean() / y.mean():.3f}, {left_ratio:.3f}, {compute_psnr(x, truth):.2f}")
            print(f"| {name} | {rate} | {' | '.join(columns)} |", flush=True)


def report_time_lapses(side, generator):
    cells, times = generate_cells(side, generator), range(FRAME_COUNT)
    still = [cells] * FRAME_COUNT
    noise = FRAME_SIGMA * generator.normal(size=(FRAME_COUNT, side, side))
    fixed_pattern = FRAME_SIGMA * generator.normal(size=(side, side))
    series = {
        "still": (still, noise),
        "bleaching by 3% a frame": ([cells * 0.97**time for time in times], noise),
        **{
            f"drifting by {speed} px a frame": (
                [ndimage.shift(cells, (0, speed * time), mode="reflect") for time in times],
                noise,
            )
            for speed in (0.2, 3)
        },
        "unrelated": ([generate_cells(side, generator) for _ in times], noise),
        "half fixed pattern": (still, (noise + fixed_pattern) / np.sqrt(2)),
        "duplicates": (still, fixed_pattern),
    }
    print("| Series | Given: frame by frame, temporal | Blind: frame by frame, temporal |")
    for name, (frames, errors) in series.items():
        truth, y = convert_to_batch(frames), convert_to_batch(np.array(frames) + errors)
        columns = [
            ", ".join(
                f"{compute_psnr(stm.denoise(y, sigma, temporal=temporal), truth):.2f}"
                for temporal in (False, True)
            )
            for sigma in (FRAME_SIGMA, None)
        ]
        print(f"| {name} | {' | '.join(columns)} |", flush=True)


def report_specks(path):
    image = stm.images.read(path)
    x = (stm.denoise(image.pixels) * image.peak).squeeze().numpy()
    speck_count = (ndimage.median_filter(x, SPECK_WINDOW) - x > SPECK_DEPTH).sum()
    print(f"{path.name}: {speck_count} pixels end {SPECK_DEPTH} levels below their surroundings")


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--cases", type=Path, help="the directory that holds real/nuclei.tif")
    parser.add_argument("--side", type=int, default=256, help="of the images; frames have half of it")
    parser.add_argument("--seed", type=int, default=0)
    arguments = parser.parse_args()
    generator = np.random.default_rng(arguments.seed)
    report_brightness(arguments.side, generator)
    report_time_lapses(arguments.side // 2, generator)
    if arguments.cases:
        report_specks(arguments.cases / "real" / "nuclei.tif")


if __name__ == "__main__":
    main()
