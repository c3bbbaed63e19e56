"""`stm upscale`."""

from typing import Annotated, Literal

from typer import Option

from stm.cli import options


def upscale(
    source: options.Source,
    target: options.Target,
    scale: options.Scale,
    sampling: options.Sampling = None,
    blur: options.Blur = None,
    sigma: options.Sigma = None,
    gain: options.Gain = None,
    offset: options.Offset = None,
    prior: options.Prior = None,
    method: Annotated[
        Literal["auto", "joint", "joint-printed", "epll", "map", "tv"],
        Option(help="With auto, a joint model if there is one for this degradation, and else EPLL."),
    ] = "auto",
    quality: options.Quality = "default",
    device: options.Device = None,
    dtype: options.DType = None,
    recursive: options.Recursive = False,
) -> None:
    """Raise the resolution.

    A joint model given as --prior supplies the sampling, blur and sigma that it was trained for.
    """
    from stm.cli.noise_options import NoiseOptions
    from stm.cli.restoration_job import RestorationJob
    from stm.restoration.tasks import resolve_downsampling

    noise = NoiseOptions(options.parse_sigma(sigma), gain, offset)
    job = RestorationJob(noise, prior, method, quality, device, dtype, recursive)
    operator = resolve_downsampling(scale, sampling, blur, job.restorer.prior)
    job.run(source, target, lambda file: operator)
