"""Estimates, from earlier calls, whether an input of a new size is worth recording and planning.

Photographs differ in size on every call, and recording a deep network can take longer than
computing it. So a new size goes straight to the model, unless the workers are expected to save more
than that costs. The estimate scales the seconds of earlier calls by the number of elements.
"""

import math
import time
from collections import deque
from statistics import median_low
from typing import NamedTuple

import torch

from add_package.execution.context import Context
from add_package.planning.plan import Plan, forecasts_of, total_seconds
from add_package.planning.search import WORTH_SPREADING
from add_package.planning.similar import UnsearchedPlan
from add_package.planning.track_record import CLEAR_GAIN
from add_package.tiling.cost import plain_peak
from add_package.tiling.graph import WEIGHT, Shape
from add_package.tiling.rules import dropout
from add_package.worker.devices.memory import free_memory

# The shapes of a call's tensors.
Sizes = tuple[Shape, ...]

# After this long a call is planned again, in case a link or a load has changed. Shorter costs a
# small model more recordings, and longer leaves workers idle that have become worth using.
LIFETIME_SECONDS = 60.0
# A call tells of others whose sizes are within this ratio: half to twice the sides of an image.
# Beyond that, halos and the cache change too much.
_NEAR_RATIO = 4
# Recording and planning a new size take between these multiples of the profiler's estimate for
# recording a known one. DenseNet-201 takes 1.5 to 2. A longer timing includes a whole search, or
# ops that the plain model computes too.
_LEAST_OVERHEAD, _MOST_OVERHEAD = 1.5, 3
# The timings behind an estimate. Three is the fewest whose median ignores an outlier.
_TIMINGS = 3
# The calls that are kept: enough for those of small inputs to outlast some of large ones.
_MOST_SAMPLES = 16
# The limit bounds memory when input shapes keep changing. A full set is emptied.
_MOST_SIZES = 1024
# The share of the master's free memory that an input may need which nobody has planned.
_MEMORY_SHARE = 0.5
_NOT_WORTH_PLANNING = "its size is new, and planning it would cost more than the workers would save"
_BEING_TIMED = "its size is new, and the model is timed here once to see whether the workers gain"


class _Sample(NamedTuple):
    """What one recorded call has shown."""

    sizes: Sizes
    # The seconds on the master alone, and on the workers.
    local: float
    spread: float
    was_spread: bool
    # Without a search, `spread` is only a lower bound.
    was_searched: bool
    # The elements of its largest value, and the bytes that the plain model needs on `device`.
    largest: int
    peak: int
    device: torch.device
    # Why each op stays on the master, if that decision is final.
    reasons: dict[str, str] | None
    expires: float

    def growth(self, sizes: Sizes) -> float:
        """Returns the most that a tensor has grown by, with no credit for sides that shrank."""
        pairs = (zip(new, old, strict=True) for new, old in zip(sizes, self.sizes, strict=True))
        factors = (math.prod(max(a / max(b, 1), 1) for a, b in pair) for pair in pairs)
        return max(factors, default=1)


class SizeFamily:
    """The calls of one model that differ only in the sizes of their tensors."""

    def __init__(self) -> None:
        self._samples = deque[_Sample](maxlen=_MOST_SAMPLES)
        self._seen: set[Sizes] = set()
        # The seconds of recording and planning, which hardly depend on the sizes.
        self._overheads = deque[float](maxlen=_TIMINGS)
        # The sizes and seconds of the latest plain calls.
        self._plain = deque[tuple[Sizes, float]](maxlen=_MOST_SAMPLES)
        # Whether the time of a call is all of its work. A GPU's and a backward pass's come later.
        self._can_time = True
        self._has_spread = False

    def reasons_to_stay(self, sizes: Sizes) -> dict[str, str] | None:
        """Notes a call, and returns why it goes straight to the model, or None to plan it."""
        is_repeat, now = sizes in self._seen, time.monotonic()
        if len(self._seen) >= _MOST_SIZES:
            self._seen.clear()
        self._seen.add(sizes)
        samples = [sample for sample in list(self._samples) if now < sample.expires]
        # What is no larger than an input that stays, stays. Any other size that repeats is planned.
        for sample in reversed(samples):
            if sample.reasons is not None and sample.growth(sizes) == 1 and sample.sizes != sizes:
                return dict(sample.reasons)
        near = [sample for sample in samples if _are_near(sizes, sample.sizes)]
        reason = None if is_repeat or not near else self._reason(near, sizes)
        if reason and any(self._is_safe(sample, sizes) for sample in reversed(near)):
            return {"forward": reason}
        return None

    def _reason(self, samples: list[_Sample], sizes: Sizes) -> str | None:
        """Compares the two ways. Of two timings the lower counts, because noise only slows."""
        samples = ([sample for sample in samples if sample.was_searched] or samples)[-_TIMINGS:]
        spread = median_low(s.spread * _scale(sizes, s.sizes) for s in samples)
        spread += median_low(self._overheads)
        plain = [(own, seconds) for own, seconds in list(self._plain) if _are_near(sizes, own)]
        timed = [seconds * _scale(sizes, own) for own, seconds in plain[-_TIMINGS:]]
        forecast = samples[-1].local * _scale(sizes, samples[-1].sizes)
        local = median_low(timed or [forecast])
        if not samples[-1].was_spread:  # The planner would go by its forecast, and stay again.
            local = min(local, forecast)
        if spread >= WORTH_SPREADING * local:
            return _NOT_WORTH_PLANNING
        is_doubtful = self._can_time and not timed and local < CLEAR_GAIN * spread
        has_tried = any(sample.was_spread for sample in samples)
        return _BEING_TIMED if is_doubtful and has_tried else None

    def _is_safe(self, sample: _Sample, sizes: Sizes) -> bool:
        """Says whether the plain model has room, and draws the masks that a recorded call would.

        Values are taken to grow with the square of the input, as attention's do.
        """
        factor = sample.growth(sizes) ** 2
        has_room = sample.peak * factor <= _MEMORY_SHARE * free_memory(sample.device)
        return has_room and sample.largest * factor <= dropout.LARGEST_DRAWN_MASK

    def note_plain(self, sizes: Sizes, seconds: float) -> None:
        """Learns from a call that went straight to the model."""
        if self._can_time:
            self._plain.append((sizes, seconds))

    def note_recorded(self, sizes: Sizes, context: Context, device: torch.device) -> None:
        """Learns from a recorded call, which the plain model would have computed on `device`."""
        plans, report = context.plans, context.report
        graphs = [p.segment.program.graph for plan in plans for p in plan.placements]
        nodes = [node for graph in graphs for node in graph]
        values = (math.prod(node.shape) for node in nodes if node.op != WEIGHT)
        self._can_time &= device.type == "cpu" and not any(node.grad for node in nodes)
        estimate = sum(plan.overhead for plan in plans)
        spans = (span for span in report._trace.spans if span.name in ("record", "plan"))
        overhead = sum(span.end - span.start for span in spans)
        # The first call also probes the workers, and tries each kind of op.
        most = _MOST_OVERHEAD if self._overheads else _LEAST_OVERHEAD
        self._overheads.append(min(max(overhead, _LEAST_OVERHEAD * estimate), most * estimate))
        was_spread = not all(plan.is_local for plan in plans)
        # The first call that is spread also sends the weights.
        is_timed = was_spread and self._has_spread and self._can_time
        self._has_spread |= was_spread
        self._seen.add(sizes)
        sample = _Sample(
            sizes,
            local=sum(plan.local_seconds for plan in plans),
            spread=report.seconds - overhead if is_timed else _spread_seconds(plans),
            was_spread=was_spread,
            was_searched=not any(isinstance(plan, UnsearchedPlan) for plan in plans),
            largest=max([*values, *map(math.prod, sizes)], default=0),
            peak=sum(map(plain_peak, graphs)),
            device=device,
            reasons=report.on_master if all(plan.is_settled for plan in plans) else None,
            expires=time.monotonic() + LIFETIME_SECONDS,
        )
        self._samples.append(sample)


def _spread_seconds(plans: list[Plan]) -> float:
    """Returns the forecast of a call's best way with workers, whether or not it took that.

    It is infinite if there is none, as for a call with too little arithmetic to be worth sending.
    """
    seconds, has_way = 0.0, False
    for plan in plans:
        if isinstance(plan, UnsearchedPlan):
            seconds, has_way = seconds + plan.ideal_seconds, True
        elif forecasts_of(placements := plan.refused or plan.placements):
            seconds, has_way = seconds + total_seconds(placements), True
        else:
            seconds += plan.local_seconds
    return seconds if has_way else math.inf


def _scale(sizes: Sizes, known: Sizes) -> float:
    """Returns how many times the work of a known call a call with these sizes is taken to be."""
    new, old = (max(sum(map(math.prod, shapes)), 1) for shapes in (sizes, known))
    return new / old


def _are_near(sizes: Sizes, known: Sizes) -> bool:
    return 1 / _NEAR_RATIO <= _scale(sizes, known) <= _NEAR_RATIO
