"""Divides a recorded graph into segments: fused runs for the workers, and rests for the master."""

from collections.abc import Iterator
from dataclasses import dataclass, replace
from functools import lru_cache
from typing import NamedTuple

from add_package.tiling.axes import Split, label
from add_package.tiling.cost import REARRANGING, flops
from add_package.tiling.fusion import Cutting, Run
from add_package.tiling.graph import INPUT, WEIGHT, Graph, Node, ancestors
from add_package.tiling.program import Program
from add_package.tiling.sizing import TileSizing

# A pause pays with this many bytes of weights, and if each worker surely keeps its tiles.
_STREAMED_BYTES, _PAUSED_BYTES = 4 << 20, 600 << 20
_MOSTLY_WEIGHTS = "sending its weights would take longer than computing it"
_NEEDS_STATE = "it needs a statistic of all tiles, which this executor's workers do not keep"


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
    sizing: TileSizing = TileSizing()
    # The value from which on the master computes.
    home: int | None = None
    # Nothing may run on the master, which could not hold it.
    all_remote: bool = False


@dataclass(frozen=True, eq=False)
class Segment:
    program: Program
    # For each node of the program, the value that it is in the recorded graph.
    origins: list[int]
    # None on the master.
    split: Split | None
    # Why it is there; empty for views, which cost nothing.
    reason: str = ""

    def at_home(self, reason: str) -> "Segment":
        return replace(self, split=None, reason=reason if self.split or self.reason else "")


@lru_cache(maxsize=256)
def partition(request: Request) -> list[Segment]:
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
    graph, split = request.graph, request.split or "batch"
    labels = label(graph, values, split)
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
    return Cutting(graph, split, labels, tile, extent, request.sizing, constants, is_fixed)


def _reason_to_stay(request: Request, cutting: Cutting, value: int) -> str | None:
    if value in request.views:
        return ""
    if request.home is not None and value >= request.home:
        return _MOSTLY_WEIGHTS
    is_stateless = not (request.sizing.keeps_tiles or request.all_remote)
    return _NEEDS_STATE if is_stateless and cutting.is_barrier(value) else None


def _runs(
    request: Request, cutting: Cutting, values: list[int]
) -> Iterator[tuple[list[int], Run | str]]:
    """Consecutive values, each time with their run, or the reason why they are on the master."""
    graph, families = request.graph, _gradient_families(request, values)
    members: list[int] = []
    present: set[int] = set()
    run: Run | str = ""
    for value in values:
        node, reason = graph[value], _reason_to_stay(request, cutting, value)
        reads_kept = any(a in request.kept and graph[a].grad and a in members for a in node.args)
        family = {families[value]} if node.grad else set()
        apart = node.grad and reason != "" and (reads_kept or len(present | family) > 1)
        longer: Run | str | None = reason
        if reason is None:
            longer = run.extended(value) if isinstance(run, Run) and not apart else None
        if members and (apart or longer is None or (reason is not None and reason != run)):
            yield members, run
            members, present = [], set()
        members.append(value)
        present |= family
        run = (Run(cutting).extended(value) or "") if longer is None else longer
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
    request: Request, cutting: Cutting, members: list[int], outputs: list[int], run: Run | str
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
    if not request.all_remote and all(graph[value].op in REARRANGING for value in members):
        return Segment(uncut, origins, None)
    if isinstance(run, str):
        return Segment(uncut, origins, None, run)
    grid, barriers, cuts = run.grid(outputs)
    placed = {place[value]: cut for value, cut in cuts.items()}
    program = Program(nodes, uncut.outputs, tuple(place[v] for v in barriers), grid, placed)
    is_held = (
        request.sizing.keeps_tiles and run.load.all_values < _PAUSED_BYTES * request.sizing.size
    )
    if is_held and not barriers and cutting.split != "channel":
        program = replace(program, pause=_pause(nodes), _layouts={})
    return Segment(program, origins, cutting.split)


def _pause(graph: Graph) -> int | None:
    """The last value from which on nearly all trained weights are read, if much comes before."""
    trained = {v: node.nbytes for v, node in enumerate(graph) if node.op == WEIGHT and node.grad}
    whole = sum(trained.values())
    for value in reversed(range(len(graph)) if whole > _STREAMED_BYTES else []):
        for arg in graph[value].args:
            trained.pop(arg, None)
        if sum(trained.values()) < whole / 10:
            work = [flops(graph, other) for other in range(len(graph))]
            return value if sum(work[:value]) > sum(work) / 5 else None
    return None
