"""Large blobs in files that the processes of one host share.

A blob then crosses the link once per host, and not at all between the center's own processes.
"""

import contextlib
import os
import re
import threading
import time
from collections.abc import Callable, Iterable, Iterator
from pathlib import Path

from add_package import system
from add_package.storage import files
from add_package.storage.files import MIN_BYTES
from add_package.wire.blob import Blob, Ref
from add_package.wire.pickling import Pickled

Fetch = Callable[[Iterable[Ref]], dict[Ref, memoryview]]

# A file may be there a moment before its master says that it wants it; a result, until it is read.
_NEW_SECONDS, _RESULT_SECONDS = 2.0, 60.0
_STALLED_SECONDS = 3.0
# The names of the shelf's own files: a blob (also its lock, or its unfinished copy), or a result.
_OWN_FILE = re.compile(r"(\w+)-([0-9a-f]{64})(?:\.(?:lock|alive|\d+))?|[0-9a-f]{32}\.result")


class HostCache:
    def __init__(self, folder: Path, *, has_several_workers: bool = True) -> None:
        self.folder, self._has_several_workers = folder, has_several_workers

    def _path(self, master: str, ref: Ref) -> Path:
        return self.folder / f"{master}-{ref.digest.hex()}"

    def put(self, master: str, blob: Blob) -> None:
        """If the disk is full, the blob is simply not there."""
        write_whole(self._path(master, blob.ref), blob.buffers)

    def fetch(
        self, master: str, fetch: Fetch, refs: Iterable[Ref], *, mapped: bool
    ) -> dict[Ref, memoryview]:
        """Returns private, writable copies of blobs: from their files, or else by `fetch`.

        A `mapped` one shares its pages until they are written to, and holds a file descriptor.
        What is fetched is kept in a file, unless nobody would read that.
        """
        keep = mapped or self._has_several_workers
        found = dict.fromkeys(refs, memoryview(b""))
        if system.is_private(self.folder):  # Unless it was cleaned away.
            load = files.mapped if mapped else files.read
            for ref in (ref for ref in found if ref.size >= MIN_BYTES):
                path = self._path(master, ref)
                with contextlib.suppress(OSError):
                    if keep and not path.exists():
                        with turn(path.with_suffix(".lock")):
                            if not path.exists():
                                found |= fetch([ref])
                                write_whole(path, [found[ref]])
                    found[ref] = found[ref] or load(path)
        return found | fetch([ref for ref, data in found.items() if not data])

    def save(self, name: str, payload: Blob | Pickled) -> Path | None:
        """Writes a payload for one reader on this host, who needs no hash to trust the file.

        It returns None if the payload is small enough for Redis, or if the disk is full.
        """
        if payload.size < MIN_BYTES:
            return None
        return path if files.write(path := self.folder / name, payload.buffers) else None

    def sweep(self, live_digests: Callable[[str], set[bytes] | None]) -> None:
        """Removes what its master has let go of. Windows refuses until nobody maps the file."""
        live: dict[str, set[str]] = {"": set()}
        for path in self.folder.glob("*"):
            if not (name := _OWN_FILE.fullmatch(path.name)):
                continue  # Others keep things here too, such as the center's training data.
            master, digest = name.groups("")
            if master not in live:
                live[master] = {digest.hex() for digest in live_digests(master) or ()}
            with contextlib.suppress(OSError):
                age = abs(time.time() - path.stat().st_mtime)
                if digest not in live[master] and age > (
                    _NEW_SECONDS if master else _RESULT_SECONDS
                ):
                    path.unlink()


@contextlib.contextmanager
def turn(path: Path) -> Iterator[None]:
    """Raises TimeoutError if the worker whose turn it is has stalled: its task may hold the GIL."""
    import filelock  # It takes a while, and only workers need it.

    lock, done, sign = filelock.FileLock(path), threading.Event(), path.with_suffix(".alive")
    seen, since = None, time.monotonic()
    while not lock.is_locked:
        try:
            lock.acquire(timeout=0.5, poll_interval=0.01)
        except filelock.Timeout:
            if (latest := sign.exists() and sign.stat().st_mtime_ns) != seen:
                seen, since = latest, time.monotonic()
            elif time.monotonic() - since > _STALLED_SECONDS:
                raise

    def show_life() -> None:
        with contextlib.suppress(OSError):
            while not done.wait(0.5):
                sign.touch()

    threading.Thread(target=show_life, daemon=True).start()
    try:
        yield
    finally:
        done.set()
        lock.release()


def write_whole(path: Path, buffers: Iterable[bytes | memoryview]) -> None:
    """Or not at all."""
    partial = path.with_suffix(f".{os.getpid()}")
    if files.write(partial, buffers):
        with contextlib.suppress(OSError):
            partial.replace(path)
        files.remove(partial)
