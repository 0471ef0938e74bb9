"""Large blobs in files that all workers of a host share, so that each crosses the link once."""

import contextlib
import mmap
import os
import threading
import time
from collections.abc import Callable, Iterable, Iterator
from pathlib import Path

import filelock

from add_package import system
from add_package.wire.blob import Ref
from add_package.worker.handling import Fetch

# A smaller blob costs less to fetch again than to file.
MIN_BYTES = 256 << 10
_STALLED_SECONDS = 3.0


class Shelf:
    def __init__(self, folder: Path) -> None:
        self._folder = folder

    def fetch(self, master: str, fetch: Fetch, refs: Iterable[Ref]) -> dict[Ref, memoryview]:
        """Each is a private, writable copy, whose pages are shared until they are written to."""
        refs = list(refs)
        small = fetch(ref for ref in refs if ref.size < MIN_BYTES)
        return {ref: small[ref] if ref in small else self._one(master, fetch, ref) for ref in refs}

    def _one(self, master: str, fetch: Fetch, ref: Ref) -> memoryview:
        path = self._folder / f"{master}-{ref.digest.hex()}"
        if not system.is_private(self._folder):  # It was cleaned away.
            return fetch([ref])[ref]
        with contextlib.suppress(OSError):
            return _mapped(path)
        data = None
        # If the disk is full, the blob is simply not kept.
        with contextlib.suppress(OSError), _turn(path.with_suffix(".lock")):
            if not path.exists():
                data = fetch([ref])[ref]
                _write(path, data)
            return _mapped(path)
        return data or fetch([ref])[ref]

    def sweep(self, live_digests: Callable[[str], set[bytes] | None]) -> None:
        """Removes what its master has let go of. Windows refuses until nobody maps the file."""
        live: dict[str, set[str]] = {}
        for path in self._folder.glob("*-*"):
            master, _, digest = path.stem.partition("-")
            if master not in live:
                live[master] = {digest.hex() for digest in live_digests(master) or ()}
            if digest not in live[master]:
                with contextlib.suppress(OSError):
                    path.unlink()


@contextlib.contextmanager
def _turn(path: Path) -> Iterator[None]:
    """Raises TimeoutError if the worker whose turn it is has stalled: its task may hold the GIL."""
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


def _write(path: Path, data: memoryview) -> None:
    partial = path.with_suffix(f".{os.getpid()}")
    try:
        partial.write_bytes(data)
        partial.replace(path)
    finally:
        partial.unlink(missing_ok=True)


def _mapped(path: Path) -> memoryview:
    with path.open("rb") as file:
        return memoryview(mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_COPY))
