"""Chooses a worker for each tile of a run that keeps no state.

Workers that are about equal take tiles from one list, which balances itself. Otherwise each tile is
pinned, as late as possible, to the worker that would finish it first (list scheduling).
"""

import time
from collections.abc import Collection
from dataclasses import dataclass

from add_package.planning.forecast import Forecast

ANY_WORKER = ""

# A worker holds three tiles: one that it fetches, one that it computes and one that it sends. Of
# quick tiles it holds as many as last that long, or that many times its link's latency.
_MIN_DEPTH, _DEPTH_SECONDS, _DEPTH_LATENCIES = 3, 0.05, 4
# The weight of a worker's latest tile in its moving average, which so follows a change in three.
_LATEST_WEIGHT = 0.4


@dataclass
class _WorkerLoad:
    # What one tile takes there, and how many it holds.
    seconds: float
    tiles: int = 0
    # When it last delivered a tile, or got one after having none.
    since: float = 0.0
    # How long its tiles must last, for the next to come in time.
    cover: float = _DEPTH_SECONDS

    def expected(self, now: float) -> float:
        """Returns its seconds per tile, which are at least those that the current one has taken."""
        return max(self.seconds, now - self.since) if self.tiles else self.seconds


class Scheduler:
    """Assigns the tiles of one run, and corrects the forecast by the tiles that come back."""

    def __init__(self, forecast: Forecast, live: Collection[str], are_alike: bool) -> None:
        """`live` has the ids of the workers, and `are_alike` says whether they are about equal."""
        self._loads = {
            p.id: _WorkerLoad(seconds, cover=max(_DEPTH_SECONDS, _DEPTH_LATENCIES * p.latency))
            for p, seconds in forecast.tile_seconds.items()
        }
        self._known, self._left = set(live), sum(map(len, forecast.tiles.values()))
        self._share_a_list = are_alike and self._known <= self._loads.keys()

    def assign(self, live: Collection[str]) -> str | None:
        """Returns the next tile's worker, or `ANY_WORKER`, or None if the tile should wait."""
        loads = {worker: load for worker, load in self._loads.items() if worker in live}
        if self._share_a_list or not loads:
            return ANY_WORKER
        now = time.monotonic()
        for newcomer in set(live) - self._known:
            self._known.add(newcomer)
            self._loads[newcomer] = _WorkerLoad(max(load.seconds for load in loads.values()))
        each = {worker: load.expected(now) for worker, load in loads.items()}
        ends = {worker: (load.tiles + 1) * each[worker] for worker, load in loads.items()}
        unfinished = self._left + sum(load.tiles for load in loads.values())
        # All would be done by then, if the work could be divided at will.
        ideal_end = unfinished / sum(1 / seconds for seconds in each.values())
        for worker in sorted(loads, key=ends.__getitem__):
            load = loads[worker]
            has_room = load.tiles < max(_MIN_DEPTH, load.cover / each[worker])
            if has_room and ends[worker] <= max(ideal_end, min(ends.values())):
                load.since = load.since if load.tiles else now
                load.tiles, self._left = load.tiles + 1, self._left - 1
                return worker
        return None

    def note_done(self, worker: str | None) -> None:
        """Notes that a tile which was assigned to this worker is done, by whomever."""
        if worker in self._loads:
            load, now = self._loads[worker], time.monotonic()
            load.seconds = max(
                load.seconds + _LATEST_WEIGHT * (now - load.since - load.seconds), 1e-6
            )
            load.tiles, load.since = load.tiles - 1, now
