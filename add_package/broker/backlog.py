"""A master's jobs that are not in Redis yet, and which of them goes next.

Redis serves a list in order, so a job that is there delays all later ones. Tasks therefore enter
only as fast as they are done, and the threads that submit them take turns.
"""

import time
from collections import Counter, deque
from collections.abc import Callable, Iterator

from add_package.broker.jobs import Job
from add_package.broker.lanes import TILES

_MAX_OPEN_JOBS = 1024
# A lane of tasks has two per worker in Redis, and as many more as were done in this time.
_LOOKAHEAD_SECONDS = 0.25


class Backlog:
    def __init__(self) -> None:
        # By lane and submitting thread, the one whose turn it is first.
        self._lines: dict[tuple[str, int], deque[Job]] = {}
        # By lane.
        self.open: Counter[str] = Counter()
        self._closed_at: dict[str, deque[float]] = {}

    def __bool__(self) -> bool:
        return bool(self._lines)

    def __iter__(self) -> Iterator[Job]:
        return (job for line in self._lines.values() for job in line if not job.is_withdrawn)

    def lanes(self) -> set[str]:
        """Those with unanswered jobs, here or in Redis."""
        return {*(lane for lane, _ in self._lines), *+self.open}

    def add(self, job: Job, thread: int) -> None:
        self._lines.setdefault((job.lane, thread), deque()).append(job)

    def admit(self, workers: int, try_to_open: Callable[[Job], bool]) -> None:
        """Offers jobs for as long as their lanes have room and `try_to_open` agrees."""
        room = {lane: self._window(lane, workers) for lane, _ in self._lines}
        while turns := [key for key in self._lines if self.open[key[0]] < room[key[0]]]:
            for key in turns:
                lane, line = key[0], self._lines[key]
                if not line[0].is_withdrawn:
                    if self.open[lane] >= room[lane] or not try_to_open(line[0]):
                        room[lane] = 0
                        continue
                    self.open[lane] += 1
                line.popleft()
                del self._lines[key]
                if line:
                    self._lines[key] = line

    def note_closed(self, job: Job) -> None:
        self.open[job.lane] -= 1
        if job.lane != TILES and not job.is_withdrawn:
            if job.lane not in self._closed_at:
                self._closed_at[job.lane] = deque(maxlen=_MAX_OPEN_JOBS)
            self._closed_at[job.lane].append(time.monotonic())

    def _window(self, lane: str, workers: int) -> int:
        if lane == TILES:
            return _MAX_OPEN_JOBS
        recent, oldest = self._closed_at.get(lane, deque()), time.monotonic() - _LOOKAHEAD_SECONDS
        while recent and recent[0] < oldest:
            recent.popleft()
        return min(2 * workers + 2 + len(recent), _MAX_OPEN_JOBS)
