"""Cyclic shifts, which shifted-window attention makes before and after each layer."""

from collections import Counter
from functools import partial
from typing import Any

import torch

from add_package.tiling.capture import Call, Operand, captures, dimensions, per_axis
from add_package.tiling.graph import Node, Shape
from add_package.tiling.regions import Part, Region, Span
from add_package.tiling.rule import Axis, AxisLink, Rule


@captures("roll")
def roll(call: Call, input: Operand, shifts: Any, dims: Any = ()) -> Operand:
    shape = tuple(call.result.shape)
    if dims in (None, (), []):  # PyTorch then shifts the flattened tensor.
        flat = call.add("reshape", [input], shape=[call.result.numel()])
        return call.add("reshape", [_shifted(call, flat, {0: per_axis(shifts, 1)[0]})], shape=shape)
    listed, total = dimensions(dims, input.ndim), Counter[int]()
    for dim, shift in zip(listed, per_axis(shifts, len(listed)), strict=True):
        total[dim] += shift
    return _shifted(call, input, total)


def _shifted(call: Call, x: Operand, shifts: dict[int, int]) -> Operand:
    """Adds the node. Each shift takes the shorter way round, so that tiles read near their own."""
    shortest = [(shifts.get(dim, 0) + n // 2) % n - n // 2 for dim, n in enumerate(x.shape)]
    return call.add("roll", [x], shortest, shape=x.shape)


def _source(shift: int, start: int, stop: int) -> Span:
    return start - shift, stop - shift


class Roll(Rule, op="roll"):
    """A cyclic shift. Attribute: the amount along each dimension."""

    def axes(self, node: Node, shapes: list[Shape]) -> dict[int, Axis]:
        return {
            dim: Axis([AxisLink(dim, partial(_source, shift), wraps=shift != 0)])
            for dim, shift in enumerate(node.attrs[0])
        }

    def run(self, node: Node, parts: list[Part], out: Region) -> torch.Tensor:
        tensor = parts[0].tensor
        for dim, (shift, have, span) in enumerate(
            zip(node.attrs[0], parts[0].region, out, strict=True)
        ):
            if have != _source(shift, *span):  # Then the part is whole along this dimension.
                tensor = tensor.roll(shift, dim).narrow(dim, span[0], span[1] - span[0])
        return tensor
