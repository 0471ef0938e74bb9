"""Keeps a host's workers running, and sends their heartbeats.

It is a process of its own, so a worker that is busy cannot starve its heartbeat, and one that has
crashed cannot fake it.
"""

import contextlib
import logging
import time
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any

from add_package import system
from add_package.broker import roster
from add_package.broker.address import Address
from add_package.broker.connection import CommandRefused, RedisConnection
from add_package.broker.worker_queue import Claim, WorkerQueue
from add_package.errors import Error, RedisUnavailable
from add_package.wire.signing import new_id
from add_package.worker.device_assignment import assign, hardware_without_gpus
from add_package.worker.process_handle import ProcessFailure, ProcessHandle

log = logging.getLogger(__name__)

_HEARTBEAT_SECONDS = 1.0
_MAX_BACKOFF_SECONDS = 60.0
# Between tries to create a process. A try that fails costs nothing, unlike an import of torch.
_NO_ROOM_SECONDS = 1.0
# From then on, a task is stopped if nobody wants it, and counts as holding its worker.
_LONG_TASK_SECONDS = 1.0
# A process that has not beaten for this long is held by a task that keeps the GIL.
_SILENT_SECONDS = 3.0
_RELIEF_IDLE_SECONDS = 30.0


@dataclass
class _Post:
    """A worker's name, which outlasts its processes."""

    name: str
    child: ProcessHandle | None = None
    failed_starts: int = 0
    restart_at: float = 0.0
    # Why its latest start failed, until one succeeds; and the id under which masters hear that.
    failure: str = ""
    failure_id: str = field(default_factory=new_id)


def _likely_count(devices: Sequence[str]) -> int:
    """Only a worker can count the GPUs. A good guess lets all import torch at the same time."""
    if list(devices) != ["cpu"] and (devices or system.may_have_gpu()):
        return 1
    return len(assign(hardware_without_gpus(), None, []))


class Supervisor:
    """Its owner calls `tick` every `pause` seconds."""

    def __init__(
        self,
        address: Address,
        host: str,
        workers: int | None,
        devices: Sequence[str],
        *,
        is_at_center: bool,
        shares_host_cache: bool,
    ) -> None:
        self._address, self._host = address, host
        self._host_cache = system.temporary_folder()
        self._settings = {
            "url": address.url(),
            "workers": workers,
            "devices": list(devices),
            "is_at_center": is_at_center,
            "shares_host_cache": shares_host_cache,
            "host_cache": self._host_cache.name,
        }
        # Runs tiles while long tasks hold all the others. Nothing else would ever free a worker.
        self._relief = _Post(f"{host}-relief")
        self._tiles_starve = False
        self._link = RedisConnection(address, timeout=8)
        count = workers or _likely_count(devices)
        self._posts = [_Post(f"{host}-{index}") for index in range(count)]
        self._announced: list[roster.Worker] = []
        self._last_tick = self._next_heartbeat = time.monotonic()
        self._refusal: str | None = None
        # What the latest worker to start found out about torch and the GPUs.
        self.facts: dict[str, Any] = {}

    @property
    def failure(self) -> str | None:
        """Says why a worker cannot start or join, for as long as one cannot."""
        return next((post.failure for post in self._posts if post.failure), self._refusal)

    @property
    def is_ready(self) -> bool:
        """Whether all workers are ready, and the cluster knows."""
        return sum(worker.ready for worker in self.workers) == len(self._posts)

    @property
    def workers(self) -> list[roster.Worker]:
        return [worker for worker in self._announced if not (worker.is_relief or worker.failure)]

    @property
    def pause(self) -> float:
        return 0.2 if self.is_ready else 0.1

    def tick(self) -> None:
        now = time.monotonic()
        elapsed, self._last_tick = min(now - self._last_tick, 1.0), now
        is_heartbeat = now >= self._next_heartbeat
        for index, post in enumerate([*self._posts, self._relief]):
            if post.child and (verdict := post.child.examine(elapsed)):
                self._bury(post, post.child, verdict)
            if post.child and is_heartbeat:
                self._check_task(post, post.child)
            is_relief = post is self._relief
            if (
                not post.child
                and now >= post.restart_at
                and (not is_relief or self._needs_relief())
            ):
                self._start(post, {**self._settings, "index": index, "is_relief": is_relief})
            if post.child and post.child.is_ready:
                post.failed_starts, post.failure, self.facts = 0, "", post.child.facts
        self._resize(self.facts.get("count", len(self._posts)))
        relief = self._relief.child
        if relief and relief.is_ready and not relief.job and relief.on_job > _RELIEF_IDLE_SECONDS:
            self._dismiss(self._relief)
        # A restarting worker is listed, so that masters wait. One that cannot start says why.
        posts = [*self._posts, self._relief]
        workers = [p.child.describe() for p in posts if p.child and not p.failed_starts]
        workers += [
            roster.Worker(post.name, self._host, 0, "", post.failure_id, failure=post.failure)
            for post in self._posts
            if post.failure
        ]
        if workers != self._announced or is_heartbeat:
            self._announce(workers)

    def stop(self) -> None:
        for post in (*self._posts, self._relief):
            self._dismiss(post)
        self._announce([])
        self._link.close()
        self._host_cache.cleanup()

    def _start(self, post: _Post, settings: dict[str, Any]) -> None:
        try:
            post.child = ProcessHandle(self._host, post.name, settings)
        except Error as error:
            self._note_failure(post, f"could not start: {error}")
            post.restart_at = time.monotonic() + _NO_ROOM_SECONDS
        else:
            if not post.failed_starts:
                post.failure = ""

    def _note_failure(self, post: _Post, cause: str) -> None:
        failure = f"Worker {post.name} {cause}"
        if failure != post.failure:
            # At the first start, whoever waits for the workers reports it.
            log.log(logging.WARNING if self.facts else logging.INFO, "%s", failure)
        post.failure = failure

    def _dismiss(self, post: _Post) -> Claim | None:
        """Returns the job that it was on."""
        child, post.child = post.child, None
        return child.end() if child else None

    def _needs_relief(self) -> bool:
        children = (post.child for post in self._posts)
        return self._tiles_starve and all(child and child.task for child in children)

    def _check_task(self, post: _Post, child: ProcessHandle) -> None:
        if not (task := child.task) or child.on_job < _LONG_TASK_SECONDS:
            return
        with self._speaking_for(child) as queue:
            if child.silent > _SILENT_SECONDS:
                queue.release_all_but(task)
            # It may have ended, and been committed, since it was last seen.
            if not queue.is_wanted(task) and not child.examine(0) and child.task == task:
                log.info("Nobody waits for the task on %s any more. Stopping it.", post.name)
                self._dismiss(post)

    @contextlib.contextmanager
    def _speaking_for(self, child: ProcessHandle) -> Iterator[WorkerQueue]:
        with self._using_redis():
            yield WorkerQueue(self._link, child.name, child.id)

    @contextlib.contextmanager
    def _using_redis(self) -> Iterator[None]:
        """Outlasts a Redis that is away, which masters and agents report, and logs a refusal."""
        with contextlib.suppress(RedisUnavailable):
            try:
                yield
            except CommandRefused as error:
                if str(error) != self._refusal:
                    log.warning("%s", error)
                self._refusal = str(error)

    def _resize(self, count: int) -> None:
        for surplus in self._posts[count:]:
            self._dismiss(surplus)
        missing = range(len(self._posts), count)
        self._posts[count:] = [_Post(f"{self._host}-{index}") for index in missing]

    def _announce(self, workers: list[roster.Worker]) -> None:
        retired = {worker.id for worker in self._announced} - {worker.id for worker in workers}
        with self._using_redis():
            self._tiles_starve = roster.heartbeat(self._link, workers, retired)
            self._announced, self._refusal = workers, None
            self._next_heartbeat = time.monotonic() + _HEARTBEAT_SECONDS

    def _bury(self, post: _Post, child: ProcessHandle, verdict: ProcessFailure) -> None:
        culprit, (cause, is_overrun) = self._dismiss(post), verdict
        if child.is_ready:
            log.warning("Worker %s %s. Starting it again.", post.name, cause)
        else:
            self._note_failure(post, cause)
            post.restart_at = time.monotonic() + min(
                2**post.failed_starts - 1, _MAX_BACKOFF_SECONDS
            )
            post.failed_starts += 1
        # Only this job is charged. The others that it held are taken back when it is retired.
        if culprit and (not is_overrun or culprit == child.job):
            with self._speaking_for(child) as queue:
                queue.report_crash(culprit, cause, is_overrun=is_overrun)
