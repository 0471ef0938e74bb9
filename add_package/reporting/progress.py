"""How far a run is, for a dashboard and for the bar on a terminal."""

import contextlib
import time
import traceback
from collections import defaultdict
from typing import Self

from add_package.broker.master_status import RunState, RunStatus, StatusCollector, excerpt
from add_package.broker.rate import Rate
from add_package.reporting.loss_curve import LossCurve
from add_package.reporting.progress_bar import ProgressBar

# Stands for a worker's name where the master has done the work.
MASTER = ""


class Progress:
    """Counts one run's items. As a context manager, it ends in the way that its block does.

    The queue's thread reads it while others count. See `StatusCollector` for why it has no lock.
    """

    def __init__(
        self,
        status: StatusCollector | None,
        name: str,
        total: int | None,
        unit: str,
        *,
        detail: str = "",
        later: float = 0.0,
        loss: LossCurve | None = None,
        key: object = None,
    ) -> None:
        """Lists the run in `status`. Another system's Executor has none.

        Args:
            detail: Which one it is, such as "epoch 3". By default the calls are numbered.
            later: The work that is known to follow, as a multiple of this run's.
            key: The run replaces the last one with this key, which by default is its name.
        """
        self.name, self.total, self.number = name, total, 1
        self.done = self.failed = self.cancelled = 0
        self.shares = defaultdict[str, int](int)
        self._status, self._unit, self._detail = status, unit, detail
        self._later, self._loss = float(later), loss  # NumPy's numbers cannot be encoded.
        self._rate, self._started = Rate(), time.monotonic()
        self._state: RunState = "running"
        self._ended_at = 0.0
        self._bar = ProgressBar(name, unit)
        if status:
            status.add_run(name if key is None else key, self)

    @property
    def state(self) -> RunState:
        return self._state

    @property
    def is_replaceable(self) -> bool:
        return self.state != "running"

    @property
    def changed_at(self) -> float:
        """When it or its last item ended, by `monotonic`."""
        return max(self._ended_at, self._rate.changed_at)

    @property
    def _remaining(self) -> int:
        """How many items are still going to end. It means nothing without a total."""
        return (self.total or 0) - self.done - self.failed - self.cancelled

    def add(self, count: int = 1, worker: str | None = None) -> None:
        """Counts items that are done, and credits them to `worker` if that is known."""
        if count > 0:
            self.done += count
            self._rate.add(count)
            if worker is not None:
                self.shares[worker] += count

    def show(self, note: str = "") -> None:
        """Updates the bar. It is cheap enough for each item."""
        self._bar.show(self.done + self.failed, self.total, note)

    def close_bar(self) -> None:
        self._bar.close()

    def end(self, state: RunState) -> None:
        self._state, self._ended_at = state, time.monotonic()
        self.close_bar()

    def note_error(self, origin: str, error: BaseException, text: str | None = None) -> None:
        """Shows an error on the dashboard. `text` is its traceback, if that is not its own."""
        if not self._status:
            return
        with contextlib.suppress(Exception):  # It is the user's class, and may refuse to be shown.
            message = "".join(traceback.format_exception_only(error))
            text = "".join(traceback.format_exception(error)) if text is None else text
            self._status.note_error(origin, message, text)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, kind: object, error: BaseException | None, trace: object) -> None:
        if isinstance(error, Exception):
            self.end("failed")
            self.note_error(self.name, error)
        else:  # A reader may leave an iterator after its last item, and not ask for another.
            is_whole = error is None or (kind is GeneratorExit and self.done == self.total)
            self.end("finished" if is_whole else "cancelled")

    def describe(self) -> RunStatus:
        state, (per_second, quiet) = self.state, self._rate.estimate()
        now, ended = time.monotonic(), self.done + self.failed
        seconds = (now if state == "running" else self.changed_at) - self._started
        left = left_in_all = None
        if state != "running":
            per_second, quiet = ended / seconds if seconds > 0 else 0.0, now - self.changed_at
        elif per_second and self.total is not None:
            left = max(self._remaining / per_second - quiet, 0.0)
            left_in_all = left + self._later * self.total / per_second if self._later else None
        return RunStatus(
            excerpt(self.name),
            self._detail or (f"call {self.number}" if self.number > 1 else ""),
            self._unit,
            state,
            self.total,
            self.done,
            self.failed,
            self.cancelled,
            dict(self.shares),
            seconds,
            per_second,
            quiet,
            left,
            left_in_all,
            self._loss.describe() if self._loss else None,
        )
