"""How a command talks to the center's supervisor: on loopback, with the token in the state file.

A connection is a transaction. What was asked on it is undone when it closes without `keep`; for
the connection that founded the cluster, that is everything.
"""

import contextlib
import json
import secrets
import socket
import threading
from pathlib import Path
from typing import IO, Any, cast

import psutil

from add_package import errors, system
from add_package.cluster import json_lines
from add_package.cluster.state import State, writing
from add_package.errors import Error


def folder() -> Path:
    """Holds the certificate and Redis's settings."""
    return system.center_folder()


def log_file() -> Path:
    return system.home() / "center.log"


def pid_file() -> Path:
    """Apart from the state file, so that a damaged one does not orphan the processes."""
    return system.home() / "center.pid"


def processes() -> list[psutil.Process]:
    """Those of the supervisor and its Redis that still run."""
    try:
        return [
            found
            for identity in json.loads(pid_file().read_bytes())
            if (found := system.find_process(identity))
        ]
    except (OSError, ValueError, TypeError):
        return []


def found_center(users_url: str | None, port: int | None, public: bool) -> tuple[State, bool]:
    """Starts the supervisor. Also says whether it can outlive this login session."""
    token = secrets.token_hex(16)
    settings = {
        "token": token,
        "users_url": users_url,
        "port": port,
        "public": public,
        "home": str(system.home()),
    }
    with writing():
        daemon, detached = system.start_daemon(
            "add_package.cluster.center.daemon", settings, log_file()
        )
    assert daemon.stdout
    with daemon.stdout:
        greeting = json_lines.receive(daemon.stdout)
    if greeting is None or "error" in greeting:
        daemon.wait()
    answer = _checked(greeting)
    return State(answer["url"], answer["process"], answer["port"], token), detached


def _checked(reply: dict[str, Any] | None) -> dict[str, Any]:
    if reply is None:
        raise Error(f"The center's supervisor has stopped. See {log_file()}, and run up again.")
    if "error" in reply:
        raise getattr(errors, reply["kind"], Error)(reply["error"])
    return reply


class Control:
    def __init__(self, state: State, timeout: float = 120) -> None:
        self._token, self._lock = state.control_token, threading.Lock()
        try:
            self._socket = socket.create_connection(("127.0.0.1", state.control_port), timeout)
        except OSError as error:
            raise Error(
                f"The center's supervisor does not answer ({error}). Run down, then up."
            ) from error
        self._stream = cast(IO[bytes], self._socket.makefile("rwb"))

    def call(self, call: str, **arguments: Any) -> dict[str, Any]:
        with self._lock:
            try:
                json_lines.send(self._stream, token=self._token, call=call, **arguments)
                reply = json_lines.receive(self._stream)
            except (OSError, ValueError):
                reply = None
        return _checked(reply)

    def close(self) -> None:
        """Also from another thread than one that is in a call."""
        with contextlib.suppress(OSError), self._socket:
            self._socket.shutdown(socket.SHUT_RDWR)
