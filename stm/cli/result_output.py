"""Write a restored image in a sample type that holds it."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from pathlib import Path

import numpy as np
from torch import Tensor

from stm import images
from stm.cli.paths import OutputPathRegistry, write_image
from stm.cli.terminal import print_warning
from stm.images import sample_types
from stm.images.picture import get_dtype_peak
from stm.images.sample_types import DISPLAY_TOLERANCE, MEASUREMENT_TOLERANCE, PHOTOGRAPH_TOLERANCE
from stm.images.writing import FORMATS, JPEG, supports_floats
from stm.restoration.measurement import estimate_noise
from stm.restoration.noise.estimation import MIN_PIXEL_COUNT


@dataclass(frozen=True)
class ResultOutput:
    """The output of one restored file.

    Attributes:
        path: The reserved output path.
        picture: The input.
        scene: The input's scene, in whose units results are passed.
        requested_dtype: The value of --dtype, or None to choose the type from the result.
        registry: Reserves a TIFF path for a result that the format of `path` cannot hold.
        is_in_directory: Whether OUT is a directory, so that the user did not choose the format.
    """

    path: Path
    picture: images.Picture
    scene: images.Scene
    requested_dtype: np.dtype | None
    registry: OutputPathRegistry
    is_in_directory: bool

    def check_format(self, placeholder: Tensor) -> None:
        """Raise a ValueError unless the output can hold a result shaped like `placeholder`."""
        dtype, no_data = self._dtype, self.picture.header.no_data
        images.check_format(self.path, replace(self.picture, pixels=placeholder, dtype=dtype))
        if dtype.kind == "f" or dtype == self.picture.dtype:
            return
        if self.scene.hidden is not None and (self.scene.hidden & self.picture.pixels.isnan()).any():
            raise ValueError(f"--dtype {dtype} cannot hold the image's NaN pixels; use float32")
        limits = np.iinfo(dtype)
        if no_data is not None and not (no_data.is_integer() and limits.min <= no_data <= limits.max):
            raise ValueError(f"--dtype {dtype} cannot hold the no-data value {no_data:g}; use float32")

    def check_denoised_contrast(self, sigmas: Sequence[float]) -> None:
        """Raise a ValueError if rounding would destroy even the input's contrast, which denoising lowers."""
        if self._may_use_floats or self.is_in_directory or self._keeps_integers or self._ignores_rounding:
            return
        error = sample_types.UNIFORM_ROUNDING_ERROR
        for values, sigma in zip(self._iter_channel_values(self.scene.pixels), sigmas, strict=True):
            if len(values) and DISPLAY_TOLERANCE.is_exceeded_by_rounding(values, error, sigma):
                raise ValueError(self._describe_refusal("round the denoised counts to a few whole numbers"))

    def write(self, result: Tensor, sigmas: Sequence[float], centred: bool) -> Path:
        """Write `result` and return its path. `sigmas` is each channel's input noise in the file's units."""
        if self._is_rescaled:
            white = get_dtype_peak(self._dtype)
            picture = replace(self.scene.picture(result, centred), dtype=self._dtype, peak=white)
            write_image(self.path, picture)
            print_warning(f"{self.path} is rescaled: white is at {white}, not at {self.picture.peak}")
            return self.path
        loss = self._describe_loss(result, sigmas)
        if loss is None or self._keeps_integers:
            write_image(self.path, self.scene.picture(result, centred, self._dtype))
            if loss:
                print_warning(f"{self.path}: {self._dtype} samples {loss}; a float32 .tif would not")
            return self.path
        path = (
            self.path if self._may_use_floats else self.registry.reserve_tiff(self.path, self.is_in_directory)
        )
        float_dtype = np.promote_types(self._dtype, np.float32)
        write_image(path, self.scene.picture(result, centred, float_dtype))
        if not (self._may_use_floats or self.is_in_directory):
            raise ValueError(f"{self._describe_refusal(loss)}. The result is saved as {path}")
        print_warning(f"{path} is {float_dtype}, because {self._dtype} would {loss}")
        return path

    def check_std_format(self, path: Path) -> None:
        """Raise a ValueError unless `write_std` can write to `path`."""
        images.check_format(path, replace(self.picture, dtype=np.dtype(np.float32)))

    def write_std(self, path: Path, std: Tensor) -> None:
        """Write `std` as floats with the input's units and geometry, but not its display settings."""
        picture = self.scene.picture(std, dtype=np.dtype(np.float32))
        header = replace(picture.header, imagej={}, lookup_table=None, min_is_white=False)
        images.write(path, replace(picture, icc_profile=None, header=header))

    @property
    def _dtype(self) -> np.dtype:
        return self.picture.dtype if self.requested_dtype is None else self.requested_dtype

    @cached_property
    def _is_photograph(self) -> bool:
        return FORMATS.get(self.path.suffix.lower()) is JPEG or sample_types.is_photograph(self.picture)

    @property
    def _may_use_floats(self) -> bool:
        return supports_floats(self.path)

    @property
    def _keeps_integers(self) -> bool:
        return self.requested_dtype is not None or not self._may_use_floats and self._is_photograph

    @cached_property
    def _ignores_rounding(self) -> bool:
        """Whether the input is a photograph, whose steps are invisible however low its contrast."""
        if self._may_use_floats:  # A grey TIFF may be a measurement at any brightness.
            return self.picture.is_rgb and self._is_photograph
        return self._is_photograph or self.picture.dtype == np.uint8 and not self._may_hold_few_photons()

    def _may_hold_few_photons(self) -> bool:
        """Return whether the input is dark, and has the shot noise of counts or is too small to measure."""
        pixels, peak = self.scene.pixels, self.picture.peak
        if float(pixels.median()) * peak >= sample_types.MIN_DARK_PHOTOGRAPH_MEDIAN:
            return False
        if pixels[0, 0].numel() < MIN_PIXEL_COUNT:
            return True
        [noise] = estimate_noise(pixels[:1])
        return bool(noise.gain.max() * peak >= sample_types.MIN_PHOTON_GAIN)

    @property
    def _is_rescaled(self) -> bool:
        """Whether white maps to white: for a photograph whose values would be clipped or displayed black."""
        source_dtype = self.picture.dtype
        if self._dtype.kind == "f" or self._dtype == source_dtype or self.picture.header.no_data is not None:
            return False
        fits_unscaled = source_dtype.kind != "f" and self.picture.peak <= get_dtype_peak(self._dtype)
        return not (fits_unscaled and self._may_use_floats) and sample_types.is_photograph(self.picture)

    def _iter_channel_values(self, pixels: Tensor) -> Iterator[Tensor]:
        """Yield each channel's visible values (N,), in the file's units."""
        hidden = self.scene.hidden
        for index, channel in enumerate(pixels.unbind(1)):
            if hidden is not None and hidden.shape[2:] == pixels.shape[2:]:
                channel = channel[~hidden[:, index % hidden.shape[1]]]
            yield channel.flatten() * self.picture.peak

    def _describe_loss(self, result: Tensor, sigmas: Sequence[float]) -> str | None:
        """Describe what the integer output type would lose of `result`, or return None if it holds it."""
        if self._dtype.kind == "f":
            return None
        is_automatic = self._may_use_floats and self.requested_dtype is None
        tolerance = MEASUREMENT_TOLERANCE if is_automatic else DISPLAY_TOLERANCE
        tolerance = PHOTOGRAPH_TOLERANCE if self._is_photograph else tolerance
        white = self.picture.white if self._dtype == self.picture.dtype else get_dtype_peak(self._dtype)
        for values, sigma in zip(self._iter_channel_values(result), sigmas, strict=True):
            if not len(values):
                continue
            if loss := sample_types.describe_clipping_loss(values, self._dtype, white, tolerance):
                return loss
            if not self._ignores_rounding and (
                loss := sample_types.describe_rounding_loss(values, sigma, tolerance)
            ):
                return loss
        return None

    def _describe_refusal(self, loss: str) -> str:
        return (
            f"cannot write {self.path}: {self._dtype} would {loss}, and {self.path.suffix} cannot hold "
            f"floats; use .tif or .npy, or pass --dtype {self._dtype}"
        )
