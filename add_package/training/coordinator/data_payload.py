"""Packs a data set: its large arrays, the tables, travel in blocks, and the rest as one pickle."""

import hashlib
import io
import mmap
import operator
import zlib
from typing import Any

import numpy
import torch
from torch.utils.data import DataLoader, Subset

from add_package.data import source
from add_package.data.loader_handle import Patience
from add_package.data.open_files import Unopener
from add_package.data.rng import RngStreams
from add_package.data.tables import Table
from add_package.errors import CannotTravel
from add_package.training.coordinator import pickle_pieces
from add_package.training.messages import DatasetDescription
from add_package.wire import pickling, reducers
from add_package.wire.tensors import can_travel, flat_bytes

# An array of this size is a table, and a block has about this size: a second of a 2 Mbit/s link.
# The count is limited because each block is a file, and a bit in every report. All three go into
# the names of the files in `data-1`, so other values would make every host fetch its data again.
_TABLE_BYTES, _BLOCK_BYTES, _MAX_BLOCKS = 256 << 10, 256 << 10, 1024
# How long a worker waits for a loader process that seems to hang.
PATIENCE = Patience()

Rows = numpy.ndarray[Any, Any]


class DataPayload:
    """A data set as it travels. Each epoch packs it anew, because the user may have changed it."""

    def __init__(self, loader: DataLoader[Any]) -> None:
        self._dataset, self.options = loader.dataset, source.LoaderOptions.of(loader)
        self._parts = source.parts_of(loader)
        # Whether a replica may start on a part of the blocks. A `worker_init_fn` runs only once.
        self.may_start_early = self._parts[2] is None
        self._unopener: Unopener | None = None
        try:
            self._pack()
        except CannotTravel:
            self._unopener = Unopener(self._can_be_pickled)
            self._pack()
        self.has_bytecode = self._pickle.has_bytecode
        size = sum(rows.nbytes for rows in self._rows)
        longest = max(map(len, self._rows), default=0)
        self.block_count = min(-(-size // _BLOCK_BYTES), _MAX_BLOCKS, longest)
        self._checksums: object = None

    def is_of(self, loader: DataLoader[Any]) -> bool:
        """Returns whether this was packed from that loader's very objects, with its options."""
        is_same = all(map(operator.is_, self._parts, source.parts_of(loader)))
        return is_same and self.options == source.LoaderOptions.of(loader)

    def _pack(self) -> None:
        self._tables: list[Table] = []
        # Each table's rows, as bytes.
        self._rows: list[Rows] = []
        self.streams = RngStreams()
        self._pickle = pickle_pieces.pickled(self._parts, "The data set", self._reduce)

    def _can_be_pickled(self, value: object) -> bool:
        kept = self._tables, self._rows, self.streams
        self._tables, self._rows, self.streams = [], [], RngStreams()
        try:
            pickling.dumps(value, reducer=self._reduce)
        except Exception:
            return False
        finally:
            self._tables, self._rows, self.streams = kept
        return True

    def describe(self, earlier: "DataPayload | None") -> None:
        """Sets `description` and `blobs`. Checksums spare the hashing of unchanged tables."""
        self._checksums = self._tables, [zlib.crc32(rows.data) for rows in self._rows]
        if earlier and earlier._checksums == self._checksums:
            digest: bytes = earlier.description.digest
        else:
            hasher = hashlib.sha256(repr((self._tables, self.block_count)).encode())
            for rows in self._rows:
                hasher.update(rows.data)
            digest = hasher.digest()
        pieces, self.blobs = pickle_pieces.cut(self._pickle)
        self.description: DatasetDescription = DatasetDescription(
            pieces, self._tables, self.block_count, digest, self.options, PATIENCE
        )

    def block(self, number: int, *, compress: bool) -> bytes:
        """Returns one block of all tables. It has zlib's form and checksum even if uncompressed."""
        data = b"".join(rows[number :: self.block_count].tobytes() for rows in self._rows)
        return zlib.compress(data, int(compress))

    def samples_in(self, blocks: int, indices: Rows) -> Rows:
        """Returns which samples are likely to read only those blocks. The worker makes sure."""
        if not self.may_start_early:
            return numpy.zeros(len(indices), bool)
        dataset: Any = self._dataset
        while type(dataset) is Subset:
            indices, dataset = numpy.asarray(dataset.indices)[indices], dataset.dataset
        if not hasattr(dataset, "__len__") or any(len(r) != len(dataset) for r in self._rows):
            return numpy.zeros(len(indices), bool)
        arrived = numpy.array([blocks >> number & 1 for number in range(self.block_count)], bool)
        return arrived[indices % len(dataset) % self.block_count]

    def _reduce(self, item: Any) -> Any:
        """Leaves tables out of the pickle, and replaces a read-only file by its name."""
        if isinstance(item, numpy.memmap) and isinstance(item.base, mmap.mmap) and item.mode == "r":
            order = "C" if item.flags.c_contiguous else "F"
            where = str(item.filename), item.dtype, "r", item.offset
            return numpy.memmap, (*where, item.shape, order)
        if type(item) is io.BufferedReader and isinstance(item.name, str) and not item.closed:
            return open, (item.name, "rb")
        if type(item) is torch.Tensor and not item.is_cpu and item.nbytes < _TABLE_BYTES:
            return reducers.reduce(item.cpu())  # The tables will be on the CPU too.
        is_numbers = type(item) is numpy.ndarray and item.dtype.kind in "biufc"
        if type(item) is torch.Tensor and can_travel(item) and item.nbytes >= _TABLE_BYTES:
            plain = flat_bytes(item.contiguous()).cpu().numpy()
        elif is_numbers and item.nbytes >= _TABLE_BYTES:
            plain = numpy.ascontiguousarray(item).reshape(-1).view(numpy.uint8)
        else:
            reduced = self.streams.reduce(item)
            is_left = reduced is NotImplemented
            return self._unopener.reduce(item) if is_left and self._unopener else reduced
        self._tables.append(Table(tuple(item.shape), item.dtype))
        self._rows.append(plain.reshape(len(item), -1))
        return pickling.left_out, (len(self._tables) - 1,)
