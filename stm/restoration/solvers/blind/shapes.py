"""The statistics that tell a camera's trajectory from what a sharp scene leaves in a kernel estimate."""

from typing import NamedTuple

import torch
from torch import Tensor

from stm.restoration.solvers.blind.kernel_steps import list_offsets
from stm.restoration.solvers.blind.pyramid import smooth_periodically

_FAINT_FRACTION = 0.15  # Of the largest tap.


class KernelShape(NamedTuple):
    """Of a square kernel that sums to one. Lengths are in pixels.

    Attributes:
        minor_deviation, major_deviation: The standard deviations along its principal axes.
        area: The exponential of its entropy, which for a uniform kernel is `tap_count`.
        peak_mass: The largest sum of 3×3 taps.
        faint_mass: The sum of the taps that are far below `max_tap`.
        span: The longer side of the taps' bounding box, relative to the kernel's side.
    """

    minor_deviation: float
    major_deviation: float
    tap_count: int
    area: float
    max_tap: float
    peak_mass: float
    faint_mass: float
    span: float

    @classmethod
    def from_kernel(cls, kernel: Tensor) -> KernelShape:
        weights = kernel.cpu()
        offsets = list_offsets(len(weights), weights)
        covariance = torch.cov(
            torch.cartesian_prod(offsets, offsets).T, correction=0, aweights=weights.flatten()
        )
        minor, major = torch.linalg.eigvalsh(covariance).relu().sqrt().tolist()
        first, last = weights.nonzero().aminmax(dim=0)
        return cls(
            minor,
            major,
            tap_count=int(weights.count_nonzero()),
            area=torch.special.entr(weights).sum().exp().item(),
            max_tap=weights.max().item(),
            peak_mass=9 * smooth_periodically(weights, 1.0).max().item(),
            faint_mass=weights[weights < _FAINT_FRACTION * weights.max()].sum().item(),
            span=((last - first).max().item() + 1) / len(weights),
        )
