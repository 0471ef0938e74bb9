"""What each host's supervisor tells the cluster, and the one thing it is told: to stop."""

import contextlib
from collections.abc import Iterable, Sequence
from dataclasses import asdict, dataclass, replace
from itertools import count
from typing import NamedTuple

from add_package.broker import roster
from add_package.broker.keys import EXPIRY_MS, PROTOCOL
from add_package.broker.link import Link
from add_package.errors import Malformed
from add_package.wire.signing import seal, unseal


@dataclass(frozen=True)
class Host:
    name: str
    # New with each start of its supervisor.
    id: str
    # How it reaches Redis: "local" on the center, else "direct" or "tunnel".
    link: str
    ready: bool = False
    # Why its workers cannot start.
    failure: str | None = None
    warnings: Sequence[str] = ()
    system: str = ""
    python: str = ""
    torch: str = ""
    add_package: str = ""
    protocol: int = PROTOCOL
    cpu_percent: float = 0
    memory_percent: float = 0
    # The latest warnings in its log, such as of a worker that died.
    errors: Sequence[str] = ()
    # Of each of them, in seconds.
    error_ages: Sequence[float] = ()


class News(NamedTuple):
    must_stop: bool
    center_lives: bool


def join(link: Link, host: Host) -> str:
    """Registers a host under its name, or else the first free one of `name.2`, `name.3` and so on.

    Returns that name. Hosts that join at the same moment get different ones.
    """
    while True:
        seen = link.run("host_ids")
        # The workers of `ap.local()` have no host record.
        taken = {other.name for other in read(link)} | {w.host for w in roster.read(link)}
        names = (host.name if number == 1 else f"{host.name}.{number}" for number in count(1))
        name = next(name for name in names if name not in taken)
        description = seal(link.address.key, "host", host.id, asdict(replace(host, name=name)))
        if link.run("host_join", host.id, description, *seen):
            return name


def heartbeat(link: Link, host: Host, log: Sequence[str], *, leaving: bool = False) -> News:
    key = link.address.key
    description = "" if leaving else seal(key, "host", host.id, asdict(host))
    is_center = int(host.link == "local" and not leaving)
    order, center = link.run("host_heartbeat", host.id, host.name, description, is_center, *log)
    with contextlib.suppress(Malformed):
        return News(bool(order) and unseal(key, "stop", order)[0] == host.id, bool(center))
    return News(False, bool(center))


def read(link: Link) -> list[Host]:
    """The center first."""
    hosts = roster.descriptions(Host, link.address.key, "host", link.run("hosts"))
    return sorted(hosts, key=lambda host: (host.link != "local", host.name))


def order_stop(link: Link, ids: Iterable[str]) -> None:
    for host in ids:
        order = seal(link.address.key, "stop", host, {})
        link.call("SET", link.keys("stop", host=host), order, "PX", EXPIRY_MS)


def has_obeyed(link: Link, host_id: str) -> bool:
    """A host that leaves takes its order with it. One whose lease merely ran out does not."""
    return not link.call("EXISTS", link.keys("stop", host=host_id))


def read_log(link: Link, name: str) -> list[str]:
    """Logs are not signed, so nothing in them may reach a terminal as a control character."""
    lines = (
        line.decode(errors="replace")
        for line in link.call("LRANGE", link.keys("log", name=name), 0, -1)
    )
    return ["".join(char if char.isprintable() else " " for char in line) for line in lines]


def offer_package(link: Link, archive: bytes) -> None:
    key = link.keys("package")
    if not link.call("EXISTS", key):
        link.call("SET", key, archive, "PX", EXPIRY_MS)


def erase_cluster(link: Link) -> None:
    """Deletes this cluster's keys, and no others, from a server that will go on running."""
    cursor = None
    while cursor != b"0":
        cursor, keys = link.call(
            "SCAN", cursor or 0, "MATCH", f"{link.keys.prefix}*", "COUNT", 1000
        )
        if keys:
            link.call("UNLINK", *keys)
