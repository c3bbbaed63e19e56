"""Detection and replacement of hot and dead pixels under a noise model."""

from collections.abc import Sequence

from torch import Tensor

from stm.kernels import measure_contrast
from stm.kernels.calls import replay_flat_call
from stm.numerics.volumes import flatten_slices
from stm.operators.holes import fill_holes_thin_plate
from stm.restoration.batching import group_indices, map_groups, select_images
from stm.restoration.noise.chunking import map_channels
from stm.restoration.noise.impulses import SIGMA_FACTOR, detect_impulse_outliers
from stm.restoration.noise.model import Noise
from stm.restoration.noise.stabilising import stabilise_variance
from stm.restoration.progress import report_progress

MIN_OUTLIER_CONTRAST = 0.1  # The minimum excess of an outlier, relative to the image's contrast.


def replace_outliers(y: Tensor, noises: Noise | Sequence[Noise]) -> Tensor:
    """Return `y` with hot and dead pixels interpolated, in the images whose noise has `outliers` > 0."""

    def fill_group(has_outliers: bool, indices: list[int]) -> Tensor:
        images = select_images(y, indices)
        if not has_outliers:
            return images
        volumes = images if y.ndim == 5 else images[:, :, None]
        outliers = find_outliers(volumes, [noises[i] for i in indices])
        if not outliers.any():
            return images
        filled = map_channels(fill_holes_thin_plate, flatten_slices(volumes), flatten_slices(~outliers))
        return filled.unflatten(0, (len(images), -1)).transpose(1, 2).reshape(images.shape)

    with report_progress(lambda _: None):
        return map_groups(fill_group, group_indices([noise.outliers > 0 for noise in noises], y))


def find_outliers(volumes: Tensor, noises: list[Noise]) -> Tensor:
    """Return the mask of the impulses in `volumes` (B, C, D, H, W) that `noises` cannot explain."""

    def find_in_group(is_noiseless: bool, indices: list[int]) -> Tensor:
        images = select_images(volumes.detach(), indices)
        if not is_noiseless:
            images = stabilise_variance(images, [noises[i] for i in indices])[0].detach()
        return replay_flat_call(_find_impulses, images, 0.0 if is_noiseless else 1.0)

    with report_progress(lambda _: None):
        return map_groups(find_in_group, group_indices([noise.is_silent for noise in noises], volumes))


def _find_impulses(volumes: Tensor, sigma: float) -> Tensor:
    min_excess = (MIN_OUTLIER_CONTRAST * measure_contrast(volumes)).clamp(min=SIGMA_FACTOR * sigma)
    return detect_impulse_outliers(volumes, sigma, min_excess.view(-1, 1, 1, 1, 1))[0]
