"""A copy's data set and its loader. It can be read while its tables are still arriving.

All of it runs in the fetching thread, so a round's batches load while the round before trains.
"""

import contextlib
import os
import tempfile
import zlib
from collections.abc import Iterator
from functools import partial
from pathlib import Path
from typing import NamedTuple

import torch

from add_package.data.loaders import Batches, InProcessLoader, ProcessLoader, Waiting
from add_package.data.source import Source
from add_package.data.tables import Layout, Tables
from add_package.storage.disk_cache import DiskCache
from add_package.tasks.importer import Importer
from add_package.training.messages import Data, Opening, Order, unpack_indices


class Supply(NamedTuple):
    """The batches of one round."""

    batches: Batches
    pin_memory: bool
    # One bit per block: those that have arrived, and those in the host's stock.
    blocks: int
    stocked_blocks: int


class Samples:
    def __init__(self, disk_cache: DiskCache, folder: Path, waiting: Waiting) -> None:
        """`folder` and `waiting` are those of a `ProcessLoader`."""
        self._disk_cache, self._parent, self._waiting = disk_cache, folder, waiting
        self._data: Data | None = None
        self._tables: Tables | None = None
        self._pickled = self._modules = b""
        self._in_process = InProcessLoader()
        self._processes: ProcessLoader | None = None

    def open(self, opening: Opening, pickled: bytes, modules: bytes) -> None:
        """Begins an epoch. `pickled` is that of `opening.data`, and `modules` the user's own."""
        earlier, data = self._data, opening.data or self._data
        assert data
        if data is earlier and data.options.persistent_workers and modules == self._modules:
            return
        self._data, self._modules = data, modules
        self._pickled = pickled if opening.data else self._pickled
        if earlier and earlier.options.num_workers != data.options.num_workers:
            self.close()
        if data.options.num_workers and not self._processes:
            self._parent.mkdir(0o700, parents=True, exist_ok=True)
            folder = Path(tempfile.mkdtemp(dir=self._parent))
            self._processes = ProcessLoader(folder, self._waiting)

        layout = Layout(data.tables, data.blocks)
        if not (self._tables and earlier and _can_stay(self._tables, earlier, data)):
            self._tables = None  # Its memory is free for the new ones.
            self._tables = Tables(layout, self._parent if self._processes else None)
        source = Source(self._pickled, layout, data.options, opening.seed)
        if self._processes:
            self._tables = self._tables.shared(self._parent)
            setup = partial(_as_on_master, modules, opening.precision[0], opening.environment)
            self._processes.begin(source, self._tables, setup, data.patience)
        else:
            self._in_process.begin(source, self._tables)

    def supply(self, order: Order) -> Supply:
        assert self._data and self._tables
        stocked = self._receive(order.blocks)
        loader = self._processes or self._in_process
        batches = loader.request(unpack_indices(indices) for indices, _ in order.batches)
        return Supply(batches, self._data.options.pin_memory, self._tables.arrived, stocked)

    def tidy_disk_cache(self, opening: Opening) -> None:
        assert self._data and self._tables
        names = {self._name(number) for number in range(self._data.blocks)}
        self._disk_cache.tidy(
            [*opening.script, *self._data.pieces], names, self._tables.layout.nbytes
        )

    def take_incidents(self) -> list[str]:
        return self._processes.take_incidents() if self._processes else []

    def close_files(self) -> None:
        """Closes what the data set has opened in the worker's own process."""
        self._in_process.close_files()

    def close(self) -> None:
        self.close_files()
        if processes := self._processes:
            self._processes = None
            processes.close()

    def _receive(self, blocks: dict[int, bytes]) -> int:
        """Also takes what is in stock, and returns which blocks that holds."""
        tables = self._tables
        assert tables
        if tables.is_complete:
            return 0
        for number, block in blocks.items():
            self._disk_cache.put(self._name(number), block)
            tables.fill(number, zlib.decompress(block))
        names, stocked = self._disk_cache.names(), 0
        for number in range(tables.layout.blocks):
            if (name := self._name(number)) in names:
                is_missing = not tables.arrived >> number & 1
                if is_missing and (found := self._disk_cache.get(name, zlib.decompress)):
                    tables.fill(number, found)
                stocked |= tables.arrived & 1 << number
        return stocked

    def _name(self, number: int) -> str:
        assert self._data
        return f"{self._data.digest.hex()}-{number}"


def _can_stay(tables: Tables, earlier: Data, data: Data) -> bool:
    """The rest of a data set starts each epoch afresh, so what it did to its tables must go too.
    Loader processes write only to copies of their own."""
    is_same = earlier.digest == data.digest
    return is_same and bool(earlier.options.num_workers or not tables.were_changed())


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
