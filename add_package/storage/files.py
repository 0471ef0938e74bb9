"""Large payloads between processes of one computer, as files in a folder that only its user can
open. A signed record names the file, which so needs no hash and never passes through Redis."""

import contextlib
import mmap
from collections.abc import Iterable
from pathlib import Path

from add_package import system
from add_package.wire.blob import allocate

# Less costs no more through Redis.
MIN_BYTES = 256 << 10


def write(path: Path, buffers: Iterable[bytes | memoryview]) -> bool:
    """False if the disk is full, or the folder gone."""
    if not system.is_private(path.parent):
        return False
    try:
        with path.open("xb") as file:
            file.writelines(buffers)
    except OSError:
        remove(path)
        return False
    return True


def read(path: Path) -> memoryview:
    """Not mapped: each mapping would hold a file descriptor for as long as its array lives."""
    with path.open("rb") as file:
        data = allocate(path.stat().st_size)
        file.readinto(data)
    return data


def mapped(path: Path) -> memoryview:
    """Writable, and private once it is written to."""
    with path.open("rb") as file:
        return memoryview(mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_COPY))


def take(path: Path) -> memoryview:
    try:
        return read(path)
    finally:
        remove(path)


def remove(path: Path) -> None:
    with contextlib.suppress(OSError):
        path.unlink()
