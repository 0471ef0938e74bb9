"""Watches one loader process for its worker: what it owes, and whether it has died or hangs."""

import contextlib
import queue
import threading
import time
from collections import deque
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple

import psutil

from add_package import system
from add_package.data import messages
from add_package.data.messages import Hello, LoadBatch, Loaded, LoadError, StartEpoch
from add_package.data.spawning import start_child
from add_package.storage import files


class Patience(NamedTuple):
    """For how many seconds a process may finish no sample, if the loader has no `timeout`."""

    # This applies while it uses no CPU: it sleeps, waits for a lock, or reads a disk that is gone.
    idle: float = 30.0
    # This applies while it computes. Both trade a quick recovery against restarting slow samples.
    busy: float = 90.0


# Importing torch from a cold disk can take minutes, with long waits for the disk.
_START_SECONDS, _IDLE_START_SECONDS = 600.0, 30.0
# A process that a signal has stopped is replaced after this, which lets a profiler pause it.
_STOPPED_SECONDS = 2.0
# A process that only polls uses less CPU than this before its patience ends.
_LEAST_CPU_SECONDS = 0.2
# The longest that one `check_health` counts. A longer gap means that the computer slept.
_MAX_TICK_SECONDS = 1.0


@dataclass(eq=False)
class Exchange:
    """A message to a process, and in time its answer."""

    message: StartEpoch | LoadBatch
    answer: Any = None


class LoaderHandle:
    """Starts a loader process, and talks to it on two threads so that no call blocks."""

    def __init__(self, changed: threading.Condition) -> None:
        """Each answer notifies `changed`, whose lock guards this object."""
        self._changed, self._process = changed, start_child("add_package.data.loader_process")
        self.pid, self._has_greeted = self._process.pid, False
        self.unanswered: deque[Exchange] = deque()
        # The longest that it has been waited for between two messages.
        self.longest_silence = 0.0
        # For how many seconds of the worker's waiting each of these has lasted.
        self._no_answer = self._no_sample = self._no_cpu = self._stopped = 0.0
        self._cpu_seconds, self._checked_at = 0.0, time.monotonic()
        self._outbox: queue.SimpleQueue[StartEpoch | LoadBatch | None] = queue.SimpleQueue()
        for work in (self._write, self._read):
            threading.Thread(target=work, daemon=True).start()

    def send(self, exchange: Exchange) -> None:
        """Queues a message. Its answer will appear in `exchange`."""
        self.unanswered.append(exchange)
        self._outbox.put(exchange.message)

    def kill(self) -> None:
        """Kills the process and its children. What is unanswered stays so."""
        self.unanswered.clear()
        self._outbox.put(None)
        system.kill_tree(self._process)

    def begin_wait(self) -> None:
        """Notes that the worker starts to wait. Only such time counts against the process."""
        self._checked_at = time.monotonic()

    def check_health(self, timeout: float, patience: Patience) -> str | None:
        """Returns None, or why to replace the process, as the rest of "The process ..."."""
        if (code := self._process.poll()) is not None:
            return system.describe_exit(code)
        now = time.monotonic()
        elapsed, self._checked_at = min(now - self._checked_at, _MAX_TICK_SECONDS), now
        is_stopped, has_computed = self._read_activity()
        self._no_answer += elapsed
        self._no_sample += elapsed
        self._no_cpu = 0 if has_computed else self._no_cpu + elapsed
        self._stopped = self._stopped + elapsed if is_stopped else 0
        if self._stopped > _STOPPED_SECONDS:
            return "hangs: it was stopped by a signal"
        is_starting = not self._has_greeted or isinstance(self.unanswered[0].message, StartEpoch)
        if timeout and not is_starting:
            cause = f"gave no batch within the loader's timeout of {timeout:g} s"
            return cause if self._no_answer > timeout else None
        if self._no_cpu > max(patience.idle, timeout, _IDLE_START_SECONDS * is_starting):
            return f"hangs: it has loaded nothing and used no CPU for {self._no_cpu:.0f} s"
        if self._no_sample > max(_START_SECONDS * is_starting, patience.busy):
            return f"hangs: it has computed for {self._no_sample:.0f} s without finishing a sample"
        return None

    def _read_activity(self) -> tuple[bool, bool]:
        """Returns whether it is stopped, and whether it or a program that it runs has computed."""
        try:
            process = psutil.Process(self.pid)
            family = [process, *(process.children(recursive=True) if self._no_cpu > 1 else ())]
            seconds = sum(sum(member.cpu_times()[:4]) for member in family)
            is_stopped = process.status() == psutil.STATUS_STOPPED
        except psutil.Error:  # One of them has just ended.
            return False, False
        if has_computed := seconds - self._cpu_seconds >= _LEAST_CPU_SECONDS:
            self._cpu_seconds = seconds
        return is_stopped, has_computed

    def _write(self) -> None:
        assert self._process.stdin
        # A broken pipe means that the process has ended, which `check_health` reports.
        with contextlib.suppress(OSError), self._process.stdin as pipe:
            while message := self._outbox.get():
                messages.send(pipe, message)

    def _read(self) -> None:
        assert self._process.stdout
        with contextlib.suppress(EOFError), self._process.stdout as pipe:
            while True:
                self._on_message(_read_batch_file(messages.receive(pipe)))

    def _on_message(self, message: object) -> None:
        with self._changed:
            if self._has_greeted:
                self.longest_silence = max(self.longest_silence, self._no_sample)
            self._no_sample = self._no_cpu = 0
            if isinstance(message, Hello):
                self.pid, self._has_greeted = message.pid, True
            elif message != messages.ALIVE and self.unanswered:
                self.unanswered.popleft().answer, self._no_answer = message, 0
                self._changed.notify_all()


def _read_batch_file(message: object) -> object:
    """Reads a batch that came as a file. One read needs the GIL once, however large it is."""
    if not (isinstance(message, Loaded) and isinstance(message.batch, Path)):
        return message
    try:
        return Loaded(files.take(message.batch))
    except (OSError, MemoryError) as error:
        return LoadError(f"its batch cannot be read: {error!r}")
