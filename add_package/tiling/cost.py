"""The cost model: the effort, bytes and memory of a node, a run of layers and a tile.

All of it is in units that do not depend on the computer; `planning/forecast.py` turns them into
seconds. *Effort* is in FLOP of a large float32 convolution. Memory traffic and the overhead of each
op are converted to that, with factors that were fitted to the benchmarks' models. The planner
corrects them from real timings.

Memory has three estimates. `RunBytes.peak` needs no grid, so it can choose one. `Footprint.peak`
follows a tile of that grid with its halos, and the planner shrinks the tiles until that one fits.
`plain_peak` is what plain PyTorch needs, and says whether a call can stay on the master.
"""

import math
from collections import Counter
from collections.abc import Callable
from functools import wraps
from typing import Concatenate, NamedTuple, ParamSpec, TypeVar

import torch

from add_package.tiling.graph import WEIGHT, Graph, Node, operand_shapes
from add_package.tiling.program import Program, Tile
from add_package.tiling.regions import Region, volume
from add_package.tiling.rule import RULES

_P = ParamSpec("_P")
_T = TypeVar("_T")


class Machine(NamedTuple):
    """The effort that one kind of device spends on things other than float32 arithmetic."""

    # For each byte that an op reads or writes, if its tensors fit the cache and if they do not.
    per_cached_byte: float
    per_byte: float
    per_op: float
    # For each FLOP in float64.
    double: float


CPU_WORKER = Machine(per_cached_byte=4, per_byte=10, per_op=4e6, double=6)
# Plain PyTorch on a CPU converts layouts around each convolution, and gets fresh pages for each
# large tensor. Workers do neither.
CPU_PLAIN = Machine(per_cached_byte=12, per_byte=40, per_op=2e6, double=6)
GPU = Machine(per_cached_byte=25, per_byte=25, per_op=2e8, double=30)
# About a laptop's last-level cache. It is above the size that `sizing.py` gives a CPU's tiles, so
# those count as cached together with their halos.
_CACHE_BYTES = 6 << 20
# An op holds its operand, the padded or reordered copy that its kernel makes, and its result.
VALUES_PER_OP = 3
# The ops whose results are views, and so cost nothing.
VIEW_OPS = ("reshape", "permute", "slice", "expand", "detach")


class Effort(NamedTuple):
    """The effort of the forward and of the backward pass."""

    forward: float
    backward: float

    @property
    def total(self) -> float:
        return self.forward + self.backward


class RunBytes(NamedTuple):
    """The bytes of a run of layers before it is cut into tiles."""

    largest_value: int = 0
    all_values: int = 0
    weights: int = 0
    has_backward: bool = False

    def plus(self, node: Node, weights: int) -> "RunBytes":
        """Returns the figures with one more node, which reads that many bytes of weights."""
        largest, total = max(self.largest_value, node.nbytes), self.all_values + node.nbytes
        return RunBytes(largest, total, self.weights + weights, self.has_backward or node.grad)

    @property
    def peak(self) -> int:
        """Estimates the run's memory: its largest op, and all that is kept for backward."""
        return VALUES_PER_OP * self.largest_value + self.all_values * self.has_backward


class Footprint(NamedTuple):
    """The bytes that one tile moves and holds."""

    # Its inputs with their halos, and its part of the outputs, as they travel.
    inputs: int
    outputs: int
    weights: int
    # The weights that have a gradient.
    trained: int
    # What it keeps for the backward pass, and the most that it needs at one time.
    kept: int
    peak: int


def _remembered(
    function: Callable[Concatenate[Program, _P], _T],
) -> Callable[Concatenate[Program, _P], _T]:
    """Keeps a function's results with the program that they are of."""

    @wraps(function)
    def remembering(program: Program, /, *args: _P.args, **kwargs: _P.kwargs) -> _T:
        if (key := (function, args, *kwargs.items())) not in program.costs:
            program.costs[key] = function(program, *args, **kwargs)
        return program.costs[key]

    return remembering


def flops(graph: Graph, value: int) -> int:
    """Returns the arithmetic of one whole node's forward pass."""
    node = graph[value]
    return 0 if node.is_leaf else RULES[node.op].flops(node, operand_shapes(graph, value))


def node_efforts(graph: Graph, machine: Machine) -> list[float]:
    """Returns the effort of each whole node, forward and backward together."""
    sizes = _whole_bytes(graph)
    return [_node_effort(graph, value, machine, sizes).total for value in sizes]


@_remembered
def effort(program: Program, machine: Machine, tile: Tile | None = None) -> Effort:
    """Returns the effort of one tile, or by default of the whole program uncut."""
    sizes = _whole_bytes(program.graph) if tile is None else _held_bytes(program, tile)
    values = sizes if tile is None else program.layout(tile).reads
    efforts = [_node_effort(program.graph, value, machine, sizes) for value in values]
    return Effort(sum(e.forward for e in efforts), sum(e.backward for e in efforts))


def _node_effort(graph: Graph, value: int, machine: Machine, sizes: dict[int, int]) -> Effort:
    """Returns the effort of one node, where `sizes` are the bytes that are held of each value."""
    node = graph[value]
    if node.is_leaf or node.op in VIEW_OPS:
        return Effort(0, 0)
    touched = [sizes.get(v, 0) for v in (value, *node.args)]
    arithmetic = flops(graph, value) * touched[0] / max(node.nbytes, 1)
    arithmetic *= machine.double if node.dtype == torch.float64 else 1
    rate = machine.per_cached_byte if max(touched) < _CACHE_BYTES else machine.per_byte
    forward = arithmetic + sum(touched) * rate + machine.per_op
    # The gradients of the input and of the weight each cost about one forward pass.
    needs_one = sum(graph[arg].grad for arg in node.args[:2]) == 1 and arithmetic
    return Effort(forward, forward * (1 if needs_one else 2) * node.grad)


@_remembered
def footprint(program: Program, tile: Tile) -> Footprint:
    """Returns a tile's bytes. Its peak comes from following which values are live at each op."""
    graph, layout, sizes = program.graph, program.layout(tile), _held_bytes(program, tile)
    uses = Counter(arg for value in layout.reads for arg in graph[value].args)
    live = most = sum(sizes[value] for value in program.inputs)
    for value in sorted(layout.reads):
        live += sizes[value]
        # Kernels make a padded or reordered copy of an operand.
        most = max(most, live + sizes[graph[value].args[0]])
        for arg in graph[value].args:
            uses[arg] -= 1
            if not uses[arg] and graph[arg].op != WEIGHT and arg not in program.outputs:
                live -= sizes[arg]
    # A mask travels as one bit for each element.
    inputs = sum(sizes[v] // (8 if graph[v].dtype == torch.bool else 1) for v in program.inputs)
    owned = _region_bytes(graph, layout.owned)
    outputs = sum(owned[value] for value in program.outputs if value not in program.barriers)
    weights = sum(sizes[value] for value in program.weights)
    trained = sum(sizes[value] for value in program.weights if graph[value].grad)
    kept = kept_bytes(program, tile) if program.has_backward else 0
    # A trained weight has the tile's gradient, and the worker's sum of those.
    return Footprint(inputs, outputs, weights, trained, kept, most + kept + weights + 2 * trained)


def plain_peak(graph: Graph) -> int:
    """Estimates the memory that plain PyTorch needs for a graph's values, its weights apart."""
    last_read = {arg: value for value, node in enumerate(graph) for arg in node.args}
    has_backward = any(node.grad for node in graph)
    sizes = [0 if node.op == WEIGHT else node.nbytes for node in graph]
    live = peak = 0
    for value, node in enumerate(graph):
        live += sizes[value]
        peak = max(peak, live + 2 * sizes[value])  # A kernel may copy its operand and its result.
        if not has_backward:
            live -= sum(sizes[arg] for arg in set(node.args) if last_read[arg] == value)
    return peak


def kept_bytes(program: Program, tile: Tile) -> int:
    """Returns about how much a tile keeps for its backward pass: all values but the weights."""
    sizes = _held_bytes(program, tile)
    return sizes.total() - sum(sizes[value] for value in program.weights)


@_remembered
def typical_tile(program: Program) -> Tile:
    """Returns a large tile, which stands for all.

    A grid of up to 2x2x2 is searched. In a larger one, the candidates are the middle tile, which
    has a halo on every side, and the first.
    """
    middle = tuple((count - 1) // 2 for count in program.grid)
    tiles = program.tiles if len(program.tiles) <= 2**3 else [middle, program.tiles[0]]
    nonempty = (tile for tile in tiles if program.layout(tile).owned)
    return max(nonempty, key=lambda tile: _held_bytes(program, tile).total())


def share(program: Program, tile: Tile) -> float:
    """Returns a tile's share of the program's work, without its halos."""
    value, region = max(program.owned(tile).items(), key=lambda item: volume(item[1]))
    return volume(region) / math.prod(program.divided_shape(value))


def _whole_bytes(graph: Graph) -> dict[int, int]:
    return {value: node.nbytes for value, node in enumerate(graph)}


def _held_bytes(program: Program, tile: Tile) -> Counter[int]:
    return _region_bytes(program.graph, program.layout(tile).held)


def _region_bytes(graph: Graph, regions: dict[int, Region]) -> Counter[int]:
    """Returns the bytes of each value's region, and 0 for a value that has none."""
    return Counter({v: volume(region) * graph[v].dtype.itemsize for v, region in regions.items()})
