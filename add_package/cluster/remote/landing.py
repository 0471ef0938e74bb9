"""Runs on a host for as long as `up` or `down` talks to it.

An agent that it has started ends with the conversation unless `keep` was called. So a failure,
Ctrl-C or the death of `up` leaves nothing half started.
"""

import contextlib
import json
import os
import subprocess
import sys
from pathlib import Path
from typing import Any

from add_package import system
from add_package.broker.address import Address
from add_package.broker.connection import RedisConnection
from add_package.cluster import json_lines
from add_package.errors import RedisUnavailable


class Landing:
    """`post` names this host's place in its center's cluster. Hosts may share a home folder."""

    def __init__(self) -> None:
        self._folder = Path(os.environ["ADD_PACKAGE_WORKER_HOME"], "run")
        self.unkept: subprocess.Popen[bytes] | None = None

    def reach(self, url: str) -> dict[str, Any]:
        try:
            with contextlib.closing(RedisConnection(Address.of_cluster(url), timeout=2.5)) as link:
                link.call("PING")
        except RedisUnavailable as error:
            return {"problem": str(error.__cause__).rstrip(".")}
        return {"problem": None}

    def start(self, post: str, settings: dict[str, Any]) -> dict[str, Any]:
        self.stop(post)
        self._folder.mkdir(mode=0o700, parents=True, exist_ok=True)
        log = self._folder / f"{post}.log"
        self.unkept, detached = system.start_daemon("add_package.worker.agent", settings, log)
        identity = json.dumps(system.identify(self.unkept.pid))
        system.write_private(self._folder / f"{post}.pid", identity.encode())
        return {"detached": detached}

    def stop(self, post: str) -> dict[str, Any]:
        """Ends an earlier agent, which may be waiting for a center that has moved or died."""
        file = self._folder / f"{post}.pid"
        with contextlib.suppress(OSError, ValueError):
            if agent := system.find_process(json.loads(file.read_bytes())):
                system.end_process(agent, patience=2)
            file.unlink()
        return {}

    def look(self, post: str) -> dict[str, Any]:
        lines = []
        with contextlib.suppress(OSError):
            lines = (self._folder / f"{post}.log").read_text(errors="replace").splitlines()
        return {
            "alive": self.unkept is not None and self.unkept.poll() is None,
            "log": lines[-200:],
        }

    def keep(self) -> dict[str, Any]:
        self.unkept = None
        return {}


def main() -> None:
    landing, output = Landing(), sys.stdout.buffer
    calls = {
        call.__name__: call
        for call in (landing.reach, landing.start, landing.stop, landing.look, landing.keep)
    }
    system.on_termination(sys.exit)
    try:
        json_lines.send(output, python=sys.executable)
        while request := json_lines.receive(sys.stdin.buffer):
            try:
                reply = calls[request.pop("call")](**request)  # type: ignore[operator]
            except OSError as error:
                reply = {"error": f"{error}.\nMake room on its disk, or check the permissions."}
            json_lines.send(output, **reply)
    finally:
        if landing.unkept and (agent := system.find_process(system.identify(landing.unkept.pid))):
            system.end_process(agent, patience=2)


if __name__ == "__main__":
    main()
