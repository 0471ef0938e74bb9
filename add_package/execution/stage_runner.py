"""Runs one phase of all of a run's tiles, and tells the planner what their timings show."""

import contextlib
import math
from collections import defaultdict
from collections.abc import Callable, Iterator
from typing import NamedTuple

from add_package.broker.submission import Reply, Submission
from add_package.broker.tile_map import TileMap
from add_package.execution.context import Context
from add_package.execution.dispatch import Dispatcher
from add_package.execution.feedback import Feedback
from add_package.execution.lineage import Lineage
from add_package.execution.messages import NoMemory
from add_package.execution.scheduler import ANY_WORKER, Scheduler
from add_package.execution.warm_up import warm_up_of
from add_package.planning.plan import Placement, Plan
from add_package.tiling.execute import Tensors
from add_package.tiling.program import Tile
from add_package.wire.tensors import decode

# Phases that take longer than this on average gain nothing from being follow-ups.
_QUICK_PHASE_SECONDS = 0.3
# A follow-up that takes longer than this is sent again, as if its worker had not got it.
_LONGEST_PHASE_SECONDS = 4.0

# Tiles whose way to a worker takes this share of their computing are always sent ahead.
_NOTABLE_FETCH_SHARE = 0.2
# Calls that lack some workers are not judged, for this many times as long as weights should take.
_WARM_UP_RATIO = 3


class TileOutput(NamedTuple):
    """What one phase of one tile has computed."""

    tile: Tile
    reply: Reply
    values: Tensors
    weight_gradients: Tensors


class StageRunner:
    """Sends the jobs of one run's phases, and yields their outputs as they come."""

    def __init__(
        self,
        context: Context,
        placement: Placement,
        lineage: Lineage,
        plan: Plan | None,
    ) -> None:
        """`plan` is given if this run is the one whose timings should correct it."""
        assert placement.forecast
        self._context, self._placement, self._lineage = context, placement, lineage
        self._feedback = Feedback(context, placement, plan)
        self._transport, self._report = context.transport, context.report
        self._profiler = context.planner.profiler
        self._program, self._forecast = placement.segment.program, placement.forecast
        self._patience = self._profiler.straggler_seconds(
            self._forecast.tiles, self._forecast.footprint.weights
        )
        phases = len(self._program.schedule)
        is_quick = self._program.barriers and self._forecast.compute / phases < _QUICK_PHASE_SECONDS
        # How long a job that goes straight to its worker may take, or 0 if all go through Redis.
        self.follow_up_seconds = self._patience + _LONGEST_PHASE_SECONDS if is_quick else 0.0
        self._warm_up = warm_up_of(context) if self._forecast.warms_up else None
        self._manifest = lineage.weights[self._program.tiles[0]].manifest.ref.digest
        self._remote = {profile.id for profile in self._forecast.tiles if profile.is_remote}
        # What a replay of each tile would cost: the seconds that it has computed so far.
        self._invested: dict[Tile, float] = defaultdict(float)

    @contextlib.contextmanager
    def one_pass(self, name: str, phases: int, *, is_last: bool) -> Iterator[None]:
        """Encloses the calls of `run` for one pass. An error or Ctrl-C cancels all its jobs."""
        tiles = phases * len(self._program.tiles)
        self._progress = self._context.progress(name, self._placement, tiles)
        self._preloads = self._dispatcher = Dispatcher(self._transport, self._report)
        try:
            with self._progress, self._feedback.one_pass(is_last):
                yield
        finally:
            self._dispatcher.cancel()
            self._preloads.cancel()

    def run(
        self, phase: int, jobs: Iterator[Submission], meanwhile: Callable[[], None] | None = None
    ) -> Iterator[TileOutput]:
        """Sends `jobs`, one for each tile in order, and yields the outputs in any order.

        It takes a job from `jobs` only when it can send it, so tiles are cut as they are needed.
        It calls `meanwhile` once all are sent.
        """
        footprint, self._tile_map = self._forecast.footprint, self._new_tile_map(phase)
        # A backup would have to replay its tile, and the original may still be getting weights.
        patience = self._patience + max(self._invested.values(), default=0)
        job_bytes: float = footprint.inputs + footprint.outputs
        is_near = self._forecast.fetch_share < _NOTABLE_FETCH_SHARE
        if self._forecast.compression and is_near and len(self._program.schedule) == 1:
            job_bytes = math.inf  # Compressing all tiles at once would hold up the first ones.
        dispatcher = self._dispatcher = Dispatcher(
            self._transport, self._report, job_bytes, patience
        )
        self._send_weights_ahead()
        scheduler = self._scheduler = self._new_scheduler()
        # The tile of each job in flight, and the worker that it was meant for.
        self._assigned: dict[Submission, tuple[Tile, str | None]] = {}
        with self._report._trace.span(self._tile_map.title):
            for tile in self._program.tiles:
                while (pin := scheduler.assign(self._able()) if scheduler else ANY_WORKER) is None:
                    yield from self._receive()
                submission = next(jobs)
                submission.pin, submission.tile_map = pin or submission.pin, self._tile_map
                submission.follow_up_seconds = self.follow_up_seconds
                self._assigned[submission] = tile, submission.pin
                dispatcher.submit(submission)
                while dispatcher.is_full:
                    yield from self._receive()
            for submission in self._lineage.preload_jobs(phase):
                self._preloads.submit(submission)
            if meanwhile:
                meanwhile()
            while dispatcher:
                yield from self._receive()
                dispatcher.race_stragglers()

    def _receive(self) -> Iterator[TileOutput]:
        """Yields the next tile's output, if one comes within a moment."""
        self._progress.show()
        for submission, reply, is_backup in self._dispatcher.receive():
            tile, pin = self._assigned.pop(submission)
            if isinstance(reply.result, NoMemory):
                raise self._feedback.too_large(reply.worker_name, reply.result.free_bytes)
            if self._scheduler:
                self._scheduler.note_done(pin)
            if is_backup and pin and pin != reply.worker_id:
                self._feedback.is_disturbed = True
                self._profiler.note_straggler(pin)
            self._note(tile, reply)
            assert reply.payload
            yield TileOutput(tile, reply, *decode(reply.payload))

    def _new_scheduler(self) -> Scheduler | None:
        """Returns None where the tiles stay with the workers that the plan has given them."""
        is_free = len(self._program.schedule) == 1 and self._lineage.shares_weights
        if not (is_free and self._transport.keeps_state):
            return None
        are_alike = self._profiler.are_alike(self._forecast.tile_seconds.values())
        # From one list, the last tiles go to workers that are free, which then wait for them.
        are_alike &= self._forecast.fetch_share < _NOTABLE_FETCH_SHARE
        return Scheduler(self._forecast, self._live(), are_alike and not self._cold())

    def _send_weights_ahead(self) -> None:
        """Starts the background transfer to the workers that lack this run's weights."""
        if warm_up := self._warm_up:
            lineage, tile = self._lineage, self._program.tiles[0]
            preloads = [lineage.preload_job(worker, tile, 1) for worker in self._cold()]
            warm_up.send(lineage.program_digest, self._manifest, preloads)
            excused = _WARM_UP_RATIO * self._patience
            self._feedback.lacks_workers = warm_up.has_waited_less(lineage.program_digest, excused)

    def _cold(self) -> set[str]:
        """Returns the workers that still wait for their weights."""
        return self._remote - self._warm_up.warm(self._manifest) if self._warm_up else set()

    def _able(self) -> set[str]:
        return self._live() - self._cold()

    def _live(self) -> set[str]:
        return {w.id for w in self._transport.workers if w.is_available}

    def _new_tile_map(self, phase: int) -> TileMap:
        program, split = self._program, self._placement.segment.split
        stages = len(program.stages)
        title = f"{'forward' if phase < stages else 'backward'} by {split}"
        if stages > 1:
            title += f", stage {program.schedule[phase] + 1} of {stages}"
        is_picture = split == "space" and len(program.grid) > 1
        return TileMap(title, program.tiles, program.grid[-1] if is_picture else None)

    def _note(self, tile: Tile, reply: Reply) -> None:
        """Enters a finished job in the report, the lineage and the timings."""
        worker, phases = reply.worker_id, len(self._program.schedule)
        self._progress.add(worker=reply.worker_name)
        self._tile_map.note_done(tile, reply.worker_name)
        self._feedback.count_job(reply, reply.compute_seconds)
        if reply.result.replayed:
            self._feedback.is_disturbed, holder = True, self._lineage.holders.get(tile)
            if self._transport.keeps_state and all(w.id != holder for w in self._transport.workers):
                self._report.retries += 1
        elif phases > 1:
            self._invested[tile] += reply.compute_seconds
        self._lineage.holders[tile] = worker
        self._feedback.note(worker, reply.compute_seconds, self._forecast.loads[tile] / phases)
