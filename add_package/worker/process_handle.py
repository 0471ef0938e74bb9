"""One worker process, as its supervisor starts, watches and ends it."""

import contextlib
import io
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
from add_package.installer.systems import runtime_advice
from add_package.wire.signing import new_id
from add_package.worker.status_page import PAGE_BYTES, StatusPage

log = logging.getLogger(__name__)

# A process hangs if it should be working and has used no CPU for this long. A shorter limit would
# kill one that only waits for a slow link or disk; a longer one holds up its jobs.
_STALL_SECONDS = 15.0
# A process also hangs if one tile takes this long, as in an endless loop or on a stuck GPU. The
# limit is meant to lie far above any real tile.
_TILE_SECONDS = 900.0
# A first import of torch, under a virus scanner, can take minutes.
_START_SECONDS = 600.0
# When less than this share of the host's memory is free, a task that holds a tenth of it is
# stopped. Any later, the system would swap, and nothing on the host would answer.
_MIN_FREE_MEMORY = 0.02


class ProcessFailure(NamedTuple):
    """The reason why a worker process must be replaced."""

    # It completes the sentence "The worker ...".
    cause: str
    # Whether its task ran past its time limit, and so must not run again.
    is_overrun: bool = False


_HANGS = ProcessFailure("stopped making progress")


class ProcessHandle:
    """A worker process, which is watched through its `StatusPage` and through the system."""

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
        self._last_output: deque[str] = deque(maxlen=2)
        self._relay = threading.Thread(target=self._relay_output, daemon=True)
        self._relay.start()
        system.send_settings(self._process, {**settings, "name": name, "id": self.id})
        # What the worker reported when it became ready, or failed to.
        self.facts: dict[str, Any] = {}
        self.job: Claim | None = None
        # The seconds since that job began or the last ended, and since the last beat.
        self.seconds_on_job = self.seconds_silent = 0.0
        self._beats = self._jobs_done = self._memory = 0
        self._cpu_seconds = self._seconds_stalled = 0.0

    def _relay_output(self) -> None:
        """Copies the process's output to the log, and keeps the last lines for an error message."""
        assert self._process.stderr
        buffered = io.BufferedReader(self._process.stderr)  # type: ignore[type-var]
        with io.TextIOWrapper(buffered, "utf-8", "replace") as output:
            for line in iter(lambda: output.readline(2000), ""):
                log.warning("%s: %s", self.name, line.rstrip())
                self._last_output.append(line.strip())

    @property
    def is_ready(self) -> bool:
        return "pid" in self.facts

    def describe(self) -> Worker:
        """Returns the worker's entry for the roster."""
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
            has_data_plane=facts.get("has_data_plane", False),
            host_cache=self._settings["host_cache"] * self._settings["shares_host_cache"],
            memory=self._status_page.memory,
            memory_limit=facts.get("memory_limit", 0),
            jobs_done=self._status_page.jobs_done,
        )

    @property
    def task(self) -> Claim | None:
        """Returns the running job if it is a task."""
        return self.job if self.job and self.job.is_task else None

    def check(self, elapsed: float) -> ProcessFailure | None:
        """Returns why the process must be replaced, or None if it is healthy.

        `elapsed` is the seconds since the last check, without those that the host slept.
        """
        code = self._process.poll()
        self.facts = self.facts or self._status_page.start_report()
        if code is not None:
            cause = system.describe_exit(code) if self.is_ready else self._why_not_started(code)
            is_large = self._memory > 1e9
            return ProcessFailure(cause + f", holding {self._memory / 1e9:.0f} GB" * is_large)
        page = self._status_page
        job, jobs_done, beats = page.claim("running"), page.jobs_done, page.beats
        is_same_job = (job, jobs_done) == (self.job, self._jobs_done)
        self.seconds_on_job = self.seconds_on_job + elapsed if is_same_job else 0
        self.seconds_silent = self.seconds_silent + elapsed if beats == self._beats else 0
        self.job, self._jobs_done, self._beats, self._memory = job, jobs_done, beats, 0
        if not self.is_ready:
            is_late = self.seconds_on_job > _START_SECONDS
            return ProcessFailure("took too long to start") if is_late else None
        if self.task:
            return self._check_task(self.task.time_limit, elapsed)
        is_waiting_for_work = job is None and not self.seconds_silent
        is_alive = is_waiting_for_work or self._used_cpu()
        self._seconds_stalled = 0 if is_alive else self._seconds_stalled + elapsed
        is_endless = job and self.seconds_on_job > _TILE_SECONDS
        return _HANGS if self._seconds_stalled > _STALL_SECONDS or is_endless else None

    def _check_task(self, limit: float, elapsed: float) -> ProcessFailure | None:
        """Checks a process that runs a task, which may sleep or hold the GIL without limit."""
        if limit and self.seconds_on_job > limit:
            return ProcessFailure(f"ran past its time_limit of {limit:g} s", is_overrun=True)
        try:
            process = psutil.Process(self.facts["pid"])
            self._memory, is_stopped = process.memory_info().rss, process.status() == "stopped"
        except psutil.Error:
            return None
        self._seconds_stalled = self._seconds_stalled + elapsed if is_stopped else 0
        host = psutil.virtual_memory()
        if host.available < _MIN_FREE_MEMORY * host.total and self._memory > host.total / 10:
            return ProcessFailure(f"ran out of memory, holding {self._memory / 1e9:.0f} GB")
        return _HANGS if self._seconds_stalled > _STALL_SECONDS else None

    def _why_not_started(self, code: int) -> str:
        if advice := runtime_advice():
            return f"could not start: torch does not load. {advice}"
        if error := self.facts.get("error"):
            return f"could not start: {error}"
        self._relay.join(1)
        output = f" ({' '.join(self._last_output)})" if self._last_output else ""
        return f"{system.describe_exit(code)} at its start{output}. Does `import torch` work there?"

    def _used_cpu(self) -> bool:
        """Says whether the process has used more CPU time than its beats alone would."""
        if self._seconds_stalled < 2:  # Most jobs end sooner, and need no system call.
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
        """Kills the process and its descendants, and returns the job that it was on."""
        system.kill_tree(self._process)
        system.kill_group(self._process.pid)
        assert self._process.stdin
        self._process.stdin.close()
        blamed_job = self._status_page.claim("running") or self._status_page.claim("fetching")
        self._status_page.close()
        return blamed_job
