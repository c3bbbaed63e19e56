"""The option --kernel: a name with parameters, or a file."""

import math
from dataclasses import dataclass
from pathlib import Path

from torch import Tensor
from typer import BadParameter

from stm import images
from stm.cli.terminal import print_warning
from stm.images.units import convert_length
from stm.operators.kernel_geometry import centre_wrapped_kernel, resample_kernel
from stm.operators.measured import subtract_background
from stm.operators.named_kernels import KERNEL_SYNTAX, is_kernel_name, parse_kernel

# A pixel in these units that is larger than 1/2400 inch is a printing or screen resolution, such as 72 dpi.
_PRINT_UNITS, _MIN_PRINT_PIXEL_METRES = ("inch", "cm"), 1e-5
_PIXEL_SIZE_TOLERANCE = 0.01  # Relative. Files round their pixel sizes.
_UNRECORDED_DEPTH = 1.0  # The slice spacing of a TIFF that records none.


@dataclass(frozen=True)
class KernelOption:
    """The value of --kernel, which may depend on the picture that it is applied to.

    Attributes:
        text: The option as typed.
        kernel: The kernel, centred and without a background.
        path: Its file, or None for a named kernel.
        source: That file with its metadata, or None if it has none.
    """

    text: str
    kernel: Tensor
    path: Path | None = None
    source: images.Picture | None = None

    @classmethod
    def from_text(cls, text: str) -> KernelOption:
        path = Path(text)
        if path.is_file() or not (is_kernel_name(text) or ":" in path.name):
            source = None if path.suffix.lower() == ".npy" else images.read(path)
            return cls(text, _load_kernel(path), path, source)
        try:
            return cls(text, parse_kernel(text))
        except ValueError as error:
            message = str(error) if is_kernel_name(text) else f"{text} is not a file, {KERNEL_SYNTAX}"
            raise BadParameter(message, param_hint="--kernel") from None

    def adapt_to_picture(self, picture: images.Picture) -> Tensor:
        """Return the kernel on the pixel grid of `picture`."""
        if self.path is None:
            return parse_kernel(self.text, picture.pixels.ndim - 2)
        zooms = [1.0] * self.kernel.ndim if self.source is None else _compute_zooms(self.source, picture)
        zooms = ([1.0] + zooms)[-self.kernel.ndim :]
        if all(zoom == 1 for zoom in zooms):
            return self.kernel
        factors = " x ".join(f"{zoom:.3g}" for zoom in zooms)
        print_warning(f"{self.path}: resampled by {factors} to the image's pixel size")
        return resample_kernel(self.kernel, zooms)


def _load_kernel(path: Path) -> Tensor:
    kernel = images.read_kernel(path)
    centred = centre_wrapped_kernel(kernel)
    if centred is not kernel:
        print_warning(f"{path}: moved the kernel's centre from index 0 to the middle")
    cleaned = subtract_background(centred)
    if cleaned is not centred:
        print_warning(f"{path}: removed a flat background that held {1 - cleaned.sum():.0%} of its sum")
    return cleaned


def _compute_zooms(kernel: images.Picture, picture: images.Picture) -> list[float]:
    """Return the kernel's pixel size over the picture's along (D, H, W), or 1 where either is unknown."""
    zooms = []
    for size, image_size in zip(_get_voxel_size(kernel), _get_voxel_size(picture), strict=True):
        converted = size and image_size and convert_length(size, kernel.unit, picture.unit)
        zoom = converted / image_size if converted and image_size else 1.0
        zooms.append(1.0 if math.isclose(zoom, 1, rel_tol=_PIXEL_SIZE_TOLERANCE) else zoom)
    return zooms


def _get_voxel_size(picture: images.Picture) -> tuple[float | None, ...]:
    """Return the physical spacing along (D, H, W), with None where the file records none."""
    if not picture.voxel_size:
        return None, None, None
    depth, height, width = (_UNRECORDED_DEPTH, *picture.voxel_size)[-3:]
    metres = convert_length(width, picture.unit, "m") or 0
    if picture.unit in _PRINT_UNITS and metres > _MIN_PRINT_PIXEL_METRES:
        return None, None, None
    return None if depth == _UNRECORDED_DEPTH else depth, height, width
