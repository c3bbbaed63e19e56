"""The options of `stm train`, which `stm.cli.training` implements."""

from pathlib import Path
from typing import Annotated, Literal

from typer import Argument, Option

from stm.cli.options import Blur, Device, Sampling, Seed
from stm.numerics.limits import MAX_SCALE


def train(
    data: Annotated[
        list[Path],
        Argument(metavar="DATA", help="Images, TIFF stacks or directories of them, or one n x d .npy."),
    ],
    out: Annotated[Path, Option(metavar="MODEL", help="The model file to write.")],
    family: Annotated[
        Literal["student-t", "gaussian"] | None, Option(help="Of the components. By default student-t.")
    ] = None,
    components: Annotated[
        int | None, Option(min=1, help="By default the bundled prior's, or what the data supports.")
    ] = None,
    structure: Annotated[
        Literal["full", "tied", "diag", "spherical", "low-rank"] | None,
        Option(help="The form of the components' scatter. By default full."),
    ] = None,
    method: Annotated[str, Option(help="auto, em, mmf, online, palm, ipalm, spring or ispring.")] = "auto",
    patch_size: Annotated[
        int | None, Option(min=2, help="By default 8 for grey, 6 for colour and 4 for volumes.")
    ] = None,
    colour: Annotated[bool | None, Option("--colour", help="Model red, green and blue jointly.")] = None,
    scale: Annotated[
        int | None, Option(min=2, max=MAX_SCALE, help="Train a joint model that enlarges by this factor.")
    ] = None,
    sampling: Sampling = None,
    blur: Blur = None,
    sigma: Annotated[
        float | None,
        Option(min=0, help="The images' noise, or with --scale the low resolution's, in their units."),
    ] = None,
    low: Annotated[
        Path | None, Option(metavar="DIR", help="Low-resolution scans of the same scenes, matched by name.")
    ] = None,
    tune: Annotated[
        int | None,
        Option(min=0, metavar="STEPS", help="Tune on image error after the fit. By default 300 or none."),
    ] = None,
    from_scratch: Annotated[
        bool, Option("--from-scratch", help="Take nothing from the bundled models.")
    ] = False,
    start: Annotated[
        str | None, Option(metavar="MODEL", help="Begin from this model file or bundled model.")
    ] = None,
    validation: Annotated[
        list[Path] | None, Option(metavar="DATA", help="Held-out data for early stopping. Repeatable.")
    ] = None,
    logdir: Annotated[Path | None, Option(metavar="DIR", help="Write TensorBoard logs here.")] = None,
    checkpoint: Annotated[
        Path | None, Option(metavar="FILE", help="Keep the run's state here, and resume from it.")
    ] = None,
    max_iter: Annotated[
        int | None, Option(min=0, help="The maximum number of fit steps. With 0, --start is only tuned.")
    ] = None,
    max_seconds: Annotated[float | None, Option(min=0, help="The time limit for the fit's steps.")] = None,
    seed: Seed = 0,
    device: Device = None,
    force: Annotated[bool, Option("--force", help="Replace MODEL if it exists.")] = False,
) -> None:
    """Train a patch prior, a joint model or a plain mixture."""
    from stm.cli.training import run_training
    from stm.cli.training.plan import TrainingOptions
    from stm.training.sizing import ModelOptions

    options = TrainingOptions(
        data=data,
        out=out,
        low=low,
        validation=validation or [],
        start=start,
        method=method,
        tune=tune,
        from_scratch=from_scratch,
        max_iter=max_iter,
        max_seconds=max_seconds,
        logdir=logdir,
        checkpoint=checkpoint,
        seed=seed,
        force=force,
    )
    model_options = ModelOptions(
        components, family, structure, patch_size, colour, scale, sampling, blur, sigma
    )
    run_training(options, model_options, device)
