"""JPEG coding of a batch as block-DCT quantisation, with a quality and a chroma subsampling per image."""

import io
from functools import cache, lru_cache

import torch
from torch import Tensor
from torch.nn.functional import interpolate

from stm.numerics.patch_grids import build_dct_basis
from stm.numerics.transfers import cast_like, get_cached_constant

_BLOCK_SIZE = 8
_LUMA_WEIGHTS = 0.299, 0.587, 0.114  # BT.601


def simulate_jpeg(x: Tensor, quality: Tensor, halves_width: Tensor, halves_height: Tensor) -> Tensor:
    """Return grey or RGB images x (B, C, H, W) in [0, 1] after libjpeg's encoding and decoding.

    The other arguments are (B, 1, 1, 1): the quality from 1 to 100, and the axes that chroma is halved along.
    """
    samples = (255 * x.clamp(0, 1)).round()
    # libjpeg's scaling of the base tables, in percent.
    scale = torch.where(quality < 50, (5000 / quality).floor(), 200 - 2 * quality)
    steps = ((get_cached_constant(_read_base_tables, like=x) * scale + 50) / 100).floor().clamp(1, 255)
    vertical, horizontal = (cast_like(_build_axis_transforms(length), x) for length in x.shape[2:])
    if x.shape[1] == 1:
        return (_quantise_planes(samples - 128, steps[:, :1], vertical[0], horizontal[0]) + 128) / 255
    to_ycbcr, to_rgb = get_cached_constant(_build_colour_matrices, like=x)
    luma, chroma = torch.einsum("oc,bchw->bohw", to_ycbcr, samples - 128).round().tensor_split([1], 1)
    luma = _quantise_planes(luma, steps[:, :1], vertical[0], horizontal[0])
    vertical, horizontal = (
        transforms[1, :, None, None].where(is_halved, transforms[0, :, None, None])
        for transforms, is_halved in ((vertical, halves_height), (horizontal, halves_width))
    )
    planes = torch.cat([luma, _quantise_planes(chroma, steps[:, 1:], vertical, horizontal)], 1)
    return (torch.einsum("co,bohw->bchw", to_rgb, planes) + 128).round().clamp(0, 255) / 255


def _quantise_planes(planes: Tensor, steps: Tensor, vertical: Tensor, horizontal: Tensor) -> Tensor:
    """Quantise the block DCT of level-shifted `planes`, given each axis's analysis and synthesis matrix."""
    coefficients = vertical[0] @ planes @ horizontal[0].mT
    steps = steps.repeat(1, 1, *(length // _BLOCK_SIZE for length in coefficients.shape[2:]))
    return (
        (vertical[1].mT @ ((coefficients / steps).round() * steps) @ horizontal[1]).round().clamp(-128, 127)
    )


@lru_cache(maxsize=4)
@torch.inference_mode(False)
def _build_axis_transforms(length: int) -> Tensor:
    """Return matrices (full or half resolution, analysis or synthesis, coefficients, length) on the CPU."""
    padded_length = -(-length // (2 * _BLOCK_SIZE)) * 2 * _BLOCK_SIZE
    identity = torch.eye(padded_length, dtype=torch.float64, device="cpu")
    blocks = torch.block_diag(*[build_dct_basis(_BLOCK_SIZE)] * (padded_length // _BLOCK_SIZE))
    padding = identity[torch.arange(padded_length, device="cpu").clamp(max=length - 1), :length]
    halved_blocks = blocks[:, : padded_length // 2]
    decimation = padding.view(-1, 2, length).mean(1)
    enlargement = interpolate(halved_blocks[None], scale_factor=2, mode="linear")[0]
    matrices = blocks @ padding, blocks[:, :length], halved_blocks @ decimation, enlargement[:, :length]
    return torch.stack(matrices).unflatten(0, (2, 2)).float()


def _build_colour_matrices() -> Tensor:
    """Return the RGB-to-YCbCr matrix and its inverse, (2, 3, 3)."""
    luma = torch.tensor(_LUMA_WEIGHTS, dtype=torch.float64, device="cpu")
    differences = (torch.eye(3, dtype=luma.dtype, device="cpu") - luma) / (2 * (1 - luma[:, None]))
    matrix = torch.stack([luma, differences[2], differences[0]])
    return torch.stack([matrix, matrix.inverse()])


@cache
def _read_base_tables() -> Tensor:
    """Return the luma and chroma quantisation steps (2, 8, 8) at quality 50, which other qualities scale."""
    from PIL import Image, JpegImagePlugin

    file = io.BytesIO()
    Image.new("RGB", (_BLOCK_SIZE, _BLOCK_SIZE)).save(file, "JPEG", quality=50)
    file.seek(0)
    tables = JpegImagePlugin.JpegImageFile(file).quantization
    return torch.tensor([tables[0], tables[1]], device="cpu").view(2, _BLOCK_SIZE, _BLOCK_SIZE)
