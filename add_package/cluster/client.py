"""The `Cluster` that a program holds."""

import contextlib
import os
import threading
import weakref
from collections.abc import Callable
from typing import Self

from add_package.broker import roster
from add_package.broker.address import Address
from add_package.broker.link import Link
from add_package.broker.master_queue import MasterQueue
from add_package.errors import Error


class Cluster:
    """A connection to a set of workers. Get one from `local` or `connect`."""

    def __init__(self, address: Address, stop_processes: Callable[[], None] | None = None) -> None:
        self._address = address
        self._queue = MasterQueue(address)
        self._closer = weakref.finalize(self, _close, self._queue, stop_processes, os.getpid())
        self._shutting_down = threading.Lock()

    def workers(self) -> list[roster.Worker]:
        """The live workers, each with `name`, `host`, `pid` and `device`."""
        if not self._closer.alive:
            return []
        with contextlib.closing(Link(self._address, timeout=8)) as link:
            return [worker for worker in roster.read(link) if worker.ready]

    def shutdown(self, wait: bool = True, *, cancel_futures: bool = False) -> None:
        """Ends the processes that `local` started. A cluster that was connected to goes on."""
        with self._shutting_down:
            self._closer()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.shutdown()

    def __reduce__(self) -> tuple[object, ...]:
        raise Error("A Cluster cannot be pickled. Call ap.connect() in the other process.")

    def __repr__(self) -> str:
        count = sum(worker.ready for worker in self._queue.workers)
        state = f"{count} worker{'s' * (count != 1)}" if self._closer.alive else "shut down"
        return f"<Cluster at {self._address}, {state}>"


def _close(queue: MasterQueue, stop_processes: Callable[[], None] | None, owner: int) -> None:
    if os.getpid() != owner:
        return  # A forked child is exiting.
    try:
        queue.close()
    finally:
        if stop_processes:
            stop_processes()
