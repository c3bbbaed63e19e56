"""The initial gate of a prior: its shape, its filters, and the weights inherited from a bundled gate."""

import math
from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import interpolate, normalize

from stm import storage
from stm.numerics.private_generator import PrivateGenerator
from stm.priors.gate import Gate, GateShape, GateStage, PrincipalAxes
from stm.priors.patch_prior import PatchPrior

# The sizes of the bundled gates. Inheritance and resuming from a checkpoint require that a new gate has them.
_STAGE_COUNT, _FILTER_COUNT = 2, 128
_MAX_COMPONENTS, _MAX_DIRECTIONS = 64, 64
# By `ndim`. A 3-D convolution has three times the taps of a 2-D one, so its network is smaller.
_WIDTHS, _BLOCK_COUNTS = {2: 64, 3: 24}, {2: 2, 3: 1}
_DCT_FILTER_FRACTION = 3 / 8  # of the initial filters; the others are eigenvectors of random components
_LEADING_EIGENVECTOR_COUNT = 5  # per component, from which those filters are drawn
_BUNDLED_NAMES = {1: "grey", 3: "colour"}  # by channel count; both are 2-D


@torch.no_grad()
def create_gate(prior: PatchPrior, seed: int, inherit: bool = True) -> Gate:
    """Return a gate for `prior`. With `inherit` it starts from the matching bundled gate, if there is one."""
    like = torch.zeros((), dtype=prior.model.dtype, device=prior.model.device)
    axes = prior.axes().to(like)
    weight_order = prior.tunable().mixture().weights.argsort(descending=True, stable=True)
    shape = _choose_gate_shape(prior, len(weight_order))
    has_disjoint_stages = len(weight_order) >= shape.stages * shape.components
    with PrivateGenerator(seed):
        gate = Gate(**shape._asdict()).to(like.device, like.dtype)
        for index, stage in enumerate(gate.stages):
            candidates = weight_order[index :: shape.stages] if has_disjoint_stages else weight_order
            stage.component_indices.copy_(candidates[: shape.components])
            stage.filters.copy_(_create_initial_filters(prior, axes, shape.filters))
    if inherit and (bundled_prior := load_matching_bundled_prior(prior)):
        inherit_gate(gate, axes, bundled_prior.get_gate(), bundled_prior.axes().to(like))
    return gate


def load_matching_bundled_prior(prior: PatchPrior) -> Any:
    """Return a copy of the bundled prior with the `channels` and `ndim` of `prior`, or None."""
    if prior.ndim != 2 or prior.channels not in _BUNDLED_NAMES:
        return None
    return storage.bundled(_BUNDLED_NAMES[prior.channels])


def compute_gate_stride(size: int) -> int:
    """Return half the patch `size`, or up to two thirds of a small one, which limits the patch count."""
    return max(math.ceil(size / 2), min(4, 2 * size // 3))


def _choose_gate_shape(prior: PatchPrior, component_count: int) -> GateShape:
    return GateShape(
        channels=prior.channels,
        size=prior.size,
        ndim=prior.ndim,
        stride=compute_gate_stride(prior.size),
        stages=_STAGE_COUNT,
        components=min(component_count, _MAX_COMPONENTS),
        directions=min(prior.model.dim, _MAX_DIRECTIONS),
        filters=_FILTER_COUNT,
        width=_WIDTHS[prior.ndim],
        blocks=_BLOCK_COUNTS[prior.ndim],
    )


def _create_initial_filters(prior: PatchPrior, axes: PrincipalAxes, count: int) -> Tensor:
    """Return `count` filters: the DCT vectors of largest mean log variance, then leading eigenvectors."""
    dct_vectors = prior.basis.to(axes.vectors)
    log_variances = ((dct_vectors @ axes.vectors).square() * axes.variances[:, None]).sum(2).log().mean(0)
    dct_vectors = dct_vectors[log_variances.argsort(descending=True)[: round(_DCT_FILTER_FRACTION * count)]]
    limits = len(axes.vectors), min(_LEADING_EIGENVECTOR_COUNT, prior.model.dim)
    components, ranks = (torch.randint(n, (count - len(dct_vectors),), device="cpu") for n in limits)
    return torch.cat([dct_vectors, axes.vectors[components, :, ranks]])


@torch.no_grad()
def inherit_gate(gate: Gate, axes: PrincipalAxes, source: Gate, source_axes: PrincipalAxes) -> None:
    """Set all parameters of a 2-D `gate` from `source`, which may have other components and patch size.

    The state is loaded strictly, so a parameter that `_adapt_stage_state` does not list raises an error.
    """
    signatures = _compute_signatures(axes, gate.shape, gate.shape.size)
    source_signatures = _compute_signatures(source_axes, source.shape, gate.shape.size)
    for stage, source_stage in zip(gate.stages, source.stages, strict=True):
        indices, source_indices = stage.component_indices, source_stage.component_indices
        nearest = torch.cdist(signatures[indices], source_signatures[source_indices]).argmin(1).cpu()
        state = _adapt_stage_state(source_stage, source.shape, gate.shape, nearest)
        stage.load_state_dict(state | {"component_indices": indices})


def _adapt_stage_state(
    source: GateStage, source_shape: GateShape, shape: GateShape, nearest: Tensor
) -> dict[str, Tensor]:
    """Return the parameters of `source` for a stage of `shape`.

    Component k gets the score weights of the source's component `nearest[k]`, and the mean corrections.
    """

    def resize_rows(rows: Tensor) -> Tensor:
        return _resize_patches(rows, source_shape, shape.size)

    ranks = torch.linspace(0, source_shape.directions - 1, shape.directions, device="cpu").round().long()
    basis_correction = resize_rows(resize_rows(source.basis_correction.mean(0)).T).T
    basis_correction = basis_correction * (source_shape.size / shape.size) ** 2
    log_variance_correction = source.log_variance_correction.mean(0)[ranks]
    return {
        "skip_scale": source.skip_scale,
        **source.embedding.state_dict(prefix="embedding."),
        **source.noise_embedding.state_dict(prefix="noise_embedding."),
        **source.convolutions.state_dict(prefix="convolutions."),
        **source.global_variance_head.state_dict(prefix="global_variance_head."),
        **source.mean_head.state_dict(prefix="mean_head."),
        "filters": normalize(resize_rows(source.filters)) * source.filters.norm(dim=1, keepdim=True),
        "window_head.weight": resize_rows(source.window_head.weight.T).T,
        "window_head.bias": resize_rows(source.window_head.bias),
        "variance_head.weight": source.variance_head.weight[ranks],
        "variance_head.bias": source.variance_head.bias[ranks],
        "log_energy_weight": source.log_energy_weight[ranks],
        "score_head.weight": source.score_head.weight[nearest],
        "score_head.bias": source.score_head.bias[nearest],
        "basis_correction": basis_correction.expand(shape.components, -1, -1),
        "log_variance_correction": log_variance_correction.expand(shape.components, -1),
    }


def _resize_patches(rows: Tensor, shape: GateShape, size: int) -> Tensor:
    """Resample flattened 2-D patches (..., P) from the side `shape.size` to `size`."""
    patches = rows.reshape(-1, shape.channels, shape.size, shape.size)
    return interpolate(patches, (size, size), mode="bilinear").view(*rows.shape[:-1], -1)


def _compute_signatures(axes: PrincipalAxes, shape: GateShape, size: int) -> Tensor:
    """Return the square root of each component's second moment at patch side `size`, as a unit vector.

    Components with similar Wiener filters have similar signatures.
    """
    vectors = _resize_patches(axes.vectors.mT, shape, size)
    return normalize(((vectors.mT * axes.variances.sqrt()[:, None]) @ vectors).flatten(1))
