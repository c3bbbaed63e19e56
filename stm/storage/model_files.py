"""Model files, and the models that come with the package."""

import reprlib
from importlib.resources import as_file, files
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from stm.files import AnyPath
from stm.mixtures.density import DENSITIES, Density
from stm.mixtures.modules import MixtureModel
from stm.mixtures.stream_buffers import StreamingDensity
from stm.numerics.private_generator import PrivateGenerator
from stm.numerics.transforms import call_outside_transforms
from stm.priors import classic  # noqa: F401  (registers its models in DENSITIES)
from stm.priors.image_model import ImageModel
from stm.priors.joint_model import JointModel
from stm.priors.patch_prior import PatchPrior
from stm.storage import archive
from stm.storage.migrations import read_migrated
from stm.storage.size_bounds import count_required_elements

Model = Density | ImageModel

BUNDLED_NAMES = ("grey", "colour", "bicubic-x2", "bicubic-x3", "bicubic-x4")
_IMAGE_MODELS: dict[str, type[ImageModel]] = {cls.kind: cls for cls in (PatchPrior, JointModel)}
_DTYPES = {str(dtype): dtype for dtype in (torch.float16, torch.bfloat16, torch.float32, torch.float64)}
_shared_models: dict[str, Model] = {}


def save(model: Model, path: AnyPath) -> None:
    """Write a model to a safetensors file, without loss.

    Args:
        model: A mixture or another density, a `PatchPrior` or a `JointModel`, with any tuning that it has.
        path: The file to write. An existing file is replaced atomically.
    """
    if not isinstance(model, Model):
        raise TypeError(f"model must be a density, a PatchPrior or a JointModel, got {type(model).__name__}")
    state = model.state_dict()
    _check_finite(state)
    content = {**_describe_model(model), "dtype": str(next(model.parameters()).dtype)}
    archive.write(
        path, archive.MODEL_FORMAT, {**content, "state": {name: _pack_tensor(t) for name, t in state.items()}}
    )


def load(path: AnyPath, device: torch.device | str = "cpu") -> Any:
    """Read a model that `stm.save` wrote, in this or any earlier release. No code from the file is run.

    Args:
        path: A model file. Or the name of a bundled model, such as "grey", if no file has that name.
        device: The device of the returned model.

    Raises:
        ValueError: The file is missing, truncated, foreign or from a newer release.

    >>> load("bicubic-x2").scale
    2
    """
    if str(path) in BUNDLED_NAMES and not Path(path).is_file():
        return bundled(str(path)).to(device)
    content = read_migrated(path, archive.MODEL_FORMAT)
    try:
        stored = content["state"]
        stored_count = sum(t.numel() for t in stored.values())
        if count_required_elements(content) > stored_count:
            raise ValueError(f"the sizes in its header exceed the {stored_count} stored tensor elements")
        with PrivateGenerator():
            model = _build_model(content).to(_DTYPES[content["dtype"]])
        for name, module in model.named_modules():
            if isinstance(module, StreamingDensity):
                module.allocate_stream_buffers(stored, name and f"{name}.")
        initial_state = model.state_dict()
        if unknown_keys := stored.keys() - initial_state.keys():
            raise ValueError(f"unknown tensors {sorted(unknown_keys)}")
        state = {name: _unpack_tensor(tensor, initial_state[name]) for name, tensor in stored.items()}
        _check_finite(state)
        model.load_state_dict(state)
    except (LookupError, TypeError, ValueError, RuntimeError, AttributeError, OverflowError) as error:
        reason = " ".join(f"{type(error).__name__}: {error}".split())
        raise ValueError(f"{path} is a damaged model file ({reason})") from error
    return model.to(device)


def bundled(name: str) -> Any:
    """Load a new copy of a model that comes with the package, on the CPU.

    All were trained on BSDS500, which is offered for non-commercial research and education.

    Args:
        name: "grey" or "colour" for a `PatchPrior`; "bicubic-x2", "bicubic-x3" or "bicubic-x4" for a
            `JointModel`.

    >>> bundled("grey").size
    8
    """
    if name not in BUNDLED_NAMES:
        raise ValueError(f"name must be one of the bundled models {BUNDLED_NAMES}, got {name!r}")
    with as_file(files("stm") / "assets" / f"{name}.safetensors") as path:
        return load(path)


@torch.inference_mode(False)
def get_shared_model(name: str) -> Any:
    """Return the cached, frozen instance of a bundled model, which restoration uses by default."""
    if name not in _shared_models:
        _shared_models[name] = call_outside_transforms(lambda: bundled(name).requires_grad_(False))
    return _shared_models[name]


def is_shared_model(model: Model) -> bool:
    """Whether `model` came from `get_shared_model`, and therefore never changes."""
    return model in _shared_models.values()


def _describe_model(model: Model) -> dict[str, Any]:
    description: dict[str, Any] = {"kind": model.kind, "config": model.config()}
    if isinstance(model, Density):
        optional = {name: getattr(model, name, None) for name in ("column_names", "expects_missing_values")}
        return description | {name: value for name, value in optional.items() if value}
    return description | model.build_description(_describe_model)


def _build_model(description: dict[str, Any]) -> nn.Module:
    if (kind := description["kind"]) not in DENSITIES:
        return _IMAGE_MODELS[kind].from_description(description, _build_model)
    density = DENSITIES[kind](**description["config"])
    if (names := description.get("column_names")) is not None:
        if not isinstance(names, list) or list(map(type, names)) != [str] * density.dim:
            raise ValueError(f"column_names must be {density.dim} strings, got {reprlib.repr(names)}")
        density.column_names = tuple(names)
    if isinstance(density, MixtureModel) and description.get("expects_missing_values"):
        density.expects_missing_values = True
    return density


def _check_finite(state: dict[str, Tensor]) -> None:
    for name, tensor in state.items():
        if not tensor.isfinite().all():
            raise ValueError(f"the model's {name} contains NaN or infinity")


def _pack_tensor(tensor: Tensor) -> Tensor:
    """Pack upper triangular matrices and cast to float16, each only if it is lossless."""
    if tensor.ndim == 3 and tensor.shape[1] == tensor.shape[2] and not tensor.tril(-1).any():
        tensor = tensor[:, *torch.triu_indices(*tensor.shape[1:])]
    return (
        tensor.half()
        if tensor.is_floating_point() and torch.equal(tensor.half().to(tensor), tensor)
        else tensor
    )


def _unpack_tensor(stored: Tensor, like: Tensor) -> Tensor:
    """Invert `_pack_tensor`, to the shape and dtype of `like`."""
    if (stored.ndim, like.ndim) != (2, 3):
        return stored.to(like.dtype)
    rows, columns = torch.triu_indices(*like.shape[1:])
    if stored.shape != (len(like), len(rows)):
        raise ValueError(
            f"expected a packed tensor of shape {(len(like), len(rows))}, got {tuple(stored.shape)}"
        )
    return (
        torch.zeros_like(like)
        .flatten(1)
        .index_copy_(1, rows * like.shape[2] + columns, stored.to(like))
        .view_as(like)
    )
