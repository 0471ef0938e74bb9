"""A data set, packed: its large arrays in blocks, and all the rest as one description."""

import copy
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
from add_package.data.handles import Unopener
from add_package.data.loader_handle import Patience
from add_package.data.rng import RngStreams
from add_package.data.tables import Table
from add_package.errors import CannotTravel
from add_package.training.coordinator import pickle_pieces
from add_package.training.messages import Data
from add_package.wire import pickling, reducers
from add_package.wire.tensors import can_travel, flat_bytes

_TABLE_BYTES, _BLOCK_BYTES, _MAX_BLOCKS = 256 << 10, 256 << 10, 1024
PATIENCE = Patience()

Rows = numpy.ndarray[Any, Any]


class DataPayload:
    def __init__(self, loader: DataLoader[Any]) -> None:
        """Packed anew for every epoch, because the user may have changed it."""
        self._dataset, self.options = loader.dataset, source.Options.of(loader)
        self._parts = parts = source.parts_of(loader)
        # Whether a copy may start before all blocks are there. A `worker_init_fn` runs only once.
        self.may_start_early = parts[2] is None
        self._unopener: Unopener | None = None
        try:
            self._pack(parts)
        except CannotTravel:
            self._unopener = Unopener(self._can_be_pickled)
            self._pack(parts)
        self.has_bytecode = self._pickle.has_bytecode
        size = sum(rows.nbytes for rows in self._rows)
        longest = max(map(len, self._rows), default=0)
        self.blocks = min(-(-size // _BLOCK_BYTES), _MAX_BLOCKS, longest)
        self._checksums: object = None

    def again_for(self, loader: DataLoader[Any]) -> "DataPayload | None":
        """Returns this description for another epoch, if it is of that loader's very objects."""
        is_same = all(map(operator.is_, self._parts, source.parts_of(loader)))
        return copy.copy(self) if is_same and self.options == source.Options.of(loader) else None

    def _pack(self, parts: object) -> None:
        self._tables: list[Table] = []
        # Of each table, its rows as bytes.
        self._rows: list[Rows] = []
        self.streams = RngStreams()
        self._pickle = pickle_pieces.pickled(parts, "The data set", self._reduce)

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

    def name(self, earlier: "DataPayload | None") -> None:
        """Gives it its `description`. A checksum says soonest if its tables are unchanged."""
        self._checksums = self._tables, [zlib.crc32(rows.data) for rows in self._rows]
        if earlier and earlier._checksums == self._checksums:
            digest: bytes = earlier.description.digest
        else:
            hasher = hashlib.sha256(repr((self._tables, self.blocks)).encode())
            for rows in self._rows:
                hasher.update(rows.data)
            digest = hasher.digest()
        cut = pickle_pieces.cut(self._pickle)
        self.blobs = cut.blobs
        self.description: Data = Data(
            cut.pieces, self._tables, self.blocks, digest, self.options, PATIENCE
        )

    @property
    def all_blocks(self) -> int:
        """One bit for each."""
        return (1 << self.blocks) - 1

    def block(self, number: int, *, compress: bool) -> bytes:
        data = b"".join(rows[number :: self.blocks].tobytes() for rows in self._rows)
        return zlib.compress(data, int(compress))

    def are_in(self, blocks: int, indices: Rows) -> Rows:
        """Which samples are likely to read only those blocks. A worker lets none read another."""
        if not self.may_start_early:
            return numpy.zeros(len(indices), bool)
        dataset: Any = self._dataset
        while type(dataset) is Subset:
            indices, dataset = numpy.asarray(dataset.indices)[indices], dataset.dataset
        if not hasattr(dataset, "__len__") or any(len(r) != len(dataset) for r in self._rows):
            return numpy.zeros(len(indices), bool)
        arrived = numpy.array([blocks >> number & 1 for number in range(self.blocks)], bool)
        return arrived[indices % len(dataset) % self.blocks]

    def _reduce(self, item: Any) -> Any:
        if isinstance(item, numpy.memmap) and isinstance(item.base, mmap.mmap) and item.mode == "r":
            order = "C" if item.flags.c_contiguous else "F"
            return numpy.memmap, (
                str(item.filename),
                item.dtype,
                "r",
                item.offset,
                item.shape,
                order,
            )
        if type(item) is io.BufferedReader and isinstance(item.name, str) and not item.closed:
            return open, (item.name, "rb")
        if type(item) is torch.Tensor and not item.is_cpu and item.nbytes < _TABLE_BYTES:
            return reducers.reduce(item.cpu())  # Where the tables will be.
        if type(item) is torch.Tensor and can_travel(item) and item.nbytes >= _TABLE_BYTES:
            plain = flat_bytes(item.contiguous()).cpu().numpy()
        elif (
            type(item) is numpy.ndarray
            and item.nbytes >= _TABLE_BYTES
            and item.dtype.kind in "biufc"
        ):
            plain = numpy.ascontiguousarray(item).reshape(-1).view(numpy.uint8)
        else:
            reduced = self.streams.reduce(item)
            is_left = reduced is NotImplemented
            return self._unopener.reduce(item) if is_left and self._unopener else reduced
        self._tables.append(Table(tuple(item.shape), item.dtype))
        self._rows.append(plain.reshape(len(item), -1))
        return pickling.left_out, (len(self._tables) - 1,)
