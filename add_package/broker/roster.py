"""Who the workers are. Supervisors write the roster; everybody reads it."""

import contextlib
from collections.abc import Iterable
from dataclasses import dataclass, field
from typing import TypeVar

from add_package.broker.connection import RedisConnection
from add_package.broker.keys import PROTOCOL
from add_package.broker.lanes import PYTHON
from add_package.errors import Malformed
from add_package.wire.signing import seal, unseal

_T = TypeVar("_T")


@dataclass(frozen=True)
class Worker:
    name: str
    host: str
    # Of the process that computes.
    pid: int
    device: str
    # New with each start of that process, as its caches are. The name stays.
    id: str = field(repr=False)
    # False while the process is still importing torch.
    ready: bool = field(default=False, repr=False)
    threads: int = field(default=1, repr=False)
    # The bytes of its device that were free for it at its start.
    memory: int = field(default=0, repr=False)
    # Its host's `Shelf`, if a master on the same computer may use that instead of Redis.
    host_cache: str = field(default="", repr=False)
    is_at_center: bool = field(default=False, repr=False)
    python: str = field(default=PYTHON, repr=False)
    # Started for a while, to run tiles while the host's other workers are held by long tasks.
    is_relief: bool = field(default=False, repr=False)
    # Left out of comparisons, so that only real changes are announced at once.
    jobs_done: int = field(default=0, repr=False, compare=False)
    protocol: int = field(default=PROTOCOL, repr=False)
    # Why it cannot start. Such a worker is listed only so that masters can name the cause.
    failure: str = field(default="", repr=False)


def heartbeat(
    connection: RedisConnection, workers: Iterable[Worker], retired: Iterable[str] = ()
) -> bool:
    """Renews the leases of `workers`, and ends those of the `retired` ids at once.

    Returns whether some master's tiles find no free worker.
    """
    pairs: list[str | bytes] = []
    for worker_id in retired:
        pairs += [worker_id, ""]
    for worker in workers:
        pairs += [worker.id, seal(connection.address.key, "roster", worker.id, worker)]
    return bool(connection.run("worker_heartbeat", *pairs))


def read(connection: RedisConnection) -> list[Worker]:
    return [w for w in parse(connection.address.key, connection.run("workers")) if not w.is_relief]


def parse(key: bytes, records: list[bytes], *, with_failed: bool = False) -> list[Worker]:
    described = descriptions(Worker, key, "roster", records)
    workers = (worker for worker in described if with_failed or not worker.failure)
    return sorted(workers, key=lambda worker: (worker.host, len(worker.name), worker.name))


def descriptions(kind: type[_T], key: bytes, context: str, records: list[bytes]) -> list[_T]:
    """Skips forgeries, and the fields that only another version knows."""
    found = []
    for record in records:
        with contextlib.suppress(Malformed):
            found.append(unseal(key, context, record, kind)[1])
    return found
