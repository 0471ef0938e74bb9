"""Files that a host keeps from one run to the next, named by what they hold.

A piece of a pickle is checked against its digest, and a block of data by zlib. It is only a cache:
a file that is missing or damaged is fetched again.
"""

import contextlib
import os
import shutil
import time
import zlib
from collections.abc import Callable
from pathlib import Path
from typing import TypeVar

from add_package.storage import files
from add_package.storage.host_cache import Fetch, turn, write_whole
from add_package.wire.blob import Ref

_T = TypeVar("_T")
# A pickle in pieces. Small ones are compressed and included; a host may have the others cached.
Pieces = list[bytes | Ref]

# The folder's name holds the version of the format.
_FOLDER = "data-1"
_MAX_BYTES, _SPARED_BYTES = 16 << 30, 1 << 30
_KEPT_SECONDS = 30 * 24 * 3600


class DiskCache:
    def __init__(self, parent: Path, *, is_temporary: bool = False) -> None:
        """One in the temporary folder, which may be memory, keeps little that is not in use."""
        self._folder, self._is_temporary = parent / _FOLDER, is_temporary

    def names(self) -> set[str]:
        return {path.name for path in self._folder.glob("*")}

    def get(self, name: str, check: Callable[[memoryview], _T]) -> _T | None:
        """What `check` makes of the file. If that is false, the file is damaged, and removed."""
        path = self._folder / name
        with contextlib.suppress(OSError):
            with contextlib.suppress(zlib.error):
                if value := check(files.read(path)):
                    os.utime(path)
                    return value
            path.unlink()
        return None

    def put(self, name: str, data: bytes | memoryview) -> None:
        """Unless the disk is nearly full."""
        with contextlib.suppress(OSError):
            self._create()
            if shutil.disk_usage(self._folder).free > _SPARED_BYTES + len(data):
                write_whole(self._folder / name, [data])

    def assemble(self, pieces: Pieces, fetch: Fetch) -> bytearray:
        whole = bytearray()
        for piece in pieces:
            whole += zlib.decompress(piece) if isinstance(piece, bytes) else self._of(piece, fetch)
        return whole

    def _of(self, ref: Ref, fetch: Fetch) -> memoryview:
        """Of a host's workers, only the first to ask fetches it."""
        name = ref.digest.hex()
        with contextlib.ExitStack() as stack:
            with contextlib.suppress(OSError):
                self._create()
                stack.enter_context(turn(self._folder / "fetching.lock"))
            if not (data := self.get(name, lambda found: found if ref.matches(found) else None)):
                self.put(name, data := fetch([ref])[ref])
        return data

    def tidy(self, pieces: Pieces, blocks: set[str], block_bytes: int) -> None:
        """Removes what was used longest ago, to make room for an epoch's pieces and blocks."""
        refs = {piece for piece in pieces if isinstance(piece, Ref)}
        in_use = blocks | {ref.digest.hex() for ref in refs} | {"fetching.lock", "fetching.alive"}
        needed = block_bytes + sum(ref.size for ref in refs)
        room = min(_MAX_BYTES - needed, needed if self._is_temporary else _MAX_BYTES)
        others = {}
        for name in self.names() - in_use:
            with contextlib.suppress(OSError):  # Another worker of this host tidies too.
                others[name] = (self._folder / name).stat()
        for name, status in sorted(others.items(), key=lambda item: -item[1].st_mtime):
            room -= status.st_size
            if room < 0 or time.time() - status.st_mtime > _KEPT_SECONDS:
                files.remove(self._folder / name)

    def _create(self) -> None:
        self._folder.mkdir(0o700, parents=True, exist_ok=True)
