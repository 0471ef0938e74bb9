"""Announces the center by mDNS, but only while a code is open or other computers belong to it."""

import contextlib
import logging
import threading

from add_package.broker import discovery
from add_package.cluster.center.attendance import Attendance
from add_package.cluster.pairing.server import PairingServer

log = logging.getLogger(__name__)

# A new address is announced this soon, which is before its hosts begin to look for it.
_POLL_SECONDS = 1.0
# Saying goodbye takes a fraction of a second.
_GOODBYE_SECONDS = 1.0


class Announcer:
    """Keeps the announcement true, from a thread of its own, which also takes the attendance."""

    def __init__(self, cluster: str, pairing: PairingServer, attendance: Attendance) -> None:
        self._cluster, self._pairing, self._attendance = cluster, pairing, attendance
        self._stopped = threading.Event()
        self._thread = threading.Thread(target=self._run, name="announcer", daemon=True)

    def start(self) -> None:
        """Begins to watch for a reason to announce. It may be called again."""
        if self._thread.ident is None:
            self._thread.start()

    def stop(self) -> None:
        """Begins to withdraw the announcement."""
        self._stopped.set()

    def join(self) -> None:
        """Gives the withdrawal a moment to end."""
        if self._thread.is_alive():
            self._thread.join(_GOODBYE_SECONDS)

    def _wanted(self) -> discovery.Announcement | None:
        self._attendance.update()
        if not (self._attendance.has_followers or self._pairing.is_inviting):
            return None
        port = self._pairing.public_port
        return discovery.Announcement(self._cluster, discovery.network_addresses(), port)

    def _run(self) -> None:
        current, problem = None, ""
        with contextlib.ExitStack() as announced:
            while not self._stopped.is_set():
                # zeroconf's sockets belong to the addresses, so a change makes all of it anew.
                if (wanted := self._wanted()) != current:
                    try:
                        current = None
                        announced.close()
                        if wanted:
                            announced.enter_context(discovery.announcing(wanted))
                        current, problem = wanted, ""
                    except Exception as error:  # The next poll tries again, whatever it was.
                        if (reason := str(error) or repr(error)) != problem:
                            log.info("The center is not announced, because %s.", reason)
                        problem = reason
                self._stopped.wait(_POLL_SECONDS)
