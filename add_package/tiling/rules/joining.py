"""Concatenation."""

from collections.abc import Sequence

import torch

from add_package.tiling.capture import Call, Operand, captures, dimensions
from add_package.tiling.graph import Node, Shape
from add_package.tiling.regions import Part, Region
from add_package.tiling.rule import Axis, AxisLink, Rule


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
    def axes(self, node: Node, shapes: list[Shape]) -> dict[int, Axis]:
        others = (dim for dim in range(len(node.shape)) if dim != node.attrs[0])
        return {dim: Axis([AxisLink(dim)] * len(shapes)) for dim in others}

    def run(self, node: Node, parts: list[Part], out: Region) -> torch.Tensor:
        return torch.cat([part.tensor for part in parts], node.attrs[0])
