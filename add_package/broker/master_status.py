"""A master's status: how far its runs are, how many of its jobs have ended, and its last errors.

It holds totals, and Redis keeps the latest one whether or not anybody watches. A dashboard that is
opened late therefore shows the truth at once, and also how a program ended.
"""

import sys
import time
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Literal, Protocol

from add_package import system
from add_package.broker.rate import Rate
from add_package.wire.signing import seal

RunState = Literal["running", "finished", "failed", "cancelled"]

# The least time between two statuses, with a dashboard open and without one.
_WATCHED_SECONDS, _UNWATCHED_SECONDS = 0.4, 1.0
# More would push the rest of a dashboard out of sight.
MAX_ERRORS, _MAX_RUNS = 5, 8
# An error's message is cut to a few lines, and its traceback to a few screens. The program itself
# gets all of both.
_MESSAGE_CHARACTERS, _TRACEBACK_CHARACTERS = 400, 4000
# After a pause of this length, the rate of jobs is measured afresh.
_IDLE_SECONDS = 5.0


@dataclass(frozen=True)
class LossHistory:
    """A model's loss over all its epochs so far. Times are the seconds spent on training it."""

    # The time and the mean loss of each point. None stands for a loss that is not finite.
    points: Sequence[tuple[float, float | None]]
    # When the latest epochs began.
    epochs: Sequence[float]


@dataclass(frozen=True)
class RunStatus:
    """How far one run is: a sweep, a `predict`, an epoch, a pass of tiles, or a file transfer."""

    name: str
    # Which one it is, such as "epoch 3 of 10".
    detail: str
    # What it counts: "task", "batch", "tile", or "B" for bytes.
    unit: str
    state: RunState
    total: int | None
    done: int
    failed: int
    cancelled: int
    # How many each worker has done, by its name. "" stands for the master.
    shares: dict[str, int]
    seconds: float
    per_second: float
    # The time since the last item ended, and until the run will end, if that can be told.
    quiet_seconds: float
    seconds_left: float | None
    # The same for all that is known to follow, such as later epochs, if anything is.
    seconds_left_in_all: float | None = None
    loss: LossHistory | None = None


@dataclass(frozen=True)
class ErrorNote:
    """An error that a program got."""

    # What failed, and where.
    origin: str
    # The error's type and message.
    message: str
    traceback: str
    seconds_ago: float


@dataclass(frozen=True)
class MasterStatus:
    """All that a master says of itself, at one moment."""

    master: str
    # The script, its process and its computer, in words.
    program: str
    # That moment in seconds, on the server's clock.
    time: float
    # How many of its jobs are in Redis, on workers or in its backlog.
    unanswered: int
    # How many jobs of each kind have ended well, and how many have not.
    done: dict[str, int]
    failed: dict[str, int]
    per_second: float
    runs: Sequence[RunStatus] = ()
    errors: Sequence[ErrorNote] = ()
    has_left: bool = False
    # The type of the exception that made it leave, if one did.
    exception: str = ""


class Run(Protocol):
    """The master's own record of a run, which is a `reporting.progress.Progress`."""

    # How many runs with its key have followed each other, this one included.
    number: int

    @property
    def state(self) -> RunState: ...

    @property
    def is_replaceable(self) -> bool:
        """Whether the next run with its key may take its place."""

    @property
    def changed_at(self) -> float: ...

    def describe(self) -> RunStatus: ...


class StatusCollector:
    """Keeps one master's totals. Any thread may add to them, and the queue's thread reports them.

    It takes no lock, which a fork or a finalizer might find held. Each change is one step for the
    interpreter, and so is each copy.
    """

    def __init__(self, key: bytes, master: str) -> None:
        self._key, self._master = key, master
        self._runs: dict[object, Run] = {}
        self._done, self._failed = defaultdict[str, int](int), defaultdict[str, int](int)
        self._rate = Rate()
        # Each error's origin, traceback and time, by its message. The oldest is first.
        self._errors: dict[str, tuple[str, str, float]] = {}
        self._exception = ""
        self._reported_at = 0.0

    def add_run(self, key: object, run: Run) -> None:
        """Lists a run in the place of the last one with its key, so that a loop has one row."""
        if earlier := self._runs.get(key):
            if earlier.is_replaceable:
                run.number = earlier.number + 1
            else:
                self._runs[earlier] = self._runs.pop(key, earlier)
        self._runs[key] = run

    def find_run(self, key: object) -> Run | None:
        return self._runs.get(key)

    def note_busy(self) -> None:
        """Notes that a job is sent while no other is out."""
        if time.monotonic() - self._rate.changed_at > _IDLE_SECONDS:
            self._rate = Rate()

    def note_job(self, kind: str, *, has_failed: bool) -> None:
        (self._failed if has_failed else self._done)[kind] += 1
        self._rate.add()

    def note_error(self, origin: str, message: str, traceback: str = "") -> None:
        """Keeps an error. It replaces an earlier one with the same message."""
        message = excerpt(message.strip())
        self._errors.pop(message, None)
        shortened = excerpt(traceback.strip(), _TRACEBACK_CHARACTERS)
        self._errors[message] = excerpt(origin), shortened, time.monotonic()
        for old in list(self._errors)[:-MAX_ERRORS]:
            self._errors.pop(old, None)

    def note_leaving(self) -> None:
        """Notes the exception that the calling thread is handling, or that ended the script."""
        error = sys.exception() or (not hasattr(sys, "ps1") and getattr(sys, "last_value", None))
        if error and not (isinstance(error, SystemExit) and not error.code):
            self._exception = self._exception or type(error).__name__

    def is_due(self, *, is_watched: bool) -> bool:
        pause = _WATCHED_SECONDS if is_watched else _UNWATCHED_SECONDS
        return time.monotonic() - self._reported_at >= pause

    def report(self, server_time: float, unanswered: int, *, has_left: bool = False) -> bytes:
        """Returns the signed status."""
        now = self._reported_at = time.monotonic()
        status = MasterStatus(
            self._master,
            excerpt(system.program_name()),
            server_time,
            unanswered,
            dict(self._done),
            dict(self._failed),
            self._rate.estimate().per_second,
            [run.describe() for run in self._shown_runs()],
            [
                ErrorNote(origin, message, traceback, now - then)
                for message, (origin, traceback, then) in self._errors.copy().items()
            ],
            has_left,
            excerpt(self._exception),
        )
        return seal(self._key, "status", self._master, status)

    def _shown_runs(self) -> list[Run]:
        """Returns the runs that go on, or else ended last. It forgets the other ended ones."""
        runs = self._runs.copy()
        ranked = sorted(runs, key=lambda k: (runs[k].state == "running", runs[k].changed_at))
        for key in ranked[:-_MAX_RUNS]:
            run = runs.pop(key)
            if run.state != "running" and self._runs.get(key) is run:
                self._runs.pop(key, None)
        return list(runs.values())


def excerpt(text: str, length: int = _MESSAGE_CHARACTERS) -> str:
    """Returns a short, valid UTF-8 text. It keeps both ends, as a traceback needs."""
    if len(text) > length:
        text = f"{text[: length // 2]} [...] {text[-length // 2 :]}"
    return text.encode(errors="replace").decode()
