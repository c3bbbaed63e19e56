"""Random minibatch indices, drawn on the host so that every device gets the same ones."""

import math

import numpy as np
import torch
from torch import Tensor

_MIN_SORTED_SIZE = 2**16  # from here on, NumPy's hash set misses the cache and a sort is faster
_MAX_SORTED_FRACTION = 0.25  # of the population; above it, too many draws are duplicates
_SURPLUS_DEVIATIONS = 4  # extra draws, in units of √size, so that a second attempt is rare


def draw_indices(generator: np.random.Generator, population: int, size: int) -> Tensor:
    """Return a uniformly random subset of `size` indices below `population`, in ascending order."""
    if not _MIN_SORTED_SIZE <= size <= _MAX_SORTED_FRACTION * population:
        return torch.from_numpy(np.sort(generator.choice(population, size, replace=False, shuffle=False)))
    draw_count = int(_SURPLUS_DEVIATIONS * math.sqrt(size) - population * math.log1p(-size / population))
    dtype = np.uint32 if population <= 2**32 else np.int64
    while True:
        draws = np.sort(generator.integers(population, size=draw_count, dtype=dtype))
        distinct = draws[np.concatenate([[True], draws[1:] != draws[:-1]])]
        if len(distinct) >= size:
            surplus = generator.choice(len(distinct), len(distinct) - size, replace=False, shuffle=False)
            return torch.from_numpy(np.delete(distinct, surplus).astype(np.int64))
