"""The list of a cluster's live workers. Supervisors write it, and everybody reads it."""

import contextlib
from collections.abc import Iterable
from dataclasses import dataclass, field
from itertools import chain
from typing import TypeVar

from add_package.broker.connection import RedisConnection
from add_package.broker.keys import PROTOCOL
from add_package.broker.lanes import PYTHON
from add_package.errors import Malformed
from add_package.wire.signing import seal, unseal

_T = TypeVar("_T")


@dataclass(frozen=True)
class Worker:
    """A process that computes on one device, as its supervisor describes it."""

    name: str
    host: str
    pid: int
    device: str
    # The id is new with each start of the process, as its caches are. The name stays.
    id: str = field(repr=False)
    # False while the process is still importing torch.
    ready: bool = field(default=False, repr=False)
    threads: int = field(default=1, repr=False)
    # The bytes of its device that it may use: at present, and when other programs use none.
    memory: int = field(default=0, repr=False)
    memory_limit: int = field(default=0, repr=False)
    # The folder of its host's cache, if a master on the same computer may use that too.
    host_cache: str = field(default="", repr=False)
    is_at_center: bool = field(default=False, repr=False)
    # Whether it can use the data plane of a master on the center.
    has_data_plane: bool = field(default=False, repr=False)
    python: str = field(default=PYTHON, repr=False)
    # A relief worker runs tiles for a while, because long tasks hold its host's other workers.
    is_relief: bool = field(default=False, repr=False)
    # It is left out of comparisons, so that only real changes are announced at once.
    jobs_done: int = field(default=0, repr=False, compare=False)
    protocol: int = field(default=PROTOCOL, repr=False)
    # Why it cannot start. Such a worker is listed only so that masters can name the cause.
    failure: str = field(default="", repr=False)

    @property
    def is_available(self) -> bool:
        """Whether a master can plan on it: it is ready, and is no relief worker."""
        return self.ready and not self.is_relief


def heartbeat(
    connection: RedisConnection, workers: Iterable[Worker], retired: Iterable[str] = ()
) -> bool:
    """Renews the leases of `workers`, and ends those of the `retired` ids at once.

    Returns whether some master's tiles find no free worker.
    """
    records = dict.fromkeys(retired, b"")
    records |= {w.id: seal(connection.address.key, "roster", w.id, w) for w in workers}
    return bool(connection.run("worker_heartbeat", *chain(*records.items())))


def read(connection: RedisConnection) -> list[Worker]:
    """Returns the live workers, without relief workers and those that cannot start."""
    everyone = parse(connection.address.key, connection.run("workers"))
    return [worker for worker in everyone if not (worker.is_relief or worker.failure)]


def parse(key: bytes, records: list[bytes]) -> list[Worker]:
    """Returns the workers that signed records describe, in the order of their hosts and names."""
    workers = descriptions(Worker, key, "roster", records)
    return sorted(workers, key=lambda worker: (worker.host, len(worker.name), worker.name))


def descriptions(kind: type[_T], key: bytes, context: str, records: list[bytes]) -> list[_T]:
    """Decodes signed records. It skips forged ones, and fields that only another version knows."""
    found = []
    for record in records:
        with contextlib.suppress(Malformed):
            found.append(unseal(key, context, record, kind)[1])
    return found
