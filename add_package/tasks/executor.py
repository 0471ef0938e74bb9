"""Implements the standard `Executor` interface over one cluster's queue."""

import numbers
import sys
import threading
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import Executor, Future
from functools import partial
from typing import Any, ParamSpec, TypeVar

from add_package.errors import BadOption, BadType, CannotTravel, ShutDown
from add_package.tasks.futures import FutureRegistry, TaskFuture, failed_future
from add_package.tasks.lazy_map import MapInput, MapResults, Sent, run_chunk
from add_package.tasks.sweep import Calls, Sweep
from add_package.tasks.task_codec import PickledFunction, TaskOptions, name_of

_P = ParamSpec("_P")
_T = TypeVar("_T")

_SHUT_DOWN = "cannot schedule new futures after shutdown. Use ap.local() or ap.connect() again."


class TaskExecutor(Executor):
    """Submits tasks with one set of options. A `Cluster` is one, and its `options` makes others."""

    def __init__(
        self, registry: FutureRegistry, options: TaskOptions, parent: "TaskExecutor | None"
    ) -> None:
        """`parent` is the cluster whose `options` made this executor, or None for a cluster."""
        self._registry, self._options, self._parent = registry, options, parent
        self._is_shut_down = False
        self._lock = threading.RLock()
        # The maps that have input left, with their executors. A cluster's executors share it.
        self._open_maps: dict[MapInput, TaskExecutor] = parent._open_maps if parent else {}

    def submit(self, fn: Callable[_P, _T], /, *args: _P.args, **kwargs: _P.kwargs) -> Future[_T]:
        """Runs `fn(*args, **kwargs)` on a worker, with the values that they have now."""
        self._check(fn)
        name = name_of(fn)
        function = self._pickle(fn, name)
        sweep = Sweep.for_submit(self._registry.queue.status, name)
        return self._send(function, args, kwargs, Calls(sweep, 1)).future

    def map(
        self,
        fn: Callable[..., _T],
        *iterables: Iterable[Any],
        timeout: float | None = None,
        chunksize: int = 1,
        buffersize: int | None = None,
    ) -> Iterator[_T]:
        """Returns the results in order. It reads only some way ahead, so the input may be endless.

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
        function = self._pickle(partial(run_chunk, fn) if is_chunked else fn, name)

        def send(chunk: list[tuple[Any, ...]], sweep: Sweep) -> Sent:
            args = (chunk,) if is_chunked else chunk[0]
            return self._send(function, args, {}, Calls(sweep, len(chunk)))

        limits = chunksize, buffersize
        source = MapInput(self._registry, name, send, iterables, *limits, self._open_maps)
        results = MapResults(source, timeout)
        if buffersize is None:  # A shutdown submits no more of a buffered map, as is standard.
            self._open_maps[source] = self
        try:
            source.submit_ahead()
        except BaseException:
            results.close()
            raise
        return results

    def shutdown(self, wait: bool = True, *, cancel_futures: bool = False) -> None:
        """Takes no more tasks. `cancel_futures` cancels those that no worker has started."""
        wait = wait and not self._registry.is_own_thread
        self._refuse_new_tasks(finish_maps=not cancel_futures, may_wait=wait)
        if cancel_futures:
            self._registry.cancel(self._unfinished())
        if wait:
            self._registry.wait(self._unfinished())

    def __exit__(self, kind: type[BaseException] | None, *exception: object) -> None:
        """Waits for the tasks, or after an exception cancels them, even those that run."""
        try:
            if kind is None:
                self.shutdown()
        finally:  # Also when Ctrl-C ends that wait.
            self._refuse_new_tasks(finish_maps=False)
            self._registry.cancel(self._unfinished(), even_running=True)
            self.shutdown()

    def _owns(self, executor: object) -> bool:
        """Says whether `executor` is this one, or was made by its `options`."""
        return self in (executor, getattr(executor, "_parent", None))

    def _unfinished(self) -> list[TaskFuture]:
        return [future for future in self._registry.unfinished.copy() if self._owns(future.owner)]

    def _refuse_new_tasks(self, *, finish_maps: bool, may_wait: bool = False) -> None:
        """Stops reading the input of maps. `finish_maps` first submits all of the unread ones."""
        for source, executor in list(self._open_maps.items()):
            if self._owns(executor):
                if finish_maps and not source.has_reader:
                    source.submit_rest(may_wait=may_wait)
                source.stop(ShutDown(f"A map has input left, but {_SHUT_DOWN}"))
        with self._lock:
            self._is_shut_down = True

    def _check(self, function: object = print) -> None:
        """Raises if this executor is shut down, or if `function` cannot be called."""
        if self._is_shut_down or (self._parent and self._parent._is_shut_down):
            raise ShutDown(f"The executor {_SHUT_DOWN}")
        if not callable(function):
            raise BadType(
                f"A task must be callable, and this is a {type(function).__qualname__}. "
                "Write submit(f, x), not submit(f(x))."
            )

    def _pickle(self, function: Callable[..., Any], name: str) -> PickledFunction | CannotTravel:
        """Returns the error, if there is one: it belongs in the future of each call."""
        try:
            return self._registry.codec.pickle_function(function, name)
        except CannotTravel as error:
            return error

    def _send(
        self, function: PickledFunction | CannotTravel, args: Any, kwargs: Any, calls: Calls
    ) -> Sent:
        """Submits one call. What cannot be pickled fails its future, and raises nothing here."""
        if isinstance(function, CannotTravel):
            return _refused(function, calls)
        codec, is_idle = self._registry.codec, self._registry.is_idle
        try:
            submission, size = codec.encode(function, args, kwargs, self._options, is_idle=is_idle)
        except CannotTravel as error:
            return _refused(error, calls)
        except BaseException:  # Such as Ctrl-C, while a large argument is pickled.
            calls.sweep.note_submitted(calls.number)
            calls.sweep.note_cancelled(calls.number)
            raise
        with self._lock:
            self._check()
            return Sent(self._registry.submit(submission, self, calls), size)


def _refused(error: CannotTravel, calls: Calls) -> Sent:
    calls.sweep.note_submitted(calls.number)
    calls.sweep.note_failed(calls.number)
    calls.sweep.note_error(calls.sweep.name, error, "")
    return Sent(failed_future(error), 0)


def check_options(retries: Any, time_limit: Any, gpu: Any) -> TaskOptions:
    """Returns the arguments of `Cluster.options` as `TaskOptions`, or raises `BadOption`."""
    if retries is not None and not (_is_whole(retries) and retries >= 0):
        raise BadOption(f"retries is {retries!r}. Give a whole number >= 0, or None.")
    is_number = isinstance(time_limit, numbers.Real) and not isinstance(time_limit, bool)
    if time_limit is not None and not (is_number and time_limit > 0):
        raise BadOption(f"time_limit is {time_limit!r}. Give seconds above 0, or None.")
    if gpu not in (True, False):
        raise BadOption(f"gpu is {gpu!r}. Give True or False.")
    # A message holds no larger number, and this many are as good as unlimited.
    retries = TaskOptions().retries if retries is None else min(int(retries), sys.maxsize)
    return TaskOptions(retries, float(time_limit or 0), bool(gpu))


def _is_whole(number: object) -> bool:
    return isinstance(number, numbers.Integral) and not isinstance(number, bool)
