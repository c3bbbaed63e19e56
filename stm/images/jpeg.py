"""Simulation of JPEG compression."""

import io

import numpy as np
import torch
from torch import Tensor


def apply_jpeg_compression(pixels: Tensor, quality: int, subsampling: str = "4:2:0") -> Tensor:
    """Encode and decode grey or RGB `pixels` (1, C, H, W) in [0, 1] as JPEG."""
    from PIL import Image

    if pixels.ndim != 4 or pixels.shape[1] not in (1, 3):
        raise ValueError(f"JPEG needs pixels of shape (1, 1 or 3, H, W), got {tuple(pixels.shape)}")
    samples, file = (255 * pixels[0].clamp(0, 1)).round().byte().permute(1, 2, 0).squeeze(2), io.BytesIO()
    Image.fromarray(samples.cpu().numpy()).save(file, "JPEG", quality=quality, subsampling=subsampling)
    decoded = torch.from_numpy(np.atleast_3d(np.array(Image.open(file))))
    return decoded.permute(2, 0, 1)[None].to(pixels) / 255
