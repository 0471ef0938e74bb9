"""Reads the whole state of a cluster in one round trip, for a dashboard."""

from typing import NamedTuple

from add_package.broker import hosts, roster
from add_package.broker.address import Address
from add_package.broker.connection import RedisConnection
from add_package.broker.master_status import MasterStatus
from add_package.broker.telemetry import TelemetryReport


class ClusterSnapshot(NamedTuple):
    """A cluster's hosts, workers and masters at one moment."""

    # That moment in seconds, on the server's clock.
    time: float
    hosts: list[hosts.Host]
    workers: list[roster.Worker]
    # For each live master: the id of the worker that holds each of its claimed jobs.
    holders: dict[str, list[str]]
    # The masters' reports since the last snapshot, oldest first.
    reports: list[TelemetryReport]
    # The statuses that have changed since then, of masters that have gone too.
    statuses: list[MasterStatus]


class Watcher:
    """Takes snapshots, for one thread at a time. It writes only the key that asks for reports."""

    def __init__(self, address: Address) -> None:
        self.address = address
        self._connection = RedisConnection(address, timeout=4)
        self._last_report_id, self._last_ms = b"0", 0

    def snapshot(self) -> ClusterSnapshot:
        """Returns a snapshot, and has the masters send reports for the next `keys.WATCH_MS`."""
        reply = self._connection.run("watch", self._last_report_id, self._last_ms)
        now, host_records, worker_records, masters, entries, statuses = reply
        key, self._last_ms = self.address.key, now
        if entries:
            self._last_report_id = entries[-1][0]
        reports = [fields[-1] for _, fields in entries]
        return ClusterSnapshot(
            now / 1000,
            roster.descriptions(hosts.Host, key, "host", host_records),
            [worker for worker in roster.parse(key, worker_records) if not worker.failure],
            {_text(master): list(map(_text, holders)) for master, holders in masters},
            roster.descriptions(TelemetryReport, key, "telemetry", reports),
            roster.descriptions(MasterStatus, key, "status", statuses),
        )

    def close(self) -> None:
        self._connection.close()


def _text(unsigned: bytes) -> str:
    """Decodes an id. It is not signed, and so may be any bytes."""
    return unsigned.decode(errors="replace")
