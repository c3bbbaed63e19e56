"""Time stm and its peers in one run, and measure the memory that fitting takes. Needs the `peers` extra.

python scripts/benchmark_peers.py DATA [em] [fits] [denoising] [memory]
"""

import argparse
import copy
import subprocess
import sys
import time
import warnings
from pathlib import Path

import numpy as np
import torch
from benchmark_interfaces import measure_time_and_memory
from protocols import (
    add_seeded_noise,
    compute_mean_psnr,
    create_likelihood_patches,
    measure_min_seconds,
    read_pixels,
    split_training_files,
)

import stm


def print_speedups(workload, stm_seconds, peer_seconds):
    for peer, seconds in peer_seconds.items():
        print(
            f"| {workload} | {stm_seconds:.3g} s | {peer} {seconds:.3g} s | {seconds / stm_seconds:.1f}× |",
            flush=True,
        )


def to_deepinv_mixture(mixture):
    from deepinv.optim.utils import GaussianMixtureModel

    peer = GaussianMixtureModel(*mixture.means.shape)
    peer.set_weights(mixture.weights.float())
    peer.set_cov(mixture.scatter.float())
    peer.mu.data = mixture.means.float()
    return peer


def benchmark_em(data_directory):
    """Time EM iterations from one start. stm's include `stm.fit`'s checks, and become sparse over time."""
    from studenttmixture import EMStudentMixture

    x = create_likelihood_patches(split_training_files(data_directory)[0], 50_000)[:]
    student, gaussian = stm.StudentTMixture(100, 63), stm.GaussianMixture(100, 63)
    for model in (student, gaussian):
        stm.fit(model, x, "em", max_iter=1)
    deepinv_model, initial_mixture = to_deepinv_mixture(gaussian.mixture()), student.mixture()

    def time_iteration(model, **limits):
        results = []
        seconds = measure_min_seconds(
            lambda: results.append(stm.fit(copy.deepcopy(model), x, "em", **limits)), 2
        )
        return seconds / results[0].iterations, results[0].iterations

    def time_deepinv_step(batch_size):
        return measure_min_seconds(lambda: deepinv_model._EM_step(x.split(batch_size), False), 1)

    deepinv_seconds = min(time_deepinv_step(size) for size in (100, 300, 1000))

    def time_studenttmixture_step():
        peer, rows = EMStudentMixture(100, fixed_df=False), x.double().numpy()
        scatter, factors = (
            t.permute(1, 2, 0).contiguous().numpy()
            for t in (initial_mixture.scatter, initial_mixture.components.factors)
        )
        nu, means, weights = (
            t.numpy().copy()
            for t in (initial_mixture.family.nu, initial_mixture.means, initial_mixture.weights)
        )
        start_time = time.perf_counter()
        responsibilities, latent_weights, _ = peer.Estep(rows, nu, means, factors, weights, None)
        peer.Mstep(rows, responsibilities, latent_weights, scatter, factors, nu)
        return time.perf_counter() - start_time

    peers = {
        "deepinv (Gaussian)": deepinv_seconds,
        "studenttmixture": min(time_studenttmixture_step(), time_studenttmixture_step()),
    }
    for model, peer_seconds in ((student, peers), (gaussian, {"deepinv": deepinv_seconds})):
        print_speedups(
            f"{model.kind}, first EM iterations", time_iteration(model, max_iter=3, tol=0)[0], peer_seconds
        )
        seconds, iteration_count = time_iteration(model)
        print_speedups(
            f"{model.kind}, mean of the {iteration_count} iterations to convergence", seconds, peer_seconds
        )


def benchmark_fits(data_directory):
    """Time default fits, averaged over datasets because the iteration count and local optimum vary."""
    from sklearn.mixture import GaussianMixture

    for row_count, dim, component_count, trial_count in ((1000, 2, 3, 50), (20_000, 256, 10, 1)):
        seconds, scores = np.zeros(2), np.zeros(2)
        for seed in range(trial_count):
            rng = np.random.default_rng(seed)
            roots = rng.normal(size=(component_count, dim, 2 * dim)) / np.sqrt(2 * dim)
            true_model = stm.GaussianMixture.from_parameters(
                np.ones(component_count), 2 * rng.normal(size=(component_count, dim)), roots @ roots.mT
            )
            rows = true_model.sample(2 * row_count, torch.Generator().manual_seed(seed)).float().numpy()
            x, held_out = rows[:row_count], rows[row_count:]

            def fit_stm(x=x, shape=(component_count, dim)):
                model = stm.GaussianMixture(*shape)
                stm.fit(model, x)
                return model

            def fit_sklearn(x=x, component_count=component_count):
                return GaussianMixture(component_count, random_state=0).fit(x)

            seconds += [measure_min_seconds(job) / trial_count for job in (fit_stm, fit_sklearn)]
            scores += (
                np.array([fit_stm().log_prob(held_out).mean().item(), fit_sklearn().score(held_out)])
                / trial_count
            )
        print_speedups(
            f"Gaussian fit, n = {row_count:,}, d = {dim}, K = {component_count}",
            seconds[0],
            {"scikit-learn": seconds[1]},
        )
        print(f"  held-out log-likelihood {scores[0]:.3f} against {scores[1]:.3f}")


def benchmark_denoising(data_directory, sizes):
    """deepinv's weights need a download, so its EPLL gets a Gaussian mixture of that size, fitted here."""
    import bm3d
    from deepinv.models import EPLLDenoiser

    sigma, prior = 25 / 255, stm.PatchPrior(stm.GaussianMixture(200, 63, zero_mean=True), data_range=1.0)
    stm.fit(prior, split_training_files(data_directory)[0], "online", max_iter=100, tol=0)
    mixture = prior.model.requires_grad_(False).mixture()
    # Adding 1 to every entry gives the patch mean a broad prior.
    pixel_covariances = prior.basis.T @ mixture.scatter @ prior.basis + 1.0
    epll = EPLLDenoiser(
        to_deepinv_mixture(
            mixture.dense(mixture.log_weights, pixel_covariances[:, 0] * 0, pixel_covariances)
        ),
        pretrained=None,
        patch_size=8,
    )
    tuning_crop = add_seeded_noise(read_pixels(data_directory / "set12/01.png")[..., :80, :80], sigma, 0)
    batch_size = min(
        (250, 500, 1000, 4000),
        key=lambda size: measure_min_seconds(lambda: epll(tuning_crop, sigma, batch_size=size), 1),
    )
    peers = {
        "deepinv's EPLL": lambda y: epll(y, sigma, batch_size=batch_size),
        "bm3d": lambda y: torch.tensor(bm3d.bm3d(y[0, 0].numpy(), sigma)).float()[None, None],
    }
    for size in sizes:
        tiles = [read_pixels(data_directory / f"set12/{n:02}.png") for n in (8, 10, 11, 12)]
        x = (
            read_pixels(data_directory / "set12/01.png")
            if size == 256
            else torch.cat([torch.cat(tiles[:2], 2), torch.cat(tiles[2:], 2)], 3)
        )
        y, seconds = add_seeded_noise(x, sigma, 0), {}
        scores = {"stm": compute_mean_psnr(stm.denoise(y, sigma), x)}
        for name, peer in peers.items():
            start_time = time.perf_counter()
            scores[name], seconds[name] = compute_mean_psnr(peer(y), x), time.perf_counter() - start_time
        print_speedups(
            f"Denoising {size}×{size}", measure_min_seconds(lambda y=y: stm.denoise(y, sigma), 5), seconds
        )
        print("  PSNR", {name: round(score, 2) for name, score in scores.items()})


def benchmark_memory():
    """Measure a fit's peak memory. Call it in a new process, which has no freed memory to reuse."""
    x = torch.empty(5_000_000, 63).normal_()
    print(
        "Fitting n = 5 million:",
        measure_time_and_memory(lambda: stm.fit(stm.StudentTMixture(100, 63), x, "em", max_iter=1)),
        "beyond the data",
    )


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", type=Path)
    parser.add_argument("parts", nargs="*", default=["em", "fits", "denoising", "memory"])
    parser.add_argument("--sizes", type=int, nargs="+", choices=[256, 1024], default=[256, 1024])
    arguments = parser.parse_args()
    warnings.simplefilter("ignore")
    parts = {
        "em": lambda: benchmark_em(arguments.data),
        "fits": lambda: benchmark_fits(arguments.data),
        "denoising": lambda: benchmark_denoising(arguments.data, arguments.sizes),
        "memory": lambda: subprocess.run(
            [sys.executable, "-c", "import benchmark_peers as b; b.benchmark_memory()"],
            cwd=Path(__file__).parent,
            check=True,
        ),
    }
    with torch.no_grad():
        for part in arguments.parts:
            parts[part]()


if __name__ == "__main__":
    main()
