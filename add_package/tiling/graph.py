"""A recorded computation: a sequence of nodes, in which a value is named by its node's index."""

import math
from collections.abc import Iterable, Sequence, Set
from typing import Any, NamedTuple

import torch

Shape = tuple[int, ...]

# The leaves. An input is cut into tiles and travels with them; a weight is cached by workers.
INPUT, WEIGHT = "input", "weight"


class Node(NamedTuple):
    """One op of a graph, with the shape and dtype of the value that it computes."""

    # A key of `RULES`, or a kind of leaf.
    op: str
    # The values that are its operands.
    args: tuple[int, ...]
    # The op's other arguments: numbers, strings, dtypes, and tuples of those.
    attrs: tuple[Any, ...]
    shape: Shape
    dtype: torch.dtype
    # Whether the value requires a gradient. Grad mode belongs to each op, not to the graph.
    grad: bool

    @property
    def is_leaf(self) -> bool:
        return self.op in (INPUT, WEIGHT)

    @property
    def is_trained(self) -> bool:
        return self.op == WEIGHT and self.grad

    @property
    def nbytes(self) -> int:
        return math.prod(self.shape) * self.dtype.itemsize


Graph = Sequence[Node]


def operand_shapes(graph: Graph, value: int) -> list[Shape]:
    return [graph[arg].shape for arg in graph[value].args]


def ancestors(graph: Graph, values: Iterable[int], *, by_gradient: bool = False) -> set[int]:
    """Returns `values` and all that they are computed from.

    With `by_gradient`, it follows only the operands that their gradients flow to.
    """
    found = set(values)
    for value in reversed(range(len(graph))):
        if value in found:
            found.update(arg for arg in graph[value].args if graph[arg].grad or not by_gradient)
    return found


def subgraph(
    graph: Graph, group: Sequence[int], constants: Set[int]
) -> tuple[tuple[Node, ...], list[int]]:
    """Makes a graph of its own from a group of values, and says where each node comes from.

    It includes the `constants` that the group needs. Any other operand becomes an input.
    """
    computed = set(group)
    operands = {arg for value in group for arg in graph[value].args}
    pending = list(operands & constants)
    while pending:
        computed.add(value := pending.pop())
        pending += [arg for arg in graph[value].args if arg not in computed]
    origins = sorted(computed | operands)
    place = {value: index for index, value in enumerate(origins)}
    nodes = tuple(
        graph[value]._replace(args=tuple(place[arg] for arg in graph[value].args))
        if value in computed
        else graph[value]._replace(op=INPUT, args=(), attrs=())
        for value in origins
    )
    return nodes, origins
