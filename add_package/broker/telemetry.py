"""What a master tells the dashboards. It rides on the heartbeat, and only while one is open.

The master adds its jobs' times up into ticks, so a bulletin is as small, and as cheap to show, at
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
from add_package.broker.jobs import Reply, Submission, clock_offset
from add_package.broker.messages import Times
from add_package.broker.tile_map import TileMap
from add_package.errors import Error
from add_package.wire.signing import seal

# Tick number n begins at n times this many seconds, on the server's clock.
TICK_SECONDS = 0.25
# How far back a timeline reaches.
TICKS = 240
_PAUSE_SECONDS = 0.4
_EXCERPT_CHARACTERS = 400


@dataclass(frozen=True)
class TelemetryReport:
    """What has happened since this master's last one."""

    master: str
    # The script, its process and its computer, in words.
    program: str
    # Its jobs in Redis, on workers, and still held back.
    unanswered: int
    # How many jobs of each kind have ended.
    done: dict[str, int]
    # By worker name, then by tick: seconds of computing, and of fetching and sending.
    computing: dict[str, dict[int, float]]
    transferring: dict[str, dict[int, float]]
    # By worker name: the bytes of its jobs and their results.
    traffic: dict[str, int]
    errors: Sequence[str]
    # See `TileMap.picture`. None if it has not changed.
    tile_map: dict[str, Any] | None
    # In seconds, on the server's clock.
    time: float
    # Whether probes have ended, or are all that is out.
    is_measuring: bool = False


class TelemetryCollector:
    """For the queue's thread. While nobody watches, a job costs it one look at `is_watched`."""

    def __init__(self, key: bytes, master: str) -> None:
        self._key, self._master = key, master
        self.is_watched = False
        self.tile_map: TileMap | None = None
        self._shown: tuple[TileMap, int] | None = None
        # Of the server's clock over our `perf_counter`, in seconds.
        self._lead = self._next_report = 0.0
        self._done: Counter[str] = Counter()
        self._traffic: Counter[str] = Counter()
        # By worker name and id: each job's times, and when its result arrived.
        self._times: dict[tuple[str, str], list[tuple[Times, float]]] = defaultdict(list)
        self._errors: deque[str] = deque(maxlen=5)

    def note_watcher(self, server_ms: int) -> None:
        """With the server's time while somebody watches, and otherwise with 0."""
        self.is_watched = server_ms > 0
        self._lead = server_ms / 1000 - time.perf_counter()
        if not self.is_watched:
            self._forget()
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
        """Signed. Empty if none is due."""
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
            *self._ticks(now + self._lead),
            self._traffic,
            [excerpt(text) for text in self._errors],
            self._changed_board(),
            now + self._lead,
            "probe" in self._done or {submission.job.kind for submission in sent} == {"probe"},
        )
        record = seal(self._key, "telemetry", self._master, report)
        self._forget()
        return record

    def _forget(self) -> None:
        for collected in (self._done, self._traffic, self._times, self._errors):
            collected.clear()

    def _changed_board(self) -> dict[str, Any] | None:
        if not self.tile_map or self._shown == (self.tile_map, len(self.tile_map.done)):
            return None
        self._shown = self.tile_map, len(self.tile_map.done)
        return self.tile_map.picture()

    def _ticks(self, now: float) -> tuple[dict[str, dict[int, float]], dict[str, dict[int, float]]]:
        computing: dict[str, dict[int, float]] = defaultdict(lambda: defaultdict(float))
        transferring: dict[str, dict[int, float]] = defaultdict(lambda: defaultdict(float))
        oldest = now - TICKS * TICK_SECONDS
        for (name, _), results in self._times.items():
            lead = self._lead + clock_offset(results)
            own, link = computing[name], transferring[name]
            for (fetching, fetched, began, ended, sending, sent, claiming, commit), _ in results:
                if commit:
                    _spread(link, max(commit[0] + lead, oldest), commit[1] + lead)
                fetching = claiming or fetching
                tick = int((fetching + lead) / TICK_SECONDS)
                if sent + lead < (tick + 1) * TICK_SECONDS:  # As are most, when they are many.
                    own[tick] += ended - began
                    link[tick] += fetched - fetching + sent - sending
                    continue
                parts = (
                    (link, fetching, fetched),
                    (own, began, ended),
                    (link, sending, sent),
                )
                for ticks, start, end in parts:
                    _spread(ticks, max(start + lead, oldest), end + lead)
        return computing, transferring


def _spread(ticks: dict[int, float], start: float, end: float) -> None:
    while start < end:
        tick = int(start / TICK_SECONDS)
        stop = min(end, (tick + 1) * TICK_SECONDS)
        ticks[tick] += stop - start
        start = stop


def excerpt(text: str) -> str:
    """Short, and valid UTF-8. A traceback's two ends say where and what."""
    if len(text) > _EXCERPT_CHARACTERS:
        half = _EXCERPT_CHARACTERS // 2
        text = f"{text[:half]} [...] {text[-half:]}"
    return text.encode(errors="replace").decode()
