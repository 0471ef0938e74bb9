"""Finds, for every value, the dimensions that a split cuts.

Convolutions and pools know which of their dimensions are batch, channels or space. That knowledge
spreads through the other ops' links, so it survives permutes and reshapes.
"""

from collections.abc import Iterator, Sequence
from typing import Literal

from add_package.tiling.graph import Graph, operand_shapes
from add_package.tiling.rule import RULES, AxisLink, Reduction, Roles, axes_of

Split = Literal["batch", "space", "channel"]
# Axis -> dimension. Axes count from the end: batch and channel have only -1; an image, -2 and -1.
Labels = dict[int, int]


def links(graph: Graph, value: int) -> Iterator[tuple[int, int, AxisLink]]:
    """Yields each output dimension that can be cut, with each operand and link that it follows."""
    node = graph[value]
    for dim, axis in axes_of(node, operand_shapes(graph, value)).items():
        yield from (
            (dim, arg, link) for arg, link in zip(node.args, axis.links, strict=True) if link
        )


def label(graph: Graph, values: Sequence[int], split: Split) -> list[Labels]:
    """Returns each value's labels. `values` are the computed nodes that depend on an input."""
    labels: list[Labels] = [{} for _ in graph]
    edges = [
        (value, dim, arg, link.dim) for value in values for dim, arg, link in links(graph, value)
    ]

    def copy(source: int, source_dim: int, target: int, target_dim: int) -> None:
        for axis, dim in list(labels[source].items()):
            if dim == source_dim and target_dim not in labels[target].values():
                labels[target].setdefault(axis, target_dim)

    def spread() -> None:
        """Copies labels along the links, forward and back. A second sweep reaches branches."""
        for _ in range(2):
            for value, dim, arg, arg_dim in edges:
                copy(arg, arg_dim, value, dim)
            for value, dim, arg, arg_dim in reversed(edges):
                copy(value, dim, arg, arg_dim)

    for value in values:
        node = graph[value]
        labels[value] = _of_roles(RULES[node.op].roles(node), len(node.shape), split)
    spread()
    # Where no op says, assume PyTorch's usual order: batch, channels, space.
    statistics: set[int] = set()
    for value in values:
        node, ndim = graph[value], len(graph[value].shape)
        is_reduced = isinstance(RULES[node.op], Reduction) and labels[node.args[0]]
        if not labels[value] and (is_reduced or statistics.issuperset(node.args)):
            statistics.add(value)  # What is summed over all samples has no batch.
        elif not any(labels[v] for v in (value, *node.args)) and ndim > 1:
            if split == "space" and any(labels):
                continue  # What follows a flatten has no space.
            labels[value] = _of_roles(Roles(0, 1, min(ndim - 2, 3)), ndim, split)
            spread()
    return labels


def _of_roles(roles: Roles, ndim: int, split: Split) -> Labels:
    """Returns the labels that an op's own knowledge of its dimensions gives."""
    if split == "space":
        return {axis: ndim + axis for axis in range(-roles.space, 0)}
    dim = roles.batch if split == "batch" else roles.channel
    return {} if dim is None else {-1: dim}
