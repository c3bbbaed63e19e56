"""Finding and reading images, kernels and masks."""

import logging
import os
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from pathlib import Path

import numpy as np
import torch
from torch import Tensor

from stm.files import AnyPath
from stm.images import netpbm, npy, pillow_formats
from stm.images.colour import convert_table_to_uint8, to_grey
from stm.images.picture import Picture, check_sample_count
from stm.images.scene import toggle_inversion
from stm.images.writing import IMAGE_SUFFIXES

# Signatures of the formats that Pillow does not decode losslessly. Pillow identifies all others.
TIFF_SIGNATURES = (b"II*\0", b"MM\0*", b"II+\0", b"MM\0+")
NETPBM_SIGNATURES = (b"P2", b"P3", b"P5", b"P6")
NPY_SIGNATURE = b"\x93NUM"
MIN_RELATIVE_KERNEL_SUM = 1e-6  # Relative to the L1 norm. A smaller sum is rounding error.


def read(path: AnyPath) -> Picture:
    """Read the images or volumes in a file, with their metadata.

    Args:
        path: A PNG, TIFF, JPEG, WebP, BMP, PGM, PPM or .npy file. The format is detected from its content.

    Returns:
        A `Picture`, whose `pixels` are floats (B, C, H, W) or (B, C, D, H, W) with white at 1.

    Raises:
        ValueError: The file is missing, truncated, unsupported or too large.
    """
    path = Path(path)
    with _wrap_read_errors(path), _suppress_logging("tifffile"), _suppress_logging("imagecodecs"):
        with path.open("rb") as file:
            magic = file.read(4)
        if magic in TIFF_SIGNATURES:
            from stm.images.tiff import decoding

            return decoding.read_tiff(path)
        if magic.startswith(NETPBM_SIGNATURES):
            return netpbm.read_netpbm(path)
        if magic == NPY_SIGNATURE:
            return npy.read_npy(path)
        return pillow_formats.read_image(path)


def read_kernel(path: AnyPath) -> Tensor:
    """Read a kernel as float32 (H, W) or (D, H, W) that sums to one.

    Args:
        path: A .npy or image file.
    """
    kernels = _read_planes(path, apply_display_mapping=False).double()
    if len(kernels) > 1 and kernels.ndim > 3:
        raise ValueError(f"cannot read {path}: it holds several kernels")
    kernel = kernels.squeeze(0)  # The slices of a measured PSF are often saved as frames.
    total = kernel.sum()
    if total.abs() <= MIN_RELATIVE_KERNEL_SUM * kernel.abs().sum():
        raise ValueError(f"cannot read {path}: a kernel must not sum to zero")
    return (kernel / total).float()


def read_mask(path: AnyPath) -> Tensor:
    """Read a 0/1 or 0/255 mask as bool (B, 1, H, W) or (B, 1, D, H, W).

    B is 1 unless the file has frames or positions. Values above half of the largest are true, so soft edges
    and JPEG ringing are tolerated.

    Args:
        path: A .npy or image file.
    """
    mask = _read_planes(path, apply_display_mapping=True)
    if mask.min() < 0:
        raise ValueError(f"cannot read {path}: a mask must not be negative")
    return (mask > mask.max() / 2)[:, None]


def open_array(path: AnyPath) -> np.ndarray:
    """Map an array of real numbers into memory, read-only. Nothing is unpickled.

    Args:
        path: A .npy file.
    """
    with _wrap_read_errors(path):
        return npy.map_array(path)


def sample() -> Tensor:
    """Return NASA's public-domain portrait of the astronaut Eileen Collins.

    >>> sample().shape
    torch.Size([1, 3, 512, 512])
    """
    return read(Path(__file__).parents[1] / "assets" / "photo.png").pixels


def find(paths: AnyPath | Iterable[AnyPath], recursive: bool = False) -> list[Path]:
    """List the given files and the images in the given directories, sorted and without duplicates.

    Args:
        paths: One or more files or directories. In directories, hidden entries and non-images are skipped.
        recursive: Whether to search subdirectories.
    """
    files: set[Path] = set()
    for path in map(Path, [paths] if isinstance(paths, str | os.PathLike) else paths):
        with _wrap_read_errors(path):
            path.stat()
            files.update(filter(is_image_file, iter_entries(path, recursive)) if path.is_dir() else [path])
    return sorted(files)


def is_image_file(path: Path) -> bool:
    """Return whether `path` is a file with an image extension. A .npy file may hold other data."""
    return path.is_file() and path.suffix.lower() in IMAGE_SUFFIXES


def iter_entries(directory: Path, recursive: bool) -> Iterator[Path]:
    """Yield the entries that are not hidden. If `recursive`, descend into subdirectories, except links."""
    for path in directory.iterdir():
        if path.name.startswith("."):
            continue
        if recursive and path.is_dir() and not path.is_symlink():
            yield from iter_entries(path, recursive)
        else:
            yield path


def _read_planes(path: AnyPath, apply_display_mapping: bool) -> Tensor:
    """Read finite (B, H, W) or (B, D, H, W) values from .npy, or from an image composited on black."""
    source = open_array(path) if Path(path).suffix.lower() == ".npy" else read(path)
    with _wrap_read_errors(path):
        planes = (
            _convert_picture_to_grey(source, apply_display_mapping)
            if isinstance(source, Picture)
            else _convert_array_to_tensor(source)[None]
        )
        if not planes.isfinite().all():
            raise ValueError("it holds NaN or infinite values")
    return planes


def _convert_picture_to_grey(picture: Picture, apply_display_mapping: bool) -> Tensor:
    pixels, lookup_table = picture.pixels, picture.header.lookup_table
    if not apply_display_mapping:
        pixels = toggle_inversion(picture, pixels)
    elif lookup_table is not None and lookup_table.shape[1] == picture.peak + 1 and picture.channels == 1:
        colours = torch.from_numpy(convert_table_to_uint8(lookup_table))
        pixels = colours[(pixels[:, 0] * picture.peak).round().long()].movedim(-1, 1) / 255
    return to_grey(pixels if picture.alpha is None else pixels * picture.alpha)[:, 0]


def _convert_array_to_tensor(array: np.ndarray) -> Tensor:
    check_sample_count(*array.shape)
    shape = array.shape[2:] if array.ndim > 3 and array.shape[:2] == (1, 1) else array.shape
    if len(shape) not in (1, 2, 3):
        raise ValueError(f"expected real numbers (H, W) or (D, H, W), got {array.dtype} {array.shape}")
    values = np.array(array, np.promote_types(array.dtype, np.float32)).reshape(shape)
    return torch.from_numpy(np.atleast_2d(values))


@contextmanager
def _wrap_read_errors(path: AnyPath) -> Iterator[None]:
    """Convert any decoder error to a one-line ValueError that names `path`."""
    try:
        yield
    except ImportError, MemoryError:
        raise
    except Exception as error:
        reason = getattr(error, "strerror", None) or error
        if not isinstance(error, ValueError | OSError):
            reason = f"it is damaged ({error})"
        raise ValueError(f"cannot read {path}: {' '.join(str(reason).split())}") from error


@contextmanager
def _suppress_logging(decoder: str) -> Iterator[None]:
    """Suppress the logger named `decoder`. Its warnings are harmless, and corruption raises an error."""

    def reject_record(record: logging.LogRecord) -> bool:
        return False

    logger = logging.getLogger(decoder)
    logger.addFilter(reject_record)
    try:
        yield
    finally:
        logger.removeFilter(reject_record)
