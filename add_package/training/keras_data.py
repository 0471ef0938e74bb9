"""Turns what `Model.fit` takes as data into a DataLoader for each epoch."""

import math
import sys
from collections.abc import Iterator
from itertools import islice
from typing import Any

import numpy
import torch
from torch.utils.data import DataLoader, Dataset

from add_package import torch_compat
from add_package.errors import BadOption
from add_package.replication.local_loading import length_of, loader_over, why_not_by_index


class _Rows(Dataset[Any]):
    """Arrays of one length, nested in any way. It gives a whole batch at once."""

    def __init__(self, arrays: tuple[Any, ...]) -> None:
        self.arrays, (self._length, *others) = arrays, {len(a) for a in _leaves(arrays)}
        if others:
            raise BadOption(
                f"x, y and sample_weight have {', '.join(map(str, [self._length, *others]))} "
                "samples. Give each the same number."
            )

    def __len__(self) -> int:
        return self._length

    def __getitems__(self, indices: list[int]) -> Any:
        return _mapped(lambda array: array[indices], self.arrays)


def _leaves(arrays: tuple[Any, ...]) -> list[Any]:
    return [leaf for leaf in torch_compat.tree_leaves(arrays) if leaf is not None]


def _mapped(function: Any, arrays: tuple[Any, ...]) -> Any:
    return torch_compat.tree_map(lambda a: None if a is None else function(a), arrays, None)


def _unchanged(batch: Any) -> Any:
    return batch


def is_arrays(value: Any) -> bool:
    """Says whether a value holds nothing but arrays, tensors and DataFrames."""
    leaves = _leaves((value,))
    return bool(leaves) and all(hasattr(x, "__array__") and getattr(x, "ndim", 0) for x in leaves)


def why_not_spread(x: Any, y: Any, steps_per_epoch: int | None) -> str | None:
    """Says why this data must go to Keras's own `fit`, if it must."""
    if isinstance(x, sys.modules["keras"].utils.PyDataset):
        is_endless = x.num_batches is None
        return "a PyDataset without num_batches cannot be shared out" if is_endless else None
    if isinstance(x, DataLoader):
        is_cut = steps_per_epoch not in (None, length_of(x))
        return "steps_per_epoch cuts a DataLoader short" if is_cut else why_not_by_index(x)
    if is_arrays(x):
        return None if y is None or is_arrays(y) else f"y is a {type(y).__name__}, and not an array"
    return (
        f"x is a {type(x).__name__}, and only arrays, a PyDataset or a DataLoader can be shared out"
    )


def split_off(arrays: tuple[Any, ...], share: float) -> tuple[Any, Any]:
    """Returns the arrays without their last `share`, and that part, as Keras cuts them."""
    count = len(_Rows(arrays))
    if not 0 < (cut := math.floor(count * (1 - share))) < count:
        raise BadOption(f"validation_split={share} leaves none of the {count} samples on one side.")
    return _mapped(lambda a: a[:cut], arrays), _mapped(lambda a: a[cut:], arrays)


def as_arrays(arrays: tuple[Any, ...]) -> Any:
    """Returns NumPy's arrays in place of whatever else can become one, and keeps tensors."""
    return _mapped(lambda a: a.detach() if torch.is_tensor(a) else numpy.asarray(a), arrays)


class KerasData:
    """The training data of one `fit`."""

    def __init__(self, data: Any, batch_size: int | None, shuffle: Any, steps: int | None) -> None:
        """`data` is a `PyDataset`, a DataLoader, or the tuple of x, y and sample_weight."""
        self._source, self._steps = data, steps
        if isinstance(data, DataLoader):
            self._loader = data
        elif isinstance(data, tuple):
            rows = _Rows(
                data if data[2] is not None else data[:2] if data[1] is not None else data[:1]
            )
            batch_size = batch_size or (math.ceil(len(rows) / steps) if steps else 32)
            self._loader = DataLoader(rows, batch_size, bool(shuffle), collate_fn=_unchanged)
        else:
            workers = data.workers if data.workers > 1 or data.use_multiprocessing else 0
            sampler = _BatchNumbers(data, bool(shuffle))
            self._loader = DataLoader(
                data, None, sampler=sampler, collate_fn=_unchanged, num_workers=workers
            )
        self.steps = steps or length_of(self._loader)
        self._endless = self._repeated()

    def first_batch(self) -> Any:
        """Returns a batch to build the model with."""
        if isinstance(self._source, DataLoader):
            return next(iter(self._loader))
        dataset: Any = self._loader.dataset
        return dataset.__getitems__([0, -1]) if isinstance(dataset, _Rows) else dataset[0]

    def begin_epoch(self) -> DataLoader[Any]:
        """Returns the next epoch's loader. A shortened one goes on where the last ended."""
        loader = self._loader
        getattr(self._source, "on_epoch_begin", lambda: None)()
        if self._steps in (None, length_of(loader)):
            return loader
        return loader_over(
            loader.dataset,
            list(islice(self._endless, self._steps)),
            is_batched=loader.batch_sampler is not None,
            collate_fn=_unchanged,
            num_workers=loader.num_workers,
        )

    def end_epoch(self) -> None:
        getattr(self._source, "on_epoch_end", lambda: None)()

    def _repeated(self) -> Iterator[Any]:
        while True:
            yield from self._loader.batch_sampler or self._loader.sampler


class _BatchNumbers:
    """The order of a `PyDataset`'s batches."""

    def __init__(self, dataset: Any, is_shuffled: bool) -> None:
        self._dataset, self._order = dataset, torch.randperm if is_shuffled else torch.arange

    def __len__(self) -> int:
        return self._dataset.num_batches

    def __iter__(self) -> Iterator[int]:
        return iter(self._order(len(self), device="cpu").tolist())
