"""Images (C, H, W) that visualise a density."""

from collections.abc import Iterator
from contextlib import suppress

import numpy as np
import torch
from torch import Tensor
from torchvision.utils import make_grid

from stm.mixtures.density import Density
from stm.mixtures.modules import MixtureModel

GRID_COLUMNS = 16  # the number of components shown
GRID_ROWS = 8  # the number of eigenvectors shown per component
TILE_SIDE = 32  # the approximate side of a grid cell, in pixels
_PLOT_SAMPLE_COUNT = 2000
_PLOT_QUANTILES = (0.005, 0.995)  # heavy tails would otherwise determine the axis limits
_HISTOGRAM_BINS = 60


def render_density(density: Density) -> Iterator[tuple[str, Tensor]]:
    """Yield (tag, image) for a mixture's eigenvectors, and for samples if `density` implements `sample`."""
    if isinstance(density, MixtureModel):
        yield "eigenvectors", _render_heat_map(compute_leading_eigenvectors(density)[0])
    with suppress(NotImplementedError):
        yield "samples", _render_scatter_plot(draw_samples(density, _PLOT_SAMPLE_COUNT))


def draw_samples(density: Density, count: int) -> Tensor:
    """Return float32 samples (count, dim) on the CPU, with a fixed seed so that steps are comparable."""
    return density.sample(count, torch.Generator(density.device).manual_seed(0)).cpu().float()


def render_grid(images: Tensor, column_count: int, zoom: int) -> Tensor:
    """Tile `images` (B, C, H, W) in [0, 1], enlarged `zoom` times here since a browser would interpolate."""
    enlarged = images.clamp(0, 1).repeat_interleave(zoom, 2).repeat_interleave(zoom, 3)
    return make_grid(enlarged, column_count, pad_value=1)


def compute_leading_eigenvectors(mixture: MixtureModel) -> Tensor:
    """Return (rank, component, dim) for the components of largest weight, with largest entries positive."""
    component_indices = mixture.weights.argsort(descending=True)[:GRID_COLUMNS]
    vectors = torch.linalg.eigh(mixture.scatter[component_indices].cpu()).eigenvectors.flip(2)[
        ..., :GRID_ROWS
    ]
    signs = vectors.gather(1, vectors.abs().argmax(1, keepdim=True)).sign()
    return (vectors * signs).permute(2, 0, 1).float()


def _render_heat_map(vectors: Tensor) -> Tensor:
    """Render one stripe per vector, from black for negative entries to white for positive ones."""
    stripes = normalise_contrast(vectors[:, None, None]).expand(-1, 1, TILE_SIDE // 2, -1)
    return render_grid(
        stripes.repeat_interleave(max(1, GRID_COLUMNS * TILE_SIDE // vectors.shape[1]), 3), 1, 1
    )


def normalise_contrast(images: Tensor) -> Tensor:
    """Map 0 to 0.5, and each image's largest magnitude to 0 or 1."""
    return (0.5 + images / (2 * images.abs().amax((1, 2, 3), keepdim=True))).nan_to_num(0.5)


def _render_scatter_plot(samples: Tensor) -> Tensor:
    """Plot the first two coordinates, or a histogram if there is only one, within `_PLOT_QUANTILES`."""
    from matplotlib.backends.backend_agg import FigureCanvasAgg
    from matplotlib.figure import Figure

    points = samples[:, :2]
    low, high = points.nanquantile(torch.tensor(_PLOT_QUANTILES, dtype=points.dtype), dim=0)
    points = points[((low <= points) & (points <= high)).all(1)]
    canvas = FigureCanvasAgg(Figure(figsize=(4.5, 4), layout="tight"))
    axes = canvas.figure.add_subplot(xlabel="coordinate 0")
    if points.shape[1] == 1:
        axes.hist(points[:, 0].double().numpy(), bins=_HISTOGRAM_BINS)
    else:
        axes.scatter(points[:, 0].numpy(), points[:, 1].numpy(), s=4, linewidths=0)
        axes.set_ylabel("coordinate 1")
    canvas.draw()
    return torch.from_numpy(np.array(canvas.buffer_rgba())[..., :3]).permute(2, 0, 1)
