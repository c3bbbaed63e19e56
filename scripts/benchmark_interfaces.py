"""Time every public function and command on a small and a ten times larger input, with peak memory.

    python scripts/benchmark_interfaces.py [latency] [functions] [commands] [shapes] [huge]

Needs Linux, where a process can reset its peak memory.
"""

import argparse
import math
import os
import re
import subprocess
import sys
import tempfile
import time
from functools import partial
from pathlib import Path

import torch
from benchmark_network import measure_interleaved_seconds

import stm
from stm.operators import Downsample, Mask, gaussian_kernel

SIDES = (81, 256)
LATENCY_ROUNDS = 100
KERNEL = gaussian_kernel(1.5, 2)


def read_memory_megabytes(field):
    return int(re.search(rf"{field}:\s*(\d+)", Path("/proc/self/status").read_text())[1]) / 1e3


def measure_time_and_memory(job):
    Path("/proc/self/clear_refs").write_text("5")  # resets VmHWM, the peak resident memory
    before, start = read_memory_megabytes("VmRSS"), time.perf_counter()
    job()
    return f"{time.perf_counter() - start:.3g} s, +{read_memory_megabytes('VmHWM') - before:.0f} MB"


def resize_sample_image(height, width):
    return torch.nn.functional.interpolate(stm.images.sample(), (height, width), mode="bilinear")


def create_function_jobs(side, directory):
    colour = resize_sample_image(side, side) + 0.05 * torch.randn(1, 3, side, side)
    y, mask, model = stm.images.to_grey(colour), torch.rand(side, side) > 0.5, stm.bundled("grey").model
    x, denoiser, epll, loss = model.sample(side * side), stm.Denoiser(), stm.EPLL(), stm.PatchLoss()
    small_prior = stm.PatchPrior(stm.StudentTMixture(20, 35, zero_mean=True))
    jobs = {
        method.__name__: partial(method, x)
        for method in (model.log_prob, model.responsibilities, model.predict, model.bic)
    }
    for method in ("em", "online", "ispring"):
        jobs[f"fit, 3 steps of {method}"] = lambda m=method: stm.fit(
            stm.StudentTMixture(50, 63), x, m, max_iter=3, tol=0
        )
    return jobs | {
        "log_prob and backward": lambda: model(x).sum().backward(),
        "sample": lambda: model.sample(len(x)),
        "marginal, condition": lambda: (model.marginal(slice(20)), model.condition([0], [0.1])),
        "save, load": lambda: (stm.save(model, directory / "model"), stm.load(directory / "model")),
        "fit a prior, tune 5 steps": lambda: (
            stm.fit(small_prior, y, "online", max_iter=5),
            stm.tune(small_prior, y, max_iter=5),
        ),
        "noise_level": lambda: stm.noise_level(y),
        "estimate_noise": lambda: stm.estimate_noise(y),
        "denoise": lambda: stm.denoise(y, 0.05),
        "denoise, best": lambda: stm.denoise(y, 0.05, quality="best"),
        "denoise, colour": lambda: stm.denoise(colour, 0.05),
        "deblur": lambda: stm.deblur(y, KERNEL, 0.01),
        "inpaint": lambda: stm.inpaint(y, mask, 0.0),
        "upscale ×2": lambda: stm.upscale(y, 2, 0.0),
        "upscale ×4, colour": lambda: stm.upscale(colour, 4, 0.0),
        "restore, L2-TV": lambda: stm.restore(y, Downsample(2), 0.01, method="tv"),
        "Denoiser and backward": lambda: denoiser(y.clone().requires_grad_(), 0.05).sum().backward(),
        "EPLL": lambda: epll(y, Mask(mask), 0.05),
        "PatchLoss and backward": lambda: loss(y.clone().requires_grad_()).backward(),
    }


def benchmark_functions(directory):
    small, large = (create_function_jobs(side, directory) for side in SIDES)
    print(f"| Function | {SIDES[0] ** 2:,} pixels or rows | {SIDES[1] ** 2:,} |\n| --- | --- | --- |")
    for name in small:
        small[name]()  # loads and factorises
        print(
            f"| {name} | {measure_time_and_memory(small[name])} | {measure_time_and_memory(large[name])} |",
            flush=True,
        )


def create_row_calls(model, x):
    estimator = stm.to_sklearn(model)
    calls = {
        "log_prob": (model.log_prob, estimator.score_samples),
        "log_prob, no_grad": (torch.no_grad()(model.log_prob), estimator.score_samples),
        "responsibilities": (model.responsibilities, estimator.predict_proba),
        "predict": (model.predict, estimator.predict),
    }
    return {name: (partial(own, x), partial(peer, x.numpy())) for name, (own, peer) in calls.items()}


def benchmark_latency(directory):
    """Time repeated calls of an unchanged model on one row, beside scikit-learn, and on one 64² image."""
    print("| One row | ms | Speed over scikit-learn's |\n| --- | --- | --- |")
    for component_count, dim in ((10, 512), (16, 128)):
        model, x = stm.GaussianMixture(component_count, dim), torch.randn(1, dim)
        model.assign(model.mixture())  # marks it as fitted
        for name, jobs in create_row_calls(model, x).items():
            own, peer = measure_interleaved_seconds(jobs, LATENCY_ROUNDS)
            print(f"| {name}, K {component_count}, d {dim} | {1e3 * own:.2f} | {peer / own:.1f} |")
    y = stm.images.to_grey(resize_sample_image(64, 64)) + 0.05 * torch.randn(64, 64)
    incomplete, mask, loss = (
        x.where(torch.rand(dim) > 0.1, torch.nan),
        torch.rand(64, 64) > 0.5,
        stm.PatchLoss(),
    )
    head, denoiser = stm.MixtureHead(dim, 5, 2), stm.Denoiser()
    jobs = {
        "compute_p_values": lambda: model.compute_p_values(x),
        "impute": lambda: model.impute(incomplete),
        "sample": lambda: model.sample(1),
        "condition": lambda: model.condition([0], [0.1]),
        "MixtureHead": lambda: head(x).log_prob(x[:, :2]),
        "estimate_noise": lambda: stm.estimate_noise(y),
        "denoise": lambda: stm.denoise(y, 0.05),
        "Denoiser": lambda: denoiser(y, 0.05),
        "deblur": lambda: stm.deblur(y, KERNEL, 0.05),
        "inpaint": lambda: stm.inpaint(y, mask, 0.05),
        "upscale": lambda: stm.upscale(y, 2, 0.0),
        "PatchLoss": lambda: loss(y),
    }
    for name, seconds in zip(jobs, measure_interleaved_seconds(jobs.values(), 2), strict=True):
        print(f"| {name} | {1e3 * seconds:.2f} | |")


def measure_process(arguments, directory):
    """Return a process's time and peak memory. It would inherit this one's peak without `launcher`."""
    launcher = (
        "import resource as r, subprocess as s, sys, time; t = time.perf_counter();"
        "s.run(sys.argv[1:], check=True, capture_output=True);"
        "peak = r.getrusage(r.RUSAGE_CHILDREN).ru_maxrss / 1e3;"
        "print(f'{time.perf_counter() - t:.2f} s, {peak:.0f} MB', end='')"
    )
    return subprocess.check_output(
        [sys.executable, "-c", launcher, sys.executable, *arguments], cwd=directory, text=True
    )


def benchmark_commands(directory):
    print(f"| `import torch` | {measure_process(['-c', 'import torch'], directory)} | |")
    for line in ("--help", "info grey", "demo"):
        print(f"| `stm {line}` | {measure_process(['-m', 'stm', *line.split()], directory)} | |", flush=True)
    stm.images.write(directory / "kernel.tif", KERNEL[None, None].float())
    for side in (162, 512):
        stm.images.write(directory / f"{side}.png", stm.images.to_grey(resize_sample_image(side, side)))
        stm.images.write(directory / f"{side}-mask.png", (torch.rand(1, 1, side, side) > 0.5).float())
    lines = (
        "degrade {0}.png {0}-noisy.png --sigma 25",
        "denoise {0}-noisy.png {0}-out.png",
        "evaluate {0}-out.png {0}.png",
        "deblur {0}.png {0}-sharp.png --kernel kernel.tif",
        "inpaint {0}.png {0}-filled.png --mask {0}-mask.png",
        "upscale {0}.png {0}-large.png --scale 2",
        "train {0}.png --out {0}.safetensors --max-iter 10 --tune 10",
    )
    for line in lines:
        cells = [measure_process(["-m", "stm", *line.format(side).split()], directory) for side in (162, 512)]
        print(f"| `stm {line.split()[0]}` |", " | ".join(cells), "|", flush=True)


def benchmark_shapes(directory):
    """Ten times the width or the slices should cost about ten times the time."""
    tasks = {
        "denoise": stm.denoise,
        "deblur": lambda y: stm.deblur(y, KERNEL),
        "deblur, reflect": lambda y: stm.deblur(y, KERNEL, boundary="reflect"),
        "deblur counts": lambda y: stm.deblur(torch.poisson(50 * y.relu()), KERNEL),
        "inpaint": lambda y: stm.inpaint(y, torch.rand_like(y) > 0.3),
        "upscale": lambda y: stm.upscale(y, 2, 0.0),
        "upscale, blurred": lambda y: stm.upscale(y, 2, sampling="stride", blur=1.0),
    }
    pairs = [((32, 800), (32, 8000)), ((800, 32), (8000, 32)), ((8, 48, 48), (80, 48, 48))]
    for name, task in tasks.items():
        for pair in pairs:
            cells = []
            for shape in (pair[0], *pair):  # the first run is a warm-up
                y = stm.images.to_grey(resize_sample_image(math.prod(shape[:-1]), shape[-1])).view(
                    1, 1, *shape
                )
                cells.append(measure_time_and_memory(partial(task, y + 0.03 * torch.randn_like(y))))
            print(f"| {name}, {pair[0]} and {pair[1]} | {cells[1]} | {cells[2]} |", flush=True)


def benchmark_huge_inputs(directory):
    photo = resize_sample_image(4000, 6000)
    stack = stm.images.to_grey(resize_sample_image(51_200, 512)).view(1, 1, 100, 512, 512)
    for name, x in {"24-megapixel colour photograph": photo, "Stack of 100 × 512 × 512": stack}.items():
        stm.images.write(directory / "huge.tif", torch.poisson(200 * x) / 200)
        print(
            f"{name}:",
            measure_process(["-m", "stm", "denoise", "huge.tif", "out.tif"], directory),
            flush=True,
        )


def main():
    parts = {
        "latency": benchmark_latency,
        "functions": benchmark_functions,
        "commands": benchmark_commands,
        "shapes": benchmark_shapes,
        "huge": benchmark_huge_inputs,
    }
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("parts", nargs="*", default=list(parts))
    os.environ["CUDA_VISIBLE_DEVICES"] = ""  # scripts/benchmark_gpu.py times the GPU
    with tempfile.TemporaryDirectory() as directory:
        for name in parser.parse_args().parts:
            parts[name](Path(directory))


if __name__ == "__main__":
    main()
