"""Describes one epoch's data set as it reaches a loader, and makes the loader's copy of it."""

import gc
import logging
from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch.utils.data import DataLoader, Subset, TensorDataset, default_collate

from add_package.data import rng
from add_package.data.folders import guard, shares
from add_package.data.folders.paths import PathMap
from add_package.data.tables import Bytes, Layout, NotArrived, PartialTable
from add_package.wire import pickling

log = logging.getLogger(__name__)


class LoaderOptions(NamedTuple):
    """The options of a DataLoader that say how its batches are loaded."""

    # It is False for a loader without automatic batching.
    is_batched: bool
    num_workers: int
    prefetch_factor: int
    persistent_workers: bool
    timeout: float

    @classmethod
    def of(cls, loader: DataLoader[Any]) -> "LoaderOptions":
        """Returns the options of `loader`."""
        return cls(
            is_batched=loader.batch_sampler is not None,
            num_workers=loader.num_workers,
            prefetch_factor=loader.prefetch_factor or 2,
            persistent_workers=loader.persistent_workers,
            timeout=loader.timeout,
        )


class Source(NamedTuple):
    """All that a loader needs to make its copy of a data set, apart from the tables' memory."""

    # The data set, `collate_fn` and `worker_init_fn`. Each table is left out, by its number.
    pickled: bytes
    layout: Layout
    options: LoaderOptions
    seed: int
    # None if this host reads the master's own paths.
    paths: PathMap | None = None


class Available(NamedTuple):
    """What of a data set is on this host when a batch is asked for, and what to do without."""

    # The blocks of its tables, with one bit for each.
    blocks: int
    has_all_files: bool = True
    # Whether to leave out the samples that raise. The batch then comes as a `Thinned`.
    may_skip: bool = False


class Thinned(NamedTuple):
    """A batch without the samples that could not be loaded."""

    # It holds the batch, or nothing if no sample was left.
    batch: tuple[Any, ...]
    skipped: list[Any]


def parts_of(loader: DataLoader[Any]) -> tuple[Any, Any, Any]:
    """Returns what `Source.pickled` holds. Without processes, PyTorch calls no worker_init_fn."""
    return loader.dataset, loader.collate_fn, loader.worker_init_fn if loader.num_workers else None


class DatasetCopy:
    """Loads batches in this process, from a copy of the data set that it makes on first use."""

    def __init__(
        self,
        source: Source,
        memory: Callable[[bool], Bytes],
        initialize: Callable[[Any, Any], None] | None = None,
    ) -> None:
        """Unpickles nothing yet.

        `memory` returns the tables' memory, and is told whether they are complete. `initialize`
        gets each new copy of the data set, and the `worker_init_fn`.
        """
        self.source, self._memory, self._initialize = source, memory, initialize
        self._parts: tuple[Any, Any] | None = None
        self._partial_tables: list[PartialTable] = []
        self._copies = 0
        # Whether the user's code has been given the tables, or views of them, and could write.
        self.has_lent_tables = False

    def open(self, arrived: int) -> tuple[Any, Any]:
        """Returns the data set and `collate_fn`, for the blocks that have arrived by now."""
        is_complete = self.source.layout.is_complete(arrived)
        if self._partial_tables and is_complete:
            self.close()  # From now on, it gets the tables themselves.
        for table in self._partial_tables:
            table.set_arrived(arrived)
        self._parts = self._parts or self._make(arrived, is_complete)
        return self._parts

    def close(self) -> None:
        """Frees the copy, and so its files. LMDB refuses to open a file twice in one process."""
        was_open, self._parts, self._partial_tables = bool(self._parts), None, []
        if was_open:
            gc.collect()

    def load(
        self, indices: Any, available: Available, on_sample: Callable[[], None] = lambda: None
    ) -> Any:
        """Returns a collated batch, or raises NotArrived if it needs more than is `available`."""
        paths = None if available.has_all_files else self.source.paths
        try:
            with guard.incomplete(paths.roots if paths else ()):
                return self._load(indices, available, on_sample)
        except NotArrived:
            pass
        except Exception as error:
            file = shares.missing_file(error)
            is_whole = self.source.layout.is_complete(available.blocks) and not paths
            if is_whole or (file and not (paths and guard.is_under(file, paths.roots))):
                raise
            # Unless what is missing caused it, it is raised when the batch is loaded again.
            log.warning("The data set waits for all its arrays and files, after %r.", error)
        self.close()  # A half-loaded sample may have left its generators out of step.
        raise NotArrived

    def _load(self, indices: Any, available: Available, on_sample: Callable[[], None]) -> Any:
        dataset, collate = self.open(available.blocks)
        is_batched = self.source.options.is_batched
        is_usual = is_batched and collate is default_collate and not available.may_skip
        if is_usual and (rows := _rows(dataset, indices)):
            return rows
        self.has_lent_tables = True
        if not available.may_skip:
            return collate(
                _samples(dataset, indices, on_sample) if is_batched else dataset[indices]
            )
        samples, skipped = list[Any](), list[Any]()
        for index in indices if is_batched else [indices]:
            try:
                samples += _samples(dataset, [index], on_sample) if is_batched else [dataset[index]]
            except Exception:
                skipped.append(index)
        batch = (collate(samples if is_batched else samples[0]),) if samples else ()
        return Thinned(batch, skipped)

    def _make(self, arrived: int, is_complete: bool) -> tuple[Any, Any]:
        """Unpickles and seeds a copy of the data set, and returns it with its `collate_fn`."""
        source = self.source
        tables = source.layout.arrays(self._memory(is_complete))
        if not is_complete:
            tables = [PartialTable(table, source.layout.blocks, arrived) for table in tables]
        # A second copy in one epoch must not repeat the numbers of the first.
        seed = rng.derive_seed(source.seed, self._copies) if self._copies else source.seed
        with rng.seeded(seed):
            locate = source.paths.to_host if source.paths else None
            parts = pickling.loads(bytearray(source.pickled), tables.__getitem__, locate)
        dataset, collate, init_fn, *_ = parts  # The rest were variables of the user's modules.
        if init_fn and not is_complete:
            raise NotArrived  # It runs once in an epoch, on the copy that stays.
        self._copies += 1
        # Only now: the unpickling imports the user's modules, which may set seeds.
        rng.seed_globals(seed)
        if self._initialize:
            self._initialize(dataset, init_fn)
        self._partial_tables = [] if is_complete else tables
        return dataset, collate


def _rows(dataset: Any, indices: Any) -> list[torch.Tensor] | None:
    """Copies the batch of a plain `TensorDataset` at once, which is many times as fast."""
    while type(dataset) is Subset and type(dataset.indices) is list and _are_ints(indices):
        dataset, indices = dataset.dataset, [dataset.indices[index] for index in indices]
    if type(dataset) is not TensorDataset or not _are_ints(indices):
        return None
    if not all(type(t) is torch.Tensor and t.layout == torch.strided for t in dataset.tensors):
        return None
    rows = torch.tensor(indices)
    return [tensor[rows].contiguous() for tensor in dataset.tensors]


def _are_ints(indices: Any) -> bool:
    return type(indices) is list and set(map(type, indices)) == {int}


def _samples(dataset: Any, indices: Any, on_sample: Callable[[], None]) -> Any:
    if get_items := getattr(dataset, "__getitems__", None):
        return get_items(indices)
    samples = []
    for index in indices:
        samples.append(dataset[index])
        on_sample()
    return samples
