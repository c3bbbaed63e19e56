"""Training data: rows from any source, and patches sampled from images."""

from stm.data.patches import Patches

__all__ = ["Patches"]
