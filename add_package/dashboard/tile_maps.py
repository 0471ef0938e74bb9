"""Chooses the one tile map that the page shows, among those of all masters."""

from collections.abc import Callable
from typing import Any

from add_package.broker.telemetry import TelemetryReport
from add_package.broker.watcher import ClusterSnapshot
from add_package.dashboard.masters import minutes

# The map stays with one master until that has sent none for this long, which is a few refreshes of
# the page. With two masters at work, it would otherwise jump between them.
_HOLD_SECONDS = 3.0


class TileMapTracker:
    """Builds the field `board` of the page's state from a series of snapshots."""

    def __init__(self) -> None:
        # The report whose tile map is shown, and each master's latest one that has not been.
        self._shown: TelemetryReport | None = None
        self._unshown: dict[str, TelemetryReport] = {}
        # The live masters and the time, as of the latest snapshot.
        self._live: set[str] = set()
        self._time = 0.0

    def update(self, snapshot: ClusterSnapshot) -> None:
        self._time, self._live = snapshot.time, set(snapshot.holders)
        self._unshown |= {report.master: report for report in snapshot.reports if report.tile_map}
        if self._shown:
            self._shown = self._unshown.pop(self._shown.master, self._shown)
        is_fresh = self._shown and _changed_at(self._shown) > self._time - _HOLD_SECONDS
        if self._unshown and not is_fresh:
            self._shown = max(filter(None, [*self._unshown.values(), self._shown]), key=_changed_at)
            self._unshown.clear()

    def describe(self, name_of: Callable[[str], str]) -> dict[str, Any] | None:
        """Returns the `TileMap.as_report` to show, with its program and its age, if any."""
        if not (self._shown and self._shown.tile_map):
            return None
        return {
            **self._shown.tile_map,
            "program": name_of(self._shown.master),
            "has_left": self._shown.master not in self._live,
            "minutes_ago": minutes(self._time - _changed_at(self._shown)),
        }


def _changed_at(report: TelemetryReport) -> float:
    """Returns when the report's tile map last changed, on the server's clock."""
    return report.time - report.tile_map_age
