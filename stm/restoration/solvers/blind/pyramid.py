"""One scale of the crops, extended to a periodic grid on which blurs are Fourier multipliers."""

import math
from dataclasses import dataclass
from functools import cached_property

import torch
from torch import Tensor
from torch.fft import irfft2, rfft2
from torch.nn.functional import pad

from stm.operators.circulant import compute_power_spectrum, find_fast_fft_length
from stm.operators.grid import zero_pad_to_size
from stm.restoration.solvers.blind.crops import Crops, reduce_images

MODEL_VARIANCE = 0.012**2  # The assumed error of the blur model in a linear deconvolution.
_GRADIENT_VARIANCE = 0.002  # Of a photograph, for the Gaussian prior of `deconvolve_linearly`.
_IMPUTATION_STEP_COUNT = 6
_MIN_LAPLACIAN = 1e-5  # Gives the mean a finite variance.
_MIN_GRADIENT_ENERGY = 1e-8
_FILTER_CORNER_FREQUENCY = 0.3  # In radians per pixel. The scene filter is flat below it.


def compute_gradients(x: Tensor) -> Tensor:
    """Return the periodic forward differences (N, 2, H, W) of x (N, 1, H, W)."""
    return torch.cat([x.roll(-1, -1) - x, x.roll(-1, -2) - x], 1)


def apply_gradient_adjoint(gradients: Tensor) -> Tensor:
    horizontal, vertical = gradients.split(1, 1)
    return horizontal.roll(1, -1) - horizontal + vertical.roll(1, -2) - vertical


def compute_squared_norms(gradients: Tensor) -> Tensor:
    horizontal, vertical = gradients.split(1, 1)
    return torch.addcmul(horizontal * horizontal, vertical, vertical)


def smooth_periodically(x: Tensor, neighbour_weight: float) -> Tensor:
    """Return the weighted 3×3 means of x. A `neighbour_weight` of one is a box filter."""
    for axis in -1, -2:
        x = x.add(x.roll(1, axis) + x.roll(-1, axis), alpha=neighbour_weight)
    return x / (1 + 2 * neighbour_weight) ** 2


def compute_transfer(kernel: Tensor, period: tuple[int, int]) -> Tensor:
    """Return the real FFT of a square `kernel` of odd side, whose centre is moved to the origin."""
    side = len(kernel)
    padded = pad(kernel, (0, period[1] - side, 0, period[0] - side))
    return rfft2(padded.roll((-(side // 2), -(side // 2)), (0, 1)))


@dataclass(frozen=True)
class Level:
    """The crops at one scale. All images are (N, 1, *period).

    Attributes:
        scale: The size relative to the crops'.
        kernel_side: The odd side of a kernel at this scale.
        y: The crops in the leading block, and a linear ramp between their opposite borders elsewhere.
        is_observed: 1 in that block, else 0.
        is_reliable: 1 where the gradients of `y` follow the blur model, else 0.
        noise_variance: Of `y`.
    """

    scale: float
    kernel_side: int
    y: Tensor
    is_observed: Tensor
    is_reliable: Tensor
    noise_variance: Tensor

    @classmethod
    def from_crops(cls, crops: Crops, scale: float, max_size: int) -> Level:
        y, is_reliable = reduce_images(crops.pixels, scale), reduce_images(crops.is_reliable, scale)
        kernel_side = 2 * math.ceil((max_size * scale - 1) / 2) + 1
        period = [find_fast_fft_length(side + kernel_side // 2) for side in y.shape[2:]]
        is_observed = zero_pad_to_size(torch.ones_like(y), period)
        is_reliable = zero_pad_to_size(is_reliable[..., :-1, :-1].round(), period)
        for length in reversed(period):
            ramp = torch.linspace(0, 1, length - y.shape[-1] + 2, dtype=y.dtype, device=y.device)[1:-1]
            y = torch.cat([y, y[..., -1:].lerp(y[..., :1], ramp)], -1).mT
        return cls(scale, kernel_side, y.contiguous(), is_observed, is_reliable, (crops.sigma * scale) ** 2)

    @property
    def period(self) -> tuple[int, int]:
        return self.y.shape[2], self.y.shape[3]

    @cached_property
    def frequencies(self) -> tuple[Tensor, Tensor]:
        """The vertical (H, 1) and horizontal (W // 2 + 1,) frequencies, in radians per pixel."""
        rows, columns = (
            torch.arange(length, dtype=self.y.dtype, device=self.y.device) * (2 * math.pi / length)
            for length in self.period
        )
        return rows[:, None], columns[: len(columns) // 2 + 1]

    @cached_property
    def laplacian(self) -> Tensor:
        """The power spectrum of `compute_gradients`."""
        rows, columns = ((2 * (frequency / 2).sin()).square() for frequency in self.frequencies)
        return rows + columns + _MIN_LAPLACIAN

    @cached_property
    def gradient_energy(self) -> Tensor:
        """The mean squared gradient of `y` at its reliable pixels."""
        energies = compute_squared_norms(compute_gradients(self.y)) * self.is_reliable
        return energies.sum() / self.is_reliable.sum().clamp(min=1) + _MIN_GRADIENT_ENERGY

    @cached_property
    def filter_basis(self) -> Tensor:
        """Flattened smooth spectra: four functions of the radius, and six harmonics of the orientation."""
        (rows, columns), radius = self.frequencies, self.laplacian.sqrt() / 2
        floored = self.laplacian + _FILTER_CORNER_FREQUENCY**2
        cosine, sine = 2 * (columns.cos() - rows.cos()) / floored, 2 * rows.sin() * columns.sin() / floored
        radial = [torch.ones_like(radius), floored.log() / 2, radius, radius.square()]
        angular = [cosine, sine, cosine * radius, sine * radius, cosine**2 - sine**2, cosine * sine]
        return torch.stack(radial + angular).flatten(1)

    def invert_spectrum(self, spectrum: Tensor) -> Tensor:
        return irfft2(spectrum, self.period)

    def compute_gradient_errors(self, predicted_spectrum: Tensor) -> Tensor:
        return compute_gradients(self.y - self.invert_spectrum(predicted_spectrum))

    def integrate_gradients(self, gradients: Tensor) -> Tensor:
        """Return the spectrum of the image whose gradients are nearest to `gradients`."""
        return rfft2(apply_gradient_adjoint(gradients)) / self.laplacian

    def deconvolve_linearly(self, transfer: Tensor) -> Tensor:
        """Return the spectrum of the Wiener estimate. The unobserved border is imputed."""
        penalty = (self.noise_variance + MODEL_VARIANCE) / _GRADIENT_VARIANCE * self.laplacian
        wiener_filter = transfer.conj() / (compute_power_spectrum(transfer) + penalty)
        spectrum = wiener_filter * rfft2(self.y)
        for _ in range(_IMPUTATION_STEP_COUNT):
            prediction = self.invert_spectrum(transfer * spectrum)
            spectrum = wiener_filter * rfft2(prediction.lerp(self.y, self.is_observed))
        return spectrum
