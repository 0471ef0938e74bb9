"""What each host's supervisor tells the cluster, and the one thing it is told: to stop."""

import contextlib
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace
from itertools import count
from typing import NamedTuple

from add_package.broker import roster
from add_package.broker.connection import RedisConnection
from add_package.broker.keys import EXPIRY_MS, PROTOCOL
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


def join(connection: RedisConnection, host: Host) -> str:
    """Registers a host under its name, or else the first free one of `name.2`, `name.3` and so on.

    Returns that name. Hosts that join at the same moment get different ones.
    """
    while True:
        seen = connection.run("host_ids")
        # The workers of `ap.local()` have no host record.
        taken = {other.name for other in read(connection)} | {
            w.host for w in roster.read(connection)
        }
        names = (host.name if number == 1 else f"{host.name}.{number}" for number in count(1))
        name = next(name for name in names if name not in taken)
        description = seal(connection.address.key, "host", host.id, replace(host, name=name))
        if connection.run("host_join", host.id, description, *seen):
            return name


def heartbeat(
    connection: RedisConnection, host: Host, log: Sequence[str], *, leaving: bool = False
) -> News:
    key = connection.address.key
    description = "" if leaving else seal(key, "host", host.id, host)
    is_center = int(host.link == "local" and not leaving)
    order, center = connection.run(
        "host_heartbeat", host.id, host.name, description, is_center, *log
    )
    with contextlib.suppress(Malformed):
        return News(bool(order) and unseal(key, "stop", order)[0] == host.id, bool(center))
    return News(False, bool(center))


def read(connection: RedisConnection) -> list[Host]:
    """The center first."""
    hosts = roster.descriptions(Host, connection.address.key, "host", connection.run("hosts"))
    return sorted(hosts, key=lambda host: (host.link != "local", host.name))


def order_stop(connection: RedisConnection, ids: Iterable[str]) -> None:
    for host in ids:
        order = seal(connection.address.key, "stop", host, {})
        connection.call("SET", connection.keys("stop", host=host), order, "PX", EXPIRY_MS)


def has_obeyed(connection: RedisConnection, host_id: str) -> bool:
    """A host that leaves takes its order with it. One whose lease merely ran out does not."""
    return not connection.call("EXISTS", connection.keys("stop", host=host_id))


def read_log(connection: RedisConnection, name: str) -> list[str]:
    """Logs are not signed, so nothing in them may reach a terminal as a control character."""
    lines = (
        line.decode(errors="replace")
        for line in connection.call("LRANGE", connection.keys("log", name=name), 0, -1)
    )
    return ["".join(char if char.isprintable() else " " for char in line) for line in lines]


def offer_package(connection: RedisConnection, archive: bytes) -> None:
    key = connection.keys("package")
    if not connection.call("EXISTS", key):
        connection.call("SET", key, archive, "PX", EXPIRY_MS)


def erase_cluster(connection: RedisConnection) -> None:
    """Deletes this cluster's keys, and no others, from a server that will go on running."""
    cursor = None
    while cursor != b"0":
        cursor, keys = connection.call(
            "SCAN", cursor or 0, "MATCH", f"{connection.keys.prefix}*", "COUNT", 1000
        )
        if keys:
            connection.call("UNLINK", *keys)
