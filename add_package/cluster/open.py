"""The ways to get a `Cluster`."""

import contextlib
import json
import os
import subprocess
import threading
import time
from functools import partial
from pathlib import Path
from typing import Any

from add_package import errors, system
from add_package.broker.address import Address
from add_package.broker.link import Link
from add_package.broker.outage import configured_wait
from add_package.broker.server import find_program
from add_package.cluster import messages, state
from add_package.cluster.client import Cluster
from add_package.errors import BadOption, BadType, Error, NotRunning, RedisUnavailable
from add_package.worker.assignment import check_devices
from add_package.worker.context import refuse_in_task

# Enough for the center to restart a Redis that has just died.
_RESTART_SECONDS = 2

_default: Cluster | None = None
_default_lock = threading.Lock()


def local(
    workers: int | None = None, *, device: Any = None, redis_url: str | None = None
) -> Cluster:
    """Starts workers on this computer, and returns when they are ready.

    By default there is one per GPU, or else several that share the CPU's cores. `device` is
    "cpu", "cuda", "cuda:N" or "mps". Without `redis_url`, a private Redis is started too.
    The processes end with the cluster's shutdown, or with this program.
    """
    if workers is not None and (isinstance(workers, bool) or not hasattr(workers, "__index__")):
        raise BadType(f"workers is {workers!r}. Give a number, or None for one per GPU or core.")
    if workers is not None and workers < 1:
        raise BadOption(f"workers is {workers}. A cluster needs at least 1.")
    devices = [] if device is None else [str(device)]
    check_devices(devices)
    configured_wait()
    refuse_in_task()
    url = None
    if redis_url is None:
        find_program()
    else:
        address = Address.of_server(redis_url)
        with contextlib.closing(Link(address, timeout=4)) as link:
            link.run("workers")
        url = address.url()

    pipe = subprocess.PIPE
    keeper = system.start_module("add_package.cluster.keeper", stdin=pipe, stdout=pipe, bufsize=0)
    settings = {
        "owner": os.getpid(),
        "url": url,
        "workers": workers and int(workers),
        "devices": devices,
    }
    try:
        answer = _ask(keeper, settings)
        spool = answer["spool"] and Path(answer["spool"])
        return Cluster(Address.of_cluster(answer["url"]), partial(_stop, keeper), spool)
    except BaseException:
        _stop(keeper)
        raise


def _ask(keeper: subprocess.Popen[bytes], settings: dict[str, Any]) -> dict[str, Any]:
    assert keeper.stdin and keeper.stdout
    with contextlib.suppress(OSError):
        keeper.stdin.write(json.dumps(settings).encode() + b"\n")
    if (answer := messages.receive(keeper.stdout)) is None:
        ending = system.describe_exit(keeper.wait())
        raise Error(f"The process that starts local workers {ending}. Its messages are above.")
    if "error" in answer:
        raise getattr(errors, answer["kind"], Error)(answer["error"])
    return answer


def _stop(keeper: subprocess.Popen[bytes]) -> None:
    with contextlib.suppress(OSError, subprocess.TimeoutExpired):
        keeper.communicate(b"\n", timeout=15)
    system.kill_tree(keeper)


def connect(url: str | None = None) -> Cluster:
    """The running cluster: at `url`, else at ADD_PACKAGE_URL, else the one that init_compute.py
    started on this computer. Its shutdown leaves the workers running."""
    refuse_in_task()
    address, deadline = state.find_address(url), time.monotonic() + _RESTART_SECONDS
    while True:
        try:
            return Cluster(address)
        except RedisUnavailable:
            if time.monotonic() > deadline:
                raise
            time.sleep(0.1)


def running_or_local() -> Cluster:
    try:
        return connect()
    except NotRunning:
        return local()


def default_cluster() -> Cluster:
    """For calls that name none. Opened once, and shut down when the program ends."""
    global _default
    with _default_lock:
        _default = _default or running_or_local()
        return _default
