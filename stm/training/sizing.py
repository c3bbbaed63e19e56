"""`stm.model_for`: select the type and size of a model for its data."""

import math
import os
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Self

import numpy as np
from torch import Tensor

from stm import images
from stm.data.sources import list_images
from stm.mixtures.modules import FAMILIES, MixtureModel
from stm.operators.downsample import SamplingMode
from stm.priors.joint_model import JointModel
from stm.priors.patch_prior import DEFAULT_PATCH_SIZES, PatchPrior, compute_detail_dim
from stm.restoration.channels import classify_channels

_ROWS_PER_DIMENSION = 50  # the rows that each component requires, per dimension
_MAX_IMAGE_COMPONENTS = 200  # as in the bundled priors
_MAX_TABLE_COMPONENTS = 10
_ORIENTATION_COUNT = 8  # flips and rotations of an image, each of which is degraded separately


def model_for(
    data: Any,
    *,
    n_components: int | None = None,
    family: str | None = None,
    structure: str | None = None,
    patch_size: int | None = None,
    colour: bool = False,
    scale: int | None = None,
    sampling: SamplingMode | None = None,
    blur: float | None = None,
    sigma: float | None = None,
    paired: bool = False,
    from_scratch: bool = False,
) -> Any:
    """Return an unfitted model of a type and size that suit `data`, as the command `stm train` does.

    Rows get a mixture. Images get a `PatchPrior`, or with `scale` a `JointModel`. A prior with no option
    but `colour` will be initialised from the bundled one. Any other image model has 3-D patches if all
    images are volumes at least one patch deep. An option that would have no effect raises ValueError.

    Args:
        data: Rows (n, d) as a tensor, an array, a data frame or a .npy file. Or images: files, directories,
            tensors or a Dataset of them.
        n_components: K. By default one for every 50·d rows or pixels: at most 10 for rows, 200 for images.
        family: "student-t" (the default) or "gaussian".
        structure: The form of the scatter: "full" (the default), "tied", "diag", "spherical" or "low-rank".
        patch_size: The side of a prior's patches. By default 8 for grey, 6 for colour and 4 for volumes.
        colour: Model red, green and blue jointly. A prior from the bundled one does so anyway if all the
            images are colour pictures.
        scale: Create a joint model that upscales by this factor.
        sampling: How its low resolution is sampled: "bicubic" (the default), "stride" or "fourier".
        blur: The Gaussian blur before that, in high-resolution pixels.
        sigma: The low-resolution noise level. For integer files it is a fraction of the white level.
        paired: Whether `data` is a list of (high, low) scans, from which the degradation is learned.
        from_scratch: Never initialise from a bundled prior.

    >>> model_for(np.zeros((600, 4)), structure="diag")
    StudentTMixture(n_components=3, dim=4, zero_mean=False, structure=diag)
    """
    options = ModelOptions(
        n_components, family, structure, patch_size, colour or None, scale, sampling, blur, sigma
    )
    if is_array_file(data) or getattr(data, "ndim", None) == 2:
        if paired:
            raise ValueError("`paired` does not apply to an array")
        return options.create_mixture_for_rows(*(open_rows(data) if is_array_file(data) else data).shape)
    options.validate_for_images(paired)
    entries = [data] if isinstance(data, Tensor) else list_images(data, paired)
    return options.create_image_model(
        [ImageInfo.from_entry(entries[i]) for i in range(len(entries))], paired, from_scratch
    )


def is_array_file(data: Any) -> bool:
    return isinstance(data, str | os.PathLike) and Path(data).suffix.lower() == ".npy"


def open_rows(path: Any) -> np.ndarray:
    """Memory-map the (n, d) array in the .npy file at `path`."""
    rows = images.open_array(path)
    if rows.ndim != 2:
        raise ValueError(f"{path} must hold n x d real numbers, but holds {rows.dtype} {rows.shape}")
    return rows


@dataclass(frozen=True)
class ImageInfo:
    """The properties of a training image that determine the model, without its pixels."""

    spatial_shape: tuple[int, ...]
    channels: int
    peak: float
    batch_size: int  # frames times positions
    is_colour: bool

    @classmethod
    def from_entry(cls, entry: Any) -> Self:
        """Describe a path or a tensor, or the first image of a pair."""
        x = entry[0] if isinstance(entry, tuple | list) else entry
        peak, may_be_colour = 1.0, True
        if isinstance(x, str | os.PathLike):
            picture = images.read(x)
            x, peak, may_be_colour = picture.pixels, picture.peak, picture.is_rgb
        if not (isinstance(x, Tensor) and x.ndim in (3, 4, 5)):
            description = f"shape {tuple(x.shape)}" if isinstance(x, Tensor) else type(x).__name__
            raise TypeError(
                f"expected rows (n, d), or images as paths or tensors (B, C, ...), got {description}"
            )
        x = x[None] if x.ndim == 3 else x
        return cls(
            tuple(x.shape[2:]), x.shape[1], peak, len(x), may_be_colour and "colour" in classify_channels(x)
        )

    def can_contain_patch(self, side: int, ndim: int) -> bool:
        return len(self.spatial_shape) >= ndim and min(self.spatial_shape[-ndim:]) >= side


@dataclass(frozen=True)
class ModelOptions:
    """The options of `model_for`. None marks an option that was not passed."""

    n_components: int | None
    family: str | None
    structure: str | None
    patch_size: int | None
    colour: bool | None
    scale: int | None
    sampling: SamplingMode | None
    blur: float | None
    sigma: float | None

    def reject_options(self, reason: str, *names: str) -> None:
        """Raise ValueError if any option in `names` (by default all options) was passed."""
        for name in names or vars(self):
            if getattr(self, name) is not None:
                raise ValueError(f"`{name}` does not apply {reason}")

    def create_mixture_for_rows(self, row_count: int, dim: int) -> MixtureModel:
        self.reject_options("to an array", "patch_size", "colour", "scale", "sampling", "blur", "sigma")
        return self._create_mixture(
            self._select_component_count(row_count, dim, _MAX_TABLE_COMPONENTS), dim, zero_mean=False
        )

    def validate_for_images(self, paired: bool) -> None:
        """Run the checks that do not require reading any image."""
        if self.scale is None:
            self.reject_options("without `scale`", "sampling", "blur", "sigma")
            if paired:
                raise ValueError("`paired` needs `scale`")
        else:
            self.reject_options("to a joint model", "patch_size", "colour", "structure")
            if paired:
                self.reject_options("to pairs, which bring their own noise", "sigma")

    def create_image_model(
        self, image_infos: Sequence[ImageInfo], paired: bool, from_scratch: bool
    ) -> PatchPrior | JointModel:
        if self.scale is not None:
            return self._create_joint_model(image_infos, self.scale, paired)
        if self.colour and all(image.channels != 3 for image in image_infos):
            raise ValueError("`colour` needs colour images")
        density_options = (self.n_components, self.family, self.structure, self.patch_size)
        if not from_scratch and all(option is None for option in density_options):
            return PatchPrior(
                channels=3 if self.colour or all(image.is_colour for image in image_infos) else 1
            )
        channels, volume_patch_size = 3 if self.colour else 1, self.patch_size or DEFAULT_PATCH_SIZES[1, 3]
        ndim = _select_ndim(image_infos, volume_patch_size)
        dim = compute_detail_dim(
            volume_patch_size if ndim == 3 else self.patch_size or DEFAULT_PATCH_SIZES[channels, 2],
            channels,
            ndim,
        )
        component_count = self._select_component_count(_count_pixels(image_infos), dim, _MAX_IMAGE_COMPONENTS)
        return PatchPrior(self._create_mixture(component_count, dim, zero_mean=True), channels, ndim)

    def _create_joint_model(self, image_infos: Sequence[ImageInfo], scale: int, paired: bool) -> JointModel:
        ndim = _select_ndim(image_infos, JointModel(2, 1, ndim=3).size * scale)
        dim = JointModel(scale, 1, ndim=ndim).model.dim
        pixel_count = _count_pixels(image_infos)
        row_count = min(pixel_count, pixel_count * (1 if paired else _ORIENTATION_COUNT) // scale**ndim)
        return JointModel(
            scale,
            self._select_component_count(row_count, dim, _MAX_IMAGE_COMPONENTS),
            self.family or "student-t",
            sampling=self.sampling or "bicubic",
            blur=self.blur or 0.0,
            sigma=self.sigma or 0.0,
            paired=paired,
            ndim=ndim,
        )

    def _create_mixture(self, component_count: int, dim: int, zero_mean: bool) -> MixtureModel:
        if (family := self.family or "student-t") not in FAMILIES:
            raise ValueError(f"family must be one of {list(FAMILIES)}, got {family!r}")
        return FAMILIES[family](component_count, dim, zero_mean, structure=self.structure or "full")

    def _select_component_count(self, row_count: int, dim: int, max_count: int) -> int:
        default_count = max(1, min(max_count, row_count // (_ROWS_PER_DIMENSION * max(dim, 1))))
        return default_count if self.n_components is None else self.n_components


def _select_ndim(image_infos: Sequence[ImageInfo], side: int) -> int:
    """Return 3 if every image is a volume that contains a cube of `side`, else 2: volumes are sliced."""
    return 3 if all(image.can_contain_patch(side, 3) for image in image_infos) else 2


def _count_pixels(image_infos: Sequence[ImageInfo]) -> int:
    return sum(image.batch_size * math.prod(image.spatial_shape) for image in image_infos)
