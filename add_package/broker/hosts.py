"""The list of a cluster's live hosts, their logs, and the requests that stop them."""

import contextlib
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace
from itertools import count
from typing import NamedTuple

from add_package.broker import roster
from add_package.broker.connection import RedisConnection
from add_package.broker.keys import EXPIRY_MS, PROTOCOL
from add_package.errors import Malformed
from add_package.wire.signing import new_id, seal, unseal


@dataclass(frozen=True)
class GpuLoad:
    """How busy and how full one GPU is, with all programs on it. None stands for unknown."""

    name: str
    percent: int | None
    used_bytes: int | None
    total_bytes: int | None


@dataclass(frozen=True)
class Host:
    """A computer in the cluster, as its supervisor describes it."""

    name: str
    # The id is new with each start of its supervisor.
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
    # It is empty unless a dashboard is open.
    gpus: Sequence[GpuLoad] = ()
    # The latest warnings in its log, such as of a worker that died.
    errors: Sequence[str] = ()
    # How many seconds ago each of those was logged.
    error_ages: Sequence[float] = ()
    # The size of its lasting caches, and the id of the last request to empty them that it obeyed.
    cache_bytes: int = 0
    cleared: str = ""
    # Whether it is on another computer, and would look for the center if that moved.
    follows_center: bool = False


class HeartbeatReply(NamedTuple):
    """What a host learns from its heartbeat."""

    must_stop: bool
    is_center_alive: bool
    # The id of a request to empty its caches, or "".
    clearing: str
    # Whether a dashboard is open.
    is_watched: bool


def join(connection: RedisConnection, host: Host) -> str:
    """Registers a host under its name, or else the first free one of `name.2`, `name.3` and so on.

    Returns that name. Hosts that join at the same moment get different ones.
    """
    while True:
        seen = connection.run("host_ids")
        # A host's workers may announce themselves before it does.
        taken = {worker.host for worker in roster.read(connection)}
        taken |= {other.name for other in read(connection)}
        names = (host.name if number == 1 else f"{host.name}.{number}" for number in count(1))
        name = next(name for name in names if name not in taken)
        description = seal(connection.address.key, "host", host.id, replace(host, name=name))
        if connection.run("host_join", host.id, description, *seen):
            return name


def heartbeat(
    connection: RedisConnection, host: Host, log: Sequence[str], *, leaving: bool = False
) -> HeartbeatReply:
    """Renews a host's lease, or ends it if the host is `leaving`, and appends to its log."""
    key = connection.address.key
    record = "" if leaving else seal(key, "host", host.id, host)
    is_center = int(host.link == "local" and not leaving)
    reply = connection.run("host_heartbeat", host.id, host.name, record, is_center, *log)
    stop, center, clear, watched = reply
    must_stop = _subject(key, "stop", stop) == host.id
    return HeartbeatReply(must_stop, bool(center), _subject(key, "clear", clear), bool(watched))


def _subject(key: bytes, context: str, request: bytes) -> str:
    """Returns the subject of a signed request, or "" if there is none."""
    with contextlib.suppress(Malformed):
        return unseal(key, context, request)[0] if request else ""
    return ""


def read(connection: RedisConnection) -> list[Host]:
    """Returns the live hosts: the center first, and then the others by name."""
    hosts = roster.descriptions(Host, connection.address.key, "host", connection.run("hosts"))
    return sorted(hosts, key=lambda host: (host.link != "local", host.name))


def read_leases(connection: RedisConnection) -> tuple[float, dict[str, float]]:
    """Returns the server's time, and when each host's lease ends, by its id. Both are in seconds.

    A host that leaves is taken off before that time, and one that falls silent after it.
    """
    listing = ("ZRANGE", connection.keys("hosts"), 0, -1, "WITHSCORES")
    flat, (seconds, microseconds) = connection.send([listing, ("TIME",)])
    pairs = zip(flat[::2], flat[1::2], strict=True)
    ends = {host.decode(errors="replace"): float(end) / 1000 for host, end in pairs}
    return int(seconds) + int(microseconds) / 1e6, ends


def request_stop(connection: RedisConnection, ids: Iterable[str]) -> None:
    """Leaves a signed request to stop for each of these hosts, which its next heartbeat finds."""
    for host in ids:
        request = seal(connection.address.key, "stop", host, {})
        connection.call("SET", connection.keys("stop", host=host), request, "PX", EXPIRY_MS)


def request_clearing(connection: RedisConnection, ids: Iterable[str]) -> str:
    """Asks these hosts to empty their caches, and returns the id of that request."""
    request = seal(connection.address.key, "clear", request_id := new_id(), {})
    for host in ids:
        connection.call("SET", connection.keys("clear", host=host), request, "PX", EXPIRY_MS)
    return request_id


def has_stopped(connection: RedisConnection, host_id: str) -> bool:
    """Says whether a host has stopped as requested, and not merely fallen silent.

    Only a host that leaves deletes the request.
    """
    return not connection.call("EXISTS", connection.keys("stop", host=host_id))


def read_log(connection: RedisConnection, name: str) -> list[str]:
    """Returns a host's latest log lines. They are not signed, so control characters are removed."""
    stored = connection.call("LRANGE", connection.keys("log", name=name), 0, -1)
    lines = (line.decode(errors="replace") for line in stored)
    return ["".join(char if char.isprintable() else " " for char in line) for line in lines]


def publish_package(connection: RedisConnection, archive: bytes) -> None:
    """Puts this package's zip file in Redis for invited hosts, unless it is there."""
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
