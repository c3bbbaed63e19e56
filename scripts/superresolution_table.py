"""Reproduce the table and figure of Hertrich's "Superresolution via Student-t Mixture Models".

    python scripts/superresolution_table.py DATA

All mixtures except the bundled prior are fitted to BSDS500 in the same number of steps, and not tuned.
"""

import argparse
from pathlib import Path

import matplotlib.pyplot as plt
import torch
from protocols import (
    GOLDHILL_SIGMA,
    add_seeded_noise,
    compute_mean_psnr,
    create_goldhill_operator,
    read_pixels,
    split_training_files,
)

import stm
from stm import metrics
from stm.mixtures.modules import FAMILIES

FAMILY_LABELS = {"gaussian": "GMM", "student-t": "Student-t"}


def load_test_pairs(data, scale):
    """Return (high, low) resolution pairs of Cameraman, Barbara and Goldhill."""
    truths = [read_pixels(data / "set12/01.png"), read_pixels(data / "set12/09.png")]
    degraded = [
        add_seeded_noise(create_goldhill_operator(scale).A(x), GOLDHILL_SIGMA, seed)
        for seed, x in enumerate(truths)
    ]
    return [
        *zip(truths, degraded, strict=True),
        (read_pixels(data / "goldhill/hr.png"), read_pixels(data / f"goldhill/lr_x{scale}.tif")),
    ]


def upscale_image(y, scale, **options):
    return stm.upscale(y, scale, GOLDHILL_SIGMA, sampling="fourier", blur=0.5, **options)


def print_row(name, component_count, pairs, **options):
    results = [(upscale_image(y, 2, **options).clamp(0, 1), x) for x, y in pairs]
    cells = [
        f"{compute_mean_psnr(result, x):.2f} / {metrics.ssim(result, x).item():.3f}" for result, x in results
    ]
    print("|", " | ".join([name, str(component_count), *cells]), "|", flush=True)


def save_comparison_figure(data, path):
    figure, rows = plt.subplots(3, 3, figsize=(7.5, 7.8), layout="constrained")
    for column, (x, y) in zip(rows.T, load_test_pairs(data, 4), strict=True):
        result = upscale_image(y, 4)
        titles = ("original", "q = 4", f"Student-t EPLL, {compute_mean_psnr(result, x):.2f} dB")
        for axes, image, title in zip(column, (x, y, result), titles, strict=True):
            axes.imshow(image[0, 0], cmap="gray", vmin=0, vmax=1)
            axes.set_title(title, fontsize=9)
            axes.axis("off")
    figure.savefig(path, dpi=100)


@torch.no_grad()
def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", type=Path)
    parser.add_argument("--components", type=int, nargs="+", default=[100, 200, 300])
    parser.add_argument("--steps", type=int, default=40, help="of online EM")
    parser.add_argument("--picture", type=Path, default=Path("superresolution-x4.jpg"))
    arguments = parser.parse_args()
    files, pairs = split_training_files(arguments.data)[0][::4], load_test_pairs(arguments.data, 2)
    print("| Algorithm | K | Cameraman | Barbara | Goldhill |\n| --- | --- | --- | --- | --- |")
    for component_count in arguments.components:
        for family, name in FAMILY_LABELS.items():
            prior = stm.PatchPrior(FAMILIES[family](component_count, 63, zero_mean=True))
            joint = stm.JointModel(
                2, component_count, family, sampling="fourier", blur=0.5, sigma=GOLDHILL_SIGMA
            )
            for model in (prior, joint):
                stm.fit(model, files, "online", max_iter=arguments.steps, tol=0)
            print_row(f"{name} EPLL, as printed", component_count, pairs, prior=prior, method="map")
            print_row(f"{name} EPLL, our default", component_count, pairs, prior=prior)
            print_row(f"{name} MMSE, as printed", component_count, pairs, prior=joint, method="joint-printed")
            print_row(f"{name} MMSE, our default", component_count, pairs, prior=joint)
    print_row("L2-TV", "–", pairs, method="tv")
    print_row("`stm.upscale`: EPLL, bundled prior", 200, pairs)
    save_comparison_figure(arguments.data, arguments.picture)


if __name__ == "__main__":
    main()
