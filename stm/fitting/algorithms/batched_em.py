"""Many small mixtures, each with its own rows, fitted as one batch."""

import math
from functools import partial

import torch
from torch import Tensor

from stm.fitting.algorithms.em import StepOptions, run_iteration
from stm.fitting.algorithms.extrapolation import run_extrapolated_steps
from stm.fitting.loop.algorithm import FitAlgorithm
from stm.fitting.loop.loop import PLAIN_ITERATION_COUNT, compute_tolerance_factor
from stm.kernels import graphs
from stm.kernels.calls import replay_nested_call
from stm.mixtures.mixture import Mixture
from stm.mixtures.modules import MixtureModel
from stm.mixtures.reseeding import compute_min_mass
from stm.mixtures.shrinkage import Shrinkage
from stm.numerics.linalg import to_widest_float

_EXTRAPOLATION_HORIZON = (
    3.0  # The gain that is assumed to remain after a plain step, in multiples of its own.
)
_MIN_CONVERGED_FRACTION = 0.2  # Above this fraction, removing converged members amortises the copy.


class BatchedEM(FitAlgorithm):
    """EM or MMF on every member of a batch, with a convergence test per member.

    `mixture`, `x` and `weights` hold only the members at `active_indices`, along one flattened batch axis.
    """

    is_monotone = True

    def __init__(
        self, model: MixtureModel, x: Tensor, weights: Tensor, accelerated: bool, tol: float
    ) -> None:
        self.model, self.accelerated, self.fixed = model, accelerated, model.fixed_parts()
        batch_ndim, member_count = len(model.batch_shape), math.prod(model.batch_shape)
        self.tol = tol * compute_tolerance_factor(model.n_parameters // member_count, x.shape[-2])
        self.step_count = 0
        self.full_batch = self.mixture = model.mixture().detach().map(lambda t: t.flatten(0, batch_ndim - 1))
        self.data = x.to(model.dtype), (weights / weights.sum(-1, keepdim=True)).to(model.dtype)
        self.x, self.weights = (t.flatten(0, batch_ndim - 1) for t in self.data)
        self.active_indices = torch.arange(member_count, device=x.device)
        self.log_likelihoods = to_widest_float(x.new_full((member_count,), math.inf))
        self.has_unconverged_members = True

    @torch.no_grad()
    def step(self) -> Tensor:
        if not self.has_unconverged_members:
            return self.log_likelihoods.mean()
        active_indices, model = self.active_indices, self.model
        shrinkage = Shrinkage.from_buffers(
            model.floor.view(-1, model.dim)[active_indices], model.shrinkage.view(-1)[active_indices]
        )
        min_mass = compute_min_mass(model.n_components, self.x.shape[1])
        options = StepOptions(shrinkage, frozenset(self.fixed), self.x.dtype, self.accelerated, 1.0, min_mass)
        run_step = partial(self._run_step, options)
        is_extrapolated = self.tol > 0 and self.step_count >= PLAIN_ITERATION_COUNT
        if is_extrapolated:
            self.mixture = run_extrapolated_steps(
                self.mixture, run_step, shrinkage.floor, self.fixed, self.tol
            )
        self.mixture, log_likelihood = run_step(self.mixture)
        self.step_count += 1

        gains = (log_likelihood - self.log_likelihoods[active_indices]).abs()
        is_unconverged = ~(gains * (1 if is_extrapolated else _EXTRAPOLATION_HORIZON) < self.tol)
        self.log_likelihoods[active_indices] = log_likelihood
        self.has_unconverged_members = bool(is_unconverged.any())
        if is_unconverged.float().mean() < 1 - _MIN_CONVERGED_FRACTION:
            self._merge_active_members()
            self.active_indices, self.x, self.weights = (
                active_indices[is_unconverged],
                self.x[is_unconverged],
                self.weights[is_unconverged],
            )
            self.mixture = self.mixture.map(lambda t: t[is_unconverged])
        return self.log_likelihoods.mean()

    def _run_step(self, options: StepOptions, mixture: Mixture) -> tuple[Mixture, Tensor]:
        self.rows_seen += self.x.shape[:2].numel()
        arguments = mixture, self.x, self.weights, 1.0, options
        if len(self.active_indices) == len(self.log_likelihoods):
            return replay_nested_call(self.x.device, run_iteration, *arguments)[:2]
        with graphs.run_eagerly():  # These shapes recur too rarely to amortise a graph capture.
            return run_iteration(*arguments)[:2]

    @torch.no_grad()
    def compute_log_likelihood(self) -> float:
        """Return the mean log-likelihood under the module's parameters, averaged over the members."""
        x, weights = self.data
        return float(to_widest_float(self.model.mixture().log_prob(x) * weights).sum(-1).mean())

    def request_exact_step(self) -> bool:
        """Keep the loop running until every member has converged, even if their mean has."""
        return self.has_unconverged_members

    def _merge_active_members(self) -> None:
        self.full_batch = self.full_batch.map(
            lambda full, active: full.index_copy(0, self.active_indices, active), self.mixture
        )

    def write_parameters(self) -> None:
        self._merge_active_members()
        self.model.assign(
            self.full_batch.map(lambda t: t.unflatten(0, self.model.batch_shape)), keep=self.fixed
        )
