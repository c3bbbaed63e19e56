"""Models of images: the patch prior, the joint model, their tunings, and the classic baselines."""

# Registers the classic models' algorithms before any module can construct one of those models.
from stm.priors import classic_algorithms  # noqa: F401
