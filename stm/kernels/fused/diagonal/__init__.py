"""The mixture operations for diagonal and spherical scatter. `operands.py` describes their precisions."""

from stm.kernels.fused.diagonal.e_step import (
    compute_log_joint,
    compute_log_prob,
    compute_statistics,
    predict_labels,
)

__all__ = ["compute_log_joint", "compute_log_prob", "predict_labels", "compute_statistics"]
