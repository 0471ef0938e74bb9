"""An SSH connection that the center keeps open, and makes again whenever it drops.

It carries a host's tunnel; or the session of a Windows host that lets no process outlive one.
"""

import logging
import threading
from typing import Any

from add_package.cluster.remote.session import Session
from add_package.cluster.ssh import tunnel
from add_package.cluster.ssh.config import Login
from add_package.cluster.ssh.connection import Connection
from add_package.cluster.ssh.prompts import Prompts
from add_package.errors import HostError

log = logging.getLogger(__name__)

_CHECK_SECONDS, _MAX_PAUSE_SECONDS = 10, 15


class Holding:
    def __init__(
        self, name: str, login: Login, target: tuple[str, int] | None, agent: dict[str, Any] | None
    ) -> None:
        """`target` is where a tunnel leads. `agent` has one's `python`, `post` and `settings`."""
        self._name, self._login, self._target, self._agent = name, login, target, agent
        self.port = 0
        self._released = threading.Event()
        self._connection = self._connect()
        threading.Thread(target=self._hold, daemon=True).start()

    def release(self) -> None:
        self._released.set()
        self._connection.close()

    def _connect(self) -> Connection:
        connection = Connection(self._login, Prompts())
        try:
            if self._target:
                self.port = tunnel.forward(connection, self.port, self._target)
            if agent := self._agent:
                self._session = Session(connection, agent["python"], False, log.info)
                self._session.call("start", post=agent["post"], settings=agent["settings"])
        except BaseException:
            connection.close()
            raise
        return connection

    def _hold(self) -> None:
        while True:
            self._connection.transport.join(_CHECK_SECONDS)
            if self._released.is_set():
                return
            if not self._connection.is_alive():
                log.warning("The SSH connection to %s has dropped. Connecting again.", self._name)
                self._connection.close()
                self._reconnect()

    def _reconnect(self) -> None:
        pause, reason = 0.5, ""
        while not self._released.wait(pause):
            pause = min(2 * pause, _MAX_PAUSE_SECONDS)
            try:
                self._connection = self._connect()
            except HostError as error:
                if str(error) != reason:
                    log.warning("%s: %s", self._name, reason := str(error))
            else:
                log.info("Connected to %s again.", self._name)
                break
        if self._released.is_set():
            self._connection.close()
