"""The standard Executor interface, over one cluster's queue and with one set of options."""

import numbers
import threading
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import Executor, Future
from functools import partial
from typing import Any, ParamSpec, TypeVar

from add_package.broker.messages import DEFAULT_REPLAYS
from add_package.errors import BadOption, BadType, CannotTravel, ShutDown
from add_package.tasks.futures import FutureRegistry, TaskFuture
from add_package.tasks.lazy_map import Channel, Feed, Results, Sent, failed, run_chunk
from add_package.tasks.task_codec import PickledFunction, TaskOptions, name_of

_P = ParamSpec("_P")
_T = TypeVar("_T")

DEFAULTS = TaskOptions(DEFAULT_REPLAYS, 0.0, False)
_SHUT_DOWN = "cannot schedule new futures after shutdown. Use ap.local() or ap.connect() again."


class TaskExecutor(Executor):
    def __init__(
        self, registry: FutureRegistry, settings: TaskOptions, parent: "TaskExecutor | None"
    ) -> None:
        self._registry, self._codec = registry, registry.codec
        self._settings, self._parent = settings, parent
        self._is_shut_down = False
        self._lock = threading.RLock()
        # Of all executors of the cluster: the maps that have input left.
        self._feeds: dict[Feed, TaskExecutor] = parent._feeds if parent else {}

    def submit(self, fn: Callable[_P, _T], /, *args: _P.args, **kwargs: _P.kwargs) -> Future[_T]:
        """Runs `fn(*args, **kwargs)` on a worker, with the values that they have now."""
        self._check(fn)
        try:
            function = self._codec.function(fn, name_of(fn))
        except CannotTravel as error:
            return failed(error)
        return self._send(function, args, kwargs).future

    def map(
        self,
        fn: Callable[..., _T],
        *iterables: Iterable[Any],
        timeout: float | None = None,
        chunksize: int = 1,
        buffersize: int | None = None,
    ) -> Iterator[_T]:
        """The results in order. The input is read only some way ahead, so it may be endless.

        `buffersize` is the most tasks (or chunks) that are submitted and not yet yielded.
        """
        self._check(fn)
        if not _is_whole(chunksize) or chunksize < 1:
            raise BadOption(f"chunksize is {chunksize!r}. It must be a whole number >= 1.")
        if buffersize is not None and not isinstance(buffersize, numbers.Integral):
            raise BadType(f"buffersize must be an integer or None, and is {buffersize!r}.")
        if buffersize is not None and buffersize < 1:
            raise BadOption(f"buffersize must be None or > 0, and is {buffersize!r}.")
        name, is_chunked = name_of(fn), chunksize > 1
        function: PickledFunction | CannotTravel
        try:
            function = self._codec.function(partial(run_chunk, fn) if is_chunked else fn, name)
        except CannotTravel as error:
            function = error

        def send(chunk: list[tuple[Any, ...]]) -> Sent:
            if isinstance(function, CannotTravel):
                return Sent(failed(function), 0)
            return self._send(function, (chunk,) if is_chunked else chunk[0], {})

        channel = Channel(send, self._registry.cancel, lambda: len(self._registry.queue.workers))
        feed = Feed(channel, iterables, chunksize, buffersize, lambda: self._feeds.pop(feed, None))
        results = Results(feed, name, is_chunked, timeout)
        if buffersize is None:  # A shutdown submits no more of a buffered map, as is standard.
            self._feeds[feed] = self
        try:
            feed.top_up()
        except BaseException:
            results.close()
            raise
        return results

    def shutdown(self, wait: bool = True, *, cancel_futures: bool = False) -> None:
        """Takes no more tasks. `cancel_futures` cancels those that no worker has started."""
        wait = wait and not self._registry.is_own_thread
        self._stop_taking(feed_maps=not cancel_futures, may_wait=wait)
        if cancel_futures:
            self._registry.cancel(self._unfinished())
        if wait:
            self._registry.wait(self._unfinished())

    def __exit__(self, kind: type[BaseException] | None, *exception: object) -> None:
        try:
            if kind is None:
                self.shutdown()
        finally:  # Also when Ctrl-C ends that wait.
            self._stop_taking(feed_maps=False)
            self._registry.cancel(self._unfinished(), even_running=True)
            self.shutdown()

    def _owns(self, executor: object) -> bool:
        return self in (executor, getattr(executor, "_parent", None))

    def _unfinished(self) -> list[TaskFuture]:
        return self._registry.unfinished(self._owns)

    def _stop_taking(self, *, feed_maps: bool, may_wait: bool = False) -> None:
        for feed, executor in list(self._feeds.items()):
            if self._owns(executor):
                if feed_maps and not feed.is_being_read:
                    feed.send_all(may_wait=may_wait)
                feed.stop(ShutDown(f"A map has input left, but {_SHUT_DOWN}"))
        with self._lock:
            self._is_shut_down = True

    def _check(self, function: object = print) -> None:
        if self._is_shut_down or (self._parent and self._parent._is_shut_down):
            raise ShutDown(f"The executor {_SHUT_DOWN}")
        if not callable(function):
            raise BadType(
                f"A task must be callable, and this is a {type(function).__qualname__}. "
                "Write submit(f, x), not submit(f(x))."
            )

    def _send(
        self, function: PickledFunction, args: tuple[Any, ...], kwargs: dict[str, Any]
    ) -> Sent:
        registry = self._registry
        try:
            job, size = self._codec.encode(
                function, args, kwargs, self._settings, is_idle=registry.is_idle
            )
        except CannotTravel as error:
            return Sent(failed(error), 0)
        with self._lock:
            self._check()
            return Sent(registry.start(job, self), size)


def check_settings(retries: Any, time_limit: Any, gpu: Any) -> TaskOptions:
    if retries is not None and not (_is_whole(retries) and retries >= 0):
        raise BadOption(f"retries is {retries!r}. Give a whole number >= 0, or None.")
    is_number = isinstance(time_limit, numbers.Real) and not isinstance(time_limit, bool)
    if time_limit is not None and not (is_number and time_limit > 0):
        raise BadOption(f"time_limit is {time_limit!r}. Give seconds above 0, or None.")
    if gpu not in (True, False):
        raise BadOption(f"gpu is {gpu!r}. Give True or False.")
    retries = DEFAULTS.retries if retries is None else int(retries)
    return TaskOptions(retries, float(time_limit or 0), bool(gpu))


def _is_whole(number: object) -> bool:
    return isinstance(number, numbers.Integral) and not isinstance(number, bool)
