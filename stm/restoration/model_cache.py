"""Caches a model's factorisations per device and dtype, until its parameters change."""

import copy
from collections.abc import Callable, Hashable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from functools import partial
from itertools import chain
from typing import Any
from weakref import WeakKeyDictionary

import torch
from torch import Tensor, nn

from stm import storage
from stm.numerics.change_detection import TensorSnapshot
from stm.numerics.linalg import (
    get_widest_float_dtype,
    is_grad_required,
    use_full_precision,
)
from stm.numerics.transforms import call_outside_transforms
from stm.priors.image_model import ImageModel
from stm.priors.patch_prior import PatchPrior


class _Snapshot:
    """A frozen copy of a model, and the results built from it."""

    def __init__(self, model: nn.Module) -> None:
        self.model = copy.deepcopy(model).requires_grad_(False)
        self.values = TensorSnapshot(_list_tensors(model), _list_tensors(self.model))
        self.device = _list_tensors(model)[0].device
        self.results: dict[Hashable, Any] = {}

    def is_current(self, model: nn.Module) -> bool:
        return self.values.matches(_list_tensors(model))

    def get_model_for_device(self, device: torch.device) -> nn.Module:
        """Return the model on `device`, or on the host if `device` lacks float64 for the factorisation."""
        target_device = device if get_widest_float_dtype(device) == torch.float64 else torch.device("cpu")
        return self.model if self.device == target_device else copy.deepcopy(self.model).to(target_device)


_cache: WeakKeyDictionary[nn.Module, _Snapshot] = WeakKeyDictionary()
_scope_cache: ContextVar[dict[Hashable, Any] | None] = ContextVar("scope_cache", default=None)


@contextmanager
def assume_models_unchanged() -> Iterator[None]:
    """Inside this block, validate each model's snapshot and build from a trainable model only once."""
    token = _scope_cache.set({})
    try:
        yield
    finally:
        _scope_cache.reset(token)


def get_or_build_cached[T](
    model: nn.Module, build: Callable[..., T], like: Tensor, trainable: bool = False, *options: Hashable
) -> T:
    """Return `build(model, like, *options)`, cached unless a `trainable` model requires gradients."""
    key = build, like.dtype, like.device, *options

    def build_in_full_precision(source: nn.Module, like: Tensor) -> T:
        with use_full_precision(like.device):
            return build(source, like, *options)

    if _is_trainable(model, trainable):
        return _compute_once_per_scope((model, key), partial(build_in_full_precision, model, like))
    snapshot = _get_snapshot(model)
    if key not in snapshot.results:
        snapshot.results[key] = _call_without_autograd(
            lambda unwrapped: build_in_full_precision(
                snapshot.get_model_for_device(unwrapped.device), unwrapped
            ),
            like,
        )
    return snapshot.results[key]


def build_from_density[T](prior: PatchPrior, build: Callable[..., T], like: Tensor, *options: Hashable) -> T:
    """Return `build(prior.model, like, prior.basis, *options)`, cached while only the tuning is trained."""
    if _is_trainable(prior, True):
        return get_or_build_cached(prior.model, build, like, True, prior.basis, *options)
    return build(prior.model, like, prior.basis, *options)


def is_fitted(model: ImageModel, trainable: bool) -> bool:
    """Return `model.model.is_fitted`, cached because reading it synchronises a GPU."""
    if _is_trainable(model, trainable):
        return model.model.is_fitted
    snapshot = _get_snapshot(model)
    if "is_fitted" not in snapshot.results:
        snapshot.results["is_fitted"] = model.model.is_fitted
    return snapshot.results["is_fitted"]


def _is_trainable(model: nn.Module, trainable: bool) -> bool:
    return trainable and torch.is_grad_enabled() and is_grad_required(*_list_tensors(model))


def _compute_once_per_scope[T](key: Hashable, function: Callable[[], T]) -> T:
    if (results := _scope_cache.get()) is None:
        return function()
    if key not in results:
        results[key] = function()
    return results[key]


def _get_snapshot(model: Any) -> _Snapshot:
    def refresh_snapshot() -> _Snapshot:
        snapshot = _cache.get(model)
        if snapshot is None or not (storage.is_shared_model(model) or snapshot.is_current(model)):
            snapshot = _cache[model] = _call_without_autograd(lambda: _Snapshot(model))
        return snapshot

    return _compute_once_per_scope(model, refresh_snapshot)


def _call_without_autograd[T](function: Callable[..., T], *tensors: Tensor) -> T:
    """Return `function(*tensors)` as ordinary tensors, valid in any later grad mode or transform."""

    def call_in_no_grad(*unwrapped: Tensor) -> T:
        with torch.inference_mode(False), torch.no_grad():
            return function(*unwrapped)

    return call_outside_transforms(call_in_no_grad, *tensors)


def _list_tensors(model: nn.Module) -> list[Tensor]:
    """Return the parameters and buffers, five times as fast as the methods of `nn.Module`."""
    tensors = [t for t in chain(model._parameters.values(), model._buffers.values()) if t is not None]
    for child in model._modules.values():
        if child is not None:
            tensors += _list_tensors(child)
    return tensors
