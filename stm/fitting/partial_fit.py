"""`stm.partial_fit`: one pass of averaged online EM over a stream, with refits on a reservoir of its rows."""

import copy
import math
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor

from stm.data.column_names import align_columns
from stm.data.reservoir import Reservoir
from stm.data.samples import Samples
from stm.fitting.algorithms.em import update_parameters
from stm.fitting.algorithms.missing_values import compute_incomplete_statistics
from stm.fitting.fit import fit_rows
from stm.fitting.initialisation.initialise import initialise
from stm.fitting.options import FitOptions
from stm.fitting.registry import get_default_batch_size
from stm.mixtures.mixture import Mixture
from stm.mixtures.modules import MixtureModel
from stm.mixtures.reseeding import compute_min_mass, reseed_components
from stm.mixtures.shrinkage import Shrinkage
from stm.numerics.collectives import ProcessGroup
from stm.numerics.linalg import get_widest_float_dtype
from stm.numerics.transfers import cast_like

# A fit to m rows loses about p / 2m nats, for p parameters. The limit on elements bounds each call's cost.
_RESERVOIR_ROWS_PER_PARAMETER = 20
_MAX_RESERVOIR_ELEMENTS = 2**20
_MIN_RESERVOIR_BATCHES = 3
_START_UP_BATCHES = 2  # until the stream fills this many minibatches, the reservoir holds all of it
# A refit follows each growth of the stream by these factors.
_START_UP_REFIT_GROWTH = 1.5
_DRIFT_REFIT_GROWTH = 1.1
_MAX_REFIT_STEPS = 12  # at most 30 passes, since EM accelerates after ten steps
# The iterate's statistics span this fraction of the stream, plus the start-up rows. With fewer, light
# components overfit their rows and lose their weight.
_ITERATE_MEMORY_FRACTION = 1 / 25
_AVERAGE_MEMORY_FRACTION = 1 / 3


@torch.no_grad()
def partial_fit(model: MixtureModel, chunk: Any, *, weights: Any = None, seed: int = 0) -> None:
    """Update a mixture with one more chunk of a stream, in memory that is independent of the stream's length.

    The model then fits all rows so far, including those of an earlier `stm.fit`. Chunks may have any size.
    Early in a stream, and if it is sorted or drifts, components may be renumbered. The model holds a sample
    of the rows in memory. It is never saved or copied: after a load, samples from the model replace it.

    Args:
        model: A `GaussianMixture` or a `StudentTMixture`, fitted or new. It is updated in place.
        chunk: Rows (n, dim), in any form that `stm.fit` accepts. An empty chunk has no effect.
        weights: One weight per row. A weight of 3 counts as three copies.
        seed: Seeds the initialisation and the sampling.

    >>> from stm import GaussianMixture
    >>> model = GaussianMixture(2, 1)
    >>> for chunk in [[0.0]], [[1.0], [2.0]], [[50.0], [51.0], [52.0]]:
    ...     partial_fit(model, chunk)
    >>> sorted(model.means.flatten().round().tolist())
    [1.0, 51.0]
    """
    if not isinstance(model, MixtureModel):
        raise TypeError(f"model must be a GaussianMixture or a StudentTMixture, got {type(model).__name__}")
    if model.batch_shape:
        raise ValueError(f"partial_fit takes a single mixture, got batch_shape={model.batch_shape}")
    chunk, column_names = align_columns(chunk, model.column_names)
    if getattr(chunk, "shape", None) == (0, model.dim):
        return
    process_group = ProcessGroup(model.device)
    samples = Samples(
        chunk, weights, model.dim, model.dtype, process_group, may_promote=True, allow_missing=True
    )
    model.expects_missing_values |= samples.has_missing_values
    stream = _Stream(model, seed)
    mean_weight = samples.total_weight / len(samples)  # `iterate_blocks` divides the weights by it
    order = torch.randperm(len(samples), generator=_create_generator(model, seed), device="cpu")
    for indices in order.tensor_split(math.ceil(len(samples) / stream.batch_size)):
        for rows, row_weights in samples.iterate_blocks(indices, get_widest_float_dtype(model.device)):
            if row_weights is None:
                stream.add_batch(rows, torch.ones(len(rows), dtype=torch.float64, device="cpu"))
            elif (is_used := row_weights > 0).any():
                stream.add_batch(rows[is_used], row_weights[is_used].cpu().double() * mean_weight)
    stream.write_state()
    model.column_names = column_names


class _Stream:
    """A model's streaming state during one call of `partial_fit`.

    Online EM converges fast only if its `iterate` forgets early statistics, and the model is the `average` of
    the iterates. If the reservoir shows drift, early rows differ from later ones, so nothing is forgotten.
    """

    def __init__(self, model: MixtureModel, seed: int) -> None:
        self.model, self.seed, self.batch_size = model, seed, get_default_batch_size(model)
        self.generator = _create_generator(model, seed + 1)
        self.start_up_size = _START_UP_BATCHES * self.batch_size
        accurate_size = _RESERVOIR_ROWS_PER_PARAMETER * model.n_parameters
        self.capacity = max(
            _MIN_RESERVOIR_BATCHES * self.batch_size, min(accurate_size, _MAX_RESERVOIR_ELEMENTS // model.dim)
        )
        self.reservoir = self._read_reservoir()
        self.average = self.iterate = model.mixture()
        if model.stream_iterate is not None:
            tensors = self.average.tensors()
            parts = model.stream_iterate.to(tensors[0]).split([t.numel() for t in tensors])
            iterate = self.average.with_tensors(map(Tensor.view_as, parts, tensors, strict=True))
            self.iterate = replace(iterate, **{p: getattr(self.average, p) for p in model.fixed_parts()})

    def _read_reservoir(self) -> Reservoir:
        """Return the model's reservoir, or else samples from the model that stand for its earlier rows."""
        model = self.model
        if model.reservoir is not None:
            return model.reservoir
        if not model.fitted:
            weights = torch.empty(0, dtype=torch.float64, device="cpu")
            return Reservoir(weights.view(0, model.dim), weights)
        total_weight = int(model.fitted_row_count) or self.batch_size
        count = min(max(total_weight, self.start_up_size), self.capacity)
        rows = model.mixture().to_device(torch.device("cpu")).sample(count, self.generator)
        weights = torch.full((count,), total_weight / count, dtype=torch.float64, device="cpu")
        return Reservoir(rows, weights)

    def add_batch(self, rows: Tensor, weights: Tensor) -> None:
        """Update the state with `rows` and their positive `weights`, which are on the CPU."""
        previous_count, previous_weight = len(self.reservoir.rows), self.reservoir.total_weight
        self.reservoir = self.reservoir.add_rows(rows, weights, self.capacity, self.generator)
        if previous_count < self.start_up_size:
            count = len(self.reservoir.rows)
            if count >= self.start_up_size or _crosses_power(previous_count, count, _START_UP_REFIT_GROWTH):
                self._refit_on_all_rows()
                return
        has_drift = self.reservoir.detect_drift()
        self._run_online_step(rows, weights, previous_weight, has_drift)
        if has_drift and _crosses_power(previous_weight, self.reservoir.total_weight, _DRIFT_REFIT_GROWTH):
            self.model.assign(self.average, keep=self.model.fixed_parts())
            # The new fit is scored on its own training rows, which favours it by p / m nats.
            self._adopt_new_fit_if_better(margin=self.model.n_parameters / self.reservoir.effective_size)

    def _run_online_step(
        self, rows: Tensor, weights: Tensor, previous_weight: float, has_drift: bool
    ) -> None:
        model, batch_weight = self.model, float(weights.sum())
        total_weight, fixed_parts = previous_weight + batch_weight, model.fixed_parts()
        model.shrinkage *= previous_weight / total_weight
        memory = min(previous_weight, self.start_up_size + _ITERATE_MEMORY_FRACTION * previous_weight)
        if has_drift:
            self.iterate, memory = self.average, previous_weight
        shrinkage = Shrinkage.from_buffers(model.floor, model.shrinkage)
        rows = rows.to(model.dtype)
        weights = cast_like(weights / batch_weight, rows)
        if model.expects_missing_values:
            statistics = compute_incomplete_statistics(self.iterate, rows, weights, shrinkage.floor)
        else:
            statistics = self.iterate.compute_statistics(rows, weights)
        if not statistics.log_likelihood.isfinite():
            raise FloatingPointError(f"the chunk overflowed {model.dtype}: rescale it, or fit in float64")
        rate = batch_weight / (batch_weight + memory)
        self.iterate = update_parameters(
            self.iterate, statistics, shrinkage, fixed_parts, model.dtype, rate=rate
        )
        # The average never lags an iterate whose own memory is as long.
        fraction = min(1.0, batch_weight / (_AVERAGE_MEMORY_FRACTION * total_weight))
        if memory >= _AVERAGE_MEMORY_FRACTION * previous_weight:
            fraction = 1.0
        self.average = self.average.map(lambda a, b: a.lerp(b, fraction), self.iterate)
        is_dead = self.iterate.weights < compute_min_mass(model.n_components, total_weight)
        if is_dead.any():
            self.average = self.iterate = reseed_components(self.average, is_dead, fixed_parts)

    def _refit_on_all_rows(self) -> None:
        """Continue from the current parameters, and compare with a new initialisation."""
        model, was_fitted = self.model, bool(self.model.fitted)
        if model.zero_mean and len(self.reservoir.rows) >= self.start_up_size:
            # These components overlap, so one that has overfitted its few rows gets none of the later ones.
            rows, weights = self._get_fit_data()
            initialise(model, rows, weights=weights, seed=self.seed, distributed=False)
            self.average = self.iterate = model.mixture()
            return
        if was_fitted:
            model.assign(self.average, keep=model.fixed_parts())
        self._fit_reservoir(model)
        self.average = self.iterate = model.mixture()
        if was_fitted:
            self._adopt_new_fit_if_better(margin=0.0)

    def _adopt_new_fit_if_better(self, margin: float) -> None:
        """Replace the model by a new fit to the reservoir, if that gains more than `margin` nats per row."""
        model, candidate = self.model, copy.deepcopy(self.model)
        rows, weights = self._get_fit_data()
        initialise(candidate, rows, weights=weights, seed=self.seed, distributed=False)
        log_likelihood = self._fit_reservoir(candidate)
        if log_likelihood - margin <= float(model.log_prob(rows).cpu().double() @ weights / weights.sum()):
            return
        model.to(candidate.logits.dtype).load_state_dict(candidate.state_dict())
        self.average = self.iterate = model.mixture()

    def _fit_reservoir(self, model: MixtureModel) -> float:
        rows, weights = self._get_fit_data()
        options = FitOptions(
            method="mmf", weights=weights, max_iter=_MAX_REFIT_STEPS, seed=self.seed, distributed=False
        )
        log_likelihood = fit_rows(model, rows, options).log_likelihood
        assert log_likelihood is not None
        return log_likelihood

    def _get_fit_data(self) -> Reservoir:
        """Return the reservoir with at least one row per component, and one value in each column."""
        rows, weights = self.reservoir
        rows = rows.masked_fill(rows.isnan().all(0), 0.0)
        copy_count = math.ceil(self.model.n_components / len(rows))
        return Reservoir(rows.repeat(copy_count, 1), weights.repeat(copy_count) / copy_count)

    def write_state(self) -> None:
        model = self.model
        model.assign(self.average, keep=model.fixed_parts())
        model.reset_stream()
        model.fitted_row_count.fill_(round(self.reservoir.total_weight))
        model.reservoir = self.reservoir
        model.stream_iterate = _flatten_mixture(self.iterate).to(model.logits.dtype)


def _create_generator(model: MixtureModel, seed: int) -> torch.Generator:
    """Return a generator that depends only on `seed` and the position in the stream."""
    return torch.Generator().manual_seed(hash((seed, int(model.fitted_row_count))) % 2**63)


def _crosses_power(low: float, high: float, base: float) -> bool:
    """Return whether (`low`, `high`] contains a power of `base`."""
    return low == 0 or math.floor(math.log(low, base)) < math.floor(math.log(high, base))


def _flatten_mixture(mixture: Mixture) -> Tensor:
    return torch.cat([t.flatten() for t in mixture.tensors()])
