"""Validate the options of `stm train`, and resolve them to a model and its data files."""

import os
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from stm import storage
from stm.cli.paths import FileMatcher, OutputPathRegistry, create_directory, find_images
from stm.cli.terminal import format_shape, print_warning, show_progress
from stm.files import check_writable
from stm.mixtures.density import Density
from stm.priors.patch_prior import PatchPrior
from stm.storage.checkpoints import read_resume_options
from stm.training.sizing import ImageInfo, ModelOptions, is_array_file, open_rows
from stm.training.stages import get_tuning_checkpoint_path


@dataclass(frozen=True)
class TrainingOptions:
    """The data, duration and output options of `stm train`."""

    data: list[Path]
    out: Path
    low: Path | None
    validation: list[Path]
    start: str | None
    method: str
    tune: int | None
    from_scratch: bool
    max_iter: int | None
    max_seconds: float | None
    logdir: Path | None
    checkpoint: Path | None
    seed: int
    force: bool


@dataclass(frozen=True)
class TrainingPlan:
    model: Any
    data: list[Any]  # files, or pairs of a high and a low resolution
    validation: list[Any]
    sigma: float | None = None  # Noise level of a prior's training images.


def make_plan(options: TrainingOptions, model_options: ModelOptions) -> TrainingPlan:
    data, validation = _find_data_files(options.data), _find_data_files(options.validation)
    low_matcher = None if options.low is None else FileMatcher(options.low, include_arrays=False)
    _check_outputs(options, [*data, *validation, *(low_matcher.files if low_matcher else [])])
    if options.max_iter == 0 and not (options.start and options.tune):
        raise ValueError("--max-iter 0 skips the fit, so it needs --start and --tune")
    start = None
    if options.start is not None:
        start = storage.load(options.start)
        fixed_options = [
            name for name in vars(model_options) if name != "sigma" or not isinstance(start, PatchPrior)
        ]
        model_options.reject_options("with --start, whose model determines it", *fixed_options)
    if any(map(is_array_file, data + validation)):
        if options.tune or low_matcher:
            raise ValueError("--tune and --low need images, not an array")
        return _make_array_plan(data, validation, model_options, start)
    from_scratch = options.from_scratch or read_resume_options(options.checkpoint).fit_raw_images
    return _make_image_plan(data, validation, low_matcher, model_options, start, from_scratch)


def _find_data_files(paths: list[Path]) -> list[Path]:
    return sorted({file for path in paths for file in find_images(path, recursive=True)})


def _check_outputs(options: TrainingOptions, inputs: list[Path]) -> None:
    registry = OutputPathRegistry([*inputs, options.start])
    if options.logdir is not None:  # First, because the other outputs may be inside it.
        create_directory(options.logdir)
        check_writable(options.logdir / "events")
    registry.reserve_path(options.out, "the model")
    if os.path.lexists(options.out) and not options.force:
        raise ValueError(f"{options.out} exists: choose another --out, or pass --force to replace it")
    for path in filter(None, (options.checkpoint, get_tuning_checkpoint_path(options.checkpoint))):
        registry.reserve_path(path, "the checkpoint")


def _make_array_plan(
    data: list[Path], validation: list[Path], model_options: ModelOptions, start: Any
) -> TrainingPlan:
    if len(data) > 1 or len(validation) > 1 or not all(map(is_array_file, data + validation)):
        raise ValueError("train on images or on one .npy array, and validate on the same kind")
    if not isinstance(start, Density | None):
        raise ValueError("the --start model is for images, not for an array")
    row_count, dim = open_rows(data[0]).shape
    model = start or model_options.create_mixture_for_rows(row_count, dim)
    for path in data + validation:
        if (column_count := open_rows(path).shape[1]) != model.dim:
            raise ValueError(f"{path} has {column_count} columns, but the model needs {model.dim}")
    print_warning(f"training on {row_count:,} rows: {_describe_density(model)}")
    return TrainingPlan(model, data, validation)


def _make_image_plan(
    data: list[Path],
    validation: list[Path],
    low_matcher: FileMatcher | None,
    model_options: ModelOptions,
    start: Any,
    from_scratch: bool,
) -> TrainingPlan:
    if isinstance(start, Density):
        raise ValueError("the --start model is for arrays, not for images")
    if start is not None and start.paired != (low_matcher is not None):
        raise ValueError("--low is needed for a --start model that learned from pairs, and for no other")
    # For a prior, --sigma describes the data.
    sigma, for_prior = (
        model_options.sigma,
        model_options.scale is None,
    )
    if start is None:
        (replace(model_options, sigma=None) if for_prior else model_options).validate_for_images(
            low_matcher is not None
        )

    files = list(dict.fromkeys(data + validation))
    low_by_high = _match_low_resolution_files(files, low_matcher) if low_matcher else {}
    image_infos = _read_image_infos(files)
    training_infos = [image_infos[file] for file in data]
    if sigma:
        if len({image.peak for image in training_infos}) > 1:
            raise ValueError("--sigma is in the files' own units, so they must all have one bit depth")
        sigma /= training_infos[0].peak
    model = start or replace(model_options, sigma=sigma).create_image_model(
        training_infos, low_matcher is not None, from_scratch
    )

    def select_usable_files(files: list[Path]) -> list[Any]:
        # Filter before sharding, so that no rank receives only undersized images.
        side = model.size * model.scale
        undersized = {file for file in files if not image_infos[file].can_contain_patch(side, model.ndim)}
        patch = format_shape([side] * model.ndim)
        if files and len(undersized) == len(files):
            raise ValueError(f"{files[0]} is smaller than a {patch} patch, and no other image is larger")
        for file in sorted(undersized):
            print_warning(f"leaving out {file}: it is smaller than a {patch} patch")
        return [
            (file, low_by_high[file]) if low_by_high else file for file in files if file not in undersized
        ]

    plan = TrainingPlan(
        model, select_usable_files(data), select_usable_files(validation), sigma if for_prior else None
    )
    density = "from the bundled prior" if model.has_default_density else _describe_density(model.model)
    print_warning(f"training on {format_shape([model.size] * model.ndim)} patches: {density}")
    return plan


def _read_image_infos(files: list[Path]) -> dict[Path, ImageInfo]:
    """Read every image, so that a corrupt file is reported before training starts."""
    image_infos = {}
    with show_progress("reading") as update:
        for file in files:
            image_infos[file] = ImageInfo.from_entry(file)
            update(len(image_infos) / len(files))
    return image_infos


def _match_low_resolution_files(files: list[Path], low_matcher: FileMatcher) -> dict[Path, Path]:
    high_by_low: dict[Path, Path] = {}
    for file in files:
        low = low_matcher.find_match(file)
        if high_by_low.setdefault(low, file) != file:
            raise ValueError(f"{low} cannot be paired with both {high_by_low[low]} and {file}")
    return {high: low for low, high in high_by_low.items()}


def _describe_density(density: Density) -> str:
    return f"{density.kind}({density.extra_repr()})"
