"""The recent past, as the page draws it: a worker's timeline, and its rate of bytes."""

from collections import defaultdict, deque
from typing import Any

from add_package.broker.telemetry import TICK_SECONDS

# What a worker was in one tick. `page/cluster.js` knows the same characters. A job reports its
# times only when it ends, so until then its worker is known to hold it, and no more.
UNSEEN, PRESENT, HOLDING, LOST = " ", ".", "h", "x"
# A rate is the mean over this time. It spans a dozen reports, so that the figure does not flicker,
# and still falls to 0 soon after the work ends.
_RATE_SECONDS = 5.0


class Timeline:
    """What one worker did in each of the latest ticks."""

    def __init__(self) -> None:
        # All of these go by tick, and the last two hold seconds.
        self._marks: dict[int, str] = {}
        self._computing: dict[int, float] = defaultdict(float)
        self._transferring: dict[int, float] = defaultdict(float)
        self._last_reported = 0

    def mark(self, ticks: range, mark: str) -> None:
        self._marks.update(dict.fromkeys(ticks, mark))

    def add(self, computing: dict[int, float], transferring: dict[int, float]) -> None:
        """Adds the seconds that one master has reported, by tick."""
        for sums, seconds in ((self._computing, computing), (self._transferring, transferring)):
            for tick, part in seconds.items():
                sums[tick] += part
        self._last_reported = max([self._last_reported, *computing, *transferring])

    def describe(self, ticks: range) -> dict[str, Any]:
        """Returns a mark and two percentages for each of `ticks`, and forgets the earlier ones.

        Transfers count only as far as computing does not hide them.
        """
        for known in (self._marks, self._computing, self._transferring):
            for tick in [tick for tick in known if tick < ticks.start]:
                del known[tick]
        marks, computing, transferring = [], [], []
        for tick in ticks:
            mark = self._marks.get(tick, UNSEEN)
            marks.append(PRESENT if mark == HOLDING and tick < self._last_reported else mark)
            computing.append(_percent(self._computing.get(tick), 100))
            transferring.append(_percent(self._transferring.get(tick), 100 - computing[-1]))
        return {"marks": "".join(marks), "computing": computing, "transferring": transferring}


def _percent(seconds: float | None, most: int) -> int:
    """Returns a share of one tick. It is never rounded to 0, so that the briefest job shows."""
    return min(max(round(100 * seconds / TICK_SECONDS), 1), most) if seconds else 0


class RecentRate:
    """A moving average of an amount per second."""

    def __init__(self) -> None:
        # This is room for the reports of 20 masters within `_RATE_SECONDS`.
        self._amounts: deque[tuple[float, int]] = deque(maxlen=256)

    def add(self, time: float, amount: int) -> None:
        self._amounts.append((time, amount))

    def per_second(self, now: float) -> float:
        return sum(n for time, n in self._amounts if time > now - _RATE_SECONDS) / _RATE_SECONDS
