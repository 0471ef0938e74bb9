"""Divides an array into blocks: boxes of whole chunks, each read or written in one call."""

import contextlib
import math
from collections.abc import Iterator, Sequence
from itertools import accumulate, pairwise, product
from typing import Any, Literal

import numpy as np

from add_package.tiling.graph import Shape
from add_package.tiling.regions import Region, cells_across

# A place in the grid of blocks.
Block = tuple[int, ...]

# Small chunks are joined into blocks of up to this size. A call to zarr or dask costs about a
# millisecond, and decoding this much takes ten or more.
_BLOCK_BYTES = 4 << 20
# They are not joined into fewer blocks than this, so that the first tile need not wait for all.
_FEWEST_BLOCKS = 16
# A larger shard is read by its inner chunks, which costs its index again but less memory.
_LARGEST_READ_SHARD_BYTES = 64 << 20


class BlockGrid:
    """The bounds between an array's blocks, along each of its axes."""

    def __init__(self, bounds: Sequence[Sequence[int]]) -> None:
        self._bounds = bounds
        self.count = math.prod(len(axis) - 1 for axis in bounds)
        self.largest_shape = tuple(max(b - a for a, b in pairwise(axis)) for axis in bounds)

    def region(self, block: Block) -> Region:
        return tuple((axis[i], axis[i + 1]) for axis, i in zip(self._bounds, block, strict=True))

    def touching(self, region: Region) -> Iterator[Block]:
        """Yields the blocks that have elements of a region."""
        spans = zip(self._bounds, region, strict=True)
        return product(*(cells_across(bounds, span) for bounds, span in spans))

    def in_storage_order(self, order: Literal["C", "F"]) -> Iterator[Block]:
        """Yields all blocks, with the last axis as the quickest for "C" and the first for "F"."""
        step = 1 if order == "C" else -1
        places = [range(len(axis) - 1) for axis in self._bounds]
        return (block[::step] for block in product(*places[::step]))


def chunk_grid(array: Any, *, for_writing: bool) -> BlockGrid | None:
    """Returns the blocks of a zarr, HDF5 or dask array, or None for an array without chunks."""
    shape, chunks, shards = tuple(array.shape), None, None
    with contextlib.suppress(AttributeError, NotImplementedError):
        chunks = array.chunks
        shards = array.shards
    if not (isinstance(chunks, tuple | list) and len(chunks) == len(shape) and min(shape or [0])):
        return None
    itemsize = np.dtype(array.dtype).itemsize
    if shards and (for_writing or math.prod(shards) * itemsize <= _LARGEST_READ_SHARD_BYTES):
        chunks = shards
    bounds = [_bounds(chunk, size) for chunk, size in zip(chunks, shape, strict=True)]
    most = min(_BLOCK_BYTES // itemsize, math.prod(shape) // _FEWEST_BLOCKS)
    while 2 * math.prod(sizes := BlockGrid(bounds).largest_shape) <= most:
        axis = min((a for a in range(len(shape)) if len(bounds[a]) > 2), key=sizes.__getitem__)
        bounds[axis] = [*bounds[axis][:-1:2], shape[axis]]
    return BlockGrid(bounds)


def slab_grid(shape: Shape, itemsize: int, order: Literal["C", "F"]) -> BlockGrid:
    """Returns blocks that each lie in one piece in a file that holds the array in that order."""
    step, room, bounds = 1 if order == "F" else -1, _BLOCK_BYTES // itemsize, []
    for size in shape[::step]:
        bounds.append(_bounds(max(room, 1), size))
        room //= size
    return BlockGrid(bounds[::step])


def _bounds(chunk: int | Sequence[int], size: int) -> list[int]:
    """Returns the bounds for one size of chunk, or for dask's list of each chunk's size."""
    if isinstance(chunk, Sequence):
        return sorted({*accumulate(chunk, initial=0)})
    return [*range(0, size, chunk), size]


def intersection(first: Region, second: Region) -> Region:
    """Returns the common part of two regions. A span of it is empty if they have none."""
    spans = zip(first, second, strict=True)
    return tuple((max(a, c), max(a, c, min(b, d))) for (a, b), (c, d) in spans)


def within(region: Region, outer: Region) -> tuple[slice, ...]:
    """Returns the slices of a region in an array that holds `outer`."""
    return tuple(slice(a - at, b - at) for (a, b), (at, _) in zip(region, outer, strict=True))
