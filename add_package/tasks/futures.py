"""A cluster's unfinished tasks, and the thread that completes their futures.

That is not the queue's thread, because unpickling and callbacks are the user's code.
"""

import contextlib
import queue
import threading
from collections.abc import Callable, Iterable
from concurrent.futures import Future, InvalidStateError
from typing import Any

from add_package.broker.jobs import Reply, Submission
from add_package.broker.master_queue import MasterQueue
from add_package.errors import Error
from add_package.tasks.task_codec import TaskCodec, decode


class TaskFuture(Future[Any]):
    """Only Redis knows whether a worker has started a task, so these two methods ask it."""

    def __init__(self, registry: "FutureRegistry", job: Submission, owner: object) -> None:
        super().__init__()
        self._registry = registry
        # Both are dropped at the end. Until then, the executor must not be collected.
        self._job: Submission | None = job
        self._owner = owner

    def cancel(self) -> bool:
        self._registry.cancel([self])
        return self.cancelled()

    def running(self) -> bool:
        job = self._job
        return not self.done() and (job is None or self._registry.queue.is_running(job))


class FutureRegistry:
    def __init__(self, master: MasterQueue, codec: TaskCodec) -> None:
        self.queue, self.codec = master, codec
        # A future leaves the first before it is completed, by whoever removed it, and the second
        # only after its callbacks have run.
        self._unanswered: dict[Submission, TaskFuture] = {}
        self._unfinished: set[TaskFuture] = set()
        self._completions: queue.SimpleQueue[Any] = queue.SimpleQueue()
        self._changed = threading.Condition()
        self._thread = threading.Thread(
            target=self._deliver, name="add_package futures", daemon=True
        )
        self._thread.start()

    @property
    def is_idle(self) -> bool:
        return not self._unanswered

    @property
    def is_own_thread(self) -> bool:
        return threading.current_thread() is self._thread

    def start(self, job: Submission, owner: object) -> TaskFuture:
        future = self._unanswered[job] = TaskFuture(self, job, owner)
        self._unfinished.add(future)
        try:
            self.queue.submit(job, self._completions)
        except BaseException:
            self._end(job, Future.cancel)
            raise
        return future

    def unfinished(
        self, is_wanted: Callable[[object], bool] = lambda owner: True
    ) -> list[TaskFuture]:
        return [future for future in self._unfinished.copy() if is_wanted(future._owner)]

    def wait(self, futures: Iterable[TaskFuture]) -> None:
        """Until they are done and their callbacks have run."""
        for future in futures:
            with self._changed:
                while future in self._unfinished:
                    self._changed.wait(0.2)  # On Windows, Ctrl-C does not interrupt a wait.

    def cancel(self, futures: Iterable[Future[Any]], *, even_running: bool = False) -> None:
        jobs = [job for future in futures if (job := getattr(future, "_job", None))]
        retracted = self.queue.retract(jobs)
        if even_running and len(retracted) < len(jobs):
            self.queue.cancel(jobs)
        for job in jobs if even_running else retracted:
            self._end(job, _cancel)

    def close(self) -> None:
        """After the queue's: that answers every job."""
        self._completions.put(None)

    def _deliver(self) -> None:
        while outcome := self._completions.get():
            self._complete(*outcome)
            del outcome

    def _complete(self, job: Submission, outcome: Reply | Error) -> None:
        def complete(future: Future[Any]) -> None:
            value, error = (None, outcome) if isinstance(outcome, Error) else decode(job, outcome)
            if error is None:
                future.set_result(value)
            else:
                future.set_exception(error)

        self._end(job, complete)

    def _end(self, job: Submission, complete: Callable[[Future[Any]], object]) -> None:
        if future := self._unanswered.pop(job, None):
            future._job = None
            try:
                complete(future)
            except BaseException as error:  # As SystemExit from a callback. Others still wait.
                with contextlib.suppress(InvalidStateError):
                    future.set_exception(error)
                if not self.is_own_thread:
                    raise
            finally:
                with self._changed:
                    self._unfinished.discard(future)
                    self._changed.notify_all()
                future._owner = None


def _cancel(future: Future[Any]) -> None:
    Future.cancel(future)
    future.set_running_or_notify_cancel()  # Wakes `wait` and `as_completed`.
