"""Random masks, blurs and downsamplings for batches of square crops, to train a gate on inverse problems."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import NamedTuple

import torch
from torch import Tensor
from torch.fft import irfft2, rfft2

from stm.operators import Downsample, Mask, Operator
from stm.operators.circulant import compute_power_spectrum
from stm.training.simulation.image_filters import MIN_EXPONENT, zoom_images
from stm.training.simulation.random_draws import SeededRandom

_MAX_SHAKE_RADIUS = 10  # pixels
_SHAKE_POINT_COUNT = 40


class Degradation(NamedTuple):
    """An operator A with its noise level, and the same A as a periodic convolution followed by a mask.

    In that form one batched data step serves crops with different kinds of operators.
    """

    operator: Operator
    sigma: Tensor  # (B, 1, 1, 1)
    mask: Tensor  # (B or 1, 1, H, W)
    transfer: Tensor  # (B or 1, 1, H, W // 2 + 1), the convolution's real FFT
    gram_spectrum: Tensor  # the eigenvalues of AAᵀ, in the shape of `transfer`


def propagate_error(error: Tensor, mask: Tensor, transfer: Tensor, inverse_gram: Tensor) -> Tensor:
    """(I − Aᵀ(AAᵀ + ρ)⁻¹A) error: the part of a denoiser's `error` that remains after a data step."""
    size = error.shape[2:]
    measured = mask * irfft2(rfft2(error) * transfer, size)
    return error - irfft2(rfft2(measured) * (transfer.conj() * inverse_gram), size)


@dataclass(frozen=True, eq=False)
class _BatchedBlur(Operator):
    """Periodic convolution with one non-negative kernel of sum 1 per image, given by its real FFT."""

    transfer: Tensor

    def A(self, x: Tensor) -> Tensor:
        return irfft2(rfft2(x) * self.transfer, x.shape[2:])

    def A_adjoint(self, y: Tensor) -> Tensor:
        return irfft2(rfft2(y) * self.transfer.conj(), y.shape[2:])

    def solve(self, y: Tensor, z: Tensor, rho: Tensor) -> Tensor:
        residual = rfft2(y) - self.transfer * rfft2(z)
        return z + irfft2(
            residual * (self.transfer.conj() / (compute_power_spectrum(self.transfer) + rho)), z.shape[2:]
        )

    def guess(self, y: Tensor) -> Tensor:
        return y

    def norm(self, x_like: Tensor) -> float:
        return 1.0


def draw_mask(x: Tensor, rng: SeededRandom) -> Degradation:
    """Draw missing pixels that are scattered, form blobs, or follow a smooth field's zero crossings."""
    draw, plane = rng.create_sampler(x), x[:, :1]
    field = zoom_images(rng.draw_normal(plane), x.shape[2] / draw.uniform(4, 16))
    field = field.abs().where(draw.bernoulli(0.6), field)
    samples = field[..., ::3, ::3].flatten(2)[:, None].sort().values
    threshold = samples.gather(3, (draw.uniform(0.1, 0.3) * samples.shape[3]).long())
    mask = (rng.draw_uniform(plane) > draw.uniform(0.1, 0.85)).where(draw.bernoulli(0.6), field > threshold)
    ones = x.new_ones(1, 1, x.shape[2], x.shape[3] // 2 + 1)
    return Degradation(Mask(mask), _draw_sigma(x, rng, 0.3), mask.to(x), torch.complex(ones, 0 * ones), ones)


def draw_downsampling(x: Tensor, rng: SeededRandom) -> Degradation:
    """Draw one downsampling for the whole batch, or a blur if no scale divides the side of x."""
    scales = [scale for scale in (2, 2, 3, 4) if x.shape[2] % scale == 0]
    if not scales:
        return draw_blur(x, rng)
    scale = rng.choice(scales)
    strided = Downsample(scale, "stride", scale * rng.choice((0.3, 0.5, 0.8)))
    operator = rng.choice((Downsample(scale), Downsample(scale, "fourier", 0.5), strided))
    sample_count, mask = x.shape[2] // scale, torch.zeros_like(x[:1, :1])
    impulse, centre = x.new_zeros(1, 1, sample_count, sample_count), sample_count // 2
    impulse[..., centre, centre].fill_(1)
    mask[..., ::scale, ::scale].fill_(1)
    transfer = rfft2(operator.A_adjoint(impulse).roll((-scale * centre,) * 2, (2, 3))).conj().resolve_conj()
    gram_spectrum = rfft2(mask * irfft2(compute_power_spectrum(transfer), x.shape[2:])).real.relu()
    return Degradation(operator, _draw_sigma(x, rng, 0.8), mask, transfer, gram_spectrum)


def draw_blur(x: Tensor, rng: SeededRandom) -> Degradation:
    """Draw Gaussians of width 0.5 along a camera-shake path, or a single Gaussian of width 0.6 to 2.5."""
    draw, side = rng.create_sampler(x), x.shape[2]
    accelerations = rng.draw_normal(x.new_empty(len(x), 2, _SHAKE_POINT_COUNT, 1))
    path = (accelerations.cumsum(2) + 2 * rng.draw_normal(accelerations[:, :, :1])).cumsum(2)
    path = path - path.mean(2, keepdim=True)
    is_shake = draw.bernoulli(0.6)
    path = path * (is_shake * draw.uniform(2, _MAX_SHAKE_RADIUS) / path.abs().amax((1, 2), keepdim=True))
    width = draw.log_uniform(0.6, 2.5).masked_fill(is_shake, 0.5)
    offsets = (torch.arange(side, device=x.device) + side // 2) % side - side // 2
    rows, columns = (-0.5 * ((offsets - path) / width) ** 2).clamp(min=MIN_EXPONENT).exp().split(1, 1)
    kernel = rows.mT @ columns
    transfer = rfft2(kernel / kernel.sum((2, 3), keepdim=True))
    mask = torch.ones_like(x[:1, :1])
    return Degradation(
        _BatchedBlur(transfer), _draw_sigma(x, rng, 1.0), mask, transfer, compute_power_spectrum(transfer)
    )


def _draw_sigma(x: Tensor, rng: SeededRandom, noisy_fraction: float) -> Tensor:
    """Draw a σ per image, which is 0 with probability 1 − `noisy_fraction`."""
    draw = rng.create_sampler(x)
    sigma = draw.log_uniform(1, 50).where(draw.bernoulli(0.6), draw.log_uniform(1.5, 4)) / 255
    return sigma * draw.bernoulli(noisy_fraction)


# The fraction of a gate's HQS samples that each degradation produces.
DEGRADATION_WEIGHTS: dict[Callable[[Tensor, SeededRandom], Degradation], float] = {
    draw_mask: 0.3,
    draw_downsampling: 0.3,
    draw_blur: 0.4,
}
