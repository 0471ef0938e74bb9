"""Estimates how quickly items end, whether thousands do in a second or one in ten minutes.

A count over a fixed time would jump between 0 and too much when items are slow. So the rate is
measured from the end of one item to the end of another.
"""

import time
from collections import deque
from itertools import pairwise
from typing import NamedTuple

# Items that end within this time make one sample. Workers that started together also end together,
# and a span that began in the middle of such a burst would count too many.
_BURST_SECONDS = 0.5
# The rate spans this many samples, which is half a minute of quick items.
_SAMPLES = 64
# With this many samples, the start is left out. It includes loading, and sending the weights.
_SETTLED_SAMPLES = 8
# Work has stalled if nothing ended for this many times its longest pause, and these seconds more.
_STALL_RATIO, _STALL_SECONDS = 2, 5.0


class Estimate(NamedTuple):
    """A rate at one moment."""

    # It is 0 before the first item has ended, and during a stall.
    per_second: float
    seconds_since_last: float


class Rate:
    """Counts items as they end. Any thread may use it, and it takes no lock."""

    def __init__(self) -> None:
        self._count, self._burst_ends = 0, 0.0
        # The time of each burst's last item, and the count with that.
        self._samples = deque([(time.monotonic(), 0)], _SAMPLES)

    @property
    def changed_at(self) -> float:
        """When the last item ended, or else when counting began, by `monotonic`."""
        return self._samples[-1][0]

    def add(self, count: int = 1) -> None:
        now = time.monotonic()
        self._count += count
        if now < self._burst_ends:
            self._samples[-1] = now, self._count
        else:
            self._burst_ends = now + _BURST_SECONDS
            self._samples.append((now, self._count))

    def estimate(self) -> Estimate:
        samples = list(self._samples)
        if len(samples) > _SETTLED_SAMPLES:
            del samples[0]
        (first, before), (last, after) = samples[0], samples[-1]
        quiet = time.monotonic() - last
        longest_pause = max((b[0] - a[0] for a, b in pairwise(samples)), default=0)
        if last <= first or quiet > _STALL_RATIO * longest_pause + _STALL_SECONDS:
            return Estimate(0.0, quiet)
        return Estimate((after - before) / (last - first), quiet)
