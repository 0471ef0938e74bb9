"""Counts the calls of one sweep: a `map`, or the `submit`s of one function."""

import time
from typing import NamedTuple, Self

from add_package.broker.master_status import RunState, StatusCollector
from add_package.reporting.progress import Progress

# A `submit` belongs to the function's last sweep, unless that has been over for this long.
_GAP_SECONDS = 10.0


class Sweep(Progress):
    """Counts a sweep's calls. Its state follows from them, since tasks outlast their caller."""

    def __init__(
        self, status: StatusCollector, name: str, total: int | None, *, is_map: bool = True
    ) -> None:
        self._submitted, self._has_input, self._is_broken = 0, is_map, False
        self._is_map = is_map
        short_name = name.rpartition("<locals>.")[2]
        super().__init__(status, short_name, total, "task", key=(name, is_map))

    @classmethod
    def for_submit(cls, status: StatusCollector, name: str) -> Self:
        """Returns the sweep that a single call of the function `name` belongs to."""
        last = status.find_run((name, False))
        if isinstance(last, cls) and (
            last._unanswered or time.monotonic() - last.changed_at < _GAP_SECONDS
        ):
            return last
        return cls(status, name, 0, is_map=False)

    @property
    def _unanswered(self) -> int:
        return self._submitted - self.done - self.failed - self.cancelled

    @property
    def _remaining(self) -> int:
        return super()._remaining if self._has_input else self._unanswered

    @property
    def state(self) -> RunState:
        may_get_more = self._has_input and self._submitted != self.total
        if self._unanswered or may_get_more or not (self._is_map or self._submitted):
            return "running"
        if self.failed or self._is_broken:
            return "failed"
        return "finished" if self.done == self.total else "cancelled"

    @property
    def is_replaceable(self) -> bool:
        """A sweep that went wrong stays in sight."""
        return self.state == "finished"

    def note_submitted(self, calls: int) -> None:
        self._submitted += calls
        if not self._is_map:
            self.total = self._submitted

    def note_failed(self, calls: int) -> None:
        self.failed += calls
        self._rate.add(calls)

    def note_cancelled(self, calls: int) -> None:
        self.cancelled += calls
        self._ended_at = time.monotonic()

    def note_end_of_input(self) -> None:
        self.total = self._submitted

    def note_broken_input(self, error: Exception) -> None:
        self._is_broken = True
        self.note_error(f"The input of {self.name}", error)

    def note_stopped(self) -> None:
        """Notes that a map submits no more, whether or not it has input left."""
        self._has_input = False


class Calls(NamedTuple):
    """The calls that one task makes: one, or a chunk of a map."""

    sweep: Sweep
    number: int
