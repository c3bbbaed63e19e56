"""Fitting an image model: prepare its images, fit its density to their patches, and update its tuning."""

from typing import Any

from stm.data.checksums import compute_image_checksum, reduce_checksum
from stm.data.samples import Samples
from stm.data.sources import list_images
from stm.fitting.fit import DensityFit
from stm.fitting.options import FitOptions
from stm.monitoring.records import FitResult
from stm.priors.image_model import ImageModel
from stm.priors.patch_prior import PatchPrior
from stm.restoration.noise import Noise
from stm.storage.checkpoints import read_resume_options
from stm.training.callbacks import ImageCallbacks
from stm.training.noisy_images import DenoisedImages
from stm.training.tuning.gate_initialisation import load_matching_bundled_prior


def fit_images(model: ImageModel, images: Any, sigma: Noise | float | None, options: FitOptions) -> FitResult:
    """Fit the density of `model` to patches of `images`, whose noise is `sigma`."""
    images = entries = list_images(images, model.paired)
    if sigma is not None and not isinstance(model, PatchPrior):
        raise ValueError(
            f"sigma applies only to a PatchPrior, got {sigma}: pass it to the JointModel instead"
        )
    if options.checkpoint is None or not read_resume_options(options.checkpoint.path).fit_raw_images:
        if isinstance(model, PatchPrior):
            _initialise_from_bundled(model)
            images = images if sigma == 0 else DenoisedImages(images, model, sigma)
        model.calibrate(images)
    # Created before `_PatchFit` loads a checkpoint, so that it records the density that the gate matches.
    detached_tuning = model.detach_tuning()
    patch_fit = _PatchFit(model, images, entries, options)
    callbacks = ImageCallbacks(model, options.callbacks, options.logdir, options.writer, options.validation)
    with detached_tuning:
        return patch_fit.run(callbacks)


class _PatchFit(DensityFit):
    """A fit whose rows are random patches of `images`, which were prepared from the source `entries`."""

    def __init__(self, model: ImageModel, images: Any, entries: Any, options: FitOptions) -> None:
        self.image_model, self.entries = model, entries
        super().__init__(model.model, images, options)

    def load_samples(self, data: Any, weights: Any, seed: int, max_generated_rows: int | None) -> Samples:
        rank_count = self.process_group.size
        patches = self.image_model.training_rows(data, seed * rank_count + self.process_group.rank)
        if max_generated_rows is not None:
            patches.count = max(1, min(patches.count, max_generated_rows // rank_count))
        return super().load_samples(patches, weights, seed, max_generated_rows)

    def compute_checksum(self) -> int:
        return reduce_checksum(
            compute_image_checksum(self.entries, self.image_model.paired), self.process_group
        )


def _initialise_from_bundled(prior: PatchPrior) -> None:
    """Replace an unfitted default density by the bundled one, which beats a fit to only a few images."""
    if (
        prior.has_default_density
        and not prior.model.is_fitted
        and (bundled_prior := load_matching_bundled_prior(prior))
    ):
        bundled_prior = bundled_prior.to(prior.model.device, prior.model.dtype)
        prior.model, prior.tuning = bundled_prior.model, bundled_prior.tuning
