"""The options --sigma, --gain and --offset, which are in the file's own units."""

import math
from dataclasses import dataclass
from pathlib import Path

from torch import Tensor

from stm import images
from stm.operators import Operator
from stm.restoration import Restorer
from stm.restoration.measurement import Measurement, Sigma
from stm.restoration.noise import Noise
from stm.restoration.noise.calibration import complete_shot_noise


@dataclass(frozen=True)
class NoiseOptions:
    """What the user knows of the noise. None marks an option that was not passed."""

    sigma: float | Path | None
    gain: float | None
    offset: float | None

    def __post_init__(self) -> None:
        if self.gain is not None and not 0 < self.gain < math.inf:
            raise ValueError(f"--gain must be positive and finite, got {self.gain}")
        if self.offset is not None and self.gain is None:
            raise ValueError(f"--offset {self.offset:g} needs --gain")
        if self.offset is not None and not math.isfinite(self.offset):
            raise ValueError(f"--offset must be finite, got {self.offset}")
        if isinstance(self.sigma, Path) and self.gain is not None:
            raise ValueError(f"--gain does not apply with the map --sigma {self.sigma}")

    def needs_estimate(self, restorer: Restorer) -> bool:
        if self.gain is None:
            return self.sigma is None and restorer.assumed_noise() is None
        return self.sigma is None or self.offset is None

    def measure(
        self,
        restorer: Restorer,
        y: Tensor,
        operator: Operator,
        hidden: Tensor | None,
        peak: float,
        batch_size: int,
    ) -> list[Measurement]:
        """Return a measurement for each `batch_size` images of `y`, which is in units of `peak`."""
        batches = [slice(start, start + batch_size) for start in range(0, len(y), batch_size)]
        sigma_map = _read_sigma_map(self.sigma, y) if isinstance(self.sigma, Path) else None
        measurements = []
        for batch in batches:
            batch_hidden = None if hidden is None else hidden[batch]
            sigma = (
                self._resolve_noise(y[batch], operator, batch_hidden, peak)
                if sigma_map is None
                else sigma_map[batch] / peak
            )
            measurements.append(restorer.measure(y[batch], operator, sigma, batch_hidden))
        return measurements

    def _resolve_noise(self, y: Tensor, operator: Operator, hidden: Tensor | None, peak: float) -> Sigma:
        """Return the numeric options in units of `peak`, and estimate those omitted beside --gain."""
        sigma, gain, offset = (
            x / peak if isinstance(x, float) else None for x in (self.sigma, self.gain, self.offset)
        )
        if gain is None:
            return sigma
        if sigma is not None and offset is not None:
            return Noise(sigma, gain, offset)
        blind = Measurement.of(y, operator, None, hidden)
        return [
            complete_shot_noise(estimate, image, gain, offset, sigma)
            for estimate, image in zip(blind.noises, blind.whole.split(1), strict=True)
        ]


def _read_sigma_map(path: Path, y: Tensor) -> Tensor:
    """Read a σ for each pixel, in the map file's own units, and expand it to the shape of `y`."""
    picture = images.read(path)
    scene = images.Scene(picture)
    sigma_map = scene.pixels.to(y) * picture.peak
    sigma_map = sigma_map[:, :, None] if sigma_map.ndim < y.ndim else sigma_map
    if sigma_map.ndim > y.ndim and len(sigma_map) == 1:  # Frames without an axis label are read as slices.
        sigma_map = sigma_map[0].transpose(0, 1)
    if (
        sigma_map.ndim != y.ndim
        or sigma_map.shape[-2:] != y.shape[-2:]
        or any(m not in (1, n) for m, n in zip(sigma_map.shape, y.shape, strict=True))
    ):
        shapes = tuple(picture.pixels.shape), tuple(y.shape)
        raise ValueError(f"--sigma {path} of shape {shapes[0]} does not fit the image's {shapes[1]}")
    if not (is_valid := sigma_map.isfinite() & (sigma_map >= 0)).all():
        raise ValueError(f"--sigma {path} must be finite and not negative, got {sigma_map[~is_valid][0]:g}")
    return sigma_map.expand_as(y)
