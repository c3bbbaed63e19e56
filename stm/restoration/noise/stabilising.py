"""Variance stabilisation: a transform after which noise has variance one, and its unbiased inverse."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import cached_property

import torch
from torch import Tensor

from stm.kernels import is_fused
from stm.kernels.calls import replay_flat_call
from stm.numerics.linalg import get_widest_float_dtype, may_contain_true
from stm.numerics.transfers import cast_like, copy_to_device
from stm.restoration.noise.chunking import map_strips
from stm.restoration.noise.model import Noise

_MIN_SIGMA_PER_JPEG_STEP = 0.2  # The minimum σ, in JPEG quantisation steps.
_ANSCOMBE_OFFSET = 3 / 8  # Saved gates were trained on images stabilised with this value.
_MIN_MEAN_INCREMENT = 1e-3  # Between nodes of the bias table; the mean saturates beyond a clipping limit.
_MAX_DEVIATIONS = 30.0  # Beyond this many standard deviations, a Gaussian tail counts as zero.
# The bias table's nodes are _NODE_SCALE · sinh(u) for evenly spaced u: from −4 to 329 standard deviations.
_NODE_COUNT = 49
_NODE_ARGUMENT_RANGE = (-2.6, 7)
_NODE_SCALE = 0.6
# The quadrature over photon counts covers over 5 standard deviations on each side of the mean.
_POISSON_NODE_COUNT = 32
_POISSON_NODES_BELOW_MEAN = 14
_POISSON_NODES_PER_DEVIATION = 2.5
_READ_NOISE_NODE_COUNT = 17
_READ_NOISE_RANGE = (-4, 4)  # In standard deviations.


def stabilise_variance(
    y: Tensor, noises: Noise | Sequence[Noise]
) -> tuple[Tensor, Callable[[Tensor], Tensor]]:
    """Return `y` transformed to noise variance one, and the inverse transform for the denoised result."""
    stabiliser = Stabiliser.from_noises(list(noises))
    if not is_fused(y) or stabiliser.clipping is None and not stabiliser.gain.any():
        return stabiliser.stabilise(y)
    # The bias table is then computed on the device, in a CUDA graph.
    parameters = stabiliser.copy_parameters(y.device)
    stabilised = replay_flat_call(_apply_transform, y, *parameters)
    return stabilised, lambda t: replay_flat_call(_apply_inverse, t, y, *parameters)


def _apply_transform(y: Tensor, *parameters: Tensor) -> Tensor:
    return Stabiliser(*parameters).stabilise(y)[0]


def _apply_inverse(t: Tensor, y: Tensor, *parameters: Tensor) -> Tensor:
    return Stabiliser(*parameters).stabilise(y)[1](t)


def add_quantisation_noise(sigma: Tensor, quantisation: Tensor | float) -> Tensor:
    """Return `sigma` clamped to at least the error of JPEG steps of size `quantisation`."""
    return sigma.clamp(min=_MIN_SIGMA_PER_JPEG_STEP * quantisation)


@dataclass(frozen=True)
class Stabiliser:
    """The generalised Anscombe transform of images (B, C, ...), continued linearly below the offset.

    A denoiser estimates the mean of the transformed pixel, which is not the transform of the mean. So the
    inverse is that of x ↦ E[transform(y) | x], with the mean over photon counts, read noise and clipping.
    No method synchronises with a device that has float64.

    Attributes:
        sigma, gain, offset: As in `Noise`, each (B or 1, C or 1), on the images' device or on the host.
        clipping: The lowest and the highest recorded value (B or 1, 2), each possibly infinite, or None.
    """

    sigma: Tensor
    gain: Tensor
    offset: Tensor
    clipping: Tensor | None = None

    @classmethod
    def from_noises(cls, noises: Sequence[Noise]) -> Stabiliser:
        """Create the transform for a batch with one `Noise` per image."""
        sigmas = [add_quantisation_noise(noise.sigma, noise.quantisation) for noise in noises]
        columns = sigmas, [noise.gain for noise in noises], [noise.offset for noise in noises]
        sigma, gain, offset = (torch.stack(torch.broadcast_tensors(*column)) for column in columns)
        if not any(noise.is_clipped for noise in noises):
            return cls(sigma, gain, offset)
        limits = torch.tensor([noise.clipping for noise in noises], dtype=torch.float64, device="cpu")
        return cls(sigma, gain, offset, limits)

    def copy_parameters(self, device: torch.device) -> list[Tensor | None]:
        """Return the constructor's arguments on `device`."""
        fields = self.sigma, self.gain, self.offset, self.clipping
        return [None if t is None else copy_to_device(t, device) for t in fields]

    def stabilise(self, y: Tensor) -> tuple[Tensor, Callable[[Tensor], Tensor]]:
        """Return the transformed `y` and the inverse transform. A noiseless channel maps to 0 and back."""
        is_noiseless = (self.sigma == 0) & (self.gain == 0)
        if not may_contain_true(is_noiseless):
            return self(y), self.invert_transform
        regularised = replace(self, sigma=self.sigma.masked_fill(is_noiseless, 1))
        mask = _broadcast_to_images(is_noiseless, y) > 0
        return regularised(y).masked_fill(mask, 0), lambda t: y.where(mask, regularised.invert_transform(t))

    @cached_property
    def dark_sigma(self) -> Tensor:
        """The σ assumed at and below `offset`, including Anscombe's correction."""
        return torch.hypot(self.sigma, math.sqrt(_ANSCOMBE_OFFSET) * self.gain.to(self.sigma))

    def standardise(self, y: Tensor) -> Tensor:
        """Return (y − `offset`) / `dark_sigma`, the linear part of the transform."""
        return (y - _broadcast_to_images(self.offset, y)) / _broadcast_to_images(self.dark_sigma, y)

    def __call__(self, y: Tensor) -> Tensor:
        dark_sigma, signal = _broadcast_to_images(self.dark_sigma, y), self.standardise(y)
        if not may_contain_true(self.gain != 0):
            return signal
        return (
            2
            * signal
            / (((signal * (_broadcast_to_images(self.gain, y) / dark_sigma)).relu() + 1).sqrt() + 1)
        )

    def invert_algebraically(self, t: Tensor) -> Tensor:
        quarter_gain, dark_sigma, offset = (
            _broadcast_to_images(value, t) for value in (self.gain / 4, self.dark_sigma, self.offset)
        )
        return ((t * quarter_gain).relu() + dark_sigma) * t + offset

    def invert_transform(self, t: Tensor, table: tuple[Tensor, Tensor] | None = None) -> Tensor:
        """Return the x with E[transform(y) | x] = `t`. `table` is a precomputed `tabulate_bias()`."""
        is_biased = self.clipping is not None or may_contain_true(self.gain != 0)
        columns = [cast_like(column, t) for column in table or self.tabulate_bias()] if is_biased else []

        def invert_strip(strip: Tensor) -> Tensor:
            unbiased = strip + _interpolate_rows(strip, *columns) if is_biased else strip
            return self.clamp_to_limits(self.invert_algebraically(unbiased))

        return map_strips(invert_strip, t)

    def add_clipping_bias(self, x: Tensor) -> Tensor:
        """Return E[y | x], which differs from `x` near a clipping limit."""
        if self.clipping is None:
            return x
        means, corrections = self._tabulate_clipping_bias(x)
        return x - _interpolate_rows(x, (means + corrections).cummax(2).values, corrections)

    def remove_clipping_bias(self, mean: Tensor) -> Tensor:
        """Return the x between the clipping limits with E[y | x] = `mean`."""
        if self.clipping is None:
            return mean
        return self.clamp_to_limits(mean + _interpolate_rows(mean, *self._tabulate_clipping_bias(mean)))

    def clamp_to_limits(self, x: Tensor) -> Tensor:
        return x if self.clipping is None else x.clamp(*_broadcast_to_images(self.clipping, x).split(1, 1))

    def _tabulate_clipping_bias(self, like: Tensor) -> tuple[Tensor, Tensor]:
        """Return E[y | x] and x minus it, in the units of y."""
        regularised = replace(self, sigma=self.sigma.masked_fill(self.dark_sigma == 0, 1))
        means, corrections = (cast_like(t, like) for t in regularised.tabulate_bias(is_linear=True))
        scale, offset = (_broadcast_to_images(t.detach(), means) for t in (self.dark_sigma, self.offset))
        return means * scale + offset, corrections * scale

    @torch.no_grad()
    def tabulate_bias(self, is_linear: bool = False) -> tuple[Tensor, Tensor]:
        """Return non-decreasing E[transform(y) | x] and transform(x) minus it, (B or 1, C or 1, nodes).

        If `is_linear`, the table is for `standardise` instead of the transform.
        """
        device = self.sigma.device
        device = device if get_widest_float_dtype(device) == torch.float64 else torch.device("cpu")
        like = torch.empty((), dtype=torch.float64, device=device)
        parameters = (cast_like(t, like) for t in (self.sigma, self.gain, self.offset))
        sigma, gain, offset = torch.broadcast_tensors(*parameters)
        float64_stabiliser = Stabiliser(
            sigma, gain, offset, None if self.clipping is None else cast_like(self.clipping, like)
        )
        # The nodes are offsets from zero or from a clipping limit, and densest there.
        arguments = torch.linspace(*_NODE_ARGUMENT_RANGE, _NODE_COUNT, dtype=like.dtype, device=device)
        nodes = arguments.sinh() * _NODE_SCALE
        signal_nodes = nodes.where(gain[..., None] >= 0, -nodes.flip(0))
        if float64_stabiliser.clipping is None:
            means = nodes = signal_nodes
        else:
            limits = float64_stabiliser.clipping[:, None]
            low, high = float64_stabiliser(limits).where(limits.isfinite(), limits).split(1, 2)
            nodes = torch.cat(torch.broadcast_tensors(signal_nodes, low + nodes, high - nodes), 2)
            is_valid = (low - 1 < nodes) & (nodes < high + 1)
            nodes = nodes.where(is_valid, nodes.where(is_valid, math.inf).amin(2, keepdim=True)).sort().values
            means = nodes + _compute_rectified_mean(low - nodes) - _compute_rectified_mean(nodes - high)
        if may_contain_true(float64_stabiliser.gain != 0):
            transform = float64_stabiliser.standardise if is_linear else float64_stabiliser
            x = float64_stabiliser.invert_algebraically(nodes)
            means = float64_stabiliser._compute_poisson_means(x, transform).where(gain[..., None] != 0, means)
            nodes = transform(x) if is_linear else nodes
        # A node at which the mean has saturated is replaced by the last one at which it had not.
        is_increasing = means > means.cummax(2).values.roll(1, 2) + _MIN_MEAN_INCREMENT
        indices = (torch.arange(means.shape[2], device=device) * is_increasing).cummax(2).values
        return means.gather(2, indices), (nodes - means).gather(2, indices)

    def _compute_poisson_means(self, x: Tensor, transform: Callable[[Tensor], Tensor]) -> Tensor:
        """Return E[`transform`(y) | x] at `x` (B, C, n) by quadrature; NaN if gain is 0."""
        x = x[..., None]
        sigma, gain, offset = (_broadcast_to_images(t, x) for t in (self.sigma, self.gain, self.offset))
        rate = ((x - offset) / gain).relu()
        stride = (rate.sqrt() / _POISSON_NODES_PER_DEVIATION).ceil().clamp(min=1)
        min_count = (rate - _POISSON_NODES_BELOW_MEAN * stride).floor().relu()
        counts = min_count + stride * torch.arange(_POISSON_NODE_COUNT, device=x.device)
        probabilities = (counts.xlogy(rate) - (counts + 1).lgamma()).softmax(3)
        read_noise = torch.linspace(
            *_READ_NOISE_RANGE, _READ_NOISE_NODE_COUNT, dtype=x.dtype, device=x.device
        )
        samples = (x + gain * (counts - rate))[..., None] + sigma[..., None] * read_noise
        return (
            (transform(self.clamp_to_limits(samples)) * (-(read_noise**2) / 2).softmax(0)).sum(4)
            * probabilities
        ).sum(3)


def _broadcast_to_images(parameter: Tensor, images: Tensor) -> Tensor:
    """Return `parameter` (B or 1, C or 1) with the dtype, device and number of axes of `images`."""
    return cast_like(parameter, images)[(..., *[None] * (images.ndim - 2))]


def _compute_rectified_mean(mean: Tensor) -> Tensor:
    """Return E[max(`mean` + z, 0)] for a standard normal z."""
    mean = mean.clamp(min=-_MAX_DEVIATIONS)
    return mean * torch.special.ndtr(mean) + (-(mean**2) / 2).exp() / math.sqrt(2 * math.pi)


def _interpolate_rows(t: Tensor, nodes: Tensor, values: Tensor) -> Tensor:
    """Interpolate `values` linearly at `t` (B, C, ...), constant beyond the `nodes`, which may repeat."""
    nodes, values = (table.expand(*t.shape[:2], -1) for table in (nodes, values))
    widths = nodes.diff(append=nodes[..., -1:])
    slopes = (values.diff(append=values[..., -1:]) / widths).where(widths > 0, 0)
    rows = t.flatten(2).clamp(nodes[..., :1], nodes[..., -1:]).contiguous()
    indices = torch.searchsorted(nodes[..., 1:].contiguous(), rows.detach(), right=True)
    intercepts = (values - slopes * nodes).gather(2, indices)
    return torch.addcmul(intercepts, slopes.gather(2, indices), rows).view(t.shape)
