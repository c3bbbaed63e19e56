"""Transforms of the rows under which k-means finds different clusters. All are invariant to column units."""

from collections.abc import Callable
from functools import cached_property

import torch
import torch.nn.functional as F
from torch import Tensor

from stm.fitting.initialisation.column_statistics import ColumnStatistics
from stm.fitting.initialisation.kmeans import EPSILON, FARTHEST_FIRST_STARTS, compute_geometric_mean
from stm.kernels.calls import replay_nested_call
from stm.numerics.linalg import (
    compute_cholesky,
    compute_row_products,
    get_chunk_size,
    get_diagonal,
    invert_lower_triangular,
)
from stm.numerics.transfers import cast_like, get_cached_constant

# The transforms of successive starts, except those of `FARTHEST_FIRST_STARTS`.
_CYCLE = (
    "standardised",
    "whitened",
    "range_scaled",
    "projected",
    "standardised",
    "whitened",
    "range_scaled",
    "whitened",
)
_SMOOTHED_CYCLE = ("smoothed", "standardised", "range_scaled", "smoothed", "smoothed", "whitened")
_LOG_SCALE_DEVIATION = 0.5  # With 0, 1 or 1.5, the best start on real tables has a lower likelihood.
_MAX_UNSMOOTHED_DIM = 32  # In more dimensions, distances are informative only between near neighbours.
_MAX_SMOOTHED_ROWS = 4096  # Smoothing compares all pairs of rows.
_MAX_NEIGHBOURS = 10
_NEIGHBOURHOODS_PER_CLUSTER = 8  # Limits a neighbourhood to 1/8 of the mean cluster size.
_SMOOTHING_STEPS = 8
# The number of principal axes kept is max(cluster_count + _EXTRA_AXES, _MIN_AXES).
_EXTRA_AXES = 8
_MIN_AXES = 32
_POWER_ITERATIONS = 2  # Of the randomised range finder.
_RIDGE = 1e-3  # Added to the variance along each principal axis of the standardised rows.
_MAX_DEVIATION = (
    300.0  # In typical deviations. Beyond it, float32 would round away the distances of other rows.
)
_PURSUIT_DIRECTION_COUNT = 16
_PURSUIT_STEPS = 8
_MIN_EXPONENT = -50.0  # `exp` is slow where it underflows.
_PURSUIT_RIDGE = 1e-5  # Smaller than `_RIDGE`, since long clusters are separated along the narrowest axes.


def _draw_directions(dim: int) -> Tensor:
    generator = torch.Generator().manual_seed(0)
    return torch.randn(dim, _PURSUIT_DIRECTION_COUNT, generator=generator, dtype=torch.float32, device="cpu")


def _draw_feature_scales(start_count: int, width: int) -> Tensor:
    """Return factors (start_count, 1, width), with which repeats of a transform reach other optima."""
    generator = torch.Generator().manual_seed(0)
    logs = torch.randn(start_count, 1, width, generator=generator, dtype=torch.float32, device="cpu")
    logs[: len(_CYCLE)] = logs[FARTHEST_FIRST_STARTS] = 0
    return (_LOG_SCALE_DEVIATION * logs).exp()


def stack_features(
    x: Tensor,
    weights: Tensor,
    columns: ColumnStatistics,
    cluster_count: int,
    start_count: int,
    generator: torch.Generator,
) -> Tensor:
    """Return one transform of `x` per start, shape (..., start_count, n, m). The first is usually best."""
    row_count, dim = x.shape[-2:]
    cycle = _SMOOTHED_CYCLE if dim > _MAX_UNSMOOTHED_DIM and row_count <= _MAX_SMOOTHED_ROWS else _CYCLE
    farthest_first = range(start_count)[FARTHEST_FIRST_STARTS]
    names = tuple("unclamped" if i in farthest_first else cycle[i % len(cycle)] for i in range(start_count))
    if "smoothed" in names or ("whitened" in names and dim > _count_axes(cluster_count)):
        # The principal axes are computed on the host, which a graph cannot capture.
        return _stack_features(x, weights, columns, cluster_count, names, generator)
    return replay_nested_call(x.device, _stack_features, x, weights, columns, cluster_count, names, None)


def _stack_features(
    x: Tensor,
    weights: Tensor,
    columns: ColumnStatistics,
    cluster_count: int,
    names: tuple[str, ...],
    generator: torch.Generator | None,
) -> Tensor:
    transforms = FeatureTransforms(x, weights, columns, cluster_count, generator)
    features = {name: _FEATURE_GETTERS[name](transforms) for name in dict.fromkeys(names)}
    width = max(t.shape[-1] for t in features.values())
    padded = {name: F.pad(t, (0, width - t.shape[-1])) for name, t in features.items()}
    stacked = torch.cat([padded[name] for name in names], -3)
    return stacked * get_cached_constant(_draw_feature_scales, len(names), width, like=stacked)


def _count_axes(cluster_count: int) -> int:
    return max(cluster_count + _EXTRA_AXES, _MIN_AXES)


class FeatureTransforms:
    """Lazily computed float32 transforms of `x` (..., 1, n, d), with frequency `weights` (..., 1, n)."""

    def __init__(
        self,
        x: Tensor,
        weights: Tensor,
        columns: ColumnStatistics,
        cluster_count: int,
        generator: torch.Generator | None,
    ) -> None:
        self.x, self.median = x, columns.median
        self.range_scaled = columns.winsorise_and_scale(x).float()
        self.tied_fraction = columns.tied_fraction.float()
        self.weights, self.cluster_count, self.generator = weights.float(), cluster_count, generator
        self.normalised_weights = (self.weights / self.weights.sum(-1, keepdim=True))[..., None]

    @cached_property
    def standardised(self) -> Tensor:
        """Columns of mean 0 and variance 1 - tied_fraction, so that nearly constant ones do not dominate."""
        centred = self.range_scaled - self.normalised_weights.mT @ self.range_scaled
        variances = self.normalised_weights.mT @ centred.square()
        return centred * ((1 - self.tied_fraction) / (variances + EPSILON)).sqrt()

    @cached_property
    def unclamped(self) -> Tensor:
        """Deviations from the median in typical deviations, which keeps small, distant clusters apart."""
        deviations = self.x - self.median
        scales = compute_geometric_mean(deviations.abs().mT, self.normalised_weights.mT.to(deviations)).mT
        return (deviations / scales).clamp(-_MAX_DEVIATION, _MAX_DEVIATION).float()

    @cached_property
    def _principal_components(self) -> tuple[Tensor, Tensor]:
        """Coordinates and variances along the approximate leading axes. The others hold mostly noise."""
        x, axis_count = self.standardised, _count_axes(self.cluster_count)
        if x.shape[-1] > 2 * axis_count:
            axes = cast_like(torch.randn(x.shape[-1], axis_count, generator=self.generator, device="cpu"), x)
            for _ in range(_POWER_ITERATIONS):
                axes = torch.linalg.qr(x.mT @ (x @ axes * self.normalised_weights)).Q
            x = x @ axes
        covariance = (x * self.normalised_weights).mT @ x
        # The CPU is faster at this size, and gives every device the same eigenvector signs.
        variances, axes = (cast_like(t, x) for t in torch.linalg.eigh(covariance.cpu()))
        return x @ axes[..., -axis_count:], variances[..., None, -axis_count:].clamp(min=0)

    def whiten(self, ridge: float) -> Tensor:
        """Return the rows with unit variance along their leading axes, whose variances first gain `ridge`."""
        if (x := self.standardised).shape[-1] <= _count_axes(self.cluster_count):
            # With no axis to drop, every whitening gives the same distances. Cholesky needs no host sync.
            covariance = (x * self.normalised_weights).mT @ x
            get_diagonal(covariance).add_(ridge)
            return x @ invert_lower_triangular(compute_cholesky(covariance)).mT
        coordinates, variances = self._principal_components
        return coordinates * (variances + ridge).rsqrt()

    @cached_property
    def projected(self) -> Tensor:
        """Projections on the least Gaussian directions, which separate even long, parallel clusters.

        Each direction follows FastICA's iteration for the contrast exp(−y²/2) (Hyvärinen 1999).
        """
        x, weights = self.whiten(_PURSUIT_RIDGE), self.normalised_weights
        directions = get_cached_constant(_draw_directions, x.shape[-1], like=x)
        for _ in range(_PURSUIT_STEPS):
            directions = F.normalize(directions, dim=-2)
            projections = x @ directions
            variances = weights.mT @ (squares := projections.square())
            contrasts = (squares / -2).clamp(min=_MIN_EXPONENT).exp() * weights
            slopes = (contrasts * (1 - squares)).sum(-2, keepdim=True)
            directions = x.mT @ (contrasts * projections) - slopes * directions
        deviations = (contrasts.sum(-2, keepdim=True) - (1 + variances).rsqrt()).square()
        return projections * (deviations / (deviations.amax(-1, keepdim=True) + EPSILON))

    @cached_property
    def smoothed(self) -> Tensor:
        """Half-whitened rows after diffusion on their k-NN graph, which also contracts curved clusters."""
        coordinates, variances = self._principal_components
        x = self._equalise_norms(coordinates * (variances + _RIDGE).pow(-0.25))
        # [a, 1] · [b, -|b|²/2] is largest for the b nearest to a.
        keys = torch.cat([x, x.square().sum(-1, keepdim=True) / -2], -1)
        queries = F.pad(x, (0, 1), value=1.0).split(get_chunk_size(x.shape[:-1].numel(), x.device), -2)
        k = min(_MAX_NEIGHBOURS, x.shape[-2])
        neighbours = torch.cat([compute_row_products(chunk, keys).topk(k).indices for chunk in queries], -2)

        # Take neighbours in order of distance until their frequency weights sum to target_count.
        counts = self.weights.gather(-1, neighbours.flatten(-2)).view_as(neighbours)
        total_count = self.weights.sum(-1)[..., None, None]
        target_count = total_count / (_NEIGHBOURHOODS_PER_CLUSTER * self.cluster_count)
        target_count = target_count.floor().clamp(1, _MAX_NEIGHBOURS)
        edge_weights = counts.minimum((target_count - counts.cumsum(-1) + counts).clamp(min=0))
        edge_weights = (edge_weights / edge_weights.sum(-1, keepdim=True).clamp(min=EPSILON)).flatten(0, -2)
        offsets = torch.arange(0, len(edge_weights), x.shape[-2], device=x.device).view(*x.shape[:-2], 1, 1)
        neighbours, rows = (neighbours + offsets).flatten(0, -2), x.flatten(0, -2)
        for _ in range(_SMOOTHING_STEPS):
            rows = F.embedding_bag(neighbours, rows, mode="sum", per_sample_weights=edge_weights)
        return self._equalise_norms(rows.view_as(x))

    def _equalise_norms(self, x: Tensor) -> Tensor:
        """Scale rows to nearly unit norm, so that those near the centre do not become k-NN hubs."""
        squared_norms = x.square().sum(-1)
        offset = compute_geometric_mean(squared_norms, self.weights) / 4
        return x * (squared_norms + offset).rsqrt()[..., None]


_FEATURE_GETTERS: dict[str, Callable[[FeatureTransforms], Tensor]] = {
    "range_scaled": lambda transforms: transforms.range_scaled,
    "standardised": lambda transforms: transforms.standardised,
    "whitened": lambda transforms: transforms.whiten(_RIDGE),
    "projected": lambda transforms: transforms.projected,
    "unclamped": lambda transforms: transforms.unclamped,
    "smoothed": lambda transforms: transforms.smoothed,
}
