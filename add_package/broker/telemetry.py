"""Collects what a master's heartbeat carries for dashboards.

That is always its status. While a dashboard is open, it is also a report of what each worker did.
The master adds its jobs' times up into ticks, so a report is as small, and as cheap to show, at
ten thousand jobs a second as at one.
"""

import logging
import time
import traceback
from collections import Counter, defaultdict
from collections.abc import Callable, Collection
from dataclasses import dataclass
from functools import partial
from typing import Any

from add_package.broker.master_status import StatusCollector
from add_package.broker.messages import Times
from add_package.broker.submission import TILE_FAMILY, Reply, Submission, clock_offset
from add_package.broker.tile_map import TileMap
from add_package.errors import Error
from add_package.wire.signing import seal

log = logging.getLogger(__name__)

# Tick number n begins at n times this many seconds, on the server's clock. Shorter ticks would make
# a finer timeline, and larger reports.
TICK_SECONDS = 0.25
# A timeline reaches back this many ticks, which make a minute.
TICKS = 240
# The least time between reports. A busy master thus sends one with every second heartbeat.
_PAUSE_SECONDS = 0.4

# Seconds of work, by worker name and then by tick.
Ticks = dict[str, dict[int, float]]


@dataclass(frozen=True)
class TelemetryReport:
    """What a master's jobs have done since its last report."""

    master: str
    # The time spent on computing, and on fetching and sending.
    computing: Ticks
    transferring: Ticks
    # The bytes of each worker's jobs and their results, by its name.
    traffic: dict[str, int]
    # What `TileMap.as_report` returns, or None if that has not changed.
    tile_map: dict[str, Any] | None
    # When it was made, in seconds on the server's clock.
    time: float
    # Whether probes have ended, or are all that is out.
    is_measuring: bool = False
    # The seconds since the tile map changed. The first report to a dashboard may have an old one.
    tile_map_age: float = 0.0


class TelemetryCollector:
    """Sums up finished jobs. Only the queue's thread may use it, apart from its `status`."""

    def __init__(self, key: bytes, master: str) -> None:
        self._key, self._master = key, master
        self.status = StatusCollector(key, master)
        self.is_watched = False
        self.tile_map: TileMap | None = None
        # The tile map that was last reported, and how many of its tiles were done then.
        self._shown: tuple[TileMap, int] | None = None
        # The offset is what to add to our `perf_counter` to get the server's time.
        self._server_offset = self._next_report = 0.0
        self._has_probed = self._has_warned = False
        self._traffic: Counter[str] = Counter()
        # By worker name and id: each job's times, and when its result arrived.
        self._times: dict[tuple[str, str], list[tuple[Times, float]]] = defaultdict(list)

    def note_heartbeat(self, server_ms: int, *, is_watched: bool) -> None:
        """Takes a heartbeat's answer: the server's time, and whether a dashboard is open."""
        self.is_watched = is_watched
        self._server_offset = server_ms / 1000 - time.perf_counter()
        if not is_watched:
            self._clear()
            self._shown = None

    def note(self, submission: Submission, outcome: Reply | Error) -> None:
        """Counts a job that has ended."""
        has_failed = isinstance(outcome, Error) or outcome.result.has_failed
        self.status.note_job(submission.job.kind, has_failed=has_failed)
        # A task's error is noted with its future.
        if isinstance(outcome, Error) and submission.family == TILE_FAMILY:
            message = "".join(traceback.format_exception_only(outcome))
            self.status.note_error(submission.name, message, message)
        if self.is_watched and isinstance(outcome, Reply):
            self.note_times(submission, outcome)

    def note_times(self, submission: Submission, reply: Reply) -> None:
        """Adds a job to the next report."""
        self._has_probed |= submission.job.kind == "probe"
        self._traffic[reply.worker_name] += submission.bytes_sent + reply.bytes_received
        self._times[reply.worker_name, reply.worker_id].append((reply.times, reply.arrived))

    def records(
        self, sent: Collection[Submission], held_back: int, *, is_last: bool = False
    ) -> tuple[bytes, bytes]:
        """Returns the signed status and the signed report, or no bytes for one that is not due.

        `sent` are the open jobs, and `held_back` counts the other unanswered ones.
        """
        now, status, report = time.perf_counter(), b"", b""
        server_time = now + self._server_offset
        if self._server_offset and (is_last or self.status.is_due(is_watched=self.is_watched)):
            make = partial(self.status.report, server_time, len(sent) + held_back, has_left=is_last)
            status = self._try_to_make(make)
        if self.is_watched and (is_last or now >= self._next_report):
            self._next_report = now + _PAUSE_SECONDS
            report = self._try_to_make(partial(self._report, sent, server_time))
            self._clear()
        return status, report

    def _try_to_make(self, make: Callable[[], bytes]) -> bytes:
        """Returns a record, or no bytes if making it raises, since that would fail every job."""
        try:
            return make()
        except Exception as error:
            if not self._has_warned:
                self._has_warned = True
                log.warning("The dashboard may lag behind this run: %r. Please report this.", error)
            return b""

    def _report(self, sent: Collection[Submission], server_time: float) -> bytes:
        report = TelemetryReport(
            self._master,
            *self._ticks(server_time),
            self._traffic,
            self._changed_tile_map(),
            server_time,
            self._has_probed or {submission.job.kind for submission in sent} == {"probe"},
            time.perf_counter() - self.tile_map.changed_at if self.tile_map else 0.0,
        )
        return seal(self._key, "telemetry", self._master, report)

    def _clear(self) -> None:
        self._has_probed = False
        self._traffic.clear()
        self._times.clear()

    def _changed_tile_map(self) -> dict[str, Any] | None:
        if not self.tile_map or self._shown == (self.tile_map, len(self.tile_map.done)):
            return None
        self._shown = self.tile_map, len(self.tile_map.done)
        return self.tile_map.as_report()

    def _ticks(self, now: float) -> tuple[Ticks, Ticks]:
        """Returns the time of computing and that of transferring, on the server's clock."""
        computing: Ticks = defaultdict(lambda: defaultdict(float))
        transferring: Ticks = defaultdict(lambda: defaultdict(float))
        oldest = now - TICKS * TICK_SECONDS
        for (name, _), results in self._times.items():
            offset = self._server_offset + clock_offset(results)
            compute, transfer = computing[name], transferring[name]
            for (fetching, fetched, began, ended, sending, sent, claiming, commit), _ in results:
                if commit:
                    _add_span(transfer, commit[0] + offset, commit[1] + offset, oldest)
                fetching = claiming or fetching
                tick = int((fetching + offset) / TICK_SECONDS)
                # When jobs are many, most lie within one tick, and this is the quicker way.
                if sent + offset < (tick + 1) * TICK_SECONDS:
                    compute[tick] += ended - began
                    transfer[tick] += fetched - fetching + sent - sending
                else:
                    _add_span(transfer, fetching + offset, fetched + offset, oldest)
                    _add_span(compute, began + offset, ended + offset, oldest)
                    _add_span(transfer, sending + offset, sent + offset, oldest)
        return computing, transferring


def _add_span(ticks: dict[int, float], start: float, end: float, oldest: float) -> None:
    """Adds to each tick its part of a span of time. What lies before `oldest` is left out."""
    start = max(start, oldest)
    while start < end:
        tick = int(start / TICK_SECONDS)
        stop = min(end, (tick + 1) * TICK_SECONDS)
        ticks[tick] += stop - start
        start = stop
