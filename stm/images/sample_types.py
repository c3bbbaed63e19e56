"""Measure what storing a restored image in an integer type would lose."""

import math
from dataclasses import dataclass, replace

import numpy as np
import torch
from torch import Tensor

from stm.images.picture import Picture

UNIFORM_ROUNDING_ERROR = 1 / math.sqrt(12)  # RMS, in counts.
# Restoration leaves about 0.3 σ of error. Above this σ in counts, rounding adds less than 0.3 dB to that.
MAX_SIGMA_FOR_ROUNDING = 3.5
MIN_SIGMA_FOR_ROUNDING = 0.1  # Counts. Below this the input is clean, and was rounded like the result.
MIN_PHOTOGRAPH_MEDIAN = 1 / 8  # Fraction of white. Detectors' counts usually stay below it.
MIN_DARK_PHOTOGRAPH_MEDIAN = 8  # Counts. An 8-bit image above this is underexposed, not a few photons.
MIN_PHOTON_GAIN = 0.7  # Counts. A photon counter has at least 1, and a blind estimate may be this much lower.
MIN_SATURATED_FRACTION = 1e-3  # A dark photograph has highlights at white; a measurement avoids them.
MAX_NOMINAL_FLOAT = 1.25  # Floats with white at 1 overshoot by less, except for outliers.
MAX_OUTLIER_FRACTION = 0.01


@dataclass(frozen=True)
class Tolerance:
    """Limits on the error of storing a result as integers.

    Attributes:
        rounding_error: The RMS rounding error, as a fraction of the result's contrast.
        contrast_order: The order of the moment that measures contrast. With 1, bright points hardly count.
        clipped_flux: The fraction of the flux above the background that is clipped.
        overshoot: The distance of any value from the type's range, as a fraction of white.
    """

    rounding_error: float
    contrast_order: int
    clipped_flux: float
    overshoot: float

    def is_exceeded_by_rounding(self, values: Tensor, error: float, sigma: float) -> bool:
        """Return whether an RMS `error` matters in `values`, which were restored from noise of `sigma`."""
        if not 0 < sigma < MAX_SIGMA_FOR_ROUNDING:
            return False
        contrast = (values - values.mean()).abs_().pow_(self.contrast_order).mean() ** (
            1 / self.contrast_order
        )
        return bool(error > self.rounding_error * contrast)


# Exceeded by images of under about 50 levels, and by flux errors that photometry would detect.
MEASUREMENT_TOLERANCE = Tolerance(rounding_error=0.03, contrast_order=1, clipped_flux=0.01, overshoot=0.5)
# For outputs that cannot be float. Exceeded by images of under about 10 levels, and by clipped beads.
DISPLAY_TOLERANCE = Tolerance(rounding_error=0.12, contrast_order=2, clipped_flux=0.05, overshoot=math.inf)
# Sharpened highlights and text overshoot white, and clipping them is expected.
PHOTOGRAPH_TOLERANCE = replace(DISPLAY_TOLERANCE, clipped_flux=0.15)


def is_photograph(picture: Picture) -> bool:
    """Return whether the range of the sample type of `picture` is black to white, rather than counts."""
    pixels = picture.pixels
    if picture.header.is_jpeg or picture.is_rgb and picture.dtype == np.uint8:
        return True

    def compute_fraction_above(level: float) -> float:
        return int((pixels >= level).count_nonzero()) / pixels.numel()

    if picture.dtype.kind == "f":
        return compute_fraction_above(MAX_NOMINAL_FLOAT) < MAX_OUTLIER_FRACTION
    # At 16 bits, isolated pixels at white are hot pixels rather than highlights.
    has_highlights = picture.dtype == np.uint8 and compute_fraction_above(1) >= MIN_SATURATED_FRACTION
    return has_highlights or compute_fraction_above(MIN_PHOTOGRAPH_MEDIAN) >= 0.5


def describe_rounding_loss(values: Tensor, sigma: float, tolerance: Tolerance) -> str | None:
    """Describe the effect of rounding `values` (N,), restored from noise of `sigma`, or return None."""
    error = float(values.round().sub_(values).square_().mean().sqrt())
    if not tolerance.is_exceeded_by_rounding(values, error, sigma):
        return None
    return (
        f"round a result with a standard deviation of {float(values.std(correction=0)):.2g} to whole numbers"
    )


def describe_clipping_loss(values: Tensor, dtype: np.dtype, white: int, tolerance: Tolerance) -> str | None:
    """Describe the effect of clipping `values` (N,) to `dtype`, or return None if it is tolerable."""
    # In an unsigned image, negative values are restoration error, which clipping reduces.
    lowest = np.iinfo(dtype).min if dtype.kind == "i" else -math.inf
    excess = values.clamp(float(lowest), float(white)).sub_(values).abs_()
    if not excess.any():
        return None
    flux = (values - values.median().clamp(float(lowest), float(white))).abs_().sum(dtype=torch.float64)
    clipped_flux = float(excess.sum(dtype=torch.float64) / flux)
    if clipped_flux <= tolerance.clipped_flux and excess.max() <= tolerance.overshoot * white:
        return None
    extreme = float(values[excess.argmax()])
    return f"clip values up to {extreme:.5g}, losing {100 * clipped_flux:.3g}% of the flux"
