"""A plan with its forecast, and what its runs have taught about that forecast."""

import statistics
import time
import weakref
from collections import defaultdict, deque
from collections.abc import Hashable, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

from add_package.planning.forecast import Forecast
from add_package.planning.profiler import WorkerProfile
from add_package.tiling.partition import Segment
from add_package.tiling.program import Program

# A run that computes for this long teaches something even if it is the first.
_LONG_SECONDS = 3.0


class Placement(NamedTuple):
    segment: Segment
    # None on the master.
    forecast: Forecast | None = None
    # What it takes there.
    local_seconds: float = 0.0

    @property
    def seconds(self) -> float:
        return self.forecast.seconds if self.forecast else self.local_seconds

    @property
    def kind(self) -> Hashable:
        """Steps of one kind are taken to miss their forecasts alike."""
        return self.segment.split, len(self.forecast.tiles) if self.forecast else 0


def _latest() -> deque[float]:
    return deque(maxlen=3)


class Calibration:
    """Of one graph. The lower of two timings counts, because noise only ever slows."""

    def __init__(self) -> None:
        self.calls = 0
        # How many times the model's estimate the workers, and the master, took to compute.
        self.compute, self.local = _latest(), _latest()
        # The share of its forecast that a step took beyond it, for reasons other than computing.
        self._excess: dict[Hashable, deque[float]] = defaultdict(_latest)
        self._warm: weakref.WeakSet[Program] = weakref.WeakSet()

    @property
    def compute_factor(self) -> float:
        return statistics.median_low(self.compute or [1.0])

    @property
    def local_factor(self) -> float:
        """Until the master has been timed, most of the model's error is taken to be common."""
        return statistics.median_low(self.local or [self.compute_factor**0.7])

    @property
    def basis(self) -> tuple[float, ...]:
        """The figures that a plan depends on. With the calls, the weights' journey gets cheaper."""
        excess = sum(map(statistics.median_low, self._excess.values())) / max(len(self._excess), 1)
        return (
            self.compute_factor,
            self.local_factor,
            max(1 + excess, 0.01),
            (8 + self.calls) ** 0.2,
        )

    def excess(self, placement: Placement) -> float:
        if placement.kind in self._excess:
            return statistics.median_low(self._excess[placement.kind])
        return max(min(map(statistics.median_low, self._excess.values()), default=0), 0)

    def note(
        self,
        placement: Placement,
        seconds: float,
        timings: dict[WorkerProfile, tuple[float, float]],
    ) -> None:
        """`timings` has each worker's seconds of computing: as forecast, and as it was."""
        forecast, program = placement.forecast, placement.segment.program
        is_warm = program in self._warm  # The first run also sends weights and builds kernels.
        self._warm.add(program)
        if not (forecast and timings and (is_warm or forecast.compute > _LONG_SECONDS)):
            return
        ratio = statistics.median(took / max(due, 1e-9) for due, took in timings.values())
        self.compute.append(ratio * forecast.compute_factor)
        if is_warm:
            corrected = forecast._replace(compute=forecast.compute * ratio, excess=0).seconds
            hidden = min(forecast.compute * (ratio - 1), forecast.activations)
            self._excess[placement.kind].append(seconds / (corrected - max(hidden, 0)) - 1)


@dataclass(frozen=True)
class Plan:
    placements: list[Placement]
    calibration: Calibration
    basis: tuple[float, ...]
    profiles: Sequence[WorkerProfile]
    # Of recording the call and of comparing the weights, which a call that stays local saves.
    overhead: float
    # The same graph on the master alone; and the best way with workers, if that was turned down.
    local_seconds: float
    refused: Sequence[Placement] = ()
    made: float = field(default_factory=time.monotonic)

    @property
    def is_local(self) -> bool:
        return not any(placement.forecast for placement in self.placements)

    @property
    def seconds(self) -> float:
        return (
            self.local_seconds if self.is_local else self.overhead + total_seconds(self.placements)
        )

    @property
    def is_settled(self) -> bool:
        """It stays local, and timing it again would not change that."""
        is_clear = not self.refused or total_seconds(self.refused) > 2 * self.local_seconds
        return self.is_local and (is_clear or self.calibration.calls > 2)


def total_seconds(placements: Sequence[Placement]) -> float:
    return sum(placement.seconds for placement in placements)
