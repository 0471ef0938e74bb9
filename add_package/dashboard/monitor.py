"""Looks at the cluster whenever a page asks, and so costs nothing while none is open."""

import json
import threading
import time
from typing import Any

from add_package.broker.address import Address
from add_package.broker.telemetry import TICK_SECONDS
from add_package.broker.watcher import Watcher
from add_package.cluster.commands.status import current, why_lost
from add_package.dashboard.fleet import Fleet
from add_package.dashboard.programs import Programs
from add_package.dashboard.verdict import what_limits
from add_package.errors import Error, NotRunning

_FORMAT_VERSION = 1
# Pages that ask within this time share one look.
_FRESH_SECONDS = 0.5


def in_words(error: Error) -> str:
    """Elsewhere, the advice for a missing cluster is `ap.local()`, which would not help here."""
    if isinstance(error, NotRunning):
        return (
            "No cluster is running. Start one with `add-package up`: "
            "the workers of ap.local() are private, and not shown."
        )
    return str(error)


class _Cluster:
    """All that is known of one."""

    def __init__(self, address: Address) -> None:
        self.watcher, self._fleet, self._programs = Watcher(address), Fleet(), Programs()

    def describe(self, expected: dict[str, str]) -> dict[str, Any]:
        sight = self.watcher.look()
        self._fleet.update(sight)
        self._programs.update(sight)
        workers, queue = self._fleet.workers(), self._programs.queue()
        return {
            "redis": str(self.watcher.address),
            "verdict": what_limits(workers, queue, self._programs.seconds_since_probes()),
            "hosts": self._fleet.hosts(expected),
            "workers": workers,
            "tick_seconds": TICK_SECONDS,
            "queue": queue,
            "board": self._programs.tile_map(),
            "errors": self._programs.errors(),
        }


class Monitor:
    def __init__(self) -> None:
        self._cluster: _Cluster | None = None
        self._lock = threading.Lock()
        self._state, self._stale_at = b"", 0.0

    def state(self) -> bytes:
        """As JSON. Without a cluster that answers, it has only a `version` and an `error`."""
        with self._lock:
            if time.monotonic() >= self._stale_at:
                self._state = json.dumps({"version": _FORMAT_VERSION, **self._look()}).encode()
                self._stale_at = time.monotonic() + _FRESH_SECONDS
            return self._state

    def _look(self) -> dict[str, Any]:
        try:
            # Each time, because `up` may have started another cluster, or added a host.
            address, members = current()
            if self._cluster and self._cluster.watcher.address != address:
                self._cluster.watcher.close()
                self._cluster = None
            self._cluster = self._cluster or _Cluster(address)
            return self._cluster.describe({name: why_lost(m) for name, m in members.items()})
        except Error as error:
            return {"error": in_words(error)}
