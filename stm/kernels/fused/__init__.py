"""The hot operations as Triton kernels, for float32. Importing this package imports Triton.

No kernel uses an atomic, so results are deterministic, and nothing here synchronises with the host.
"""

from stm.kernels.fused.filtering import filter_patches
from stm.kernels.fused.moments import compute_statistics
from stm.kernels.fused.scoring import compute_log_joint, compute_log_prob, predict_labels, score_patches

__all__ = [
    "filter_patches",
    "compute_log_joint",
    "compute_log_prob",
    "predict_labels",
    "score_patches",
    "compute_statistics",
]
