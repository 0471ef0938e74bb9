"""The main loop of every supervisor: that of `ap.local()`, of a host, and of the center."""

import contextlib
import queue
from collections.abc import Callable, Iterator
from concurrent.futures import Future
from typing import Any

from add_package import system

# The pause between ticks is the longest that a worker's death goes unnoticed. It is shorter while
# someone waits for the workers to start. Shorter pauses would cost an idle host more CPU time.
_PAUSE_SECONDS, _STARTING_PAUSE_SECONDS = 0.2, 0.1


class SupervisorLoop:
    """Paces the main thread until the process is asked to end, by a signal or by `stop`."""

    def __init__(self) -> None:
        self._is_stopped = False
        self._calls: queue.SimpleQueue[tuple[Callable[[], Any], Future[Any]]] = queue.SimpleQueue()
        system.on_termination(self.stop)

    def stop(self) -> None:
        """Ends the loop after the current tick. Any thread or signal handler may call it."""
        self._is_stopped = True
        self._calls.put((lambda: None, Future()))

    def call(self, function: Callable[[], Any]) -> Any:
        """Runs `function` between two ticks on the main thread, which owns the child processes."""
        self._calls.put((function, future := Future[Any]()))
        return future.result()

    def ticks(self, tick: Callable[[], bool]) -> Iterator[None]:
        """Calls `tick` several times a second, and yields after each call.

        `tick` returns whether all workers are ready. The caller's loop body checks for its own
        reasons to end.
        """
        while not self._is_stopped:
            pause = _PAUSE_SECONDS if tick() else _STARTING_PAUSE_SECONDS
            yield
            with contextlib.suppress(queue.Empty):
                function, future = self._calls.get(timeout=pause)
                try:
                    future.set_result(function())
                except Exception as error:
                    future.set_exception(error)
