"""One life of a worker process, as its supervisor sees it."""

import contextlib
import io
import json
import logging
import subprocess
import tempfile
import threading
from collections import deque
from typing import Any, NamedTuple

import psutil

from add_package import system
from add_package.broker.roster import Worker
from add_package.broker.worker_queue import Claim
from add_package.errors import Error
from add_package.wire.signing import new_id
from add_package.worker.status_page import PAGE_BYTES, StatusPage

log = logging.getLogger(__name__)

# A process hangs when, for this long, it should be doing something and uses no CPU.
_STALL_SECONDS = 15.0
# Or when one tile takes this long, as it would in an endless loop or on a GPU that hangs.
_TILE_SECONDS = 900.0
_START_SECONDS = 600.0
# The share of the host's memory below which a task that holds a tenth of it is stopped, before the
# system begins to swap and nothing on the host answers any more.
_LAST_MEMORY = 0.02


class ProcessFailure(NamedTuple):
    """Why a process is of no more use."""

    # Completes "The worker ...".
    cause: str
    # Whether its task ran past its time limit, and so must not run again.
    is_overrun: bool = False


class ProcessHandle:
    def __init__(self, host: str, name: str, settings: dict[str, Any]) -> None:
        """Starts the process. Raises an `Error` if the host has no room for it."""
        self._host, self.name, self.id = host, name, new_id()
        self._settings = settings
        with contextlib.ExitStack() as files:
            try:
                page = files.enter_context(tempfile.TemporaryFile(buffering=0))
                system.reserve(page, PAGE_BYTES)
            except OSError as error:
                raise Error(system.describe_temporary_disk(error)) from error
            try:
                self._status_page = StatusPage(page.fileno())
                self._process = system.start_module(
                    "add_package.worker_main",
                    env=system.compute_environment(),
                    stdin=subprocess.PIPE,
                    stdout=page,
                    stderr=subprocess.PIPE,
                    bufsize=0,
                )
            except OSError as error:
                raise Error(f"{error}. Check the memory and the Python of {host}.") from error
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
        self.job: Claim | None = None
        # The seconds since that job began or the last ended, and since the last beat.
        self.on_job = self.silent = 0.0
        self._beats = self._jobs_done = self._memory = 0
        self._cpu_seconds = self._stalled = 0.0

    def _relay_output(self) -> None:
        assert self._process.stderr
        buffered = io.BufferedReader(self._process.stderr)  # type: ignore[type-var]
        with io.TextIOWrapper(buffered, "utf-8", "replace") as output:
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
            is_relief=self._settings["is_relief"],
            is_at_center=self._settings["is_at_center"],
            host_cache=self._settings["host_cache"] * self._settings["shares_host_cache"],
            memory=facts.get("memory", 0),
            jobs_done=self._status_page.jobs_done,
        )

    @property
    def task(self) -> Claim | None:
        return self.job if self.job and self.job.is_task else None

    def examine(self, elapsed: float) -> ProcessFailure | None:
        """`elapsed` excludes time that the host slept."""
        code = self._process.poll()
        self.facts = self.facts or self._status_page.greeting() or {}
        if code is not None:
            cause = system.describe_exit(code) if self.is_ready else self._why_not_started(code)
            is_large = self._memory > 1e9
            return ProcessFailure(cause + f", holding {self._memory / 1e9:.0f} GB" * is_large)
        job, jobs_done, beats = (
            self._status_page.claim("running"),
            self._status_page.jobs_done,
            self._status_page.beats,
        )
        self.on_job = (
            self.on_job + elapsed if (job, jobs_done) == (self.job, self._jobs_done) else 0
        )
        self.silent = self.silent + elapsed if beats == self._beats else 0
        self.job, self._jobs_done, self._beats, self._memory = job, jobs_done, beats, 0
        if not self.is_ready:
            return (
                ProcessFailure("took too long to start") if self.on_job > _START_SECONDS else None
            )
        if self.task:
            return self._examine_task(self.task.time_limit, elapsed)
        is_waiting_for_work = job is None and not self.silent
        self._stalled = 0 if is_waiting_for_work or self._used_cpu() else self._stalled + elapsed
        if self._stalled > _STALL_SECONDS or (job and self.on_job > _TILE_SECONDS):
            return ProcessFailure("stopped making progress")
        return None

    def _examine_task(self, limit: float, elapsed: float) -> ProcessFailure | None:
        """A task may sleep, or hold the GIL, for as long as it likes."""
        if limit and self.on_job > limit:
            return ProcessFailure(f"ran past its time_limit of {limit:g} s", is_overrun=True)
        try:
            process = psutil.Process(self.facts["pid"])
            self._memory, is_stopped = process.memory_info().rss, process.status() == "stopped"
        except psutil.Error:
            return None
        self._stalled = self._stalled + elapsed if is_stopped else 0
        host = psutil.virtual_memory()
        if host.available < _LAST_MEMORY * host.total and self._memory > host.total / 10:
            return ProcessFailure(f"ran out of memory, holding {self._memory / 1e9:.0f} GB")
        return ProcessFailure("stopped making progress") if self._stalled > _STALL_SECONDS else None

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
        system.kill_group(self._process.pid)
        self._stdin.close()
        culprit = self._status_page.claim("running") or self._status_page.claim("fetching")
        self._status_page.close()
        return culprit
