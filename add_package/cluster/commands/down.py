"""`down`: ends every process on every host."""

import contextlib
import shutil
import time
from dataclasses import dataclass, field, replace
from functools import partial

from add_package import system
from add_package.broker import hosts
from add_package.broker.connection import RedisConnection
from add_package.cluster import state as states
from add_package.cluster.center import control
from add_package.cluster.commands.parallel import in_parallel
from add_package.cluster.remote.ssh_call import visit
from add_package.cluster.ssh.prompts import Prompts
from add_package.cluster.state import Damaged, KnownHost, State
from add_package.errors import Error, RedisUnavailable

_STOP_SECONDS = 6


@dataclass
class Outcome:
    stopped: list[str] = field(default_factory=list)
    # By host: why it could not be told.
    failures: dict[str, str] = field(default_factory=dict)


def tear_down(prompts: Prompts) -> Outcome:
    outcome = Outcome()
    with states.locked():
        state = None
        with contextlib.suppress(Damaged):
            state = states.load()
        if state:
            silent = _stop_through_redis(state, outcome)
            members = {n: m for n, m in state.members.items() if n not in outcome.stopped}
            for name in silent - members.keys():
                outcome.failures[name] = "it does not answer."
            in_parallel(partial(_stop_over_ssh, n, m, prompts, outcome) for n, m in members.items())
        if was_running := bool(control.processes()):
            outcome.stopped.append(system.host_name())
        end_center(state)
        states.path().unlink(missing_ok=True)
        # Kept for one more try, and no more: a host may be gone for good.
        if state and was_running and (missed := outcome.failures.keys() & state.members.keys()):
            states.save(replace(state, members={name: state.members[name] for name in missed}))
    return outcome


def _stop_through_redis(state: State, outcome: Outcome) -> set[str]:
    """Returns the names of the hosts that were told, and have not left."""
    with (
        contextlib.suppress(RedisUnavailable),
        contextlib.closing(RedisConnection(state.address, 3)) as link,
    ):
        told = left = {host.id: host.name for host in hosts.read(link) if host.link != "local"}
        hosts.order_stop(link, told)
        deadline = time.monotonic() + _STOP_SECONDS
        while left and time.monotonic() < deadline:
            time.sleep(0.1)
            left = {host.id: host.name for host in hosts.read(link) if host.id in told}
        outcome.stopped += [name for host, name in told.items() if hosts.has_obeyed(link, host)]
        return set(told.values()) - set(outcome.stopped)
    return set()


def _stop_over_ssh(name: str, member: KnownHost, prompts: Prompts, outcome: Outcome) -> None:
    try:
        visit(name, member, prompts, "stop")
        outcome.stopped.append(name)
    except Error as error:
        outcome.failures[name] = str(error).splitlines()[0]


def end_center(state: State | None = None) -> None:
    """Also what a center that was killed has left."""
    if state and state.is_running:
        # Windows has no signal that asks politely.
        with contextlib.suppress(Error), contextlib.closing(control.Control(state, 3)) as center:
            center.call("stop")
            deadline = time.monotonic() + _STOP_SECONDS
            while state.is_running and time.monotonic() < deadline:
                time.sleep(0.02)
    for process in control.processes():
        system.end_process(process)
    shutil.rmtree(control.folder(), ignore_errors=True)
    control.pid_file().unlink(missing_ok=True)
