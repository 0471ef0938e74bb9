"""Packs a data set: its large arrays, the tables, travel in blocks, and the rest as one pickle."""

import contextlib
import hashlib
import io
import math
import mmap
import multiprocessing
import operator
import os
import zlib
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any

import numpy
import torch
from torch.utils.data import DataLoader, Subset

from add_package import system
from add_package.broker.master_queue import MasterQueue
from add_package.data import source
from add_package.data.folders import shares
from add_package.data.folders.paths import PathFinder
from add_package.data.folders.sample_files import SampleTexts
from add_package.data.loader_handle import Patience
from add_package.data.open_files import Unopener
from add_package.data.rng import RngStreams
from add_package.data.tables import Table
from add_package.errors import CannotTravel
from add_package.replication import module_globals, pickle_pieces
from add_package.replication.messages import DatasetDescription
from add_package.replication.missing_files import may_overlook_files
from add_package.replication.reachable import Reached, names_in, own_functions, reachable
from add_package.replication.spot_check import SpotCheck
from add_package.wire import pickling, reducers
from add_package.wire.tensors import can_travel, flat_bytes

# An array of this size is a table, and a block has about this size: a second of a 2 Mbit/s link.
# The count is limited because each block is a file, and a bit in every report. All three go into
# the names of the files in `data-1`, so other values would make every host fetch its data again.
_TABLE_BYTES, _BLOCK_BYTES, _MAX_BLOCKS = 256 << 10, 256 << 10, 1024
# Compressed blocks are kept for the other hosts up to this size, for as long as the payload is.
_KEPT_BLOCK_BYTES = 128 << 20
# How long a worker waits for a loader process that seems to hang.
PATIENCE = Patience()

Rows = numpy.ndarray[Any, Any]

# What spot checks have found, by the checksum of the data set's pickle and the working folder.
_files_read: dict[tuple[int, str], list[str]] = {}
_any_depth: set[tuple[int, str]] = set()


def _moves_tensors(loader: DataLoader[Any]) -> bool:
    """Says whether starting the loader's processes moves its tensors into shared memory.

    Every start method but fork does that: on Windows, on macOS, and everywhere from Python 3.14.
    """
    context = loader.multiprocessing_context or multiprocessing
    method = context.get_start_method(allow_none=True) or multiprocessing.get_all_start_methods()[0]
    return loader.num_workers > 0 and method != "fork"


class DataPayload:
    """A data set as it travels. Each epoch packs it anew, because the user may have changed it.

    The tables point into the data set's own arrays. So if the loader's processes would later move
    its tensors into shared memory, packing moves them there first.
    """

    def __init__(self, loader: DataLoader[Any], queue: MasterQueue | None) -> None:
        """Without a `queue`, it is for another system's workers, which get no shared files."""
        self._master, declared = (queue.id, shares.shared_by(queue.id)) if queue else ("", [])
        self.status = queue.status if queue else None
        # It also sees the function's pickle, and so knows all folders that the call uses.
        self.paths = PathFinder(declared) if declared else None
        self.dataset, self.options = loader.dataset, source.LoaderOptions.of(loader)
        self._parts = source.parts_of(loader)
        self.batch_size: float = getattr(loader.batch_sampler, "batch_size", math.inf)
        # Whether a replica may start on a part of the blocks. A `worker_init_fn` runs only once.
        self.may_start_early = self._parts[2] is None
        self._shares_memory = _moves_tensors(loader)
        self._unopener: Unopener | None = None
        self._tables: list[Table] = []
        # Each table's rows, as bytes, and the arrays themselves by their ids, in the same order.
        self._rows: list[Rows] = []
        self.arrays: dict[int, Any] = {}
        self.streams = RngStreams()
        reached = list(reachable({"data": self._parts}))
        self._variables = module_globals.variables_of(reached, self._can_be_pickled)
        self.may_overlook_files = may_overlook_files(reached, counts_except=True)
        try:
            self._pack()
        except CannotTravel:
            self._unopener = Unopener(self._can_be_pickled)
            self._pack()
        self.has_bytecode = self.pickle.has_bytecode
        # Files that a host must have of its own, since their lack might pass for an empty sample.
        self.unshared: list[str] = []
        is_all_here = queue and queue.is_at_center and all(w.is_at_center for w in queue.workers)
        if declared or not is_all_here:
            self._check_samples(reached)
        self.table_bytes = sum(rows.nbytes for rows in self._rows)
        longest = max(map(len, self._rows), default=0)
        self.block_count = min(-(-self.table_bytes // _BLOCK_BYTES), _MAX_BLOCKS, longest)
        self._checksums: object = None
        self._compressed, self._compressed_bytes = dict[int, bytes](), 0

    def _check_samples(self, reached: list[Reached]) -> None:
        """Guards against code that would load other samples on another host, and not raise."""
        paths, check = self.paths, SpotCheck(self.dataset, self.arrays)
        key = sum(map(zlib.crc32, self.pickle.buffers)), system.working_folder()
        if self.may_overlook_files:
            if paths:
                paths.use_all()
            if key not in _files_read:
                _files_read[key] = check.files_read()
            self.unshared = list(self.unshared_among(_files_read[key]))
        absolute = list(filter(os.path.isabs, paths.found)) if paths else []
        if absolute and any("split" in names_in(f.__code__) for f in own_functions(reached)):
            if key not in _any_depth and check.depends_on_depth(absolute):
                raise CannotTravel(
                    "The data set takes a value from a fixed place in an absolute path, and on "
                    "another host the path has more folders. Count from the end, as in "
                    'path.split("/")[-2].'
                )
            _any_depth.add(key)

    def unshared_among(self, texts: Iterable[str]) -> Iterator[str]:
        """Yields the texts that name a file of this computer which does not travel."""
        return (file for file in filter(os.path.isfile, texts) if not self.is_shared(file))

    def is_shared(self, file: str) -> bool:
        declared, path = self.paths.shares if self.paths else [], os.path.realpath(file)
        return any(share.holds(path) for share in declared)

    def is_of(self, loader: DataLoader[Any]) -> bool:
        """Returns whether this was packed from that loader's very objects, with its options."""
        is_same = all(map(operator.is_, self._parts, source.parts_of(loader)))
        return is_same and self.options == source.LoaderOptions.of(loader)

    def _pack(self) -> None:
        self._tables, self._rows, self.streams, self.arrays = [], [], RngStreams(), {}
        parts = *self._parts, *self._variables
        self.pickle = pickle_pieces.pickled(parts, "The data set", self._reduce, self.paths)

    def _can_be_pickled(self, value: object) -> bool:
        """Tries to pickle a value, and forgets the tables and generators that it meets there."""
        kept = self._tables, self._rows, self.streams, self.arrays
        self._tables, self._rows, self.streams, self.arrays = [], [], RngStreams(), {}
        try:
            pickling.dumps(value, reducer=self._reduce)
        except Exception:
            return False
        finally:
            self._tables, self._rows, self.streams, self.arrays = kept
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
        pieces, self.blobs = pickle_pieces.cut(self.pickle)
        self.description: DatasetDescription = DatasetDescription(
            pieces, self._tables, self.block_count, digest, self.options, PATIENCE
        )

    def block(self, number: int, *, compress: bool) -> bytes:
        """Returns one block of all tables. It has zlib's form and checksum even if uncompressed."""
        if compress and number in self._compressed:
            return self._compressed[number]
        data = b"".join(rows[number :: self.block_count].tobytes() for rows in self._rows)
        block = zlib.compress(data, int(compress))
        if compress and self._compressed_bytes < _KEPT_BLOCK_BYTES:
            self._compressed[number] = block
            self._compressed_bytes += len(block)
        return block

    def samples_in(self, blocks: int, indices: Rows) -> Rows:
        """Returns which samples are likely to read only those blocks. The worker makes sure."""
        if not self.may_start_early:
            return numpy.zeros(len(indices), bool)
        dataset: Any = self.dataset
        while type(dataset) is Subset:
            indices, dataset = numpy.asarray(dataset.indices)[indices], dataset.dataset
        if not hasattr(dataset, "__len__") or any(len(r) != len(dataset) for r in self._rows):
            return numpy.zeros(len(indices), bool)
        arrived = numpy.array([blocks >> number & 1 for number in range(self.block_count)], bool)
        return arrived[indices % len(dataset) % self.block_count]

    def advice_on_missing(self, file: str) -> str:
        """Returns what to do about a file that a host lacks."""
        # The line should cover the whole data set, and not the folder of one class.
        held = (v for _, _, contents in reachable({"data": self._parts}) for v in contents.values())
        folders = {str(v) for v in held if isinstance(v, str | os.PathLike) and os.path.isdir(v)}  # noqa: PTH112
        with contextlib.suppress(Exception):
            texts = SampleTexts(self.dataset)
            ends = (t for i in (0, len(self.dataset) - 1) for t in texts.of(i) if os.path.isfile(t))  # type: ignore[arg-type]  # noqa: PTH113
            folders = folders or {os.path.commonpath(map(os.path.abspath, [file, *ends]))}
        alike = [path.absolute() for path in map(Path, self.unshared) if file.endswith(path.suffix)]
        with contextlib.suppress(ValueError):  # There are none, or they lie on several drives.
            folders.add(os.path.commonpath(alike))
        if advice := shares.advice_on_missing(file, self._master, filter(os.path.isdir, folders)):
            return advice
        is_here = os.path.exists(file)  # noqa: PTH110
        return "Reach it from the path that ap.share returns." if is_here else "So does this one."

    def _reduce(self, item: Any) -> Any:
        """Leaves tables out of the pickle, and replaces a read-only file by its name."""
        if isinstance(item, numpy.memmap) and isinstance(item.base, mmap.mmap) and item.mode == "r":
            order = "C" if item.flags.c_contiguous else "F"
            where = str(item.filename), item.dtype, "r", item.offset
            return numpy.memmap, (*where, item.shape, order)
        if type(item) is io.BufferedReader and isinstance(item.name, str) and not item.closed:
            return open, (item.name, "rb")
        is_on_cpu = isinstance(item, torch.Tensor) and item.is_cpu
        if self._shares_memory and is_on_cpu and can_travel(item):
            item.share_memory_()  # Later, that would free the memory that this payload points to.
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
        self.arrays[id(item)] = item
        self._tables.append(Table(tuple(item.shape), item.dtype))
        self._rows.append(plain.reshape(len(item), -1))
        return pickling.left_out, (len(self._tables) - 1,)
