"""The supervisor of `ap.local()`, which runs Redis and the workers for as long as its owner lives.

The owner writes one line of settings to standard input, and reads one line of answer.
"""

import contextlib
import json
import logging
import math
import os
import platform
import sys
import threading
import time
from dataclasses import replace
from pathlib import Path
from typing import Any

import psutil

from add_package import system
from add_package.broker import hosts
from add_package.broker.address import Address
from add_package.broker.connection import RedisConnection
from add_package.broker.server import RedisServer, new_address
from add_package.cluster import json_lines, local_registry
from add_package.errors import Error, RedisUnavailable
from add_package.wire.signing import new_id
from add_package.worker.host_load import HostLoad
from add_package.worker.supervisor import HEARTBEAT_SECONDS, Supervisor
from add_package.worker.supervisor_loop import SupervisorLoop

# The computer stays awake for this long after a job. That spans the master's own work between two
# jobs, such as a validation, yet a notebook that was left open lets its laptop sleep.
_AWAKE_SECONDS = 600.0


class _SleepGuard:
    """Keeps the computer awake while the workers have work, and for a while after."""

    def __init__(self) -> None:
        self._jobs_done, self._awake_until = 0, -math.inf

    def tick(self, supervisor: Supervisor) -> None:
        jobs_done, now = sum(worker.jobs_done for worker in supervisor.workers), time.monotonic()
        if supervisor.is_busy or jobs_done != self._jobs_done:
            self._jobs_done, self._awake_until = jobs_done, now + _AWAKE_SECONDS
        if now < self._awake_until:
            system.stay_awake()
        else:
            system.allow_sleep()


class _HostReporter:
    """Describes this computer and its load to dashboards, as an agent does in other clusters."""

    def __init__(self, address: Address) -> None:
        self._connection, self._load = RedisConnection(address, timeout=1), HostLoad()
        link = "local" if address.is_loopback else "direct"
        self._host = hosts.Host(system.host_name(), new_id(), link, ready=True)
        self._next_heartbeat, self._is_watched = 0.0, False

    def tick(self, supervisor: Supervisor) -> None:
        if time.monotonic() < self._next_heartbeat:
            return
        self._next_heartbeat = time.monotonic() + HEARTBEAT_SECONDS
        host = replace(
            self._load.added_to(self._host, is_watched=self._is_watched),
            system=platform.system(),
            python=platform.python_version(),
            torch=supervisor.facts.get("torch", ""),
        )
        with contextlib.suppress(RedisUnavailable):
            self._is_watched = hosts.heartbeat(self._connection, host, []).is_watched

    def close(self) -> None:
        with contextlib.suppress(RedisUnavailable):
            hosts.heartbeat(self._connection, self._host, [], leaving=True)
        self._connection.close()


def main() -> None:
    """Serves the owner, and answers it with the error if the start fails."""
    system.write_errors_in_utf8()
    logging.basicConfig(format="add_package: %(message)s")
    settings, loop = json.loads(sys.stdin.readline()), SupervisorLoop()
    threading.Thread(target=_stop_on_input, args=[loop], daemon=True).start()
    try:
        with contextlib.ExitStack() as cleanup:
            _serve(settings, loop, cleanup)
    except Error as error:
        json_lines.send_error(sys.stdout.buffer, error)


def _serve(settings: dict[str, Any], loop: SupervisorLoop, cleanup: contextlib.ExitStack) -> None:
    """Starts Redis and the workers, answers once they are ready, and keeps them running."""
    # A forked child of the owner would hold standard input open, so the owner is watched as well.
    owner = psutil.Process(settings["owner"])
    server = None
    if settings["url"]:
        address = Address.of_cluster(settings["url"])
        cleanup.callback(_erase_keys, address)
    else:
        address, server = _start_redis(Path(cleanup.enter_context(system.temporary_folder())))
        cleanup.callback(server.stop)
    cleanup.enter_context(local_registry.registered(address, settings["program"]))
    supervisor = Supervisor(
        address,
        system.host_name(),
        settings["workers"],
        settings["devices"],
        is_at_center=address.is_loopback,
        shares_host_cache=server is not None,
    )
    cleanup.callback(supervisor.stop)
    reporter = cleanup.enter_context(contextlib.closing(_HostReporter(address)))

    has_answered, sleep_guard = False, _SleepGuard()
    for _ in loop.ticks(supervisor.tick):
        if not system.is_running(owner):
            break
        sleep_guard.tick(supervisor)
        if server:
            server.keep_running()
        reporter.tick(supervisor)
        if not has_answered and supervisor.failure:
            raise Error(supervisor.failure)
        if not has_answered and supervisor.is_ready:
            json_lines.send(sys.stdout.buffer, url=address.url())
            has_answered = True


def _start_redis(folder: Path, attempts: int = 3) -> tuple[Address, RedisServer]:
    """Starts Redis on a free port, and tries again if another program takes that port first."""
    address = new_address()
    server = RedisServer(address, folder)
    try:
        server.start()
    except OSError as error:
        raise Error(system.describe_temporary_disk(error)) from error
    except RedisUnavailable:
        if attempts == 1:
            raise
        return _start_redis(folder, attempts - 1)
    return address, server


def _erase_keys(address: Address) -> None:
    """Leaves the user's own Redis as it was. Keys that cannot be deleted expire within a minute."""
    connection = RedisConnection(address, timeout=1)
    with contextlib.suppress(Error), contextlib.closing(connection):
        hosts.erase_cluster(connection)


def _stop_on_input(loop: SupervisorLoop) -> None:
    """Stops the loop when the owner writes another byte, or closes the pipe."""
    os.read(sys.stdin.fileno(), 1)
    loop.stop()


if __name__ == "__main__":
    main()
