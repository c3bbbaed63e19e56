"""Evaluate functions of a model's parameters, factorising the scatter once for each optimizer iterate."""

from collections import deque
from collections.abc import Callable, Hashable, Sequence
from dataclasses import dataclass
from itertools import chain
from typing import Any

import torch
from torch import Tensor

from stm import kernels
from stm.kernels import graphs
from stm.mixtures.mixture import Mixture
from stm.mixtures.protocols import MixtureModule, get_trainable_parameters
from stm.numerics.linalg import use_full_precision

_CACHE_SIZE = 2  # SARAH evaluates the current iterate and the previous one

TensorFunction = Callable[..., Sequence[Tensor]]


class ParameterSnapshot:
    """A model's current `mixture`, detached, and the autograd graph from its trainable parameters to it."""

    def __init__(self, model: MixtureModule) -> None:
        self._leaves = {
            name: p.detach().requires_grad_() for name, p in get_trainable_parameters(model).items()
        }
        with torch.enable_grad():
            self._differentiable_mixture = model.mixture(self._leaves)
        self.mixture = self._differentiable_mixture.detach()

    def backpropagate(self, gradients: Sequence[Tensor]) -> list[Tensor]:
        """Map the log-likelihood's `gradients` in `mixture.tensors()` to the loss's in the raw parameters."""
        pairs = zip(self._differentiable_mixture.tensors(), gradients, strict=True)
        outputs, grad_outputs = zip(
            *[(t, -gradient) for t, gradient in pairs if t.requires_grad], strict=True
        )
        with torch.autograd.set_multithreading_enabled(False):  # a CUDA graph is captured in one thread
            return list(torch.autograd.grad(outputs, list(self._leaves.values()), grad_outputs))


class FactorisationCache:
    """Runs functions of a model's parameters, each as one CUDA graph if `uses_cuda_graphs`.

    A function given to `run` or `run_with_snapshot` must not synchronise with the host, and may read only
    the model's tensors and its arguments. Its hashable `settings` are part of the graph's key.

    Attributes:
        current_key: Identifies the current parameter values by object identity. None disables caching.
    """

    def __init__(self, model: MixtureModule) -> None:
        self.model = model
        self.current_key: Tensor | None = None
        self._entries: deque[tuple[Tensor, Mixture]] = deque(maxlen=_CACHE_SIZE)
        self._output_shapes: dict[Hashable, list[torch.Size]] = {}

    @property
    def uses_cuda_graphs(self) -> bool:
        model = self.model
        is_dense = not (model.batch_shape or model.structure_type.compact)
        return is_dense and kernels.is_fused(model.logits)

    def run_eagerly(self, function: TensorFunction, *arguments: Any) -> Sequence[Tensor]:
        """Return `function(snapshot, *arguments)`, which may synchronise and read any tensor."""
        snapshot = ParameterSnapshot(self.model)
        snapshot.mixture = self._get_or_build_mixture(lambda: snapshot.mixture)
        with use_full_precision(self.model.device):
            return function(snapshot, *arguments)

    def run(
        self, function: TensorFunction, *tensors: Tensor, settings: tuple[Hashable, ...] = ()
    ) -> Sequence[Tensor]:
        """Return `function(*settings, *tensors)`."""
        with use_full_precision(self.model.device):
            if not self.uses_cuda_graphs:
                return function(*settings, *tensors)
            model_tensors = chain(self.model.parameters(), self.model.buffers())
            storage_key = tuple((id(t), t.data_ptr(), t.requires_grad) for t in model_tensors)
            call = _GraphCall(self, function, settings, storage_key)
            flat_output = graphs.run_with_cuda_graph(call, self.model.logits.detach(), *tensors)
        shapes = self._output_shapes[call]
        outputs = flat_output.split([shape.numel() for shape in shapes])
        return [output.view(shape) for output, shape in zip(outputs, shapes, strict=True)]

    def run_with_snapshot(
        self, function: TensorFunction, *tensors: Tensor, settings: tuple[Hashable, ...] = ()
    ) -> Sequence[Tensor]:
        """Return `function(snapshot, *settings, *tensors)`, with cached Cholesky factors in the snapshot."""
        if not self.uses_cuda_graphs:
            return self.run_eagerly(function, *settings, *tensors)
        structure = self._get_or_build_mixture(self.model.mixture).structure
        factors = structure.factors, structure.whiteners
        return self.run(self._call_with_factors, *factors, *tensors, settings=(function, settings))

    def _call_with_factors(
        self,
        function: TensorFunction,
        settings: tuple[Hashable, ...],
        factors: Tensor,
        whiteners: Tensor,
        *tensors: Tensor,
    ) -> Sequence[Tensor]:
        snapshot = ParameterSnapshot(self.model)
        vars(snapshot.mixture.structure).update(factors=factors, whiteners=whiteners)  # cached properties
        return function(snapshot, *settings, *tensors)

    @torch.no_grad()
    def _get_or_build_mixture(self, build: Callable[[], Mixture]) -> Mixture:
        for key, mixture in self._entries:
            if key is self.current_key:
                return mixture
        mixture = build()
        if self.current_key is not None:
            self._entries.append((self.current_key, mixture))
        return mixture

    def __getstate__(self) -> dict[str, Any]:
        """Pickle an empty cache."""
        return vars(FactorisationCache(self.model))


@dataclass(frozen=True)
class _GraphCall:
    """The key of a CUDA graph, and its function with the outputs concatenated into one tensor."""

    cache: FactorisationCache
    function: TensorFunction
    settings: tuple[Hashable, ...]
    storage_key: Hashable  # a graph is valid only for the addresses at which it was captured

    def __call__(self, like: Tensor, *tensors: Tensor) -> Tensor:
        outputs = self.function(*self.settings, *tensors)
        self.cache._output_shapes[self] = [output.shape for output in outputs]
        return torch.cat([output.flatten().to(like.dtype) for output in outputs])
