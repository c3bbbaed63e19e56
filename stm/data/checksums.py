"""Checksums of all training data, with which a checkpoint detects that the data has changed."""

import os
import zlib
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor

from stm.numerics.collectives import ProcessGroup

_MODULUS = 2**48  # Processes exchange checksums as float64, which holds these exactly.
_CHUNK_ELEMENTS = 2**15  # Fits in the L2 cache.
_MIXING_MULTIPLIERS = (0xBF58476D1CE4E5B9, 0x94D049BB133111EB)  # Those of SplitMix64.
_HALF_WORD_BITS = 32


def compute_row_checksum(rows: Tensor | np.ndarray, first_index: int = 0) -> int:
    """Return the sum of a hash of each row of `rows` (n, d) and its index, which starts at `first_index`.

    The sum is independent of the dtype, and of how the rows are divided into blocks or among processes.
    """
    if isinstance(rows, Tensor):  # NumPy has no bfloat16.
        rows = rows.detach().cpu()
        rows = (rows.float() if rows.dtype == torch.bfloat16 else rows).numpy()
    multipliers = _mix_bits(np.arange(1, rows.shape[1] + 1, dtype=np.uint64)) | 1
    total, chunk_size = 0, max(1, _CHUNK_ELEMENTS // rows.shape[1])
    for start in range(0, len(rows), chunk_size):
        words = rows[start : start + chunk_size].astype(np.float64).view(np.uint64)
        words ^= words >> _HALF_WORD_BITS  # A product would discard most changes of the high bits.
        indices = np.arange(first_index + start, first_index + start + len(words), dtype=np.uint64)
        total += int(_mix_bits(words @ multipliers + _mix_bits(indices)).sum())
    return total % _MODULUS


def compute_image_checksum(entries: Sequence[Any], paired: bool) -> int:
    """Return a checksum of the files and tensors that `list_images` returned.

    It reads the sources, since the rounding of denoised or degraded images depends on the hardware. A Dataset
    may augment its images at random, so its checksum is 0.
    """
    checksum = 0
    for entry in entries if isinstance(entries, list) else ():
        for image in entry[: 2 if paired else 1] if isinstance(entry, tuple | list) else [entry]:
            if isinstance(image, str | os.PathLike):
                content = Path(image).read_bytes()
            else:
                content = str(compute_row_checksum(image.flatten(0, -2))).encode()
            checksum = zlib.crc32(content, checksum)
    return checksum


def reduce_checksum(checksum: int, process_group: ProcessGroup) -> int:
    """Return the sum of `checksum` over all processes."""
    return sum(map(int, process_group.all_gather(checksum % _MODULUS)[0])) % _MODULUS


def _mix_bits(words: np.ndarray) -> np.ndarray:
    for multiplier in _MIXING_MULTIPLIERS:
        words = (words ^ (words >> _HALF_WORD_BITS)) * np.uint64(multiplier)
    return words ^ (words >> _HALF_WORD_BITS)
