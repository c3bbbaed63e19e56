"""JPEG with more than 8 bits per sample. imagecodecs codes the samples, and Pillow the metadata."""

import io
from collections.abc import Iterator

import numpy as np

SIGNATURE, END_OF_IMAGE = b"\xff\xd8\xff", b"\xff\xd9"
START_OF_FRAME_MARKERS = frozenset(range(0xC0, 0xD0)) - {0xC4, 0xC8, 0xCC}
METADATA_MARKERS = (0xE0, 0xE1, 0xE2)  # JFIF, EXIF and the ICC profile.
START_OF_SCAN = 0xDA
SEGMENT_HEADER_BYTES = 4  # The marker and the length. In a frame header, the bit depth follows them.
WRITTEN_BIT_DEPTH = 12  # The only depth above 8 that lossy JPEG supports.


def get_bit_depth(data: bytes) -> int:
    """Return the bits per sample of the JPEG `data`, or 8 if it has no frame header."""
    index = _find_bit_depth_index(data)
    return 8 if index is None else data[index]


def mask_bit_depth(data: bytes) -> io.BytesIO:
    """Return `data` with a declared depth of 8 bits, so that Pillow parses its metadata."""
    file = io.BytesIO(data)
    file.seek(_find_bit_depth_index(data) or 0)
    file.write(bytes([8]))
    file.seek(0)
    return file


def decode_samples(data: bytes) -> np.ndarray:
    import imagecodecs

    # libjpeg pads a truncated scan. An end marker in the header belongs to a thumbnail.
    if END_OF_IMAGE not in data[max(end for _, _, end in _iter_segments(data)) :]:
        raise ValueError("it is truncated")
    return imagecodecs.jpeg8_decode(data)


def encode_samples(samples: np.ndarray, quality: int, metadata_source: bytes) -> bytes:
    """Encode 12-bit `samples` (H, W, C), with the metadata segments of the JPEG `metadata_source`."""
    import imagecodecs

    data = bytes(
        imagecodecs.jpeg8_encode(samples, quality, subsampling="444", bitspersample=WRITTEN_BIT_DEPTH)
    )
    segments = [
        metadata_source[start:end]
        for marker, start, end in _iter_segments(metadata_source)
        if marker in METADATA_MARKERS
    ]
    body_start = next(start for marker, start, _ in _iter_segments(data) if marker not in METADATA_MARKERS)
    return b"".join([data[:2], *segments, data[body_start:]])


def _find_bit_depth_index(data: bytes) -> int | None:
    starts = (start for marker, start, _ in _iter_segments(data) if marker in START_OF_FRAME_MARKERS)
    return next((start + SEGMENT_HEADER_BYTES for start in starts), None)


def _iter_segments(data: bytes) -> Iterator[tuple[int, int, int]]:
    """Yield (marker, start index, end index) for each segment before the first scan."""
    start = 2
    while (
        start + SEGMENT_HEADER_BYTES < len(data) and data[start] == 0xFF and data[start + 1] != START_OF_SCAN
    ):
        end = start + 2 + int.from_bytes(data[start + 2 : start + SEGMENT_HEADER_BYTES])
        yield data[start + 1], start, end
        start = end
