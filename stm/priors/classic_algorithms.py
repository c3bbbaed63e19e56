"""The fitting algorithms of the classic patch models. Each updates its model in place."""

import math
from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor

from stm import optim
from stm.data.samples import Samples
from stm.fitting.loop.algorithm import FitAlgorithm, MinibatchConfig
from stm.fitting.registry import register_algorithm
from stm.mixtures.parameterised import RELATIVE_FLOOR
from stm.numerics.linalg import to_widest_float, use_full_precision
from stm.priors.classic import ICA, FilterModel, IndependentPixels, SingleGaussian, SparsePCA, WhitenedModel


def compute_second_moment(samples: Samples) -> Tensor:
    """Return E[xxᵀ], with a diagonal floor relative to each column's scale so that it is invertible."""
    local_sum = to_widest_float(torch.zeros(samples.dim, samples.dim, device=samples.process_group.device))
    for x, weights in samples.iterate_blocks():
        x = to_widest_float(x)
        local_sum += x.T @ (x if weights is None else x * weights[:, None])
    moment = samples.process_group.all_reduce_sum([local_sum])[0] / len(samples)
    mean_squares = moment.diagonal()
    if not mean_squares.any():
        raise ValueError("the data is zero everywhere, so its second moment is singular")
    return moment + torch.diag(RELATIVE_FLOOR * mean_squares.where(mean_squares > 0, mean_squares.max()))


@register_algorithm(SingleGaussian, "em")
class MomentMatching(FitAlgorithm):
    """Whitens by the data's second moment. That is one Gaussian's exact fit, and the subclasses' start."""

    is_monotone = True

    @torch.no_grad()
    def __init__(self, model: FilterModel, samples: Samples, minibatch_config: MinibatchConfig) -> None:
        self.model, self.samples, self.moment = model, samples, compute_second_moment(samples)
        if isinstance(model, WhitenedModel):
            variances, vectors = torch.linalg.eigh(self.moment)
            min_variance = RELATIVE_FLOOR * self.moment.diagonal().min()
            model.log_variances.copy_(variances.flip(0).clamp(min=min_variance).log())
            model.axes.copy_(vectors.T.flip(0))
        model.fitted.fill_(True)

    @torch.no_grad()
    def step(self) -> Tensor:
        filters, self.rows_seen = self.model.filters(), len(self.samples)
        mean_squared_norm = (filters @ self.moment * filters).sum()
        return filters.slogdet()[1] - (mean_squared_norm + self.model.dim * math.log(2 * math.pi)) / 2


@register_algorithm(IndependentPixels, "em")
class PixelEM(MomentMatching):
    """EM for the pixel variances, with the removed patch mean as the latent variable."""

    model: IndependentPixels

    @torch.no_grad()
    def step(self) -> Tensor:
        log_likelihood, filters = super().step(), self.model.filters()
        variances = to_widest_float(self.model.log_variances).exp()
        covariances = filters @ self.model.basis() * variances  # of each response with each pixel
        posterior_mean_squares = (filters @ self.moment @ filters.T @ covariances * covariances).sum(0)
        posterior_variances = (variances - covariances.square().sum(0)).clamp(min=0)
        self.model.log_variances.copy_((posterior_mean_squares + posterior_variances).log())
        return log_likelihood


@register_algorithm(SparsePCA, "em")
class ScaleEM(MomentMatching):
    """EM for the scale mixture f, on the pooled responses of all filters."""

    model: SparsePCA

    def iterate_responses(self, matrix: Tensor) -> Iterator[tuple[Tensor, Tensor]]:
        """Yield chunks of this rank's rows times `matrix`ᵀ, and their normalised weights (n, 1)."""
        self.rows_seen += len(self.samples)
        for x, weights in self.samples.iterate_blocks():
            row_weights = (x.new_ones(len(x)) if weights is None else weights)[:, None] / len(self.samples)
            yield from zip(
                self.model.split_into_chunks(x @ matrix.T.to(x)),
                self.model.split_into_chunks(row_weights),
                strict=True,
            )

    @torch.no_grad()
    def step(self) -> Tensor:
        filters, response_density = self.model.filters(), self.model.response_density()
        total, mass, weighted_squares = filters.new_zeros(()), *filters.new_zeros(2, self.model.n_scales)
        with use_full_precision(filters.device):
            for y, row_weights in self.iterate_responses(filters):
                log_density, responsibilities = response_density.compute_posterior(y)
                total += (row_weights * log_density).sum()
                mass += responsibilities.flatten(1) @ row_weights.expand_as(y).flatten()
                weighted_squares += responsibilities.flatten(1) @ (row_weights * y.square()).flatten()
        total, mass, weighted_squares = self.samples.process_group.all_reduce_sum(
            [total, mass, weighted_squares]
        )
        self.model.logits.copy_(mass.log())
        self.model.log_scales.copy_((weighted_squares / mass).clamp(min=RELATIVE_FLOOR).log())
        return total + filters.slogdet()[1]


@register_algorithm(ICA, "ipalm")
class RotationAscent(ScaleEM):
    """Alternates an EM step on f with an iPALM step on the rotation, which the prox keeps orthogonal."""

    model: ICA
    is_monotone = False

    def __init__(self, model: ICA, samples: Samples, minibatch_config: MinibatchConfig) -> None:
        orthogonal = optim.prox.Orthogonal()
        if not model.fitted:  # the identity would be a poor local optimum on cosine coefficients
            generator = torch.Generator().manual_seed(minibatch_config.seed)
            random_matrix = torch.randn(
                model.dim, model.dim, generator=generator, dtype=torch.float64, device="cpu"
            )
            model.rotation.copy_(orthogonal(random_matrix, 0.0).to(model.rotation.dtype))
        super().__init__(model, samples, minibatch_config)
        self.rotation = model.rotation.to(model.dtype, copy=True).requires_grad_()
        self.optimizer = optim.IPALM([self.rotation], prox=orthogonal)

    @torch.no_grad()
    def compute_loss_and_gradient(self) -> Tensor:
        """Return the negative mean log-likelihood up to a constant, and set `self.rotation.grad`."""
        response_density, rotation = self.model.response_density(), to_widest_float(self.rotation)
        total, moment = rotation.new_zeros(()), torch.zeros_like(rotation)
        for y, row_weights in self.iterate_responses(rotation @ self.model.sphering()):
            log_density, responsibilities = response_density.compute_posterior(y)
            precisions = 1 / response_density.variances.to(y)
            scores = y * torch.tensordot(precisions, responsibilities, 1)  # −(log f)′
            total += (row_weights * log_density).sum()
            moment += (row_weights * scores).T @ y
        total, moment = self.samples.process_group.all_reduce_sum([total, moment])
        # Inertial extrapolation leaves the orthogonal group, so the log-determinant has a gradient.
        moment.diagonal().sub_(1)
        self.rotation.grad = (moment @ rotation.inverse().T).to(self.rotation)
        return -total - rotation.slogdet()[1]

    def step(self) -> Tensor:
        log_likelihood = super().step()
        with use_full_precision(self.rotation.device):
            self.optimizer.step(self.compute_loss_and_gradient)
        self.model.rotation.copy_(self.rotation.detach())
        return log_likelihood

    def get_diagnostics(self) -> dict[str, dict[str, float]]:
        [block] = self.optimizer.diagnostics()
        return {"rotation": {name: float(value) for name, value in block.items()}}

    def state_dict(self) -> dict[str, Any]:
        return self.optimizer.state_dict()

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self.optimizer.load_state_dict(state)
