"""The file cluster.json, through which programs and commands find the cluster that `up` started."""

import contextlib
import json
import os
import time
from collections.abc import Iterator
from dataclasses import asdict, dataclass, field
from functools import lru_cache
from pathlib import Path
from typing import Any

import msgspec

from add_package import system
from add_package.broker.address import Address
from add_package.cluster.host_list import HostSpec
from add_package.errors import Error, NotRunning

_FORMAT_VERSION = 1
# A center that was killed leaves its file as it was, so its process is looked up this often. A
# look-up on every call would slow small calls down.
_RECHECK_SECONDS = 0.2


class DamagedState(Error):
    """The state file cannot be read."""


@dataclass
class KnownHost:
    """A host that was started over SSH."""

    spec: HostSpec
    known_hosts: str | None
    # The center's address as this host knew it, and the host's own.
    center_address: str
    address: str
    # The --link that was asked for.
    link: str = "auto"


@dataclass
class ClusterState:
    """The contents of cluster.json. The names of the fields are its stored format."""

    url: str
    # The center's supervisor: see `system.identify`, and `center.control`.
    process: list[Any]
    control_port: int
    control_token: str
    # The server that the user named, without secrets; None if we started it.
    users_redis: str | None = None
    # The hosts that were started over SSH, by name.
    members: dict[str, KnownHost] = field(default_factory=dict)

    @property
    def address(self) -> Address:
        return Address.of_cluster(self.url)

    @property
    def is_running(self) -> bool:
        """Says whether the center's supervisor is alive."""
        return system.find_process(self.process) is not None


def path() -> Path:
    return system.home() / "cluster.json"


def save(state: ClusterState) -> None:
    text = json.dumps({"version": _FORMAT_VERSION, **asdict(state)}, indent=1)
    with writing():
        system.write_private(path(), text.encode())


def load() -> ClusterState | None:
    """Returns the saved state, or None without one. Raises `DamagedState` if it is unusable."""
    try:
        data = json.loads(path().read_bytes())
        if data["version"] > _FORMAT_VERSION:
            raise Error(f"{path()} was written by a newer add_package. Upgrade this one.")
        state = msgspec.convert(data, ClusterState)
        Address.of_cluster(state.url)  # It raises a ValueError for a damaged URL.
    except (FileNotFoundError, NotADirectoryError):
        return None
    except (OSError, ValueError, KeyError, TypeError, RecursionError, msgspec.DecodeError) as error:
        reason = getattr(error, "strerror", None)
        problem = f"cannot be read ({reason})" if reason else "is damaged"
        raise DamagedState(
            f"The cluster's state in {path()} {problem}. "
            "Run `add-package down`, and then `add-package up`."
        ) from error
    return state


def running() -> ClusterState:
    """Returns the state of the cluster that runs here, or raises `NotRunning`."""
    state = load()
    if state is None:
        raise NotRunning(
            "No cluster is running. Start one with `add-package up`, or use ap.local()."
        )
    if not state.is_running:
        raise NotRunning(
            f"No cluster is running: the one in {path()} has ended, perhaps with a restart of this "
            "computer. Run `add-package up` again."
        )
    return state


def running_key() -> bytes | None:
    """Returns the key of the cluster that runs here, if one does. It mostly costs one `stat`."""
    period = time.monotonic() // _RECHECK_SECONDS
    file = _cached_path(os.environ.get("ADD_PACKAGE_HOME"), period)
    try:
        status = file.stat()
    except OSError:
        return None
    return _read_key(file, status.st_ino, status.st_mtime_ns, period)


@lru_cache(1)
def _cached_path(*cache_key: object) -> Path:
    """Returns `path()`, and works it out again only when the arguments change."""
    return path()


@lru_cache(1)
def _read_key(*cache_key: object) -> bytes | None:
    """Returns the running cluster's key, and reads it again only when the arguments change."""
    try:
        return running().address.key
    except NotRunning:
        return None


def find_address(url: str | None = None) -> Address:
    """Returns the address in `url`, else in ADD_PACKAGE_URL, else of the cluster that runs here."""
    url = url or os.environ.get("ADD_PACKAGE_URL")
    return Address.of_cluster(url) if url else running().address


@contextlib.contextmanager
def writing() -> Iterator[None]:
    """Turns a failure to write to the state folder into an `Error` with advice."""
    try:
        yield
    except OSError as error:
        raise Error(
            f"Cannot write to {system.home()}: {error.strerror or error}. "
            "Make room there, or set ADD_PACKAGE_HOME to another folder."
        ) from error


@contextlib.contextmanager
def locked() -> Iterator[None]:
    """Lets only one command at a time start or stop things on this center."""
    import filelock  # It takes a while, and programs that only connect do not need it.

    lock = filelock.FileLock(system.home() / "cluster.lock")
    with writing():
        system.home().mkdir(mode=0o700, parents=True, exist_ok=True)
        try:
            lock.acquire(timeout=5)
        except filelock.Timeout:
            raise Error("Another up, down or doctor is at work here. Wait for it to end.") from None
    try:
        yield
    finally:
        lock.release()
