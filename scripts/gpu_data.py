"""Inputs and float64 references for benchmark_gpu.py. They are seeded, so every process gets the same."""

from functools import cache
from pathlib import Path
from typing import NamedTuple

import protocols
import torch
from gpu_workers import get_device
from torch.distributions import MultivariateNormal

import stm
from stm.numerics.patch_grids import extract_window

SIGMA = 25 / 255
PATCH_DIM = 63
HELD_OUT_ROWS = 20_000
CHECKED_ROWS = 2048  # on which an E-step is compared with float64
_MEAN_SPREAD = 3.5  # the norm of a component's mean, in standard deviations: neighbours overlap at every d


class Problem(NamedTuple):
    """Rows to fit or to score. Those with `PATCH_DIM` columns are image patches, the others synthetic."""

    row_count: int
    dim: int
    component_count: int
    structure: str
    data_directory: Path | None = None

    def __str__(self) -> str:
        kind = "patches" if self.dim == PATCH_DIM else "clusters"
        return f"{self.row_count:,} × {self.dim} {kind}, K {self.component_count}, {self.structure}"


@cache
def make_mixture(problem: Problem):
    """Return the random Gaussian mixture that synthetic rows are drawn from."""
    torch.manual_seed(0)
    model = stm.GaussianMixture(problem.component_count, problem.dim, structure=problem.structure)
    model.requires_grad_(False).means.mul_(_MEAN_SPREAD / problem.dim**0.5)
    root = model.scatter_root.mul_(torch.randn_like(model.scatter_root).mul(0.15).exp())
    if problem.structure == "full":
        root.add_(torch.randn_like(root), alpha=0.3 / problem.dim**0.5)
    return model.to(get_device()).mixture()


@cache
def load_rows(problem: Problem) -> tuple[torch.Tensor, torch.Tensor]:
    """Return training and held-out rows, in float32 on the device."""
    counts = problem.row_count, min(problem.row_count, HELD_OUT_ROWS)
    if problem.dim != PATCH_DIM:
        generator = torch.Generator(get_device()).manual_seed(1)
        return make_mixture(problem).sample(sum(counts), generator).float().split(counts)
    return tuple(load_patches(problem.data_directory, count, split) for split, count in enumerate(counts))


@cache
def load_patches(data_directory: Path | None, count: int, split: int) -> torch.Tensor:
    """Return patches of the training (`split` 0) or validation (1) images, or of BSDS500's `val` (2).

    Without `data_directory`, splits 0 and 1 are the halves of the bundled photograph.
    """
    if data_directory is None:
        half = stm.images.to_grey(stm.images.sample()).chunk(2, -1)[split]
        patches = stm.data.Patches([(half[0], 1 / 256)], 8, count, transform=stm.bundled("grey").encode)
    else:
        if split == 2:
            files = stm.images.find(data_directory / "bsds500/val")
        else:
            files = protocols.split_training_files(data_directory)[split]
        files = files[: max(1, count // 1000)]
        patches = protocols.create_likelihood_patches(files, count, augment=split == 0)
    return patches.to(get_device())[:count]


@cache
def load_images(batch_size: int, channel_count: int, side: int) -> tuple[torch.Tensor, torch.Tensor]:
    """Return crops of the mirrored sample photograph, clean and with noise of `SIGMA`, on the CPU."""
    photo = stm.images.sample() if channel_count == 3 else stm.images.to_grey(stm.images.sample())
    clean = torch.cat([extract_window(photo, [range(11 * i, 11 * i + side)] * 2) for i in range(batch_size)])
    return clean.contiguous(), protocols.add_seeded_noise(clean, SIGMA, 0).contiguous()


def compute_exact_log_prob(x: torch.Tensor, weights, means, covariances) -> torch.Tensor:
    """Return a Gaussian mixture's log p(x) by torch.distributions in float64. Covariances may be (K, d)."""
    weights, means, covariances = (
        torch.as_tensor(t).detach().to(x.device, torch.float64) for t in (weights, means, covariances)
    )
    covariances = covariances.diag_embed() if covariances.ndim == 2 else covariances
    components = MultivariateNormal(means, covariances, validate_args=False)
    chunks = x.double().split(max(1, 2**25 // means.numel()))
    return torch.cat([(components.log_prob(rows[:, None]) + weights.log()).logsumexp(1) for rows in chunks])


def measure_log_prob_error(problem: Problem, log_prob: torch.Tensor) -> float:
    """Return the mean absolute error in nats of the first rows' `log_prob` under `make_mixture(problem)`."""
    x, mixture = load_rows(problem)[0][:CHECKED_ROWS], make_mixture(problem)
    expected = compute_exact_log_prob(x, mixture.weights, mixture.means, mixture.scatter)
    return float((log_prob[: len(x)] - expected).abs().mean())
