"""The input of a restorer: y, the forward operator, and the noise model."""

import logging
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import cached_property, lru_cache
from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import interpolate

from stm.kernels.calls import replay_flat_call
from stm.numerics.linalg import is_traced, promote_to_float32
from stm.numerics.transfers import copy_to_device, copy_to_host
from stm.operators import Identity, Mask, Operator, as_operator
from stm.operators.holes import fill_holes, fill_holes_thin_plate
from stm.restoration.channels import ImageFlags, compute_flag_rows, inspect_images
from stm.restoration.checks import check_images, expand_sigma
from stm.restoration.mosaics import interleave_planes, separate_planes
from stm.restoration.no_data import detect_no_data, find_single_pixels
from stm.restoration.noise.estimation import estimate_noise_models, is_usually_noiseless
from stm.restoration.noise.model import Noise, build_white_noises, stack_white_sigmas
from stm.restoration.noise.outliers import replace_outliers

_MIN_DENSE_OUTLIER_FRACTION = 0.04  # From here on, inpainting the outliers gains over 0.5 dB on photographs.

Sigma = Noise | Sequence[Noise] | Tensor | float | None


@dataclass(frozen=True)
class Measurement:
    """A validated batch of y = Ax + noise, in working precision.

    Attributes:
        y: The measurement, with unobserved entries set to zero, and no-data values and outliers interpolated.
        operator: The forward operator A.
        observed: The boolean mask of y's observed entries, or None if all are observed.
        noises: One `Noise` per image, on the host.
        original: The input y, with unmodified values.
        blank: The boolean mask of no-data pixels in `original`, or None if there are none.
        inspection: A tensor and its image flags, which `get_image_flags` returns while that tensor is y.
        mosaics: The mask (B, 1, ...) of the images that are Bayer mosaics, or None if there are none. In all
            other attributes, their four planes are separated into quadrants. `result` interleaves them again.
        outliers: The boolean mask of the outliers that were interpolated, or None.
        is_noise_estimated: Whether `noises` come from y itself.
    """

    y: Tensor
    operator: Operator
    observed: Tensor | None
    noises: list[Noise]
    original: Tensor
    blank: Tensor | None = None
    inspection: tuple[Tensor, list[ImageFlags]] | None = None
    mosaics: Tensor | None = None
    outliers: Tensor | None = None
    is_noise_estimated: bool = False

    @classmethod
    def of(cls, y: Tensor, operator: Any, sigma: Sigma, ignored: Tensor | None = None) -> Measurement:
        """Validate y. If `sigma` is None, estimate the noise from the pixels outside the mask `ignored`."""
        if not (isinstance(y, Tensor) and y.is_floating_point() and y.ndim not in (4, 5)):
            check_images(y)
        original, y = y, promote_to_float32(y)
        operator = as_operator(operator).simplified(y)
        observed = operator.observed(y)
        y = y if observed is None else y.where(observed, 0)  # unobserved pixels may be NaN
        image_flags = _inspect_values(y, observed)
        mosaics = None
        if type(operator) in (Identity, Mask) and any(image.is_mosaic for image in image_flags):
            mosaics = build_batch_mask([image.is_mosaic for image in image_flags], y)
            y, original = separate_planes(y, mosaics), separate_planes(original, mosaics)
            ignored = None if ignored is None else separate_planes(ignored.expand_as(y), mosaics)
            if observed is not None:
                observed = separate_planes(observed, mosaics)
                operator = Mask(observed)
        inspection = (y, image_flags) if observed is None and y.ndim in (4, 5) else None
        blank = _find_blank_pixels(y, operator, observed, image_flags)
        if blank is not None:
            y, inspection = _fill_pixels(y, blank, observed), None
            single_pixels = find_single_pixels(blank) & ~original.isnan()
        if sigma is None:
            usable = _exclude_pixels(observed, blank, ignored, like=y)
            noises = estimate_noise_models(
                y, usable, is_usually_noiseless(operator), image_flags if usable is None else None
            )
            if blank is not None:  # isolated no-data pixels count as outliers
                fractions = single_pixels.flatten(1).float().mean(1).tolist()
                noises = [
                    replace(n, outliers=max(n.outliers, s)) for n, s in zip(noises, fractions, strict=True)
                ]
            if (logger := logging.getLogger("stm")).isEnabledFor(logging.INFO):
                logger.info("estimated %s", "; ".join(map(str, noises)))
        else:
            noises = _rearrange_profiles(_build_noise_models(sigma, y), mosaics, y, separate_planes)
        outliers = None
        if any(noise.outliers for noise in noises):
            has_outliers = build_batch_mask([bool(noise.outliers) for noise in noises], y)
            blank = None if blank is None else blank & ~(single_pixels & has_outliers)
            whole = y if observed is None else fill_holes(y, observed)
            y = replace_outliers(whole, noises)
            y, outliers = y if observed is None else y.where(observed, 0), y != whole
        return cls(
            y, operator, observed, noises, original, blank, inspection, mosaics, outliers, sigma is None
        )

    def mask_dense_outliers(self) -> Measurement:
        """Return a copy in which replaced outliers are unobserved, in the images that have many of them.

        A prior fills them about 2 dB better than interpolation does, which matters only if they are dense.
        """
        is_dense = [noise.outliers > _MIN_DENSE_OUTLIER_FRACTION for noise in self.noises]
        if self.outliers is None or not any(is_dense) or type(self.operator) not in (Identity, Mask):
            return self
        is_replaced = self.outliers & build_batch_mask(is_dense, self.y)
        observed = ~is_replaced if self.observed is None else self.observed & ~is_replaced
        return replace(self, y=self.y.where(observed, 0), operator=Mask(observed), observed=observed)

    def get_image_flags(self) -> list[ImageFlags] | None:
        """Return the cached flags of the images in `whole`, or None."""
        return self.inspection[1] if self.inspection and self.inspection[0] is self.y else None

    @property
    def whole(self) -> Tensor:
        """y with its unobserved entries interpolated. It is not cached, since it is as large as y."""
        return (
            self.y
            if self.observed is None or self.y.ndim not in (4, 5)
            else fill_holes(self.y, self.observed)
        )

    @cached_property
    def sigma(self) -> Tensor:
        """The standard deviation (B,) of the white noise equivalent to each image's noise."""
        is_plain = all(noise.is_plain for noise in set(self.noises))
        return stack_white_sigmas(self.noises, self.y if is_plain else self.whole)

    def with_white_noise(self, y: Tensor, sigma: Tensor) -> Measurement:
        """Return a copy with the given y and white Gaussian noise of `sigma` (B,)."""
        y = y if self.observed is None else y.where(self.observed, 0)
        return replace(self, y=y, noises=build_white_noises(sigma))

    def result(self, x: Tensor) -> Tensor:
        """Crop x to y's extent, cast it to the input dtype, and copy back noiseless and no-data pixels."""
        x = self.operator.crop(x)
        if self.operator.keeps_pixels and any(noise.is_silent for noise in set(self.noises)):
            is_noiseless = build_batch_mask([noise.is_silent for noise in self.noises], x)
            x = self.y.where(is_noiseless if self.observed is None else is_noiseless & self.observed, x)
        x = x.to(self.original.dtype)
        if self.blank is not None:
            blank, values = (
                interpolate(t.to(x), x.shape[2:], mode="nearest-exact") for t in (self.blank, self.original)
            )
            x = values.where(blank > 0, x)
        return self.interleave_mosaics(x)

    def interleave_mosaics(self, x: Tensor) -> Tensor:
        """Return x, which is laid out like y, in the layout of the input."""
        return x if self.mosaics is None else interleave_planes(x, self.mosaics)


def estimate_noise(y: Tensor, operator: Any = None) -> Noise | list[Noise]:
    """Estimate the noise as restoration does with `sigma=None`: a `Noise`, or a list for a batch.

    Args:
        y: Images (B, C, H, W) or volumes (B, C, D, H, W), in any units.
        operator: The forward operator, if any. Unobserved pixels are excluded.

    >>> noise = estimate_noise(torch.poisson(torch.linspace(5, 50, 128).expand(1, 1, 128, 128)))
    >>> round(noise.gain.item())
    1
    """
    with torch.no_grad():
        measurement = Measurement.of(y, Identity() if operator is None else operator, None)
    noises = _rearrange_profiles(measurement.noises, measurement.mosaics, measurement.y, interleave_planes)
    return noises[0] if len(noises) == 1 else noises


def build_batch_mask(values: list[bool], like: Tensor) -> Tensor:
    """Return one boolean per image as a (B, 1, ...) tensor that broadcasts against `like`."""
    return copy_to_device(torch.tensor(values, device="cpu"), like.device).view(-1, *[1] * (like.ndim - 1))


def _inspect_values(y: Tensor, observed: Tensor | None) -> list[ImageFlags]:
    """Return y's image flags, with one synchronisation. Raise if nothing is observed."""
    if observed is None:
        return inspect_images(y if y.ndim in (4, 5) else y.reshape(1, 1, -1))
    if y.ndim < 2:
        y, observed = y.reshape(1, -1), observed.reshape(1, -1)
    rows, is_observed = copy_to_host(
        replay_flat_call(compute_flag_rows, y.detach(), observed), observed.any()
    )
    if not is_observed:
        raise ValueError("nothing is observed: the mask or operator is zero everywhere")
    return list(map(ImageFlags._make, rows.tolist()))


def _find_blank_pixels(
    y: Tensor, operator: Operator, observed: Tensor | None, image_flags: list[ImageFlags]
) -> Tensor | None:
    """Return the mask of NaN and fill values, or None if there are none. Raise if y cannot be restored."""
    is_image = operator.keeps_places and y.ndim in (4, 5)
    if all(image.is_finite for image in image_flags):
        may_lack_data = is_image and any(image.may_lack_data for image in image_flags)
        return detect_no_data(y, observed) if may_lack_data else None
    is_nan = y.isnan()
    valid = ~is_nan if observed is None else observed & ~is_nan
    if y.isinf().any():
        raise ValueError(
            f"y contains {int(y.isinf().sum())} infinite values: set them to NaN or mask them out"
        )
    if not is_image:
        raise ValueError(f"y contains {int(is_nan.sum())} NaN values: exclude them with a Mask operator")
    if not valid.any():
        raise ValueError("every observed pixel of y is NaN")
    has_fill_value = detect_no_data(y, valid)
    return is_nan if has_fill_value is None else is_nan | has_fill_value


def _rearrange_profiles(
    noises: list[Noise], mosaics: Tensor | None, y: Tensor, rearrange: Callable[[Tensor, Tensor], Tensor]
) -> list[Noise]:
    """Apply `rearrange` to the noise profiles of the images in `mosaics`."""
    if mosaics is None or all(noise.profile is None for noise in noises):
        return noises
    like = torch.empty((), dtype=y.dtype, device="cpu").expand(y.shape)
    return [
        replace(noise, profile=rearrange(noise.resample_profile(like)[0], is_mosaic))
        if is_mosaic and noise.profile is not None
        else noise
        for noise, is_mosaic in zip(noises, mosaics.flatten().cpu(), strict=True)
    ]


def _exclude_pixels(observed: Tensor | None, *excluded_masks: Tensor | None, like: Tensor) -> Tensor | None:
    for mask in excluded_masks:
        if mask is not None:
            observed = ~mask.expand_as(like) if observed is None else observed & ~mask
    return observed


def _fill_pixels(y: Tensor, mask: Tensor, observed: Tensor | None) -> Tensor:
    """Interpolate the pixels of `mask`. A thin plate leaves no crease for a deblurring solver to amplify."""
    return fill_holes_thin_plate(y, ~mask if observed is None else observed & ~mask).where(mask, y)


@lru_cache
@torch.inference_mode(False)
def _get_white_noise(sigma: float, dtype: torch.dtype) -> Noise:
    return build_white_noises(expand_sigma(sigma, torch.empty(1, dtype=dtype, device="cpu")))[0]


def _build_noise_models(sigma: Any, y: Tensor) -> list[Noise]:
    if isinstance(sigma, float | int) and not is_traced():
        return [_get_white_noise(sigma, y.dtype)] * len(y)
    if not isinstance(sigma, Noise) and not (isinstance(sigma, Sequence) and Noise in map(type, sigma)):
        return build_white_noises(expand_sigma(sigma, y))
    noises = list(sigma)
    if len(noises) not in (1, len(y)) or not all(isinstance(noise, Noise) for noise in noises):
        raise ValueError(
            f"sigma must be one Noise, or one for each of {len(y)} images, got {len(noises)} items"
        )
    for noise in noises:
        if y.ndim in (4, 5):
            noise.check_fits(y.shape[1])
        elif not noise.is_plain:
            raise ValueError(f"a measurement of shape {tuple(y.shape)} can only have white Gaussian noise")
    return [noise.on_host() for noise in noises] * (len(y) // len(noises))
