"""A plan for one graph, and the calibration that corrects its forecasts from real timings."""

import time
import weakref
from collections import defaultdict, deque
from collections.abc import Hashable, Sequence
from dataclasses import dataclass, field
from statistics import median, median_low
from typing import NamedTuple

from add_package.planning.forecast import Forecast
from add_package.planning.profiler import WorkerProfile
from add_package.planning.track_record import FIRST_CALL_RATIO, Objection, TrackRecord
from add_package.tiling.partition import Segment
from add_package.tiling.program import Program

# The timings that are kept of each figure. Three is the fewest whose median ignores an outlier.
_TIMINGS = 3
# A program's first call also sends weights and builds kernels. Its timing counts only if it
# computes for this long, so that those are a small part of it.
_LONG_SECONDS = 3.0
# Until the master has been timed, it is taken to share most of the workers' error: their factor to
# this power. At 1 that error could never bring a call back to the master; at 0 it would too often.
_COMMON_ERROR = 0.7
# A model is seldom called only once, so it is taken to have this many calls ahead. More would send
# large weights for a single call, and fewer would keep a model local that is called in a loop.
_EXPECTED_CALLS = 8
# Damps the number of calls in `basis`, so that it causes a new plan each time that it has about
# doubled: 2 to this power is 1.15, the drift that the planner allows.
_CALLS_EXPONENT = 0.2
# A local plan is final at once if the workers would take this many times as long. A closer one is
# final once the master has been timed this often.
_CLEAR_LOSS, _SETTLING_CALLS = 1.5, 2
# No local plan is final if the master has taken this many times as long as the plan supposed. That
# keeps the call out of the local cache, so that it reaches the planner again. The planner's own
# `_DRIFT` is smaller, and so is sure to make a new plan then.
_SURPRISE = 1.3


class Placement(NamedTuple):
    """Where one segment runs, and how long it should take."""

    segment: Segment
    # None if the master computes it, which takes `local_seconds`.
    forecast: Forecast | None = None
    local_seconds: float = 0.0

    @property
    def seconds(self) -> float:
        return self.forecast.seconds if self.forecast else self.local_seconds


class Basis(NamedTuple):
    """The calibrated figures that a plan depends on, all positive so that ratios compare them."""

    compute_factor: float
    local_factor: float
    # One more than the mean share that segments took beyond their forecasts.
    excess_factor: float
    damped_calls: float


class Calibration:
    """How far one graph's real timings have been from their forecasts.

    Each figure is the median of the latest timings. Of two the lower counts, because noise only
    ever slows.
    """

    def __init__(self) -> None:
        self.calls = 0
        # How many times the cost model's estimate the workers, and the master, took to compute.
        self.compute, self.local = deque[float](maxlen=_TIMINGS), deque[float](maxlen=_TIMINGS)
        # The share of its forecast that a segment took beyond it, for reasons other than computing.
        # Segments that are cut in the same way, for as many workers, are taken to miss alike.
        self._excess = defaultdict[Hashable, deque[float]](lambda: deque(maxlen=_TIMINGS))
        self._warm: weakref.WeakSet[Program] = weakref.WeakSet()

    @property
    def compute_factor(self) -> float:
        return median_low(self.compute or [1.0])

    @property
    def local_factor(self) -> float:
        if len(self.local) >= _SETTLING_CALLS:
            return median_low(self.local)
        guess: float = self.compute_factor**_COMMON_ERROR
        if not self.local:
            return guess
        # The master's first timing is of a first call, and so only bounds the guess.
        return min(max(guess, self.local[0] / FIRST_CALL_RATIO), self.local[0])

    @property
    def expected_calls(self) -> int:
        """Returns the number of calls that share the cost of sending weights that never change."""
        return _EXPECTED_CALLS + self.calls

    @property
    def basis(self) -> Basis:
        """Returns the figures that a plan made now would depend on."""
        excess = sum(map(median_low, self._excess.values())) / max(len(self._excess), 1)
        calls = self.expected_calls**_CALLS_EXPONENT
        return Basis(self.compute_factor, self.local_factor, max(1 + excess, 0.01), calls)

    def corrected(self, segment: Segment, forecast: Forecast) -> Forecast:
        """Adds the excess of such segments. An untried kind gets the least that any has had."""
        least = max(min(map(median_low, self._excess.values()), default=0), 0)
        excess = median_low(self._excess.get(_kind(segment, forecast), [least]))
        return forecast._replace(excess=excess * forecast.seconds)

    def is_warm(self, placement: Placement) -> bool:
        """Says whether the workers have computed this segment before, cut in just this way."""
        return placement.segment.program in self._warm

    def forget_links(self) -> None:
        """Forgets what the segments took beyond their forecasts, on links that have changed."""
        self._excess.clear()

    def forget_workers(self) -> None:
        """Forgets all timings but the master's, so that the workers get another try."""
        self.forget_links()
        self.compute.clear()

    def note(
        self,
        placement: Placement,
        seconds: float,
        timings: dict[WorkerProfile, tuple[float, float]],
    ) -> None:
        """Learns from a segment that took `seconds`.

        `timings` has each worker's seconds of computing: as forecast, and as it was.
        """
        segment, forecast, _ = placement
        is_warm = self.is_warm(placement)
        self._warm.add(segment.program)
        if not (forecast and timings and (is_warm or forecast.compute > _LONG_SECONDS)):
            return
        ratio = median(took / max(expected, 1e-9) for expected, took in timings.values())
        self.compute.append(ratio * forecast.compute_factor)
        if is_warm:
            explained = forecast._replace(compute=forecast.compute * ratio, excess=0).seconds
            # Slower computing hides more of the activations' transfer.
            hidden = max(min(forecast.compute * (ratio - 1), forecast.activations), 0)
            excess = seconds / (explained - hidden) - 1
            self._excess[_kind(segment, forecast)].append(excess)


def _kind(segment: Segment, forecast: Forecast) -> Hashable:
    return segment.split, bool(segment.exchange), len(forecast.tiles)


@dataclass(frozen=True)
class Plan:
    """A `Placement` for each segment of a graph, with the conditions under which it was chosen."""

    placements: list[Placement]
    calibration: Calibration
    # `calibration.basis` as it was.
    basis: Basis
    # The calls of this very graph. Graphs of similar sizes share their calibration.
    record: TrackRecord
    # The workers as they were.
    profiles: Sequence[WorkerProfile]
    # The seconds of recording the call and comparing the weights, which a local call saves.
    overhead: float
    # The same graph on the master alone; and the best way with workers, if that was turned down.
    local_seconds: float
    refused: Sequence[Placement] = ()
    # Whether it could have stayed local, and why it does so against the forecast.
    may_stay: bool = False
    objection: Objection | None = None
    made_at: float = field(default_factory=time.monotonic)

    @property
    def is_local(self) -> bool:
        return not forecasts_of(self.placements)

    @property
    def seconds(self) -> float:
        spread = self.overhead + total_seconds(self.placements)
        return self.local_seconds if self.is_local else spread

    def current_objection(self) -> Objection | None:
        """Returns what the timings so far have against spreading this graph."""
        unproven = self.local_seconds / self.basis.local_factor
        return self.record.objection(unproven * self.calibration.local_factor, unproven)

    @property
    def is_settled(self) -> bool:
        """Says whether the call stays local, and timing it again would not change that."""
        if self.refused and self.calibration.local_factor > _SURPRISE * self.basis.local_factor:
            return False
        is_close = self.refused and total_seconds(self.refused) <= _CLEAR_LOSS * self.local_seconds
        is_timed = len(self.calibration.local) >= _SETTLING_CALLS
        return self.is_local and (is_timed or not is_close) and self.objection != Objection.UNSURE


def total_seconds(placements: Sequence[Placement]) -> float:
    return sum(placement.seconds for placement in placements)


def forecasts_of(placements: Sequence[Placement]) -> list[Forecast]:
    """Returns the forecasts of those segments that go to workers."""
    return [placement.forecast for placement in placements if placement.forecast]
