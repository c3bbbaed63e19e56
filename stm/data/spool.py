"""Temporary storage for data that may exceed memory."""

import tempfile
from collections.abc import Iterable

import numpy as np
import torch
from torch import Tensor


def spool_to_file(blocks: Iterable[Tensor], dtype: torch.dtype) -> Tensor:
    """Concatenate `blocks` into one flat CPU tensor, memory-mapped from an anonymous temporary file."""
    with tempfile.TemporaryFile() as file:
        for block in blocks:
            file.write(block.detach().cpu().to(dtype).contiguous().numpy().tobytes())
        file.flush()
        empty = torch.empty(0, dtype=dtype, device="cpu")
        return torch.from_numpy(np.memmap(file, empty.numpy().dtype, mode="r+")) if file.tell() else empty
