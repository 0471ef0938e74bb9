"""A dashboard's end of Redis: the whole cluster in one round trip."""

from typing import NamedTuple

from add_package.broker import hosts, roster
from add_package.broker.address import Address
from add_package.broker.connection import RedisConnection
from add_package.broker.telemetry import TelemetryReport


class ClusterSnapshot(NamedTuple):
    # In seconds, on the server's clock.
    time: float
    hosts: list[hosts.Host]
    workers: list[roster.Worker]
    # For each live master: the id of the worker that holds each of its claimed jobs.
    holders: dict[str, list[str]]
    # Those since the last look, oldest first.
    reports: list[TelemetryReport]


class Watcher:
    """For one thread at a time. All that it writes is a key that says that somebody watches."""

    def __init__(self, address: Address) -> None:
        self.address = address
        self._connection = RedisConnection(address, timeout=4)
        self._last_report = b"0"

    def look(self) -> ClusterSnapshot:
        key = self.address.key
        now, host_records, workers, masters, entries = self._connection.run(
            "watch", self._last_report
        )
        if entries:
            self._last_report = entries[-1][0]
        return ClusterSnapshot(
            now / 1000,
            roster.descriptions(hosts.Host, key, "host", host_records),
            roster.parse(key, workers),
            {_text(master): list(map(_text, holders)) for master, holders in masters},
            roster.descriptions(
                TelemetryReport, key, "telemetry", [fields[-1] for _, fields in entries]
            ),
        )

    def close(self) -> None:
        self._connection.close()


def _text(unsigned: bytes) -> str:
    return unsigned.decode(errors="replace")
