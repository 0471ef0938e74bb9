"""Grows one fused run of layers for as long as its tiles stay worth it, and lays its grid."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from itertools import accumulate

from add_package.tiling.axes import Labels, Split, links
from add_package.tiling.graph import Graph
from add_package.tiling.program import Cut
from add_package.tiling.rule import RULES, AxisLink, Reduction
from add_package.tiling.sizing import Load, TileSizing, even_tiles, fewest_tiles, tile_count


@dataclass(frozen=True)
class Cutting:
    """How a whole graph is to be cut."""

    graph: Graph
    split: Split
    labels: list[Labels]
    # The user's tile size along each axis, in the elements of `input_extent`.
    tile: dict[int, int] | None
    input_extent: dict[int, int]
    sizing: TileSizing
    # The values that depend on no input. Each run computes those that it needs.
    constants: frozenset[int]
    # Whether the tile size is part of the result, as with BatchNorm's groups.
    is_tile_fixed: bool = False

    @cached_property
    def fits_uncut(self) -> bool:
        return 4 * sum(node.nbytes for node in self.graph) < self.sizing.memory

    def cuttable(self, value: int) -> Labels:
        shape = self.graph[value].shape
        return {
            axis: dim
            for axis, dim in self.labels[value].items()
            if shape[dim] > 1 and not self._never_cut(axis)
        }

    def _never_cut(self, axis: int) -> bool:
        is_whole = bool(self.tile and self.tile[axis] >= self.input_extent.get(axis, math.inf))
        return is_whole and (self.is_tile_fixed or self.fits_uncut)

    def is_barrier(self, value: int, axes: Sequence[int] | None = None) -> bool:
        """Whether the node reduces its operand along all of the (given) axes that cut it."""
        node = self.graph[value]
        rule = RULES[node.op]
        if not isinstance(rule, Reduction):
            return False
        cut = self.cuttable(node.args[0])
        dims = {dim for axis, dim in cut.items() if axes is None or axis in axes}
        return bool(dims) and dims <= set(rule.reduced(node, self.graph[node.args[0]].shape))


@dataclass(frozen=True)
class Run:
    cutting: Cutting
    # For each value so far and each axis that cuts it: its halo, as a fraction of the image.
    halos: dict[int, dict[int, float]] = field(default_factory=dict)
    # The largest size along each axis.
    extent: dict[int, int] = field(default_factory=dict)
    load: Load = field(default_factory=Load)

    def extended(self, value: int) -> "Run | None":
        """This run with one more node, or None if it had better end here."""
        cutting, node = self.cutting, self.cutting.graph[value]
        own = cutting.cuttable(value)
        barrier = cutting.is_barrier(value)
        halo = {} if barrier else self._halo(value, own)
        if halo is None or (own and self.halos and not self.extent):
            return None
        extent = dict(self.extent)
        for sized in (value, *node.args):
            if sized == value or barrier or (cutting.split != "channel" and own):
                for axis, dim in cutting.cuttable(sized).items():
                    extent[axis] = max(extent.get(axis, 0), cutting.graph[sized].shape[dim])
        weights = sum(cutting.graph[arg].nbytes for arg in node.args if arg in cutting.constants)
        load = Load(
            max(self.load.largest_value, node.nbytes),
            self.load.all_values + node.nbytes,
            self.load.weights + weights,
            self.load.has_barriers or barrier,
            self.load.has_backward or node.grad,
        )
        run = replace(self, halos={**self.halos, value: halo}, extent=extent, load=load)
        return None if run._is_outgrown(halo) and not self._ending_is_futile(run, halo) else run

    def _halo(self, value: int, own: Labels) -> dict[int, float] | None:
        """None if the node needs all of a dimension along which this run has cut an operand."""
        graph, labels = self.cutting.graph, self.cutting.labels
        node = graph[value]
        followed = {(dim, arg, link.dim): link for dim, arg, link in links(graph, value)}
        halo = dict.fromkeys(own, 0.0) if self.cutting.split == "channel" else {}
        for arg in node.args:
            if arg in self.cutting.constants:
                continue
            inherited = self.halos.get(arg, dict.fromkeys(self.cutting.cuttable(arg), 0.0))
            for axis, before in inherited.items():
                link = followed.get((own.get(axis, -1), arg, labels[arg][axis]))
                if link:
                    added = _added_halo(link, graph[arg].shape[link.dim], node.shape[own[axis]])
                    halo[axis] = max(halo.get(axis, 0), before + added)
                elif arg in self.halos:
                    return None
        return halo

    def _is_outgrown(self, halo: dict[int, float]) -> bool:
        """Whether a tile with its halo is more than twice the tile, along some axis."""
        shares = {axis: size / self._reference(axis) for axis, size in self._tile_sizes().items()}
        return any(min(1, shares[axis] + halo[axis]) > 2 * shares[axis] for axis in halo)

    def _ending_is_futile(self, longer: "Run", halo: dict[int, float]) -> bool:
        """Whether ending here would save nothing: the halo is all new, or none of it is."""
        widest = max((h for halos in self.halos.values() for h in halos.values()), default=0)
        return widest == 0 or (longer.extent == self.extent and max(halo.values()) <= widest)

    def _reference(self, axis: int) -> int:
        """The size that tile sizes are measured against: never finer than the input's pixels."""
        cutting, size = self.cutting, self.extent[axis]
        return min(size, cutting.input_extent.get(axis, size)) if cutting.tile else size

    def _tile_sizes(self) -> dict[int, int]:
        cutting = self.cutting
        fewest = fewest_tiles(self.load, cutting.sizing)
        if cutting.tile:
            sizes = {axis: cutting.tile[axis] for axis in self.extent}
            if fewest == 1 or cutting.is_tile_fixed:
                return sizes
            fitting = even_tiles({axis: self._reference(axis) for axis in sizes}, fewest)
            return {axis: min(size, fitting[axis]) for axis, size in sizes.items()}
        # A channel tile reads the whole input, so more tiles than workers only add traffic.
        if cutting.split == "channel":
            return even_tiles(self.extent, max(cutting.sizing.size, fewest))
        return even_tiles(self.extent, tile_count(self.load, cutting.sizing))

    def grid(
        self, outputs: Sequence[int]
    ) -> tuple[tuple[int, ...], list[int], dict[int, tuple[Cut | None, ...]]]:
        """The tiles along each axis, the barriers, and the cuts of the outputs and barriers."""
        cutting, graph = self.cutting, self.cutting.graph
        tile_sizes = {}
        for axis, size in sorted(self._tile_sizes().items()):
            stride = self._stride(axis, outputs)
            size += -size % stride
            if size < self._reference(axis):
                tile_sizes[axis] = size
        counts = {axis: -(-self._reference(axis) // size) for axis, size in tile_sizes.items()}
        barriers = [value for value in self.halos if cutting.is_barrier(value, list(counts))]

        def bounds(axis: int) -> list[int]:
            reference, shares = self._reference(axis), cutting.sizing.shares
            if [len(shares)] == [*counts.values()] and not cutting.tile:
                return [round(reference * s / sum(shares)) for s in accumulate(shares, initial=0)]
            return [min(i * tile_sizes[axis], reference) for i in range(counts[axis] + 1)]

        def cut(value: int, axis: int) -> Cut | None:
            dim = cutting.cuttable(value).get(axis)
            if dim is None:
                return None
            size, reference = graph[value].shape[dim], self._reference(axis)
            return dim, tuple(-(-place * size // reference) for place in bounds(axis))

        cuts = {}
        for value in (*outputs, *barriers):
            owned = graph[value].args[0] if value in barriers else value
            cuts[value] = tuple(cut(owned, axis) for axis in counts)
        return tuple(counts.values()), barriers, cuts

    def _stride(self, axis: int, outputs: Sequence[int]) -> int:
        """The input pixels per pixel of the coarsest output."""
        cutting = self.cutting
        if cutting.split != "space":
            return 1
        cut = [(value, cutting.cuttable(value).get(axis)) for value in outputs]
        sizes = [cutting.graph[value].shape[dim] for value, dim in cut if dim is not None]
        return max(round(self._reference(axis) / min(sizes, default=math.inf)), 1)


def _added_halo(link: AxisLink, operand_size: int, size: int) -> float:
    """What one output element reads beyond its own share, as a fraction of the operand."""
    spans = [link.span(place, place + 1) for place in (0, size // 2)]
    read = max(stop - start for start, stop in spans)
    return max(read - max(operand_size / size, 1), 0) / operand_size
