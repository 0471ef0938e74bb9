"""A loader's copy of a data set gives the batches that PyTorch's own loader does."""

import numpy as np
import pytest
import torch
from torch.utils.data import DataLoader, Subset, TensorDataset

from add_package.data.source import Available, DatasetCopy, LoaderOptions, Source, parts_of
from add_package.data.tables import Layout
from add_package.wire import pickling

IMAGES = torch.arange(9 * 24.0).view(9, 2, 3, 4).contiguous(memory_format=torch.channels_last)
PAIRS = TensorDataset(IMAGES, torch.arange(9))


class Doubled(TensorDataset):
    def __getitem__(self, index):
        return tuple(2 * item for item in super().__getitem__(index))


@pytest.mark.parametrize(
    "dataset",
    [
        PAIRS,
        Subset(Subset(PAIRS, [8, 6, 4, 2, 0, 1]), [5, 0, 3, 3, 1]),
        Subset(PAIRS, np.arange(9)[::-1]),
        Subset(Doubled(*PAIRS.tensors), [4, 3, 2, 1, 0]),
    ],
    ids=["tensors", "subsets", "an array of indices", "a subclass"],
)
def test_a_batch_of_tensors_equals_pytorchs(dataset):
    loader = DataLoader(dataset, batch_sampler=[[3, 0, 3, -1], [2]])
    pickled = b"".join(pickling.dumps(parts_of(loader)).buffers)
    source = Source(pickled, Layout([], 0), LoaderOptions.of(loader), seed=0)
    copy = DatasetCopy(source, lambda is_complete: np.empty(0, np.uint8))
    for indices, expected in zip(loader.batch_sampler, loader, strict=True):
        batch = copy.load(indices, Available(blocks=0))
        assert type(batch) is type(expected)
        torch.testing.assert_close(batch, expected, rtol=0, atol=0)
