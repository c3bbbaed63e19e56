"""A mixture on pairs of low- and high-resolution patches."""

import itertools
import logging
import math
from collections.abc import Callable, Iterable, Iterator
from copy import copy
from dataclasses import asdict
from functools import reduce
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from stm.data import Patches
from stm.data.sources import list_images, load_training_image
from stm.mixtures.modules import FAMILIES, MixtureModel
from stm.numerics.contrast import estimate_intensity_range
from stm.numerics.limits import MAX_SCALE, check_count
from stm.numerics.linalg import use_full_precision
from stm.numerics.patch_grids import build_dct_basis, get_detail_basis, iterate_orientations
from stm.numerics.transfers import get_cached_constant
from stm.operators import Downsample
from stm.operators.downsample import SamplingMode
from stm.operators.grid import crop_to_size, trim_margins
from stm.priors.image_model import ImageModel
from stm.priors.pairs import PairCalibration
from stm.priors.tuning import Tuning

_logger = logging.getLogger("stm.training")

# Augmentation adds flips and rotations up to this many images, then sampling phases up to this many pixels.
_TARGET_VIEW_COUNT, _TARGET_PIXEL_COUNT = 800, 2**25
# If a pair's gain deviates from the median by more than this fraction, results keep the input's intensities.
_MAX_GAIN_DEVIATION = 0.15


class _PatchGeometry(NamedTuple):
    size: int  # The side of the low-resolution patch.
    centre_size: int  # The side of its central region, whose detail is predicted.
    gating_frequency_count: int  # The lowest DCT frequencies, along each axis, that the second stage reads.


# Saved models depend on these two constants, which files do not store. Sides are in low-resolution pixels.
_GEOMETRY_BY_NDIM = {
    2: _PatchGeometry(size=6, centre_size=2, gating_frequency_count=8),
    3: _PatchGeometry(size=3, centre_size=1, gating_frequency_count=4),
}
_SECOND_STAGE_MARGIN = 1


def compute_row_dims(scale: int, ndim: int) -> tuple[int, int]:
    """Return the lengths of l and h in a row of a `JointModel`."""
    geometry = _GEOMETRY_BY_NDIM[ndim]
    return geometry.size**ndim - 1, (geometry.centre_size * scale) ** ndim


class JointModel(ImageModel):
    """A zero-mean mixture on rows (l, h), for super-resolution under one degradation.

    l is a low-resolution patch without its mean, 6×6 or 3×3×3. h is the detail that interpolation misses over
    its central 2×2 pixels or its central voxel.

    Args:
        scale: The integer upscaling factor.
        n_components: The number of mixture components, K.
        family: "student-t" or "gaussian".
        sampling: How the low resolution is sampled: "bicubic", "stride" or "fourier".
        blur: The Gaussian blur before that, in high-resolution pixels.
        sigma: The noise on the low-resolution images, in the training images' units.
        paired: Learn from (high, low) pairs of real scans. They may differ in grey scale, and be shifted.
        ndim: 2 for images, 3 for volumes.

    Attributes:
        relation: The shift, blur, gain, offset and noise that `stm.fit` estimated from such pairs. Results
            have the intensity scale of the high-resolution images.

    >>> JointModel(2, n_components=8, sampling="stride", blur=1.0).model.dim
    51
    """

    kind = "joint-model"
    default_tuning_kind = "joint"
    model: MixtureModel
    operator: Downsample
    tuning: JointTuning | None
    relation: PairCalibration | None = None

    def __init__(
        self,
        scale: int,
        n_components: int = 256,
        family: str = "student-t",
        *,
        sampling: SamplingMode = "bicubic",
        blur: float = 0.0,
        sigma: float = 0.0,
        paired: bool = False,
        ndim: int = 2,
    ) -> None:
        super().__init__()
        if check_count("scale", scale, MAX_SCALE) < 2 or ndim not in (2, 3):
            raise ValueError(f"scale must be at least 2 and ndim 2 or 3, got scale={scale}, ndim={ndim}")
        if family not in FAMILIES:
            raise ValueError(f"family must be one of {list(FAMILIES)}, got {family!r}")
        if not 0 <= sigma < torch.inf:
            raise ValueError(f"sigma must be finite and at least 0, got {sigma}")
        self.operator = Downsample(int(scale), sampling, float(blur))
        self.scale, self.family, self.sigma = int(scale), family, float(sigma)
        self.paired, self.ndim = paired, ndim
        self.size, self.centre_size = _GEOMETRY_BY_NDIM[ndim].size, _GEOMETRY_BY_NDIM[ndim].centre_size
        self.low_dim, self.high_dim = compute_row_dims(self.scale, ndim)
        self.model = FAMILIES[family](n_components, self.low_dim + self.high_dim, zero_mean=True)

    def config(self) -> dict[str, Any]:
        degradation = {**asdict(self.operator), "sigma": self.sigma, "paired": self.paired}
        return {
            "n_components": self.model.n_components,
            "family": self.family,
            **degradation,
            "ndim": self.ndim,
        }

    def build_description(self, describe_density: Callable[[Any], Any]) -> dict[str, Any]:
        relation = self.relation and self.relation._asdict()
        return super().build_description(describe_density) | {"relation": relation}

    @classmethod
    def from_description(cls, description: dict[str, Any], build_density: Callable[[Any], Any]) -> JointModel:
        joint = cls(**description["config"])
        joint.tuning = joint.blank_tuning() if description["tuned"] else None
        if description["relation"]:
            joint.relation = PairCalibration(**description["relation"])
        return joint

    def get_summary(self) -> dict[str, str]:
        if not self.paired:
            operator = self.operator
            degradation = (
                f"{operator.sampling} sampling, blur {operator.blur:g}, sigma {self.sigma:.4g} of white"
            )
        elif self.relation is None:
            degradation = "learned from pairs"
        else:
            degradation = f"learned from pairs: {self.relation.format_summary(self.scale)}"
        return {"scale": str(self.scale), "degradation": degradation}

    def split_into_patches(self, rows: Tensor) -> dict[str, Tensor]:
        low, high = rows.split([self.low_dim, self.high_dim], 1)
        low = low @ get_detail_basis(1, self.size, self.ndim).to(low)
        return {
            "low_resolution": low.reshape(-1, 1, *[self.size] * self.ndim),
            "added_detail": high.reshape(-1, 1, *[self.centre_size * self.scale] * self.ndim),
        }

    def extra_repr(self) -> str:
        return ", ".join(f"{name}={value!r}" for name, value in self.config().items())

    def blank_tuning(self) -> JointTuning:
        """Return a tuning whose corrections are all zero."""
        return JointTuning(self).to(self.model.device, self.model.dtype)

    def low_basis(self) -> Tensor:
        """Return the matrix that computes l from a patch with each pixel repeated `scale` times per axis."""
        axis_basis = build_dct_basis(self.size).repeat_interleave(self.scale, 1) / self.scale
        return reduce(torch.kron, [axis_basis] * self.ndim)[1:]

    def calibrate(self, images: Any) -> None:
        if not self.paired:
            return
        entries, calibrations, is_in_range = list_images(images, True), [], True
        for index in range(len(entries)):
            entry = entries[index]
            high, _, calibration, _ = self._load_pair(entry)
            calibrations.append(calibration)
            _logger.info("%s: %s", _format_pair_name(entry), calibration.format_summary(self.scale))
            # An integer file cannot store a result outside [0, 1].
            _, low_step = load_training_image(entry[1], 1, self.ndim)
            is_in_range &= not low_step or bool(0 <= high.min() <= high.max() <= 1)
        median = PairCalibration.from_median(calibrations, self.scale)
        has_varying_gain = any(abs(c.gain / median.gain - 1) > _MAX_GAIN_DEVIATION for c in calibrations)
        self.relation = (
            median._replace(gain=1.0, offset=0.0) if has_varying_gain or not is_in_range else median
        )

    def remove_calibration(self) -> JointModel:
        uncalibrated = copy(self)
        uncalibrated.relation = self.relation and PairCalibration.create_identity(self.scale, self.ndim)
        return uncalibrated

    def pairs(self, images: Any, seed: int = 0) -> Iterator[tuple[Tensor, Tensor, float]]:
        """Yield (high, low, quantisation step), as augmented images (1, 1, ...) in the model's units."""
        entries, generator = list_images(images, self.paired), torch.Generator().manual_seed(seed)
        for index in range(len(entries)):
            view_pairs: Iterable[tuple[Tensor, Tensor]]
            if self.paired:
                highs, lows, calibration, step = self._load_pair(entries[index])
                orientations = self._list_orientations()[: math.ceil(_TARGET_VIEW_COUNT / len(entries))]
                if self.relation is None:  # Unaligned pairs have a shift, which a flip would reverse.
                    orientations, step = orientations[:1], step * abs(calibration.gain)
                else:
                    highs, lows = calibration.align_pair(highs, lows, self.scale)
                planes = zip(highs.split(1), lows.split(1), strict=True)
                view_pairs = ((orient(high), orient(low)) for high, low in planes for orient in orientations)
            else:
                highs, step = load_training_image(entries[index], 1, self.ndim)
                view_pairs = (
                    (view, self._degrade_image(view, generator))
                    for view in self._generate_views(highs, index, len(entries))
                    if min(view.shape[2:]) >= self.scale
                )
            for high, low in view_pairs:
                centre, contrast = estimate_intensity_range(low)
                high = crop_to_size(high, [n * self.scale for n in low.shape[2:]])
                high, low = (((x - centre) / contrast).float() for x in (high, low))
                yield high, low, step / float(contrast)

    def _list_orientations(self) -> list[Callable[[Tensor], Tensor]]:
        return [orient for orient, _ in iterate_orientations(self.ndim)]

    def _generate_views(self, planes: Tensor, image_index: int, image_count: int) -> Iterator[Tensor]:
        """Yield flipped and rotated copies of `planes`, at other sampling phases too if data are few."""
        orientations = self._list_orientations()
        phases = list(itertools.product(range(self.scale), repeat=self.ndim))
        view_count = max(
            min(len(orientations), math.ceil(_TARGET_VIEW_COUNT / image_count)),
            _TARGET_PIXEL_COUNT // (image_count * planes.numel()),
        )
        for plane in planes.split(1):
            for view_index in range(min(view_count, len(orientations) * len(phases))):
                view = orientations[(image_index * view_count + view_index) % len(orientations)](plane)
                yield trim_margins(view, [(shift, 0) for shift in phases[view_index // len(orientations)]])

    def _degrade_image(self, high: Tensor, generator: torch.Generator) -> Tensor:
        low = self.operator.A(high)
        return low + self.sigma * torch.randn(low.shape, generator=generator, device="cpu")

    def _load_pair(self, entry: Any) -> tuple[Tensor, Tensor, PairCalibration, float]:
        """Return (high, low, calibration, quantisation step of `high` in the units of `low`)."""
        (high, step), (low, _) = (load_training_image(part, 1, self.ndim) for part in entry)
        if len(low) != len(high) or tuple(n // self.scale for n in high.shape[2:]) != low.shape[2:]:
            sizes = f"{tuple(high.shape[2:])} and {tuple(low.shape[2:])}"
            raise ValueError(f"{_format_pair_name(entry)}: sizes {sizes} do not differ by scale={self.scale}")
        try:
            calibration = PairCalibration.from_pair(high, low, self.scale)
        except ValueError as error:
            raise ValueError(f"{_format_pair_name(entry)}: {error}") from None
        return high, low, calibration, step / abs(calibration.gain)

    def training_rows(self, images: Any, seed: int = 0) -> Patches:
        """Return rows (l, h) at random positions in `images`."""
        scale, ndim = self.scale, self.ndim
        planes = (
            (torch.cat([low[0], unshuffle_pixels(high - self.operator.guess(low), scale)[0]]), step)
            for high, low, step in self.pairs(images, seed)
        )
        # Select, from a patch of all planes, the low-resolution plane and the central high-resolution pixels.
        indices = torch.arange((1 + scale**ndim) * self.size**ndim, device="cpu").view(
            1, -1, *[self.size] * ndim
        )
        margin = (self.size - self.centre_size) // 2
        centre = shuffle_pixels(
            indices[(slice(None), slice(1, None), *[slice(margin, -margin)] * ndim)], scale
        )
        feature_indices = torch.cat([indices[0, 0].flatten(), centre.flatten()])
        return Patches(
            planes,
            self.size,
            augment=False,
            seed=seed,
            feature_indices=feature_indices,
            transform=self._encode_rows,
        )

    def _encode_rows(self, rows: Tensor) -> Tensor:
        with use_full_precision(rows.device):
            return (
                rows @ get_cached_constant(_build_row_basis, self.size, self.ndim, self.high_dim, like=rows).T
            )


def _build_row_basis(size: int, ndim: int, high_dim: int) -> Tensor:
    """Return the matrix that maps l to the DCT basis and leaves h unchanged."""
    return torch.block_diag(get_detail_basis(1, size, ndim), torch.eye(high_dim, device="cpu"))


def _format_pair_name(pair: Any) -> str:
    return "a pair" if isinstance(pair[0], Tensor) else f"{pair[0]} and {pair[1]}"


def unshuffle_pixels(x: Tensor, scale: int) -> Tensor:
    """Reshape (B, 1, scale·n, ...) to (B, scale^ndim, n, ...): `pixel_unshuffle` for any `ndim`."""
    ndim = x.ndim - 2
    cells = x.reshape(len(x), *[part for n in x.shape[2:] for part in (n // scale, scale)])
    return cells.permute(0, *range(2, 2 * ndim + 1, 2), *range(1, 2 * ndim, 2)).flatten(1, ndim)


def shuffle_pixels(x: Tensor, scale: int) -> Tensor:
    """The inverse of `unshuffle_pixels`."""
    ndim = x.ndim - 2
    order = [axis for i in range(1, ndim + 1) for axis in (ndim + i, i)]
    return (
        x.unflatten(1, [scale] * ndim)
        .permute(0, *order)
        .reshape(len(x), 1, *[n * scale for n in x.shape[2:]])
    )


class ExpertTuning(nn.Module):
    """Corrections to the component weights and regressions of one stage, initialised to zero."""

    def __init__(self, component_count: int, input_dim: int, output_dim: int) -> None:
        super().__init__()
        self.log_sharpness = nn.Parameter(torch.zeros(()))
        self.bias = nn.Parameter(torch.zeros(component_count))
        # Its upper triangle multiplies each component's whitener in the scores.
        self.gate = nn.Parameter(torch.zeros(component_count, input_dim, input_dim))
        # Regression coefficients of the whitened inputs.
        self.slopes = nn.Parameter(torch.zeros(component_count, output_dim, input_dim))
        self.shared_slopes = nn.Parameter(torch.zeros(output_dim, input_dim))
        self.window = nn.Parameter(torch.zeros(component_count, output_dim))


class JointTuning(Tuning):
    """Corrections to a joint model's regressions, and a second stage of regressions on their result.

    `gating_mixture`, a mixture on the low frequencies of the first stage's result, weights the second stage.
    """

    kind = "joint"

    def __init__(self, joint: JointModel) -> None:
        super().__init__()
        component_count = joint.model.n_components
        # The side of the second stage's patches, in low-resolution pixels.
        self.size = joint.centre_size + 2 * _SECOND_STAGE_MARGIN
        self.scale, self.ndim = joint.scale, joint.ndim
        self.gating_mixture = FAMILIES["student-t"](
            max(1, component_count // 2), len(self.build_gating_basis()), zero_mean=True
        )
        self.gating_mixture.requires_grad_(False)
        self.first_stage = ExpertTuning(component_count, joint.low_dim, joint.high_dim)
        self.second_stage = ExpertTuning(
            self.gating_mixture.n_components, self.gating_mixture.dim, joint.high_dim
        )

    def build_gating_basis(self) -> Tensor:
        """Return the matrix that maps a high-resolution patch to a row of `gating_mixture`."""
        frequency_count = _GEOMETRY_BY_NDIM[self.ndim].gating_frequency_count
        axis_basis = build_dct_basis(self.size * self.scale)[:frequency_count]
        return reduce(torch.kron, [axis_basis] * self.ndim)[1:] / self.scale ** (self.ndim / 2)
