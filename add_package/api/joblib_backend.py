"""`joblib.parallel_config(backend="add_package")`: scikit-learn's searches, on the cluster."""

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
from add_package.tasks.futures import TaskFuture
from add_package.tasks.lazy_map import failed

# An argument this large is stored, so that a search's data set crosses to each host once.
_STORED_BYTES = 64 << 10


def _run_calls(calls: list[tuple[Callable[..., Any], Any, Any]]) -> list[Any]:
    with parallel_config(backend="sequential"):  # The host's other workers have its other cores.
        return [function(*args, **kwargs) for function, args, kwargs in calls]


class _Mapped:
    """A memmap arrives as a read-only copy. joblib's users write results to them, which would
    otherwise be lost in silence."""

    def __init__(self, array: Any) -> None:
        self._array = array

    def __reduce__(self) -> tuple[Any, ...]:
        return _read_only, (self._array,)


def _read_only(array: Any) -> Any:
    view = array.view()
    view.flags.writeable = False
    return view


class Backend(ParallelBackendBase):  # type: ignore[misc]
    default_n_jobs = -1
    supports_retrieve_callback = True
    supports_timeout = True

    def __init__(self, cluster: Cluster | None = None, **options: Any) -> None:
        """Without a `cluster`, each call finds one as `distribute` does."""
        super().__init__(**options)
        self._named = cluster
        self._futures: set[Future[Any]] = set()
        self._recent: deque[object] = deque(maxlen=16)

    @property
    def _cluster(self) -> Cluster:
        return self._named or default_cluster()

    def effective_n_jobs(self, n_jobs: int | None) -> int:
        """With 1, joblib would not use the cluster at all."""
        if n_jobs == 0:
            raise ValueError("n_jobs == 0 in Parallel has no meaning")
        return n_jobs if n_jobs and n_jobs > 0 else max(len(self._cluster._queue.workers), 2)

    def submit(self, batch: Any, callback: Callable[[Any], None] | None = None) -> Future[Any]:
        try:
            calls = [
                (
                    function,
                    [*map(self._stored, args)],
                    {k: self._stored(v) for k, v in kwargs.items()},
                )
                for function, args, kwargs in batch.items
            ]
            future = self._cluster.submit(_run_calls, calls)
        except Error as error:  # joblib also submits from callbacks, where it would be lost.
            future = failed(error)
        self._futures.add(future)
        future.add_done_callback(self._futures.discard)
        if callback:
            future.add_done_callback(callback)
        return future

    apply_async = submit  # Its name before joblib 1.5.

    def retrieve_result_callback(self, future: Future[Any]) -> Any:
        return future.result()

    def abort_everything(self, ensure_ready: bool = True) -> None:
        futures = [future for future in self._futures.copy() if isinstance(future, TaskFuture)]
        for registry in {future._registry for future in futures}:
            registry.cancel((f for f in futures if f._registry is registry), even_running=True)

    def terminate(self) -> None:
        self._recent.clear()

    def _stored(self, value: Any) -> Any:
        """Arrays, tensors, sparse matrices and data frames have a `shape`."""
        if isinstance(value, type) or not hasattr(value, "shape"):
            return value
        if isinstance(value, np.memmap):
            return _Mapped(self._stored(np.asarray(value)))
        handle = self._cluster.put(value)
        if handle._blob.ref.size < _STORED_BYTES:
            return value
        self._recent.append(handle)
        return handle
