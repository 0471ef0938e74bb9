"""Indexing: by slices, and by lists and tensors of positions that do not come from the input.

A tile reads all of a dimension that positions pick from. The recorder checks the positions of each
call against `Template.index_bounds`, so that one out of range raises PyTorch's own error.
"""

from collections.abc import Sequence
from typing import Any

import torch

from add_package.tiling.capture import Call, Invalid, NoRule, Operand, captures, dimensions
from add_package.tiling.graph import Node, Shape
from add_package.tiling.regions import Part, Region
from add_package.tiling.rule import Axis, AxisLink, Rule
from add_package.tiling.rules.rearranging import sliced

# The positions along one dimension: a tensor, or a list of numbers.
Positions = Operand | Sequence[int]
# In a node's attribute, this stands for the positions that its next operand has.
_OPERAND = "operand"


def _are_positions(item: Any) -> bool:
    """Says whether an index lists positions. A mask does not, and a scalar tensor makes a view."""
    if isinstance(item, Operand):
        return item.dtype in (torch.int32, torch.int64) and item.ndim > 0
    return isinstance(item, list | tuple) and all(type(number) is int for number in item)


@captures("__getitem__")
def getitem(call: Call, input: Operand, index: Any) -> Operand:
    items = list(index) if type(index) is tuple else [index]
    others = [x for x in items if type(x) not in (int, slice) and x is not None and x is not ...]
    if not all(map(_are_positions, others)) or items.count(...) > 1:
        raise NoRule("it indexes with a mask, or with something else that has no rule")
    result = tuple(call.result.shape)
    at = items.index(...) if ... in items else len(items)
    named = sum(item is not None and item is not ... for item in items)
    items[at : at + 1] = [slice(None)] * (input.ndim - named)

    # PyTorch first applies the numbers, slices and Nones, and then picks from what they leave.
    ranges, shape, picks = dict[int, range](), list[int](), dict[int, Positions]()
    for item in items:
        if item is None:
            shape.append(1)
            continue
        kept = range(input.shape[len(ranges)])
        if type(item) is int:
            ranges[len(ranges)] = range(kept[item], kept[item] + 1)
            continue
        if type(item) is slice:
            kept = kept[item]
        else:
            picks[len(shape)] = item
        ranges[len(ranges)] = kept
        shape.append(len(kept))
    if not picks:
        return sliced(call, input, ranges, result)
    return _pick(call, sliced(call, input, ranges, tuple(shape)), picks, from_end=True)


@captures("index_select")
def index_select(call: Call, input: Operand, dim: int, index: Operand) -> Operand:
    if not _are_positions(index) or index.ndim > 1:
        raise Invalid("there is no rule for these arguments")
    return _pick(call, input, {dimensions(dim, input.ndim)[0]: index}, from_end=False)


@captures("embedding", within="F")
def embedding(call: Call, input: Operand, weight: Operand, **options: Any) -> Operand:
    changed = [name for name, value in options.items() if value is not None and value is not False]
    if not _are_positions(input) or set(changed) - {"norm_type"}:
        raise NoRule("there is no rule for these arguments")
    return _pick(call, weight, {0: input}, from_end=False)


@captures("gather")
def gather(call: Call, input: Operand, dim: int, index: Operand) -> Operand:
    if not _are_positions(index) or index.ndim != input.ndim:
        raise Invalid("there is no rule for these arguments")
    (dim,) = dimensions(dim, call.result.dim())
    call.template.index_bounds[index.index] = range(input.shape[dim])
    return call.add("gather", [input, index], dim)


def _pick(call: Call, x: Operand, picks: dict[int, Positions], *, from_end: bool) -> Operand:
    """Adds an `index` node. With `from_end`, negative positions are valid."""
    described: list[Any] = [None] * x.ndim
    for dim, positions in picks.items():
        valid = range(-x.shape[dim] if from_end else 0, x.shape[dim])
        if isinstance(positions, Operand):
            call.template.index_bounds[positions.index] = valid
        elif not all(position in valid for position in positions):
            raise Invalid("an index is out of range")
        described[dim] = _OPERAND if isinstance(positions, Operand) else positions
    tensors = [positions for positions in picks.values() if isinstance(positions, Operand)]
    return call.add("index", [x, *tensors], described)


class Index(Rule, op="index"):
    """Advanced indexing. Operands: x, and the tensors of positions.

    Attribute: for each dimension of x, None, its positions, or that an operand has them.
    """

    def axes(self, node: Node, shapes: list[Shape]) -> dict[int, Axis]:
        picked = [dim for dim, positions in enumerate(node.attrs[0]) if positions is not None]
        others = [dim for dim in range(len(shapes[0])) if dim not in picked]
        # The positions' own dimensions take the place of those that they pick from if these are
        # adjacent, and otherwise come first.
        start = picked[0] if picked[-1] - picked[0] < len(picked) else 0
        added, rest = len(node.shape) - len(others), [None] * (len(shapes) - 1)
        return {
            place + added * (place >= start): Axis([AxisLink(dim), *rest])
            for place, dim in enumerate(others)
        }

    def run(self, node: Node, parts: list[Part], out: Region) -> torch.Tensor:
        x, tensors = parts[0].tensor, (part.tensor for part in parts[1:])

        def item(positions: Any) -> slice | torch.Tensor:
            if positions is None:
                return slice(None)
            if positions == _OPERAND:
                return next(tensors)
            return torch.tensor(positions, device=x.device)

        return x[tuple(map(item, node.attrs[0]))]


class Gather(Rule, op="gather"):
    """`torch.gather`. Operands: x, and the positions. Attribute: the dimension."""

    def axes(self, node: Node, shapes: list[Shape]) -> dict[int, Axis]:
        return {
            dim: Axis([None if dim == node.attrs[0] else AxisLink(dim), AxisLink(dim)])
            for dim in range(len(node.shape))
        }

    def run(self, node: Node, parts: list[Part], out: Region) -> torch.Tensor:
        return parts[0].tensor.gather(node.attrs[0], parts[1].tensor)
