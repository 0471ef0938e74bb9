"""Tracks a cluster's unfinished tasks, and completes their futures on a thread of its own.

That is not the queue's thread, because unpickling and callbacks are the user's code.
"""

import _thread
import contextlib
import dataclasses
import logging
import queue
import threading
from collections.abc import Callable, Iterable
from concurrent.futures import Future, InvalidStateError
from functools import partial
from typing import Any

from msgspec.structs import replace

from add_package.broker.lanes import lanes_served
from add_package.broker.master_queue import MasterQueue
from add_package.broker.submission import Reply, Submission
from add_package.data.folders import shares
from add_package.errors import Error, ShutDown
from add_package.tasks.messages import LacksFiles, TaskJob
from add_package.tasks.sweep import Calls
from add_package.tasks.task_codec import RemoteTraceback, TaskCodec, decode

log = logging.getLogger(__name__)

# On Windows, Ctrl-C does not interrupt a wait. Waits are cut into slices that a person hardly
# notices, and that wake the process seldom.
POLL_SECONDS = 0.2


class _LeanCondition(_thread.RLock):  # type: ignore[misc]
    """What a `Future` needs of its `Condition`, which is made only once somebody waits.

    A `Condition` is eight objects, and collecting those was the largest cost of a quick task.
    """

    _real: threading.Condition | None = None

    def wait(self, timeout: float | None = None) -> bool:
        self._real = self._real or threading.Condition(self)
        return self._real.wait(timeout)

    def notify_all(self) -> None:
        if real := self._real:
            self._real = None  # All its waiters wake, and it would be in a cycle with this lock.
            real.notify_all()


class TaskFuture(Future[Any]):
    """A task's future. Only Redis knows whether a worker has started it, so two methods ask."""

    def __init__(
        self, registry: "FutureRegistry", job: Submission, owner: object, calls: Calls
    ) -> None:
        super().__init__()
        self._condition = _LeanCondition()  # type: ignore[assignment]
        self._registry, self._calls = registry, calls
        # Both are dropped once it is done. Until then, its executor must not be collected.
        self._job: Submission | None = job
        self.owner = owner

    def cancel(self) -> bool:
        """Cancels the task if no worker has taken it, and says whether it is cancelled."""
        self._registry.cancel([self])
        return self.cancelled()

    def running(self) -> bool:
        """Says whether a worker has taken the task, and its future is not done yet."""
        job = self._job
        return not self.done() and (job is None or self._registry.queue.is_running(job))


class FutureRegistry:
    """Holds the futures of all executors of one cluster."""

    def __init__(self, master_queue: MasterQueue, codec: TaskCodec) -> None:
        self.queue, self.codec = master_queue, codec
        # Whoever removes a future from here completes it, so that only one thread does.
        self._unanswered: dict[Submission, TaskFuture] = {}
        # A future leaves this set only after its callbacks have run.
        self.unfinished: set[TaskFuture] = set()
        self._completions: queue.SimpleQueue[Any] = queue.SimpleQueue()
        self._changed, self._warnings = threading.Condition(), set[str]()
        self._thread = threading.Thread(target=self._run, name="add_package futures", daemon=True)
        self._thread.start()

    @property
    def is_idle(self) -> bool:
        """Whether every task has been answered."""
        return not self._unanswered

    @property
    def is_own_thread(self) -> bool:
        """Whether the caller is a future's callback, which must not wait for other futures."""
        return threading.current_thread() is self._thread

    def submit(self, job: Submission, owner: object, calls: Calls) -> TaskFuture:
        """Sends a task's job, and returns its future. `owner` is the task's executor."""
        future = self._unanswered[job] = TaskFuture(self, job, owner, calls)
        calls.sweep.note_submitted(calls.number)
        self.unfinished.add(future)
        try:
            self.queue.submit(job, self._completions)
        except BaseException:
            self._finish(job, _cancel)
            raise
        return future

    def wait(self, futures: Iterable[TaskFuture]) -> None:
        """Waits until the futures are done and their callbacks have run."""
        for future in futures:
            with self._changed:
                while future in self.unfinished:
                    self._changed.wait(POLL_SECONDS)

    def cancel(self, futures: Iterable[Future[Any]], *, even_running: bool = False) -> None:
        """Cancels the tasks that no worker has taken, or with `even_running` all of them."""
        jobs = [job for future in futures if (job := getattr(future, "_job", None))]
        retracted = self.queue.retract(jobs)
        if even_running and len(retracted) < len(jobs):
            self.queue.cancel(jobs)
        for job in jobs if even_running else retracted:
            self._finish(job, _cancel)

    def close(self) -> None:
        """Ends the thread. Close the queue first, because that answers every job."""
        self._completions.put(None)

    def _run(self) -> None:
        while completion := self._completions.get():
            if not self._moved_to_files(*completion):
                self._finish(completion.submission, partial(self._set_outcome, *completion))
            del completion  # It would keep the result alive until the next one comes.

    def _moved_to_files(self, job: Submission, outcome: Reply | Error) -> bool:
        """Gives a task whose host cannot have its files to a worker on this computer, if any."""
        if not (isinstance(outcome, Reply) and isinstance(outcome.result, LacksFiles)):
            return False
        assert isinstance(job.job, TaskJob)
        folder = str(self.queue.host_cache.folder) if self.queue.host_cache else None
        own = [
            worker
            for worker in self.queue.workers
            if worker.host_cache == folder
            and job.lane in lanes_served(worker.python, worker.device, worker.is_relief)
        ]
        if job.job.must_stay or not own or not (future := self._unanswered.pop(job, None)):
            return False
        cause = outcome.result.cause
        self._warn_once(f"{outcome.worker_name} leaves tasks to this computer, because {cause}.")
        pin = own[int(job.id, 16) % len(own)].id
        moved = dataclasses.replace(job, job=replace(job.job, must_stay=True), pin=pin)
        self._unanswered[moved], future._job = future, moved
        try:
            self.queue.submit(moved, self._completions)
        except Error as error:
            self._finish(moved, partial(self._set_outcome, moved, error))
        return True

    def _set_outcome(self, job: Submission, outcome: Reply | Error, future: TaskFuture) -> None:
        value, error = (None, outcome) if isinstance(outcome, Error) else decode(job, outcome)
        _count(future._calls, outcome, error)
        if error is None:
            future.set_result(value)
            return
        file = shares.missing_file(error) if isinstance(error, FileNotFoundError) else ""
        if isinstance(outcome, Reply) and (advice := shares.advice_on_missing(file, self.queue.id)):
            self._warn_once(f"{outcome.worker_name} lacks a file that a task reads. {advice}")
        future.set_exception(error)

    def _warn_once(self, text: str) -> None:
        if text not in self._warnings:
            self._warnings.add(text)
            log.warning("%s", text)

    def _finish(self, job: Submission, complete: Callable[[TaskFuture], object]) -> None:
        """Calls `complete` with the job's future, unless another thread has already done so."""
        if future := self._unanswered.pop(job, None):
            future._job = None
            try:
                complete(future)
            except BaseException as error:  # A callback may raise SystemExit, and others wait.
                with contextlib.suppress(InvalidStateError):
                    future.set_exception(error)
                if not self.is_own_thread:
                    raise
            finally:
                with self._changed:
                    self.unfinished.discard(future)
                    self._changed.notify_all()
                future.owner = None


def failed_future(error: Exception) -> Future[Any]:
    """Returns a future that has already failed with `error`."""
    future: Future[Any] = Future()
    future.set_exception(error)
    return future


def _count(calls: Calls, outcome: Reply | Error, error: BaseException | None) -> None:
    """Enters a task's outcome in its sweep."""
    sweep, worker = calls.sweep, outcome.worker_name if isinstance(outcome, Reply) else None
    if error is None:
        sweep.add(calls.number, worker)
    elif isinstance(outcome, ShutDown):
        sweep.note_cancelled(calls.number)
    else:
        sweep.note_failed(calls.number)
        remote = error.__cause__ if isinstance(error.__cause__, RemoteTraceback) else None
        text = str(remote).partition("\n\n")[2] if remote else None
        sweep.note_error(f"{sweep.name} on {worker}" if worker else sweep.name, error, text)


def _cancel(future: TaskFuture) -> None:
    future._calls.sweep.note_cancelled(future._calls.number)
    Future.cancel(future)
    future.set_running_or_notify_cancel()  # Wakes `wait` and `as_completed`.
