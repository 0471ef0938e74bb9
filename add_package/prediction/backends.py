"""What `predict` does differently on one of our clusters and on another system's Executor."""

from concurrent.futures import Executor
from typing import Any

from add_package.execution.executor_transport import ExecutorTransport
from add_package.prediction.batch_board import BatchBoard
from add_package.prediction.dispatcher import Dispatcher
from add_package.prediction.executor_dispatcher import ExecutorDispatcher
from add_package.prediction.job_builder import JobBuilder
from add_package.prediction.sessions import History, sessions_of
from add_package.replication.data_payload import DataPayload
from add_package.tasks.executor import TaskExecutor
from add_package.wire.blob import Blob


class _ClusterBackend:
    """Workers that keep a copy of the function, and get the user's files and modules."""

    skips_samples = True

    def __init__(self, cluster: TaskExecutor) -> None:
        cluster._check()
        self._codec, self.transport = cluster._registry.codec, cluster._registry.queue
        self.sessions, self.is_local = sessions_of(self.transport), bool(self.transport.host_cache)

    def pack(self, loader: Any) -> tuple[DataPayload, Blob]:
        """Returns the loader's data, and the user's modules."""
        return DataPayload(loader, self.transport), self._codec.modules(is_idle=True)

    def dispatcher(
        self, builder: JobBuilder, board: BatchBoard, history: History, length: int | None
    ) -> Dispatcher:
        return Dispatcher(self.transport, builder, board, history, self.sessions.warnings, length)


class _ExecutorBackend:
    """Workers that must have the user's files and modules already, and fail on a bad sample."""

    skips_samples = is_local = False

    def __init__(self, executor: Executor) -> None:
        self.transport = ExecutorTransport(executor)
        self.sessions = sessions_of(self.transport.system)

    def pack(self, loader: Any) -> tuple[DataPayload, Blob]:
        return DataPayload(loader, None), Blob([])

    def dispatcher(
        self, builder: JobBuilder, board: BatchBoard, history: History, length: int | None
    ) -> ExecutorDispatcher:
        return ExecutorDispatcher(self.transport, builder, board, self.sessions.warnings)


Backend = _ClusterBackend | _ExecutorBackend


def backend_for(executor: Executor) -> Backend:
    """Returns the backend for a call's cluster. Raises if that is ours, and has been closed."""
    if isinstance(executor, TaskExecutor):
        return _ClusterBackend(executor)
    return _ExecutorBackend(executor)
