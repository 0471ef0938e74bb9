"""A run of layers with its grid of tiles, and the region of each value that a tile needs.

A barrier divides the run into stages. In each, a tile computes what it can and reports its
partials; the totals come back with the next stage.
"""

from collections import Counter
from dataclasses import dataclass, field
from functools import cached_property
from itertools import product
from typing import Any, NamedTuple

import torch

from add_package.errors import Malformed
from add_package.tiling.graph import INPUT, WEIGHT, Node, Shape, operand_shapes
from add_package.tiling.regions import Region, bounding_box, volume, whole
from add_package.tiling.rule import RULES, Reduction, work_back
from add_package.tiling.rules.convolution import CONVOLUTIONS

# A program from the network with more nodes than this is refused. Real models have thousands.
_MAX_NODES = 1_000_000
# The layouts that a program caches. A huge image has too many tiles to keep them all.
_MAX_LAYOUTS = 1024

# A place in the grid.
Tile = tuple[int, ...]
# For one axis of the grid: the dimension it cuts, and the bounds between its tiles.
Cut = tuple[int, tuple[int, ...]]


class TileLayout(NamedTuple):
    """One tile's regions, by value. A value that the tile does not need is absent."""

    # Its part of each output, and of each barrier's operand. These do not overlap between tiles.
    owned: dict[int, Region]
    # What it holds of each value, halo included.
    held: dict[int, Region]
    # What each computed value reads of its operands.
    reads: dict[int, list[Region]]


@dataclass(eq=False)
class Program:
    """A run of layers with its grid of tiles, as the master and the workers both know it."""

    graph: tuple[Node, ...]
    outputs: tuple[int, ...]
    # The reductions that span several tiles.
    barriers: tuple[int, ...] = ()
    # The number of tiles along each axis of the grid.
    grid: tuple[int, ...] = ()
    # For each output and barrier, a cut per axis. Without one, the axis's first tile owns it all.
    cuts: dict[int, tuple[Cut | None, ...]] = field(default_factory=dict)
    # A value at which a stage begins without a barrier. Late layers have most of the weights,
    # which can then travel, as can their gradients, while the early layers compute.
    pause: int | None = None
    # Whether an input's region may reach beyond its ends. Only an exchange can supply that.
    inputs_wrap: bool = False
    # What `cost.py` has worked out of it. Each search asks for the same again.
    costs: dict[Any, Any] = field(default_factory=dict, repr=False)
    _layouts: dict[Tile, TileLayout] = field(default_factory=dict, repr=False)

    @cached_property
    def inputs(self) -> list[int]:
        return [value for value, node in enumerate(self.graph) if node.op == INPUT]

    @cached_property
    def weights(self) -> list[int]:
        return [value for value, node in enumerate(self.graph) if node.op == WEIGHT]

    @cached_property
    def only_readers(self) -> dict[int, int]:
        """For each value that is no output and is read just once, the value that reads it."""
        reads = Counter([*self.outputs, *(arg for node in self.graph for arg in node.args)])
        return {a: v for v, node in enumerate(self.graph) for a in node.args if reads[a] == 1}

    @cached_property
    def filters(self) -> set[int]:
        """The weights that nothing but one convolution reads."""
        found = (node.args[1] for node in self.graph if node.op in CONVOLUTIONS)
        return self.only_readers.keys() & found

    @cached_property
    def stages(self) -> list[list[int]]:
        """Lists the values that each stage computes. A barrier is where its partials are made."""
        stages: list[list[int]] = [[]]
        known_in = [0] * len(self.graph)
        for value, node in enumerate(self.graph):
            if not node.is_leaf:
                is_late = self.pause is not None and value >= self.pause
                stage = max(is_late, *(known_in[arg] for arg in node.args))
                known_in[value] = stage + (value in self.barriers)
                stages += [[] for _ in range(len(stages), stage + 1)]
                stages[stage].append(value)
        return stages

    @cached_property
    def schedule(self) -> list[int]:
        """Lists the stage of each phase: all forward, then backward those that gradients reach."""
        forward = list(range(len(self.stages)))
        if not any(self.graph[value].grad for value in self.outputs):
            return forward
        trained = [s for s in forward if any(self.graph[value].grad for value in self.stages[s])]
        return forward + trained[::-1]

    @cached_property
    def stage_weights(self) -> list[list[int]]:
        """Lists, for each stage, the weights that it is the first to read."""
        unread, found = set(self.weights), []
        for values in self.stages:
            found.append(sorted(unread & {arg for v in values for arg in self.graph[v].args}))
            unread.difference_update(found[-1])
        return found

    def weights_before(self, stage: int) -> list[int]:
        """Returns the weights that the stages before this one need. Inference needs all at once."""
        stages = self.stage_weights[: stage if self.has_backward else None]
        return [value for values in stages for value in values]

    @property
    def has_backward(self) -> bool:
        return len(self.schedule) > len(self.stages)

    @cached_property
    def tiles(self) -> list[Tile]:
        """Lists the places of the grid that own anything."""
        return [tile for tile in product(*map(range, self.grid)) if self.owned(tile)]

    def layout(self, tile: Tile) -> TileLayout:
        """Returns the region of every value that a tile needs."""
        if tile not in self._layouts:
            if len(self._layouts) >= _MAX_LAYOUTS:
                self._layouts.clear()
            self._layouts[tile] = self._work_back(self.owned(tile))
        return self._layouts[tile]

    def divided_shape(self, value: int) -> Shape:
        """Returns the shape that tiles own parts of: an output's own, or a barrier's operand's."""
        return self.graph[self.graph[value].args[0] if value in self.barriers else value].shape

    def owned(self, tile: Tile) -> dict[int, Region]:
        """Returns a tile's part of each output, and of each barrier's operand."""
        owned = {}
        for value, cuts in self.cuts.items():
            region = list(whole(self.divided_shape(value)))
            for index, cut in zip(tile, cuts, strict=True):
                if cut:
                    region[cut[0]] = cut[1][index], cut[1][index + 1]
                elif index:
                    break
            else:
                if volume(tuple(region)):
                    owned[value] = tuple(region)
        return owned

    def _work_back(self, owned: dict[int, Region]) -> TileLayout:
        """Walks the graph backwards, from the regions that a tile owns to those of its inputs."""
        held = {value: region for value, region in owned.items() if value not in self.barriers}
        reads = {}
        for value, node in reversed(list(enumerate(self.graph))):
            if value in self.barriers:
                if value in held:
                    held[value] = whole(node.shape)
                if value in owned:
                    rule, shapes = RULES[node.op], operand_shapes(self.graph, value)
                    assert isinstance(rule, Reduction)
                    reads[value] = rule.partial_reads(node, shapes, owned[value])
            elif value in held and not node.is_leaf:
                shapes = operand_shapes(self.graph, value)
                may_wrap = self.inputs_wrap and self.graph[node.args[0]].op == INPUT
                held[value], reads[value] = work_back(node, shapes, held[value], may_wrap)
            for arg, region in zip(node.args, reads.get(value, ()), strict=False):
                held[arg] = bounding_box(held.get(arg, region), region)
        return TileLayout(owned, held, reads)

    def to_data(self) -> tuple[Any, ...]:
        """Returns the program as plain values that can travel."""
        return self.graph, self.outputs, self.barriers, self.grid, self.cuts, self.pause

    @classmethod
    def from_data(cls, data: Any) -> "Program":
        """Rebuilds a program from `to_data`'s values, or raises `Malformed`."""
        match data:
            case tuple(nodes), tuple(outputs), tuple(barriers), tuple(grid), dict(cuts), pause:
                if len(nodes) > _MAX_NODES:
                    raise Malformed(f"a program has over {_MAX_NODES:,} nodes")
                graph = tuple(_node(value, fields) for value, fields in enumerate(nodes))
                are_values = _are_below(len(graph), (*outputs, *barriers, *cuts))
                if are_values and _are_below(2**31, grid) and isinstance(pause, int | None):
                    return cls(graph, outputs, barriers, grid, cuts, pause)
        raise Malformed("a payload is not a program")


def _node(value: int, fields: Any) -> Node:
    """Checks and rebuilds one node that came from the network."""
    match fields:
        case str(op), tuple(args), tuple(attrs), tuple(shape), torch.dtype() as dtype, bool(grad):
            node = Node(op, args, attrs, shape, dtype, grad)
            if not (node.is_leaf or op in RULES):
                raise Malformed(f"this worker has no op {op!r}: is its add_package older?")
            if node.is_leaf != bool(args) and _are_below(value, args) and _are_below(2**63, shape):
                return node
    raise Malformed(f"node {value} of a program makes no sense")


def _are_below(limit: int, numbers: tuple[Any, ...]) -> bool:
    return all(type(number) is int and 0 <= number < limit for number in numbers)
