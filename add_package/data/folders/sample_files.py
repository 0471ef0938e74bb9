"""Guesses which files each sample of a data set reads, from the lists that the data set holds.

An `ImageFolder` has a path for each sample. Others have a list of names, of ids or of dicts, or a
column of a DataFrame. A wrong guess costs only time: the worker misses a file, and gets them all.
"""

import bisect
import os
import sys
from collections import defaultdict
from collections.abc import Iterator, Sequence, Sized
from functools import cached_property
from typing import Any

import numpy
from torch.utils.data import ConcatDataset, Dataset, Subset

# A name that fits more files than this says too little, and a sample with more is no single one.
_MAX_FILES = 32
NO_NUMBER = -1


class SampleTexts:
    """Gives the texts that a data set keeps for each of its samples."""

    def __init__(self, dataset: Any) -> None:
        self._dataset = dataset
        self._columns: dict[int, list[Sequence[Any]]] = {}

    def of(self, index: int) -> list[str]:
        return list(self._texts(self._dataset, index, depth=8))

    def _texts(self, dataset: Any, index: int, depth: int) -> Iterator[str]:
        if not depth:
            return
        if isinstance(dataset, Subset):
            yield from self._texts(dataset.dataset, int(dataset.indices[index]), depth - 1)
        elif isinstance(dataset, ConcatDataset):
            part = bisect.bisect_right(dataset.cumulative_sizes, index)
            before = dataset.cumulative_sizes[part - 1] if part else 0
            yield from self._texts(dataset.datasets[part], index - before, depth - 1)
        else:
            if id(dataset) not in self._columns:
                self._columns[id(dataset)] = list(_columns(dataset))
            for column in self._columns[id(dataset)]:
                if isinstance(column, Dataset):  # A wrapper, as one that adds a transform.
                    yield from self._texts(column, index, depth - 1)
                else:
                    yield from _texts_in(column[index])


def _columns(dataset: Any) -> Iterator[Any]:
    """Yields each of a data set's attributes that has an item for every sample."""
    pandas = sys.modules.get("pandas")
    is_list = isinstance(dataset, list | tuple | numpy.ndarray)
    held = [dataset] if is_list else getattr(dataset, "__dict__", {}).values()
    for value in {id(value): value for value in held}.values():
        is_table = pandas and isinstance(value, pandas.DataFrame | pandas.Series)
        is_array = isinstance(value, numpy.ndarray) and value.ndim and value.dtype.kind in "UO"
        if not (is_table or is_array or isinstance(value, list | tuple | Dataset)):
            continue
        if isinstance(value, Sized) and isinstance(dataset, Sized) and len(value) == len(dataset):
            rows: Any = value.to_numpy() if is_table else value  # type: ignore[attr-defined]
            if isinstance(rows, Dataset) or (len(rows) and any(_texts_in(rows[0]))):
                yield rows


def _texts_in(item: Any, depth: int = 2) -> Iterator[str]:
    if isinstance(item, str | os.PathLike):
        yield str(item)
    elif depth and not (isinstance(item, numpy.ndarray) and item.dtype.kind not in "UO"):
        parts = item.values() if isinstance(item, dict) else getattr(item, "__dict__", {}).values()
        for part in item[:_MAX_FILES] if isinstance(item, list | tuple | numpy.ndarray) else parts:
            if not isinstance(part, int | float):
                yield from _texts_in(part, depth - 1)


def texts_of_all_samples(dataset: Any, depth: int = 8) -> set[str]:
    """Returns the texts of every sample, also of those that a `Subset` leaves out."""
    if isinstance(dataset, Subset | ConcatDataset):
        parts = [dataset.dataset] if isinstance(dataset, Subset) else dataset.datasets
        return set().union(*(texts_of_all_samples(part, depth - 1) for part in parts))
    texts = set[str]()
    for column in _columns(dataset) if depth else ():
        is_wrapped = isinstance(column, Dataset)
        rows = (text for row in column for text in _texts_in(row))
        texts.update(texts_of_all_samples(column, depth - 1) if is_wrapped else rows)
    return texts


class FileIndex:
    """Finds the files that a text may stand for."""

    def __init__(self, numbers: dict[str, int]) -> None:
        """`numbers` has each file's number, by its absolute path in `os.path.normcase`."""
        self._numbers = numbers

    def find(self, text: str) -> list[int]:
        """Takes a text for a path, or else for the end of one, with or without its suffix."""
        text = os.path.normcase(text)
        if (number := self._numbers.get(text)) is not None:
            return [number]
        if (number := self._numbers.get(os.path.normcase(os.path.abspath(text)))) is not None:  # noqa: PTH100
            return [number]
        ending = os.sep + os.path.normpath(text)
        found = [
            number
            for path, number in self._by_stem.get(_stem(text), ())
            if path.endswith(ending) or path.rpartition(".")[0].endswith(ending)
        ]
        return found if len(found) <= _MAX_FILES else []

    @cached_property
    def _by_stem(self) -> dict[str, list[tuple[str, int]]]:
        by_stem = defaultdict(list)
        for path, number in self._numbers.items():
            by_stem[_stem(path)].append((path, number))
        return {stem: found for stem, found in by_stem.items() if len(found) <= _MAX_FILES**2}


def _stem(path: str) -> str:
    return path.rpartition(os.sep)[2].partition(".")[0]


def files_of_samples(dataset: Any, index: FileIndex) -> numpy.ndarray[Any, Any] | None:
    """Returns a row of file numbers for each sample, filled up with `NO_NUMBER`.

    It returns None unless it finds a file for nearly every sample.
    """
    texts, rows, unknown = SampleTexts(dataset), [], 0
    for sample in range(count := len(dataset) if isinstance(dataset, Sized) else 0):
        rows.append(row := [number for text in texts.of(sample) for number in index.find(text)])
        unknown += not row
        if len(row) > _MAX_FILES or unknown > count // 10:
            return None
    width = max(map(len, rows), default=0)
    padded = [row + [NO_NUMBER] * (width - len(row)) for row in rows]
    return numpy.array(padded, numpy.int32) if width else None
