"""What one worker did in each of the latest ticks."""

from collections import defaultdict
from typing import NamedTuple

from add_package.broker.telemetry import TICK_SECONDS

# A job tells its times only when it ends. Until then, its worker is known to hold it, and no more.
UNSEEN, PRESENT, HOLDING, LOST = " ", ".", "h", "x"


class Strip(NamedTuple):
    """One entry for each tick."""

    marks: str
    # In percent. Transfers count only as far as computing does not hide them.
    computing: list[int]
    transferring: list[int]


class Timeline:
    def __init__(self) -> None:
        self._marks: dict[int, str] = {}
        self._computing: dict[int, float] = defaultdict(float)
        self._transferring: dict[int, float] = defaultdict(float)
        self._last_reported = 0

    def mark(self, ticks: range, mark: str) -> None:
        self._marks.update(dict.fromkeys(ticks, mark))

    def add(self, computing: dict[int, float], transferring: dict[int, float]) -> None:
        for sums, seconds in ((self._computing, computing), (self._transferring, transferring)):
            for tick, part in seconds.items():
                sums[tick] += part
        self._last_reported = max([self._last_reported, *computing, *transferring])

    def strip(self, ticks: range) -> Strip:
        """Also forgets the ticks before these."""
        for known in (self._marks, self._computing, self._transferring):
            for tick in [tick for tick in known if tick < ticks.start]:
                del known[tick]
        marks, computing, transferring = [], [], []
        for tick in ticks:
            mark = self._marks.get(tick, UNSEEN)
            marks.append(PRESENT if mark == HOLDING and tick < self._last_reported else mark)
            computing.append(_percent(self._computing.get(tick), 100))
            transferring.append(_percent(self._transferring.get(tick), 100 - computing[-1]))
        return Strip("".join(marks), computing, transferring)


def _percent(seconds: float | None, most: int) -> int:
    """Never rounded to nothing, so that the briefest job leaves a sign."""
    return min(max(round(100 * seconds / TICK_SECONDS), 1), most) if seconds else 0
