"""Training images that contain noise, which a prior must not learn."""

import logging
import os
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from stm.data.sources import list_images, load_training_image
from stm.numerics.contrast import estimate_intensity_range
from stm.numerics.transfers import cast_like, copy_to_device
from stm.priors.patch_prior import PatchPrior
from stm.restoration.noise import Noise
from stm.restoration.noise.estimation import estimate_noise_models
from stm.restoration.noise.outliers import replace_outliers
from stm.restoration.noise.simulation import simulate_noisy_images
from stm.restoration.tasks import denoise
from stm.training.simulation.noise_simulators import ShotNoise, SimulatedSample
from stm.training.simulation.random_draws import SeededRandom

# The fraction of the removed noise that is added back, as a substitute for the detail that denoising removed.
_RESIDUAL_NOISE_FRACTION = 0.15
_RECORRUPTION_SCALE = 0.5  # the σ of the added noise, relative to the image's
_NOISY_TARGET_WEIGHT = 0.5  # of the recorrupted image in the target; the denoised image has the remainder
_MAX_BEST_QUALITY_PIXELS = 2**22  # bounds the time: further images are denoised with quality="default"


class NoisyImage(NamedTuple):
    """An image (1, C, ...), its denoised estimate, and its noise model. Without noise, `clean` is `noisy`."""

    noisy: Tensor
    clean: Tensor
    noise: Noise

    @classmethod
    @torch.no_grad()
    def from_tensor(
        cls, y: Tensor, sigma: Noise | float | None, device: torch.device, best_quality: bool
    ) -> NoisyImage:
        """Denoise `y` on `device`. If `sigma` is None, the noise is estimated."""
        if sigma is None:
            [noise] = estimate_noise_models(y, None, ignore_weak_noise=True)
        else:
            noise = sigma if isinstance(sigma, Noise) else Noise(sigma)
        if noise.is_silent:
            return cls(y, y, noise)
        clean = denoise(y, noise, quality="best" if best_quality else "default", device=device)
        return cls(replace_outliers(y, noise), clean, noise)

    def normalise_intensity(self) -> NoisyImage:
        """Return a float32 copy whose estimated intensity range is [0, 1]."""
        centre, contrast = map(float, estimate_intensity_range(self.clean))
        noisy, clean = (((x - centre) / contrast + 0.5).float() for x in (self.noisy, self.clean))
        return NoisyImage(noisy, clean, self.noise.scaled(1 / contrast, 0.5 - centre / contrast))

    def move_to(self, device: torch.device) -> NoisyImage:
        noisy, clean = (copy_to_device(x, device) for x in (self.noisy, self.clean))
        return NoisyImage(noisy, clean, self.noise.on_host())

    def draw_recorrupted_crops(
        self, side: int, count: int, rng: SeededRandom, dtype: torch.dtype
    ) -> SimulatedSample:
        """Return `count` random crops with added noise, and targets whose noise is independent of theirs.

        The error against such a target has the gradient of the true error (Pang, Zheng, Quan and Ji 2021).
        """
        offsets = torch.arange(side, device=self.clean.device)
        corners = ([rng.randint(0, n - side) for _ in range(count)] for n in self.clean.shape[2:])
        rows, columns = (
            copy_to_device(torch.tensor(starts, device="cpu"), offsets.device)[:, None] + offsets
            for starts in corners
        )
        y, x = (
            image[0, :, rows[:, :, None], columns[:, None]].transpose(0, 1).to(dtype).contiguous()
            for image in (self.noisy, self.clean)
        )
        noise = self.noise
        added_noise = simulate_noisy_images(x, noise.unbounded(), rng.generator) - x
        variance_ratio = 1 + _RECORRUPTION_SCALE**2
        sigma, gain = noise.sigma.mean() * variance_ratio**0.5, noise.gain.mean() * variance_ratio
        shot_noise = ShotNoise(
            *(cast_like(value, x).expand(count, 1, 1, 1) for value in (sigma, gain, noise.offset.mean()))
        )
        target = x.lerp(y - added_noise / _RECORRUPTION_SCALE, _NOISY_TARGET_WEIGHT)
        recorrupted = y + _RECORRUPTION_SCALE * added_noise
        return SimulatedSample(x, recorrupted, shot_noise, is_white=noise.spectrum is None, target=target)


def iterate_noisy_images(images: Any, prior: PatchPrior, sigma: Noise | float | None) -> Iterator[NoisyImage]:
    entries, pixel_count = list_images(images), 0
    for index in range(len(entries)):
        for y in load_training_image(entries[index], prior.channels, prior.ndim)[0].split(1):
            pixel_count += y.numel()
            best_quality = pixel_count <= _MAX_BEST_QUALITY_PIXELS
            yield NoisyImage.from_tensor(y, sigma, prior.model.device, best_quality)


class DenoisedImages(Sequence[Any]):
    """Training images that are denoised on access. An entry without noise is returned unchanged."""

    def __init__(self, images: Any, prior: PatchPrior, sigma: Noise | float | None) -> None:
        self.entries, self.prior, self.sigma = list_images(images), prior, sigma

    def __len__(self) -> int:
        return len(self.entries)

    def __getitem__(self, index: Any) -> Any:
        entry, prior = self.entries[index], self.prior
        batch = load_training_image(entry, prior.channels, prior.ndim)[0]
        images = [
            NoisyImage.from_tensor(y, self.sigma, prior.model.device, best_quality=False)
            for y in batch.split(1)
        ]
        if all(image.noise.is_silent for image in images):
            return entry
        name = entry if isinstance(entry, str | os.PathLike) else f"image {index}"
        logging.getLogger("stm.training").info("allowing for noise in %s: %s", name, images[0].noise)
        return torch.cat([image.clean.lerp(image.noisy, _RESIDUAL_NOISE_FRACTION) for image in images])
