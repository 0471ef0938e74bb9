"""A model's loss over all its epochs, in a bounded number of points."""

import math
import time
from collections import deque

from add_package.broker.master_status import LossHistory

# A curve has at most this many points. Beyond them, each two become one.
_POINTS = 160
_FIRST_POINT_SECONDS = 0.25
# The starts of more epochs could not be told apart in a picture.
_EPOCHS = 40


class LossCurve:
    """Averages losses over equal spans of time. Its clock runs only during epochs."""

    def __init__(self) -> None:
        self.epochs = 0
        self._epoch_starts = deque[float](maxlen=_EPOCHS)
        # The clock's reading at the last loss, and what `monotonic` would have been at its 0.
        self._seconds = self._origin = 0.0
        self._span = _FIRST_POINT_SECONDS
        # By the number of a span: the time of its last loss, and the sum and weight of them all.
        self._points: dict[int, tuple[float, float, int]] = {}

    def begin_epoch(self) -> None:
        self.epochs += 1
        self._epoch_starts.append(self._seconds)
        self._origin = time.monotonic() - self._seconds

    def add(self, loss_sum: float, weight: int) -> None:
        """Takes the sum of some losses, which count for `weight` samples or batches."""
        self._seconds = time.monotonic() - self._origin
        while self._seconds >= _POINTS * self._span:
            self._span *= 2
            merged: dict[int, tuple[float, float, int]] = {}
            for number, point in self._points.items():
                _merge(merged, number // 2, *point)
            self._points = merged
        if weight > 0:
            _merge(self._points, int(self._seconds / self._span), self._seconds, loss_sum, weight)

    def describe(self) -> LossHistory | None:
        """Returns the curve, or None if no step has returned a loss. Any thread may call it."""
        means = [(at, total / weight) for at, total, weight in list(self._points.values())]
        points = [(at, mean if math.isfinite(mean) else None) for at, mean in means]
        if all(mean is None for _, mean in points):
            return None
        return LossHistory(points, list(self._epoch_starts))


def _merge(
    points: dict[int, tuple[float, float, int]], number: int, at: float, total: float, weight: int
) -> None:
    _, earlier_total, earlier_weight = points.get(number, (0.0, 0.0, 0))
    points[number] = at, earlier_total + total, earlier_weight + weight
