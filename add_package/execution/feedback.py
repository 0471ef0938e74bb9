"""Tells the report and the planner what one run has shown: its timings, and a lack of memory."""

import contextlib
import time
from collections import defaultdict
from collections.abc import Iterator

from add_package.broker.submission import Reply
from add_package.errors import Error, WorkerLost
from add_package.execution.context import Context
from add_package.planning.plan import Placement, Plan, total_seconds
from add_package.planning.profiler import WorkerProfile
from add_package.wire.compression import Compression

# A worker that dies of a tile which needs more than this share of its memory was most likely killed
# for that memory.
_SUSPICIOUS_SHARE = 1 / 8
# The links are timed again once a run takes this many times what its forecast allows for the
# computing that it did, and this much longer.
_LATE_RATIO, _LATE_SECONDS = 1.5, 0.3
# Workers that compute in less than this share of their forecast were busy when they were probed.
# Their links then looked slow too, and zlib would waste the master's time.
_EARLY_SHARE = 0.75


class TileTooLarge(Error):
    """A tile did not fit. The profiler has been told, so the next plan has smaller ones."""


class Feedback:
    """Collects the timings of one run, over its passes."""

    def __init__(self, context: Context, placement: Placement, plan: Plan | None) -> None:
        """`plan` is given if this run is the one whose timings should correct it."""
        assert placement.forecast
        self._placement, self._forecast = placement, placement.forecast
        self._report, self._profiler = context.report, context.planner.profiler
        self._plan = plan
        # What each worker has spent on computing, and how many typical tiles' worth it has done.
        self._took: dict[str, float] = defaultdict(float)
        self._load: dict[str, float] = defaultdict(float)
        self._seconds = 0.0
        # Whether a replay or a race has made the timings useless.
        self.is_disturbed = False
        # Whether some workers still wait for their weights, so that later calls will differ.
        self.lacks_workers = False
        self._has_learnt = False

    @contextlib.contextmanager
    def one_pass(self, is_last: bool) -> Iterator[None]:
        """Times a pass. After the last one, the planner learns from the timings."""
        self._profiler.leave_room()
        started = time.perf_counter()
        try:
            yield
        except WorkerLost as error:
            poorest = min(self._forecast.tiles, key=lambda profile: profile.memory)
            if self._forecast.footprint.peak < poorest.memory * _SUSPICIOUS_SHARE:
                raise
            raise self.too_large(poorest.name, poorest.memory) from error
        self._seconds += time.perf_counter() - started
        if is_last and not (self.lacks_workers or self._has_learnt):
            self._has_learnt = True  # A second backward pass shows nothing new.
            self._learn()

    def count_job(self, reply: Reply, computed: float, tiles: int = 1) -> None:
        """Enters a finished job in the report, with the seconds in which it really computed.

        A band's job is a time slice, so it counts as many times as it has computed `tiles`.
        """
        report, name = self._report, reply.worker_name
        if tiles:
            report.jobs_by_worker[name] = report.jobs_by_worker.get(name, 0) + tiles
        report._computed += computed
        report._transferred += reply.fetch_seconds

    def note(self, worker: str, seconds: float, load: float) -> None:
        """Notes that a worker took these seconds for that many typical tiles."""
        self._took[worker] += seconds
        self._load[worker] += load

    def too_large(self, worker: str, free: int) -> TileTooLarge:
        """Lowers a worker's memory. The planner uses half of that, so tiles will at least halve."""
        peak = self._forecast.footprint.peak
        self._profiler.limit_memory(worker, min(peak - 1, max(free, peak // 4)))
        return TileTooLarge("A tile did not fit, so its run starts again in smaller tiles.")

    def _learn(self) -> None:
        """Gives the profiler and the calibration each worker's time, as forecast and as it was."""
        timings = {
            profile: (self._load[profile.id] * seconds, self._took[profile.id])
            for profile, seconds in self._forecast.compute_seconds.items()
            if profile.id in self._took
        }
        plan, placement = self._plan, self._placement
        is_warm = not plan or plan.calibration.is_warm(placement)
        if not self.is_disturbed:
            self._correct_speeds(timings, is_warm)
        if not plan:
            return
        whole = plan.overhead + total_seconds(plan.placements) * self._seconds / placement.seconds
        plan.record.note_spread(whole, self._profiler.profiles(), is_disturbed=self.is_disturbed)
        self._question_links(is_warm, is_calibrated=bool(plan.calibration.compute))
        if not self.is_disturbed:
            plan.calibration.note(placement, self._seconds, timings)

    def _correct_speeds(
        self, timings: dict[WorkerProfile, tuple[float, float]], is_warm: bool
    ) -> None:
        """Skips new shapes of tiles, whose one-time costs would unsettle the workers' shares."""
        if is_warm:
            self._profiler.note(timings)
        elif self._plan and not self._plan.record.spread:
            # In a first call, the center's workers share its cores with the hashing of weights.
            remote = {profile: own for profile, own in timings.items() if profile.is_remote}
            self._profiler.note(remote or timings)

    def _question_links(self, is_warm: bool, is_calibrated: bool) -> None:
        """Has the links timed again, if this run suggests that they are slower or faster."""
        forecast, computed = self._forecast, max(self._took.values(), default=0)
        allowed = _LATE_RATIO * (forecast.seconds - forecast.compute + computed)
        if is_warm and self._seconds > allowed + _LATE_SECONDS:
            self._profiler.doubt_links()
        is_early = computed < _EARLY_SHARE * forecast.compute and not is_calibrated
        if is_early and forecast.compression == Compression.DEFLATE:
            self._profiler.doubt_links(at_once=True)
