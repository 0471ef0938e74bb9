"""Linear layers, on vectors or on every pixel."""

import math

import torch
import torch.nn.functional as F

from add_package.tiling.capture import Call, Invalid, Operand, captures
from add_package.tiling.graph import Node, Shape
from add_package.tiling.regions import Part, Region
from add_package.tiling.rule import Axis, AxisLink, Roles, Rule, passed_through


@captures("linear")
def linear(call: Call, input: Operand, weight: Operand, bias: Operand | None = None) -> Operand:
    if weight.ndim != 2 or (bias and bias.shape != weight.shape[:1]):
        raise Invalid("its weight or bias has an unusual shape")
    return call.add("linear", call.of_one_dtype(input, weight, bias))


class Linear(Rule, op="linear"):
    """A linear layer along the last dimension. Operands: x, weight, and perhaps bias."""

    saves = (0, 1)

    def axes(self, node: Node, shapes: list[Shape]) -> dict[int, Axis]:
        last = len(node.shape) - 1
        features = Axis([None, AxisLink(0), AxisLink(0)][: len(shapes)])
        return {**passed_through(range(last), len(shapes)), last: features}

    def run(self, node: Node, parts: list[Part], out: Region) -> torch.Tensor:
        return F.linear(*(part.tensor for part in parts))

    def roles(self, node: Node) -> Roles:
        return Roles(channel=len(node.shape) - 1)

    def flops(self, node: Node, shapes: list[Shape]) -> int:
        return 2 * math.prod(node.shape) * shapes[1][1]
