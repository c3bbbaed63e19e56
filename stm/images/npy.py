"""NumPy arrays as images. A .npy file has no axis labels, so they are inferred from the shape."""

from pathlib import Path

import numpy as np

from stm.files import AnyPath
from stm.images.metadata import Metadata
from stm.images.picture import Picture, check_sample_count
from stm.images.samples import build_picture, iter_row_blocks, split_channels
from stm.images.scene import toggle_inversion

MAX_CHANNELS = 4  # An axis up to this size holds channels; a longer one is spatial.
MIN_IMAGE_SIDE = 8  # In a directory, a narrower array is taken for a table or a kernel.
# Axis codes by array rank, as in tifffile: "I" indexes images, "Z" slices and "C" channels.
CHANNELS_FIRST_AXES = {2: "YX", 3: "CYX", 4: "ICYX", 5: "ICZYX"}
CHANNELS_LAST_AXES = {3: "YXC", 4: "IYXC", 5: "IZYXC"}


def map_array(path: AnyPath) -> np.ndarray:
    """Map a non-empty array of real numbers into memory, read-only. Nothing is unpickled."""
    try:
        array = np.lib.format.open_memmap(path, mode="r")
    except ValueError as error:
        raise ValueError(f"it is not a complete .npy array of numbers ({error})") from error
    if array.dtype.kind not in "biuf" or array.size == 0:
        raise ValueError(f"expected real numbers, got {array.dtype} {array.shape}")
    return array


def infer_axes(shape: tuple[int, ...]) -> str:
    """Return the axis codes of an array of `shape`."""
    if len(shape) not in CHANNELS_FIRST_AXES:
        raise ValueError(f"an image array must have 2 to 5 axes, got shape {shape}")
    if len(shape) > 2 and shape[-1] <= MAX_CHANNELS < shape[-3]:
        return CHANNELS_LAST_AXES[len(shape)]
    if len(shape) in (3, 4) and shape[-3] > MAX_CHANNELS:
        return "IZYX"[-len(shape) :]
    return CHANNELS_FIRST_AXES[len(shape)]


def is_image_array(path: Path) -> bool:
    """Return whether the .npy file at `path` holds numbers in the shape of an image."""
    try:
        shape = map_array(path).shape
        axes = infer_axes(shape)
    except ValueError, OSError:
        return False
    return min(shape[axes.index(axis)] for axis in "YX") >= MIN_IMAGE_SIDE


def read_npy(path: Path) -> Picture:
    array = map_array(path)
    check_sample_count(*array.shape)
    axes = infer_axes(array.shape)
    sizes = dict(zip(axes, array.shape, strict=True))
    shape = [sizes.get(axis, 1) for axis in ("IZYXC" if "Z" in axes else "IYXC")]
    samples = np.array(array).transpose([axes.index(axis) for axis in "IZYXC" if axis in axes]).reshape(shape)
    return build_picture(
        samples * np.uint8(255) if samples.dtype == bool else samples,
        batch_axes={"I": shape[0]} if shape[0] > 1 else {},
        separate_channels=shape[-1] not in (1, 3),
        header=Metadata(array_axes=axes),
    )


def write_npy(path: Path, picture: Picture) -> None:
    """Write the samples in the source file's axis order, with any alpha as the last channel."""
    planes = split_channels(picture)
    planes[: picture.channels] = toggle_inversion(picture, picture.pixels).unbind(1)
    rows = [plane.flatten(0, -2) for plane in planes]
    samples = np.concatenate([*iter_row_blocks(rows, picture.dtype, picture.white)])
    sizes = dict(picture.batch_axes)
    sizes |= zip("ZYX"[1 - picture.is_volume :], picture.pixels.shape[2:], strict=True)
    sizes |= {"C": len(planes)} if len(planes) > 1 else {}
    # The source may have axes of size 1, which `sizes` omits.
    source_axes = picture.header.array_axes or picture.header.axes.replace("S", "C")
    missing_axes = [axis for axis in sizes if axis not in source_axes]
    axes = [*missing_axes, *source_axes] if source_axes and "C" not in missing_axes else list(sizes)
    order = [list(sizes).index(axis) for axis in axes if axis in sizes]
    array = samples.reshape(*sizes.values()).transpose(order).reshape([sizes.get(axis, 1) for axis in axes])
    with path.open("wb") as file:
        np.save(file, np.ascontiguousarray(array), allow_pickle=False)
