"""Scoring and statistics in plain torch, in chunks, on any device."""

from collections.abc import Callable
from functools import reduce
from itertools import chain, count
from operator import add

import torch
import torch.nn.functional as F
from torch import Tensor

from stm.kernels import sparse
from stm.kernels.labelled import compute_blocked_moments
from stm.kernels.mahalanobis import (
    DirectDistanceKernel,
    WhitenedDistanceKernel,
    select_distance_kernel,
    select_structured_kernel,
)
from stm.kernels.operands import ActiveSet, Components, DistanceKernel, Statistics
from stm.numerics.families import Family
from stm.numerics.linalg import argsort_labels, get_chunk_size, is_traced, may_contain_true, to_widest_float

_MIN_RESPONSIBILITY = 1e-20  # smaller ones become 0, since products with subnormal numbers are slow


def _normalise_scores(scores: Tensor) -> tuple[Tensor, Tensor]:
    """Softmax and log-sum-exp from one exponential, in place."""
    peak = scores.amax(-1, keepdim=True).clamp_(min=torch.finfo(scores.dtype).min)
    responsibilities = scores.sub_(peak).clamp_(min=sparse.MIN_LOG_RESPONSIBILITY).exp_()
    total = F.threshold(responsibilities, _MIN_RESPONSIBILITY, 0.0, inplace=True).sum(-1, keepdim=True)
    return responsibilities.div_(total), total.log_().add_(peak).squeeze(-1)


def _broadcast_over_rows(components: Components, x: Tensor) -> tuple[Family, Tensor]:
    """The family and the bias in the dtype of x, shaped to broadcast against δ (..., n, K)."""
    return components.family.map(lambda t: t.unsqueeze(-2).to(x)), components.bias.unsqueeze(-2).to(x)


def _reduce_scores(x: Tensor, components: Components, reduce_chunk: Callable[[Tensor], Tensor]) -> Tensor:
    """Concatenate `reduce_chunk(scores)` (..., n, m) over chunks of the scores log π_k f_k(x)."""
    kernel = select_distance_kernel(components, x)
    family, bias = _broadcast_over_rows(components, x)
    row_count, dim = x.shape[-2:]
    chunk_size = get_chunk_size(2 * max(bias.numel(), dim), x.device)
    parts = (
        reduce_chunk(family.log_kernel(kernel.compute_distances(chunk), dim).add_(bias))
        for chunk in x.split(chunk_size, -2)
    )
    first = next(parts)
    if row_count <= chunk_size:
        return first
    # Filled in place: small results kept between large temporaries would fragment the heap.
    output = first.new_empty(*first.shape[:-2], row_count, first.shape[-1])
    for output_chunk, part in zip(output.split(chunk_size, -2), chain([first], parts), strict=True):
        output_chunk.copy_(part)
    return output


def _create_differentiable_kernel(components: Components, x: Tensor) -> DistanceKernel:
    return (WhitenedDistanceKernel if components.is_dense else components.scatter.way)(components, x)


def compute_differentiable_log_joint(x: Tensor, components: Components) -> Tensor:
    """`compute_log_joint` by operators that compilers can trace and autograd can differentiate repeatedly."""
    if is_traced():
        delta = DirectDistanceKernel(components, x).evaluate_chunk(x)[0]
    else:
        delta = _create_differentiable_kernel(components, x).compute_distances(x)
    family, bias = _broadcast_over_rows(components, x)
    return family.log_kernel(delta, x.shape[-1]) + bias


def compute_log_joint(x: Tensor, components: Components) -> Tensor:
    return _reduce_scores(x, components, lambda scores: scores).contiguous()


def compute_log_prob(x: Tensor, components: Components) -> Tensor:
    return _reduce_scores(x, components, lambda scores: _normalise_scores(scores)[1][..., None])[..., 0]


def predict_labels(x: Tensor, components: Components) -> Tensor:
    return _reduce_scores(x, components, lambda scores: scores.max(-1, keepdim=True).indices)[..., 0]


def compute_statistics(
    x: Tensor, components: Components, weights: Tensor | None, active_sets: list[ActiveSet]
) -> Statistics:
    weights = x.new_ones(x.shape[-2]) if weights is None else weights
    block_size = sparse.MAX_ENTRIES // components.bias.shape[-1]
    kernel = None if active_sets else select_distance_kernel(components, x)
    if kernel and not (components.is_dense and sparse.should_use_sparse_statistics(x, components, kernel)):
        return _compute_dense_statistics(x, components, weights, kernel)

    def compute_block_statistics(index: int, block: Tensor, block_weights: Tensor) -> Statistics:
        if kernel is None:
            entries = sparse.rescore_entries(block, components, active_sets[index])
        else:
            entries = sparse.screen_entries(block, components, kernel, active_sets)
            active_sets.append(entries.pairs)
        return sparse.compute_statistics(block, components, block_weights, entries)

    return reduce(add, map(compute_block_statistics, count(), x.split(block_size), weights.split(block_size)))


def _compute_dense_statistics(
    x: Tensor, components: Components, weights: Tensor, kernel: DistanceKernel
) -> Statistics:
    (family, bias), dim = _broadcast_over_rows(components, x), x.shape[-1]
    totals: list[Tensor] = []
    inaccurate_masks: list[Tensor] = []
    for chunk, weight in zip(
        x.split(kernel.chunk_size, -2), weights.split(kernel.chunk_size, -1), strict=True
    ):
        delta, features, is_inaccurate = kernel.evaluate_chunk(chunk)
        if is_inaccurate is not None:
            inaccurate_masks.append(is_inaccurate)
            weight = weight * ~is_inaccurate
        log_kernel = family.log_kernel(delta, dim)
        responsibilities, log_density = _normalise_scores(log_kernel + bias)
        scaled = family.weigh(responsibilities.mul_(weight[..., None]), delta, dim)
        parts = [
            log_density.mul_(weight).sum(-1),
            kernel.sum_moments(features, scaled),
            responsibilities.sum(-2),
        ]
        if family.heavy:
            parts += [scaled.sum(-2), log_kernel.mul_(responsibilities).sum(-2)]
        totals = (
            [t.add_(p) for t, p in zip(totals, parts, strict=True)]
            if totals
            else [*map(to_widest_float, parts)]
        )

    log_likelihood, sums, mass, *student_sums = totals
    scaled_mass, log_kernel_sum = student_sums or (mass, mass)
    log_scaled_mass = components.family.log_weight_sum(mass, log_kernel_sum, dim)
    result = _build_statistics(components, kernel, sums, log_likelihood, mass, scaled_mass, log_scaled_mass)
    if inaccurate_masks and len(inaccurate_rows := torch.cat(inaccurate_masks).nonzero()[:, 0]):
        result += _compute_dense_statistics(
            x[inaccurate_rows], components, weights[inaccurate_rows], WhitenedDistanceKernel(components, x)
        )
    return result


def _build_statistics(
    components: Components, kernel: DistanceKernel, sums: Tensor, *masses: Tensor
) -> Statistics:
    """Statistics about the means, from the kernel's moment `sums` and the first four fields, `masses`."""
    first, second, origin = kernel.unpack_moments(sums)
    result, shift = Statistics(*masses, first, second), components.means - origin  # type: ignore[call-arg]
    return result.shift_origin(shift, components.scatter) if may_contain_true(shift) else result


def compute_labelled_moments(x: Tensor, components: Components, labels: Tensor, weights: Tensor) -> Tensor:
    component_count = components.bias.shape[-1]
    if components.is_dense and x.is_cpu:
        order = argsort_labels(labels)
        pairs = ActiveSet(order, labels.bincount(minlength=component_count))
        return to_widest_float(sparse.compute_moments(x, components.means.to(x), pairs, weights[order])[1])
    if not (x.is_cpu or components.scatter.compact) and labels.numel() == x.shape[-2]:  # one set of labels
        means = components.means.flatten(0, -2).to(x)
        moments = compute_blocked_moments(x.flatten(0, -2), means, labels.flatten(), weights.flatten())
        return moments.view(*components.means.shape, -1)
    kernel = select_structured_kernel(components, x)
    component_indices = torch.arange(component_count, device=x.device)[:, None]
    sums = mass = to_widest_float(x.new_zeros(()))
    for chunk, label, weight in zip(
        x.split(kernel.chunk_size, -2),
        labels.split(kernel.chunk_size, -1),
        weights.split(kernel.chunk_size, -1),
        strict=True,
    ):
        responsibilities = ((label.unsqueeze(-2) == component_indices) * weight.unsqueeze(-2)).mT
        sums = sums + to_widest_float(kernel.sum_moments(kernel.evaluate_chunk(chunk)[1], responsibilities))
        mass = mass + to_widest_float(responsibilities.sum(-2))
    return _build_statistics(components, kernel, sums, mass, mass, mass, mass).second_moments


def compute_input_gradient(x: Tensor, components: Components) -> Tensor:
    """∇ log p(x) = −Σ_k r_k u_k Σ_k⁻¹ (x − μ_k) for each row."""
    kernel = _create_differentiable_kernel(components, x)
    (family, bias), dim = _broadcast_over_rows(components, x), x.shape[-1]

    def compute_scaled_weights(delta: Tensor) -> Tensor:
        return family.weigh(_normalise_scores(family.log_kernel(delta, dim) + bias)[0], delta, dim)

    output = torch.empty_like(x)
    for chunk, gradient in zip(
        x.split(kernel.chunk_size, -2), output.split(kernel.chunk_size, -2), strict=True
    ):
        if isinstance(kernel, WhitenedDistanceKernel):
            delta, whitened, _ = kernel.evaluate_chunk(chunk)
            gradient.copy_(
                (whitened.mul_(-compute_scaled_weights(delta).T[..., None]) @ kernel.whiteners).sum(0)
            )
            continue
        with torch.enable_grad():
            delta = kernel.evaluate_chunk(rows := chunk.detach().requires_grad_())[0]
        gradient.copy_(torch.autograd.grad(delta, rows, compute_scaled_weights(delta) / -2)[0])
    return output
