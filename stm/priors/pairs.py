"""Registration of a low-resolution scan to a high-resolution one: shift, blur, gain, offset and noise."""

import math
from collections.abc import Sequence
from statistics import median
from typing import NamedTuple

import torch
from torch import Tensor

from stm.operators import Downsample
from stm.operators.grid import crop_to_size, get_spatial_axes, shift_subpixel, trim_margins

_MAX_PIXEL_COUNT = 2**16  # Of the central low-resolution crop that is registered. It bounds the time.
_MIN_SIDE = 16  # Smaller images correlate by chance.
_MIN_CORRELATION = 0.6  # Of the band-pass filtered images, for two scans of one scene.
_MAX_SHIFT_FRACTION = 0.2  # Of the side.
_WRAP_MARGIN = 4  # Low-resolution pixels at each border that the FFT's periodic extension corrupts.
_MAX_LBFGS_STEPS, _LBFGS_TOLERANCE = 20, 1e-5
_LOG_EPSILON = 1e-9  # Keeps the loss finite for a perfect correlation.

# In high-resolution pixels:
_OFFSET_TOLERANCE = 1.25  # An instrument's sample offset is at most this far outside a cell's first half.
_MAX_OFFSET_RANGE = 0.5  # Offsets of several pairs within this range are the instrument's.
_HALF_PIXEL_TOLERANCE = 0.1  # A fractional offset this close to a multiple of 0.5 is the instrument's.


class PairCalibration(NamedTuple):
    """high ≈ gain · (low − noise) + offset, once it is blurred and sampled at scale · j + sample_offset.

    Model files store these fields by name.

    Attributes:
        sample_offset: Along each axis, in high-resolution pixels. The centre of a cell is at (scale − 1) / 2.
        blur: The Gaussian's standard deviation, in high-resolution pixels.
        sigma: The standard deviation of the residual, in the units of `low`.
    """

    sample_offset: Sequence[float]
    blur: float
    gain: float
    offset: float
    sigma: float

    @classmethod
    def from_pair(cls, high: Tensor, low: Tensor, scale: int) -> PairCalibration:
        """Register the middle planes of `high` and `low` (B, 1, ...). Raises ValueError if they differ."""
        side_fraction = min(1.0, (_MAX_PIXEL_COUNT / low[0].numel()) ** (1 / (low.ndim - 2)))
        plane_index = len(low) // 2
        margins = [max(0, n - max(2 * _MIN_SIDE, round(side_fraction * n))) // 2 for n in low.shape[2:]]
        high = trim_margins(high[[plane_index]], [(scale * m, scale * m) for m in margins]).double()
        low = trim_margins(low[[plane_index]], [(m, m) for m in margins]).double()
        if min(low.shape[2:]) < _MIN_SIDE or low.std() == 0 or high.std() == 0:
            return cls.create_identity(scale, low.ndim - 2)
        cell_shifts = _estimate_integer_shift(Downsample(scale).A(high), low)
        result = _fit_calibration(*_crop_to_overlap(high, low, scale, cell_shifts), scale)
        offsets = [offset + scale * n for offset, n in zip(result.sample_offset, cell_shifts, strict=True)]
        return result._replace(sample_offset=offsets)

    @classmethod
    def create_identity(cls, scale: int, ndim: int) -> PairCalibration:
        return cls(sample_offset=[(scale - 1) / 2] * ndim, blur=0.0, gain=1.0, offset=0.0, sigma=0.0)

    @classmethod
    def from_median(cls, calibrations: Sequence[PairCalibration], scale: int) -> PairCalibration:
        """Return the median of each field, without the random shifts of the individual specimens."""
        centre, (sample_offsets, *other_fields) = (scale - 1) / 2, zip(*calibrations, strict=True)
        offsets = [_estimate_instrument_offset(axis, centre) for axis in zip(*sample_offsets, strict=True)]
        return cls(offsets, *map(median, other_fields))

    def align_pair(self, high: Tensor, low: Tensor, scale: int) -> tuple[Tensor, Tensor]:
        """Return the overlap of the images in the units of `low`, whose pixels lie at the cell centres."""
        shifts = [offset - (scale - 1) / 2 for offset in self.sample_offset]
        cell_shifts = [round(shift / scale) for shift in shifts]
        high = shift_subpixel(high, [shift - scale * n for shift, n in zip(shifts, cell_shifts, strict=True)])
        high, low = _crop_to_overlap(high, low, scale, cell_shifts)
        return (high - self.offset) / self.gain, low

    def map_to_high_resolution(self, x: Tensor, scale: int) -> Tensor:
        """Apply the shift, gain and offset of the high-resolution instrument to an upscaled image `x`."""
        shifts = [(scale - 1) / 2 - offset for offset in self.sample_offset]
        return self.gain * shift_subpixel(x, shifts) + self.offset

    def format_summary(self, scale: int) -> str:
        shift = ", ".join(f"{offset - (scale - 1) / 2:.2f}" for offset in self.sample_offset)
        return (
            f"shift ({shift}) and blur {self.blur:.2f} in high-resolution pixels, "
            f"high = {self.gain:.3g} low {self.offset:+.3g}, noise {self.sigma:.3g}"
        )


def _estimate_instrument_offset(offsets: Sequence[float], centre: float) -> float:
    """Return the systematic part of the pairs' sample `offsets` along one axis."""
    offset = median(offsets)
    is_consistent = len(offsets) > 1 and max(offsets) - min(offsets) < _MAX_OFFSET_RANGE
    if is_consistent or -_OFFSET_TOLERANCE <= offset <= centre + _OFFSET_TOLERANCE:
        return offset
    # In [−0.75, 0.25), so that −0.5 and 0 are equally far from the ends.
    fraction = (offset - centre + 0.75) % 1 - 0.75
    is_half_pixel_multiple = abs(2 * fraction - round(2 * fraction)) < 2 * _HALF_PIXEL_TOLERANCE
    return centre + fraction if is_half_pixel_multiple else centre


def _crop_to_overlap(
    high: Tensor, low: Tensor, scale: int, cell_shifts: Sequence[int]
) -> tuple[Tensor, Tensor]:
    """Crop both to their common region, where pixel j of `low` shows cell j + `cell_shifts` of `high`."""
    high = crop_to_size(high, [scale * n for n in low.shape[2:]])
    return (
        trim_margins(high, [(scale * max(n, 0), scale * max(-n, 0)) for n in cell_shifts]),
        trim_margins(low, [(max(-n, 0), max(n, 0)) for n in cell_shifts]),
    )


def _compute_frequencies(x: Tensor) -> tuple[Tensor, ...]:
    """Return the frequency along each axis, in radians per pixel, on the grid of the real FFT of `x`."""
    *leading_sizes, last_size = x.shape[2:]
    axes = [torch.fft.fftfreq(n, dtype=x.dtype, device=x.device) for n in leading_sizes]
    axes.append(torch.fft.rfftfreq(last_size, dtype=x.dtype, device=x.device))
    return torch.meshgrid([2 * math.pi * axis for axis in axes], indexing="ij")


def _compute_band_pass_spectrum(x: Tensor) -> Tensor:
    """Return the windowed FFT of `x`, band-pass filtered to suppress shading and noise."""
    x = x - x.mean()
    for axis in get_spatial_axes(x):
        window = torch.hann_window(x.shape[axis], dtype=x.dtype, device=x.device).sqrt()
        x = x * window.view(-1, *[1] * (x.ndim - axis - 1))
    squared_radii = torch.stack(_compute_frequencies(x)).square().sum(0)
    return torch.fft.rfftn(x[0, 0]) * squared_radii.sqrt() * (-squared_radii).exp()


def _estimate_integer_shift(downsampled: Tensor, low: Tensor) -> list[int]:
    """Return the shift, in low-resolution pixels, that maximises the absolute cross-correlation."""
    size, spectra = low.shape[2:], [_compute_band_pass_spectrum(x) for x in (downsampled, low)]
    norms = [torch.fft.irfftn(spectrum, size).norm() for spectrum in spectra]
    correlations = torch.fft.irfftn(spectra[0] * spectra[1].conj(), size).abs() / norms[0] / norms[1]
    max_shifts = [int(_MAX_SHIFT_FRACTION * n) for n in size]
    search_window = tuple(slice(2 * n + 1) for n in max_shifts)
    correlations = correlations.roll(max_shifts, list(range(len(size))))[search_window]
    if correlations.max() < _MIN_CORRELATION:
        raise ValueError(
            f"the two scans do not show the same scene: their correlation is {correlations.max():.2f}, below "
            f"{_MIN_CORRELATION}. A pair may be slightly shifted, but not rotated, mirrored or rescaled"
        )
    peak = torch.unravel_index(correlations.argmax(), correlations.shape)
    return [int(index) - max_shift for index, max_shift in zip(peak, max_shifts, strict=True)]


@torch.enable_grad()
def _fit_calibration(high: Tensor, low: Tensor, scale: int) -> PairCalibration:
    """Fit all fields by least squares, for images that are aligned to within half a cell."""
    ndim, spectrum = low.ndim - 2, torch.fft.rfftn(high[0, 0])
    frequencies = torch.stack(_compute_frequencies(high), -1)
    margins = [(min(_WRAP_MARGIN, n // 4),) * 2 for n in low.shape[2:]]
    observed = trim_margins(low, margins).flatten()
    # The sample offset along each axis, then the blur.
    parameters = high.new_tensor([(scale - 1) / 2] * ndim + [0.5 * scale]).requires_grad_()

    def predict_low() -> Tensor:
        magnitude = (-frequencies.square().sum(-1) * parameters[-1] ** 2 / 2).exp()
        response = torch.polar(magnitude, frequencies @ parameters[:-1])
        sampled = torch.fft.irfftn(spectrum * response, high.shape[2:])[(slice(None, None, scale),) * ndim]
        return trim_margins(sampled, margins).flatten()

    def compute_loss() -> Tensor:
        parameters.grad = None
        correlation = torch.corrcoef(torch.stack([predict_low(), observed]))[0, 1]
        loss = (1 + _LOG_EPSILON - correlation**2).log()
        loss.backward()
        return loss

    optimizer = torch.optim.LBFGS(
        [parameters],
        max_iter=_MAX_LBFGS_STEPS,
        tolerance_change=_LBFGS_TOLERANCE,
        line_search_fn="strong_wolfe",
    )
    optimizer.step(compute_loss)
    predicted = predict_low().detach()
    covariance = torch.cov(torch.stack([predicted, observed]))
    # `low` has the noise, so it is the dependent variable of the regression.
    gain = float(covariance[0, 0] / covariance[0, 1])
    *sample_offset, blur = parameters.tolist()
    offset, sigma = predicted.mean() - gain * observed.mean(), (observed - predicted / gain).std()
    return PairCalibration(sample_offset, abs(blur), gain, float(offset), float(sigma))
