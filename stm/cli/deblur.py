"""`stm deblur`."""

from typing import Annotated, Literal

from typer import Option

from stm.cli import options


def deblur(
    source: options.Source,
    target: options.Target,
    kernel: Annotated[
        str | None,
        Option(
            metavar="FILE|NAME",
            help="The blur: a .npy or image, gaussian:SIGMA, disc:RADIUS or motion:LENGTH,DEGREES. "
            "If omitted, camera shake or defocus is estimated.",
        ),
    ] = None,
    kernel_out: Annotated[
        str | None, Option(metavar="PATH", help="The file or directory in which to save the kernel.")
    ] = None,
    boundary: Annotated[
        Literal["valid", "periodic", "reflect"],
        Option(help="The boundary condition. With valid, pixels outside the image are estimated too."),
    ] = "valid",
    sigma: options.Sigma = None,
    gain: options.Gain = None,
    offset: options.Offset = None,
    prior: options.Prior = None,
    method: options.Method = "epll",
    quality: options.Quality = "default",
    device: options.Device = None,
    dtype: options.DType = None,
    recursive: options.Recursive = False,
) -> None:
    """Undo a blur, known or not."""
    from stm.cli.deblur_job import DeblurJob
    from stm.cli.kernel_options import KernelOption
    from stm.cli.noise_options import NoiseOptions

    blur = None if kernel is None else KernelOption.from_text(kernel)
    noise = NoiseOptions(options.parse_sigma(sigma), gain, offset)
    job = DeblurJob(noise, prior, method, quality, device, dtype, recursive)
    job.deblur_files(source, target, blur, boundary, kernel_out)
