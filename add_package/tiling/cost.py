"""What a program costs, in units that do not depend on the computer.

*Effort* is in FLOP of a large float32 convolution. Memory traffic and the overhead of each op are
converted to that, with factors that were fitted to the benchmarks' models. The planner corrects
them from real timings.
"""

from collections import Counter
from typing import NamedTuple

import torch

from add_package.tiling.graph import WEIGHT, Graph, operand_shapes
from add_package.tiling.program import Program, Tile
from add_package.tiling.regions import volume, whole
from add_package.tiling.rule import RULES


class Machine(NamedTuple):
    """The effort of things other than arithmetic."""

    per_cached_byte: float
    per_byte: float
    per_op: float
    # Of arithmetic in float64.
    double: float


# Plain PyTorch on a CPU converts layouts around each convolution, and gets fresh pages for each
# large tensor. Workers do neither.
CPU_WORKER, CPU_PLAIN, GPU = (
    Machine(4, 10, 4e6, 6),
    Machine(12, 40, 2e6, 6),
    Machine(25, 25, 2e8, 30),
)
_CACHE_BYTES = 6 << 20
_BACKWARD = 2.0
REARRANGING = ("reshape", "permute", "slice", "expand", "detach")


class Effort(NamedTuple):
    forward: float
    backward: float

    @property
    def total(self) -> float:
        return self.forward + self.backward


class Footprint(NamedTuple):
    """Of one tile, in bytes."""

    # Its inputs with their halos, and its part of the outputs, as they travel.
    inputs: int
    outputs: int
    weights: int
    # Of those, the ones that have a gradient.
    trained: int
    # What it keeps for the backward pass, and the most that it needs at one time.
    kept: int
    peak: int


def flops(graph: Graph, value: int) -> int:
    node = graph[value]
    return 0 if node.is_leaf else RULES[node.op].flops(node, operand_shapes(graph, value))


def node_effort(
    graph: Graph, value: int, machine: Machine, sizes: dict[int, int] | None = None
) -> Effort:
    """`sizes` are the bytes that a tile holds of each value. By default it holds them whole."""
    node = graph[value]
    if node.is_leaf or node.op in REARRANGING:
        return Effort(0, 0)
    touched = [sizes.get(v, 0) if sizes else graph[v].nbytes for v in (value, *node.args)]
    arithmetic = flops(graph, value) * touched[0] / max(node.nbytes, 1)
    arithmetic *= machine.double if node.dtype == torch.float64 else 1
    rate = machine.per_cached_byte if max(touched) < _CACHE_BYTES else machine.per_byte
    forward = arithmetic + sum(touched) * rate + machine.per_op
    needs_one = sum(graph[arg].grad for arg in node.args[:2]) == 1 and arithmetic
    return Effort(forward, forward * (1 if needs_one else _BACKWARD) * node.grad)


def effort(program: Program, machine: Machine, tile: Tile | None = None) -> Effort:
    """Of one tile, or of the whole program uncut."""
    graph = program.graph
    sizes = None if tile is None else _sizes(program, tile)
    values = range(len(graph)) if tile is None else program.layout(tile).reads
    efforts = [node_effort(graph, value, machine, sizes) for value in values]
    return Effort(sum(e.forward for e in efforts), sum(e.backward for e in efforts))


def footprint(program: Program, tile: Tile) -> Footprint:
    graph, layout, sizes = program.graph, program.layout(tile), _sizes(program, tile)
    weights = {value: size for value, size in sizes.items() if graph[value].op == WEIGHT}
    uses = Counter(arg for value in layout.reads for arg in graph[value].args)
    live = most = sum(sizes.get(value, 0) for value in program.inputs)
    inputs = sum(
        sizes.get(v, 0) // (8 if graph[v].dtype == torch.bool else 1) for v in program.inputs
    )
    for value in sorted(layout.reads):
        live += sizes.get(value, 0)
        # Kernels make a padded or reordered copy of an operand.
        most = max(most, live + sizes.get(graph[value].args[0], 0))
        for arg in graph[value].args:
            uses[arg] -= 1
            if not uses[arg] and arg not in weights and arg not in program.outputs:
                live -= sizes.get(arg, 0)
    owned = (v for v in program.outputs if v in layout.owned and v not in program.barriers)
    outputs = sum(volume(layout.owned[v]) * graph[v].dtype.itemsize for v in owned)
    trained = sum(size for value, size in weights.items() if graph[value].grad)
    kept = sum(sizes.values()) - sum(weights.values()) if program.has_backward else 0
    peak = most + kept + sum(weights.values()) + 2 * trained
    return Footprint(inputs, outputs, sum(weights.values()), trained, kept, peak)


def peak_bytes(program: Program) -> int:
    return footprint(program, typical_tile(program)).peak


def typical_tile(program: Program) -> Tile:
    """A large one: of many, one in the middle, which has a halo on every side."""
    middle = tuple((count - 1) // 2 for count in program.grid)
    tiles = program.tiles if len(program.tiles) <= 8 else [middle, program.tiles[0]]
    return max(
        (tile for tile in tiles if program.layout(tile).owned),
        key=lambda tile: sum(_sizes(program, tile).values()),
    )


def share(program: Program, tile: Tile) -> float:
    """Of the program's work, halos apart."""
    value, region = max(program.layout(tile).owned.items(), key=lambda item: volume(item[1]))
    node = program.graph[value]
    shape = (program.graph[node.args[0]] if value in program.barriers else node).shape
    return volume(region) / volume(whole(shape))


def _sizes(program: Program, tile: Tile) -> dict[int, int]:
    held = program.layout(tile).held
    return {v: volume(region) * program.graph[v].dtype.itemsize for v, region in held.items()}
