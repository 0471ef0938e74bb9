"""Assigns a segment's tiles to workers, and predicts how long they will take.

`tiling/cost.py` gives the effort and the bytes, and each `WorkerProfile` the rates. The shares
below are rough figures, whose errors `Calibration` corrects from real timings.
"""

import heapq
from collections.abc import Iterable, Sequence
from itertools import groupby
from typing import NamedTuple

import torch

from add_package.planning.profiler import WorkerProfile
from add_package.tiling import cost
from add_package.tiling.graph import Node
from add_package.tiling.program import Program, Tile
from add_package.wire.compression import Compression

# A job costs the master this share of the latency of one that does nothing. Only the first few jobs
# of each worker count, because the master prepares the later ones while the workers compute.
_JOB_SHARE, _EXPOSED_JOBS = 0.4, 4
# A trained weight crosses the link twice in a call: itself, and then its gradient.
TRAINED_TRANSFERS = 2
# In a run with several stages, computing hides up to `HIDDEN_SHARE` of the weights' time on the
# link, but no more than `_HIDING_SHARE` of its own time.
HIDDEN_SHARE, _HIDING_SHARE = 0.6, 0.4
# Weights that take longer than this go in the background, where they can.
_WARM_UP_SECONDS = 1.0
# The share of a worker's memory that is taken to be free for the tiles that it keeps.
_KEPT_SHARE = 0.5
# A tile that was not kept replays its forward pass, which is about this share of its work.
FORWARD_SHARE = 1 / 3
# More tiles than this count as equal. Their differences even out, and each layout costs time.
_MOST_WEIGHED_TILES = 64

# The parts of a forecast, and how each is named when it is the largest.
_LIMITS = {
    "compute": "the workers' arithmetic",
    "activations": "the link, which carries activations",
    "weights": "the link, which carries weights",
    "round_trips": "round trips",
    "replays": "recomputing tiles that do not fit in memory",
}
TRY_TRAIN_EPOCH = "ap.train_epoch gains on such a link, by averaging copies, which is not exact"


class Conditions(NamedTuple):
    """The factors of a forecast that come from the options and from earlier calls."""

    # How many times the cost model's estimate this graph takes to compute on workers.
    compute_factor: float
    # The dtype in which activations travel, if the user has chosen one.
    wire: torch.dtype | None
    # Weights that do not change travel once. This call is charged this share of that.
    weights_share: float
    # Whether the center's workers are fast enough to carry the calls while the others get those.
    may_warm_up: bool = False
    # How the run's tensors are compressed, and the share of its inputs' bytes that this leaves.
    compression: Compression = Compression.NONE
    input_share: float = 1.0

    def compression_for(self, workers: Iterable[WorkerProfile]) -> tuple[Compression, float]:
        """Returns the level and `input_share` of a run. Within one host nothing is compressed."""
        if any(worker.is_remote for worker in workers):
            return self.compression, self.input_share
        return Compression.NONE, 1.0


class Traffic(NamedTuple):
    """The bytes of activations that one call moves, by direction and cause."""

    # To the workers, and back from them, in the forward pass.
    inputs: float
    outputs: float
    # The same for the gradients of the outputs, and of the inputs, in the backward pass.
    output_gradients: float
    input_gradients: float
    # The part of `inputs` that more than one tile gets.
    halos: float
    # Between the workers, in both passes.
    borders: float = 0

    @classmethod
    def of(
        cls, program: Program, inputs: float, outputs: float, wire: torch.dtype | None
    ) -> "Traffic":
        """Returns the traffic of a program whose tiles together have these inputs and outputs."""
        given, made = ([program.graph[v] for v in own] for own in (program.inputs, program.outputs))
        halos = max(inputs - sum(node.nbytes for node in given), 0) * wire_share(given, wire)
        inputs, outputs = inputs * wire_share(given, wire), outputs * wire_share(made, wire)
        has_gradient = program.has_backward and any(program.graph[v].grad for v in program.inputs)
        return cls(inputs, outputs, outputs * program.has_backward, inputs * has_gradient, halos)

    @property
    def through_master(self) -> float:
        return self.inputs + self.outputs + self.output_gradients + self.input_gradients


def wire_share(nodes: Sequence[Node], wire: torch.dtype | None) -> float:
    """Returns the share of these values' bytes that `wire` leaves. It narrows only floats."""
    floats = [node for node in nodes if wire and node.dtype.is_floating_point]
    size = wire.itemsize if wire else 0
    saved = sum(node.nbytes * max(1 - size / node.dtype.itemsize, 0) for node in floats)
    return 1 - saved / max(sum(node.nbytes for node in nodes), 1)


class Forecast(NamedTuple):
    """One segment's seconds along the critical path, and the assignment of tiles behind them."""

    compute: float
    # Moving activations and weights, as far as computing does not hide it.
    activations: float
    weights: float
    # Waiting for barriers and jobs.
    round_trips: float
    # Computing tiles again, because their state does not fit.
    replays: float
    # For each worker that is used: its tiles, and what the typical one takes there.
    tiles: dict[WorkerProfile, list[Tile]]
    tile_seconds: dict[WorkerProfile, float]
    # For every worker: the part of that time which is computing.
    compute_seconds: dict[WorkerProfile, float]
    compute_factor: float
    # The bytes of the typical tile, and each tile's work as a multiple of that one's.
    footprint: cost.Footprint
    loads: dict[Tile, float]
    traffic: Traffic
    # The seconds that earlier calls took beyond their forecast.
    excess: float = 0.0
    compression: Compression = Compression.NONE
    # Whether remote workers get the weights in the background, and no tiles until then.
    warms_up: bool = False
    # The longest that a tile takes to reach a remote worker, as a share of its computing there.
    fetch_share: float = 0.0
    # The share of its inputs' bytes that compression leaves.
    input_share: float = 1.0

    @property
    def seconds(self) -> float:
        return seconds_in([self], *_LIMITS) + self.excess


def seconds_in(forecasts: Iterable[Forecast], *parts: str) -> float:
    """Returns the seconds that these forecasts spend in the named parts, such as "weights"."""
    return sum(getattr(forecast, part) for forecast in forecasts for part in parts)


def limit_of(forecasts: Sequence[Forecast]) -> str:
    """Names, for the user, what takes the most time."""
    return _LIMITS[max(_LIMITS, key=lambda part: seconds_in(forecasts, part))]


def weight_seconds(nbytes: float, profiles: Iterable[WorkerProfile]) -> float:
    """Returns the time to move that many bytes of weights to each of these workers in turn."""
    return sum(nbytes * profile.seconds_per_weight_byte for profile in profiles)


def forecast(
    program: Program, profiles: Sequence[WorkerProfile], conditions: Conditions
) -> Forecast:
    """Returns the forecast for a program on these workers, of which it may leave some idle."""
    factor, typical = conditions.compute_factor, cost.typical_tile(program)
    size, unit = cost.footprint(program, typical), cost.share(program, typical)
    efforts = {m: cost.effort(program, m, typical).total for m in {p.machine for p in profiles}}

    # The typical tile on each worker, which computes one tile while it transfers others.
    compute = {p: efforts[p.machine] * factor / p.flops for p in profiles}
    one = Traffic.of(program, size.inputs, size.outputs, conditions.wire)
    saved = one.inputs * (1 - conditions.input_share)
    # On a cable, one tile's input and another's output travel at once.
    in_turn, at_once = one.through_master - saved, max(one.inputs - saved, one.outputs)
    transfer = {
        p: (in_turn if program.has_backward or p.is_half_duplex else at_once) / p.bytes_per_second
        for p in profiles
    }
    # The remote workers share the center's link, and so slow each other once it is full.
    usage = sum(transfer[p] / max(compute[p], transfer[p], 1e-9) for p in profiles if p.is_remote)
    slowdown = {p: max(usage, 1) if p.is_remote else 1 for p in profiles}
    each = {p: max(compute[p], transfer[p], 1e-6) * slowdown[p] for p in profiles}

    # All tiles, on the workers that get any.
    is_uniform = len(program.tiles) > _MOST_WEIGHED_TILES
    loads = {tile: 1 if is_uniform else cost.share(program, tile) / unit for tile in program.tiles}
    tiles = _assign(loads, each)
    busy = {p: sum(map(loads.__getitem__, own)) for p, own in tiles.items()}
    computing = max(load * compute[p] for p, load in busy.items())
    # The first tiles' inputs and the last ones' outputs overlap nothing.
    exposed = sum(transfer[p] for p in tiles) / (1 if program.has_backward else 2)
    activations = max(load * each[p] for p, load in busy.items()) - computing + exposed

    remote = [profile for profile in tiles if profile.is_remote]
    is_slow = weight_seconds(size.weights, remote) > _WARM_UP_SECONDS
    warms_up = conditions.may_warm_up and is_slow and len(program.schedule) == 1
    frozen = (size.weights - size.trained) * conditions.weights_share * (not warms_up)
    weights = weight_seconds(size.trained * TRAINED_TRANSFERS + frozen, tiles)
    if len(program.stages) > 1 and program.has_backward:
        weights -= min(weights * HIDDEN_SHARE, computing * _HIDING_SHARE)
    phases, jobs = len(program.schedule), min(len(loads), _EXPOSED_JOBS * len(tiles))
    round_trips = phases * max(p.latency for p in tiles) * (1 + _JOB_SHARE * jobs)
    # Without a backward pass, a tile's state between stages is about half of its peak.
    state = size.kept or (size.peak - size.weights) / 2
    lost = max(1 - _KEPT_SHARE * p.memory / max(load * state, 1) for p, load in busy.items())
    replays = computing * max(lost, 0) * (phases - 1) * FORWARD_SHARE
    seconds = computing, activations, weights, round_trips, replays
    count, used = sum(loads.values()), {p: each[p] for p in tiles}
    traffic = Traffic.of(program, size.inputs * count, size.outputs * count, conditions.wire)
    level, left = conditions.compression_for(tiles)
    fetch = max(((p.latency + transfer[p]) / max(compute[p], 1e-9) for p in remote), default=0)
    found = Forecast(*seconds, tiles, used, compute, factor, size, loads, traffic)
    return found._replace(compression=level, warms_up=warms_up, fetch_share=fetch, input_share=left)


def _assign(
    loads: dict[Tile, float], seconds: dict[WorkerProfile, float]
) -> dict[WorkerProfile, list[Tile]]:
    """Gives each tile, the largest first, to the worker that would be done with it soonest.

    This is longest-processing-time-first scheduling. Tiles of one size share a heap.
    """
    profiles, tiles = list(seconds), dict[WorkerProfile, list[Tile]]()
    busy, load_of = dict.fromkeys(profiles, 0.0), loads.__getitem__
    for load, equal_tiles in groupby(sorted(loads, key=load_of, reverse=True), load_of):
        ends = sorted((busy[p] + load * seconds[p], index, p) for index, p in enumerate(profiles))
        for tile in equal_tiles:
            end, index, best = ends[0]
            heapq.heapreplace(ends, (end + load * seconds[best], index, best))
            busy[best] = end
            tiles.setdefault(best, []).append(tile)
    return tiles
