"""Keeps the mirrors of shared folders on a host, within a bound, from one run to the next.

    files-1/<center>/home/ada/photos/...   a mirror
    files-1/mirrors/<key>/record           its `Record`, whose time is that of its last use
    files-1/mirrors/<key>/...              its listing, and its unfinished files

`data/folders/mirror.py` fills a mirror. Here they are only counted and removed, each as a whole.
"""

import contextlib
import hashlib
import os
import shutil
import time
from pathlib import Path

from add_package.errors import Malformed
from add_package.storage import disk_cache, files
from add_package.wire.packing import Message, pack, unpack
from add_package.wire.signing import new_id

# The folder's name holds the version of the format.
_FOLDER = "files-1"
# A mirror that was used this recently is not evicted for another, which would evict it in turn.
_IN_USE_SECONDS = 60


class Record(Message, frozen=True):
    """What is known of a mirror without looking at its files."""

    # Where it lies, within the cache.
    root: str
    # It is new whenever the mirror was removed, which is how a job that used it notices.
    generation: str
    size: int = 0
    # The digest of the listing that it was last brought in line with.
    listing: bytes = b""


class FolderCache:
    """The mirrors of one host, which its workers share. The least recently used go first."""

    def __init__(self, parent: Path) -> None:
        self.folder = parent / _FOLDER

    def state_of(self, root: Path) -> Path:
        """Returns the folder for all that belongs to the mirror at `root`, except its files."""
        return self.folder / "mirrors" / hashlib.sha256(os.fsencode(root)).hexdigest()[:16]

    def read(self, root: Path) -> Record | None:
        """Returns a mirror's record, and counts that as a use."""
        with contextlib.suppress(OSError):
            os.utime(self.state_of(root) / "record")
        return _read(self.state_of(root))

    def create(self, root: Path) -> Record:
        """Returns a mirror's record, which it makes if there is none."""
        self.folder.mkdir(0o700, parents=True, exist_ok=True)
        self.state_of(root).mkdir(0o700, parents=True, exist_ok=True)
        if not (record := self.read(root)):
            self.write(record := Record(root.relative_to(self.folder).as_posix(), new_id()))
        return record

    def write(self, record: Record) -> None:
        files.write_atomically(self.state_of(self.folder / record.root) / "record", [pack(record)])

    def make_room(self, root: Path, size: int) -> str | None:
        """Evicts other mirrors so that this one may grow by `size`, or says why it may not."""
        limit, mirrors = disk_cache.configured_limit(), self._mirrors()
        total = size + sum(record.size for record, _ in mirrors)
        for record, age in mirrors:
            other = self.folder / record.root
            is_needed = total > limit or size > self._free_bytes()
            is_due = age > (_IN_USE_SECONDS if is_needed else disk_cache.MAX_AGE_SECONDS)
            if is_due and not (root.is_relative_to(other) or other.is_relative_to(root)):
                self._remove(other)
                total -= record.size
        if size and total > limit:
            return (
                f"its cache is full: the files need {total / 1e9:.3g} GB, and {limit / 1e9:.3g} GB "
                "are allowed. Raise ADD_PACKAGE_CACHE there, or run `add-package cache --clear`"
            )
        return self.describe_full_disk() if size and size > self._free_bytes() else None

    def describe_full_disk(self) -> str:
        return (
            f"the disk of {self.folder} is full. Make room there, or set ADD_PACKAGE_WORKER_HOME "
            "to a folder on another disk"
        )

    def size(self) -> int:
        """Returns the bytes of all mirrors."""
        return sum(record.size for record, _ in self._mirrors())

    def clear(self) -> None:
        """Removes every mirror. The records go first, so that no job trusts a half-removed one."""
        for folder in (self.folder / "mirrors", self.folder):
            shutil.rmtree(folder, ignore_errors=True)

    def _free_bytes(self) -> int:
        disk = shutil.disk_usage(self.folder)
        return disk.free - min(disk_cache.MIN_FREE_BYTES, disk.total // 20)

    def _mirrors(self) -> list[tuple[Record, float]]:
        """Returns each mirror with the seconds since its last use, the oldest first."""
        found = []
        for state in self.folder.glob("mirrors/*"):
            with contextlib.suppress(OSError):
                if record := _read(state):
                    found.append((record, time.time() - (state / "record").stat().st_mtime))
        return sorted(found, key=lambda pair: -pair[1])

    def _remove(self, root: Path) -> None:
        for record, _ in self._mirrors():  # One folder may have been shared within another.
            other = self.folder / record.root
            if root.is_relative_to(other) or other.is_relative_to(root):
                shutil.rmtree(self.state_of(other), ignore_errors=True)
                shutil.rmtree(other, ignore_errors=True)
                files.remove(other)


def _read(state: Path) -> Record | None:
    with contextlib.suppress(OSError, Malformed):
        return unpack((state / "record").read_bytes(), Record)
    return None
