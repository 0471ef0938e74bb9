"""Keeps values in a worker's memory between jobs. Each can be had again from the master."""

import threading
from collections import OrderedDict
from collections.abc import Callable, Hashable
from typing import Any, NamedTuple


class _Entry(NamedTuple):
    """A cached value, with its size in bytes."""

    value: Any
    size: int
    # The master that used it last, or "" once that one is gone.
    master: str


# The digest under which the master says whether it still wants an entry, and the rest of its name.
Key = tuple[bytes, Hashable]


class MemoryCache:
    """A thread-safe LRU cache with a budget of bytes, whose entries belong to masters."""

    def __init__(self, budget: int, *, outlives_masters: bool) -> None:
        """With `outlives_masters`, entries stay for a script's next run, as weights should."""
        self._budget, self._outlives_masters = budget, outlives_masters
        self._entries: OrderedDict[Key, _Entry] = OrderedDict()
        self.size = 0
        self._lock = threading.RLock()

    def has_room(self, size: int) -> bool:
        """Says whether `size` more bytes fit without an eviction."""
        return self.size + size <= self._budget

    def get(self, key: Key, master: str) -> Any:
        """Returns a value or None. The entry becomes the newest, and belongs to `master`."""
        with self._lock:
            if (entry := self._entries.pop(key, None)) is None:
                return None
            self._entries[key] = entry._replace(master=master)
            return entry.value

    def values(self) -> list[Any]:
        with self._lock:
            return [entry.value for entry in self._entries.values()]

    def pop(self, key: Key) -> Any:
        """Removes a value and returns it, or None."""
        with self._lock:
            if (entry := self._entries.pop(key, None)) is None:
                return None
            self.size -= entry.size
            return entry.value

    def put(self, key: Key, master: str, value: Any, size: int) -> None:
        """Caches a value, and makes room by evicting what was used longest ago."""
        with self._lock:
            self.pop(key)
            self._make_room(size)
            self._entries[key] = _Entry(value, size, master)
            self.size += size

    def resize(self, budget: int) -> None:
        """Changes the budget, and evicts what is beyond it."""
        with self._lock:
            self._budget = budget
            self._make_room(0)

    def _make_room(self, size: int) -> None:
        while self._entries and not self.has_room(size):
            self.pop(next(iter(self._entries)))

    def sweep(self, live_digests: Callable[[str], set[bytes] | None]) -> None:
        """Drops what its master has let go of."""
        with self._lock:
            owners = {key: entry.master for key, entry in self._entries.items() if entry.master}
        live = {master: live_digests(master) for master in set(owners.values())}
        with self._lock:
            for key, master in owners.items():
                digests = live[master]
                if digests is None and self._outlives_masters:
                    if entry := self._entries.get(key):
                        self._entries[key] = entry._replace(master="")
                elif key[0] not in (digests or ()):
                    self.pop(key)
