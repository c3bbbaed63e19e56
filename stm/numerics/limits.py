"""Size limits, which are checked before any allocation."""

import math
import operator
from typing import SupportsIndex

MAX_DIM = 4096
MAX_COMPONENTS = 65536
MAX_SCATTER_ENTRIES = 2**28 + 2**22  # Free parameters; full matrices reach it at about K·d² = 2²⁹.
MAX_SCALE = 16  # Super-resolution factor.


def check_count(name: str, value: SupportsIndex, limit: int | None = None) -> int:
    """Return `value` as an int, or raise an error naming `name` unless it is an integer in [1, `limit`]."""
    if isinstance(value, bool) or not hasattr(value, "__index__"):
        raise TypeError(f"{name} must be an integer, got {value!r}")
    count = operator.index(value)
    if count < 1:
        raise ValueError(f"{name} must be at least 1, got {count}")
    if limit is not None and count > limit:
        raise ValueError(f"{name} is {count:,}, above the limit of {limit:,}")
    return count


def check_data_range(data_range: float | None) -> None:
    if data_range is not None and not 0 < data_range < math.inf:
        raise ValueError(f"data_range must be positive and finite, got {data_range}")
