"""Block matching: groups of similar patches within one image."""

from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from stm.numerics.patch_grids import PatchGrid

GROUP_SIZE = 64
_WEIGHT_EXPONENT = 12  # large, so only the most distant patches of a group have weights well below 1
_EXCLUDED_DISTANCE = 1e30  # assigned to mirrored patches; finite, so that ratios of distances are not NaN


class PatchGroups(NamedTuple):
    patch_indices: Tensor  # (n, GROUP_SIZE), on a grid of stride 1
    weights: Tensor  # (n, GROUP_SIZE, 1)


def build_coordinate_ramp(like: Tensor) -> Tensor:
    """Return row + column as (1, H, W), for `like` (C, H, W). Its slope is reversed in mirror padding."""
    rows, columns = (torch.arange(n, dtype=like.dtype, device=like.device) for n in like.shape[1:])
    return (rows[:, None] + columns)[None]


def find_similar_patches(image: Tensor, ramp: Tensor, size: int, windows: PatchGrid) -> PatchGroups:
    """Find the nearest patches to the central patch of each search window of a grey tile.

    Patches in mirror padding, detected from `ramp`, are excluded because they duplicate noise.
    """
    grid = PatchGrid(image.shape, size, 1)
    search_grid = PatchGrid((1, 1, *grid.patch_counts), windows.size - size + 1, windows.stride)

    def extract_candidates(values: Tensor) -> Tensor:
        return search_grid.extract_patches(values.view(search_grid.shape))

    patches = grid.extract_patches(image)
    means = patches.mean(1)
    details = patches - means[:, None]
    ramp_increase = (ramp[..., size - 1 :, size - 1 :] - ramp[..., : 1 - size, : 1 - size]).flatten()
    energies = details.square().sum(1)
    indices = torch.arange(len(patches), device=image.device).view(grid.patch_counts)
    offsets = indices[: search_grid.size, : search_grid.size].flatten()
    corners = indices[
        : 1 - search_grid.size : search_grid.stride, : 1 - search_grid.size : search_grid.stride
    ].flatten()
    reference_indices = corners + offsets[len(offsets) // 2]

    # ‖a − b‖² is expanded separately for details and means, to avoid cancellation in bright images.
    products = F.conv2d(
        windows.extract_patches(image).view(1, -1, windows.size, windows.size),
        details[reference_indices].view(-1, 1, size, size),
        groups=len(reference_indices),
    )
    distances = extract_candidates(energies.masked_fill(ramp_increase < 2 * (size - 1), _EXCLUDED_DISTANCE))
    distances = distances.add(products.view_as(distances), alpha=-2)
    distances.add_((extract_candidates(means) - means[reference_indices, None]).square_(), alpha=size**2)
    [valid_groups] = (
        (ramp_increase[reference_indices] > 0).nonzero().T
    )  # skips reference patches in the padding
    nearest, columns = distances[valid_groups].topk(GROUP_SIZE, largest=False, sorted=False)
    nearest = (nearest + energies[reference_indices[valid_groups], None]).clamp(min=1e-20)
    # The most distant patch of a group has weight zero, so the result is continuous in the image.
    weights = 1 - (nearest / nearest.amax(1, keepdim=True)) ** _WEIGHT_EXPONENT
    return PatchGroups(corners[valid_groups, None] + offsets[columns], weights[..., None])
