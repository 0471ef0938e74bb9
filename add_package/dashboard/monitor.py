"""Finds this user's clusters, and reads one whenever a page asks. With none open it is idle."""

import contextlib
import json
import threading
import time
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any

from add_package.broker.address import Address
from add_package.broker.master_status import MasterStatus
from add_package.broker.watcher import Watcher
from add_package.cluster import local_registry
from add_package.cluster.commands.status import current_cluster, why_lost
from add_package.dashboard.tracker import ClusterTracker
from add_package.errors import Error, NotRunning

_FORMAT_VERSION = 1
# Pages that ask within this time share one snapshot. It is half of the pause in `page/main.js`, so
# that a single page never gets the same one twice.
_FRESH_SECONDS = 0.5
_NO_CLUSTER = (
    "No cluster is running. Start one with `add-package up`, or run a script that uses ap.local()."
)


@dataclass
class _Cluster:
    """A cluster that the page can show."""

    name: str
    label: str
    # It is None for a local cluster that has ended, which has its `last_statuses` instead.
    address: Address | None
    last_statuses: list[MasterStatus] = field(default_factory=list)
    # The hosts that should be there, each with the reason to show if it is not.
    expected: dict[str, str] = field(default_factory=dict)


@dataclass
class _View:
    """The connection to one cluster, what has been seen of it, and the last state."""

    tracker: ClusterTracker = field(default_factory=ClusterTracker)
    watcher: Watcher | None = None
    state: dict[str, Any] = field(default_factory=dict)
    stale_at: float = 0.0

    def disconnect(self) -> None:
        if self.watcher:
            self.watcher.close()
        self.watcher = None


class Monitor:
    """The source of the page's state. The server's threads share one."""

    def __init__(self) -> None:
        self._views: dict[str, _View] = {}
        self._lock, self._started = threading.Lock(), time.time()

    def state(self, chosen: str = "") -> bytes:
        """Returns the state of the cluster named `chosen`, or else of the first, as JSON.

        If that cannot be read, the state has an `error` in the place of its hosts and workers.
        """
        with self._lock:
            clusters, problem = self._find_clusters()
            for name in self._views.keys() - {cluster.name for cluster in clusters}:
                self._views.pop(name).disconnect()
            state: dict[str, Any] = {"error": problem or _NO_CLUSTER}
            if shown := _choose(clusters, chosen, has_problem=bool(problem)):
                state = self._describe(shown)
            tabs = [{"name": c.name, "label": c.label, "is_shown": c is shown} for c in clusters]
        return json.dumps({"version": _FORMAT_VERSION, **state, "clusters": tabs}).encode()

    def _find_clusters(self) -> tuple[list[_Cluster], str]:
        """Returns the clusters, the preferred one first, and any fault in naming the main one.

        That is the one that `connect` would find. Then come the local ones, the newest first, and
        those that have ended since the dashboard started.
        """
        clusters, problem = [], ""
        try:
            with contextlib.suppress(NotRunning):
                address, members = current_cluster()
                expected = {name: why_lost(member) for name, member in members.items()}
                clusters.append(_Cluster(address.cluster, "The cluster", address, [], expected))
        except Error as error:
            problem = str(error)
        ended = []
        for local in local_registry.read():
            label = f"ap.local() of {local.program}"
            if any(cluster.name == local.name for cluster in clusters):
                continue
            if local.url and local.is_running:
                clusters.append(_Cluster(local.name, label, Address.of_cluster(local.url)))
            elif local.time > self._started or local.name in self._views:
                ended.append(_Cluster(local.name, f"{label}, ended", None, local.statuses))
        return clusters + ended, problem

    def _describe(self, cluster: _Cluster) -> dict[str, Any]:
        view = self._views.setdefault(cluster.name, _View())
        if time.monotonic() < view.stale_at:
            return view.state
        if view.watcher and view.watcher.address != cluster.address:
            view.disconnect()
        if cluster.address:
            view.watcher = view.watcher or Watcher(cluster.address)
            try:
                view.state = view.tracker.describe(view.watcher.snapshot(), cluster.expected)
                view.state["redis"] = str(cluster.address)
            except Error as error:
                view.state = {"error": str(error)}
        else:
            view.state = view.tracker.describe_unreachable(cluster.last_statuses)
            view.state["error"] = "This cluster has ended. The page waits for the next one."
            view.state["has_ended"] = True
        view.stale_at = time.monotonic() + _FRESH_SECONDS
        return view.state


def _choose(clusters: Sequence[_Cluster], name: str, *, has_problem: bool) -> _Cluster | None:
    """Returns the cluster of this name, or else the first, unless that would hide a problem."""
    default = clusters[0] if clusters and not has_problem else None
    return next((cluster for cluster in clusters if cluster.name == name), default)
