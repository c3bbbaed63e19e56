"""The output layer of a mixture density network."""

import math

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.distributions import Categorical, Distribution, MultivariateNormal

from stm.mixtures.diagonal_distributions import DiagonalNormal, DiagonalStudentT
from stm.mixtures.distributions import MixtureDistribution, MultivariateStudentT
from stm.numerics.backward import with_exact_products
from stm.numerics.families import NU_FLOOR, PRIOR_NU
from stm.numerics.limits import MAX_COMPONENTS, MAX_DIM, check_count
from stm.numerics.linalg import disable_autocast

_FAMILIES, _STRUCTURES = ("student-t", "gaussian"), ("full", "diag")
_MIN_SCALE = 1e-5  # bounds the density of repeated targets, and keeps δ within float32
_UNIT_SCALE_OFFSET = math.log(math.e - 1)  # softplus of it is 1
_MIN_LEARNED_NU = 2.1  # above 2, so that the mean and the variance exist
_MAX_LOG_NU_FACTOR = 10.0  # ν up to 6·10⁴, where a component is indistinguishable from a Gaussian
_INITIAL_MEAN_GAIN = 0.1  # on `nn.Linear`'s initial weights, so that large features start near the targets

_apply_linear_exactly = with_exact_products(F.linear)


class MixtureHead(nn.Module):
    """A linear map from features to a mixture distribution, to train with `-head(features).log_prob(y)`.

    It starts with equal weights and unit scales, which suit standardised targets. It computes in at least
    float32, also under autocast.

    Args:
        in_features: The size of the last axis of the features.
        n_components: K, the number of components.
        dim: d, the size of the last axis of the targets.
        family: "student-t" or "gaussian".
        structure: The form of each scatter matrix: "full" or "diag".
        nu: Fixed degrees of freedom. By default they are predicted for each component, and exceed 2.
        device: The device of the parameters.
        dtype: The dtype of the parameters.

    >>> distribution = MixtureHead(16, n_components=3, dim=2)(torch.randn(5, 16))
    >>> distribution.log_prob(torch.randn(5, 2)).shape, distribution.sample((7,)).shape
    (torch.Size([5]), torch.Size([7, 5, 2]))
    """

    def __init__(
        self,
        in_features: int,
        n_components: int,
        dim: int,
        *,
        family: str = "student-t",
        structure: str = "full",
        nu: float | None = None,
        device: torch.device | str | None = None,
        dtype: torch.dtype | None = None,
    ) -> None:
        super().__init__()
        if family not in _FAMILIES:
            raise ValueError(f"family must be one of {list(_FAMILIES)}, got {family!r}")
        if structure not in _STRUCTURES:
            raise ValueError(f"structure must be one of {list(_STRUCTURES)}, got {structure!r}")
        if nu is not None and not (family == "student-t" and NU_FLOOR < nu < math.inf):
            raise ValueError(f"nu must be finite and above {NU_FLOOR}, with family='student-t', got nu={nu}")
        self.in_features = check_count("in_features", in_features)
        self.n_components = check_count("n_components", n_components, MAX_COMPONENTS)
        self.dim = check_count("dim", dim, MAX_DIM)
        self.family, self.structure, self.nu = family, structure, nu
        # Each component's outputs: the mean, the logit, the scales, the off-diagonal entries, and ν.
        off_diagonal_count = dim * (dim - 1) // 2 if structure == "full" else 0
        self._output_sizes = [dim, 1, dim, off_diagonal_count, int(family == "student-t" and nu is None)]
        self.linear = nn.Linear(
            in_features, n_components * sum(self._output_sizes), device=device, dtype=dtype
        )
        self.reset_parameters()

    @torch.no_grad()
    def reset_parameters(self) -> None:
        """Draw distinct means, and set all other outputs to zero."""
        self.linear.reset_parameters()
        weight, bias = (t.unflatten(0, (self.n_components, -1)) for t in self.linear.parameters())
        weight[:, : self.dim] *= _INITIAL_MEAN_GAIN
        weight[:, self.dim :] = 0
        # In many dimensions, means further apart would leave most components without responsibility.
        bias.zero_()[:, : self.dim].normal_(std=self.dim**-0.5)

    def extra_repr(self) -> str:
        names = "in_features", "n_components", "dim", "family", "structure", "nu"
        return ", ".join(f"{name}={getattr(self, name)!r}" for name in names)

    def forward(self, features: Tensor) -> MixtureDistribution:
        """Return the mixtures of `features` (..., in_features): batch shape (...) and event shape (dim,)."""
        if features.shape[-1:] != (self.in_features,):
            raise ValueError(
                f"features must end in an axis of in_features={self.in_features}, "
                f"got shape {tuple(features.shape)}"
            )
        weight, bias = self.linear.weight, self.linear.bias
        dtype = torch.promote_types(torch.promote_types(features.dtype, weight.dtype), torch.float32)
        with disable_autocast(features.device):  # bfloat16 would round a mean by 0.4% of its size
            outputs = _apply_linear_exactly(features.to(dtype), weight.to(dtype), bias.to(dtype))
            means, logits, *other_outputs = outputs.unflatten(-1, (self.n_components, -1)).split(
                self._output_sizes, -1
            )
            return MixtureDistribution(
                Categorical(logits=logits[..., 0], validate_args=False),
                self._build_components(means, *other_outputs),
                validate_args=False,
            )

    def _build_components(
        self, means: Tensor, raw_scales: Tensor, off_diagonal: Tensor, raw_nu: Tensor
    ) -> Distribution:
        scales = F.softplus(raw_scales + _UNIT_SCALE_OFFSET) + _MIN_SCALE
        if self.family == "gaussian":
            if self.structure == "diag":
                return DiagonalNormal.from_scale(means, scales)
            return MultivariateNormal(
                means, scale_tril=_build_factors(scales, off_diagonal), validate_args=False
            )
        if self.nu is None:
            factors = raw_nu[..., 0].clamp(max=_MAX_LOG_NU_FACTOR).exp()
            nu = _MIN_LEARNED_NU + (PRIOR_NU - _MIN_LEARNED_NU) * factors
        else:
            nu = means.new_full(means.shape[:-1], self.nu)
        if self.structure == "diag":
            return DiagonalStudentT(nu, means, scales)
        return MultivariateStudentT(
            nu, means, scale_tril=_build_factors(scales, off_diagonal), validate_args=False
        )


def _build_factors(scales: Tensor, off_diagonal: Tensor) -> Tensor:
    """Return the Cholesky factors (I + N / √d) diag(`scales`), where N holds `off_diagonal`.

    N is then a regression between coordinates, which stays bounded as their correlation approaches 1.
    """
    dim = scales.shape[-1]
    columns, rows = torch.triu_indices(dim, dim, 1, device=scales.device)
    identity = torch.eye(dim, dtype=scales.dtype, device=scales.device).flatten()
    unit_factors = identity.expand(*scales.shape[:-1], -1).index_copy(
        -1, rows * dim + columns, off_diagonal / math.sqrt(dim)
    )
    return unit_factors.unflatten(-1, (dim, dim)) * scales.unsqueeze(-2)
