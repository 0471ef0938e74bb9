"""One step of all of a segment's tiles: who gets which, and what their timings teach."""

import contextlib
import time
from collections import defaultdict
from collections.abc import Callable, Iterator
from typing import Any

from add_package.broker.jobs import Result
from add_package.broker.tile_map import TileMap
from add_package.errors import Error, WorkerLost
from add_package.execution.context import Context
from add_package.execution.dispatch import Dispatch
from add_package.execution.lineage import Lineage
from add_package.execution.scheduler import Scheduler
from add_package.planning.plan import Calibration, Placement
from add_package.reporting.progress import Progress
from add_package.tiling.execute import Tensors
from add_package.tiling.program import Tile
from add_package.wire.tensors import decode

# Over a link that has not been measured, weights are not overdue before they could cross this one.
_SLOW_BYTES_PER_SECOND = 2e6


class TileTooLarge(Error):
    """A tile did not fit. The planner has been told, and will now make smaller ones."""


class StageRunner:
    def __init__(
        self, context: Context, step: Placement, lineage: Lineage, calibration: Calibration | None
    ) -> None:
        assert step.forecast
        self._context, self._step, self._lineage, self._calibration = (
            context,
            step,
            lineage,
            calibration,
        )
        self._program, self._forecast = step.segment.program, step.forecast
        self._size = self._forecast.footprint
        # Seconds of computing so far: by tile, and by worker id with its share of the steps' work.
        self._invested: dict[Tile, float] = defaultdict(float)
        self._took: dict[str, float] = defaultdict(float)
        self._load: dict[str, float] = defaultdict(float)
        self._seconds = 0.0
        self._is_disturbed = False

    @contextlib.contextmanager
    def one_pass(self, name: str, steps: int, *, is_last: bool) -> Iterator[None]:
        started, self._done = time.perf_counter(), 0
        self._progress = Progress(name, steps * len(self._program.tiles), "tile")
        self._preloads = Dispatch[None](
            self._context.transport, self._context.report, lambda *_: None
        )
        try:
            yield
        finally:
            self._progress.close()
            self._preloads.abandon()
        self._seconds += time.perf_counter() - started
        if is_last:
            self._learn()

    def run(
        self,
        step: int,
        job: Callable[[Tile], dict[str, Any]],
        accept: Callable[[Tile, Result, dict[str, Tensors]], None],
    ) -> None:
        transport = self._context.transport
        tile_map = self._tile_map(step)
        dealer = None
        if (
            len(self._program.schedule) == 1
            and self._lineage.shares_weights
            and self._context.planner.profiler.workers_keep_state
        ):
            dealer = Scheduler(
                self._forecast,
                lambda: {w.id for w in transport.workers if w.ready and not w.is_relief},
                self._context.planner.profiler.are_alike(self._forecast.tile_seconds.values()),
            )

        def orders() -> Iterator[tuple[tuple[Tile, str | None], dict[str, Any]] | None]:
            for tile in self._program.tiles:
                pin = None
                if dealer:
                    while not (dealt := dealer.deal())[0]:
                        yield None
                    pin = dealt[1]
                fields = job(tile)
                fields["pin"], fields["tile_map"] = pin or fields["pin"], tile_map
                yield (tile, fields["pin"]), fields
            for fields in self._lineage.preloads(step):
                self._preloads.start(None, fields)

        def receive(label: tuple[Tile, str | None], result: Result) -> None:
            tile, pin = label
            if "free_memory" in result.body:
                self._shrink(result.worker_name, result.body["free_memory"])
            assert result.payload
            if dealer:
                dealer.note_done(pin)
            self._note(tile, pin, result)
            tile_map.done[tile] = result.worker_name
            accept(tile, result, decode(result.payload))

        dispatch = Dispatch(
            transport,
            self._context.report,
            receive,
            job_bytes=self._size.inputs + self._size.outputs,
            head_start=self._head_start(),
            on_wait=lambda: self._progress.show(self._done),
        )
        try:
            with self._context.report._trace.span(tile_map.title):
                dispatch.run(orders())
        except WorkerLost:
            poorest = min(self._forecast.tiles, key=lambda profile: profile.memory)
            if self._size.peak < poorest.memory / 8:
                raise
            self._shrink(poorest.name, poorest.memory)  # It was killed for its memory, most likely.

    def _tile_map(self, step: int) -> TileMap:
        program, split = self._program, self._step.segment.split
        stages = len(program.stages)
        title = f"{'forward' if step < stages else 'backward'} by {split}"
        if stages > 1:
            title += f", stage {program.schedule[step] + 1} of {stages}"
        is_picture = split == "space" and len(program.grid) > 1
        return TileMap(title, program.tiles, program.grid[-1] if is_picture else None)

    def _shrink(self, worker: str, free: int) -> None:
        """The planner leaves half of a worker's memory to spare, so tiles will at least halve."""
        peak = self._size.peak
        self._context.planner.profiler.limit_memory(worker, min(peak - 1, max(free, peak // 4)))
        raise TileTooLarge

    def _head_start(self) -> float:
        """Another worker would have to replay the tile. And its own may be getting the weights."""
        journeys = self._context.planner.profiler.straggler_seconds(
            self._forecast.tiles, self._size.weights
        )
        return journeys + max(self._invested.values(), default=0)

    def _note(self, tile: Tile, pin: str | None, result: Result) -> None:
        self._done += 1
        self._lineage.note(tile, result)
        worker, seconds = result.worker_id, result.body["seconds"]
        self._context.report._computed += seconds
        self._context.report._transferred += result.body.get("fetch_seconds", 0)
        if result.body["replayed"]:
            self._is_disturbed = True
        elif len(self._program.schedule) > 1:
            self._invested[tile] += seconds
        self._took[worker] += seconds
        self._load[worker] += self._forecast.loads[tile] / len(self._program.schedule)
        if pin and pin != worker and result.is_twin:
            self._is_disturbed = True
            self._context.planner.profiler.note_straggler(pin)

    def _learn(self) -> None:
        timings = {
            profile: (self._load[profile.id] * seconds, self._took[profile.id])
            for profile, seconds in self._forecast.compute_seconds.items()
            if profile.id in self._took
        }
        if not self._is_disturbed:
            self._context.planner.profiler.note(timings)
            if self._calibration:
                self._calibration.note(self._step, self._seconds, timings)
        self._is_disturbed = True  # A second backward pass teaches nothing.
