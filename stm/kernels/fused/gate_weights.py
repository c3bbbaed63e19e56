"""A gate's stage in the layout that the kernels read: padded to whole tiles, with float16 weights."""

from typing import NamedTuple
from weakref import WeakKeyDictionary

import torch
import torch.nn.functional as F
from torch import Tensor

from stm.kernels.fused.layout import pad_to_tiles
from stm.kernels.fused.wiener import PackedBank
from stm.kernels.gate_stage import Affine, StageOperands


class EmbeddingWeights(NamedTuple):
    """Matrices are (inputs, outputs)."""

    filters: Tensor
    from_responses: Tensor
    from_neighbours: Tensor
    bias: Tensor
    skip_scale: Tensor


class HeadWeights(NamedTuple):
    score: Affine
    variance: Affine
    window: Affine
    patch: Affine  # a weight for each neighbour, then the two signal levels


class PackedStage(NamedTuple):
    embedding: EmbeddingWeights
    convolutions: tuple[Affine, ...]
    heads: HeadWeights
    bank: PackedBank
    colours: Tensor


_cache: WeakKeyDictionary[StageOperands, PackedStage] = WeakKeyDictionary()


def get_packed_stage(stage: StageOperands) -> PackedStage:
    if stage not in _cache:
        _cache[stage] = _pack_stage(stage)
    return _cache[stage]


def _pack_matrix(matrix: Tensor) -> Tensor:
    return pad_to_tiles(matrix.half(), 2)


def _pack_layer(weight: Tensor, bias: Tensor, padding: float = 0.0) -> Affine:
    packed = _pack_matrix(weight)
    return Affine(packed, F.pad(bias.float(), (0, packed.shape[-1] - len(bias)), value=padding))


@torch.no_grad()
def _pack_stage(stage: StageOperands) -> PackedStage:
    from_responses, from_neighbours = stage.embedding.weight.T.tensor_split([len(stage.filters)])
    embedding = EmbeddingWeights(
        *map(_pack_matrix, (stage.filters.T, from_responses, F.pad(from_neighbours, (0, 0, 0, 2)))),
        *(pad_to_tiles(t.float(), 1) for t in (stage.embedding.bias, stage.skip_scale)),
    )
    convolutions = tuple(
        _pack_layer(weight.T.unflatten(0, (9, -1)), bias) for weight, bias in stage.convolutions
    )
    heads = HeadWeights(
        _pack_layer(stage.score_head.weight.T, stage.score_head.bias, padding=-torch.inf),
        _pack_layer(stage.variance_head.weight.T, stage.variance_head.bias),
        _pack_layer(stage.window_head.weight.T, stage.window_head.bias),
        _pack_layer(stage.patch_head.weight.roll(-2, 0).T, stage.patch_head.bias.roll(-2)),
    )
    return PackedStage(
        embedding, convolutions, heads, PackedBank.from_bank(stage.bank), stage.colours.contiguous()
    )
