"""The training objective of a gate: clean crops with simulated noise, and recorrupted noisy images."""

import copy
import math
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor

from stm import kernels
from stm.data import Patches
from stm.kernels.graphs import run_with_cuda_graph
from stm.mixtures.scatter import Full
from stm.numerics.linalg import use_full_precision
from stm.numerics.patch_grids import PatchGrid
from stm.numerics.transfers import cast_like
from stm.priors.gate import Gate
from stm.priors.patch_prior import PatchPrior
from stm.restoration.denoisers.gated import GatedDenoiser
from stm.restoration.noise import Noise
from stm.restoration.noise.spectra import SPECTRUM_SIZE
from stm.training.noisy_images import NoisyImage, iterate_noisy_images
from stm.training.simulation import noise_simulators
from stm.training.simulation.degradations import DEGRADATION_WEIGHTS
from stm.training.simulation.noise_simulators import NoiseSimulator, SimulatedSample
from stm.training.simulation.random_draws import SeededRandom
from stm.training.tuning.gate_initialisation import compute_gate_stride, create_gate
from stm.training.tuning.gate_loss import GateLoss, denoise_crops, pad_crops
from stm.training.tuning.gate_optimizer import create_gate_optimizer
from stm.training.tuning.gate_samples import (
    DenoisingSamples,
    HQSSamples,
    create_denoising_samples,
    create_hqs_samples,
    shuffle_samples,
)
from stm.training.tuning.objectives import TuningObjective, create_crop_transform
from stm.training.tuning.optimizers import ScheduledOptimizer

type GateBatch = tuple[Tensor, ...]  # the arguments of `GateLoss`

_FINE_TUNING_LR = 0.005  # the default for a gate that is already trained
# A new gate's scores are also distilled from the density's responsibilities, with a linearly decaying weight.
_DISTILLATION_STEPS, _INITIAL_DISTILLATION_WEIGHT = 200, 0.03
_TEACHER_SIGMA, _TEACHER_TEMPERATURE = 0.03, 2  # both smooth those responsibilities
_VOLUME_CROP_STRIDES = 9  # `GateSettings.crop_strides` in 3-D
_MIN_SIMULATION_SIDE = 2 * SPECTRUM_SIZE  # smaller crops have too few patches to estimate a noise spectrum
_RECORRUPTED_FRACTION = 0.75  # of the crops if all images are noisy; the others keep the gate general
_MAX_NOISY_PIXELS = 2**25  # bounds the memory of the noisy images that are kept for recorruption
_MAX_NOISY_IMAGES_PER_CHUNK = 8  # each needs its own kernel launches
_SAMPLES_PER_HQS_RUN = 3  # of its iterates: fewer need more runs, and more are too correlated
# A chunk is the steps whose crops are simulated together, which amortises the kernel launches. The minimum
# equals the loop's checkpoint interval.
_MIN_CHUNK_STEPS, _MAX_CHUNK_STEPS = 10, 200
_CHUNK_ELEMENTS_PER_BYTE = 1 / 512  # of a GPU's memory; the simulation needs about 50 bytes an element


class _SimulatorWeights(NamedTuple):
    """The relative frequency of a simulator for priors of one and of three channels."""

    grey: int
    colour: int


_SIMULATOR_WEIGHTS: dict[NoiseSimulator, _SimulatorWeights] = {
    noise_simulators.simulate_white_noise: _SimulatorWeights(grey=70, colour=44),
    # Noise that is weaker than the differences between the colour channels.
    partial(noise_simulators.simulate_white_noise, max_sigma=6): _SimulatorWeights(grey=2, colour=12),
    noise_simulators.simulate_scanner: _SimulatorWeights(grey=5, colour=4),
    noise_simulators.simulate_microscope: _SimulatorWeights(grey=17, colour=4),
    noise_simulators.simulate_low_counts: _SimulatorWeights(grey=3, colour=1),
    noise_simulators.simulate_camera: _SimulatorWeights(grey=3, colour=30),
    noise_simulators.simulate_jpeg_file: _SimulatorWeights(grey=3, colour=6),
}


@dataclass(frozen=True)
class GateSettings:
    """Settings that `stm.tune` does not expose.

    Attributes:
        crop_strides: The side of a 2-D crop in patch strides. An odd number needs the minimum of padding.
        hqs_fraction: The fraction of the samples that are iterates of deblurring, inpainting or upscaling.
        denoise: `denoise_crops`, or a compiled equivalent, for the steps with gradients.
    """

    crop_strides: int = 21
    hqs_fraction: float = 0.15
    denoise: Callable[..., Tensor] = denoise_crops


class GateObjective(TuningObjective):
    """Trains a gate on samples that are simulated in advance, in chunks of several steps.

    Attributes:
        noisy_images: The training images with noise that are large enough for recorruption.
        noisy_fraction: The fraction of all training pixels that are in such images.
    """

    def __init__(
        self,
        model: PatchPrior,
        images: Any,
        seed: int,
        sigma: Noise | float | None = None,
        inherit: bool = True,
        settings: GateSettings | None = None,
    ) -> None:
        self.settings, self.is_new_gate = settings or GateSettings(), model.tuning is None
        if not self.is_new_gate:
            self.default_lr = _FINE_TUNING_LR
        self.noisy_images: list[NoisyImage] = []
        self.noisy_fraction = 0.0
        super().__init__(model, images, seed, sigma, inherit)

    def create_crops(self, images: Any) -> Patches:
        prior = self.model
        stride_count = self.settings.crop_strides if prior.ndim == 2 else _VOLUME_CROP_STRIDES
        return Patches(
            self._iterate_clean_images(images),
            compute_gate_stride(prior.size) * stride_count,
            seed=self.seed,
            min_size=prior.size,
            transform=create_crop_transform(prior.channels, prior.ndim),
        )

    def _iterate_clean_images(self, images: Any) -> Iterator[Tensor]:
        """Yield each image denoised and normalised, and update `noisy_images` and `noisy_fraction`."""
        noisy_pixel_count = pixel_count = 0
        for image in map(
            NoisyImage.normalise_intensity, iterate_noisy_images(images, self.model, self.sigma)
        ):
            pixel_count += image.clean.numel()
            if not image.noise.is_silent and min(image.clean.shape[-2:]) >= _MIN_SIMULATION_SIDE:
                if noisy_pixel_count < _MAX_NOISY_PIXELS:
                    self.noisy_images.append(image)
                noisy_pixel_count += image.clean.numel()
            self.noisy_fraction = noisy_pixel_count / pixel_count
            yield image.clean[0]

    def create_tuning(self, is_resuming: bool, seed: int, distributed: bool) -> Gate:
        return create_gate(self.model, seed, self.inherit and not is_resuming)

    def create_optimizer(self, lr: float, step_count: int) -> ScheduledOptimizer:
        return create_gate_optimizer(self.model.tuning.requires_grad_(), lr, step_count)

    def prepare_training(self) -> None:
        like, prior = self.like, self.model
        self.axes, self.crops = prior.axes().to(like), self.crops.to(like.device)
        self.noisy_images = [image.move_to(like.device) for image in self.noisy_images]
        # bfloat16 adds a little noise to the gradient, and halves the time where it is native.
        use_bfloat16 = like.dtype == torch.float32 and self._has_native_bfloat16()
        self.network_like = like.bfloat16() if use_bfloat16 else like
        self.loss: GateLoss | None = None
        # Without the simulators, all samples are denoising under white Gaussian noise.
        self.has_simulators = (
            prior.ndim == 2 and prior.channels in (1, 3) and self.crops.size >= _MIN_SIMULATION_SIDE
        )
        # The gate as it was at the chunk's first step. A resumed run simulates the chunk again with it.
        self.simulation_gate = copy.deepcopy(prior.tuning).requires_grad_(False)
        self.chunk_steps, self.batches = range(0), list[GateBatch]()

    def _has_native_bfloat16(self) -> bool:
        if self.like.is_cuda:
            return torch.cuda.get_device_capability(self.like.device) >= (8, 0)
        is_planar_on_cpu = self.like.is_cpu and self.model.ndim == 2
        # The key exists only on x86.
        return is_planar_on_cpu and bool(torch.cpu.get_capabilities().get("avx512_bf16"))

    def compute_gradient(self, step: int, batch_size: int, optimizer: ScheduledOptimizer) -> Tensor:
        if step not in self.chunk_steps:
            stop = min(step + self._get_chunk_length(step, batch_size), optimizer.step_count)
            self.chunk_steps, self.batches = range(step, stop), []
            self.simulation_gate.load_state_dict(self.model.tuning.state_dict())
        if not self.batches:
            self.batches = self._simulate_chunk(batch_size)
        if self.loss is None:
            self.loss = GateLoss(
                self.model.tuning, self.axes, self.network_like, optimizer.parameters, self.settings.denoise
            )
        return run_with_cuda_graph(self.loss, *self.batches[step - self.chunk_steps.start])

    def state_dict(self) -> dict[str, Any]:
        steps = self.chunk_steps
        if len(steps) <= _MIN_CHUNK_STEPS:  # the chunk ends at this checkpoint
            return {}
        return {
            "chunk_steps": [steps.start, steps.stop],
            "simulation_gate": self.simulation_gate.state_dict(),
        }

    def load_state_dict(self, state: dict[str, Any]) -> None:
        if "chunk_steps" in state:
            self.chunk_steps = range(*state["chunk_steps"])
            self.simulation_gate.load_state_dict(state["simulation_gate"])

    def _get_chunk_length(self, step: int, batch_size: int) -> int:
        """Return a multiple of `_MIN_CHUNK_STEPS`. Early chunks are short, since the gate changes quickly."""
        if not self.like.is_cuda:
            return _MIN_CHUNK_STEPS
        capacity = _CHUNK_ELEMENTS_PER_BYTE * torch.cuda.get_device_properties(self.like.device).total_memory
        step_elements = batch_size * self.model.channels * self.crops.size**self.model.ndim
        length = min(int(capacity / step_elements), _MAX_CHUNK_STEPS, 2 * step)
        return max(1, length // _MIN_CHUNK_STEPS) * _MIN_CHUNK_STEPS

    @torch.no_grad()
    def _simulate_chunk(self, batch_size: int) -> list[GateBatch]:
        """Return a batch for each of `chunk_steps`."""
        steps, device = self.chunk_steps, self.like.device
        rng = SeededRandom(self.derive_seed(steps.start), device)
        # Each step has one of two counts of HQS samples, so that two CUDA graphs serve all steps.
        expected_count = self.has_simulators * self.settings.hqs_fraction * batch_size * len(steps)
        hqs_counts = rng.draw_counts([1.0] * len(steps), int(expected_count + rng.random()))
        denoising_counts = [batch_size - count for count in hqs_counts]
        first_crop_index = steps.start * batch_size
        network_like = self.like if kernels.is_fused(self.like) else self.network_like
        denoiser = GatedDenoiser.from_gate(self.axes, self.simulation_gate, network_like)
        with use_full_precision(device):
            denoising_samples = self._simulate_denoising(first_crop_index, sum(denoising_counts), rng)
            columns = [tensor.split(denoising_counts) for tensor in denoising_samples]
            if any(hqs_counts):
                first_crop_index += len(denoising_samples.noisy)
                hqs_samples = self._simulate_hqs(denoiser, first_crop_index, sum(hqs_counts), rng)
                columns += [tensor.split(hqs_counts) for tensor in hqs_samples]
        batches = [
            batch if hqs_count else batch[: len(DenoisingSamples._fields)]
            for batch, hqs_count in zip(zip(*columns, strict=True), hqs_counts, strict=True)
        ]
        return self._append_teacher_targets(denoiser, batches) if self.is_new_gate else batches

    def _extract_crops(self, first_index: int, counts: Sequence[int]) -> tuple[Tensor, ...]:
        indices = torch.arange(first_index, first_index + sum(counts), device=self.crops.pixels.device)
        return cast_like(self.crops[indices], self.like).split(list(counts))

    def _simulate_denoising(self, first_crop_index: int, count: int, rng: SeededRandom) -> DenoisingSamples:
        samples = self._generate_noisy_crops(first_crop_index, count, rng)
        return shuffle_samples([create_denoising_samples(sample, rng) for sample in samples], rng)

    def _generate_noisy_crops(
        self, first_crop_index: int, count: int, rng: SeededRandom
    ) -> Iterator[SimulatedSample]:
        """Yield `count` crops in total, as one batch per noise source."""
        if not (self.has_simulators and count):
            [crops] = self._extract_crops(first_crop_index, [count])
            yield noise_simulators.simulate_white_noise(crops, rng)
            return
        if self.noisy_images:
            fraction = _RECORRUPTED_FRACTION * self.noisy_fraction
            images = rng.sample(self.noisy_images, min(len(self.noisy_images), _MAX_NOISY_IMAGES_PER_CHUNK))
            count, *crop_counts = rng.draw_counts(
                [1 - fraction, *[fraction / len(images)] * len(images)], count
            )
            for image, crop_count in zip(images, crop_counts, strict=True):
                if crop_count:
                    yield image.draw_recorrupted_crops(self.crops.size, crop_count, rng, self.like.dtype)
        if count:
            is_grey = self.model.channels == 1
            counts = rng.draw_counts(
                [w.grey if is_grey else w.colour for w in _SIMULATOR_WEIGHTS.values()], count
            )
            groups = zip(_SIMULATOR_WEIGHTS, self._extract_crops(first_crop_index, counts), strict=True)
            yield from (simulate(crops, rng) for simulate, crops in groups if len(crops))

    def _simulate_hqs(
        self, denoiser: GatedDenoiser, first_crop_index: int, count: int, rng: SeededRandom
    ) -> HQSSamples:
        counts = rng.draw_counts(list(DEGRADATION_WEIGHTS.values()), count)
        crops = self._extract_crops(first_crop_index, [math.ceil(n / _SAMPLES_PER_HQS_RUN) for n in counts])
        denoise = partial(denoise_crops, denoiser)
        groups = [
            create_hqs_samples(clean, draw_degradation(clean, rng), denoise, sample_count, rng)
            for draw_degradation, clean, sample_count in zip(DEGRADATION_WEIGHTS, crops, counts, strict=True)
            if sample_count
        ]
        return shuffle_samples(groups, rng)

    def _append_teacher_targets(self, denoiser: GatedDenoiser, batches: list[GateBatch]) -> list[GateBatch]:
        """Append the density's responsibilities for the clean patches, times their weight in the loss."""
        distilled_batches = batches[: max(0, _DISTILLATION_STEPS - self.chunk_steps.start)]
        if not distilled_batches:
            return batches
        prior, shape = self.model, denoiser.shape
        mixture, clean_index = prior.tunable().mixture(), DenoisingSamples._fields.index("clean")
        noise = (_TEACHER_SIGMA * prior.contrast) ** 2 * torch.eye(mixture.dim, device=mixture.scatter.device)
        teacher = replace(mixture, structure=Full(mixture.scatter + noise.to(mixture.scatter)))
        for index, batch in enumerate(distilled_batches):
            # `clean` has the same index in `DenoisingSamples` and in the `HQSSamples` that may follow them.
            clean = torch.cat(batch[clean_index :: len(DenoisingSamples._fields)])
            tiles, targets = pad_crops(denoiser, clean * prior.contrast)[0], []
            for stage, offset in zip(prior.tuning.stages, denoiser.grid_offsets, strict=True):
                region = denoiser.crop_to_grid(tiles, offset)
                rows = prior.encode(PatchGrid(region.shape, shape.size, shape.stride).extract_patches(region))
                logits = teacher.log_joint(rows)[:, stage.component_indices] / _TEACHER_TEMPERATURE
                targets.append(logits.softmax(1).unflatten(0, (len(clean), -1)))
            weight = _INITIAL_DISTILLATION_WEIGHT * (1 - self.chunk_steps[index] / _DISTILLATION_STEPS)
            batches[index] = (*batch, weight * torch.stack(targets, 1))
        return batches
