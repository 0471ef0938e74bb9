"""Sends jobs, and hands their results to the calling thread as they come."""

import queue
from collections.abc import Callable, Iterable
from typing import Any, TypeVar

from add_package.broker.jobs import Job, Result
from add_package.broker.master_queue import MasterQueue
from add_package.errors import Error
from add_package.master.report import LastRun

_T = TypeVar("_T")

# Jobs are made as they are needed, so that the master holds no second copy of a huge input.
_WINDOW_JOBS, _WINDOW_BYTES = 512, 256 << 20


def dispatch(
    master: MasterQueue,
    report: LastRun,
    orders: Iterable[tuple[_T, dict[str, Any]]],
    accept: Callable[[_T, Result], None],
    on_wait: Callable[[], None] = lambda: None,
) -> None:
    """An order is a label for `accept` and a job's fields. An error or Ctrl-C cancels the rest."""
    outcomes: queue.SimpleQueue[tuple[Job, Result | Error]] = queue.SimpleQueue()
    unanswered: dict[Job, _T] = {}
    held_bytes = 0

    def receive() -> None:
        nonlocal held_bytes
        on_wait()
        try:
            # With a timeout, because on Windows Ctrl-C does not interrupt a wait.
            job, outcome = outcomes.get(timeout=0.2)
        except queue.Empty:
            return
        label = unanswered.pop(job)
        held_bytes -= _input_bytes(job)
        report.bytes_sent += job.bytes_sent
        report.retries += job.retries
        if isinstance(outcome, Error):
            raise outcome
        report.bytes_received += outcome.bytes_received
        accept(label, outcome)

    try:
        for label, fields in orders:
            job = Job(on_done=lambda *answer: outcomes.put(answer), **fields)
            unanswered[job] = label
            held_bytes += _input_bytes(job)
            master.submit(job)
            while len(unanswered) >= _WINDOW_JOBS or (
                held_bytes > _WINDOW_BYTES and len(unanswered) > 3 * len(master.workers)
            ):
                receive()
        while unanswered:
            receive()
    finally:
        if unanswered:
            master.cancel(unanswered)


def _input_bytes(job: Job) -> int:
    return sum(blob.ref.size for blob in job.inputs)
