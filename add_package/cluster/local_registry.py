"""Lists this user's `ap.local()` clusters in private files, through which a dashboard finds them.

Such a cluster's Redis ends with its program. The file then keeps the program's last status instead
of the URL, so that the page can tell a run that finished from one that did not.
"""

import contextlib
import time
from collections.abc import Iterator
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

import msgspec

from add_package import system
from add_package.broker.address import Address
from add_package.broker.master_status import MasterStatus
from add_package.broker.watcher import Watcher
from add_package.errors import Error

_FORMAT_VERSION = 1
# The files of this many ended clusters are kept.
_KEPT = 3


@dataclass(frozen=True)
class LocalCluster:
    """The contents of one file."""

    version: int
    # The cluster's name, and its owner in words.
    name: str
    program: str
    # Its supervisor, as `system.identify` describes it.
    process: list[Any]
    # When it started, or else when it ended, in seconds since 1970.
    time: float
    # It is None once the cluster has ended.
    url: str | None
    statuses: list[MasterStatus] = field(default_factory=list)

    @property
    def is_running(self) -> bool:
        return bool(self.url and system.find_process(self.process))


def read() -> list[LocalCluster]:
    """Returns the running clusters and the last few that have ended, the newest first."""
    found, paths = [], []
    with contextlib.suppress(OSError):  # In a container, the home folder may be another user's.
        paths = list(_folder().glob("*.json"))
    for path in paths:
        with contextlib.suppress(OSError, msgspec.DecodeError):
            cluster = msgspec.json.decode(path.read_bytes(), type=LocalCluster)
            if cluster.version == _FORMAT_VERSION and path == _path(cluster):
                found.append(cluster)
    return sorted(found, key=lambda cluster: -cluster.time)


@contextlib.contextmanager
def registered(address: Address, program: str) -> Iterator[None]:
    """Lists this process's cluster as running, and afterwards as ended. Redis must outlast it."""
    for old in [cluster for cluster in read() if not cluster.is_running][_KEPT - 1 :]:
        with contextlib.suppress(OSError):
            _path(old).unlink()
    cluster = LocalCluster(
        _FORMAT_VERSION, address.cluster, program, system.identify(), time.time(), address.url()
    )
    _write(cluster)
    try:
        yield
    finally:
        statuses = []
        with contextlib.suppress(Error), contextlib.closing(Watcher(address)) as watcher:
            statuses = watcher.snapshot().statuses
        _write(replace(cluster, time=time.time(), url=None, statuses=statuses))


def _folder() -> Path:
    return system.home() / "local"


def _path(cluster: LocalCluster) -> Path:
    return _folder() / f"{cluster.name}.json"


def _write(cluster: LocalCluster) -> None:
    with contextlib.suppress(OSError):  # The workers need no file, and only a page would miss it.
        system.home().mkdir(mode=0o700, parents=True, exist_ok=True)
        system.write_private(_path(cluster), msgspec.json.encode(cluster))
