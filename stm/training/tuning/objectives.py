"""Training objectives of `stm.tune`: each degrades crops, restores them, and measures the error."""

import math
from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from stm.data import Patches
from stm.data.sources import iterate_normalised_images
from stm.fitting.fit import fit_rows
from stm.fitting.options import FitOptions
from stm.numerics.patch_grids import PatchGrid
from stm.numerics.private_generator import PrivateGenerator
from stm.priors.joint_model import JointTuning, shuffle_pixels, unshuffle_pixels
from stm.priors.stage_tuning import SIGMA_RANGE
from stm.priors.tuning import Tuning
from stm.restoration.denoisers.ungated import UngatedDenoiser
from stm.restoration.noise import Noise
from stm.restoration.solvers.joint_regression import JointUpscaler
from stm.training.simulation.random_draws import SeededRandom
from stm.training.tuning.optimizers import ScheduledAdam, ScheduledOptimizer

ERROR_FLOOR_FRACTION = 0.05  # `BatchLoss.error_floor` in denoising, relative to the noise variance
_JOINT_ERROR_FLOOR = (3 / 255) ** 2  # an RMS error of 3 grey levels
_PSNR_EPSILON = 1e-10  # limits the reported PSNR to 100 dB
_SEED_STRIDE = 1_000_003  # two seeds have no step seed in common in runs shorter than this
_GOLDEN_RATIO_CONJUGATE = 0.6180339887  # its multiples modulo 1 cover [0, 1) evenly in any few steps
_ROUNDING_SIGMA = 0.25 / 255  # approximates the quantisation noise of an 8-bit file
# The side of a crop in patch sides: for an ungated prior by its `ndim`, and for a joint model.
_UNGATED_CROP_PATCHES, _JOINT_CROP_PATCHES = {2: 10, 3: 6}, 5
# The fit of a joint tuning's gating mixture: its rows per component and dimension, and their upper bound.
_GATING_ROWS_PER_DIM, _MAX_GATING_ROWS = 50, 400_000
_GATING_FIT_STEPS = 60
_GATING_CHUNK_SIZE = 16  # crops per upscaler call, which bounds the memory


class BatchLoss(NamedTuple):
    """The loss is mean(log(errors + error_floor)) + penalty."""

    errors: Tensor  # (B,), each crop's mean squared error
    error_floor: Tensor | float  # limits the weight of crops whose error is negligible
    penalty: Tensor | float = 0.0

    def compute_gradient(self, parameters: Sequence[Tensor]) -> Tensor:
        """Return the flattened gradient of the loss, with the mean PSNR appended as the last element."""
        loss = (self.errors + self.error_floor).log().mean() + self.penalty
        gradients = torch.autograd.grad(loss, parameters, materialize_grads=True)
        psnr = -10 * (self.errors.detach() + _PSNR_EPSILON).log10().mean()
        return torch.cat([tensor.flatten() for tensor in (*gradients, psnr)])


class TuningObjective(ABC):
    """The training data and the loss for one kind of tuning. `sigma` and `inherit` are as in `stm.tune`.

    `stm.tune` calls `create_tuning` if the model has no tuning of this kind, then `create_optimizer` and
    `prepare_training`, and then `compute_gradient` in each step.

    Attributes:
        crops: The training crops, as batches (B, C, ...).
        like: A scalar with the model's dtype and device.
    """

    default_lr = 0.03

    def __init__(
        self, model: Any, images: Any, seed: int, sigma: Noise | float | None = None, inherit: bool = True
    ) -> None:
        self.model, self.seed, self.sigma, self.inherit = model, seed, sigma, inherit
        self.crops = self.create_crops(images)
        self.like = torch.zeros((), dtype=model.model.dtype, device=model.model.device)

    @abstractmethod
    def create_crops(self, images: Any) -> Patches:
        """Return the dataset of random crops of `images`. The constructor calls this."""

    def create_tuning(self, is_resuming: bool, seed: int, distributed: bool) -> Tuning:
        """Return the initial tuning. If `is_resuming`, a checkpoint overwrites its values."""
        with PrivateGenerator():
            return self.model.blank_tuning()

    @abstractmethod
    def create_optimizer(self, lr: float, step_count: int) -> ScheduledOptimizer:
        """Enable gradients for the trained parameters of `model.tuning`, and return their optimizer."""

    @abstractmethod
    def prepare_training(self) -> None:
        """Precompute what all steps use, such as the density's factorisation."""

    @abstractmethod
    def compute_gradient(self, step: int, batch_size: int, optimizer: ScheduledOptimizer) -> Tensor:
        """Return `BatchLoss.compute_gradient(optimizer.parameters)` for the batch of this `step`."""

    def derive_seed(self, step: int) -> int:
        return self.seed * _SEED_STRIDE + step

    def state_dict(self) -> dict[str, Any]:
        """Return the state that resuming needs besides the model's and the optimizer's."""
        return {}

    def load_state_dict(self, state: dict[str, Any]) -> None:  # noqa: B027
        """Restore the entries of `state_dict` from `state`, which may have others too."""


class PerStepObjective(TuningObjective):
    """An objective that extracts and degrades each batch in the step that uses it."""

    def compute_gradient(self, step: int, batch_size: int, optimizer: ScheduledOptimizer) -> Tensor:
        crops = self.crops[torch.arange(batch_size) + step * batch_size].to(self.like)
        loss = self.compute_loss(crops, step, SeededRandom(self.derive_seed(step)))
        return loss.compute_gradient(optimizer.parameters)

    @abstractmethod
    def compute_loss(self, crops: Tensor, step: int, rng: SeededRandom) -> BatchLoss:
        """Degrade `crops` with `rng`, and restore them with the current tuning."""


def create_crop_transform(channels: int, ndim: int) -> Callable[[Tensor], Tensor]:
    """Return a function that views flattened crops as (B, channels, side, ...) with `ndim` equal sides."""

    def unflatten_crops(rows: Tensor) -> Tensor:
        side = round((rows.shape[1] / channels) ** (1 / ndim))
        return rows.view(len(rows), channels, *[side] * ndim)

    return unflatten_crops


class UngatedObjective(PerStepObjective):
    """Trains the stage corrections of a prior without a gate, on white Gaussian noise."""

    def create_crops(self, images: Any) -> Patches:
        prior = self.model
        return Patches(
            (x for x, _ in iterate_normalised_images(images, prior.channels, prior.ndim, None)),
            prior.size * _UNGATED_CROP_PATCHES[prior.ndim],
            seed=self.seed,
            min_size=prior.size,
            transform=create_crop_transform(prior.channels, prior.ndim),
        )

    def create_optimizer(self, lr: float, step_count: int) -> ScheduledOptimizer:
        return ScheduledAdam(list(self.model.tuning.requires_grad_().parameters()), lr, step_count)

    def prepare_training(self) -> None:
        self.denoiser = UngatedDenoiser.from_prior(self.model, self.like)

    def compute_loss(self, crops: Tensor, step: int, rng: SeededRandom) -> BatchLoss:
        low, high = (math.sqrt(sigma) for sigma in SIGMA_RANGE)
        sigma = (low + (high - low) * (step * _GOLDEN_RATIO_CONJUGATE % 1)) ** 2
        restored = self.denoiser(crops + sigma * rng.draw_normal(crops), crops.new_tensor(sigma), shift=step)
        return BatchLoss((restored - crops).square().flatten(1).mean(1), ERROR_FLOOR_FRACTION * sigma**2)


class JointObjective(PerStepObjective):
    """Trains a joint model's regressions on its own degradation."""

    def create_crops(self, images: Any) -> Patches:
        """Channel 0 of a crop is the low-resolution image; the others are the unshuffled high resolution."""
        joint = self.model
        pairs = joint.pairs(images, self.seed)
        return Patches(
            (torch.cat([low, unshuffle_pixels(high, joint.scale)], 1)[0] for high, low, _ in pairs),
            joint.size * _JOINT_CROP_PATCHES,
            augment=False,
            seed=self.seed,
            min_size=joint.size,
            transform=create_crop_transform(1 + joint.scale**joint.ndim, joint.ndim),
        )

    def create_tuning(self, is_resuming: bool, seed: int, distributed: bool) -> Tuning:
        """Also fit the tuning's `gating_mixture` to patches of the untuned model's results."""
        tuning: Any = super().create_tuning(is_resuming, seed, distributed)
        if not is_resuming:
            options = FitOptions(
                method="online", max_iter=_GATING_FIT_STEPS, tol=0, seed=seed, distributed=distributed
            )
            fit_rows(tuning.gating_mixture, self._compute_gating_rows(tuning, seed), options)
        return tuning

    @torch.no_grad()
    def _compute_gating_rows(self, tuning: JointTuning, seed: int) -> Tensor:
        joint, mixture, rows = self.model, tuning.gating_mixture, []
        row_count = min(_MAX_GATING_ROWS, _GATING_ROWS_PER_DIM * mixture.n_components * mixture.dim)
        crop_count = row_count // self.crops.size**joint.ndim + 1
        upscaler = JointUpscaler.from_untuned_model(joint, self.like)
        basis = tuning.build_gating_basis().to(self.like)
        for chunk_index, indices in enumerate(torch.arange(crop_count).split(_GATING_CHUNK_SIZE)):
            upscaled = upscaler(self.crops[indices][:, :1].to(self.like))
            upscaled = upscaled + _ROUNDING_SIGMA * SeededRandom(seed + chunk_index).draw_normal(upscaled)
            grid = PatchGrid(upscaled.shape, tuning.size * joint.scale, joint.scale)
            rows.append(grid.extract_patches(upscaled) @ basis.T)
        return torch.cat(rows)

    def create_optimizer(self, lr: float, step_count: int) -> ScheduledOptimizer:
        frozen = set(self.model.tuning.gating_mixture.parameters())
        parameters = [p.requires_grad_() for p in self.model.tuning.parameters() if p not in frozen]
        return ScheduledAdam(parameters, lr, step_count)

    def prepare_training(self) -> None:
        self.untuned_upscaler = JointUpscaler.from_untuned_model(self.model, self.like)

    def compute_loss(self, crops: Tensor, step: int, rng: SeededRandom) -> BatchLoss:
        joint = self.model
        low, high = crops[:, :1], shuffle_pixels(crops[:, 1:], joint.scale)
        if not joint.paired and joint.sigma == 0:
            # Degrade the crop itself, so that back-projection is consistent at its borders.
            low = joint.operator.A(high) + _ROUNDING_SIGMA * rng.draw_normal(low)
        restored = self.untuned_upscaler.apply_tuning()(low)
        return BatchLoss((restored - high).square().flatten(1).mean(1), _JOINT_ERROR_FLOOR)
