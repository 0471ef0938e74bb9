"""Runs scikit-learn's searches on the cluster: `joblib.parallel_config(backend="add_package")`."""

from collections import deque
from collections.abc import Callable
from concurrent.futures import Future
from typing import Any

import numpy as np
from joblib import parallel_config
from joblib.parallel import ParallelBackendBase

from add_package.cluster.client import Cluster
from add_package.cluster.connect import default_cluster
from add_package.errors import Error
from add_package.tasks.futures import TaskFuture, failed_future

# An argument this large is stored, so that a search's data set crosses to each host once. A smaller
# one is cheaper to send again than to look up.
_STORED_BYTES = 64 << 10
# So many handles are kept between batches: enough for a search's data, labels and folds.
_RECENT_HANDLES = 16


def _run_calls(calls: list[tuple[Callable[..., Any], Any, Any]]) -> list[Any]:
    """Runs one of joblib's batches. It is the task."""
    with parallel_config(backend="sequential"):  # The host's other workers have its other cores.
        return [function(*args, **kwargs) for function, args, kwargs in calls]


class _ReadOnlyArray:
    """Makes a memmap arrive as a read-only copy.

    joblib's users write results to memmaps, which would otherwise be lost in silence.
    """

    def __init__(self, array: Any) -> None:
        self._array = array

    def __reduce__(self) -> tuple[Any, ...]:
        return _read_only, (self._array,)


def _read_only(array: Any) -> Any:
    view = array.view()
    view.flags.writeable = False
    return view


class Backend(ParallelBackendBase):  # type: ignore[misc]
    """The joblib backend, which submits each of joblib's batches as one task."""

    default_n_jobs = -1
    supports_retrieve_callback = True
    supports_timeout = True

    def __init__(self, cluster: Cluster | None = None, **options: Any) -> None:
        """Without a `cluster`, each call finds one as `distribute` does."""
        super().__init__(**options)
        self._given_cluster = cluster
        self._futures: set[Future[Any]] = set()
        self._recent: deque[object] = deque(maxlen=_RECENT_HANDLES)

    @property
    def _cluster(self) -> Cluster:
        return self._given_cluster or default_cluster()

    def effective_n_jobs(self, n_jobs: int | None) -> int:
        """Returns how many batches run at once. With 1, joblib would not use the cluster at all."""
        if n_jobs == 0:
            raise ValueError("n_jobs == 0 in Parallel has no meaning")
        return n_jobs if n_jobs and n_jobs > 0 else max(len(self._cluster._queue.workers), 2)

    def submit(self, batch: Any, callback: Callable[[Any], None] | None = None) -> Future[Any]:
        """Submits a batch, and calls `callback` with its future once that is done."""
        try:
            calls = [self._with_handles(*call) for call in batch.items]
            future = self._cluster.submit(_run_calls, calls)
        except Error as error:  # joblib also submits from callbacks, where it would be lost.
            future = failed_future(error)
        self._futures.add(future)
        future.add_done_callback(self._futures.discard)
        if callback:
            future.add_done_callback(callback)
        return future

    apply_async = submit  # That is its name before joblib 1.5.

    def retrieve_result_callback(self, future: Future[Any]) -> Any:
        return future.result()

    def abort_everything(self, ensure_ready: bool = True) -> None:
        """Cancels this backend's tasks, even those that run."""
        futures = [future for future in self._futures.copy() if isinstance(future, TaskFuture)]
        for registry in {future._registry for future in futures}:
            registry.cancel((f for f in futures if f._registry is registry), even_running=True)

    def terminate(self) -> None:
        """Lets go of the stored arguments, at the end of a `Parallel` call."""
        self._recent.clear()

    def _with_handles(self, function: Any, args: Any, kwargs: Any) -> tuple[Any, Any, Any]:
        return function, [*map(self._store, args)], {k: self._store(v) for k, v in kwargs.items()}

    def _store(self, value: Any) -> Any:
        """Returns a handle for a large array, tensor, sparse matrix or data frame, else `value`."""
        if isinstance(value, type) or not hasattr(value, "shape"):
            return value
        if isinstance(value, np.memmap):
            return _ReadOnlyArray(self._store(np.asarray(value)))
        handle = self._cluster.put(value)
        if handle._blob.ref.size < _STORED_BYTES:
            return value
        self._recent.append(handle)
        return handle
