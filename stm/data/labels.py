"""The class labels of training rows, which restrict the components that may be responsible for a row."""

from collections.abc import Iterator, Sequence
from typing import Any

import torch
from torch import Tensor

from stm.data import tables
from stm.data.samples import Samples

UNLABELLED = -1


class Labels:
    """One label for each row of `samples`, in this process's shard.

    Attributes:
        components_by_class: The component indices of each class.
        has_unlabelled_rows: Whether any process has one.
    """

    def __init__(self, labels: Any, component_classes: Sequence[int], samples: Samples) -> None:
        class_count = max(component_classes) + 1
        self.components_by_class = [
            [index for index, other in enumerate(component_classes) if other == label]
            for label in range(class_count)
        ]
        column = _validate_labels(labels, len(samples.rows), class_count)[:, None]
        self._column = Samples(column, None, 1, torch.float32, samples.process_group)
        self._column.block_size = samples.block_size
        self.has_unlabelled_rows = any(
            samples.process_group.all_gather(bool((column == UNLABELLED).any()))[0]
        )

    def iterate_blocks(self, indices: Tensor | None = None) -> Iterator[Tensor]:
        """Yield the labels of the blocks of `Samples.iterate_blocks`."""
        return (block[:, 0].long() for block, _ in self._column.iterate_blocks(indices))

    def compute_checksum(self) -> int:
        return self._column.compute_checksum()


def _validate_labels(labels: Any, row_count: int, class_count: int) -> Tensor:
    expected = f"labels must be integers from 0 to {class_count - 1}, or {UNLABELLED} for an unlabelled row"
    try:
        values = (
            labels.detach().cpu().float()
            if isinstance(labels, Tensor)
            else torch.tensor(tables.as_array(labels).astype("float32"), device="cpu")
        )
    except TypeError as error:
        raise TypeError(f"{expected}: encode them, or use stm.sklearn.MixtureClassifier") from error
    if values.shape != (row_count,):
        raise ValueError(f"expected one label for each of {row_count} rows, got shape {tuple(values.shape)}")
    is_valid = (values == values.round()) & (values >= UNLABELLED) & (values < class_count)
    if not is_valid.all():
        raise ValueError(f"{expected}, got {float(values[~is_valid][0]):g}")
    return values
