"""`up`: starts the center if it is not running, and every host that is missing, in parallel.

Nothing that it starts is kept until all hosts have either come up or failed.
"""

import contextlib
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field, replace
from functools import partial
from typing import Any

from add_package import system
from add_package.broker import hosts, inspection, roster
from add_package.broker.address import Address
from add_package.broker.link import Link
from add_package.cluster import state as states
from add_package.cluster import teardown
from add_package.cluster.center import control
from add_package.cluster.host_list import HostSpec
from add_package.cluster.launch import (
    Audience,
    Campaign,
    Launch,
    SameHost,
    is_center,
    wait_until_ready,
)
from add_package.cluster.parallel import in_parallel
from add_package.cluster.state import Damaged, Member, State
from add_package.errors import BadOption, Error
from add_package.worker.agent import configured_linger


@dataclass(frozen=True)
class Wishes:
    hosts: list[HostSpec]
    center_works: bool = True
    # For the center, and for hosts that do not say.
    workers: int | None = None
    # These three also replace what is remembered of a host that is started again.
    link: str | None = None
    key: str | None = None
    python: str | None = None
    # Whether, with no hosts named, those that the cluster has lost are started again.
    revive: bool = True
    install: bool = False
    known_hosts: str | None = None
    accept_new_keys: bool = False
    redis_url: str | None = None
    port: int | None = None


@dataclass
class Outcome:
    state: State
    # By host.
    failures: dict[str, str] = field(default_factory=dict)
    notes: list[str] = field(default_factory=list)


class Startup:
    """Use as a context manager. What was started ends with it, unless `keep` is called."""

    def __init__(self, wishes: Wishes, audience: Audience) -> None:
        self._wishes, self._audience = wishes, audience
        self._launches: dict[str, Launch] = {}
        self.joined: dict[str, Member] = {}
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
        users_redis = Address.of_server(wishes.redis_url) if wishes.redis_url else None
        state, members = _earlier_state(notes)
        if state and users_redis and state.users_redis != str(users_redis):
            raise BadOption("A cluster is running on another Redis. Run `add-package down` first.")
        if users_redis:
            notes += inspection.concerns(users_redis)
        is_new = state is None
        if state is None:
            public = wishes.link != "tunnel" and not all(map(is_center, wishes.hosts))
            state, detached = control.found_center(wishes.redis_url, wishes.port, public)
            state.members = members
            state.users_redis = str(users_redis) if users_redis else None
            self._cleanup.callback(self._end_unkept_center, state)
            notes += _notes_on_new_center(state, wishes, detached)
        connection = self._cleanup.enter_context(contextlib.closing(control.Control(state)))
        if is_new:
            connection.call("found")
        self.outcome = Outcome(state, notes=notes)
        self._campaign = Campaign(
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
        with contextlib.closing(Link(state.address, timeout=8)) as link:
            live = {host.name for host in hosts.read(link)}
            working = {worker.host for worker in roster.read(link)}
        members = state.members
        self._campaign.taken.update(
            {m.address: name for name, m in members.items() if name in working}
        )

        work: dict[str, Callable[[], None]] = {}
        # With a user name and --no-center-worker, the center is wanted as an SSH host.
        own = [s for s in wishes.hosts if is_center(s) and (wishes.center_works or not s.user)]
        if wishes.center_works:
            center = next(iter(own), HostSpec(system.host_name())).with_defaults(
                workers=wishes.workers
            )
            work[system.host_name()] = partial(self._start_center, center)
        names = {member.spec.identity: name for name, member in members.items()}
        for spec in (
            [s for s in wishes.hosts if s not in own] if wishes.hosts else self._remembered()
        ):
            name = names.get(spec.identity) or _new_name(spec, {*live, *members, *work})
            if name in live and name in working:
                self._audience.progress(name, "already running")
                continue
            campaign = self._campaign
            if member := members.get(name):
                known_hosts = wishes.known_hosts or member.known_hosts
                campaign = replace(
                    campaign, known_hosts=known_hosts, link=wishes.link or member.link
                )
            self._launches[name] = Launch(
                campaign, name, spec.with_defaults(workers=wishes.workers)
            )
            work[name] = partial(self._start_host, self._launches[name])
        in_parallel([partial(self._attempt, name, start) for name, start in work.items()])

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
            teardown.end_center(state)

    def _close_launches(self) -> None:
        self._campaign.cancelled.set()
        in_parallel([launch.close for launch in self._launches.values()])


def _earlier_state(notes: list[str]) -> tuple[State | None, dict[str, Member]]:
    """The running cluster; or else the hosts of one that was killed, where workers may linger."""
    try:
        state = states.load()
    except Damaged:
        if control.processes():
            raise
        notes.append(f"The state in {states.path()} was damaged. This is a new cluster.")
        return None, {}
    if state and state.is_running:
        return state, {}
    if state:
        notes.append("The last cluster left stale state. This is a new one, with the same hosts.")
    teardown.end_center()
    return None, state.members if state else {}


def _notes_on_new_center(state: State, wishes: Wishes, detached: bool) -> Iterator[str]:
    if not detached:
        yield "Windows will end the cluster when this window or session closes. Leave it open."
    if wishes.redis_url:
        return
    if (
        inspection.answers_on_loopback(inspection.USUAL_PORT)
        and wishes.port != inspection.USUAL_PORT
    ):
        yield (
            f"A Redis server answers on port {inspection.USUAL_PORT}, and is unused: the cluster "
            f"has its own. To use it: --redis-url redis://localhost:{inspection.USUAL_PORT}"
        )
    if (
        wishes.link in (None, "auto")
        and not state.address.tls
        and not all(map(is_center, wishes.hosts))
    ):
        yield (
            "This Redis has no TLS, so hosts use the slower SSH tunnel. For a direct link, install "
            f"one that has ({system.redis_install_line()}), or use --link direct."
        )


def _new_name(spec: HostSpec, taken: set[str]) -> str:
    name = spec.host.lower()
    return name if name not in taken else f"{name}:{spec.port or 22}"
