"""Round jobs: an order for one copy, answered with a report or with why there is none."""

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
from add_package.training.messages import Order, RoundDone, RoundFailed, RoundJob
from add_package.training.replica.data_feed import Samples, Supply
from add_package.training.replica.replica import Diverged, Replica
from add_package.training.replica.weight_checks import NotItsWeights
from add_package.wire import pickling
from add_package.wire.blob import Ref
from add_package.worker.handler import Handler, JobInputs, LiveDigests, Output


@dataclass
class _Copy:
    master: str
    replica: Replica
    samples: Samples
    # The number of the order that must run next.
    serial: int = 0
    # By number, those that were fetched and have not run. One that is handed back comes again.
    supplies: dict[int, Supply] = field(default_factory=dict)
    # The source of the user's own modules, for loader processes.
    modules: tuple[Ref | None, bytes] = (None, b"")


class _Prepared(NamedTuple):
    modules: Importer
    order: Order
    script: bytearray


class RoundHandler(Handler[RoundJob, _Prepared | RoundFailed]):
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
        """A round runs the user's code, so it gets the surroundings of a task. `folder` is for the
        files of loader processes, and `waiting` encloses each long wait for one."""
        self._id, self._device, self._disk_cache, self._tasks = worker_id, device, disk_cache, tasks
        self._folder, self._waiting = folder, waiting
        self._copies: dict[bytes, _Copy] = {}

    def sweep(self, live_digests: LiveDigests) -> None:
        """Drops the copies that their master has let go of, and ends their loader processes."""
        live = functools.cache(live_digests)
        for key, copy in list(self._copies.items()):
            if key not in (live(copy.master) or ()):
                self._drop(key)

    def prepare(self, job: RoundJob, inputs: JobInputs) -> _Prepared | RoundFailed:
        """Fetches the round's order, and sets its batches loading."""
        key, serial, fetch = job.replica, job.serial, inputs.fetch
        if job.worker != self._id:
            return RoundFailed("lost")
        if serial == 0 and key not in self._copies:
            if lack := torch_compat.lacking("train_epoch"):
                return RoundFailed("error", lack)
            samples = Samples(self._disk_cache, self._folder, self._waiting)
            self._copies[key] = _Copy(inputs.master, Replica(self._device), samples)
        copy = self._copies.get(key)
        if not copy or not 0 <= serial - copy.serial <= len(copy.supplies):
            return RoundFailed("lost")
        order: Order = pickling.loads(fetch([job.order])[job.order])
        script = data = bytearray()
        if opening := order.opening:
            script = self._disk_cache.assemble(opening.script, fetch)
            data = self._disk_cache.assemble(opening.data.pieces if opening.data else [], fetch)
            if opening.has_loader_processes and copy.modules[0] != job.modules:
                copy.modules = job.modules, bytes(fetch([job.modules])[job.modules])
        modules = self._tasks.importer(job.modules, inputs)
        if serial not in copy.supplies:
            try:
                if opening:
                    copy.samples.open(opening, bytes(data), copy.modules[1])
                    copy.samples.tidy_disk_cache(opening)
                copy.supplies[serial] = copy.samples.supply(order)
            except Exception as error:
                return _describe(error)
            finally:
                if self._copies.get(key) is not copy:  # The round before has failed meanwhile.
                    copy.samples.close()
        return _Prepared(modules, order, script)

    def compute(self, job: RoundJob, prepared: _Prepared | RoundFailed) -> Output:
        """Trains the round's batches. After any failure, the replica is dropped."""
        copy = self._copies.get(job.replica)
        if isinstance(prepared, RoundFailed):
            return self._fail(job.replica, prepared)
        if not copy or copy.serial != job.serial:
            return self._fail(job.replica, RoundFailed("lost"))
        (modules, order, script), supply = prepared, copy.supplies[job.serial]
        try:
            with self._tasks.process_state.of_master(modules, "float32"):
                if order.opening:
                    for other in list(self._copies.values()):
                        other.samples.close_files()  # This epoch's data set may open the same.
                    copy.replica.open(order.opening, script)
                report = copy.replica.train(order, supply)
                payload = pickling.dumps(report, is_reply=True).snapshot()
        except (Exception, SystemExit) as error:
            return self._fail(job.replica, _describe(error))
        supply.batches.cancel()  # These are the ones that it did not get to.
        copy.serial += 1
        del copy.supplies[job.serial]
        return Output(RoundDone(copy.samples.take_incidents()), payload)

    def _fail(self, key: bytes, failure: RoundFailed) -> Output:
        copy = self._copies.get(key)
        incidents = copy.samples.take_incidents() if copy else []
        self._drop(key)
        return Output(replace(failure, incidents=incidents))

    def _drop(self, key: bytes) -> None:
        if copy := self._copies.pop(key, None):
            copy.samples.close()


def _describe(error: BaseException) -> RoundFailed:
    if isinstance(error, Diverged):
        return RoundFailed("diverged")
    traceback.print_exception(error)  # To `add-package logs`.
    is_ours = isinstance(error, LoadingFailed | NotItsWeights)
    text = str(error) if is_ours else f"{type(error).__name__}: {error}"
    lacks_file = error.lacks_file if isinstance(error, LoadingFailed) else False
    text = text[:1000].encode(errors="replace").decode()
    return RoundFailed(
        "files" if lacks_file or isinstance(error, FileNotFoundError) else "error", text
    )
