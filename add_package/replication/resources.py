"""What a worker's handlers of rounds and of predictions share, and what it keeps for one copy."""

import contextlib
import errno
import functools
import os
from collections.abc import Iterator
from contextlib import AbstractContextManager
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, NamedTuple

from msgspec.structs import replace

from add_package.data.folders.job_files import FileNumbers, JobFiles
from add_package.data.folders.paths import PathMap
from add_package.data.loaders import Waiting
from add_package.replication.data_feed import DataFeed
from add_package.replication.messages import CopyFailed, CopySetup, pack_mask
from add_package.replication.read_ahead import JobData
from add_package.storage.disk_cache import DiskCache
from add_package.tasks.importer import Importer
from add_package.tasks.task_handler import TaskHandler
from add_package.tiling import precision
from add_package.wire.blob import Ref
from add_package.worker.devices import Device
from add_package.worker.handler import JobInputs, LiveDigests


@dataclass
class WorkerResources:
    """The parts of one worker that a copy of the user's function needs."""

    id: str
    device: Device
    disk_cache: DiskCache
    # The copy runs the user's code, and so gets the process state of a task.
    tasks: TaskHandler
    # It is for the files of loader processes.
    folder: Path
    # It encloses each long wait for a loader process.
    waiting: Waiting
    # Every copy on this worker, by the digest that keeps it alive.
    copies: dict[bytes, "HostedCopy"] = field(default_factory=dict)

    def sweep(self, live_digests: LiveDigests) -> None:
        """Drops the copies that their master has let go of, and ends their loader processes."""
        live = functools.cache(live_digests)
        for key, copy in list(self.copies.items()):
            if key not in (live(copy.master) or ()):
                self.drop(key)

    def drop(self, key: bytes) -> None:
        if copy := self.copies.pop(key, None):
            copy.feed.close()

    def fail(self, key: bytes, failure: CopyFailed) -> CopyFailed:
        """Drops a copy, and returns the failure with what became of its loader processes."""
        incidents = self.copies[key].feed.take_incidents() if key in self.copies else []
        self.drop(key)
        return replace(failure, incidents=incidents)

    def close_files(self) -> None:
        """Closes what the data sets have opened in this process. The next may open the same."""
        for copy in list(self.copies.values()):
            copy.feed.close_files()


class JobContext(NamedTuple):
    """What the user's code runs in, for one job."""

    importer: Importer
    setup: CopySetup
    # The worker's device, or the CPU if that cannot hold the weights.
    device: Device
    files: JobFiles | None
    # Whether its host had every shared file when the job was fetched.
    has_all_files: bool

    @property
    def paths(self) -> PathMap | None:
        return self.files.paths if self.files else None

    def require(self, file: str) -> None:
        """Raises unless this host has a file of the master's that is not shared.

        Beside shared files it counts as missing, since its path may be derived from one of theirs.
        """
        if self.files:
            raise FileNotFoundError(errno.ENOENT, os.strerror(errno.ENOENT), file)
        Path(file).stat()

    def held_files(self) -> bytes | None:
        """Returns which shared files are in place, for `FileSupply.note_held`."""
        return pack_mask(self.files.present) if self.files else None


class HostedCopy:
    """Holds the data set, the files and the modules of one copy.

    `fetch_setup`, `begin` and `fetch_job` run in the fetching thread, and the rest in the main one.
    """

    def __init__(self, worker: WorkerResources, master: str) -> None:
        self._worker, self.master = worker, master
        self.feed = DataFeed(worker.disk_cache, worker.folder, worker.waiting)
        self._setup: CopySetup | None = None
        self._files: JobFiles | None = None
        # The sources of the user's own modules, for loader processes.
        self._modules: tuple[Ref | None, bytes] = None, b""
        self._dataset = b""

    def fetch_setup(self, setup: CopySetup, modules: Ref, inputs: JobInputs) -> None:
        """Fetches the data set's pickle, and the listings of its folders."""
        worker, self._setup = self._worker, setup
        pieces = setup.data.pieces if setup.data else []
        self._dataset = bytes(worker.disk_cache.assemble(pieces, inputs.fetch))
        if setup.has_loader_processes and self._modules[0] != modules:
            self._modules = modules, bytes(inputs.fetch([modules])[modules])
        self._files = worker.tasks.mirrors.open(setup.shared, inputs.ask) if setup.shared else None

    def begin(self) -> None:
        """Gives the loader the data set of the last `fetch_setup`."""
        assert self._setup
        paths = self._files.paths if self._files else None
        self.feed.begin_epoch(self._setup, self._dataset, self._modules[1], paths)
        self._dataset = b""

    def fetch_job(self, modules: Ref, needed: FileNumbers | None, inputs: JobInputs) -> JobContext:
        """Pulls the `needed` shared files, or with None all of them."""
        assert self._setup
        if files := self._files:
            if needed is not None:
                files.hide_outdated()
            files.pull(needed, inputs.ask)
        importer = self._worker.tasks.importer(modules, inputs)
        device = self._worker.device.for_dtypes(self._setup.dtypes)
        return JobContext(importer, self._setup, device, files, not files or files.is_complete)

    @contextlib.contextmanager
    def entered(self, context: JobContext) -> Iterator[Any]:
        """Gives the main thread the master's modules, settings and shared files."""
        state = self._worker.tasks.process_state
        with state.of_master(context.importer, "float32", context.files):
            precision.apply(context.setup.precision, is_gpu=context.device.is_gpu)
            os.environ.update(context.setup.environment)
            os.environ["KERAS_TORCH_DEVICE"] = str(context.device.torch)
            for file in context.setup.unshared:
                context.require(file)
            yield

    def reading(self, data: JobData, context: JobContext) -> AbstractContextManager[Iterator[Any]]:
        """Gives a job's batches. Use it within `entered`."""
        roots = context.paths.roots if context.paths else ()
        return self.feed.read_ahead.reading(data, context.device, roots)
