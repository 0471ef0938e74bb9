"""Starts and ends the center's supervisor, and makes calls to it.

Calls go over loopback, with the token from cluster.json. A connection is a transaction: what it
asked for is undone when it closes without `keep`.
"""

import contextlib
import json
import secrets
import shutil
import socket
import threading
import time
from pathlib import Path
from typing import IO, Any, cast

import psutil

from add_package import system
from add_package.cluster import json_lines
from add_package.cluster.state import ClusterState, writing
from add_package.errors import Error

# The time that a supervisor gets to end by itself. The center's waits up to 3 s for its hosts.
STOP_SECONDS = 6


def log_file() -> Path:
    return system.home() / "center.log"


def pid_file() -> Path:
    """Returns the file that names the center's processes, even if cluster.json is damaged."""
    return system.home() / "center.pid"


def processes() -> list[psutil.Process]:
    """Returns those of the supervisor and its Redis that still run."""
    try:
        return list(filter(None, map(system.find_process, json.loads(pid_file().read_bytes()))))
    except (OSError, ValueError, TypeError):
        return []


def start_center(
    users_url: str | None, port: int | None, public: bool
) -> tuple[ClusterState, bool]:
    """Starts the supervisor. Returns its state, and whether it can outlive this login session."""
    token, module = secrets.token_hex(16), "add_package.cluster.center.daemon"
    endpoint = {"users_url": users_url, "port": port, "public": public}
    settings = {"token": token, "home": str(system.home()), "endpoint": endpoint}
    with writing():
        daemon, detached = system.start_daemon(module, settings, log_file())
    assert daemon.stdout
    with daemon.stdout:
        reply = json_lines.receive(daemon.stdout)
    if reply is None or "error" in reply:
        daemon.wait()
    answer = _check_reply(reply)
    return ClusterState(answer["url"], answer["process"], answer["port"], token), detached


def end_center(state: ClusterState | None = None) -> None:
    """Ends the supervisor and its Redis, and removes whatever a killed center has left."""
    if state and state.is_running:
        # Windows has no signal that lets a process clean up, so it is asked first.
        with contextlib.suppress(Error), contextlib.closing(ControlClient(state, 3)) as center:
            center.call("stop")
            deadline = time.monotonic() + STOP_SECONDS
            while state.is_running and time.monotonic() < deadline:
                time.sleep(0.02)
    for process in processes():
        system.end_process(process)
    remove_files()


def remove_files() -> None:
    """Removes the files of a center that has ended, except for its log."""
    shutil.rmtree(system.center_folder(), ignore_errors=True)
    pid_file().unlink(missing_ok=True)


def _check_reply(reply: dict[str, Any] | None) -> dict[str, Any]:
    if reply is None:
        raise Error(f"The center's supervisor has stopped. See {log_file()}, and run up again.")
    return json_lines.raise_if_error(reply)


class ControlClient:
    """A command's connection to the center's supervisor. Several threads may share it."""

    def __init__(self, state: ClusterState, timeout: float = 120) -> None:
        self._token, self._lock = state.control_token, threading.Lock()
        try:
            self._socket = socket.create_connection(("127.0.0.1", state.control_port), timeout)
        except OSError as error:
            raise Error(
                f"The center's supervisor does not answer ({error}). Run down, then up."
            ) from error
        self._stream = cast(IO[bytes], self._socket.makefile("rwb"))

    def call(self, call: str, **arguments: Any) -> dict[str, Any]:
        """Runs the method of `daemon.Transaction` with this name, and returns its reply."""
        with self._lock:
            try:
                json_lines.send(self._stream, token=self._token, call=call, **arguments)
                reply = json_lines.receive(self._stream)
            except (OSError, ValueError):
                reply = None
        return _check_reply(reply)

    def close(self) -> None:
        """Closes the connection, which also ends a call that another thread is waiting in."""
        with contextlib.suppress(OSError), self._socket:
            self._socket.shutdown(socket.SHUT_RDWR)
