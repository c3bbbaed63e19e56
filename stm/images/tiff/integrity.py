"""Detect truncated TIFFs, which tifffile would read partially without an error."""

import json
import math
import operator
from typing import Any

import tifffile

MAX_PADDING_BYTES = 16  # bytes that a writer may add after the pixels


def check_ifd_chain(file: Any) -> None:
    """Raise a ValueError unless the chain of image file directories (IFDs) ends with a null offset."""
    if len(file.pages) > 0:
        file.filehandle.seek(file.pages.next_page_offset)
        if file.filehandle.read(file.tiff.offsetsize) == bytes(file.tiff.offsetsize):
            return
    raise ValueError("it is truncated")


def count_expected_samples(file: Any) -> int:
    """Return the number of samples that `file` must contain.

    Editors keep a stack's description when they save a subset of its slices. Such a description is
    disabled on `file`. A single-IFD stack also has fewer pages than declared, but has data after its first
    page.
    """
    page = file.pages.first
    if page.description.startswith('{"shape"'):
        declared_count = math.prod(json.loads(page.description)["shape"])
    else:
        declared_count = (file.imagej_metadata or {}).get("images", 1) * page.size
    stored_count = len(file.pages) * page.size
    if (
        declared_count <= stored_count
        or len(file.pages) == 1
        and page.offset < _get_data_end(page) < file.filehandle.size - MAX_PADDING_BYTES
    ):
        return declared_count
    file.is_shaped = file.is_imagej = False
    return stored_count


def check_pages(series: Any) -> None:
    if any(page is None for page in series):
        raise ValueError("some of its slices are missing")
    # Decompressors may pad truncated data without an error.
    compressed = series.keyframe.compression != tifffile.COMPRESSION.NONE
    if compressed and any(_get_data_end(page) > page.parent.filehandle.size for page in series):
        raise ValueError("it is truncated")


def _get_data_end(page: Any) -> int:
    return max(map(operator.add, page.dataoffsets, page.databytecounts, strict=False))
