"""Deblurring of real camera shake, with and without its kernel.

python scripts/benchmark_shake.py DATA [known blind sharp times] [--quick]
"""

from pathlib import Path
from statistics import mean

import torch
from protocols import add_seeded_noise, compute_mean_psnr, read_pixels, run_parts, time_call
from shake import compute_aligned_psnr, simulate_shake_kernel

import stm
from stm.operators import Blur

UNHARMED_PSNR = 40
SHARP_DIRECTORIES = ("set12", "mcmaster", "polyu-test/noisy", "levin/sharp", "bsds500/val")
SHARP_IMAGES_PER_SEED = 4  # From each directory.


def report_levin(data: Path, is_blind: bool) -> None:
    before, after = [], []
    for file in stm.images.find(data / "levin/blurred"):
        y, sharp = read_pixels(file), read_pixels(data / "levin/sharp" / file.name)
        kernel = None if is_blind else stm.images.read_kernel(data / f"levin/kernels/{file.stem}.npy")
        before.append(compute_aligned_psnr(y, sharp))
        after.append(compute_aligned_psnr(stm.deblur(y, kernel), sharp))
    worse_count = sum(result < start for start, result in zip(before, after, strict=True))
    print(
        f"levin, {'no kernel' if is_blind else 'measured kernels'}: {mean(after):.2f} dB "
        f"from {mean(before):.2f}, {worse_count} under their input"
    )
    print("  " + " ".join(f"{psnr:.1f}" for psnr in after))


def report_sharp(data: Path, seeds: range) -> None:
    for directory in SHARP_DIRECTORIES:
        files = stm.images.find(data / directory)
        count = min(len(files), SHARP_IMAGES_PER_SEED * len(seeds))
        files = [files[i * len(files) // count] for i in range(count)]
        scores = {file.name: compute_mean_psnr(stm.deblur(y := read_pixels(file)), y) for file in files}
        changed = [f"{name} {psnr:.1f} dB" for name, psnr in scores.items() if psnr < UNHARMED_PSNR]
        print(f"{directory}: {count - len(changed)} of {count} within {UNHARMED_PSNR} dB", *changed, sep="; ")


def report_times(*_: object) -> None:
    kernel = simulate_shake_kernel(21, seed=0)
    scene = stm.images.to_grey(stm.images.sample()).repeat(1, 1, 2, 2)
    stm.deblur(scene[..., :32, :32], kernel)  # loads the models
    for side in 255, 1024:
        y = add_seeded_noise(Blur(kernel).A(scene)[..., :side, :side], 0.005, seed=0)
        known, blind = (time_call(stm.deblur, y, argument)[1] for argument in (kernel, None))
        print(f"{side}²: {known:.1f} s with the kernel, {blind:.1f} s without, {blind / known:.1f} times")


if __name__ == "__main__":
    PARTS = {
        "known": lambda data, _: report_levin(data, is_blind=False),
        "blind": lambda data, _: report_levin(data, is_blind=True),
        "sharp": report_sharp,
        "times": report_times,
    }
    with torch.no_grad():
        run_parts(__doc__, PARTS, seed_count=3)
