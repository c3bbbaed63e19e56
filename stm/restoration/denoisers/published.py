"""EPLL with one estimate per patch and uniform averaging: as published, and for non-mixture priors."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial

import torch
from torch import Tensor

from stm import kernels
from stm.kernels import ComponentBlocks
from stm.mixtures.mixture import Mixture
from stm.mixtures.modules import MixtureModel
from stm.numerics.linalg import compute_stable_eigh, use_full_precision
from stm.numerics.patch_grids import PatchGrid
from stm.numerics.transfers import cast_like
from stm.priors.patch_prior import PatchPrior
from stm.restoration.batching import map_noise_levels
from stm.restoration.denoisers.ungated import run_stages
from stm.restoration.noise.spectra import compute_equivalent_white_sigma
from stm.restoration.tiling import PatchLayout, apply_tiled

_BETAS = (1, 4, 8, 16, 32)  # times 1/σ², as Zoran and Weiss set them
_MAP_ITERATIONS = 20  # of reweighted filtering, for heavy-tailed components
_MIN_VARIANCE = 1e-12


@dataclass(frozen=True)
class PublishedEPLL:
    """A denoiser from `estimate(rows, noise variance)`, for images in the prior's units."""

    estimate: Callable[[Tensor, Tensor], Tensor]
    basis: Tensor
    size: int
    stride: int

    @classmethod
    def from_posterior_mean(cls, prior: PatchPrior, like: Tensor) -> PublishedEPLL:
        return cls(prior.model.posterior_mean, prior.basis.to(like), prior.size, stride=2)

    @classmethod
    def from_map_estimate(cls, prior: PatchPrior, like: Tensor) -> PublishedEPLL:
        if not isinstance(prior.model, MixtureModel):
            raise ValueError(f"method 'map' needs a mixture prior, got {type(prior.model).__name__}")
        mixture = prior.model.mixture()
        variances, vectors = (t.to(like) for t in compute_stable_eigh(mixture.scatter))
        return cls(
            partial(_compute_map_estimate, mixture.to_device(like.device), variances, vectors),
            prior.basis.to(like),
            prior.size,
            stride=1,
        )

    def __call__(self, y: Tensor, sigma: Tensor, spectrum: Tensor | None = None, shift: int = 0) -> Tensor:
        steps = [
            (
                partial(self.run_prior_step, sigma=sigma / beta**0.5, spectrum=spectrum, shift=shift + i),
                y.new_full((), beta),
            )
            for i, beta in enumerate(_BETAS)
        ]
        return run_stages(y, steps)

    def run_prior_step(
        self, y: Tensor, sigma: Tensor, spectrum: Tensor | None = None, shift: int = 0
    ) -> Tensor:
        return map_noise_levels(partial(self._average_patches, shift=shift), y, sigma, spectrum)

    def _average_patches(self, y: Tensor, sigma: Tensor, spectrum: Tensor | None, shift: int) -> Tensor:
        noise = (
            sigma
            if spectrum is None
            else sigma * cast_like(compute_equivalent_white_sigma(spectrum).max(), sigma)
        )

        def denoise_tile(tile: Tensor, grid: PatchGrid) -> Tensor:
            with use_full_precision(tile.device):
                rows = grid.extract_patches(tile) @ self.basis.T
                changes = (self.estimate(rows, cast_like(noise, rows) ** 2) - rows) @ self.basis
            return tile + grid.overlap_add(changes) / grid.overlap_add(torch.ones_like(changes))

        return apply_tiled(
            denoise_tile,
            y,
            PatchLayout(self.size, self.stride, shift),
            3 * self.basis.shape[1],
            self.basis.device,
        )


def _compute_map_estimate(
    mixture: Mixture, variances: Tensor, vectors: Tensor, rows: Tensor, noise: Tensor
) -> Tensor:
    """Select k by the clean density, then minimise ‖z − row‖²/2σ² − log f_k(z) by reweighted filtering."""
    blocks = ComponentBlocks.from_choices(
        kernels.predict_labels(rows, mixture.components)[:, None], len(variances)
    )
    means, basis = mixture.means.to(rows)[blocks.component_indices, None], vectors[blocks.component_indices]
    variances = variances.clamp(min=_MIN_VARIANCE)[blocks.component_indices, None]
    z = noisy = (rows[blocks.row_indices] - means) @ basis
    family = mixture.family.to(rows).at(blocks.component_indices[:, None, None])
    for _ in range(_MAP_ITERATIONS if mixture.family.heavy else 1):
        delta = (z.square() / variances).sum(2, keepdim=True)
        z = noisy * variances / (variances + noise * family.weigh(torch.ones_like(delta), delta, mixture.dim))
    return (z @ basis.mT + means).flatten(0, 1)[blocks.slot_indices[:, 0]]
