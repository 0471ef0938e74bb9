"""Encodes each block of a chunked `out` once, in whatever order its parts arrive.

Writing a part of a compressed chunk means decoding the chunk and encoding all of it again, and
zarr rewrites a whole shard for it. So parts wait in a slot until their block is complete.
"""

import math
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import numpy as np

from add_package.api.arrays.blocks import Block, BlockGrid, chunk_grid, intersection, within
from add_package.api.arrays.casting import Array
from add_package.api.arrays.scratch import PageReleaser, Slots
from add_package.tiling.regions import Region, region_of, sizes, slices, volume


def buffered_writes(out: Any) -> Any:
    """Returns an object to assign to in place of `out`. It is `out`, if that has no chunks."""
    grid = chunk_grid(out, for_writing=True)
    return WriteBuffer(out, grid) if grid else out


@dataclass
class _OpenBlock:
    """A block of which some parts have arrived."""

    slot: Array
    values: Array
    # Boxes, and not a count of elements, because a run that is planned again writes some twice.
    missing: list[Region]


class WriteBuffer:
    """Writes an array by whole blocks. All of it is written once every element has been given."""

    def __init__(self, array: Any, grid: BlockGrid) -> None:
        self._array, self._grid, self._dtype = array, grid, np.dtype(array.dtype)
        self._slots = Slots(math.prod(grid.largest_shape) * self._dtype.itemsize, grid.count)
        self._open: dict[Block, _OpenBlock] = {}
        # The blocks whose parts go straight to the array: complete ones, and those without a slot.
        self._unbuffered: set[Block] = set()
        self._pages = PageReleaser()

    def __setitem__(self, place: tuple[slice, ...], values: Array) -> None:
        region = region_of(place)
        for block in self._grid.touching(region):
            held = self._grid.region(block)
            common = intersection(region, held)
            part = values[within(common, region)]
            if not (opened := self._open.get(block) or self._begin(block, common)):
                self._array[slices(common)] = part
                continue
            opened.values[within(common, held)] = part
            opened.missing = [rest for box in opened.missing for rest in _without(box, common)]
            if not opened.missing:
                # It gets a copy, because a lazy array such as dask's keeps what it is given.
                self._array[slices(held)] = np.array(opened.values)
                self._slots.give_back(self._open.pop(block).slot)
                self._unbuffered.add(block)
            self._pages.note(opened.values, part.nbytes if opened.missing else opened.values.nbytes)

    def _begin(self, block: Block, first_part: Region) -> _OpenBlock | None:
        """Gives a block a slot, unless it needs none or there is none."""
        held = self._grid.region(block)
        if block in self._unbuffered or first_part == held or (slot := self._slots.take()) is None:
            self._unbuffered.add(block)
            return None
        values = slot[: volume(held) * self._dtype.itemsize].view(self._dtype).reshape(sizes(held))
        self._open[block] = _OpenBlock(slot, values, [held])
        return self._open[block]


def _without(box: Region, removed: Region) -> Iterator[Region]:
    """Yields disjoint boxes that together hold the elements of `box` that are not in `removed`."""
    common = intersection(box, removed)
    if not volume(common):
        yield box
        return
    for axis, ((start, stop), (low, high)) in enumerate(zip(box, common, strict=True)):
        for span in ((start, low), (high, stop)):
            if span[0] < span[1]:
                yield (*common[:axis], span, *box[axis + 1 :])
