"""Downsampling along one axis: the map, its adjoint, and interpolation back to the fine grid."""

import numpy as np
import torch
from torch import Tensor

from stm.numerics.transfers import cast_like
from stm.operators.grid import PaddingMode, build_axis_index, pad_axis, pad_axis_adjoint


def evaluate_cubic_kernel(offsets: np.ndarray) -> np.ndarray:
    """Return Keys' interpolation kernel with a = −1/2 at `offsets`."""
    t = np.abs(offsets)
    return np.select([t <= 1, t < 2], [(1.5 * t - 2.5) * t**2 + 1, ((2.5 - 0.5 * t) * t - 4) * t + 2])


class TapSampler:
    """A short filter evaluated at every `scale`-th position."""

    def __init__(self, scale: int, blur: np.ndarray, antialias: bool) -> None:
        self.scale = scale
        self.padding_mode: PaddingMode = "repeat" if antialias else "reflect"
        centre = (scale - 1) / 2 if antialias else 0
        pixels = np.arange(-2 * scale, 3 * scale)
        self.cubic_taps = evaluate_cubic_kernel((pixels - centre) / scale)
        taps = np.convolve(self.cubic_taps / scale if antialias else pixels == 0, blur)
        self.taps = [(t, float(weight)) for t, weight in enumerate(taps) if weight]
        self.margin = 2 * scale + len(blur) // 2

    def sample(self, x: Tensor, axis: int) -> Tensor:
        n = x.shape[axis]
        padded = pad_axis(x, axis, self.margin, self.margin, self.padding_mode)
        y = torch.zeros_like(x[self._build_strided_index(axis, 0, n)])
        for start, weight in self.taps:
            y.add_(padded[self._build_strided_index(axis, start, n)], alpha=weight)
        return y

    def sample_adjoint(self, y: Tensor, axis: int) -> Tensor:
        padded = self._scatter_taps(y, axis, self.taps, self.margin)
        return pad_axis_adjoint(padded, axis, self.margin, self.margin, self.padding_mode)

    def interpolate(self, y: Tensor, axis: int) -> Tensor:
        taps = [(t, float(weight)) for t, weight in enumerate(self.cubic_taps) if weight]
        padded = self._scatter_taps(pad_axis(y, axis, 2, 2, self.padding_mode), axis, taps, 2 * self.scale)
        return padded.narrow(axis, 4 * self.scale, self.scale * y.shape[axis])

    def _scatter_taps(self, y: Tensor, axis: int, taps: list[tuple[int, float]], margin: int) -> Tensor:
        n = self.scale * y.shape[axis]
        padded = y.new_zeros(*y.shape[:axis], n + 2 * margin, *y.shape[axis + 1 :])
        for start, weight in taps:
            padded[self._build_strided_index(axis, start, n)].add_(y, alpha=weight)
        return padded

    def _build_strided_index(self, axis: int, start: int, n: int) -> tuple[slice, ...]:
        return build_axis_index(axis, slice(start, start + n, self.scale))


class FourierSampler:
    """A periodic blur, followed by truncation of the spectrum."""

    def __init__(self, scale: int, blur: np.ndarray) -> None:
        self.scale = scale
        self.blur = blur

    def sample(self, x: Tensor, axis: int) -> Tensor:
        n = x.shape[axis] // self.scale
        low_frequencies = torch.fft.rfft(x.movedim(axis, -1))[..., : n // 2 + 1]
        return torch.fft.irfft(low_frequencies * self._compute_response(n, x), n).movedim(-1, axis)

    def sample_adjoint(self, y: Tensor, axis: int) -> Tensor:
        return self._zero_pad_spectrum(y, axis, self._compute_response(y.shape[axis], y) * self.scale)

    def interpolate(self, y: Tensor, axis: int) -> Tensor:
        return self._zero_pad_spectrum(y, axis, self.scale)

    def _zero_pad_spectrum(self, y: Tensor, axis: int, gain: Tensor | float) -> Tensor:
        n = y.shape[axis]
        spectrum = torch.fft.rfft(y.movedim(axis, -1)) * gain
        if n % 2 == 0 and self.scale > 1:
            spectrum[..., -1] /= 2  # The Nyquist term splits between two frequencies of the fine grid.
        return torch.fft.irfft(spectrum, self.scale * n).movedim(-1, axis)

    def _compute_response(self, n: int, like: Tensor) -> Tensor:
        offsets = np.arange(len(self.blur)) - len(self.blur) // 2
        angles = 2 * np.pi * np.arange(n // 2 + 1) / (self.scale * n)
        return cast_like(torch.from_numpy(np.cos(np.outer(angles, offsets)) @ self.blur / self.scale), like)


Sampler = TapSampler | FourierSampler
