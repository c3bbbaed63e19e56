"""A dataset of random patches, extracted from images on demand."""

import copy
import itertools
import math
from collections.abc import Callable, Iterable, Iterator
from typing import Self

import torch
from torch import Tensor
from torch.utils.data import Dataset

from stm.data.spool import spool_to_file
from stm.numerics.limits import check_count
from stm.numerics.transfers import copy_to_device, has_free_memory

# Checkpoints of image fits depend on these constants: they determine the patch at each index.
_DITHER_POOL_SIZE = 2**20  # Uniform noise values. Each patch reads a window at a random offset.
_SEED_SHIFT = 40  # Bits reserved for the index, so that different seeds hash disjoint ranges.
_HASH_MULTIPLIER = int(2**62 * (math.sqrt(5) - 1) + 1)  # About 2**63 / golden ratio (Fibonacci hashing).
_HASH_SHIFT = 29  # Mixes the high bits of the product into the low bits.
_HASH_ROUNDS = 3


class Patches(Dataset[Tensor]):
    """A dataset of flattened random patches. Item i is deterministic, so runs can be repeated and resumed.

    The images are stored in a temporary file, so they may exceed memory. An index may be a tensor or a slice.

    Args:
        images: Tensors (C, H, W) or (C, D, H, W), each alone or paired with its quantisation step.
            Uniform noise of that width is added, since constant patches would have infinite density.
        size: The side length of a patch. Smaller images are skipped.
        min_size: If given, `size` is reduced to fit the smallest image whose sides are at least `min_size`.
        count: The length of the dataset; by default the number of distinct patches.
        augment: Flip and rotate the patches.
        seed: Seeds the positions, orientations and noise.
        feature_indices: The entries of the flattened patch to extract; by default all.
        transform: Applied to each batch of rows.

    >>> Patches([torch.rand(3, 20, 30)], size=4)[:5].shape
    torch.Size([5, 48])
    """

    def __init__(
        self,
        images: Iterable[Tensor | tuple[Tensor, float]],
        size: int,
        count: int | None = None,
        *,
        min_size: int | None = None,
        augment: bool = True,
        seed: int = 0,
        feature_indices: Tensor | None = None,
        transform: Callable[[Tensor], Tensor] | None = None,
    ) -> None:
        self.size, self.seed, self.transform = check_count("size", min_size or size), seed, transform
        shapes: list[torch.Size] = []
        quantisation_steps: list[float] = []
        self.pixels = spool_to_file(self._filter_images(images, shapes, quantisation_steps), torch.float32)
        if not shapes:
            raise ValueError(f"no training image is at least {self.size} pixels on every side")
        self.device = torch.device("cpu")
        image_shapes = torch.tensor(shapes, device="cpu")
        self.size = size = min(size, int(image_shapes[:, 1:].min()))
        self.quantisation_steps = torch.tensor(quantisation_steps, device="cpu")
        self.strides = image_shapes.prod(1, keepdim=True) // image_shapes.cumprod(1)
        self.image_offsets = image_shapes.prod(1).cumsum(0) - image_shapes.prod(1)
        # Valid patch positions along each spatial axis, shape (image count, ndim).
        self.position_counts = image_shapes[:, 1:] - size + 1
        self.position_strides = self.position_counts.cumprod(1) // self.position_counts
        self.position_ends = self.position_counts.prod(1).cumsum(0)

        ndim = self.position_counts.shape[1]
        permutations = list(itertools.permutations(range(ndim)))[: None if augment else 1]
        signs = list(itertools.product((1, -1), repeat=ndim))[: None if augment else 1]
        self.orientations = torch.tensor(list(itertools.product(permutations, signs)), device="cpu")
        coordinates = torch.cartesian_prod(
            *(torch.arange(n, device="cpu") for n in (shapes[0][0], *[size] * ndim))
        )
        # Channel and spatial coordinates of each feature within a patch, shape (1 + ndim, feature count).
        self.stencil = (coordinates if feature_indices is None else coordinates[feature_indices.cpu()]).T
        generator = torch.Generator().manual_seed(seed)
        self.dither = (
            torch.rand(_DITHER_POOL_SIZE + self.stencil.shape[1], generator=generator, device="cpu") - 0.5
        )
        self.distinct_count = int(self.position_ends[-1]) * len(self.orientations)
        self.count = self.distinct_count if count is None else check_count("count", count)

    def _filter_images(
        self,
        images: Iterable[Tensor | tuple[Tensor, float]],
        shapes: list[torch.Size],
        quantisation_steps: list[float],
    ) -> Iterator[Tensor]:
        for item in images:
            image, quantisation_step = item if isinstance(item, tuple) else (item, 0.0)
            if image.ndim not in (3, 4) or (
                shapes and (image.ndim, len(image)) != (len(shapes[0]), shapes[0][0])
            ):
                raise ValueError(
                    f"images must be all (C, H, W) or all (C, D, H, W), got {tuple(image.shape)}"
                )
            if not image.isfinite().all():
                raise ValueError("a training image contains NaN or infinite pixels")
            if min(image.shape[1:]) >= self.size:
                shapes.append(image.shape)
                quantisation_steps.append(quantisation_step)
                yield image

    def to(self, device: torch.device | str) -> Self:
        """Return a copy that yields patches on `device`. The images move there too if they fit in memory."""
        moved = copy.copy(self)
        moved.device = torch.device(device)
        if moved.device.type == "cpu" or has_free_memory(moved.device, self.pixels.nbytes):
            vars(moved).update(
                {name: t.to(device) for name, t in vars(self).items() if isinstance(t, Tensor)}
            )
        return moved

    def __len__(self) -> int:
        return self.count

    def __getitem__(self, index: int | slice | Tensor) -> Tensor:
        if isinstance(index, slice):
            return self[torch.arange(*index.indices(self.count), device=self.pixels.device)]
        if not isinstance(index, Tensor) or index.ndim == 0:
            return self[torch.tensor([range(self.count)[index]], device="cpu")][0]
        hashes = _hash_indices(copy_to_device(index, self.pixels.device) + (self.seed << _SEED_SHIFT))
        patch_index = hashes % self.distinct_count
        position, orientation = patch_index // len(self.orientations), patch_index % len(self.orientations)
        image_index = torch.searchsorted(self.position_ends, position, right=True)
        strides = self.strides[image_index]
        corner = position[:, None] // self.position_strides[image_index] % self.position_counts[image_index]

        permutation, signs = self.orientations[orientation].unbind(1)
        patch_strides = strides[:, 1:].gather(1, permutation) * signs
        first_offsets = (
            self.image_offsets[image_index]
            + (corner * strides[:, 1:]).sum(1)
            - (self.size - 1) * patch_strides.clamp(max=0).sum(1)
        )
        rows = _gather_pixels(
            self.pixels, first_offsets, torch.cat([strides[:, :1], patch_strides], 1), self.stencil
        )
        dither = self.dither.unfold(0, rows.shape[1], 1).index_select(
            0, _hash_indices(hashes) % _DITHER_POOL_SIZE
        )
        rows = copy_to_device(rows.addcmul_(dither, self.quantisation_steps[image_index, None]), self.device)
        return rows if self.transform is None else self.transform(rows)


def _gather_pixels(pixels: Tensor, first_offsets: Tensor, patch_strides: Tensor, stencil: Tensor) -> Tensor:
    """Return pixels[first_offsets + patch_strides @ stencil].

    Integer matmul is missing on GPUs and slow on CPUs, so neither branch uses it.
    """
    if pixels.is_cpu:
        return pixels.take(
            torch.addmm(first_offsets[:, None].double(), patch_strides.double(), stencil.double()).long()
        )
    offsets = first_offsets[:, None]
    for stride, coordinates in zip(patch_strides.T, stencil, strict=True):
        offsets = offsets.addcmul(stride[:, None], coordinates)
    return pixels[offsets]


def _hash_indices(index: Tensor) -> Tensor:
    """Return a non-negative hash of each int64 in `index`. The multiplication overflows by design."""
    for _ in range(_HASH_ROUNDS):
        index = (index + 1) * _HASH_MULTIPLIER
        index = (index ^ (index >> _HASH_SHIFT)) & (2**63 - 1)
    return index
