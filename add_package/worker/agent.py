"""Makes a host a member of a cluster: it reports the host's state and log, and obeys `down`.

Run as a program, this is the supervisor that `up` leaves on a host. It reads its settings from
standard input.
"""

import contextlib
import json
import logging
import platform
import sys
import time
from collections import deque
from collections.abc import Sequence
from dataclasses import replace

from add_package import __version__, system
from add_package.broker import hosts
from add_package.broker.address import Address
from add_package.broker.availability import version_mismatch
from add_package.broker.connection import RedisConnection
from add_package.broker.master_status import excerpt
from add_package.broker.outage import seconds_from_environment
from add_package.errors import RedisUnavailable
from add_package.worker.cache_keeper import CacheKeeper
from add_package.worker.center_tracker import CenterTracker, can_follow
from add_package.worker.gpu_advice import count_nvidia_gpus, gpu_warnings
from add_package.worker.host_load import HostLoad
from add_package.worker.supervisor import HEARTBEAT_SECONDS, Supervisor
from add_package.worker.supervisor_loop import SupervisorLoop

log = logging.getLogger("add_package.worker.agent")

# A failing heartbeat takes a few seconds (see the connection's timeout). A gap between two ticks
# that is longer than this means that the host slept.
_LONGEST_TICK_SECONDS = 20


def configured_linger() -> float:
    """Returns the seconds for which a host waits for a cluster that is gone."""
    # Ten minutes outlast a center's restart or nap, yet forgotten workers do not run for days.
    return seconds_from_environment("ADD_PACKAGE_LINGER", 600.0)


class _LogBuffer(logging.Handler):
    """The log lines that Redis does not have yet, and the latest warnings."""

    def __init__(self) -> None:
        super().__init__()
        self.lines: deque[str] = deque(maxlen=500)
        # The latest warnings, each with its time.
        self.errors: deque[tuple[str, float]] = deque(maxlen=3)

    def emit(self, record: logging.LogRecord) -> None:
        text = self.format(record)
        self.lines.extend(text.splitlines())
        if record.levelno >= logging.WARNING:
            self.errors.append((excerpt(text), record.created))


class Agent:
    """A host's entry in the cluster, and the `Supervisor` of its workers if it has any.

    A `SupervisorLoop` drives its `tick`. It takes over the logging of the whole process.
    """

    def __init__(self, address: Address, name: str, host_id: str, link: str) -> None:
        self._address, self._connection = address, RedisConnection(address, timeout=8)
        self.host = hosts.Host(
            name,
            host_id,
            link,
            ready=True,
            system=platform.system(),
            python=platform.python_version(),
            add_package=__version__,
            follows_center=link == "direct" and can_follow(address),
        )
        self.supervisor: Supervisor | None = None
        self._tracker: CenterTracker | None = None
        self._nvidia_gpus = 0
        self._log_buffer, self._caches = _LogBuffer(), CacheKeeper()
        self._load, self._is_watched = HostLoad(), False
        handlers = [logging.StreamHandler(), self._log_buffer]
        logging.basicConfig(
            format="%(asctime)s %(message)s", datefmt="%H:%M:%S", handlers=handlers, force=True
        )
        logging.getLogger("add_package").setLevel(logging.INFO)
        self._announced: hosts.Host | None = None
        self._last_tick = self._next_heartbeat = time.monotonic()
        self._is_connected = True
        self.must_stop = False
        # Time that this host slept does not count.
        self.seconds_without_center = 0.0
        system.stay_awake()

    def claim_name(self) -> None:
        """Joins under this host's name, or under a numbered one if another host has that."""
        wanted = self.host.name
        self._connection.check_commands()
        name = hosts.join(self._connection, replace(self.host, ready=False))
        self.host = replace(self.host, name=name)
        if self.host.name != wanted:
            log.info("The name %s is taken, so this host is %s.", wanted, self.host.name)
        for other in hosts.read(self._connection):
            if other.link == "local" and other.protocol != self.host.protocol:
                log.warning("%s", version_mismatch(f"The center, {other.name},", other.protocol))

    def start_workers(self, count: int | None, devices: Sequence[str]) -> None:
        """Starts `count` workers on `devices`. Without either, the hardware decides."""
        is_center = self.host.link == "local"
        self.supervisor = Supervisor(
            self._address,
            self.host.name,
            count,
            devices,
            is_at_center=is_center,
            shares_host_cache=is_center,
            follows_center=self.host.follows_center,
        )
        if self.host.follows_center:
            self._connection.close()
            self._connection = RedisConnection(self.supervisor.address, timeout=8)
            self._tracker = CenterTracker(self.supervisor.address)
        self.host = replace(self.host, ready=False)
        self.supervisor.tick()
        self._nvidia_gpus = count_nvidia_gpus()

    def stop_workers(self) -> None:
        """Ends the workers, while the host stays in the cluster."""
        if self.supervisor:
            self.supervisor.stop()
        self.supervisor, self.host = None, replace(self.host, ready=True, failure=None, warnings=())

    def tick(self) -> bool:
        """Looks after the workers, and sends a heartbeat if due. Returns whether they are ready."""
        now = time.monotonic()
        self.seconds_without_center += min(now - self._last_tick, _LONGEST_TICK_SECONDS)
        self._last_tick = now
        if self.supervisor:
            self.supervisor.tick()
            self._describe_workers(self.supervisor)
        if now >= self._next_heartbeat or self.host != self._announced:
            self._heartbeat()
        return self.host.ready

    def close(self) -> None:
        """Ends the workers, and leaves the cluster."""
        if self._tracker:
            self._tracker.close()
        if self.supervisor:
            self.supervisor.stop()
        with contextlib.suppress(RedisUnavailable):
            hosts.heartbeat(self._connection, self.host, [*self._log_buffer.lines], leaving=True)

    def _describe_workers(self, supervisor: Supervisor) -> None:
        """Copies the workers' readiness, failure and GPU warnings into the host's entry."""
        if supervisor.is_ready and not self.host.ready:
            devices = [worker.device for worker in supervisor.workers]
            facts = supervisor.facts | {"rejected": supervisor.rejected_gpus}
            warnings = gpu_warnings(self._nvidia_gpus, facts, devices)
            self.host = replace(self.host, torch=supervisor.facts["torch"], warnings=warnings)
            log.info("%s is ready, with workers on %s.", self.host.name, ", ".join(devices))
            for warning in warnings:
                log.warning("%s", warning)
        failure = None if supervisor.is_ready else supervisor.failure
        self.host = replace(self.host, ready=supervisor.is_ready, failure=failure)

    def _heartbeat(self) -> None:
        lines, errors = list(self._log_buffer.lines), list(self._log_buffer.errors)
        folder = self.supervisor.cache_folder if self.supervisor else system.worker_home()
        cache_bytes, cleared = self._caches.state(folder)
        host = replace(
            self._load.added_to(self.host, is_watched=self._is_watched),
            cache_bytes=cache_bytes,
            cleared=cleared,
            errors=[text for text, _ in errors],
            error_ages=[time.time() - created for _, created in errors],
        )
        self._announced, self._next_heartbeat = self.host, time.monotonic() + HEARTBEAT_SECONDS
        try:
            reply = hosts.heartbeat(self._connection, host, lines)
        except RedisUnavailable as error:
            if self._is_connected:
                log.warning("%s Trying again.", error)
            self._is_connected = False
            return
        for _ in lines:
            self._log_buffer.lines.popleft()
        if self._tracker:
            self._tracker.note_contact()
        if not self._is_connected:
            log.info("Connected again.")
        self._is_connected, self.must_stop = True, reply.must_stop
        self._is_watched = reply.is_watched
        self._caches.clear(folder, reply.clearing)
        if reply.is_center_alive:
            self.seconds_without_center = 0


def serve(agent: Agent, linger: float, *, give_up_on_failure: bool = False) -> bool:
    """Runs the agent, and returns True once it is told to stop.

    Returns False if the center has been gone for `linger` seconds, or, with `give_up_on_failure`,
    if the workers fail at their first start.
    """
    with contextlib.closing(agent):
        for _ in SupervisorLoop().ticks(agent.tick):
            if agent.must_stop:
                break
            if agent.seconds_without_center > linger:
                log.warning("The cluster has been gone for %g seconds. Stopping.", linger)
                return False
            if give_up_on_failure and agent.host.failure and not agent.host.torch:
                return False
        log.info("Stopping.")
    return True


def main() -> None:
    settings = json.loads(sys.stdin.readline())
    address = Address.of_cluster(settings["url"])
    agent = Agent(address, settings["name"], settings["id"], settings["link"])
    agent.start_workers(settings["workers"], settings["devices"])
    serve(agent, settings["linger"])


if __name__ == "__main__":
    main()
