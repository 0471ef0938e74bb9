"""The `Cluster` that a program holds."""

import atexit
import contextlib
import html
import os
import sys
import threading
import weakref
from collections.abc import Callable
from concurrent.futures import Executor
from itertools import count
from pathlib import Path
from typing import Self

from add_package.broker import roster
from add_package.broker.address import Address
from add_package.broker.connection import RedisConnection
from add_package.broker.master_queue import MasterQueue
from add_package.errors import Error
from add_package.tasks.executor import DEFAULTS, TaskExecutor, check_settings
from add_package.tasks.futures import FutureRegistry
from add_package.tasks.task_codec import TaskCodec
from add_package.wire.pickling import Handle

# Oldest first.
_clusters: list[weakref.ref["Cluster"]] = []
_blocks = count(1)


class Cluster(TaskExecutor):
    """A `concurrent.futures.Executor` over a set of workers. Get one from `local` or `connect`."""

    def __init__(
        self,
        address: Address,
        stop_processes: Callable[[], None] | None = None,
        spool: Path | None = None,
        has_ended: Callable[[], bool] = lambda: False,
    ) -> None:
        """`has_ended` tells cheaply whether the workers and their Redis are gone for good."""
        self._address, self._has_ended = address, has_ended
        self._is_local = stop_processes is not None
        # Whether it was opened for calls that name no cluster, and not by the program.
        self._is_implicit = False
        # Once it is in a `with` block: the thread that entered it, and a number that tells when.
        self._block: tuple[int, int] | None = None
        self._queue = MasterQueue(address)
        super().__init__(
            FutureRegistry(self._queue, TaskCodec(self._queue.host_cache if spool else None)),
            DEFAULTS,
            parent=None,
        )
        self._pid = os.getpid()
        self._closer = weakref.finalize(self, _close, self._registry, stop_processes, self._pid)
        self._closing = threading.Lock()
        _clusters.append(weakref.ref(self, _clusters.remove))
        # Registered after the finalizers' own hook, so that it runs before them.
        atexit.unregister(_finish_tasks)
        atexit.register(_finish_tasks)

    def __enter__(self) -> Self:
        self._block = threading.get_ident(), next(_blocks)
        return self

    def workers(self) -> list[roster.Worker]:
        """The live workers, each with `name`, `host`, `pid` and `device`."""
        if not self._closer.alive:
            return []
        with contextlib.closing(RedisConnection(self._address, timeout=8)) as link:
            return [worker for worker in roster.read(link) if worker.ready]

    def put(self, value: object) -> Handle:
        """Stores `value` as it is now. The handle arrives in a task as the value, from any depth
        of its arguments. It crosses to each host once, and is freed with the handle."""
        self._check()
        return self._codec.put(value)

    def options(
        self, *, retries: int | None = None, time_limit: float | None = None, gpu: bool = False
    ) -> Executor:
        """An Executor on the same workers, whose tasks have these settings.

        Args:
            retries: How often a task runs again after it took down its worker. By default, 4.
            time_limit: The seconds that a task may run before it is stopped, and fails.
            gpu: Only workers that have a GPU take the tasks.
        """
        self._check()
        settings = check_settings(retries, time_limit, gpu)
        return TaskExecutor(self._registry, settings, parent=self)

    def shutdown(self, wait: bool = True, *, cancel_futures: bool = False) -> None:
        """After this object's tasks, ends the processes that `local` started. A cluster that was
        connected to goes on."""
        super().shutdown(wait, cancel_futures=cancel_futures)
        if self._unfinished():  # A daemon: if the program ends first, `_finish_tasks` decides.
            threading.Thread(target=self.shutdown, name="add_package shutdown", daemon=True).start()
            return
        with self._closing:
            self._closer()

    def __reduce__(self) -> tuple[object, ...]:
        raise Error(
            "A Cluster cannot be pickled. A task must not wait for other tasks; any other "
            "process can call ap.connect()."
        )

    def __repr__(self) -> str:
        size = len(self._known_workers())
        state = f"{size} worker{'s' * (size != 1)}" if self._closer.alive else "shut down"
        return f"<Cluster at {self._address}, {state}>"

    def _repr_html_(self) -> str:
        def row(tag: str, *cells: object) -> str:
            texts = (html.escape(str(cell)) for cell in cells)
            return "<tr>" + "".join(f"<{tag}>{text}</{tag}>" for text in texts) + "</tr>"

        rows = [
            row("td", w.name, w.host, w.device, w.threads, w.pid, w.jobs_done)
            for w in self._known_workers()
        ]
        head = row("th", "Worker", "Host", "Device", "Threads", "Process", "Jobs done")
        table = f"<table><thead>{head}</thead><tbody>{''.join(rows)}</tbody></table>"
        return f"<div><b>{html.escape(repr(self)[1:-1])}</b>{table if rows else ''}</div>"

    def _known_workers(self) -> list[roster.Worker]:
        """As of the latest heartbeat: showing a cluster must not wait for Redis, nor fail."""
        workers = self._queue.workers if self._closer.alive else []
        return [worker for worker in workers if worker.ready and not worker.is_relief]


def open_clusters() -> list[Cluster]:
    """Returns the clusters that the program has opened and still holds, the preferred one first.

    That is the innermost `with` block of this thread, then that of any thread, then the newest.
    """

    def rank(cluster: Cluster) -> tuple[bool, int]:
        thread, number = cluster._block or (None, 0)
        return thread == threading.get_ident(), number

    opened = (c for c in _own_clusters() if not (c._is_shut_down or c._is_implicit))
    return sorted(opened, key=rank)[::-1]


def _own_clusters() -> list[Cluster]:
    """Leaves out those that a fork has inherited."""
    return [c for ref in _clusters.copy() if (c := ref()) and c._pid == os.getpid()]


def _finish_tasks() -> None:
    """A script that ends waits for its tasks, as with the standard executors. One that ends with
    an exception, or is interactive, does not."""
    if not hasattr(sys, "last_value") and not hasattr(sys, "ps1"):
        for cluster in _own_clusters():
            cluster.shutdown()


def _close(registry: FutureRegistry, stop_processes: Callable[[], None] | None, owner: int) -> None:
    if os.getpid() != owner:
        return  # A forked child is exiting.
    try:
        registry.queue.close()
        registry.close()
    finally:
        if stop_processes:
            stop_processes()
