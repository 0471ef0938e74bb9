"""Reads the cluster whenever a page asks, and so costs nothing while none is open."""

import json
import threading
import time
from typing import Any

from add_package.broker.address import Address
from add_package.broker.telemetry import TICK_SECONDS
from add_package.broker.watcher import Watcher
from add_package.cluster.commands.status import current_cluster, why_lost
from add_package.dashboard.bottleneck import describe_bottleneck
from add_package.dashboard.hosts import HostTracker
from add_package.dashboard.masters import MasterTracker
from add_package.errors import Error, NotRunning

_FORMAT_VERSION = 1
# Pages that ask within this time share one snapshot. It is half of the pause in `page.js`, so that
# a single page never gets the same one twice.
_FRESH_SECONDS = 0.5


def describe_error(error: Error) -> str:
    """Returns an error's message, without the advice to use `ap.local()`, which is not shown."""
    if isinstance(error, NotRunning):
        return (
            "No cluster is running. Start one with `add-package up`: "
            "the workers of ap.local() are private, and not shown."
        )
    return str(error)


class _ClusterTracker:
    """The connection to one cluster, and all that has been seen of it."""

    def __init__(self, address: Address) -> None:
        self.watcher, self._hosts, self._masters = Watcher(address), HostTracker(), MasterTracker()

    def describe(self, expected: dict[str, str]) -> dict[str, Any]:
        """Takes a snapshot, and returns the state. `expected` is as for `HostTracker.hosts`."""
        snapshot = self.watcher.snapshot()
        self._hosts.update(snapshot)
        self._masters.update(snapshot)
        workers, queue = self._hosts.workers(), self._masters.queue()
        return {
            "redis": str(self.watcher.address),
            "verdict": describe_bottleneck(workers, queue, self._masters.seconds_since_probes()),
            "hosts": self._hosts.hosts(expected),
            "workers": workers,
            "tick_seconds": TICK_SECONDS,
            "queue": queue,
            "board": self._masters.tile_map(),
            "errors": self._masters.errors(),
        }


class Monitor:
    """The source of the page's state. The server's threads share one."""

    def __init__(self) -> None:
        self._tracker: _ClusterTracker | None = None
        self._lock = threading.Lock()
        self._state, self._stale_at = b"", 0.0

    def state(self) -> bytes:
        """Returns the state as JSON. With no cluster, it has only a `version` and an `error`."""
        with self._lock:
            if time.monotonic() >= self._stale_at:
                self._state = json.dumps({"version": _FORMAT_VERSION, **self._describe()}).encode()
                self._stale_at = time.monotonic() + _FRESH_SECONDS
            return self._state

    def _describe(self) -> dict[str, Any]:
        try:
            # `up` may have started another cluster since the last time, or added a host.
            address, members = current_cluster()
            if self._tracker and self._tracker.watcher.address != address:
                self._tracker.watcher.close()
                self._tracker = None
            self._tracker = self._tracker or _ClusterTracker(address)
            return self._tracker.describe({name: why_lost(m) for name, m in members.items()})
        except Error as error:
            return {"error": describe_error(error)}
