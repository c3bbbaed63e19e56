"""Noise models, their estimation from a single image, and variance stabilisation."""

from stm.restoration.noise.estimation import noise_level
from stm.restoration.noise.level import estimate_sigma
from stm.restoration.noise.model import Noise

__all__ = ["Noise", "estimate_sigma", "noise_level"]
