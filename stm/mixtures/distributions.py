"""The multivariate Student-t distribution and mixtures with `rsample`, which torch.distributions lacks."""

import math
from typing import Any

import torch
from torch import Tensor
from torch.distributions import (
    Categorical,
    Chi2,
    Distribution,
    MixtureSameFamily,
    MultivariateNormal,
    constraints,
    kl_divergence,
    register_kl,
)

from stm.mixtures.mixture import Mixture
from stm.numerics.backward import with_exact_products
from stm.numerics.families import StudentT
from stm.numerics.linalg import (
    compute_half_log_det,
    get_diagonal,
    invert_lower_triangular,
    is_grad_required,
    multiply_matrix_vector,
    to_widest_float,
    use_full_precision,
)


class MultivariateStudentT(Distribution):
    """x = loc + L z √(df / c), with z standard normal and c chi-squared with df degrees of freedom.

    Args:
        df: ν > 0.
        loc: μ, of shape (..., d).
        scatter_matrix: Σ = LLᵀ. The covariance is Σ ν/(ν − 2), and exists only for ν > 2.
        scale_tril: L, instead of `scatter_matrix`.
        validate_args: Whether to check the parameters and the values, as in `torch.distributions`.

    >>> t = MultivariateStudentT(3.0, torch.zeros(2), torch.eye(2))
    >>> t.rsample((5,)).shape, t.variance
    (torch.Size([5, 2]), tensor([3., 3.]))
    """

    arg_constraints = {
        "df": constraints.positive,
        "loc": constraints.real_vector,
        "scale_tril": constraints.lower_cholesky,
    }
    support = constraints.real_vector
    has_rsample = True

    def __init__(
        self,
        df: Tensor | float,
        loc: Tensor,
        scatter_matrix: Tensor | None = None,
        scale_tril: Tensor | None = None,
        validate_args: bool | None = None,
    ) -> None:
        if (scatter_matrix is None) == (scale_tril is None):
            actual = "neither" if scale_tril is None else "both"
            raise ValueError(f"expected exactly one of scatter_matrix and scale_tril, got {actual}")
        normal = MultivariateNormal(loc, scatter_matrix, scale_tril=scale_tril, validate_args=validate_args)
        df = torch.as_tensor(df, dtype=loc.dtype, device=loc.device)
        batch_shape, event_shape = torch.broadcast_shapes(df.shape, normal.batch_shape), normal.event_shape
        # Keep one copy along each broadcast axis, so that a common factor is inverted once.
        unexpanded = (slice(1) if stride == 0 else slice(None) for stride in normal.scale_tril.stride()[:-2])
        self._unexpanded_tril = normal.scale_tril[tuple(unexpanded)] if scale_tril is None else scale_tril
        self.df, self.loc = df.expand(batch_shape), loc.expand(batch_shape + event_shape)
        self.scale_tril = self._unexpanded_tril.expand(batch_shape + event_shape + event_shape)
        super().__init__(batch_shape, event_shape, validate_args)

    def expand(self, batch_shape: Any, _instance: Any = None) -> MultivariateStudentT:
        df = self.df.expand(batch_shape)
        return MultivariateStudentT(
            df, self.loc, scale_tril=self._unexpanded_tril, validate_args=self._validate_args
        )

    @property
    @with_exact_products
    def scatter_matrix(self) -> Tensor:
        return self.scale_tril @ self.scale_tril.mT

    @property
    def mode(self) -> Tensor:
        return self.loc

    @property
    def mean(self) -> Tensor:
        return self.loc.where(self.df[..., None] > 1, math.nan)

    @property
    def covariance_matrix(self) -> Tensor:
        df = self.df[..., None, None]
        return (self.scatter_matrix * df / (df - 2)).where(df > 2, torch.where(df > 1, math.inf, math.nan))

    @property
    def variance(self) -> Tensor:
        return self.covariance_matrix.diagonal(dim1=-2, dim2=-1)

    @with_exact_products
    def rsample(self, sample_shape: Any = ()) -> Tensor:
        return self.loc + self._rsample_normal(sample_shape) * self.rsample_spread(sample_shape)[..., None]

    def _rsample_normal(self, sample_shape: Any) -> Tensor:
        zeros = torch.zeros_like(self.loc)
        normal = MultivariateNormal(zeros, scale_tril=self._unexpanded_tril, validate_args=False)
        with use_full_precision(zeros.device):
            return normal.rsample(sample_shape)

    def rsample_spread(self, sample_shape: Any = ()) -> Tensor:
        """Sample the scale √(df / c), conditional on which x is Gaussian."""
        return (self.df / Chi2(self.df).rsample(sample_shape)).sqrt()

    @with_exact_products
    def log_prob(self, value: Tensor) -> Tensor:
        if self._validate_args:
            self._validate_sample(value)
        delta = self._whiten(value - self.loc).square().sum(-1)
        return self._compute_mode_log_prob() + StudentT(self.df).log_kernel(delta, self.event_shape[0])

    def entropy(self) -> Tensor:
        half_df, half_dim = to_widest_float(self.df) / 2, self.event_shape[0] / 2
        expected_kernel = (half_df + half_dim) * (torch.digamma(half_df + half_dim) - torch.digamma(half_df))
        return expected_kernel.to(self.loc) - self._compute_mode_log_prob()

    def _compute_mode_log_prob(self) -> Tensor:
        log_normalizer = StudentT(to_widest_float(self.df)).log_normalizer(self.event_shape[0])
        return log_normalizer.to(self.loc) - self._compute_half_log_det()

    def _compute_half_log_det(self) -> Tensor:
        return compute_half_log_det(self._unexpanded_tril)

    def _whiten(self, offsets: Tensor) -> Tensor:
        """Return L⁻¹v for `offsets` v (..., d). A broadcast L is inverted, since a solve would copy it."""
        factors = self._unexpanded_tril.to(offsets.dtype)
        with use_full_precision(offsets.device):
            if factors.shape[:-2].numel() == offsets.shape[:-1].numel():
                return torch.linalg.solve_triangular(factors, offsets[..., None], upper=False)[..., 0]
            return torch.einsum("...ij,...j->...i", invert_lower_triangular(factors), offsets)


class MixtureDistribution(MixtureSameFamily):
    """A `MixtureSameFamily` of multivariate normal or Student-t components, with `rsample`.

    `model.distribution()` and `MixtureHead` return one. Samples are exact, and their first derivatives are
    unbiased in all parameters, including the weights. They use implicit reparameterisation of each
    coordinate's conditional CDF, which needs K·d² numbers per sample. For well-separated components, the
    derivatives in the weights have high variance.
    """

    has_rsample = True

    @classmethod
    def from_mixture(cls, mixture: Mixture, dtype: torch.dtype) -> MixtureDistribution:
        means, factors = mixture.means.to(dtype), mixture.components.factors.to(dtype)
        components = _create_components(means, factors, *(t.to(dtype) for t in mixture.family.tensors()))
        return cls(Categorical(logits=mixture.log_weights.to(dtype)), components)

    @with_exact_products
    def rsample(self, sample_shape: Any = ()) -> Tensor:
        components: Any = self.component_distribution
        shape = (*sample_shape, *components.batch_shape)
        is_student = isinstance(components, MultivariateStudentT)
        scales = to_widest_float(
            components.rsample_spread(sample_shape) if is_student else components.loc.new_ones(shape)
        )[..., None]
        logits, means, factors = map(
            to_widest_float, (self.mixture_distribution.logits, components.loc, components.scale_tril)
        )
        with torch.no_grad():
            labels = self.mixture_distribution.expand(self.batch_shape).sample(sample_shape)
            noise = multiply_matrix_vector(factors, torch.randn_like(means.expand(*shape, -1)))
            x = (means + scales * noise).take_along_dim(labels[..., None, None], -2)
        if is_grad_required(logits, means, factors, scales):
            whiteners = invert_lower_triangular(factors) / scales[..., None]
            x = x - _compute_implicit_gradient_term(x, logits, means, whiteners).mT
        return x.squeeze(-2).to(components.loc)

    @with_exact_products
    def log_prob(self, x: Tensor) -> Tensor:
        if x.shape[-1:] != self.event_shape:  # broadcasting would hide it
            raise ValueError(f"x must have rows of {self.event_shape[0]} numbers, got shape {tuple(x.shape)}")
        with use_full_precision(x.device):
            return super().log_prob(x)

    def sample(self, sample_shape: Any = ()) -> Tensor:
        with use_full_precision(self.mixture_distribution.logits.device):
            return super().sample(torch.Size(sample_shape))

    def get_single_component(self) -> Distribution:
        components: Any = self.component_distribution
        if (n_components := components.batch_shape[-1]) > 1:
            raise NotImplementedError(
                f"the KL divergence of a mixture of {n_components} components has no closed form: "
                "average p.log_prob(x) - q.log_prob(x) over x = p.rsample((n,))"
            )
        family_parameters = [components.df[..., 0]] if isinstance(components, MultivariateStudentT) else []
        return _create_components(
            components.loc[..., 0, :], components.scale_tril[..., 0, :, :], *family_parameters
        )


def _create_components(means: Tensor, factors: Tensor, df: Tensor | None = None) -> Distribution:
    if df is None:
        return MultivariateNormal(means, scale_tril=factors)
    return MultivariateStudentT(df, means, scale_tril=factors)


def _compute_implicit_gradient_term(x: Tensor, logits: Tensor, means: Tensor, whiteners: Tensor) -> Tensor:
    """Return zeros with gradient (∂F/∂x)⁻¹ ∂F, where F_j = P(X_j < x_j | x_<j) in a Gaussian mixture."""
    # Each coordinate's standardised residual, given the preceding coordinates.
    z = multiply_matrix_vector(whiteners, x - means)
    log_pdfs = get_diagonal(whiteners).log() - z.square() / 2
    responsibilities = (logits[..., None] + log_pdfs.cumsum(-1) - log_pdfs).softmax(-2)
    component_cdfs = torch.special.ndtr(z)
    cdf = (responsibilities * component_cdfs).sum(-2, keepdim=True)
    with torch.no_grad():
        pdfs = (-z.square() / 2).exp() / math.sqrt(2 * math.pi)
        negative_scores = z[..., None] * whiteners  # of each conditional log density, with respect to x
        preceding_scores = negative_scores.cumsum(-2) - negative_scores
        derivatives = pdfs[..., None] * whiteners - (component_cdfs - cdf)[..., None] * preceding_scores
        jacobian = (responsibilities[..., None] * derivatives).sum(-3)
    return torch.linalg.solve_triangular(jacobian, (cdf - cdf.detach()).mT, upper=False)


@register_kl(MixtureDistribution, MixtureDistribution)
@register_kl(MixtureDistribution, Distribution)
@register_kl(Distribution, MixtureDistribution)
@with_exact_products
def _compute_mixture_kl(p: Distribution, q: Distribution) -> Tensor:
    p, q = (d.get_single_component() if isinstance(d, MixtureDistribution) else d for d in (p, q))
    return kl_divergence(p, q)


@register_kl(MultivariateStudentT, MultivariateNormal)
@with_exact_products
def _compute_student_normal_kl(p: MultivariateStudentT, q: MultivariateNormal) -> Tensor:
    trace = torch.linalg.solve_triangular(q.scale_tril, p.scale_tril, upper=False).square().sum((-2, -1))
    df = p.df.where(p.df > 2, 3.0)  # any value above 2 keeps the masked branch's gradient finite
    return (trace * df / (df - 2) / 2 - q.log_prob(p.loc) - p.entropy()).where(p.df > 2, math.inf)
