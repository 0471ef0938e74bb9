"""Sends tile jobs to another system's Executor, such as Dask's, which schedules them itself.

Its workers keep nothing of a tile, so barriers run on the master and backward recomputes. They do
keep weights, and say when they lack them. Dask scatters new weights ahead of the first jobs.
"""

import os
import time
import weakref
from collections.abc import Iterable
from concurrent.futures import Executor, Future, ThreadPoolExecutor
from typing import Any

from add_package.broker.messages import Times
from add_package.broker.roster import Worker
from add_package.broker.submission import Completions, Reply, Submission
from add_package.broker.transport import Transport
from add_package.errors import BadOption, BadType, WorkerError, kind_of
from add_package.execution import executor_worker
from add_package.execution.messages import NoMemory, TileResult
from add_package.wire.blob import Blob
from add_package.wire.packing import pack, unpack


def as_executor(cluster: Any) -> Executor | None:
    """Returns a call's `cluster` as an Executor, or raises. Dask's Client gives one."""
    if hasattr(cluster, "get_executor"):
        if getattr(cluster, "status", "") in ("closing", "closed"):
            raise BadOption("cluster is a Dask Client that has been closed. Make a new one.")
        cluster = cluster.get_executor(pure=False)
    if cluster is not None and not isinstance(cluster, Executor):
        raise BadType(
            f"cluster is {kind_of(cluster)}. Pass the result of ap.local() or ap.connect()."
        )
    return cluster


class ExecutorTransport(Transport):
    """Makes each job a call of `executor_worker.run_tile`."""

    keeps_state = False

    def __init__(self, executor: Executor) -> None:
        self.executor, self._name = executor, type(executor).__name__
        client = getattr(executor, "_client", None)
        self._dask: Any = client if hasattr(client, "scatter") else None
        # What stays the same from call to call. A Dask Client makes a new executor for each.
        self.system: object = self._dask or executor
        count = (
            sum(self._dask.nthreads().values())
            if self._dask
            else getattr(executor, "_max_workers", 0)
        )
        # They are only counted: nothing can be pinned to them.
        self.workers = [
            Worker(f"slot-{i}", "executor", 0, "cpu", str(i), ready=True, is_at_center=True)
            for i in range(count or os.cpu_count() or 1)
        ]
        self._scattered: weakref.WeakKeyDictionary[Blob, Any] = weakref.WeakKeyDictionary()
        # Jobs do not depend on these any more. Dask drops replicas every few seconds, and would
        # fetch them again for workers that have the weights in their own cache.
        self._delivered: weakref.WeakSet[Blob] = weakref.WeakSet()
        self._futures: dict[Submission, Future[Any]] = {}
        self._receiver = ThreadPoolExecutor(1, "add_package executor")

    def submit(self, submission: Submission, reply_to: Completions) -> None:
        submission.reply_to = reply_to
        self._send(submission, with_weights=False)

    def _send(self, submission: Submission, *, with_weights: bool) -> None:
        """Submits a job with its inputs, and with its weights if a worker is known to lack them."""
        new_to_dask = (b for b in submission.shared if self._dask and b not in self._delivered)
        weights = list(submission.shared if with_weights else new_to_dask)
        sent = [*submission.inputs, *submission.spare, *(() if self._dask else weights)]
        blobs: list[Any] = [blob.join().obj for blob in sent]
        submission.bytes_sent += sum(blob.ref.size for blob in sent)
        if self._dask:
            submission.bytes_sent += self._scatter(weights)
            sent += weights
            blobs += [self._scattered[blob] for blob in weights]
        digests = b"".join(blob.ref.digest for blob in sent)
        future = self.executor.submit(
            executor_worker.run_tile, pack(submission.job), digests, blobs
        )
        self._futures[submission] = future
        # Not on the executor's own thread: on Dask's, nothing can be scattered.
        future.add_done_callback(
            lambda _: self._receiver.submit(self._done, submission, with_weights, future)
        )

    def argument(self, blob: Blob, is_lacking: bool) -> Any:
        """Returns what stands for a large value in a call of `executor`, for which it is bytes.

        Dask gets it once. Other executors get None, unless a worker has said that it `is_lacking`.
        """
        if not self._dask:
            return bytes(blob.join()) if is_lacking else None
        self._scatter([blob])
        return self._scattered[blob]

    def _scatter(self, blobs: list[Blob]) -> int:
        """Gives Dask's workers those of the blobs that it lacks, and returns how many bytes.

        It cannot make scattered data again once that is lost.
        """
        futures = {blob: self._scattered.get(blob) for blob in blobs}
        new = [blob for blob, held in futures.items() if held is None or held.status != "finished"]
        data = [bytes(blob.join()) for blob in new]
        scattered = self._dask.scatter(data, broadcast=True, hash=False) if new else []
        self._scattered.update(zip(new, scattered, strict=True))
        return sum(map(len, data))

    def cancel(self, submissions: Iterable[Submission]) -> None:
        for submission in list(submissions):
            if future := self._futures.pop(submission, None):
                future.cancel()

    def _done(self, submission: Submission, had_weights: bool, future: Future[Any]) -> None:
        """Completes a job, or sends it once more if its worker lacked the weights."""
        if not self._futures.pop(submission, None):
            return
        try:
            if (answer := future.result()) is None and not had_weights:
                self._send(submission, with_weights=True)
                return
            name, body, payload = answer
        except BaseException as cause:
            error = WorkerError(f"A tile failed on the {self._name}: {cause!r}")
            error.__cause__ = cause
            submission.complete(error)
            return
        self._delivered.update(submission.shared)
        data = memoryview(bytearray(payload))
        result, times = unpack(body, tuple[TileResult | NoMemory, Times])
        submission.complete(Reply(name, name, result, data, times, len(data), time.perf_counter()))
