"""Cuts a run into stages and bands, and lays each stage's grid of tiles."""

import math
from collections.abc import Sequence
from functools import lru_cache
from itertools import accumulate, pairwise

from add_package.tiling import cost
from add_package.tiling.axes import links
from add_package.tiling.exchange.boundaries import Boundaries
from add_package.tiling.exchange.stages import Exchange, Stage
from add_package.tiling.fusion import SplitSpec
from add_package.tiling.graph import INPUT, Node, subgraph
from add_package.tiling.program import Cut, Program
from add_package.tiling.sizing import even_tiles

# An axis is cut if the layers that it runs through have this share of the best axis's effort. The
# other layers would be computed again by each tile, as windowed attention is if columns are cut.
_CUT_EFFORT_SHARE = 0.9
# Bands end on whole elements of a stage's coarsest value, if that gives each at least this many.
# With fewer, rounding would make the bands more unequal than ending within an element costs.
_FEWEST_UNITS = 4
# Cropping rows is free, and cropping columns makes every later copy about twice as slow. So bands
# are rows unless the columns are this many times as long, and tiles are this many times as wide
# as they are high.
_SLOWNESS, _FLATNESS = {-3: 1, -2: 1, -1: 2}, 8
# The most bytes of a piece of an input. The master and the worker each hold a few of them at once.
_INPUT_PIECE_BYTES = 4 << 20


class Staging:
    """Plans the exchange for one run, whose graph is `spec.graph`."""

    def __init__(self, spec: SplitSpec, outputs: Sequence[int]) -> None:
        self._spec, self._outputs, graph = spec, outputs, spec.graph
        own = [value for value in range(len(graph)) if value not in spec.constants]
        self._values = [value for value in own if not graph[value].is_leaf]
        self._cuttable = {value: spec.cuttable(value) for value in own}
        self._extent = self._extent_of(own)
        if spec.tile:  # The user's tile counts the input's pixels, also where a layer has more.
            limits = spec.input_extent
            self._extent = {a: min(size, limits.get(a, size)) for a, size in self._extent.items()}
        efforts = cost.node_efforts(graph, cost.CPU_WORKER)
        reach = {
            axis: sum(efforts[v] for v in self._values if axis in self._cuttable[v])
            for axis in self._extent
        }
        # The bands' axis comes first. It is the longest, so that borders are short.
        self._axes = sorted(
            (axis for axis in reach if reach[axis] >= _CUT_EFFORT_SHARE * max(reach.values())),
            key=lambda axis: (-self._extent[axis] / (spec.tile or _SLOWNESS)[axis], axis),
        )
        self._barriers = {v for v in self._values if spec.is_barrier(v, self._axes)}
        self._cut_lines = lru_cache(self._count_cut_lines)

    def exchange(self) -> Exchange | None:
        """Returns the run in stages, or None if nothing in it can be cut."""
        spec, values = self._spec, self._values
        if not (self._axes and spec.sizing.exchange):
            return None
        barriers = {place for place, value in enumerate(values) if value in self._barriers}
        # A region can wrap around only in a stage's input.
        forced = {p + 1 for p in barriers} | {p for p, v in enumerate(values) if self._wraps(v)}
        arguments = spec, values, self._outputs, self._axes[0], spec.sizing.exchange
        places = Boundaries(*arguments, self._cut_lines).search(barriers, forced)
        last_read = {arg: value for value in values for arg in spec.graph[value].args}
        last_read |= dict.fromkeys(self._outputs, len(spec.graph))
        stages = [self._input_stage()]
        for start, stop in pairwise(places):
            group = values[start:stop]
            stages.append(self._stage(group, [v for v in group if last_read[v] > group[-1]]))
        return Exchange(tuple(stages), tuple(self._outputs))

    def _wraps(self, value: int) -> bool:
        dims = [dim for axis, dim in self._cuttable[value].items() if axis in self._axes]
        return any(link.wraps and dim in dims for dim, _, link in links(self._spec.graph, value))

    def _extent_of(self, values: Sequence[int]) -> dict[int, int]:
        """Returns the largest size of these values along each axis."""
        extent: dict[int, int] = {}
        for value in values:
            for axis, dim in self._cuttable[value].items():
                extent[axis] = max(extent.get(axis, 0), self._spec.graph[value].shape[dim])
        return extent

    def _input_stage(self) -> Stage:
        graph = self._spec.graph
        inputs = [value for value, node in enumerate(graph) if node.op == INPUT]
        size = min(_INPUT_PIECE_BYTES, self._spec.sizing.memory / cost.VALUES_PER_OP)
        count = sum(graph[value].nbytes for value in inputs) / size
        pieces = self._pieces(self._axes, -int(-count // self._bands))
        return self._with_grid(tuple(graph[v] for v in inputs), inputs, inputs, inputs, pieces)

    def _stage(self, group: list[int], outputs: list[int]) -> Stage:
        spec = self._spec
        nodes, origins = subgraph(spec.graph, group, spec.constants)
        nbytes = cost.RunBytes()
        for node in (spec.graph[value] for value in group):
            nbytes = nbytes.plus(node, spec.constant_bytes(node))
        values = [value for value in origins if self._cuttable.get(value)]
        nbytes = nbytes._replace(largest_value=max(spec.graph[v].nbytes for v in (*group, *values)))
        # Besides the bands' axis, only those are cut that all of the stage's layers have.
        axes = [self._axes[0]]
        axes += [a for a in self._axes[1:] if all(a in self._cuttable[v] for v in values)]
        return self._with_grid(nodes, origins, values, outputs, self._pieces_for(axes, nbytes))

    @property
    def _bands(self) -> int:
        """Counts the bands. Each has whole rows of the user's tiles."""
        spec, axis = self._spec, self._axes[0]
        return min(spec.sizing.workers, -(-self._extent[axis] // (spec.tile or {}).get(axis, 1)))

    def _pieces_for(self, axes: list[int], nbytes: cost.RunBytes) -> dict[int, int]:
        """Returns into how many tiles a stage cuts each band, along each axis."""
        sizing = self._spec.sizing._replace(workers=self._bands)
        if self._spec.tile:
            return self._pieces(axes, -(-sizing.fewest_tiles(nbytes) // self._bands))
        return self._pieces(axes, sizing.tile_count(nbytes, False) // self._bands)

    def _pieces(self, axes: list[int], count: int) -> dict[int, int]:
        """Cuts a band into about `count` tiles, or into the user's if those are smaller."""
        extent = {axis: self._extent[axis] for axis in axes}
        extent[axes[0]] = -(-extent[axes[0]] // self._bands)
        # Each further axis counts as shorter than it is, and so is cut later.
        shrunk = {a: -(-n // (1 if a == axes[0] else _FLATNESS)) for a, n in extent.items()}
        shrunk = shrunk if count * _FLATNESS < math.prod(shrunk.values()) else extent
        parts = {a: -(-shrunk[a] // size) for a, size in even_tiles(shrunk, count).items()}
        sizes = {axis: -(-extent[axis] // parts[axis]) for axis in axes}
        if self._spec.tile:
            sizes = {axis: min(size, self._spec.tile[axis]) for axis, size in sizes.items()}
        return {axis: -(-extent[axis] // sizes[axis]) for axis in axes}

    def _count_cut_lines(self, largest_value: int) -> float:
        """Returns the halos' cost in a stage, as a multiple of that of one border between bands."""
        nbytes = cost.RunBytes(largest_value, all_values=largest_value)
        pieces, extent = self._pieces_for(self._axes, nbytes), self._extent
        pieces[self._axes[0]] *= self._bands
        return sum((n - 1) * extent[self._axes[0]] / extent[axis] for axis, n in pieces.items())

    def _with_grid(
        self,
        nodes: tuple[Node, ...],
        origins: list[int],
        values: list[int],
        outputs: list[int],
        pieces: dict[int, int],
    ) -> Stage:
        """Makes a stage whose bands are cut into `pieces`, on whole elements of its `values`."""
        graph, first = self._spec.graph, self._axes[0]
        bounds, units, starts = {}, {}, list[int]()
        for axis, count in pieces.items():
            ends = self._band_ends() if axis == first else [0.0, 1.0]
            cut = ((v, self._cuttable[v].get(axis)) for v in values)
            sizes = [graph[value].shape[dim] for value, dim in cut if dim is not None] or [1]
            enough = max(_FEWEST_UNITS, count) * (len(ends) - 1)
            units[axis] = min((size for size in sizes if size >= enough), default=max(sizes))
            bounds[axis] = [0]
            for start, stop in pairwise(round(end * units[axis]) for end in ends):
                starts += [len(bounds[axis]) - 1] if axis == first else []
                steps = {start + (stop - start) * (i + 1) // count for i in range(count)}
                bounds[axis] += sorted(steps - {start})

        def cut_of(value: int, axis: int) -> Cut | None:
            owned = graph[value].args[0] if value in self._barriers else value
            if (dim := self._cuttable[owned].get(axis)) is None:
                return None
            size = graph[owned].shape[dim]
            return dim, tuple(-(-bound * size // units[axis]) for bound in bounds[axis])

        place = {value: index for index, value in enumerate(origins)}
        cuts = tuple((place[v], tuple(cut_of(v, axis) for axis in pieces)) for v in outputs)
        barriers = tuple(place[value] for value in outputs if value in self._barriers)
        grid = tuple(len(bounds[axis]) - 1 for axis in pieces)
        return Stage(_program(nodes, barriers, grid, cuts), tuple(origins), tuple(starts))

    def _band_ends(self) -> list[float]:
        """Returns where the bands meet, as shares of the image."""
        spec, axis = self._spec, self._axes[0]
        shares = spec.sizing.shares if len(spec.sizing.shares) == self._bands else [1] * self._bands
        ends = [share / sum(shares) for share in accumulate(shares, initial=0)]
        if not spec.tile:
            return ends
        rows = -(-self._extent[axis] // spec.tile[axis])
        return [min(round(end * rows) * spec.tile[axis] / self._extent[axis], 1) for end in ends]


# Deep networks repeat their blocks. Equal stages are one program, whose layouts are found once.
@lru_cache(maxsize=1024)
def _program(
    nodes: tuple[Node, ...],
    barriers: tuple[int, ...],
    grid: tuple[int, ...],
    cuts: tuple[tuple[int, tuple[Cut | None, ...]], ...],
) -> Program:
    outputs = tuple(value for value, _ in cuts)
    return Program(nodes, outputs, barriers, grid, dict(cuts), inputs_wrap=True)
