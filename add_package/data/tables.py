"""Holds a data set's large arrays, which arrive in blocks and can be read meanwhile.

All tables of a data set lie in one piece of memory. Loader processes map it, and do not copy it.
"""

import math
import mmap
import os
import secrets
import sys
import weakref
import zlib
from collections.abc import Sequence
from itertools import accumulate
from pathlib import Path
from typing import Any, NamedTuple, NoReturn

import numpy
import torch

from add_package import system
from add_package.storage import files

Bytes = numpy.ndarray[Any, Any]

# Each table starts on a cache line, as PyTorch's own tensors do.
_ALIGNMENT = 64
# A file is filled with zeros in writes of this size, which are few and take little memory.
_ZEROS_BYTES = 1 << 20


class Table(NamedTuple):
    """The shape and dtype of one large array of a data set.

    Row `i` travels in block `i % blocks`, so that any block is a fair sample, even of data that is
    sorted by class.
    """

    shape: tuple[int, ...]
    # It is a dtype of NumPy or of PyTorch.
    dtype: Any

    @property
    def nbytes(self) -> int:
        return math.prod(self.shape) * self.dtype.itemsize


class NotArrived(BaseException):
    """A row is missing. It is no `Exception`, which some data sets answer with another sample."""


class Layout(NamedTuple):
    """Says where each table lies in the memory. A set of blocks is an int with one bit for each."""

    tables: Sequence[Table]
    blocks: int

    @property
    def nbytes(self) -> int:
        return self._starts()[-1]

    def _starts(self) -> list[int]:
        return [0, *accumulate(t.nbytes + -t.nbytes % _ALIGNMENT for t in self.tables)]

    def is_complete(self, arrived: int) -> bool:
        """Says whether `arrived` holds every block."""
        return arrived.bit_count() == self.blocks

    def rows(self, memory: Bytes) -> list[Bytes]:
        """Returns each table as rows of bytes."""
        return [
            memory[start : start + table.nbytes].reshape(table.shape[0], -1)
            for table, start in zip(self.tables, self._starts(), strict=False)
        ]

    def arrays(self, memory: Bytes) -> list[Any]:
        """Returns each table as the array or tensor that the data set had."""
        arrays = []
        for (shape, dtype), rows in zip(self.tables, self.rows(memory), strict=True):
            flat: Any = torch.from_numpy(rows) if isinstance(dtype, torch.dtype) else rows
            arrays.append(flat.view(dtype).reshape(shape))
        return arrays


class Tables:
    """Owns the memory of one data set's tables, and fills it block by block."""

    def __init__(self, layout: Layout, shared_in: Path | None) -> None:
        """With a folder in `shared_in`, other processes can map the memory by `path`."""
        if layout.nbytes > (free := system.available_memory()):
            raise MemoryError(
                f"the data set takes {layout.nbytes / 1e9:.1f} GB, and {free / 1e9:.1f} are free"
            )
        self.layout, self.arrived = layout, 0
        self.path: str | None = None
        if shared_in and layout.nbytes:
            self.path = _create(layout.nbytes, shared_in, owner=self)
            self.memory = attach(self.path, layout, is_private=False)
        else:
            self.memory = numpy.empty(layout.nbytes, numpy.uint8)
        self._rows = layout.rows(self.memory)
        self._checksum: int | None = None

    @property
    def is_complete(self) -> bool:
        return self.layout.is_complete(self.arrived)

    def fill(self, number: int, block: bytes) -> None:
        """Copies a block's rows to their places."""
        data = numpy.frombuffer(block, numpy.uint8)
        for rows in self._rows:
            part = rows[number :: self.layout.blocks]
            part[:], data = data[: part.size].reshape(part.shape), data[part.size :]
        self.arrived |= 1 << number
        if self.is_complete:
            self._checksum = zlib.crc32(self.memory.data)

    def were_changed(self) -> bool:
        """Says whether a data set in this process has written to the complete tables."""
        return self._checksum is not None and self._checksum != zlib.crc32(self.memory.data)

    def shared(self, folder: Path) -> "Tables":
        """Returns these tables in memory that other processes can map."""
        if self.path or not self.layout.nbytes:
            return self
        shared = Tables(self.layout, folder)
        shared.memory[:], shared.arrived = self.memory, self.arrived
        shared._checksum = self._checksum
        return shared


def _create(size: int, folder: Path, owner: object) -> str:
    """Creates shared memory whose name lasts as long as `owner`, and returns that name.

    Writing to it can never meet a full disk or /dev/shm, which would kill the process with SIGBUS.
    """
    if sys.platform == "win32":
        name = f"add-package-{secrets.token_hex(16)}"
        weakref.finalize(owner, mmap.mmap(-1, size, name).close)
        return name
    if sys.platform == "linux":
        handle = os.memfd_create("add-package-tables")
        weakref.finalize(owner, os.close, handle)
        os.ftruncate(handle, size)
        return f"/proc/{os.getpid()}/fd/{handle}"
    return _create_file(size, folder, owner)


def _create_file(size: int, folder: Path, owner: object) -> str:
    """Creates the memory as a file whose every block is allocated. macOS has no better way."""
    path = folder / f"{secrets.token_hex(16)}.tables"
    zeros = (bytes(min(size - start, _ZEROS_BYTES)) for start in range(0, size, _ZEROS_BYTES))
    if not files.write(path, zeros):
        raise OSError(
            f"{folder} has no room for the data set's {size / 1e9:.1f} GB. "
            "Free some of that disk, or use num_workers=0"
        )
    weakref.finalize(owner, files.remove, path)
    return str(path)


def attach(path: str | None, layout: Layout, is_private: bool) -> Bytes:
    """Maps the memory of a `Tables`.

    A private mapping is copy-on-write, so that a data set which changes its arrays changes only its
    own, as after a fork. It could miss rows that arrive later.
    """
    if path is None:
        return numpy.empty(0, numpy.uint8)
    access = mmap.ACCESS_COPY if is_private else mmap.ACCESS_WRITE
    if sys.platform == "win32":
        mapping = mmap.mmap(-1, layout.nbytes, path, access)
    else:
        with Path(path).open("r+b") as file:
            mapping = mmap.mmap(file.fileno(), layout.nbytes, access=access)
    return numpy.frombuffer(mapping, numpy.uint8)


class PartialTable:
    """Stands in for a table with holes, and lets nothing read a hole or write to the table."""

    def __init__(self, array: Any, blocks: int, arrived: int) -> None:
        self._array, self._blocks, self._arrived = array, blocks, arrived

    def set_arrived(self, arrived: int) -> None:
        """Lets the rows of these blocks be read."""
        self._arrived = arrived

    def __getitem__(self, key: Any) -> Any:
        row = key[0] if type(key) is tuple and key else key
        if type(row) is not int or not self._arrived >> row % len(self) % self._blocks & 1:
            raise NotArrived
        found = self._array[key]
        return found.clone() if isinstance(found, torch.Tensor) else found.copy()

    def __len__(self) -> int:
        return len(self._array)

    def __getattr__(self, name: str) -> Any:
        if name not in ("shape", "size", "dtype", "ndim"):
            raise NotArrived
        return getattr(self._array, name)

    @property  # type: ignore[misc]
    def __class__(self) -> Any:
        """Raises, because `isinstance` would otherwise take the branch for some other type."""
        raise NotArrived

    def __eq__(self, other: object) -> NoReturn:
        raise NotArrived
