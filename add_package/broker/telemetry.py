"""Collects a master's reports for dashboards. They ride on its heartbeat, while one is open.

The master adds its jobs' times up into ticks, so a report is as small, and as cheap to show, at
ten thousand jobs a second as at one.
"""

import os
import sys
import time
from collections import Counter, defaultdict, deque
from collections.abc import Collection, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from add_package import system
from add_package.broker.messages import Times
from add_package.broker.submission import Reply, Submission, clock_offset
from add_package.broker.tile_map import TileMap
from add_package.errors import Error
from add_package.wire.signing import seal

# Tick number n begins at n times this many seconds, on the server's clock. Shorter ticks would make
# a finer timeline, and larger reports.
TICK_SECONDS = 0.25
# A timeline reaches back this many ticks, which make a minute.
TICKS = 240
# The least time between reports. A busy master thus sends one with every second heartbeat.
_PAUSE_SECONDS = 0.4
# An error is cut to a few lines of a dashboard. Whoever submitted the job gets all of it.
_EXCERPT_CHARACTERS = 400

# Seconds of work, by worker name and then by tick.
Ticks = dict[str, dict[int, float]]


@dataclass(frozen=True)
class TelemetryReport:
    """What a master's jobs have done since its last report."""

    master: str
    # The script, its process and its computer, in words.
    program: str
    # How many of its jobs are in Redis, on workers or in its backlog.
    unanswered: int
    # How many jobs of each kind have ended.
    done: dict[str, int]
    # The time spent on computing, and on fetching and sending.
    computing: Ticks
    transferring: Ticks
    # The bytes of each worker's jobs and their results, by its name.
    traffic: dict[str, int]
    errors: Sequence[str]
    # What `TileMap.as_report` returns, or None if that has not changed.
    tile_map: dict[str, Any] | None
    # When it was made, in seconds on the server's clock.
    time: float
    # Whether probes have ended, or are all that is out.
    is_measuring: bool = False
    # The seconds since the tile map changed. The first report to a dashboard may have an old one.
    tile_map_age: float = 0.0


class TelemetryCollector:
    """Sums up finished jobs on the queue's thread, for as long as a dashboard is open."""

    def __init__(self, key: bytes, master: str) -> None:
        self._key, self._master = key, master
        self.is_watched = False
        self.tile_map: TileMap | None = None
        # The tile map that was last reported, and how many of its tiles were done then.
        self._shown: tuple[TileMap, int] | None = None
        # The offset is what to add to our `perf_counter` to get the server's time.
        self._server_offset = self._next_report = 0.0
        self._done: Counter[str] = Counter()
        self._traffic: Counter[str] = Counter()
        # By worker name and id: each job's times, and when its result arrived.
        self._times: dict[tuple[str, str], list[tuple[Times, float]]] = defaultdict(list)
        self._errors: deque[str] = deque(maxlen=5)

    def note_watched(self, server_ms: int) -> None:
        """Takes a heartbeat's answer: the server's time if a dashboard is open, and else 0."""
        self.is_watched = server_ms > 0
        self._server_offset = server_ms / 1000 - time.perf_counter()
        if not self.is_watched:
            self._clear()
            self._shown = None

    def note(self, submission: Submission, outcome: Reply | Error) -> None:
        """Adds a job that has ended to the next report."""
        self._done[submission.job.kind] += 1
        if isinstance(outcome, Error):
            self._errors.append(str(outcome))
            return
        name = outcome.worker_name
        self._traffic[name] += submission.bytes_sent + outcome.bytes_received
        self._times[name, outcome.worker_id].append((outcome.times, outcome.arrived))
        if error := outcome.result.describe_error():
            self._errors.append(f"{submission.name} raised on {name}: {error}")

    def report(
        self, sent: Collection[Submission], held_back: int, *, is_last: bool = False
    ) -> bytes:
        """Returns a signed report, or no bytes if none is due. `sent` are the open jobs."""
        now = time.perf_counter()
        if not self.is_watched or (now < self._next_report and not is_last):
            return b""
        self._next_report = now + _PAUSE_SECONDS
        script = Path(sys.argv[0]).name if sys.argv else ""
        program = f"{script or 'python'} ({os.getpid()} on {system.host_name()})"
        report = TelemetryReport(
            self._master,
            excerpt(program),
            len(sent) + held_back,
            self._done,
            *self._ticks(now + self._server_offset),
            self._traffic,
            [excerpt(text) for text in self._errors],
            self._changed_tile_map(),
            now + self._server_offset,
            "probe" in self._done or {submission.job.kind for submission in sent} == {"probe"},
            now - self.tile_map.changed_at if self.tile_map else 0.0,
        )
        record = seal(self._key, "telemetry", self._master, report)
        self._clear()
        return record

    def _clear(self) -> None:
        for collected in (self._done, self._traffic, self._times, self._errors):
            collected.clear()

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


def excerpt(text: str) -> str:
    """Returns a short, valid UTF-8 text. It keeps both ends, as a traceback needs."""
    if len(text) > _EXCERPT_CHARACTERS:
        half = _EXCERPT_CHARACTERS // 2
        text = f"{text[:half]} [...] {text[-half:]}"
    return text.encode(errors="replace").decode()
