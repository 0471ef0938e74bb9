"""Who the workers are. Supervisors write the roster; everybody reads it."""

from collections.abc import Iterable
from dataclasses import asdict, dataclass, field, fields

from add_package.broker.keys import PROTOCOL
from add_package.broker.link import Link
from add_package.errors import Malformed
from add_package.wire.signing import seal, unseal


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
    protocol: int = field(default=PROTOCOL, repr=False)


def heartbeat(link: Link, workers: Iterable[Worker], retired: Iterable[str] = ()) -> None:
    """Renews the leases of `workers`, and ends those of the `retired` ids at once."""
    pairs: list[str | bytes] = []
    for worker_id in retired:
        pairs += [worker_id, ""]
    for worker in workers:
        pairs += [worker.id, seal(link.address.key, "roster", worker.id, asdict(worker))]
    link.run("worker_heartbeat", *pairs)


def read(link: Link) -> list[Worker]:
    return parse(link.address.key, link.run("workers"))


def parse(key: bytes, records: list[bytes]) -> list[Worker]:
    """Skips forgeries, and the fields that only another version knows."""
    known = {item.name for item in fields(Worker)}
    workers = []
    for record in records:
        try:
            _, body = unseal(key, "roster", record)
        except Malformed:
            continue
        workers.append(Worker(**{name: body[name] for name in known & body.keys()}))
    return sorted(workers, key=lambda worker: (worker.host, len(worker.name), worker.name))
