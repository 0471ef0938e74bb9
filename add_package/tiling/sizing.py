"""How large tiles are when the user does not say."""

import math
from typing import NamedTuple

# On a CPU, a layer whose input and output stay in the cache is up to twice as fast.
_CPU_TILE_BYTES = 4 << 20
# A GPU wants few, large tiles.
_GPU_TILE_BYTES = 128 << 20
# Between barriers a tile leaves the cache anyway, and each stage of each tile is a job.
_STAGED_FACTOR = 8


class Crew(NamedTuple):
    """The workers, as far as the size of tiles depends on them."""

    size: int
    all_gpus: bool


class Load(NamedTuple):
    """The bytes of a run of layers, uncut."""

    largest_value: int = 0
    all_values: int = 0
    weights: int = 0
    has_barriers: bool = False


def tile_count(load: Load, crew: Crew) -> int:
    target = _GPU_TILE_BYTES if crew.all_gpus else _CPU_TILE_BYTES
    count = load.largest_value / (target * (_STAGED_FACTOR if load.has_barriers else 1))
    # Every tile reads all the weights, which must not become most of its work.
    count = min(count, load.all_values / max(load.weights, 1))
    return max(round(count / crew.size), 1) * crew.size


def even_tiles(extent: dict[int, int], count: int) -> dict[int, int]:
    """Tile sizes that cut `extent` into about `count` near-cubes, which have the least halo."""
    pieces = dict.fromkeys(sorted(extent), 1)
    while math.prod(pieces.values()) < min(count, math.prod(extent.values())):
        pieces[max(pieces, key=lambda axis: extent[axis] / pieces[axis])] += 1
    if count <= 7 and pieces:
        # A few strips share out evenly among as many workers; a 2x2 grid among three does not.
        longest = max(pieces, key=lambda axis: extent[axis])
        if math.prod(pieces.values()) != count and extent[longest] >= count:
            pieces = dict.fromkeys(pieces, 1) | {longest: count}
    return {axis: -(-size // pieces[axis]) for axis, size in extent.items()}
