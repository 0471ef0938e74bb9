"""Sends jobs, and hands their results to the calling thread as they come."""

import math
import queue
import time
from collections.abc import Callable, Iterable
from dataclasses import dataclass, field
from typing import Any, Generic, TypeVar

from add_package.broker.jobs import Job, Result
from add_package.broker.transport import Transport
from add_package.errors import Error
from add_package.reporting.last_run import LastRun

_T = TypeVar("_T")

# Jobs are made as they are needed, so that the master holds no second copy of a huge input.
_WINDOW_JOBS, _WINDOW_BYTES = 512, 64 << 20


@dataclass(eq=False)
class _Order(Generic[_T]):
    label: _T
    fields: dict[str, Any]
    # The job, and its twin if it straggles.
    jobs: list[Job] = field(default_factory=list)


class Dispatch(Generic[_T]):
    def __init__(
        self,
        transport: Transport,
        report: LastRun,
        accept: Callable[[_T, Result], None],
        *,
        job_bytes: int = 1,
        head_start: float = math.inf,
        on_wait: Callable[[], None] = lambda: None,
    ) -> None:
        """`head_start` is the seconds by which a job's own worker should beat any other. One that
        is later than that also runs on a worker that has nothing left to do."""
        self._transport, self._report, self._accept = transport, report, accept
        self._window = min(_WINDOW_JOBS, _WINDOW_BYTES // max(job_bytes, 1))
        self._head_start, self._on_wait = head_start, on_wait
        # Each with the time of its arrival.
        self._outcomes: queue.SimpleQueue[tuple[Job, Result | Error, float]] = queue.SimpleQueue()
        self._orders: dict[Job, _Order[_T]] = {}
        # The workers that have answered, the latest last.
        self._answered: dict[str, None] = {}
        self._last_answer = self._longest = 0.0

    def run(self, orders: Iterable[tuple[_T, dict[str, Any]] | None]) -> None:
        """An order is a label for `accept` and a job's fields; None waits for a result. An error
        or Ctrl-C cancels the rest."""
        try:
            for order in orders:
                if order:
                    self._submit(_Order(*order))
                else:
                    self._receive()
                while len(self._orders) >= max(self._window, 3 * len(self._transport.workers), 1):
                    self._receive()
            while self._orders:
                self._receive()
                self._race_stragglers()
        finally:
            if self._orders:
                self._transport.cancel(self._orders)

    def start(self, label: _T, fields: dict[str, Any]) -> None:
        """Without waiting. `run` or `abandon` must follow."""
        self._submit(_Order(label, fields))

    def abandon(self) -> None:
        self._report.bytes_sent += sum(job.bytes_sent for job in self._orders)
        self._transport.cancel(self._orders)
        self._orders.clear()

    def _submit(self, order: _Order[_T], **changes: Any) -> None:
        outcomes = self._outcomes
        job = Job(
            on_done=lambda job, outcome: outcomes.put((job, outcome, time.perf_counter())),
            **order.fields | changes,
        )
        order.jobs.append(job)
        self._orders[job] = order
        self._transport.submit(job)

    def _receive(self) -> None:
        self._on_wait()
        try:
            # With a timeout, because on Windows Ctrl-C does not interrupt a wait.
            job, outcome, arrived = self._outcomes.get(timeout=0.1)
        except queue.Empty:
            return
        if not (order := self._orders.get(job)):
            return
        for twin in order.jobs:
            del self._orders[twin]
            self._report.bytes_sent += twin.bytes_sent
            self._report.retries += twin.retries
        if losers := [twin for twin in order.jobs if twin is not job]:
            self._transport.cancel(losers)
            self._report.retries += job is not order.jobs[0]
        if isinstance(outcome, Error):
            raise outcome
        self._report.bytes_received += outcome.bytes_received
        self._report._trace.note(job, outcome, arrived)
        self._answered.pop(outcome.worker_id, None)
        self._answered[outcome.worker_id] = None
        self._longest = max(self._longest, outcome.body.get("seconds", 0))
        self._accept(order.label, outcome._replace(is_twin=job is not order.jobs[0]))
        self._last_answer = time.monotonic()

    def _race_stragglers(self) -> None:
        patience = self._head_start + self._longest / 2
        if time.monotonic() - self._last_answer < patience:
            return
        live = {worker.id for worker in self._transport.workers}
        busy = {job.pin for job in self._orders}
        free = [worker for worker in reversed(self._answered) if worker in live - busy]
        # An unpinned job may be with any worker, so one is sure to be free only if they are few.
        if free and sum(not job.pin for job in self._orders) < 2 * len(live):
            late = [order for order in self._orders.values() if len(order.jobs) == 1]
            for index, order in enumerate(reversed(late)):
                self._submit(order, pin=free[index % len(free)])
