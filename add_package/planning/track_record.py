"""Compares a graph's real calls on the workers with the master's time, whatever was forecast."""

import math
import time
from collections import deque
from collections.abc import Sequence
from enum import Enum

from add_package.planning.profiler import WorkerProfile

# The workers are judged by this many calls, of which the quicker counts. The other may be a first
# call, or have met a stall.
_CALLS = 2
# They must take less than this share of the master's time. A recorded call on the master, which is
# what gets timed, is a little slower than the plain model.
_WORTH_KEEPING = 0.93
# A forecast for the master may be off by this ratio. Where the workers gain less, it is timed.
CLEAR_GAIN = 2.0
# The master's first call may be slower than its later ones by this ratio.
FIRST_CALL_RATIO = 1.5
# Workers that have lost are tried again after this long, or after so many times what they lost, so
# that the tries cost about 3%.
_RETRY_SECONDS, _RETRY_RATIO = 60.0, 30
# A speed that changes by this ratio has really changed. A gain that large ends the wait at once.
_REAL_CHANGE = 1.6


class Objection(Enum):
    """Why the next call stays on the master. The value says so, given the two times."""

    SLOWER = "it took {spread:.3g} s on the workers, against {local:.3g} s here"
    UNSURE = "it took {spread:.3g} s on the workers, and is timed here to see whether they gain"


class TrackRecord:
    """The seconds of one graph's latest calls, with their backward passes."""

    def __init__(self) -> None:
        self.spread, self.local = deque[float](maxlen=_CALLS), deque[float](maxlen=_CALLS)
        self._profiles: Sequence[WorkerProfile] = ()
        self._noted_at, self._was_disturbed = 0.0, False

    def note_spread(
        self, seconds: float, profiles: Sequence[WorkerProfile], *, is_disturbed: bool = False
    ) -> None:
        """Enters a call on the workers. A single fault is not held against them."""
        is_accident = is_disturbed and self.spread and not self._was_disturbed
        self._was_disturbed = is_disturbed
        if is_accident:
            return
        self.spread.append(seconds)
        self._profiles, self._noted_at = profiles, time.monotonic()

    def expire(self, local: float, profiles: Sequence[WorkerProfile]) -> bool:
        """Forgets the calls on the workers if those are due for another try, and says so."""
        lost = sum(seconds - local for seconds in self.spread)
        is_due = time.monotonic() - self._noted_at > max(_RETRY_SECONDS, _RETRY_RATIO * lost)
        if not (self.spread and (is_due or _have_improved(self._profiles, profiles))):
            return False
        self.spread.clear()
        return True

    def objection(self, local: float, unproven: float) -> Objection | None:
        """Judges the workers by the forecast for the master, which is `local` seconds.

        `unproven` is that forecast without any correction.
        """
        if len(self.spread) < _CALLS:
            return None
        if (spread := min(self.spread)) > _WORTH_KEEPING * local:
            return Objection.SLOWER
        quickest = min(self.local, default=math.nan)
        is_sure = len(self.local) == _CALLS or quickest > FIRST_CALL_RATIO * spread
        return None if is_sure or spread * CLEAR_GAIN < min(local, unproven) else Objection.UNSURE


def _have_improved(before: Sequence[WorkerProfile], now: Sequence[WorkerProfile]) -> bool:
    """Says whether these are other workers, or have become much faster, or their links have."""
    if [profile.id for profile in before] != [profile.id for profile in now]:
        return True
    return any(
        new.flops > _REAL_CHANGE * old.flops
        or (new.is_remote and new.bytes_per_second > _REAL_CHANGE * old.bytes_per_second)
        for old, new in zip(before, now, strict=True)
    )


def have_other_links(before: Sequence[WorkerProfile], now: Sequence[WorkerProfile]) -> bool:
    """Says whether the link to some host has become much faster or slower."""
    earlier = {profile.host: profile.bytes_per_second for profile in before if profile.is_remote}
    ratios = (p.bytes_per_second / earlier[p.host] for p in now if p.host in earlier)
    return any(not 1 / _REAL_CHANGE < ratio < _REAL_CHANGE for ratio in ratios)
