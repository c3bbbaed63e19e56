"""Score the default settings on real noise and real scans, by the protocols in docs/results.md.

python scripts/benchmark_real.py DATA [PART ...] [--quality best]
"""

import tempfile
from pathlib import Path
from statistics import mean, median

import torch
from benchmark_quality import read_cbsd68, read_images, run_benchmark
from protocols import add_seeded_noise, compute_mean_psnr, read_grey_pixels, read_pixels

import stm
from stm import images, metrics
from stm.cli import app
from stm.operators import Blur, Downsample, Mask, gaussian_kernel


def train_with_cli(*arguments):
    """Run `stm train` with these arguments, and return the model."""
    with tempfile.TemporaryDirectory() as directory:
        app(["train", *map(str, arguments), "--out", f"{directory}/model"], standalone_mode=False)
        return stm.load(f"{directory}/model")


def score_real_noise(data, **options):
    for name in ("cc15", "fmd", "polyu"):
        pairs = list(zip(read_images(data / name / "noisy"), read_images(data / name / "clean"), strict=True))
        yield f"{name}, as captured", mean(compute_mean_psnr(y, x) for y, x in pairs)
        yield name, mean(compute_mean_psnr(stm.denoise(y, **options), x) for y, x in pairs)


def score_clean_images(data, **options):
    for name, clean_images in {"BSD68": read_images(data / "bsd68"), "CBSD68": read_cbsd68(data)}.items():
        yield (
            f"{name} with no noise added, median",
            median(compute_mean_psnr(stm.denoise(x, **options), x) for x in clean_images),
        )


def score_noisy_tasks(data, **options):
    """Compare each task with denoising before it, at the best of three assumed residual noise levels."""
    clean_images = read_images(data / "set12")[:7]
    uniform = torch.rand(256, 256, generator=torch.Generator().manual_seed(0))
    tasks = {
        "Gaussian blur of 1.6": Blur(gaussian_kernel(1.6, 2)),
        "30% missing": Mask(uniform > 0.3),
        "×2": Downsample(2),
    }
    for name, operator in tasks.items():
        for level in (5, 15, 25, 50):
            sigma, method, scores = level / 255, "auto" if name == "×2" else "epll", []
            for seed, x in enumerate(clean_images):
                y = add_seeded_noise(operator.A(x), sigma, seed)
                denoised = stm.denoise(operator.guess(y) if operator.keeps_pixels else y, sigma)
                results = [stm.restore(y, operator, sigma, method=method, **options)]
                results += [
                    stm.restore(denoised, operator, fraction * sigma, method=method)
                    for fraction in (0, 0.15, 0.4)
                ]
                scores.append([compute_mean_psnr(result, x) for result in results])
            direct_psnr, *two_step_psnrs = torch.tensor(scores).mean(0).tolist()
            yield f"{name}, σ = {level}", direct_psnr
            yield f"{name}, σ = {level}, lead over denoising first", direct_psnr - max(two_step_psnrs)
    pairs = [(add_seeded_noise(x, 0.1, seed), x) for seed, x in enumerate(clean_images)]
    losses = (
        compute_mean_psnr(stm.denoise(y, 0.1), x) - compute_mean_psnr(stm.inpaint(y, uniform > 0.01, 0.1), x)
        for y, x in pairs
    )
    yield "1% missing at σ = 25.5, loss against denoising", mean(losses)


def score_ct_pair(data, **options):
    joint = train_with_cli(data / "ct-pair/train/high", "--low", data / "ct-pair/train/low", "--scale", 2)
    [low], [high] = (read_images(data / "ct-pair/test" / part) for part in ("low", "high"))
    yield "ct-pair", compute_mean_psnr(stm.upscale(low, 2, prior=joint, **options), high)


def score_bars(data, **options):
    from skimage.restoration import richardson_lucy

    y, x = (read_pixels(data / f"bars-3d/{name}.tif") for name in ("blurred", "sharp"))
    kernel = images.read_kernel(data / "bars-3d/psf.tif").float()

    def compute_scaled_psnr(result):
        """Return the PSNR after scaling `result` to the truth's mean, since the files' units differ."""
        return metrics.psnr(result * x.mean() / result.mean() / x.max(), x / x.max()).item()

    normalised_kernel = (kernel / kernel.sum()).numpy()
    baselines = (
        richardson_lucy(y[0, 0].numpy(), normalised_kernel, count, clip=False) for count in (10, 30, 100, 300)
    )
    yield "bars-3d, as recorded", compute_scaled_psnr(y)
    yield (
        "bars-3d, Richardson-Lucy at its best count",
        max(compute_scaled_psnr(torch.tensor(r)[None, None]) for r in baselines),
    )
    yield "bars-3d", compute_scaled_psnr(stm.deblur(y, kernel, **options))


def score_own_prior(data, **options):
    scan, x = (read_grey_pixels(data / f"sandstone/{name}.png") for name in ("reference", "test"))
    with tempfile.TemporaryDirectory() as directory:
        images.write(Path(directory) / "scan.tif", add_seeded_noise(scan, 15 / 255, 1))
        own_prior = train_with_cli(directory)
    for name, prior in {"the bundled prior": None, "a prior of one noisy slice": own_prior}.items():
        yield (
            f"Sandstone, σ = 15, {name}",
            compute_mean_psnr(stm.denoise(add_seeded_noise(x, 15 / 255, 0), prior=prior, **options), x),
        )


PARTS = {
    "captures": score_real_noise,
    "clean": score_clean_images,
    "noisy_tasks": score_noisy_tasks,
    "ct_pair": score_ct_pair,
    "bars": score_bars,
    "own_scans": score_own_prior,
}

if __name__ == "__main__":
    run_benchmark(__doc__, PARTS)
