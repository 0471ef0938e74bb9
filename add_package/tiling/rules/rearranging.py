"""Ops that only rearrange: reshape, permute, slice and expand, which are views; repeat and cat."""

import math
from collections.abc import Sequence
from itertools import accumulate
from typing import Any

import torch

from add_package.tiling.capture import Call, NoRule, Operand, captures, dimensions
from add_package.tiling.graph import Node, Shape
from add_package.tiling.regions import Part, Region, sizes
from add_package.tiling.rule import Axis, AxisLink, Rule, scaled
from add_package.tiling.rules.convolution import Window
from add_package.tiling.rules.pointwise import Broadcasting

# Class and register tokens are at most this share of a sequence: 1 in 16 for an image of 4x4
# patches, and 5 in 256 for DINOv2.
_MAX_ADDED_TOKENS = 1 / 16


@captures("view view_as reshape reshape_as flatten unflatten squeeze unsqueeze")
def reshape(call: Call, input: Operand, *args: Any, **kwargs: Any) -> Operand:
    if call.result.dtype != input.dtype:
        raise NoRule("it reinterprets bits")
    return call.add("reshape", [input])


@captures("permute transpose swapaxes swapdims movedim moveaxis t T mT")
def permute(call: Call, input: Operand, *args: Any, **kwargs: Any) -> Operand:
    # The same call on a tensor whose sizes name its dimensions.
    labelled = torch.empty([dim + 1 for dim in range(input.ndim)], device="meta")
    order = (
        [size - 1 for size in call.signature.call_with([labelled]).shape] if call.results else []
    )
    return call.add("permute", [input], order)


@captures("expand expand_as broadcast_to")
def expand(call: Call, input: Operand, *args: Any, **kwargs: Any) -> Operand:
    return call.add("expand", [input])


@captures("repeat tile")
def repeat(call: Call, input: Operand, *args: Any, **kwargs: Any) -> Operand:
    shape = (1,) * (call.result.dim() - input.ndim) + input.shape
    pairs = list(zip(call.result.shape, shape, strict=True))
    spaced = call.add("reshape", [input], shape=[n for size in shape for n in (1, size)])
    copies = [n for total, size in pairs for n in (total // size, size)]
    return call.add("reshape", [call.add("expand", [spaced], shape=copies)])


@captures("repeat_interleave")
def repeat_interleave(
    call: Call, input: Operand, repeats: Any, dim: int | None = None, *, output_size: Any = None
) -> Operand:
    if not isinstance(repeats, int):
        raise NoRule("its repeats are a tensor")
    if dim is None:
        input, dim = call.add("reshape", [input], shape=[math.prod(input.shape)]), 0
    return interleaved(call, input, dimensions(dim, call.result.dim())[0], repeats)


def interleaved(call: Call, x: Operand, dim: int, repeats: int) -> Operand:
    """Adds `x` with each element along `dim` repeated."""
    before, size, after = x.shape[:dim], x.shape[dim], x.shape[dim + 1 :]
    spaced = call.add("reshape", [x], shape=(*before, size, 1, *after))
    copies = call.add("expand", [spaced], shape=(*before, size, repeats, *after))
    return call.add("reshape", [copies], shape=(*before, size * repeats, *after))


def sliced(call: Call, x: Operand, ranges: dict[int, range], shape: Shape) -> Operand:
    """Adds a slice of `x` with the given `shape`, which may lack or add dimensions of size 1."""
    every = [ranges.get(dim, range(size)) for dim, size in enumerate(x.shape)]
    steps = [(span.start, span.step) for span in every]
    cut = call.add("slice", [x], steps, shape=[len(span) for span in every])
    return cut if cut.shape == shape else call.add("reshape", [cut], shape=shape)


@captures("narrow")
def narrow(call: Call, input: Operand, dim: int, start: int, length: int) -> Operand:
    if not isinstance(start, int):
        raise NoRule("its start is a tensor")
    shape, (dim,) = tuple(call.result.shape), dimensions(dim, input.ndim)
    start %= input.shape[dim]
    return sliced(call, input, {dim: range(start, start + length)}, shape)


@captures("select")
def select(call: Call, input: Operand, dim: int, index: int) -> Operand:
    shape, (dim,) = tuple(call.result.shape), dimensions(dim, input.ndim)
    start = index % input.shape[dim]
    return sliced(call, input, {dim: range(start, start + 1)}, shape)


@captures("unbind")
def unbind(call: Call, input: Operand, dim: int = 0) -> list[Operand]:
    return [select(call, input, dim, index) for index in range(len(call.results))]


@captures("split split_with_sizes chunk tensor_split")
def split(call: Call, input: Operand, *args: Any, **kwargs: Any) -> list[Operand]:
    (dim,) = dimensions(args[1] if len(args) > 1 else kwargs.get("dim", 0), input.ndim)
    shapes = [tuple(result.shape) for result in call.results]
    stops = list(accumulate(shape[dim] for shape in shapes))
    if stops[-1] != input.shape[dim]:
        raise NoRule("its pieces overlap")
    pieces = zip(stops, shapes, strict=True)
    return [sliced(call, input, {dim: range(end - s[dim], end)}, s) for end, s in pieces]


class Reshape(Rule, op="reshape"):
    """The same elements in another shape."""

    def axes(self, node: Node, shapes: list[Shape]) -> dict[int, Axis]:
        """Links the dimensions that have as many elements before them, if one divides the other.

        A span of the coarser is then a span of the finer.
        """
        before = {math.prod(shapes[0][:dim]): dim for dim, size in enumerate(shapes[0]) if size > 1}
        axes = {}
        for dim, size in enumerate(node.shape):
            source = before.get(math.prod(node.shape[:dim]))
            if size > 1 and source is not None:
                other = shapes[0][source]
                if max(size, other) % min(size, other) == 0:
                    axes[dim] = Axis([scaled(source, other, size)], grain=max(size // other, 1))
        return axes

    def run(self, node: Node, parts: list[Part], out: Region) -> torch.Tensor:
        return parts[0].tensor.reshape(sizes(out))


class Permute(Rule, op="permute"):
    """A new order of the dimensions. Attribute: the source of each."""

    def axes(self, node: Node, shapes: list[Shape]) -> dict[int, Axis]:
        return {dim: Axis([AxisLink(source)]) for dim, source in enumerate(node.attrs[0])}

    def run(self, node: Node, parts: list[Part], out: Region) -> torch.Tensor:
        return parts[0].tensor.permute(node.attrs[0])


class Expand(Broadcasting, op="expand"):
    """A broadcast to the output's shape."""

    def run(self, node: Node, parts: list[Part], out: Region) -> torch.Tensor:
        return parts[0].tensor.expand(sizes(out))


class StridedSlice(Rule, op="slice"):
    """A slice. Attribute: the start and the step along each dimension."""

    def axes(self, node: Node, shapes: list[Shape]) -> dict[int, Axis]:
        return {dim: Axis([AxisLink(dim, w.reads)]) for dim, w in enumerate(self._windows(node))}

    def run(self, node: Node, parts: list[Part], out: Region) -> torch.Tensor:
        windows = self._windows(node)
        covered = tuple(window.reads(*span) for window, span in zip(windows, out, strict=True))
        return parts[0].window(covered)[tuple(slice(None, None, w.stride) for w in windows)]

    def _windows(self, node: Node) -> list[Window]:
        return [Window(1, step, -start) for start, step in node.attrs[0]]


@captures("cat concat concatenate", within="torch")
def cat(
    call: Call, tensors: Sequence[Operand], dim: int = 0, *, axis: int | None = None
) -> Operand:
    return call.add("cat", tensors, *dimensions(dim if axis is None else axis, call.result.dim()))


@captures("stack", within="torch")
def stack(
    call: Call, tensors: Sequence[Operand], dim: int = 0, *, axis: int | None = None
) -> Operand:
    (dim,) = dimensions(dim if axis is None else axis, call.result.dim())
    shape = (*tensors[0].shape[:dim], 1, *tensors[0].shape[dim:])
    layers = [call.add("reshape", [x], shape=shape, dtype=x.dtype) for x in tensors]
    return call.add("cat", layers, dim)


class Cat(Rule, op="cat"):
    """A concatenation. Attribute: the dimension that it joins."""

    def axes(self, node: Node, shapes: list[Shape]) -> dict[int, Axis]:
        (joined,) = node.attrs
        others = (dim for dim in range(len(node.shape)) if dim != joined)
        axes = {dim: Axis([AxisLink(dim)] * len(shapes)) for dim in others}
        lengths = [shape[joined] for shape in shapes]
        if _joins_sequences(len(node.shape), joined, lengths):
            starts = accumulate(lengths[:-1], initial=0)
            axes[joined] = Axis([AxisLink(joined, Window(1, 1, start).reads) for start in starts])
        return axes

    def run(self, node: Node, parts: list[Part], out: Region) -> torch.Tensor:
        (joined,), pieces, offset = node.attrs, [], 0
        for part in parts:
            # An operand that lies outside `out` gives an empty piece, and gets a gradient of zero.
            first, last = part.region[joined]
            start, stop = (min(max(end - offset, first), last) for end in out[joined])
            is_needed_whole = (start, stop) == (first, last)
            x = part.tensor
            pieces.append(x if is_needed_whole else x.narrow(joined, start - first, stop - start))
            offset += part.shape[joined]
        return torch.cat(pieces, joined)


def _joins_sequences(ndim: int, joined: int, lengths: list[int]) -> bool:
    """Says whether a `cat` joins flattened images, or adds a few tokens to a sequence.

    Only these are cut where they join. Cutting joined channels would give all the channels of one
    operand to one tile, and the layer that makes them would no longer be spread.
    """
    adds_tokens = sum(lengths) - max(lengths) <= max(lengths) * _MAX_ADDED_TOKENS
    return ndim == 3 and (joined == 2 or adds_tokens)
