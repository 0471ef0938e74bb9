"""Decides how long a master waits when Redis, or every worker, is gone."""

import contextlib
import logging
import os
import time

from add_package.errors import BadOption, Error

log = logging.getLogger(__name__)

# Long enough for Redis or a worker to restart, and short enough that a dead cluster seems no hang.
_DEFAULT_SECONDS = 10.0
# An outage is noted several times a second, or after each timeout of the master's connection (8 s,
# and 4 s to connect). A longer gap means that the master slept, which counts against no limit.
_ASLEEP_SECONDS = 12.0


def seconds_from_environment(name: str, default: float) -> float:
    """Returns the duration in an environment variable, or raises `BadOption` if it is none."""
    text = os.environ.get(name) or default
    with contextlib.suppress(ValueError):
        if (seconds := float(text)) >= 0:
            return seconds
    raise BadOption(f"{name} is {text!r}. Set it to a number of seconds, or to inf.")


def configured_wait() -> float:
    """Returns the seconds for which a master waits out an outage."""
    return seconds_from_environment("ADD_PACKAGE_WAIT", _DEFAULT_SECONDS)


class Outage:
    """A timer for one kind of outage. It warns after a second, and expires after `limit`."""

    def __init__(self, limit: float) -> None:
        self._limit = limit
        self.end()

    def end(self) -> None:
        """Resets the timer, because the outage is over."""
        self._seconds, self._has_warned = 0.0, False
        self._last_noted: float | None = None

    def has_expired(self, error: Error) -> bool:
        """Notes that the outage goes on, and says whether the wait is over. If so, it resets."""
        now = time.monotonic()
        if self._last_noted is not None and now - self._last_noted < _ASLEEP_SECONDS:
            self._seconds += now - self._last_noted
        self._last_noted = now
        if self._seconds >= self._limit:
            self.end()
            return True
        if self._seconds >= 1 and not self._has_warned:
            self._has_warned = True
            log.warning("%s Waiting up to %g s (ADD_PACKAGE_WAIT).", error, self._limit)
        return False
