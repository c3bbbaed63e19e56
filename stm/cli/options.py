"""Arguments shared by several commands, and their conversion to library objects."""

from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Literal

from typer import Argument, BadParameter, Option

from stm.numerics.limits import MAX_SCALE

if TYPE_CHECKING:
    import torch

Source = Annotated[
    Path, Argument(metavar="IN", help="An image, a TIFF stack, a .npy array, or a directory of them.")
]
# A str, because Path drops the trailing slash that requests a directory.
Target = Annotated[str, Argument(metavar="OUT", help="The file or directory to write.")]
Sigma = Annotated[
    str | None,
    Option(
        metavar="S|FILE",
        help="The deviation of white noise in the file's own units, or an image of it for each pixel. "
        "If omitted, any noise is estimated.",
    ),
]
Gain = Annotated[
    float | None,
    Option(help="The value of one photon, for shot noise. An omitted --sigma or --offset is estimated."),
]
Offset = Annotated[float | None, Option(help="The value without light, for --gain.")]
DType = Annotated[
    Literal["uint8", "uint16", "int16", "float32", "float64"] | None,
    Option(help="The output's sample type. By default the input's, or float if that would lose the result."),
]
Recursive = Annotated[bool, Option("--recursive", help="Include the subdirectories of a directory.")]
Prior = Annotated[
    str | None, Option(metavar="MODEL", help="A model file, or a bundled model's name. See `stm info`.")
]
Method = Annotated[
    Literal["epll", "map", "tv"],
    Option(help="EPLL with posterior means, EPLL as published, or L2-TV, which needs no prior."),
]
Quality = Annotated[Literal["default", "best"], Option(help="The best takes up to ten times as long.")]
Device = Annotated[str | None, Option(help="Such as cpu or cuda:1. By default cuda, if there is one.")]
Scale = Annotated[int, Option(min=1, max=MAX_SCALE, help="The ratio of high to low resolution.")]
Sampling = Annotated[
    Literal["bicubic", "stride", "fourier"] | None,
    Option(help="How the low resolution is sampled. Usually bicubic."),
]
Blur = Annotated[
    float | None, Option(min=0, help="The Gaussian blur before sampling, in high-resolution pixels.")
]
Seed = Annotated[int, Option(min=0, max=2**20, help="The random seed.")]


def parse_sigma(text: str | None) -> float | Path | None:
    """Return the value of --sigma as a number, or else as the path of a map."""
    if text is None:
        return None
    try:
        sigma = float(text)
    except ValueError:
        if Path(text).is_file():
            return Path(text)
        raise BadParameter(f"{text} is neither a number nor a file", param_hint="--sigma") from None
    if sigma < 0:
        raise BadParameter(f"{text} is negative", param_hint="--sigma")
    return sigma


def resolve_device(name: str | None) -> torch.device:
    import torch

    from stm.restoration.checks import validate_device

    return validate_device(name or ("cuda" if torch.cuda.is_available() else "cpu"), torch.device("cpu"))
