"""The interface through which the Fisher metric and the factorisation cache use a model."""

from collections.abc import Collection, Iterator
from typing import Protocol, Self

import torch
from torch import Tensor, nn

from stm.mixtures.mixture import Mixture
from stm.mixtures.scatter import Scatter
from stm.numerics.families import RawParameters


class MixtureModule(Protocol):
    """A module whose raw parameters build a `Mixture`. `MixtureModel` implements and documents it."""

    dim: int
    rank: int | None
    batch_shape: tuple[int, ...]
    structure_type: type[Scatter]
    parts: dict[str, list[str]]
    logits: Tensor
    floor: Tensor
    shrinkage: Tensor
    fitted: Tensor
    scored_row_count: int

    @property
    def device(self) -> torch.device: ...
    @property
    def weights(self) -> Tensor: ...
    def parameters(self) -> Iterator[nn.Parameter]: ...
    def named_parameters(self) -> Iterator[tuple[str, nn.Parameter]]: ...
    def buffers(self) -> Iterator[Tensor]: ...
    def raw(self, part: str) -> RawParameters: ...
    def mixture(self, given: RawParameters | None = None) -> Mixture: ...
    def assign(self, mixture: Mixture, keep: Collection[str] = ()) -> Self: ...
    def fixed_parts(self) -> set[str]: ...


def get_trainable_parameters(model: MixtureModule) -> RawParameters:
    """Return the parameters that require gradients, by name, in the order of `model.parameters()`."""
    return {name: parameter for name, parameter in model.named_parameters() if parameter.requires_grad}
