"""Fitting a density to rows: load the data, initialise or resume the model, and run the loop."""

import math
from collections.abc import Callable
from dataclasses import replace
from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.utils.data import DataLoader

from stm.data.column_names import align_columns
from stm.data.labels import Labels
from stm.data.patches import Patches
from stm.data.samples import Samples
from stm.fitting.algorithms.batched_em import BatchedEM
from stm.fitting.algorithms.earlier_rows import record_fitted_rows
from stm.fitting.algorithms.em import EM
from stm.fitting.algorithms.grouped_e_step import GroupedEStep
from stm.fitting.algorithms.missing_values import enable_missing_values
from stm.fitting.algorithms.online_em import run_minibatch_warm_up
from stm.fitting.initialisation.initialise import InitialisationOptions, prepare_batched_model, prepare_model
from stm.fitting.initialisation.labelled_start import adapt_start_to_labels
from stm.fitting.initialisation.soft_kmeans import refine_means
from stm.fitting.loop.algorithm import compute_mean_statistics
from stm.fitting.loop.callbacks import Callbacks
from stm.fitting.loop.checkpoint import CHECKSUM_KEY, Checkpoint
from stm.fitting.loop.loop import FitLoop, compute_tolerance_factor
from stm.fitting.options import FitOptions
from stm.fitting.registry import DEFAULT_FULL_BATCH_STEPS, FitConfig
from stm.mixtures.density import Density
from stm.mixtures.modules import MixtureModel
from stm.monitoring.records import FitResult
from stm.numerics.collectives import ProcessGroup

_MAX_MONITORED_ROWS = 20_000  # bounds the cost of evaluating the likelihood at each check
_LABELLED_METHODS = ("auto", "em", "mmf", "online")  # The others reseed components regardless of classes.
_NOISY_SCORE_PATIENCE = 5  # checks, for a score that is not monotone


def fit_rows(density: Density, data: Any, options: FitOptions) -> FitResult:
    """Fit `density`, which may be a batch of mixtures, to the rows in `data`."""
    callbacks = Callbacks(density, options.callbacks, options.logdir, options.writer)
    if isinstance(density, MixtureModel) and density.batch_shape:
        return _fit_mixture_batch(density, data, options, callbacks)
    fit_type = DensityFit if options.labels is None else _LabelledFit
    return fit_type(density, data, options).run(callbacks)


def _fit_mixture_batch(
    model: MixtureModel, data: Any, options: FitOptions, callbacks: Callbacks
) -> FitResult:
    initialisation = _create_initialisation_options(model, options)
    if options.method not in ("auto", "em", "mmf"):
        raise ValueError(
            f"a batch of mixtures takes the method 'auto', 'mmf' or 'em', got {options.method!r}"
        )
    unsupported = {
        "labels": options.labels,
        "validation": options.validation,
        "checkpoint": options.checkpoint,
        "batch_size": options.batch_size,
        "logdir": options.logdir,
        "writer": options.writer,
    }
    if names := [name for name, value in unsupported.items() if value is not None]:
        raise ValueError(f"a batch of mixtures does not support {', '.join(names)}")
    x, weights = prepare_batched_model(
        model, data, options.weights, options.seed, initialisation, not model.fitted
    )
    algorithm = BatchedEM(model, x, weights, options.method != "em", options.tol)
    loop = FitLoop(
        model,
        algorithm,
        ProcessGroup(model.device),
        max_iter=options.max_iter or DEFAULT_FULL_BATCH_STEPS,
        tol=options.tol,
        patience=options.patience or 1,
        max_seconds=options.max_seconds,
        compute_objective=algorithm.compute_log_likelihood,
    )
    return loop.run("em" if options.method == "em" else "mmf", None, callbacks)


def _create_initialisation_options(density: Density, options: FitOptions) -> InitialisationOptions:
    initialisation = InitialisationOptions.from_arguments(
        density.dim, options.starts, options.shrinkage, options.floor
    )
    if initialisation != InitialisationOptions() and not isinstance(density, MixtureModel):
        raise ValueError(f"starts, shrinkage and floor apply to mixtures, not to {type(density).__name__}")
    return initialisation


class DensityFit:
    """One fit of a density. The constructor loads the data and initialises or resumes the model.

    A subclass that generates its rows overrides `load_samples` and `compute_checksum`.
    """

    def __init__(self, density: Density, data: Any, options: FitOptions) -> None:
        self.density, self.options = density, options
        self.initialisation = _create_initialisation_options(density, options)
        self.process_group = ProcessGroup.from_default_group(density.device, options.distributed)
        config = FitConfig.from_arguments(
            density, options.method, options.batch_size, options.seed, options.estimator
        )
        data, column_names = align_columns(data, density.column_names)
        self.samples = self.load_samples(data, options.weights, options.seed, config.max_generated_rows)
        self.validation_samples = None
        if options.validation is not None:
            validation, _ = align_columns(options.validation, column_names)
            self.validation_samples = self.load_samples(
                validation, None, options.seed + 1, _MAX_MONITORED_ROWS
            )
        self.samples.column_names = column_names
        self._select_e_step()
        if (
            config.method == "auto"
            and self.samples.has_missing_values
            and len(self.samples) <= self.samples.block_size
        ):
            # MMF sorts the rows by pattern once, not in each minibatch.
            config = replace(config, method="mmf")
        self.config = config.resolve(self.samples)

        self.checkpoint = self._create_checkpoint()
        self.resumed_state = self._load_checkpoint()
        if not self.resumed_state:
            self._initialise_model()
        for samples in filter(None, (self.samples, self.validation_samples)):
            samples.dtype = density.dtype  # which initialising or resuming may have promoted
        density.column_names = column_names
        self.loop = self._create_loop()

    def run(self, callbacks: Callbacks) -> FitResult:
        return self.loop.run(self.config.method, self.resumed_state, callbacks)

    def load_samples(self, data: Any, weights: Any, seed: int, max_generated_rows: int | None) -> Samples:
        """Return the rows of `data`. `seed` and `max_generated_rows` apply only to generated rows."""
        density, is_mixture = self.density, isinstance(self.density, MixtureModel)
        return Samples(
            data,
            weights,
            density.dim,
            density.dtype,
            self.process_group,
            may_promote=is_mixture,
            allow_missing=is_mixture,
        )

    def compute_checksum(self) -> int:
        """Return the checksum of the training data, which must be equal in all processes."""
        return self.samples.compute_checksum()

    def _select_final_indices(self) -> Tensor | None:
        """Return the indices of the rows on which the result's likelihood is computed, or None for all."""
        return self._select_monitored_indices() if isinstance(self.samples.rows, Patches) else None

    def _select_monitored_indices(self) -> Tensor:
        """Return at most `_MAX_MONITORED_ROWS` evenly spaced indices of training rows."""
        row_count = len(self.samples)
        return torch.arange(0, row_count, math.ceil(row_count / _MAX_MONITORED_ROWS), device="cpu")

    def _select_e_step(self) -> None:
        if isinstance(self.density, MixtureModel):
            enable_missing_values(self.density, self.samples)

    def _create_checkpoint(self) -> Checkpoint | None:
        if self.options.checkpoint is None:
            return None
        identity = {
            "model": self.density.config(),
            "family": self.density.kind,
            "precision": str(self.density.dtype),
            **self.config.identity,
            **vars(self.initialisation),
            "dataset": self.samples.compute_fingerprint(),
            CHECKSUM_KEY: self.compute_checksum(),
        }
        return Checkpoint(self.options.checkpoint, identity, self.process_group)

    def _load_checkpoint(self) -> dict[str, Any] | None:
        """Load the model and the resolved defaults from the checkpoint, and return its state, if any."""
        if self.checkpoint is None:
            return None
        requested = {"method": self.options.method, "estimator": self.options.estimator}
        state = self.checkpoint.read([key for key, value in requested.items() if value == "auto"])
        if state:
            self.config = self.config.apply_identity(self.checkpoint.identity)
            # Initialisation may have promoted a mixture to float64. Other densities have no floor.
            if "floor" in state["model"] and state["model"]["floor"].dtype == torch.float64:
                self.density.double()
            self.density.load_state_dict(state["model"])
        return state

    def _initialise_model(self) -> None:
        density = self.density
        if not isinstance(density, MixtureModel):  # its algorithm initialises it
            density.load_state_dict(self.process_group.broadcast_object(density.state_dict()))  # type: ignore[arg-type]
            return
        reinitialise = not self.process_group.broadcast_object(bool(density.fitted))
        if not self.config.earlier_row_count:
            prepare_model(density, self.samples, self.options.seed, self.initialisation, reinitialise)
        record_fitted_rows(density, self.samples, self.config.earlier_row_count)
        if reinitialise and self.options.method == "auto":
            is_refined = refine_means(density, self.samples, self.options.seed)
            if not (is_refined or self.config.is_stochastic):
                run_minibatch_warm_up(density, self.samples, self.config.minibatch)

    def _create_loop(self) -> FitLoop:
        options, has_validation = self.options, self.validation_samples is not None
        algorithm = self.config.create_algorithm(self.samples)
        horizon = self.config.get_extrapolation_horizon(self.samples)
        has_cheap_steps = horizon > 1
        if algorithm.is_monotone and not has_validation:
            # One small gain may be the start of a plateau, so a second check confirms it if steps are cheap.
            default_patience = 2 if has_cheap_steps else 1
        else:
            default_patience = _NOISY_SCORE_PATIENCE
        # If passes are expensive, minibatch steps must gain `tol` per pass, as EM must.
        rows_per_gain = len(self.samples) if self.config.is_stochastic and not has_cheap_steps else math.inf
        tolerance_factor = 1.0
        if has_cheap_steps and not has_validation:
            max_scored_rows = _MAX_MONITORED_ROWS if self.config.is_stochastic else math.inf
            scored_row_count = min(self.samples.effective_row_count, max_scored_rows)
            tolerance_factor = compute_tolerance_factor(self.density.n_parameters, scored_row_count)
        return FitLoop(
            self.density,
            algorithm,
            self.process_group,
            max_iter=options.max_iter or self.config.default_max_iter,
            tol=options.tol,
            patience=options.patience or default_patience,
            max_seconds=options.max_seconds,
            compute_score=self._create_scorer(),
            has_validation=has_validation,
            checkpoint=self.checkpoint,
            compute_objective=partial(self._compute_objective, self._select_final_indices()),
            extrapolation_horizon=horizon,
            rows_per_gain=rows_per_gain,
            tolerance_factor=tolerance_factor,
        )

    def _create_scorer(self) -> Callable[[], float] | None:
        """Return the function that measures progress, or None to use the objective that steps return."""
        if self.validation_samples is not None:
            return partial(_compute_mean_log_prob, self.density, self.validation_samples, None)
        if self.config.is_stochastic and self.options.tol > 0:  # minibatch objectives are too noisy
            return partial(self._compute_objective, self._select_monitored_indices())
        return None

    def _compute_objective(self, indices: Tensor | None) -> float:
        """Return the mean log-likelihood of the training rows at `indices`, by default of all."""
        return _compute_mean_log_prob(self.density, self.samples, indices)


class _LabelledFit(DensityFit):
    """A fit of a mixture to rows and their labels, by EM."""

    density: MixtureModel

    def __init__(self, density: Density, data: Any, options: FitOptions) -> None:
        if not isinstance(density, MixtureModel):
            raise ValueError(f"labels apply to mixtures, not to {type(density).__name__}")
        if options.method not in _LABELLED_METHODS:
            raise ValueError(
                f"with labels, method must be one of {_LABELLED_METHODS}, got {options.method!r}"
            )
        if isinstance(data, DataLoader):
            raise ValueError("labels cannot be matched to a DataLoader's rows: pass its dataset instead")
        super().__init__(
            density, data, replace(options, method="mmf") if options.method == "auto" else options
        )

    def compute_checksum(self) -> int:
        return super().compute_checksum() + self.labels.compute_checksum()

    def _select_e_step(self) -> None:
        model, options = self.density, self.options
        self.labels = Labels(
            options.labels, options.component_classes or range(model.n_components), self.samples
        )
        enable_missing_values(model, self.samples)
        self.e_step = self.samples.custom_e_step = GroupedEStep(model, self.labels)

    def _initialise_model(self) -> None:
        model = self.density
        is_new, kept_parts = not model.fitted, model.fixed_parts() | model.preset_parts()
        is_new, kept_parts = self.process_group.broadcast_object((is_new, kept_parts))  # type: ignore[misc]
        if not self.labels.has_unlabelled_rows:  # The labels replace the clustering.
            self.initialisation = replace(self.initialisation, starts=1)
        super()._initialise_model()
        if is_new:
            adapt_start_to_labels(self.e_step, self.samples, kept_parts)

    def _create_loop(self) -> FitLoop:
        loop = super()._create_loop()
        assert isinstance(loop.algorithm, EM)
        loop.algorithm.can_reseed = False
        return loop

    @torch.no_grad()
    def _compute_objective(self, indices: Tensor | None) -> float:
        return float(compute_mean_statistics(self.density.mixture(), self.samples, indices).log_likelihood)


@torch.no_grad()
def _compute_mean_log_prob(density: Density, samples: Samples, indices: Tensor | None) -> float:
    total = sum(
        (density.log_prob(x) * (1 if weights is None else weights)).cpu().double().sum()
        for x, weights in samples.iterate_blocks(indices)
    )
    return sum(samples.process_group.all_gather(float(total))[0]) / len(
        samples if indices is None else indices
    )
