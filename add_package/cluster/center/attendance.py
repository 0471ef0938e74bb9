"""Remembers the hosts that have fallen silent, which Redis forgets when their lease ends."""

import contextlib
from typing import NamedTuple

from add_package.broker import hosts
from add_package.broker.connection import RedisConnection
from add_package.errors import RedisUnavailable

# After this, a silent host has probably been taken home, and is no longer worth a remark.
_MISSED_SECONDS = 3600


class _Lease(NamedTuple):
    end: float
    follows_center: bool


class Attendance:
    """The hosts that belong to the cluster. One that fell silent does, and one that left does not.

    One thread calls `update`, and any may read.
    """

    def __init__(self, connection: RedisConnection) -> None:
        self._connection = connection
        # They go by name, which outlasts a host's restart.
        self._leases: dict[str, _Lease] = {}
        self.missed: list[str] = []

    @property
    def has_followers(self) -> bool:
        """Whether a host would look for the center if it moved. A silent one may be looking now."""
        return any(lease.follows_center for lease in self._leases.values())

    def update(self) -> None:
        """Reads the hosts from Redis. While that is away, nothing changes."""
        with contextlib.suppress(RedisUnavailable):
            live = [host for host in hosts.read(self._connection) if host.link != "local"]
            now, ends = hosts.read_leases(self._connection)
            silent = {name: lease for name, lease in self._leases.items() if lease.end <= now}
            renewed = {h.name: _Lease(ends[h.id], h.follows_center) for h in live if h.id in ends}
            self._leases = silent | renewed
            self.missed = [
                name
                for name, lease in self._leases.items()
                if 0 <= now - lease.end < _MISSED_SECONDS
            ]
