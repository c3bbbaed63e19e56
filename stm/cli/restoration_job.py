"""Shared logic of the restoration commands: paths, the prior, the device and the noise report."""

import math
from collections.abc import Callable, Iterable
from dataclasses import replace
from pathlib import Path

import numpy as np
import torch

from stm import images, storage
from stm.cli.noise_options import NoiseOptions
from stm.cli.options import resolve_device
from stm.cli.paths import OutputPathRegistry, find_input_files, is_directory_target, process_outputs
from stm.cli.result_output import ResultOutput
from stm.cli.terminal import print_result, print_warning, show_progress
from stm.images.sample_types import MIN_SIGMA_FOR_ROUNDING
from stm.images.writing import supports_floats
from stm.numerics.transfers import has_free_memory
from stm.operators import Identity, Operator
from stm.priors.image_model import ImageModel
from stm.restoration import Restorer
from stm.restoration.channels import is_below_min_side
from stm.restoration.checks import check_sample_count
from stm.restoration.measurement import Measurement
from stm.restoration.progress import report_progress, track_progress
from stm.restoration.time_lapse import WINDOW_LENGTH, denoise_time_lapse, estimate_time_lapse_std

_WORKING_COPIES = 16  # Peak memory of a data step, in multiples of the result's size.


class RestorationJob:
    """Restores files with the options that all tasks have in common."""

    def __init__(
        self,
        noise: NoiseOptions,
        prior: str | None,
        method: str,
        quality: str,
        device: str | None,
        dtype: str | None,
        recursive: bool,
    ) -> None:
        self.noise, self.prior_file, self.recursive = noise, prior, recursive
        self.dtype = None if dtype is None else np.dtype(dtype)
        model = None if prior is None else storage.load(prior)
        if not isinstance(model, ImageModel | None):
            raise ValueError(f"{prior} is not an image model: train one on images, not on an array")
        self.restorer = Restorer.from_method(
            method, prior=model, quality=quality, device=resolve_device(device)
        )

    def run(
        self,
        source: Path,
        target: str,
        create_operator: Callable[[Path], Operator],
        extra_inputs: Iterable[Path] = (),
        std_target: str | None = None,
        temporal: bool | None = False,
    ) -> None:
        """Restore each file of `source` under `create_operator(file)`.

        Args:
            source: A file or directory.
            target: The output file or directory.
            create_operator: Returns the forward operator of a file.
            extra_inputs: Paths that must not be overwritten.
            std_target: The file or directory for the posterior standard deviations of denoising.
            temporal: Whether to denoise the images of a file as frames. With None, those along its time axis.
        """
        sigma_file = self.noise.sigma if isinstance(self.noise.sigma, Path) else None
        other_inputs = [*extra_inputs, self.prior_file, sigma_file]
        files, skip_warning = find_input_files(source, self.recursive, [target, std_target, *other_inputs])
        registry = OutputPathRegistry([*files, *other_inputs])
        outputs = registry.reserve_outputs(source, files, target, get_name=self._get_output_name)
        std_paths = (
            {}
            if std_target is None
            else registry.reserve_outputs(source, files, std_target, "standard deviation", _get_float_name)
        )
        is_in_directory = is_directory_target(source, target)
        progress_prefixes = {
            file: f"{i}/{len(files)} " if len(files) > 1 else "" for i, file in enumerate(files, 1)
        }

        @torch.no_grad()
        def process_file(file: Path, path: Path) -> None:
            with show_progress(progress_prefixes[file] + file.name) as update, report_progress(update):
                picture, operator = images.read(file), create_operator(file)
                observed = operator.observed(picture.pixels) if operator.keeps_pixels else None
                scene = images.Scene(picture, observed)
                output = ResultOutput(path, picture, scene, self.dtype, registry, is_in_directory)
                if std_paths:
                    output.check_std_format(std_paths[file])
                frame_count = _count_frames(picture, temporal)
                measurements = self._measure(output, operator, frame_count)
                sigmas = _compute_channel_sigmas(measurements, picture.peak, frame_count)
                if isinstance(operator, Identity):
                    output.check_denoised_contrast(sigmas)
                restorer = self._select_restorer(picture)
                restore = denoise_time_lapse if frame_count > 1 else Restorer.restore
                result = _apply_to_batches(restore, restorer, measurements)
            path = output.write(result, sigmas, operator.centred)
            if std_paths:  # After the result is saved, since it takes ten times as long.
                estimate_std = estimate_time_lapse_std if frame_count > 1 else Restorer.estimate_std
                with show_progress(std_paths[file].name) as update, report_progress(update):
                    output.write_std(std_paths[file], _apply_to_batches(estimate_std, restorer, measurements))
            print_result(f"{file} -> {path}{self._describe_noise(measurements, picture.peak)}")

        if skip_warning:
            print_warning(skip_warning)
        process_outputs(outputs, process_file)

    def _get_output_name(self, file: Path) -> str:
        """Return the name of `file`, as a TIFF if its format cannot hold a float --dtype."""
        return _get_float_name(file) if self.dtype is not None and self.dtype.kind == "f" else file.name

    def _select_restorer(self, picture: images.Picture) -> Restorer:
        """Use the grey prior for non-RGB pictures that are too small to classify from their pixels."""
        if picture.is_rgb or not is_below_min_side(picture.pixels):
            return self.restorer
        return replace(
            self.restorer, bundled=lambda name: storage.get_shared_model("grey" if name == "colour" else name)
        )

    def _measure(self, output: ResultOutput, operator: Operator, frame_count: int) -> list[Measurement]:
        """Check that `output` can hold the result, and return one measurement, or one for each time-lapse."""
        y, hidden = output.scene.pixels, output.scene.hidden
        placeholder = torch.zeros(()).expand(*y.shape[:2], *(operator.scale * n for n in y.shape[2:]))
        check_sample_count(placeholder[0].numel())
        output.check_format(placeholder)

        device = self.restorer.like(y).device
        # If the images do not fit, only tiles of patches are copied to the device.
        if has_free_memory(device, _WORKING_COPIES * placeholder.nbytes):
            y = y.to(device)
        hidden = None if hidden is None else hidden.to(y.device)
        batch_size = frame_count if frame_count > 1 else len(y)
        return self.noise.measure(self.restorer, y, operator, hidden, output.picture.peak, batch_size)

    def _describe_noise(self, measurements: list[Measurement], peak: float) -> str:
        if not self.noise.needs_estimate(self.restorer):
            return ""
        noises = [noise for measurement in measurements for noise in measurement.noises]
        order = torch.cat([measurement.sigma for measurement in measurements]).argsort().tolist()
        suffix = f", in the median of {len(noises)} images" if len(noises) > 1 else ""
        return f" (estimated {noises[order[len(order) // 2]].scaled(peak)}{suffix})"


def _get_float_name(file: Path) -> str:
    """Return the name of `file`, as a TIFF if its format cannot hold floats."""
    return file.name if supports_floats(file) else f"{file.stem}.tif"


def _count_frames(picture: images.Picture, temporal: bool | None) -> int:
    """Return the number of consecutive images of `picture` that are denoised as one time-lapse."""
    if temporal and len(picture.pixels) == 1 and picture.is_volume:
        raise ValueError(
            "--temporal needs frames, but the file holds one volume: label the TIFF's axis T, "
            "or save the array as (T, C, H, W)"
        )
    return 1 if temporal is False else picture.batch_axes.get("T", len(picture.pixels) if temporal else 1)


def _apply_to_batches(
    function: Callable[[Restorer, Measurement], torch.Tensor],
    restorer: Restorer,
    measurements: list[Measurement],
) -> torch.Tensor:
    results = [function(restorer, measurement).cpu() for measurement in track_progress(measurements)]
    return results[0] if len(results) == 1 else torch.cat(results)


def _compute_channel_sigmas(measurements: list[Measurement], peak: float, frame_count: int) -> list[float]:
    """Return each channel's RMS noise in the file's units after averaging frames, or 0 if it is clean."""
    variances = [
        noise.variance(image).flatten(2).mean(2)
        for measurement in measurements
        for noise, image in zip(measurement.noises, measurement.y.split(1), strict=True)
    ]
    sigmas = torch.cat(variances).median(0).values.sqrt() * peak
    return (
        sigmas.where(sigmas > MIN_SIGMA_FOR_ROUNDING, 0) / math.sqrt(min(frame_count, WINDOW_LENGTH))
    ).tolist()
