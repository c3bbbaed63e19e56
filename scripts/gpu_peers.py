"""Other libraries' jobs in benchmark_gpu.py. Each peer is imported only by the job that needs it."""

import logging
from functools import cache, partial
from importlib import import_module
from unittest.mock import patch

import torch
from gpu_data import (
    SIGMA,
    Problem,
    compute_exact_log_prob,
    load_images,
    load_rows,
    make_mixture,
    measure_log_prob_error,
)
from gpu_workers import JobTimeout, Measurement, get_device, time_call

# Each peer's name, and the module that shows it to be installed.
MODULES = {
    "Flash-GMM": "flash_gmm_sklearn",
    "GMMXX": "gmmxx",
    "torchgmm": "torchgmm",
    "tgmm": "tgmm",
    "FFDNet": "deepinv",
}
FLASH_E_STEPS = {
    "spherical": ("flash_gmm_h100", "flash_gmm_estep"),
    "diag": ("flash_gmm_diag_h100", "flash_gmm_estep_diag"),
    "full": ("flash_gmm_full_h100", "flash_gmm_estep_full"),
}
FLASH_CONFIG_COUNTS = {"spherical": 30, "diag": 15}  # the longest list of autotuning configurations
WARM_UP_ROWS = 2048  # a multiple of 16 like the real counts, since Triton specialises on that
FFDNET_SHAPES = {1: (15, 64), 3: (12, 96)}  # the published depth and width, by channel count


@cache
def find_flash_autotuners(structure: str) -> list[tuple[object, list]]:
    """Return each autotuned kernel with all its configurations. Its benchmarks are shortened to 10 ms."""
    from triton.runtime import Autotuner
    from triton.testing import do_bench

    module = import_module(FLASH_E_STEPS[structure][0])
    kernels = [value for value in vars(module).values() if isinstance(value, Autotuner)]
    for kernel in kernels:
        kernel.do_bench = partial(do_bench, warmup=1, rep=10)
    return [(kernel, list(kernel.configs)) for kernel in kernels]


@cache
def prepare_flash_e_step(problem: Problem):
    module, name = FLASH_E_STEPS[problem.structure]
    mixture = make_mixture(problem)
    if problem.structure == "full":
        scale = torch.linalg.cholesky(torch.linalg.inv(mixture.scatter))
    else:
        scale = mixture.structure.variances().log()
        scale = scale[:, 0] if problem.structure == "spherical" else scale
    parameters = (t.float().contiguous() for t in (mixture.means, scale, mixture.log_weights))
    return partial(getattr(import_module(module), name), load_rows(problem)[0], *parameters)


def compile_flash_config(problem: Problem, index: int) -> Measurement:
    """Put each kernel's configuration `index` in Triton's disk cache, without launching it."""

    def compile_kernel(kernel, configs, *arguments, **options):
        for config in configs[index : index + 1]:
            kernel.fn.run(*arguments, **options | config.all_kwargs() | {"warmup": True})

    for kernel, configs in find_flash_autotuners(problem.structure):
        kernel.run = partial(compile_kernel, kernel, configs)
    prepare_flash_e_step(problem._replace(row_count=WARM_UP_ROWS))()
    return Measurement()


def restrict_flash_configs(structure: str, indices: list[int]) -> Measurement:
    for kernel, configs in find_flash_autotuners(structure):
        kernel.configs = [config for index, config in enumerate(configs) if index in indices] or configs[:1]
    return Measurement()


def time_flash_e_step(problem: Problem) -> Measurement:
    run_e_step = prepare_flash_e_step(problem)
    counts = [
        (len(kernel.configs), len(configs)) for kernel, configs in find_flash_autotuners(problem.structure)
    ]
    note = ", ".join(f"{used}/{total}" for used, total in counts if used < total)
    run_e_step()  # autotunes
    seconds, (log_prob, *_) = time_call(run_e_step)
    return Measurement(seconds, measure_log_prob_error(problem, log_prob), note and f"{note} configs tuned")


def fit_flash_gmm(x: torch.Tensor, count: int, structure: str, **options):
    """One tile size, since autotuning would repeat for each shape, and no final n × K × d prediction."""
    from flash_gmm_sklearn import FlashGaussianMixture

    for kernel, configs in find_flash_autotuners(structure):
        kernel.configs = [next(c for c in configs if c.kwargs == {"BLOCK_N": 128, "BLOCK_K": 64})]
    model = FlashGaussianMixture(count, covariance_type=structure, random_state=0, **options)
    with patch.object(model, "predict", lambda _: None):
        model.fit(x)
    return model.weights_, model.means_, model.covariances_


def fit_gmmxx(x: torch.Tensor, count: int, structure: str, **options):
    from gmmxx import GMMXX

    options |= {"random_state": 0, "device": x.device, "compute_labels_on_fit": False}
    model = GMMXX(n_components=count, covariance_type=structure, **options)
    model.fit(x)
    return model.weights_, model.means_, model.covariances_


def fit_torchgmm(x: torch.Tensor, count: int, structure: str, **options):
    from torchgmm.bayes import GaussianMixture

    logging.disable(logging.WARNING)
    torch.manual_seed(0)
    options = {"max_epochs": options["max_iter"]} if options else {}
    options |= {"accelerator": x.device.type, "devices": 1, "enable_progress_bar": False}
    model = GaussianMixture(count, covariance_type=structure, trainer_params=options).fit(x).model_
    return model.component_probs, model.means, model.covariances


def fit_tgmm(x: torch.Tensor, count: int, structure: str, **options):
    from tgmm import GaussianMixture

    model = GaussianMixture(count, covariance_type=structure, device=x.device.type, random_state=0, **options)
    model.fit(x)
    return model.weights_, model.means_, model.covariances_


# A name is a key of MODULES, and may be followed by a comma and a variant.
FITS = {
    "Flash-GMM": fit_flash_gmm,
    "Flash-GMM, random start": partial(fit_flash_gmm, init_params="random_from_data"),
    "GMMXX": fit_gmmxx,
    "torchgmm": fit_torchgmm,
    "tgmm": fit_tgmm,
}


def time_fit(name: str, problem: Problem, timeout: float) -> Measurement:
    """A fit that exceeds `timeout` has that as a lower bound on its time."""
    x, held_out = load_rows(problem)
    fit_model = partial(FITS[name], x, problem.component_count, problem.structure)
    try:
        seconds, parameters = time_call(fit_model, timeout)
    except JobTimeout:
        return Measurement(timeout, status="timeout")
    return Measurement(seconds, float(compute_exact_log_prob(held_out, *parameters).mean()))


def warm_up_fit(name: str, problem: Problem) -> Measurement:
    """Two iterations. Peers with Triton kernels get all rows, on whose count they may specialise."""
    x = load_rows(problem)[0]
    rows = x if name in ("Flash-GMM, random start", "GMMXX") else x[:WARM_UP_ROWS]
    FITS[name](rows, problem.component_count, problem.structure, max_iter=2)
    return Measurement()


@torch.no_grad()
def time_ffdnet(shape: tuple[int, int, int], dtype: torch.dtype) -> Measurement:
    """deepinv's FFDNet in channels_last. Its weights are random, which does not affect its time."""
    from deepinv.models import FFDNet

    options = {"device": get_device(), "dtype": dtype, "memory_format": torch.channels_last}
    network = FFDNet(*FFDNET_SHAPES[shape[1]], shape[1], pretrained=None).eval().to(**options)
    noisy = load_images(*shape)[1].to(**options)
    return Measurement(time_call(lambda: network(noisy, SIGMA))[0])
