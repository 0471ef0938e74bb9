"""`status`: who is there, and who should be."""

import contextlib
import os
from dataclasses import asdict, replace
from typing import Any

from add_package import system
from add_package.broker import hosts, roster
from add_package.broker.address import Address
from add_package.broker.availability import other_version
from add_package.broker.connection import RedisConnection
from add_package.broker.keys import PROTOCOL
from add_package.cluster import state as states
from add_package.cluster.state import KnownHost

_UNLISTED = "id", "errors", "error_ages"


def current() -> tuple[Address, dict[str, KnownHost]]:
    """The cluster that `connect` would find, and its SSH hosts if this is its center."""
    if os.environ.get("ADD_PACKAGE_URL"):
        return states.find_address(), {}
    state = states.running()
    return state.address, state.members


def survey(address: Address, members: dict[str, KnownHost]) -> dict[str, Any]:
    """This is the format of `status --json`."""
    with contextlib.closing(RedisConnection(address, timeout=4)) as link:
        live = hosts.read(link)
        workers = [worker for worker in roster.read(link) if worker.ready]
    for index, host in enumerate(live):
        if host.protocol != PROTOCOL:
            live[index] = replace(host, failure=other_version("It", host.protocol))
    links = {host.name: host.link for host in live}
    return {
        "version": 1,
        "redis": str(address),
        "workers": [
            {
                **{
                    name: getattr(w, name)
                    for name in ("name", "host", "pid", "device", "jobs_done")
                },
                "link": links.get(w.host, "local"),
            }
            for w in workers
        ],
        "hosts": [{k: v for k, v in asdict(h).items() if k not in _UNLISTED} for h in live],
        "lost": {name: why_lost(member) for name, member in members.items() if name not in links},
    }


def why_lost(member: KnownHost) -> str:
    if member.center_address and member.center_address not in system.own_addresses():
        return (
            f"it knows the center as {member.center_address}, which is no longer its address. "
            "Run init_compute.py again."
        )
    return "it is asleep, off or cut off. If it does not come back, run init_compute.py again."
