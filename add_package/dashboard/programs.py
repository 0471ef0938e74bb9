"""The programs that use the cluster: their queues, their errors, and the latest tile map."""

import math
from collections import Counter, deque
from dataclasses import dataclass, field
from typing import Any

from add_package.broker.telemetry import TelemetryReport
from add_package.broker.watcher import ClusterSnapshot

_RATE_SECONDS = 5.0
# With two programs at work, the map would otherwise jump between them.
_BOARD_SECONDS = 3.0


@dataclass
class _Program:
    name: str
    unanswered: int = 0
    # By kind, while it was watched.
    done: Counter[str] = field(default_factory=Counter)
    # Times, and how many jobs were reported as done then.
    recent: deque[tuple[float, int]] = field(default_factory=lambda: deque(maxlen=32))


class Programs:
    def __init__(self) -> None:
        # By master id.
        self._programs: dict[str, _Program] = {}
        # The worker of each job that one holds.
        self._holders: dict[str, list[str]] = {}
        self._measured = -math.inf
        # The latest of each text, with its time and its program, oldest first.
        self._errors: dict[str, tuple[float, str]] = {}
        # The one that the map is from, and the latest map of each master since then.
        self._shown: TelemetryReport | None = None
        self._boards: dict[str, TelemetryReport] = {}
        self._time = 0.0

    def update(self, sight: ClusterSnapshot) -> None:
        self._time = sight.time
        for report in sight.reports:
            self._read(report)
        self._holders = sight.holders
        self._programs = {m: known for m, known in self._programs.items() if m in self._holders}
        self._errors = dict(list(self._errors.items())[-5:])
        if self._shown:
            self._shown = self._boards.pop(self._shown.master, self._shown)
        if self._boards and not (self._shown and self._shown.time > self._time - _BOARD_SECONDS):
            self._shown = max(self._boards.values(), key=lambda report: report.time)
            self._boards.clear()

    def _read(self, report: TelemetryReport) -> None:
        program = self._programs.setdefault(report.master, _Program(report.program))
        program.unanswered = report.unanswered
        program.done.update(report.done)
        program.recent.append((report.time, sum(report.done.values())))
        if report.is_measuring:
            self._measured = report.time
        for text in report.errors:
            self._errors.pop(text, None)
            self._errors[text] = report.time, report.program
        if report.tile_map:
            self._boards[report.master] = report

    def queue(self) -> list[dict[str, Any]]:
        since = self._time - _RATE_SECONDS
        return [
            {
                "program": program.name,
                "waiting": max(program.unanswered - len(self._holders[master]), 0),
                # A worker runs one job at a time.
                "running": len(set(self._holders[master])),
                "ahead": len(self._holders[master]) - len(set(self._holders[master])),
                "done": dict(program.done),
                "per_second": sum(n for time, n in program.recent if time > since) / _RATE_SECONDS,
            }
            for master, program in self._programs.items()
        ]

    def seconds_since_probes(self) -> float:
        return max(self._time - self._measured, 0)

    def errors(self) -> list[dict[str, Any]]:
        """The latest first."""
        return [
            {"text": text, "program": program, "minutes_ago": self._minutes_since(time)}
            for text, (time, program) in reversed(self._errors.items())
        ]

    def tile_map(self) -> dict[str, Any] | None:
        if not (self._shown and self._shown.tile_map):
            return None
        return {
            **self._shown.tile_map,
            "program": self._shown.program,
            "has_left": self._shown.master not in self._holders,
            "minutes_ago": self._minutes_since(self._shown.time),
        }

    def _minutes_since(self, time: float) -> int:
        return max(int(self._time - time) // 60, 0)
