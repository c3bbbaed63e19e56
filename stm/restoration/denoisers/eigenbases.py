"""A patch mixture in its components' eigenbases, where white noise adds to the eigenvalues."""

from dataclasses import dataclass

import torch
from torch import Tensor

from stm.kernels import PatchScorer
from stm.mixtures.mixture import Mixture
from stm.numerics.families import Family
from stm.numerics.linalg import compute_stable_eigh, get_diagonal, multiply_matrix_vector
from stm.numerics.transfers import cast_like

_MIN_VARIANCE = 1e-12


@dataclass(frozen=True)
class ComponentEigenbases:
    """The full eigendecomposition of each component, for Wiener filtering."""

    basis: Tensor  # (K, P, d) eigenvectors as flattened patches
    variances: Tensor  # (K, d)
    centres: Tensor | None  # (K, d)
    scales: Tensor  # (K, G)
    log_scale_prior: Tensor  # (K, G)

    @classmethod
    def from_mixture(
        cls, mixture: Mixture, zero_mean: bool, patch_basis: Tensor, like: Tensor
    ) -> ComponentEigenbases:
        variances, vectors = compute_stable_eigh(mixture.scatter)
        return cls(
            (cast_like(patch_basis.T, vectors) @ vectors).to(like),
            variances.clamp(min=_MIN_VARIANCE).to(like),
            None if zero_mean else multiply_matrix_vector(vectors.mT, mixture.means).to(like),
            *(t.to(like) for t in mixture.family.scale_grid(mixture.log_weights)),
        )


@dataclass(frozen=True)
class TruncatedComponents:
    """Components for scoring, in which only the m coordinates of largest variance stay correlated.

    Noise dominates the other coordinates, and scoring costs m² instead of d².
    """

    family: Family
    bias: Tensor  # (K,) log weight and normaliser, without the determinant
    frame: Tensor  # (d, P) the coordinates as flattened patches, by decreasing variance
    directions: Tensor  # (K, m, m) eigenvectors among the first m, as rows
    variances: Tensor  # (K, d) along `directions`, then of the other coordinates
    centres: Tensor | None  # (K, d)

    @classmethod
    def from_mixture(
        cls, mixture: Mixture, zero_mean: bool, patch_basis: Tensor, like: Tensor, coupled_dim: int
    ) -> TruncatedComponents:
        diagonals = get_diagonal(mixture.scatter)
        order = (mixture.weights @ diagonals.log()).argsort(descending=True, stable=True)
        head, tail = order[:coupled_dim], order[coupled_dim:]
        variances, vectors = compute_stable_eigh(mixture.scatter[:, head[:, None], head])
        centres = torch.cat(
            [multiply_matrix_vector(vectors.mT, mixture.means[:, head]), mixture.means[:, tail]], 1
        )
        return cls(
            mixture.family.to(like),
            (mixture.log_weights + mixture.family.log_normalizer(mixture.dim)).to(like),
            cast_like(patch_basis, vectors)[order].to(like),
            vectors.mT.to(like).contiguous(),
            torch.cat([variances, diagonals[:, tail]], 1).clamp(min=_MIN_VARIANCE).to(like),
            None if zero_mean else centres.to(like),
        )

    def project_noise(self, covariance: Tensor) -> Tensor:
        """Return the noise power (K, d) along each axis of `variances`, from a pixel `covariance` (P, P)."""
        projected, coupled_dim = self.frame @ covariance @ self.frame.T, self.directions.shape[1]
        head = (self.directions @ projected[:coupled_dim, :coupled_dim] * self.directions).sum(2)
        return torch.cat([head, projected.diagonal()[coupled_dim:].expand(len(head), -1)], 1)

    def build_scorer(self, variances: Tensor, bias: Tensor) -> PatchScorer:
        """Return a scorer with the given `variances` (K, d) and an additional `bias` (K,)."""
        gains = variances.rsqrt()
        head, tail = gains.tensor_split([self.directions.shape[1]], 1)
        return PatchScorer(
            self.family,
            self.bias + bias + gains.log().sum(1),
            self.frame,
            self.directions * head[..., None],
            tail,
            None if self.centres is None else self.centres * gains,
        )
