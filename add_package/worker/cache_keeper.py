"""Measures a host's lasting caches for its heartbeats, and empties them on request."""

import threading
import time
from pathlib import Path

from add_package.storage.lasting_caches import LastingCaches

# Measuring takes at most one part in so many of the time, however many files there are.
_MEASURE_RATIO = 1000


class CacheKeeper:
    """Empties the caches on a thread of its own, so that the host's heartbeats go on meanwhile."""

    def __init__(self) -> None:
        self._size, self._stale_at = 0, 0.0
        # The ids of the latest request that was begun, and of the latest that was carried out.
        self._begun = self._cleared = ""

    def state(self, parent: Path) -> tuple[int, str]:
        """Returns the bytes that the caches in `parent` take, and the last request that is done."""
        cleared = self._cleared  # It is read first, so that the size is never the older of the two.
        if (started := time.monotonic()) >= self._stale_at:
            self._size = LastingCaches(parent).size()
            self._stale_at = started + _MEASURE_RATIO * (time.monotonic() - started)
        return self._size, cleared

    def clear(self, parent: Path, request: str) -> None:
        """Begins to empty them, unless it has done so for this request."""

        def work() -> None:
            LastingCaches(parent).clear()
            self._stale_at, self._cleared = 0, request

        if request and request != self._begun:
            self._begun = request
            threading.Thread(target=work, daemon=True).start()
