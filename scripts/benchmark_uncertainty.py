"""Score the posterior deviation, σ maps, and the blind estimate of noise that varies across the frame.

python scripts/benchmark_uncertainty.py DATA [PART ...] [--quality best]
"""

from statistics import mean

import torch
from benchmark_quality import read_cbsd68, read_images, run_benchmark
from protocols import add_seeded_noise, compute_mean_psnr

import stm
from stm.restoration.noise.profile_estimation import estimate_profiles
from stm.restoration.noise.simulation import simulate_noisy_images
from stm.restoration.noise.spectra import build_grain_spectrum

CALIBRATION_SIDE, MAP_SIDE = 128, 256
CALIBRATION_NOISES = {
    "σ = 5": stm.Noise(5 / 255),
    "σ = 25": stm.Noise(25 / 255),
    "σ = 50": stm.Noise(50 / 255),
    "30 photons": stm.Noise(gain=1 / 30),
    "1 photon": stm.Noise(gain=1.0),
    "correlated": stm.Noise(15 / 255, spectrum=build_grain_spectrum(0.8)),
}


def crop_centre(x, side):
    top, left = ((length - side) // 2 for length in x.shape[-2:])
    return x[..., top : top + side, left : left + side]


def crop_batch(images, side):
    return torch.cat([crop_centre(x, side) for x in images])


def measure_calibration(label, y, x, sigma, **options):
    """Yield the extremes of RMS error / RMS deviation over the fifths of the pixels, ordered by deviation."""
    denoised, std = stm.denoise(y, sigma, return_std=True, **options)
    order = std.flatten().argsort()
    errors, deviations = (t.flatten()[order].tensor_split(5) for t in (denoised - x, std))
    ratios = [(error.norm() / std.norm()).item() for error, std in zip(errors, deviations, strict=True)]
    yield f"{label}, lowest ratio", min(ratios)
    yield f"{label}, highest ratio", max(ratios)


def score_calibration(data, **options):
    generator = torch.Generator().manual_seed(0)
    grey = crop_batch(read_images(data / "bsd68")[::2], CALIBRATION_SIDE)
    colour = crop_batch(read_cbsd68(data)[::4], CALIBRATION_SIDE)
    for name, noise in CALIBRATION_NOISES.items():
        y = simulate_noisy_images(grey, noise, generator)
        yield from measure_calibration(f"BSD68, {name}", y, grey, noise, **options)
    for name, x in {"BSD68": grey, "CBSD68": colour}.items():
        yield from measure_calibration(f"{name}, blind", add_seeded_noise(x, 25 / 255, 0), x, None, **options)
    sigma_map = build_sigma_maps(CALIBRATION_SIDE)["vignetting"]
    yield from measure_calibration(
        "BSD68, σ map", add_seeded_noise(grey, sigma_map, 0), grey, sigma_map, **options
    )


def score_real_calibration(data, **options):
    for name in ("cc15", "fmd"):
        y, x = (crop_batch(read_images(data / name / kind), CALIBRATION_SIDE) for kind in ("noisy", "clean"))
        yield from measure_calibration(name, y, x, None, **options)


def build_sigma_maps(side):
    columns = torch.linspace(-1, 1, side).expand(side, side)
    squared_radius = columns**2 + columns.T**2
    levels = {
        "vignetting": 10 * (1 + squared_radius),
        "g-factor": 10 + 20 * (-3 * squared_radius).exp(),
        "step": torch.where(columns < 0, 10.0, 40.0),
    }
    return {name: level / 255 for name, level in levels.items()}


def score_sigma_maps(data, **options):
    x = crop_batch(read_images(data / "set12")[:7], MAP_SIDE)
    for name, sigma_map in build_sigma_maps(MAP_SIDE).items():
        y = add_seeded_noise(x, sigma_map, 0)
        sigmas = {"the map": sigma_map, "its RMS": sigma_map.square().mean().sqrt(), "nothing": None}
        for label, sigma in sigmas.items():
            yield f"Set12, {name}, given {label}", compute_mean_psnr(stm.denoise(y, sigma, **options), x)


def score_false_profiles(data, **options):
    """Yield the fraction of images with stationary noise that get a profile."""
    clean_images = read_images(data / "bsd68") + read_images(data / "set12") + read_cbsd68(data)
    groups = {
        f"σ = {level}": [add_seeded_noise(x, level / 255, seed) for seed, x in enumerate(clean_images)]
        for level in (0, 2, 5, 15, 50)
    }
    groups |= {name: read_images(data / name / "noisy") for name in ("cc15", "fmd")}
    for name, images in groups.items():
        yield f"{name}, with a profile", mean(estimate_profiles(y, None)[0] is not None for y in images)


PARTS = {
    "calibration": score_calibration,
    "real": score_real_calibration,
    "maps": score_sigma_maps,
    "stationary": score_false_profiles,
}

if __name__ == "__main__":
    run_benchmark(__doc__, PARTS)
