"""What tiling must know about an op: what a part of its output needs, and how to compute it."""

from collections.abc import Callable, Iterable, Sequence
from functools import lru_cache
from typing import ClassVar, NamedTuple

import torch

from add_package.tiling.graph import Node, Shape
from add_package.tiling.regions import Part, Region, Span, clamp, whole

# The only ops that a worker will run, by name.
RULES: dict[str, "Rule"] = {}


class AxisLink(NamedTuple):
    """A span of an output dimension needs `span(start, stop)` of one operand's `dim`."""

    dim: int
    span: Callable[[int, int], Span] = lambda start, stop: (start, stop)
    # Whether a span that reaches beyond one end of the operand goes on at the other.
    wraps: bool = False


class Axis(NamedTuple):
    """An output dimension that the op can compute a part of."""

    # One per operand; None where that operand does not vary along the dimension.
    links: Sequence[AxisLink | None]
    # Parts begin and end on multiples of this.
    grain: int = 1


class Roles(NamedTuple):
    """What an op knows about the meaning of its output's dimensions."""

    batch: int | None = None
    channel: int | None = None
    # How many of the last dimensions are space.
    space: int = 0


def scaled(dim: int, operand: int, output: int) -> AxisLink:
    """Returns a link in which every `output` elements come from `operand` elements of `dim`."""
    return AxisLink(
        dim, lambda start, stop: (start * operand // output, -(-stop * operand // output))
    )


def passed_through(dims: Iterable[int], operands: int = 1) -> dict[int, Axis]:
    """Returns axes that the first operand shares with the output, and the others lack."""
    return {dim: Axis([AxisLink(dim), *[None] * (operands - 1)]) for dim in dims}


class Rule:
    """The base of each op's rule. `class Convolution(Rule, op="conv")` also registers it.

    A rule's docstring lists the node's operands and attributes, in their order.
    """

    # The operands that PyTorch saves for backward, and so forbids changing until then.
    saves: ClassVar[tuple[int, ...]] = ()

    def __init_subclass__(cls, op: str = "") -> None:
        if op:
            RULES[op] = cls()

    def axes(self, node: Node, shapes: list[Shape]) -> dict[int, Axis]:
        """Returns the output dimensions that can be cut. Any other is computed whole."""
        raise NotImplementedError

    def run(self, node: Node, parts: list[Part], out: Region) -> torch.Tensor:
        """Computes the `out` region of the output, from exactly the parts that `axes` asked for."""
        raise NotImplementedError

    def roles(self, node: Node) -> Roles:
        """Says which dimensions of the output are batch, channels and space, if the op knows."""
        return Roles()

    def flops(self, node: Node, shapes: list[Shape]) -> int:
        """Counts the whole forward op's arithmetic, or 0 where moving the data costs more."""
        return 0


class Reduction(Rule):
    """An op that can be a barrier: each tile runs it on the elements that it owns."""

    def reduced(self, node: Node, shape: Shape) -> Iterable[int]:
        """Returns the first operand's dimensions along which `combine` can join partials."""
        raise NotImplementedError

    def partial_reads(self, node: Node, shapes: list[Shape], owned: Region) -> list[Region]:
        """Returns what a tile reads of each operand, given the part of the first that it owns."""
        return [owned]

    def partial(self, node: Node, parts: list[Part]) -> torch.Tensor:
        """Reduces the elements that one tile owns."""
        raise NotImplementedError

    def combine(self, node: Node, partials: torch.Tensor, shares: torch.Tensor) -> torch.Tensor:
        """Joins partials, stacked on dimension 0, given each one's share of the elements."""
        raise NotImplementedError


def axes_of(node: Node, shapes: list[Shape]) -> dict[int, Axis]:
    """Returns the axes that the node's rule gives, which the caller must not change."""
    return _axes(node._replace(args=()), tuple(shapes))


# Deep networks repeat their layers, and a search asks for each many times.
@lru_cache(maxsize=4096)
def _axes(node: Node, shapes: tuple[Shape, ...]) -> dict[int, Axis]:
    return RULES[node.op].axes(node, list(shapes))


def work_back(
    node: Node, shapes: list[Shape], wanted: Region, may_wrap: bool = False
) -> tuple[Region, list[Region]]:
    """Returns the region that the op computes to cover `wanted`, and its operands' regions.

    With `may_wrap`, an operand's region may reach beyond its ends, where it repeats.
    """
    out = list(whole(node.shape))
    needs = [list(whole(shape)) for shape in shapes]
    for dim, axis in axes_of(node, shapes).items():
        start, stop = wanted[dim]
        span = start - start % axis.grain, min(stop + -stop % axis.grain, node.shape[dim])
        if span != out[dim]:
            out[dim] = span
            for link, need, shape in zip(axis.links, needs, shapes, strict=True):
                if not link:
                    continue
                read = link.span(*span)
                within = clamp(read, shape[link.dim])
                if not link.wraps:
                    need[link.dim] = within
                elif may_wrap or read == within:
                    need[link.dim] = read
    return tuple(out), [tuple(need) for need in needs]
