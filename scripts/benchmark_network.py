"""Time denoising beside deepinv's FFDNet, in one run.

    python scripts/benchmark_network.py [--sides 64 512 2048] [--channels 1 3] [--calls Function Module]

For AVX2 on a processor with AVX-512, set ATEN_CPU_CAPABILITY=avx2, ONEDNN_MAX_CPU_ISA=AVX2 and
MKL_ENABLE_INSTRUCTIONS=AVX2. With OMP_NUM_THREADS=1 it measures processor time.
"""

import argparse
from functools import partial

import torch
from deepinv.models import FFDNet
from gpu_peers import FFDNET_SHAPES
from protocols import add_seeded_noise, time_call

import stm

SIGMA = 25 / 255
MAX_ROUNDS, MAX_TIMED_PIXELS = 40, 2**20  # both limit the runs of each job


def tile_sample_image(side, channels):
    """Return the bundled photograph, tiled rather than enlarged so that it keeps its detail per pixel."""
    x = stm.images.sample().repeat(1, 1, 4, 4)[..., :side, :side]
    return x.contiguous() if channels == 3 else stm.images.to_grey(x)


def create_calls():
    return {
        "Function": lambda y: stm.denoise(y, SIGMA),
        "Module": partial(stm.Denoiser(), sigma=SIGMA),
        "Blind": stm.denoise,
        "Best": lambda y: stm.denoise(y, SIGMA, quality="best"),
    }


def measure_interleaved_seconds(jobs, round_count):
    """Return each job's minimum duration. In each round it runs twice, so that its data is in the cache."""
    durations = [[] for _ in jobs]
    for _ in range(round_count):
        for job, job_durations in zip(jobs, durations, strict=True):
            for _ in range(2):
                job_durations.append(time_call(job)[1])
    return list(map(min, durations))


@torch.no_grad()
def print_speedups(sides, channels, calls):
    print(f"| Speed over FFDNet's | {' | '.join(calls)} | FFDNet |\n|{' --- |' * (len(calls) + 2)}")
    functions = list(map(create_calls().get, calls))
    for channel_count in channels:
        network = FFDNet(*FFDNET_SHAPES[channel_count], channel_count, pretrained=None)
        network = network.eval().to(memory_format=torch.channels_last)
        for side in sides:
            y = add_seeded_noise(tile_sample_image(side, channel_count), SIGMA, 0)
            jobs = [partial(network, y.contiguous(memory_format=torch.channels_last), SIGMA)]
            jobs += [partial(function, y) for function in functions]
            round_count = max(1, min(MAX_ROUNDS, MAX_TIMED_PIXELS // side**2))
            ffdnet_seconds, *stm_seconds = measure_interleaved_seconds(jobs, round_count)
            cells = " | ".join(f"{ffdnet_seconds / seconds:.2f}" for seconds in stm_seconds)
            label = f"{side}², {'grey' if channel_count == 1 else 'colour'}"
            print(f"| {label} | {cells} | {1e3 * ffdnet_seconds:.1f} ms |", flush=True)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--sides", type=int, nargs="*", default=[64, 512, 2048])
    parser.add_argument("--channels", type=int, nargs="*", choices=FFDNET_SHAPES, default=list(FFDNET_SHAPES))
    parser.add_argument("--calls", nargs="*", choices=(names := list(create_calls())), default=names)
    print_speedups(**vars(parser.parse_args()))


if __name__ == "__main__":
    main()
