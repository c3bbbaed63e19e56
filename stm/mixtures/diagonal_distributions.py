"""Components of a `MixtureDistribution` with diagonal scatter, which score a row in O(d)."""

import math
from typing import Any

import torch
from torch import Tensor
from torch.distributions import Distribution, Independent, Normal, constraints

from stm.mixtures.distributions import MultivariateStudentT


class DiagonalNormal(Independent):
    """An `Independent` `Normal` with the `loc` and `scale_tril` of a `MultivariateNormal`."""

    @property
    def loc(self) -> Tensor:
        return self.base_dist.loc

    @property
    def scale_tril(self) -> Tensor:
        return torch.diag_embed(self.base_dist.scale)

    @classmethod
    def from_scale(cls, loc: Tensor, scale: Tensor) -> DiagonalNormal:
        return cls(Normal(loc, scale, validate_args=False), 1, validate_args=False)


class DiagonalStudentT(MultivariateStudentT):
    """A `MultivariateStudentT` with the scatter diag(`scale`²). `df` has the batch shape of `loc`."""

    arg_constraints = {
        "df": constraints.positive,
        "loc": constraints.real_vector,
        "scale": constraints.independent(constraints.positive, 1),
    }

    def __init__(self, df: Tensor, loc: Tensor, scale: Tensor) -> None:
        self.df, self.loc, self.scale = df, loc, scale
        Distribution.__init__(self, df.shape, loc.shape[-1:], validate_args=False)

    def expand(self, batch_shape: Any, _instance: Any = None) -> DiagonalStudentT:
        loc, scale = (t.expand(*batch_shape, -1) for t in (self.loc, self.scale))
        return DiagonalStudentT(self.df.expand(batch_shape), loc, scale)

    @property
    def scale_tril(self) -> Tensor:  # type: ignore[override]
        return torch.diag_embed(self.scale)

    @property
    def variance(self) -> Tensor:
        df = self.df[..., None]
        return (self.scale.square() * df / (df - 2)).where(df > 2, torch.where(df > 1, math.inf, math.nan))

    def _rsample_normal(self, sample_shape: Any) -> Tensor:
        return self.scale * torch.randn_like(self.loc.expand(self._extended_shape(sample_shape)))

    def _whiten(self, offsets: Tensor) -> Tensor:
        return offsets / self.scale

    def _compute_half_log_det(self) -> Tensor:
        return self.scale.log().sum(-1)
