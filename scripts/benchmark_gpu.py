"""Time stm with default settings beside its peers on one GPU, and print a Markdown table.

All implementations first compile in parallel processes, and are then timed one at a time. Peers that are not
installed are named and left out. The exit status is 1 if one of stm's jobs fails or a kernel falls back.
"""

import argparse
import math
import sys
import time
from collections.abc import Callable, Iterator
from importlib.util import find_spec
from pathlib import Path
from typing import NamedTuple

import gpu_jobs as jobs
import gpu_peers as peers
import torch
from gpu_data import PATCH_DIM, Problem
from gpu_workers import Job, Measurement, Workers

HEADER = "| Work | stm | Peer | Its time | Ratio | stm's quality | Its quality | Target | Result | Notes |"
JOB_TIMEOUT = 40.0  # seconds
# A peer's fit is stopped once it has taken this multiple of stm's time, within these bounds in seconds.
PEER_TIME_FACTOR, PEER_TIMEOUT_BOUNDS = 2.2, (1.0, 4.0)
LIKELIHOOD_TOLERANCE = 0.01  # nats by which a fit may end under a peer's
COMPILER_COUNT = 8  # processes for Flash-GMM's autotuning configurations


class Row(NamedTuple):
    """One line of the table. `is_met` takes stm's measurement, and the baseline's if there is one."""

    label: str
    job: Job
    quality_format: str = "{:.3f} nats"
    target: str = ""
    is_met: Callable[..., bool | None] | None = None
    baseline_name: str = ""
    baseline: Job | None = None


class Settings(NamedTuple):
    data_directory: Path | None
    is_smoke: bool

    def select[T](self, full_size: T, smoke_size: T) -> T:
        return smoke_size if self.is_smoke else full_size


def list_em_rows(settings: Settings) -> Iterator[Row]:
    row_count, iteration_count = settings.select((1_000_000, 20), (256, 2))
    yield Row(
        f"Student-t EM iteration, {row_count:,} × {PATCH_DIM} patches, K 200",
        Job("em", jobs.time_em_iteration, (row_count, settings.data_directory, iteration_count)),
        "error {:.1e} nats",
        "10 ms, error 0.001",
        lambda ours: ours.seconds <= 0.01 and ours.quality <= 1e-3,
    )


def list_e_step_rows(settings: Settings) -> Iterator[Row]:
    for structure in ("full", "diag", "spherical"):
        problem = Problem(*settings.select((1_000_000, 128, 1024), (512, 16, 8)), structure)
        speedup, error_ratio = (2, 1) if structure == "full" else (1, 0.25)
        yield Row(
            f"E-step, {problem}",
            Job("e-step", jobs.time_e_step, (problem,)),
            "error {:.1e} nats",
            f"ratio {speedup}, error × {error_ratio}",
            lambda ours, peer, speedup=speedup, error_ratio=error_ratio: (
                peer.seconds >= speedup * ours.seconds and ours.quality < error_ratio * peer.quality
            ),
            "Flash-GMM",
            # Autotuning needs an idle device, so only the kernel without it warms up beside the others.
            Job("Flash-GMM E-step", peers.time_flash_e_step, (problem,), () if structure == "full" else None),
        )


def is_fit_target_met(ours: Measurement, peer: Measurement) -> bool | None:
    is_faster = peer.seconds >= 2 * ours.seconds
    if peer.status == "timeout":
        return is_faster or None
    return is_faster and (math.isnan(peer.quality) or ours.quality >= peer.quality - LIKELIHOOD_TOLERANCE)


def list_fit_rows(settings: Settings) -> Iterator[Row]:
    shapes = [(10_000, 5, 3), (65_536, 16, 32), (500_000, PATCH_DIM, 32), (1_000_000, 128, 64)]
    for shape in settings.select(shapes, [(512, 5, 3), (512, PATCH_DIM, 2)]):
        for structure in ("full", "diag"):
            problem, worker = Problem(*shape, structure, settings.data_directory), f"fit {structure}"
            job = Job(worker, jobs.time_fit, (problem, None, None), (problem, None, 12))
            for name in peers.FITS:
                baseline = Job(name.partition(",")[0], peers.time_fit, (name, problem))
                target = {"target": "ratio 2, at its likelihood", "is_met": is_fit_target_met}
                yield Row(f"Fit, {problem}", job, baseline_name=name, baseline=baseline, **target)
            yield Row(f"Fit with starts=1, {problem}", Job(worker, jobs.time_fit, (problem, 1, None), None))


def list_prior_rows(settings: Settings) -> Iterator[Row]:
    if settings.data_directory is None or not (settings.data_directory / "bsds500/val").is_dir():
        return
    row_count, count, max_seconds = settings.select((8_000_000, 200, 11.0), (2048, 2, 0.1))
    problem = Problem(row_count, PATCH_DIM, count, "full", settings.data_directory)
    yield Row(
        f"A K = {count} prior by iSPRING with SARAH, {row_count:,} patches",
        Job("prior", jobs.time_prior_training, (problem, max_seconds), (problem, max_seconds / 20)),
        target=f"{jobs.TARGET_NATS} nats in 10 s",
        is_met=lambda ours: ours.seconds <= 10 and ours.quality >= jobs.TARGET_NATS,
    )


def list_denoising_rows(settings: Settings) -> Iterator[Row]:
    for kind, channel_count in (("grey", 1), ("colour", 3)):
        for batch_size, side in settings.select([(1, 512), (1, 2048), (32, 128)], [(2, 48)]):
            shape, label = (batch_size, channel_count, side), f"Denoising {batch_size} × {side}² {kind}"
            job = Job(kind, jobs.time_denoising, (shape, False))
            for dtype_label, dtype in (("torch's defaults", torch.float32), ("float16", torch.float16)):
                yield Row(
                    f"{label}, σ given",
                    job,
                    "{:.4f} dB from the CPU",
                    "ratio 2, 0.01 dB",
                    lambda ours, peer: peer.seconds >= 2 * ours.seconds and ours.quality <= 0.01,
                    f"FFDNet, {dtype_label}",
                    Job("FFDNet", peers.time_ffdnet, (shape, dtype)),
                )
            yield Row(
                f"{label}, blind",
                Job(kind, jobs.time_denoising, (shape, True)),
                "{:.2f} dB",
                "ratio 0.5",
                lambda blind, given: blind.seconds <= 2 * given.seconds,
                "stm, σ given",
                job,
            )


def list_psnr_rows(settings: Settings) -> Iterator[Row]:
    for label, name, target in (("BSD68", "bsd68", 29.10), ("CBSD68", "cbsd68.txt", 31.20)):
        if settings.data_directory and (settings.data_directory / name).exists():
            arguments = settings.data_directory, name, settings.select(68, 1)
            job = Job("deblurring", jobs.measure_test_set_psnr, arguments, (*arguments[:2], 1))
            yield Row(
                f"{label}, σ = 25", job, "{:.3f} dB", f"{target:.2f} dB", lambda m, t=target: m.quality >= t
            )


def list_deblurring_rows(settings: Settings) -> Iterator[Row]:
    side = settings.select(512, 32)
    yield Row(f"Deblurring {side}² grey", Job("deblurring", jobs.time_deblurring, (side,)), "{:.2f} dB")


def list_tuning_rows(settings: Settings) -> Iterator[Row]:
    for side, batch_size, max_iter in settings.select([(256, 4, 40), (256, 32, 40)], [(64, 1, 1)]):
        job = Job(
            "tuning", jobs.time_tuning, (side, batch_size, max_iter), (side, batch_size, min(max_iter, 5))
        )
        yield Row(f"A step of `stm.tune`, {batch_size} crops", job)


def list_first_call_rows(settings: Settings) -> Iterator[Row]:
    yield Row(
        "First `stm.denoise` and `stm.fit`, with compilation",
        Job("first-call", jobs.time_first_calls, settings.select((100_000, 512), (1024, 16)), None),
        target="20 s",
        is_met=lambda ours: ours.seconds <= 20,
    )


PARTS = {
    "em": list_em_rows,
    "e-step": list_e_step_rows,
    "denoising": list_denoising_rows,
    "psnr": list_psnr_rows,
    "deblurring": list_deblurring_rows,
    "tuning": list_tuning_rows,
    "prior": list_prior_rows,
    "first-call": list_first_call_rows,
    "fits": list_fit_rows,
}


def remove_missing_peers(rows: list[Row], missing: list[str]) -> list[Row]:
    """Keep one row without a baseline for each job that has no other."""
    available = [row for row in rows if row.baseline_name.partition(",")[0] not in missing]
    result, listed_jobs = [], {row.job for row in available}
    for row in rows:
        if row in available:
            result.append(row)
        elif row.job not in listed_jobs:
            listed_jobs.add(row.job)
            result.append(row._replace(baseline_name="", baseline=None, is_met=None))
    return result


def warm_up(workers: Workers, all_jobs: list[Job], timeout: float) -> None:
    """Compile in all processes at once. Flash-GMM then autotunes over the configurations that are ready."""
    pending, compilations = [], {}
    for job in all_jobs:
        workers.start(job.worker)
        if job.function is peers.time_fit:
            warm_up_job = Job(job.worker, peers.warm_up_fit, job.arguments)
            pending.append((job, workers.submit(warm_up_job, timeout)))
        elif job.warm_up_arguments is not None:
            warm_up_job = job._replace(arguments=job.warm_up_arguments or job.arguments)
            pending.append((job, workers.submit(warm_up_job, timeout)))
        elif job.function is peers.time_flash_e_step:
            workers.start("compilers", COMPILER_COUNT)
            [problem] = job.arguments
            compilations[job.worker, problem.structure] = [
                workers.submit(Job("compilers", peers.compile_flash_config, (problem, index)), timeout)
                for index in range(peers.FLASH_CONFIG_COUNTS[problem.structure])
            ]
    for job, wait in pending:
        if (measurement := wait()).status == "failed":
            print(f"- The warm-up of {job.function.__name__} in `{job.worker}` failed: {measurement.note}")
    for (worker, structure), waits in compilations.items():
        indices = [index for index, wait in enumerate(waits) if wait().status == "ok"]
        workers.submit(Job(worker, peers.restrict_flash_configs, (structure, indices)), JOB_TIMEOUT)()
    workers.stop("compilers")


def format_seconds(measurement: Measurement) -> str:
    if measurement.seconds is None:
        return ""
    value, unit = (
        (measurement.seconds, "s") if measurement.seconds >= 1 else (1e3 * measurement.seconds, "ms")
    )
    return f"{'> ' * (measurement.status == 'timeout')}{value:.3g} {unit}"


def format_row(row: Row, ours: Measurement, baseline: Measurement | None) -> str:
    measurements = [ours] if baseline is None else [ours, baseline]
    ratio = outcome = ""
    if all(m.status != "failed" for m in measurements):
        if baseline:
            ratio = f"{'> ' * (baseline.status == 'timeout')}{baseline.seconds / ours.seconds:.3g}"
        if row.is_met:
            outcome = {True: "met", False: "missed", None: "undecided"}[row.is_met(*measurements)]
    peer = Measurement() if baseline is None or row.baseline_name.startswith("stm") else baseline
    qualities = ["" if m.quality is None else row.quality_format.format(m.quality) for m in (ours, peer)]
    notes = "; ".join(f"{name}: {m.note}" for name, m in (("stm", ours), ("peer", peer)) if m.note)
    times = format_seconds(ours), row.baseline_name, format_seconds(baseline or peer), ratio
    cells = row.label, *times, *qualities, row.target, "failed" if ours.status == "failed" else outcome, notes
    return "| " + " | ".join(cell.replace("|", "/") for cell in cells) + " |"


def print_table(workers: Workers, rows: list[Row]) -> bool:
    """Measure and print each row. Return whether all of stm's jobs ran."""
    print(f"\n{HEADER}\n{'| --- ' * (HEADER.count('|') - 1)}|")
    measurements: dict[Job, Measurement] = {}

    def measure_job(job: Job) -> Measurement:
        if job not in measurements:
            measurements[job] = workers.submit(job, JOB_TIMEOUT)()
        return measurements[job]

    for row in rows:
        ours, baseline = measure_job(row.job), row.baseline
        if baseline and baseline.function is peers.time_fit:
            minimum, maximum = PEER_TIMEOUT_BOUNDS
            timeout = min(max(PEER_TIME_FACTOR * (ours.seconds or 0), minimum), maximum)
            baseline = baseline._replace(arguments=(*baseline.arguments, timeout))
        print(format_row(row, ours, baseline and measure_job(baseline)))
    print("\nThe ratio is the peer's time over stm's. Likelihoods of fits are on held-out rows.")
    print("A peer's fit marked > was stopped: it has no likelihood, and only the time decides that result.")
    return all(measurements[row.job].status == "ok" for row in rows)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("parts", nargs="*", help=f"any of {', '.join(PARTS)}; by default all")
    parser.add_argument("--data", type=Path, help="the directory with bsds500, bsd68 and cbsd68.txt")
    parser.add_argument("--smoke", action="store_true", help="tiny sizes, to check the script without a GPU")
    parser.add_argument("--warm-up-timeout", type=float, default=60, help="in seconds; by default 60")
    arguments, start = parser.parse_args(), time.perf_counter()
    if unknown := set(arguments.parts) - PARTS.keys():
        parser.error(f"parts must be among {', '.join(PARTS)}, got {', '.join(unknown)}")
    if arguments.data and not (arguments.data / "bsds500").is_dir():
        parser.error(f"--data must contain the directory bsds500, got {arguments.data}")
    if not (has_gpu := torch.cuda.is_available()) and not arguments.smoke:
        parser.error("there is no CUDA device: only --smoke can run")
    sys.stdout.reconfigure(line_buffering=True)

    missing = [name for name, module in peers.MODULES.items() if find_spec(module) is None]
    if missing:
        print(f"- Not installed: {', '.join(missing)}.")
    if not has_gpu and "Flash-GMM" not in missing:
        missing.append("Flash-GMM")
        print("- Flash-GMM is left out, since it needs a GPU.")
    settings, rows = Settings(arguments.data, arguments.smoke), []
    for part in arguments.parts or PARTS:
        if not (part_rows := list(PARTS[part](settings))):
            print(f"- The part `{part}` is left out, since its data is not in --data.")
        rows += part_rows
    rows = remove_missing_peers(rows, missing)
    if not has_gpu:  # one process, since nothing compiles
        rows = [row._replace(job=move_to_cpu_worker(row.job)) for row in rows]
        rows = [row._replace(baseline=row.baseline and move_to_cpu_worker(row.baseline)) for row in rows]
    all_jobs = list(dict.fromkeys(job for row in rows for job in (row.job, row.baseline) if job))
    if not all_jobs:
        parser.error("no part can run without --data")

    workers = Workers()
    try:
        wait_for_description = workers.submit(Job(all_jobs[0].worker, jobs.describe_device), JOB_TIMEOUT)
        warm_up(workers, all_jobs, arguments.warm_up_timeout)
        print(
            f"- {wait_for_description().note}. The warm-up ended after {time.perf_counter() - start:.0f} s."
        )
        print(f"- CPU threads of each process: {torch.get_num_threads()}. The peers' k-means uses them.")
        if arguments.smoke:
            print("- This is a smoke run: its times and results mean nothing.")
        has_succeeded = print_table(workers, rows)
    finally:
        workers.stop()
    fallbacks = "; ".join(f"{name}, because {cause}" for name, cause in workers.fallbacks.items())
    print(f"Kernel fallbacks: {fallbacks or 'none'}. Total time: {time.perf_counter() - start:.0f} s.")
    sys.exit(0 if has_succeeded and not fallbacks else 1)


def move_to_cpu_worker(job: Job) -> Job:
    return job._replace(worker="cpu", warm_up_arguments=None)


if __name__ == "__main__":
    main()
