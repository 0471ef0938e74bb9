"""The center's supervisor: the process that keeps Redis, tunnels and its own workers running."""

import contextlib
import hmac
import json
import logging
import os
import socket
import sys
import threading
import time
from typing import IO, TYPE_CHECKING, Any, cast

import msgspec

from add_package import system
from add_package.broker import hosts
from add_package.broker.address import Address
from add_package.broker.connection import RedisConnection
from add_package.cluster import json_lines, state
from add_package.cluster.center import control
from add_package.cluster.center.announcer import Announcer
from add_package.cluster.center.attendance import Attendance
from add_package.cluster.center.redis_endpoint import RedisEndpoint
from add_package.cluster.pairing.server import PairingServer
from add_package.cluster.remote import package_archive
from add_package.errors import Error, RedisUnavailable
from add_package.wire.signing import new_id
from add_package.worker.agent import Agent
from add_package.worker.supervisor_loop import SupervisorLoop

if TYPE_CHECKING:
    from add_package.cluster.center.ssh_keepalive import SshKeepalive

log = logging.getLogger("add_package.cluster.center.daemon")

# The supervisor ends unless the `up` that started it connects within this time, which is ample
# on a busy computer. From then on, that connection tells whether the command still lives.
_ADOPTION_SECONDS = 30
# Hosts hear an order to stop with their next heartbeat. This allows for three of those.
_LEAVING_SECONDS = 3


class CenterSupervisor:
    """Everything that the center keeps running: Redis, its own workers, and SSH connections."""

    def __init__(self, endpoint: RedisEndpoint) -> None:
        self.endpoint, self.loop = endpoint, SupervisorLoop()
        self.agent = Agent(endpoint.address, system.host_name(), new_id(), "local")
        # The key is a host's name, and whether the connection holds its agent or its tunnel.
        self.keepalives: dict[tuple[str, bool], SshKeepalive] = {}
        self.is_adopted = self._offers_package = False
        self._connection = RedisConnection(endpoint.address, timeout=4)
        self._noted_pid: int | None = 0
        self.pairing = PairingServer(endpoint.address.cluster)
        self.attendance = Attendance(RedisConnection(endpoint.address, timeout=4))
        self.announcer = Announcer(endpoint.address.cluster, self.pairing, self.attendance)

    def open(self) -> Address:
        """Opens Redis to the network, and returns the address for other computers."""
        address = self.endpoint.open()
        self.announcer.start()
        return address

    def offer_package(self) -> None:
        """Keeps this package in Redis from now on, for invited computers to fetch."""
        self._offers_package = True
        hosts.publish_package(self._connection, package_archive.archive())

    def write_pid_file(self) -> None:
        """Records this process and its Redis, if the file does not name them yet."""
        server = self.endpoint.server
        pid = server.pid if server else None
        if pid != self._noted_pid and (not server or server.is_running()):
            identities = [system.identify(), *([system.identify(pid)] if pid else [])]
            system.write_private(control.pid_file(), json.dumps(identities).encode())
            self._noted_pid = pid

    def run(self) -> None:
        """Keeps everything running until the loop is stopped."""
        deadline = time.monotonic() + _ADOPTION_SECONDS
        for _ in self.loop.ticks(self.agent.tick):
            if not self.is_adopted and time.monotonic() > deadline:
                break
            if self.endpoint.server:
                self.endpoint.server.keep_running()
            with contextlib.suppress(RedisUnavailable, OSError):
                self.write_pid_file()
                if self._offers_package:
                    self.offer_package()  # Redis may have lost it.

    def close(self) -> None:
        """Tells the hosts to stop, gives them a moment to hear it, and erases the cluster."""
        self.pairing.close()
        self.announcer.stop()
        self.agent.close()
        try:
            hosts.request_stop(self._connection, [host.id for host in hosts.read(self._connection)])
            deadline = time.monotonic() + _LEAVING_SECONDS
            while hosts.read(self._connection) and time.monotonic() < deadline:
                time.sleep(0.05)
            hosts.erase_cluster(self._connection)
        except RedisUnavailable as error:
            log.warning("%s The cluster's keys will expire by themselves.", error)
        for keepalive in self.keepalives.values():
            keepalive.close()
        self.announcer.join()


class Transaction:
    """The supervisor's end of one `ControlClient`. Its public methods are what that may call.

    A command may meet the supervisor of an earlier release, so the methods keep their names.
    """

    def __init__(self, center: CenterSupervisor) -> None:
        self._center, self._in_main_thread = center, center.loop.call
        self._undo = contextlib.ExitStack()

    def adopt(self) -> None:
        """Makes the whole center part of this transaction. The `up` that started it calls this."""
        self._center.is_adopted = True
        self._undo.callback(self.stop)

    def work(self, workers: int | None, devices: list[str]) -> None:
        """Starts the center's own workers, unless it has them."""
        if (agent := self._center.agent).supervisor is None:
            self._in_main_thread(lambda: agent.start_workers(workers, devices))
            self._in_main_thread(agent.tick)  # The caller must not read the host as still ready.
            self._undo.callback(self.rest)

    def rest(self) -> None:
        """Stops the center's own workers."""
        self._in_main_thread(self._center.agent.stop_workers)

    def open(self) -> dict[str, Any]:
        """Opens Redis to the network, and returns the URL for other computers."""
        return {"url": self._in_main_thread(self._center.open).url()}

    def offer(self) -> dict[str, Any]:
        """Puts this package in Redis for invited computers, and returns its hash."""
        self._in_main_thread(self._center.offer_package)
        return {"digest": package_archive.digest()}

    def pair(self, seconds: float, public: bool) -> dict[str, Any]:
        """Opens a code for `join`, or keeps the open one for longer, and returns it.

        Unless it is `public`, only this computer can use it.
        """
        address = self._in_main_thread(self._center.open)
        code, port = self._center.pairing.open(address, seconds, public)
        return {"code": str(code), "port": port}

    def hold(self, name: str, login: object, agent: dict[str, Any] | None) -> dict[str, Any]:
        """Opens a tunnel from a host; or, with `agent`, starts that in a session that lasts."""
        # paramiko is slow to import, and most clusters need no tunnel.
        from add_package.cluster.center.ssh_keepalive import SshKeepalive
        from add_package.cluster.ssh.login import Login

        keepalive = SshKeepalive(
            name, msgspec.convert(login, Login), self._center.endpoint.address, agent
        )
        self._center.keepalives[name, bool(agent)] = keepalive
        self._undo.callback(self.release, name)
        return {"port": keepalive.port}

    def release(self, name: str) -> None:
        """Closes the SSH connections that `hold` opened to a host."""
        for has_agent in (True, False):
            if keepalive := self._center.keepalives.pop((name, has_agent), None):
                keepalive.close()

    def missed(self) -> dict[str, Any]:
        """Returns the names of the hosts that have lately fallen silent."""
        return {"names": self._center.attendance.missed}

    def ping(self) -> None:
        """Does nothing, and so shows that the supervisor lives."""

    def keep(self) -> None:
        """Commits the transaction: what it has started outlasts the connection."""
        self._undo.pop_all()

    def stop(self) -> None:
        """Ends the whole cluster."""
        self._center.loop.stop()

    def _serve(self, connection: socket.socket, token: str) -> None:
        """Answers calls until the connection closes or misbehaves, and then rolls back."""
        stream = cast(IO[bytes], connection.makefile("rwb"))
        bad_requests = contextlib.suppress(OSError, ValueError, TypeError, AttributeError)
        with connection, self._undo, bad_requests:
            while request := json_lines.receive(stream):
                if not hmac.compare_digest(request.pop("token", ""), token):
                    return
                try:
                    json_lines.send(stream, **getattr(self, request.pop("call"))(**request) or {})
                except Error as error:
                    json_lines.send_error(stream, error)
                except OSError as error:
                    problem = f"On the center: {error}. Is its disk full?"
                    json_lines.send_error(stream, Error(problem))


def _accept(listener: socket.socket, center: CenterSupervisor, token: str) -> None:
    while True:
        arguments = listener.accept()[0], token
        threading.Thread(target=Transaction(center)._serve, args=arguments, daemon=True).start()


def main() -> None:
    settings, output = json.loads(sys.stdin.readline()), sys.stdout.buffer
    os.environ["ADD_PACKAGE_HOME"] = settings["home"]
    with contextlib.ExitStack() as cleanup:
        cleanup.callback(control.remove_files)
        try:
            with state.writing():
                endpoint = RedisEndpoint(**settings["endpoint"])
                if endpoint.server:
                    cleanup.callback(endpoint.server.stop)
                center = cleanup.enter_context(contextlib.closing(CenterSupervisor(endpoint)))
                center.write_pid_file()
        except Error as error:
            json_lines.send_error(output, error)
            return
        center.agent.tick()
        listener = socket.create_server(("127.0.0.1", 0))
        arguments = listener, center, settings["token"]
        threading.Thread(target=_accept, args=arguments, daemon=True).start()
        port = listener.getsockname()[1]
        json_lines.send(output, url=endpoint.address.url(), process=system.identify(), port=port)
        center.run()


if __name__ == "__main__":
    main()
