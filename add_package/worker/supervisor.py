"""Keeps a host's workers running, and sends their heartbeats.

It is a process of its own, so a worker that is busy cannot starve its heartbeat, and one that has
crashed cannot fake it.
"""

import contextlib
import logging
import time
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from add_package import system
from add_package.broker import roster
from add_package.broker.address import Address
from add_package.broker.link import Link
from add_package.broker.worker_queue import WorkerQueue
from add_package.errors import RedisUnavailable
from add_package.worker.assignment import assign, hardware_without_gpus
from add_package.worker.child import Child

log = logging.getLogger(__name__)

_HEARTBEAT_SECONDS = 1.0
_MAX_BACKOFF_SECONDS = 60.0


@dataclass
class _Post:
    """A worker's name, which outlasts its processes."""

    name: str
    child: Child | None = None
    failed_starts: int = 0
    restart_at: float = 0.0


def _likely_count(devices: Sequence[str]) -> int:
    """Only a worker can count the GPUs. A good guess lets all import torch at the same time."""
    if list(devices) != ["cpu"] and (devices or system.may_have_gpu()):
        return 1
    return len(assign(hardware_without_gpus(), None, []))


class Supervisor:
    """Its owner calls `tick` every `pause` seconds."""

    def __init__(
        self, address: Address, host: str, workers: int | None, devices: Sequence[str]
    ) -> None:
        self._address, self._host = address, host
        self._settings = {"url": address.url(), "workers": workers, "devices": list(devices)}
        self._link = Link(address, timeout=8)
        count = workers or _likely_count(devices)
        self._posts = [_Post(f"{host}-{index}") for index in range(count)]
        self._announced: list[roster.Worker] = []
        self._last_tick = self._next_heartbeat = time.monotonic()
        # Why a worker could not start, the last time that one could not.
        self.failure: str | None = None
        # What the latest worker to start found out about torch and the GPUs.
        self.facts: dict[str, Any] = {}

    @property
    def is_ready(self) -> bool:
        """Whether all workers are ready, and the cluster knows."""
        return sum(worker.ready for worker in self._announced) == len(self._posts)

    @property
    def workers(self) -> list[roster.Worker]:
        return self._announced

    @property
    def pause(self) -> float:
        return 0.2 if self.is_ready else 0.1

    def tick(self) -> None:
        now = time.monotonic()
        elapsed, self._last_tick = min(now - self._last_tick, 1.0), now
        for index, post in enumerate(self._posts):
            if post.child and (cause := post.child.examine(elapsed)):
                self._bury(post, post.child, cause)
            if post.child is None and now >= post.restart_at:
                post.child = Child(self._host, post.name, {**self._settings, "index": index})
            if post.child and post.child.is_ready:
                post.failed_starts, self.facts = 0, post.child.facts
        self._resize(self.facts.get("count", len(self._posts)))
        # A restarting worker is listed, so that masters wait for it; one that cannot start is not.
        workers = [p.child.describe() for p in self._posts if p.child and not p.failed_starts]
        if workers != self._announced or now >= self._next_heartbeat:
            self._announce(workers)

    def stop(self) -> None:
        for post in self._posts:
            if post.child:
                post.child.end()
                post.child = None
        self._announce([])
        self._link.close()

    def _resize(self, count: int) -> None:
        for surplus in self._posts[count:]:
            if surplus.child:
                surplus.child.end()
        missing = range(len(self._posts), count)
        self._posts[count:] = [_Post(f"{self._host}-{index}") for index in missing]

    def _announce(self, workers: list[roster.Worker]) -> None:
        retired = {worker.id for worker in self._announced} - {worker.id for worker in workers}
        with contextlib.suppress(RedisUnavailable):
            roster.heartbeat(self._link, workers, retired)
            self._announced = workers
            self._next_heartbeat = time.monotonic() + _HEARTBEAT_SECONDS

    def _bury(self, post: _Post, child: Child, cause: str) -> None:
        post.child, culprit = None, child.end()
        if child.is_ready:
            log.warning("Worker %s %s. Starting it again.", post.name, cause)
        else:
            self.failure = f"Worker {post.name} {cause}"
            log.info("%s", self.failure)
            post.restart_at = time.monotonic() + min(
                2**post.failed_starts - 1, _MAX_BACKOFF_SECONDS
            )
            post.failed_starts += 1
        # Only this job is charged. The others that it held are taken back when it is retired.
        if culprit:
            queue = WorkerQueue(self._address, child.name, child.id, timeout=4)
            with contextlib.suppress(RedisUnavailable), contextlib.closing(queue):
                queue.report_crash(culprit, cause)
