"""Keeps all that has been seen of one cluster, and describes it as the page's state."""

import math
import time
from typing import Any

from add_package.broker.master_status import MasterStatus
from add_package.broker.telemetry import TICK_SECONDS
from add_package.broker.watcher import ClusterSnapshot
from add_package.dashboard.bottleneck import describe_bottleneck
from add_package.dashboard.hosts import HostTracker
from add_package.dashboard.masters import MasterTracker
from add_package.dashboard.tile_maps import TileMapTracker


class ClusterTracker:
    """Joins what the trackers of hosts, masters and tile maps make of each snapshot."""

    def __init__(self) -> None:
        self._hosts, self._masters = HostTracker(), MasterTracker()
        self._tile_maps, self._last_probe = TileMapTracker(), -math.inf

    def describe(self, snapshot: ClusterSnapshot, expected: dict[str, str]) -> dict[str, Any]:
        """Takes the next snapshot. `expected` is as for `HostTracker.hosts`."""
        for tracker in (self._hosts, self._masters, self._tile_maps):
            tracker.update(snapshot)
        probes = (report.time for report in snapshot.reports if report.is_measuring)
        self._last_probe = max([self._last_probe, *probes])
        workers, queue = self._hosts.workers(), self._masters.queue()
        return {
            "verdict": describe_bottleneck(
                workers, queue, max(snapshot.time - self._last_probe, 0)
            ),
            "programs": self._masters.programs(),
            "errors": self._masters.errors(),
            "hosts": self._hosts.hosts(expected),
            "workers": workers,
            "tick_seconds": TICK_SECONDS,
            "queue": queue,
            "board": self._tile_maps.describe(self._masters.name),
        }

    def describe_unreachable(self, last_statuses: list[MasterStatus]) -> dict[str, Any]:
        """Describes the programs of a cluster that is gone, and is known to stay so."""
        self._masters.update(ClusterSnapshot(time.time(), [], [], {}, [], last_statuses))
        return {"programs": self._masters.programs(), "errors": self._masters.errors()}
