"""What a worker keeps between jobs. Anything in it can be had again from the master."""

import threading
from collections import OrderedDict
from collections.abc import Callable, Hashable
from typing import Any, NamedTuple


class _Entry(NamedTuple):
    value: Any
    size: int
    master: str


# The digest under which the master says whether it still wants an entry, and the rest of its name.
Key = tuple[bytes, Hashable]


class MemoryCache:
    def __init__(self, budget: int, *, outlives_masters: bool) -> None:
        """Weights are worth keeping for a script's next run. A tile's state is not."""
        self._budget, self._outlives_masters = budget, outlives_masters
        self._entries: OrderedDict[Key, _Entry] = OrderedDict()
        self.size = 0
        self._lock = threading.RLock()

    def has_room(self, size: int) -> bool:
        return self.size + size <= self._budget

    def get(self, key: Key, master: str) -> Any:
        with self._lock:
            entry = self._entries.pop(key, None)
            if entry is None:
                return None
            self._entries[key] = entry._replace(master=master)
            return entry.value

    def pop(self, key: Key) -> Any:
        with self._lock:
            entry = self._entries.pop(key, None)
            if entry is None:
                return None
            self.size -= entry.size
            return entry.value

    def put(self, key: Key, master: str, value: Any, size: int) -> None:
        """Makes room by dropping what was used longest ago."""
        with self._lock:
            self.pop(key)
            self._make_room(size)
            self._entries[key] = _Entry(value, size, master)
            self.size += size

    def resize(self, budget: int) -> None:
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
