"""`stm.Noise`: the noise model of one image."""

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, fields, replace
from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import interpolate

from stm.numerics.linalg import is_traced
from stm.numerics.transfers import cast_like
from stm.restoration.noise.spectra import compute_equivalent_white_sigma, compute_neighbour_correlation

MAX_OUTLIER_FRACTION = 0.5  # Exclusive; outliers are detected only as a minority of the pixels.
_PER_CHANNEL_FIELDS = ("sigma", "gain", "offset")


@dataclass(frozen=True, eq=False)
class Noise:
    """The noise in an image, in that image's units. At brightness x its variance is σ² + gain · (x − offset).

    Args:
        sigma: The standard deviation at and below `offset`. One number, or one for each channel.
        gain: The value that one photon adds, given like `sigma`. With 0 there is no shot noise. It is
            negative if light lowers the values, as in a film negative; `offset` is then an upper bound.
        offset: The black level, given like `sigma`.
        spectrum: The relative power (n, n) at k/2n cycles per pixel, vertically and horizontally, or one
            such table for each channel. Its scale is ignored. None is white.
        chroma: For noise correlated across RGB channels, the power (2, n, n) of R − B and of R − 2G + B. The
            `spectrum` is then that of R + G + B, on the same scale; all three axes are normalised.
        outliers: The fraction of pixels that are hot or dead. If it is not 0, they are detected and replaced.
        clipping: The lowest and the highest value that was recorded; either may be infinite.
        quantisation: JPEG's step at the lowest frequencies, or 0.
        profile: A factor on the standard deviation that depends on the position: (h, w), (C, h, w) or
            (C, D, h, w). It is interpolated to the image's height and width. None is stationary noise.

    >>> print(Noise(sigma=3, gain=2, offset=100))
    sigma 3, gain 2 above 100, white
    """

    sigma: Any = 0.0
    gain: Any = 0.0
    offset: Any = 0.0
    spectrum: Any = None
    chroma: Any = None
    outliers: float = 0.0
    clipping: tuple[float, float] = (-math.inf, math.inf)
    quantisation: float = 0.0
    profile: Any = None

    def __post_init__(self) -> None:
        for name in _PER_CHANNEL_FIELDS:
            object.__setattr__(
                self, name, _parse_channel_values(name, getattr(self, name), signed=name != "sigma")
            )
        lengths = [len(getattr(self, name)) for name in _PER_CHANNEL_FIELDS]
        if len(set(lengths) - {1}) > 1:
            raise ValueError(f"sigma, gain and offset have different numbers of channels: {lengths}")
        for name in ("spectrum", "chroma"):
            if getattr(self, name) is not None:
                object.__setattr__(self, name, _parse_spectra(name, getattr(self, name)))
        if self.spectrum is not None and not self.spectrum.flatten(1).any(1).all():
            zero_channels = (~self.spectrum.flatten(1).any(1)).nonzero().flatten().tolist()
            raise ValueError(f"spectrum must not be zero everywhere, but is in channels {zero_channels}")
        if self.chroma is not None and (
            self.spectrum is None
            or len(self.spectrum) > 1
            or self.chroma.shape != (2, *self.spectrum[0].shape)
        ):
            spectrum_shape = None if self.spectrum is None else tuple(self.spectrum.shape)
            raise ValueError(
                "chroma needs one spectrum (n, n) and must be (2, n, n), "
                f"got chroma {tuple(self.chroma.shape)} and spectrum {spectrum_shape}"
            )
        if not 0 <= self.outliers < MAX_OUTLIER_FRACTION:
            raise ValueError(
                f"outliers must be a fraction from 0 to under {MAX_OUTLIER_FRACTION}, got {self.outliers}"
            )
        if not (isinstance(self.clipping, Sequence) and len(self.clipping) == 2):
            raise TypeError(f"clipping must be a pair (lowest, highest), got {self.clipping!r}")
        if not self.clipping[0] < self.clipping[1]:
            raise ValueError(f"clipping must go from a lower to a higher value, got {self.clipping}")
        if not 0 <= self.quantisation < math.inf:
            raise ValueError(f"quantisation must be finite and not negative, got {self.quantisation}")
        if self.profile is not None:
            object.__setattr__(self, "profile", _parse_profile(self.profile))

    @property
    def is_plain(self) -> bool:
        """Whether the noise is white Gaussian, with the same σ in every channel."""
        has_other_terms = self.outliers or self.quantisation or self.is_clipped or self.spectrum is not None
        is_varying = self.profile is not None or self.sigma.numel() > 1
        return not (has_other_terms or is_varying or _has_nonzero(self.gain))

    @property
    def is_silent(self) -> bool:
        """Whether the noise is zero: `sigma`, `gain` and `quantisation` are all 0."""
        return not (_has_nonzero(self.sigma) or _has_nonzero(self.gain) or self.quantisation)

    @property
    def is_clipped(self) -> bool:
        return any(map(math.isfinite, self.clipping))

    def variance(self, x: Tensor) -> Tensor:
        """Return the variance at each pixel of the clean images `x` (B, C, ...), before clipping."""
        sigma, gain, offset = self.per_channel(x)
        variance = sigma**2 + (gain * (x - offset)).relu()
        return variance if self.profile is None else variance * self.resample_profile(x).square()

    def resample_profile(self, x: Tensor) -> Tensor:
        """Return `profile`, or 1 without one, as a view (1, C, ...) with the size of the images `x`."""
        profile = x.new_ones(1, 1) if self.profile is None else cast_like(self.profile, x)
        if profile.shape[-2:] != x.shape[-2:]:
            planes = interpolate(profile.reshape(-1, 1, *profile.shape[-2:]), x.shape[-2:], mode="bilinear")
            profile = planes.view(*profile.shape[:-2], *x.shape[-2:])
        if profile.ndim == 3 and x.ndim == 5:
            profile = profile[:, None]
        sizes = zip(profile.shape[::-1], x.shape[::-1], strict=False)
        if profile.ndim >= x.ndim or any(size not in (1, expected) for size, expected in sizes):
            raise ValueError(
                f"profile of shape {tuple(self.profile.shape)} does not fit images of shape {tuple(x.shape)}"
            )
        return profile.expand(1, *x.shape[1:])

    def white_sigma(self, y: Tensor) -> Tensor:
        """Return the σ of the white Gaussian noise that best approximates this noise in the image `y`."""
        if self.is_plain:
            return cast_like(self.sigma[0], y)
        powers = self.powers()
        power_ratio = 1.0 if powers is None else float(compute_equivalent_white_sigma(powers).square().mean())
        return (power_ratio * self.variance(y).mean() + torch.finfo(y.dtype).tiny).sqrt()

    def per_channel(self, x: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        """Return `sigma`, `gain` and `offset`, shaped to broadcast against the images `x`."""
        sigma, gain, offset = (
            cast_like(getattr(self, name), x).view(-1, *[1] * (x.ndim - 2)) for name in _PER_CHANNEL_FIELDS
        )
        return sigma, gain, offset

    def on_host(self) -> Noise:
        """Return this noise with its tensors on the CPU, where reading needs no sync. Gradients flow."""
        host_fields: dict[str, Any] = {
            name: t.cpu() for name, t in vars(self).items() if isinstance(t, Tensor) and not t.is_cpu
        }
        return replace(self, **host_fields) if host_fields else self

    def check_fits(self, channels: int) -> None:
        """Raise a ValueError unless this noise applies to an image with `channels` channels."""
        counts = {len(t) for t in (self.sigma, self.gain, self.offset, self.spectrum) if t is not None} - {1}
        if mismatched_counts := (counts | (set() if self.chroma is None else {3})) - {channels}:
            raise ValueError(
                f"the noise is for {mismatched_counts.pop()} channels, but the image has {channels}"
            )

    def powers(self) -> Tensor | None:
        """Return the spectra (1 or C, n, n) with mean one; with `chroma`, those of the 3 colour axes."""
        if self.chroma is not None:
            spectra = torch.cat([self.spectrum, self.chroma])
            return spectra / spectra.mean()
        return None if self.spectrum is None else self.spectrum / self.spectrum.mean((1, 2), keepdim=True)

    def channel(self, index: int) -> Noise:
        """Return the marginal noise of channel `index`."""
        channel_fields = {
            name: getattr(self, name)[index % len(getattr(self, name))] for name in _PER_CHANNEL_FIELDS
        }
        if (powers := self.powers()) is not None:
            channel_fields["spectrum"] = (
                powers[index % len(powers)] if self.chroma is None else powers.mean(0)
            )
        if self.profile is not None and self.profile.ndim > 2:
            channel_fields["profile"] = self.profile[index % len(self.profile)][None]
        return replace(self, **channel_fields, chroma=None)

    def unbounded(self) -> Noise:
        """Return a copy without outliers and clipping, so that its mean is zero."""
        return replace(self, outliers=0.0, clipping=(-math.inf, math.inf))

    def scaled(self, factor: float, shift: float = 0.0) -> Noise:
        """Return the noise of `factor` · y + `shift`, for `factor` > 0."""
        low, high = (factor * value + shift for value in self.clipping)
        return replace(
            self,
            sigma=factor * self.sigma,
            gain=factor * self.gain,
            offset=factor * self.offset + shift,
            clipping=(low, high),
            quantisation=factor * self.quantisation,
        )

    def __iter__(self) -> Iterator[Noise]:
        """Yield this noise, so that it can be used as the list of noises of a batch of one image."""
        yield self

    def __len__(self) -> int:
        return 1

    def __getitem__(self, index: int) -> Noise:
        return [self][index]

    def __repr__(self) -> str:
        return f"Noise({self})"

    def __str__(self) -> str:
        parts = [f"sigma {_format_channel_values(self.sigma)}"]
        if self.gain.any():
            gain, offset = _format_channel_values(self.gain), _format_channel_values(self.offset)
            parts.append(f"gain {gain} {'above' if (self.gain >= 0).all() else 'below'} {offset}")
        if (powers := self.powers()) is not None:
            parts.append(f"neighbour correlation {compute_neighbour_correlation(powers).item():.2f}")
        elif self.sigma.any() or self.gain.any():
            parts.append("white")
        if self.profile is not None:
            parts.append(f"times {self.profile.min():.2g} to {self.profile.max():.2g} across the frame")
        if self.outliers:
            parts.append(f"{100 * self.outliers:.2g}% outliers")
        if self.is_clipped:
            parts.append("clipped at " + " and ".join(f"{v:.5g}" for v in self.clipping if math.isfinite(v)))
        if self.quantisation:
            parts.append(f"JPEG steps of {self.quantisation:.3g}")
        return ", ".join(parts)


_DEFAULTS = {field.name: field.default for field in fields(Noise)}


def build_unchecked_noise(sigma: Tensor, gain: Tensor, offset: Tensor, **other_fields: Any) -> Noise:
    """Build a `Noise` from valid fields in their stored shapes. Validation would dominate a batch's time."""
    noise = object.__new__(Noise)
    vars(noise).update(_DEFAULTS, sigma=sigma, gain=gain, offset=offset, **other_fields)
    return noise


def build_white_noises(sigmas: Tensor) -> list[Noise]:
    """Return a white Gaussian `Noise` for each of `sigmas` (B,), without validation."""
    zero = torch.zeros(1, dtype=torch.float64, device="cpu")
    return [build_unchecked_noise(sigma, zero, zero) for sigma in sigmas.cpu().split(1)]


def stack_white_sigmas(noises: Sequence[Noise], y: Tensor) -> Tensor:
    """Return `white_sigma` (B,) for each of the images `y`. `noises` must be on the host."""
    distinct = set(noises)
    if not all(noise.is_plain for noise in distinct):
        return torch.stack(
            [noise.white_sigma(image) for noise, image in zip(noises, y.split(1), strict=True)]
        )
    if len(distinct) == 1 and not (noises[0].sigma.requires_grad or is_traced()):
        return y.new_full((len(noises),), noises[0].sigma.item())  # Needs no copy to the device.
    return cast_like(torch.cat([noise.sigma for noise in noises]), y)


def _has_nonzero(values: Tensor) -> bool:
    return bool(values if values.numel() == 1 else values.any())


def _parse_tensor(name: str, value: Any, signed: bool = False) -> Tensor:
    try:
        values = (
            value if isinstance(value, Tensor) else torch.tensor(value, dtype=torch.float64, device="cpu")
        )
    except (TypeError, ValueError, RuntimeError) as error:
        raise TypeError(f"{name} must be numbers, got {value!r}") from error
    is_valid = values.isfinite() & (signed or values >= 0)
    if not is_valid.all():
        requirement = "finite" if signed else "finite and not negative"
        raise ValueError(f"{name} must be {requirement}, got {values[~is_valid][0].item():g}")
    return values if values.is_floating_point() else values.float()


def _parse_channel_values(name: str, value: Any, signed: bool) -> Tensor:
    values = _parse_tensor(name, value, signed)
    if values.ndim > 1 or values.numel() == 0:
        raise ValueError(
            f"{name} must be one number or one for each channel, got shape {tuple(values.shape)}"
        )
    return values.reshape(-1)


def _parse_spectra(name: str, value: Any) -> Tensor:
    values = _parse_tensor(name, value)
    if values.ndim not in (2, 3) or values.numel() == 0 or values.shape[-1] != values.shape[-2]:
        raise ValueError(f"{name} must be (n, n) or (channels, n, n), got shape {tuple(values.shape)}")
    return values.reshape(-1, *values.shape[-2:])


def _parse_profile(value: Any) -> Tensor:
    values = _parse_tensor("profile", value)
    if values.ndim not in (2, 3, 4) or values.numel() == 0:
        raise ValueError(
            f"profile must be (h, w), (C, h, w) or (C, D, h, w), got shape {tuple(values.shape)}"
        )
    return values


def _format_channel_values(values: Tensor) -> str:
    texts = [f"{value:.4g}" for value in values.tolist()]
    return texts[0] if len(set(texts)) == 1 else " / ".join(texts)
