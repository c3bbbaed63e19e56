"""Compile the kernels for one GPU architecture, which need not be present, and print a JSON line for each.

Usage: python -m tests.kernels.compile_ahead {80,86,90}. It needs its own process, since Triton cannot compile
after it was imported with the interpreter enabled.
"""

import json
import re
import sys
from functools import partial
from types import SimpleNamespace
from unittest.mock import patch

import torch
import triton
from triton.backends.compiler import GPUTarget

import stm
from stm.kernels import diagonal_variants, fused, operations
from stm.kernels.fused import (
    degrees_of_freedom,
    diagonal,
    factorisation,
    gate,
    image_statistics,
    scoring,
    small_mixtures,
)
from stm.numerics.families import StudentT
from stm.restoration.denoisers.gated import GatedDenoiser
from tests.kernels.reference import (
    make_random_diagonal_mixture,
    make_random_gate,
    make_random_mixture,
    make_random_patch_step,
    sample_normal,
)

_run_kernel = triton.JITFunction.run


def compile_and_report(function, *args, grid, warmup, **options):
    """Replaces `JITFunction.run`."""
    # Triton ignores unknown names in these lists.
    assert {*function.do_not_specialize, *function.do_not_specialize_on_alignment} <= {*function.arg_names}
    kernel = _run_kernel(function, *args, grid=grid, warmup=True, **options)
    ptx = kernel.asm["ptx"]
    report = {
        "name": kernel.name,
        "architecture": kernel.metadata.target.arch,
        "shared_bytes": kernel.metadata.shared,
        "tensor_core_instructions": sorted(set(re.findall(r"\b(wgmma|mma)\.(?:mma_async|sync)", ptx))),
        "uses_atomics": bool(re.search(r"\b(atom|red)\.", ptx)),
    }
    print(json.dumps(report))


def launch_full_scatter_kernels(operation, dim, student, screened=False):
    with patch.object(scoring, "MIN_SCREENED_COMPONENTS", 1 if screened else 3):
        operation(sample_normal(4, dim), make_random_mixture(2, dim, student).components)


def make_patch_step(size, student):
    return make_random_patch_step((1, 1, size, size), size, 3, 4, student, not student, choice_count=4)


def launch_patch_scoring(size, student):
    fused.score_patches(*make_patch_step(size, student)[0])


def launch_patch_filtering(size, student):
    fused.filter_patches(*make_patch_step(size, student)[1])


def launch_bundled_gate(name, coloured_noise):
    prior = stm.bundled(name).requires_grad_(False)
    denoiser = GatedDenoiser.from_prior(prior, sample_normal(1))
    spectrum = sample_normal(1, prior.channels, 16, 16).exp()
    noise = denoiser.compute_noise_features(spectrum) if coloured_noise else ()
    with patch.object(operations, "DENOISE_TILE", gate.denoise_tile):
        denoiser.denoise_tile(sample_normal(1, prior.channels, 22, 22), sample_normal(1), *noise)


def launch_small_gate():
    network, axes = make_random_gate(channels=1, size=4, stride=2, components=3, directions=15)
    tile = sample_normal(1, 1, 11, 7)
    with patch.object(operations, "DENOISE_TILE", gate.denoise_tile):
        GatedDenoiser.from_gate(axes, network, tile).denoise_tile(tile, sample_normal(1))


def launch_diagonal_kernels(component_count, dim, student, spherical=False):
    """With enough rows for every precision. Tiles grow with `component_count` up to 128."""
    mixture = make_random_diagonal_mixture(component_count, dim, student, spherical)
    row_count = max(
        diagonal_variants.MIN_HALF_ROWS, diagonal_variants.MIN_PRODUCT_WORK // (component_count * dim)
    )
    x = torch.empty(row_count, dim)
    diagonal.compute_statistics(x, mixture.components, torch.ones(row_count) if student else None)


def launch_fitting_kernels(dim, student):
    mixture = make_random_mixture(2, dim, student)
    small_mixtures.compute_statistics(sample_normal(4, dim), mixture.components, None)
    factorisation.factorise(None, mixture.scatter)
    degrees_of_freedom.fit_family(None, StudentT(mixture.weights), mixture.weights, dim, True)


def launch_image_kernels(channel_count):
    images = sample_normal(1, channel_count, 32, 32)
    image_statistics.compute_image_flags(images)
    image_statistics.measure_contrast(images, sample_normal(1))
    image_statistics.compute_neighbour_range(images, range(32))


_launch_statistics = partial(launch_full_scatter_kernels, fused.compute_statistics)
# Each architecture compiles every kernel. sm_86 has the least shared memory, and gets the largest tiles.
# sm_80 has the same instructions, and gets small tiles, which compile faster. sm_90 gets the usual sizes.
LAUNCHES = {
    80: [
        partial(_launch_statistics, dim=16, student=False, screened=True),
        partial(launch_patch_scoring, size=10, student=False),
        partial(launch_patch_filtering, size=3, student=False),
        launch_small_gate,
        partial(launch_diagonal_kernels, component_count=32, dim=16, student=False, spherical=True),
        partial(launch_fitting_kernels, dim=5, student=False),
        partial(launch_image_kernels, channel_count=1),
    ],
    86: [
        partial(_launch_statistics, dim=128, student=False, screened=True),
        partial(_launch_statistics, dim=320, student=False),
        partial(launch_patch_scoring, size=17, student=True),
        partial(launch_patch_filtering, size=8, student=False),
        partial(launch_bundled_gate, "colour", coloured_noise=True),
        partial(launch_diagonal_kernels, component_count=128, dim=128, student=True),
        partial(launch_fitting_kernels, dim=32, student=True),
        partial(launch_image_kernels, channel_count=3),
    ],
    90: [
        partial(_launch_statistics, dim=63, student=True, screened=True),
        partial(launch_full_scatter_kernels, fused.compute_log_prob, dim=128, student=False),
        partial(launch_patch_scoring, size=8, student=True),
        partial(launch_patch_filtering, size=8, student=True),
        partial(launch_bundled_gate, "grey", coloured_noise=False),
        partial(launch_diagonal_kernels, component_count=128, dim=128, student=False),
        partial(launch_fitting_kernels, dim=16, student=True),
        partial(launch_image_kernels, channel_count=1),
    ],
}


def compile_kernels(architecture):
    driver = SimpleNamespace(
        get_current_device=lambda: architecture,
        get_current_stream=lambda device: 0,
        get_current_target=lambda: GPUTarget("cuda", architecture, 32),
    )
    triton.runtime.driver.set_active(driver)
    triton.JITFunction.run = compile_and_report
    for launch in LAUNCHES[architecture]:
        launch()


if __name__ == "__main__":
    compile_kernels(int(sys.argv[1]))
