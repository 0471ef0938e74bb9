"""Keeps data sets and frozen weights on a host from one run to the next, named by their content.

A piece of a pickle is checked against its digest, and a block of data by zlib. It is only a cache:
a file that is missing or damaged is fetched again.

The `diskcache` library (5.6) does not fit. It cannot spare the entries that are in use, and evicts
ten at a time, so a small cache loses the running epoch's data. A damaged index disables it, and its
SQLite transactions make a block of 128 KiB four times slower to write and to read. The checks, the
lock and an import of `data-1` would stay ours, so the code would be no shorter.
"""

import contextlib
import os
import shutil
import time
import zlib
from collections.abc import Callable
from pathlib import Path
from typing import TypeVar

from add_package import system
from add_package.storage import files
from add_package.storage.fetch_lock import fetch_lock
from add_package.storage.host_cache import Fetch
from add_package.wire.blob import Ref, batched_by_size

_T = TypeVar("_T")
# A pickle in pieces. Small ones are compressed and included; a host may have the others cached.
Pieces = list[bytes | Ref]

# The folder's name holds the version of the format.
_FOLDER = "data-1"
# The disk is someone's laptop. These trade sending a data set again against taking that person's
# room: the most that is kept, what is always left free, and how long an unused file stays.
_DEFAULT_LIMIT, MIN_FREE_BYTES = "16GB", 1 << 30
MAX_AGE_SECONDS = 30 * 24 * 3600
# Each fetch costs some round trips. With more than this, a broken transfer would lose too much.
_GROUP_BYTES = 12 << 20


def configured_limit() -> int:
    """Returns the bytes that this cache may take, and that the mirrors of shared folders may."""
    return system.bytes_from_environment("ADD_PACKAGE_CACHE", _DEFAULT_LIMIT)


class DiskCache:
    """A folder of files that a host's workers share. The least recently used are evicted first."""

    def __init__(self, parent: Path, *, is_temporary: bool = False) -> None:
        """A cache in the temporary folder, which may be memory, keeps little that is not in use."""
        self._folder, self._is_temporary = parent / _FOLDER, is_temporary

    def names(self) -> set[str]:
        """Returns the names of the cached files."""
        return {path.name for path in self._folder.glob("*")}

    def size(self) -> int:
        """Returns the bytes of the cached files."""
        total = 0
        with contextlib.suppress(OSError), os.scandir(self._folder) as entries:
            for entry in entries:
                with contextlib.suppress(OSError):  # A worker evicts meanwhile.
                    total += entry.stat().st_size
        return total

    def clear(self) -> None:
        """Removes every file. A worker that is running keeps in memory what it has read."""
        shutil.rmtree(self._folder, ignore_errors=True)

    def get(self, name: str, check: Callable[[memoryview], _T]) -> _T | None:
        """Returns `check` of a file's content. If that is false, it removes the damaged file."""
        path = self._folder / name
        with contextlib.suppress(OSError):
            with contextlib.suppress(zlib.error):
                if value := check(files.read(path)):
                    os.utime(path)
                    return value
            path.unlink()
        return None

    def put(self, name: str, data: bytes | memoryview) -> None:
        """Caches `data`, unless the disk is nearly full."""
        with contextlib.suppress(OSError):
            self._folder.mkdir(0o700, parents=True, exist_ok=True)
            if shutil.disk_usage(self._folder).free > MIN_FREE_BYTES + len(data):
                files.write_atomically(self._folder / name, [data])

    def assemble(self, pieces: Pieces, fetch: Fetch) -> bytearray:
        """Joins the pieces of a pickle. It fetches and caches those that the host lacks."""
        whole = bytearray()
        for group in batched_by_size(pieces, _fetched_bytes, _GROUP_BYTES):
            found = self._get_pieces([piece for piece in group if isinstance(piece, Ref)], fetch)
            for piece in group:
                whole += found[piece] if isinstance(piece, Ref) else zlib.decompress(piece)
        return whole

    def tidy(self, pieces: Pieces, blocks: set[str], block_bytes: int) -> None:
        """Evicts what was used longest ago, to make room for an epoch's pieces and blocks."""
        refs = {piece for piece in pieces if isinstance(piece, Ref)}
        in_use = blocks | {ref.digest.hex() for ref in refs} | {"fetching.lock", "fetching.alive"}
        needed = block_bytes + sum(ref.size for ref in refs)
        limit = configured_limit()
        room = min(limit - needed, needed if self._is_temporary else limit)
        others = {}
        for name in self.names() - in_use:
            with contextlib.suppress(OSError):  # Another worker of this host evicts too.
                others[name] = (self._folder / name).stat()
        for name, status in sorted(others.items(), key=lambda item: -item[1].st_mtime):
            room -= status.st_size
            if room < 0 or time.time() - status.st_mtime > MAX_AGE_SECONDS:
                files.remove(self._folder / name)

    def _get_pieces(self, refs: list[Ref], fetch: Fetch) -> dict[Ref, memoryview]:
        if not refs:
            return {}
        with contextlib.suppress(OSError):
            self._folder.mkdir(0o700, parents=True, exist_ok=True)
        with fetch_lock(self._folder / "fetching.lock"):
            found = {ref: data for ref in refs if (data := self._get_cached(ref))}
            lacking = [ref for ref in dict.fromkeys(refs) if ref not in found]
            for ref, data in fetch(lacking).items() if lacking else ():
                self.put(ref.digest.hex(), data)
                found[ref] = data
        return found

    def _get_cached(self, ref: Ref) -> memoryview | None:
        return self.get(ref.digest.hex(), lambda data: data if ref.matches(data) else None)


def _fetched_bytes(piece: Ref | bytes) -> int:
    return piece.size if isinstance(piece, Ref) else 0
