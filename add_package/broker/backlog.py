"""Holds a master's jobs until there is room for them in Redis, and chooses which goes next.

Redis serves a list in order, so a job that is there delays all later ones. Tasks therefore enter
only as fast as they are done, and the threads that submit them take turns (round robin).
"""

import time
from collections import Counter, deque
from collections.abc import Callable, Iterator

from add_package.broker.lanes import TILES
from add_package.broker.submission import Submission

# The most open jobs in one lane. Each heartbeat goes through all of them, so more would slow it.
# Fewer would leave workers short of full batches of quick tasks.
_MAX_OPEN_JOBS = 1024
# A family of tasks has two per worker in Redis, and as many more as were done in this time. That
# hides the round trips of quick tasks. It is also how long they delay a task that comes later.
_LOOKAHEAD_SECONDS = 0.25
# For a worker that is far away, that time is at least so many round trips, and each task that was
# done in it makes room for three. They last it for two batches, and for the way there and back.
_LOOKAHEAD_TRIPS, _FAR_FACTOR = 6, 3
# A worker is far away if its round trip is longer than this.
_FAR_SECONDS = 0.005
# A longer round trip was a stall, and counts as this.
_LONGEST_TRIP = 0.25
# The longest round trip is forgotten after this long.
_REMEMBERED_SECONDS = 2.0


class Backlog:
    """The jobs that are not in Redis yet, and a count of those that are."""

    def __init__(self) -> None:
        # There is a queue for each lane and submitting thread. The first has the next turn.
        self._queues: dict[tuple[str, int], deque[Submission]] = {}
        self.open_by_lane: Counter[str] = Counter()
        self._open_by_family: Counter[str] = Counter()
        # The time and the family of each task that was done within the lookahead.
        self._done: deque[tuple[float, str]] = deque()
        self._done_by_family: Counter[str] = Counter()
        # The longest round trip that a worker has lately reported, and when.
        self._round_trip = self._reported_at = 0.0

    def __bool__(self) -> bool:
        return bool(self._queues)

    def __len__(self) -> int:
        """Counts the waiting jobs. A withdrawn one is counted until its turn comes."""
        return sum(map(len, self._queues.values()))

    def __iter__(self) -> Iterator[Submission]:
        return (s for waiting in self._queues.values() for s in waiting if not s.is_withdrawn)

    def busy_lanes(self) -> set[str]:
        """Returns the lanes that have unanswered jobs, here or in Redis."""
        return {*(lane for lane, _ in self._queues), *+self.open_by_lane}

    def add(self, submission: Submission, thread: int) -> None:
        """Puts a job behind the others that this thread has submitted to its lane."""
        self._queues.setdefault((submission.lane, thread), deque()).append(submission)

    def admit(self, workers: int, try_to_open: Callable[[Submission], bool]) -> None:
        """Offers jobs in turn, for as long as their lanes have room and `try_to_open` agrees."""
        turns = deque(self._queues)
        while turns:
            submission = self._queues[key := turns.popleft()][0]
            if not submission.is_withdrawn:
                if not (self._has_room(submission, workers) and try_to_open(submission)):
                    continue
                self.open_by_lane[submission.lane] += 1
                self._open_by_family[submission.family] += 1
            waiting = self._queues.pop(key)
            waiting.popleft()
            if waiting:
                self._queues[key] = waiting
                turns.append(key)

    def note_closed(self, submission: Submission) -> None:
        """Frees the room that an admitted job took."""
        self.open_by_lane[submission.lane] -= 1
        self._open_by_family[submission.family] -= 1
        if submission.lane != TILES and not submission.is_withdrawn:
            self._done.append((time.monotonic(), submission.family))
            self._done_by_family[submission.family] += 1

    def note_round_trip(self, seconds: float) -> None:
        """Learns from a result how far away its worker is."""
        now = time.monotonic()
        if seconds >= self._round_trip or now - self._reported_at > _REMEMBERED_SECONDS:
            self._round_trip, self._reported_at = min(seconds, _LONGEST_TRIP), now

    def _has_room(self, submission: Submission, workers: int) -> bool:
        is_full = self.open_by_lane[submission.lane] >= _MAX_OPEN_JOBS
        if is_full or submission.lane == TILES:
            return not is_full
        is_far = self._round_trip > _FAR_SECONDS
        lookahead = (
            max(_LOOKAHEAD_SECONDS, _LOOKAHEAD_TRIPS * self._round_trip)
            if is_far
            else _LOOKAHEAD_SECONDS
        )
        while self._done and self._done[0][0] < time.monotonic() - lookahead:
            self._done_by_family[self._done.popleft()[1]] -= 1
        done = self._done_by_family[submission.family] * (_FAR_FACTOR if is_far else 1)
        return self._open_by_family[submission.family] < 2 * workers + 2 + done
