"""Runs on a host during an SSH session, and starts or stops the host's agent for the center.

An agent that it has started ends with the session unless `keep` was called. So a failure, Ctrl-C or
the death of `up` leaves nothing half started.
"""

import contextlib
import json
import os
import sys
from pathlib import Path
from typing import Any

from add_package import system
from add_package.broker.address import Address
from add_package.broker.connection import RedisConnection
from add_package.cluster import json_lines
from add_package.errors import RedisUnavailable


class HostService:
    """The calls that a `HostSession` may make. `agent` is always an `agent_name`."""

    def __init__(self) -> None:
        self._folder = Path(os.environ["ADD_PACKAGE_WORKER_HOME"], "run")
        # The agent that was started here and not yet kept, as `system.identify` describes it.
        self.unkept_agent: list[Any] | None = None

    def try_redis(self, url: str) -> dict[str, Any]:
        """Returns the problem that keeps this host from reaching Redis at `url`, if any."""
        try:
            with contextlib.closing(RedisConnection(Address.of_cluster(url), timeout=2.5)) as redis:
                redis.call("PING")
        except RedisUnavailable as error:
            return {"problem": str(error.__cause__).rstrip(".")}
        return {"problem": None}

    def start(self, agent: str, settings: dict[str, Any]) -> dict[str, Any]:
        """Starts the agent in place of any earlier one, and says if it can outlive the session."""
        self.stop(agent)
        self._folder.mkdir(mode=0o700, parents=True, exist_ok=True)
        log = self._folder / f"{agent}.log"
        process, detached = system.start_daemon("add_package.worker.agent", settings, log)
        self.unkept_agent = system.identify(process.pid)
        system.write_private(self._folder / f"{agent}.pid", json.dumps(self.unkept_agent).encode())
        return {"detached": detached}

    def stop(self, agent: str) -> None:
        """Ends an earlier agent, which may be waiting for a center that has moved or died."""
        file = self._folder / f"{agent}.pid"
        with contextlib.suppress(OSError, ValueError):
            _end_agent(json.loads(file.read_bytes()))
            file.unlink()

    def inspect(self, agent: str) -> dict[str, Any]:
        """Returns the end of the agent's log, and whether the one started here is alive."""
        lines = []
        with contextlib.suppress(OSError):
            lines = (self._folder / f"{agent}.log").read_text(errors="replace").splitlines()
        return {"alive": bool(system.find_process(self.unkept_agent)), "log": lines[-200:]}

    def keep(self) -> None:
        """Lets the agent outlive this session."""
        self.unkept_agent = None


def _end_agent(identity: object) -> None:
    if process := system.find_process(identity):
        system.end_process(process, grace_seconds=2)


def main() -> None:
    service, output = HostService(), sys.stdout.buffer
    system.on_termination(sys.exit)
    try:
        json_lines.send(output, python=sys.executable)
        while request := json_lines.receive(sys.stdin.buffer):
            try:
                reply = getattr(service, request.pop("call"))(**request) or {}
            except OSError as error:
                reply = {"error": f"{error}.\nMake room on its disk, or check the permissions."}
            json_lines.send(output, **reply)
    finally:
        _end_agent(service.unkept_agent)


if __name__ == "__main__":
    main()
