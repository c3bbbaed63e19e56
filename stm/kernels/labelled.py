"""Second moments of labelled rows in n d² operations, with shapes that do not depend on the labels."""

import torch
from torch import Tensor

from stm.numerics.linalg import argsort_labels, to_widest_float

_BLOCK_ROWS = 128  # each label wastes half a block on average


def compute_blocked_moments(x: Tensor, means: Tensor, labels: Tensor, weights: Tensor) -> Tensor:
    """Σ w (x − μ)(x − μ)ᵀ (K, d, d) over the rows x (n, d) of each label.

    The rows are sorted by label, and each label's are padded to whole blocks for one batched product.
    """
    (row_count, dim), component_count, order = x.shape, len(means), argsort_labels(labels)
    components = torch.arange(component_count + 1, device=x.device)
    bounds = torch.searchsorted(labels[order], components)
    block_counts = (bounds.diff() + (_BLOCK_ROWS - 1)) // _BLOCK_ROWS
    block_ends = block_counts.cumsum(0)
    blocks = torch.arange(row_count // _BLOCK_ROWS + component_count, device=x.device)
    block_labels = torch.searchsorted(block_ends, blocks, right=True).clamp(max=component_count - 1)
    starts = bounds[block_labels] + (blocks - (block_ends - block_counts)[block_labels]) * _BLOCK_ROWS
    positions = starts[:, None] + torch.arange(_BLOCK_ROWS, device=x.device)
    is_member, rows = positions < bounds[block_labels + 1, None], order[positions.clamp(max=row_count - 1)]
    offsets = (x[rows] - means[block_labels, None]) * is_member[..., None]
    moments = (offsets * weights[rows][..., None]).mT @ offsets
    # A product adds the blocks in a fixed order, unlike `index_add`.
    return to_widest_float((block_labels == components[:-1, None]).to(x) @ moments.flatten(1)).view(
        component_count, dim, dim
    )
