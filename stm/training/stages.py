"""The two stages of `stm.train`, fitting and tuning: their default lengths and their checkpoint paths."""

from pathlib import Path
from typing import NamedTuple

from stm.files import AnyPath
from stm.mixtures.density import Density
from stm.numerics.limits import check_count
from stm.priors.image_model import ImageModel
from stm.priors.patch_prior import PatchPrior
from stm.restoration.noise import Noise

_IMAGE_FIT_STEPS = 200  # further steps raise the likelihood, but not the restoration quality
# A prior that is initialised from the bundled one only has to adapt to its images.
_WARM_START_FIT_STEPS = 30
_WARM_START_TUNING_STEPS = 300


class StagePlan(NamedTuple):
    """The arguments of `stm.train` whose defaults depend on the model."""

    max_iter: int | None
    tuning_steps: int
    sigma: Noise | float | None


def plan_stages(
    model: Density | ImageModel,
    method: str,
    max_iter: int | None,
    max_seconds: float | None,
    tune: int | None,
    sigma: Noise | float | None,
    from_scratch: bool,
) -> StagePlan:
    """Validate these arguments of `stm.train` and resolve their defaults."""
    is_warm_start = isinstance(model, ImageModel) and model.has_default_density
    if tune is None:
        tune = _WARM_START_TUNING_STEPS if is_warm_start else 0
    if tune and check_count("tune", tune) and not isinstance(model, ImageModel):
        raise ValueError(f"`tune` {tune} needs an image model, got {type(model).__name__}")
    if max_iter == 0 and not tune:
        raise ValueError("`max_iter` 0 skips the fit, so it needs `tune`")
    if from_scratch and isinstance(model, PatchPrior):
        if is_warm_start:
            raise ValueError(
                "from_scratch=True, but model would be initialised from the bundled prior: "
                "pass from_scratch to stm.model_for too"
            )
        if sigma:
            raise ValueError("`sigma` does not apply with `from_scratch`: a bundled model removes the noise")
        sigma = 0.0
    if isinstance(model, ImageModel) and method == "auto" and max_iter is None and max_seconds is None:
        max_iter = _WARM_START_FIT_STEPS if is_warm_start else _IMAGE_FIT_STEPS
    return StagePlan(max_iter, tune, sigma)


def get_tuning_checkpoint_path(checkpoint: AnyPath | None) -> Path | None:
    return None if checkpoint is None else Path(checkpoint).with_stem(f"{Path(checkpoint).stem}-tune")
