"""Names every Redis key, and the times that govern them. The Lua scripts get both from here."""

# Raise this whenever a record, a key or a tile program changes its meaning.
PROTOCOL = 9
# A worker or a master that was silent for this long is gone, and its leases or jobs do not count.
# Less would take a busy computer or a Wi-Fi hiccup for dead. More would hold up a dead one's jobs.
LEASE_MS = 10_000
# Every key expires this long after its owner's last heartbeat. That lets a master pause for a
# while without sending its blobs again, and soon frees what a killed one has left.
EXPIRY_MS = 60_000
# Masters send reports for this long after a dashboard has last looked. It must span an idle
# master's pause between heartbeats, which is two seconds.
WATCH_MS = 5_000

KEYS = {
    # Sorted set: worker id -> the end of its lease, on the server's clock.
    "workers": "workers",
    # Hash: worker id -> its signed description.
    "roster": "roster",
    # Sorted set and hash, as for the workers: each host's supervisor, and its signed description.
    "hosts": "hosts",
    "host_roster": "host-roster",
    # String, which exists while the center's supervisor lives.
    "center": "center",
    # String: a signed request for a host's supervisor to stop.
    "stop": "stop:{host}",
    # String: a signed request for a host's supervisor to empty its cache.
    "clear": "clear:{host}",
    # List: a host's latest log lines, by its name.
    "log": "log:{name}",
    # String: this package as a zip file, for invited hosts. They check it against a hash.
    "package": "package",
    # Hash: the workers whose last claim found nothing -> idle since when, or 0 if still computing.
    "waiting": "waiting",
    # List that a waiting worker blocks on, as a doorbell. A lost wake-up costs only a timeout.
    "bell": "bell:{worker}",
    # List: signed chunks of the borders that other workers send to this one.
    "borders": "borders:{worker}",
    # Sorted set: master id -> the end of its lease. Workers see only masters of their protocol.
    "masters": f"masters:{PROTOCOL}",
    # Hash: master id -> the bytes of the common budget that it has reserved.
    "budget": "budget",
    # List: the heads of the last 100 job records that were malformed.
    "rejected": "rejected",
    # String, which exists while some master's tiles find every worker busy.
    "starving": "starving",
    # String, which exists while somebody has a dashboard open.
    "watched": "watched",
    # Stream: the latest signed reports of what the masters do. Written only while `watched`.
    "telemetry": f"telemetry:{PROTOCOL}",
    # Hash and sorted set: master id -> its latest signed status, and when that came. They also hold
    # the last masters that have gone, and last for as long as the cluster has workers.
    "statuses": f"statuses:{PROTOCOL}",
    "status_times": f"status-times:{PROTOCOL}",
    # List of job records for any worker that serves the lane (see lanes.py).
    "lane": "master:{master}:{lane}",
    # List of job records for the worker that holds their state.
    "pinned": "master:{master}:pinned:{worker}",
    # Hash: claimed job id -> worker id and token, or nothing once they are revoked.
    "leases": "master:{master}:leases",
    # Hash: blob digest and chunk number -> chunk. One key, so that one command renews them all.
    "blobs": "master:{master}:blobs",
    # String: the digests of the weights, values and runs that workers should keep cached.
    "live": "master:{master}:live",
    # List: results and their parts, requests for chunks, and the master's own audit marks.
    "inbox": "master:{master}:inbox",
    # List: the chunks and the answers that one claim asked the master for.
    "reply": "master:{master}:reply:{token}",
}


class Keys:
    """Builds the keys of one cluster. Nothing outside `prefix` is ever touched."""

    def __init__(self, cluster: str) -> None:
        self.prefix = f"add-package:{cluster}:"

    def __call__(self, name: str, /, **owners: str) -> str:
        """Returns the key of this name in `KEYS`, with its owners' ids filled in."""
        return self.prefix + KEYS[name].format(**owners)


def chunk_field(digest: bytes, index: int) -> bytes:
    """Returns the field that holds a chunk in its master's `blobs` hash."""
    return b"%s:%d" % (digest, index)
