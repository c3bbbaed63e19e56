"""The four patch models that Zoran and Weiss compare with mixtures. docs/patch-models.md has the formulas."""

import math
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from stm.mixtures.density import Density
from stm.numerics.backward import with_exact_products
from stm.numerics.limits import check_count
from stm.numerics.linalg import (
    compute_cholesky,
    get_chunk_size,
    invert_lower_triangular,
    to_widest_float,
    use_full_precision,
)
from stm.numerics.patch_grids import get_detail_basis
from stm.numerics.transfers import cast_like, get_cached_constant
from stm.priors.patch_prior import PatchPrior

_MAX_SCALES = 256
_INITIAL_LOG_SCALE_RANGE = (2, -6)  # Of the variances in f, whose responses have unit variance.
_MIN_LOG_ODDS = -40  # Much smaller odds are denormal numbers, which are slow.
_MIN_NOISE_VARIANCE = 1e-30  # The posterior mean divides by it.
# Expectation propagation. A higher rate oscillates under strong noise.
_PROPAGATION_STEPS, _PROPAGATION_RATE = 8, 0.5
_SLOPE_RANGE = (1e-4, 0.95)  # The Gaussian approximation has a positive variance only for slopes in (0, 1).


class ScaleMixture(NamedTuple):
    """The density f(y) = Σ π_k N(y; 0, s_k) of one filter response."""

    log_weights: Tensor
    variances: Tensor

    def compute_posterior(self, y: Tensor, noise: Tensor | float = 0.0) -> tuple[Tensor, Tensor]:
        """Return the log density of responses `y` (n, d) with noise variance `noise`, and p(k | y)."""
        log_weights, variances = (t.to(y)[:, None, None] for t in self)
        noisy_variances = variances + noise
        log_normalisers = log_weights - (2 * math.pi * noisy_variances).log() / 2
        log_joint = torch.addcmul(log_normalisers, y.square(), -0.5 / noisy_variances)
        peak = log_joint.detach().amax(0)
        odds = (log_joint - peak).clamp(min=_MIN_LOG_ODDS).exp()
        total = odds.sum(0)
        return peak + total.log(), odds / total

    def denoise_responses(self, y: Tensor, noise: Tensor) -> tuple[Tensor, Tensor]:
        """Return the posterior mean of each noisy response, and its derivative with respect to `y`."""
        variances = self.variances.to(y)[:, None, None]
        responsibilities, noise_fractions = self.compute_posterior(y, noise)[1], noise / (variances + noise)
        mean_fraction = (responsibilities * noise_fractions).sum(0)
        fraction_variance = (responsibilities * (noise_fractions - mean_fraction).square()).sum(0)
        return y * (1 - mean_fraction), 1 - mean_fraction + fraction_variance * y.square() / noise

    def sample(self, shape: tuple[int, int], generator: torch.Generator | None) -> Tensor:
        options: dict[str, Any] = {"dtype": self.variances.dtype, "device": self.variances.device}
        boundaries = self.log_weights.exp().cumsum(0)[:-1]
        labels = torch.bucketize(torch.rand(shape, generator=generator, **options), boundaries)
        return self.variances[labels].sqrt() * torch.randn(shape, generator=generator, **options)


class FilterModel(Density):
    """Zero-mean rows whose responses y = Wx are independent: log p(x) = Σ log f(y_i) + log|det W|."""

    def filters(self) -> Tensor:
        """Return W, with one filter in each row. The columns of its inverse are the basis vectors of x."""
        raise NotImplementedError

    def response_density(self) -> ScaleMixture:
        """Return f, which is the standard normal density unless a model learns it."""
        zero = to_widest_float(torch.zeros(1, device=self.device))
        return ScaleMixture(zero, zero + 1)

    @with_exact_products
    def log_prob(self, x: Tensor) -> Tensor:
        """log p(x) for (..., dim), differentiable in x and in the parameters."""
        rows, shape = self._flatten_rows(x)
        filters, f = self.filters(), self.response_density()
        with use_full_precision(rows.device):
            sums = [
                f.compute_posterior(y)[0].sum(1) for y in self.split_into_chunks(rows @ filters.T.to(rows))
            ]
        return (torch.cat(sums) + filters.slogdet()[1].to(rows)).view(shape)

    @torch.no_grad()
    def sample(self, n: int, generator: torch.Generator | None = None) -> Tensor:
        """n independent rows."""
        responses = self.response_density().sample((n, self.dim), generator)
        return (responses @ self.filters().inverse().T).to(self.dtype)

    @with_exact_products
    def posterior_mean(self, noisy: Tensor, variance: Tensor | float) -> Tensor:
        """E[x | x + noise] for (..., dim), where the noise is white with the scalar `variance`."""
        rows, _ = self._flatten_rows(noisy)
        variance = cast_like(torch.as_tensor(variance, dtype=rows.dtype), rows).clamp(min=_MIN_NOISE_VARIANCE)
        with use_full_precision(rows.device):
            clean = torch.cat([self._denoise_rows(chunk, variance) for chunk in self.split_into_chunks(rows)])
        return clean.view(noisy.shape).to(torch.result_type(noisy, 1.0))

    def split_into_chunks(self, rows: Tensor) -> tuple[Tensor, ...]:
        """Split `rows` into chunks for which the terms of f fit in the CPU cache."""
        return rows.split(get_chunk_size(4 * self.dim * len(self.response_density().variances), rows.device))

    def _denoise_rows(self, rows: Tensor, variance: Tensor) -> Tensor:
        """The Wiener filter, which is exact for a Gaussian f."""
        filters = self.filters()
        identity = torch.eye(self.dim, dtype=filters.dtype, device=filters.device)
        return rows @ (identity + cast_like(variance, filters) * filters.T @ filters).inverse().to(rows)

    def _has_initial_parameters(self) -> bool:
        return not self.get_parameter("log_variances").any()


class IndependentPixels(FilterModel):
    """Independent pixels N(0, σ_i²) with the patch's mean noise_fractions: N(0, B diag(σ²) Bᵀ).

    Its rows are a `PatchPrior`'s, the coefficients in the cosine basis B.

    Args:
        dim: channels × (size^ndim − 1), for patches of that size.
        channels: The channel count of the prior, 1 or 3.
        ndim: 2 for images or 3 for volumes.

    >>> IndependentPixels(63).n_parameters
    64
    """

    kind = "independent-pixels"

    def __init__(self, dim: int, channels: int = 1, ndim: int = 2) -> None:
        super().__init__(dim)
        prior = PatchPrior(Density(dim), channels, ndim)
        self.channels, self.size, self.ndim = prior.channels, prior.size, prior.ndim
        self.log_variances = nn.Parameter(torch.zeros(self.channels * self.size**self.ndim))

    def config(self) -> dict[str, Any]:
        return {"dim": self.dim, "channels": self.channels, "ndim": self.ndim}

    @property
    def n_parameters(self) -> int:
        return len(self.log_variances)

    def basis(self) -> Tensor:
        """Return B. It is not a buffer, because casting the module would round it."""
        return get_cached_constant(
            get_detail_basis, self.channels, self.size, self.ndim, like=to_widest_float(self.log_variances)
        )

    def filters(self) -> Tensor:
        basis = self.basis()
        return invert_lower_triangular(
            compute_cholesky(basis * to_widest_float(self.log_variances).exp() @ basis.T)
        )


class WhitenedModel(FilterModel):
    """A model whose filters whiten the data, by its principal `axes` (rows) and the variances along them.

    Orthogonal matrices are buffers, so any values of the parameters give a valid density.
    """

    axes: Tensor

    def __init__(self, dim: int) -> None:
        super().__init__(dim)
        self.log_variances = nn.Parameter(torch.zeros(self.dim))
        self.register_buffer("axes", torch.eye(self.dim))

    @property
    def n_parameters(self) -> int:
        return self.dim * (self.dim + 1) // 2

    def whitener(self) -> Tensor:
        """The map to principal components of unit variance."""
        return to_widest_float(self.axes) * (-to_widest_float(self.log_variances) / 2).exp()[:, None]

    def filters(self) -> Tensor:
        return self.whitener()


class SingleGaussian(WhitenedModel):
    """One zero-mean Gaussian with a full covariance, N(0, Σ).

    Args:
        dim: d, the length of a row.

    >>> round(SingleGaussian(1).log_prob(torch.zeros(1)).item(), 4)
    -0.9189
    """

    kind = "single-gaussian"


class SparsePCA(WhitenedModel):
    """Independent principal components with one heavy-tailed density f: p(x) = |det W| Π_i f((Wx)_i).

    W whitens the rows along their principal axes.

    Args:
        dim: d, the length of a row.
        n_scales: The number of zero-mean Gaussians that make up f.

    >>> SparsePCA(15).filters().shape
    torch.Size([15, 15])
    """

    kind = "sparse-pca"

    def __init__(self, dim: int, n_scales: int = 8) -> None:
        super().__init__(dim)
        self.n_scales = check_count("n_scales", n_scales, _MAX_SCALES)
        self.logits = nn.Parameter(torch.zeros(self.n_scales))
        self.log_scales = nn.Parameter(torch.linspace(*_INITIAL_LOG_SCALE_RANGE, self.n_scales))  # log s_k

    def config(self) -> dict[str, Any]:
        return {"dim": self.dim, "n_scales": self.n_scales}

    @property
    def n_parameters(self) -> int:
        return super().n_parameters + 2 * (self.n_scales - 1)  # The whitener fixes the variance of f.

    def response_density(self) -> ScaleMixture:
        return ScaleMixture(
            to_widest_float(self.logits).log_softmax(0), to_widest_float(self.log_scales).exp()
        )

    def _denoise_rows(self, rows: Tensor, variance: Tensor) -> Tensor:
        """Exact: white noise is independent along orthogonal axes, so each component shrinks alone."""
        axes, deviations = self.axes.to(rows), (self.log_variances.to(rows) / 2).exp()
        clean, _ = self.response_density().denoise_responses(
            rows @ axes.T / deviations, variance / deviations**2
        )
        return clean * deviations @ axes


class ICA(SparsePCA):
    """Independent component analysis with one heavy-tailed density f: p(x) = |det W| Π_i f((Wx)_i).

    W whitens the rows, and then rotates them by a learned `rotation`.

    Args:
        dim: d, the length of a row.
        n_scales: The number of zero-mean Gaussians that make up f.

    >>> ICA(15).rotation.shape
    torch.Size([15, 15])
    """

    kind = "ica"
    rotation: Tensor

    def __init__(self, dim: int, n_scales: int = 8) -> None:
        super().__init__(dim, n_scales)
        self.register_buffer("rotation", torch.eye(self.dim))

    @property
    def n_parameters(self) -> int:
        return super().n_parameters + self.dim * (self.dim - 1) // 2

    def sphering(self) -> Tensor:
        """The whitener Σ^-½. It is invariant to the axes' order and signs, which a refit may change."""
        return to_widest_float(self.axes).T @ self.whitener()

    def filters(self) -> Tensor:
        return to_widest_float(self.rotation) @ self.sphering()

    def _denoise_rows(self, rows: Tensor, variance: Tensor) -> Tensor:
        """Expectation propagation, as the exact mean has K^d terms.

        The noise is independent along the principal axes and the prior along the filters. Each step solves
        one factor exactly, with an isotropic Gaussian approximation of the other.
        """
        f, axes = self.response_density(), self.axes.to(rows)
        deviations, rotation = (self.log_variances.to(rows) / 2).exp(), self.rotation.to(rows) @ axes.T
        observed, noise = rows @ axes.T / deviations, variance / deviations**2
        prior_mean, prior_variance = torch.zeros_like(observed), (f.log_weights.exp() @ f.variances).to(rows)
        for _ in range(_PROPAGATION_STEPS):
            gain = prior_variance / (prior_variance + noise)
            mean_gain = gain.mean(-1, keepdim=True)
            responses = (prior_mean + gain * (observed - prior_mean) / mean_gain) @ rotation.T
            response_noise = (gain * noise).mean(-1, keepdim=True) / mean_gain
            clean, slopes = f.denoise_responses(responses, response_noise)
            slope = slopes.mean(1, keepdim=True).clamp(*_SLOPE_RANGE)
            # A damped step in the natural parameters of the prior's approximation.
            old_precision = (1 - _PROPAGATION_RATE) / prior_variance
            new_precision = _PROPAGATION_RATE * (1 / slope - 1) / response_noise
            prior_variance = 1 / (old_precision + new_precision)
            prior_mean = prior_mean.lerp(
                (clean - slope * responses) / (1 - slope) @ rotation, new_precision * prior_variance
            )
        return prior_mean.lerp(observed, prior_variance / (prior_variance + noise)) * deviations @ axes
