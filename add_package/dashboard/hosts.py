"""Tracks the hosts and their workers. Redis forgets those that fall silent, and this does not."""

from dataclasses import asdict, dataclass, field
from itertools import chain, repeat
from typing import Any

from add_package.broker.hosts import Host
from add_package.broker.keys import WATCH_MS
from add_package.broker.roster import Worker
from add_package.broker.telemetry import TICK_SECONDS, TICKS
from add_package.broker.watcher import ClusterSnapshot
from add_package.dashboard.timeline import HOLDING, LOST, PRESENT, RecentRate, Timeline

_FELL_SILENT = "it has stopped, or is asleep, off or cut off."


@dataclass
class _WorkerHistory:
    """What is known under one worker's name, which outlasts its processes."""

    # Its latest description of itself.
    worker: Worker
    # Its index among the page's colours.
    colour: int
    is_lost: bool = False
    # How often its process has ended, and another has taken its place.
    restarts: int = 0
    # Whether it held a job in the latest snapshot.
    held_job: bool = False
    timeline: Timeline = field(default_factory=Timeline)
    # The bytes of its jobs and their results.
    traffic: RecentRate = field(default_factory=RecentRate)


class HostTracker:
    """Builds the fields `hosts` and `workers` of the page's state from a series of snapshots."""

    def __init__(self) -> None:
        # All of these go by name.
        self._workers: dict[str, _WorkerHistory] = {}
        self._hosts: dict[str, Host] = {}
        self._live_hosts: set[str] = set()
        self._host_last_seen: dict[str, float] = {}
        # The time of the latest snapshot.
        self._time = 0.0

    def update(self, snapshot: ClusterSnapshot) -> None:
        self._hosts |= {host.name: host for host in snapshot.hosts}
        self._live_hosts = {host.name for host in snapshot.hosts}
        self._host_last_seen |= dict.fromkeys(self._live_hosts, snapshot.time)
        for worker in snapshot.workers:
            if worker.name not in self._workers:
                self._workers[worker.name] = _WorkerHistory(worker, self._free_colour())
            history = self._workers[worker.name]
            history.restarts += history.worker.ready and history.worker.id != worker.id
            history.worker = worker
        self._mark_timelines(snapshot)
        for report in snapshot.reports:
            for name in report.computing.keys() & self._workers.keys():
                self._workers[name].timeline.add(report.computing[name], report.transferring[name])
                self._workers[name].traffic.add(report.time, report.traffic[name])
        self._time = snapshot.time

    def _free_colour(self) -> int:
        taken = {history.colour for history in self._workers.values()}
        return min({*range(len(taken) + 1)} - taken)

    def _mark_timelines(self, snapshot: ClusterSnapshot) -> None:
        """Marks each worker as lost, holding a job or present, since the snapshot before."""
        # After a longer gap, the masters had stopped reporting.
        was_watched = 0 <= snapshot.time - self._time < WATCH_MS / 1000
        ticks = range(_tick(self._time if was_watched else snapshot.time), _tick(snapshot.time) + 1)
        live = {worker.name for worker in snapshot.workers}
        holders = {worker for workers in snapshot.holders.values() for worker in workers}
        for name, history in list(self._workers.items()):
            history.is_lost, holds_job = name not in live, history.worker.id in holders
            if history.is_lost and history.worker.is_relief:  # It was meant to go.
                del self._workers[name]
            elif history.is_lost or (history.restarts and not history.worker.ready):
                history.timeline.mark(ticks, LOST)
            elif history.worker.ready:
                history.timeline.mark(ticks, HOLDING if holds_job and history.held_job else PRESENT)
            history.held_job = holds_job

    def workers(self) -> list[dict[str, Any]]:
        """Describes each worker with its timeline, in the order of `hosts`."""
        ticks = range(_tick(self._time) - TICKS, _tick(self._time))
        described = [self._describe_worker(history, ticks) for history in self._workers.values()]
        return sorted(described, key=lambda w: (self._order(w["host"]), len(w["name"]), w["name"]))

    def hosts(self, expected: dict[str, str]) -> list[dict[str, Any]]:
        """Describes each host, the center first.

        `expected` has the hosts that should be there, each with the reason to show if it is not.
        """
        names = {*self._hosts, *expected, *(each.worker.host for each in self._workers.values())}
        ordered = sorted(names, key=self._order)
        return [self._describe_host(name, expected.get(name, _FELL_SILENT)) for name in ordered]

    def _link(self, host: str) -> str | None:
        return self._hosts[host].link if host in self._hosts else None

    def _order(self, host: str) -> tuple[bool, str]:
        return self._link(host) != "local", host

    def _describe_worker(self, history: _WorkerHistory, ticks: range) -> dict[str, Any]:
        worker = history.worker
        return {
            "name": worker.name,
            "host": worker.host,
            "is_remote": self._link(worker.host) not in ("local", None),
            "device": worker.device,
            "state": "lost" if history.is_lost else "ready" if worker.ready else "starting",
            "restarts": history.restarts,
            "jobs_done": worker.jobs_done,
            "colour": history.colour,
            **history.timeline.describe(ticks),
        }

    def _describe_host(self, name: str, why_lost: str) -> dict[str, Any]:
        workers = [history for history in self._workers.values() if history.worker.host == name]
        is_live = name in self._live_hosts or not all(history.is_lost for history in workers)
        described: dict[str, Any] = {
            "name": name,
            "state": "ready" if is_live else "lost",
            "link": self._link(name),
            "bytes_per_second": round(sum(each.traffic.per_second(self._time) for each in workers)),
            "errors": [] if is_live else [f"{name} is lost: {why_lost}"],
            "logged": [],
        }
        if host := self._hosts.get(name):
            software = host.system, f"Python {host.python}", host.torch and f"torch {host.torch}"
            described["software"] = ", ".join(filter(None, software))
            described["errors"] += filter(None, [host.failure, *host.warnings])
            silence = self._time - self._host_last_seen[name]
            described["logged"] = [
                {"text": text, "minutes_ago": max(int(age + silence) // 60, 0)}
                # An older host sends no ages.
                for text, age in zip(host.errors, chain(host.error_ages, repeat(0)), strict=False)
                if not text.endswith(tuple(host.warnings))  # Those are in its log too.
            ]
        if host and is_live:
            described |= {"cpu_percent": host.cpu_percent, "memory_percent": host.memory_percent}
            described["gpus"] = list(map(asdict, host.gpus))
            if not host.ready:
                described["state"] = "failing" if host.failure else "starting"
        return described


def _tick(seconds: float) -> int:
    return int(seconds / TICK_SECONDS)
