"""Temporary files, for the values between two runs and for the blocks of chunked arrays."""

import shutil
import tempfile
from typing import Any

import numpy as np

from add_package import system
from add_package.api.arrays.casting import Array
from add_package.errors import Error
from add_package.reporting.sizes import readable_size

# A memmap's pages are released after this much has moved, which spares tiny tiles a system call.
_RELEASE_BYTES = 1 << 20
# The slots of one array stay in memory up to this size, so that a photograph needs no file.
_SLOT_MEMORY_BYTES = 8 << 20
# A new file of slots takes at most this share of the free disk space, so that all of them take less
# than half. The values between runs may need the rest, and so may `out`.
_SLOT_DISK_SHARE = 0.25


def temporary_bytes(size: int) -> Array:
    """Returns a memmap of that many bytes. Its file ends with the last reference to it."""
    with tempfile.TemporaryFile(prefix="add-package-") as file:
        try:
            system.reserve(file, size)
        except OSError as error:
            raise Error(
                f"infer_into needs a temporary file of {readable_size(size)} in "
                f"{tempfile.gettempdir()}: {error.strerror}. Set TMPDIR to a folder with more room."
            ) from error
        return np.memmap(file, np.uint8, "r+", shape=(size,))


class PageReleaser:
    """Releases the pages of memmaps now and then. They would otherwise pile up in this process."""

    def __init__(self) -> None:
        self._mappings: set[Any] = set()
        self._moved_bytes = 0

    def note(self, array: Any, moved_bytes: int) -> None:
        """Notes that some bytes of an array, which need not be a memmap, were read or written."""
        # A copy-on-write map would lose its changes.
        if isinstance(array, np.memmap) and array.mode not in ("c", None):
            self._mappings.add(array._mmap)  # type: ignore[attr-defined]
            self._moved_bytes += moved_bytes
        if self._moved_bytes > _RELEASE_BYTES:
            self._moved_bytes = 0
            while self._mappings:
                system.release_pages(self._mappings.pop())


class Slots:
    """Hands out buffers of one size: the first few in memory, and the others in temporary files."""

    def __init__(self, size: int, most: int) -> None:
        """No more than `most` are ever needed at once."""
        self._size, self._most = size, most
        self._free: list[Array] = []
        self._count = 0

    def take(self) -> Array | None:
        """Returns a buffer of bytes, or None if the disk has no room. The first never fails."""
        if not self._free:
            self._grow()
        return self._free.pop() if self._free else None

    def give_back(self, slot: Array) -> None:
        self._free.append(slot)

    def _grow(self) -> None:
        """Doubles the number of slots, so that a few files serve any number of them."""
        count = min(max(self._count, 1), self._most - self._count)
        size = count * self._size
        if (self._count + count) * self._size <= _SLOT_MEMORY_BYTES:
            room = np.empty(size, np.uint8)
        elif size <= _SLOT_DISK_SHARE * shutil.disk_usage(tempfile.gettempdir()).free:
            room = temporary_bytes(size)
        elif self._count:
            return
        else:
            room = np.empty(size, np.uint8)
        self._free += [room[start : start + self._size] for start in range(0, size, self._size)]
        self._count += count
