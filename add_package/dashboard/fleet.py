"""The hosts and workers. Redis forgets those that fall silent, so they are remembered here."""

from collections import deque
from dataclasses import dataclass, field
from itertools import chain, repeat
from typing import Any

from add_package.broker.hosts import Host
from add_package.broker.keys import WATCH_MS
from add_package.broker.roster import Worker
from add_package.broker.telemetry import TICK_SECONDS, TICKS
from add_package.broker.watcher import ClusterSnapshot
from add_package.dashboard.timeline import HOLDING, LOST, PRESENT, Timeline

_TRAFFIC_SECONDS = 5.0
_SILENT = "it has stopped, or is asleep, off or cut off."


@dataclass
class _Seat:
    """A worker's name, which outlasts its processes."""

    worker: Worker
    # Its number among the page's colours.
    colour: int
    is_lost: bool = False
    # How often its process has ended, and another has taken its place.
    restarts: int = 0
    # Whether it held a job at the last look.
    held: bool = False
    timeline: Timeline = field(default_factory=Timeline)
    # Times, and the bytes that were reported then.
    traffic: deque[tuple[float, int]] = field(default_factory=lambda: deque(maxlen=256))


class Fleet:
    def __init__(self) -> None:
        # By name.
        self._seats: dict[str, _Seat] = {}
        self._hosts: dict[str, Host] = {}
        self._live_hosts: set[str] = set()
        # When each host last described itself.
        self._heard: dict[str, float] = {}
        self._time = 0.0

    def update(self, sight: ClusterSnapshot) -> None:
        self._hosts |= {host.name: host for host in sight.hosts}
        self._live_hosts = {host.name for host in sight.hosts}
        self._heard |= dict.fromkeys(self._live_hosts, sight.time)
        for worker in sight.workers:
            seat = self._seats.get(worker.name) or self._new_seat(worker)
            seat.restarts += seat.worker.ready and seat.worker.id != worker.id
            seat.worker = worker
        self._mark(sight)
        for report in sight.reports:
            for name in report.computing.keys() & self._seats.keys():
                seat = self._seats[name]
                seat.timeline.add(report.computing[name], report.transferring[name])
                seat.traffic.append((report.time, report.traffic[name]))
        self._time = sight.time

    def _new_seat(self, worker: Worker) -> _Seat:
        taken = {seat.colour for seat in self._seats.values()}
        seat = self._seats[worker.name] = _Seat(worker, min({*range(len(taken) + 1)} - taken))
        return seat

    def _mark(self, sight: ClusterSnapshot) -> None:
        # After a longer gap, the masters had stopped reporting.
        was_watched = 0 <= sight.time - self._time < WATCH_MS / 1000
        ticks = range(_tick(self._time if was_watched else sight.time), _tick(sight.time) + 1)
        live = {worker.name for worker in sight.workers}
        holders = {worker for workers in sight.holders.values() for worker in workers}
        for name, seat in list(self._seats.items()):
            seat.is_lost, holds = name not in live, seat.worker.id in holders
            if seat.is_lost and seat.worker.is_relief:  # It was meant to go.
                del self._seats[name]
            elif seat.is_lost or (seat.restarts and not seat.worker.ready):
                seat.timeline.mark(ticks, LOST)
            elif seat.worker.ready:
                seat.timeline.mark(ticks, HOLDING if holds and seat.held else PRESENT)
            seat.held = holds

    def workers(self) -> list[dict[str, Any]]:
        ticks = range(_tick(self._time) - TICKS, _tick(self._time))
        described: list[dict[str, Any]] = [
            {
                "name": name,
                "host": seat.worker.host,
                "is_remote": self._link(seat.worker.host) not in ("local", None),
                "device": seat.worker.device,
                "state": "lost" if seat.is_lost else "ready" if seat.worker.ready else "starting",
                "restarts": seat.restarts,
                "jobs_done": seat.worker.jobs_done,
                "colour": seat.colour,
                **seat.timeline.strip(ticks)._asdict(),
            }
            for name, seat in self._seats.items()
        ]
        return sorted(described, key=lambda w: (self._place(w["host"]), len(w["name"]), w["name"]))

    def _link(self, host: str) -> str | None:
        return self._hosts[host].link if host in self._hosts else None

    def _place(self, host: str) -> tuple[bool, str]:
        return self._link(host) != "local", host

    def hosts(self, expected: dict[str, str]) -> list[dict[str, Any]]:
        """The center first. `expected` are hosts that should be there, each with why it may not."""
        names = {*self._hosts, *expected, *(seat.worker.host for seat in self._seats.values())}
        return [self._describe(n, expected.get(n, _SILENT)) for n in sorted(names, key=self._place)]

    def _describe(self, name: str, why_lost: str) -> dict[str, Any]:
        seats = [seat for seat in self._seats.values() if seat.worker.host == name]
        is_live = name in self._live_hosts or not all(seat.is_lost for seat in seats)
        since = self._time - _TRAFFIC_SECONDS
        moved = sum(count for seat in seats for time, count in seat.traffic if time > since)
        described: dict[str, Any] = {
            "name": name,
            "state": "ready" if is_live else "lost",
            "link": None,
            "bytes_per_second": round(moved / _TRAFFIC_SECONDS),
            "errors": [] if is_live else [f"{name} is lost: {why_lost}"],
            "logged": [],
        }
        # The workers of `ap.local()` have no host that describes itself.
        if host := self._hosts.get(name):
            software = host.system, f"Python {host.python}", host.torch and f"torch {host.torch}"
            described |= {"link": host.link, "software": ", ".join(filter(None, software))}
            described["errors"] += filter(None, [host.failure, *host.warnings])
            silence = self._time - self._heard[name]
            described["logged"] = [
                {"text": text, "minutes_ago": max(int(age + silence) // 60, 0)}
                # An older host sends no ages.
                for text, age in zip(host.errors, chain(host.error_ages, repeat(0)), strict=False)
                if not text.endswith(tuple(host.warnings))  # Those are in its log too.
            ]
        if host and is_live:
            described |= {"cpu_percent": host.cpu_percent, "memory_percent": host.memory_percent}
            if not host.ready:
                described["state"] = "failing" if host.failure else "starting"
        return described


def _tick(seconds: float) -> int:
    return int(seconds / TICK_SECONDS)
