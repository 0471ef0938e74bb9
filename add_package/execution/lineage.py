"""All that any worker needs to redo any step of a segment's tiles, and the jobs made from it."""

import weakref
from collections.abc import Collection
from typing import Any, NamedTuple

from add_package.broker.jobs import Hold, Result
from add_package.execution.context import Context
from add_package.planning.plan import Placement
from add_package.recording.snapshots import Snapshot
from add_package.tiling import precision
from add_package.tiling.program import Program, Tile
from add_package.tiling.regions import Region, whole
from add_package.wire.blob import Blob
from add_package.wire.tensors import encode

# Weights or gradients of this size travel in a job of their own, beside the tiles.
WORTH_A_JOB_BYTES = 1 << 20
# The share of the forward stages during which all weights should arrive.
_PRELOADING_SHARE = 0.6

_program_blobs: weakref.WeakKeyDictionary[Program, Blob] = weakref.WeakKeyDictionary()


class Bundle(NamedTuple):
    """A program and the weights that a tile of it needs."""

    program: Blob
    manifest: Blob
    weights: dict[int, Blob]
    regions: dict[int, Region]


class Lineage:
    def __init__(self, context: Context, step: Placement, snapshots: dict[int, Snapshot]) -> None:
        segment, forecast = step.segment, step.forecast
        assert forecast
        self._context, self.program = context, segment.program
        self._hold = Hold()
        self._preloaded = 0
        self._precision = precision.read()
        tiles = self.program.tiles
        # What each step of each tile was given.
        self._history: dict[Tile, list[Blob]] = {tile: [] for tile in tiles}
        # The id of the worker that holds each tile's state.
        self._holders: dict[Tile, str] = {}
        self.shares_weights = segment.split != "channel"
        # A tile that keeps state, or its own share of the weights, starts where it is planned.
        if len(self.program.schedule) > 1 or not self.shares_weights:
            self._holders = {t: m.id for m, own in forecast.tiles.items() for t in own if m.id}
        self.is_one_each = all(len(own) == 1 for own in forecast.tiles.values())
        if self.shares_weights:
            regions = {value: whole(self.program.graph[value].shape) for value in snapshots}
            self.bundles = dict.fromkeys(tiles, self._bundle(snapshots, regions))
        else:
            self.bundles = {tile: self._bundle(snapshots, self._weights_of(tile)) for tile in tiles}

    def _weights_of(self, tile: Tile) -> dict[int, Region]:
        held = self.program.layout(tile).held
        return {value: held[value] for value in self.program.weights if value in held}

    def _bundle(self, snapshots: dict[int, Snapshot], regions: dict[int, Region]) -> Bundle:
        if self.program not in _program_blobs:
            _program_blobs[self.program] = encode(self.program.to_data())
        blobs = {value: snapshots[value].blob(region) for value, region in regions.items()}
        manifest = self._context.weights.manifest(self.program, regions, blobs)
        return Bundle(_program_blobs[self.program], manifest, blobs, regions)

    def record(self, tile: Tile, step: int, given: Blob) -> None:
        """Also forgets the later steps of an earlier backward pass."""
        self._history[tile][step:] = [given]

    def job(
        self,
        tile: Tile,
        step: int,
        total: Hold | None = None,
        summed: Collection[int] = (),
        send_sum: bool = False,
    ) -> dict[str, Any]:
        """The weight gradients of the `summed` steps go to the worker's sum named `total`."""
        bundle, steps = self.bundles[tile], self._history[tile][: step + 1]
        wire = self._context.options.wire
        body = {
            "program": bundle.program.ref,
            "weights": bundle.manifest.ref,
            "precision": self._precision,
            "wire": wire and str(wire).removeprefix("torch."),
            "run": self._hold.digest,
            "tile": tile,
            "steps": [blob.ref for blob in steps],
            "sum": total and total.digest,
            "summed": list(summed),
            "send_sum": send_sum,
            "host_cache": self._context.transport.host_cache,
        }
        return {
            "kind": "tile",
            "body": body,
            "inputs": steps[-1:],
            "spare": steps[:-1],
            "shared": self._shared(bundle, step + 1),
            "holds": [self._hold, *([total] if total else [])],
            "pin": self._holders.get(tile),
        }

    def _shared(self, bundle: Bundle, stages: int) -> list[Blob]:
        values = (v for v in self.program.weights_before(stages) if v in bundle.weights)
        return [bundle.program, bundle.manifest, *(bundle.weights[value] for value in values)]

    def preloads(self, step: int) -> list[dict[str, Any]]:
        """Jobs that bring each worker its part of the later weights, while it computes this step.

        Each step gets an equal part, since the next step's job waits behind it.
        """
        program = self.program
        sizes = [sum(program.graph[v].nbytes for v in values) for values in program.stage_weights]
        due = sum(sizes) * (step + 1) / max(_PRELOADING_SHARE * len(sizes), 1)
        first = self._preloaded = max(self._preloaded, step + 1)
        while self._preloaded < len(sizes) and sum(sizes[: self._preloaded]) < due:
            self._preloaded += 1
        if sum(sizes[first : self._preloaded]) < WORTH_A_JOB_BYTES or not program.has_backward:
            self._preloaded = first
            return []
        return [
            {
                "kind": "preload",
                "body": {
                    "program": b.program.ref,
                    "weights": b.manifest.ref,
                    "stages": self._preloaded,
                },
                "shared": self._shared(b, self._preloaded),
                "pin": worker,
            }
            for worker, b in {w: self.bundles[tile] for tile, w in self._holders.items()}.items()
        ]

    def note(self, tile: Tile, result: Result) -> None:
        report, holder = self._context.report, self._holders.get(tile)
        report.jobs_by_worker[result.worker_name] = (
            report.jobs_by_worker.get(result.worker_name, 0) + 1
        )
        is_own = self._context.planner.profiler.workers_keep_state
        if (
            is_own
            and result.body["replayed"]
            and all(w.id != holder for w in self._context.transport.workers)
        ):
            report.retries += 1
        self._holders[tile] = result.worker_id
