"""Run the commands with no options on the hard cases, and score them as docs/results.md describes.

python scripts/benchmark_cases.py CASES [NAME ...] [--out DIRECTORY]
"""

import argparse
import contextlib
import tempfile
import time
from pathlib import Path
from typing import NamedTuple

import numpy as np
from scipy import ndimage

from stm import images
from stm.cli import app


class Case(NamedTuple):
    command: str  # without the output path
    min_psnr: float


CASES = {
    "integer-counts": Case("denoise input.tif", min_psnr=25.1),
    "sharp-stars": Case("denoise input.tif", min_psnr=61.5),
    "clean-text": Case("upscale input.png --scale 2", min_psnr=18.9),
    "hdr-highlight": Case("denoise input.tif", min_psnr=32.2),
    "dense-impulses": Case("denoise input.png", min_psnr=36.4),
    "depth-map": Case("inpaint input.tif --mask mask.png", min_psnr=63.2),
    "small-print": Case("denoise input.png", min_psnr=32.6),
    "matrix-code": Case("denoise input.png", min_psnr=48.1),
    "film-negative": Case("denoise input.tif", min_psnr=28.4),
    "bayer-mosaic": Case("denoise input.tif", min_psnr=36.6),
    "static-time-lapse": Case("denoise input.tif", min_psnr=33.5),
    "saturated-lights": Case("deblur input.png --kernel kernel.npy", min_psnr=27.1),
    "inexact-kernel": Case("deblur input.png --kernel kernel.npy", min_psnr=27.7),
    "beads-in-8-bits": Case("deblur input.tif --kernel psf.npy", min_psnr=34.7),
    "shot-noise": Case("denoise input.tif", min_psnr=33.3),
    "few-photons": Case("denoise input.tif", min_psnr=24.7),
    "ct-noise": Case("denoise input.tif", min_psnr=29.6),
    "dead-pixels": Case("denoise input.png", min_psnr=33.0),
    "hot-pixel": Case("denoise input.tif", min_psnr=30.0),
    "channels": Case("denoise input.tif", min_psnr=30.7),
    "noisy-jpeg": Case("denoise input.jpg", min_psnr=34.6),
    "blurred-jpeg": Case("deblur input.jpg --kernel kernel.npy", min_psnr=31.3),
    "small-jpeg": Case("upscale input.jpg --scale 2", min_psnr=27.7),
    "blurred-cells": Case("deblur input.tif --kernel psf.npy", min_psnr=31.4),
    "blurred-beads": Case("deblur input.tif --kernel psf.npy", min_psnr=46.2),
    "large-hole": Case("inpaint input.png --mask mask.png", min_psnr=16.3),
    "brief-event": Case("denoise input.tif", min_psnr=27.3),
    "thick-slices": Case("denoise input.tif", min_psnr=32.6),
}


def compute_psnr(result, truth, mask=...):
    """Return the PSNR over `mask`, with the range of `truth` as the peak."""
    with np.errstate(divide="ignore"):
        return 10 * np.log10(np.ptp(truth) ** 2 / np.mean((result - truth)[mask] ** 2))


def score_result(result, reference, per_channel):
    """`reference` is a case's truth.npz: the array `truth`, and optionally the mask `scored`."""
    truth = reference["truth"].astype(float)
    if result.shape != truth.shape:
        result = np.moveaxis(result, 0, -1)
    if not per_channel:
        return compute_psnr(result, truth, reference.get("scored", ...))
    axis = int(np.argmin(truth.shape))
    pairs = zip(np.moveaxis(result, axis, 0), np.moveaxis(truth, axis, 0), strict=True)
    return np.mean([compute_psnr(*pair) for pair in pairs])


def read_values(path):
    picture = images.read(path)
    return (picture.pixels.double() * picture.peak).squeeze().numpy()


def count_black_specks(result, source):
    """Count the pixels 15 levels below the median of their 5 × 5 neighbourhood."""
    return (result < ndimage.median_filter(result, 5) - 15).sum()


def measure_retained_stars(result, source):
    """Return the percentage of stars that keep half their peak. A star is a 5σ peak in both bands."""

    def detect_peaks(x):
        height = x - ndimage.median_filter(x, 9)
        return (x == ndimage.maximum_filter(x, 3)) & (height > 5 * 1.4826 * np.median(np.abs(height)))

    stars = detect_peaks(source) & ndimage.maximum_filter(detect_peaks(read_values("stars-h-band.tif")), 3)
    background = ndimage.median_filter(source, 9)
    return 100 * np.mean((result - background)[stars] > (source - background)[stars] / 2)


def compare_with_despeckled(result, source):
    """Return the PSNR, with a peak of 255, against the published despeckled image."""
    return 10 * np.log10(255**2 / np.mean((result - read_values("radar-despeckled.png")) ** 2))


def count_changed_nans(result, source):
    """Count the pixels that are NaN in only one of the images. An unrestored image counts all its pixels."""
    if np.array_equal(result, source, equal_nan=True):
        return source.size
    return (np.isnan(result) != np.isnan(source)).sum()


# The files of CASES/real that are denoised, each with its metric and the metric's target.
REAL_CASES = {
    "nuclei.tif": (count_black_specks, "about 6 specks"),
    "stars-k-band.tif": (measure_retained_stars, "over 50% of stars"),
    "radar.png": (compare_with_despeckled, "29.4"),
    "nan-border.tif": (count_changed_nans, "0 changed NaNs"),
}


def evaluate_case(name, cases_directory, output_directory, quality):
    """Run the command of case `name`, and return its score and its target."""
    is_real = name in REAL_CASES
    command_line, target = (f"denoise {name}", REAL_CASES[name][1]) if is_real else CASES[name]
    command, source, *options = command_line.split()
    output = output_directory / (Path(name).stem + Path(source).suffix.replace("jpg", "png"))
    with contextlib.chdir(cases_directory / ("real" if is_real else name)):
        if app([command, source, str(output), *options, "--quality", quality], standalone_mode=False):
            return np.nan, target  # The command printed its error and returned a non-zero exit code.
        if is_real:
            return REAL_CASES[name][0](read_values(output), read_values(source)), target
        return score_result(read_values(output), np.load("truth.npz"), name == "channels"), target


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("cases", type=Path)
    parser.add_argument("names", nargs="*", default=[*CASES, *REAL_CASES])
    parser.add_argument("--out", type=Path, help="the directory for the results; by default they are deleted")
    parser.add_argument("--quality", default="default")
    arguments = parser.parse_args()
    with tempfile.TemporaryDirectory() as temporary_directory:
        output_directory = Path(arguments.out or temporary_directory).resolve()
        output_directory.mkdir(parents=True, exist_ok=True)
        for name in arguments.names:
            start = time.perf_counter()
            score, target = evaluate_case(name, arguments.cases, output_directory, arguments.quality)
            print(f"| {name} | {score:.2f} | {target} | {time.perf_counter() - start:.1f} s |", flush=True)


if __name__ == "__main__":
    main()
