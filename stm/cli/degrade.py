"""`stm degrade`."""

import math
import os
import zlib
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Literal

from typer import Option

from stm.cli.options import Blur, Recursive, Sampling, Scale, Seed, Source, Target
from stm.cli.paths import (
    OutputPathRegistry,
    find_input_files,
    get_relative_path,
    process_outputs,
    write_image,
)
from stm.cli.terminal import print_result, print_warning

if TYPE_CHECKING:
    from stm.images import Picture
    from stm.operators import Downsample


def degrade(
    source: Source,
    target: Target,
    kernel: Annotated[
        str | None, Option(metavar="FILE|NAME", help="Blur with this kernel, as in deblur.")
    ] = None,
    boundary: Annotated[
        Literal["reflect", "periodic"], Option(help="The boundary condition of the blur.")
    ] = "reflect",
    scale: Scale = 1,
    sampling: Sampling = None,
    blur: Blur = None,
    sigma: Annotated[
        list[float] | None,
        Option(min=0, help="Add Gaussian noise, in the file's own units. Repeat it to set each channel."),
    ] = None,
    gain: Annotated[float, Option(min=0, help="Add shot noise, with this value for one photon.")] = 0.0,
    offset: Annotated[float, Option(help="The value without light, for --gain.")] = 0.0,
    grain: Annotated[float, Option(min=0, max=8, help="Correlate the noise over this many pixels.")] = 0.0,
    clip: Annotated[
        tuple[float, float] | None, Option(metavar="LOW HIGH", help="Clip the noisy values to this range.")
    ] = None,
    outliers: Annotated[float, Option(min=0, help="Make this fraction of the pixels hot or dead.")] = 0.0,
    jpeg: Annotated[int | None, Option(min=1, max=100, help="Pass through JPEG of this quality.")] = None,
    missing: Annotated[float, Option(min=0, max=1, help="Set this fraction of the pixels to zero.")] = 0.0,
    mask_out: Annotated[
        str | None, Option(metavar="PATH", help="The file or directory for the mask of --missing.")
    ] = None,
    seed: Seed = 0,
    recursive: Recursive = False,
) -> None:
    """Blur, reduce, add noise, compress and drop pixels, in that order."""
    import torch

    from stm import images, operators
    from stm.cli.kernel_options import KernelOption
    from stm.images.jpeg import apply_jpeg_compression
    from stm.restoration.noise import Noise
    from stm.restoration.noise.simulation import simulate_noisy_images
    from stm.restoration.noise.spectra import build_grain_spectrum

    if not math.isfinite(missing + grain):
        raise ValueError(f"--missing and --grain must be finite, got {missing} and {grain}")
    spectrum = build_grain_spectrum(grain) if grain else None
    noise = Noise(sigma or 0.0, gain, offset, spectrum, None, outliers, clip or (-math.inf, math.inf))
    if bool(missing) != (mask_out is not None):
        raise ValueError("--missing and --mask-out go together: inpainting needs the mask")
    kernel_option = KernelOption.from_text(kernel) if kernel else None
    kernel_path = kernel_option.path if kernel_option else None
    downsample = operators.Downsample(scale, sampling or "bicubic", blur or 0.0)
    files, skip_warning = find_input_files(source, recursive, [target, mask_out, kernel_path])
    registry = OutputPathRegistry([*files, kernel_path])
    outputs = registry.reserve_outputs(source, files, target)
    masks = (
        {} if mask_out is None else registry.reserve_outputs(source, files, mask_out, "mask", _get_mask_name)
    )

    def degrade_file(file: Path, output: Path) -> None:
        # Seed by file name, so that the noise does not depend on the other files.
        name = get_relative_path(file, source).as_posix()
        generator = torch.Generator().manual_seed(zlib.crc32(os.fsencode(name), seed))
        picture = images.read(file)
        images.check_format(output, picture)
        scene = images.Scene(picture)
        blur_operator = (
            operators.Blur(kernel_option.adapt_to_picture(picture), boundary)
            if kernel_option
            else operators.Identity()
        )
        picture = scene.picture(blur_operator.A(scene.pixels))
        picture = _downsample_picture(picture, downsample) if scale > 1 or blur else picture
        scene = images.Scene(picture)
        y = simulate_noisy_images(scene.pixels, noise.scaled(1 / picture.peak), generator)
        if jpeg is not None:
            if picture.peak != 255:
                raise ValueError(f"--jpeg needs an 8-bit image, got one with white at {picture.peak}")
            y = torch.cat([apply_jpeg_compression(frame, jpeg) for frame in y.split(1)])
        if masks:
            observed = torch.rand(y[:, :1].shape, generator=generator) >= missing
            images.write(masks[file], picture.as_mask(observed))
            y = y.where(observed, 0)
        write_image(output, scene.picture(y))
        print_result(f"{file} -> {output}")

    if skip_warning:
        print_warning(skip_warning)
    process_outputs(outputs, degrade_file)


def _get_mask_name(file: Path) -> str:
    """Return a file name in a lossless format. TIFF and .npy inputs, which may be volumes, keep theirs."""
    return file.name if file.suffix.lower() in (".png", ".tif", ".tiff", ".npy") else f"{file.name}.png"


def _downsample_picture(picture: Picture, downsample: Downsample) -> Picture:
    from stm.images import Scene
    from stm.operators.grid import crop_to_size

    low = downsample.A(Scene(picture).pixels)
    # Crop the remainder that `downsample` ignores, so that alpha and the voxel size scale correctly.
    cropped_size = [n * downsample.scale for n in low.shape[2:]]
    alpha = None if picture.alpha is None else crop_to_size(picture.alpha, cropped_size)
    cropped = replace(picture, pixels=crop_to_size(picture.pixels, cropped_size), alpha=alpha)
    return Scene(cropped).picture(low, downsample.centred)
