"""Print the likelihood and denoising table of docs/patch-models.md."""

import argparse
from pathlib import Path
from typing import NamedTuple

import protocols
import torch

import stm

DIM = 63
SIGMA = 25 / 255


class Sizes(NamedTuple):
    classic_patch_count: int = 50_000  # Training patches of the classic models.
    ica_steps: int = 200
    component_counts: tuple[int, ...] = (10, 50, 200)
    online_steps: int = 80
    online_batch_size: int = 25_000
    small_test_count: int = 10_000  # Test patches, as in Zoran and Weiss's paper.
    test_count: int = 200_000  # Test patches, as in later papers.
    crop_size: int = 128
    file_stride: int = 1


QUICK_SIZES = Sizes(
    classic_patch_count=2000,
    ica_steps=5,
    component_counts=(3,),
    online_steps=3,
    online_batch_size=2000,
    small_test_count=500,
    test_count=2000,
    crop_size=32,
    file_stride=20,
)


def fit_models(files: list[Path], sizes: Sizes):
    """Yield each model's name, its number of training patches, and the fitted model."""
    patches = protocols.create_likelihood_patches(files)
    rows = patches[: sizes.classic_patch_count]
    for name, model, max_iter in [
        ("Independent pixels", stm.IndependentPixels(DIM), None),
        ("One Gaussian", stm.SingleGaussian(DIM), None),
        ("One Gaussian, as a mixture", stm.GaussianMixture(1, DIM, zero_mean=True), None),
        ("PCA, sparse marginals", stm.SparsePCA(DIM), None),
        ("ICA", stm.ICA(DIM), sizes.ica_steps),
    ]:
        stm.fit(model, rows, max_iter=max_iter)
        yield name, len(rows), model
    for component_count in sizes.component_counts:
        for name, family in [("Gaussian", stm.GaussianMixture), ("Student-t", stm.StudentTMixture)]:
            model = family(component_count, DIM, zero_mean=True)
            stm.fit(
                model,
                patches,
                "online",
                max_iter=sizes.online_steps,
                batch_size=sizes.online_batch_size,
                tol=0,
            )
            yield (
                f"{name} mixture, K = {component_count}",
                sizes.online_steps * sizes.online_batch_size,
                model,
            )


def read_central_crop(path: Path, side: int) -> torch.Tensor:
    image = protocols.read_pixels(path)
    top, left = ((length - side) // 2 for length in image.shape[2:])
    return image[..., top : top + side, left : left + side]


def format_mean_and_error(values: torch.Tensor) -> str:
    """Format the mean of `values` and its standard error."""
    return f"{values.mean():.2f} ± {values.std() / len(values) ** 0.5:.2f}"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", type=Path, help="the directory with bsds500 and bsd68")
    parser.add_argument("--quick", action="store_true", help="only check that the script runs")
    arguments = parser.parse_args()
    data_directory, sizes = arguments.data, QUICK_SIZES if arguments.quick else Sizes()

    training_files = protocols.split_training_files(data_directory)[0][:: sizes.file_stride]
    test_files = stm.images.find(data_directory / "bsds500/val")[:: sizes.file_stride]
    test_patches = protocols.create_likelihood_patches(test_files, sizes.test_count, seed=1, augment=False)[:]
    clean = torch.cat(
        [read_central_crop(path, sizes.crop_size) for path in stm.images.find(data_directory / "bsd68")[::6]]
    )
    noisy = protocols.add_seeded_noise(clean, SIGMA, seed=0)

    print(
        f"| Model | Training patches | Nats, {sizes.small_test_count:,} patches "
        f"| Nats, {sizes.test_count:,} patches | Gain on the row above | PSNR, dB |\n"
        "| --- | ---: | ---: | ---: | ---: | ---: |"
    )
    previous_nats = None
    for name, patch_count, model in fit_models(training_files, sizes):
        with torch.no_grad():
            nats = model.log_prob(test_patches).double() + protocols.DROPPED_PIXEL_NATS
            denoised = stm.denoise(noisy, SIGMA, prior=stm.PatchPrior(model), data_range=1.0)
        gain = "" if previous_nats is None else format_mean_and_error(nats - previous_nats)
        cells = [
            name,
            f"{patch_count:,}",
            format_mean_and_error(nats[: sizes.small_test_count]),
            format_mean_and_error(nats),
            gain,
        ]
        print(f"| {' | '.join(cells)} | {protocols.compute_mean_psnr(denoised, clean):.2f} |", flush=True)
        previous_nats = nats
    print(f"\nThe {len(clean)} noisy crops have {protocols.compute_mean_psnr(noisy, clean):.2f} dB.")


if __name__ == "__main__":
    main()
