"""Remembers what each phase of each tile was given, and makes the tiles' jobs from that.

With its lineage, any worker can redo any phase of a tile, as with Spark's RDDs. That one mechanism
serves a worker that is lost, one that is busy, one that is short of memory, and `retain_graph`.
"""

from collections.abc import Collection

from add_package.broker.submission import KeepAlive, Submission
from add_package.execution.context import Context
from add_package.execution.messages import PreloadJob, TileJob, history_blob
from add_package.execution.run_blobs import RunBlobs
from add_package.planning.plan import Placement
from add_package.recording.snapshots import Snapshot
from add_package.tiling.program import Tile
from add_package.wire.blob import Blob
from add_package.wire.tensors import memory_order

# Weights or gradients of this size travel in a job of their own, beside the tiles. On gigabit they
# then take a few times as long as an empty job does.
WORTH_A_JOB_BYTES = 1 << 20
# All weights should have arrived after this share of the forward stages. The rest is slack.
_PRELOADING_SHARE = 0.6


class Lineage:
    """The history of one run's tiles, from their forward pass to their last backward pass."""

    def __init__(self, context: Context, placement: Placement, weights: dict[int, Snapshot]):
        segment, forecast = placement.segment, placement.forecast
        assert forecast
        program = self.program = segment.program
        self._blobs, self._snapshots = RunBlobs(context, program, weights), weights
        self._history: dict[Tile, list[Blob]] = {tile: [] for tile in program.tiles}
        # How many stages have had their weights sent ahead.
        self._preloaded = 0
        self.compression = forecast.compression
        self.shares_weights = segment.split != "channel"
        self.has_one_tile_per_worker = all(len(own) == 1 for own in forecast.tiles.values())
        # The id of the worker that holds each tile's state. A tile that keeps state, or has its
        # own part of the weights, starts where it is planned.
        self.holders: dict[Tile, str] = {}
        if len(program.schedule) > 1 or not self.shares_weights:
            self.holders = {t: p.id for p, own in forecast.tiles.items() for t in own if p.id}
        if self.shares_weights:
            self.weights = dict.fromkeys(program.tiles, self._blobs.weight_set())
        else:
            self.weights = {
                t: self._blobs.weight_set(program.layout(t).held) for t in program.tiles
            }

    def weight_order(self, value: int) -> list[int]:
        """Returns the dimensions of a weight as they lie in the master's memory."""
        return memory_order(self._snapshots[value].tensor)

    def record(self, tile: Tile, phase: int, given: Blob) -> None:
        """Notes what a phase is given, and forgets the later phases of an earlier backward pass."""
        self._history[tile][phase:] = [given]

    def tile_job(
        self,
        tile: Tile,
        phase: int,
        sum_name: KeepAlive | None = None,
        summed: Collection[int] = (),
        send_sum: bool = False,
    ) -> Submission:
        """Returns the job for a recorded phase. `TileJob` explains the other arguments."""
        weights, history = self.weights[tile], self._history[tile][: phase + 1]
        blobs, earlier = self._blobs, history_blob([blob.ref for blob in history[:-1]])
        job = TileJob(
            program=blobs.program.ref,
            manifest=weights.manifest.ref,
            precision=blobs.precision,
            wire=blobs.wire,
            compression=self.compression,
            run=blobs.run.digest,
            tile=tile,
            phase=phase,
            given=history[-1].ref,
            history=earlier.ref,
            sum_name=sum_name.digest if sum_name else b"",
            summed=tuple(summed),
            send_sum=send_sum,
        )
        return Submission(
            job,
            inputs=history[-1:],
            spare=[earlier, *history[:-1]] if phase else [],
            shared=blobs.shared(weights, phase + 1),
            keep_alive=[blobs.run, sum_name] if sum_name else [blobs.run],
            pin=self.holders.get(tile),
        )

    @property
    def program_digest(self) -> bytes:
        return self._blobs.program.ref.digest

    def preload_jobs(self, phase: int) -> list[Submission]:
        """Returns jobs that bring each worker some later weights, while it computes this phase.

        Each phase gets an equal part of them, because the next phase's job waits behind it.
        """
        program = self.program
        sizes = [sum(program.graph[v].nbytes for v in values) for values in program.stage_weights]
        due = sum(sizes) * (phase + 1) / max(_PRELOADING_SHARE * len(sizes), 1)
        first = stages = self._preloaded = max(self._preloaded, phase + 1)
        while stages < len(sizes) and sum(sizes[:stages]) < due:
            stages += 1
        if sum(sizes[first:stages]) < WORTH_A_JOB_BYTES or not program.has_backward:
            return []
        self._preloaded = stages
        by_worker = {worker: tile for tile, worker in self.holders.items()}
        return [self.preload_job(worker, tile, stages) for worker, tile in by_worker.items()]

    def preload_job(self, worker: str, tile: Tile, stages: int) -> Submission:
        """Returns a job that brings a worker the weights that a tile needs for so many stages."""
        blobs, weights = self._blobs, self.weights[tile]
        job = PreloadJob(blobs.program.ref, weights.manifest.ref, blobs.precision, stages)
        return Submission(job, shared=blobs.shared(weights, stages), pin=worker)
