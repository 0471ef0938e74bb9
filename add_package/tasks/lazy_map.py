"""Implements the iterator that `map` returns. It reads its input only some way ahead."""

import threading
import time
from collections import deque
from collections.abc import Callable, Iterable, Iterator, Sized
from concurrent.futures import Future, wait
from itertools import islice
from typing import Any, NamedTuple

from add_package.errors import ShutDown
from add_package.tasks.futures import POLL_SECONDS, FutureRegistry, failed_future
from add_package.tasks.sweep import Sweep

# How many tasks may be submitted and unread. More would keep workers busier behind one slow task,
# and cost the master's memory. An input with a length cannot be endless, and so gets far more.
_AHEAD, _AHEAD_IF_SIZED = 256, 10_000
# The most bytes that their arguments may take. It equals the most that masters keep in Redis.
_AHEAD_BYTES = 256 << 20
# How many tasks a shutdown keeps unfinished beyond those bytes: a few for each of a few workers.
_AHEAD_IF_LARGE = 8


class Sent(NamedTuple):
    """A task that was submitted, and the bytes of its arguments."""

    future: Future[Any]
    size: int


def run_chunk(function: Callable[..., Any], chunk: list[tuple[Any, ...]]) -> list[Any]:
    """Makes several calls as one task. It runs on the worker."""
    return [function(*args) for args in chunk]


class MapInput:
    """Holds the input that a map has left, and the tasks whose results are unread.

    Only the user's threads read the input, because it may belong to one of them.
    """

    def __init__(
        self,
        registry: FutureRegistry,
        name: str,
        send: Callable[[list[tuple[Any, ...]], Sweep], Sent],
        iterables: tuple[Iterable[Any], ...],
        chunksize: int,
        buffersize: int | None,
        open_maps: dict["MapInput", Any],
    ) -> None:
        """`send` submits one chunk of calls. This object leaves `open_maps` when it stops."""
        self.registry, self._send, self._open_maps = registry, send, open_maps
        self.chunksize, self.buffersize = chunksize, buffersize
        self.total = _length(iterables)
        # The caller may change a list once `map` has returned.
        fixed = (list(items) if type(items) is list else items for items in iterables)
        self._input: Iterator[tuple[Any, ...]] | None = zip(*fixed, strict=False)
        self.sent: deque[Sent] = deque()
        self._bytes = 0
        self.sweep = Sweep(registry.queue.status, name, self.total)
        self.has_reader = False
        self._lock = threading.RLock()

    def submit_ahead(self) -> None:
        """Submits tasks until as many are unread as may be."""
        if self._input is None:
            return
        if self.buffersize:
            while len(self.sent) < self.buffersize and self._submit_chunk():
                pass
            return
        # Whatever the limits say, each worker gets a task to run and one to follow it.
        enough = 2 * len(self.registry.queue.workers) + 2
        most = _AHEAD if self.total is None else _AHEAD_IF_SIZED
        while len(self.sent) < enough or (len(self.sent) < most and self._bytes < _AHEAD_BYTES):
            if not self._submit_chunk():
                return
            # The input may be slow, and must not hold back a result that is ready.
            if self.total is None and len(self.sent) >= enough and self.sent[0].future.done():
                return

    def submit_rest(self, *, may_wait: bool) -> None:
        """Submits all that is left. Nobody reads it, but the standard executors do the work too."""
        unfinished = deque(self.sent)
        while self._submit_chunk():
            unfinished.append(self.sent[-1])
            while may_wait and len(unfinished) > (
                _AHEAD_IF_LARGE if self._bytes > _AHEAD_BYTES else _AHEAD
            ):
                oldest = unfinished.popleft()
                while not wait([oldest.future], POLL_SECONDS).done:
                    pass
                self._bytes -= oldest.size

    def pop(self) -> None:
        """Forgets the oldest task, whose result has been read."""
        self._bytes -= self.sent.popleft().size

    def stop(self, error: Exception | None = None) -> None:
        """Reads no more input. The reader gets `error` after the results of what was sent."""
        had_input, self._input = self._input, None
        if error and had_input:
            self.sent.append(Sent(failed_future(error), 0))
        self._open_maps.pop(self, None)
        self.sweep.note_stopped()

    def _submit_chunk(self) -> bool:
        """Submits the next chunk, and says whether there was one."""
        with self._lock:
            chunk: list[tuple[Any, ...]] = []
            failure = None
            try:
                chunk.extend(islice(self._input or (), self.chunksize))
            except Exception as error:
                failure = error
                self.sweep.note_broken_input(error)
            try:
                if chunk:
                    self.sent.append(sent := self._send(chunk, self.sweep))
                    self._bytes += sent.size
            except ShutDown as error:
                failure = error
            if self._input and not (failure or chunk):
                self.sweep.note_end_of_input()
            if failure or not chunk:
                self.stop(failure)
            return bool(chunk)


class MapResults(Iterator[Any]):
    """Yields a map's results in order, and shows its progress."""

    def __init__(self, source: MapInput, timeout: float | None) -> None:
        self._source = source
        self._deadline = None if timeout is None else time.monotonic() + timeout
        self._values: deque[Any] = deque()

    def __next__(self) -> Any:
        source = self._source
        source.has_reader = True
        try:
            while not self._values:
                source.submit_ahead()
                if not source.sent:
                    raise StopIteration
                value = self._wait_for(source.sent[0].future)
                source.pop()
                if source.buffersize:
                    source.submit_ahead()  # The buffer stays full while the caller is busy.
                self._values.extend(value if source.chunksize > 1 else [value])
        except BaseException as error:
            self.close(even_running=isinstance(error, KeyboardInterrupt))
            raise
        return self._values.popleft()

    def _wait_for(self, future: Future[Any]) -> Any:
        """Returns a task's result, or raises its exception or the map's `TimeoutError`."""
        while True:
            self._source.sweep.show()
            left = 1 if self._deadline is None else self._deadline - time.monotonic()
            try:
                error = future.exception(max(min(left, POLL_SECONDS), 0))
            except TimeoutError:
                if left <= 0:
                    raise
            else:
                if isinstance(error, StopIteration):  # It would end the results, in silence.
                    raise RuntimeError("a task raised StopIteration") from error
                return future.result()

    def close(self, *, even_running: bool = False) -> None:
        """Ends the map, and cancels the tasks that have not started, or all with `even_running`."""
        self._source.stop()
        self._source.sweep.close_bar()
        self._values.clear()
        futures = [sent.future for sent in self._source.sent]
        self._source.sent.clear()
        if futures:
            self._source.registry.cancel(futures, even_running=even_running)

    def __del__(self) -> None:
        if self._source.has_reader:
            self.close()
        elif self._source.buffersize:  # Only a reader would have submitted more.
            self._source.stop()


def _length(iterables: tuple[Iterable[Any], ...]) -> int | None:
    """Returns the number of calls in a map, or None if no input has a length."""
    try:
        return min((len(items) for items in iterables if isinstance(items, Sized)), default=None)
    except (TypeError, OverflowError):  # A DataLoader may only pretend to have one.
        return None
