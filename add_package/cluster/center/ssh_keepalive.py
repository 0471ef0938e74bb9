"""An SSH connection that the center keeps open, and makes again whenever it drops."""

import logging
import threading
from typing import Any

from add_package.broker.address import Address
from add_package.cluster.remote.session import HostSession, agent_name
from add_package.cluster.ssh import tunnel
from add_package.cluster.ssh.connection import SshConnection
from add_package.cluster.ssh.login import Login
from add_package.cluster.ssh.prompts import Prompts
from add_package.errors import HostError

log = logging.getLogger(__name__)

# How often a quiet connection is probed, and the longest pause between tries to connect. Shorter
# times find a woken host sooner, and cost more logins and traffic.
_CHECK_SECONDS, _MAX_PAUSE_SECONDS = 10, 15


class SshKeepalive:
    """Carries a host's tunnel to `redis`, or else the session in which its agent runs.

    The second is for a Windows host that lets no process outlive its session. `agent` then holds
    the host's `python`, and the agent's `settings`.
    """

    def __init__(self, name: str, login: Login, redis: Address, agent: dict[str, Any] | None):
        self._name, self._login, self._redis, self._agent = name, login, redis, agent
        # The tunnel's port on the host. It stays the same when the connection is made again.
        self.port = 0
        self._closed = threading.Event()
        self._connection = self._connect()
        threading.Thread(target=self._watch, daemon=True).start()

    def close(self) -> None:
        self._closed.set()
        self._connection.close()

    def _connect(self) -> SshConnection:
        connection = SshConnection(self._login, Prompts())
        try:
            if agent := self._agent:
                self._session = HostSession(connection, agent["python"], False, log.info)
                self._session.call(
                    "start", agent=agent_name(self._name), settings=agent["settings"]
                )
            else:
                target = self._redis.host, self._redis.port
                self.port = tunnel.forward(connection, self.port, target)
        except BaseException:
            connection.close()
            raise
        return connection

    def _watch(self) -> None:
        while True:
            self._connection.transport.join(_CHECK_SECONDS)
            if self._closed.is_set():
                return
            if not self._connection.is_alive():
                log.warning("The SSH connection to %s has dropped. Connecting again.", self._name)
                self._connection.close()
                self._reconnect()

    def _reconnect(self) -> None:
        pause, reason = 0.5, ""
        while not self._closed.wait(pause):
            pause = min(2 * pause, _MAX_PAUSE_SECONDS)
            try:
                self._connection = self._connect()
            except HostError as error:
                if str(error) != reason:
                    log.warning("%s: %s", self._name, reason := str(error))
            else:
                log.info("Connected to %s again.", self._name)
                break
        if self._closed.is_set():
            self._connection.close()
