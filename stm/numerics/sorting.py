"""Sorting without the indices, which NumPy does ten times as fast as torch on a CPU."""

import numpy as np
import torch
from torch import Tensor

from stm.numerics.patch_grids import is_plain_host_tensor


def sort_rows(values: Tensor) -> Tensor:
    """Return `values` in ascending order along the last axis."""
    if is_plain_host_tensor(values) and values.dtype != torch.bfloat16:
        return torch.from_numpy(np.sort(values.numpy()))
    return values.sort().values
