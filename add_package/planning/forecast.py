"""Who should compute each tile of a segment, and how long that will take."""

import heapq
from collections.abc import Sequence
from typing import NamedTuple

from add_package.planning.profiler import WorkerProfile
from add_package.tiling import cost
from add_package.tiling.program import Program, Tile

# A job's own cost on the master, as a share of the latency of one that does nothing.
_JOB_SHARE = 0.4
# Of the weights' journeys, where there are stages for them to overlap.
_HIDDEN_SHARE = 0.4
# A tile that keeps no state is computed again for its backward pass.
_KEPT_SHARE = 0.5


class Conditions(NamedTuple):
    # How many times the model's estimate this graph takes to compute on workers.
    compute_factor: float = 1.0
    # The share of the activations' bytes that `wire` leaves.
    wire_share: float = 1.0
    # The share of the weights' one journey that is charged to this call, if they do not change.
    weights_share: float = 0.0


class Forecast(NamedTuple):
    """In seconds, along the critical path."""

    compute: float
    # Activations, as far as computing does not hide them.
    activations: float
    weights: float
    # Barriers and jobs.
    round_trips: float
    # Tiles that are computed again, because their state does not fit.
    replays: float
    # What earlier runs took beyond their forecast.
    excess: float
    # For each worker that is used: its tiles, and what the typical one takes there.
    tiles: dict[WorkerProfile, list[Tile]]
    tile_seconds: dict[WorkerProfile, float]
    compute_seconds: dict[WorkerProfile, float]
    compute_factor: float
    footprint: cost.Footprint
    # A tile's work, as a multiple of the typical one's.
    loads: dict[Tile, float]

    @property
    def seconds(self) -> float:
        return sum(getattr(self, part) for part in _LIMITS) + self.excess


_LIMITS = {
    "compute": "the workers' arithmetic",
    "activations": "the link, which carries activations",
    "weights": "the link, which carries weights and gradients",
    "round_trips": "round trips",
    "replays": "recomputing tiles that do not fit in memory",
}


TRY_TRAIN_EPOCH = "ap.train_epoch gains on such a link, by averaging copies, which is not exact"


def limit_of(forecasts: Sequence[Forecast]) -> str:
    return _LIMITS[max(_LIMITS, key=lambda part: sum(getattr(f, part) for f in forecasts))]


def forecast(
    program: Program, profiles: Sequence[WorkerProfile], conditions: Conditions
) -> Forecast:
    typical = cost.typical_tile(program)
    size, unit = cost.footprint(program, typical), cost.share(program, typical)
    efforts = {
        machine: cost.effort(program, machine, typical) for machine in {m.machine for m in profiles}
    }
    compute = {m: efforts[m.machine].total * conditions.compute_factor / m.flops for m in profiles}
    moved = max(size.inputs, size.outputs)  # Links are duplex.
    if program.has_backward:
        has_gradient = any(program.graph[value].grad for value in program.inputs)
        moved = size.inputs * (1 + has_gradient) + 2 * size.outputs
    transfer = {m: moved * conditions.wire_share / m.bytes_per_second for m in profiles}
    # The remote ones share the center's link, and so slow each other once it is full.
    crowding = sum(
        transfer[m] / max(compute[m], transfer[m], 1e-9) for m in profiles if m.is_remote
    )
    each = {
        m: max(compute[m], transfer[m], 1e-6) * (max(crowding, 1) if m.is_remote else 1)
        for m in profiles
    }

    is_uniform = len(program.tiles) > 64
    loads = {tile: 1 if is_uniform else cost.share(program, tile) / unit for tile in program.tiles}
    tiles = _deal(loads, each)
    busy = {profile: sum(map(loads.__getitem__, own)) for profile, own in tiles.items()}
    computing = max(load * compute[profile] for profile, load in busy.items())
    # The first tiles' inputs and the last ones' outputs overlap nothing.
    exposed = sum(transfer[profile] for profile in tiles)
    activations = max(load * each[profile] for profile, load in busy.items()) - computing + exposed

    journeys = size.trained * 2 + (size.weights - size.trained) * conditions.weights_share
    latency = max(profile.latency for profile in tiles)
    round_trips = (
        len(program.schedule) * latency * (1 + _JOB_SHARE * min(len(loads), 4 * len(tiles)))
    )
    state = size.kept or (size.peak - size.weights) / 2
    lost = max(1 - _KEPT_SHARE * m.memory / max(load * state, 1) for m, load in busy.items())
    replays = (
        computing * max(lost, 0) * (len(program.schedule) - 1) / 3 if program.schedule[1:] else 0
    )
    weights = sum(journeys * profile.seconds_per_weight_byte for profile in tiles)
    if len(program.stages) > 1 and program.has_backward:
        weights -= min(weights, computing) * _HIDDEN_SHARE
    return Forecast(
        computing,
        activations,
        weights,
        round_trips,
        replays,
        0,
        tiles,
        {m: each[m] for m in tiles},
        compute,
        conditions.compute_factor,
        size,
        loads,
    )


def _deal(
    loads: dict[Tile, float], seconds: dict[WorkerProfile, float]
) -> dict[WorkerProfile, list[Tile]]:
    """The largest tile first, each to the worker that would be done with it soonest."""
    profiles, tiles = list(seconds), dict[WorkerProfile, list[Tile]]()
    if len(set(loads.values())) == 1:
        ends = [(seconds[profile], index) for index, profile in enumerate(profiles)]
        heapq.heapify(ends)
        for tile in loads:
            end, index = ends[0]
            heapq.heapreplace(ends, (end + seconds[profiles[index]], index))
            tiles.setdefault(profiles[index], []).append(tile)
        return tiles
    busy = dict.fromkeys(profiles, 0.0)
    for tile in sorted(loads, key=loads.__getitem__, reverse=True):
        best = min(profiles, key=lambda profile: busy[profile] + loads[tile] * seconds[profile])
        busy[best] += loads[tile] * seconds[best]
        tiles.setdefault(best, []).append(tile)
    return tiles
