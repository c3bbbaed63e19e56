"""The tuning of the ungated denoiser: additive corrections to each stage, as polynomials in log σ.

Zero corrections give the untuned denoiser. Saved tunings depend on every constant here except
`_STAGE_BUDGETS`, on the order of the fields of `StageFactors`, and on the parameter names.
"""

from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from stm.numerics.migratable import MigratableModule
from stm.priors.tuning import Tuning

SIGMA_RANGE = (2 / 255, 75 / 255)  # The training range. σ is clamped to it.
# log(σ / reference) / scale is about −1.7 to 0.7 over `SIGMA_RANGE`.
_INVERSE_REFERENCE_SIGMA, _LOG_SIGMA_SCALE = 255 / 25, 1.5
# Relative learning rates of a table's terms. Terms that more patches contribute to learn faster.
_ENTRY_SCALE, _ROW_SCALE, _COLUMN_SCALE = 0.4, 0.7, 1.0


class _StageBudget(NamedTuple):
    coupled_factor: float  # Component scores use the correlations of coupled_factor · √dim coordinates.
    candidate_count: int  # Components that filter each patch.


_STAGE_BUDGETS = (
    _StageBudget(coupled_factor=3.5, candidate_count=2),
    _StageBudget(coupled_factor=5.0, candidate_count=2),
    _StageBudget(coupled_factor=6.0, candidate_count=3),
)


def compute_noise_polynomial(sigma: Tensor) -> Tensor:
    """Return (1, t, t²), where t is the scaled logarithm of `sigma` relative to 25/255."""
    level = (sigma.clamp(*SIGMA_RANGE) * _INVERSE_REFERENCE_SIGMA).log() / _LOG_SIGMA_SCALE
    return torch.stack([torch.ones_like(level), level, level.square()])


class CorrectionTable(nn.Module):
    """A (row_count, column_count) correction: the sum of a term per entry, per row and per column.

    The first axis of each parameter holds the coefficients of the noise polynomial.
    """

    def __init__(self, row_count: int, column_count: int) -> None:
        super().__init__()
        self.entries = nn.Parameter(torch.zeros(2, row_count, column_count))
        self.rows = nn.Parameter(torch.zeros(2, row_count, 1))
        self.columns = nn.Parameter(torch.zeros(3, 1, column_count))

    def forward(self, powers: Tensor) -> Tensor:
        terms = ((self.entries, _ENTRY_SCALE), (self.rows, _ROW_SCALE), (self.columns, _COLUMN_SCALE))
        entries, rows, columns = (
            torch.tensordot(scale * powers[: len(term)], term.to(powers), 1) for term, scale in terms
        )
        return entries + rows + columns


class StageFactors(NamedTuple):
    """Multipliers of a stage's settings. All are 1 before tuning."""

    selection_noise: Tensor
    filtering_noise: Tensor
    sharpness: Tensor  # Inverse temperature of the component weights.
    neighbour_sharpness: Tensor
    neighbour_weight: Tensor
    neighbour_floor: Tensor
    scale_sharpness: Tensor
    gain_slope: Tensor
    output_weight: Tensor


class StageTuning(MigratableModule):
    """The corrections of one stage."""

    # (coupled coordinate count, candidate count). It is saved because the corrections are specific to it.
    budget: Tensor

    def __init__(
        self, component_count: int, dim: int, pixel_count: int, scale_count: int, budget: _StageBudget
    ) -> None:
        super().__init__()
        self.dim = dim
        coupled_count = min(dim, round(budget.coupled_factor * dim**0.5))
        self.register_buffer("budget", torch.tensor([coupled_count, budget.candidate_count]))
        self.log_factors = nn.Parameter(torch.zeros(3, len(StageFactors._fields)))
        # Added to the log eigenvalues in the component scores.
        self.choosing = CorrectionTable(component_count, dim)
        self.bias = CorrectionTable(component_count, 1)
        # Maps the neighbouring patches' responsibilities to a patch's scores.
        self.affinity = nn.Parameter(torch.zeros(component_count, component_count))
        # Added to the log signal-to-noise ratios of the Wiener filters.
        self.filtering = CorrectionTable(component_count, dim)
        self.scale_prior = CorrectionTable(component_count, scale_count)
        self.scale_gain = CorrectionTable(component_count, scale_count)
        self.window = CorrectionTable(component_count, pixel_count)

    def compute_factors(self, powers: Tensor) -> StageFactors:
        """Evaluate the multipliers at `powers`, the result of `compute_noise_polynomial`."""
        return StageFactors(*(powers @ self.log_factors.to(powers)).exp())

    def _load_from_state_dict(self, state: dict[str, Any], prefix: str, *arguments: Any) -> None:
        super()._load_from_state_dict(state, prefix, *arguments)
        if (key := f"{prefix}budget") in state and state[key].min() < 1:
            raise ValueError(f"{key} must be positive, got {state[key].tolist()}")


class UngatedTuning(Tuning):
    """Corrections for each full-resolution stage, and for the half-resolution stage `coarse`."""

    kind = "ungated"

    def __init__(self, component_count: int, dim: int, pixel_count: int, scale_count: int) -> None:
        super().__init__()
        create_stage = partial(StageTuning, component_count, dim, pixel_count, scale_count)
        self.stages: Any = nn.ModuleList(map(create_stage, _STAGE_BUDGETS))
        self.coarse = create_stage(_STAGE_BUDGETS[0])
