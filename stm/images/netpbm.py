"""PGM and PPM. Pillow would rescale their counts and reduce 16-bit colour to 8 bits."""

import math
import re
from pathlib import Path

import numpy as np

from stm.images.picture import Picture, check_sample_count
from stm.images.samples import build_picture, iter_image_blocks

COMMENT_PATTERN = rb"#[^\r\n]*+"
HEADER_PATTERN = re.compile(rb"P([2356])" + 3 * (rb"(?:\s|" + COMMENT_PATTERN + rb")+(\d+)") + rb"\s")
MAX_HEADER_BYTES = 2**16


def read_netpbm(path: Path) -> Picture:
    """Read a binary or plain file; the header's maximum value becomes the peak."""
    with path.open("rb") as file:
        header = HEADER_PATTERN.match(file.read(MAX_HEADER_BYTES))
        if not header:
            raise ValueError("its header is damaged")
        magic_number, width, height, peak = map(int, header.groups())
        if not 0 < peak < 2**16:
            raise ValueError(f"its maximum value {peak} is not between 1 and 65535")
        shape = height, width, 3 if magic_number in (3, 6) else 1
        check_sample_count(*shape)
        sample_count, dtype = math.prod(shape), np.dtype(">u1" if peak < 256 else ">u2")
        file.seek(header.end())
        if magic_number in (5, 6):
            samples = np.fromfile(file, dtype, sample_count)
        else:
            samples = np.array(re.sub(COMMENT_PATTERN, b"", file.read()).split()[:sample_count], dtype)
    if samples.size < sample_count:
        raise ValueError("it is truncated")
    return build_picture(samples.reshape(1, *shape), peak=peak)


def write_netpbm(path: Path, picture: Picture) -> None:
    """Write a binary file whose maximum value is the picture's peak."""
    _, channels, height, width = picture.pixels.shape
    with path.open("wb") as file:
        file.write(f"P{5 if channels == 1 else 6}\n{width} {height}\n{picture.white}\n".encode())
        for _, block in iter_image_blocks(picture, picture.white):
            file.write(block.astype(picture.dtype.newbyteorder(">")).tobytes())
