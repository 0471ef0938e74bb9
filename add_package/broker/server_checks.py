"""Checks of a Redis server that the user runs. They change nothing in it."""

import contextlib
import socket

from add_package.broker.address import Address
from add_package.broker.blob_store import CAUTIOUS_BUDGET
from add_package.broker.connection import CommandRefused, RedisConnection
from add_package.errors import RedisUnavailable

USUAL_PORT = 6379


def answers_on_loopback(port: int) -> bool:
    """Says whether some Redis server listens on this port of this computer."""
    with contextlib.suppress(OSError), socket.create_connection(("127.0.0.1", port), 0.2) as probe:
        probe.sendall(b"PING\r\n")
        return probe.recv(16).startswith((b"+PONG", b"-NOAUTH", b"-DENIED"))
    return False


def concerns(address: Address) -> list[str]:
    """Returns what the user should know about their server, or raises if it cannot serve."""
    found = []
    with contextlib.closing(RedisConnection(address, timeout=4)) as connection:
        connection.check_commands()
        if not (memory := connection.info("memory")):
            found.append(
                f"Redis at {address} does not tell its memory limit, so the cluster keeps only "
                f"{CAUTIOUS_BUDGET >> 20} MB in it. Large work is faster if this user may run INFO."
            )
        try:
            connection.call("XRANGE", connection.keys("telemetry"), "-", "+", "COUNT", 1)
        except CommandRefused:
            found.append(
                f"Redis at {address} refuses streams, so the dashboard will have no timeline. "
                "Allow this user XADD and XRANGE."
            )
        policy = memory.get("maxmemory_policy", "noeviction")
        if policy != "noeviction" and int(memory.get("maxmemory", 0)):
            found.append(
                f"Redis at {address} evicts keys when it is full ({policy}). Evicted jobs are sent "
                "again, which costs time. maxmemory-policy noeviction avoids that."
            )
        if address.password is None and _listens_to_network(connection):
            found.append(
                f"Redis at {address} is open to the network without a password: anyone can read "
                "your data in it. Set requirepass, or bind it to 127.0.0.1."
            )
    if not (address.tls or address.is_loopback):
        found.append(f"The link to Redis at {address} is not encrypted. Use a rediss:// URL.")
    return found


def _listens_to_network(connection: RedisConnection) -> bool:
    """Says whether other computers can reach the server, as far as its settings tell."""
    if not connection.address.is_loopback:
        return True
    with contextlib.suppress(RedisUnavailable, IndexError):  # CONFIG may be forbidden, or empty.
        bind, mode = (
            connection.call("CONFIG", "GET", name)[1].decode()
            for name in ("bind", "protected-mode")
        )
        # Before version 7, naming an address switched protected mode off.
        major = int(connection.info("server").get("redis_version", "0").partition(".")[0])
        protected = mode == "yes" and (not bind or major >= 7)
        local = bind and all(name.lstrip("-").startswith(("127.", "::1")) for name in bind.split())
        return not (protected or local)
    return False
