"""Our own Redis is started again whenever it stops: for `ap.local()`, and at the center."""

import logging
import time

from add_package.broker.server import Server
from add_package.errors import RedisUnavailable

log = logging.getLogger(__name__)

_PAUSE_SECONDS = 2


class RevivingServer(Server):
    _next_try = 0.0

    def tick(self) -> None:
        """For the thread that started it, since the server ends with that thread."""
        if self.is_running() or time.monotonic() < self._next_try:
            return
        log.warning("Redis has stopped. Starting it again.")
        try:
            self.start()
        except (RedisUnavailable, OSError) as error:
            log.warning("%s", error)
            self._next_try = time.monotonic() + _PAUSE_SECONDS
