"""Runs round jobs on a worker, and owns that worker's replicas."""

import functools
import traceback
from dataclasses import dataclass, field
from pathlib import Path
from typing import NamedTuple

import torch
from msgspec.structs import replace

from add_package import torch_compat
from add_package.data.loaders import LoadingFailed, Waiting
from add_package.storage.disk_cache import DiskCache
from add_package.tasks.importer import Importer
from add_package.tasks.task_handler import TaskHandler
from add_package.training.messages import RoundDone, RoundFailed, RoundJob, RoundRequest
from add_package.training.replica.data_feed import DataFeed, RoundData
from add_package.training.replica.replica import Diverged, Replica
from add_package.training.replica.weight_checks import WrongWeights
from add_package.wire import pickling
from add_package.wire.blob import Ref
from add_package.worker.handler import Handler, JobInputs, LiveDigests, Output


@dataclass
class _HostedReplica:
    """All that a worker keeps for one replica."""

    master: str
    feed: DataFeed
    # It is None until the first round runs.
    replica: Replica | None = None
    # The number of the round that must run next.
    serial: int = 0
    # By number, the rounds that were fetched and have not run. One that is handed back comes again.
    fetched: dict[int, RoundData] = field(default_factory=dict)
    # The sources of the user's own modules, for loader processes.
    modules: tuple[Ref | None, bytes] = (None, b"")


class _PreparedRound(NamedTuple):
    """What the fetching thread hands to the main thread."""

    importer: Importer
    request: RoundRequest
    # The assembled `EpochSetup.model`, if the request has a setup.
    model: bytearray


class RoundHandler(Handler[RoundJob, _PreparedRound | RoundFailed]):
    """Runs each replica's rounds in order. After a gap or any failure, it drops the replica."""

    job_types = (RoundJob,)

    def __init__(
        self,
        worker_id: str,
        device: torch.device,
        disk_cache: DiskCache,
        tasks: TaskHandler,
        folder: Path,
        waiting: Waiting,
    ) -> None:
        """A round runs the user's code, so it gets the process state of a task. `folder` is for the
        files of loader processes, and `waiting` encloses each long wait for one."""
        self._id, self._device, self._disk_cache, self._tasks = worker_id, device, disk_cache, tasks
        self._folder, self._waiting = folder, waiting
        self._hosted: dict[bytes, _HostedReplica] = {}

    def sweep(self, live_digests: LiveDigests) -> None:
        """Drops the replicas that their master has let go of, and ends their loader processes."""
        live = functools.cache(live_digests)
        for key, hosted in list(self._hosted.items()):
            if key not in (live(hosted.master) or ()):
                self._drop(key)

    def prepare(self, job: RoundJob, inputs: JobInputs) -> _PreparedRound | RoundFailed:
        """Fetches the round's request, and starts loading its batches."""
        key, serial, fetch = job.replica, job.serial, inputs.fetch
        if job.worker != self._id:
            return RoundFailed("lost")
        if serial == 0 and key not in self._hosted:
            if lack := torch_compat.lacking("train_epoch"):
                return RoundFailed("error", lack)
            feed = DataFeed(self._disk_cache, self._folder, self._waiting)
            self._hosted[key] = _HostedReplica(inputs.master, feed)
        hosted = self._hosted.get(key)
        if not hosted or not 0 <= serial - hosted.serial <= len(hosted.fetched):
            return RoundFailed("lost")
        request: RoundRequest = pickling.loads(fetch([job.request])[job.request])
        model = dataset = bytearray()
        if setup := request.setup:
            model = self._disk_cache.assemble(setup.model, fetch)
            dataset = self._disk_cache.assemble(setup.data.pieces if setup.data else [], fetch)
            if setup.has_loader_processes and hosted.modules[0] != job.modules:
                hosted.modules = job.modules, bytes(fetch([job.modules])[job.modules])
        importer = self._tasks.importer(job.modules, inputs)
        if serial not in hosted.fetched:
            try:
                if setup:
                    hosted.feed.begin_epoch(setup, bytes(dataset), hosted.modules[1])
                hosted.fetched[serial] = hosted.feed.load(request)
            except Exception as error:
                return _describe(error)
            finally:
                if self._hosted.get(key) is not hosted:  # The round before has failed meanwhile.
                    hosted.feed.close()
        return _PreparedRound(importer, request, model)

    def compute(self, job: RoundJob, prepared: _PreparedRound | RoundFailed) -> Output:
        """Trains the round's batches. An epoch's first round builds the replica first."""
        hosted = self._hosted.get(job.replica)
        if isinstance(prepared, RoundFailed):
            return self._fail(job.replica, prepared)
        if not hosted or hosted.serial != job.serial:
            return self._fail(job.replica, RoundFailed("lost"))
        (importer, request, model), data = prepared, hosted.fetched[job.serial]
        try:
            with self._tasks.process_state.of_master(importer, "float32"):
                if request.setup:
                    for other in list(self._hosted.values()):
                        other.feed.close_files()  # This epoch's data set may open the same.
                    hosted.replica = Replica(self._device, request.setup, model, hosted.replica)
                assert hosted.replica
                report = hosted.replica.train(request, data)
                payload = pickling.dumps(report, is_reply=True).snapshot()
        except (Exception, SystemExit) as error:
            return self._fail(job.replica, _describe(error))
        data.batches.cancel()  # These are the ones that it did not get to.
        hosted.serial += 1
        del hosted.fetched[job.serial]
        return Output(RoundDone(hosted.feed.take_incidents()), payload)

    def _fail(self, key: bytes, failure: RoundFailed) -> Output:
        hosted = self._hosted.get(key)
        incidents = hosted.feed.take_incidents() if hosted else []
        self._drop(key)
        return Output(replace(failure, incidents=incidents))

    def _drop(self, key: bytes) -> None:
        if hosted := self._hosted.pop(key, None):
            hosted.feed.close()


def _describe(error: BaseException) -> RoundFailed:
    if isinstance(error, Diverged):
        return RoundFailed("diverged")
    traceback.print_exception(error)  # It goes to `add-package logs`.
    is_ours = isinstance(error, LoadingFailed | WrongWeights)
    text = str(error) if is_ours else f"{type(error).__name__}: {error}"
    lacks_file = isinstance(error, FileNotFoundError)
    lacks_file |= isinstance(error, LoadingFailed) and error.lacks_file
    return RoundFailed(
        "files" if lacks_file else "error", text[:1000].encode(errors="replace").decode()
    )
