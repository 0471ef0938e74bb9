"""One loader process, as its worker sees it: what it owes, and whether it has died or hangs."""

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
from add_package.data.messages import Done, Hello, Load, Start
from add_package.data.spawning import start_child
from add_package.storage import files


class Patience(NamedTuple):
    """For how many seconds a process may finish no sample, if the loader has no `timeout`."""

    # While it uses no CPU: it sleeps, waits for a lock, or reads from a disk that is gone.
    idle: float = 30.0
    # While it computes.
    busy: float = 90.0


# Importing torch from a cold disk can take minutes, with long waits for the disk.
_START_SECONDS, _IDLE_START_SECONDS = 600.0, 30.0
_STOPPED_SECONDS = 2.0
# A process that only polls uses less CPU than this before its patience ends.
_LEAST_CPU_SECONDS = 0.2
# The longest that one `examine` counts. A longer gap means that the computer slept.
_MAX_TICK_SECONDS = 1.0


@dataclass(eq=False)
class Exchange:
    """A message to a process, and in time its answer."""

    message: Start | Load
    answer: Any = None


class LoaderHandle:
    def __init__(self, changed: threading.Condition) -> None:
        """Each answer notifies `changed`, whose lock guards this object."""
        self._changed, self._process = changed, start_child("add_package.data.loader_process")
        self.pid, self._has_greeted = self._process.pid, False
        self.unanswered: deque[Exchange] = deque()
        # The longest that it has been waited for between two signs of life.
        self.longest_silence = 0.0
        # The seconds that it has been waited for: since its last answer, its last sample, and its
        # last use of the CPU; and while it was stopped.
        self._late = self._silent = self._idle = self._stopped = 0.0
        self._cpu_seconds, self._examined = 0.0, time.monotonic()
        self._outbox: queue.SimpleQueue[Start | Load | None] = queue.SimpleQueue()
        for work in (self._write, self._read):
            threading.Thread(target=work, daemon=True).start()

    def send(self, exchange: Exchange) -> None:
        """It never blocks."""
        self.unanswered.append(exchange)
        self._outbox.put(exchange.message)

    def end(self) -> None:
        self.unanswered.clear()
        self._outbox.put(None)
        system.kill_tree(self._process)

    def begin_wait(self) -> None:
        """Only the time for which the worker waits counts against the process."""
        self._examined = time.monotonic()

    def examine(self, timeout: float, patience: Patience) -> str | None:
        """Completes "The process ..." if it is of no more use."""
        if (code := self._process.poll()) is not None:
            return system.describe_exit(code)
        now = time.monotonic()
        elapsed, self._examined = min(now - self._examined, _MAX_TICK_SECONDS), now
        is_stopped, has_computed = self._look()
        self._late, self._silent = self._late + elapsed, self._silent + elapsed
        self._idle = 0 if has_computed else self._idle + elapsed
        self._stopped = self._stopped + elapsed if is_stopped else 0
        if self._stopped > _STOPPED_SECONDS:
            return "hangs: it was stopped by a signal"
        is_starting = not self._has_greeted or isinstance(self.unanswered[0].message, Start)
        if timeout and not is_starting:
            is_late = self._late > timeout
            return (
                f"gave no batch within the loader's timeout of {timeout:g} s" if is_late else None
            )
        if self._idle > max(patience.idle, timeout, _IDLE_START_SECONDS * is_starting):
            return f"hangs: it has loaded nothing and used no CPU for {self._idle:.0f} s"
        if self._silent > max(_START_SECONDS * is_starting, patience.busy):
            return f"hangs: it has computed for {self._silent:.0f} s without finishing a sample"
        return None

    def _look(self) -> tuple[bool, bool]:
        """Returns whether it is stopped, and whether it or a program that it runs has computed."""
        try:
            process = psutil.Process(self.pid)
            family = [process, *(process.children(recursive=True) if self._idle > 1 else ())]
            seconds = sum(sum(member.cpu_times()[:4]) for member in family)
            is_stopped = process.status() == psutil.STATUS_STOPPED
        except psutil.Error:  # One of them has just ended.
            return False, False
        if has_computed := seconds - self._cpu_seconds >= _LEAST_CPU_SECONDS:
            self._cpu_seconds = seconds
        return is_stopped, has_computed

    def _write(self) -> None:
        assert self._process.stdin
        # A broken pipe means that the process has ended, which `examine` reports.
        with contextlib.suppress(OSError), self._process.stdin as pipe:
            while message := self._outbox.get():
                messages.send(pipe, message)

    def _read(self) -> None:
        assert self._process.stdout
        with contextlib.suppress(EOFError), self._process.stdout as pipe:
            while True:
                self._note(_with_batch(messages.receive(pipe)))

    def _note(self, message: object) -> None:
        with self._changed:
            if self._has_greeted:
                self.longest_silence = max(self.longest_silence, self._silent)
            self._silent = self._idle = 0
            if isinstance(message, Hello):
                self.pid, self._has_greeted = message.pid, True
            elif message != messages.ALIVE and self.unanswered:
                self.unanswered.popleft().answer, self._late = message, 0
                self._changed.notify_all()


def _with_batch(message: object) -> object:
    """Reads a batch that came as a file. One read needs the GIL once, however large it is."""
    if not (isinstance(message, Done) and isinstance(message.batch, Path)):
        return message
    try:
        return Done(files.take(message.batch))
    except (OSError, MemoryError) as error:
        return messages.Failed(f"its batch cannot be read: {error!r}", lacks_file=False)
