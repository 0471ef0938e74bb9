"""Keeps a window of jobs in flight, gives their replies to the caller, and races stragglers."""

import math
import queue
import time
from collections.abc import Iterable, Iterator
from dataclasses import replace
from typing import NamedTuple

from add_package.broker.submission import Completions, Reply, Submission
from add_package.broker.transport import Transport
from add_package.errors import Error
from add_package.interrupts import deliver
from add_package.reporting.last_run import LastRun

# The most jobs, and bytes of their inputs and results, that are in flight. More would not keep any
# worker busier, and would have the master hold a second copy of a huge input.
_WINDOW_JOBS, _WINDOW_BYTES = 512, 64 << 20
# A wait has a timeout, because on Windows Ctrl-C does not interrupt it otherwise.
_WAIT_SECONDS = 0.1


class Answer(NamedTuple):
    """The reply that counts for one submitted job."""

    submission: Submission
    reply: Reply
    # Whether it came from a backup of the job, which overtook the original.
    is_backup: bool


class Dispatcher:
    """The jobs in flight of one thread. `cancel` must follow, unless all were answered."""

    def __init__(
        self,
        transport: Transport,
        report: LastRun,
        job_bytes: float = 1,
        patience: float = math.inf,
    ) -> None:
        """A job counts as late once no reply has come for `patience` seconds."""
        self._transport, self._report, self._patience = transport, report, patience
        self._window = min(_WINDOW_JOBS, _WINDOW_BYTES // max(job_bytes, 1))
        self._completions = Completions()
        # Each job in flight, with all that do the same work: the original, and then its backup.
        self._rivals: dict[Submission, list[Submission]] = {}
        # The ids of the workers that have replied, the latest last.
        self._repliers: dict[str, None] = {}
        self._last_reply = self._longest_job = 0.0

    def __bool__(self) -> bool:
        """Whether any job has yet to be answered."""
        return bool(self._rivals)

    @property
    def is_full(self) -> bool:
        """Whether a reply should come before more is sent. Each worker can overlap three jobs."""
        return len(self._rivals) >= max(self._window, 3 * len(self._transport.workers), 1)

    def submit(self, submission: Submission) -> None:
        """Sends a job without waiting."""
        self._rivals[submission] = [submission]
        self._transport.submit(submission, self._completions)

    @property
    def has_answer(self) -> bool:
        """Whether `receive` would not have to wait."""
        return not self._completions.empty()

    def receive(self) -> Iterator[Answer]:
        """Yields the next answer, if one comes within a moment. A job's error is raised here."""
        deliver()  # A Ctrl-C that came during a finalizer must not wait until the pass is over.
        try:
            submission, outcome = self._completions.get(timeout=_WAIT_SECONDS)
        except queue.Empty:
            return
        if not (rivals := self._rivals.get(submission)):
            return
        report, is_backup = self._report, submission is not rivals[0]
        for rival in rivals:
            del self._rivals[rival]
            report.bytes_sent += rival.bytes_sent
            report.retries += rival.retries
        if len(rivals) > 1:
            self._transport.cancel(rival for rival in rivals if rival is not submission)
        report.retries += is_backup
        if isinstance(outcome, Error):
            raise outcome
        report.bytes_received += outcome.bytes_received
        report._trace.note(submission, outcome)
        self._repliers.pop(outcome.worker_id, None)
        self._repliers[outcome.worker_id] = None
        self._longest_job = max(self._longest_job, outcome.compute_seconds)
        yield Answer(rivals[0], outcome, is_backup)
        self._last_reply = time.monotonic()

    def cancel(self, among: Iterable[Submission] | None = None) -> None:
        """Cancels the jobs that have no answer: those `among` some, or all."""
        if chosen := [s for s in (self._rivals if among is None else among) if s in self._rivals]:
            self._report.bytes_sent += sum(submission.bytes_sent for submission in chosen)
            self._transport.cancel(chosen)
            for submission in chosen:
                del self._rivals[submission]
        # An unread answer refers to its own queue, and would keep its job's weights in a cycle.
        while not (self._rivals or self._completions.empty()):
            self._completions.get()

    def race_stragglers(self) -> None:
        """Gives each late job a backup on a worker that is free, as MapReduce does."""
        if time.monotonic() - self._last_reply < self._patience + self._longest_job / 2:
            return
        live = {worker.id for worker in self._transport.workers}
        busy = {submission.pin for submission in self._rivals}
        free = [worker for worker in reversed(self._repliers) if worker in live - busy]
        # An unpinned job may be with any worker, so one is sure to be free only if they are few.
        if free and sum(not submission.pin for submission in self._rivals) < 2 * len(live):
            late = [r for s, r in self._rivals.items() if len(r) == 1 and s.job.policy.may_be_raced]
            for index, rivals in enumerate(reversed(late)):
                rivals.append(backup := replace(rivals[0], pin=free[index % len(free)]))
                self._rivals[backup] = rivals
                self._transport.submit(backup, self._completions)
