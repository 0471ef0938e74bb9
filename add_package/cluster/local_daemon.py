"""The process behind `ap.local()`: it runs Redis and the workers for as long as its owner lives.

The owner writes one line of settings to standard input, and reads one line of answer.
"""

import contextlib
import json
import logging
import os
import sys
import threading
from pathlib import Path
from typing import Any

import psutil

from add_package import system
from add_package.broker.address import Address
from add_package.broker.server import new_address
from add_package.cluster import json_lines
from add_package.cluster.center.redis_restart import RevivingServer
from add_package.errors import Error, RedisUnavailable
from add_package.worker.supervisor import Supervisor


def main() -> None:
    logging.basicConfig(format="add_package: %(message)s")
    settings = json.loads(sys.stdin.readline())
    stop = threading.Event()
    system.on_termination(stop.set)
    threading.Thread(target=_wait_for_goodbye, args=[stop], daemon=True).start()
    try:
        with contextlib.ExitStack() as cleanup:
            _keep(settings, stop, cleanup)
    except Error as error:
        json_lines.send(sys.stdout.buffer, error=str(error), kind=type(error).__name__)


def _keep(settings: dict[str, Any], stop: threading.Event, cleanup: contextlib.ExitStack) -> None:
    # A forked child of the owner would hold standard input open, so the owner is watched as well.
    owner = psutil.Process(settings["owner"])
    server = spool = None
    if settings["url"]:
        address = Address.of_cluster(settings["url"])
    else:
        folder = system.temporary_folder()
        spool = cleanup.enter_context(folder)  # A private server has only local workers.
        address, server = _start_redis(Path(spool))
        cleanup.callback(server.stop)
    host = system.host_name()
    supervisor = Supervisor(
        address,
        host,
        settings["workers"],
        settings["devices"],
        is_at_center=address.is_loopback,
        shares_host_cache=server is not None,
    )
    cleanup.callback(supervisor.stop)

    answered = False
    while not stop.is_set() and system.is_running(owner):
        if server:
            server.tick()
        supervisor.tick()
        if not answered and supervisor.failure:
            raise Error(supervisor.failure)
        if not answered and supervisor.is_ready:
            json_lines.send(sys.stdout.buffer, url=address.url(), spool=spool)
            answered = True
        stop.wait(supervisor.pause)


def _start_redis(folder: Path, attempts: int = 3) -> tuple[Address, RevivingServer]:
    """Another program may take the free port first."""
    address = new_address()
    server = RevivingServer(address, folder)
    try:
        server.start()
    except OSError as error:
        raise Error(system.describe_temporary_disk(error)) from error
    except RedisUnavailable:
        if attempts == 1:
            raise
        return _start_redis(folder, attempts - 1)
    return address, server


def _wait_for_goodbye(stop: threading.Event) -> None:
    os.read(sys.stdin.fileno(), 1)
    stop.set()


if __name__ == "__main__":
    main()
