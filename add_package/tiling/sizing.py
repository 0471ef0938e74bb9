"""How large tiles are when the user does not say, or when they would not fit."""

import math
from typing import NamedTuple

# On a CPU, a layer whose input and output stay in the cache is up to twice as fast.
_CPU_TILE_BYTES = 4 << 20
# Of all that a tile keeps for its backward pass. A CPU's memory is also its user's.
_CPU_TRAINING_BYTES = 256 << 20
# A GPU wants few, large tiles.
_GPU_TILE_BYTES = 128 << 20
# Between barriers a tile leaves the cache anyway, and each stage of each tile is a job.
_STAGED_FACTOR = 8


class TileSizing(NamedTuple):
    """The workers, as far as the size of tiles depends on them."""

    size: int = 1
    all_gpus: bool = False
    # Tiles are this many times the usual size. Infinity gives one per worker.
    scale: float = 1
    # Where each worker gets one tile, their sizes are in this proportion.
    shares: tuple[int, ...] = ()
    # The bytes that one tile's values should stay under.
    memory: float = math.inf
    # Whether a worker can hold a tile between its stages. If not, the master does the barriers.
    keeps_tiles: bool = True


class Load(NamedTuple):
    """The bytes of a run of layers, uncut."""

    largest_value: int = 0
    all_values: int = 0
    weights: int = 0
    has_barriers: bool = False
    has_backward: bool = False


def fewest_tiles(load: Load, sizing: TileSizing) -> int:
    """That fit in memory."""
    need = 3 * load.largest_value + (load.all_values if load.has_backward else 0)
    return max(math.ceil(need / sizing.memory), 1)


def tile_count(load: Load, sizing: TileSizing) -> int:
    target = (_GPU_TILE_BYTES if sizing.all_gpus else _CPU_TILE_BYTES) * sizing.scale
    count = load.largest_value / (target * (_STAGED_FACTOR if load.has_barriers else 1))
    # Every tile reads all the weights, which must not become most of its work.
    count = min(count, load.all_values / max(load.weights, 1))
    if load.has_backward and not (sizing.all_gpus or load.has_barriers):
        count = max(count, load.all_values / _CPU_TRAINING_BYTES)
    return (
        max(round(count / sizing.size), math.ceil(fewest_tiles(load, sizing) / sizing.size))
        * sizing.size
    )


def even_tiles(extent: dict[int, int], count: int) -> dict[int, int]:
    """Tile sizes that cut `extent` into about `count` near-cubes, which have the least halo."""
    pieces = dict.fromkeys(sorted(extent), 1)
    while math.prod(pieces.values()) < min(count, math.prod(extent.values())):
        longest = max(pieces, key=lambda axis: extent[axis] / pieces[axis])
        pieces[longest] += 1 + pieces[longest] // 128
    if count <= 7 and pieces:
        # A few strips share out evenly among as many workers; a 2x2 grid among three does not.
        longest = max(pieces, key=lambda axis: extent[axis])
        if math.prod(pieces.values()) != count and extent[longest] >= count:
            pieces = dict.fromkeys(pieces, 1) | {longest: count}
    return {axis: -(-size // pieces[axis]) for axis, size in extent.items()}
