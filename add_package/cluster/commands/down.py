"""`down`: ends every process on every host."""

import contextlib
import time
from dataclasses import replace

from add_package import system
from add_package.broker import hosts
from add_package.broker.connection import RedisConnection
from add_package.cluster import state as states
from add_package.cluster.center import control
from add_package.cluster.commands.parallel import for_each_host
from add_package.cluster.remote.session import call_host
from add_package.cluster.ssh.prompts import Prompts
from add_package.cluster.state import ClusterState, DamagedState
from add_package.errors import RedisUnavailable


def stop_cluster(prompts: Prompts) -> tuple[list[str], dict[str, str]]:
    """Returns the names of the hosts that have stopped, and for each other one, why it has not.

    Hosts are told through Redis, and over SSH if they do not obey that.
    """
    with states.locked():
        state = None
        with contextlib.suppress(DamagedState):
            state = states.load()
        stopped, silent = _stop_through_redis(state) if state else ([], set())
        left = {n: m for n, m in state.members.items() if n not in stopped} if state else {}
        errors = for_each_host(lambda name: call_host(name, left[name], prompts, "stop"), left)
        stopped += left.keys() - errors.keys()
        failures = dict.fromkeys(silent - left.keys(), "it does not answer.")
        failures |= {name: error.splitlines()[0] for name, error in errors.items()}
        if was_running := bool(control.processes()):
            stopped.append(system.host_name())
        control.end_center(state)
        states.path().unlink(missing_ok=True)
        # These hosts are kept for one more try, and no more: they may be gone for good.
        if state and was_running and errors:
            states.save(replace(state, members={name: left[name] for name in errors}))
    return sorted(stopped), failures


def _stop_through_redis(state: ClusterState) -> tuple[list[str], set[str]]:
    """Tells all hosts to stop. Returns the names of those that have, and of those that have not."""
    redis = RedisConnection(state.address, timeout=3)
    with contextlib.suppress(RedisUnavailable), contextlib.closing(redis):
        told = {host.id: host.name for host in hosts.read(redis) if host.link != "local"}
        hosts.request_stop(redis, told)
        deadline = time.monotonic() + control.STOP_SECONDS
        while any(host.id in told for host in hosts.read(redis)) and time.monotonic() < deadline:
            time.sleep(0.1)
        stopped = [name for host, name in told.items() if hosts.has_stopped(redis, host)]
        return stopped, set(told.values()) - set(stopped)
    return [], set()
