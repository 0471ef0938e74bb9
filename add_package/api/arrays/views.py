"""Reads and writes regions of an array as if it were a tensor, with the tensor's axes and dtype."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import torch

from add_package.api.arrays.axes import Dims
from add_package.api.arrays.casting import Cast
from add_package.api.arrays.scratch import PageReleaser, temporary_bytes
from add_package.api.arrays.write_buffer import buffered_writes
from add_package.tiling.graph import Node
from add_package.tiling.regions import region_of, sizes
from add_package.wire.tensors import in_memory_order, memory_order

Place = tuple[slice, ...]

# A value up to this size may be in the master's memory, and a larger one goes to a temporary file.
# Any laptop can hold a few of this size, and only a value in memory can go to an op without a rule.
_SMALL_BYTES = 128 << 20


def is_small(node: Node) -> bool:
    """Says whether a value may be in the master's memory."""
    return node.nbytes <= _SMALL_BYTES


class SourceView:
    """Reads the source. A part keeps its own dtype if that is narrower than the model's.

    A worker casts each input to the dtype that the program has for it, as it does for `wire=`.
    """

    def __init__(self, array: Any, dims: Dims, dtype: torch.dtype, wire: torch.dtype | None):
        self._array, self._dims = array, dims
        self._most_bytes = min(dtype.itemsize // 2, (wire or dtype).itemsize)
        self._pages = PageReleaser()
        self.cast = Cast(dtype, "source")

    def __getitem__(self, place: Place) -> torch.Tensor:
        part = self._array[_in_array(place, self._dims)]
        if not isinstance(part, torch.Tensor):
            part = np.asarray(part)
            part = torch.from_numpy(part.astype(part.dtype.newbyteorder("=")))
        self._pages.note(self._array, part.nbytes)
        # A float holds every value of a dtype that has at most half its bytes.
        is_narrow = part.itemsize <= self._most_bytes and part.dtype in _NARROW_DTYPES
        part = part if is_narrow else self.cast(part)
        return part.permute(_tensor_order(self._dims)).reshape(sizes(region_of(place)))


_NARROW_DTYPES = {
    *(torch.bool, torch.uint8, torch.int8, torch.uint16, torch.int16, torch.uint32, torch.int32),
    *(torch.float16, torch.bfloat16, torch.float32),
}


class OutView:
    """Writes one array of `out`."""

    def __init__(self, array: Any, dims: Dims, subject: str) -> None:
        """`subject` names the values, for warnings."""
        self.cast = Cast(array.dtype, subject)
        self._array, self._dims = buffered_writes(array), dims
        self._pages = PageReleaser()

    def __setitem__(self, place: Place, part: torch.Tensor) -> None:
        in_array, order = _in_array(place, self._dims), _tensor_order(self._dims)
        part = part.reshape(sizes(region_of([in_array[axis] for axis in order])))
        self._array[in_array] = self.cast(part.permute([*map(order.index, range(len(order)))]))
        self._pages.note(self._array, part.nbytes)


class Intermediate:
    """Holds a value between two runs: in a temporary file, unless it is small.

    It takes the layout of its first tile. Workers compute channels-last, and any other layout
    would have each tile transposed on its way in and again on its way out.
    """

    def __init__(self, node: Node) -> None:
        self._node, self._pages = node, PageReleaser()
        self._file = None if is_small(node) else temporary_bytes(node.nbytes)
        self._tensor: torch.Tensor | None = None

    def __getitem__(self, place: Place) -> torch.Tensor:
        part = self._values()[place]
        if self._file is not None:
            part = part.clone()  # A view would bring its pages back after their release.
            self._pages.note(self._file, part.nbytes)
        return part

    def __setitem__(self, place: Place, part: torch.Tensor) -> None:
        self._values(like=part)[place] = part
        self._pages.note(self._file, part.nbytes)

    def _values(self, like: torch.Tensor | None = None) -> torch.Tensor:
        if self._tensor is None:
            shape, dtype = self._node.shape, self._node.dtype
            order = list(range(len(shape))) if like is None else memory_order(like)
            if self._file is None:
                self._tensor = torch.empty_permuted(shape, order, dtype=dtype, device="cpu")
            else:
                flat = torch.from_numpy(self._file).view(dtype)
                self._tensor = in_memory_order(flat, shape, order)
        return self._tensor


class Tee:
    """Writes each part to several places."""

    def __init__(self, places: Sequence[OutView | Intermediate]) -> None:
        self._places = places

    def __setitem__(self, place: Place, part: torch.Tensor) -> None:
        for target in self._places:
            target[place] = part


def _in_array(place: Place, dims: Dims) -> Place:
    return tuple(slice(0, 1) if dim is None else place[dim] for dim in dims)


def _tensor_order(dims: Dims) -> list[int]:
    """Returns the array's axes in the order that they have in the tensor."""
    return sorted(range(len(dims)), key=lambda axis: dims[axis] or 0)
