"""The hot operations, each behind one dispatch. Rows `x` are (n, d), in float32 or float64.

Restoration imports operations only from here. Names that it needs from a back end are exported here too.
"""

from collections.abc import Sequence

import torch
from torch import Tensor
from torch.autograd import forward_ad

from stm.kernels import e_step, gate_stage, operations, patch_steps
from stm.kernels.dispatch import is_fused, use
from stm.kernels.gate_stage import StageOperands
from stm.kernels.image_statistics import (
    MIN_STRUCTURE_SIDE,
    NO_DATA_GAP,
    NO_DATA_SAMPLES,
    NO_DATA_SENTINEL,
    compute_image_flags,
    compute_inner_range,
    compute_neighbour_range,
    measure_contrast,
)
from stm.kernels.operands import (
    ActiveSet,
    Components,
    PatchFilters,
    PatchScorer,
    Statistics,
    WienerFilterBank,
)
from stm.kernels.operations import get_mixture_operations
from stm.kernels.patch_steps import ComponentBlocks, score_rows
from stm.kernels.residual_blocks import Affine
from stm.numerics.linalg import disable_autocast, is_grad_required, is_traced, use_full_precision
from stm.numerics.patch_grids import PatchGrid

__all__ = [
    "MIN_STRUCTURE_SIDE",
    "NO_DATA_GAP",
    "NO_DATA_SAMPLES",
    "NO_DATA_SENTINEL",
    "ActiveSet",
    "Affine",
    "ComponentBlocks",
    "Components",
    "PatchFilters",
    "PatchScorer",
    "StageOperands",
    "Statistics",
    "WienerFilterBank",
    "compute_differentiable_log_joint",
    "compute_em_statistics",
    "compute_image_flags",
    "compute_inner_range",
    "compute_input_gradient",
    "compute_labelled_moments",
    "compute_log_joint",
    "compute_log_prob",
    "compute_neighbour_range",
    "compute_statistics",
    "denoise_tile",
    "filter_patches",
    "is_fused",
    "measure_contrast",
    "predict_labels",
    "score_patches",
    "score_rows",
    "select_components",
    "use",
]


def _needs_autograd(*operands: object) -> bool:
    """Whether reverse mode, forward mode, a `torch.func` transform or a compiler tracks the operands."""
    tensors = [t for t in operands if isinstance(t, Tensor)]
    if is_traced() or is_grad_required(*tensors):
        return True
    return any(forward_ad.unpack_dual(t).tangent is not None for t in tensors)


def compute_differentiable_log_joint(x: Tensor, components: Components) -> Tensor:
    """`compute_log_joint` by torch operators, which autograd, `torch.func` and compilers support."""
    # A compiled graph cannot switch TF32.
    with disable_autocast(x.device) if torch.compiler.is_compiling() else use_full_precision(x.device):
        return e_step.compute_differentiable_log_joint(x, components)


def compute_log_joint(x: Tensor, components: Components) -> Tensor:
    """log π_k f_k(x), of shape (n, K). It is differentiable."""
    if is_grad_required(x, components.bias, components.means):
        return compute_differentiable_log_joint(x, components)
    with use_full_precision(x.device):
        return get_mixture_operations(components).log_joint(x, components)


@torch.no_grad()
def compute_log_prob(x: Tensor, components: Components) -> Tensor:
    """log Σ_k π_k f_k(x) for each row."""
    with use_full_precision(x.device):
        return get_mixture_operations(components).log_prob(x, components)


@torch.no_grad()
def predict_labels(x: Tensor, components: Components) -> Tensor:
    """The index of the component with the highest responsibility for each row."""
    with use_full_precision(x.device):
        return get_mixture_operations(components).predict(x, components)


@torch.no_grad()
def compute_statistics(
    x: Tensor,
    components: Components,
    weights: Tensor | None = None,
    active_sets: list[ActiveSet] | None = None,
) -> Statistics:
    """The E-step's sufficient statistics. Row `weights` may be negative, as in a backward pass.

    An empty list `active_sets` is filled if the sparse path is faster. When it is passed again with the same
    x, only its pairs of a row and a component are scored.
    """
    with use_full_precision(x.device):
        if active_sets is not None and not is_fused(x):
            return e_step.compute_statistics(x, components, weights, active_sets)
        return get_mixture_operations(components).statistics(x, components, weights)


@torch.no_grad()
def compute_em_statistics(x: Tensor, components: Components, weights: Tensor | None) -> Statistics:
    """`compute_statistics` in fewer launches for small mixtures.

    The batch shape of `components` must include the leading axes of x.
    """
    with use_full_precision(x.device):
        return operations.SMALL_STATISTICS(x, components, weights)


@torch.no_grad()
def compute_labelled_moments(x: Tensor, components: Components, labels: Tensor, weights: Tensor) -> Tensor:
    """`Statistics.second_moments` for hard assignments of the rows to the components in `labels`."""
    with use_full_precision(x.device):
        return e_step.compute_labelled_moments(x, components, labels, weights)


@torch.no_grad()
def compute_input_gradient(x: Tensor, components: Components) -> Tensor:
    """∇ log p(x) for each row."""
    with use_full_precision(x.device):
        return e_step.compute_input_gradient(x, components)


def score_patches(image: Tensor, grid: PatchGrid, scorer: PatchScorer) -> Tensor:
    """Each patch's score under each component, of shape (n, K)."""
    differentiable = _needs_autograd(image, *scorer.family.tensors(), *vars(scorer).values())
    score = patch_steps.score_patches if differentiable else operations.SCORE_PATCHES
    with use_full_precision(image.device):
        return score(image, grid, scorer)


def filter_patches(
    image: Tensor, grid: PatchGrid, choices: Tensor, weights: Tensor, filters: PatchFilters
) -> Tensor:
    """The weighted average of all patches, each filtered by its `choices` with their `weights` (n, m)."""
    differentiable = _needs_autograd(image, weights, *vars(filters).values())
    apply_filters = patch_steps.filter_patches if differentiable else operations.FILTER_PATCHES
    with use_full_precision(image.device):
        return apply_filters(image, grid, choices, weights, filters)


def select_components(scores: Tensor, count: int) -> tuple[Tensor, Tensor]:
    """Each row's `count` best components, and their weights, which are continuous in the scores."""
    return patch_steps.select_components(scores, count)


def denoise_tile(
    tile: Tensor,
    stages: Sequence[StageOperands],
    sigma: Tensor,
    noise_features: Tensor,
    powers: Tensor | None,
    scores: list[Tensor] | None = None,
) -> Tensor:
    """Run a gate's stages on a tile (B, C, ...) that their grids fill exactly.

    Args:
        sigma: (B or 1,), the noise's standard deviation.
        noise_features: (B or 1, m), the input of each stage's `noise_embedding`.
        powers: (B or 1, P), the noise's relative power in each DCT coefficient. None is white noise.
        scores: A list to which each stage's component scores are appended.
    """
    arguments = tile, stages, sigma, noise_features, powers
    if scores is None and not _needs_autograd(*arguments, *(t for s in stages for t in s.list_weights())):
        if not tile.is_cpu:
            return operations.DENOISE_TILE(*arguments)
        with torch.inference_mode():  # a third less overhead in each operator
            result = operations.DENOISE_TILE(*arguments)
        return result.clone()
    return gate_stage.denoise_tile(*arguments, scores)
