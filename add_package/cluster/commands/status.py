"""`status`: lists the hosts and workers that are there, and the hosts that should be."""

import contextlib
import os
from dataclasses import asdict, replace
from typing import Any

from add_package import system
from add_package.broker import hosts, roster
from add_package.broker.address import Address
from add_package.broker.availability import version_mismatch
from add_package.broker.connection import RedisConnection
from add_package.broker.keys import PROTOCOL
from add_package.cluster import state as states
from add_package.cluster.center.control import ControlClient
from add_package.cluster.state import KnownHost
from add_package.errors import Error

_WORKER_FIELDS = "name", "host", "pid", "device", "jobs_done"
_HIDDEN_FIELDS = "id", "errors", "error_ages", "cleared", "follows_center", "gpus"
_WHY_GUEST_IS_LOST = (
    "it is asleep, off or cut off, or its window was closed. If it does not come back, run "
    "`add-package join` there again. `add-package invite` shows the code."
)


def current_cluster() -> tuple[Address, dict[str, KnownHost]]:
    """Returns the address that `connect` would find, and its SSH hosts if this is its center."""
    if os.environ.get("ADD_PACKAGE_URL"):
        return states.find_address(), {}
    state = states.running()
    return state.address, state.members


def status_report(address: Address, members: dict[str, KnownHost]) -> dict[str, Any]:
    """Returns the cluster's workers, hosts and lost hosts, as `status --json` prints them."""
    with contextlib.closing(RedisConnection(address, timeout=4)) as redis:
        live = hosts.read(redis)
        workers = [worker for worker in roster.read(redis) if worker.ready]
    for index, host in enumerate(live):
        if host.protocol != PROTOCOL:
            live[index] = replace(host, failure=version_mismatch("It", host.protocol))
    links = {host.name: host.link for host in live}
    lost = dict.fromkeys(_missed_hosts(address), _WHY_GUEST_IS_LOST)
    lost |= {name: why_lost(member) for name, member in members.items()}
    return {
        "version": 1,
        "redis": str(address),
        "workers": [
            {k: getattr(w, k) for k in _WORKER_FIELDS} | {"link": links.get(w.host, "local")}
            for w in workers
        ],
        "hosts": [{k: v for k, v in asdict(h).items() if k not in _HIDDEN_FIELDS} for h in live],
        "lost": {name: why for name, why in lost.items() if name not in links},
    }


def _missed_hosts(address: Address) -> list[str]:
    """Returns the hosts that joined by themselves and have fallen silent. Only the center knows."""
    # The supervisor of an earlier release does not answer.
    with contextlib.suppress(Error):
        if (state := states.running()).address.cluster == address.cluster:
            with contextlib.closing(ControlClient(state, timeout=4)) as center:
                return [n for n in center.call("missed")["names"] if n not in state.members]
    return []


def why_lost(member: KnownHost) -> str:
    """Returns the likely reason why a host is missing, and what to do about it."""
    if member.center_address and member.center_address not in system.own_addresses():
        return (
            f"it knows the center as {member.center_address}, which is no longer its address. "
            "Run `add-package up` again. (A host with a direct link finds the new one by itself, "
            "unless it is asleep, lacks zeroconf, or gets no multicast.)"
        )
    return "it is asleep, off or cut off. If it does not come back, run `add-package up` again."
