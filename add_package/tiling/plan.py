"""Divides a recorded graph into segments: fused runs for the workers, and rests for the master."""

from collections.abc import Iterator
from dataclasses import dataclass
from functools import lru_cache
from typing import NamedTuple

from add_package.tiling.axes import Split, label
from add_package.tiling.fusion import Cutting, Run
from add_package.tiling.graph import INPUT, WEIGHT, Graph, Node, ancestors, operand_shapes
from add_package.tiling.program import Program
from add_package.tiling.rule import RULES
from add_package.tiling.sizing import Crew

# With split="auto", a run goes to the workers only with this much arithmetic, in all and for each
# byte that it moves. Less is done here before the jobs would be back.
_MIN_FLOPS, _MIN_FLOPS_PER_BYTE = 5e8, 200
_TOO_LIGHT = "its run of layers has too little arithmetic to be worth sending"
_REARRANGING = ("reshape", "permute", "slice", "expand", "detach")


class Request(NamedTuple):
    graph: tuple[Node, ...]
    wanted: frozenset[int]
    # Values that user code holds. It may ask for their gradients, so each ends its run.
    kept: frozenset[int]
    # Values that must be true views of their operands, which only the master can make.
    views: frozenset[int]
    split: Split | None
    tile: tuple[int, ...] | None
    # Samples that BatchNorm treats as one batch, and that so belong in one tile.
    norm_group: int | None
    crew: Crew


@dataclass(frozen=True, eq=False)
class Segment:
    program: Program
    # For each node of the program, the value that it is in the recorded graph.
    origins: list[int]
    # None on the master.
    split: Split | None
    # Why it is there; empty for views, which cost nothing.
    reason: str = ""


def flops(graph: Graph, value: int) -> int:
    node = graph[value]
    return 0 if node.is_leaf else RULES[node.op].flops(node, operand_shapes(graph, value))


@lru_cache(maxsize=128)
def plan(request: Request) -> list[Segment]:
    graph = request.graph
    constants: set[int] = set()
    for value, node in enumerate(graph):
        if node.op != INPUT and value not in request.wanted and constants.issuperset(node.args):
            constants.add(value)
    needed = ancestors(graph, request.wanted)
    values = [value for value in sorted(needed - constants) if not graph[value].is_leaf]
    cutting = _cutting(request, values, frozenset(constants))
    segments = []
    for members, run in _runs(request, cutting, values):
        later = {arg for value in values if value > members[-1] for arg in graph[value].args}
        outputs = [value for value in members if value in later or value in request.wanted]
        segments.append(_segment(request, cutting, members, outputs, run))
    return segments


def _cutting(request: Request, values: list[int], constants: frozenset[int]) -> Cutting:
    graph = request.graph

    def along(split: Split) -> Cutting:
        labels = label(graph, values, split)
        extent: dict[int, int] = {}
        for value, node in enumerate(graph):
            if node.op == INPUT and split != "channel":
                for axis, dim in labels[value].items():
                    extent[axis] = max(extent.get(axis, 0), node.shape[dim])
        sizes = (request.norm_group,) if request.norm_group else request.tile
        tile = {axis: sizes[max(axis, -len(sizes))] for axis in (-3, -2, -1)} if sizes else None
        return Cutting(graph, split, labels, tile, extent, request.crew, constants)

    if request.split or request.norm_group:
        return along(request.split or "batch")
    by_batch = along("batch")
    samples, workers = by_batch.input_extent.get(-1, 1), request.crew.size
    # Samples have no halo, but they must share out about evenly.
    return by_batch if samples > 1 and -samples % workers <= samples / 4 else along("space")


def _runs(
    request: Request, cutting: Cutting, values: list[int]
) -> Iterator[tuple[list[int], Run | None]]:
    """Consecutive values, each time with their run, or None if they are views."""
    graph, families = request.graph, _gradient_families(request, values)
    members: list[int] = []
    run: Run | None = None
    for value in values:
        node = graph[value]
        if value in request.views:
            longer, joins = None, run is None
        else:
            reads_kept = any(
                a in request.kept and graph[a].grad and a in members for a in node.args
            )
            family = {families[v] for v in (*members, value) if graph[v].grad}
            apart = node.grad and (reads_kept or len(family) > 1)
            longer = run.extended(value) if run and not apart else None
            joins = longer is not None
            longer = longer or Run(cutting).extended(value)
        if members and not joins:
            yield members, run
            members = []
        members.append(value)
        run = longer
    if members:
        yield members, run


def _gradient_families(request: Request, values: list[int]) -> dict[int, int]:
    """Values of different families may be differentiated at different times, so share no run."""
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
    request: Request, cutting: Cutting, members: list[int], outputs: list[int], run: Run | None
) -> Segment:
    graph = request.graph
    operands = {arg for value in members for arg in graph[value].args}
    constants = ancestors(graph, operands & cutting.constants)
    origins = sorted({*members, *operands, *constants})
    place = {value: index for index, value in enumerate(origins)}
    computed = {*members, *constants}
    nodes = tuple(
        graph[value]._replace(args=tuple(place[arg] for arg in graph[value].args))
        if value in computed
        else graph[value]._replace(op=INPUT, args=(), attrs=())
        for value in origins
    )
    uncut = Program(nodes, tuple(place[value] for value in outputs))
    if run is None or all(graph[value].op in _REARRANGING for value in members):
        return Segment(uncut, origins, None)
    if request.split is None and _is_too_light(uncut):
        return Segment(uncut, origins, None, _TOO_LIGHT)
    grid, barriers, cuts = run.grid(outputs)
    placed = {place[value]: cut for value, cut in cuts.items()}
    program = Program(nodes, uncut.outputs, tuple(place[v] for v in barriers), grid, placed)
    return Segment(program, origins, cutting.split)


def _is_too_light(program: Program) -> bool:
    graph = program.graph
    work = sum(flops(graph, value) for value in range(len(graph)))
    trained = [value for value, node in enumerate(graph) if node.op == WEIGHT and node.grad]
    moved = sum(graph[value].nbytes for value in (*program.inputs, *program.outputs, *trained))
    return work < max(_MIN_FLOPS, _MIN_FLOPS_PER_BYTE * moved)
