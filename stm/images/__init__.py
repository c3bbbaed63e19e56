"""Read and write image and volume files as tensors, preserving their metadata."""

from stm.images.colour import to_grey
from stm.images.masks import mask_for
from stm.images.picture import MAX_PIXELS, Picture
from stm.images.reading import find, open_array, read, read_kernel, read_mask, sample
from stm.images.scene import Scene
from stm.images.writing import check_format, losses, write

__all__ = [
    "MAX_PIXELS",
    "Picture",
    "Scene",
    "check_format",
    "find",
    "losses",
    "mask_for",
    "open_array",
    "read",
    "read_kernel",
    "read_mask",
    "sample",
    "to_grey",
    "write",
]
