"""The restoration methods that upscale with a joint model."""

from dataclasses import replace

import torch
from torch import Tensor

from stm import storage
from stm.kernels import measure_contrast
from stm.kernels.calls import replay_flat_call
from stm.numerics.contrast import estimate_intensity_range
from stm.operators import Downsample, Operator
from stm.priors.joint_model import JointModel
from stm.priors.patch_prior import PatchPrior
from stm.restoration.batching import group_indices, map_groups, select_images
from stm.restoration.measurement import Measurement, Sigma
from stm.restoration.model_cache import get_or_build_cached
from stm.restoration.restorer import Restorer
from stm.restoration.solvers.epll import PREDENOISE_WEIGHTS, PatchRestorer
from stm.restoration.solvers.joint_regression import JointUpscaler

# A joint model accepts σ within trained_sigma / _SIGMA_TOLERANCE_DIVISOR + _SIGMA_TOLERANCE · contrast.
_SIGMA_TOLERANCE_DIVISOR, _SIGMA_TOLERANCE = 3, 1.5 / 255
_BUNDLED_MODEL_NAMES: dict[Operator, str] = {
    Downsample(q): name for q in range(2, 5) if (name := f"bicubic-x{q}") in storage.BUNDLED_NAMES
}


class JointRestorer(Restorer, method="joint"):
    """The conditional mean of the missing detail, given each low-resolution patch."""

    models = (JointModel,)

    def assumed_noise(self) -> Sigma:
        return self.prior.sigma if self.prior else 0.0

    def solve(self, measurement: Measurement) -> Tensor:
        y, operator = measurement.y, measurement.operator
        if self.prior is None and not _has_bundled_model(measurement):
            raise ValueError(
                f"no bundled joint model is for {operator} on {tuple(y.shape)}: train one, or use 'epll'"
            )
        joint = self.prior or self.bundled(_BUNDLED_MODEL_NAMES[operator])
        if (joint.operator, joint.ndim) != (operator, y.ndim - 2):
            raise ValueError(
                f"the model is for {joint.ndim}-D {joint.operator}, not {y.ndim - 2}-D {operator}"
            )
        if not joint.paired and not all(self.match_noise_levels(measurement, joint.sigma)):
            raise ValueError(
                f"the joint model is for sigma={joint.sigma:g}, not {measurement.sigma.max():g}, "
                "as fractions of white: train one, or use 'epll'"
            )
        groups = group_indices([None] * len(y), y)
        x = map_groups(lambda _, indices: self._upscale_images(select_images(y, indices), joint), groups)
        return x if joint.relation is None else joint.relation.map_to_high_resolution(x, joint.scale)

    def match_noise_levels(self, measurement: Measurement, trained_sigma: float) -> list[bool]:
        """Return for each image whether its σ is within tolerance of `trained_sigma`."""
        if all(noise.is_plain and noise.sigma == trained_sigma for noise in set(measurement.noises)):
            return [True] * len(measurement.noises)
        sigma, unit = measurement.sigma, self.data_range or measure_contrast(measurement.y)
        return (
            (sigma - trained_sigma).abs()
            <= trained_sigma / _SIGMA_TOLERANCE_DIVISOR + _SIGMA_TOLERANCE * unit
        ).tolist()

    def upscale_normalised(self, joint: JointModel, y: Tensor) -> Tensor:
        """Upscale y, which is in the model's units."""
        return get_or_build_cached(joint, _build_tuned_upscaler, self.like(y))(y, self.quality == "best")

    def _upscale_images(self, y: Tensor, joint: JointModel) -> Tensor:
        centre, unit = (
            replay_flat_call(estimate_intensity_range, y)[0],
            joint.compute_unit(y, 0.0, self.data_range),
        )
        unit = unit.view_as(centre)
        x = self.upscale_normalised(
            joint, ((y - centre) / unit).reshape(-1, 3 if y.shape[1] == 3 else 1, *y.shape[2:])
        )
        return torch.addcmul(centre, x.reshape(len(y), -1, *x.shape[2:]), unit)


class PublishedJointRestorer(JointRestorer, method="joint-printed"):
    """The published Algorithm 2, which uses only each patch's most likely component."""

    def upscale_normalised(self, joint: JointModel, y: Tensor) -> Tensor:
        return get_or_build_cached(
            joint, JointUpscaler.from_untuned_model, self.like(y)
        ).upscale_as_published(y)


class AutoRestorer(Restorer, method="auto"):
    """A joint model if there is one for the degradation, and else EPLL."""

    models = (PatchPrior, JointModel)

    def assumed_noise(self) -> Sigma:
        return self.prior.sigma if isinstance(self.prior, JointModel) else None

    def solve(self, measurement: Measurement) -> Tensor:
        if isinstance(self.prior, JointModel):
            return JointRestorer(**vars(self)).solve(measurement)
        patch_restorer = PatchRestorer(**vars(self))
        if self.prior is not None or not _has_bundled_model(measurement):
            return patch_restorer.solve(measurement)
        joint = JointRestorer(**vars(self))

        def upscale_group(key: tuple[bool, bool], indices: list[int]) -> Tensor:
            (is_clean, is_plain), noises = key, [measurement.noises[i] for i in indices]
            group = replace(measurement, y=select_images(measurement.y, indices), noises=noises)
            denoised = group.y if is_clean else patch_restorer.denoise_measurement(group)
            x = joint.solve(group.with_white_noise(denoised, torch.zeros(len(indices), device="cpu")))
            if is_clean or not is_plain:
                return x
            # EPLL on a partly denoised y has different errors from the joint model, so their mean is better.
            return x.lerp(replace(patch_restorer, predenoise=PREDENOISE_WEIGHTS).solve(group), 0.5)

        pairs = zip(joint.match_noise_levels(measurement, 0.0), measurement.noises, strict=True)
        keys = [(matches and not noise.quantisation, noise.is_plain) for matches, noise in pairs]
        return map_groups(upscale_group, group_indices(keys, measurement.y))


def _has_bundled_model(measurement: Measurement) -> bool:
    return measurement.y.ndim == 4 and any(
        measurement.operator == operator for operator in _BUNDLED_MODEL_NAMES
    )


def _build_tuned_upscaler(joint: JointModel, like: Tensor) -> JointUpscaler:
    return JointUpscaler.from_untuned_model(joint, like).apply_tuning()
