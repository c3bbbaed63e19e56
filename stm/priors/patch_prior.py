"""A density on the patches of images."""

import math
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager
from typing import Any

import torch
from torch import Tensor

from stm.data import Patches
from stm.data.sources import iterate_normalised_images
from stm.mixtures.density import Density
from stm.mixtures.modules import MixtureModel, StudentTMixture
from stm.numerics.backward import with_exact_products
from stm.numerics.contrast import estimate_intensity_range
from stm.numerics.families import SCALE_NODE_COUNT
from stm.numerics.limits import MAX_DIM, check_count, check_data_range
from stm.numerics.linalg import compute_outer_product, compute_stable_eigh, use_full_precision
from stm.numerics.patch_grids import get_detail_basis
from stm.numerics.transfers import cast_like, get_cached_constant
from stm.operators import Identity
from stm.priors.gate import Gate, PrincipalAxes
from stm.priors.image_model import ImageModel
from stm.priors.stage_tuning import UngatedTuning

# The patch side for each (channels, ndim). These give a dim of 63 to 105.
DEFAULT_PATCH_SIZES = {(1, 2): 8, (3, 2): 6, (1, 3): 4}
_OTHER_PATCH_SIZE = 4
_DEFAULT_COMPONENT_COUNT = 200  # As in Zoran and Weiss.
_MIN_EIGENVALUE = 1e-12  # Keeps logarithms and ratios of eigenvalues finite.


def compute_detail_dim(size: int, channels: int = 1, ndim: int = 2) -> int:
    """Return the number of values in a patch, minus one mean for each channel."""
    return check_count("the patch dimension", channels * (size**ndim - 1), MAX_DIM)


def compute_principal_axes(model: MixtureModel, basis: Tensor) -> PrincipalAxes:
    """Return the eigenpairs of each component's second moment, mapped to pixels by `basis` (dim, P)."""
    mixture = model.mixture()
    variances, vectors = compute_stable_eigh(
        mixture.scatter + compute_outer_product(mixture.means, mixture.means)
    )
    with use_full_precision(vectors.device):
        return PrincipalAxes(
            (cast_like(basis.T, vectors) @ vectors).flip(2), variances.flip(1).clamp(min=_MIN_EIGENVALUE)
        )


class PatchPrior(ImageModel):
    """A density on square or cubic patches without their mean, in an orthonormal cosine basis.

    Args:
        model: A density with dim = channels × (size^ndim − 1), from which the patch size follows. By default,
            a zero-mean Student-t mixture, which `stm.fit` starts from the bundled prior if one matches.
        channels: 1, or 3 to model colours jointly.
        ndim: 2 for images, 3 for volumes.
        data_range: The value of white, in the training images and in those that it restores. By default each
            image is divided by its own contrast.

    >>> PatchPrior(StudentTMixture(10, 35, zero_mean=True)).size
    6
    """

    kind = "patch-prior"
    default_tuning_kind = "gate"
    operator, sigma = Identity(), 25 / 255

    def __init__(
        self, model: Density | None = None, channels: int = 1, ndim: int = 2, data_range: float | None = None
    ) -> None:
        super().__init__()
        check_data_range(data_range)
        self.data_range = data_range
        self.channels, self.ndim = check_count("channels", channels), ndim
        if ndim not in (2, 3):
            raise ValueError(f"ndim must be 2 or 3, got {ndim}")
        self.has_default_density = model is None and data_range is None
        if model is None:
            size = DEFAULT_PATCH_SIZES.get((channels, ndim), _OTHER_PATCH_SIZE)
            model = StudentTMixture(
                _DEFAULT_COMPONENT_COUNT, compute_detail_dim(size, channels, ndim), zero_mean=True
            )
        if not isinstance(model, Density):
            raise TypeError(f"model must be a density such as StudentTMixture, got {type(model).__name__}")
        self.model = model
        self.size = round(math.pow(model.dim / channels + 1, 1 / ndim))
        if compute_detail_dim(self.size, channels, ndim) != model.dim:
            raise ValueError(
                f"dim must be {channels} × (size^{ndim} − 1) for an integer size, got {model.dim}"
            )
        # Only densities on pixels, such as IndependentPixels, have these entries.
        config, layout = model.config(), {"channels": channels, "ndim": ndim}
        if any(config[name] != layout[name] for name in layout.keys() & config.keys()):
            raise ValueError(f"model must have channels={channels} and ndim={ndim}, got {model.extra_repr()}")

    def config(self) -> dict[str, Any]:
        return {"channels": self.channels, "ndim": self.ndim, "data_range": self.data_range}

    def build_description(self, describe_density: Callable[[Any], Any]) -> dict[str, Any]:
        gate = self.get_gate().config() if self.tuning_kind == "gate" else None
        entries = {"model": describe_density(self.model), "contrast": self.contrast, "gate": gate}
        return super().build_description(describe_density) | entries

    @classmethod
    def from_description(cls, description: dict[str, Any], build_density: Callable[[Any], Any]) -> PatchPrior:
        prior = cls(build_density(description["model"]), **description["config"])
        prior.contrast = float(description["contrast"])
        check_data_range(prior.contrast)
        if description["gate"]:
            prior.tuning = Gate(**description["gate"])
        elif description["tuned"]:
            prior.tuning = prior.blank_tuning()
        return prior

    def get_summary(self) -> dict[str, str]:
        return {"channels": str(self.channels)}

    def extra_repr(self) -> str:
        return f"size={self.size}, channels={self.channels}, ndim={self.ndim}"

    @property
    def basis(self) -> Tensor:
        """The orthonormal rows (dim, pixels) that patches are expressed in: float64, on the CPU."""
        return get_detail_basis(self.channels, self.size, self.ndim)

    def axes(self) -> PrincipalAxes:
        """Return the eigenvectors and eigenvalues of each component, from which a gate builds its filters."""
        return compute_principal_axes(self.tunable(), self.basis)

    def get_gate(self) -> Gate:
        if not isinstance(self.tuning, Gate):
            raise TypeError(f"expected a prior with a gate, got tuning_kind={self.tuning_kind!r}")
        return self.tuning

    def get_ungated_tuning(self) -> UngatedTuning:
        # Frozen zero corrections, unless the prior has its own.
        if isinstance(self.tuning, UngatedTuning):
            return self.tuning
        return self.blank_tuning().requires_grad_(False)

    def detach_tuning(self) -> AbstractContextManager[None]:
        if self.tuning_kind != "gate":
            return super().detach_tuning()
        gate, old_axes = self.get_gate(), self.axes()

        def reattach_gate() -> None:
            gate.rebase_corrections(old_axes, self.axes())
            self.tuning = gate

        return self._detach_tuning(reattach_gate)

    def tunable(self) -> MixtureModel:
        """Return the density. Raises TypeError unless it is a mixture, as tuning requires."""
        if not isinstance(self.model, MixtureModel):
            raise TypeError(f"only mixtures can be tuned, got {type(self.model).__name__}")
        return self.model

    def blank_tuning(self) -> UngatedTuning:
        """Return zero corrections for the ungated denoiser."""
        scale_count = SCALE_NODE_COUNT if isinstance(self.model, StudentTMixture) else 1
        pixel_count = self.channels * self.size**self.ndim
        tuning = UngatedTuning(self.tunable().n_components, self.model.dim, pixel_count, scale_count)
        return tuning.to(self.model.device, self.model.dtype)

    @with_exact_products
    def encode(self, patches: Tensor) -> Tensor:
        """Convert flattened patches (..., pixels) to the density's rows (..., dim)."""
        with use_full_precision(patches.device):
            return patches @ self._get_basis_like(patches).T

    @with_exact_products
    def decode(self, rows: Tensor) -> Tensor:
        """Convert the density's rows to patches (..., channels, size, size[, size])."""
        with use_full_precision(rows.device):
            return (rows @ self._get_basis_like(rows)).unflatten(
                -1, (self.channels, *[self.size] * self.ndim)
            )

    def _get_basis_like(self, like: Tensor) -> Tensor:
        return get_cached_constant(get_detail_basis, self.channels, self.size, self.ndim, like=like)

    def log_prob(self, patches: Tensor) -> Tensor:
        """The log density of patches (..., channels, size, size[, size])."""
        shape = (self.channels, *[self.size] * self.ndim)
        if patches.shape[-len(shape) :] != shape:
            raise ValueError(f"the shape of patches must end in {shape}, got {tuple(patches.shape)}")
        return self.model.log_prob(self.encode(patches.flatten(-len(shape))))

    def sample(self, n: int, generator: torch.Generator | None = None) -> Tensor:
        """n random patches (n, channels, size, size[, size]), without their mean."""
        return self.decode(self.model.sample(n, generator))

    def split_into_patches(self, rows: Tensor) -> dict[str, Tensor]:
        return {"": self.decode(rows)}

    def calibrate(self, images: Any) -> None:
        if self.data_range is not None:
            normalised_images = iterate_normalised_images(images, self.channels, self.ndim, self.data_range)
            self.contrast = float(
                torch.cat([estimate_intensity_range(x[None])[1] for x, _ in normalised_images]).median()
            )

    def pairs(self, images: Any, seed: int = 0) -> Iterator[tuple[Tensor, Tensor, float]]:
        """Yield (clean, noisy, quantisation step) for each image, with white noise of σ = 25/255."""
        generator = torch.Generator().manual_seed(seed)
        for x, step in iterate_normalised_images(images, self.channels, self.ndim, None):
            yield (
                x[None],
                x[None] + self.sigma * torch.randn(x.shape, generator=generator, device="cpu"),
                step,
            )

    def training_rows(self, images: Any, seed: int = 0) -> Patches:
        """Return the density's rows for random patches of `images`, flipped and rotated."""
        normalised_images = iterate_normalised_images(images, self.channels, self.ndim, self.data_range)
        return Patches(normalised_images, self.size, seed=seed, transform=self.encode)
