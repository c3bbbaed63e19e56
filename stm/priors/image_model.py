"""The base class of `PatchPrior` and `JointModel`."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager
from typing import Any, ClassVar

from torch import Tensor, nn

from stm.data import Patches
from stm.kernels.image_statistics import measure_contrast
from stm.mixtures.density import Density
from stm.numerics.contrast import clamp_data_range
from stm.operators import Operator
from stm.priors.tuning import Tuning, TuningKind


class ImageModel(nn.Module, ABC):
    """A density on rows extracted from images, with its intensity units and its tuning.

    Attributes:
        model: The density.
        tuning: The parameters that `stm.tune` learned, or None.
        operator, sigma: The degradation used for training and for previews.
        size: The side of a patch, in pixels of the degraded image.
        scale: The ratio of the clean image's side to the degraded image's.
        paired: Whether the training data are (high, low) pairs of images.
        has_default_density: Whether the density is the default, which the bundled prior may replace.
    """

    kind: ClassVar[str]  # Its name in model files.
    default_tuning_kind: ClassVar[TuningKind]  # What `stm.tune` creates for an untuned model.
    model: Density
    tuning: Tuning | None
    operator: Operator
    sigma: float
    size: int
    ndim: int
    channels = scale = 1
    paired = has_default_density = False
    data_range: float | None = None
    contrast = 1.0  # The median contrast of the training images, in the model's units.

    def __init__(self) -> None:
        super().__init__()
        self.register_module("tuning", None)

    @property
    def tuning_kind(self) -> TuningKind | None:
        """The `kind` of `tuning`, or None for an untuned model."""
        return None if self.tuning is None else self.tuning.kind

    def detach_tuning(self) -> AbstractContextManager[None]:
        """Return a context for refitting the density, which removes `tuning` on entry.

        On exit a gate is reattached, rebased from the density at the time of this call to the new density.
        Other tunings are specific to the old density, and are discarded.
        """
        return self._detach_tuning(reattach=lambda: None)

    @contextmanager
    def _detach_tuning(self, reattach: Callable[[], None]) -> Iterator[None]:
        self.tuning = None
        try:
            yield
        finally:
            reattach()

    @abstractmethod
    def config(self) -> dict[str, Any]:
        """Return the constructor's arguments, except the density."""

    @classmethod
    @abstractmethod
    def from_description(cls, description: dict[str, Any], build_density: Callable[[Any], Any]) -> ImageModel:
        """Create an unfitted model from `description`. `build_density` does so for a nested density."""

    def build_description(self, describe_density: Callable[[Any], Any]) -> dict[str, Any]:
        """Return the entries of a model file other than the kind, the config and the tensors."""
        return {"tuned": self.tuning is not None}

    @abstractmethod
    def training_rows(self, images: Any, seed: int = 0) -> Patches:
        """Return the density's rows at random positions in `images`."""

    def calibrate(self, images: Any) -> None:
        """Record the intensity scale and alignment of the training `images`. Called before a fit."""

    @abstractmethod
    def pairs(self, images: Any, seed: int = 0) -> Iterator[tuple[Tensor, Tensor, float]]:
        """Yield (clean, degraded, quantisation step), as images (1, channels, ...) in the model's units."""

    @abstractmethod
    def split_into_patches(self, rows: Tensor) -> dict[str, Tensor]:
        """Return {part name: patches (n, channels, ...)} for the density's `rows`."""

    @abstractmethod
    def get_summary(self) -> dict[str, str]:
        """Return the {label: text} entries that `stm info` prints for this type of model."""

    def remove_calibration(self) -> ImageModel:
        """Return a shallow copy (or `self`) that applies no gain, offset or shift to its results."""
        return self

    def compute_unit(self, x: Tensor, sigma: Tensor | float, data_range: Tensor | float | None) -> Tensor:
        """Return the divisor (B,) that converts each image of `x` to the model's units.

        `data_range` is clamped so that the converted image has about the training images' contrast.
        """
        return compute_unit(x, sigma, data_range or self.data_range, self.contrast)


def compute_unit(
    x: Tensor, sigma: Tensor | float, data_range: Tensor | float | None, training_contrast: float
) -> Tensor:
    """`ImageModel.compute_unit` of a model whose training images have `training_contrast`."""
    contrast = measure_contrast(x, sigma)
    return clamp_data_range(data_range, contrast if training_contrast == 1 else contrast / training_contrast)
