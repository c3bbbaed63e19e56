"""Score the default settings by the protocols in docs/results.md.

python scripts/benchmark_quality.py DATA [PART ...] [--quality best]
"""

import argparse
import time
from pathlib import Path
from statistics import mean

import torch
from protocols import (
    DROPPED_PIXEL_NATS,
    GOLDHILL_SIGMA,
    add_seeded_noise,
    compute_mean_psnr,
    create_goldhill_operator,
    create_likelihood_patches,
    read_pixels,
    split_training_files,
)

import stm
from stm import images, metrics
from stm.operators import Blur, Downsample
from stm.restoration.tv import solve_tv


def read_images(directory):
    return [read_pixels(file) for file in images.find(directory)]


def read_cbsd68(data):
    return [read_pixels(data / name) for name in (data / "cbsd68.txt").read_text().split()]


def measure_denoising_psnr(clean_images, level, is_sigma_known=True, **options):
    """Return the mean PSNR after denoising white noise with a σ of `level` 8-bit grey levels."""
    sigma = level / 255
    return mean(
        compute_mean_psnr(
            stm.denoise(add_seeded_noise(x, sigma, seed), sigma if is_sigma_known else None, **options), x
        )
        for seed, x in enumerate(clean_images)
    )


def score_likelihood(data, **_):
    held_out = create_likelihood_patches(images.find(data / "bsds500/val"), 400_000, augment=False)[:]
    start, model = time.perf_counter(), stm.StudentTMixture(200, 63, zero_mean=True)
    # The fit ends by scoring every row, so their count must be bounded.
    stm.fit(model, create_likelihood_patches(split_training_files(data)[0], 2_000_000), max_seconds=60)
    seconds, gaussian = time.perf_counter() - start, stm.GaussianMixture(1, 63, zero_mean=True)
    stm.fit(gaussian, create_likelihood_patches(split_training_files(data)[0], 400_000))
    models = {
        "one Gaussian": gaussian,
        f"K = 200, trained for {seconds:.0f} s": model,
        "bundled": stm.bundled("grey").model,
    }
    for name, density in models.items():
        yield f"Patch likelihood, {name}", density.log_prob(held_out).mean().item() + DROPPED_PIXEL_NATS


def score_grey_denoising(data, **options):
    for level in (15, 25, 50):
        yield f"BSD68, σ = {level}", measure_denoising_psnr(read_images(data / "bsd68"), level, **options)
    yield "Set12, σ = 25", measure_denoising_psnr(read_images(data / "set12"), 25, **options)


def score_blind_denoising(data, **options):
    for level in (15, 25, 50):
        yield (
            f"BSD68, σ = {level} estimated",
            measure_denoising_psnr(read_images(data / "bsd68"), level, is_sigma_known=False, **options),
        )


def score_colour_denoising(data, **options):
    yield "CBSD68, σ = 25", measure_denoising_psnr(read_cbsd68(data), 25, **options)


def score_set5(data, **options):
    for scale in (2, 3, 4):
        pairs = list(
            zip(read_images(data / f"set5/x{scale}/lr"), read_images(data / f"set5/x{scale}/hr"), strict=True)
        )
        for name, upscale in {
            "bicubic": Downsample(scale).guess,
            "stm": lambda y, scale=scale: stm.upscale(y, scale, **options),
        }.items():
            lumas = [
                [metrics.luma(t.clamp(0, 1))[..., scale:-scale, scale:-scale] for t in (upscale(y), x)]
                for y, x in pairs
            ]
            yield f"Set5 ×{scale}, {name}", mean(compute_mean_psnr(*pair) for pair in lumas)


def score_goldhill(data, **options):
    for scale in (2, 4):
        x = stm.restore(
            read_pixels(data / f"goldhill/lr_x{scale}.tif"),
            create_goldhill_operator(scale),
            GOLDHILL_SIGMA,
            **options,
        )
        yield f"Goldhill ×{scale}", compute_mean_psnr(x, read_pixels(data / "goldhill/hr.png"))


def score_deblurring(data, **options):
    scores = {"periodic": [], "periodic, interior": [], "real boundaries, interior": []}
    for i in range(1, 8):
        x, kernel = (
            read_pixels(data / f"set12/{i:02}.png"),
            images.read_kernel(data / f"levin-kernels/{i}.npy"),
        )
        y = add_seeded_noise(Blur(kernel, "periodic").A(x), 0.01, i)
        # Cropping the wrapped margin off y gives the measurement of a blur with real boundaries.
        crop, interior = Blur(kernel, "valid").crop, (..., *(slice(n // 2, -(n // 2)) for n in kernel.shape))
        periodic = stm.deblur(y, kernel, 0.01, boundary="periodic", **options)
        scores["periodic"].append(compute_mean_psnr(periodic, x))
        scores["periodic, interior"].append(compute_mean_psnr(crop(periodic)[interior], crop(x)[interior]))
        scores["real boundaries, interior"].append(
            compute_mean_psnr(stm.deblur(crop(y), kernel, 0.01, **options)[interior], crop(x)[interior])
        )
    for name, values in scores.items():
        yield f"Deblurring, {name}", mean(values)


def score_inpainting(data, **options):
    from skimage.restoration import inpaint_biharmonic

    stm_psnrs, biharmonic_psnrs = [], []
    for seed, x in enumerate(read_images(data / "set12")):
        mask = torch.rand(x.shape[2:], generator=torch.Generator().manual_seed(seed)) < 0.5
        stm_psnrs.append(compute_mean_psnr(stm.inpaint(x * mask, mask, **options), x))
        biharmonic_psnrs.append(
            compute_mean_psnr(
                torch.tensor(inpaint_biharmonic((x * mask)[0, 0].numpy(), ~mask.numpy()))[None, None], x
            )
        )
    yield "Set12, half missing", mean(stm_psnrs)
    yield "Set12, half missing, biharmonic", mean(biharmonic_psnrs)


def score_sandstone(data, **options):
    reference, x = (
        images.to_grey(read_pixels(data / f"sandstone/{name}.png")) for name in ("reference", "test")
    )
    joint = stm.JointModel(4, 48, sampling="stride", blur=2.0, sigma=0.01)
    stm.fit(joint, reference, max_iter=200)
    operator, y = joint.operator, add_seeded_noise(joint.operator.A(x), 0.01, 0)
    yield (
        "Sandstone ×4, joint model of the reference slice",
        compute_mean_psnr(stm.upscale(y, 4, prior=joint, **options), x),
    )
    stm.tune(joint, reference, max_iter=300)
    yield "Sandstone ×4, the same, tuned", compute_mean_psnr(stm.upscale(y, 4, prior=joint, **options), x)
    yield "Sandstone ×4, bundled prior", compute_mean_psnr(stm.restore(y, operator, 0.01, **options), x)
    weights = (1e-4, 2e-4, 4e-4, 8e-4, 16e-4)
    yield (
        "Sandstone ×4, L2-TV with the best weight",
        max(compute_mean_psnr(solve_tv(y, operator, weight), x) for weight in weights),
    )


def score_out_of_distribution(data, **options):
    """Yield the gate's gain over the untuned prior, on images unlike the training photographs."""
    import skimage.data

    untuned_prior = stm.bundled("grey")
    untuned_prior.tuning = None
    for name in ("immunohistochemistry", "cell", "text", "page", "brick", "grass"):
        pixels = torch.tensor(getattr(skimage.data, name)()[:384, :384]) / 255
        x = images.to_grey(pixels.view(*pixels.shape[:2], -1).permute(2, 0, 1)[None])
        yield (
            f"{name}, σ = 25, gain from tuning",
            measure_denoising_psnr([x], 25, **options)
            - measure_denoising_psnr([x], 25, prior=untuned_prior, **options),
        )


def run_benchmark(description, parts):
    """Parse the command line, and print the (label, value) pairs that the selected `parts` yield."""
    parser = argparse.ArgumentParser(description=description)
    parser.add_argument("data", type=Path)
    parser.add_argument("parts", nargs="*", choices=list(parts), help="by default all")
    parser.add_argument("--quality", default="default")
    parser.add_argument("--device")
    arguments = parser.parse_args()
    options = {"quality": arguments.quality, "device": arguments.device}
    with torch.no_grad():
        for name in arguments.parts or parts:
            for label, value in parts[name](arguments.data, **options):
                print(f"| {label} | {value:.3f} |", flush=True)


PARTS = {
    "likelihood": score_likelihood,
    "grey": score_grey_denoising,
    "blind": score_blind_denoising,
    "colour": score_colour_denoising,
    "set5": score_set5,
    "goldhill": score_goldhill,
    "deblurring": score_deblurring,
    "inpainting": score_inpainting,
    "sandstone": score_sandstone,
    "unlike": score_out_of_distribution,
}

if __name__ == "__main__":
    run_benchmark(__doc__, PARTS)
