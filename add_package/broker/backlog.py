"""A master's jobs that are not in Redis yet, and which of them goes next.

Redis serves a list in order, so a job that is there delays all later ones. Tasks therefore enter
only as fast as they are done, and the threads that submit them take turns.
"""

import time
from collections import Counter, deque
from collections.abc import Callable, Iterator

from add_package.broker.jobs import Submission
from add_package.broker.lanes import TILES

_MAX_OPEN_JOBS = 1024
# A family of tasks has two per worker in Redis, and as many more as were done in this time.
_LOOKAHEAD_SECONDS = 0.25


class Backlog:
    def __init__(self) -> None:
        # By lane and submitting thread, the one whose turn it is first.
        self._lines: dict[tuple[str, int], deque[Submission]] = {}
        # By lane.
        self.open: Counter[str] = Counter()
        self._open_families: Counter[str] = Counter()
        # When the latest tasks were done, and of which family. And the count of each.
        self._done: deque[tuple[float, str]] = deque()
        self._families: Counter[str] = Counter()

    def __bool__(self) -> bool:
        return bool(self._lines)

    def __len__(self) -> int:
        """It counts withdrawn jobs until their turn comes."""
        return sum(map(len, self._lines.values()))

    def __iter__(self) -> Iterator[Submission]:
        return (job for line in self._lines.values() for job in line if not job.is_withdrawn)

    def lanes(self) -> set[str]:
        """Those with unanswered jobs, here or in Redis."""
        return {*(lane for lane, _ in self._lines), *+self.open}

    def add(self, job: Submission, thread: int) -> None:
        self._lines.setdefault((job.lane, thread), deque()).append(job)

    def admit(self, workers: int, try_to_open: Callable[[Submission], bool]) -> None:
        """Offers jobs for as long as their lanes have room and `try_to_open` agrees."""
        turns = list(self._lines)
        while turns:
            for key in turns.copy():
                lane, line = key[0], self._lines[key]
                if not line[0].is_withdrawn:
                    if not (self._has_room(line[0], workers) and try_to_open(line[0])):
                        turns.remove(key)
                        continue
                    self.open[lane] += 1
                    self._open_families[line[0].family] += 1
                line.popleft()
                del self._lines[key]
                if line:
                    self._lines[key] = line
                else:
                    turns.remove(key)

    def note_closed(self, job: Submission) -> None:
        self.open[job.lane] -= 1
        self._open_families[job.family] -= 1
        if job.lane != TILES and not job.is_withdrawn:
            self._done.append((time.monotonic(), job.family))
            self._families[job.family] += 1

    def _has_room(self, job: Submission, workers: int) -> bool:
        if job.lane == TILES or self.open[job.lane] >= _MAX_OPEN_JOBS:
            return self.open[job.lane] < _MAX_OPEN_JOBS
        while self._done and self._done[0][0] < time.monotonic() - _LOOKAHEAD_SECONDS:
            self._families[self._done.popleft()[1]] -= 1
        return self._open_families[job.family] < 2 * workers + 2 + self._families[job.family]
