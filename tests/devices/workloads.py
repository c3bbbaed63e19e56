"""Workloads whose operators and synchronisations are counted, on either back end of `stm.kernels`."""

import copy
import math
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import NamedTuple
from unittest.mock import patch

import torch
from torch.utils._python_dispatch import _disable_current_modes as disable_counting

import stm
from stm import kernels
from stm.fitting.algorithms.em import EM
from stm.fitting.loop.loop import FitLoop
from stm.kernels import e_step, graphs, image_statistics
from stm.optim import estimators
from stm.restoration import tiling
from stm.restoration.denoisers import gated
from tests.devices.counting import OperatorCounter
from tests.helpers import add_noise, load_photo

_DISTINCT_ROWS = 4096
# Large data gets no shrinkage. The floor stops components from collapsing onto the few distinct rows.
_FIT_OPTIONS = {"shrinkage": 0, "floor": 0.1}
_IMAGE_STATISTICS = {
    "compute_image_flags": image_statistics._compute_flags,
    "measure_contrast": image_statistics._compute_contrast,
    "compute_neighbour_range": image_statistics._compute_neighbour_range,
}
_PER_ROW_OPERATIONS = e_step.compute_log_prob, e_step.predict_labels, e_step.compute_log_joint


class ProblemSize(NamedTuple):
    row_count: int = 5000
    dim: int = 5
    component_count: int = 8
    image_side: int = 48


@contextmanager
def _count_operators(device, backend):
    with ExitStack() as stack:
        stack.enter_context(patch.object(kernels.dispatch, "_chosen", backend))
        if device.type != "cuda":
            stack.enter_context(_use_cuda_tile_size(device))
        counter = OperatorCounter()
        if backend == "triton":
            for change in _list_triton_patches(device, counter):
                stack.enter_context(patch.object(*change))
        yield stack.enter_context(counter)


def _use_cuda_tile_size(device):
    return patch.dict(tiling.TILE_ELEMENT_COUNTS, {device.type: tiling.TILE_ELEMENT_COUNTS["cuda"]})


def _list_triton_patches(device, counter):
    """Arguments of `patch.object` that count a kernel launch as one operator, and a graph as its replay."""
    import triton
    from triton.runtime.interpreter import InterpretedFunction

    from stm.kernels import fused
    from stm.kernels.fused import image_statistics as fused_statistics
    from stm.kernels.fused import small_mixtures

    run_kernel = triton.JITFunction.run

    def launch_kernel(kernel, *args, **options):
        counter.record_launch("triton")
        return run_kernel(kernel, *args, **options) if device.type == "cuda" else None

    def replay_graph(function, *tensors):
        if not kernels.is_fused(tensors[0]):
            return function(*tensors)
        with counter.count_as_replay(len(tensors)):
            return function(*tensors)

    changes = [(triton.JITFunction, "run", launch_kernel)]
    changes += [(module, "run_with_cuda_graph", replay_graph) for module in (graphs, gated)]
    if device.type == "cuda":
        return changes
    changes += [
        (kernels.dispatch, "_find_missing_requirement", lambda d: None if d == device else "another device"),
        (InterpretedFunction, "run", launch_kernel),
    ]
    references = [(fused, f.__name__, partial(_repeat_sample_results, f)) for f in _PER_ROW_OPERATIONS]
    references += [(module, "compute_statistics", _estimate_statistics) for module in (fused, small_mixtures)]
    references += [(fused_statistics, *item) for item in _IMAGE_STATISTICS.items()]
    return changes + [
        (module, name, partial(_launch_and_compute, getattr(module, name), reference))
        for module, name, reference in references
    ]


def _launch_and_compute(launcher, reference, *arguments):
    """No kernel runs on a simulated device. The launches are counted, and `reference` gives the values."""
    launcher(*arguments)
    with disable_counting():
        return reference(*arguments)


def _repeat_sample_results(function, x, components):
    sample = x[:_DISTINCT_ROWS]
    return function(sample, components)[torch.arange(len(x), device=x.device) % len(sample)]


def _estimate_statistics(x, components, weights=None):
    sample = x[:_DISTINCT_ROWS]
    weights = None if weights is None else weights[: len(sample)]
    return e_step.compute_statistics(sample, components, weights, []) * (len(x) / len(sample))


def _make_rows(device, size):
    generator = torch.Generator().manual_seed(0)
    distinct = torch.randn(min(size.row_count, _DISTINCT_ROWS), size.dim, generator=generator)
    distinct *= torch.rand(len(distinct), 1, generator=generator) + 0.2
    return distinct.repeat(-(-size.row_count // len(distinct)), 1)[: size.row_count].to(device)


def _count_fit_step(method, short_step_count, long_step_count, device, size, backend):
    """Counts for one step, from the difference of a long and a short fit, in which setup costs cancel."""
    x, start = _make_rows(device, size), stm.StudentTMixture(size.component_count, size.dim)
    stm.initialise(start, x[:_DISTINCT_ROWS].cpu(), starts=1, **_FIT_OPTIONS)

    def count_fit(step_count):
        # SARAH computes its second gradient in every step, which is its most expensive case.
        worst_case = patch.object(estimators, "_MAX_USEFUL_DRIFT", math.inf)
        model = copy.deepcopy(start).to(device)
        # What follows the last step varies with the data, and would not cancel.
        with (
            worst_case,
            patch.object(FitLoop, "_compute_final_objective"),
            patch.object(EM, "write_parameters"),
            _count_operators(device, backend) as counter,
        ):
            stm.fit(model, x, method, max_iter=step_count, tol=0, **_FIT_OPTIONS)
        return counter

    count_fit(1)  # fills the caches
    return count_fit(long_step_count).subtract(
        count_fit(short_step_count), long_step_count - short_step_count
    )


def _count_initialisation(device, size, backend):
    x, model = _make_rows(device, size), stm.StudentTMixture(size.component_count, size.dim).to(device)
    with _count_operators(device, backend) as counter:
        stm.initialise(model, x)
    return counter


def _count_restoration(task, device, size, backend):
    """Counts for the second call of `task(y)`, when the caches are full."""
    y = add_noise(load_photo(size.image_side, top=0, left=0), 0.1).to(device)
    task(y)
    with _count_operators(device, backend) as counter:
        task(y)
    return counter


def _inpaint(y):
    return stm.inpaint(y, torch.arange(y.numel(), device=y.device).view_as(y) % 7 < 4, 0.1)


# Each takes (device, size, backend), and returns an OperatorCounter.
WORKLOADS = {
    "EM iteration": partial(_count_fit_step, "em", 2, 4),
    "iSPRING step": partial(_count_fit_step, "ispring", 3, 5),  # between two convergence checks
    "Initialisation": _count_initialisation,
    "Denoising": partial(_count_restoration, partial(stm.denoise, sigma=0.1)),
    "Blind denoising": partial(_count_restoration, stm.denoise),
    "Deblurring": partial(_count_restoration, partial(stm.deblur, kernel=torch.ones(5, 5), sigma=0.1)),
    "Inpainting": partial(_count_restoration, _inpaint),
    "Upscaling": partial(_count_restoration, partial(stm.upscale, scale=2, sigma=0.0)),
}
