"""`stm inpaint`."""

from pathlib import Path
from typing import Annotated, Literal

from typer import Option

from stm.cli import options
from stm.cli.paths import FileMatcher


def inpaint(
    source: options.Source,
    target: options.Target,
    mask: Annotated[
        Path,
        Option(
            metavar="FILE",
            help="White where observed and black where missing: .npy, an image, or a directory of images.",
        ),
    ],
    holes: Annotated[
        Literal["black", "white"] | None,
        Option(
            help="The colour of the mask's holes. If omitted, black; a clearly inverted mask is an error."
        ),
    ] = None,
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
    """Fill in missing pixels.

    With --sigma 0, the others stay as they are.
    """
    from stm import images
    from stm.cli.noise_options import NoiseOptions
    from stm.cli.restoration_job import RestorationJob
    from stm.operators import Mask

    masks = FileMatcher(mask, source if recursive else None)

    def create_operator(file: Path) -> Mask:
        return Mask(images.mask_for(images.read(file), masks.find_match(file), holes))

    noise = NoiseOptions(options.parse_sigma(sigma), gain, offset)
    job = RestorationJob(noise, prior, method, quality, device, dtype, recursive)
    job.run(source, target, create_operator, [mask, *masks.files])
