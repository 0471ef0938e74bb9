"""Decodes each block of a compressed source once, in whatever order tiles ask for its parts.

A decoded block waits in a slot, which is on disk for all but the first few. So memory is bounded,
and blocks are decoded again only where the disk is short.
"""

import contextlib
import copy
import math
import sys
import threading
from collections import OrderedDict
from collections.abc import Iterator
from typing import Any, Literal

import numpy as np

from add_package.api.arrays.blocks import (
    Block,
    BlockGrid,
    chunk_grid,
    intersection,
    slab_grid,
    within,
)
from add_package.api.arrays.casting import Array
from add_package.api.arrays.scratch import PageReleaser, Slots
from add_package.tiling.regions import region_of, sizes, slices


@contextlib.contextmanager
def cached_reads(source: Any) -> Iterator[Any]:
    """Gives an object to slice in place of the source. It is the source, if that has no chunks."""
    shape, order = tuple(source.shape), getattr(source, "order", None)
    if getattr(source, "is_proxy", False) and order in ("C", "F") and min(shape or [0]):
        with _kept_open(source) as proxy:
            yield ReadCache(proxy, slab_grid(shape, source.dtype.itemsize, order), order)
    else:
        grid = chunk_grid(source, for_writing=False)
        yield ReadCache(source, grid) if grid else source


@contextlib.contextmanager
def _kept_open(proxy: Any) -> Iterator[Any]:
    """Gives a copy of nibabel's proxy that keeps its place in the file from slice to slice.

    By default a proxy opens its file for each slice, and decompresses all that lies before it.
    """
    nibabel = sys.modules.get("nibabel")
    if not (nibabel and isinstance(proxy, nibabel.arrayproxy.ArrayProxy)):
        yield proxy
        return
    with nibabel.openers.ImageOpener(proxy.file_like) as opener:
        own = copy.copy(proxy)
        vars(own).pop("_opener", None)  # The copy would close the original's file.
        own.file_like = opener.fobj
        yield own


class ReadCache:
    """Reads an array by whole blocks, and keeps those that were used last."""

    def __init__(
        self, array: Any, grid: BlockGrid, stream_order: Literal["C", "F"] | None = None
    ) -> None:
        """`stream_order` is that of a file in which going back means starting again."""
        self._array, self._grid = array, grid
        self._order = stream_order or "C"
        self._unread = grid.in_storage_order(stream_order) if stream_order else iter(())
        self._passed: set[Block] = set()
        # Each block's slot, and the view of it that holds the block. The latest used is last.
        self._kept: OrderedDict[Block, tuple[Array, Array]] = OrderedDict()
        self._slots: Slots | None = None
        self._pages = PageReleaser()
        # The transport's thread cuts a tile again when Redis has lost it.
        self._lock = threading.Lock()

    def __getitem__(self, place: tuple[slice, ...]) -> Array:
        """Returns a new array, with the dtype that the source's own slices have."""
        region, found = region_of(place), None
        with self._lock:
            blocks = self._grid.touching(region)
            # Those that are kept come first, before another can take their slots.
            for block in sorted(blocks, key=lambda block: block not in self._kept):
                values, held = self._block(block), self._grid.region(block)
                if found is None:
                    found = np.empty(sizes(region), values.dtype, self._order)
                common = intersection(region, held)
                part = values[within(common, held)]
                np.copyto(found[within(common, region)], part, "safe")
                self._pages.note(values, part.nbytes)
            return np.asarray(self._array[place]) if found is None else found

    def _block(self, block: Block) -> Array:
        if block not in self._passed:
            for earlier in self._unread:
                self._passed.add(earlier)
                if earlier == block:
                    break
                self._decode(earlier)
        if block not in self._kept:
            self._decode(block)
        self._kept.move_to_end(block)
        return self._kept[block][1]

    def _decode(self, block: Block) -> None:
        values = np.asarray(self._array[slices(self._grid.region(block))])
        # The array's own `dtype` will not do: nibabel's is the file's, and its slices are scaled.
        size = math.prod(self._grid.largest_shape) * values.itemsize
        self._slots = self._slots or Slots(size, self._grid.count)
        if (slot := self._slots.take()) is None:
            _, (slot, _) = self._kept.popitem(last=False)
        view = slot[: values.nbytes].view(values.dtype).reshape(values.shape, order=self._order)
        view[...] = values
        self._kept[block] = slot, view
        self._pages.note(view, view.nbytes)
