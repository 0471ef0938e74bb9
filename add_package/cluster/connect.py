"""Provides the ways to get a `Cluster`: `local`, `connect`, and the default one."""

import contextlib
import os
import subprocess
import sys
import threading
import time
from typing import Any

from add_package import system
from add_package.broker.address import Address
from add_package.broker.connection import RedisConnection
from add_package.broker.outage import configured_wait
from add_package.broker.server import find_program
from add_package.cluster import json_lines, state
from add_package.cluster.client import Cluster, open_clusters, stop_daemon
from add_package.errors import BadOption, BadType, Error, NotRunning, RedisUnavailable
from add_package.tasks.context import refuse_in_task
from add_package.worker.device_assignment import check_devices

# `connect` keeps trying for this long, which lets the center restart a Redis that has just died.
_RESTART_SECONDS = 2

# The cluster that was opened for calls that name none, and `_configured()` at that time.
_default: Cluster | None = None
_default_source: str | bytes | None = None
_default_lock = threading.Lock()


def local(
    workers: int | None = None, *, device: Any = None, redis_url: str | None = None
) -> Cluster:
    """Starts workers on this computer, and returns when they are ready.

    By default there is one per GPU, or else several that share the CPU's cores. `device` is
    as torch names it: "cpu", "cuda", "cuda:1", "mps" or "xpu". Without `redis_url`, a private Redis
    is started too. The processes end with the cluster's shutdown, or with this program.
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
        with contextlib.closing(RedisConnection(address, timeout=4)) as connection:
            connection.check_commands()
        url = address.url()

    if "torch" in sys.modules:  # What this program has only cached would keep workers off a GPU.
        from add_package.worker.devices import memory

        memory.empty_caches()
    pipes: dict[str, Any] = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "bufsize": 0}
    daemon = system.start_module("add_package.cluster.local_daemon", **pipes)
    try:
        settings = {"url": url, "workers": workers and int(workers), "devices": devices}
        system.send_settings(
            daemon, settings | {"owner": os.getpid(), "program": system.program_name()}
        )
        assert daemon.stdout
        if (answer := json_lines.receive(daemon.stdout)) is None:
            ending = system.describe_exit(daemon.wait())
            raise Error(f"The process that starts local workers {ending}. Its messages are above.")
        json_lines.raise_if_error(answer)
        return Cluster(Address.of_cluster(answer["url"]), daemon, is_private=redis_url is None)
    except BaseException:
        stop_daemon(daemon)
        raise


def connect(url: str | None = None) -> Cluster:
    """Connects to a running cluster. Its shutdown leaves the workers running.

    That is the one at `url`, else at ADD_PACKAGE_URL, else the one that `add-package up` or
    `invite` started on this computer.
    """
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
    """Connects to the running cluster, or starts a local one if none is running."""
    try:
        return connect()
    except NotRunning:
        return local()


def default_cluster() -> Cluster:
    """Returns the cluster for a call that names none. It is cheap enough for every call.

    That is the first live one of: the cluster of an open `with` block, the newest that the program
    holds, the one at ADD_PACKAGE_URL, the one that `up` started here, and a local one.
    """
    global _default, _default_source
    for cluster in open_clusters():
        if not (cluster._has_ended() or _was_replaced(cluster)):
            return cluster
    with _default_lock:
        source = _configured()
        if _default and _default._pid == os.getpid() and not _default._is_shut_down:
            if _default._has_ended():
                # In the background, since a Redis that is gone may keep it waiting.
                threading.Thread(target=_default.shutdown, daemon=True).start()
            elif source == _default_source:
                return _default
        # One that still works may be in use, and so ends only with the last reference to it.
        _default = None
        _default, _default_source = running_or_local(), source
        _default._is_implicit = True
        return _default


def _configured() -> str | bytes | None:
    """Identifies the cluster that `connect()` would find."""
    return os.environ.get("ADD_PACKAGE_URL") or state.running_key()


def _was_replaced(cluster: Cluster) -> bool:
    """Says whether a cluster does not answer, while `connect()` would find another.

    Of a cluster on another computer, that is the only sign that it has ended.
    """
    if cluster._daemon or cluster._queue.is_connected or not _configured():
        return False
    return state.find_address().key != cluster._address.key
