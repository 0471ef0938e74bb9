"""Chooses the size of tiles when the user does not say, or when the user's would not fit."""

import math
from typing import NamedTuple

from add_package.tiling.cost import RunBytes

# The size of a tile's largest value. On a CPU, a layer whose input and output stay in the cache is
# up to twice as fast. A GPU needs few, large tiles to be busy.
CPU_TILE_BYTES, _GPU_TILE_BYTES = 4 << 20, 128 << 20
# The most state that a CPU worker keeps of tiles without barriers. Such a tile is cheap to compute
# again, and a CPU's memory is also its user's.
CPU_STATE_BYTES = 640 << 20
# The most that one tile should keep for its backward pass on a CPU, whose memory is also its
# user's. Less would mean more jobs.
_CPU_TRAINING_BYTES = 256 << 20
# Tiles with barriers are this many times larger. They leave the cache between stages anyway, and
# each stage of each tile is a job.
_STAGED_FACTOR = 8
# Up to this many tiles are strips, where no grid has just that many. A few strips share out evenly
# among as many workers, and a 2x2 grid among three does not. More strips have too much halo.
_MOST_STRIPS = 7
# Beyond this many pieces an axis gains several at a time, so that huge grids are found quickly.
# That overshoots the count by less than 1%.
_FINE_PIECES = 128


class ExchangePrices(NamedTuple):
    """What an exchange of borders costs, in the effort that all workers could do meanwhile."""

    per_exchange: float
    # For each byte that crosses between two bands.
    per_byte: float


class TileSizing(NamedTuple):
    """What the size of tiles depends on: the workers, and the planner's choice of scale."""

    workers: int = 1
    all_gpus: bool = False
    # Tiles are this many times the usual size. Infinity gives one per worker.
    scale: float = 1
    # Where each worker gets one tile, their sizes are in this proportion.
    shares: tuple[int, ...] = ()
    # The bytes that one tile's values should stay under.
    memory: float = math.inf
    # Whether a worker can hold a tile between its stages. If not, the master does the barriers.
    keeps_tiles: bool = True
    # With prices, tiles exchange their borders. Without, they recompute them.
    exchange: ExchangePrices | None = None
    # A worker has at least this many tiles, where the weights allow it.
    least_tiles: int = 1

    def fewest_tiles(self, run: RunBytes) -> int:
        """Returns the smallest number of tiles with which a run fits in memory."""
        return max(math.ceil(run.peak / self.memory), 1)

    def tile_count(self, run: RunBytes, has_barriers: bool) -> int:
        """Returns the number of tiles that is fastest and fits, as a multiple of the workers."""
        target = (_GPU_TILE_BYTES if self.all_gpus else CPU_TILE_BYTES) * self.scale
        count = run.largest_value / (target * (_STAGED_FACTOR if has_barriers else 1))
        count = max(count, self.least_tiles * self.workers)
        # Every tile reads all the weights, which must not become most of its work.
        count = min(count, run.all_values / max(run.weights, 1))
        if run.has_backward and not (self.all_gpus or has_barriers):
            count = max(count, run.all_values / _CPU_TRAINING_BYTES)
        each = max(round(count / self.workers), math.ceil(self.fewest_tiles(run) / self.workers))
        return each * self.workers


def even_tiles(extent: dict[int, int], count: int) -> dict[int, int]:
    """Returns tile sizes that cut `extent` into about `count` near-cubes, for the least halo."""
    pieces = dict.fromkeys(sorted(extent), 1)
    while math.prod(pieces.values()) < min(count, math.prod(extent.values())):
        longest = max(pieces, key=lambda axis: extent[axis] / pieces[axis])
        pieces[longest] += 1 + pieces[longest] // _FINE_PIECES
    if count <= _MOST_STRIPS and pieces:
        longest = max(pieces, key=lambda axis: extent[axis])
        if math.prod(pieces.values()) != count and extent[longest] >= count:
            pieces = dict.fromkeys(pieces, 1) | {longest: count}
    return {axis: -(-size // pieces[axis]) for axis, size in extent.items()}
