"""Divides a recorded graph into segments: fused runs for workers, and the rest for the master."""

from collections.abc import Iterator
from dataclasses import dataclass, replace
from functools import lru_cache
from typing import NamedTuple

from add_package.tiling.axes import Split, label
from add_package.tiling.cost import VIEW_OPS, flops
from add_package.tiling.exchange.stages import Exchange
from add_package.tiling.exchange.staging import Staging
from add_package.tiling.fusion import Run, SplitSpec
from add_package.tiling.graph import INPUT, Graph, Node, ancestors, subgraph
from add_package.tiling.program import Program
from add_package.tiling.sizing import TileSizing

# A pause (see `Program.pause`) costs each tile more jobs, which pays only if the trained weights
# take a while to travel. The run's values for each worker must also stay a little under
# `sizing.CPU_STATE_BYTES`, or its tiles would be replayed.
_PAUSE_MIN_WEIGHT_BYTES, _PAUSE_MAX_VALUE_BYTES = 4 << 20, 600 << 20
# The layers before a pause have less than this share of the trained weights, so that they can start
# early, and more than this share of the arithmetic, so that they hide the others' transfer.
_EARLY_WEIGHTS_SHARE, _EARLY_FLOPS_SHARE = 0.1, 0.2
_MOSTLY_WEIGHTS = "sending its weights would take longer than computing it"
_NEEDS_STATE = "it needs a statistic of all tiles, which this executor's workers do not keep"


class Request(NamedTuple):
    """A recorded graph, with all that decides how it is partitioned. Caches use it as their key."""

    graph: tuple[Node, ...]
    # The values to compute.
    wanted: frozenset[int]
    # Values that user code holds. It may ask for their gradients, so each ends its run.
    kept: frozenset[int]
    # Values that must be true views of their operands, which only the master can make.
    views: frozenset[int]
    # None leaves it to the planner.
    split: Split | None
    tile: tuple[int, ...] | None
    # Samples that BatchNorm treats as one batch, and that so belong in one tile.
    norm_group: int | None
    sizing: TileSizing = TileSizing()
    # The value from which on the master computes.
    local_from: int | None = None
    # Nothing may run on the master, which could not hold it.
    all_remote: bool = False


@dataclass(frozen=True, eq=False)
class Segment:
    """A run of layers for the workers, or the ops between two runs that the master computes."""

    program: Program
    # For each node of the program, the value that it is in the recorded graph.
    origins: list[int]
    # None if the master computes it.
    split: Split | None
    # Why the master computes it. It is empty for views, which cost nothing.
    reason: str = ""
    # The stages of a run whose tiles exchange their borders. Its own program is then uncut.
    exchange: Exchange | None = None

    def on_master(self, reason: str) -> "Segment":
        """Returns this segment as one that the master computes. Views still need no reason."""
        reason = reason if self.split or self.reason else ""
        return replace(self, split=None, reason=reason, exchange=None)

    @property
    def tiled_programs(self) -> list[Program]:
        """Lists the programs that are cut into tiles: its own, or those of its stages."""
        if self.exchange:
            return list(dict.fromkeys(stage.program for stage in self.exchange.stages[1:]))
        return [self.program] if self.split else []


# A search partitions a graph some tens of times, and the next search asks for the same again.
@lru_cache(maxsize=256)
def partition(request: Request) -> list[Segment]:
    """Returns the segments that compute the wanted values, in order.

    A value that depends on no input, such as a normalised weight, is a constant. Each segment
    computes the constants that it needs.
    """
    graph = request.graph
    constants: set[int] = set()
    for value, node in enumerate(graph):
        if node.op != INPUT and value not in request.wanted and constants.issuperset(node.args):
            constants.add(value)
    needed = ancestors(graph, request.wanted)
    values = [value for value in sorted(needed - constants) if not graph[value].is_leaf]
    spec = _split_spec(request, values, frozenset(constants))
    segments = []
    for group, run in _groups(request, spec, values):
        later = {arg for value in values if value > group[-1] for arg in graph[value].args}
        outputs = [value for value in group if value in later or value in request.wanted]
        segments.append(_segment(request, spec, group, outputs, run))
    return segments


# The candidates of one search share these.
_labels = lru_cache(maxsize=8)(label)


def _split_spec(request: Request, values: list[int], constants: frozenset[int]) -> SplitSpec:
    graph, split = request.graph, request.split or "batch"
    labels = _labels(graph, tuple(values), split)
    extent: dict[int, int] = {}
    # A mask is as large as its layer, which in an upscaler is larger than the image.
    masks = {arg for node in graph if node.op == "dropout" for arg in node.args[1:]}
    for value, node in enumerate(graph):
        if node.op == INPUT and split != "channel" and value not in masks:
            for axis, dim in labels[value].items():
                extent[axis] = max(extent.get(axis, 0), node.shape[dim])
    sizes = (request.norm_group,) if request.norm_group else request.tile
    tile = {axis: sizes[max(axis, -len(sizes))] for axis in (-3, -2, -1)} if sizes else None
    is_fixed = request.norm_group is not None
    return SplitSpec(graph, split, labels, tile, extent, request.sizing, constants, is_fixed)


def _reason_for_master(request: Request, spec: SplitSpec, value: int) -> str | None:
    """Returns why the master must compute a value ("" for a view), or None if workers may."""
    if value in request.views:
        return ""
    if request.local_from is not None and value >= request.local_from:
        return _MOSTLY_WEIGHTS
    is_stateless = not (request.sizing.keeps_tiles or request.all_remote)
    return _NEEDS_STATE if is_stateless and spec.is_barrier(value) else None


def _groups(
    request: Request, spec: SplitSpec, values: list[int]
) -> Iterator[tuple[list[int], Run | str]]:
    """Yields groups of consecutive values, each with its run, or with why the master has it."""
    graph, component_of = request.graph, _gradient_components(request, values)
    group, components = list[int](), set[int]()
    run: Run | str = ""
    for value in values:
        node, reason = graph[value], _reason_for_master(request, spec, value)
        reads_kept = any(a in request.kept and graph[a].grad and a in group for a in node.args)
        component = {component_of[value]} if node.grad else set()
        is_unrelated = len(components | component) > 1
        must_end = node.grad and reason != "" and (reads_kept or is_unrelated)
        longer = reason is None and isinstance(run, Run) and not must_end and run.extended(value)
        if group and (must_end or not (longer or reason == run)):
            yield group, run
            group, components = [], set()
        group.append(value)
        components |= component
        run = (longer or Run(spec).extended(value) or "") if reason is None else reason
    if group:
        yield group, run


def _gradient_components(request: Request, values: list[int]) -> dict[int, int]:
    """Labels each value with its connected component in the graph of gradients, by union-find.

    Different components may be differentiated at different times, so they share no run.
    """
    graph, parents = request.graph, {value: value for value in values}

    def root(value: int) -> int:
        while parents[value] != value:
            value = parents[value]
        return value

    for value in values:
        for arg in graph[value].args:
            if graph[value].grad and graph[arg].grad and arg in parents and arg not in request.kept:
                parents[root(arg)] = root(value)
    return {value: root(value) for value in values}


def _segment(
    request: Request, spec: SplitSpec, group: list[int], outputs: list[int], run: Run | str
) -> Segment:
    """Makes a program of its own from a group of values. What it reads of others becomes input."""
    graph = request.graph
    nodes, origins = subgraph(graph, group, spec.constants)
    place = {value: index for index, value in enumerate(origins)}
    uncut = Program(nodes, tuple(place[value] for value in outputs))
    if not request.all_remote and all(graph[value].op in VIEW_OPS for value in group):
        return Segment(uncut, origins, None)
    if isinstance(run, str):
        return Segment(uncut, origins, None, run)
    if request.sizing.exchange:
        labels = [spec.labels[value] for value in origins]
        constants = frozenset(place[value] for value in origins if value in spec.constants)
        own = replace(spec, graph=nodes, labels=labels, constants=constants)
        exchange = Staging(own, uncut.outputs).exchange()
        fused = None if exchange and len(exchange.stages) > 2 else _fused(spec, group)
        if not fused:  # A run of one stage is quicker as plain tiles.
            return Segment(uncut, origins, spec.split, exchange=exchange)
        run = fused
    grid, barriers, cuts = run.grid(outputs)
    sizing, placed = request.sizing, {place[value]: cut for value, cut in cuts.items()}
    is_kept = sizing.keeps_tiles and run.nbytes.all_values < _PAUSE_MAX_VALUE_BYTES * sizing.workers
    pause = _pause(nodes) if is_kept and not barriers and spec.split != "channel" else None
    program = Program(nodes, uncut.outputs, tuple(place[v] for v in barriers), grid, placed, pause)
    return Segment(program, origins, spec.split)


def _fused(spec: SplitSpec, group: list[int]) -> Run | None:
    """Returns the run in which tiles recompute their halos, if one can hold the whole group."""
    run: Run | None = Run(replace(spec, sizing=spec.sizing._replace(exchange=None, least_tiles=1)))
    for value in group:
        run = run and run.extended(value)
    return run


def _pause(graph: Graph) -> int | None:
    """Returns the last value before which few trained weights are read, if much work precedes
    it."""
    trained = {v: node.nbytes for v, node in enumerate(graph) if node.is_trained}
    whole = sum(trained.values())
    for value in reversed(range(len(graph)) if whole > _PAUSE_MIN_WEIGHT_BYTES else []):
        for arg in graph[value].args:
            trained.pop(arg, None)
        if sum(trained.values()) < whole * _EARLY_WEIGHTS_SHARE:
            work = [flops(graph, other) for other in range(len(graph))]
            return value if sum(work[:value]) > sum(work) * _EARLY_FLOPS_SHARE else None
    return None
