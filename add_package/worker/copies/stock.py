"""Files that a host keeps from one run to the next, named by what they hold.

    | "APD1" | SHA-256 of the content | content |

It is only a cache: a file that is missing, damaged or of another version is fetched again.
"""

import contextlib
import hashlib
import os
import shutil
import time
import zlib
from pathlib import Path

from add_package.wire import spool
from add_package.wire.blob import Ref
from add_package.wire.shelf import Fetch, turn, write_whole
from add_package.worker.copies.orders import Pieces

_FORMAT = b"APD1"
_HEAD_BYTES = len(_FORMAT) + 32
_MAX_BYTES, _SPARED_BYTES = 16 << 30, 1 << 30
_KEPT_SECONDS = 30 * 24 * 3600


class Stock:
    def __init__(self, folder: Path) -> None:
        self._folder = folder

    def names(self) -> set[str]:
        return {path.name for path in self._folder.glob("*")}

    def get(self, name: str) -> memoryview | None:
        path = self._folder / name
        with contextlib.suppress(OSError):
            data = spool.read(path)
            if data[:_HEAD_BYTES] == _FORMAT + hashlib.sha256(data[_HEAD_BYTES:]).digest():
                os.utime(path)
                return data[_HEAD_BYTES:]
            path.unlink()
        return None

    def put(self, name: str, data: bytes | memoryview) -> None:
        """Unless the disk is nearly full."""
        with contextlib.suppress(OSError):
            self._create()
            if shutil.disk_usage(self._folder).free > _SPARED_BYTES + len(data):
                write_whole(self._folder / name, [_FORMAT, hashlib.sha256(data).digest(), data])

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
            # It will be unpickled, so the signed digest counts, and not the file's own.
            if (data := self.get(name)) is None or not ref.matches(data):
                self.put(name, data := fetch([ref])[ref])
        return data

    def tidy(self) -> None:
        """Removes what was used longest ago."""
        with contextlib.suppress(OSError):
            files = {path: path.stat() for path in self._folder.iterdir()}
            total = 0
            for path, status in sorted(files.items(), key=lambda item: -item[1].st_mtime):
                total += status.st_size
                if total > _MAX_BYTES or time.time() - status.st_mtime > _KEPT_SECONDS:
                    path.unlink()

    def _create(self) -> None:
        self._folder.mkdir(0o700, parents=True, exist_ok=True)
