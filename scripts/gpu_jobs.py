"""stm's jobs in benchmark_gpu.py, with default settings. Each returns a `Measurement`."""

import copy
import os
import tempfile
from functools import cache
from pathlib import Path

import protocols
import torch
from benchmark_quality import measure_denoising_psnr, read_cbsd68, read_images
from gpu_data import (
    HELD_OUT_ROWS,
    PATCH_DIM,
    SIGMA,
    Problem,
    compute_exact_log_prob,
    load_images,
    load_patches,
    load_rows,
    make_mixture,
    measure_log_prob_error,
)
from gpu_workers import Measurement, get_device, read_clock, time_call

import stm
from stm.kernels import dispatch
from stm.operators import Blur, gaussian_kernel

TARGET_NATS = 155.3  # per held-out patch; the bundled grey prior scores 155.39


def describe_device() -> Measurement:
    device = get_device()
    name = torch.cuda.get_device_name() if device.type == "cuda" else "CPU"
    reason = dispatch.find_torch_reason(device)
    backend = "Triton kernels" if reason is None else f"no Triton kernels ({reason})"
    return Measurement(note=f"{name}, torch {torch.__version__}, {backend}")


def compute_step_seconds(result: stm.FitResult) -> float:
    """Return the seconds per step over the later half of a run, which excludes its set-up."""
    first, last = result.history[(len(result.history) - 1) // 2], result.history[-1]
    if first is last:
        return last.seconds / last.iteration
    return (last.seconds - first.seconds) / (last.iteration - first.iteration)


def time_em_iteration(row_count: int, data_directory: Path | None, iteration_count: int) -> Measurement:
    """EM from the bundled prior. The quality is the error of the E-step's mean log-likelihood."""
    x, model = load_patches(data_directory, row_count, 0), stm.bundled("grey").model.to(get_device())
    with torch.no_grad():
        mixture = model.mixture()
        error = (
            mixture.compute_statistics(x).log_likelihood - mixture.log_prob(x.double()).sum()
        ) / row_count
    result = stm.fit(model.requires_grad_(), x, "em", max_iter=iteration_count, tol=0)
    return Measurement(compute_step_seconds(result), float(error.abs()))


def time_e_step(problem: Problem) -> Measurement:
    """Each call gets a new mixture, so that its factorisation is timed too."""
    x, mixture = load_rows(problem)[0], make_mixture(problem)
    seconds, _ = time_call(lambda: mixture.with_tensors(mixture.tensors()).compute_statistics(x))
    return Measurement(seconds, measure_log_prob_error(problem, mixture.log_prob(x)))


def time_fit(problem: Problem, starts: int | None, max_iter: int | None) -> Measurement:
    x, held_out = load_rows(problem)

    def fit_model():
        torch.manual_seed(0)
        model = stm.GaussianMixture(problem.component_count, problem.dim, structure=problem.structure)
        return model, stm.fit(model.to(x.device), x, starts=starts, max_iter=max_iter)

    seconds, (model, result) = time_call(fit_model)
    log_prob = compute_exact_log_prob(held_out, model.weights, model.means, model.scatter)
    return Measurement(seconds, float(log_prob.mean()), f"{result.iterations} steps of {result.method}")


def time_prior_training(problem: Problem, max_seconds: float) -> Measurement:
    """Time iSPRING to `TARGET_NATS` on BSDS500's `val`, with initialisation and without the evaluations."""
    x = load_patches(problem.data_directory, problem.row_count, 0)
    held_out = load_patches(problem.data_directory, min(problem.row_count, 20 * HELD_OUT_ROWS), 2)
    scores, evaluation_seconds = [], []

    @torch.no_grad()
    def has_reached_target(model, _=None) -> bool:
        start = read_clock()
        scores.append(model.log_prob(held_out).double().mean().item() + protocols.DROPPED_PIXEL_NATS)
        evaluation_seconds.append(read_clock() - start)
        return scores[-1] >= TARGET_NATS

    start = read_clock()
    model = stm.StudentTMixture(problem.component_count, PATCH_DIM, zero_mean=True).to(x.device)
    limits = {"max_seconds": max_seconds, "max_iter": 100_000, "tol": 0}
    result = stm.fit(model, x, "ispring", estimator="sarah", callbacks=[has_reached_target], **limits)
    seconds = read_clock() - start - sum(evaluation_seconds)
    has_reached_target(model)
    return Measurement(seconds, scores[-1], f"{result.iterations} steps")


@cache
def compute_cpu_psnr(shape: tuple[int, int, int]) -> float:
    clean, noisy = load_images(*shape)
    return protocols.compute_mean_psnr(stm.denoise(noisy, SIGMA), clean)


def time_denoising(shape: tuple[int, int, int], is_blind: bool) -> Measurement:
    """The quality is the PSNR if `is_blind`, and else its difference from the CPU's."""
    clean, noisy = (t.to(get_device()) for t in load_images(*shape))
    seconds, result = time_call(lambda: stm.denoise(noisy, None if is_blind else SIGMA))
    psnr = protocols.compute_mean_psnr(result, clean)
    return Measurement(seconds, psnr if is_blind else abs(psnr - compute_cpu_psnr(shape)))


def time_deblurring(side: int) -> Measurement:
    clean, kernel = load_images(1, 1, side)[0], gaussian_kernel(1.6, 2)
    blur = Blur(kernel, "valid")
    blurred = protocols.add_seeded_noise(blur.A(clean), 0.01, 0).to(get_device())
    seconds, result = time_call(lambda: stm.deblur(blurred, kernel, 0.01))
    return Measurement(seconds, protocols.compute_mean_psnr(result.cpu(), blur.crop(clean)))


def time_tuning(side: int, batch_size: int, max_iter: int) -> Measurement:
    prior = copy.deepcopy(stm.bundled("grey")).to(get_device())
    result = stm.tune(prior, load_images(8, 1, side)[0], max_iter=max_iter, batch_size=batch_size, sigma=0)
    seconds = compute_step_seconds(result)
    return Measurement(seconds, note=f"{batch_size / seconds:,.0f} crops/s")


def measure_test_set_psnr(data_directory: Path, name: str, image_count: int) -> Measurement:
    images = read_images(data_directory / name) if name == "bsd68" else read_cbsd68(data_directory)
    return Measurement(quality=measure_denoising_psnr(images[:image_count], 25, device=get_device()))


def time_first_calls(row_count: int, side: int) -> Measurement:
    """Time the first `stm.denoise` and `stm.fit` of a process, with an empty Triton cache."""
    with tempfile.TemporaryDirectory() as cache_directory:
        os.environ["TRITON_CACHE_DIR"] = cache_directory
        noisy, x = load_images(1, 1, side)[1].to(get_device()), load_patches(None, row_count, 0)
        start = read_clock()
        stm.denoise(noisy, SIGMA)
        middle = read_clock()
        stm.fit(stm.StudentTMixture(8, PATCH_DIM).to(x.device), x, max_iter=3)
        end = read_clock()
    return Measurement(end - start, note=f"denoise {middle - start:.1f} s, fit {end - middle:.1f} s")
