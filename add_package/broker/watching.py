"""A dashboard's end of Redis: the whole cluster in one round trip."""

from typing import NamedTuple

from add_package.broker import hosts, roster
from add_package.broker.address import Address
from add_package.broker.bulletin import Bulletin
from add_package.broker.link import Link


class Sight(NamedTuple):
    # In seconds, on the server's clock.
    time: float
    hosts: list[hosts.Host]
    workers: list[roster.Worker]
    # For each live master: the id of the worker that holds each of its claimed jobs.
    holders: dict[str, list[str]]
    # Those since the last look, oldest first.
    bulletins: list[Bulletin]


class Watcher:
    """For one thread at a time. All that it writes is a key that says that somebody watches."""

    def __init__(self, address: Address) -> None:
        self.address = address
        self._link = Link(address, timeout=4)
        self._last_bulletin = b"0"

    def look(self) -> Sight:
        key = self.address.key
        now, host_records, workers, masters, entries = self._link.run("watch", self._last_bulletin)
        if entries:
            self._last_bulletin = entries[-1][0]
        return Sight(
            now / 1000,
            roster.descriptions(hosts.Host, key, "host", host_records),
            roster.parse(key, workers),
            {_text(master): list(map(_text, holders)) for master, holders in masters},
            roster.descriptions(Bulletin, key, "bulletin", [fields[-1] for _, fields in entries]),
        )

    def close(self) -> None:
        self._link.close()


def _text(unsigned: bytes) -> str:
    return unsigned.decode(errors="replace")
