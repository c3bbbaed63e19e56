"""`stm denoise`."""

from typing import Annotated

from typer import Option

from stm.cli import options


def denoise(
    source: options.Source,
    target: options.Target,
    sigma: options.Sigma = None,
    gain: options.Gain = None,
    offset: options.Offset = None,
    prior: options.Prior = None,
    method: options.Method = "epll",
    quality: options.Quality = "default",
    device: options.Device = None,
    dtype: options.DType = None,
    recursive: options.Recursive = False,
    std: Annotated[
        str | None,
        Option(
            metavar="PATH", help="Write each pixel's posterior standard deviation to this file or directory."
        ),
    ] = None,
    temporal: Annotated[
        bool | None,
        Option(
            help="Use neighbouring frames where the scene is still. By default if the file has a time axis."
        ),
    ] = None,
) -> None:
    """Remove noise."""
    from stm.cli.noise_options import NoiseOptions
    from stm.cli.restoration_job import RestorationJob
    from stm.operators import Identity

    noise = NoiseOptions(options.parse_sigma(sigma), gain, offset)
    job = RestorationJob(noise, prior, method, quality, device, dtype, recursive)
    job.run(source, target, lambda file: Identity(), std_target=std, temporal=temporal)
