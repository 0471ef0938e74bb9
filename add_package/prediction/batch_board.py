"""The batches of one `predict`: which wait for someone, and which results are not read yet.

The reader's thread and the dispatcher's share it. Nothing is held beyond a window that begins at
the next result to read, so memory stays flat however long the loader is.
"""

import threading
from collections import deque
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

from add_package.prediction.messages import Computed

# Workers choose among so many batches, to find those whose files their host holds.
_WINDOW = 512
# No batch is begun while unread results take this many bytes, unless the reader waits for it.
_RESULT_BYTES = 256 << 20


class Redo(NamedTuple):
    """Stands for the result of a batch that a worker has failed on. The master computes it."""

    # It is called if the master succeeds, and the fault is thus the worker's.
    blame: Callable[[], None]


class Done(NamedTuple):
    """A batch that is ready for the reader."""

    outcome: Computed | Redo | Exception
    size: int = 0
    # For a worker's result: what to call if the master can load a sample that it has skipped.
    blame: Callable[[], None] | None = None

    @property
    def is_local(self) -> bool:
        return not (self.blame or isinstance(self.outcome, Redo))


class BatchBoard:
    """Knows each open batch by its position in the loader's order."""

    def __init__(self) -> None:
        self.changed = threading.Condition()
        self._sampler: Iterator[Any] | None = None
        self._is_exhausted = False
        # The indices of each batch that was drawn and is not read yet.
        self.indices: dict[int, Any] = {}
        self._waiting: set[int] = set()
        self._done: dict[int, Done] = {}
        # The positions that the master's own loader has taken, in order.
        self.loading: deque[int] = deque()
        self.head = self._drawn = self._bytes = 0
        # A running mean of the bytes of a result, or None until one is known.
        self.result_bytes: float | None = None

    def begin(self, sampler: Iterator[Any]) -> Iterator[Any]:
        """Takes the sampler's iterator, and returns one that feeds the master's own loader."""
        self._sampler = sampler
        return iter(self._take_for_loader, self)

    def _take_for_loader(self) -> Any:
        with self.changed:
            if not self._waiting:
                self._draw(self._drawn + 1)
            if not self._waiting:
                return self
            self._waiting.remove(position := min(self._waiting))
            self.loading.append(position)
            return self.indices[position]

    def _draw(self, end: int) -> None:
        while self._sampler and not self._is_exhausted and self._drawn < end:
            try:
                self.indices[self._drawn] = next(self._sampler)
                self._waiting.add(self._drawn)
            except StopIteration:
                self._is_exhausted = True
                return
            except Exception as error:  # The reader gets it after the batches before.
                self._done[self._drawn], self._is_exhausted = Done(error), True
            self._drawn += 1

    def offer(self, backlog: int, in_flight: int) -> list[int]:
        """Returns the batches that may be begun, in order.

        `backlog` is how many results may be ready in a row before the reader counts as slow, and
        `in_flight` how many are being computed.
        """
        with self.changed:
            self._draw(self.head + _WINDOW)
            waiting = sorted(self._waiting)
            if all(self.head + ahead in self._done for ahead in range(backlog)):
                return []
            if self._bytes + in_flight * (self.result_bytes or 0) >= _RESULT_BYTES:
                return waiting[:1] if self.head in self._waiting else []
            return waiting

    def batches_left(self, length: int | None) -> int:
        """Returns how many batches nobody has taken yet."""
        undrawn = 0 if self._is_exhausted else max((length or 10 * _WINDOW) - self._drawn, 1)
        return len(self._waiting) + undrawn

    def take(self, positions: list[int]) -> list[int]:
        """Returns those of the batches that still wait, which then wait no more."""
        with self.changed:
            taken = [position for position in positions if position in self._waiting]
            self._waiting.difference_update(taken)
            return taken

    def give_back(self, positions: list[int] | deque[int]) -> None:
        """Lets others take these batches. Whoever had them may still finish first."""
        with self.changed:
            self._waiting.update(p for p in positions if p >= self.head and p not in self._done)
            self.changed.notify_all()

    def start_over(self) -> None:
        """Forgets what workers have computed or taken. The master's loader keeps its batches."""
        with self.changed:
            self._done = {p: done for p, done in self._done.items() if done.is_local}
            self._bytes = 0
            self._waiting = self.indices.keys() - self._done.keys() - set(self.loading)

    def forget_results(self) -> None:
        """Also forgets what the master has computed ahead."""
        with self.changed:
            self._waiting |= self._done.keys() & self.indices.keys()
            self._done = {p: done for p, done in self._done.items() if p not in self.indices}

    def finish(self, position: int, done: Done) -> bool:
        """Takes a batch's outcome, or returns False if there has been one already."""
        with self.changed:
            if position < self.head or position in self._done:
                return False
            self._done[position] = done
            self._waiting.discard(position)
            self._bytes += done.size
            if done.blame:
                mean = self.result_bytes or done.size
                self.result_bytes = max(0.8 * mean + 0.2 * done.size, done.size)
            self.changed.notify_all()
            return True

    def pop(self) -> tuple[Any, Done] | None:
        """Returns the next batch's indices and outcome, if that is there."""
        with self.changed:
            if not (done := self._done.pop(self.head, None)):
                return None
            self.head, self._bytes = self.head + 1, self._bytes - done.size
            return self.indices.pop(self.head - 1, None), done

    def wait(self, seconds: float) -> None:
        """Waits until the next outcome is there, or something else has changed."""
        with self.changed:
            if self.head not in self._done:
                self.changed.wait(seconds)

    @property
    def is_over(self) -> bool:
        with self.changed:
            self._draw(self.head + 1)
            return self._is_exhausted and self.head == self._drawn

    @property
    def is_full(self) -> bool:
        """Whether the master should compute nothing beyond the batch that the reader waits for."""
        return len(self._done) >= _WINDOW or self._bytes >= _RESULT_BYTES
