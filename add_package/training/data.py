"""A data set, packed: its large arrays in blocks, and all the rest as one description."""

import hashlib
import io
import mmap
import zlib
from typing import Any

import numpy
import torch
from torch.utils.data import DataLoader, Subset

from add_package.training import pieces, streams
from add_package.wire import objects, reducers
from add_package.wire.tensors import can_travel, flat_bytes
from add_package.worker.copies.orders import Data, Table

_TABLE_BYTES, _BLOCK_BYTES, _MAX_BLOCKS = 256 << 10, 256 << 10, 1024

Rows = numpy.ndarray[Any, Any]


class PackedData:
    def __init__(self, loader: DataLoader[Any]) -> None:
        """Packed anew for every epoch, because the user may have changed it."""
        self._tables: list[Table] = []
        # Of each table, its rows as bytes.
        self._rows: list[Rows] = []
        pickle = pieces.pickled((loader.dataset, loader.collate_fn), "The data set", self._reduce)
        self.has_bytecode, cut = pickle.has_bytecode, pieces.cut(pickle)
        self.blobs, self._dataset = cut.blobs, loader.dataset
        size = sum(rows.nbytes for rows in self._rows)
        longest = max(map(len, self._rows), default=0)
        self.blocks = min(-(-size // _BLOCK_BYTES), _MAX_BLOCKS, longest)
        is_batched, threads = loader.batch_sampler is not None, loader.num_workers
        self.description = Data(cut.pieces, self._tables, self.blocks, b"", is_batched, threads)
        self._checksums: object = None

    def name(self, earlier: "PackedData | None") -> None:
        """Gives the tables their digest. A checksum says much sooner if it is the earlier one."""
        self._checksums = self._tables, [zlib.crc32(rows.data) for rows in self._rows]
        if earlier and earlier._checksums == self._checksums:
            digest = earlier.description.digest
        else:
            hasher = hashlib.sha256(repr((self._tables, self.blocks)).encode())
            for rows in self._rows:
                hasher.update(rows.data)
            digest = hasher.digest()
        self.description = self.description._replace(digest=digest)

    @property
    def all_blocks(self) -> int:
        """One bit for each."""
        return (1 << self.blocks) - 1

    def block(self, number: int, *, compress: bool) -> bytes:
        data = b"".join(rows[number :: self.blocks].tobytes() for rows in self._rows)
        return zlib.compress(data, int(compress))

    def are_in(self, blocks: int, indices: Rows) -> Rows:
        """Which samples are likely to read only those blocks. A worker lets none read another."""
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
            return streams.reduce(item)
        self._tables.append(Table(tuple(item.shape), item.dtype))
        self._rows.append(plain.reshape(len(item), -1))
        return objects.left_out, (len(self._tables) - 1,)
