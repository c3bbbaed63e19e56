"""The forms of loaders, datasets and batches from which rows are read."""

import pytest
import torch
from torch.utils.data import DataLoader, IterableDataset, StackDataset

from stm.data.samples import Samples
from stm.numerics.collectives import ProcessGroup

ROWS, LABELS = torch.arange(21.0).view(7, 3), torch.arange(7)


class Stream(IterableDataset):
    def __init__(self, items):
        self.items = items

    def __iter__(self):
        return iter(self.items)


def read_rows(source):
    return Samples(source, None, 3, torch.float32, ProcessGroup(torch.device("cpu"))).rows


@pytest.mark.parametrize(
    "source",
    [
        Stream(ROWS),
        Stream(ROWS.split([1, 4, 2])),
        Stream([chunk.numpy() for chunk in ROWS.split(4)]),
        Stream([{"label": 0, "x": row} for row in ROWS]),
        Stream(list(zip(ROWS.split(4), LABELS.split(4), strict=True))),
        StackDataset(label=LABELS, x=ROWS),
        DataLoader(StackDataset(score=LABELS.float(), mask=ROWS > 0, x=ROWS), 3),
    ],
)
def test_rows_are_read_in_order(source):
    assert torch.equal(read_rows(source), ROWS)


def test_ambiguous_dict_batch_raises_with_its_keys():
    with pytest.raises(ValueError, match=r"'x': \(7, 3\), 'y': \(7, 3\)"):
        read_rows(StackDataset(x=ROWS, y=ROWS))
