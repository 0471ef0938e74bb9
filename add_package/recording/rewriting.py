"""Changes a recorded graph into one with the same results that is easier to cut."""

from collections import Counter

from add_package.tiling.graph import Node


def unflatten_linear_layers(graph: list[Node], exposed: set[int]) -> None:
    """Makes each linear layer between a flatten and its reverse work on the unflattened value.

    PyTorch's multi-head attention flattens its tokens and samples so. A tile of some samples is
    then no box, and its run would end there. Every node keeps its index, and the `exposed` values,
    which the user's code can reach, keep their shapes.
    """
    uses = Counter([*exposed, *(arg for node in graph for arg in node.args)])
    for reverse in graph:
        if reverse.op != "reshape" or graph[layer := reverse.args[0]].op != "linear":
            continue
        flat = graph[layer].args[0]
        is_flattened = graph[flat].op == "reshape" and len(graph[flat].shape) == 2
        keeps_features = reverse.shape[-1:] == graph[layer].shape[-1:] and len(reverse.shape) > 2
        if is_flattened and keeps_features and uses[flat] == uses[layer] == 1:
            graph[flat] = graph[flat]._replace(shape=(*reverse.shape[:-1], graph[flat].shape[-1]))
            graph[layer] = graph[layer]._replace(shape=reverse.shape)
