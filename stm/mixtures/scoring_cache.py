"""Scores rows with a model's factorisation, which is kept until its parameters change."""

from collections.abc import Callable
from typing import Any, NamedTuple
from weakref import WeakKeyDictionary

import torch
from torch import Tensor

from stm.mixtures.mixture import FEW_ROWS, Mixture, needs_native_autograd
from stm.mixtures.parameterised import ParameterisedMixture
from stm.numerics.change_detection import TensorSnapshot
from stm.numerics.families import RawParameters
from stm.numerics.linalg import is_grad_required
from stm.numerics.tracing import call_outside_tracing, copy_with_real_tensors, is_exporting_eagerly

type Score = Callable[[Mixture, Tensor], Tensor]


class _Entry(NamedTuple):
    snapshot: TensorSnapshot
    is_inference: bool  # tensors made in inference mode cannot be saved for a backward pass
    raw: RawParameters  # copies
    mixture: Mixture  # detached; its lazy properties hold the factorisation


_entries: WeakKeyDictionary[ParameterisedMixture, _Entry] = WeakKeyDictionary()


def get_cached_mixture(model: ParameterisedMixture) -> Mixture:
    """Return `model.mixture()`. Without gradients, it keeps its factorisation between calls."""
    raw = _get_raw_tensors(model)
    if is_grad_required(*raw.values()) or not _is_cacheable(*raw.values()):
        return model.mixture()
    entry = _find_entry(model, raw)
    return entry.mixture if entry else _build_and_store_mixture(model, raw)


def score_with_cache(model: ParameterisedMixture, score: Score, rows: Tensor) -> Tensor:
    """Return `score(model.mixture(), rows)`, with the same gradients."""
    if is_exporting_eagerly() and torch.onnx.is_in_onnx_export():
        return score(call_outside_tracing(lambda: _factorise_constants(model)), rows)
    raw = _get_raw_tensors(model)
    if not _is_cacheable(*raw.values(), rows):
        return score(model.mixture(), rows)
    if (entry := _find_entry(model, raw)) is None:
        return score(_build_and_store_mixture(model, raw), rows)
    if not is_grad_required(*raw.values()):
        return score(entry.mixture, rows)
    # With more rows, scoring them twice would cost more than building the scatter matrices. Activation
    # checkpointing, which installs hooks, needs the same saved tensors as in a call that missed the cache.
    if rows.shape[-2] > max(model.dim, FEW_ROWS) or _get_saved_tensor_hooks(True):
        return score(model.mixture().share_factorisation(entry.mixture), rows)
    return _DeferredGraph.apply(model, entry, score, rows, *raw.values())


def _factorise_constants(model: ParameterisedMixture) -> Mixture:
    """Return the mixture of a model that is being exported to ONNX, which has no Cholesky factorisation."""
    mixture = copy_with_real_tensors(model).mixture()
    mixture.components.scatter.distances(mixture.means[..., None])  # computes the lazy properties
    return mixture


def _get_raw_tensors(model: ParameterisedMixture) -> RawParameters:
    """Return the tensors that the density depends on."""
    return {
        name: getattr(model, name) for names in (["floor", "means"], *model.parts.values()) for name in names
    }


def _is_cacheable(*tensors: Tensor) -> bool:
    """On a GPU, detecting a change would synchronise and prevent the capture of a graph."""
    return tensors[0].is_cpu and not needs_native_autograd(*tensors)


def _find_entry(model: ParameterisedMixture, raw: RawParameters) -> _Entry | None:
    entry = _entries.get(model)
    if entry is None or entry.is_inference != torch.is_inference_mode_enabled():
        return None
    return entry if entry.snapshot.matches(list(raw.values())) else None


def _build_and_store_mixture(model: ParameterisedMixture, raw: RawParameters) -> Mixture:
    mixture, copies = model.mixture(raw), {name: t.detach().clone() for name, t in raw.items()}
    snapshot = TensorSnapshot(list(raw.values()), list(copies.values()))
    _entries[model] = _Entry(snapshot, torch.is_inference_mode_enabled(), copies, mixture.constant)
    return mixture


class _DeferredGraph(torch.autograd.Function):
    """Scores rows with a cached mixture, and builds the autograd graph only if a backward pass needs it."""

    @staticmethod
    def forward(
        ctx: Any, model: ParameterisedMixture, entry: _Entry, score: Score, rows: Tensor, *raw: Tensor
    ) -> Tensor:
        ctx.save_for_backward(rows)
        ctx.arguments = model, entry, score, raw
        return score(entry.mixture, rows)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        (model, entry, score, raw), create_graph = ctx.arguments, torch.is_grad_enabled()
        with torch.enable_grad():
            rows = ctx.saved_tensors[0].view_as(ctx.saved_tensors[0])
            # The values are those of the forward pass, even if an optimizer has stepped since.
            values = [copy + (t - t.detach()) for copy, t in zip(entry.raw.values(), raw, strict=True)]
            mixture = model.mixture(dict(zip(entry.raw, values, strict=True)))
            scores = score(mixture.share_factorisation(entry.mixture), rows)
        inputs = [t for t in (rows, *values) if t.requires_grad]
        gradients = iter(torch.autograd.grad(scores, inputs, grad, create_graph=create_graph))
        return None, None, None, *(next(gradients) if t.requires_grad else None for t in (rows, *values))


_get_saved_tensor_hooks = torch._C._autograd._top_saved_tensors_default_hooks
