"""One life of a worker process, as its supervisor sees it."""

import contextlib
import io
import json
import logging
import subprocess
import tempfile
import threading
from collections import deque
from typing import Any

import psutil

from add_package import system
from add_package.broker.roster import Worker
from add_package.broker.worker_queue import Claim
from add_package.wire.signing import new_id
from add_package.worker.pulse import PAGE_BYTES, Pulse

log = logging.getLogger(__name__)

# A process hangs when, for this long, it should be doing something and uses no CPU.
_STALL_SECONDS = 15.0
# Or when one tile takes this long, as it would in an endless loop or on a GPU that hangs.
_TILE_SECONDS = 900.0
_START_SECONDS = 600.0


class Child:
    def __init__(self, host: str, name: str, settings: dict[str, Any]) -> None:
        self._host, self.name, self.id = host, name, new_id()
        with tempfile.TemporaryFile() as page:
            page.truncate(PAGE_BYTES)
            self._pulse = Pulse(page.fileno())
            self._process = system.start_module(
                "add_package.worker.process",
                env=system.compute_environment(),
                stdin=subprocess.PIPE,
                stdout=page,
                stderr=subprocess.PIPE,
                bufsize=0,
            )
        self._last_words: deque[str] = deque(maxlen=2)
        self._relay = threading.Thread(target=self._relay_output, daemon=True)
        self._relay.start()
        assert self._process.stdin
        self._stdin = self._process.stdin
        with contextlib.suppress(OSError):  # If it is dead already, `examine` will say so.
            self._stdin.write(
                json.dumps({**settings, "name": name, "id": self.id}).encode() + b"\n"
            )
        self.facts: dict[str, Any] = {}
        self._job: Claim | None = None
        self._beats = 0
        self._cpu_seconds = self._stalled = self._on_job = 0.0

    def _relay_output(self) -> None:
        assert self._process.stderr
        with io.TextIOWrapper(io.BufferedReader(self._process.stderr), errors="replace") as output:  # type: ignore[type-var]
            for line in iter(lambda: output.readline(2000), ""):
                log.warning("%s: %s", self.name, line.rstrip())
                self._last_words.append(line.strip())

    @property
    def is_ready(self) -> bool:
        return "pid" in self.facts

    def describe(self) -> Worker:
        facts = self.facts
        return Worker(
            name=self.name,
            host=self._host,
            pid=facts.get("pid", self._process.pid),
            device=facts.get("device", ""),
            id=self.id,
            ready=self.is_ready,
            threads=facts.get("threads", 1),
            jobs_done=self._pulse.jobs_done,
        )

    def examine(self, elapsed: float) -> str | None:
        """Why the process is of no more use, if so. `elapsed` excludes time that the host slept."""
        code = self._process.poll()
        self.facts = self.facts or self._pulse.greeting() or {}
        if code is not None:
            return system.describe_exit(code) if self.is_ready else self._why_not_started(code)
        job = self._pulse.claim("running")
        self._on_job = self._on_job + elapsed if job == self._job else 0
        self._job = job
        if not self.is_ready:
            return "took too long to start" if self._on_job > _START_SECONDS else None
        beats, self._beats = self._beats, self._pulse.beats
        is_waiting_for_work = job is None and beats != self._beats
        self._stalled = 0 if is_waiting_for_work or self._used_cpu() else self._stalled + elapsed
        if self._stalled > _STALL_SECONDS or (job and self._on_job > _TILE_SECONDS):
            return "stopped making progress"
        return None

    def _why_not_started(self, code: int) -> str:
        if error := self.facts.get("error"):
            return f"could not start: {error}"
        self._relay.join(1)
        said = f" ({' '.join(self._last_words)})" if self._last_words else ""
        return f"{system.describe_exit(code)} at its start{said}. Does `import torch` work there?"

    def _used_cpu(self) -> bool:
        """More than a process does that only beats."""
        if self._stalled < 2:
            return False
        try:
            seconds = sum(psutil.Process(self.facts["pid"]).cpu_times()[:2])
        except psutil.Error:
            return False
        if seconds - self._cpu_seconds < 0.2:
            return False
        self._cpu_seconds = seconds
        return True

    def end(self) -> Claim | None:
        """Returns the job that is to blame, if the process died on its own."""
        system.kill_tree(self._process)
        self._stdin.close()
        culprit = self._pulse.claim("running") or self._pulse.claim("fetching")
        self._pulse.close()
        return culprit
