"""The center's supervisor, as a process: it keeps Redis, the tunnels and its own workers up."""

import contextlib
import hmac
import json
import logging
import os
import queue
import shutil
import socket
import sys
import threading
import time
from collections.abc import Callable
from concurrent.futures import Future
from typing import IO, TYPE_CHECKING, Any, cast

from add_package import system
from add_package.broker import hosts
from add_package.broker.connection import RedisConnection
from add_package.cluster import json_lines, state
from add_package.cluster.center import control
from add_package.cluster.center.redis_endpoint import Hub
from add_package.cluster.remote import package_archive
from add_package.errors import Error, RedisUnavailable
from add_package.wire.signing import new_id
from add_package.worker.agent import Agent

if TYPE_CHECKING:
    from add_package.cluster.center.ssh_keepalive import Holding

log = logging.getLogger("add_package.cluster.center.daemon")

# For the founder to connect. After that, its connection says whether it still lives.
_FOUNDING_SECONDS = 30


class Center:
    def __init__(self, hub: Hub) -> None:
        self.hub = hub
        self.agent = Agent(hub.address, system.host_name(), new_id(), "local")
        self.holdings: dict[tuple[str, bool], Holding] = {}
        self.stop = threading.Event()
        self.has_founder = self.offers_package = False
        self._link = RedisConnection(hub.address, timeout=4)
        self._calls: queue.SimpleQueue[Callable[[], None]] = queue.SimpleQueue()
        self._redis_pid: int | None = 0

    def in_main_thread(self, function: Callable[[], Any]) -> Any:
        """Which owns the child processes."""
        future: Future[Any] = Future()

        def call() -> None:
            try:
                future.set_result(function())
            except Error as error:
                future.set_exception(error)
            except OSError as error:
                future.set_exception(Error(f"On the center: {error}. Is its disk full?"))

        self._calls.put(call)
        return future.result()

    def offer_package(self) -> None:
        self.offers_package = True
        hosts.offer_package(self._link, package_archive.archive())

    def note_processes(self) -> None:
        pid = self.hub.server.pid if self.hub.server else None
        if pid != self._redis_pid and (not self.hub.server or self.hub.server.is_running()):
            identities = [system.identify(), *([system.identify(pid)] if pid else [])]
            system.write_private(control.pid_file(), json.dumps(identities).encode())
            self._redis_pid = pid

    def run(self) -> None:
        started = time.monotonic()
        while not self.stop.is_set() and (
            self.has_founder or time.monotonic() < started + _FOUNDING_SECONDS
        ):
            self.hub.tick()
            self.agent.tick()
            with contextlib.suppress(RedisUnavailable, OSError):
                self.note_processes()
                if self.offers_package:
                    self.offer_package()  # Again, if Redis has lost it.
            with contextlib.suppress(queue.Empty):
                self._calls.get(timeout=self.agent.pause)()

    def close(self) -> None:
        """Tells the hosts to stop, and gives them a moment to hear it."""
        self.agent.close()
        try:
            hosts.order_stop(self._link, [host.id for host in hosts.read(self._link)])
            deadline = time.monotonic() + 3
            while hosts.read(self._link) and time.monotonic() < deadline:
                time.sleep(0.05)
            hosts.erase_cluster(self._link)
        except RedisUnavailable as error:
            log.warning("%s The cluster's keys will expire by themselves.", error)
        for holding in self.holdings.values():
            holding.release()


class Transaction:
    """One control connection. Its public methods are what a command may call."""

    def __init__(self, center: Center) -> None:
        self._center = center
        self._undo = contextlib.ExitStack()

    def found(self) -> None:
        self._center.has_founder = True
        self._undo.callback(self._center.stop.set)

    def work(self, workers: int | None, devices: list[str]) -> None:
        """Starts the center's own workers, unless it has them."""
        center, agent = self._center, self._center.agent
        if agent.supervisor is None:
            center.in_main_thread(lambda: (agent.start_workers(workers, devices), agent.tick()))  # type: ignore[func-returns-value]
            self._undo.callback(self.rest)

    def rest(self) -> None:
        self._center.in_main_thread(self._center.agent.stop_workers)

    def open(self) -> dict[str, Any]:
        return {"url": self._center.in_main_thread(self._center.hub.open).url()}

    def offer(self) -> dict[str, Any]:
        self._center.in_main_thread(self._center.offer_package)
        return {"digest": package_archive.digest()}

    def hold(
        self, name: str, login: dict[str, Any], agent: dict[str, Any] | None
    ) -> dict[str, Any]:
        """Opens a tunnel; or, with `agent`, starts that in a session which stays open."""
        # paramiko is slow to import, and most clusters need no tunnel.
        from add_package.cluster.center.ssh_keepalive import Holding
        from add_package.cluster.ssh.config import Login

        address = self._center.hub.address
        holding = Holding(
            name, Login.from_data(login), None if agent else (address.host, address.port), agent
        )
        self._center.holdings[name, bool(agent)] = holding
        self._undo.callback(self.release, name)
        return {"port": holding.port}

    def release(self, name: str) -> None:
        for has_agent in (True, False):
            if holding := self._center.holdings.pop((name, has_agent), None):
                holding.release()

    def ping(self) -> None:
        pass

    def keep(self) -> None:
        self._undo.pop_all()

    def stop(self) -> None:
        self._center.stop.set()

    def _serve(self, connection: socket.socket, token: str) -> None:
        stream = cast(IO[bytes], connection.makefile("rwb"))
        with (
            connection,
            self._undo,
            contextlib.suppress(OSError, ValueError, TypeError, AttributeError),
        ):
            while request := json_lines.receive(stream):
                if not hmac.compare_digest(request.pop("token", ""), token):
                    return
                try:
                    reply = getattr(self, request.pop("call"))(**request) or {}
                except Error as error:
                    reply = _failure(error)
                json_lines.send(stream, **reply)


def _failure(error: Error) -> dict[str, str]:
    return {"error": str(error), "kind": type(error).__name__}


def _accept(listener: socket.socket, center: Center, token: str) -> None:
    while True:
        connection, _ = listener.accept()
        threading.Thread(
            target=Transaction(center)._serve, args=[connection, token], daemon=True
        ).start()


def main() -> None:
    settings = json.loads(sys.stdin.readline())
    os.environ["ADD_PACKAGE_HOME"] = settings["home"]
    with contextlib.ExitStack() as cleanup:
        cleanup.callback(control.pid_file().unlink, missing_ok=True)
        cleanup.callback(shutil.rmtree, control.folder(), ignore_errors=True)
        try:
            with state.writing():
                hub = Hub(
                    control.folder(), settings["users_url"], settings["port"], settings["public"]
                )
                cleanup.callback(hub.close)
                center = cleanup.enter_context(contextlib.closing(Center(hub)))
                center.note_processes()
        except Error as error:
            json_lines.send(sys.stdout.buffer, **_failure(error))
            return
        system.on_termination(center.stop.set)
        center.agent.tick()
        listener = socket.create_server(("127.0.0.1", 0))
        threading.Thread(
            target=_accept, args=[listener, center, settings["token"]], daemon=True
        ).start()
        port = listener.getsockname()[1]
        json_lines.send(
            sys.stdout.buffer, url=hub.address.url(), process=system.identify(), port=port
        )
        center.run()


if __name__ == "__main__":
    main()
