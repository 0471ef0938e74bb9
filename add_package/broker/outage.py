"""How long a master waits when Redis, or every worker, is gone."""

import logging
import math
import os
import time

from add_package.errors import BadOption, Error

log = logging.getLogger(__name__)

_DEFAULT_SECONDS = 10.0
# Trouble is reported several times a second. After a longer gap than any of our timeouts, it was
# the master that slept, and that time counts against no limit.
_FROZEN_SECONDS = 12.0


def configured_wait() -> float:
    text = os.environ.get("ADD_PACKAGE_WAIT") or str(_DEFAULT_SECONDS)
    try:
        seconds = float(text)
    except ValueError:
        seconds = math.nan
    if not seconds >= 0:
        raise BadOption(f"ADD_PACKAGE_WAIT is {text!r}. Set it to a number of seconds, or to inf.")
    return seconds


class Outage:
    def __init__(self, limit: float) -> None:
        self._limit = limit
        self.end()

    def end(self) -> None:
        self._seconds = 0.0
        self._last_seen: float | None = None
        self._warned = False

    def is_hopeless(self, error: Error) -> bool:
        """Notes that the trouble goes on, and says whether the wait is over."""
        now = time.monotonic()
        if self._last_seen is not None and now - self._last_seen < _FROZEN_SECONDS:
            self._seconds += now - self._last_seen
        self._last_seen = now
        if self._seconds >= self._limit:
            self.end()
            return True
        if self._seconds >= 1 and not self._warned:
            self._warned = True
            log.warning("%s Waiting up to %g s (ADD_PACKAGE_WAIT).", error, self._limit)
        return False
