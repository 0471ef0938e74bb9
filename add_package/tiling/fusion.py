"""Fuses consecutive layers into a run for as long as their halos stay small, and lays its grid.

This is fused-layer tiling: a tile goes through the whole run on one worker, and recomputes its
overlap with its neighbours in place of exchanging it.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass, field
from functools import cached_property
from itertools import accumulate

from add_package.tiling.axes import Labels, Split, links
from add_package.tiling.cost import RunBytes
from add_package.tiling.graph import Graph, Node
from add_package.tiling.program import Cut
from add_package.tiling.rule import RULES, AxisLink, Reduction
from add_package.tiling.sizing import TileSizing, even_tiles

# A run ends where a tile with its halo would be more than this many times as long as the tile.
# Ending sooner sends more activations through the master, and ending later computes more twice.
_MAX_HALO_GROWTH = 2


@dataclass(frozen=True)
class SplitSpec:
    """How a whole graph is to be split. All of its runs share this."""

    graph: Graph
    split: Split
    # For each value, the dimension that each axis of the split runs along.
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
        """Says whether any run of this graph fits in memory as one tile, even in the worst case."""
        total = sum(node.nbytes for node in self.graph)
        return RunBytes(total, total, has_backward=True).peak < self.sizing.memory

    def constant_bytes(self, node: Node) -> int:
        """Returns the bytes of the weights and other constants that a node reads."""
        return sum(self.graph[arg].nbytes for arg in node.args if arg in self.constants)

    def cuttable(self, value: int) -> Labels:
        """Returns the axes along which a value may be cut, each with its dimension."""
        shape, labels = self.graph[value].shape, self.labels[value].items()
        return {axis: dim for axis, dim in labels if shape[dim] > 1 and not self._never_cut(axis)}

    def _never_cut(self, axis: int) -> bool:
        """Says whether the user's tile covers the whole axis, and need not or may not shrink."""
        is_whole = bool(self.tile and self.tile[axis] >= self.input_extent.get(axis, math.inf))
        return is_whole and (self.is_tile_fixed or self.fits_uncut)

    def is_barrier(self, value: int, axes: Sequence[int] | None = None) -> bool:
        """Says whether the node reduces its first operand along all the (given) axes that cut it.

        One whose own result those axes cut, as they do attention's, needs the operand whole.
        """
        node = self.graph[value]
        rule = RULES[node.op]
        if not isinstance(rule, Reduction):
            return False
        cut = self.cuttable(node.args[0])
        dims = {dim for axis, dim in cut.items() if axes is None or axis in axes}
        if len(node.args) > 1 and any(axes is None or a in axes for a in self.cuttable(value)):
            return False
        return bool(dims) and dims <= set(rule.reduced(node, self.graph[node.args[0]].shape))


@dataclass(frozen=True)
class Run:
    """A run of layers while it grows, node by node."""

    spec: SplitSpec
    # For each value so far and each axis that cuts it: its halo, as a fraction of the image.
    halos: dict[int, dict[int, float]] = field(default_factory=dict)
    # The largest size along each axis.
    extent: dict[int, int] = field(default_factory=dict)
    nbytes: RunBytes = field(default_factory=RunBytes)
    has_barriers: bool = False

    def extended(self, value: int) -> "Run | None":
        """Returns this run with one more node, or None if it should end before that node."""
        spec, node = self.spec, self.spec.graph[value]
        if spec.sizing.exchange:
            return self  # Such a run never has to end, and `exchange/staging.py` lays its grids.
        cut_axes = spec.cuttable(value)
        is_barrier = spec.is_barrier(value)
        halo = {} if is_barrier else self._halo(value, cut_axes)
        if halo is None or (cut_axes and self.halos and not self.extent):
            return None
        extent = dict(self.extent)
        for sized in (value, *node.args):
            if sized == value or is_barrier or (spec.split != "channel" and cut_axes):
                for axis, dim in spec.cuttable(sized).items():
                    extent[axis] = max(extent.get(axis, 0), spec.graph[sized].shape[dim])
        nbytes = self.nbytes.plus(node, spec.constant_bytes(node))
        has_barriers = self.has_barriers or is_barrier
        run = Run(spec, {**self.halos, value: halo}, extent, nbytes, has_barriers)
        must_end = run._is_halo_too_wide(halo) and not self._ending_saves_nothing(run, halo)
        return None if must_end else run

    def _halo(self, value: int, cut_axes: Labels) -> dict[int, float] | None:
        """Returns the node's halo along each axis, as a fraction of the image.

        It is None if the node needs all of a dimension along which this run has cut an operand.
        """
        graph, labels = self.spec.graph, self.spec.labels
        node = graph[value]
        followed = {(dim, arg, link.dim): link for dim, arg, link in links(graph, value)}
        halo = dict.fromkeys(cut_axes, 0.0) if self.spec.split == "channel" else {}
        for arg in node.args:
            if arg in self.spec.constants:
                continue
            inherited = self.halos.get(arg, dict.fromkeys(self.spec.cuttable(arg), 0.0))
            for axis, before in inherited.items():
                link = followed.get((cut_axes.get(axis, -1), arg, labels[arg][axis]))
                if link and not link.wraps:
                    added = _added_halo(
                        link, graph[arg].shape[link.dim], node.shape[cut_axes[axis]]
                    )
                    halo[axis] = max(halo.get(axis, 0), before + added)
                elif arg in self.halos:
                    return None
        return halo

    def _is_halo_too_wide(self, halo: dict[int, float]) -> bool:
        """Says whether the halo has outgrown the tile along some axis."""
        shares = {axis: size / self._grid_extent(axis) for axis, size in self._tile_sizes().items()}
        return any(min(1, shares[a] + halo[a]) > _MAX_HALO_GROWTH * shares[a] for a in halo)

    def _ending_saves_nothing(self, longer: "Run", halo: dict[int, float]) -> bool:
        """Says whether a new run would have the same halo: it is all new, or none of it is."""
        widest = max((h for halos in self.halos.values() for h in halos.values()), default=0)
        return widest == 0 or (longer.extent == self.extent and max(halo.values()) <= widest)

    def _grid_extent(self, axis: int) -> int:
        """Returns the length that tile sizes are measured against.

        The user's tile size counts the input's pixels, also where a layer has more.
        """
        spec, size = self.spec, self.extent[axis]
        return min(size, spec.input_extent.get(axis, size)) if spec.tile else size

    def _tile_sizes(self) -> dict[int, int]:
        """Returns a tile's length along each axis: the user's, as far as it fits, or the
        fastest."""
        spec = self.spec
        fewest = spec.sizing.fewest_tiles(self.nbytes)
        if spec.tile:
            sizes = {axis: spec.tile[axis] for axis in self.extent}
            if fewest == 1 or spec.is_tile_fixed:
                return sizes
            fitting = even_tiles({axis: self._grid_extent(axis) for axis in sizes}, fewest)
            return {axis: min(size, fitting[axis]) for axis, size in sizes.items()}
        # A channel tile reads the whole input, so more tiles than workers only add traffic.
        if spec.split == "channel":
            return even_tiles(self.extent, max(spec.sizing.workers, fewest))
        return even_tiles(self.extent, spec.sizing.tile_count(self.nbytes, self.has_barriers))

    def grid(
        self, outputs: Sequence[int]
    ) -> tuple[tuple[int, ...], list[int], dict[int, tuple[Cut | None, ...]]]:
        """Returns the tile count of each axis, the barriers, and the cuts of outputs and
        barriers."""
        spec, graph = self.spec, self.spec.graph
        tile_sizes = {}
        for axis, size in sorted(self._tile_sizes().items()):
            stride = self._stride(axis, outputs)
            size += -size % stride
            if size < self._grid_extent(axis):
                tile_sizes[axis] = size
        counts = {axis: -(-self._grid_extent(axis) // size) for axis, size in tile_sizes.items()}
        barriers = [value for value in self.halos if spec.is_barrier(value, list(counts))]

        def bounds(axis: int) -> list[int]:
            extent, shares = self._grid_extent(axis), spec.sizing.shares
            if [len(shares)] == [*counts.values()] and not spec.tile:  # One tile per worker.
                return [round(extent * s / sum(shares)) for s in accumulate(shares, initial=0)]
            return [min(i * tile_sizes[axis], extent) for i in range(counts[axis] + 1)]

        def cut(value: int, axis: int) -> Cut | None:
            dim = spec.cuttable(value).get(axis)
            if dim is None:
                return None
            size, extent = graph[value].shape[dim], self._grid_extent(axis)
            return dim, tuple(-(-place * size // extent) for place in bounds(axis))

        cuts = {}
        for value in (*outputs, *barriers):
            owned = graph[value].args[0] if value in barriers else value
            cuts[value] = tuple(cut(owned, axis) for axis in counts)
        return tuple(counts.values()), barriers, cuts

    def _stride(self, axis: int, outputs: Sequence[int]) -> int:
        """Returns the input pixels per pixel of the coarsest output. Tiles are multiples of
        that."""
        spec = self.spec
        if spec.split != "space":
            return 1
        cut = [(value, spec.cuttable(value).get(axis)) for value in outputs]
        sizes = [spec.graph[value].shape[dim] for value, dim in cut if dim is not None]
        return max(round(self._grid_extent(axis) / min(sizes, default=math.inf)), 1)


def _added_halo(link: AxisLink, operand_size: int, size: int) -> float:
    """Returns what one output element reads beyond its own share, as a fraction of the operand."""
    spans = [link.span(place, place + 1) for place in (0, size // 2)]
    read = max(stop - start for start, stop in spans)
    return max(read - max(operand_size / size, 1), 0) / operand_size
