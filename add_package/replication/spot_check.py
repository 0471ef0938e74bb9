"""Loads a few samples on the master, to find what would make another host's silently differ.

It works on a copy of the data set, and leaves the random generators as they were. A data set that
cannot be copied or loaded here is not checked.
"""

import contextlib
import copy
import os
import random
import time
from collections.abc import Iterator
from pathlib import PurePath
from typing import Any

import numpy
import torch

from add_package import torch_compat
from add_package.data.folders import guard
from add_package.data.folders.sample_files import SampleTexts
from add_package.replication.reachable import is_own_file

# It loads at least and at most so many samples. In between, it stops after this time.
_FEWEST, _MOST, _SECONDS = 3, 32, 0.2
# Steps of this share of the data set fall evenly, wherever they stop.
_GOLDEN_RATIO = 0.618034


class SpotCheck:
    """The samples of one data set."""

    def __init__(self, dataset: Any, tables: dict[int, Any]) -> None:
        """The `tables` are its large arrays by their ids, which the copies share."""
        self._dataset, self._tables = dataset, tables

    def files_read(self) -> list[str]:
        """Returns the user's files that some samples open or list."""
        files = list[str]()
        with contextlib.suppress(Exception):
            dataset, texts = self._copy({}), SampleTexts(self._dataset)
            for index in self._indices():
                with guard.noting_reads() as read:
                    _load(dataset, index)
                files += filter(_is_data, [*read, *texts.of(index)])
        return list(dict.fromkeys(files))

    def depends_on_depth(self, paths: list[str]) -> bool:
        """Says whether samples change when these absolute paths get one more folder.

        They get several on another host, which misleads `path.split("/")[4]`.
        """
        deeper = {id(p): f"{(top := PurePath(p).anchor)}..{top[-1]}{p[len(top) :]}" for p in paths}
        with contextlib.suppress(Exception):
            copies = self._copy({}), self._copy({}), self._copy(deeper)
            for index in self._indices():
                usual, again, other = (_numbers(_load(dataset, index)) for dataset in copies)
                if usual == again != other:
                    return True
        return False

    def _copy(self, replaced: dict[int, Any]) -> Any:
        return copy.deepcopy(self._dataset, self._tables | replaced)

    def _indices(self) -> Iterator[int]:
        count, deadline = len(self._dataset), time.monotonic() + _SECONDS
        for step in range(min(count, _MOST)):
            if step < _FEWEST or time.monotonic() < deadline:
                yield int(step * _GOLDEN_RATIO % 1 * count)


def _load(dataset: Any, index: int) -> Any:
    """Loads a sample with the same random numbers each time."""
    states = random.getstate(), numpy.random.get_state()
    try:
        with torch.random.fork_rng(devices=[]):
            random.seed(index)
            numpy.random.seed(index)
            torch.default_generator.manual_seed(index)
            return dataset[index]
    finally:
        random.setstate(states[0])
        numpy.random.set_state(states[1])


def _numbers(sample: Any) -> list[bytes]:
    leaves = torch_compat.tree_leaves((sample,))
    numeric = (x for x in leaves if isinstance(x, int | float) or hasattr(x, "__array__"))
    return [numpy.asarray(leaf).tobytes() for leaf in numeric]


def _is_data(file: str) -> bool:
    """Leaves out code, and what libraries keep for themselves in hidden and system folders."""
    path = PurePath(os.path.realpath(file))
    is_hidden = any(part.startswith(".") for part in path.parts)
    is_system = path.parts[1:2] in (("proc",), ("sys",), ("etc",), ("usr",))
    is_code = path.suffix in (".py", ".pyc") or not is_own_file(str(path))
    return os.path.isfile(path) and not (is_hidden or is_system or is_code)  # noqa: PTH113
