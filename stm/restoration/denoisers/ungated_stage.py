"""One EPLL stage under a mixture prior: select each patch's components, filter it, and average."""

from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn.functional import avg_pool2d

from stm import kernels
from stm.kernels import PatchFilters
from stm.numerics.linalg import compute_row_products, use_full_precision
from stm.numerics.patch_grids import PatchGrid
from stm.priors.stage_tuning import StageTuning
from stm.restoration.denoisers.eigenbases import ComponentEigenbases, TruncatedComponents

# Saved tunings are corrections to these values. Changing one changes their results.
NEIGHBOUR_RADIUS = 2  # in patches, of the window over which responsibilities are averaged
_NEIGHBOUR_SHARPNESS = 2.0  # inverse temperature of those responsibilities
_NEIGHBOUR_FLOOR = 3e-4  # added to their average, so that no component is excluded
_AFFINITY_GAIN = 2  # sets the relative learning rate of `StageTuning.affinity`


class StageSettings(NamedTuple):
    """The hyperparameters of a stage before tuning."""

    selection_noise: float  # assumed in component selection, relative to σ
    filtering_noise: float  # assumed in Wiener filtering, relative to σ
    sharpness: float  # the inverse temperature of the weights on components
    output_weight: float  # the weight of the stage's result


class StageModel(NamedTuple):
    """The part of a stage that does not depend on the noise."""

    eigenbases: ComponentEigenbases
    truncated: TruncatedComponents
    candidate_count: int  # the number of components that filter each patch
    settings: StageSettings
    tuning: StageTuning


class UngatedStage:
    """The posterior mean of each noisy patch, under `StageSettings` and their learned corrections.

    A Student-t component is N(μ, sΣ) with an unknown s. In Σ's eigenbasis, a small grid of s gives both its
    posterior and the Wiener filter for each value. The MAP estimate would lose 2 dB.
    """

    def __init__(
        self,
        stage_model: StageModel,
        sigma: Tensor,
        noise_polynomial: Tensor,
        covariance: Tensor | None = None,
    ) -> None:
        """`covariance` (P, P) is a patch's noise covariance divided by σ², or None for white noise."""
        eigenbases, truncated, self.candidate_count, settings, tuning = stage_model
        self.factors = factors = tuning.compute_factors(noise_polynomial)
        self.affinity = _AFFINITY_GAIN * tuning.affinity.to(sigma)
        self.sharpness = settings.sharpness * factors.sharpness
        self.output_weight = settings.output_weight * factors.output_weight

        power = (sigma * settings.selection_noise * factors.selection_noise) ** 2
        power = power if covariance is None else power * truncated.project_noise(covariance)
        variances = torch.addcmul(power, truncated.variances, tuning.choosing(noise_polynomial).exp())
        self.scorer = truncated.build_scorer(variances, tuning.bias(noise_polynomial)[:, 0])

        power = (sigma * settings.filtering_noise * factors.filtering_noise) ** 2
        relative_power = (
            1 if covariance is None else (covariance @ eigenbases.basis * eigenbases.basis).sum(1)
        )
        power = (power * relative_power).expand_as(eigenbases.variances)
        total_variances = torch.addcmul(
            power[:, None], eigenbases.scales[..., None], eigenbases.variances[:, None]
        )
        log_prior = (
            eigenbases.log_scale_prior
            + tuning.scale_prior(noise_polynomial)
            - total_variances.log().sum(2) / 2
        )
        scale_logits = factors.gain_slope * eigenbases.scales.log() + tuning.scale_gain(noise_polynomial)
        direction_logits = factors.gain_slope * (eigenbases.variances / power).log() + tuning.filtering(
            noise_polynomial
        )
        self.filters = PatchFilters(
            eigenbases.basis,
            eigenbases.centres,
            factors.scale_sharpness * log_prior,
            -0.5 * factors.scale_sharpness / total_variances,
            torch.sigmoid(-scale_logits[..., None] - direction_logits[:, None]),
            tuning.window(noise_polynomial).exp(),
        )

    def __call__(self, image: Tensor, grid: PatchGrid) -> Tensor:
        scores = kernels.score_patches(image, grid, self.scorer)
        with use_full_precision(image.device):
            choices, weights = kernels.select_components(
                self._add_neighbour_scores(scores, grid), self.candidate_count
            )
        return kernels.filter_patches(image, grid, choices, weights, self.filters)

    def _add_neighbour_scores(self, scores: Tensor, grid: PatchGrid) -> Tensor:
        """Add local log mixture weights, estimated from the neighbouring patches' responsibilities."""
        factors = self.factors
        responsibilities = (scores * (_NEIGHBOUR_SHARPNESS * factors.neighbour_sharpness)).softmax(1)
        responsibilities = _compute_local_mean(responsibilities, grid).add_(
            _NEIGHBOUR_FLOOR * factors.neighbour_floor
        )
        neighbour_scores = compute_row_products(responsibilities, self.affinity)
        return neighbour_scores.addcmul_(responsibilities.log(), factors.neighbour_weight).addcmul_(
            scores, self.sharpness
        )


def _compute_local_mean(rows: Tensor, grid: PatchGrid) -> Tensor:
    """Average each patch's row with those of the patches within `NEIGHBOUR_RADIUS`."""
    leading_size = grid.shape[0]
    for count in grid.patch_counts:
        lines = rows.reshape(leading_size, count, -1, rows.shape[1]).permute(0, 3, 1, 2)
        means = avg_pool2d(
            lines, (2 * NEIGHBOUR_RADIUS + 1, 1), 1, (NEIGHBOUR_RADIUS, 0), count_include_pad=False
        )
        rows, leading_size = means.permute(0, 2, 3, 1).reshape(rows.shape), leading_size * count
    return rows
