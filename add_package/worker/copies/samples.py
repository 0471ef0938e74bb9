"""A copy's data set. It can be read while its tables are still arriving."""

import math
import zlib
from collections import deque
from collections.abc import Iterator, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from typing import Any, NoReturn

import numpy
import torch

from add_package import system
from add_package.wire import objects
from add_package.worker.copies.orders import Data, Table
from add_package.worker.copies.stepping import load_batch
from add_package.worker.copies.stock import Stock


class NotArrived(BaseException):
    """No `Exception`, because some data sets answer those with another sample."""


class _Partial:
    """Stands in for a table with holes, and lets nothing read one."""

    def __init__(self, array: Any, samples: "Samples") -> None:
        self._array, self._samples = array, samples

    def __getitem__(self, key: Any) -> Any:
        row = key[0] if type(key) is tuple and key else key
        if type(row) is not int or not self._samples.has_row(row % len(self)):
            raise NotArrived
        return self._array[key]

    def __len__(self) -> int:
        return len(self._array)

    def __getattr__(self, name: str) -> Any:
        if name not in ("shape", "size", "dtype", "ndim"):
            raise NotArrived
        return getattr(self._array, name)

    @property  # type: ignore[misc]
    def __class__(self) -> Any:
        """`isinstance` would otherwise take the branch for some other type."""
        raise NotArrived

    def __eq__(self, other: object) -> NoReturn:
        raise NotArrived


class Samples:
    def __init__(self, data: Data, pickled: bytearray, stock: Stock, earlier: "Samples | None"):
        self._data, self._pickled, self._stock = data, pickled, stock
        # One bit per block.
        self.arrived = 0
        # Of each table, its rows as bytes.
        self._rows: list[numpy.ndarray[Any, Any]]
        if earlier and earlier._data.digest == data.digest:
            self._rows, self.arrived = earlier._rows, earlier.arrived
        else:
            self._rows = _allocate(data.tables)
        # One for each thread, as a loader's processes have: a data set may seek in a file.
        self._sources: list[tuple[Any, Any]] = []

    @property
    def is_complete(self) -> bool:
        return self.arrived.bit_count() == self._data.blocks

    def has_row(self, row: int) -> bool:
        return bool(self.arrived >> row % self._data.blocks & 1)

    def receive(self, blocks: dict[int, bytes]) -> int:
        """Also takes what is in stock, and returns which blocks that holds."""
        if self.is_complete:
            return 0
        for number, block in blocks.items():
            self._stock.put(self._name(number), block)
            self._fill(number, zlib.decompress(block))
        names, stocked = self._stock.names(), 0
        for number in range(self._data.blocks):
            if (name := self._name(number)) in names:
                if not self.has_row(number) and (found := self._stock.get(name, zlib.decompress)):
                    self._fill(number, found)
                stocked |= self.has_row(number) << number
        if self.is_complete:
            self._sources.clear()  # From now on, with the tables themselves.
        return stocked

    def batches(self, wanted: Sequence[Any]) -> Iterator[Any]:
        """They end early where the data set needs more than has arrived."""
        try:
            yield from self._batches(wanted)
        except (NotArrived, Exception):
            if self.is_complete:
                raise

    def _batches(self, wanted: Sequence[Any]) -> Iterator[Any]:
        load, threads = self._load, self._data.threads
        if not threads:
            yield from map(load, wanted)
            return
        with ThreadPoolExecutor(threads) as pool:
            ahead = deque[Future[Any]]()
            for indices in wanted:
                ahead.append(pool.submit(load, indices))
                if len(ahead) > threads:
                    yield ahead.popleft().result()
            yield from (future.result() for future in ahead)

    def _load(self, indices: Any) -> Any:
        try:
            dataset, collate = self._sources.pop()
        except IndexError:
            dataset, collate = objects.loads(bytearray(self._pickled), self._table)
        try:
            return load_batch(dataset, collate, self._data.is_batched, indices)
        finally:
            self._sources.append((dataset, collate))

    def _table(self, number: int) -> Any:
        (shape, dtype), rows = self._data.tables[number], self._rows[number]
        flat = torch.from_numpy(rows) if isinstance(dtype, torch.dtype) else rows
        table = flat.view(dtype).reshape(shape)
        return table if self.is_complete else _Partial(table, self)

    def _name(self, number: int) -> str:
        return f"{self._data.digest.hex()}-{number}"

    def _fill(self, number: int, block: bytes) -> None:
        data = numpy.frombuffer(block, numpy.uint8)
        for rows in self._rows:
            part = rows[number :: self._data.blocks]
            part[:], data = data[: part.size].reshape(part.shape), data[part.size :]
        self.arrived |= 1 << number


def _allocate(tables: Sequence[Table]) -> list[numpy.ndarray[Any, Any]]:
    sizes = [(shape[0], math.prod(shape[1:]) * dtype.itemsize) for shape, dtype in tables]
    if (needed := sum(map(math.prod, sizes))) > (free := system.available_memory()):
        raise MemoryError(
            f"the data set takes {needed / 1e9:.1f} GB, and {free / 1e9:.1f} are free"
        )
    return [numpy.empty(size, numpy.uint8) for size in sizes]
