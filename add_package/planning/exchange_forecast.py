"""Predicts how long a run takes whose tiles exchange their borders, and prices an exchange."""

import math
from collections import Counter, defaultdict
from collections.abc import Sequence
from functools import cache

import torch

from add_package.planning.forecast import (
    FORWARD_SHARE,
    TRAINED_TRANSFERS,
    Conditions,
    Forecast,
    Traffic,
    weight_seconds,
    wire_share,
)
from add_package.planning.profiler import WorkerProfile
from add_package.tiling import cost
from add_package.tiling.exchange.routes import Piece, Routes, routes_of
from add_package.tiling.exchange.stages import Exchange
from add_package.tiling.program import Program
from add_package.tiling.sizing import ExchangePrices, TileSizing

# With this many tiles in a band, one computes while the borders of the other travel.
_OVERLAPPING_TILES = 2
# A stage's halos are thin, so its tiles may be this many times the usual size and fit the cache.
_TILE_SCALE = 1.5
# A border makes one trip to Redis and one from it. A job that does nothing makes four.
_LATENCY_SHARE = 0.5
# Where tiles overlap with the link, an exchange still costs this share of its time: the workers
# encode, sign and encrypt each border, and their pace is never quite even.
_EXPOSED_SHARE = 0.25
# Each tile of a stage costs as much as this many ops, for joining its inputs and for bookkeeping.
_OPS_PER_TILE = 4
# The share of a worker's memory that is taken to be free for what tiles keep for backward.
_KEPT_SHARE = 0.25


def in_band_order(profiles: Sequence[WorkerProfile]) -> list[WorkerProfile]:
    """Puts the center's workers in the middle, since their borders cross the link only once."""
    ranked = sorted(profiles, key=lambda profile: (profile.host, profile.name))
    remote = [profile for profile in ranked if profile.is_remote]
    near = [profile for profile in ranked if not profile.is_remote]
    return [*remote[: len(remote) // 2], *near, *remote[len(remote) // 2 :]]


def sizing(profiles: Sequence[WorkerProfile], overlaps: bool) -> TileSizing:
    """Returns the prices for these workers, as powers of two, so that noise seldom changes them."""
    flops = sum(profile.flops for profile in profiles) * (_EXPOSED_SHARE if overlaps else 1)
    latency = _LATENCY_SHARE * max(profile.latency for profile in profiles) * (len(profiles) > 1)
    per_byte = 2 * weight_seconds(1, profiles) / len(profiles)  # Up to Redis, and down from it.
    overhead = _OPS_PER_TILE * sum(profile.machine.per_op for profile in profiles)
    both = latency * flops + overhead, per_byte * flops
    prices = ExchangePrices(*(2.0 ** round(math.log2(price)) for price in both))
    least = _OVERLAPPING_TILES if overlaps else 1
    return TileSizing(scale=_TILE_SCALE, exchange=prices, least_tiles=least)


def forecast(
    program: Program, exchange: Exchange, profiles: Sequence[WorkerProfile], conditions: Conditions
) -> Forecast:
    """Returns the forecast for a run in bands. Each band counts as one tile of its worker."""
    fastest = sorted(profiles, key=lambda profile: -profile.flops)
    workers, routes = in_band_order(fastest[: exchange.bands]), routes_of(exchange)
    passes = 1 + program.has_backward
    tile_seconds = _tile_seconds(routes, workers, conditions.compute_factor)
    latency = _LATENCY_SHARE * max(worker.latency for worker in workers)
    border_seconds, border_bytes = _borders(routes, workers, conditions.wire)

    computing = waiting = round_trips = 0.0
    for stage, by_band in tile_seconds.items():
        slowest = max(by_band, key=sum)
        computing += sum(slowest)
        if stage - 1 in border_seconds:
            # The first tile's borders travel while the other tiles compute.
            earlier = max(tile_seconds.get(stage - 1, [[]]), key=sum)
            hidden = 0 if exchange.stages[stage - 1].program.barriers else sum(earlier[1:])
            link, wait = passes * border_seconds[stage - 1], passes * latency
            exposed = max(1 - hidden / (link + wait), _EXPOSED_SHARE)
            waiting, round_trips = waiting + link * exposed, round_trips + wait * exposed

    inputs, outputs = (
        [sum(piece.nbytes_in(band) for piece in of(band)) for band in range(len(workers))]
        for of in (routes.inputs_of, routes.outputs_of)
    )
    size = _footprint(program, exchange, max(inputs), max(outputs))
    traffic = Traffic.of(program, sum(inputs), sum(outputs), conditions.wire)
    moved = (
        Traffic.of(program, sent, received, conditions.wire).through_master
        / worker.bytes_per_second
        for worker, sent, received in zip(workers, inputs, outputs, strict=True)
    )
    frozen = (size.weights - size.trained) * conditions.weights_share
    lost = 1 - _KEPT_SHARE * min(worker.memory for worker in workers) / max(size.kept, 1)
    own = [
        [s for by_band in tile_seconds.values() for s in by_band[b]] for b in range(len(workers))
    ]
    level, left = conditions.compression_for(workers)
    return Forecast(
        compute=computing,
        activations=waiting + sum(moved),
        weights=weight_seconds(size.trained * TRAINED_TRANSFERS + frozen, workers),
        round_trips=round_trips + 2 * passes * max(worker.latency for worker in workers),
        replays=computing * max(lost, 0) * FORWARD_SHARE,
        tiles={worker: [(band,)] for band, worker in enumerate(workers)},
        tile_seconds={w: max(seconds, default=0) for w, seconds in zip(workers, own, strict=True)},
        compute_seconds={w: sum(seconds) for w, seconds in zip(workers, own, strict=True)},
        compute_factor=conditions.compute_factor,
        footprint=size,
        loads={(band,): 1 for band in range(len(workers))},
        traffic=traffic._replace(borders=border_bytes * passes),
        compression=level,
        input_share=left,
    )


def _tile_seconds(
    routes: Routes, workers: Sequence[WorkerProfile], factor: float
) -> dict[int, list[list[float]]]:
    """Returns the seconds of each tile, by stage and band."""

    @cache
    def effort_per_share(program: Program, machine: cost.Machine) -> float:
        tile = cost.typical_tile(program)
        # Joining reads and writes each input. Backward does so again, to add up the gradients.
        joining = 2 * cost.footprint(program, tile).inputs * machine.per_byte
        overhead = (joining + _OPS_PER_TILE * machine.per_op) * (1 + 2 * program.has_backward)
        return (cost.effort(program, machine, tile).total + overhead) / cost.share(program, tile)

    found: dict[int, list[list[float]]] = {
        stage: [[] for _ in workers] for stage in range(1, len(routes.stages))
    }
    for band, worker in enumerate(workers):
        for unit in routes.units[band]:
            if unit.stage and unit.tile is not None:
                program = routes.stages[unit.stage].program
                effort = effort_per_share(program, worker.machine) * cost.share(program, unit.tile)
                found[unit.stage][band].append(effort * factor / worker.flops)
    return found


def _borders(
    routes: Routes, workers: Sequence[WorkerProfile], wire: torch.dtype | None
) -> tuple[dict[int, float], float]:
    """Returns the seconds that each stage's borders take on the link, and the bytes of all."""

    def nbytes(piece: Piece, band: int) -> float:
        return piece.nbytes_in(band) * (1 if piece.is_statistic else wire_share([piece.node], wire))

    seconds, total = defaultdict[int, float](float), 0.0
    for piece in routes.pieces.values():
        for band in piece.borders:
            ends = workers[piece.maker.band], workers[band]
            seconds[piece.maker.stage] += weight_seconds(nbytes(piece, band), ends)
            total += nbytes(piece, band)
    return dict(seconds), total


def bytes_between_stages(exchange: Exchange) -> int:
    """Returns a band's share of the largest inputs or outputs that any stage has."""
    stages = {stage.program for stage in exchange.stages[1:]}
    sizes = {stage: cost.footprint(stage, cost.typical_tile(stage)) for stage in stages}
    most = max(max(size.inputs, size.outputs) * len(stage.tiles) for stage, size in sizes.items())
    return most // exchange.bands


def _footprint(program: Program, exchange: Exchange, inputs: int, outputs: int) -> cost.Footprint:
    """Returns the bytes of a band. Its peak is that of the largest tile."""
    weights = [program.graph[value] for value in program.weights]
    stages = Counter(stage.program for stage in exchange.stages[1:])
    sizes = {stage: cost.footprint(stage, cost.typical_tile(stage)) for stage in stages}
    kept = sum(sizes[stage].kept * len(stage.tiles) * count for stage, count in stages.items())
    return cost.Footprint(
        inputs,
        outputs,
        weights=sum(node.nbytes for node in weights),
        trained=sum(node.nbytes for node in weights if node.grad),
        kept=kept // exchange.bands,
        peak=max(size.peak for size in sizes.values()),
    )
