"""Linear degradations y = Ax of images (B, C, H, W) and volumes (B, C, D, H, W)."""

from stm.operators.base import Identity, Mask, Operator, as_operator
from stm.operators.blur import Blur, gaussian_kernel
from stm.operators.downsample import Downsample
from stm.operators.kernel_geometry import resample_kernel
from stm.operators.named_kernels import build_disc_kernel, build_motion_kernel

__all__ = [
    "Blur",
    "Downsample",
    "Identity",
    "Mask",
    "Operator",
    "as_operator",
    "build_disc_kernel",
    "build_motion_kernel",
    "gaussian_kernel",
    "resample_kernel",
]
