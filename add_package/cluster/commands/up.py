"""`up`: starts the center if it is not running, and every host that is missing, in parallel.

Nothing that it starts is kept until all hosts have either come up or failed.
"""

import contextlib
from dataclasses import replace
from functools import partial
from itertools import chain, count
from typing import Any, Self

from add_package import system
from add_package.broker import hosts, roster
from add_package.broker.connection import RedisConnection
from add_package.cluster import state as states
from add_package.cluster.center import control
from add_package.cluster.commands import center_start, host_launch, up_options
from add_package.cluster.commands.host_launch import HostLaunch, LaunchContext
from add_package.cluster.commands.parallel import for_each_host
from add_package.cluster.host_list import HostSpec
from add_package.cluster.ssh.prompts import ProgressListener
from add_package.cluster.state import ClusterState, KnownHost
from add_package.errors import Error
from add_package.worker.agent import configured_linger


class ClusterLaunch:
    """One run of `up`. Entering it starts everything; leaving it ends that again, unless kept."""

    state: ClusterState

    def __init__(self, options: up_options.UpOptions, listener: ProgressListener) -> None:
        self._options, self._listener = options, listener
        self._launches: dict[str, HostLaunch] = {}
        self._cleanup, self._end_new_center = contextlib.ExitStack(), contextlib.ExitStack()
        # The SSH hosts that this run has started, and the error of each host that has failed.
        self.joined: dict[str, KnownHost] = {}
        self.failures: dict[str, str] = {}
        self.notes: list[str] = []

    def __enter__(self) -> Self:
        options, linger = self._options, configured_linger()
        with self._cleanup as cleanup:
            cleanup.enter_context(states.locked())
            undo = cleanup.enter_context(self._end_new_center)
            self.state, is_new = center_start.find_or_start(options, self.notes, undo)
            center = cleanup.enter_context(contextlib.closing(control.ControlClient(self.state)))
            if is_new:
                center.call("adopt")
            address = self.state.address
            self._context = LaunchContext(address, center, self._listener, options, linger)
            cleanup.callback(self._close_launches)
            self.failures = for_each_host(self._start, self._find_missing_hosts(is_new))
            self._cleanup = cleanup.pop_all()
        return self

    def __exit__(self, *exception: object) -> None:
        self._cleanup.close()

    def keep(self) -> None:
        """Saves cluster.json, and lets all that has started outlive this command."""
        self.state.members.update(self.joined)
        states.save(self.state)
        self.failures |= for_each_host(lambda name: self._launches[name].keep(), self.joined)
        self._context.control.call("keep")
        self._end_new_center.pop_all()

    def _find_missing_hosts(self, is_new: bool) -> list[str]:
        """Returns the names of the hosts to start, and notes the options that come too late."""
        options, members, here = self._options, self.state.members, system.host_name()
        with contextlib.closing(RedisConnection(self.state.address, timeout=8)) as redis:
            live, workers = {host.name for host in hosts.read(redis)}, roster.read(redis)
        running = {w.host: [peer for peer in workers if peer.host == w.host] for w in workers}
        if not is_new:
            self.notes += up_options.unused_by_running_center(options, self.state, here in running)
        self._context.taken |= {m.address: name for name, m in members.items() if name in running}

        # With a user name and --no-center-worker, the center is wanted as an SSH host.
        own = filter(host_launch.is_center, options.hosts)
        own_specs = [spec for spec in own if options.center_computes or not spec.user]
        ssh_specs = [spec for spec in options.hosts or self._remembered() if spec not in own_specs]
        missing = []
        if options.center_computes:
            spec = own_specs[0] if own_specs else HostSpec(here)
            self._center_spec = spec.with_defaults(workers=options.workers, python=options.python)
            missing.append(here)
            self.notes += up_options.unused_by_center(options, self._center_spec, bool(ssh_specs))
            if here in running:
                self.notes += up_options.unused_by_running_host(
                    here, self._center_spec, running[here], None, None
                )
        names = {member.spec.identity: name for name, member in members.items()}
        for spec in (spec.with_defaults(workers=options.workers) for spec in ssh_specs):
            name = names.get(spec.identity) or _new_name(spec, {*live, *members, *missing})
            if name in live and name in running:
                self._listener.progress(name, "already running")
                self.notes += up_options.unused_by_running_host(
                    name, spec, running[name], members.get(name), options.link
                )
            else:
                self._launches[name] = HostLaunch(self._context, name, spec, members.get(name))
                missing.append(name)
        return list(dict.fromkeys(missing))

    def _remembered(self) -> list[HostSpec]:
        """Returns the hosts that the cluster has had, with the settings that are given anew."""
        options = self._options
        newer = {"key": options.key, "python": options.python, "workers": options.workers}
        changes: dict[str, Any] = {name: value for name, value in newer.items() if value}
        members = self.state.members.values() if options.restart_lost else ()
        return [replace(member.spec, **changes) for member in members]

    def _start(self, name: str) -> None:
        """Starts the workers of an SSH host or of the center, and undoes that if it fails."""
        launch, control = self._launches.get(name), self._context.control
        try:
            if not launch:
                self._start_center_workers(name)
            elif member := launch.run():
                self.joined[name] = member
                self.notes += [f"{name}: {note}" for note in launch.notes]
        except Exception:
            self._listener.progress(name, "failed")
            if launch:
                launch.close()
                control.call("release", name=name)
            raise

    def _start_center_workers(self, name: str) -> None:
        spec, control = self._center_spec, self._context.control
        self._listener.progress(name, "starting workers")
        control.call("work", workers=spec.workers, devices=spec.device_list)
        try:
            check = partial(control.call, "ping")
            host_launch.wait_until_ready(self._context, lambda host: host.link == "local", check)
        except Error:
            control.call("rest")
            raise
        self._listener.progress(name, "ready")

    def _close_launches(self) -> None:
        self._context.cancelled.set()
        for_each_host(lambda name: self._launches[name].close(), self._launches)


def _new_name(spec: HostSpec, taken: set[str]) -> str:
    """Returns the first free one of `host`, `host:port`, `host:port.2` and so on."""
    short, full = spec.host.lower(), f"{spec.host.lower()}:{spec.port or 22}"
    names = chain([short, full], (f"{full}.{number}" for number in count(2)))
    return next(name for name in names if name not in taken)
