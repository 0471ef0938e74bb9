"""Passes large payloads between the processes of one computer, as files in a private folder.

Only its user can write to the folder, and a signed record names the file. So the payload needs no
hash, and never passes through Redis.
"""

import contextlib
import mmap
import os
from collections.abc import Iterable
from pathlib import Path

from add_package import system
from add_package.wire.blob import allocate

# A smaller payload costs no more through Redis than it costs to create, open and remove a file.
MIN_BYTES = 256 << 10


def write(path: Path, buffers: Iterable[bytes | memoryview]) -> bool:
    """Writes a new file. Returns False if the disk is full, or the folder gone or not private."""
    if not system.is_private(path.parent):
        return False
    try:
        with path.open("xb") as file:
            file.writelines(buffers)
    except OSError:
        remove(path)
        return False
    return True


def write_atomically(path: Path, buffers: Iterable[bytes | memoryview]) -> None:
    """Writes a file that others may be looking for. They find all of it or none."""
    if write(partial := path.with_suffix(f".{os.getpid()}"), buffers):
        with contextlib.suppress(OSError):
            partial.replace(path)
        remove(partial)


def read(path: Path) -> memoryview:
    """Returns a writable copy of a file. Unlike a mapping, it holds no file descriptor."""
    with path.open("rb") as file:
        data = allocate(path.stat().st_size)
        file.readinto(data)
    return data


def mapped(path: Path) -> memoryview:
    """Maps a file copy-on-write. The mapping holds a file descriptor for as long as it lives."""
    with path.open("rb") as file:
        return memoryview(mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_COPY))


def take(path: Path) -> memoryview:
    """Reads a file and removes it."""
    try:
        return read(path)
    finally:
        remove(path)


def remove(path: Path) -> None:
    """Removes a file, unless it is gone already or Windows refuses because it is open."""
    with contextlib.suppress(OSError):
        path.unlink()
