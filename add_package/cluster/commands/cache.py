"""`cache`: reports the size of each host's caches, and has the hosts empty them."""

import contextlib
import time

from add_package import system
from add_package.broker import hosts
from add_package.broker.connection import RedisConnection
from add_package.cluster.commands.status import current_cluster
from add_package.errors import NotRunning
from add_package.storage.lasting_caches import LastingCaches

# Removing a few hundred thousand files takes Windows about this long.
_CLEAR_SECONDS = 120


def cache_sizes(*, clear: bool) -> tuple[dict[str, int], dict[str, str]]:
    """Returns the bytes that each host keeps, and why some were not emptied.

    Without a cluster, that is this computer alone, with what it got as a worker's host.
    """
    try:
        address, members = current_cluster()
    except NotRunning:
        caches = LastingCaches(*system.worker_homes())
        if clear:
            caches.clear()
        return {system.host_name(): caches.size()}, {}
    with contextlib.closing(RedisConnection(address, timeout=4)) as redis:
        live, failures = hosts.read(redis), {}
        if clear:
            request = hosts.request_clearing(redis, [host.id for host in live])
            deadline = time.monotonic() + _CLEAR_SECONDS
            asked = {host.name for host in live}
            while any(h.cleared != request for h in live if h.name in asked):
                if time.monotonic() > deadline:
                    break
                time.sleep(0.1)
                live = hosts.read(redis)
            left = (asked | members.keys()) - {h.name for h in live if h.cleared == request}
            advice = "it has not answered. Run this again later, or run it on that computer."
            failures = dict.fromkeys(sorted(left), advice)
    return {host.name: host.cache_bytes for host in live}, failures
