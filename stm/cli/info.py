"""`stm info`."""

import warnings
from collections.abc import Iterator
from importlib import import_module
from typing import Annotated, Any

from typer import Argument

import stm
from stm.cli.terminal import format_shape, print_table

TableRows = Iterator[tuple[str, str]]


def info(
    model: Annotated[
        str | None, Argument(metavar="MODEL", help="A model file, or a bundled model's name.")
    ] = None,
) -> None:
    """Describe a model, or else this installation."""
    print_table(list(_describe_installation() if model is None else _describe_model(stm.load(model))))


def _describe_installation() -> TableRows:
    import torch

    from stm.storage import BUNDLED_NAMES

    gpus = [f"cuda:{i} ({torch.cuda.get_device_name(i)})" for i in range(torch.cuda.device_count())]
    yield "stm", stm.__version__
    yield "torch", torch.__version__
    yield "devices", ", ".join([f"cpu (threads: {torch.get_num_threads()})", *gpus])
    for device in (torch.device("cuda", i) for i in range(len(gpus))) if gpus else [torch.device("cpu")]:
        yield f"kernels on {device}", _describe_kernels(device)
    yield "bundled models", ", ".join(BUNDLED_NAMES)


def _describe_kernels(device: Any) -> str:
    """Name the back end on `device`, after running the main operations to check their kernels."""
    import torch

    from stm.kernels import dispatch

    if reason := dispatch.find_torch_reason(device):
        return f"torch ({reason})"
    with warnings.catch_warnings(action="ignore", category=RuntimeWarning):  # the result lists them
        for structure in ("full", "diag"):
            model = stm.StudentTMixture(2, 3, structure=structure, device=device)
            model.mixture().compute_statistics(torch.randn(50, 3, device=device))
        stm.denoise(torch.randn(1, 1, 8, 8, device=device), 0.5)
    fallbacks = (
        f"torch for {name}, because {cause}" for name, cause in dispatch.get_fallbacks(device).items()
    )
    return "; ".join([f"Triton {import_module('triton').__version__}", *fallbacks])


def _describe_model(model: Any) -> TableRows:
    from stm.priors.image_model import ImageModel

    yield "kind", model.kind
    if isinstance(model, ImageModel):
        yield from model.get_summary().items()
        yield "patch", format_shape([model.size] * model.ndim)
        yield "tuned", "no" if model.tuning is None else "yes"
        if model.tuning is not None:
            yield "tuned parameters", f"{sum(p.numel() for p in model.tuning.parameters()):,}"
        model = model.model
        yield "density", model.kind
    for name, value in model.config().items():
        yield name.removeprefix("n_").replace("_", " "), str(value)
    if isinstance(model, stm.StudentTMixture):
        nu = model.nu.detach()
        yield "nu", f"{nu.min():.3g} to {nu.max():.3g}, median {nu.median():.3g}"
    yield "parameters", f"{model.n_parameters:,}"
    yield "precision", str(model.dtype).removeprefix("torch.")
