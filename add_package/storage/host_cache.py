"""Keeps large blobs in files that the processes of one host share.

A blob then crosses the link once per host, and not at all between the center's own processes.
"""

import contextlib
import re
import time
from collections.abc import Callable, Iterable
from pathlib import Path

from add_package import system
from add_package.storage import files
from add_package.storage.fetch_lock import fetch_lock
from add_package.wire.blob import Blob, Ref
from add_package.wire.pickling import Pickled

Fetch = Callable[[Iterable[Ref]], dict[Ref, memoryview]]

# A sweep spares younger files. A blob may be there a moment before its master lists it as wanted.
# A result is removed by its reader, and so is swept only after as long as a master's keys last.
_BLOB_GRACE_SECONDS, _RESULT_GRACE_SECONDS = 2.0, 60.0
# The files that a sweep may remove: a blob (also its lock, or its unfinished copy), or a result.
_SWEPT_FILE = re.compile(r"(\w+)-([0-9a-f]{64})(?:\.(?:lock|alive|\d+))?|[0-9a-f]{32}\.result")


class HostCache:
    """A host's temporary folder, in which each blob is named by its master and its digest."""

    def __init__(self, folder: Path, *, has_several_workers: bool = True) -> None:
        self.folder, self._has_several_workers = folder, has_several_workers

    def put(self, master: str, blob: Blob) -> None:
        """Caches a blob. If the disk is full, the blob is simply not there."""
        files.write_atomically(self._path(master, blob.ref), blob.buffers)

    def fetch(
        self, master: str, fetch: Fetch, refs: Iterable[Ref], *, mapped: bool
    ) -> dict[Ref, memoryview]:
        """Returns private, writable copies of blobs: from their files, or else by `fetch`.

        A `mapped` one shares its pages until they are written to, and holds a file descriptor.
        What is fetched is kept in a file, unless nobody would read that.
        """
        keep, load = mapped or self._has_several_workers, files.mapped if mapped else files.read
        found = dict.fromkeys(refs, memoryview(b""))
        if system.is_private(self.folder):  # It may have been cleaned away.
            for ref in (ref for ref in found if ref.size >= files.MIN_BYTES):
                path = self._path(master, ref)
                with contextlib.suppress(OSError):
                    if keep and not path.exists():
                        with fetch_lock(path.with_suffix(".lock")):
                            if not path.exists():
                                found |= fetch([ref])
                                files.write_atomically(path, [found[ref]])
                    found[ref] = found[ref] or load(path)
        return found | fetch([ref for ref, data in found.items() if not data])

    def save(self, name: str, payload: Blob | Pickled) -> Path | None:
        """Writes a payload for one reader on this host, who needs no hash to trust the file.

        It returns None if the payload is small enough for Redis, or if the disk is full.
        """
        if payload.size < files.MIN_BYTES:
            return None
        return path if files.write(path := self.folder / name, payload.buffers) else None

    def sweep(self, live_digests: Callable[[str], set[bytes] | None]) -> None:
        """Removes what its master has let go of. Windows refuses until nobody maps the file."""
        live: dict[str, set[str]] = {"": set()}
        for path in self.folder.glob("*"):
            if not (name := _SWEPT_FILE.fullmatch(path.name)):
                continue  # Others keep things here too, such as the center's disk cache.
            master, digest = name.groups("")
            if master not in live:
                live[master] = {digest.hex() for digest in live_digests(master) or ()}
            grace = _BLOB_GRACE_SECONDS if master else _RESULT_GRACE_SECONDS
            with contextlib.suppress(OSError):
                if digest not in live[master] and abs(time.time() - path.stat().st_mtime) > grace:
                    path.unlink()

    def _path(self, master: str, ref: Ref) -> Path:
        return self.folder / f"{master}-{ref.digest.hex()}"
