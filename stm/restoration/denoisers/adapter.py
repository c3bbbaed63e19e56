"""Adapts images in any units and with any channel count to a prior's denoiser."""

from functools import partial
from typing import NamedTuple, Protocol

import torch
from torch import Tensor

from stm.kernels.calls import replay_flat_call
from stm.priors.image_model import compute_unit
from stm.priors.patch_prior import PatchPrior
from stm.restoration.batching import concatenate_images, get_batch_size
from stm.restoration.denoisers.volumes import denoise_by_slices
from stm.restoration.progress import track_progress

_MIN_SIGMA = 1e-4  # in a prior's units; smaller σ has no visible effect, and 1/σ² could overflow


class PriorDenoiser(Protocol):
    def __call__(self, y: Tensor, sigma: Tensor, spectrum: Tensor | None = None, shift: int = 0) -> Tensor:
        """Denoise y (B, ...) in the prior's units, given σ (1 or B,) and spectra (1 or B, C, n, n).

        `shift` offsets the patch grids.
        """


class ImageDenoiser(NamedTuple):
    """A prior's denoiser for batches (B, C, ...), which it splits into parts of `channels` channels.

    It compares by value, so equal instances reuse the same CUDA graphs.

    Attributes:
        channels, ndim, size, contrast: The prior's.
        data_range: The distance from black to white, or None to estimate it.
        has_equal_channels: Whether all channels of an image are equal, including their noise.
        shift_period: The period of `prior_denoiser` in `shift` if a CUDA graph can capture it, else None.
    """

    prior_denoiser: PriorDenoiser
    channels: int
    ndim: int
    size: int
    contrast: float
    data_range: float | None
    has_equal_channels: bool
    shift_period: int | None

    def denoise(
        self,
        x: Tensor,
        sigma: Tensor,
        *,
        units: Tensor | None = None,
        shift: int = 0,
        powers: Tensor | None = None,
        has_chroma: bool = False,
    ) -> Tensor:
        """Remove noise of standard deviation `sigma` (B,) from x.

        Args:
            units: From `compute_units`, by default those of x.
            powers: Each image's `Noise.powers`, stacked, or None for white noise.
            has_chroma: Whether those are along the opponent colour axes.
        """
        if self.shift_period is None:
            return self._denoise(x, sigma, units, shift, powers, has_chroma)
        shift %= self.shift_period
        return replay_flat_call(ImageDenoiser._denoise, self, x, sigma, units, shift, powers, has_chroma)

    def compute_units(self, x: Tensor, sigma: Tensor, range_factor: Tensor | None = None) -> Tensor:
        """Return each part's divisor. `range_factor` (B,) converts `data_range` to x's units."""
        parts, data_range = self._split_parts(x), self.data_range
        if data_range and range_factor is not None:
            return compute_unit(
                parts,
                _repeat_per_part(sigma, parts),
                _repeat_per_part(data_range * range_factor, parts),
                self.contrast,
            )
        return compute_unit(parts, _repeat_per_part(sigma, parts), data_range, self.contrast)

    def _denoise(
        self,
        x: Tensor,
        sigma: Tensor,
        units: Tensor | None,
        shift: int,
        powers: Tensor | None,
        has_chroma: bool,
    ) -> Tensor:
        parts, units = self._split_parts(x), self.compute_units(x, sigma) if units is None else units
        scaled_sigmas = (_repeat_per_part(sigma, parts) / units).clamp(min=_MIN_SIGMA)
        spectra, units = self._build_spectra(x, powers, has_chroma), units.view(-1, *[1] * (x.ndim - 1))
        denoise, batch_size = partial(self.prior_denoiser, shift=shift), get_batch_size(parts)
        if x.ndim - 2 > self.ndim:
            denoise, batch_size = partial(denoise_by_slices, denoise, min_depth=self.size), 1
        results = []
        for start in track_progress(range(0, len(parts), batch_size)):
            batch = slice(start, start + batch_size)
            # Only the correction is rescaled, so pixels with a zero correction are returned exactly.
            # No name holds the scaled or the denoised images, which halves the copies of a large one.
            part, unit, spectrum = parts[batch], units[batch], None if spectra is None else spectra[batch]
            correction = denoise(part / unit, scaled_sigmas[batch], spectrum).addcdiv(part, unit, value=-1)
            results.append(torch.addcmul(part, correction, unit))
        result = concatenate_images(results)
        return (
            result.mean(1, keepdim=True).expand_as(x).contiguous()
            if self.has_equal_channels
            else result.reshape(x.shape)
        )

    def _split_parts(self, x: Tensor) -> Tensor:
        if self.has_equal_channels and self.channels == 3:
            return x.expand(-1, 3, *x.shape[2:])
        if self.has_equal_channels and self.channels == 1:
            return x.mean(1, keepdim=True)
        return x.reshape(-1, self.channels, *x.shape[2:])

    def _build_spectra(self, x: Tensor, powers: Tensor | None, has_chroma: bool) -> Tensor | None:
        """Return the spectra (parts, channels, n, n) for `prior_denoiser`, or None for white noise."""
        if self.has_equal_channels and self.channels > 1:  # all of the noise is in the brightness
            brightness = x.new_ones(len(x), 1, 1, 1) if powers is None else powers.mean(1, keepdim=True)
            return torch.cat([3 * brightness, 0 * brightness, 0 * brightness], 1)
        if powers is None:
            return None
        if self.channels > 1:
            return powers if has_chroma else powers.mean(1, keepdim=True).expand(-1, self.channels, -1, -1)
        powers = powers.mean(1, keepdim=True) if has_chroma else powers
        return (
            powers[:, :1]
            if self.has_equal_channels
            else powers.expand(-1, x.shape[1], -1, -1).flatten(0, 1)[:, None]
        )


def _repeat_per_part(values: Tensor, parts: Tensor) -> Tensor:
    """Repeat each image's value once for each of its `parts`."""
    if len(values) == len(parts):
        return values
    return values[:, None].expand(-1, len(parts) // len(values)).flatten()


def check_prior_compatible(prior: PatchPrior | None, x: Tensor) -> None:
    if prior is None:
        return
    if (
        (prior.channels, x.shape[1]) != (3, 1)
        and prior.channels not in (1, x.shape[1])
        or prior.ndim > x.ndim - 2
    ):
        kind = "images" if prior.ndim == 2 else "volumes"
        raise ValueError(f"the prior is for {prior.channels}-channel {kind}, not for shape {tuple(x.shape)}")
