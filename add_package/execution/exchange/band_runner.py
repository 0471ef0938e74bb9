"""Keeps each band's jobs in flight, and starts a band again when it is lost or falls silent."""

import time
import weakref
from collections import Counter, deque
from collections.abc import Callable, Generator, Iterator, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

from add_package.broker.messages import DEFAULT_REPLAYS
from add_package.broker.submission import Reply, Submission
from add_package.broker.tile_map import TileMap
from add_package.errors import WorkerLost
from add_package.execution.context import Context
from add_package.execution.dispatch import Dispatcher
from add_package.execution.exchange.messages import (
    SLICE_SECONDS,
    Attempt,
    BandJob,
    BandLost,
    as_parcels,
)
from add_package.execution.feedback import Feedback
from add_package.execution.messages import NoMemory
from add_package.execution.run_blobs import RunBlobs
from add_package.planning.plan import Placement, Plan
from add_package.recording.snapshots import Snapshot
from add_package.tiling.exchange.band import Parcel
from add_package.tiling.exchange.routes import PieceId, routes_of
from add_package.tiling.exchange.stages import Exchange
from add_package.tiling.execute import Tensors
from add_package.wire.blob import Blob
from add_package.wire.signing import new_id
from add_package.wire.tensors import decode, encode

# A worker has a band's next job at hand while it computes one, so it never waits for the master.
_JOBS_IN_FLIGHT = 2
# A band that starts again this often without getting any further than before never will.
_MOST_RESTARTS = 10

# Makes the blob of some parcels for a band. It is called again for each attempt.
Feed = Callable[[], Blob]

_exchange_blobs: weakref.WeakKeyDictionary[Exchange, Blob] = weakref.WeakKeyDictionary()


class BandOutput(NamedTuple):
    """What one job of a band has brought that the master did not have."""

    worker_name: str
    parcels: list[Parcel]
    weight_gradients: Tensors


@dataclass
class _Band:
    """A band, as the master knows it."""

    number: int
    attempt: Attempt
    # All that the master gives it, in both passes, and what this attempt has yet to get.
    feeds: list[Feed] = field(default_factory=list)
    unsent: deque[Feed] = field(default_factory=deque)
    forward_feeds: int = 0
    # What the master still lacks of this pass. None stands for the band's last word.
    lacking: set[PieceId | None] = field(default_factory=set)
    # This attempt's jobs: how many there have been, and those without an answer.
    jobs: int = 0
    in_flight: set[Submission] = field(default_factory=set)
    is_running: bool = True
    heard_at: float = 0.0
    seconds: float = 0.0
    # The furthest that any attempt has got, and the restarts and crashes since then.
    progress: int = 0
    restarts: int = 0
    crashes: list[str] = field(default_factory=list)


class BandRunner:
    """Drives all bands of one run through its passes."""

    def __init__(
        self,
        context: Context,
        placement: Placement,
        weights: dict[int, Snapshot],
        plan: Plan | None,
    ) -> None:
        exchange, forecast = placement.segment.exchange, placement.forecast
        assert exchange and forecast
        self._context, self._placement = context, placement
        self._transport, self._report = context.transport, context.report
        self._profiler, self._forecast = context.planner.profiler, forecast
        self._blobs = RunBlobs(context, placement.segment.program, weights)
        self._weights = self._blobs.weight_set()
        if exchange not in _exchange_blobs:
            _exchange_blobs[exchange] = encode(exchange.to_data())
        self._exchange = _exchange_blobs[exchange]
        self._feedback = Feedback(context, placement, plan)
        self._units = sum(unit.stage > 0 for band in routes_of(exchange).units for unit in band)
        workers = {tiles[0][0]: profile.id for profile, tiles in forecast.tiles.items()}
        self._bands = [_Band(n, Attempt(workers[n], new_id())) for n in range(exchange.bands)]
        self._has_backward, self._has_gone_back = placement.segment.program.has_backward, False
        self._longest_job = SLICE_SECONDS

    def run(
        self, is_backward: bool, feeds: Sequence[list[Feed]], wanted: Sequence[set[PieceId]]
    ) -> Generator[BandOutput, None, None]:
        """Runs one pass. Each band gets its `feeds`, and returns each `wanted` piece once."""
        self._begin(is_backward, feeds, wanted)
        name = "backward" if is_backward else "forward"
        self._tile_map = TileMap(f"{name} by space, in bands", range(len(self._bands)), 1)
        dispatcher = self._dispatcher = Dispatcher(self._transport, self._report)
        self._progress = self._context.progress(name, self._placement, self._units)
        is_last = is_backward or not self._has_backward
        try:
            with (
                self._progress,
                self._feedback.one_pass(is_last),
                self._report._trace.span(self._tile_map.title),
            ):
                while any(band.lacking for band in self._bands):
                    for band in self._bands:
                        while band.is_running and len(band.in_flight) < _JOBS_IN_FLIGHT:
                            self._submit(band)
                    for submission, reply, _ in dispatcher.receive():
                        yield from self._note(submission, reply)
                    self._move_a_straggler()
                    self._progress.show()
                for band in self._bands if is_last else ():
                    self._feedback.note(band.attempt.worker, band.seconds, 1)
        except BaseException:
            # Only a failed pass cancels its jobs. After a good one, those that are left do nothing,
            # but their workers count them, and would miss them in the next pass.
            dispatcher.cancel()
            raise

    def _begin(
        self, is_backward: bool, feeds: Sequence[list[Feed]], wanted: Sequence[set[PieceId]]
    ) -> None:
        self._is_backward = is_backward
        for band, own, pieces in zip(self._bands, feeds, wanted, strict=True):
            band.in_flight, band.lacking, band.is_running = set(), {*pieces, None}, True
            if self._has_gone_back:  # The earlier backward pass has used up the band's state.
                del band.feeds[band.forward_feeds :]
                band.progress = 0
                self._new_attempt(band, band.attempt.worker)
            band.feeds += own
            band.unsent += own
            band.forward_feeds += 0 if is_backward else len(own)
        self._has_gone_back = is_backward

    def _submit(self, band: _Band) -> None:
        given, blobs = band.unsent.popleft()() if band.unsent else None, self._blobs
        job = BandJob(
            program=blobs.program.ref,
            manifest=self._weights.manifest.ref,
            precision=blobs.precision,
            wire=blobs.wire,
            run=blobs.run.digest,
            exchange=self._exchange.ref,
            band=band.number,
            attempts=[other.attempt for other in self._bands],
            number=band.jobs,
            is_backward=self._is_backward,
            given=given.ref if given else None,
            has_more=bool(band.unsent),
        )
        submission = Submission(
            job,
            inputs=[given] if given else [],
            shared=[self._exchange, *blobs.shared(self._weights, 1)],
            keep_alive=[blobs.run],
            pin=band.attempt.worker or None,
            tile_map=self._tile_map,
        )
        band.heard_at = band.heard_at if band.in_flight else time.monotonic()
        band.jobs += 1
        band.in_flight.add(submission)
        self._dispatcher.submit(submission)

    def _note(self, submission: Submission, reply: Reply) -> Iterator[BandOutput]:
        """Acts on a job's reply, and yields what it has brought."""
        assert isinstance(submission.job, BandJob)
        band, result = self._bands[submission.job.band], reply.result
        if submission not in band.in_flight:  # Its attempt has been given up.
            return
        band.in_flight.remove(submission)
        if isinstance(result, NoMemory):
            raise self._feedback.too_large(reply.worker_name, result.free_bytes)
        if isinstance(result, BandLost):
            band.crashes += submission.crashes.values()
            self._restart(band, reply.worker_id)
            return
        seconds, tiles = result.seconds - band.seconds, result.progress - band.progress
        self._feedback.count_job(reply, max(seconds, 0), max(tiles, 0))
        self._report.bytes_between_workers += result.border_bytes
        self._longest_job = max(self._longest_job, reply.compute_seconds)
        band.heard_at, band.seconds = time.monotonic(), result.seconds
        if result.progress > band.progress:
            band.progress, band.restarts, band.crashes = result.progress, 0, []
            done = sum(other.progress for other in self._bands) - self._units * self._is_backward
            self._progress.add(done - self._progress.done, reply.worker_name)
        if result.is_blocked and not submission.job.has_more:
            self._call_finished_bands()
        assert reply.payload
        decoded, sums = decode(reply.payload)
        parcels = [p for p in as_parcels(decoded) if p.is_gradient == self._is_backward]
        parcels = [parcel for parcel in parcels if parcel.piece in band.lacking]
        band.lacking.difference_update(parcel.piece for parcel in parcels)
        is_last_word = result.has_sums if self._is_backward else result.is_done
        yield BandOutput(reply.worker_name, parcels, sums if None in band.lacking else {})
        if is_last_word:
            band.lacking.discard(None)
            self._tile_map.note_done(band.number, reply.worker_name)
        band.is_running = not result.is_done

    def _call_finished_bands(self) -> None:
        """Sends each finished band a job with the current attempts, which shows that it lives.

        A band that is blocked may be waiting for their borders.
        """
        for band in self._bands:
            if not (band.is_running or band.in_flight):
                self._submit(band)

    def _move_a_straggler(self) -> None:
        """Moves a band whose worker has been silent for longer than it takes to start again."""
        now, live = time.monotonic(), {w.id for w in self._transport.workers if w.ready}
        # A worker's first job may still be fetching weights, and each job computes a whole tile.
        sizes = self._forecast.tiles, self._forecast.footprint.weights
        patience = self._profiler.straggler_seconds(*sizes) + 2 * self._longest_job
        patience += 2 * max(self._forecast.tile_seconds.values())
        silent = [
            band
            for band in self._bands
            if band.in_flight and now - band.heard_at > (patience + band.seconds) * 2**band.restarts
        ]
        bands_of = Counter(band.attempt.worker for band in self._bands)
        # Only a worker that answers is better than one that does not.
        answering = {
            band.attempt.worker
            for band in self._bands
            if band.progress and (not band.in_flight or now - band.heard_at < 2 * self._longest_job)
        }
        if others := (answering & live) - {band.attempt.worker for band in silent}:
            for band in silent[:1]:
                self._profiler.note_straggler(band.attempt.worker)
                self._restart(band, min(others, key=bands_of.__getitem__))

    def _restart(self, band: _Band, worker: str) -> None:
        if len(band.crashes) > DEFAULT_REPLAYS or band.restarts >= _MOST_RESTARTS:
            causes = "; ".join(dict.fromkeys(band.crashes)) or "its state was lost each time"
            raise WorkerLost(
                f"A part of the image was started {band.restarts + 1} times in vain: {causes}. "
                "If memory ran out, use a smaller tile."
            )
        band.restarts += 1
        self._report.retries += 1
        self._dispatcher.cancel(band.in_flight)
        self._new_attempt(band, worker)
        self._call_finished_bands()

    def _new_attempt(self, band: _Band, worker: str) -> None:
        band.attempt, band.unsent = Attempt(worker, new_id()), deque(band.feeds)
        band.jobs, band.in_flight, band.is_running, band.seconds = 0, set(), True, 0.0
        self._feedback.is_disturbed = True
