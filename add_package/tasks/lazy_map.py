"""The iterator that `map` returns. It reads its input only some way ahead of its results."""

import threading
import time
from collections import deque
from collections.abc import Callable, Iterable, Iterator, Sized
from concurrent.futures import Future, wait
from itertools import islice
from typing import Any, NamedTuple, Self

from add_package.errors import ShutDown
from add_package.reporting.progress import Progress

# How many tasks may be unread. An input with a length is all submitted, up to a far higher limit.
_AHEAD, _AHEAD_IF_SIZED, _AHEAD_BYTES = 256, 10_000, 256 << 20


class Sent(NamedTuple):
    future: Future[Any]
    size: int


class Channel(NamedTuple):
    """What a map needs of its executor."""

    # Takes the arguments of each call in one chunk.
    send: Callable[[list[tuple[Any, ...]]], Sent]
    cancel: Callable[..., None]
    count_workers: Callable[[], int]


def run_chunk(function: Callable[..., Any], chunk: list[tuple[Any, ...]]) -> list[Any]:
    return [function(*args) for args in chunk]


class Feed:
    """The input that is left, and the tasks whose results are unread. Only threads of the user's
    read the input, which may belong to one of them."""

    def __init__(
        self,
        channel: Channel,
        iterables: tuple[Iterable[Any], ...],
        chunksize: int,
        buffersize: int | None,
        on_end: Callable[[], object],
    ) -> None:
        self.channel, self._chunksize, self._on_end = channel, chunksize, on_end
        # The most tasks that may be unread, if the user has set that.
        self.buffersize = buffersize
        self.total = _length(iterables)
        fixed = (list(items) if type(items) is list else items for items in iterables)
        self._input: Iterator[tuple[Any, ...]] | None = zip(*fixed, strict=False)
        self.sent: deque[Sent] = deque()
        self._bytes = 0
        # Counted by whichever thread completes a future.
        self.finished = 0
        self.is_being_read = False
        self._lock = threading.RLock()

    @property
    def has_input(self) -> bool:
        return self._input is not None

    def top_up(self) -> None:
        if self.buffersize:
            while len(self.sent) < self.buffersize and self._send_one():
                pass
            return
        enough = 2 * self.channel.count_workers() + 2
        most = _AHEAD if self.total is None else _AHEAD_IF_SIZED
        while len(self.sent) < enough or (len(self.sent) < most and self._bytes < _AHEAD_BYTES):
            if not self._send_one():
                return
            # The input may be slow, and must not hold back a result that is ready.
            if self.total is None and len(self.sent) >= enough and self.sent[0].future.done():
                return

    def send_all(self, *, may_wait: bool) -> None:
        """Nobody reads the results, but the standard library would do the work."""
        unfinished = deque(self.sent)
        while self._send_one():
            unfinished.append(self.sent[-1])
            while may_wait and len(unfinished) > (8 if self._bytes > _AHEAD_BYTES else _AHEAD):
                oldest = unfinished.popleft()
                while not wait([oldest.future], 0.2).done:  # On Windows, for Ctrl-C.
                    pass
                self._bytes -= oldest.size

    def pop(self) -> None:
        self._bytes -= self.sent.popleft().size

    def stop(self, error: Exception | None = None) -> None:
        """Reads no more input. The reader gets `error` after the results of what was sent."""
        had_input, self._input = self._input, None
        if error and had_input:
            self.sent.append(Sent(failed(error), 0))
        self._on_end()

    def _send_one(self) -> bool:
        with self._lock:
            chunk: list[tuple[Any, ...]] = []
            failure = None
            try:
                chunk.extend(islice(self._input or (), self._chunksize))
            except Exception as error:
                failure = error
            try:
                if chunk:
                    self._track(self.channel.send(chunk), len(chunk))
            except ShutDown as error:
                failure = error
            if failure or not chunk:
                self.stop(failure)
            return bool(chunk)

    def _track(self, sent: Sent, items: int) -> None:
        def count(_: object) -> None:
            self.finished += items

        self.sent.append(sent)
        self._bytes += sent.size
        sent.future.add_done_callback(count)


class Results(Iterator[Any]):
    def __init__(self, feed: Feed, name: str, is_chunked: bool, timeout: float | None) -> None:
        self._feed, self._is_chunked = feed, is_chunked
        self._deadline = None if timeout is None else time.monotonic() + timeout
        self._values: deque[Any] = deque()
        self._progress = Progress(name, feed.total, "task")

    def __iter__(self) -> Self:
        return self

    def __next__(self) -> Any:
        feed = self._feed
        feed.is_being_read = True
        try:
            while not self._values:
                if feed.has_input:
                    feed.top_up()
                if not feed.sent:
                    raise StopIteration
                value = self._wait_for(feed.sent[0].future)
                feed.pop()
                if feed.buffersize and feed.has_input:
                    feed.top_up()  # The buffer stays full while the caller uses this result.
                self._values.extend(value if self._is_chunked else [value])
        except BaseException as error:
            self.close(even_running=isinstance(error, KeyboardInterrupt))
            raise
        return self._values.popleft()

    def _wait_for(self, future: Future[Any]) -> Any:
        while True:
            self._progress.show(self._feed.finished)
            left = 1 if self._deadline is None else self._deadline - time.monotonic()
            try:
                error = future.exception(max(min(left, 0.2), 0))
            except TimeoutError:
                if left <= 0:
                    raise
            else:
                if isinstance(error, StopIteration):  # It would end the results, in silence.
                    raise RuntimeError("a task raised StopIteration") from error
                return future.result()

    def close(self, *, even_running: bool = False) -> None:
        """Cancels the tasks that have not started."""
        self._feed.stop()
        self._progress.close()
        self._values.clear()
        futures = [sent.future for sent in self._feed.sent]
        self._feed.sent.clear()
        if futures:
            self._feed.channel.cancel(futures, even_running=even_running)

    def __del__(self) -> None:
        if self._feed.is_being_read:
            self.close()


def failed(error: Exception) -> Future[Any]:
    future: Future[Any] = Future()
    future.set_exception(error)
    return future


def _length(iterables: tuple[Iterable[Any], ...]) -> int | None:
    try:
        return min((len(items) for items in iterables if isinstance(items, Sized)), default=None)
    except (TypeError, OverflowError):  # A DataLoader may only pretend to have one.
        return None
