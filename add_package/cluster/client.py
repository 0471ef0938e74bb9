"""Defines `Cluster`, a program's handle on its workers, and tracks the ones that are open."""

import atexit
import contextlib
import html
import os
import subprocess
import sys
import threading
import weakref
from concurrent.futures import Executor
from itertools import count
from typing import Self

from add_package import system
from add_package.broker import roster
from add_package.broker.address import Address
from add_package.broker.connection import RedisConnection
from add_package.broker.master_queue import MasterQueue
from add_package.cluster import state
from add_package.errors import Error
from add_package.tasks.executor import TaskExecutor, check_options
from add_package.tasks.futures import FutureRegistry
from add_package.tasks.task_codec import TaskCodec, TaskOptions
from add_package.wire.pickling import Handle

# The process behind `local`, which runs the workers and their Redis.
Daemon = subprocess.Popen[bytes]

# The daemon stops its workers and Redis within seconds. Only one that hangs is killed after this.
_STOP_SECONDS = 15

# This process's clusters, the oldest first.
_clusters: list[weakref.ref["Cluster"]] = []
_blocks = count(1)


class Cluster(TaskExecutor):
    """A `concurrent.futures.Executor` over a set of workers. Get one from `local` or `connect`."""

    def __init__(
        self, address: Address, daemon: Daemon | None = None, *, is_private: bool = False
    ) -> None:
        """The cluster owns `daemon`. If it `is_private`, no other computer's worker can join it,
        so large arguments can go through files."""
        self._address, self._daemon = address, daemon
        self._ran_here = not daemon and _runs_here(address) is True
        # Whether it was opened for calls that name no cluster, and not by the program.
        self._is_implicit = False
        # Once it is in a `with` block: the thread that entered it, and a number that tells when.
        self._block: tuple[int, int] | None = None
        self._queue = MasterQueue(address)
        host_cache = self._queue.host_cache if is_private else None
        codec = TaskCodec(self._queue.id, self._queue.status, host_cache)
        super().__init__(FutureRegistry(self._queue, codec), TaskOptions(), parent=None)
        self._pid = os.getpid()
        self._closer = weakref.finalize(self, _close, self._registry, daemon, self._pid)
        self._closing = threading.Lock()
        _clusters.append(weakref.ref(self, _clusters.remove))
        # Registered after the finalizers' own hook, so that it runs before them.
        atexit.unregister(_finish_tasks)
        atexit.register(_finish_tasks)

    def __enter__(self) -> Self:
        self._block = threading.get_ident(), next(_blocks)
        return self

    def workers(self) -> list[roster.Worker]:
        """Returns the live workers, each with `name`, `host`, `pid` and `device`."""
        if not self._closer.alive:
            return []
        with contextlib.closing(RedisConnection(self._address, timeout=8)) as connection:
            return [worker for worker in roster.read(connection) if worker.ready]

    def put(self, value: object) -> Handle:
        """Stores `value` as it is now, and returns a handle for it.

        The handle arrives in a task as the value, from any depth of its arguments. The value
        crosses to each host once, and is freed with the handle.
        """
        self._check()
        return self._registry.codec.put(value)

    def options(
        self, *, retries: int | None = None, time_limit: float | None = None, gpu: bool = False
    ) -> Executor:
        """Returns an Executor on the same workers, whose tasks have these settings.

        Args:
            retries: How often a task runs again after it took down its worker. By default, 4.
            time_limit: The seconds that a task may run before it is stopped, and fails.
            gpu: Only workers that have a GPU take the tasks.
        """
        self._check()
        return TaskExecutor(self._registry, check_options(retries, time_limit, gpu), parent=self)

    def shutdown(self, wait: bool = True, *, cancel_futures: bool = False) -> None:
        """Takes no more tasks, and after the last one ends the processes that `local` started.

        A cluster that was connected to goes on.
        """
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
        status = f"{size} worker{'s' * (size != 1)}" if self._closer.alive else "shut down"
        return f"<Cluster at {self._address}, {status}>"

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

    def _has_ended(self) -> bool:
        """Says cheaply whether the workers and their Redis are gone for good."""
        if self._daemon:
            return self._daemon.poll() is not None
        return self._ran_here and _runs_here(self._address) is False

    def _known_workers(self) -> list[roster.Worker]:
        """Returns the last heartbeat's workers, since showing a cluster must not wait or fail."""
        workers = self._queue.workers if self._closer.alive else []
        return [worker for worker in workers if worker.is_available]


def open_clusters() -> list[Cluster]:
    """Returns the clusters that the program has opened and still holds, the preferred one first.

    That is the innermost `with` block of this thread, then that of any thread, then the newest.
    """

    def rank(cluster: Cluster) -> tuple[bool, int]:
        thread, number = cluster._block or (None, 0)
        return thread == threading.get_ident(), number

    opened = (c for c in _own_clusters() if not (c._is_shut_down or c._is_implicit))
    return sorted(opened, key=rank)[::-1]


def stop_daemon(daemon: Daemon) -> None:
    """Asks the local daemon to end, and kills whatever is left of it."""
    with contextlib.suppress(OSError, subprocess.TimeoutExpired):
        daemon.communicate(b"\n", timeout=_STOP_SECONDS)
    system.kill_tree(daemon)


def _runs_here(address: Address) -> bool | None:
    """Says whether this is the cluster that `up` started here, or None if its state is damaged."""
    try:
        return state.running_key() == address.key
    except Error:
        return None


def _own_clusters() -> list[Cluster]:
    """Returns the live `Cluster` objects, without those that a fork has inherited."""
    return [c for ref in _clusters.copy() if (c := ref()) and c._pid == os.getpid()]


def _finish_tasks() -> None:
    """Waits for the tasks when a script ends, as the standard executors do.

    A script that ends with an exception, or is interactive, does not wait.
    """
    if not hasattr(sys, "last_value") and not hasattr(sys, "ps1"):
        for cluster in _own_clusters():
            cluster.shutdown()


def _close(registry: FutureRegistry, daemon: Daemon | None, owner: int) -> None:
    """Closes a cluster, once: at its shutdown, its collection, or the program's end."""
    if os.getpid() != owner:
        return  # A forked child is exiting.
    try:
        registry.queue.close()
        registry.close()
    finally:
        if daemon:
            stop_daemon(daemon)
