"""A worker's copy of a data set and its loader. It can be read while its tables are still arriving.

All of it runs in the fetching thread, so a job's batches load while the job before computes.
"""

import contextlib
import os
import tempfile
import zlib
from collections.abc import Iterable, Iterator
from functools import partial
from pathlib import Path
from typing import Any

import torch

from add_package.data.folders.paths import PathMap
from add_package.data.loaders import InProcessLoader, ProcessLoader, Waiting
from add_package.data.source import Available, Source
from add_package.data.tables import Layout, Tables
from add_package.replication.messages import CopySetup, DatasetDescription
from add_package.replication.read_ahead import JobData, ReadAhead
from add_package.storage.disk_cache import DiskCache
from add_package.tasks.importer import Importer


class DataFeed:
    """Receives a data set's blocks, and loads batches in this process or in loader processes."""

    def __init__(self, disk_cache: DiskCache, folder: Path, waiting: Waiting) -> None:
        """`folder` and `waiting` are those of a `ProcessLoader`."""
        self._disk_cache, self._parent, self._waiting = disk_cache, folder, waiting
        self._data: DatasetDescription | None = None
        self._tables: Tables | None = None
        self._pickled = self._modules = b""
        self._shared: object = None
        self._in_process = InProcessLoader()
        self._processes: ProcessLoader | None = None
        self.read_ahead = ReadAhead()

    def begin_epoch(
        self, setup: CopySetup, pickled: bytes, modules: bytes, paths: PathMap | None
    ) -> None:
        """Gives the loader the epoch's data set, and makes room for it in the disk cache.

        `pickled` is the assembled `setup.data`, and `modules` are the user's own.
        """
        data = setup.data or self._data
        assert data
        layout = Layout(data.tables, data.block_count)
        is_same = data is self._data and (modules, setup.shared) == (self._modules, self._shared)
        if not (is_same and data.options.persistent_workers):
            self._shared = setup.shared
            self._pickled, self._modules = pickled if setup.data else self._pickled, modules
            self._restart(setup, data, layout, paths)
        self.read_ahead.begin_epoch(is_in_process=not data.options.num_workers)
        names = {_file_name(data, number) for number in range(data.block_count)}
        self._disk_cache.tidy([*setup.function, *setup.tensors, *data.pieces], names, layout.nbytes)

    def _restart(
        self, setup: CopySetup, data: DatasetDescription, layout: Layout, paths: PathMap | None
    ) -> None:
        earlier, self._data = self._data, data
        if earlier and earlier.options.num_workers != data.options.num_workers:
            self.close()
        if data.options.num_workers and not self._processes:
            self._parent.mkdir(0o700, parents=True, exist_ok=True)
            folder = Path(tempfile.mkdtemp(dir=self._parent))
            self._processes = ProcessLoader(folder, self._waiting)

        if not (self._tables and earlier and self._can_reuse(self._tables, earlier, data)):
            self._tables = None  # Its memory is free for the new ones.
            self._tables = Tables(layout, self._parent if self._processes else None)
        source = Source(self._pickled, layout, data.options, setup.seed, paths)
        if self._processes:
            self._tables = self._tables.shared(self._parent)
            context = partial(_as_on_master, self._modules, setup.precision[0], setup.environment)
            self._processes.begin(source, self._tables, context, data.patience)
        else:
            self._in_process.begin(source, self._tables)

    def _can_reuse(
        self, tables: Tables, earlier: DatasetDescription, data: DatasetDescription
    ) -> bool:
        """Returns whether the last epoch's tables are still right.

        The rest of a data set starts each epoch afresh, so what it did to its tables must go too.
        Loader processes write only to copies of their own. To look means reading every byte.
        """
        were_lent = not earlier.options.num_workers and self._in_process.has_lent_tables
        return earlier.digest == data.digest and not (were_lent and tables.were_changed())

    def load(self, batches: Iterable[Any], has_all_files: bool, may_skip: bool = False) -> JobData:
        """Starts loading the batches with these indices."""
        assert self._data and self._tables
        available = Available(self._tables.arrived, has_all_files, may_skip)
        loader, listed = self._processes or self._in_process, list(batches)
        self.read_ahead.expect(data := JobData(loader.request(listed, available), len(listed)))
        return data

    def take_incidents(self) -> list[str]:
        """Returns, once, what became of the loader processes that had to be replaced."""
        return self._processes.take_incidents() if self._processes else []

    def close_files(self) -> None:
        """Closes what the data set has opened in the worker's own process."""
        self._in_process.close_files()

    def close(self) -> None:
        """Closes the data set's files, and ends the loader processes."""
        self.close_files()
        if processes := self._processes:
            self._processes = None
            processes.close()

    def fill(self, blocks: dict[int, bytes]) -> tuple[int, int]:
        """Fills the tables from `blocks` and the disk cache.

        Returns which blocks the tables have, and which of them it has seen in that cache.
        """
        data, tables = self._data, self._tables
        assert data and tables
        if tables.is_complete:
            return tables.arrived, 0
        for number, block in blocks.items():
            self._disk_cache.put(_file_name(data, number), block)
            tables.fill(number, zlib.decompress(block))
        names, cached = self._disk_cache.names(), 0
        for number in range(tables.layout.blocks):
            if (name := _file_name(data, number)) in names:
                is_missing = not tables.arrived >> number & 1
                if is_missing and (found := self._disk_cache.get(name, zlib.decompress)):
                    tables.fill(number, found)
                cached |= tables.arrived & 1 << number
        return tables.arrived, cached


def _file_name(data: DatasetDescription, block: int) -> str:
    """Returns a block's name in the disk cache. It is part of the format `data-1`."""
    return f"{data.digest.hex()}-{block}"


@contextlib.contextmanager
def _as_on_master(bundle: bytes, dtype: str, environment: dict[str, str]) -> Iterator[None]:
    """Gives a loader process the master's modules, default dtype and working folder."""
    modules = Importer(memoryview(bundle))
    os.environ.update(environment)
    os.chdir(modules.folder if Path(modules.folder).is_dir() else os.sep)
    torch.set_default_dtype(getattr(torch, dtype))
    modules.enter()
    try:
        yield
    finally:
        modules.leave()
