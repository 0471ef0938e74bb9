"""Tracks the masters that use the cluster: their queues, their errors and the latest tile map.

The page calls a master a program, because that is what its user started.
"""

import math
from collections import Counter
from dataclasses import dataclass, field
from typing import Any

from add_package.broker.telemetry import TelemetryReport
from add_package.broker.watcher import ClusterSnapshot
from add_package.dashboard.timeline import RecentRate

# The tile map stays with one master until that has sent none for this long, which is a few
# refreshes of the page. With two masters at work, it would otherwise jump between them.
_TILE_MAP_SECONDS = 3.0
# More would push the rest of the page out of sight.
_MAX_ERRORS = 5


@dataclass
class _MasterHistory:
    """What one master has reported while a page was open."""

    program: str
    unanswered: int = 0
    # The jobs that have ended, by kind.
    done: Counter[str] = field(default_factory=Counter)
    rate: RecentRate = field(default_factory=RecentRate)


class MasterTracker:
    """Builds the fields `queue`, `errors` and `board` of the page's state from snapshots."""

    def __init__(self) -> None:
        # These two go by master id. The second has the worker of each job that is claimed.
        self._masters: dict[str, _MasterHistory] = {}
        self._holders: dict[str, list[str]] = {}
        self._last_probe = -math.inf
        # The latest time and program of each error's text, oldest first.
        self._errors: dict[str, tuple[float, str]] = {}
        # The report whose tile map is shown, and each master's latest one that has not been.
        self._shown: TelemetryReport | None = None
        self._unshown: dict[str, TelemetryReport] = {}
        # The time of the latest snapshot.
        self._time = 0.0

    def update(self, snapshot: ClusterSnapshot) -> None:
        self._time, self._holders = snapshot.time, snapshot.holders
        for report in snapshot.reports:
            self._add_report(report)
        self._masters = {m: history for m, history in self._masters.items() if m in self._holders}
        self._errors = dict(list(self._errors.items())[-_MAX_ERRORS:])
        if self._shown:
            self._shown = self._unshown.pop(self._shown.master, self._shown)
        is_fresh = self._shown and _changed_at(self._shown) > self._time - _TILE_MAP_SECONDS
        if self._unshown and not is_fresh:
            self._shown = max(filter(None, [*self._unshown.values(), self._shown]), key=_changed_at)
            self._unshown.clear()

    def _add_report(self, report: TelemetryReport) -> None:
        history = self._masters.setdefault(report.master, _MasterHistory(report.program))
        history.unanswered = report.unanswered
        history.done.update(report.done)
        history.rate.add(report.time, sum(report.done.values()))
        if report.is_measuring:
            self._last_probe = report.time
        for text in report.errors:
            self._errors.pop(text, None)
            self._errors[text] = report.time, report.program
        if report.tile_map:
            self._unshown[report.master] = report

    def queue(self) -> list[dict[str, Any]]:
        """Counts the jobs of each live master. A worker runs one, and holds any others ahead."""
        return [
            {
                "program": history.program,
                "waiting": max(history.unanswered - len(self._holders[master]), 0),
                "running": len(set(self._holders[master])),
                "ahead": len(self._holders[master]) - len(set(self._holders[master])),
                "done": dict(history.done),
                "per_second": history.rate.per_second(self._time),
            }
            for master, history in self._masters.items()
        ]

    def seconds_since_probes(self) -> float:
        return max(self._time - self._last_probe, 0)

    def errors(self) -> list[dict[str, Any]]:
        """Describes the last few errors of jobs, the latest first."""
        return [
            {"text": text, "program": program, "minutes_ago": self._minutes_since(time)}
            for text, (time, program) in reversed(self._errors.items())
        ]

    def tile_map(self) -> dict[str, Any] | None:
        """Returns the `TileMap.as_report` to show, with its master and its age, if there is one."""
        if not (self._shown and self._shown.tile_map):
            return None
        return {
            **self._shown.tile_map,
            "program": self._shown.program,
            "has_left": self._shown.master not in self._holders,
            "minutes_ago": self._minutes_since(_changed_at(self._shown)),
        }

    def _minutes_since(self, time: float) -> int:
        return max(int(self._time - time) // 60, 0)


def _changed_at(report: TelemetryReport) -> float:
    """Returns when the report's tile map last changed, on the server's clock."""
    return report.time - report.tile_map_age
