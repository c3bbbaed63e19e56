"""Denoises volumes with a 2-D prior: per slice, and across slices where adjacent slices are similar."""

from collections.abc import Callable

import torch
from torch import Tensor
from torch.nn.functional import avg_pool2d

from stm.restoration.noise.spectra import compute_cross_slice_spectrum
from stm.restoration.progress import track_progress

_CHUNK_PIXEL_COUNT = 2**18
_WINDOW_SIZE = 9
# Selected on simulated stacks. Slices are similar while the roughness across them is below _NOISE_TOLERANCE ·
# σ² + _EDGE_TOLERANCE · the roughness within them.
_NOISE_TOLERANCE, _EDGE_TOLERANCE, _MAX_CROSS_SLICE_WEIGHT = 0.6, 2.0, 0.75


def denoise_by_slices(
    denoise: Callable[[Tensor, Tensor, Tensor | None], Tensor],
    x: Tensor,
    sigma: Tensor,
    spectrum: Tensor | None,
    min_depth: int,
) -> Tensor:
    """Denoise one volume (1, C, D, H, W). Slices along H and W are blended in if D >= `min_depth`."""

    def denoise_along_axis(axis: int, powers: Tensor | None) -> Tensor:
        slices = x[0].movedim(axis - 1, 0)
        chunks = slices.split(max(1, _CHUNK_PIXEL_COUNT // slices[0, 0].numel()))
        return torch.cat([denoise(chunk, sigma, powers) for chunk in track_progress(chunks)]).movedim(
            0, axis - 1
        )[None]

    axes = track_progress((2, 3, 4) if x.shape[2] >= min_depth else (2,))
    result = in_plane = denoise_along_axis(next(axes), spectrum)
    weight = None
    for axis in axes:
        weight = (
            _MAX_CROSS_SLICE_WEIGHT / 2 * _compute_slice_similarity(in_plane, sigma)
            if weight is None
            else weight
        )
        cross_slice = denoise_along_axis(
            axis, None if spectrum is None else compute_cross_slice_spectrum(spectrum, axis - 5)
        )
        result = torch.addcmul(result, weight, cross_slice - in_plane)
    return result


def _compute_slice_similarity(x: Tensor, sigma: Tensor) -> Tensor:
    """Return a weight per voxel, from 1 where x is as smooth across slices as within them, down to 0."""

    def compute_roughness(axis: int) -> Tensor:
        if x.shape[axis] < 3:
            return x.new_zeros(())
        curvature = x.diff(2, axis).square().mean(1, keepdim=True)
        return torch.cat([curvature.narrow(axis, 0, 1), curvature, curvature.narrow(axis, -1, 1)], axis)

    def compute_local_mean(values: Tensor) -> Tensor:
        planes = values.expand(1, 1, *x.shape[2:])[0]
        for size, padding in (
            ((_WINDOW_SIZE, 1), (_WINDOW_SIZE // 2, 0)),
            ((1, _WINDOW_SIZE), (0, _WINDOW_SIZE // 2)),
        ):
            planes = avg_pool2d(planes, size, 1, padding, count_include_pad=False)
        return planes[None]

    tolerance = (
        _NOISE_TOLERANCE * sigma**2
        + _EDGE_TOLERANCE * compute_local_mean(compute_roughness(3) + compute_roughness(4)) / 2
    )
    return 1 / (1 + (compute_local_mean(compute_roughness(2)) / tolerance).square())
