"""`up`: starts the center if it is not running, and every host that is missing, in parallel.

Nothing that it starts is kept until all hosts have either come up or failed.
"""

import contextlib
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field, replace
from functools import partial
from itertools import chain, count
from typing import Any

from add_package import system
from add_package.broker import hosts, roster
from add_package.broker.connection import RedisConnection
from add_package.cluster import state as states
from add_package.cluster.center import control
from add_package.cluster.center.center_start import find_or_found
from add_package.cluster.commands import down, unused_options
from add_package.cluster.commands.host_launch import (
    Launch,
    LaunchContext,
    ProgressListener,
    SameHost,
    is_center,
    wait_until_ready,
)
from add_package.cluster.commands.parallel import in_parallel
from add_package.cluster.commands.up_options import UpOptions
from add_package.cluster.host_list import HostSpec
from add_package.cluster.state import KnownHost, State
from add_package.errors import Error
from add_package.worker.agent import configured_linger


@dataclass
class Outcome:
    state: State
    # By host.
    failures: dict[str, str] = field(default_factory=dict)
    notes: list[str] = field(default_factory=list)


class Startup:
    """Use as a context manager. What was started ends with it, unless `keep` is called."""

    def __init__(self, wishes: UpOptions, audience: ProgressListener) -> None:
        self._wishes, self._audience = wishes, audience
        self._launches: dict[str, Launch] = {}
        self.joined: dict[str, KnownHost] = {}
        self._cleanup = contextlib.ExitStack()
        self._is_kept = False

    def __enter__(self) -> "Startup":
        with self._cleanup as cleanup:
            cleanup.enter_context(states.locked())
            self._reach_center()
            cleanup.callback(self._close_launches)
            self._start_hosts()
            self._cleanup = cleanup.pop_all()
        return self

    def __exit__(self, *exception: object) -> None:
        self._cleanup.close()

    def keep(self) -> None:
        state = self.outcome.state
        state.members.update(self.joined)
        states.save(state)
        for name in self.joined:
            with self._blaming(name):
                self._launches[name].keep()
        self._campaign.control.call("keep")
        self._is_kept = True

    def _reach_center(self) -> None:
        wishes, notes = self._wishes, list[str]()
        linger = configured_linger()
        state, is_new = find_or_found(
            wishes, notes, lambda new: self._cleanup.callback(self._end_unkept_center, new)
        )
        connection = self._cleanup.enter_context(contextlib.closing(control.Control(state)))
        if is_new:
            connection.call("found")
        self.outcome, self._is_new = Outcome(state, notes=notes), is_new
        self._campaign = LaunchContext(
            state.address,
            connection,
            self._audience,
            wishes.link or "auto",
            wishes.install,
            wishes.known_hosts,
            wishes.accept_new_keys,
            linger,
        )

    def _start_hosts(self) -> None:
        wishes, state = self._wishes, self.outcome.state
        with contextlib.closing(RedisConnection(state.address, timeout=8)) as link:
            live, workers = {host.name for host in hosts.read(link)}, roster.read(link)
        working = {w.host: [peer for peer in workers if peer.host == w.host] for w in workers}
        members, notes, here = state.members, self.outcome.notes, system.host_name()
        if not self._is_new:
            notes += unused_options.of_running_center(wishes, state, here in working)
        self._campaign.taken.update(
            {m.address: name for name, m in members.items() if name in working}
        )

        work: dict[str, Callable[[], None]] = {}
        # With a user name and --no-center-worker, the center is wanted as an SSH host.
        own = [s for s in wishes.hosts if is_center(s) and (wishes.center_works or not s.user)]
        others = [s for s in wishes.hosts if s not in own] if wishes.hosts else self._remembered()
        if wishes.center_works:
            center = next(iter(own), HostSpec(here))
            center = center.with_defaults(workers=wishes.workers, python=wishes.python)
            work[here] = partial(self._start_center, center)
            notes += unused_options.of_center(wishes, center, bool(others))
            if here in working:
                notes += unused_options.of_running_host(here, center, working[here], None, None)
        names = {member.spec.identity: name for name, member in members.items()}
        for spec in others:
            name = names.get(spec.identity) or _new_name(spec, {*live, *members, *work})
            if name in live and name in working:
                self._audience.progress(name, "already running")
                wanted = spec.with_defaults(workers=wishes.workers)
                notes += unused_options.of_running_host(
                    name, wanted, working[name], members.get(name), wishes.link
                )
                continue
            self._launches[name] = self._new_launch(name, spec)
            work[name] = partial(self._start_host, self._launches[name])
        in_parallel([partial(self._attempt, name, start) for name, start in work.items()])

    def _new_launch(self, name: str, spec: HostSpec) -> Launch:
        """A host that the cluster has had keeps the settings that are not given anew."""
        wishes, campaign = self._wishes, self._campaign
        if member := self.outcome.state.members.get(name):
            known_hosts = wishes.known_hosts or member.known_hosts
            campaign = replace(campaign, known_hosts=known_hosts, link=wishes.link or member.link)
        return Launch(campaign, name, spec.with_defaults(workers=wishes.workers))

    def _remembered(self) -> list[HostSpec]:
        wishes = self._wishes
        newer = {"key": wishes.key, "python": wishes.python, "workers": wishes.workers}
        changes: dict[str, Any] = {name: value for name, value in newer.items() if value}
        members = self.outcome.state.members.values() if wishes.revive else ()
        return [replace(member.spec, **changes) for member in members]

    def _attempt(self, name: str, start: Callable[[], None]) -> None:
        with self._blaming(name):
            start()

    @contextlib.contextmanager
    def _blaming(self, name: str) -> Iterator[None]:
        try:
            yield
        except Exception as error:
            known = isinstance(error, Error)
            self.outcome.failures[name] = str(error) if known else f"{error!r}. Please report this."
            self._audience.progress(name, "failed")

    def _start_center(self, spec: HostSpec) -> None:
        campaign = self._campaign
        self._audience.progress(system.host_name(), "starting workers")
        campaign.control.call("work", workers=spec.workers, devices=spec.device_list)
        try:
            wait_until_ready(
                campaign, lambda host: host.link == "local", partial(campaign.control.call, "ping")
            )
        except Error:
            campaign.control.call("rest")
            raise
        self._audience.progress(system.host_name(), "ready")

    def _start_host(self, launch: Launch) -> None:
        try:
            self.joined[launch.name] = launch.run()
        except SameHost as same:
            self._audience.progress(launch.name, f"the same computer as {same}")
        except Exception:
            launch.close()
            self._campaign.control.call("release", name=launch.name)
            raise
        else:
            self.outcome.notes += [f"{launch.name}: {note}" for note in launch.notes]
            self._audience.progress(launch.name, "ready")

    def _end_unkept_center(self, state: State) -> None:
        if not self._is_kept:
            down.end_center(state)

    def _close_launches(self) -> None:
        self._campaign.cancelled.set()
        in_parallel([launch.close for launch in self._launches.values()])


def _new_name(spec: HostSpec, taken: set[str]) -> str:
    short, full = spec.host.lower(), f"{spec.host.lower()}:{spec.port or 22}"
    names = chain([short, full], (f"{full}.{number}" for number in count(2)))
    return next(name for name in names if name not in taken)
