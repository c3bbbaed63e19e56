"""Proximal alternating linearized minimization and its inertial and stochastic variants."""

from stm.optim import prox
from stm.optim.geometry import Geometry
from stm.optim.loop import AlternatingOptimizer
from stm.optim.presets import IPALM, ISPRING, PALM, SPRING

__all__ = ["IPALM", "ISPRING", "PALM", "SPRING", "AlternatingOptimizer", "Geometry", "prox"]
