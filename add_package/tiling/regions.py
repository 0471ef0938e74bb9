"""Boxes within a tensor, always in the coordinates of the whole tensor."""

import math
from bisect import bisect_left, bisect_right
from collections.abc import Sequence
from typing import NamedTuple

import torch
import torch.nn.functional as F

from add_package.tiling.graph import Shape

# [start, stop) along one dimension.
Span = tuple[int, int]
Region = tuple[Span, ...]


def whole(shape: Shape) -> Region:
    return tuple((0, size) for size in shape)


def sizes(region: Region) -> Shape:
    return tuple(stop - start for start, stop in region)


def volume(region: Region) -> int:
    return math.prod(sizes(region))


def slices(region: Region) -> tuple[slice, ...]:
    return tuple(slice(*span) for span in region)


def region_of(place: Sequence[slice]) -> Region:
    """Returns the region that these slices select. It is the reverse of `slices`."""
    return tuple((axis.start, axis.stop) for axis in place)


def cells_across(bounds: Sequence[int], span: Span) -> range:
    """Returns the places of the cells that a span touches, given the bounds between all cells."""
    return range(bisect_right(bounds, span[0]) - 1, bisect_left(bounds, span[1]))


def bounding_box(first: Region, second: Region) -> Region:
    return tuple((min(a, c), max(b, d)) for (a, b), (c, d) in zip(first, second, strict=True))


def clamp(span: Span, size: int) -> Span:
    """Limits a span to `size`, but never to nothing.

    An output that sees only padding still needs an operand to get a gradient.
    """
    start = min(max(span[0], 0), size - 1)
    return start, min(max(span[1], start + 1), size)


def empty_like(tensor: torch.Tensor, region: Region) -> torch.Tensor:
    """Returns room for a region, with the tensor's dtype, device and order of dimensions."""
    order = sorted(range(tensor.dim()), key=lambda dim: -tensor.stride()[dim])
    return torch.empty_permuted(sizes(region), order, dtype=tensor.dtype, device=tensor.device)


class Part(NamedTuple):
    """The elements in `region` of a tensor of `shape`."""

    tensor: torch.Tensor
    region: Region
    shape: Shape

    @classmethod
    def of(cls, tensor: torch.Tensor) -> "Part":
        """Returns a part that is the whole of `tensor`."""
        return cls(tensor, whole(tensor.shape), tuple(tensor.shape))

    def is_whole_from(self, dim: int) -> bool:
        """Returns whether this part is uncut along `dim` and all later dimensions."""
        return self.region[dim:] == whole(self.shape)[dim:]

    def window(self, wanted: Region, fill: float = 0) -> torch.Tensor:
        """Returns the elements in `wanted`, with `fill` where it reaches beyond this part."""
        tensor = self.tensor
        if wanted == self.region:
            return tensor
        if tensor.requires_grad and is_channels_last(tensor):
            # The gradient of a crop is contiguous, in whatever order the dimensions then have.
            own, other = ((r[0], *r[2:], r[1]) for r in (self.region, wanted))
            return _window(tensor.movedim(1, -1), own, other, fill).movedim(-1, 1)
        return _window(tensor, self.region, wanted, fill)

    def crop(self, wanted: Region) -> "Part":
        """Returns `window(wanted)` as a part."""
        return self if wanted == self.region else Part(self.window(wanted), wanted, self.shape)


def is_channels_last(tensor: torch.Tensor) -> bool:
    """Says whether an image's channels lie next to each other in memory, cropped or not."""
    return tensor.dim() > 3 and tensor.stride(1) == 1 < tensor.shape[1]


def _window(tensor: torch.Tensor, region: Region, wanted: Region, fill: float) -> torch.Tensor:
    padding: list[int] = []
    for dim, ((start, stop), (first, last)) in enumerate(zip(wanted, region, strict=True)):
        low = min(max(start, first), last)
        length = max(min(stop, last) - low, 0)
        if length != last - first:
            tensor = tensor.narrow(dim, low - first, length)
        before = min(max(first - start, 0), stop - start)
        padding[:0] = before, stop - start - before - length
    return F.pad(tensor, padding, value=fill) if any(padding) else tensor
