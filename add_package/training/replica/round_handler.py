"""Round jobs: an order for one copy, answered with a report or with why there is none."""

import functools
import time
import traceback
from collections.abc import Callable
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path
from typing import Any

import torch

from add_package import torch_compat
from add_package.broker.worker_queue import Claim
from add_package.data.loaders import LoadingFailed, Waiting
from add_package.storage.disk_cache import DiskCache
from add_package.tasks.importer import Importer
from add_package.tasks.task_handler import TaskJobs
from add_package.training.messages import Order
from add_package.training.replica.data_feed import Samples, Supply
from add_package.training.replica.replica import Diverged, Replica
from add_package.training.replica.weight_checks import NotItsWeights
from add_package.wire import pickling
from add_package.wire.blob import Ref
from add_package.worker.handler import Compute, Fetch, Finish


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


class RoundJobs:
    def __init__(
        self,
        worker_id: str,
        device: torch.device,
        disk_cache: DiskCache,
        tasks: TaskJobs,
        folder: Path,
        waiting: Waiting,
    ) -> None:
        """A round runs the user's code, so it gets the surroundings of a task. `folder` is for the
        files of loader processes, and `waiting` encloses each long wait for one."""
        self._id, self._device, self._disk_cache, self._tasks = worker_id, device, disk_cache, tasks
        self._folder, self._waiting = folder, waiting
        self._copies: dict[bytes, _Copy] = {}

    def sweep(self, live_digests: Callable[[str], set[bytes] | None]) -> None:
        """Drops the copies that their master has let go of, and ends their loader processes."""
        live = functools.cache(live_digests)
        for key, copy in list(self._copies.items()):
            if key not in (live(copy.master) or ()):
                self._drop(key)

    def prepare(self, claim: Claim, fetch: Fetch) -> Compute:
        """Runs in the fetching thread, and sets the round's batches loading."""
        key, serial = claim.body["copy"], claim.body["serial"]
        if claim.body["worker"] != self._id:
            return partial(_trouble, "lost")
        if serial == 0 and key not in self._copies:
            if lack := torch_compat.lacking("train_epoch"):
                return partial(_trouble, "error", text=lack)
            samples = Samples(self._disk_cache, self._folder, self._waiting)
            self._copies[key] = _Copy(claim.master, Replica(self._device), samples)
        copy = self._copies.get(key)
        if not copy or not 0 <= serial - copy.serial <= len(copy.supplies):
            return partial(self._fail, key, "lost")

        started, ref = time.perf_counter(), Ref(*claim.body["order"])
        order: Order = pickling.loads(fetch([ref])[ref])
        script = data = bytearray()
        if opening := order.opening:
            script = self._disk_cache.assemble(opening.script, fetch)
            data = self._disk_cache.assemble(opening.data.pieces if opening.data else [], fetch)
            if opening.has_loader_processes and copy.modules[0] != (
                ref := Ref(*claim.body["modules"])
            ):
                copy.modules = ref, bytes(fetch([ref])[ref])
        modules = self._tasks.modules_of(claim, fetch)
        seconds = time.perf_counter() - started
        if serial not in copy.supplies:
            try:
                if opening:
                    copy.samples.open(opening, bytes(data), copy.modules[1])
                    copy.samples.tidy_disk_cache(opening)
                copy.supplies[serial] = copy.samples.supply(order)
            except Exception as error:
                return partial(self._fail, key, **_describe(error))
            finally:
                if self._copies.get(key) is not copy:  # The round before has failed meanwhile.
                    copy.samples.close()
        return partial(self._run, claim, modules, order, script, seconds)

    def _run(
        self, claim: Claim, modules: Importer, order: Order, script: bytearray, fetch_seconds: float
    ) -> Finish:
        started, key, serial = time.perf_counter(), claim.body["copy"], claim.body["serial"]
        copy = self._copies.get(key)
        if not copy or copy.serial != serial:
            return self._fail(key, "lost")
        supply = copy.supplies[serial]
        try:
            with self._tasks.process_state.of_master(modules, "float32"):
                if order.opening:
                    for other in list(self._copies.values()):
                        other.samples.close_files()  # This epoch's data set may open the same.
                    copy.replica.open(order.opening, script)
                payload = pickling.dumps(
                    copy.replica.train(order, supply), is_reply=True
                ).snapshot()
        except (Exception, SystemExit) as error:
            return self._fail(key, **_describe(error))
        supply.batches.cancel()  # Those that it did not get to.
        copy.serial += 1
        del copy.supplies[serial]
        body = {
            "seconds": time.perf_counter() - started,
            "fetch_seconds": fetch_seconds,
            "incidents": copy.samples.take_incidents(),
        }
        return lambda: (body, payload)

    def _fail(self, key: bytes, trouble: str, **details: Any) -> Finish:
        copy = self._copies.get(key)
        incidents = copy.samples.take_incidents() if copy else []
        self._drop(key)
        return _trouble(trouble, incidents=incidents, **details)

    def _drop(self, key: bytes) -> None:
        if copy := self._copies.pop(key, None):
            copy.samples.close()


def _describe(error: BaseException) -> dict[str, str]:
    if isinstance(error, Diverged):
        return {"trouble": "diverged"}
    traceback.print_exception(error)  # To `add-package logs`.
    is_ours = isinstance(error, LoadingFailed | NotItsWeights)
    text = str(error) if is_ours else f"{type(error).__name__}: {error}"
    lacks_file = error.lacks_file if isinstance(error, LoadingFailed) else False
    return {
        "trouble": "files" if lacks_file or isinstance(error, FileNotFoundError) else "error",
        "text": text[:1000].encode(errors="replace").decode(),
    }


def _trouble(kind: str, **details: Any) -> Finish:
    return lambda: ({"trouble": kind, **details}, None)
